use super::{Moments, Rule};
use crate::device::{Cuda, Launch};
use crate::error::Result;
use crate::kernels::cuda::words;
use crate::tensor::{Tensor, Window};

pub fn update(
    cuda: Cuda<'_>,
    rule: Rule,
    weights: Window<'_>,
    (gradient, factor): (&Tensor, Option<&Tensor>),
    moments: &mut Moments,
    norm: &Tensor,
) -> Result<()> {
    let Moments { mean, variance, master, updates } = moments;
    let elements = weights.elements.len();
    [&mut *mean, variance, updates].into_iter().chain(master.as_mut()).try_for_each(Tensor::make_unique)?;
    let rule = words![rule.learning_rate, rule.betas.0, rule.betas.1, rule.epsilon, rule.weight_decay];
    let arguments =
        words![weights.writable()?, *master, gradient, *mean, *variance, *updates, norm, factor, elements, rule];
    Launch::one_thread("adamw", "count_update").run(cuda, arguments.clone())?;
    Launch::grid_stride("adamw", "update", elements.div_ceil(4)).run(cuda, arguments)
}
