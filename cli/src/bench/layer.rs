//! `ottava bench layer`: the step time of one transformer layer.

use std::sync::Arc;

use anyhow::{Result, ensure};
use clap::Args;
use ottava::modules::TransformerLayerBuilder;
use ottava::plan::Cost;
use ottava::prelude::*;

use super::benchmark::{Benchmark, RankContext, TimedStep, random_normal};
use super::measurement::{CaseResults, Measurement};
use super::steps::{StepFlags, StepKind};
use super::timing::TimingFlags;
use crate::flags::at_least_one;
use crate::runtime::Runtime;
use crate::tolerance::{FP8_LAYER_TOLERANCE, rounding_tolerance};

#[derive(Args)]
pub struct LayerBench {
    #[command(flatten)]
    steps: StepFlags,
    /// The width of the input and the output
    #[arg(long, default_value_t = 768, value_parser = at_least_one)]
    hidden_size: usize,
    /// The MLP's inner width
    #[arg(long, default_value_t = 3072, value_parser = at_least_one)]
    intermediate_size: usize,
    /// Attention heads
    #[arg(long, default_value_t = 12, value_parser = at_least_one)]
    num_attention_heads: usize,
    /// Have a GPU replay the step as a CUDA graph, which is captured in the third. Several ranks need NCCL
    #[arg(long)]
    graph: bool,
    /// Also compare the output and the gradients with the CPU's. It takes one rank
    #[arg(long, alias = "check")]
    correctness: bool,
    #[command(flatten)]
    timing: TimingFlags,
}

pub struct LayerCase {
    kind: StepKind,
    cost: Cost,
}

/// Runs the layer once. With `--correctness` it returns the output, and in training also the input's gradient.
type RunLayer<'a> = Box<dyn FnMut() -> ottava::Result<Vec<Tensor>> + 'a>;

impl LayerBench {
    pub fn run(&self, runtime: &Runtime) -> Result<bool> {
        ensure!(!self.correctness || runtime.tp_size == 1, "--correctness takes one rank, not {}", runtime.tp_size);
        let kinds = self.steps.kinds(&runtime.device)?;
        let has_fp4 = kinds.iter().any(|kind| kind.numerics.recipe.map(Recipe::format) == Some(Format::E2M1));
        ensure!(
            !(self.correctness && has_fp4),
            "--correctness cannot judge a layer in FP4, where two right results may differ by half; use `ottava check`"
        );
        let cost = self.builder().cost(&self.steps.workload())?;
        let cases: Vec<_> = kinds.into_iter().map(|kind| LayerCase { kind, cost }).collect();
        self.timing.run(self, &cases, runtime)
    }

    fn builder(&self) -> TransformerLayerBuilder {
        TransformerLayer::builder(self.hidden_size, self.intermediate_size, self.num_attention_heads)
            .hidden_dropout(0.0)
            .attention_dropout(0.0)
    }

    /// Makes random inputs for `layer`, and chooses between a CUDA graph and plain launches.
    fn layer_runner(&self, layer: TransformerLayer, kind: StepKind, rank: RankContext<'_>) -> Result<RunLayer<'_>> {
        let StepFlags { seq_len, batch_size, .. } = self.steps;
        let scope = rank.scope(kind.numerics.dtype);
        let batch = Batch::default().sequence_length(seq_len);
        let autocast = Autocast::new(scope.device(), kind.numerics.recipe)?;
        let inference_cx = Context::inference(scope.device(), kind.numerics.recipe)?.with_batch(batch.clone());
        let random_shard = |name| {
            let unsharded = random_normal(&scope.at(name), &[seq_len, batch_size, self.hidden_size])?;
            ops::scatter_sequence(&inference_cx, rank.parallel, &unsharded)
        };
        let inputs = [random_shard("input")?, random_shard("gradient")?];

        let layer = Arc::new(layer);
        let module = Arc::clone(&layer);
        let run_passes = move |cx: &Context, inputs: &[Tensor]| {
            let input = &inputs[0];
            let grad_output = &inputs[1];
            let cx = cx.with_batch(batch.clone());
            let (output, saved) = layer.forward(&cx, input)?;
            let grad_input = if kind.is_training() { Some(layer.backward(&cx, saved, grad_output)?) } else { None };
            // A graph copies out whatever is returned, and that copy is no part of a layer's step.
            Ok(if self.correctness { [output].into_iter().chain(grad_input).collect() } else { Vec::new() })
        };

        if self.graph {
            let mut graph = if kind.is_training() {
                Graph::training(&autocast, module, run_passes)
            } else {
                Graph::inference(&inference_cx, module, run_passes)
            };
            Ok(Box::new(move || graph.run(&inputs)))
        } else if kind.is_training() {
            Ok(Box::new(move || autocast.step(&module, |cx| run_passes(cx, &inputs))))
        } else {
            Ok(Box::new(move || run_passes(&inference_cx, &inputs)))
        }
    }
}

impl Benchmark for LayerBench {
    type Case = LayerCase;
    const CATEGORY: &str = "model";
    const UNIT: &str = "tokens/s";
    const SHOULD_INTERLEAVE_CASES: bool = true;

    fn name(&self) -> String {
        "ottava-layer".to_owned()
    }

    fn case_name(&self, case: &LayerCase) -> String {
        case.kind.name()
    }

    fn build_step<'a>(&'a self, case: &LayerCase, rank: RankContext<'a>) -> Result<TimedStep<'a>> {
        let kind = case.kind;
        let layer = self.builder().parallel(rank.parallel.clone()).build(rank.scope(kind.numerics.dtype))?;
        let parameters = layer.parameters();
        let mut run_layer = self.layer_runner(layer, kind, rank)?;

        // The gradient of the key bias is nothing but rounding errors, so only those of the matrices are compared.
        let mut compared_parameters = Vec::new();
        if self.correctness {
            compared_parameters.extend(parameters.iter().filter(|parameter| parameter.shape().len() == 2).cloned());
        }
        let mut step = TimedStep::with_outputs(kind.roofline(), move || {
            let mut outputs = run_layer()?;
            for parameter in &compared_parameters {
                outputs.extend(parameter.gradient()?);
            }
            Ok(outputs)
        });

        if kind.is_training() {
            // Writing the weights, as an optimiser would, drops their cached casts. So every recipe casts them again.
            step.prepare = Box::new(move || {
                parameters.clear_gradients();
                for parameter in &parameters {
                    parameter.set_value(&parameter.value()?)?;
                }
                Ok(())
            });
        }
        Ok(step)
    }

    fn tolerance(&self, case: &LayerCase, _: &Device) -> Option<f64> {
        let numerics = case.kind.numerics;
        let tolerance =
            if numerics.recipe.is_some() { FP8_LAYER_TOLERANCE } else { rounding_tolerance(numerics.dtype) };
        self.correctness.then_some(tolerance)
    }

    fn results(&self, case: &LayerCase, measurement: &Measurement, _: &Runtime) -> CaseResults {
        let layer_count = 1;
        self.steps.results(case.kind, measurement, layer_count, &case.cost)
    }
}
