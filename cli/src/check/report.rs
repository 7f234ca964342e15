//! `ottava report`: the devices and libraries, and whether each family of kernels runs.

use anyhow::Result;
use clap::Args;
use ottava::comm::Transport;
use ottava::{Device, InstructionSet};
use serde_json::{Map, Value, json};

use super::{probes, results};
use crate::output::print;
use crate::ranks::Shared;

#[derive(Args)]
pub struct Report {
    /// List the devices and libraries, and run nothing
    #[arg(long)]
    no_kernels: bool,
}

impl Report {
    pub fn run(&self, shared: &Shared) -> Result<()> {
        let kernels = if self.no_kernels { Map::new() } else { try_each_family(shared) };
        let report = describe(&shared.device, kernels);
        if shared.json { print(report) } else { print_report(&report, &shared.describe()) }
    }
}

fn try_each_family(shared: &Shared) -> Map<String, Value> {
    let mut kernels = Map::new();
    for probe in probes::all(&[]) {
        kernels.entry(probe.family).or_insert_with(|| {
            let failure = results(shared, &shared.device, &probe).err().map(|cause| format!("{cause:#}"));
            json!({ "usable": failure.is_none(), "reason": failure })
        });
    }
    kernels
}

fn describe(device: &Device, kernels: Map<String, Value>) -> Value {
    let gpus: Vec<_> = (0..).map_while(|ordinal| Device::cuda(ordinal).ok()).collect();
    let describe = |gpu: &Device| json!({ "name": gpu.card_name(), "capability": gpu.compute_capability(), "memory": gpu.memory().limit });
    json!({
        "device": device.to_string(),
        "instruction_sets": InstructionSet::available().iter().map(ToString::to_string).collect::<Vec<_>>(),
        "cuda": {
            "driver": gpus.first().and_then(Device::driver_version).map(|(major, minor)| format!("{major}.{minor}")),
            "cards": gpus.iter().map(describe).collect::<Vec<_>>(),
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
        "rejection_causes": device.rejections().into_iter().map(|each| (each.kernel, each.cause.into())).collect::<Map<_, _>>(),
    })
}

fn print_report(report: &Value, device: &str) -> Result<()> {
    let row = |name: &str, text: &str| print(format_args!("{name:<18}{text}"));
    let list = |key: &str| {
        report[key].as_array().into_iter().flatten().filter_map(Value::as_str).collect::<Vec<_>>().join(", ")
    };
    row("device", device)?;
    row("instruction sets", &list("instruction_sets"))?;
    row("CUDA driver", report["cuda"]["driver"].as_str().or(report["cuda"]["reason"].as_str()).unwrap_or_default())?;
    for (ordinal, gpu) in report["cuda"]["cards"].as_array().into_iter().flatten().enumerate() {
        let name = gpu["name"].as_str().unwrap_or_default();
        let gibibytes = gpu["memory"].as_u64().unwrap_or(0) >> 30;
        row(&format!("cuda:{ordinal}"), &format!("{name}, sm_{}, {gibibytes} GiB", gpu["capability"]))?;
    }
    let library = &report["cublaslt"];
    row("cuBLASLt", &library["reason"].as_str().map_or_else(|| library["version"].to_string(), str::to_owned))?;
    row("transports", &list("transports"))?;
    row("not available", &list("missing_transports"))?;
    for (kernel, cause) in report["rejection_causes"].as_object().into_iter().flatten() {
        row("rejected", &format!("{kernel}: {}", cause.as_str().unwrap_or_default()))?;
    }
    report["kernels"]
        .as_object()
        .into_iter()
        .flatten()
        .try_for_each(|(family, state)| row(family, state["reason"].as_str().unwrap_or("usable")))
}
