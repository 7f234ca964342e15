//! Measuring and clipping gradients across ranks.

use crate::comm::{Group, Reduction};
use crate::error::{Result, ensure, error};
use crate::kernels::{elementwise, reduce};
use crate::tensor::Tensor;
use crate::train::{Module, Parameter};

fn groups_of(parameters: &[Parameter], also: Option<&Group>) -> Vec<Group> {
    Group::distinct(
        parameters.iter().flat_map(|parameter| parameter.placement().spreads().map(|entry| entry.0)).chain(also),
    )
}

/// The largest [`gradient_norm`] that any rank finds. They differ only if the copies of a replicated gradient do, and
/// one rank's NaN must then stop all.
pub(super) fn agreed_norm(parameters: &[Parameter], replicas: &Group) -> Result<Tensor> {
    groups_of(parameters, Some(replicas))
        .iter()
        .try_fold(norm_of(parameters)?, |norm, group| group.all_reduce(&norm, Reduction::Max)?.wait())
}

/// Fails on every rank if `local` or any gradient is unfit on one.
pub(super) fn agree(
    operation: &str,
    parameters: &[Parameter],
    also: Option<&Group>,
    local: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let groups = groups_of(parameters, also);
    let settled = parameters.iter().try_for_each(|parameter| parameter.check_no_pending_gradient(operation));
    Group::all_agree(&groups, operation, settled.and_then(|()| local()))
}

/// The Euclidean norm of all gradients over all ranks, as an f32 scalar. A replicated parameter counts once.
pub fn gradient_norm(model: &(impl Module + ?Sized)) -> Result<Tensor> {
    let parameters = model.parameters();
    agree("gradient_norm", &parameters, None, || Ok(()))?;
    norm_of(&parameters)
}

fn norm_of(parameters: &[Parameter]) -> Result<Tensor> {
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
            .filter(|entry| entry.1.divided_axis().is_some())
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
        parameters.iter().try_for_each(Parameter::unshare_gradient)
    })?;
    let norm = norm_of(&parameters)?;
    let factor = reduce::clipping_factor(norm.device(), &norm, limit)?;
    for parameter in &parameters {
        parameter.update_gradient(|gradient| elementwise::scale_in_place(norm.device(), gradient, &factor))?;
    }
    Ok(norm)
}

pub(super) fn check_limit(limit: f32) -> Result<()> {
    ensure!(limit > 0.0, Config, "clip_gradients", "the limit is {limit}; use a positive number");
    Ok(())
}
