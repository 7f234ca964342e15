//! `ottava report`: lists the devices, the libraries and the formats by card, and whether each family of kernels runs.

use std::fmt::Display;

use anyhow::Result;
use clap::Args;
use ottava::comm::Transport;
use ottava::{Device, InstructionSet};
use serde_json::{Map, Value, json};

use super::formats;
use super::probes::all_probes;
use crate::output::print;
use crate::runtime::Runtime;

#[derive(Args)]
pub struct ReportCommand {
    /// List the devices and libraries, and run nothing
    #[arg(long)]
    no_kernels: bool,
}

impl ReportCommand {
    pub fn run(&self, runtime: &Runtime) -> Result<()> {
        let kernels = if self.no_kernels { Map::new() } else { try_each_family(runtime) };
        let report = report_as_json(&runtime.device, kernels);
        if runtime.wants_json { print(report) } else { print_as_text(&report, &runtime.describe()) }
    }
}

/// Runs the first probe of each family, without comparing its results with anything.
fn try_each_family(runtime: &Runtime) -> Map<String, Value> {
    let mut kernels = Map::new();
    for probe in all_probes(&[]) {
        if !kernels.contains_key(probe.family) {
            let failure = probe.run(runtime, &runtime.device).err().map(|cause| format!("{cause:#}"));
            kernels.insert(probe.family.to_owned(), json!({ "usable": failure.is_none(), "reason": failure }));
        }
    }
    kernels
}

fn report_as_json(device: &Device, kernels: Map<String, Value>) -> Value {
    let instruction_sets: Vec<_> = InstructionSet::available().iter().map(ToString::to_string).collect();
    let cuda = cuda_as_json();
    let cublaslt = match device.cublaslt_version() {
        Ok(version) => json!({ "version": version, "reason": null }),
        Err(cause) => json!({ "version": null, "reason": cause.to_string() }),
    };

    let mut transports = Vec::new();
    let mut missing_transports = Vec::new();
    for transport in Transport::ALL {
        match transport.check() {
            Ok(()) => transports.push(transport.to_string()),
            Err(cause) => missing_transports.push(cause.to_string()),
        }
    }
    let rejection_causes: Map<_, _> =
        device.rejections().into_iter().map(|rejection| (rejection.kernel, rejection.cause.into())).collect();
    json!({
        "device": device.to_string(),
        "instruction_sets": instruction_sets,
        "cuda": cuda,
        "cublaslt": cublaslt,
        "transports": transports,
        "missing_transports": missing_transports,
        "kernels": kernels,
        "formats_by_card": formats::as_json(),
        "rejected_kernels": device.rejected_kernels(),
        "rejection_causes": rejection_causes,
    })
}

/// The driver and every GPU of the machine, or the reason why there is none.
fn cuda_as_json() -> Value {
    let gpus: Vec<_> = (0..).map_while(|ordinal| Device::cuda(ordinal).ok()).collect();
    let gpu_as_json = |gpu: &Device| {
        let memory_bytes = gpu.memory().limit;
        json!({ "name": gpu.card_name(), "capability": gpu.compute_capability(), "memory": memory_bytes })
    };
    json!({
        "driver": gpus.first().and_then(Device::driver_version).map(|(major, minor)| format!("{major}.{minor}")),
        "cards": gpus.iter().map(gpu_as_json).collect::<Vec<_>>(),
        "reason": Device::cuda(0).err().map(|cause| cause.to_string()),
    })
}

fn print_row(heading: &str, text: impl Display) -> Result<()> {
    print(format_args!("{heading:<18}{text}"))
}

fn join_strings(array: &Value) -> String {
    array.as_array().into_iter().flatten().filter_map(Value::as_str).collect::<Vec<_>>().join(", ")
}

/// Prints what [`report_as_json`] made.
fn print_as_text(report: &Value, device_description: &str) -> Result<()> {
    print_row("device", device_description)?;
    print_row("instruction sets", join_strings(&report["instruction_sets"]))?;

    let cuda = &report["cuda"];
    print_row("CUDA driver", cuda["driver"].as_str().or(cuda["reason"].as_str()).unwrap_or_default())?;
    for (ordinal, gpu) in cuda["cards"].as_array().into_iter().flatten().enumerate() {
        let name = gpu["name"].as_str().unwrap_or_default();
        let gibibytes = gpu["memory"].as_u64().unwrap_or(0) >> 30;
        print_row(&format!("cuda:{ordinal}"), format_args!("{name}, sm_{}, {gibibytes} GiB", gpu["capability"]))?;
    }
    match report["cublaslt"]["reason"].as_str() {
        Some(reason) => print_row("cuBLASLt", reason)?,
        None => print_row("cuBLASLt", &report["cublaslt"]["version"])?,
    }

    print_row("transports", join_strings(&report["transports"]))?;
    print_row("not available", join_strings(&report["missing_transports"]))?;
    for (kernel, cause) in report["rejection_causes"].as_object().into_iter().flatten() {
        print_row("rejected", format_args!("{kernel}: {}", cause.as_str().unwrap_or_default()))?;
    }
    for (family, state) in report["kernels"].as_object().into_iter().flatten() {
        print_row(family, state["reason"].as_str().unwrap_or("usable"))?;
    }
    print(format_args!("\n{}", formats::as_text()))
}
