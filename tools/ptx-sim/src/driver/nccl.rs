//! A stand-in for NCCL's API, with only non-blocking communicators, grouped calls and sums.
//!
//! `PTX_SIM_NCCL` may be `absent`, `stalls` for work that never ends on the GPU, or `fails` for an error once the work
//! has begun.

use std::cell::RefCell;
use std::ffi::{CStr, c_char};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};

use super::communicator::{Communicator, Operation, OperationKind};
use super::ffi::{Handle, SUCCESS, Status, refuse};
use super::streams::STALLED_COMMUNICATORS;

// `ncclResult_t`
const SYSTEM_ERROR: Status = 2;
const INVALID_USAGE: Status = 5;
const IN_PROGRESS: Status = 7;

/// `ncclSum`
const SUM: u32 = 0;

thread_local! {
    /// The calls since `ncclGroupStart`, or `None` outside a group.
    static GROUP: RefCell<Option<Vec<(*mut Communicator, Operation)>>> = const { RefCell::new(None) };
}

/// An `ncclUniqueId`, which here holds a C string.
#[repr(C)]
struct UniqueId {
    bytes: [u8; 128],
}

/// The first fields of an `ncclConfig_t`.
#[repr(C)]
struct Config {
    size: usize,
    magic: u32,
    version: u32,
    blocking: i32,
}

fn mode() -> String {
    std::env::var("PTX_SIM_NCCL").unwrap_or_default()
}

/// Runs `work`, and reports an error of it as invalid usage.
fn status_of(work: impl FnOnce() -> Result<Status>) -> Status {
    work().unwrap_or_else(|cause| refuse(INVALID_USAGE, cause.context("NCCL")))
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetVersion(version: &mut i32) -> Status {
    *version = if mode() == "absent" { 0 } else { 2_28_09 };
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetErrorString(_status: Status) -> *const c_char {
    c"the stand-in refused the call".as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetLastError(_communicator: Handle) -> *const c_char {
    let message = if mode() == "fails" { c"no space is left in /dev/shm" } else { c"" };
    message.as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetUniqueId(id: &mut UniqueId) -> Status {
    static ID_COUNT: AtomicUsize = AtomicUsize::new(0);
    let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
    let name = format!("ptx-sim-nccl-{}-{time}-{}\0", std::process::id(), ID_COUNT.fetch_add(1, Relaxed));
    id.bytes[..name.len()].copy_from_slice(name.as_bytes());
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommInitRankConfig(
    handle: &mut *mut Communicator,
    world_size: i32,
    id: UniqueId,
    rank: i32,
    config: &Config,
) -> Status {
    status_of(|| {
        let is_valid = config.size >= size_of::<Config>() && config.magic == 0xcafe_beef && config.version >= 2_14_00;
        ensure!(
            is_valid && config.blocking == 0 && (0..world_size).contains(&rank),
            "the config or the rank is invalid"
        );
        let id = CStr::from_bytes_until_nul(&id.bytes)?.to_str()?.to_owned();
        *handle = Box::into_raw(Box::new(Communicator::new(id, rank as usize, world_size as usize)?));
        Ok(IN_PROGRESS)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommGetAsyncError(communicator: &mut Communicator, state: &mut Status) -> Status {
    *state = status_of(|| {
        if mode() == "fails" && communicator.has_pending(|kind| kind != OperationKind::Start) {
            return Ok(SYSTEM_ERROR);
        }
        let awaits_result =
            communicator.has_pending(|kind| !matches!(kind, OperationKind::Start | OperationKind::Send { .. }));
        if !communicator.poll()? {
            return Ok(IN_PROGRESS);
        }
        if mode() == "stalls" && awaits_result && !communicator.is_stalled {
            communicator.is_stalled = true;
            STALLED_COMMUNICATORS.fetch_add(1, Relaxed);
        }
        Ok(SUCCESS)
    });
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommFinalize(communicator: &Communicator) -> Status {
    if communicator.is_idle() { IN_PROGRESS } else { INVALID_USAGE }
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommDestroy(communicator: Box<Communicator>) -> Status {
    ncclCommAbort(communicator)
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommAbort(communicator: Box<Communicator>) -> Status {
    if communicator.is_stalled {
        STALLED_COMMUNICATORS.fetch_sub(1, Relaxed);
    }
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn ncclGroupStart() -> Status {
    let was_in_group = GROUP.replace(Some(Vec::new())).is_some();
    if was_in_group { INVALID_USAGE } else { SUCCESS }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclGroupEnd() -> Status {
    status_of(|| {
        for (communicator, operation) in GROUP.take().context("no group has started")? {
            // SAFETY: a communicator must live until the end of a group that names it.
            unsafe { &mut *communicator }.start(operation)?;
        }
        Ok(IN_PROGRESS)
    })
}

fn add_to_group(communicator: *mut Communicator, operation: Operation) -> Status {
    status_of(|| {
        // SAFETY: the caller passes a live communicator.
        ensure!(unsafe { &*communicator }.is_idle(), "the last call is still in progress");
        GROUP.with_borrow_mut(|group| {
            group.as_mut().context("only grouped calls are simulated")?.push((communicator, operation));
            Ok(SUCCESS)
        })
    })
}

fn add_reduction_to_group(communicator: *mut Communicator, operation: Operation, operator: u32) -> Status {
    status_of(|| {
        ensure!(operator == SUM, "only sums are simulated");
        Ok(add_to_group(communicator, operation))
    })
}

#[unsafe(no_mangle)]
#[rustfmt::skip]
extern "C" fn ncclAllGather(
    send_address: u64, receive_address: u64, count: usize, data_type: u32,
    communicator: *mut Communicator, stream: Handle,
) -> Status {
    let kind = OperationKind::AllGather;
    add_to_group(communicator, Operation { kind, send_address, receive_address, count, data_type, stream })
}

#[unsafe(no_mangle)]
#[rustfmt::skip]
extern "C" fn ncclReduceScatter(
    send_address: u64, receive_address: u64, count: usize, data_type: u32, operator: u32,
    communicator: *mut Communicator, stream: Handle,
) -> Status {
    let kind = OperationKind::ReduceScatter;
    let operation = Operation { kind, send_address, receive_address, count, data_type, stream };
    add_reduction_to_group(communicator, operation, operator)
}

#[unsafe(no_mangle)]
#[rustfmt::skip]
extern "C" fn ncclAllReduce(
    send_address: u64, receive_address: u64, count: usize, data_type: u32, operator: u32,
    communicator: *mut Communicator, stream: Handle,
) -> Status {
    let kind = OperationKind::AllReduce;
    let operation = Operation { kind, send_address, receive_address, count, data_type, stream };
    add_reduction_to_group(communicator, operation, operator)
}

#[unsafe(no_mangle)]
#[rustfmt::skip]
extern "C" fn ncclBroadcast(
    send_address: u64, receive_address: u64, count: usize, data_type: u32, root: u32,
    communicator: *mut Communicator, stream: Handle,
) -> Status {
    let kind = OperationKind::Broadcast { root: root as usize };
    add_to_group(communicator, Operation { kind, send_address, receive_address, count, data_type, stream })
}

#[unsafe(no_mangle)]
#[rustfmt::skip]
extern "C" fn ncclSend(
    send_address: u64, count: usize, data_type: u32, peer: u32,
    communicator: *mut Communicator, stream: Handle,
) -> Status {
    let kind = OperationKind::Send { peer: peer as usize };
    add_to_group(communicator, Operation { kind, send_address, receive_address: 0, count, data_type, stream })
}

#[unsafe(no_mangle)]
#[rustfmt::skip]
extern "C" fn ncclRecv(
    receive_address: u64, count: usize, data_type: u32, peer: u32,
    communicator: *mut Communicator, stream: Handle,
) -> Status {
    let kind = OperationKind::Receive { peer: peer as usize };
    add_to_group(communicator, Operation { kind, send_address: 0, receive_address, count, data_type, stream })
}
