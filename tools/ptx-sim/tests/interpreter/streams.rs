//! A missing dependency between streams, planted through the driver's API.
#![allow(unsafe_code)]

use std::process::Command;

unsafe extern "C" {
    safe fn cuCtxSetCurrent(context: usize) -> u32;
    safe fn cuStreamCreate(stream: &mut usize, flags: u32) -> u32;
    safe fn cuStreamSynchronize(stream: usize) -> u32;
    safe fn cuStreamWaitEvent(stream: usize, event: usize, flags: u32) -> u32;
    safe fn cuEventCreate(event: &mut usize, flags: u32) -> u32;
    safe fn cuEventRecord(event: usize, stream: usize) -> u32;
    safe fn cuMemAlloc_v2(address: &mut u64, length: usize) -> u32;
    safe fn cuMemsetD8Async(destination: u64, value: u8, length: usize, stream: usize) -> u32;
    safe fn cuMemcpyDtoDAsync_v2(destination: u64, source: u64, length: usize, stream: usize) -> u32;
}

/// One stream fills a buffer, another copies it, and the first fills it again.
///
/// A fault is final, so each plan has a process.
#[test]
fn a_missing_wait_is_caught_before_a_read_and_before_reuse() {
    if let Ok(plan) = std::env::var("PLAN") {
        let mut first = 0;
        let mut second = 0;
        let mut event = 0;
        let mut buffer = 0;
        let setup_statuses = [
            cuCtxSetCurrent(1),
            cuStreamCreate(&mut first, 1),
            cuStreamCreate(&mut second, 1),
            cuEventCreate(&mut event, 0),
            cuMemAlloc_v2(&mut buffer, 64),
        ];
        let run_step = |step| match step {
            "fill" => cuMemsetD8Async(buffer, 1, 32, first),
            "record" => cuEventRecord(event, first),
            "wait" => cuStreamWaitEvent(second, event, 0),
            "copy" => cuMemcpyDtoDAsync_v2(buffer + 32, buffer, 32, second),
            _ => cuStreamSynchronize(second),
        };
        assert_eq!(setup_statuses, [0; 5]);
        for step in plan.split(' ') {
            assert_eq!(run_step(step), 0, "{step}");
        }
        return;
    }
    for (plan, fault) in [
        ("fill record wait copy synchronize fill", None),
        ("fill record copy", Some("reads memory")),
        ("record fill wait copy", Some("reads memory")),
        ("fill record wait copy fill", Some("writes memory")),
    ] {
        let mut command = Command::new(std::env::current_exe().unwrap());
        let output =
            command.args(["--exact", std::thread::current().name().unwrap()]).env("PLAN", plan).output().unwrap();
        let message = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.success(), fault.is_none(), "{plan}: {message}");
        assert!(
            fault.is_none_or(|words| message.contains("missing stream dependency") && message.contains(words)),
            "{plan}: {message}"
        );
    }
}
