//! Launches `cuda/cross_entropy.cu`.

use super::{Outputs, Problem, STATISTICS_PER_ROW};
use crate::device::{Cuda, Launch};
use crate::error::Result;
use crate::kernels::cuda::args::{Array, Fault, Real};
use crate::kernels::cuda::kernel_argument;
use crate::tensor::{DType, Tensor};

/// The columns of a row that one warp takes, as in `cuda/cross_entropy.cu`.
const SEGMENT_COLUMNS: usize = 4096;

kernel_argument! {
    struct CrossEntropyTargets {
        classes: Array,
        ignore_index: i64,
        total_classes: usize,
        label_smoothing: Real,
        z_loss: Real,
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
        Self {
            classes: Array::from(&problem.targets),
            // No 32-bit target equals `i64::MAX`, so that ignores nothing.
            ignore_index: problem.ignore_index.map_or(i64::MAX, i64::from),
            total_classes: problem.total_classes,
            label_smoothing: problem.label_smoothing.into(),
            z_loss: problem.z_loss.into(),
        }
    }
}

impl From<&Outputs> for CrossEntropyOutputs {
    fn from(Outputs { loss, log_sum_exp, statistics }: &Outputs) -> Self {
        Self { loss: loss.into(), log_sum_exp: log_sum_exp.into(), statistics: statistics.into() }
    }
}

pub fn forward(cuda: Cuda<'_>, problem: &Problem) -> Result<Outputs> {
    let shape = problem.logits.shape();
    let segments = shape.columns().div_ceil(SEGMENT_COLUMNS);
    if segments == 1 {
        let outputs = Outputs::allocate(cuda.device, problem)?;
        launch_forward(cuda, problem, segments, CrossEntropyOutputs::from(&outputs))?;
        return Ok(outputs);
    }
    // The segments of a row are merged as the shards of a vocabulary are.
    let statistics = Tensor::empty(cuda.device, &[segments * shape.rows(), STATISTICS_PER_ROW], DType::F32)?;
    let outputs =
        CrossEntropyOutputs { loss: Array::NONE, log_sum_exp: Array::NONE, statistics: Array::from(&statistics) };
    launch_forward(cuda, problem, segments, outputs)?;
    merge(cuda, problem, &statistics, segments)
}

fn launch_forward(cuda: Cuda<'_>, problem: &Problem, segments: usize, outputs: CrossEntropyOutputs) -> Result<()> {
    let shape = problem.logits.shape();
    let arguments = CrossEntropyForward {
        logits: Array::from(&problem.logits),
        targets: problem.into(),
        outputs,
        rows: shape.rows(),
        columns: shape.columns(),
        first_class: problem.first_class,
        fault: cuda.into(),
    };
    cuda.launch(Launch::warp_per_item("cross_entropy", "forward", segments * shape.rows()), &arguments)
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
    mut problem: Problem,
    statistics: &Tensor,
    grad_loss: &Tensor,
    grad_log_sum_exp: Option<&Tensor>,
) -> Result<Tensor> {
    let shape = *problem.logits.shape();
    let grad_logits = if problem.logits.is_unshared() {
        // Memory that another library owns is still copied.
        problem.logits.make_unique()?;
        problem.logits.clone()
    } else {
        Tensor::empty(cuda.device, &shape, problem.logits.dtype())?
    };
    let arguments = CrossEntropyBackward {
        logits: Array::from(&problem.logits),
        targets: CrossEntropyTargets::from(&problem),
        statistics: statistics.into(),
        grad_loss: grad_loss.into(),
        grad_log_sum_exp: grad_log_sum_exp.into(),
        grad_logits: Array::from(&grad_logits),
        rows: shape.rows(),
        columns: shape.columns(),
        first_class: problem.first_class,
    };
    let segments = shape.columns().div_ceil(SEGMENT_COLUMNS);
    cuda.launch(Launch::warp_per_item("cross_entropy", "backward", segments * shape.rows()), &arguments)?;
    Ok(grad_logits)
}
