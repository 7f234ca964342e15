//! What `layer` and `model` share: precisions, actions and their metrics.

use anyhow::Result;
use clap::{Args, ValueEnum};
use ottava::plan::{Cost, Workload};
use ottava::{DType, Device};

use super::distinct;
use super::report::{Metric, Results};
use super::timing::{Limit, Measured};
use crate::flags::{Fp8Flags, Numerics, Precision, at_least_one, name_of};

#[derive(Args)]
pub struct Steps {
    /// The precisions to compare
    #[arg(long, ignore_case = true, num_args = 1.., value_delimiter = ',', default_values = ["float32", "fp8_hybrid"])]
    precision: Vec<Precision>,
    #[command(flatten)]
    fp8: Fp8Flags,
    /// train includes the backward pass, the weights' casts and the scale update
    #[arg(long, ignore_case = true, num_args = 1.., value_delimiter = ',', default_value = "train")]
    model_action: Vec<Action>,
    /// Tokens in each sample
    #[arg(long, default_value_t = 512, value_parser = at_least_one)]
    pub seq_len: usize,
    /// Samples in each step, for each copy of the model
    #[arg(long, default_value_t = 2, value_parser = at_least_one)]
    pub batch_size: usize,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Action {
    Train,
    Inference,
}

#[derive(Clone, Copy)]
pub struct Variant {
    pub numerics: Numerics,
    action: Action,
}

impl Variant {
    pub fn trains(self) -> bool {
        self.action == Action::Train
    }

    pub fn name(self) -> String {
        format!("{}_{}", self.numerics.precision.in_metrics(), name_of(&self.action))
    }

    pub fn limit(self) -> Limit {
        Limit::Flops(self.numerics.recipe.map_or(self.numerics.dtype, |_| DType::E4M3))
    }
}

impl Steps {
    pub fn variants(&self, device: &Device) -> Result<Vec<Variant>> {
        let all = self.fp8.resolve(device, &distinct(&self.precision))?;
        let actions = distinct(&self.model_action);
        Ok(all
            .into_iter()
            .flat_map(|numerics| actions.iter().map(move |&action| Variant { numerics, action }))
            .collect())
    }

    /// One copy's step on one rank. No precision changes its operations or its count of parameters.
    pub fn workload(&self) -> Workload {
        Workload::new(self.seq_len, self.batch_size)
    }

    /// Tokens per second for each copy, and the metrics, for `layers` layers over all copies that each cost `layer`.
    pub fn results(&self, variant: Variant, measured: &Measured, layers: usize, layer: &Cost) -> Results {
        let name = variant.name();
        let samples = self.batch_size as f64;
        let length = self.seq_len as f64;
        let backward = if variant.trains() { layer.backward_flops } else { 0.0 };
        let operations = layers as f64 * (layer.forward_flops + backward);
        let means = [
            Metric::mean_of(format!("{name}_step_time"), measured.times(1e3)),
            Metric::mean_of(
                format!("{name}_throughput"),
                measured.seconds.iter().map(|seconds| samples / seconds).collect(),
            ),
        ];
        let mut metrics = if variant.trains() {
            means.into()
        } else {
            means.into_iter().flat_map(Metric::with_percentiles).collect::<Vec<_>>()
        };
        metrics.push(Metric::new(format!("{name}_flops"), operations / measured.median() / 1e12));
        Results { rate: samples * length / measured.median(), share: measured.share(operations), metrics }
    }
}
