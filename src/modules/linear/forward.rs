//! A linear's forward pass: cast, gather, fprop GEMM, reduce and epilogue.

use super::adapter::{AdaptersForward, Attached};
use super::casts::{ForwardMode, PassCasts};
use super::epilogue::{EpilogueSaved, SplitEpilogue, Step, StepsOutput};
use super::traffic::{Gather, Reduce, ReturnedInput, Sequence};
use super::{Epilogue, Linear, LinearOutputs, LinearSaved, SavedForBackward};
use crate::comm::Group;
use crate::error::{Result, ensure};
use crate::fp8::{self, Fp8Quantizer, Quantizer, Role};
use crate::kernels::gemm::{self, GemmKind};
use crate::kernels::quantize::Emit;
use crate::ops;
use crate::tensor::{Operand, Shape, Tensor, Usage};
use crate::train::{Context, Weight};

/// The input, in each of the forms that are needed once it has been cast and gathered.
struct GatheredInput {
    for_fprop: Operand,
    /// This rank's shard, cast column-wise. It is absent if there will be no wgrad.
    for_wgrad: Option<Operand>,
    /// In high precision, if the caller wants it back.
    for_caller: Option<Tensor>,
}

struct FpropOutput {
    output: Operand,
    /// The input of the epilogue's activation.
    preactivation: Option<Tensor>,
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
        let bias = self.read_bias(cx)?;
        let casts = PassCasts::forward(cx, self.weight.is_frozen());

        // Check every argument before the first tensor moves between ranks.
        self.check_input(cx, &input)?;
        let sequence = self.sequence(cx, input.shape())?;
        let output_shape = self.check_epilogue(cx, epilogue, input.shape(), sequence)?;
        let dropout_mask = self.dropout_mask(cx, epilogue, &output_shape, sequence)?;

        // Cast both operands, and gather the input.
        let weight = self.cast_weight(&casts, weight)?;
        self.calibrate(cx, &input)?;
        let adapters = self.attached();
        let adapter_input = Self::adapter_input(&adapters, &input)?;
        let input = self.cast_and_gather_input(cx, &casts, input, sequence)?;
        let adapters = self.run_adapters(cx, adapters, adapter_input, &input)?;

        // Multiply and reduce, with as much of the epilogue as possible inside the GEMM.
        let added_bias = if self.returns_bias { None } else { bias.as_ref() };
        let split = self.split_epilogue(epilogue, added_bias, adapters.output, dropout_mask.as_ref())?;
        let fprop = self.fprop(cx, &input.for_fprop, &weight, split, sequence)?;

        // Save what the backward pass needs.
        let gathered_input_shape = *input.for_caller.as_ref().map_or(input.for_fprop.shape(), Tensor::shape);
        let saved = cx.saves().then(|| SavedForBackward {
            linear_id: self.id(),
            mode: ForwardMode::of(cx),
            input: input.for_wgrad,
            weight: weight.with_usage(Usage::COLUMNWISE),
            sequence,
            gathered_input_shape,
            output_shape,
            adapters: adapters.saved,
            epilogue: EpilogueSaved::new(epilogue, fprop.preactivation, dropout_mask),
        });
        let returned_bias = if self.returns_bias { bias } else { None };
        let outputs = LinearOutputs { output: fprop.output, bias: returned_bias, gathered_input: input.for_caller };
        Ok((outputs, LinearSaved(saved.map(Box::new))))
    }

    fn read_bias(&self, cx: &Context) -> Result<Option<Tensor>> {
        match &self.bias {
            Some(bias) => bias.read_dense(cx).map(Some),
            None => Ok(None),
        }
    }

    fn check_input(&self, cx: &Context, input: &Operand) -> Result<()> {
        let name = &self.name;
        let shape = input.shape();
        let features = self.weight.shape()[1];
        let has_features = shape.last() == Some(&features);
        ensure!(has_features, Shape, name, "the input has shape {shape}; its last axis must be {features}");

        let dtype = input.dtype();
        let weight_dtype = self.weight().dtype();
        ensure!(
            dtype == weight_dtype,
            DType,
            name,
            "the input has dtype {dtype}; expected the weight's {weight_dtype}"
        );

        if let Some(dense) = input.dense() {
            dense.check_device(name, "the input", cx.device())?;
        }
        if let Some(rowwise) = input.quantized().and_then(|quantized| quantized.rowwise()) {
            rowwise.codes().check_device(name, "the input", cx.device())?;
        }
        Ok(())
    }

    fn sequence(&self, cx: &Context, input: &Shape) -> Result<Sequence> {
        let layout = cx.batch().layout();
        let length = if self.plan.input_gather != Gather::None {
            cx.gathered_length(&self.name, &self.parallel, layout.sequence_length(&self.name, input)?)?
        } else if self.plan.output_reduce == Reduce::ReduceScatter {
            layout.sequence_length(&self.name, input)?
        } else {
            0
        };
        Ok(Sequence { axis: layout.sequence_axis(), length })
    }

    fn cast_weight(&self, casts: &PassCasts<'_>, weight: Weight) -> Result<Operand> {
        match weight.operand.dense() {
            Some(dense) => Quantizer::new(self.fp8_quantizer(casts, Role::Weight)).weight(dense, weight.version),
            // A compressed weight has no dense form, and the GEMM reads its codes as they are.
            None => Ok(weight.operand),
        }
    }

    /// Records the input's amax, if this pass is a calibration.
    fn calibrate(&self, cx: &Context, input: &Operand) -> Result<()> {
        match cx.calibration() {
            Some(log) => log.calibrate(&self.input_scaling, &input.clone().into_dense()?),
            None => Ok(()),
        }
    }

    fn cast_and_gather_input(
        &self,
        cx: &Context,
        casts: &PassCasts<'_>,
        input: Operand,
        sequence: Sequence,
    ) -> Result<GatheredInput> {
        let group = cx.group(self.parallel.group());
        let for_caller = match self.plan.returned_input {
            ReturnedInput::None => None,
            ReturnedInput::AsGiven => Some(input.clone().into_dense()?),
            ReturnedInput::FromExtraGather => {
                Some(ops::all_gather_sequence(cx, &self.parallel, &input.clone().into_dense()?)?)
            }
            ReturnedInput::FromInputGather => return self.gather_and_cast_input(&group, casts, input, sequence),
        };

        // The producer has usually cast the input already, in the pass that computed it.
        let shard = Quantizer::new(self.fp8_quantizer(casts, Role::Input)).quantize_if_needed(&self.name, input)?;
        let for_wgrad = casts.needs_wgrad.then(|| shard.with_usage(Usage::COLUMNWISE));
        let for_fprop = self.plan.input_gather.start(&group, shard, sequence)?.wait()?;
        Ok(GatheredInput { for_fprop, for_wgrad, for_caller })
    }

    /// Serves both the caller and the GEMM with one gather in high precision, and casts afterwards.
    fn gather_and_cast_input(
        &self,
        group: &Group,
        casts: &PassCasts<'_>,
        input: Operand,
        sequence: Sequence,
    ) -> Result<GatheredInput> {
        let shard = input.into_dense()?;
        let gathered = self.plan.input_gather.run_dense(group, shard.clone(), sequence)?;

        // Every rank now has the whole tensor, so its amax needs no all-reduce.
        let quantizer = self.fp8_quantizer(casts, Role::Input);
        let for_gathered = |fp8| Fp8Quantizer { tensor_group: Group::default(), usage: Usage::ROWWISE, ..fp8 };
        let for_fprop = Quantizer::new(quantizer.clone().map(for_gathered)).quantize(&gathered)?;

        // With one scale, wgrad can use this rank's rows of that cast. Block scales need a column-wise cast.
        let mut for_wgrad = None;
        if casts.needs_wgrad {
            for_wgrad = fp8::narrow(&for_fprop, sequence.axis, group.shard(sequence.length))?;
            if for_wgrad.is_none() {
                let for_shard = |fp8| Fp8Quantizer { usage: Usage::COLUMNWISE, ..fp8 };
                for_wgrad = Some(Quantizer::new(quantizer.map(for_shard)).quantize(&shard)?);
            }
        }
        Ok(GatheredInput { for_fprop, for_wgrad, for_caller: Some(gathered) })
    }

    /// Adapters do not run in FP8, so they need the input as it is before the cast.
    fn adapter_input(adapters: &[Attached], input: &Operand) -> Result<Option<Tensor>> {
        if adapters.is_empty() { Ok(None) } else { input.clone().into_dense().map(Some) }
    }

    /// Runs the adapters on the tokens that the GEMM sees. `shard` is the result of [`Self::adapter_input`].
    fn run_adapters(
        &self,
        cx: &Context,
        adapters: Vec<Attached>,
        shard: Option<Tensor>,
        input: &GatheredInput,
    ) -> Result<AdaptersForward> {
        let Some(shard) = shard else { return Ok(AdaptersForward::default()) };
        let adapter_input = if self.plan.input_gather == Gather::None {
            shard
        } else if let Some(gathered) = input.for_fprop.dense().or(input.for_caller.as_ref()) {
            gathered.clone()
        } else {
            // Only FP8 was gathered, so the values must follow.
            ops::all_gather_sequence(cx, &self.parallel, &shard)?
        };
        self.adapters_forward(cx, adapters, &adapter_input)
    }

    /// The GEMM, the reduction and the rest of the epilogue. Whichever kernel comes last also casts the result.
    fn fprop(
        &self,
        cx: &Context,
        input: &Operand,
        weight: &Operand,
        epilogue: SplitEpilogue<'_>,
        sequence: Sequence,
    ) -> Result<FpropOutput> {
        let device = cx.device();
        let dtype = self.weight().dtype();
        let mut preactivation = None;
        let emitted = epilogue.next.produce(device, Emit::dense(dtype), |emit| {
            let is_gemm_last = epilogue.reduce == Reduce::None && epilogue.after_reduce.is_empty();
            let gemm_emit = if is_gemm_last { emit } else { &Emit::dense(dtype) };
            let product = gemm::gemm(device, GemmKind::Fprop, input, weight, epilogue.in_gemm(), gemm_emit)?;
            preactivation = product.preactivation;
            if is_gemm_last {
                return Ok(product.emitted);
            }

            let group = cx.group(self.parallel.group());
            let reduced = epilogue.reduce.start(&group, product.emitted.into_dense()?, sequence)?.wait()?;

            let StepsOutput { emitted, activation_input } =
                Step::run_all(device, &epilogue.after_reduce, &reduced, emit)?;
            if activation_input.is_some() {
                preactivation = activation_input;
            }
            Ok(emitted)
        })?;
        Ok(FpropOutput { output: emitted.operand, preactivation })
    }
}
