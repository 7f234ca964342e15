//! Cast, gather, multiply, reduce, and the epilogue.

use super::adapter::plus;
use super::epilogue::{self, Stage};
use super::{Epilogue, Kept, Linear, LinearOutputs, LinearSaved, Sequence, Sharding};
use crate::comm::Group;
use crate::error::{Result, ensure};
use crate::fp8::{self, Quantizer, Role, Use};
use crate::kernels::dropout::Mask;
use crate::kernels::gemm::{self, Product};
use crate::kernels::quantize::Emit;
use crate::ops;
use crate::tensor::{Operand, Shape, Tensor};
use crate::train::Context;

/// The input in the forms that the GEMM, the backward pass and the caller need.
struct Input {
    whole: Operand,
    kept: Option<Operand>,
    returned: Option<Tensor>,
}

impl Linear {
    /// The forward pass on a tensor, or on what a producer made with [`Self::input_quantizer`].
    pub fn forward_with(
        &self,
        cx: &Context,
        input: impl Into<Operand>,
        epilogue: Epilogue<'_>,
    ) -> Result<(LinearOutputs, LinearSaved)> {
        let input = input.into();
        cx.attempt(&self.name, || self.run_forward(cx, input, &epilogue))
    }

    fn run_forward(
        &self,
        cx: &Context,
        input: Operand,
        epilogue: &Epilogue<'_>,
    ) -> Result<(LinearOutputs, LinearSaved)> {
        let weight = self.weight.read(cx)?;
        let bias = self.bias.as_ref().map(|bias| bias.read_dense(cx)).transpose()?;
        self.check_input(cx, &input)?;
        let sequence = self.sequence(cx, input.shape())?;
        let output_shape =
            self.check_epilogue(cx, epilogue, input.shape(), &self.product_shape(input.shape(), sequence)?)?;
        let mask =
            epilogue.dropout.map_or(Ok(None), |dropout| self.mask(cx, dropout, &output_shape, sequence.length))?;

        let weight = match weight.operand.dense() {
            Some(dense) => Quantizer::of(self.usage(cx, Role::Weight, cx.recipe(), cx.amax_log(), cx.saves()))
                .weight(dense, weight.version)?,
            // A compressed weight has no dense form, and the GEMM reads its codes as they are.
            None => weight.operand,
        };
        if let Some(log) = cx.calibration() {
            log.observe(&self.input_scaling, &input.clone().into_dense()?)?;
        }
        let adapters = self.attached();
        let dense = (!adapters.is_empty()).then(|| input.clone().into_dense()).transpose()?;
        let Input { whole, kept, returned } = self.prepare_input(cx, input, sequence)?;
        let (adapted, adapters) = match dense {
            Some(shard) if self.gathers_input() => {
                let gathered = whole.dense().or(returned.as_ref()).cloned();
                self.adapt(cx, adapters, &gathered.map_or_else(|| ops::gather_shards(cx, &self.parallel, &shard), Ok)?)?
            }
            Some(dense) => self.adapt(cx, adapters, &dense)?,
            None => Default::default(),
        };
        let (added_bias, returned_bias) = if self.returns_bias { (None, bias) } else { (bias, None) };
        let (output, preactivation) =
            self.multiply(cx, [&whole, &weight], (adapted, added_bias.as_ref()), epilogue, mask.as_ref())?;

        let kept = cx.saves().then(|| Kept {
            owner: self.input_scaling.id(),
            recipe: cx.recipe(),
            training: cx.is_training(),
            input: kept,
            weight: weight.only_columnwise(),
            sequence,
            gathered_shape: *returned.as_ref().map_or(whole.shape(), Tensor::shape),
            output_shape,
            adapters,
            epilogue: epilogue::Kept {
                accumulated: epilogue.accumulate.is_some(),
                activation: epilogue.activation.zip(preactivation),
                mask,
            },
        });
        Ok((LinearOutputs { output, bias: returned_bias, gathered_input: returned }, LinearSaved(kept.map(Box::new))))
    }

    fn check_input(&self, cx: &Context, input: &Operand) -> Result<()> {
        let shape = input.shape();
        let features = self.weight.shape()[1];
        let dtype = self.weight().dtype();
        ensure!(
            shape.last() == Some(&features),
            Shape,
            self.name,
            "the input has shape {shape}; its last axis must be {features}"
        );
        ensure!(
            input.dtype() == dtype,
            DType,
            self.name,
            "the input has dtype {}; expected the weight's {dtype}",
            input.dtype()
        );
        let codes = input.quantized().and_then(|fp8| fp8.rowwise()).map(|fp8| fp8.codes());
        input
            .dense()
            .into_iter()
            .chain(codes)
            .try_for_each(|tensor| tensor.check_device(&self.name, "the input", cx.device()))
    }

    fn sequence(&self, cx: &Context, input: &Shape) -> Result<Sequence> {
        let layout = cx.batch().layout();
        let length = if self.gathers_input() {
            cx.gathered_length(&self.name, &self.parallel, layout.sequence_length(&self.name, input)?)?
        } else if self.scatters_output() {
            layout.sequence_length(&self.name, input)?
        } else {
            0
        };
        Ok(Sequence { axis: layout.sequence_axis(), length })
    }

    /// The shape of the product once it is gathered or scattered.
    fn product_shape(&self, input: &Shape, Sequence { axis, length }: Sequence) -> Result<Shape> {
        let shape = input.with_columns(self.weight.shape()[0])?;
        match (self.gathers_input(), self.scatters_output()) {
            (true, _) => shape.with(axis, length),
            (_, true) => shape.with(axis, self.parallel.group().shard(length).len()),
            _ => Ok(shape),
        }
    }

    fn prepare_input(&self, cx: &Context, input: Operand, Sequence { axis, length }: Sequence) -> Result<Input> {
        let usage = self.input_use(cx);
        let keeps = cx.saves() && !self.weight.is_frozen();
        let gather = || ops::gather_shards(cx, &self.parallel, &input.clone().into_dense()?);
        if self.returns_input && self.gathers_input() {
            let group = cx.group(self.parallel.group());
            let shard = input.into_dense()?;
            let returned = group.all_gather(&shard, axis, length)?.wait()?;
            let on_whole =
                usage.clone().map(|usage| Use { sharded_over: Group::default(), columnwise: false, ..usage });
            let whole = Quantizer::of(on_whole).quantize(&returned)?;
            let keep = || match fp8::narrow(&whole, axis, group.shard(length))? {
                Some(codes) => Ok(codes),
                None => Quantizer::of(usage.map(|usage| Use { rowwise: false, ..usage })).quantize(&shard),
            };
            return Ok(Input { kept: keeps.then(keep).transpose()?, whole, returned: Some(returned) });
        }
        let returned = self.returns_input.then(gather).transpose()?;
        let shard = Quantizer::of(usage).adopt(&self.name, input)?;
        let whole = match self.gathers_input() {
            true => fp8::all_gather(&cx.group(self.parallel.group()), &shard.only_rowwise(), axis, length)?.wait()?,
            false => shard.clone(),
        };
        Ok(Input { whole, kept: keeps.then(|| shard.only_columnwise()), returned })
    }

    /// The output and the activation's input. The GEMM takes as much of the epilogue as comes before a collective or dropout.
    fn multiply(
        &self,
        cx: &Context,
        operands: [&Operand; 2],
        (adapted, bias): (Option<Tensor>, Option<&Tensor>),
        epilogue: &Epilogue<'_>,
        mask: Option<&Mask>,
    ) -> Result<(Operand, Option<Tensor>)> {
        let device = cx.device();
        let dtype = self.weight().dtype();
        let residual = epilogue.residual.as_ref();
        let reduces = self.sharding == Sharding::Row && !epilogue.unreduced;
        let late = epilogue.accumulate.as_ref().filter(|_| reduces && !epilogue.accumulates_unreduced);
        let early = plus(adapted, epilogue.accumulate.clone().filter(|_| late.is_none()))?;
        let activation = epilogue.activation;
        let unmasked = residual.filter(|_| mask.is_none());
        let mut fused = gemm::Epilogue { accumulate: early.as_ref(), ..Default::default() };
        let mut stages = Vec::new();
        if reduces {
            let after =
                [late.map(Stage::Add), bias.map(Stage::Add), activation.map(Stage::Activate), unmasked.map(Stage::Add)];
            stages.extend(after.into_iter().flatten());
        } else {
            // The ranks' unreduced products will be summed, so only one of them holds the bias.
            let bias = bias.filter(|_| self.sharding != Sharding::Row || self.parallel.group().rank() == 0);
            fused = gemm::Epilogue { bias, activation, residual: unmasked, ..fused };
        }
        stages.extend(mask.map(|mask| Stage::Drop(mask, residual)));

        let mut preactivation = None;
        let emitted = epilogue.next.produce(device, dtype, false, |emit| {
            let dense = Emit::dense(dtype);
            let complete = stages.is_empty() && !reduces;
            let multiplied =
                gemm::gemm(device, Product::Forward, operands, fused, if complete { emit } else { &dense })?;
            preactivation = multiplied.preactivation;
            if complete {
                return Ok(multiplied.emitted);
            }
            let mut product = multiplied.emitted.into_dense()?;
            if reduces {
                product = ops::sum_contributions(cx, &self.parallel, &product, cx.batch().layout().sequence_axis())?
                    .wait()?;
            }
            Stage::chain(device, &stages, &product, emit, &mut preactivation)
        })?;
        Ok((emitted.operand, preactivation))
    }
}
