//! The multiply-add loop that measures the peak of the CPU.

use std::hint::black_box;

use crate::device::Cpu;
use crate::kernels::cpu::{Arithmetic, F, Multiplier, Span, dispatch, dispatch_multiplier};
use crate::tensor::DType;

/// Independent accumulators. Two FMA units with a latency of six cycles can have this many in flight.
const CHAINS: usize = 12;
/// With several tasks each, other threads can make up for one that starts late.
const TASKS_PER_THREAD: usize = 8;

pub fn run_multiply_adds(cpu: Cpu<'_>, dtype: DType, rounds: usize) -> f64 {
    let isa = cpu.isa;
    let tasks = TASKS_PER_THREAD * cpu.device.threads();
    let arithmetic = match isa.bf16_dot() {
        Some(dot) if !matches!(dtype, DType::F32 | DType::F16) => Arithmetic::Bf16Pairs(dot),
        _ => isa.into(),
    };
    // The largest estimate of the work, so that every thread takes part.
    let work = usize::MAX;
    cpu.for_each(work, 0..tasks, |_| {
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
                    *sum = m.multiply_add(factor, term, *sum);
                }
            }
            for sum in sums {
                black_box(sum.sum());
            }
        })
    });
    let lanes = dispatch!(isa, |s| Span::<_, true>::lanes(s));
    rounds as f64 * (tasks * CHAINS * arithmetic.products_per_lane() * lanes) as f64
}
