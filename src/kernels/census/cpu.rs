use crate::device::Cpu;
use crate::error::Result;
use crate::kernels::cpu::{F, Floats, dispatch, for_lanes};
use crate::tensor::{DType, Tensor};

const RUN: usize = 4096;

pub fn census(cpu: Cpu<'_>, values: &Tensor, restored: &Tensor, limit: f32) -> Result<Tensor> {
    let isa = cpu.isa;
    let elements = values.shape().elements();
    let mut rows = Tensor::empty(cpu.device, &[elements.div_ceil(RUN), 4], DType::F32)?;
    cpu.for_each(elements, rows.host_mut::<f32>()?.chunks_mut(4).enumerate(), |(run, row)| {
        let mut rooms = [[0.0; RUN]; 2];
        let length = RUN.min(elements - run * RUN);
        let [first, second] = rooms.each_mut().map(|room| &mut room[..length]);
        let values = Floats::of(isa, values).get(run * RUN, first);
        let restored = Floats::of(isa, restored).get(run * RUN, second);
        dispatch!(isa, |s| {
            let [mut amax, mut clipped, mut flushed, mut bad] = [F::all(s, 0.0); 4];
            for_lanes!(s, length, |at| {
                let size = at.load(values).abs();
                let finite = size.lt(f32::INFINITY).select(size, 0.0);
                amax = amax.max(finite);
                clipped += finite.gt(limit).select(1.0, 0.0);
                flushed += finite.gt(0.0).select(at.load(restored).eq(0.0).select(1.0, 0.0), 0.0);
                bad += size.lt(f32::INFINITY).select(0.0, 1.0);
            });
            row.copy_from_slice(&[amax.largest(), clipped.sum(), flushed.sum(), bad.sum()]);
        });
    });
    Ok(rows)
}
