//! LayerNorm, RMSNorm and the L2 norm.

use super::{Normalization, setters};
use crate::comm::Parallel;
use crate::error::{Result, ensure};
use crate::fp8::Quantizer;
use crate::kernels::norm as kernel;
use crate::plan::{Cost, Workload};
use crate::tensor::{DType, Operand, Tensor};
use crate::train::{Context, Init, Layer, Module, Parameter, Placement, Scope, Visitor};

/// Normalises the last axis. Its parameters are `weight` and, for [`Normalization::Layer`], `bias`.
///
/// ```
/// # use ottava::prelude::*;
/// # let device = Device::cpu()?;
/// # let cx = Context::inference(&device, None)?;
/// let norm = RmsNorm::builder(2).build(Scope::new(&device, 0))?;
/// let (output, _) = norm.forward(&cx, &Tensor::from_slice(&device, &[1, 2], &[-300.0f32, 300.0])?)?;
/// assert!((output.to_f32()?[1] - 1.0).abs() < 1e-6);
/// # Ok::<(), ottava::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Norm {
    name: String,
    size: usize,
    dtype: DType,
    settings: NormSettings,
    weight: Option<Parameter>,
    bias: Option<Parameter>,
}

/// Builds a [`Norm`] that subtracts the mean and divides by the standard deviation.
#[derive(Debug)]
#[non_exhaustive]
pub struct LayerNorm;

/// Builds a [`Norm`] that divides by the root mean square.
#[derive(Debug)]
#[non_exhaustive]
pub struct RmsNorm;

impl LayerNorm {
    /// For a last axis of `size`.
    pub fn builder(size: usize) -> NormBuilder {
        Norm::builder(size)
    }
}

impl RmsNorm {
    /// For a last axis of `size`.
    pub fn builder(size: usize) -> NormBuilder {
        Norm::builder(size).normalization(Normalization::Rms)
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct NormSettings {
    pub kind: Normalization,
    pub epsilon: f32,
    pub zero_centered: bool,
}

impl Default for NormSettings {
    fn default() -> Self {
        Self { kind: Normalization::Layer, epsilon: 1e-5, zero_centered: false }
    }
}

macro_rules! norm_setters {
    ($($field:ident).+) => {
        $crate::modules::setters! {
            /// Default: [`Normalization::Layer`](crate::modules::Normalization::Layer).
            normalization: $crate::modules::Normalization => $($field).+.kind;
            /// Added under the norm's square root. Default: 1e-5.
            epsilon: f32 => $($field).+.epsilon;
            /// Whether the norm multiplies by one plus its weight, which then starts at zero. Default: no.
            zero_centered_gamma: bool => $($field).+.zero_centered;
        }
    };
}
pub(super) use norm_setters;

/// The settings of a [`Norm`].
#[derive(Clone, Debug)]
#[must_use]
pub struct NormBuilder {
    size: usize,
    norm: NormSettings,
    parallel: Parallel,
}

impl NormBuilder {
    norm_setters!(norm);
    setters! {
        /// How the input is sharded, so that the parameters' gradients are summed. Default: one rank.
        parallel: Parallel => parallel;
    }

    /// Creates the parameters in `scope`.
    pub fn build(self, scope: Scope) -> Result<Norm> {
        scope.building(|| self.norm.build(&scope, self.size, &self.parallel))
    }

    /// What it would need, without building it.
    pub fn cost(&self, workload: &Workload) -> Result<Cost> {
        workload.check().map(|()| workload.norm(self.size, self.norm.kind.vectors()))
    }
}

impl Normalization {
    /// How many parameters it has.
    pub(super) fn vectors(self) -> usize {
        usize::from(self != Self::L2) + usize::from(self == Self::Layer)
    }
}

impl NormSettings {
    pub fn build(self, scope: &Scope, size: usize, parallel: &Parallel) -> Result<Norm> {
        let Self { kind, epsilon, zero_centered } = self;
        let name = scope.label(&format!("{kind:?}Norm"));
        ensure!(size > 0, Config, name, "the size is 0; use at least 1");
        ensure!(epsilon.is_finite() && epsilon >= 0.0, Config, name, "epsilon is {epsilon}; use zero or more");
        ensure!(
            kind != Normalization::L2 || !zero_centered,
            Config,
            name,
            "an L2 norm has no weight to centre on zero"
        );
        ensure!(
            scope.dtype().is_float(),
            DType,
            name,
            "the dtype is {}; use float32, bfloat16 or float16",
            scope.dtype()
        );
        let parameter =
            |name, value| scope.parameter(name, &[size], Init::Constant(value), Placement::beside(parallel));
        let weight = (kind != Normalization::L2)
            .then(|| parameter("weight", if zero_centered { 0.0 } else { 1.0 }))
            .transpose()?;
        let bias = (kind == Normalization::Layer).then(|| parameter("bias", 0.0)).transpose()?;
        Ok(Norm { name, size, dtype: scope.dtype(), settings: self, weight, bias })
    }
}

/// What a [`Norm`] keeps for backward: its input and a few numbers per row.
#[derive(Debug)]
pub struct NormSaved(Option<Kept>);

#[derive(Debug)]
struct Kept {
    input: Tensor,
    statistics: Tensor,
    weight: Option<(Parameter, Tensor)>,
}

impl Norm {
    /// For a last axis of `size`.
    pub fn builder(size: usize) -> NormBuilder {
        NormBuilder { size, norm: NormSettings::default(), parallel: Parallel::default() }
    }

    /// Gamma.
    pub fn weight(&self) -> Option<&Parameter> {
        self.weight.as_ref()
    }

    /// Beta.
    pub fn bias(&self) -> Option<&Parameter> {
        self.bias.as_ref()
    }

    /// Normalises, and casts for the consumer in the same pass.
    pub fn forward_with(&self, cx: &Context, input: &Tensor, next: &Quantizer) -> Result<(Operand, NormSaved)> {
        cx.attempt(&self.name, || {
            let device = cx.device();
            let read =
                |parameter: &Option<Parameter>| parameter.as_ref().map(|parameter| parameter.read(cx)).transpose();
            let gamma = read(&self.weight)?;
            let beta = read(&self.bias)?;
            input.check(&self.name, "the input", device, &input.shape().with_columns(self.size)?, self.dtype)?;
            let mut statistics = None;
            let emitted = next.produce(device, self.dtype, false, |emit| {
                let (emitted, per_row) =
                    kernel::forward(device, self.kernel(gamma.as_ref()), input, beta.as_ref(), emit)?;
                statistics = Some(per_row);
                Ok(emitted)
            })?;
            let kept = |statistics| Kept { input: input.clone(), statistics, weight: self.weight.clone().zip(gamma) };
            Ok((emitted.operand, NormSaved(statistics.filter(|_| cx.saves()).map(kept))))
        })
    }

    /// The input's gradient, plus one that `skipped` the norm, in the same pass.
    pub fn backward_with(
        &self,
        cx: &Context,
        saved: NormSaved,
        gradient: &Tensor,
        skipped: Option<&Tensor>,
    ) -> Result<Tensor> {
        cx.attempt(&self.name, || {
            let device = cx.device();
            let Kept { input, statistics, weight } = cx.restore(&self.name, saved.0)?;
            let (owner, gamma) = weight.unzip();
            ensure!(
                owner == self.weight && input.shape().columns() == self.size,
                State,
                self.name,
                "the saved value is another module's"
            );
            for gradient in [Some(gradient), skipped].into_iter().flatten() {
                gradient.check(&self.name, "the gradient", device, input.shape(), input.dtype())?;
            }
            let gradients =
                kernel::backward(device, self.kernel(gamma.as_ref()), [&input, &statistics, gradient], skipped)?;
            for (parameter, gradient) in self.weight.iter().chain(&self.bias).zip(&gradients.parameters) {
                parameter.add_partial_sums(cx, gradient)?;
            }
            Ok(gradients.input)
        })
    }

    fn kernel<'a>(&self, gamma: Option<&'a Tensor>) -> kernel::Norm<'a> {
        let NormSettings { kind, epsilon, zero_centered } = self.settings;
        kernel::Norm { kind, epsilon, gamma, zero_centered }
    }
}

impl Module for Norm {
    fn visit(&self, visitor: &mut Visitor) {
        (&self.weight, &self.bias).visit(visitor);
    }
}

impl Layer for Norm {
    type Saved = NormSaved;

    fn forward(&self, cx: &Context, input: &Tensor) -> Result<(Tensor, NormSaved)> {
        let (output, saved) = self.forward_with(cx, input, &Quantizer::none())?;
        Ok((output.into_dense()?, saved))
    }

    fn backward(&self, cx: &Context, saved: NormSaved, gradient: &Tensor) -> Result<Tensor> {
        self.backward_with(cx, saved, gradient, None)
    }
}
