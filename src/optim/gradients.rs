//! Measuring, clipping and averaging gradients across ranks.

use crate::comm::{Group, Reduction};
use crate::error::{Result, ensure, error};
use crate::kernels::{elementwise, quantize, reduce};
use crate::ops;
use crate::tensor::{DType, Tensor};
use crate::train::{Module, Parameter, Spread};

/// What the sum of data-parallel gradients is divided by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Averaging {
    /// The number of ranks.
    Mean,
    /// This many tokens, counted over all ranks.
    Tokens(u64),
}

/// Fails on every rank if `local` or any gradient is unfit on one.
pub(super) fn agree(
    operation: &str,
    parameters: &[Parameter],
    also: Option<&Group>,
    local: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let groups = Group::distinct(
        parameters.iter().flat_map(|parameter| parameter.placement().spreads().map(|entry| entry.0)).chain(also),
    );
    let settled = parameters.iter().try_for_each(|parameter| parameter.check_settled(operation));
    Group::all_agree(&groups, operation, settled.and_then(|()| local()))
}

/// The Euclidean norm of all gradients over all ranks, as an f32 scalar. A replicated parameter counts once.
pub fn gradient_norm(model: &(impl Module + ?Sized)) -> Result<Tensor> {
    let parameters = model.parameters();
    agree("gradient_norm", &parameters, None, || Ok(()))?;
    norm_of(&parameters)
}

pub(super) fn norm_of(parameters: &[Parameter]) -> Result<Tensor> {
    let device = parameters.first().ok_or_else(|| error!(Config, "gradient_norm", "there are no parameters"))?.device();
    let mut by_sharding: Vec<(Vec<&Group>, Vec<Tensor>)> = Vec::new();
    for parameter in parameters {
        ensure!(
            parameter.device() == device,
            Device,
            "gradient_norm",
            "{} is on device {}, not {device}",
            parameter.path(),
            parameter.device()
        );
        let groups: Vec<_> = parameter
            .placement()
            .spreads()
            .filter(|entry| matches!(entry.1, Spread::Sharded(_)))
            .map(|entry| entry.0)
            .collect();
        match by_sharding.iter_mut().find(|entry| entry.0 == groups) {
            Some(entry) => entry.1.extend(parameter.gradient()?),
            None => by_sharding.push((groups, parameter.gradient()?.into_iter().collect())),
        }
    }
    // The ranks exchange norms, not their squares, which could overflow.
    let over_ranks = |(groups, gradients): (Vec<&Group>, Vec<Tensor>)| {
        let own = reduce::euclidean_norm(device, &gradients)?.reshape(&[1])?;
        groups.iter().try_fold(own, |norms, group| group.all_gather(&norms, 0, norms.shape()[0] * group.size())?.wait())
    };
    reduce::euclidean_norm(device, &by_sharding.into_iter().map(over_ranks).collect::<Result<Vec<_>>>()?)
}

/// Scales all gradients down so that their [`gradient_norm`] is at most `limit`, and returns the norm from before.
///
/// If that is not finite, the gradients stay as they are, and [`super::AdamW`] skips its update.
pub fn clip_gradients(model: &(impl Module + ?Sized), limit: f32) -> Result<Tensor> {
    let parameters = model.parameters();
    agree("clip_gradients", &parameters, None, || {
        check_limit(limit)?;
        parameters.iter().try_for_each(|parameter| parameter.prepare(false))
    })?;
    let norm = norm_of(&parameters)?;
    let factor = reduce::clipping_factor(norm.device(), &norm, limit)?;
    for parameter in &parameters {
        parameter.change_gradient(|gradient| elementwise::scale_in_place(norm.device(), gradient, &factor))?;
    }
    Ok(norm)
}

pub(super) fn check_limit(limit: f32) -> Result<()> {
    ensure!(limit > 0.0, Config, "clip_gradients", "the limit is {limit}; use a positive number");
    Ok(())
}

/// Averages the gradients of the parameters that are replicated over the data-parallel `group`, with one all-reduce.
///
/// Call it once per update. A gradient that only some ranks have counts as zero on the others.
pub fn reduce_gradients(model: &(impl Module + ?Sized), group: &Group, averaging: Averaging) -> Result<()> {
    const NAME: &str = "reduce_gradients";
    let mut parameters = model.parameters();
    let divisor = if let Averaging::Tokens(tokens) = averaging { tokens } else { group.size() as u64 };
    agree(NAME, &parameters, Some(group), || {
        ensure!(divisor > 0, Config, NAME, "there are 0 tokens to divide by");
        Ok(())
    })?;
    parameters.retain(|parameter| !parameter.is_frozen() && parameter.placement().spread(group) == Spread::Replicated);
    let own = parameters.iter().map(Parameter::gradient).collect::<Result<Vec<_>>>()?;
    let present = group.exchange(
        &format!("{NAME} of {}", own.len()),
        &own.iter().map(|gradient| u8::from(gradient.is_some())).collect::<Vec<_>>(),
    )?;
    let anywhere = |index: usize| present.iter().any(|rank| rank.get(index) == Some(&1));
    let (parameters, own): (Vec<_>, Vec<_>) =
        parameters.iter().zip(own).enumerate().filter(|entry| anywhere(entry.0)).map(|entry| entry.1).unzip();
    let widen = |(parameter, gradient): (&&Parameter, Option<Tensor>)| match gradient {
        Some(gradient) => quantize::convert(parameter.device(), &gradient, DType::F32),
        None => Tensor::zeros(parameter.device(), parameter.shape(), DType::F32),
    };
    let sums = group
        .all_reduce_together(parameters.iter().zip(own).map(widen).collect::<Result<_>>()?, Reduction::Sum)?
        .wait()?;
    let means =
        sums.into_iter().map(|sum| ops::scale(&sum, (divisor as f64).recip() as f32)).collect::<Result<Vec<_>>>()?;
    parameters.iter().zip(means).try_for_each(|(parameter, mean)| parameter.set_gradient(&mean))
}
