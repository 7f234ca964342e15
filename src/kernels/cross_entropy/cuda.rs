//! Launches `cuda/cross_entropy.cu`.

use super::{Outputs, Problem};
use crate::device::{Cuda, Launch};
use crate::error::Result;
use crate::kernels::cuda::args::{Array, Fault};
use crate::kernels::cuda::kernel_argument;
use crate::tensor::Tensor;

kernel_argument! {
    struct CrossEntropyTargets {
        classes: Array,
        ignore_index: i64,
    }

    struct CrossEntropyOutputs {
        loss: Array,
        log_sum_exp: Array,
        statistics: Array,
    }

    struct CrossEntropyForward {
        logits: Array,
        targets: CrossEntropyTargets,
        outputs: CrossEntropyOutputs,
        rows: usize,
        columns: usize,
        first_class: usize,
        total_classes: usize,
        fault: Fault,
    }

    struct CrossEntropyMerge {
        shard_statistics: Array,
        targets: CrossEntropyTargets,
        outputs: CrossEntropyOutputs,
        rows: usize,
        shards: usize,
    }

    struct CrossEntropyBackward {
        logits: Array,
        targets: CrossEntropyTargets,
        statistics: Array,
        grad_loss: Array,
        grad_log_sum_exp: Array,
        grad_logits: Array,
        rows: usize,
        columns: usize,
        first_class: usize,
    }
}

impl From<&Problem> for CrossEntropyTargets {
    fn from(problem: &Problem) -> Self {
        // No 32-bit target equals `i64::MAX`, so that ignores nothing.
        Self { classes: Array::from(&problem.targets), ignore_index: problem.ignore_index.map_or(i64::MAX, i64::from) }
    }
}

impl From<&Outputs> for CrossEntropyOutputs {
    fn from(Outputs { loss, log_sum_exp, statistics }: &Outputs) -> Self {
        Self { loss: loss.into(), log_sum_exp: log_sum_exp.into(), statistics: statistics.into() }
    }
}

pub fn forward(cuda: Cuda<'_>, problem: &Problem) -> Result<Outputs> {
    let shape = problem.logits.shape();
    let outputs = Outputs::allocate(cuda.device, problem)?;
    let arguments = CrossEntropyForward {
        logits: Array::from(&problem.logits),
        targets: problem.into(),
        outputs: CrossEntropyOutputs::from(&outputs),
        rows: shape.rows(),
        columns: shape.columns(),
        first_class: problem.first_class,
        total_classes: problem.total_classes,
        fault: cuda.into(),
    };
    cuda.launch(Launch::warp_per_item("cross_entropy", "forward", shape.rows()), &arguments)?;
    Ok(outputs)
}

pub fn merge(cuda: Cuda<'_>, problem: &Problem, shard_statistics: &Tensor, shards: usize) -> Result<Outputs> {
    let rows = problem.logits.shape().rows();
    let outputs = Outputs::allocate(cuda.device, problem)?;
    let arguments = CrossEntropyMerge {
        shard_statistics: shard_statistics.into(),
        targets: problem.into(),
        outputs: CrossEntropyOutputs::from(&outputs),
        rows,
        shards,
    };
    cuda.launch(Launch::thread_per_item("cross_entropy", "merge", rows), &arguments)?;
    Ok(outputs)
}

pub fn backward(
    cuda: Cuda<'_>,
    problem: &Problem,
    statistics: &Tensor,
    grad_loss: &Tensor,
    grad_log_sum_exp: Option<&Tensor>,
) -> Result<Tensor> {
    let shape = problem.logits.shape();
    let grad_logits = Tensor::empty(cuda.device, shape, problem.logits.dtype())?;
    let arguments = CrossEntropyBackward {
        logits: Array::from(&problem.logits),
        targets: problem.into(),
        statistics: statistics.into(),
        grad_loss: grad_loss.into(),
        grad_log_sum_exp: grad_log_sum_exp.into(),
        grad_logits: Array::from(&grad_logits),
        rows: shape.rows(),
        columns: shape.columns(),
        first_class: problem.first_class,
    };
    cuda.launch(Launch::warp_per_item("cross_entropy", "backward", shape.rows()), &arguments)?;
    Ok(grad_logits)
}
