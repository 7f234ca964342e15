//! The flags that every benchmark takes, and the loop that times its cases.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Args;
use ottava::prelude::*;

use super::benchmark::{Benchmark, RankContext};
use super::case_runner::{CaseRunner, all_gather_or_fail};
use super::measurement::{Measurement, mean};
use super::report::Report;
use super::sensors::{GpuMonitor, PeakReadings};
use crate::flags::at_least_one;
use crate::output::log;
use crate::plot;
use crate::runtime::Runtime;

/// A case keeps the time of every step, so this bounds its memory.
const MAX_STEPS: usize = 1 << 22;

#[derive(Args)]
pub struct TimingFlags {
    /// Untimed steps first
    #[arg(long, aliases = ["num-warmup", "warmup-iters"], default_value_t = 2)]
    warmup_steps: usize,
    /// Timed steps of each case; 0 for no limit
    #[arg(long, aliases = ["num-steps", "iters"], default_value_t = 10)]
    steps: usize,
    /// End each case after this many seconds of timed steps; 0 for no limit
    #[arg(long, value_name = "SECONDS", default_value_t = 0.0)]
    duration: f64,
    /// Repeat everything. Each metric gets one value per run
    #[arg(long, default_value_t = 1, value_parser = at_least_one)]
    run_count: usize,
    /// Print the mean time of every this many steps as they pass; 0 for never
    #[arg(long, default_value_t = 0)]
    log_n_steps: usize,
    /// Time a GPU's GEMM kernels for each shape first, and use the fastest
    #[arg(long, alias = "tune-gemm")]
    tune: bool,
    /// Time steps by a GPU's own clock, each queued behind an untimed one, which leaves out the host's part
    #[arg(long)]
    device_clock: bool,
    /// Draw the results in this SVG file
    #[arg(long, value_name = "FILE", value_parser = plot::writable_path)]
    plot: Option<PathBuf>,
}

/// What one pass over all cases gave. It is the same on every rank.
struct RunResults {
    /// One for each case.
    measurements: Vec<Result<Measurement>>,
    /// One for each rank.
    readings: Vec<PeakReadings>,
}

impl TimingFlags {
    /// Times `cases`, prints the results, and returns whether all passed. If none ran, the first failure is the error.
    pub fn run<B: Benchmark>(&self, bench: &B, cases: &[B::Case], runtime: &Runtime) -> Result<bool> {
        self.check()?;
        let mut report = Report::start(bench);
        log(format_args!("Timing {} case(s) of {} on {}", cases.len(), bench.name(), runtime.describe()));
        for _ in 0..self.run_count {
            let mut by_rank = runtime.run_on_mesh(&runtime.device, runtime.tp_size, |mesh, parallel| {
                self.run_once(bench, cases, RankContext { mesh, parallel, seed: runtime.seed })
            })?;
            let RunResults { measurements, readings } = by_rank.swap_remove(0);

            for (case, measurement) in cases.iter().zip(measurements) {
                let name = bench.case_name(case);
                match measurement {
                    Ok(measurement) => report.add_case(name, &measurement, bench.results(case, &measurement, runtime)),
                    Err(cause) => report.add_failure(name, cause),
                }
            }
            for (rank, readings) in readings.into_iter().enumerate() {
                report.add_metrics(readings.metrics(rank));
            }
            report.end_run();
        }
        report.finish(runtime, self.plot.as_deref())
    }

    fn check(&self) -> Result<()> {
        let Self { duration, steps, .. } = *self;
        ensure!((0.0..f64::INFINITY).contains(&duration), "--duration is {duration}; use zero or more seconds");
        ensure!(steps > 0 || duration > 0.0, "--steps and --duration are both 0, so the run would never end; set one");
        ensure!(steps <= MAX_STEPS, "--steps is {steps}; the limit is {MAX_STEPS}");
        Ok(())
    }

    fn run_once<B: Benchmark>(&self, bench: &B, cases: &[B::Case], rank: RankContext<'_>) -> Result<RunResults> {
        let monitor = GpuMonitor::start(rank.mesh.device());
        let cases_at_once = if B::SHOULD_INTERLEAVE_CASES { usize::MAX } else { 1 };
        let mut measurements = Vec::new();
        for cases in cases.chunks(cases_at_once) {
            measurements.extend(self.measure_interleaved(bench, cases, rank));
        }

        let local = monitor.and_then(GpuMonitor::stop).unwrap_or(PeakReadings::UNKNOWN);
        let by_rank = all_gather_or_fail(rank.mesh, "the sensors", Ok([local.watts, local.celsius]))?;
        let readings = by_rank.into_iter().map(|[watts, celsius]| PeakReadings { watts, celsius }).collect();
        Ok(RunResults { measurements, readings })
    }

    /// Builds all `cases`, and then times one step of each in turn. One that fails drops out, and the others go on.
    fn measure_interleaved<B: Benchmark>(
        &self,
        bench: &B,
        cases: &[B::Case],
        rank: RankContext<'_>,
    ) -> Vec<Result<Measurement>> {
        let mut runners: Vec<_> = cases.iter().map(|case| self.build_and_warm_up(bench, case, rank)).collect();
        while runners.iter().flatten().any(|runner| !self.is_finished(runner)) {
            for slot in &mut runners {
                if let Ok(runner) = slot
                    && !self.is_finished(runner)
                    && let Err(cause) = self.record_step(runner, rank.mesh)
                {
                    *slot = Err(cause);
                }
            }
        }

        let finish = |runner: Result<CaseRunner<'_>>, case| {
            let mut runner = runner?;
            runner.measure_peak_rate()?;
            runner.compare_with_cpu(bench, case)?;
            Ok(runner.measurement)
        };
        runners.into_iter().zip(cases).map(|(runner, case)| finish(runner, case)).collect()
    }

    fn build_and_warm_up<'a, B: Benchmark>(
        &self,
        bench: &'a B,
        case: &B::Case,
        rank: RankContext<'a>,
    ) -> Result<CaseRunner<'a>> {
        let mesh = rank.mesh;
        let mut runner = CaseRunner::new(bench, case, rank, self.device_clock)?;
        if self.tune {
            mesh.device().warmup(|| runner.run_step())?;
            mesh.group("tensor")?.agree_on_tuning(mesh.device())?;
            if mesh.rank() == 0 {
                log(mesh.device().tuning());
            }
        }
        for _ in 0..self.warmup_steps {
            runner.run_step()?;
        }
        runner.measure_peak_rate()?;
        Ok(runner)
    }

    /// This depends only on times that the ranks have exchanged, so all of them stop after the same step.
    fn is_finished(&self, runner: &CaseRunner<'_>) -> bool {
        let steps = runner.measurement.step_seconds.len();
        let has_enough_steps = steps == self.steps || steps == MAX_STEPS;
        let is_out_of_time = self.duration > 0.0 && runner.elapsed_seconds >= self.duration;
        steps > 0 && (has_enough_steps || is_out_of_time)
    }

    fn record_step(&self, runner: &mut CaseRunner<'_>, mesh: &Mesh) -> Result<()> {
        let time = runner.run_step()?;
        runner.elapsed_seconds += time.total_seconds;
        let step_seconds = &mut runner.measurement.step_seconds;
        step_seconds.push(time.seconds);

        let steps = step_seconds.len();
        if mesh.rank() == 0 && steps.is_multiple_of(self.log_n_steps) {
            let milliseconds = 1e3 * mean(&step_seconds[steps - self.log_n_steps..]);
            log(format_args!("{}: step {steps}, {milliseconds:.3} ms", runner.name));
        }
        Ok(())
    }
}
