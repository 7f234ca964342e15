//! What `bench layer` and `bench model` share: the flags that describe a step, and its metrics.

use anyhow::Result;
use clap::{Args, ValueEnum};
use ottava::plan::{Cost, Workload};
use ottava::{DType, Device};

use super::benchmark::Roofline;
use super::measurement::{CaseResults, Measurement, Metric};
use super::ranges::without_duplicates;
use crate::flags::{at_least_one, name_of};
use crate::precision::{Numerics, Precision, RecipeFlags, default_dtype};

#[derive(Args)]
pub struct StepFlags {
    /// The types of the linears' operands, each timed as a case
    #[arg(long, ignore_case = true, num_args = 1.., value_delimiter = ',', default_values = ["float32", "fp8_hybrid"])]
    precision: Vec<Precision>,
    #[command(flatten)]
    recipe: RecipeFlags,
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

/// One combination of a `--precision` and a `--model-action`.
#[derive(Clone, Copy)]
pub struct StepKind {
    pub numerics: Numerics,
    action: Action,
}

impl StepKind {
    pub fn is_training(self) -> bool {
        self.action == Action::Train
    }

    pub fn name(self) -> String {
        format!("{}_{}", self.numerics.precision.metric_prefix(), name_of(&self.action))
    }

    pub fn roofline(self) -> Roofline {
        Roofline::Flops(if self.numerics.recipe.is_some() { DType::E4M3 } else { self.numerics.dtype })
    }
}

impl StepFlags {
    pub fn kinds(&self, device: &Device) -> Result<Vec<StepKind>> {
        let mut kinds = Vec::new();
        for numerics in self.recipe.resolve_all(default_dtype(device), &without_duplicates(&self.precision))? {
            for action in without_duplicates(&self.model_action) {
                kinds.push(StepKind { numerics, action });
            }
        }
        Ok(kinds)
    }

    /// The step of one data-parallel replica, as if on one rank. It names no precision, since none changes the FLOPs or
    /// the number of parameters.
    pub fn workload(&self) -> Workload {
        Workload::new(self.seq_len, self.batch_size)
    }

    /// `layer_count` covers all replicas, whereas the rate is the tokens per second of one.
    pub fn results(
        &self,
        kind: StepKind,
        measurement: &Measurement,
        layer_count: usize,
        layer_cost: &Cost,
    ) -> CaseResults {
        let name = kind.name();
        let samples = self.batch_size as f64;
        let tokens = samples * self.seq_len as f64;
        let backward_flops = if kind.is_training() { layer_cost.backward_flops } else { 0.0 };
        let flops = layer_count as f64 * (layer_cost.forward_flops + backward_flops);
        let median_seconds = measurement.median_seconds();

        let samples_per_second = measurement.step_seconds.iter().map(|seconds| samples / seconds).collect();
        let mut metrics = vec![
            Metric::mean_of(format!("{name}_step_time"), measurement.step_milliseconds()),
            Metric::mean_of(format!("{name}_throughput"), samples_per_second),
        ];
        if !kind.is_training() {
            metrics = metrics.into_iter().flat_map(Metric::with_percentiles).collect();
        }
        metrics.push(Metric::new(format!("{name}_flops"), flops / median_seconds / 1e12));
        CaseResults { rate: tokens / median_seconds, utilization: measurement.utilization(flops), metrics }
    }
}
