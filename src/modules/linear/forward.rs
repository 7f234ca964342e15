//! A linear's forward pass: cast, gather, fprop GEMM, reduce and epilogue.

use super::adapter::{AdaptersForward, AttachedAdapter};
use super::casts::CastSettings;
use super::epilogue::{EpilogueOp, EpilogueSaved, EpilogueSchedule};
use super::overlap::GemmInput;
use super::saved_weight::SavedWeight;
use super::traffic::{Gather, Reduce, ReturnedInput, SequenceAxis};
use super::{Epilogue, Linear, LinearOutputs, LinearSaved, SavedForBackward};
use crate::comm::Group;
use crate::error::{Result, ensure};
use crate::fp8::{self, Quantizer, RecipeQuantizer, Role};
use crate::kernels::gemm::{self, GemmKind};
use crate::kernels::quantize::Emit;
use crate::kernels::quantize::fp4::{RandomNumbers, RowIdentity};
use crate::ops;
use crate::tensor::{Operand, Shape, Tensor, Usage};
use crate::train::{Context, SequenceShard};

/// The input, in each of the forms that are needed once it has been cast and gathered.
struct PreparedInput {
    for_fprop: GemmInput,
    /// This rank's shard, cast column-wise. It is absent if there will be no wgrad.
    for_wgrad: Option<Operand>,
    /// In high precision and with all tokens, if the caller wants it back.
    returned: Option<Tensor>,
}

/// The output, or what has been computed of it so far.
struct Product {
    values: Operand,
    /// The input of the epilogue's activation, once that has run.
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
        mut input: Operand,
        epilogue: &Epilogue<'_>,
    ) -> Result<(LinearOutputs, LinearSaved)> {
        self.weight.check_device(cx)?;
        let bias = self.read_bias(cx)?;
        let casts = CastSettings::forward(cx, &self.input_scaling, self.weight.is_frozen());
        let group = cx.group(self.parallel.group());

        // Check every argument before the first tensor moves between ranks.
        self.check_input(cx, &input)?;
        let sequence = self.sequence_axis(cx, &input)?;
        let output_shape = self.check_epilogue(cx, epilogue, input.shape(), sequence)?;
        let dropout_mask = self.dropout_mask(cx, epilogue, &output_shape, sequence)?;
        let random_numbers = casts.draw_random_numbers(self.rounding_key);
        let random_numbers =
            random_numbers.map(|numbers| self.locate(cx, numbers, &output_shape, sequence)).transpose()?;

        // Cast the weight, or take its cast from the cache.
        let weight = self.weight.read_cast(cx, self.recipe_quantizer(&casts, Role::Weight), casts.weight_usage())?;

        // Calibration and adapters, such as LoRA, need the input before its cast.
        self.calibrate(cx, &input)?;
        let adapters = self.attached_adapters();
        let adapter_shard = Self::adapter_shard(&adapters, &input)?;
        let input_recomputation = input.recomputation.take();

        // Cast and gather the input, in the plan's order.
        let mut prepared = match self.plan.input_gather {
            Gather::BeforeCast => self.gather_then_cast(&group, &casts, input, sequence)?,
            Gather::AfterCast(_) | Gather::None => self.cast_then_gather(&group, &casts, input, &adapters, sequence)?,
        };

        // The adapters' output is one more term of the epilogue.
        let mut adapted = self.run_adapters(cx, adapters, adapter_shard, &prepared, sequence)?;
        if let Some(recomputation) = input_recomputation
            && self.is_input_saved_only_by_adapters(&prepared)
        {
            adapted.saved.replace_input(recomputation);
        }
        let as_output = |term: Option<Tensor>| term.map(|term| ops::cast(&term, self.output_dtype)).transpose();
        let added_bias = if self.returns_bias { None } else { as_output(bias.clone())? };
        let adapter_output = as_output(adapted.output)?;
        let schedule = self.schedule_epilogue(epilogue, added_bias.as_ref(), adapter_output, dropout_mask.as_ref())?;

        // Run fprop with as much of the epilogue as it can take. Then reduce, and run the rest.
        let product = if self.plan.overlaps_reduce(schedule.reduce) {
            let gemm = self.overlapped(cx, GemmKind::Fprop, &weight.operand, schedule.in_gemm(), sequence);
            let sum = gemm.reduce_scatter(prepared.for_fprop.operand(), self.output_dtype)?.wait()?;
            Product { values: sum.into(), preactivation: None }
        } else {
            let product = self.fprop(cx, &mut prepared, &weight.operand, &schedule, sequence)?;
            Self::reduce_product(&group, product, schedule.reduce, sequence)?
        };
        let output = self.finish_epilogue(cx, product, schedule)?;

        // Save what the backward pass needs.
        let returned_input_shape =
            *prepared.returned.as_ref().map_or(prepared.for_fprop.operand().shape(), Tensor::shape);
        let recomputation = if cx.saves() { epilogue.recomputation(output.preactivation.as_ref()) } else { None };
        let saved = cx.saves().then(|| SavedForBackward {
            linear_id: self.id(),
            cast_settings: casts.saved(random_numbers),
            input: prepared.for_wgrad,
            weight: SavedWeight::new(&casts, &weight, std::slice::from_ref(&self.weight_scaling)),
            sequence,
            returned_input_shape,
            output_shape,
            adapters: adapted.saved,
            epilogue: EpilogueSaved::new(epilogue, output.preactivation, dropout_mask),
        });
        let returned_bias = if self.returns_bias { bias } else { None };
        let output = Operand { recomputation, ..output.values };
        let outputs = LinearOutputs { output, bias: returned_bias, gathered_input: prepared.returned };
        Ok((outputs, LinearSaved(saved.map(Box::new))))
    }

    /// Tells `numbers` where this rank's output, of `shape`, lies among all ranks' tokens and features.
    fn locate(
        &self,
        cx: &Context,
        numbers: RandomNumbers,
        shape: &Shape,
        sequence: SequenceAxis,
    ) -> Result<RandomNumbers> {
        let mut column_ranges = Vec::new();
        let mut part_start = 0;
        for part in self.weight.parts() {
            let features = part.global_shape()[0];
            let ranges = part.placement().local_ranges(0, features).into_iter();
            column_ranges.extend(ranges.map(|range| part_start + range.start..part_start + range.end));
            part_start += features;
        }
        let tokens = cx.batch().tokens(shape, self.output_positions(cx, shape, sequence)?);
        Ok(RandomNumbers { rows: RowIdentity::Tokens(tokens), column_ranges, ..numbers })
    }

    fn read_bias(&self, cx: &Context) -> Result<Option<Tensor>> {
        match &self.bias {
            Some(bias) => bias.read_dense(cx).map(Some),
            None => Ok(None),
        }
    }

    pub(super) fn check_input(&self, cx: &Context, input: &Operand) -> Result<()> {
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

    /// Finds the whole sequence's length, if the plan needs it. The ranks exchange their lengths unless the batch gives
    /// it.
    pub(super) fn sequence_axis(&self, cx: &Context, input: &Operand) -> Result<SequenceAxis> {
        let layout = cx.batch().layout();
        let is_input_gathered =
            self.plan.input_gather != Gather::None || self.plan.returned_input == ReturnedInput::FromExtraGather;
        let length = if is_input_gathered {
            let length = layout.sequence_length(&self.name, input.shape())?;
            let values = input.dense().or_else(|| Some(input.quantized()?.rowwise()?.codes()));
            let values = values.filter(|_| self.first_forward.take());
            cx.gathered_length(&self.name, &self.parallel, SequenceShard { length, values })?
        } else if self.plan.output_reduce == Reduce::ReduceScatter {
            layout.sequence_length(&self.name, input.shape())?
        } else {
            0
        };
        Ok(SequenceAxis { axis: layout.sequence_axis(), length })
    }

    /// Records the input's amax or the importance of its channels, if this pass is a calibration.
    fn calibrate(&self, cx: &Context, input: &Operand) -> Result<()> {
        if let Some(log) = cx.importance_log() {
            log.record(self.weight.parts(), &input.clone().into_dense()?)?;
        }
        match cx.calibration() {
            Some(log) => log.calibrate(&self.input_scaling, &input.clone().into_dense()?),
            None => Ok(()),
        }
    }

    fn cast_then_gather(
        &self,
        group: &Group,
        casts: &CastSettings<'_>,
        input: Operand,
        adapters: &[AttachedAdapter],
        sequence: SequenceAxis,
    ) -> Result<PreparedInput> {
        let returned = match self.plan.returned_input {
            ReturnedInput::None => None,
            ReturnedInput::AsGiven => Some(input.clone().into_dense()?),
            ReturnedInput::FromExtraGather => {
                Some(Gather::BeforeCast.run_dense(group, input.clone().into_dense()?, sequence)?)
            }
            ReturnedInput::FromInputGather => unreachable!("that plan gathers before it casts"),
        };

        // The kernel that computed the input has usually cast it already.
        let shard = Quantizer::new(self.recipe_quantizer(casts, Role::Input)).quantize_if_needed(&self.name, input)?;
        let for_wgrad = casts.needs_wgrad.then(|| shard.with_usage(Usage::COLUMNWISE));
        let has_adapters = !adapters.is_empty();
        let for_fprop = self.gather_for_gemm(self.plan.input_gather, group, shard, has_adapters, sequence)?;
        Ok(PreparedInput { for_fprop, for_wgrad, returned })
    }

    /// Serves both the caller and the GEMM with one gather in high precision, and casts afterwards.
    fn gather_then_cast(
        &self,
        group: &Group,
        casts: &CastSettings<'_>,
        input: Operand,
        sequence: SequenceAxis,
    ) -> Result<PreparedInput> {
        let shard = input.into_dense()?;
        let gathered = self.plan.input_gather.run_dense(group, shard.clone(), sequence)?;

        // Every rank now has the whole tensor, so its amax needs no all-reduce.
        let quantizer = self.recipe_quantizer(casts, Role::Input);
        let this_rank_alone = Group::default();
        let for_gathered =
            |quantizer| RecipeQuantizer { tensor_group: this_rank_alone, usage: Usage::ROWWISE, ..quantizer };
        let for_fprop = Quantizer::new(quantizer.clone().map(for_gathered)).quantize(&gathered)?;

        // With one scale, wgrad can use this rank's rows of that cast. Block scales need a column-wise cast.
        let mut for_wgrad = None;
        if casts.needs_wgrad {
            for_wgrad = fp8::slice_if_per_tensor(&for_fprop, sequence.axis, group.shard(sequence.length))?;
            if for_wgrad.is_none() {
                let for_shard = |quantizer| RecipeQuantizer { usage: Usage::COLUMNWISE, ..quantizer };
                for_wgrad = Some(Quantizer::new(quantizer.map(for_shard)).quantize(&shard)?);
            }
        }
        Ok(PreparedInput { for_fprop: GemmInput::Whole(for_fprop), for_wgrad, returned: Some(gathered) })
    }

    /// This rank's input in high precision, if there are adapters. They do not run in FP8.
    fn adapter_shard(adapters: &[AttachedAdapter], input: &Operand) -> Result<Option<Tensor>> {
        if adapters.is_empty() { Ok(None) } else { input.clone().into_dense().map(Some) }
    }

    /// Runs the adapters on the tokens that the GEMM sees. `shard` is the result of [`Self::adapter_shard`].
    fn run_adapters(
        &self,
        cx: &Context,
        adapters: Vec<AttachedAdapter>,
        shard: Option<Tensor>,
        input: &PreparedInput,
        sequence: SequenceAxis,
    ) -> Result<AdaptersForward> {
        let Some(shard) = shard else { return Ok(AdaptersForward::default()) };
        let group = cx.group(self.parallel.group());
        let gathered = input.for_fprop.operand().dense().or(input.returned.as_ref());
        let adapter_input = self.plan.input_gather.high_precision_result(&group, shard, gathered, sequence)?;
        self.adapters_forward(cx, adapters, &adapter_input)
    }

    /// Whether the adapters see this rank's own input, which wgrad does not need in high precision.
    fn is_input_saved_only_by_adapters(&self, input: &PreparedInput) -> bool {
        self.plan.input_gather == Gather::None && input.for_wgrad.as_ref().and_then(Operand::dense).is_none()
    }

    /// The GEMM. If no kernel follows it, it also casts the output for its consumer.
    ///
    /// If wgrad will need the input transposed, only that copy is saved. The GEMM writes it, unless the input's cast
    /// has. A shard that must be gathered again stays as it is, since the gather joins rows.
    fn fprop(
        &self,
        cx: &Context,
        input: &mut PreparedInput,
        weight: &Operand,
        schedule: &EpilogueSchedule<'_>,
        sequence: SequenceAxis,
    ) -> Result<Product> {
        let device = cx.device();
        let quantizer = if schedule.ends_in_gemm() { schedule.output_quantizer } else { &Quantizer::none() };
        let wants_transposed_a = input.for_wgrad.is_some() && self.plan.saved_input_gather == Gather::None;
        let epilogue = gemm::Epilogue { wants_transposed_a, ..schedule.in_gemm() };
        let mut preactivation = None;
        let emitted = quantizer.cast_output_of(device, Emit::dense(self.output_dtype), |emit| {
            let result = match &input.for_fprop {
                GemmInput::Whole(whole) => gemm::gemm(device, GemmKind::Fprop, whole, weight, epilogue, emit)?,
                GemmInput::Shard(shard) => {
                    self.overlapped(cx, GemmKind::Fprop, weight, epilogue, sequence).all_gather(shard, emit, drop)?
                }
            };
            let from_producer = || input.for_wgrad.as_ref()?.quantized()?.columnwise()?.transposed.clone();
            if let Some(transposed) = result.transposed_a.or_else(from_producer).filter(|_| wants_transposed_a) {
                input.for_wgrad =
                    input.for_wgrad.take().map(|saved| saved.with_only_transposed(transposed)).transpose()?;
            }
            preactivation = result.preactivation;
            Ok(result.emitted)
        })?;
        Ok(Product { values: emitted.operand, preactivation })
    }

    fn reduce_product(group: &Group, product: Product, reduce: Reduce, sequence: SequenceAxis) -> Result<Product> {
        if reduce == Reduce::None {
            return Ok(product);
        }
        let sum = reduce.start(group, product.values.into_dense()?, sequence)?.wait()?;
        Ok(Product { values: sum.into(), ..product })
    }

    /// Runs what the GEMM could not. The last kernel also casts the output for its consumer.
    fn finish_epilogue(&self, cx: &Context, product: Product, schedule: EpilogueSchedule<'_>) -> Result<Product> {
        if schedule.ends_in_gemm() {
            return Ok(product);
        }
        let device = cx.device();
        let mut input = Some(product.values.into_dense()?);
        let mut preactivation = product.preactivation;
        let emitted = schedule.output_quantizer.cast_output_of(device, Emit::dense(self.output_dtype), |emit| {
            // `take` lets this closure drop the input. It is then freed before a separate cast kernel, as under current
            // scaling, allocates its output.
            let input = input.take().expect("a quantiser runs its kernel once");
            let result = EpilogueOp::run_all(device, &schedule.after_reduce, &input, emit)?;
            if result.activation_input.is_some() {
                preactivation = result.activation_input;
            }
            Ok(result.emitted)
        })?;
        Ok(Product { values: emitted.operand, preactivation })
    }
}
