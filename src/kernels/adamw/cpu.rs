use super::{Moments, Rule};
use crate::device::Cpu;
use crate::error::Result;
use crate::kernels::cpu::{Floats, dispatch, for_lanes, store, take};
use crate::tensor::{Tensor, Window};

const RUN: usize = 4096;

pub fn update(
    cpu: Cpu<'_>,
    rule: Rule,
    weights: Window<'_>,
    (gradient, factor): (&Tensor, Option<&Tensor>),
    moments: &mut Moments,
    norm: &Tensor,
) -> Result<()> {
    if !norm.host::<f32>()[0].is_finite() {
        return Ok(());
    }
    let updates = &mut moments.updates.host_mut::<i32>()?[0];
    *updates = updates.saturating_add(1);
    let Rule { learning_rate, betas: (beta1, beta2), epsilon, weight_decay } = rule;
    let correction = |beta: f32| 1.0 - f64::from(beta).powi(*updates);
    let step = learning_rate / correction(beta1) as f32;
    let spread = correction(beta2).sqrt().recip() as f32;
    let decay = 1.0 - learning_rate * weight_decay;
    let factor = factor.map_or(1.0, |factor| factor.host::<f32>()[0]);

    let isa = cpu.isa;
    let dtype = weights.tensor.dtype();
    let elements = weights.elements.len();
    let mut master = moments.master.as_mut().map_or(Ok(&mut [][..]), Tensor::host_mut::<f32>)?;
    let runs = moments.mean.host_mut()?.chunks_mut(RUN).zip(moments.variance.host_mut()?.chunks_mut(RUN));
    let runs = runs.zip(weights.host_bytes()?.chunks_mut(RUN * dtype.size())).map(|run| (run, take(&mut master, RUN)));
    cpu.for_each(2 * elements, runs.enumerate(), |(run, (((mean, variance), stored), master))| {
        let mut room = [0.0; RUN];
        let gradient = Floats::of(isa, gradient).get(run * RUN, &mut room[..mean.len()]);
        let exact = if master.is_empty() { bytemuck::cast_slice_mut(stored) } else { &mut *master };
        dispatch!(isa, |s| for_lanes!(s, exact.len(), |at| {
            let g = at.load(gradient) * factor;
            let m = at.load(mean).mul_add(beta1, g * (1.0 - beta1));
            let v = at.load(variance).mul_add(beta2, g * (1.0 - beta2) * g);
            // A mean that no gradient feeds would decay into subnormals, which are slow.
            at.store(mean, m.abs().lt(1e-35).select(0.0, m));
            at.store(variance, v);
            at.store(exact, (m / v.sqrt().mul_add(spread, epsilon)).mul_add(-step, at.load(exact) * decay));
        }));
        if !master.is_empty() {
            store(isa, dtype, master, stored);
        }
    });
    Ok(())
}
