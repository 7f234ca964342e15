use std::hint::black_box;

use crate::device::Cpu;
use crate::kernels::cpu::{Arithmetic, F, Multiplier, Span, dispatch, dispatch_multiplier};
use crate::tensor::DType;

/// As many as two units with a latency of six cycles can have under way.
const CHAINS: usize = 12;
/// Several, so that a thread that starts late costs little.
const TASKS_PER_THREAD: usize = 8;

pub fn spin(cpu: Cpu<'_>, dtype: DType, rounds: usize) -> f64 {
    let isa = cpu.isa;
    let tasks = TASKS_PER_THREAD * cpu.device.threads();
    let dot = isa.bf16_dot().filter(|_| !matches!(dtype, DType::F32 | DType::F16));
    let arithmetic = dot.map_or(isa.into(), Arithmetic::Pairs);
    cpu.for_each(usize::MAX, 0..tasks, |_| {
        dispatch_multiplier!(arithmetic, |m| {
            let s = m.lanes();
            let factor = F::all(s, black_box(0.5));
            let term = F::all(s, black_box(1.0));
            let mut sums = [F::all(s, 0.0); CHAINS];
            for sum in &mut sums {
                *sum = F::all(s, black_box(1.0));
            }
            for _ in 0..rounds {
                for sum in &mut sums {
                    *sum = m.multiply_add([factor, term], *sum);
                }
            }
            for sum in sums {
                black_box(sum.sum());
            }
        })
    });
    rounds as f64
        * (tasks * CHAINS * arithmetic.products_per_lane() * dispatch!(isa, |s| Span::<_, true>::lanes(s))) as f64
}
