//! `ottava check`: runs every probe on the device and on the CPU's scalar code, and compares the results.

use anyhow::{Result, ensure};
use clap::Args;
use ottava::comm::{self, Transport};
use ottava::{AttentionProducts, CpuOptions, Device, GemmKernel, InstructionSet, fp8};
use serde_json::{Value, json};

use super::probes::{Probe, all_probes, five_product_probes};
use super::workloads::MAX_FP8_GEMM_K;
use crate::output::print;
use crate::runtime::{Runtime, is_gpu};
use crate::tolerance::{l2_distance, l2_norm};

/// An error is relative to its result's norm, or to this fraction of the probe's largest norm if that is more. A result
/// near zero would otherwise fail by rounding alone.
const MIN_RELATIVE_NORM: f64 = 0.01;
const NCCL_CHECK_NAME: &str = "nccl (one rank)";

#[derive(Args)]
pub struct CheckCommand {
    /// Run only the checks whose names contain one of these
    #[arg(long, value_name = "TEXT", num_args = 1..)]
    only: Vec<String>,
}

impl CheckCommand {
    /// Returns whether every check passed.
    pub fn run(&self, runtime: &Runtime) -> Result<bool> {
        let device = &runtime.device;
        // If the ranks cannot even start, that is one error, and not a failure of every check.
        runtime.run_on_ranks(device, runtime.tp_size, |_, _| Ok(()))?;

        let mut probes = all_probes(&gemm_kernels_to_pin(runtime)?);
        if should_check_five_products(runtime)? {
            probes.extend(five_product_probes());
        }
        let should_check_nccl = should_check_nccl(runtime)?;
        let mut names: Vec<_> = probes.iter().map(Probe::to_string).collect();
        if should_check_nccl {
            names.push(NCCL_CHECK_NAME.to_owned());
        }
        for text in &self.only {
            let has_match = names.iter().any(|name| name.contains(text));
            ensure!(has_match, "--only: no check on {device} has {text:?} in its name; they are: {}", names.join("; "));
        }

        let mut report = CheckReport { runtime, entries: Vec::new(), failed_count: 0 };
        for (probe, name) in probes.iter().zip(&names) {
            if self.is_selected(name) {
                report.add_across_processes(name, compare_with_scalar_cpu(runtime, probe))?;
            }
        }
        if should_check_nccl && self.is_selected(NCCL_CHECK_NAME) {
            report.add_across_processes(NCCL_CHECK_NAME, comm::check_nccl(device).map_err(Into::into))?;
        }
        // The library falls back from a kernel that it has rejected, so the probes above would not show it.
        for rejection in device.rejections() {
            report.add(&rejection.kernel, Some(format!("it is not used: {}", rejection.cause)))?;
        }
        report.finish()
    }

    fn is_selected(&self, name: &str) -> bool {
        self.only.is_empty() || self.only.iter().any(|text| name.contains(text))
    }
}

/// The GEMM kernels that this GPU can run, but that the library would not choose for GEMMs as small as the probes'.
fn gemm_kernels_to_pin(runtime: &Runtime) -> Result<Vec<GemmKernel>> {
    if runtime.pinned_gemm.is_some() || !is_gpu(&runtime.device) {
        return Ok(Vec::new());
    }
    let handle = separate_handle(&runtime.device)?;
    let mut kernels = Vec::new();
    for kernel in [GemmKernel::Multistage, GemmKernel::Hopper, GemmKernel::CublasLt] {
        // All processes must run the same checks, though their machines may differ.
        let is_missing = runtime.is_true_in_any_process(handle.pin_gemm(Some(kernel)).is_err())?;
        if !is_missing {
            kernels.push(kernel);
        }
    }
    Ok(kernels)
}

/// Whether every process is on a GPU that has attention with five products, and no flag has chosen the kernels.
fn should_check_five_products(runtime: &Runtime) -> Result<bool> {
    if runtime.pinned_gemm.is_some() || runtime.attention_products.is_some() || !is_gpu(&runtime.device) {
        return Ok(false);
    }
    let is_missing = separate_handle(&runtime.device)?.set_attention_products(AttentionProducts::Five).is_err();
    Ok(!runtime.is_true_in_any_process(is_missing)?)
}

/// Whether every process is on a GPU and has NCCL, and `--comm` asks for no other transport.
fn should_check_nccl(runtime: &Runtime) -> Result<bool> {
    let is_wanted = is_gpu(&runtime.device) && matches!(runtime.requested_transport, None | Some(Transport::Nccl));
    let is_missing = runtime.is_true_in_any_process(!is_wanted || Transport::Nccl.check().is_err())?;
    Ok(!is_missing)
}

/// A handle on the same device, on which kernels can be chosen without affecting `device`.
fn separate_handle(device: &Device) -> Result<Device> {
    Ok(device.split(1)?.remove(0))
}

fn compare_with_scalar_cpu(runtime: &Runtime, probe: &Probe) -> Result<()> {
    let mut device = runtime.device.clone();
    if probe.pinned_gemm.is_some() {
        device = separate_handle(&device)?;
        device.pin_gemm(probe.pinned_gemm)?;
    }
    if let Some(products) = probe.attention_products {
        device = separate_handle(&device)?;
        device.set_attention_products(products)?;
    }
    let actual_results = probe.run(runtime, &device)?;
    let scalar_cpu = CpuOptions::default().instruction_set(InstructionSet::Scalar).build()?;
    let expected_results = probe.run(runtime, &scalar_cpu)?;

    let mut tolerance = probe.tolerance;
    if let Some(recipe) = probe.recipe
        && tolerance > 0.0
    {
        tolerance += fp8::sum_error(&device, recipe, MAX_FP8_GEMM_K);
    }
    let min_norm = MIN_RELATIVE_NORM * expected_results.iter().map(|values| l2_norm(values)).fold(0.0, f64::max);
    for (index, (actual, expected)) in actual_results.iter().zip(&expected_results).enumerate() {
        let error = l2_distance(actual, expected) / l2_norm(expected).max(min_norm);
        ensure!(error <= tolerance, "result {index} is off by {error:.1e} of its norm; {tolerance:.1e} is allowed");
    }
    Ok(())
}

/// Prints each check as it ends, or with `--json` collects them all.
struct CheckReport<'a> {
    runtime: &'a Runtime,
    entries: Vec<Value>,
    failed_count: usize,
}

impl CheckReport<'_> {
    fn add(&mut self, name: &str, failure: Option<String>) -> Result<()> {
        if !self.runtime.wants_json {
            match &failure {
                Some(reason) => print(format_args!("FAIL {name}: {reason}"))?,
                None => print(format_args!("ok   {name}"))?,
            }
        }
        self.failed_count += usize::from(failure.is_some());
        self.entries.push(json!({ "name": name, "passed": failure.is_none(), "reason": failure }));
        Ok(())
    }

    /// Adds a check that every process has run. It fails if it failed in any of them.
    fn add_across_processes(&mut self, name: &str, local_outcome: Result<()>) -> Result<()> {
        let has_failed_anywhere = self.runtime.is_true_in_any_process(local_outcome.is_err())?;
        let failure = match local_outcome {
            Err(cause) => Some(format!("{cause:#}")),
            Ok(()) if has_failed_anywhere => Some("it failed on another rank".to_owned()),
            Ok(()) => None,
        };
        self.add(name, failure)
    }

    /// Prints the totals, and returns whether every check passed.
    fn finish(self) -> Result<bool> {
        let failed = self.failed_count;
        let passed = self.entries.len() - failed;
        if self.runtime.wants_json {
            let device = self.runtime.device.to_string();
            print(json!({ "device": device, "passed": passed, "failed": failed, "checks": self.entries }))?;
        } else {
            print(format_args!("{passed} passed, {failed} failed on {}", self.runtime.describe()))?;
        }
        Ok(failed == 0)
    }
}
