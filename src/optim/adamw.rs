//! Adam with decoupled weight decay.

use std::collections::HashSet;
use std::fmt;

use super::gradients::{agree, agreed_norm, check_limit};
use super::{Averaging, LossScaling, reduce_gradients};
use crate::comm::Group;
use crate::error::{Result, ensure};
use crate::kernels::adamw::{self as kernel, Ledger, Moments, Rule};
use crate::kernels::{quantize, reduce};
use crate::ops;
use crate::tensor::{DType, Tensor};
use crate::train::{Module, Parameter};

const NAME: &str = "AdamW";

/// Parameters that share their settings.
#[derive(Clone, Debug)]
#[must_use]
pub struct ParameterGroup {
    parameters: Vec<Parameter>,
    /// Its learning rate is a factor of each update's.
    rule: Rule,
}

impl ParameterGroup {
    /// The parameters of a model, or of a list of them, with PyTorch's defaults.
    pub fn new(model: &(impl Module + ?Sized)) -> Self {
        Self {
            parameters: model.parameters(),
            rule: Rule { learning_rate: 1.0, betas: (0.9, 0.999), epsilon: 1e-8, weight_decay: 0.01 },
        }
    }

    /// Multiplies each update's learning rate. Default: 1.
    pub fn learning_rate_factor(mut self, factor: f32) -> Self {
        self.rule.learning_rate = factor;
        self
    }

    /// The decay of the gradient's mean and of its square's. Default: 0.9 and 0.999.
    pub fn betas(mut self, first: f32, second: f32) -> Self {
        self.rule.betas = (first, second);
        self
    }

    /// Added to the denominator. Default: 1e-8.
    pub fn epsilon(mut self, epsilon: f32) -> Self {
        self.rule.epsilon = epsilon;
        self
    }

    /// Default: 0.01.
    pub fn weight_decay(mut self, weight_decay: f32) -> Self {
        self.rule.weight_decay = weight_decay;
        self
    }

    fn check(&self) -> Result<()> {
        let Rule { learning_rate, betas, epsilon, weight_decay } = self.rule;
        check_not_negative("the learning rate factor", learning_rate)?;
        check_not_negative("the weight decay", weight_decay)?;
        ensure!(epsilon.is_finite() && epsilon > 0.0, Config, NAME, "epsilon is {epsilon}; use a positive number");
        ensure!(
            [betas.0, betas.1].iter().all(|beta| (0.0..1.0).contains(beta)),
            Config,
            NAME,
            "the betas are {betas:?}; use at least 0 and less than 1"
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
/// An update leaves out parameters without a gradient, and is skipped whole if any gradient is not finite.
pub struct AdamW {
    parameters: Vec<Parameter>,
    slots: Vec<Slot>,
    clip: Option<f32>,
    data_parallel: Group,
    loss_scaling: Option<LossScaling>,
    /// A [`Ledger`] on the device.
    ledger: Tensor,
}

struct Slot {
    rule: Rule,
    moments: Option<Moments>,
    /// The parameter's version when its master weights were last written back.
    version: u64,
}

impl AdamW {
    /// An optimiser for these groups. No parameter may be in two.
    pub fn new(groups: impl IntoIterator<Item = ParameterGroup>) -> Result<Self> {
        let mut parameters = Vec::new();
        let mut slots = Vec::new();
        let mut seen = HashSet::new();
        for group in groups {
            group.check()?;
            for parameter in group.parameters {
                ensure!(seen.insert(parameter.id()), Config, NAME, "{} is in two groups", parameter.path());
                parameters.push(parameter);
                slots.push(Slot { rule: group.rule, moments: None, version: 0 });
            }
        }
        ensure!(!parameters.is_empty(), Config, NAME, "there are no parameters");
        let ledger = Ledger::new(1.0).to_tensor(parameters[0].device())?;
        Ok(Self { parameters, slots, clip: None, data_parallel: Group::default(), loss_scaling: None, ledger })
    }

    /// Makes [`Self::step`] clip the gradients' norm to `limit`.
    pub fn clipping(self, limit: f32) -> Result<Self> {
        check_limit(limit).map(|()| Self { clip: Some(limit), ..self })
    }

    /// Makes [`Self::step`] take the mean of the gradients over `group`.
    #[must_use]
    pub fn data_parallel(self, group: Group) -> Self {
        Self { data_parallel: group, ..self }
    }

    /// Expects gradients that are [`Self::loss_scale`] times too large, and adapts that scale with each update.
    pub fn loss_scaling(self, scaling: LossScaling) -> Result<Self> {
        scaling.check()?;
        let ledger = Ledger::new(scaling.initial).to_tensor(self.ledger.device())?;
        Ok(Self { loss_scaling: Some(scaling), ledger, ..self })
    }

    /// The f32 scalar to multiply the loss's gradient by until the next update. Without loss scaling it is one.
    pub fn loss_scale(&self) -> Tensor {
        Ledger::scale_in(&self.ledger)
    }

    /// Whether the last update was skipped because a gradient was not finite. All ranks get the same answer.
    pub fn was_skipped(&self) -> Result<bool> {
        Ok(Ledger::read(NAME, &self.ledger)?.was_skipped > 0.0)
    }

    /// How many updates have been skipped, up to 2²⁴.
    pub fn skipped_updates(&self) -> Result<u64> {
        Ok(Ledger::read(NAME, &self.ledger)?.skipped as u64)
    }

    /// Reduces, clips, updates and clears. Returns the gradients' norm before clipping and without any loss scale, as
    /// an f32 scalar.
    pub fn step(&mut self, learning_rate: f32) -> Result<Tensor> {
        self.step_with(learning_rate, Averaging::Mean)
    }

    /// [`Self::step`] with another divisor, such as the count of tokens.
    pub fn step_with(&mut self, learning_rate: f32, averaging: Averaging) -> Result<Tensor> {
        self.prepare(learning_rate)?;
        if self.data_parallel.size() > 1 || averaging != Averaging::Mean {
            reduce_gradients(&self.parameters, &self.data_parallel, averaging)?;
            self.prepare(learning_rate)?;
        }
        let norm = self.apply(learning_rate, self.clip)?;
        self.clear_gradients();
        Ok(norm)
    }

    /// Moves the weights by the gradients as they are, less any loss scale, and keeps those.
    pub fn update(&mut self, learning_rate: f32) -> Result<()> {
        self.prepare(learning_rate)?;
        self.apply(learning_rate, None).map(drop)
    }

    /// Forgets the gradients, those of failed steps included.
    pub fn clear_gradients(&self) {
        self.parameters.clear_gradients();
    }

    /// Does all that can fail, on every rank, before any weight moves.
    fn prepare(&mut self, learning_rate: f32) -> Result<()> {
        agree(NAME, &self.parameters, Some(&self.data_parallel), || {
            check_not_negative("the learning rate", learning_rate)?;
            self.parameters.iter().zip(&mut self.slots).try_for_each(|(parameter, slot)| slot.prepare(parameter))
        })
    }

    /// The kernel applies the loss scale and the clipping as it reads, so a 16-bit gradient never underflows by them.
    fn apply(&mut self, learning_rate: f32, clip: Option<f32>) -> Result<Tensor> {
        let inverse = self.loss_scaling.map(|_| Ledger::inverse_in(&self.ledger));
        let unscaled =
            |value: Tensor| inverse.as_ref().map_or(Ok(value.clone()), |inverse| ops::multiply(&value, inverse));
        let norm = unscaled(agreed_norm(&self.parameters, &self.data_parallel)?)?;
        let clipped = clip.map(|limit| unscaled(reduce::clipping_factor(norm.device(), &norm, limit)?)).transpose()?;
        let ledger =
            kernel::advance(&self.ledger, &norm, self.loss_scaling.map_or(0, |scaling| scaling.growth_interval))?;
        let factor = clipped.or(inverse);
        for (parameter, slot) in self.parameters.iter().zip(&mut self.slots) {
            let Some((gradient, moments)) = parameter.gradient()?.zip(slot.moments.as_mut()) else { continue };
            let rule = Rule { learning_rate: learning_rate * slot.rule.learning_rate, ..slot.rule };
            let gradient = (&gradient, factor.as_ref());
            parameter
                .update_value(|weights| kernel::update(parameter.device(), rule, weights, gradient, moments, &norm))?;
            slot.version = parameter.version();
        }
        self.ledger = ledger;
        Ok(norm)
    }
}

/// What checkpoints need.
impl AdamW {
    pub(crate) fn parameters(&self) -> &[Parameter] {
        &self.parameters
    }

    pub(crate) fn replicas(&self) -> &Group {
        &self.data_parallel
    }

    pub(crate) fn ledger(&self) -> &Tensor {
        &self.ledger
    }

    /// Without master weights that a later write has outdated.
    pub(crate) fn moments(&self, index: usize) -> Option<Moments> {
        let Slot { moments, version, .. } = &self.slots[index];
        let mut moments = moments.clone()?;
        moments.master.take_if(|_| *version != self.parameters[index].version());
        Some(moments)
    }

    /// The ledger to go on with. A stored scale counts only if both runs scale their loss.
    pub(crate) fn resumed_ledger(&self, stored: Option<Ledger>) -> Result<Tensor> {
        let fresh = Ledger::new(self.loss_scaling.map_or(1.0, |scaling| scaling.initial));
        let ledger = match stored {
            Some(stored) if self.loss_scaling.is_some() && stored.adapts > 0.0 => stored,
            Some(Ledger { skipped, was_skipped, .. }) => Ledger { skipped, was_skipped, ..fresh },
            None => fresh,
        };
        ledger.to_tensor(self.ledger.device())
    }

    /// The parameters must hold the values that belong to these moments.
    pub(crate) fn restore(&mut self, moments: Vec<(usize, Option<Moments>)>, ledger: Tensor) {
        for (index, moments) in moments {
            (self.slots[index].moments, self.slots[index].version) = (moments, self.parameters[index].version());
        }
        self.ledger = ledger;
    }
}

impl Slot {
    fn prepare(&mut self, parameter: &Parameter) -> Result<()> {
        if parameter.gradient()?.is_none() {
            return Ok(());
        }
        let device = parameter.device();
        let zeros = || Tensor::zeros(parameter.device(), parameter.shape(), DType::F32);
        let moments = match &mut self.moments {
            Some(moments) => moments,
            none => none.insert(Moments {
                mean: zeros()?,
                variance: zeros()?,
                master: None,
                updates: Tensor::zeros(device, &[], DType::I32)?,
            }),
        };
        // Values that someone else has written replace the master weights.
        if parameter.dtype() != DType::F32 && (moments.master.is_none() || self.version != parameter.version()) {
            moments.master = Some(quantize::convert(device, &parameter.value()?, DType::F32)?);
            self.version = parameter.version();
        }
        parameter.unshare_value()
    }
}

impl fmt::Debug for AdamW {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AdamW")
            .field("parameters", &self.parameters.len())
            .field("clipping", &self.clip)
            .field("loss_scaling", &self.loss_scaling)
            .finish_non_exhaustive()
    }
}
