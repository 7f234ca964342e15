use std::hint::black_box;

use crate::device::Cpu;
use crate::kernels::cpu::{F, Span, dispatch};

/// More than two units with a latency of four or five cycles can have under way.
const CHAINS: usize = 12;
/// Several, so that a thread that starts late costs little.
const TASKS_PER_THREAD: usize = 8;

pub fn spin(cpu: Cpu<'_>, rounds: usize) -> f64 {
    let (isa, tasks) = (cpu.isa, TASKS_PER_THREAD * cpu.device.threads());
    cpu.for_each(usize::MAX, 0..tasks, |_| {
        dispatch!(isa, |s| {
            let (factor, term, mut sums) =
                (F::all(s, black_box(0.5)), F::all(s, black_box(1.0)), [F::all(s, 0.0); CHAINS]);
            for sum in &mut sums {
                *sum = F::all(s, black_box(1.0));
            }
            for _ in 0..rounds {
                for sum in &mut sums {
                    *sum = sum.mul_add(factor, term);
                }
            }
            for sum in sums {
                black_box(sum.sum());
            }
        })
    });
    rounds as f64 * (tasks * CHAINS * dispatch!(isa, |s| Span::<_, true>::lanes(s))) as f64
}
