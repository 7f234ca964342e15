//! The operations of `ops` on a GPU: against the references that the CPU meets, against the CPU, and in a graph.

use super::{ONE_GPU, interpreter_log_of, launches, on_gpu};
use crate::common::*;
use crate::ops::{FLOATS, along_axis, binary, every_operation, products, selection, unary, views};

#[test]
fn functions_of_one_tensor_are_right() {
    on_gpu(ONE_GPU, |gpu| {
        unary::check_values(gpu)?;
        unary::check_independence(gpu)
    });
}

#[test]
fn operations_that_broadcast_are_right() {
    on_gpu(ONE_GPU, |gpu| {
        binary::check_values(gpu)?;
        binary::check_comparisons(gpu)?;
        binary::check_choices(gpu)
    });
}

#[test]
fn softmaxes_and_running_sums_are_right() {
    on_gpu(ONE_GPU, |gpu| {
        along_axis::check_softmaxes(gpu)?;
        along_axis::check_running_sums(gpu)?;
        along_axis::check_independence(gpu)
    });
}

#[test]
fn selections_are_right() {
    on_gpu(ONE_GPU, |gpu| {
        selection::check_top_k(gpu)?;
        selection::check_top_k_of(&random(gpu, &[70_001], 0), 50, 0)?;
        selection::check_take(gpu)?;
        selection::check_bad_indices(gpu)
    });
}

#[test]
fn batched_products_are_right() {
    on_gpu(ONE_GPU, |gpu| {
        products::check_values(gpu)?;
        products::check_independence(gpu)
    });
}

#[test]
fn views_are_right() {
    on_gpu(ONE_GPU, views::check_views);
}

#[test]
fn a_batch_of_products_is_one_launch() {
    let Some(log) = interpreter_log_of("sm_89", &[], |gpu| {
        for size in [4, 20] {
            let matrices = full(gpu, &[30, size, size], 1.0);
            ops::batched_matmul(&matrices, &matrices)?;
        }
        Ok(())
    }) else {
        return;
    };
    assert_eq!(["", "batched_small", "exact"].map(|kernel| launches(&log, kernel).len()), [2, 1, 1]);
}

/// A capture fails if an operation waits for the device or copies from the host.
#[test]
fn every_operation_replays_in_a_graph_and_matches_the_cpu() {
    on_gpu(ONE_GPU, |gpu| {
        let unused_model = linear(gpu, 1, 1);
        let autocast = Autocast::new(gpu, None)?;
        for dtype in FLOATS {
            let mut graph = Graph::training(&autocast, &unused_model, |_, inputs| every_operation::results(&inputs[0]));
            for seed in 0..4 {
                let input = ops::cast(&random(&cpu(), &[3, 21], seed), dtype)?;
                let found = graph.run(&[input.to_device(gpu)?])?;
                every_operation::assert_agree(&found, &every_operation::results(&input)?);
            }
            assert!(graph.replays() > 0);
        }
        Ok(())
    });
}
