//! A trainer's settings, and the optimiser that they describe.

use super::NAME;
use crate::comm::Group;
use crate::error::{Result, ensure};
use crate::fp8::Recipe;
use crate::modules::setters;
use crate::optim::{AdamW, LossScaling, MomentType, ParameterGroup, Schedule};
use crate::parallel::Offload;
use crate::tensor::DType;
use crate::train::Parameter;

/// For float16. The loss is a sum over tokens, so its gradients start near one and need less scaling than a mean's.
const INITIAL_LOSS_SCALE: f32 = 256.0;

/// The length, the precision and the optimiser of a [`Trainer`](super::Trainer)'s run. The defaults are those of
/// `TrainingArguments` in `transformers`.
#[derive(Clone, Debug)]
#[must_use]
pub struct TrainerOptions {
    pub(super) steps: usize,
    pub(super) schedule: Schedule,
    pub(super) recipe: Option<Recipe>,
    pub(super) replicas: Group,
    pub(super) is_batch_invariant: bool,
    pub(super) activation_offload: Option<Offload>,
    optimizer_offload: Option<Offload>,
    moment_type: MomentType,
    one_bit_warmup: Option<u32>,
    weight_decay: f32,
    clip_limit: Option<f32>,
    beta1: f32,
    beta2: f32,
}

impl TrainerOptions {
    /// A run of `steps` updates in all, resumed ones included.
    pub fn new(steps: usize, schedule: Schedule) -> Self {
        Self {
            steps,
            schedule,
            recipe: None,
            replicas: Group::default(),
            is_batch_invariant: false,
            activation_offload: None,
            optimizer_offload: None,
            moment_type: MomentType::default(),
            one_bit_warmup: None,
            weight_decay: 0.0,
            clip_limit: Some(1.0),
            beta1: 0.9,
            beta2: 0.999,
        }
    }

    setters! {
        /// AdamW's weight decay. It applies to matrices, and so not to biases and norms. Default: 0.
        weight_decay: f32 => weight_decay;
        /// The ranks that share each batch. Default: this rank alone.
        data_parallel: Group => replicas;
        /// Whether updates and evaluation are [batch-invariant](crate::train::Context::batch_invariant). Default: no.
        batch_invariant: bool => is_batch_invariant;
        /// See [`AdamW::moment_type`]. Default: float32.
        moment_type: MomentType => moment_type;
        /// Makes the optimiser [1-bit Adam](AdamW::one_bit), after this many updates. Default: never.
        one_bit_warmup: u32 => one_bit_warmup;
        /// Where the optimiser [keeps its state](AdamW::offloading). Default: on the device.
        optimizer_offload: Offload => optimizer_offload;
        /// Where passes [keep what they save](crate::train::Context::offloading). Default: on the device.
        activation_offload: Offload => activation_offload;
    }

    /// The FP8 or FP4 recipe. Default: none.
    pub fn recipe(self, recipe: impl Into<Option<Recipe>>) -> Self {
        Self { recipe: recipe.into(), ..self }
    }

    /// The limit on the gradients' norm, or `None` for no clipping. Default: 1.
    pub fn clipping(self, limit: impl Into<Option<f32>>) -> Self {
        Self { clip_limit: limit.into(), ..self }
    }

    /// The decay rates of AdamW's first and second moment. Default: 0.9 and 0.999.
    pub fn betas(self, beta1: f32, beta2: f32) -> Self {
        Self { beta1, beta2, ..self }
    }

    /// An optimiser for `parameters`, with loss scaling if they are in float16.
    pub(super) fn optimizer(&self, parameters: Vec<Parameter>) -> Result<AdamW> {
        let has_trained_parameter = parameters.iter().any(|parameter| !parameter.is_frozen());
        let stages = parameters.first().map(|parameter| parameter.stage().pipeline.clone()).unwrap_or_default();
        let by_stage = stages.all_gather_object("whether a stage trains", &has_trained_parameter)?;
        ensure!(by_stage.contains(&true), Config, NAME, "every parameter is frozen; add an adapter, or unfreeze some");
        let is_float16 = parameters.iter().any(|parameter| parameter.dtype() == DType::F16);

        let (matrices, vectors): (Vec<_>, Vec<_>) =
            parameters.into_iter().partition(|parameter| parameter.shape().len() > 1);
        let groups = [
            ParameterGroup::new(&matrices).betas(self.beta1, self.beta2).weight_decay(self.weight_decay),
            ParameterGroup::new(&vectors).betas(self.beta1, self.beta2).weight_decay(0.0),
        ];
        let mut optimizer = AdamW::new(groups)?.data_parallel(self.replicas.clone()).moment_type(self.moment_type);
        if let Some(offload) = &self.optimizer_offload {
            optimizer = optimizer.offloading(offload);
        }
        if let Some(updates) = self.one_bit_warmup {
            optimizer = optimizer.one_bit(updates)?;
        }
        if let Some(limit) = self.clip_limit {
            optimizer = optimizer.clipping(limit)?;
        }
        if is_float16 {
            optimizer = optimizer.loss_scaling(LossScaling::default().initial(INITIAL_LOSS_SCALE))?;
        }
        Ok(optimizer)
    }
}
