//! Running cases step by step, on all ranks together.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Result, anyhow, ensure};
use clap::Args;
use ottava::prelude::*;
use ottava::{Operand, limits};

use super::reference;
use super::report::{Report, Results};
use super::sensors::Sensors;
use crate::flags::at_least_one;
use crate::output::log;
use crate::plot;
use crate::ranks::Shared;

/// Each case keeps every step's time.
const MAX_STEPS: usize = 1 << 22;

#[derive(Args)]
pub struct Timing {
    /// Untimed steps first
    #[arg(long, alias = "warmup-iters", default_value_t = 2)]
    num_warmup: usize,
    /// Timed steps of each case; 0 for no limit
    #[arg(long, alias = "iters", default_value_t = 10)]
    num_steps: usize,
    /// End each case after this many seconds of timed steps; 0 for no limit
    #[arg(long, default_value_t = 0.0)]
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

pub type Work<'a, T = ()> = Box<dyn FnMut() -> Result<T> + 'a>;

/// One case on one rank.
pub struct Subject<'a> {
    /// Before each step, and not timed.
    pub prepare: Work<'a>,
    /// It returns the results that can be compared with the CPU's.
    pub step: Work<'a, Vec<Operand>>,
    /// What to give its rate as a share of.
    pub limit: Limit,
    /// The share of its results that were wrong, if they were checked.
    pub error_rate: Option<f64>,
    pub uses_device_clock: bool,
}

#[derive(Clone, Copy)]
pub enum Limit {
    None,
    /// On operands of this type.
    Flops(DType),
    /// Of a copy that reads and writes this many bytes in all.
    Bandwidth(usize),
}

impl<'a> Subject<'a> {
    pub fn new<T>(limit: Limit, mut step: impl FnMut() -> ottava::Result<T> + 'a) -> Self {
        Self::with_results(limit, move || step().map(|_| Vec::<Operand>::new()))
    }

    pub fn with_results<R: IntoIterator<Item: Into<Operand>>>(
        limit: Limit,
        mut step: impl FnMut() -> ottava::Result<R> + 'a,
    ) -> Self {
        Self {
            prepare: Box::new(|| Ok(())),
            step: Box::new(move || Ok(step()?.into_iter().map(Into::into).collect())),
            limit,
            error_rate: None,
            uses_device_clock: false,
        }
    }
}

/// What all ranks know of one case.
#[derive(Default)]
pub struct Measured {
    /// Each step's, on its slowest rank.
    pub seconds: Vec<f64>,
    /// The sum over the ranks, per second.
    pub limit: Option<f64>,
    pub error_rate: Option<f64>,
}

pub trait Benchmark: Sync {
    type Case: Sync;
    /// SuperBench's `name` and `type`.
    fn title(&self) -> (String, &'static str);
    /// What the rows' rates count.
    const UNIT: &'static str;
    /// Whether all cases exist at once and take turns, so that noise falls on them alike.
    const TAKES_TURNS: bool = false;

    fn name(&self, case: &Self::Case) -> String;
    fn subject<'a>(&'a self, case: &Self::Case, place: Place<'a>) -> Result<Subject<'a>>;
    fn results(&self, case: &Self::Case, measured: &Measured, shared: &Shared) -> Results;

    /// How far each row of its results may be from the CPU's, as a share of the row's norm, if they are to be compared.
    fn tolerance(&self, _case: &Self::Case, _device: &Device) -> Option<f64> {
        None
    }
}

/// Where one rank builds its subjects.
#[derive(Clone, Copy)]
pub struct Place<'a> {
    pub mesh: &'a Mesh,
    pub parallel: &'a Parallel,
    pub seed: u64,
}

impl Place<'_> {
    pub fn scope(&self, dtype: DType) -> Scope {
        Scope::new(self.mesh.device(), self.seed).with_dtype(dtype)
    }
}

/// Each rank's numbers, unless one has failed.
fn pool<const N: usize>(mesh: &Mesh, label: &str, own: Result<[f64; N]>) -> Result<Vec<[f64; N]>> {
    let message = match &own {
        Ok(numbers) => [0].into_iter().chain(numbers.iter().flat_map(|number| number.to_le_bytes())).collect(),
        Err(cause) => format!("{cause:#}").into_bytes(),
    };
    let messages = mesh.exchange(label, &message);
    own?;
    let read = |(rank, message): (usize, Vec<u8>)| match message.split_first() {
        Some((0, numbers)) => Ok(std::array::from_fn(|index| f64::from_le_bytes(numbers.as_chunks().0[index]))),
        _ => Err(anyhow!("rank {rank} failed: {}", String::from_utf8_lossy(&message))),
    };
    messages?.into_iter().enumerate().map(read).collect()
}

struct Running<'a> {
    name: String,
    subject: Subject<'a>,
    measured: Measured,
    /// The slowest rank's seconds in its timed steps and their preparation.
    elapsed: f64,
    /// If so, a GPU is busy while the host queues the timed step.
    follows_untimed_step: bool,
}

impl Running<'_> {
    /// The step's seconds, and those with its preparation.
    fn step(&mut self, mesh: &Mesh) -> Result<[f64; 2]> {
        let device = mesh.device();
        let begun = Instant::now();
        pool(
            mesh,
            "the start of a step",
            (self.subject.prepare)().and_then(|()| Ok(device.synchronize().map(|()| [])?)),
        )?;
        let mut timed = || {
            if self.follows_untimed_step {
                (self.subject.step)()?;
                (self.subject.prepare)()?;
            }
            let mut step = || (self.subject.step)().map(drop);
            let start = Instant::now();
            let (result, on_device) = match self.subject.uses_device_clock {
                true => device.time(step).map(|(result, time)| (result, Some(time)))?,
                false => (step(), None),
            };
            result.and(device.synchronize().map_err(Into::into))?;
            Ok([on_device.unwrap_or_else(|| start.elapsed()), begun.elapsed()].map(|time| time.as_secs_f64()))
        };
        let all = pool(mesh, "the end of a step", timed())?;
        Ok([0, 1].map(|index| all.iter().map(|each| each[index]).fold(f64::MIN_POSITIVE, f64::max)))
    }

    /// It comes after the timed steps, so that it meets their graph and their tuned kernels.
    fn compare_with_cpu<B: Benchmark>(&mut self, bench: &B, case: &B::Case, place: Place<'_>) -> Result<()> {
        let Some(tolerance) = bench.tolerance(case, place.mesh.device()) else { return Ok(()) };
        let own = reference::error_rate(bench, case, &mut self.subject, place, tolerance);
        let by_rank = pool(place.mesh, "the comparison with the CPU", own.map(|error_rate| [error_rate]))?;
        self.measured.error_rate = by_rank.concat().into_iter().chain(self.measured.error_rate).reduce(f64::max);
        Ok(())
    }

    /// The better of this and any earlier measurement.
    fn measure_limit(&mut self, mesh: &Mesh) -> Result<()> {
        let own = match self.subject.limit {
            Limit::None => return Ok(()),
            Limit::Flops(dtype) => limits::flops(mesh.device(), dtype),
            Limit::Bandwidth(bytes) => limits::copy_bandwidth(mesh.device(), bytes / 2).map(Some),
        };
        let all = pool(mesh, "the limit", own.map(|limit| [limit.unwrap_or(f64::NAN)]).map_err(Into::into))?;
        let total = Some(all.concat().into_iter().sum::<f64>()).filter(|total| total.is_finite());
        self.measured.limit = total.into_iter().chain(self.measured.limit).reduce(f64::max);
        Ok(())
    }
}

impl Timing {
    /// Prints the results, and says whether all cases passed. If none ran at all, the first's failure is the error.
    pub fn run<B: Benchmark>(&self, bench: &B, cases: &[B::Case], shared: &Shared) -> Result<bool> {
        let Self { duration, num_steps, .. } = *self;
        ensure!((0.0..f64::INFINITY).contains(&duration), "--duration is {duration}; use zero or more seconds");
        ensure!(
            num_steps > 0 || duration > 0.0,
            "--num_steps and --duration are both 0, so the run would never end; set one"
        );
        ensure!(num_steps <= MAX_STEPS, "--num_steps is {num_steps}; the limit is {MAX_STEPS}");
        let mut report = Report::start(bench.title(), B::UNIT);
        log(format_args!("Timing {} case(s) of {} on {}", cases.len(), bench.title().0, shared.describe()));
        for _ in 0..self.run_count {
            let mut by_rank = shared.on_mesh(&shared.device, shared.ranks, |mesh, parallel| {
                let place = Place { mesh, parallel, seed: shared.seed };
                let sensors = Sensors::start(mesh.device());
                let sets = cases.chunks(if B::TAKES_TURNS { usize::MAX } else { 1 });
                let measured: Vec<_> = sets.flat_map(|set| self.measure(bench, set, place)).collect();
                Ok((measured, pool(mesh, "the sensors", Ok(sensors.stop()))?))
            })?;
            let (measured, readings) = by_rank.swap_remove(0);
            for (case, measured) in cases.iter().zip(measured) {
                let name = bench.name(case);
                match measured {
                    Ok(measured) => report.add(name, &measured, bench.results(case, &measured, shared)),
                    Err(cause) => report.add_failure(name, cause),
                }
            }
            report.end_run(Sensors::metrics(&readings));
        }
        report.finish(shared, self.plot.as_deref())
    }

    fn measure<B: Benchmark>(&self, bench: &B, cases: &[B::Case], place: Place<'_>) -> Vec<Result<Measured>> {
        let mesh = place.mesh;
        let mut all: Vec<_> =
            cases.iter().map(|case| self.start(bench.name(case), bench.subject(case, place), mesh)).collect();
        while all.iter().flatten().any(|running| !self.is_over(running)) {
            for slot in &mut all {
                let Some(running) = slot.as_mut().ok().filter(|running| !self.is_over(running)) else { continue };
                if let Err(cause) = self.record_step(running, mesh) {
                    *slot = Err(cause);
                }
            }
        }
        let finish = |(running, case): (Result<Running<'_>>, _)| {
            let mut running = running?;
            running.measure_limit(mesh)?;
            running.compare_with_cpu(bench, case, place)?;
            Ok(running.measured)
        };
        all.into_iter().zip(cases).map(finish).collect()
    }

    fn start<'a>(&self, name: String, subject: Result<Subject<'a>>, mesh: &Mesh) -> Result<Running<'a>> {
        let own =
            subject.as_ref().map(|subject| [subject.error_rate.unwrap_or(0.0)]).map_err(|cause| anyhow!("{cause:#}"));
        let worst = pool(mesh, &name, own)?.concat().into_iter().fold(0.0, f64::max);
        let mut subject = subject?;
        subject.uses_device_clock |= self.device_clock;
        let measured = Measured { error_rate: subject.error_rate.map(|_| worst), ..Measured::default() };
        let follows_untimed_step = self.device_clock && mesh.device().card_name().is_some();
        let mut running = Running { name, subject, measured, elapsed: 0.0, follows_untimed_step };
        if self.tune {
            mesh.device().warmup(|| running.step(mesh))?;
            mesh.group("tensor")?.agree_on_tuning(mesh.device())?;
            if mesh.rank() == 0 {
                log(mesh.device().tuning());
            }
        }
        (0..self.num_warmup).try_for_each(|_| running.step(mesh).map(drop))?;
        running.measure_limit(mesh).map(|()| running)
    }

    /// It rests on pooled times alone, so all ranks stop after the same step.
    fn is_over(&self, running: &Running<'_>) -> bool {
        let steps = running.measured.seconds.len();
        steps == MAX_STEPS
            || (steps > 0 && (steps == self.num_steps || (self.duration > 0.0 && running.elapsed >= self.duration)))
    }

    fn record_step(&self, running: &mut Running<'_>, mesh: &Mesh) -> Result<()> {
        let [seconds, with_preparation] = running.step(mesh)?;
        running.elapsed += with_preparation;
        let all = &mut running.measured.seconds;
        let last = self.log_n_steps;
        all.push(seconds);
        if mesh.rank() == 0 && all.len().is_multiple_of(last) {
            let mean = 1e3 * all[all.len() - last..].iter().sum::<f64>() / last as f64;
            log(format_args!("{}: step {}, {mean:.3} ms", running.name, all.len()));
        }
        Ok(())
    }
}
