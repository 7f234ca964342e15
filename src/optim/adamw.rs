//! Adam with decoupled weight decay.

use std::collections::HashSet;
use std::fmt;
use std::sync::Arc;

use super::agreement::{Comparison, GradientStatus, describe_each, describe_optional};
use super::gradients::{check_clip_limit, check_on_all_ranks, distinct_groups, max_norm_over_ranks};
use super::{Averaging, LossScaling, reduce_gradients};
use crate::comm::{Group, Settings};
use crate::error::{Result, ensure, warn};
use crate::kernels::adamw::{self as kernel, Hyperparameters, LossScaleState, Moments};
use crate::kernels::{quantize, reduce};
use crate::ops;
use crate::tensor::{DType, Tensor};
use crate::train::{FirstCall, Module, Parameter, SharedLossScale, Spread};

const NAME: &str = "AdamW";

/// Parameters that share their settings.
#[derive(Clone, Debug)]
#[must_use]
pub struct ParameterGroup {
    parameters: Vec<Parameter>,
    /// Its learning rate is a factor that multiplies each update's.
    hyperparameters: Hyperparameters,
}

impl ParameterGroup {
    /// The parameters of a model, or of a list of them, with PyTorch's defaults.
    pub fn new(model: &(impl Module + ?Sized)) -> Self {
        Self {
            parameters: model.parameters(),
            hyperparameters: Hyperparameters {
                learning_rate: 1.0,
                beta1: 0.9,
                beta2: 0.999,
                epsilon: 1e-8,
                weight_decay: 0.01,
            },
        }
    }

    /// Multiplies each update's learning rate. Default: 1.
    pub fn learning_rate_factor(mut self, factor: f32) -> Self {
        self.hyperparameters.learning_rate = factor;
        self
    }

    /// The decay rates of the first and the second moment. Default: 0.9 and 0.999.
    pub fn betas(mut self, first: f32, second: f32) -> Self {
        self.hyperparameters.beta1 = first;
        self.hyperparameters.beta2 = second;
        self
    }

    /// Added to the denominator. Default: 1e-8.
    pub fn epsilon(mut self, epsilon: f32) -> Self {
        self.hyperparameters.epsilon = epsilon;
        self
    }

    /// Default: 0.01.
    pub fn weight_decay(mut self, weight_decay: f32) -> Self {
        self.hyperparameters.weight_decay = weight_decay;
        self
    }

    fn check(&self) -> Result<()> {
        let Hyperparameters { learning_rate, beta1, beta2, epsilon, weight_decay } = self.hyperparameters;
        check_not_negative("the learning rate factor", learning_rate)?;
        check_not_negative("the weight decay", weight_decay)?;
        ensure!(epsilon.is_finite() && epsilon > 0.0, Config, NAME, "epsilon is {epsilon}; use a positive number");
        ensure!(
            [beta1, beta2].iter().all(|beta| (0.0..1.0).contains(beta)),
            Config,
            NAME,
            "the betas are ({beta1:?}, {beta2:?}); use at least 0 and less than 1"
        );
        Ok(())
    }
}

fn check_not_negative(name: &str, value: f32) -> Result<()> {
    ensure!(value.is_finite() && value >= 0.0, Config, NAME, "{name} is {value}; use zero or more");
    Ok(())
}

/// The optimiser. It keeps f32 moments, and f32 master weights for 16-bit parameters.
///
/// An update leaves out parameters without a gradient, and is skipped for all parameters if any gradient is not finite.
/// An update without any gradient [is refused or warned of](Self::allow_no_gradients). It is an error if the
/// ranks' settings differ, or if their copies of a weight do at the first update.
pub struct AdamW {
    parameters: Vec<Parameter>,
    /// One for each parameter.
    states: Vec<ParameterState>,
    /// The limit on the gradients' norm, if they are clipped.
    clip_limit: Option<f32>,
    data_parallel: Group,
    loss_scaling: Option<LossScaling>,
    /// The loss scale and the counts of updates, as a [`LossScaleState`] on the device, so that the host need not wait
    /// for them.
    scaler_state: Tensor,
    allows_no_gradients: bool,
    /// Whether an update has found the ranks' weights to be the same.
    has_compared_weights: bool,
    first_without_gradients: FirstCall,
    first_without_averaging: FirstCall,
    /// Shows the loss scale to [`Model::learn`](crate::models::Model::learn).
    shared_loss_scale: Arc<SharedLossScale>,
}

/// What the optimiser keeps for one parameter.
struct ParameterState {
    /// Those of its group.
    hyperparameters: Hyperparameters,
    /// Allocated when the parameter first has a gradient.
    moments: Option<Moments>,
    /// The parameter's version when its values last matched the master weights.
    synced_version: u64,
}

/// One parameter's moments from a checkpoint.
pub(crate) struct IndexedMoments {
    /// The parameter's index in the optimiser.
    pub index: usize,
    /// Absent if the parameter starts afresh.
    pub moments: Option<Moments>,
}

impl AdamW {
    /// An optimiser for these groups. No parameter may be in two.
    pub fn new(groups: impl IntoIterator<Item = ParameterGroup>) -> Result<Self> {
        let mut parameters = Vec::new();
        let mut states = Vec::new();
        let mut seen_ids = HashSet::new();
        for group in groups {
            group.check()?;
            for parameter in group.parameters {
                ensure!(seen_ids.insert(parameter.id()), Config, NAME, "{} is in two groups", parameter.path());
                parameters.push(parameter);
                states.push(ParameterState {
                    hyperparameters: group.hyperparameters,
                    moments: None,
                    synced_version: 0,
                });
            }
        }
        ensure!(!parameters.is_empty(), Config, NAME, "there are no parameters");
        let scaler_state = LossScaleState::new(1.0).to_tensor(parameters[0].device())?;
        Ok(Self {
            shared_loss_scale: SharedLossScale::new(&parameters),
            parameters,
            states,
            clip_limit: None,
            data_parallel: Group::default(),
            loss_scaling: None,
            scaler_state,
            allows_no_gradients: false,
            has_compared_weights: false,
            first_without_gradients: FirstCall::default(),
            first_without_averaging: FirstCall::default(),
        })
    }

    /// Makes [`Self::step`] clip the gradients' norm to `limit`.
    pub fn clipping(self, limit: f32) -> Result<Self> {
        check_clip_limit(limit)?;
        Ok(Self { clip_limit: Some(limit), ..self })
    }

    /// Makes [`Self::step`] take the mean of the gradients over `group`.
    #[must_use]
    pub fn data_parallel(self, group: Group) -> Self {
        Self { data_parallel: group, ..self }
    }

    /// Expects gradients that are [`Self::loss_scale`] times too large, and adapts that scale with each update.
    ///
    /// [`Model::learn`](crate::models::Model::learn) applies the scale itself.
    pub fn loss_scaling(mut self, scaling: LossScaling) -> Result<Self> {
        scaling.check()?;
        self.loss_scaling = Some(scaling);
        self.set_scaler_state(LossScaleState::new(scaling.initial).to_tensor(self.scaler_state.device())?);
        Ok(self)
    }

    fn set_scaler_state(&mut self, scaler_state: Tensor) {
        self.scaler_state = scaler_state;
        self.shared_loss_scale.set(self.loss_scaling.map(|_| self.loss_scale()));
    }

    /// Whether an update may silently find no gradient on any parameter of any rank. Default: no.
    ///
    /// Such an update is otherwise an error if there has never been a gradient. It is only warned of, once, if there
    /// has been one, if all parameters are frozen, or if the last step did not run their modules.
    #[must_use]
    pub fn allow_no_gradients(self, allows_no_gradients: bool) -> Self {
        Self { allows_no_gradients, ..self }
    }

    /// The f32 scalar to multiply the loss's gradient by until the next update. Without loss scaling it is one.
    pub fn loss_scale(&self) -> Tensor {
        LossScaleState::scale_view(&self.scaler_state)
    }

    /// Whether the last update was skipped because a gradient was not finite. All ranks get the same answer.
    pub fn was_skipped(&self) -> Result<bool> {
        Ok(LossScaleState::read(NAME, &self.scaler_state)?.was_skipped > 0.0)
    }

    /// How many updates have been skipped, up to 2²⁴.
    pub fn skipped_updates(&self) -> Result<u64> {
        Ok(LossScaleState::read(NAME, &self.scaler_state)?.skipped as u64)
    }

    /// Reduces, clips, updates and clears. Returns the gradients' norm before clipping and without any loss scale, as
    /// an f32 scalar.
    pub fn step(&mut self, learning_rate: f32) -> Result<Tensor> {
        self.step_with(learning_rate, Averaging::Mean)
    }

    /// [`Self::step`] with another divisor, such as the count of tokens.
    pub fn step_with(&mut self, learning_rate: f32, averaging: Averaging) -> Result<Tensor> {
        self.check_and_prepare(learning_rate)?;
        if self.data_parallel.size() > 1 || averaging != Averaging::Mean {
            reduce_gradients(&self.parameters, &self.data_parallel, averaging)?;
            // A parameter may have gained its first gradient from another rank.
            self.prepare(Ok(()))?;
        }
        let norm = self.apply(learning_rate, self.clip_limit)?;
        self.clear_gradients();
        Ok(norm)
    }

    /// Updates the weights from the gradients as they are, less any loss scale. It does not reduce, clip or clear them.
    pub fn update(&mut self, learning_rate: f32) -> Result<()> {
        self.check_and_prepare(learning_rate)?;
        self.apply(learning_rate, None).map(drop)
    }

    /// Forgets the gradients, those of failed steps included.
    pub fn clear_gradients(&self) {
        self.parameters.clear_gradients();
    }

    /// Compares the ranks, and then does [`Self::prepare`].
    fn check_and_prepare(&mut self, learning_rate: f32) -> Result<()> {
        let groups = distinct_groups(&self.parameters, Some(&self.data_parallel));
        let is_alone = groups.iter().all(|group| group.size() == 1);
        let status = if is_alone {
            Ok(self.gradient_status())
        } else {
            let comparison = Comparison {
                operation: NAME,
                settings: self.settings(learning_rate),
                status: self.gradient_status(),
                parameters: if self.has_compared_weights { &[] } else { &self.parameters },
                replicas: self.data_parallel.clone(),
            };
            comparison.run(&groups)
        };

        let lacks_gradient = !self.allows_no_gradients && status.as_ref().is_ok_and(|status| !status.has_gradient);
        let message = "no parameter has a gradient; run a backward pass in a step first, or say allow_no_gradients";
        let check = check_not_negative("the learning rate", learning_rate).and(status).and_then(|status| {
            ensure!(!lacks_gradient || status.may_lack_gradient, State, NAME, "{message}");
            Ok(())
        });
        self.prepare(check)?;

        self.has_compared_weights = true;
        if lacks_gradient && self.first_without_gradients.take() {
            warn(NAME, message);
        }
        Ok(())
    }

    /// What every rank must have in common.
    fn settings(&self, learning_rate: f32) -> Settings {
        // A rank may list only those experts that it owns.
        let is_on_all_ranks = |parameter: &Parameter| {
            !parameter.placement().spreads().any(|(_, spread)| matches!(spread, Spread::Owned(_)))
        };
        let states = self.parameters.iter().zip(&self.states).filter(|(parameter, _)| is_on_all_ranks(parameter));
        let hyperparameters: Vec<_> = states.map(|(_, state)| state.hyperparameters).collect();
        let of_each = |select: fn(&Hyperparameters) -> f32| {
            describe_each(&hyperparameters.iter().map(select).collect::<Vec<_>>())
        };
        Settings::default()
            .with("the learning rate", learning_rate)
            .with("the clipping limit", describe_optional(self.clip_limit))
            .with("the loss scaling", describe_optional(self.loss_scaling))
            .with("the learning rate factor", of_each(|values| values.learning_rate))
            .with("the first beta", of_each(|values| values.beta1))
            .with("the second beta", of_each(|values| values.beta2))
            .with("epsilon", of_each(|values| values.epsilon))
            .with("the weight decay", of_each(|values| values.weight_decay))
    }

    fn gradient_status(&self) -> GradientStatus {
        let has_had_gradient = self.states.iter().any(|state| state.moments.is_some());
        let is_resting = |parameter: &Parameter| parameter.is_frozen() || parameter.last_step().was_idle;
        GradientStatus {
            has_gradient: self.parameters.iter().any(Parameter::has_gradient),
            may_lack_gradient: has_had_gradient || self.parameters.iter().all(is_resting),
        }
    }

    /// Local SGD does this on purpose, so it is no error.
    fn warn_if_not_averaged(&self) {
        if let Some(parameter) = self.parameters.iter().find(|parameter| parameter.last_step().awaits_averaging)
            && self.first_without_averaging.take()
        {
            let path = parameter.path();
            let advice = "use AdamW::data_parallel with step, or call reduce_gradients";
            warn(NAME, format_args!("the gradient of {path} is not averaged over the step's replicas; {advice}"));
        }
    }

    /// Does all that can fail, on every rank, before any weight changes. It fails on all if any one's `check` has.
    fn prepare(&mut self, check: Result<()>) -> Result<()> {
        check_on_all_ranks(NAME, &self.parameters, Some(&self.data_parallel), || {
            check?;
            for (parameter, state) in self.parameters.iter().zip(&mut self.states) {
                state.prepare(parameter)?;
            }
            Ok(())
        })
    }

    /// Updates the weights, and returns the gradients' norm without the loss scale.
    ///
    /// The kernel applies the loss scale and the clipping as it reads, so a 16-bit gradient never underflows by them.
    fn apply(&mut self, learning_rate: f32, clip_limit: Option<f32>) -> Result<Tensor> {
        self.warn_if_not_averaged();
        let inverse_scale = self.loss_scaling.is_some().then(|| LossScaleState::inverse_view(&self.scaler_state));
        let unscale = |value: Tensor| match &inverse_scale {
            Some(inverse_scale) => ops::multiply(&value, inverse_scale),
            None => Ok(value),
        };
        let norm = unscale(max_norm_over_ranks(&self.parameters, &self.data_parallel)?)?;
        let gradient_factor = match clip_limit {
            Some(limit) => Some(unscale(reduce::clipping_factor(norm.device(), &norm, limit)?)?),
            None => inverse_scale,
        };

        // An interval of zero keeps the scale as it is.
        let growth_interval = self.loss_scaling.map_or(0, |scaling| scaling.growth_interval);
        let next_scaler_state = kernel::advance_loss_scale(&self.scaler_state, &norm, growth_interval)?;

        for (parameter, state) in self.parameters.iter().zip(&mut self.states) {
            let Some(gradient) = parameter.gradient()? else { continue };
            let Some(moments) = &mut state.moments else { continue };
            let learning_rate = learning_rate * state.hyperparameters.learning_rate;
            let hyperparameters = Hyperparameters { learning_rate, ..state.hyperparameters };
            let grad_scale = gradient_factor.as_ref();
            parameter.update_value(|weights| {
                kernel::update(parameter.device(), hyperparameters, weights, &gradient, grad_scale, moments, &norm)
            })?;
            state.synced_version = parameter.version();
        }
        self.set_scaler_state(next_scaler_state);
        Ok(norm)
    }
}

/// What checkpoints need. An index is a position in the list of parameters.
impl AdamW {
    pub(crate) fn parameters(&self) -> &[Parameter] {
        &self.parameters
    }

    /// The data-parallel ranks.
    pub(crate) fn replicas(&self) -> &Group {
        &self.data_parallel
    }

    pub(crate) fn scaler_state(&self) -> &Tensor {
        &self.scaler_state
    }

    /// A parameter's moments. Master weights are left out if a later write to the parameter has outdated them.
    pub(crate) fn moments(&self, index: usize) -> Option<Moments> {
        let state = &self.states[index];
        let mut moments = state.moments.clone()?;
        if state.synced_version != self.parameters[index].version() {
            moments.master = None;
        }
        Some(moments)
    }

    /// The scaler's state to resume with. A stored loss scale counts only if both runs scale their loss.
    pub(crate) fn resumed_scaler_state(&self, stored: Option<LossScaleState>) -> Result<Tensor> {
        let fresh = LossScaleState::new(self.loss_scaling.map_or(1.0, |scaling| scaling.initial));
        let resumed = match stored {
            Some(stored) if self.loss_scaling.is_some() && stored.is_dynamic > 0.0 => stored,
            Some(LossScaleState { skipped, was_skipped, .. }) => LossScaleState { skipped, was_skipped, ..fresh },
            None => fresh,
        };
        resumed.to_tensor(self.scaler_state.device())
    }

    /// Sets the moments at these indices, and the scaler's state. The parameters must already hold the values that
    /// belong to those moments.
    pub(crate) fn restore(&mut self, moments: Vec<IndexedMoments>, scaler_state: Tensor) {
        for IndexedMoments { index, moments } in moments {
            let state = &mut self.states[index];
            state.moments = moments;
            state.synced_version = self.parameters[index].version();
        }
        self.set_scaler_state(scaler_state);
    }
}

impl ParameterState {
    /// Allocates all that an update of `parameter` needs, if it has a gradient.
    fn prepare(&mut self, parameter: &Parameter) -> Result<()> {
        if parameter.gradient()?.is_none() {
            return Ok(());
        }
        let device = parameter.device();
        let zeros = || Tensor::zeros(device, parameter.shape(), DType::F32);
        let moments = match &mut self.moments {
            Some(moments) => moments,
            unallocated => unallocated.insert(Moments {
                exp_avg: zeros()?,
                exp_avg_sq: zeros()?,
                master: None,
                step: Tensor::zeros(device, &[], DType::I32)?,
            }),
        };

        // Values that someone else has written replace the master weights.
        let needs_master = parameter.dtype() != DType::F32;
        if needs_master && (moments.master.is_none() || self.synced_version != parameter.version()) {
            moments.master = Some(quantize::convert(device, &parameter.value()?, DType::F32)?);
            self.synced_version = parameter.version();
        }
        parameter.unshare_value()
    }
}

impl fmt::Debug for AdamW {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AdamW")
            .field("parameters", &self.parameters.len())
            .field("clipping", &self.clip_limit)
            .field("loss_scaling", &self.loss_scaling)
            .finish_non_exhaustive()
    }
}
