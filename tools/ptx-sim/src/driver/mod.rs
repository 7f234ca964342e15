//! The part of the CUDA driver's API that the interpreter answers. Work is done by the time each call returns.
//!
//! Every exported function has the signature and the pointer rules of its namesake in `cuda.h`.
#![allow(unsafe_code, non_snake_case, clippy::missing_safety_doc)]

mod callers;
mod cublaslt;
mod devices;
mod graphs;
mod kernels;
mod memory;
mod modules;
mod nccl;
mod nvml;
mod removals;
mod streams;
mod tensor_maps;

use std::cell::Cell;
use std::collections::HashSet;
use std::fmt::Display;
use std::fs::File;
use std::io::Write;
use std::sync::{LazyLock, Mutex, PoisonError};

use anyhow::{Context, Result};

use crate::ordering::Ordering;
use crate::{Card, Fault, Gpu};

type Status = u32;
/// An opaque pointer, which here is a number from one up.
type Handle = usize;

const INVALID_VALUE: Status = 1;
const OUT_OF_MEMORY: Status = 2;
const NOT_INITIALIZED: Status = 3;
const STUB_LIBRARY: Status = 34;
const NO_DEVICE: Status = 100;
const INVALID_DEVICE: Status = 101;
const INVALID_CONTEXT: Status = 201;
const NO_BINARY_FOR_GPU: Status = 209;
const INVALID_PTX: Status = 218;
const UNSUPPORTED_PTX_VERSION: Status = 222;
const CONTAINED: Status = 226;
const INVALID_HANDLE: Status = 400;
const NOT_FOUND: Status = 500;
const LAUNCH_FAILED: Status = 719;

struct Driver {
    gpus: Vec<Gpu>,
    version: i32,
    memory: usize,
    log: Option<File>,
    /// The card of each stream.
    streams: Vec<usize>,
    nccl_streams: HashSet<usize>,
    /// The host's memory that has been registered.
    pinned: Vec<std::ops::Range<usize>>,
    events: streams::Events,
    graphs: graphs::Graphs,
    ordering: Ordering,
    /// The stream and the name of the call that is being answered.
    stream: usize,
    operation: String,
    loaded: kernels::Loaded,
    removals: Option<removals::Removals>,
    /// As on a GPU, a fault in a kernel fails every later call.
    faulted: bool,
}

static DRIVER: LazyLock<Option<Mutex<Driver>>> =
    LazyLock::new(|| Driver::new().map_err(|cause| refuse(0, cause)).ok().map(Mutex::new));

/// The answer to every call: that of the stub which toolkits ship for linking, or one that came after CUDA 12.4.
static ONLY_STATUS: LazyLock<Option<Status>> = LazyLock::new(|| match std::env::var("PTX_SIM_DRIVER").as_deref() {
    Ok("stub") => Some(STUB_LIBRARY),
    Ok("contained") => Some(CONTAINED),
    _ => None,
});

thread_local! {
    static CURRENT: Cell<Handle> = const { Cell::new(0) };
}

impl Driver {
    fn new() -> Result<Self> {
        let setting = |name: &str, default: &str| std::env::var(name).unwrap_or_else(|_| default.to_owned());
        let card = Card::named(&setting("PTX_SIM_ARCH", "sm_90"))?;
        let processors =
            setting("PTX_SIM_PROCESSORS", &card.processors.to_string()).parse().context("the processors")?;
        let fault = match setting("PTX_SIM_FAULT", "").as_str() {
            "" => None,
            "wgmma" => Some(Fault::Wgmma),
            "tma" => Some(Fault::Tma),
            "machine-code" => Some(Fault::MachineCode),
            "cubin" => Some(Fault::Cubin),
            "compiler" => Some(Fault::Compiler),
            other => anyhow::bail!("no fault is called {other:?}; use wgmma, tma, machine-code, cubin or compiler"),
        };
        let card = Card { processors, fault, needs_every_proxy_fence: true, ..card };
        let devices: u8 = setting("PTX_SIM_DEVICES", "1").parse().context("the number of devices")?;
        let log = std::env::var_os("PTX_SIM_LOG").map(|path| File::options().create(true).append(true).open(path));
        Ok(Self {
            gpus: (0..devices.into()).map(|ordinal| Gpu::new(card, ordinal)).collect(),
            version: setting("PTX_SIM_DRIVER", "13000").parse().context("the driver's version")?,
            memory: setting("PTX_SIM_MEMORY", "4294967296").parse().context("the bytes of memory")?,
            log: log.transpose().context("the log")?,
            streams: Vec::new(),
            nccl_streams: HashSet::new(),
            pinned: Vec::new(),
            events: streams::Events::default(),
            graphs: graphs::Graphs::default(),
            ordering: Ordering::default(),
            stream: 0,
            operation: String::new(),
            loaded: kernels::Loaded::default(),
            removals: std::env::var_os("PTX_SIM_REMOVALS").map(|path| removals::Removals::new(path.into())),
            faulted: false,
        })
    }

    /// The card whose context is current on this thread.
    fn current(&self) -> Result<usize, Status> {
        CURRENT.get().checked_sub(1).filter(|&ordinal| ordinal < self.gpus.len()).ok_or(INVALID_CONTEXT)
    }

    /// Puts this call on `stream`, which must be the current card's, and returns that card.
    ///
    /// A card's default stream counts as one more, which waits for no other.
    fn on_stream(&mut self, stream: Handle) -> Result<usize, Status> {
        let ordinal = self.current()?;
        self.graphs.check_not_capturing(stream)?;
        self.stream = if stream == 0 { usize::MAX - ordinal } else { stream };
        self.operation = "a copy, fill or library call".to_owned();
        if stream == 0 || self.streams.get(stream - 1) == Some(&ordinal) { Ok(ordinal) } else { Err(INVALID_HANDLE) }
    }

    /// Checks the memory that this call touched against the work on other streams.
    fn check_order(&mut self) -> Result<(), Status> {
        let touches: Vec<_> = self.gpus.iter_mut().flat_map(|gpu| gpu.global.take_touches()).collect();
        if touches.is_empty() {
            return Ok(());
        }
        let result = self.ordering.run(self.stream, &self.operation, touches);
        self.faulted |= result.is_err();
        result.map_err(|cause| refuse(LAUNCH_FAILED, cause))
    }

    /// Appends one JSON object to the log. `fields` starts with a comma, or is empty.
    fn record(&mut self, event: &str, fields: impl Display) {
        if let Some(log) = &mut self.log {
            let _ = log.write_all(
                format!("{{\"event\":\"{event}\",\"device\":{}{fields}}}\n", CURRENT.get().saturating_sub(1))
                    .as_bytes(),
            );
        }
    }
}

/// Says why, since a status cannot.
fn refuse(status: Status, cause: anyhow::Error) -> Status {
    // In one piece, so that the lines of several processes do not mix.
    let _ = std::io::stderr().write_all(format!("ptx-sim: {cause:#}\n").as_bytes());
    status
}

fn call(work: impl FnOnce(&mut Driver) -> Result<(), Status>) -> Status {
    if let Some(status) = *ONLY_STATUS {
        return status;
    }
    let Some(driver) = DRIVER.as_ref() else { return NOT_INITIALIZED };
    let mut driver = driver.lock().unwrap_or_else(PoisonError::into_inner);
    if driver.faulted { LAUNCH_FAILED } else { work(&mut driver).and(driver.check_order()).err().unwrap_or(0) }
}

/// [`call`] with a result, for a pointer that the API lets be written.
fn answer<T>(result: Out<'_, T>, work: impl FnOnce(&mut Driver) -> Result<T, Status>) -> Status {
    call(|driver| {
        result.ok_or(INVALID_VALUE)?.write(work(driver)?);
        Ok(())
    })
}

/// Where a function puts a result.
type Out<'a, T> = Option<&'a mut std::mem::MaybeUninit<T>>;
