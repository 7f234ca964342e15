//! Each check on a small kernel that is right, and on the same kernel with one mistake.

use ptx_sim::{Counters, LaunchConfig};

use crate::{ada_gpu, assert_caught, download, launch_config, run};

/// Reverses 64 words twice through shared memory: first with an asynchronous copy, and then with a store.
const KERNEL: &str = "
.version 8.4
.target sm_80
.address_size 64
.visible .entry twice(.param .u64 input, .param .u64 output) .maxntid 256 {
    .reg .pred %p;
    .reg .b32 %t, %slot, %mirror, %value;
    .reg .b64 %in, %out;
    .shared .align 16 .b8 words[8192];
    mov.u32 %t, %tid.x;
    setp.lt.u32 %p, %t, 40;
    ld.param.u64 %in, [input];
    ld.param.u64 %out, [output];
    mad.wide.u32 %in, %t, 4, %in;
    mad.wide.u32 %out, %t, 4, %out;
    mul.lo.u32 %slot, %t, 4; // stride
    xor.b32 %mirror, %t, 63; // partner
    mul.lo.u32 %mirror, %mirror, 4; // stride
    cp.async.ca.shared.global [%slot], [%in], 4;
    cp.async.commit_group;
    cp.async.wait_group 0;
    bar.sync 0; // copied
    ld.shared.u32 %value, [%mirror];
    bar.sync 0; // read
    st.shared.u32 [%slot], %value;
    bar.sync 0; // stored
    ld.shared.u32 %value, [%mirror+0];
    st.global.u32 [%out], %value;
    ret;
}";

/// The launch's counters, and the 64 words that it wrote.
fn run_on_words(text: &str, config: LaunchConfig) -> anyhow::Result<(Counters, Vec<u32>)> {
    let gpu = &mut ada_gpu();
    let input = gpu.upload(bytemuck::cast_slice(&(0..64u32).collect::<Vec<_>>()))?;
    let output = gpu.allocate(256);
    Ok((run(gpu, text, config, &[input, output])?, download(gpu, output, 64)))
}

/// Runs `KERNEL` with the first text of each pair replaced by the second.
fn edited(edits: &[(&str, &str)]) -> anyhow::Result<(Counters, Vec<u32>)> {
    let text = edits.iter().fold(KERNEL.to_owned(), |text, (old, new)| {
        assert!(text.contains(old), "{old}");
        text.replace(old, new)
    });
    run_on_words(&text, launch_config([1, 1, 1], 64))
}

#[test]
fn the_correct_kernel_runs_and_is_counted() {
    let (counters, words) = edited(&[]).unwrap();
    assert_eq!(words, (0..64).collect::<Vec<_>>());
    assert_eq!(
        counters,
        Counters { instructions: 40, global_bytes: 512, requests: 4, sectors: 16, bank_conflicts: 0, local_bytes: 0 }
    );
    // Four accesses by each of two warps, all in one bank.
    assert_eq!(edited(&[("4; // stride", "128;")]).unwrap().0.bank_conflicts, 4 * 2 * 31);
    assert_eq!(edited(&[("%in, %t, 4", "%in, %t, 0")]).unwrap().0.sectors, 2 + 8);
}

#[test]
fn bad_addresses() {
    assert_caught(edited(&[("[%out]", "[%out+4]")]), "out of bounds");
    assert_caught(edited(&[("[%in]", "[%in+-4]")]), "out of bounds");
    assert_caught(edited(&[("ld.param.u64 %in", "ld.param.u32 %in")]), "out of bounds");
    assert_caught(edited(&[("[%mirror+0]", "[%mirror+8192]")]), "out of bounds");
    assert_caught(edited(&[("[%out]", "[%out+2]")]), "misaligned");
    assert_caught(edited(&[("st.shared.u32", "st.shared.u64")]), "misaligned");
    assert_caught(edited(&[("[%in]", "[%out]")]), "uninitialised");
    assert_caught(edited(&[("[%mirror+0]", "[%mirror+4096]")]), "uninitialised");
}

#[test]
fn missing_barriers_and_waits() {
    assert_caught(edited(&[("bar.sync 0; // read", "")]), "race");
    assert_caught(edited(&[("[%slot], %value", "[0], %value")]), "race");
    assert_caught(edited(&[("bar.sync 0; // stored", "")]), "race");
    assert_caught(edited(&[("wait_group 0", "wait_group 1")]), "before its asynchronous copy");
    assert_caught(edited(&[("cp.async.commit_group;", "")]), "before its asynchronous copy");
    assert_caught(
        edited(&[("cp.async.wait_group 0;\n    bar.sync 0;", "bar.sync 0; cp.async.wait_group 0;")]),
        "before its asynchronous copy",
    );
}

#[test]
fn a_warps_barrier_orders_only_its_own_lanes() {
    let within_warps = ("63; // partner", "31;");
    let warp_barrier = ("bar.sync 0; // read", "bar.warp.sync -1;");
    assert!(edited(&[within_warps, warp_barrier]).is_ok());
    assert_caught(edited(&[warp_barrier]), "race");
    assert_caught(edited(&[within_warps, ("bar.sync 0; // copied", "")]), "race");
}

#[test]
fn divergent_barriers() {
    for mistake in
        ["@%p bar.sync 0;", "@%p ret; bar.sync 0;", "@%p bra other; bar.sync 0; bra done; other: bar.sync 0; done:"]
    {
        assert_caught(edited(&[("bar.sync 0; // read", mistake)]), "divergent barrier");
    }
    assert_caught(
        edited(&[("bar.sync 0; // read", "@%p shfl.sync.bfly.b32 %value, %value, 1, 31, -1; bar.sync 0;")]),
        "divergent barrier",
    );
    assert!(
        edited(&[("bar.sync 0; // read", "@%p bra late; back: bar.sync 0; bra done; late: bra back; done:")]).is_ok()
    );
}

#[test]
fn launches_past_the_limits() {
    let valid = launch_config([1, 1, 1], 64);
    let with_shared = |shared_bytes, max_shared_bytes| LaunchConfig { shared_bytes, max_shared_bytes, ..valid };
    for config in [
        launch_config([0, 1, 1], 64),
        launch_config([1, 65536, 1], 64),
        launch_config([1, 1, 1], 512),
        with_shared(41 << 10, None),
        with_shared(92 << 10, Some(92 << 10)),
    ] {
        assert_caught(run_on_words(KERNEL, config), "past the limits");
    }
    assert!(run_on_words(KERNEL, with_shared(91 << 10, Some(91 << 10))).is_ok());
    assert_caught(edited(&[("sm_80", "sm_90")]), "cannot run on sm_89");
}

#[test]
fn unknown_instructions() {
    for instruction in [
        "frobnicate.b32 %t, %t;",
        "add.sat.s32 %t, %t, 1;",
        "add.rz.f32 %t, %t, %t;",
        "add.sat.f16 %t, %t, %t;",
        "tcgen05.fence::before_thread_sync;",
    ] {
        assert_caught(edited(&[("ret;", &format!("ret; {instruction}"))]), "unknown instruction");
    }
    assert_caught(edited(&[("ret;", "cvt.rn.f16x2.e4m3x2 %t, %t;")]), "needs sm_89");
    assert_caught(edited(&[("ret;", "wgmma.fence.sync.aligned;")]), "needs sm_90a");
}

#[test]
fn bytes_of_one_word_race_separately() {
    let store_byte = "st.shared.u8 [%t+4096], %t;";
    let run_after_store = |access: &str| edited(&[("ret;", &format!("{store_byte} {access} ret;"))]);
    assert!(run_after_store("ld.shared.u8 %value, [%t+4096];").is_ok());
    assert!(run_after_store("bar.sync 0; ld.shared.u32 %value, [4096];").is_ok());
    assert_caught(run_after_store("ld.shared.u32 %value, [4096];"), "race");
    // A narrow access must still see the wide one before it.
    assert_caught(run_after_store("bar.sync 0; ld.shared.u32 %value, [%slot]; st.shared.u8 [%mirror+3], %t;"), "race");
    assert_caught(run_after_store("bar.sync 0; ld.shared.u8 %value, [%t+4097];"), "uninitialised");
}
