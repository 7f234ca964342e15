//! Runs a case on one rank: loads its parameters, runs each step forward and backward, and collects the results.

use std::collections::BTreeMap;

use anyhow::{Context as _, Result, bail, ensure};
use ottava::comm::Traffic;
use ottava::modules::{InputGradients, Outputs};
use ottava::prelude::*;

use super::build::build_module;
use super::case::Case;
use super::module::{BiasType, CallOptions, CaseModule, ParallelMode};
use super::sharding::{Sharder, Sharding};

/// The collectives that the module itself made, over all steps.
#[derive(Clone, Copy, Default)]
pub struct TrafficByPass {
    pub forward: Traffic,
    pub backward: Traffic,
}

#[derive(Clone, Copy)]
enum Direction {
    Forward,
    Backward,
}

#[derive(Default)]
pub struct RankResults {
    /// Unsharded and in float32, under the names of their expectations.
    pub tensors: BTreeMap<String, Tensor>,
    pub traffic: TrafficByPass,
}

/// Runs `case` under `recipe`, which need not be the case's own.
pub fn run_case(
    case: &Case,
    recipe: Option<Recipe>,
    device: &Device,
    parallel: &Parallel,
    seed: u64,
) -> Result<RankResults> {
    let scope = Scope::new(device, seed).with_dtype(case.dtype).with_f32_gradients(true);
    let (module, call_options) = build_module(case, scope, parallel)?;
    let mut unused_inputs = BTreeMap::new();
    for (name, tensor) in &case.inputs {
        unused_inputs.insert(name.clone(), tensor.to_device(device)?);
    }
    let mut runner = CaseRunner {
        sharder: Sharder { parallel, layout: call_options.layout },
        call_options,
        dtype: case.dtype,
        unused_inputs,
        prefix: String::new(),
        results: RankResults::default(),
    };

    runner.load_parameters(&module)?;
    let autocast = Autocast::new(device, recipe)?;
    for index in 0..case.steps {
        runner.prefix = format!("step{index}.");
        let step = autocast.begin();
        let cx = step.context(runner.batch()?);
        runner.run_step(&cx, &module)?;
        step.finish(&module)?;
    }
    if let Some(name) = runner.unused_inputs.keys().next() {
        bail!("the tensor {name} is no parameter or input of this module in its {} steps", case.steps);
    }
    runner.record_parameter_gradients(&module)?;
    Ok(runner.results)
}

struct CaseRunner<'a> {
    sharder: Sharder<'a>,
    call_options: CallOptions,
    dtype: DType,
    /// The case's tensors that have not been taken yet. One that is left at the end is a mistake in the case.
    unused_inputs: BTreeMap<String, Tensor>,
    /// What the names of inputs and results start with at this stage: `param.`, `step0.`, `step1.`, ... or `grad.`.
    prefix: String,
    results: RankResults,
}

impl CaseRunner<'_> {
    fn load_parameters(&mut self, module: &CaseModule) -> Result<()> {
        self.prefix = "param.".to_owned();
        for parameter in module.parameters() {
            let path = parameter.path();
            let dtype = parameter.dtype();
            let owner = if dtype == self.dtype { "case" } else { "parameter" };
            // A parameter cuts its own shard out of the value that it loads.
            let value = self.require(path, Sharding::Replicated)?;
            ensure!(value.dtype() == dtype, "param.{path} has dtype {}; expected the {owner}'s {dtype}", value.dtype());
            parameter.load(&value)?;
        }
        Ok(())
    }

    fn record_parameter_gradients(&mut self, module: &CaseModule) -> Result<()> {
        self.prefix = "grad.".to_owned();
        for parameter in module.parameters() {
            if let Some(gradient) = parameter.gradient()? {
                self.record(parameter.path(), parameter.gather(&gradient)?, Sharding::Replicated)?;
            }
        }
        Ok(())
    }

    fn batch(&mut self) -> Result<Batch> {
        Ok(match self.call_options.layout {
            Layout::Packed => Batch::packed(&self.require("cu_seqlens", Sharding::Replicated)?),
            layout => Batch::new(layout),
        })
    }

    fn run_step(&mut self, cx: &Context, module: &CaseModule) -> Result<()> {
        match module {
            CaseModule::Linear(module) => self.run_layer(cx, module),
            CaseModule::Norm(module) => self.run_layer(cx, module),
            CaseModule::Mlp(module) => self.run_layer(cx, module),
            CaseModule::Block(module) => self.run_layer(cx, module),
            CaseModule::LayerNormLinear(module) => self.run_fused(
                |input| module.forward_with(cx, input),
                |saved, grad_outputs| module.backward_with(cx, saved, grad_outputs),
                Sharding::Replicated,
            ),
            CaseModule::LayerNormMlp(module) => self.run_fused(
                |input| module.forward_with(cx, input, None),
                |saved, grad_outputs| module.backward_with(cx, saved, grad_outputs),
                Sharding::Replicated,
            ),
            CaseModule::MultiheadAttention(module) => {
                let (inputs, grad_bias_sharding) = self.attention_inputs()?;
                self.run_fused(
                    |input| module.forward_with(cx, input, &inputs, None),
                    |saved, grad_outputs| module.backward_with(cx, saved, grad_outputs),
                    grad_bias_sharding,
                )
            }
            CaseModule::TransformerLayer(module) => {
                let (inputs, grad_bias_sharding) = self.attention_inputs()?;
                self.run_fused(
                    |input| module.forward_with(cx, input, &inputs),
                    |saved, grad_outputs| module.backward_with(cx, saved, grad_outputs),
                    grad_bias_sharding,
                )
            }
            CaseModule::DotProductAttention(module) => self.run_core_attention(cx, module),
            CaseModule::GroupedLinear { module, offsets } => self.run_single_output(
                |input| module.forward(cx, input, offsets),
                |saved, grad_output| module.backward(cx, saved, grad_output),
            ),
            CaseModule::Moe(module) => self.run_moe(cx, module),
        }
    }

    fn input_sharding(&self) -> Sharding {
        if self.call_options.parallel_mode == Some(ParallelMode::Row) { Sharding::Features } else { Sharding::Sequence }
    }

    fn output_sharding(&self) -> Sharding {
        if self.call_options.parallel_mode == Some(ParallelMode::Column) {
            Sharding::Features
        } else {
            Sharding::Sequence
        }
    }

    fn run_layer(&mut self, cx: &Context, module: &impl Layer) -> Result<()> {
        self.run_single_output(
            |input| module.forward(cx, input),
            |saved, grad_output| module.backward(cx, saved, grad_output),
        )
    }

    fn run_moe(&mut self, cx: &Context, module: &Moe) -> Result<()> {
        // A case stores the balancing loss and its gradient with one element, whereas the module has scalars.
        let grad_balancing_loss = self.require("grad_balancing_loss", Sharding::Replicated)?;
        let grad_balancing_loss = ops::cast(&grad_balancing_loss, DType::F32)?.reshape(&[])?;
        let mut balancing_loss = None;
        self.run_single_output(
            |input| {
                let (output, routing, saved) = module.forward_with(cx, input)?;
                if let Some(loss) = routing.balancing_loss {
                    balancing_loss = Some(loss.reshape(&[1])?);
                }
                Ok((output, saved))
            },
            |saved, grad_output| module.backward_with(cx, saved, grad_output, Some(&grad_balancing_loss)),
        )?;
        self.record("balancing_loss", balancing_loss, Sharding::Replicated)
    }

    /// Runs a module that has one input and one output.
    fn run_single_output<Saved>(
        &mut self,
        forward: impl FnOnce(&Tensor) -> ottava::Result<(Tensor, Saved)>,
        backward: impl FnOnce(Saved, &Tensor) -> ottava::Result<Tensor>,
    ) -> Result<()> {
        let input = self.require("input", self.input_sharding())?;
        let grad_output = self.require("grad_output", self.output_sharding())?;
        let (output, saved) = self.count_traffic(Direction::Forward, || forward(&input))?;
        let grad_input = self.count_traffic(Direction::Backward, || backward(saved, &grad_output))?;
        self.record("output", output, self.output_sharding())?;
        self.record("grad_input", grad_input, self.input_sharding())
    }

    /// Runs a module that may also return its norm's output, and take an encoder's output or an attention bias.
    fn run_fused<Saved>(
        &mut self,
        forward: impl FnOnce(&Tensor) -> ottava::Result<(Outputs, Saved)>,
        backward: impl FnOnce(Saved, OutputGradients) -> ottava::Result<InputGradients>,
        grad_bias_sharding: Sharding,
    ) -> Result<()> {
        // Every rank has all of a gathered output, and so each contributes a part of its gradient.
        let is_gathered = self.call_options.norm_output == NormOutput::Gathered;
        let norm_output_sharding = if is_gathered { Sharding::Replicated } else { Sharding::Sequence };
        let grad_norm_output_sharding = if is_gathered { Sharding::PartialSum } else { Sharding::Sequence };

        let input = self.require("input", Sharding::Sequence)?;
        let mut grad_outputs = OutputGradients::new(&self.require("grad_output", self.output_sharding())?);
        if self.call_options.norm_output != NormOutput::NotReturned {
            grad_outputs = grad_outputs.norm_output(&self.require("grad_layernorm_output", grad_norm_output_sharding)?);
        }

        let (outputs, saved) = self.count_traffic(Direction::Forward, || forward(&input))?;
        let grad_inputs = self.count_traffic(Direction::Backward, || backward(saved, grad_outputs))?;

        self.record("output", outputs.output, self.output_sharding())?;
        self.record("layernorm_output", outputs.norm_output, norm_output_sharding)?;
        self.record("grad_input", grad_inputs.input, Sharding::Sequence)?;
        self.record("grad_encoder_output", grad_inputs.encoder_output, Sharding::Sequence)?;
        self.record("grad_core_attention_bias", grad_inputs.attention_bias, grad_bias_sharding)
    }

    fn run_core_attention(&mut self, cx: &Context, module: &DotProductAttention) -> Result<()> {
        let (inputs, grad_bias_sharding) = self.attention_inputs()?;
        let query = self.require("query", Sharding::Heads)?;
        let key = self.require("key", Sharding::Heads)?;
        let value = self.require("value", Sharding::Heads)?;
        // This module may have no parameters, whose dtype is what is checked for the others.
        ensure!(
            query.dtype() == self.dtype,
            "{}query has dtype {}; expected the case's {}",
            self.prefix,
            query.dtype(),
            self.dtype
        );
        let grad_output = self.require("grad_output", Sharding::Features)?;

        let (output, saved) =
            self.count_traffic(Direction::Forward, || module.forward(cx, [&query, &key, &value], &inputs))?;
        let gradients = self.count_traffic(Direction::Backward, || module.backward(cx, saved, &grad_output))?;

        self.record("output", output, Sharding::Features)?;
        self.record("grad_query", gradients.query, Sharding::Heads)?;
        self.record("grad_key", gradients.key, Sharding::Heads)?;
        self.record("grad_value", gradients.value, Sharding::Heads)?;
        self.record("grad_core_attention_bias", gradients.bias, grad_bias_sharding)
    }

    /// Takes this step's mask, encoder output and bias. Also returns how the gradient of the bias is sharded.
    fn attention_inputs(&mut self) -> Result<(AttentionInputs, Sharding)> {
        let mask_sharding =
            if self.differs_by_head("attention_mask") { Sharding::ScoreHeads } else { Sharding::Replicated };
        let has_bias_per_head = self.differs_by_head("core_attention_bias");
        let bias_sharding = if has_bias_per_head { Sharding::ScoreHeads } else { Sharding::Replicated };
        let grad_bias_sharding = if has_bias_per_head { Sharding::ScoreHeads } else { Sharding::PartialSum };

        let mut inputs = AttentionInputs::default();
        if let Some(mask) = self.take("attention_mask", mask_sharding)? {
            inputs = inputs.mask(&mask);
        }
        if let Some(encoder_output) = self.take("encoder_output", Sharding::Sequence)? {
            inputs = inputs.encoder_output(&encoder_output);
        }
        let bias_type = self.call_options.bias_type;
        if let Some(bias) = self.take("core_attention_bias", bias_sharding)? {
            inputs = if bias_type == BiasType::PreScale { inputs.pre_scale_bias(&bias) } else { inputs.bias(&bias) };
        } else if matches!(bias_type, BiasType::PreScale | BiasType::PostScale) {
            bail!("the tensor {}core_attention_bias is missing", self.prefix);
        }
        Ok((inputs, grad_bias_sharding))
    }

    /// Whether a mask or a bias of shape `[..., heads, queries, keys]` is not broadcast over the heads.
    fn differs_by_head(&self, name: &str) -> bool {
        let Some(tensor) = self.unused_inputs.get(&self.full_name(name)) else { return false };
        matches!(tensor.shape()[..], [.., heads, _, _] if heads > 1)
    }

    /// Runs one pass, and adds its collectives to the results. Those that unshard the results are not counted.
    fn count_traffic<T>(&mut self, direction: Direction, pass: impl FnOnce() -> ottava::Result<T>) -> Result<T> {
        let group = self.sharder.parallel.group();
        let traffic_before = group.traffic();
        let result = pass().with_context(|| self.prefix.trim_end_matches('.').to_owned())?;
        let total = match direction {
            Direction::Forward => &mut self.results.traffic.forward,
            Direction::Backward => &mut self.results.traffic.backward,
        };
        *total = *total + (group.traffic() - traffic_before);
        Ok(result)
    }

    fn full_name(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    /// Returns this rank's shard of an input, if the case has it, and marks it as used.
    fn take(&mut self, name: &str, sharding: Sharding) -> Result<Option<Tensor>> {
        let full_name = self.full_name(name);
        let Some(tensor) = self.unused_inputs.remove(&full_name) else { return Ok(None) };
        Ok(Some(self.sharder.shard(tensor, sharding).context(full_name)?))
    }

    fn require(&mut self, name: &str, sharding: Sharding) -> Result<Tensor> {
        self.take(name, sharding)?.with_context(|| format!("the tensor {} is missing", self.full_name(name)))
    }

    /// Unshards a result and stores it, unless it is `None`.
    fn record(&mut self, name: &str, result: impl Into<Option<Tensor>>, sharding: Sharding) -> Result<()> {
        let Some(local) = result.into() else { return Ok(()) };
        let unsharded = self.sharder.unshard(name, ops::cast(&local, DType::F32)?, sharding)?;
        self.results.tensors.insert(self.full_name(name), unsharded);
        Ok(())
    }
}
