//! Recording one thread's work on a GPU as a CUDA graph.
//!
//! The work goes to a stream of its own meanwhile, so that other threads can go on using the GPU.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::{CUgraph, CUgraphExec, CUstream, CUstream_flags, CUstreamCaptureMode};

use super::driver::call;
use super::{ForeignBuffer, Gpu, GpuMemory, Zeros};
use crate::error::{Result, ensure};

const NAME: &str = "graph capture";

thread_local! {
    static CAPTURE: RefCell<Option<Capture>> = const { RefCell::new(None) };
}

struct Capture {
    ordinal: usize,
    stream: CUstream,
    /// By address, and with whether it was allocated during the capture.
    memory: HashMap<u64, (Arc<GpuMemory>, bool)>,
    foreign: Vec<Arc<ForeignBuffer>>,
    zeros: Zeros,
}

fn with_capture<T>(work: impl FnOnce(&mut Capture) -> T) -> Option<T> {
    CAPTURE.try_with(|capture| capture.borrow_mut().as_mut().map(work)).ok().flatten()
}

/// Keeps `memory` from the pool for as long as the graph lives, if one is being captured.
pub(in crate::device) fn note_use(memory: &Arc<GpuMemory>, is_new: bool) {
    with_capture(|capture| {
        capture.memory.entry(memory.address).or_insert_with(|| (Arc::clone(memory), is_new));
    });
}

/// Likewise keeps another library's memory alive.
pub(in crate::device) fn note_foreign_use(memory: &Arc<ForeignBuffer>) {
    with_capture(|capture| capture.foreign.push(Arc::clone(memory)));
}

/// Runs `work` as if this thread were not capturing.
pub(super) fn outside<T>(work: impl FnOnce() -> T) -> T {
    let capture = CAPTURE.try_with(RefCell::take).ok().flatten();
    let result = work();
    if capture.is_some() {
        CAPTURE.set(capture);
    }
    result
}

/// Whether unused `memory` may be handed out: no graph has it, or it is scratch memory of the one being captured.
pub(in crate::device) fn is_available(memory: &Arc<GpuMemory>) -> bool {
    let is_scratch = |capture: &mut Capture| capture.memory.get(&memory.address).is_some_and(|entry| entry.1);
    Arc::strong_count(memory) == 1 || with_capture(is_scratch).unwrap_or(false)
}

/// Swaps `zeros` with the capture's own, since each replay must clear those again. Says if there is a capture.
pub(super) fn swap_zeros(zeros: &mut Zeros) -> bool {
    with_capture(|capture| std::mem::swap(zeros, &mut capture.zeros)).is_some()
}

/// Fails if this thread is capturing. `what` is something that a replay could not repeat.
pub(super) fn refuse(what: &str) -> Result<()> {
    ensure!(with_capture(|_| ()).is_none(), State, NAME, "a graph cannot hold {what}");
    Ok(())
}

/// Work that can be launched any number of times, with all the memory that it touches.
pub(crate) struct Recording {
    gpu: &'static Gpu,
    executable: CUgraphExec,
    memory: Vec<(Arc<GpuMemory>, bool)>,
    _foreign: Vec<Arc<ForeignBuffer>>,
}

// SAFETY: the driver's handles may be used from any thread, and launching takes `&mut self`.
unsafe impl Send for Recording {}
// SAFETY: likewise.
unsafe impl Sync for Recording {}

/// Ends the capture, even if the work panics.
struct Capturing(CUstream);

impl Capturing {
    fn end(&self) -> (Result<CUgraph>, Option<Capture>) {
        let mut graph = null_mut();
        // SAFETY: the stream is live, and the result goes to a live variable.
        (unsafe { call!(cuStreamEndCapture(self.0, &mut graph)) }.map(|()| graph), CAPTURE.take())
    }
}

impl Drop for Capturing {
    fn drop(&mut self) {
        let unfinished = with_capture(|_| ()).and_then(|()| self.end().0.ok());
        // SAFETY: both are ours. This fails only once the context has.
        unsafe {
            let _ = unfinished.map(|graph| call!(cuGraphDestroy(graph)));
            let _ = call!(cuStreamDestroy_v2(self.0));
        }
    }
}

impl Gpu {
    /// Where this thread's kernels, fills and copies go.
    pub(super) fn working_stream(&self) -> Result<CUstream> {
        let (ordinal, stream) = with_capture(|own| (own.ordinal, own.stream)).unwrap_or((self.ordinal, self.stream));
        ensure!(
            ordinal == self.ordinal,
            State,
            NAME,
            "a graph of cuda:{ordinal} cannot hold work on cuda:{}",
            self.ordinal
        );
        Ok(stream)
    }

    /// Records what `work` would queue, and runs none of it.
    pub fn capture<T>(&'static self, work: impl FnOnce() -> Result<T>) -> Result<(T, Recording)> {
        refuse("another graph")?;
        self.enter()?;
        let mut stream = null_mut();
        let mut executable = null_mut();
        // SAFETY: the result goes to a live variable.
        unsafe { call!(cuStreamCreate(&mut stream, CUstream_flags::CU_STREAM_NON_BLOCKING as u32)) }?;
        let capturing = Capturing(stream);
        // SAFETY: the stream is new. The relaxed mode lets the pool allocate and free.
        unsafe { call!(cuStreamBeginCapture_v2(stream, CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED)) }?;
        CAPTURE.set(Some(Capture {
            ordinal: self.ordinal,
            stream,
            memory: HashMap::new(),
            foreign: Vec::new(),
            zeros: None,
        }));
        let result = work()?;
        self.enter()?;
        let (graph, capture) = capturing.end();
        let (memory, foreign) =
            capture.map(|own| (own.memory.into_values().collect(), own.foreign)).unwrap_or_default();
        let graph = graph?;
        // SAFETY: the graph is ours, and its executable form does not need it.
        unsafe { call!(cuGraphInstantiateWithFlags(&mut executable, graph, 0)).and(call!(cuGraphDestroy(graph))) }?;
        Ok((result, Recording { gpu: self, executable, memory, _foreign: foreign }))
    }
}

impl Recording {
    /// How many buffers from the capture some tensor still has. Each launch overwrites them.
    pub fn buffers_in_use(&self) -> usize {
        let unused = self.gpu.pool.cached_addresses();
        self.memory.iter().filter(|(memory, is_new)| *is_new && !unused.contains(&memory.address)).count()
    }

    pub fn launch(&mut self) -> Result<()> {
        refuse("another graph")?;
        self.gpu.enter()?;
        // SAFETY: the graph is live, and so is all its memory.
        unsafe { call!(cuGraphLaunch(self.executable, self.gpu.stream)) }
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        // SAFETY: it is ours, and the driver frees it only after its last launch.
        let _ = self.gpu.enter().and_then(|()| unsafe { call!(cuGraphExecDestroy(self.executable)) });
    }
}
