//! Step times of one transformer layer.

use std::sync::Arc;

use anyhow::{Result, ensure};
use clap::Args;
use ottava::modules::TransformerLayerBuilder;
use ottava::plan::Cost;
use ottava::prelude::*;

use super::random;
use super::report::Results;
use super::steps::{Steps, Variant};
use super::timing::{Benchmark, Measured, Place, Subject, Timing};
use crate::flags::at_least_one;
use crate::ranks::Shared;
use crate::tolerance::{FP8_LAYER, of_rounding};

#[derive(Args)]
pub struct LayerBench {
    #[command(flatten)]
    steps: Steps,
    /// The width of the input and the output
    #[arg(long, default_value_t = 768, value_parser = at_least_one)]
    hidden_size: usize,
    /// The MLP's inner width
    #[arg(long, default_value_t = 3072, value_parser = at_least_one)]
    intermediate_size: usize,
    /// Attention heads
    #[arg(long, default_value_t = 12, value_parser = at_least_one)]
    num_attention_heads: usize,
    /// Have a GPU replay the step as a CUDA graph, which is captured in the third. It takes one rank
    #[arg(long)]
    graph: bool,
    /// Also compare the output and the gradients with the CPU's. It takes one rank
    #[arg(long, alias = "check")]
    correctness: bool,
    #[command(flatten)]
    timing: Timing,
}

impl LayerBench {
    pub fn run(&self, shared: &Shared) -> Result<bool> {
        ensure!(!self.correctness || shared.ranks == 1, "--correctness takes one rank, not {}", shared.ranks);
        let variants = self.steps.variants(&shared.device)?;
        let cost = self.builder().cost(&self.steps.workload())?;
        self.timing.run(self, &variants.into_iter().map(|variant| (variant, cost)).collect::<Vec<_>>(), shared)
    }

    fn builder(&self) -> TransformerLayerBuilder {
        TransformerLayer::builder(self.hidden_size, self.intermediate_size, self.num_attention_heads)
            .hidden_dropout(0.0)
            .attention_dropout(0.0)
    }
}

impl Benchmark for LayerBench {
    type Case = (Variant, Cost);
    const UNIT: &str = "tokens/s";
    const TAKES_TURNS: bool = true;

    fn title(&self) -> (String, &'static str) {
        ("ottava-layer".to_owned(), "model")
    }

    fn name(&self, (variant, _): &Self::Case) -> String {
        variant.name()
    }

    fn subject<'a>(&'a self, (variant, _): &Self::Case, place: Place<'a>) -> Result<Subject<'a>> {
        let scope = place.scope(variant.numerics.dtype);
        let device = place.mesh.device();
        let recipe = variant.numerics.recipe;
        let layer = self.builder().parallel(place.parallel.clone()).build(scope.clone())?;
        let &Steps { seq_len, batch_size, .. } = &self.steps;
        let autocast = Autocast::new(device, recipe)?;
        let cx = Context::inference(device, recipe)?.with_batch(Batch::default().sequence_length(seq_len));
        let shard = |name| {
            ops::scatter_sequence(
                &cx,
                place.parallel,
                &random(&scope.at(name), &[seq_len, batch_size, self.hidden_size])?,
            )
        };
        let inputs = [shard("input")?, shard("gradient")?];
        let parameters = layer.parameters();
        let layer = Arc::new(layer);
        let model = Arc::clone(&layer);
        let batch = cx.batch().clone();
        let trains = variant.trains();
        let work = move |cx: &Context, inputs: &[Tensor]| {
            let cx = cx.with_batch(batch.clone());
            let (output, saved) = layer.forward(&cx, &inputs[0])?;
            let gradient = trains.then(|| layer.backward(&cx, saved, &inputs[1])).transpose()?;
            // A graph copies its results out, which is no part of a layer's step.
            Ok(if self.correctness { [output].into_iter().chain(gradient).collect() } else { Vec::new() })
        };
        let mut step: Box<dyn FnMut() -> ottava::Result<Vec<Tensor>>> = match (self.graph, trains) {
            (true, _) => {
                let mut graph =
                    if trains { Graph::training(&autocast, model, work) } else { Graph::inference(&cx, model, work) };
                Box::new(move || graph.run(&inputs))
            }
            (false, true) => Box::new(move || autocast.step(&model, |cx| work(cx, &inputs))),
            (false, false) => Box::new(move || work(&cx, &inputs)),
        };
        // The keys' bias has no gradient but rounding errors, so only the matrices' are compared.
        let mut compared = if self.correctness { parameters.clone() } else { Vec::new() };
        compared.retain(|parameter| parameter.shape().len() == 2);
        let subject = Subject::with_results(variant.limit(), move || {
            let mut results = step()?;
            for parameter in &compared {
                results.extend(parameter.gradient()?);
            }
            Ok(results)
        });
        // As after an update, so that the step casts its weights under every recipe.
        let prepare = move || {
            parameters.clear_gradients();
            Ok(parameters.iter().try_for_each(|parameter| parameter.set_value(&parameter.value()?))?)
        };
        Ok(if trains { Subject { prepare: Box::new(prepare), ..subject } } else { subject })
    }

    fn tolerance(&self, (Variant { numerics, .. }, _): &Self::Case, _: &Device) -> Option<f64> {
        self.correctness.then(|| if numerics.recipe.is_some() { FP8_LAYER } else { of_rounding(numerics.dtype) })
    }

    fn results(&self, (variant, cost): &Self::Case, measured: &Measured, _: &Shared) -> Results {
        self.steps.results(*variant, measured, 1, cost)
    }
}
