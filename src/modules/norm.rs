//! LayerNorm, RMSNorm and the L2 norm.

use super::{Normalization, setters};
use crate::comm::Parallel;
use crate::error::{Result, ensure};
use crate::fp8::Quantizer;
use crate::kernels::norm as kernel;
use crate::kernels::quantize::Emit;
use crate::plan::{Cost, Workload};
use crate::tensor::{DType, Operand, Recomputation, Tensor};
use crate::train::{Context, Init, Layer, Module, Parameter, Placement, Scope, Visitor};

/// Normalises the last axis of its input, with LayerNorm, RMSNorm or the L2 norm.
///
/// LayerNorm has the parameters `weight` (gamma) and `bias` (beta), RMSNorm only `weight`, and the L2 norm neither.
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
    /// Starts a LayerNorm for inputs whose last axis has `size` elements.
    pub fn builder(size: usize) -> NormBuilder {
        Norm::builder(size)
    }
}

impl RmsNorm {
    /// Starts an RMSNorm for inputs whose last axis has `size` elements.
    pub fn builder(size: usize) -> NormBuilder {
        Norm::builder(size).normalization(Normalization::Rms)
    }
}

/// The options of a norm, which every builder of a module with a norm embeds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct NormSettings {
    pub kind: Normalization,
    pub epsilon: f32,
    pub zero_centered_gamma: bool,
    /// Only LayerNorm has a beta to leave out.
    pub allows_beta: bool,
}

impl Default for NormSettings {
    fn default() -> Self {
        Self { kind: Normalization::Layer, epsilon: 1e-5, zero_centered_gamma: false, allows_beta: true }
    }
}

/// Defines the builder methods for the [`NormSettings`] at the given field.
macro_rules! norm_setters {
    ($($field:ident).+) => {
        $crate::modules::setters! {
            /// The kind of norm. Default: [`Normalization::Layer`](crate::modules::Normalization::Layer).
            normalization: $crate::modules::Normalization => $($field).+.kind;
            /// The constant that the norm adds under its square root, for numerical stability. Default: 1e-5.
            epsilon: f32 => $($field).+.epsilon;
            /// Whether the norm multiplies by `1 + gamma`, in which case gamma starts at zero. Default: no.
            zero_centered_gamma: bool => $($field).+.zero_centered_gamma;
            /// Whether a LayerNorm adds its bias, beta. The other kinds have none. Default: yes.
            norm_bias: bool => $($field).+.allows_beta;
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
        /// How the input's tokens are sharded, which decides the ranks that sum the parameters' gradients. Default: one
        /// rank.
        parallel: Parallel => parallel;
    }

    /// Builds the norm, with its parameters in `scope`.
    pub fn build(self, scope: Scope) -> Result<Norm> {
        scope.transaction(|| self.norm.build(&scope, self.size, &self.parallel))
    }

    /// Estimates the norm's memory under `workload`, without building it.
    pub fn cost(&self, workload: &Workload) -> Result<Cost> {
        workload.check()?;
        Ok(self.norm.cost(workload, self.size))
    }
}

impl Normalization {
    fn has_gamma(self) -> bool {
        self != Self::L2
    }

    fn has_beta(self) -> bool {
        self == Self::Layer
    }
}

impl NormSettings {
    pub fn build(self, scope: &Scope, size: usize, parallel: &Parallel) -> Result<Norm> {
        let Self { kind, epsilon, zero_centered_gamma, .. } = self;
        let name = scope.module_name(&format!("{kind:?}Norm"));
        let dtype = scope.dtype();
        ensure!(size > 0, Config, name, "the size is 0; use at least 1");
        ensure!(epsilon.is_finite() && epsilon >= 0.0, Config, name, "epsilon is {epsilon}; use zero or more");
        ensure!(kind.has_gamma() || !zero_centered_gamma, Config, name, "an L2 norm has no weight to centre on zero");
        ensure!(dtype.is_float(), DType, name, "the dtype is {dtype}; use float32, bfloat16 or float16");

        let parameter =
            |name, value| scope.parameter(name, &[size], Init::Constant(value), Placement::beside(parallel));
        let initial_gamma = if zero_centered_gamma { 0.0 } else { 1.0 };
        let weight = if kind.has_gamma() { Some(parameter("weight", initial_gamma)?) } else { None };
        let bias = if self.has_beta() { Some(parameter("bias", 0.0)?) } else { None };
        Ok(Norm { name, size, dtype, settings: self, weight, bias })
    }

    pub fn cost(self, workload: &Workload, size: usize) -> Cost {
        workload.norm(size, self.parameter_count())
    }

    fn has_beta(self) -> bool {
        self.allows_beta && self.kind.has_beta()
    }

    /// How many of gamma and beta the norm has.
    pub fn parameter_count(self) -> usize {
        usize::from(self.kind.has_gamma()) + usize::from(self.has_beta())
    }

    fn for_kernel(self, gamma: Option<&Tensor>) -> kernel::Norm<'_> {
        let Self { kind, epsilon, zero_centered_gamma, .. } = self;
        kernel::Norm { kind, epsilon, gamma, is_zero_centered: zero_centered_gamma }
    }

    fn recomputation(self, input: Tensor, gamma: Option<Tensor>, beta: Option<Tensor>) -> Recomputation {
        Recomputation::new(move || {
            let emit = Emit::dense(input.dtype());
            let outputs =
                kernel::forward(input.device(), self.for_kernel(gamma.as_ref()), &input, beta.as_ref(), &emit)?;
            outputs.emitted.into_dense()
        })
    }
}

/// What a [`Norm`] saves for backward: its input, and each row's mean and inverse standard deviation.
#[derive(Clone, Debug)]
pub struct NormSaved(Option<SavedForBackward>);

crate::impl_visit_tensors!(NormSaved(saved));

#[derive(Clone, Debug)]
struct SavedForBackward {
    input: Tensor,
    statistics: Tensor,
    /// The values of `weight` that the forward pass used.
    gamma: Option<Tensor>,
    /// Identifies the norm, so that another one refuses this value.
    weight: Option<Parameter>,
}

crate::impl_visit_tensors!(SavedForBackward { input, statistics, gamma, weight: _ });

impl Norm {
    /// Starts a norm for inputs whose last axis has `size` elements. It is a LayerNorm by default.
    pub fn builder(size: usize) -> NormBuilder {
        NormBuilder { size, norm: NormSettings::default(), parallel: Parallel::default() }
    }

    /// The scale, gamma. The L2 norm has none.
    pub fn weight(&self) -> Option<&Parameter> {
        self.weight.as_ref()
    }

    /// The shift, beta. Only LayerNorm has one.
    pub fn bias(&self) -> Option<&Parameter> {
        self.bias.as_ref()
    }

    /// Normalises `input`, and casts the result in the same kernel with `next`, the quantiser of the module that
    /// consumes it.
    pub fn forward_with(&self, cx: &Context, input: &Tensor, next: &Quantizer) -> Result<(Operand, NormSaved)> {
        cx.attempt(&self.name, || {
            let device = cx.device();
            let gamma = self.weight.as_ref().map(|weight| weight.read(cx)).transpose()?;
            let beta = self.bias.as_ref().map(|bias| bias.read(cx)).transpose()?;
            input.check(&self.name, "the input", device, &input.shape().with_columns(self.size)?, self.dtype)?;

            let mut statistics = None;
            let ln_out = next.cast_output_of(device, Emit::dense(self.dtype), |emit| {
                let outputs =
                    kernel::forward(device, self.settings.for_kernel(gamma.as_ref()), input, beta.as_ref(), emit)?;
                statistics = Some(outputs.statistics);
                Ok(outputs.emitted)
            })?;

            let recomputation = cx.saves().then(|| self.settings.recomputation(input.clone(), gamma.clone(), beta));
            let saved = match statistics {
                Some(statistics) if cx.saves() => {
                    Some(SavedForBackward { input: input.clone(), statistics, gamma, weight: self.weight.clone() })
                }
                _ => None,
            };
            Ok((Operand { recomputation, ..ln_out.operand }, NormSaved(saved)))
        })
    }

    /// Adds to the gradients of gamma and beta, and returns the input's.
    ///
    /// `grad_residual` is the gradient of a residual connection around the norm. The same kernel adds it to the result.
    pub fn backward_with(
        &self,
        cx: &Context,
        saved: NormSaved,
        grad_output: &Tensor,
        grad_residual: Option<&Tensor>,
    ) -> Result<Tensor> {
        let NormSaved(saved) = saved;
        cx.attempt(&self.name, || {
            let device = cx.device();
            let SavedForBackward { input, statistics, gamma, weight } = cx.unwrap_saved(&self.name, saved)?;
            let is_from_this_norm = weight == self.weight && input.shape().columns() == self.size;
            ensure!(is_from_this_norm, State, self.name, "the saved value is another module's");
            grad_output.check(&self.name, "the gradient", device, input.shape(), input.dtype())?;
            if let Some(grad_residual) = grad_residual {
                grad_residual.check(&self.name, "the gradient", device, input.shape(), input.dtype())?;
            }

            let settings = self.settings.for_kernel(gamma.as_ref());
            let gradients = kernel::backward(device, settings, &input, &statistics, grad_output, grad_residual)?;

            cx.batching_partial_sums(|cx| {
                if let Some(gamma) = &self.weight {
                    gamma.add_partial_sums(cx, gradients.partial_dgamma)?;
                }
                if let Some(beta) = &self.bias {
                    beta.add_partial_sums(cx, gradients.partial_dbeta)?;
                }
                Ok(gradients.input)
            })
        })
    }
}

impl Module for Norm {
    fn visit(&self, visitor: &mut Visitor) {
        (&self.weight, &self.bias).visit(visitor);
    }
}

impl Layer for Norm {
    type Saved = NormSaved;

    fn visit_saved(saved: &mut Self::Saved, visit: &mut dyn FnMut(&mut Tensor)) {
        crate::VisitTensors::visit_tensors(saved, visit);
    }

    fn forward(&self, cx: &Context, input: &Tensor) -> Result<(Tensor, NormSaved)> {
        let (output, saved) = self.forward_with(cx, input, &Quantizer::none())?;
        Ok((output.into_dense()?, saved))
    }

    fn backward(&self, cx: &Context, saved: NormSaved, grad_output: &Tensor) -> Result<Tensor> {
        self.backward_with(cx, saved, grad_output, None)
    }
}
