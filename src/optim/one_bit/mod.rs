//! The updates of 1-bit Adam after its warm-up.
//!
//! The second moment is fixed within an update, so Adam's step is linear in the gradient. Each rank therefore adds its
//! own gradient to the first moment, and the ranks average the resulting steps. Steps are all of about one size,
//! whereas moments span orders of magnitude, so a sign says far more of a step.
//!
//! The proportions within each row of the second moment are frozen. The row's size goes on following the gradients.

mod all_reduce;

use super::state::ParameterState;
use crate::comm::{Group, Reduction};
use crate::error::Result;
use crate::kernels::adamw::{Hyperparameters, Moments};
use crate::kernels::{copy, quantize};
use crate::ops;
use crate::tensor::{DType, Tensor};
use crate::train::Parameter;
pub(crate) use all_reduce::CompressionErrors;

/// What one matrix keeps once its warm-up is over.
pub(super) struct Compression {
    /// The updates that made the second moment, for its bias correction.
    pub warmup_updates: i32,
    /// Absent until the first compressed update.
    pub errors: Option<CompressionErrors>,
}

/// One matrix in an update.
pub(super) struct CompressedUpdate<'a> {
    pub parameter: &'a Parameter,
    pub state: &'a mut ParameterState,
    /// With the learning rate of this update.
    pub hyperparameters: Hyperparameters,
}

/// What one rank finds from its own gradient.
struct LocalUpdate {
    /// Adam's step before the learning rate, if this rank's gradient were that of all.
    step: Tensor,
    /// For each row, the mean square of the ranks' mean gradient over the second moment, as this rank estimates it.
    variance_ratios: Tensor,
}

/// Updates the matrices from this rank's own gradients, which are first multiplied by any `gradient_factor`.
///
/// All messages of each half of the all-reduce are in flight together, since they are small and the link is slow.
pub(super) fn update(
    replicas: &Group,
    mut updates: Vec<CompressedUpdate<'_>>,
    gradient_factor: Option<&Tensor>,
) -> Result<()> {
    let mut scattering = Vec::new();
    let mut ratio_sums = Vec::new();
    for update in &mut updates {
        let LocalUpdate { step, variance_ratios } = update.local_update(replicas, gradient_factor)?;
        let group = replicas.clone().about(update.parameter.path());
        scattering.push(update.errors(replicas, &step)?.scatter(&group, &step)?);
        ratio_sums.push(group.all_reduce(&variance_ratios, Reduction::Sum)?);
    }
    let mut means = Vec::new();
    for (update, scattering) in updates.iter_mut().zip(scattering) {
        let errors = update.compression().errors.as_mut().expect("the scatter has made them");
        means.push(errors.gather(replicas, scattering)?);
    }
    for ((update, mean), ratio_sum) in updates.iter_mut().zip(means).zip(ratio_sums) {
        let variance_ratios = ops::scale(&ratio_sum.wait()?, 1.0 / replicas.size() as f32)?;
        update.apply(&mean.wait()?, &variance_ratios)?;
    }
    Ok(())
}

impl CompressedUpdate<'_> {
    fn compression(&mut self) -> &mut Compression {
        self.state.compression.as_mut().expect("its warm-up is over")
    }

    fn errors(&mut self, replicas: &Group, step: &Tensor) -> Result<&mut CompressionErrors> {
        Ok(match &mut self.compression().errors {
            Some(errors) => errors,
            absent => absent.insert(CompressionErrors::zeros(step, replicas)?),
        })
    }

    fn moments(&self) -> Result<Moments> {
        Ok(self.state.widened_moments()?.expect("its warm-up has made them"))
    }

    fn bias_correction(&mut self) -> f64 {
        1.0 - f64::from(self.hyperparameters.beta2).powi(self.compression().warmup_updates)
    }

    /// What Adam divides the first moment by.
    fn denominator(&mut self, moments: &Moments) -> Result<Tensor> {
        let variance = ops::scale(&moments.exp_avg_sq.values, self.bias_correction().recip() as f32)?;
        ops::add_scalar(&ops::sqrt(&variance)?, self.hyperparameters.epsilon)
    }

    fn local_update(&mut self, replicas: &Group, gradient_factor: Option<&Tensor>) -> Result<LocalUpdate> {
        let Hyperparameters { beta1, beta2, .. } = self.hyperparameters;
        let moments = self.moments()?;
        let denominator = self.denominator(&moments)?;
        let mut gradient = ops::cast(&self.parameter.gradient_shard().expect("it has a gradient"), DType::F32)?;
        if let Some(factor) = gradient_factor {
            gradient = ops::multiply(&gradient, factor)?;
        }
        // Adam's own second moment would rise to keep this ratio within the limit, even for a token that is new. One
        // rank's gradient is noisier than the mean, by the square root of the ranks.
        let limit = (replicas.size() as f32 / (1.0 - beta2)).sqrt();
        let from_gradient = ops::clamp(&ops::divide(&gradient, &denominator)?, -limit, limit)?;
        let last_step = ops::divide(&moments.exp_avg.values, &denominator)?;
        let step = ops::add(&ops::scale(&last_step, beta1)?, &ops::scale(&from_gradient, 1.0 - beta1)?)?;
        // A lasting gradient gives Adam a step of one, however small the frozen moment is. The rest is room for three
        // standard deviations of this rank's noise.
        let step_limit = 1.0 + 3.0 * (1.0 - beta1) * (replicas.size() as f32).sqrt();
        Ok(LocalUpdate {
            step: ops::clamp(&step, -step_limit, step_limit)?,
            variance_ratios: variance_ratios(&from_gradient, &last_step, replicas.size() as f32)?,
        })
    }

    fn apply(&mut self, step: &Tensor, variance_ratios: &Tensor) -> Result<()> {
        let Hyperparameters { learning_rate, weight_decay, beta2, .. } = self.hyperparameters;
        let parameter = self.parameter;
        let step = step.reshape(parameter.shape())?;
        let mut moments = self.moments()?;
        let denominator = self.denominator(&moments)?;
        let squared_gradient = ops::multiply(&ops::multiply(&denominator, &denominator)?, variance_ratios)?;
        let new_share = ops::scale(&squared_gradient, (1.0 - beta2) * self.bias_correction() as f32)?;
        moments.exp_avg_sq = ops::add(&ops::scale(&moments.exp_avg_sq.values, beta2)?, &new_share)?.into();
        moments.exp_avg = ops::multiply(&step, &self.denominator(&moments)?)?.into();

        let decayed = match &moments.master {
            Some(master) => ops::scale(master, 1.0 - learning_rate * weight_decay)?,
            None => ops::scale(&parameter.value_shard()?, 1.0 - learning_rate * weight_decay)?,
        };
        let weights = ops::add(&decayed, &ops::scale(&step, -learning_rate)?)?;
        let rounded = quantize::convert(parameter.device(), &weights, parameter.dtype())?;
        parameter.update_value(|values| copy::assign(parameter.device(), values, Some(&rounded)))?;
        parameter.offload_values()?;
        moments.master = moments.master.map(|_| weights);
        let stored = self.state.stored(parameter, moments)?;
        self.state.set_moments(parameter, Some(stored));
        Ok(())
    }
}

/// [`LocalUpdate::variance_ratios`], from this rank's gradient and the last step, both over Adam's denominator.
fn variance_ratios(gradient: &Tensor, last_step: &Tensor, ranks: f32) -> Result<Tensor> {
    let last_axis = gradient.shape().len() - 1;
    let column_shape = [&gradient.shape()[..last_axis], &[1]].concat();
    let row_means = |products: Tensor| ops::mean(&products, last_axis)?.reshape(&column_shape);
    // A few elements without a second moment must not decide for their whole row.
    let limit = 3.0 * ranks.sqrt();
    let gradient = ops::clamp(gradient, -limit, limit)?;
    let total = row_means(ops::multiply(&gradient, &gradient)?)?;
    // Averaging divides the noise by the ranks, but keeps the lasting part, which is what agrees with the last step.
    let lasting = ops::clamp(&row_means(ops::multiply(&gradient, last_step)?)?, 0.0, f32::MAX)?;
    ops::add(&ops::scale(&total, 1.0 / ranks)?, &ops::scale(&lasting, 1.0 - 1.0 / ranks)?)
}
