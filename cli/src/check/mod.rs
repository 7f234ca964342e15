//! `ottava check` and `ottava report`: what a device computes, against the CPU's scalar code.

mod probes;

use anyhow::{Result, ensure};
use ottava::comm::Transport;
use ottava::{CpuOptions, Device, InstructionSet, Tensor};
use serde_json::{Map, Value, json};

use crate::output::print;
use crate::ranks::Shared;
use probes::{Inputs, Probe};

/// A result near zero counts as this share of the largest.
const FLOOR: f64 = 0.01;

fn norm(values: impl Iterator<Item = f64>) -> f64 {
    values.map(|value| value * value).sum::<f64>().sqrt()
}

fn results(shared: &Shared, device: &Device, probe: &Probe) -> Result<Vec<Vec<f32>>> {
    let by_rank = shared.on_ranks(device, shared.ranks, |device, parallel| {
        let tensors =
            (probe.run)(&Inputs { device, parallel, seed: shared.seed, dtype: probe.dtype, recipe: probe.recipe })?;
        Ok(tensors.iter().map(Tensor::to_f32).collect::<Result<Vec<_>, _>>()?)
    });
    Ok(by_rank?.concat())
}

fn compare(shared: &Shared, device: &Device, probe: &Probe) -> Result<()> {
    let scalar = CpuOptions::default().instruction_set(InstructionSet::Scalar).build()?;
    let (found, expected) = (results(shared, device, probe)?, results(shared, &scalar, probe)?);
    let sizes: Vec<_> = expected.iter().map(|values| norm(values.iter().map(|&value| value.into()))).collect();
    let floor = FLOOR * sizes.iter().copied().fold(0.0, f64::max);
    for (index, ((found, expected), size)) in found.iter().zip(&expected).zip(sizes).enumerate() {
        let error = norm(found.iter().zip(expected).map(|(&a, &b)| f64::from(a) - f64::from(b))) / size.max(floor);
        ensure!(
            error <= probe.tolerance,
            "result {index} is off by {error:.1e} of its norm; {:.1e} is allowed",
            probe.tolerance
        );
    }
    Ok(())
}

/// Whether every probe passed.
pub fn check(shared: &Shared) -> Result<bool> {
    let (device, mut checks) = (shared.device.clone(), Vec::new());
    shared.on_ranks(&device, shared.ranks, |_, _| Ok(()))?;
    for probe in probes::all() {
        let failure = compare(shared, &device, &probe).err().map(|cause| format!("{cause:#}"));
        let mut anywhere = f64::from(failure.is_some());
        shared.take_largest([&mut anywhere].into_iter())?;
        let failure = failure.or((anywhere > 0.0).then(|| "it failed on another rank".to_owned()));
        if !shared.json {
            print(
                failure.as_ref().map_or_else(|| format!("ok   {probe}"), |reason| format!("FAIL {probe}: {reason}")),
            )?;
        }
        checks.push(json!({ "name": probe.to_string(), "passed": failure.is_none(), "reason": failure }));
    }
    for name in device.rejected_kernels() {
        const REASON: &str = "it disagrees with the portable kernel or does not load, so it is not used";
        if !shared.json {
            print(format_args!("FAIL {name}: {REASON}"))?;
        }
        checks.push(json!({ "name": name, "passed": false, "reason": REASON }));
    }
    let failed = checks.iter().filter(|check| check["passed"] == false).count();
    let passed = checks.len() - failed;
    match shared.json {
        true => print(json!({ "device": device.to_string(), "passed": passed, "failed": failed, "checks": checks }))?,
        false => print(format_args!("{passed} passed, {failed} failed on {}", shared.describe()))?,
    }
    Ok(failed == 0)
}

pub fn report(shared: &Shared) -> Result<()> {
    let (device, mut kernels) = (shared.device.clone(), Map::new());
    for probe in probes::all() {
        kernels.entry(probe.family).or_insert_with(|| {
            let failure = results(shared, &device, &probe).err().map(|cause| format!("{cause:#}"));
            json!({ "usable": failure.is_none(), "reason": failure })
        });
    }
    let cards: Vec<_> = (0..).map_while(|ordinal| Device::cuda(ordinal).ok()).collect();
    let describe = |card: &Device| json!({ "name": card.card_name(), "capability": card.compute_capability(), "memory": card.memory().limit });
    let report = json!({
        "device": device.to_string(),
        "instruction_sets": InstructionSet::available().iter().map(ToString::to_string).collect::<Vec<_>>(),
        "cuda": {
            "driver": cards.first().and_then(Device::driver_version).map(|(major, minor)| format!("{major}.{minor}")),
            "cards": cards.iter().map(describe).collect::<Vec<_>>(),
            "reason": Device::cuda(0).err().map(|cause| cause.to_string()),
        },
        "cublaslt": {
            "version": device.cublaslt_version().ok(),
            "reason": device.cublaslt_version().err().map(|cause| cause.to_string()),
        },
        "transports": Transport::ALL.iter().filter(|each| each.check().is_ok()).map(ToString::to_string).collect::<Vec<_>>(),
        "missing_transports": Transport::ALL.iter().filter_map(|each| Some(each.check().err()?.to_string())).collect::<Vec<_>>(),
        "kernels": kernels,
        "rejected_kernels": device.rejected_kernels(),
    });
    if shared.json { print(report) } else { print_report(&report, &shared.describe()) }
}

fn print_report(report: &Value, device: &str) -> Result<()> {
    let row = |name: &str, text: &str| print(format_args!("{name:<18}{text}"));
    let list = |key: &str| {
        report[key].as_array().into_iter().flatten().filter_map(Value::as_str).collect::<Vec<_>>().join(", ")
    };
    row("device", device)?;
    row("instruction sets", &list("instruction_sets"))?;
    row("CUDA driver", report["cuda"]["driver"].as_str().or(report["cuda"]["reason"].as_str()).unwrap_or_default())?;
    for (ordinal, card) in report["cuda"]["cards"].as_array().into_iter().flatten().enumerate() {
        let (name, gibibytes) = (card["name"].as_str().unwrap_or_default(), card["memory"].as_u64().unwrap_or(0) >> 30);
        row(&format!("cuda:{ordinal}"), &format!("{name}, sm_{}, {gibibytes} GiB", card["capability"]))?;
    }
    let library = &report["cublaslt"];
    row("cuBLASLt", &library["reason"].as_str().map_or_else(|| library["version"].to_string(), str::to_owned))?;
    row("transports", &list("transports"))?;
    row("not available", &list("missing_transports"))?;
    if !list("rejected_kernels").is_empty() {
        row("rejected kernels", &list("rejected_kernels"))?;
    }
    report["kernels"]
        .as_object()
        .into_iter()
        .flatten()
        .try_for_each(|(family, state)| row(family, state["reason"].as_str().unwrap_or("usable")))
}
