//! Capturing one stream's work, and running it again.

use std::collections::HashMap;
use std::sync::Arc;

use super::*;

const ILLEGAL_STATE: Status = 401;
const CAPTURE_UNSUPPORTED: Status = 900;
const CAPTURE_INVALIDATED: Status = 901;

/// Work for the given stream.
type Node = Arc<dyn Fn(&mut Driver, Handle) -> Result<(), Status> + Send + Sync>;

#[derive(Default)]
pub(super) struct Graphs {
    /// By stream. A capture that a call has spoilt has no list.
    capturing: HashMap<Handle, Option<Vec<Node>>>,
    /// Graphs and their executable forms, each with whether it is the latter.
    made: Vec<Option<(Vec<Node>, bool)>>,
}

impl Graphs {
    /// What cannot be a node spoils its stream's capture.
    pub fn check_not_capturing(&mut self, stream: Handle) -> Result<(), Status> {
        let Some(nodes) = self.capturing.get_mut(&stream) else { return Ok(()) };
        *nodes = None;
        Err(refuse(CAPTURE_UNSUPPORTED, anyhow::anyhow!("a capture takes only launches, fills and copies on the card")))
    }

    fn add(&mut self, nodes: Vec<Node>, is_executable: bool) -> Handle {
        self.made.push(Some((nodes, is_executable)));
        self.made.len()
    }

    fn get(&self, handle: Handle, is_executable: bool) -> Result<Vec<Node>, Status> {
        let found = self.made.get(handle.wrapping_sub(1)).and_then(Option::as_ref);
        found.filter(|graph| graph.1 == is_executable).map(|graph| graph.0.clone()).ok_or(INVALID_VALUE)
    }

    fn destroy(&mut self, handle: Handle, is_executable: bool) -> Result<(), Status> {
        self.get(handle, is_executable).map(|_| self.made[handle - 1] = None)
    }
}

impl Driver {
    /// Does `work` now, unless `stream` is being captured.
    pub(super) fn submit(
        &mut self,
        stream: Handle,
        work: impl Fn(&mut Self, Handle) -> Result<(), Status> + Send + Sync + 'static,
    ) -> Result<(), Status> {
        match self.graphs.capturing.get_mut(&stream) {
            Some(nodes) => nodes.as_mut().map(|nodes| nodes.push(Arc::new(work))).ok_or(CAPTURE_INVALIDATED),
            None => work(self, stream),
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamBeginCapture_v2(stream: Handle, mode: u32) -> Status {
    // The other modes forbid calls, such as allocations, that nothing here watches for.
    const RELAXED: u32 = 2;
    call(|driver| {
        driver.on_stream(stream)?;
        let is_valid = stream != 0 && mode == RELAXED;
        is_valid.then(|| drop(driver.graphs.capturing.insert(stream, Some(Vec::new())))).ok_or(INVALID_VALUE)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamEndCapture(stream: Handle, graph: Out<'_, Handle>) -> Status {
    answer(graph, |driver| {
        let nodes = driver.graphs.capturing.remove(&stream).ok_or(ILLEGAL_STATE)?.ok_or(CAPTURE_INVALIDATED)?;
        driver.record("capture", format_args!(",\"nodes\":{}", nodes.len()));
        Ok(driver.graphs.add(nodes, false))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphInstantiateWithFlags(executable: Out<'_, Handle>, graph: Handle, flags: u64) -> Status {
    answer(executable, |driver| {
        let nodes = if flags == 0 { driver.graphs.get(graph, false) } else { Err(INVALID_VALUE) }?;
        Ok(driver.graphs.add(nodes, true))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphLaunch(executable: Handle, stream: Handle) -> Status {
    call(|driver| {
        driver.on_stream(stream)?;
        driver.record("replay", "");
        driver
            .graphs
            .get(executable, true)?
            .iter()
            .try_for_each(|node| node(driver, stream).and(driver.check_order()))?;
        driver.record("end_of_replay", "");
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphDestroy(graph: Handle) -> Status {
    call(|driver| driver.graphs.destroy(graph, false))
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphExecDestroy(executable: Handle) -> Status {
    call(|driver| driver.graphs.destroy(executable, true))
}
