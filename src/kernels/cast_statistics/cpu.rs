//! The statistics of a cast on the CPU. A task takes one chunk of the values, and writes one row of results.

use super::RESULT_COLUMNS;
use crate::device::Cpu;
use crate::error::Result;
use crate::kernels::cpu::{F, Floats, dispatch, for_lanes};
use crate::tensor::{DType, Tensor};

const CHUNK: usize = 4096;

pub fn cast_statistics(cpu: Cpu<'_>, values: &Tensor, restored: &Tensor, limit: f32) -> Result<Tensor> {
    let isa = cpu.isa;
    let elements = values.shape().elements();
    let mut partial_results = Tensor::empty(cpu.device, &[elements.div_ceil(CHUNK), RESULT_COLUMNS], DType::F32)?;
    let tasks = partial_results.host_mut::<f32>()?.chunks_mut(RESULT_COLUMNS).enumerate();
    cpu.for_each(elements, tasks, |(chunk, results)| {
        let first = chunk * CHUNK;
        let length = CHUNK.min(elements - first);
        let mut values_buffer = [0.0; CHUNK];
        let mut restored_buffer = [0.0; CHUNK];
        let values = Floats::of(isa, values).get(first, &mut values_buffer[..length]);
        let restored = Floats::of(isa, restored).get(first, &mut restored_buffer[..length]);
        dispatch!(isa, |s| {
            let mut amax = F::all(s, 0.0);
            let mut clipped = F::all(s, 0.0);
            let mut flushed = F::all(s, 0.0);
            let mut not_finite = F::all(s, 0.0);
            for_lanes!(s, length, |at| {
                let magnitude = at.load(values).abs();
                let finite = magnitude.lt(f32::INFINITY).select(magnitude, 0.0);
                amax = amax.max(finite);
                clipped += finite.gt(limit).select(1.0, 0.0);
                flushed += finite.gt(0.0).select(at.load(restored).eq(0.0).select(1.0, 0.0), 0.0);
                not_finite += magnitude.lt(f32::INFINITY).select(0.0, 1.0);
            });
            results.copy_from_slice(&[amax.largest(), clipped.sum(), flushed.sum(), not_finite.sum()]);
        });
    });
    Ok(partial_results)
}
