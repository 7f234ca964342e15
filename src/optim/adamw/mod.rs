//! Adam with decoupled weight decay.

mod parameter_group;
mod saved_state;

use std::collections::HashSet;
use std::fmt;
use std::sync::Arc;

use super::agreement::{Comparison, GradientStatus, describe_each, describe_optional};
use super::averaging::reduce_gradients_except;
use super::gradients::{check_clip_limit, check_on_all_ranks, groups_within_stage, max_norm_over_ranks, pipelines};
use super::one_bit::{self, CompressedUpdate, Compression};
use super::state::ParameterState;
use super::{Averaging, LossScaling, MomentType};
use crate::comm::{Group, Settings};
use crate::error::{Result, ensure, error, warn};
use crate::kernels::adamw::{self as kernel, Hyperparameters, LossScaleState};
use crate::kernels::reduce;
use crate::ops;
use crate::tensor::{Offload, Tensor};
use crate::train::{FirstCall, Module, Parameter, SharedLossScale, Spread, gather_updated_shards};
pub use parameter_group::ParameterGroup;
use parameter_group::check_not_negative;
pub(crate) use saved_state::ResumedState;

const NAME: &str = "AdamW";

/// The optimiser. It keeps two moments, and f32 master weights for 16-bit parameters. Of a
/// [sharded](crate::parallel::Sharding) parameter it keeps only those of this rank's rows.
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
    /// See [`Self::one_bit`].
    one_bit_warmup: Option<u32>,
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
                states.push(ParameterState::new(group.hyperparameters));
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
            one_bit_warmup: None,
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

    /// Keeps the moments of matrices in `moment_type`. Call it before the first update. Default: float32.
    #[must_use]
    pub fn moment_type(mut self, moment_type: MomentType) -> Self {
        self.states.iter_mut().for_each(|state| state.moment_type = moment_type);
        self
    }

    /// Keeps the moments and the master weights in host memory. An update brings those of one parameter after another
    /// to the device.
    #[must_use]
    pub fn offloading(mut self, offload: &Offload) -> Self {
        self.states.iter_mut().for_each(|state| state.offload = Some(offload.clone()));
        self
    }

    /// Makes it 1-bit Adam, for slow links between the data-parallel ranks. It cannot be combined with sharding.
    ///
    /// After `warmup_updates` of AdamW, a matrix's second moment is frozen but for a factor for each row, and
    /// [`Self::step`] sends two bits for each of its weights. The gradients' norm is from then on an estimate: the
    /// largest of the ranks' own, over the square root of their number.
    pub fn one_bit(self, warmup_updates: u32) -> Result<Self> {
        ensure!(warmup_updates > 0, Config, NAME, "1-bit Adam has a warm-up of 0 updates; use at least 1");
        if let Some(sharded) = self.parameters.iter().find(|parameter| parameter.is_sharded()) {
            let path = sharded.path();
            return Err(error!(Config, NAME, "{path} is sharded, but 1-bit Adam needs the whole state on every rank"));
        }
        Ok(Self { one_bit_warmup: Some(warmup_updates), ..self })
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
        let compressed = self.compressed_parameters()?;
        if self.data_parallel.size() > 1 || averaging != Averaging::Mean {
            reduce_gradients_except(&self.parameters, &compressed, &self.data_parallel, averaging)?;
            // A parameter may have gained its first gradient from another rank.
            self.prepare(Ok(()))?;
        }
        let norm = self.apply(learning_rate, self.clip_limit)?;
        self.clear_gradients();
        Ok(norm)
    }

    /// Updates the weights from the gradients as they are, less any loss scale. It does not reduce, clip or clear them.
    pub fn update(&mut self, learning_rate: f32) -> Result<()> {
        ensure!(self.one_bit_warmup.is_none(), Config, NAME, "1-bit Adam reduces as it updates; call step");
        self.check_and_prepare(learning_rate)?;
        self.apply(learning_rate, None).map(drop)
    }

    /// Forgets the gradients, those of failed steps included.
    pub fn clear_gradients(&self) {
        self.parameters.clear_gradients();
    }

    /// Compares the ranks, and then does [`Self::prepare`].
    fn check_and_prepare(&mut self, learning_rate: f32) -> Result<()> {
        let status = self.compare_ranks(learning_rate);
        let lacks_gradient = !self.allows_no_gradients && status.as_ref().is_ok_and(|status| !status.has_gradient);
        let message = "no parameter has a gradient; run a backward pass in a step first, or say allow_no_gradients";
        let check = check_not_negative("the learning rate", learning_rate).and(status).and_then(|status| {
            ensure!(!lacks_gradient || status.may_lack_gradient, State, NAME, "{message}");
            let replicas = &self.data_parallel;
            self.parameters
                .iter()
                .try_for_each(|parameter| parameter.sharding().check_replicas(NAME, parameter.path(), replicas))
        });
        self.prepare(check)?;

        self.has_compared_weights = true;
        if lacks_gradient && self.first_without_gradients.take() {
            warn(NAME, message);
        }
        Ok(())
    }

    /// Fails if another rank has other settings or weights. Otherwise it returns the status over all ranks.
    fn compare_ranks(&self, learning_rate: f32) -> Result<GradientStatus> {
        let groups = groups_within_stage(&self.parameters, Some(&self.data_parallel));
        let mut status = Ok(self.gradient_status());
        if groups.iter().any(|group| group.size() > 1) {
            let comparison = Comparison {
                operation: NAME,
                settings: self.with_group_settings(self.shared_settings(learning_rate)),
                status: self.gradient_status(),
                parameters: if self.has_compared_weights { &[] } else { &self.parameters },
                replicas: self.data_parallel.clone(),
            };
            status = comparison.run(&groups);
        }

        let pipelines = pipelines(&self.parameters);
        if pipelines.is_empty() {
            return status;
        }
        // The stages have different parameters. They compare even after a failure, so that none is left waiting.
        let settings = self.shared_settings(learning_rate);
        let comparison = Comparison {
            operation: NAME,
            settings,
            status: status.clone().unwrap_or_default(),
            ..Comparison::default()
        };
        status.and(comparison.run(&pipelines))
    }

    /// What every rank must have in common, whatever its parameters.
    fn shared_settings(&self, learning_rate: f32) -> Settings {
        Settings::default()
            .with("the learning rate", learning_rate)
            .with("the clipping limit", describe_optional(self.clip_limit))
            .with("the loss scaling", describe_optional(self.loss_scaling))
            .with("the type of the moments", format_args!("{:?}", self.states[0].moment_type))
            .with("the warm-up of 1-bit Adam", describe_optional(self.one_bit_warmup))
    }

    /// Adds the settings of the parameters' groups.
    fn with_group_settings(&self, settings: Settings) -> Settings {
        // A rank may list only those experts that it owns.
        let is_on_all_ranks = |parameter: &Parameter| {
            !parameter.placement().spreads().any(|(_, spread)| matches!(spread, Spread::Owned(_)))
        };
        let states = self.parameters.iter().zip(&self.states).filter(|(parameter, _)| is_on_all_ranks(parameter));
        let hyperparameters: Vec<_> = states.map(|(_, state)| state.hyperparameters).collect();
        let of_each = |select: fn(&Hyperparameters) -> f32| {
            describe_each(&hyperparameters.iter().map(select).collect::<Vec<_>>())
        };
        settings
            .with("the learning rate factor", of_each(|values| values.learning_rate))
            .with("the first beta", of_each(|values| values.beta1))
            .with("the second beta", of_each(|values| values.beta2))
            .with("epsilon", of_each(|values| values.epsilon))
            .with("the weight decay", of_each(|values| values.weight_decay))
    }

    fn gradient_status(&self) -> GradientStatus {
        let has_had_gradient = self.states.iter().any(ParameterState::has_moments);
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
        let mut norm = unscale(max_norm_over_ranks(&self.parameters, &self.data_parallel)?)?;
        if self.states.iter().any(|state| state.compression.is_some()) {
            // No rank has the mean gradient. This is its norm if the ranks' own are mostly independent noise.
            norm = ops::scale(&norm, (self.data_parallel.size() as f32).sqrt().recip())?;
        }
        let gradient_factor = match clip_limit {
            Some(limit) => Some(unscale(reduce::clipping_factor(norm.device(), &norm, limit)?)?),
            None => inverse_scale,
        };

        // An interval of zero keeps the scale as it is.
        let growth_interval = self.loss_scaling.map_or(0, |scaling| scaling.growth_interval);
        let next_scaler_state = kernel::advance_loss_scale(&self.scaler_state, &norm, growth_interval)?;

        self.update_uncompressed(learning_rate, gradient_factor.as_ref(), &norm)?;
        self.update_compressed(learning_rate, gradient_factor.as_ref(), &norm)?;
        self.set_scaler_state(next_scaler_state);
        Ok(norm)
    }

    fn update_uncompressed(
        &mut self,
        learning_rate: f32,
        gradient_factor: Option<&Tensor>,
        norm: &Tensor,
    ) -> Result<()> {
        let all = self.parameters.iter().zip(&mut self.states);
        let mut selected =
            all.filter(|(parameter, state)| parameter.has_gradient() && state.compression.is_none()).peekable();
        let mut sharded = Vec::new();
        while let Some((parameter, state)) = selected.next() {
            state.prefetch()?;
            if let Some((_, next_state)) = selected.peek_mut() {
                next_state.prefetch()?;
            }
            state.update(parameter, learning_rate, gradient_factor, norm)?;
            if !selected.peek().is_some_and(|(next, _)| next.is_fused_with(parameter)) {
                parameter.offload_values()?;
            }
            sharded.extend(parameter.is_sharded().then(|| parameter.clone()));
        }
        gather_updated_shards(&sharded)
    }

    fn update_compressed(&mut self, learning_rate: f32, gradient_factor: Option<&Tensor>, norm: &Tensor) -> Result<()> {
        let mut updates = Vec::new();
        for (parameter, state) in self.parameters.iter().zip(&mut self.states) {
            if parameter.has_gradient() && state.compression.is_some() {
                updates.push(CompressedUpdate {
                    parameter,
                    hyperparameters: state.hyperparameters_at(learning_rate),
                    state,
                });
            }
        }
        // The host decides on a skip here, since that must leave the compression's errors as they are too.
        if updates.is_empty() || !norm.to_scalar()?.is_finite() {
            return Ok(());
        }
        one_bit::update(&self.data_parallel, updates, gradient_factor)
    }

    /// The parameters whose gradients 1-bit Adam no longer all-reduces.
    fn compressed_parameters(&mut self) -> Result<Vec<Parameter>> {
        let mut compressed = Vec::new();
        for (index, parameter) in self.parameters.iter().enumerate() {
            if self.may_compress(parameter) && self.states[index].compression.is_none() {
                self.states[index].compression = self.compression_after(self.states[index].updates()?);
            }
            compressed.extend(self.states[index].compression.as_ref().map(|_| parameter.clone()));
        }
        Ok(compressed)
    }

    /// A vector is too small to gain, and a parameter that only one replica holds is never sent.
    fn may_compress(&self, parameter: &Parameter) -> bool {
        let is_replicated = parameter.placement().spread(&self.data_parallel) == Spread::Replicated;
        self.one_bit_warmup.is_some() && is_replicated && parameter.shape().len() > 1
    }

    /// The state that a matrix starts with if its warm-up is over after these `updates`.
    fn compression_after(&self, updates: i32) -> Option<Compression> {
        let is_over = self.one_bit_warmup.is_some_and(|warmup| i64::from(updates) >= i64::from(warmup));
        is_over.then_some(Compression { warmup_updates: updates, errors: None })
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
