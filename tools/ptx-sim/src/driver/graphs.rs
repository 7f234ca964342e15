//! CUDA graphs: capturing one stream's work, and running it again.

use super::ffi::*;
use super::state::{Driver, Graph, GraphKind, GraphNode, with_driver, write_result};

fn add_graph(driver: &mut Driver, kind: GraphKind, nodes: Vec<GraphNode>) -> Handle {
    driver.graphs.push(Some(Graph { kind, nodes }));
    driver.graphs.len()
}

/// The graph of `handle`, which must be of this `kind`.
fn find_graph(driver: &Driver, kind: GraphKind, handle: Handle) -> Result<&Graph, Status> {
    match driver.graphs.get(index_of(handle)) {
        Some(Some(graph)) if graph.kind == kind => Ok(graph),
        _ => Err(INVALID_VALUE),
    }
}

fn destroy_graph(kind: GraphKind, handle: Handle) -> Status {
    with_driver(|driver| {
        find_graph(driver, kind, handle)?;
        driver.graphs[index_of(handle)] = None;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamBeginCapture_v2(stream: Handle, mode: u32) -> Status {
    // The other modes forbid calls, such as allocations, that nothing here watches for.
    const RELAXED: u32 = 2;
    with_driver(|driver| {
        driver.use_stream(stream)?;
        if stream == DEFAULT_STREAM || mode != RELAXED {
            return Err(INVALID_VALUE);
        }
        driver.captures.insert(stream, Some(Vec::new()));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamEndCapture(stream: Handle, graph: Out<'_, Handle>) -> Status {
    write_result(graph, |driver| {
        let nodes = driver.captures.remove(&stream).ok_or(ILLEGAL_STATE)?.ok_or(STREAM_CAPTURE_INVALIDATED)?;
        driver.log_with("capture", format_args!(",\"nodes\":{}", nodes.len()));
        Ok(add_graph(driver, GraphKind::Captured, nodes))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphInstantiateWithFlags(executable: Out<'_, Handle>, graph: Handle, flags: u64) -> Status {
    write_result(executable, |driver| {
        if flags != 0 {
            return Err(INVALID_VALUE);
        }
        let nodes = find_graph(driver, GraphKind::Captured, graph)?.nodes.clone();
        Ok(add_graph(driver, GraphKind::Executable, nodes))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphLaunch(executable: Handle, stream: Handle) -> Status {
    with_driver(|driver| {
        driver.use_stream(stream)?;
        driver.log("replay");
        for node in find_graph(driver, GraphKind::Executable, executable)?.nodes.clone() {
            let result = node(driver, stream);
            driver.finish_operation(result)?;
        }
        driver.log("end_of_replay");
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphDestroy(graph: Handle) -> Status {
    destroy_graph(GraphKind::Captured, graph)
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphExecDestroy(executable: Handle) -> Status {
    destroy_graph(GraphKind::Executable, executable)
}
