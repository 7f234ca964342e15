//! `ottava check`: what a device computes, against the CPU's scalar code.

mod probes;
mod report;
mod workloads;

use anyhow::{Result, ensure};
use clap::Args;
use ottava::comm::{self, Transport};
use ottava::{CpuOptions, Device, GemmKernel, InstructionSet, Tensor, fp8};
use serde_json::{Value, json};

use crate::output::print;
use crate::ranks::Shared;
use crate::tolerance::{distance, norm};
use probes::Probe;
pub use report::Report;
use workloads::{Inputs, LONGEST_FP8_SUM};

/// A result near zero counts as this share of the largest.
const FLOOR: f64 = 0.01;
const NCCL: &str = "nccl (one rank)";

#[derive(Args)]
pub struct Check {
    /// Run only the checks whose names contain one of these
    #[arg(long, value_name = "TEXT", num_args = 1..)]
    only: Vec<String>,
}

/// A handle on `device` that has the probe's pin.
fn pinned(device: &Device, probe: &Probe) -> Result<Device> {
    if probe.gemm.is_none() {
        return Ok(device.clone());
    }
    let own = device.split(1)?.remove(0);
    own.pin_gemm(probe.gemm)?;
    Ok(own)
}

fn results(shared: &Shared, device: &Device, probe: &Probe) -> Result<Vec<Vec<f32>>> {
    let by_rank = shared.on_ranks(device, shared.ranks, |device, parallel| {
        let tensors =
            (probe.run)(&Inputs { device, parallel, seed: shared.seed, dtype: probe.dtype, recipe: probe.recipe })?;
        Ok(tensors.iter().map(Tensor::to_f32).collect::<Result<Vec<_>, _>>()?)
    });
    Ok(by_rank?.concat())
}

fn compare(shared: &Shared, probe: &Probe) -> Result<()> {
    let device = pinned(&shared.device, probe)?;
    let found = results(shared, &device, probe)?;
    let expected = results(shared, &CpuOptions::default().instruction_set(InstructionSet::Scalar).build()?, probe)?;
    let allowed = match probe.recipe {
        Some(recipe) if probe.tolerance > 0.0 => probe.tolerance + fp8::sum_error(&device, recipe, LONGEST_FP8_SUM),
        _ => probe.tolerance,
    };
    let floor = FLOOR * expected.iter().map(|values| norm(values)).fold(0.0, f64::max);
    for (index, (found, expected)) in found.iter().zip(&expected).enumerate() {
        let error = distance(found, expected) / norm(expected).max(floor);
        ensure!(error <= allowed, "result {index} is off by {error:.1e} of its norm; {allowed:.1e} is allowed");
    }
    Ok(())
}

/// The GEMM kernels that the fixed rule would keep from products as small as the probes'.
fn unreached_gemms(shared: &Shared) -> Result<Vec<GemmKernel>> {
    if shared.gemm.is_some() || shared.device.card_name().is_none() {
        return Ok(Vec::new());
    }
    let handle = shared.device.split(1)?.remove(0);
    let mut kernels = Vec::new();
    for kernel in [GemmKernel::Hopper, GemmKernel::CublasLt] {
        // All processes must run the same checks, though their machines may differ.
        let is_missing = shared.in_any_process(handle.pin_gemm(Some(kernel)).is_err())?;
        if !is_missing {
            kernels.push(kernel);
        }
    }
    Ok(kernels)
}

/// Whether the ranks have NCCL. With `--comm` another transport, it is not wanted.
fn has_nccl(shared: &Shared) -> Result<bool> {
    let is_wanted = shared.device.card_name().is_some() && matches!(shared.transport, None | Some(Transport::Nccl));
    let is_missing = shared.in_any_process(!is_wanted || Transport::Nccl.check().is_err())?;
    Ok(!is_missing)
}

/// Prints the outcome, and returns it as JSON.
fn note(shared: &Shared, name: &str, failure: Option<String>) -> Result<Value> {
    if !shared.json {
        print(failure.as_ref().map_or_else(|| format!("ok   {name}"), |reason| format!("FAIL {name}: {reason}")))?;
    }
    Ok(json!({ "name": name, "passed": failure.is_none(), "reason": failure }))
}

/// [`note`] of a check that every process has run.
fn note_shared(shared: &Shared, name: &str, outcome: Result<()>) -> Result<Value> {
    let failure = outcome.err().map(|cause| format!("{cause:#}"));
    let has_failed = shared.in_any_process(failure.is_some())?;
    note(shared, name, failure.or(has_failed.then(|| "it failed on another rank".to_owned())))
}

impl Check {
    /// Whether every check passed.
    pub fn run(&self, shared: &Shared) -> Result<bool> {
        let device = &shared.device;
        shared.on_ranks(device, shared.ranks, |_, _| Ok(()))?;
        let probes = probes::all(&unreached_gemms(shared)?);
        let has_nccl = has_nccl(shared)?;
        let names: Vec<_> = probes.iter().map(Probe::to_string).chain(has_nccl.then(|| NCCL.to_owned())).collect();
        for text in &self.only {
            let exists = names.iter().any(|name| name.contains(text));
            ensure!(exists, "--only: no check on {device} has {text:?} in its name; they are: {}", names.join("; "));
        }
        let is_chosen = |name: &str| self.only.is_empty() || self.only.iter().any(|text| name.contains(text));

        let mut checks = Vec::new();
        for (probe, name) in probes.iter().zip(&names).filter(|(_, name)| is_chosen(name)) {
            checks.push(note_shared(shared, name, compare(shared, probe))?);
        }
        if has_nccl && is_chosen(NCCL) {
            checks.push(note_shared(shared, NCCL, comm::check_nccl(device).map_err(Into::into))?);
        }
        for rejection in device.rejections() {
            checks.push(note(shared, &rejection.kernel, Some(format!("it is not used: {}", rejection.cause)))?);
        }
        let failed = checks.iter().filter(|check| check["passed"] == false).count();
        let passed = checks.len() - failed;
        if shared.json {
            print(json!({ "device": device.to_string(), "passed": passed, "failed": failed, "checks": checks }))?;
        } else {
            print(format_args!("{passed} passed, {failed} failed on {}", shared.describe()))?;
        }
        Ok(failed == 0)
    }
}
