//! The trait that each benchmark implements, and the step that it hands over to be timed.

use anyhow::Result;
use ottava::Operand;
use ottava::prelude::*;

use super::measurement::{CaseResults, Measurement};
use crate::runtime::Runtime;

pub trait Benchmark: Sync {
    /// One configuration to time, such as a shape or a precision.
    type Case: Sync;
    /// SuperBench's `type`, which is `micro` or `model`.
    const CATEGORY: &'static str;
    /// The unit of [`CaseResults::rate`].
    const UNIT: &'static str;
    /// Whether all cases are built at once and their steps alternate, so that noise affects them equally.
    const SHOULD_INTERLEAVE_CASES: bool = false;

    /// SuperBench's `name`.
    fn name(&self) -> String;

    fn case_name(&self, case: &Self::Case) -> String;

    /// Builds the modules and the inputs of `case` on one rank.
    fn build_step<'a>(&'a self, case: &Self::Case, rank: RankContext<'a>) -> Result<TimedStep<'a>>;

    fn results(&self, case: &Self::Case, measurement: &Measurement, runtime: &Runtime) -> CaseResults;

    /// How far each row of a step's outputs may be from the CPU's, relative to the row's norm. With `None` they are
    /// not compared.
    fn tolerance(&self, _case: &Self::Case, _device: &Device) -> Option<f64> {
        None
    }
}

/// What a rank needs to build its steps.
#[derive(Clone, Copy)]
pub struct RankContext<'a> {
    pub mesh: &'a Mesh,
    pub parallel: &'a Parallel,
    pub seed: u64,
}

impl RankContext<'_> {
    pub fn scope(&self, dtype: DType) -> Scope {
        Scope::new(self.mesh.device(), self.seed).with_dtype(dtype)
    }
}

/// Standard normal values. They depend only on the scope's seed and path, so they are the same on every device.
pub fn random_normal(scope: &Scope, shape: &[usize]) -> ottava::Result<Tensor> {
    scope.parameter("random", shape, Init::Normal(1.0), Placement::default())?.value()
}

/// The hardware limit that a case's rate is compared with.
#[derive(Clone, Copy)]
pub enum Roofline {
    None,
    /// The peak FLOP rate on operands of this dtype.
    Flops(DType),
    /// The bandwidth of a copy whose reads and writes add up to this many bytes.
    Bandwidth(usize),
}

/// One rank's step of one case, which owns all that it needs to run again and again.
pub struct TimedStep<'a> {
    /// Runs before each step, and is not timed.
    pub prepare: Box<dyn FnMut() -> Result<()> + 'a>,
    /// Runs the step, and returns the outputs that can be compared with the CPU's.
    pub run: Box<dyn FnMut() -> Result<Vec<Operand>> + 'a>,
    pub roofline: Roofline,
    /// The fraction of the results that were wrong, if the benchmark checked them itself as it built the step.
    pub error_rate: Option<f64>,
    /// Whether to time it on the device, as CUDA events do, instead of on the host.
    pub uses_device_clock: bool,
}

impl<'a> TimedStep<'a> {
    /// A step whose result is dropped.
    pub fn new<T>(roofline: Roofline, mut run: impl FnMut() -> ottava::Result<T> + 'a) -> Self {
        Self::with_outputs(roofline, move || run().map(|_| Vec::<Operand>::new()))
    }

    /// A step whose outputs can be compared with the CPU's.
    pub fn with_outputs<Outputs: IntoIterator<Item: Into<Operand>>>(
        roofline: Roofline,
        mut run: impl FnMut() -> ottava::Result<Outputs> + 'a,
    ) -> Self {
        Self {
            prepare: Box::new(|| Ok(())),
            run: Box::new(move || Ok(run()?.into_iter().map(Into::into).collect())),
            roofline,
            error_rate: None,
            uses_device_clock: false,
        }
    }
}
