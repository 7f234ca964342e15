//! A stand-in for NCCL, with the signatures of `nccl.h`. Ranks pass files, so they can be threads or processes.
//!
//! It has only non-blocking communicators and grouped calls. A group's results are written when a poll finds every
//! rank's part. `PTX_SIM_NCCL` may be `absent`, `stalls` for work that never ends on the card, or `fails` for an error
//! once the work has begun.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ffi::{CStr, c_char};
use std::fs;
use std::path::PathBuf;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::SystemTime;

use anyhow::{bail, ensure};

use super::*;
use crate::minifloat::{BF16, F16, F32, Rounding};

const SYSTEM_ERROR: Status = 2;
const INVALID_USAGE: Status = 5;
const IN_PROGRESS: Status = 7;

/// The communicators whose work will never end until they are aborted.
pub static STALLED: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static GROUP: RefCell<Option<Vec<(usize, Call)>>> = const { RefCell::new(None) };
}

#[repr(C)]
struct UniqueId([u8; 128]);

#[repr(C)]
struct Config {
    size: usize,
    magic: u32,
    version: u32,
    blocking: i32,
}

struct Communicator {
    name: String,
    rank: usize,
    size: usize,
    card: usize,
    /// Messages so far, by lane, whether this rank sends them, and the other rank.
    counts: HashMap<(bool, bool, usize), u64>,
    /// Each with the files that it waits for.
    pending: Vec<(Call, Vec<PathBuf>)>,
    is_stalled: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Start,
    AllGather,
    ReduceScatter,
    AllReduce,
    Broadcast(usize),
    Send(usize),
    Receive(usize),
}

#[derive(Clone, Copy)]
struct Call {
    kind: Kind,
    from: u64,
    to: u64,
    count: usize,
    data_type: u32,
    stream: Handle,
}

fn mode() -> String {
    std::env::var("PTX_SIM_NCCL").unwrap_or_default()
}

fn status(result: Result<Status>) -> Status {
    result.unwrap_or_else(|cause| refuse(INVALID_USAGE, cause.context("NCCL")))
}

impl Call {
    fn name(&self) -> String {
        format!("{:?}", self.kind).split('(').next().unwrap_or_default().to_owned()
    }

    fn is_between_two(&self) -> bool {
        matches!(self.kind, Kind::Send(_) | Kind::Receive(_))
    }

    /// What both ends must agree on.
    fn label(&self) -> String {
        let kind = if self.is_between_two() { "Send".to_owned() } else { format!("{:?}", self.kind) };
        format!("{kind} of {} of type {}\n", self.count, self.data_type)
    }

    fn bytes(&self) -> Result<usize> {
        match self.data_type {
            0 | 1 => Ok(self.count),
            6 | 9 => Ok(2 * self.count),
            7 => Ok(4 * self.count),
            other => bail!("the data type {other} is not simulated"),
        }
    }

    /// It rounds after each term and starts from the last rank, since NCCL promises no order.
    fn sum(&self, terms: &[&[u8]]) -> Result<Vec<u8>> {
        let (format, size) = match self.data_type {
            6 => (F16, 2),
            7 => (F32, 4),
            9 => (BF16, 2),
            other => bail!("sums of the data type {other} are not simulated"),
        };
        let element = |index: usize| {
            let codes = terms.iter().rev().map(|term| {
                term[index * size..][..size].iter().rev().fold(0, |code, &byte| code << 8 | u64::from(byte))
            });
            let sum = codes.reduce(|a, b| format.encode(format.decode(a) + format.decode(b), Rounding::Nearest, false));
            sum.unwrap_or(0).to_le_bytes().into_iter().take(size)
        };
        Ok((0..self.count).flat_map(element).collect())
    }

    /// Runs `work` on the memory of `card`, as a part of this call's stream.
    fn on_card(&self, card: usize, work: impl FnOnce(&mut Driver) -> Result<()>) -> Result<()> {
        let caller = CURRENT.replace(card + 1);
        let status = call(|driver| {
            driver.on_stream(self.stream)?;
            driver.nccl_streams.insert(driver.stream);
            driver.operation = format!("NCCL's {}", self.name());
            work(driver).map_err(|cause| refuse(INVALID_VALUE, cause))
        });
        CURRENT.set(caller);
        ensure!(status == 0, "the driver refused {} with status {status}", self.name());
        Ok(())
    }
}

impl Communicator {
    fn next_file(&mut self, call: &Call, sends: bool, other: usize) -> PathBuf {
        let lane = call.is_between_two();
        let (from, to) = if sends { (self.rank, other) } else { (other, self.rank) };
        let count = self.counts.entry((lane, sends, other)).and_modify(|count| *count += 1).or_default();
        std::env::temp_dir().join(format!("{}-{lane}-{from}-{to}-{count}", self.name))
    }

    fn begin(&mut self, call: Call) -> Result<()> {
        let rank = self.rank;
        let card = self.card;
        let all = 0..self.size;
        let bytes = call.bytes()?;
        let (targets, sources, length) = match call.kind {
            Kind::Send(to) => (to..to + 1, 0..0, bytes),
            Kind::Receive(from) => (0..0, from..from + 1, 0),
            Kind::ReduceScatter => (all.clone(), all, self.size * bytes),
            Kind::Broadcast(root) if root != rank => (all.clone(), all, 0),
            _ => (all.clone(), all, bytes),
        };
        ensure!(targets.end.max(sources.end) <= self.size, "{:?} names no rank", call.kind);
        let mut data = vec![card as u8; if call.kind == Kind::Start { 1 } else { length }];
        if call.kind != Kind::Start {
            call.on_card(card, |driver| {
                driver.record("nccl", format_args!(",\"call\":\"{}\",\"bytes\":{bytes}", call.name()));
                if length > 0 { driver.gpus[card].global.read(call.from, &mut data) } else { Ok(()) }
            })?;
        }
        for to in targets {
            let path = self.next_file(&call, true, to);
            fs::write(path.with_extension("part"), [call.label().as_bytes(), &data].concat())?;
            fs::rename(path.with_extension("part"), path)?;
        }
        let files = sources.map(|from| self.next_file(&call, false, from)).collect();
        self.pending.push((call, files));
        Ok(())
    }

    fn poll(&mut self) -> Result<Status> {
        if mode() == "fails" && self.pending.iter().any(|each| each.0.kind != Kind::Start) {
            return Ok(SYSTEM_ERROR);
        }
        if !self.pending.iter().flat_map(|each| &each.1).all(|file| file.exists()) {
            return Ok(IN_PROGRESS);
        }
        for (call, files) in std::mem::take(&mut self.pending) {
            let messages = files.iter().map(fs::read).collect::<Result<Vec<_>, _>>()?;
            files.iter().try_for_each(fs::remove_file)?;
            let label = call.label();
            let bytes = call.bytes()?;
            let parts =
                messages.iter().map(|message| message.strip_prefix(label.as_bytes())).collect::<Option<Vec<_>>>();
            let parts =
                parts.with_context(|| format!("the ranks' calls differ, which would hang: this one's is {label}"))?;
            let result = match call.kind {
                Kind::Start => {
                    ensure!(
                        parts.iter().filter(|part| **part == [self.card as u8]).count() == 1,
                        "two ranks share a GPU"
                    );
                    continue;
                }
                Kind::Send(_) => continue,
                Kind::AllReduce => call.sum(&parts)?,
                Kind::ReduceScatter => {
                    call.sum(&parts.iter().map(|part| &part[self.rank * bytes..]).collect::<Vec<_>>())?
                }
                Kind::AllGather | Kind::Broadcast(_) | Kind::Receive(_) => parts.concat(),
            };
            call.on_card(self.card, |driver| {
                driver.record("nccl_result", "");
                driver.gpus[self.card].global.write(call.to, &result)
            })?;
            if mode() == "stalls" && !std::mem::replace(&mut self.is_stalled, true) {
                STALLED.fetch_add(1, Relaxed);
            }
        }
        Ok(0)
    }
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetVersion(version: &mut i32) -> Status {
    *version = if mode() == "absent" { 0 } else { 2_28_09 };
    0
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetErrorString(_status: Status) -> *const c_char {
    c"the stand-in refused the call".as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetLastError(_communicator: Handle) -> *const c_char {
    if mode() == "fails" { c"no space is left in /dev/shm" } else { c"" }.as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetUniqueId(id: &mut UniqueId) -> Status {
    static MADE: AtomicUsize = AtomicUsize::new(0);
    let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
    let name = format!("ptx-sim-nccl-{}-{time}-{}\0", std::process::id(), MADE.fetch_add(1, Relaxed));
    id.0[..name.len()].copy_from_slice(name.as_bytes());
    0
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommInitRankConfig(
    handle: &mut *mut Communicator,
    size: i32,
    id: UniqueId,
    rank: i32,
    config: &Config,
) -> Status {
    status((|| {
        let is_valid = config.size >= size_of::<Config>() && config.magic == 0xcafe_beef && config.version >= 2_14_00;
        ensure!(is_valid && config.blocking == 0 && (0..size).contains(&rank), "the config or the rank is invalid");
        let mut communicator = Communicator {
            name: CStr::from_bytes_until_nul(&id.0)?.to_str()?.to_owned(),
            rank: rank as usize,
            size: size as usize,
            card: CURRENT.get().checked_sub(1).context("no context is current")?,
            counts: HashMap::new(),
            pending: Vec::new(),
            is_stalled: false,
        };
        communicator.begin(Call { kind: Kind::Start, from: 0, to: 0, count: 0, data_type: 0, stream: 0 })?;
        *handle = Box::into_raw(Box::new(communicator));
        Ok(IN_PROGRESS)
    })())
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommGetAsyncError(communicator: &mut Communicator, state: &mut Status) -> Status {
    *state = status(communicator.poll());
    0
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommFinalize(communicator: &Communicator) -> Status {
    if communicator.pending.is_empty() { IN_PROGRESS } else { INVALID_USAGE }
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommDestroy(communicator: Box<Communicator>) -> Status {
    ncclCommAbort(communicator)
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommAbort(communicator: Box<Communicator>) -> Status {
    STALLED.fetch_sub(communicator.is_stalled.into(), Relaxed);
    communicator.pending.iter().flat_map(|each| &each.1).for_each(|file| drop(fs::remove_file(file)));
    0
}

#[unsafe(no_mangle)]
extern "C" fn ncclGroupStart() -> Status {
    GROUP.replace(Some(Vec::new())).map_or(0, |_| INVALID_USAGE)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclGroupEnd() -> Status {
    // SAFETY: a communicator must live until the end of a group that names it.
    let begin = |(handle, call)| unsafe { &mut *(handle as *mut Communicator) }.begin(call);
    status(
        GROUP
            .take()
            .context("no group has started")
            .and_then(|calls| calls.into_iter().try_for_each(begin))
            .map(|()| IN_PROGRESS),
    )
}

/// `operator` must be `ncclSum`.
fn add(
    communicator: *mut Communicator,
    kind: Kind,
    [from, to]: [u64; 2],
    count: usize,
    [data_type, operator]: [u32; 2],
    stream: Handle,
) -> Status {
    status(GROUP.with_borrow_mut(|group| {
        // SAFETY: the caller passes a live communicator.
        ensure!(unsafe { &*communicator }.pending.is_empty(), "the last call is still in progress");
        ensure!(operator == 0, "only sums are simulated");
        let group = group.as_mut().context("only grouped calls are simulated")?;
        group.push((communicator as usize, Call { kind, from, to, count, data_type, stream }));
        Ok(0)
    }))
}

macro_rules! calls {
    ($($name:ident($($argument:ident: $type:ty),+) => $($added:expr),+;)+) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name($($argument: $type,)+ communicator: *mut Communicator, stream: Handle) -> Status {
            add(communicator, $($added,)+ stream)
        }
    )+};
}

calls! {
    ncclAllGather(from: u64, to: u64, count: usize, kind: u32) => Kind::AllGather, [from, to], count, [kind, 0];
    ncclReduceScatter(from: u64, to: u64, count: usize, kind: u32, op: u32) => Kind::ReduceScatter, [from, to], count, [kind, op];
    ncclAllReduce(from: u64, to: u64, count: usize, kind: u32, op: u32) => Kind::AllReduce, [from, to], count, [kind, op];
    ncclBroadcast(from: u64, to: u64, count: usize, kind: u32, root: u32) => Kind::Broadcast(root as usize), [from, to], count, [kind, 0];
    ncclSend(from: u64, count: usize, kind: u32, peer: u32) => Kind::Send(peer as usize), [from, 0], count, [kind, 0];
    ncclRecv(to: u64, count: usize, kind: u32, peer: u32) => Kind::Receive(peer as usize), [0, to], count, [kind, 0];
}
