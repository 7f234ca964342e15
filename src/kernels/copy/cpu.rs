use std::ops::Range;

use crate::device::Cpu;
use crate::error::Result;
use crate::kernels::cpu::take;
use crate::tensor::Tensor;

const BYTES_PER_TASK: usize = 1 << 16;

/// Calls `fill` with the index and the bytes of each run of `length` bytes.
fn for_each_run(
    cpu: Cpu<'_>,
    output: &mut Tensor,
    length: usize,
    fill: impl Fn(usize, &mut [u8]) + Sync,
) -> Result<()> {
    let length = length.max(1);
    let work = output.byte_len() / 8;
    let per_task = BYTES_PER_TASK.div_ceil(length);
    cpu.for_each(work, output.host_mut()?.chunks_mut(per_task * length).enumerate(), |(task, bytes)| {
        (task * per_task..).zip(bytes.chunks_mut(length)).for_each(|(index, run)| fill(index, run));
    });
    Ok(())
}

pub fn join(cpu: Cpu<'_>, axis: usize, pieces: &[(&Tensor, Range<usize>)], output: &mut Tensor) -> Result<()> {
    let unit = output.shape().around(axis).1 * output.dtype().size();
    for_each_run(cpu, output, output.shape()[axis] * unit, |outer, mut to| {
        for (tensor, range) in pieces {
            let from = &tensor.host()[(outer * tensor.shape()[axis] + range.start) * unit..][..range.len() * unit];
            take(&mut to, from.len()).copy_from_slice(from);
        }
    })
}

pub fn swap_axes(cpu: Cpu<'_>, input: &Tensor, first: usize, second: usize, output: &mut Tensor) -> Result<()> {
    let shape = input.shape();
    let from = input.host::<u8>();
    let unit = shape.around(second).1 * input.dtype().size();
    let between = shape[first + 1..second].iter().product::<usize>();
    for_each_run(cpu, output, shape[first] * unit, |run, to| {
        let middle = run % between;
        let late = run / between % shape[second];
        let outer = run / between / shape[second];
        for (early, to) in to.chunks_mut(unit).enumerate() {
            to.copy_from_slice(
                &from[(((outer * shape[first] + early) * between + middle) * shape[second] + late) * unit..][..unit],
            );
        }
    })
}
