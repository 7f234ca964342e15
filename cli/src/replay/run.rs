//! One rank's run of a case: it shards what is given, and puts the results together again.

use std::collections::BTreeMap;

use anyhow::{Context as _, Result, bail, ensure};
use ottava::comm::{Reduction, Traffic};
use ottava::modules::{InputGradients, Outputs};
use ottava::prelude::*;

use super::build::{BiasType, Calls, Sharded, Subject, build};
use super::case::Case;

pub struct Results {
    /// Unsharded and in float32, by the names of their expectations.
    pub tensors: BTreeMap<String, Tensor>,
    /// The module's collectives, forward and backward.
    pub traffic: [Traffic; 2],
}

/// How a tensor is spread over the ranks.
#[derive(Clone, Copy)]
enum Spread {
    Whole,
    /// Between modules: along the sequence, if that is sharded.
    Tokens,
    /// Along the axis this far before the last.
    FromEnd(usize),
    /// Each rank has a term of the sum.
    Terms,
}

struct Run<'a> {
    parallel: &'a Parallel,
    calls: Calls,
    /// The case's tensors that nothing has used yet.
    given: BTreeMap<String, Tensor>,
    /// What the current step's names start with.
    prefix: String,
    results: Results,
}

pub fn run(case: &Case, recipe: Option<Recipe>, device: &Device, parallel: &Parallel, seed: u64) -> Result<Results> {
    let (subject, calls) =
        build(case, Scope::new(device, seed).with_dtype(case.dtype).with_f32_gradients(true), parallel)?;
    let given =
        case.given.iter().map(|(name, tensor)| Ok((name.clone(), tensor.to_device(device)?))).collect::<Result<_>>()?;
    let results = Results { tensors: BTreeMap::new(), traffic: Default::default() };
    let mut run = Run { parallel, calls, given, prefix: "param.".to_owned(), results };
    for parameter in subject.parameters() {
        let path = parameter.path();
        let value = run.require(parameter.path(), Spread::Whole)?;
        ensure!(
            value.dtype() == case.dtype,
            "param.{path} has dtype {}; expected the case's {}",
            value.dtype(),
            case.dtype
        );
        parameter.load(&value)?;
    }
    let autocast = Autocast::new(device, recipe)?;
    for index in 0..case.steps {
        run.prefix = format!("step{index}.");
        let step = autocast.begin();
        let cx = step.context(run.batch()?);
        run.step(&cx, &subject, case.dtype)?;
        step.finish(&subject)?;
    }
    if let Some(name) = run.given.keys().next() {
        bail!("the tensor {name} is no parameter or input of this module in its {} steps", case.steps);
    }
    run.prefix = "grad.".to_owned();
    for parameter in subject.parameters() {
        let gradient = parameter.gradient()?.map(|gradient| parameter.gather(&gradient)).transpose()?;
        run.record(parameter.path(), gradient, Spread::Whole)?;
    }
    Ok(run.results)
}

impl Run<'_> {
    fn step(&mut self, cx: &Context, subject: &Subject, dtype: DType) -> Result<()> {
        match subject {
            Subject::Linear(module) => self.plain(cx, module),
            Subject::Norm(module) => self.plain(cx, module),
            Subject::Mlp(module) => self.plain(cx, module),
            Subject::LayerNormLinear(module) => self.fused(
                |x| module.forward_with(cx, x),
                |saved, dy| module.backward_with(cx, saved, dy),
                Spread::Whole,
            ),
            Subject::LayerNormMlp(module) => self.fused(
                |x| module.forward_with(cx, x, None),
                |saved, dy| module.backward_with(cx, saved, dy),
                Spread::Whole,
            ),
            Subject::MultiheadAttention(module) => {
                let (inputs, bias) = self.attention_inputs()?;
                self.fused(
                    |x| module.forward_with(cx, x, &inputs, None),
                    |saved, dy| module.backward_with(cx, saved, dy),
                    bias,
                )
            }
            Subject::TransformerLayer(module) => {
                let (inputs, bias) = self.attention_inputs()?;
                self.fused(
                    |x| module.forward_with(cx, x, &inputs),
                    |saved, dy| module.backward_with(cx, saved, dy),
                    bias,
                )
            }
            Subject::DotProductAttention(module) => self.attention(cx, module, dtype),
            Subject::GroupedLinear(module, offsets) => {
                self.one_to_one(|x| module.forward(cx, x, offsets), |saved, dy| module.backward(cx, saved, dy))
            }
            Subject::Moe(module) => self.moe(cx, module),
        }
    }

    /// The spread of the input or of the output.
    fn main_spread(&self, side: Sharded) -> Spread {
        if self.calls.features == Some(side) { Spread::FromEnd(0) } else { Spread::Tokens }
    }

    fn plain(&mut self, cx: &Context, module: &impl Layer) -> Result<()> {
        self.one_to_one(|x| module.forward(cx, x), |saved, dy| module.backward(cx, saved, dy))
    }

    fn moe(&mut self, cx: &Context, module: &Moe) -> Result<()> {
        let of_loss = ops::cast(&self.require("grad_balancing_loss", Spread::Whole)?, DType::F32)?.reshape(&[])?;
        let mut loss = None;
        let forward = |x: &Tensor| {
            let (output, routing, saved) = module.forward_with(cx, x)?;
            loss = routing.balancing_loss.map(|loss| loss.reshape(&[1])).transpose()?;
            Ok((output, saved))
        };
        self.one_to_one(forward, |saved, dy| module.backward_with(cx, saved, dy, Some(&of_loss)))?;
        self.record("balancing_loss", loss, Spread::Whole)
    }

    fn one_to_one<S>(
        &mut self,
        forward: impl FnOnce(&Tensor) -> ottava::Result<(Tensor, S)>,
        backward: impl FnOnce(S, &Tensor) -> ottava::Result<Tensor>,
    ) -> Result<()> {
        let [inward, outward] = [Sharded::Input, Sharded::Output].map(|side| self.main_spread(side));
        let input = self.require("input", inward)?;
        let gradient = self.require("grad_output", outward)?;
        let (output, saved) = self.counted(0, || forward(&input))?;
        let of_input = self.counted(1, || backward(saved, &gradient))?;
        self.record("output", output, outward)?;
        self.record("grad_input", of_input, inward)
    }

    fn fused<S>(
        &mut self,
        forward: impl FnOnce(&Tensor) -> ottava::Result<(Outputs, S)>,
        backward: impl FnOnce(S, OutputGradients) -> ottava::Result<InputGradients>,
        bias: Spread,
    ) -> Result<()> {
        let input = self.require("input", Spread::Tokens)?;
        let outward = self.main_spread(Sharded::Output);
        let mut gradients = OutputGradients::new(&self.require("grad_output", outward)?);
        let gathered = self.calls.norm_output == NormOutput::Gathered;
        if self.calls.norm_output != NormOutput::NotReturned {
            gradients = gradients.norm_output(
                &self.require("grad_layernorm_output", if gathered { Spread::Terms } else { Spread::Tokens })?,
            );
        }
        let (outputs, saved) = self.counted(0, || forward(&input))?;
        let gradients = self.counted(1, || backward(saved, gradients))?;
        self.record("output", outputs.output, outward)?;
        self.record("layernorm_output", outputs.norm_output, if gathered { Spread::Whole } else { Spread::Tokens })?;
        self.record("grad_input", gradients.input, Spread::Tokens)?;
        self.record("grad_encoder_output", gradients.encoder_output, Spread::Tokens)?;
        self.record("grad_core_attention_bias", gradients.attention_bias, bias)
    }

    fn attention(&mut self, cx: &Context, module: &DotProductAttention, dtype: DType) -> Result<()> {
        let heads = Spread::FromEnd(1);
        let features = Spread::FromEnd(0);
        let (inputs, bias) = self.attention_inputs()?;
        let query = self.require("query", heads)?;
        let key = self.require("key", heads)?;
        let value = self.require("value", heads)?;
        ensure!(
            query.dtype() == dtype,
            "{}query has dtype {}; expected the case's {dtype}",
            self.prefix,
            query.dtype()
        );
        let gradient = self.require("grad_output", features)?;
        let (output, saved) = self.counted(0, || module.forward(cx, [&query, &key, &value], &inputs))?;
        let gradients = self.counted(1, || module.backward(cx, saved, &gradient))?;
        self.record("output", output, features)?;
        self.record("grad_query", gradients.query, heads)?;
        self.record("grad_key", gradients.key, heads)?;
        self.record("grad_value", gradients.value, heads)?;
        self.record("grad_core_attention_bias", gradients.bias, bias)
    }

    fn batch(&mut self) -> Result<Batch> {
        Ok(match self.calls.layout {
            Layout::Packed => Batch::packed(&self.require("cu_seqlens", Spread::Whole)?),
            layout => Batch::new(layout),
        })
    }

    /// With the spread of the bias's gradient.
    fn attention_inputs(&mut self) -> Result<(AttentionInputs, Spread)> {
        let by_head = |name: &str| {
            let shape = self.given.get(&(self.prefix.clone() + name)).map_or(&[][..], |tensor| tensor.shape());
            shape.iter().nth_back(2).is_some_and(|&heads| heads > 1).then_some(Spread::FromEnd(2))
        };
        let of_mask = by_head("attention_mask");
        let of_bias = by_head("core_attention_bias");
        let mut inputs = AttentionInputs::default();
        if let Some(mask) = self.take("attention_mask", of_mask.unwrap_or(Spread::Whole))? {
            inputs = inputs.mask(&mask);
        }
        if let Some(encoder_output) = self.take("encoder_output", Spread::Tokens)? {
            inputs = inputs.encoder_output(&encoder_output);
        }
        inputs = match (self.take("core_attention_bias", of_bias.unwrap_or(Spread::Whole))?, self.calls.bias_type) {
            (Some(bias), BiasType::PreScale) => inputs.pre_scale_bias(&bias),
            (Some(bias), _) => inputs.bias(&bias),
            (None, BiasType::PreScale | BiasType::PostScale) => {
                bail!("the tensor {}core_attention_bias is missing", self.prefix)
            }
            (None, _) => inputs,
        };
        Ok((inputs, of_bias.unwrap_or(Spread::Terms)))
    }

    fn counted<T>(&mut self, pass: usize, work: impl FnOnce() -> ottava::Result<T>) -> Result<T> {
        let before = self.parallel.group().traffic();
        let result = work().with_context(|| self.prefix.trim_end_matches('.').to_owned())?;
        self.results.traffic[pass] = self.results.traffic[pass] + (self.parallel.group().traffic() - before);
        Ok(result)
    }

    /// The sharded axis of `tensor`. One that lacks it stays whole, for its module to refuse.
    fn axis(&self, tensor: &Tensor, spread: Spread) -> Option<usize> {
        let axes = tensor.shape().len();
        match spread {
            Spread::Tokens => {
                Some(self.calls.layout.sequence_axis()).filter(|&axis| axis < axes && self.parallel.shards_sequence())
            }
            Spread::FromEnd(distance) => axes.checked_sub(distance + 1),
            Spread::Whole | Spread::Terms => None,
        }
    }

    fn take(&mut self, name: &str, spread: Spread) -> Result<Option<Tensor>> {
        let group = self.parallel.group();
        let name = self.prefix.clone() + name;
        let Some(whole) = self.given.remove(&name) else { return Ok(None) };
        let own = match (self.axis(&whole, spread), spread) {
            (Some(axis), _) => ops::narrow(&whole, axis, group.shard(whole.shape()[axis])),
            (None, Spread::Terms) => ops::scale(&whole, 1.0 / group.size() as f32),
            (None, _) => Ok(whole),
        };
        own.map(Some).context(name)
    }

    fn require(&mut self, name: &str, spread: Spread) -> Result<Tensor> {
        self.take(name, spread)?.with_context(|| format!("the tensor {}{name} is missing", self.prefix))
    }

    fn record(&mut self, name: &str, result: impl Into<Option<Tensor>>, spread: Spread) -> Result<()> {
        let (group, Some(own)) = (self.parallel.group(), result.into()) else { return Ok(()) };
        let own = ops::cast(&own, DType::F32)?;
        let whole = match (self.axis(&own, spread), spread) {
            (Some(axis), _) => {
                let lengths = group.exchange(name, &own.shape()[axis].to_le_bytes())?;
                let length = lengths.into_iter().map(|bytes| bytes.try_into().map_or(0, usize::from_le_bytes)).sum();
                group.all_gather(&own, axis, length)?.wait()?
            }
            (None, Spread::Terms) => group.all_reduce(&own, Reduction::Sum)?.wait()?,
            (None, _) => own,
        };
        self.results.tensors.insert(self.prefix.clone() + name, whole);
        Ok(())
    }
}
