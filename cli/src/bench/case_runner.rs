//! Runs the steps of one case, with all ranks in lockstep.

use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};
use ottava::limits;
use ottava::prelude::*;

use super::benchmark::{Benchmark, RankContext, Roofline, TimedStep};
use super::measurement::Measurement;
use super::reference;
use crate::runtime::is_gpu;

/// A message that holds numbers starts with this byte. Any other message is the text of an error.
const SUCCESS_TAG: u8 = 0;

/// Gathers `N` numbers from each rank. If `local` is an error on any rank, the call fails on all, so that none is left
/// waiting in a later collective.
pub fn all_gather_or_fail<const N: usize>(mesh: &Mesh, label: &str, local: Result<[f64; N]>) -> Result<Vec<[f64; N]>> {
    let message = match &local {
        Ok(numbers) => {
            [SUCCESS_TAG].into_iter().chain(numbers.iter().flat_map(|number| number.to_le_bytes())).collect()
        }
        Err(cause) => format!("{cause:#}").into_bytes(),
    };
    let messages = mesh.exchange(label, &message);
    // This rank's own error says more than a failure of the exchange would.
    local?;

    let mut by_rank = Vec::new();
    for (rank, message) in messages?.iter().enumerate() {
        let Some((&SUCCESS_TAG, payload)) = message.split_first() else {
            bail!("rank {rank} failed: {}", String::from_utf8_lossy(message));
        };
        let (numbers, _) = payload.as_chunks();
        by_rank.push(std::array::from_fn(|index| f64::from_le_bytes(numbers[index])));
    }
    Ok(by_rank)
}

/// How long one step took on the slowest rank.
pub struct StepTime {
    pub seconds: f64,
    /// The wall time that also covers the step's preparation.
    pub total_seconds: f64,
}

/// One rank's state while a case is being timed.
pub struct CaseRunner<'a> {
    pub name: String,
    rank: RankContext<'a>,
    step: TimedStep<'a>,
    pub measurement: Measurement,
    /// The sum of [`StepTime::total_seconds`] over the recorded steps, which `--duration` bounds.
    pub elapsed_seconds: f64,
    /// Whether to queue an untimed step first, which keeps a GPU busy while the host queues the timed one.
    should_queue_untimed_step: bool,
}

impl<'a> CaseRunner<'a> {
    /// Builds the step of `case`. If that fails on one rank, it fails on all.
    pub fn new<B: Benchmark>(
        bench: &'a B,
        case: &B::Case,
        rank: RankContext<'a>,
        wants_device_clock: bool,
    ) -> Result<Self> {
        let name = bench.case_name(case);
        let step = bench.build_step(case, rank);
        let local_error_rate = match &step {
            Ok(step) => Ok([step.error_rate.unwrap_or(0.0)]),
            Err(cause) => Err(anyhow!("{cause:#}")),
        };
        let error_rates = all_gather_or_fail(rank.mesh, &name, local_error_rate)?.concat();

        let mut step = step?;
        step.uses_device_clock |= wants_device_clock;
        let mut measurement = Measurement::default();
        if step.error_rate.is_some() {
            measurement.error_rate = Some(error_rates.into_iter().fold(0.0, f64::max));
        }
        let should_queue_untimed_step = wants_device_clock && is_gpu(rank.mesh.device());
        Ok(Self { name, rank, step, measurement, elapsed_seconds: 0.0, should_queue_untimed_step })
    }

    /// Runs one step between two barriers, without recording its time.
    pub fn run_step(&mut self) -> Result<StepTime> {
        let mesh = self.rank.mesh;
        let start = Instant::now();
        let prepared = self.prepare_step();
        all_gather_or_fail(mesh, "the start of a step", prepared.map(|()| []))?;

        let local_times = self.time_step().map(|time| [time.as_secs_f64(), start.elapsed().as_secs_f64()]);
        // A time of zero would make the rates infinite.
        let mut slowest = StepTime { seconds: f64::MIN_POSITIVE, total_seconds: f64::MIN_POSITIVE };
        for [seconds, total_seconds] in all_gather_or_fail(mesh, "the end of a step", local_times)? {
            slowest.seconds = slowest.seconds.max(seconds);
            slowest.total_seconds = slowest.total_seconds.max(total_seconds);
        }
        Ok(slowest)
    }

    fn prepare_step(&mut self) -> Result<()> {
        (self.step.prepare)()?;
        Ok(self.rank.mesh.device().synchronize()?)
    }

    fn time_step(&mut self) -> Result<Duration> {
        let device = self.rank.mesh.device();
        if self.should_queue_untimed_step {
            (self.step.run)()?;
            (self.step.prepare)()?;
        }

        let uses_device_clock = self.step.uses_device_clock;
        let mut run = || (self.step.run)().map(drop);
        let mut device_time = None;
        let start = Instant::now();
        let result = if uses_device_clock {
            let (result, time) = device.time(run)?;
            device_time = Some(time);
            result
        } else {
            run()
        };
        // Even a step that failed is waited for, so that its kernels do not run into the next case.
        let synchronized = device.synchronize();
        result?;
        synchronized?;
        Ok(device_time.unwrap_or_else(|| start.elapsed()))
    }

    /// Measures the step's roofline, and keeps the higher of this and any earlier measurement.
    pub fn measure_peak_rate(&mut self) -> Result<()> {
        let mesh = self.rank.mesh;
        let local_rate = match self.step.roofline {
            Roofline::None => return Ok(()),
            Roofline::Flops(dtype) => limits::flops(mesh.device(), dtype),
            Roofline::Bandwidth(bytes) => limits::copy_bandwidth(mesh.device(), bytes / 2).map(Some),
        };
        // A device that has no peak rate for the dtype sends NaN, which the sum keeps.
        let local_rate = local_rate.map(|rate| [rate.unwrap_or(f64::NAN)]).map_err(Into::into);
        let total_rate: f64 = all_gather_or_fail(mesh, "the limit", local_rate)?.concat().into_iter().sum();
        if total_rate.is_finite() {
            let earlier_rate = self.measurement.peak_rate.unwrap_or(total_rate);
            self.measurement.peak_rate = Some(total_rate.max(earlier_rate));
        }
        Ok(())
    }

    /// Checks the step's outputs, if the benchmark asks for that. Call it after the timed steps, so that it tests the
    /// same CUDA graph and the same tuned kernels.
    pub fn compare_with_cpu<B: Benchmark>(&mut self, bench: &B, case: &B::Case) -> Result<()> {
        let mesh = self.rank.mesh;
        let Some(tolerance) = bench.tolerance(case, mesh.device()) else { return Ok(()) };
        let local_error_rate = reference::error_rate(bench, case, &mut self.step, self.rank, tolerance);
        let by_rank = all_gather_or_fail(mesh, "the comparison with the CPU", local_error_rate.map(|rate| [rate]))?;
        self.measurement.error_rate = by_rank.concat().into_iter().chain(self.measurement.error_rate).reduce(f64::max);
        Ok(())
    }
}
