//! Hopper's own attention kernels (sm_90a).

use ottava::fp8::FirstScale;
use ottava::modules::{Softmax, Window};
use ottava::{AttentionProducts, GemmKernel};

use super::{assert_like_cpu, interpreter_log_of, launches, log_counter, on_gpu};
use crate::common::*;
use crate::packed_documents;

const BOTH_BACKWARD_PASSES: [AttentionProducts; 2] = [AttentionProducts::Seven, AttentionProducts::Five];

/// Five cases of both passes on ragged tiles, in every layout and with every option.
pub fn check_every_layout_and_option(
    gpu: &Device,
    dtype: DType,
    [channels, value_channels]: [usize; 2],
    tolerance: f64,
) {
    let windowed = Window { behind: Some(150), ahead: Some(21) };
    for (layout, [queries, keys], mask_type, window, has_extras) in [
        (Layout::SequenceFirst, [300, 300], MaskType::Causal, Window::default(), false),
        (Layout::BatchFirst, [139, 401], MaskType::Arbitrary, windowed, true),
        (Layout::BatchFirst, [530, 470], MaskType::NoMask, windowed, false),
        (Layout::BatchFirst, [333, 70], MaskType::CausalBottomRight, Window::default(), false),
        (Layout::Packed, [290, 290], MaskType::PaddingCausal, Window::default(), true),
    ] {
        assert_like_cpu(gpu, tolerance, (layout, mask_type), |device| {
            let builder = DotProductAttention::builder(2, channels).gqa_groups(1).mask_type(mask_type).window(window);
            let builder = if has_extras {
                builder.alibi(true).softmax(Softmax::Learnable).attention_dropout(0.2)
            } else {
                builder.attention_dropout(0.0)
            };
            let module = builder.build(Scope::new(device, 0).with_dtype(dtype))?;
            let random_operand = |shape: &[usize], seed| ops::cast(&scaled(&random(device, shape, seed), 2.0), dtype);
            let operand = |tokens, heads, channels, seed| match layout {
                Layout::SequenceFirst => random_operand(&[tokens, 2, heads, channels], seed),
                Layout::BatchFirst => random_operand(&[1 + usize::from(has_extras), tokens, heads, channels], seed),
                _ => random_operand(&[tokens, heads, channels], seed),
            };
            let qkv = [
                &operand(queries, 2, channels, 0)?,
                &operand(keys, 1, channels, 1)?,
                &operand(keys, 1, value_channels, 2)?,
            ];
            let is_masked: Vec<_> = (0..queries * keys).map(|index| index % 11 == 3).collect();
            let mut inputs = AttentionInputs::default();
            if mask_type == MaskType::Arbitrary {
                inputs = inputs.mask(&Tensor::from_slice(device, &[queries, keys], &is_masked)?);
            }
            let documents = indices(device, &[5], &[0, 3, 3, 200, 290]);
            let batch = if layout == Layout::Packed { Batch::packed(&documents) } else { Batch::new(layout) };
            let results = Autocast::new(device, None)?.step(&module, |cx| {
                let cx = cx.with_batch(batch);
                let (output, saved) = module.forward(&cx, qkv, &inputs)?;
                let found = module.backward(&cx, saved, &random_operand(output.shape(), 4)?)?;
                Ok(vec![output, found.query, found.key, found.value])
            })?;
            Ok([results, gradients(&module)].concat())
        });
    }
}

/// `settings` are the interpreter's.
fn check_attention(
    products: AttentionProducts,
    settings: &[(&str, &str)],
    dtype: DType,
    channels: usize,
    tolerance: f64,
) {
    let Some(log) = interpreter_log_of("sm_90", settings, |gpu| {
        gpu.set_attention_products(products)?;
        check_every_layout_and_option(gpu, dtype, [channels; 2], tolerance);
        Ok(())
    }) else {
        return;
    };
    // The five cases, and a probe of seven products. Five products have a probe of their own.
    let expected_launches = match products {
        AttentionProducts::Five => [7, 1, 1, 6, 6, 6],
        _ => [6, 6, 6, 0, 0, 0],
    };
    let kernels = ["outputs_", "queries_", "keys_", "delta", "five_products_", "grad_query_"];
    for (kernel, expected) in kernels.into_iter().zip(expected_launches) {
        let kernel_launches = launches(&log, kernel);
        assert_eq!(kernel_launches.len(), expected, "{kernel}");
        assert!(kernel_launches.iter().all(|line| log_counter(line, "bank_conflicts") == 0), "{kernel}");
    }
}

#[test]
fn heads_of_64_match_the_cpu() {
    check_attention(AttentionProducts::Seven, &[], DType::BF16, 64, 6e-3);
}

#[test]
fn heads_of_128_match_the_cpu() {
    check_attention(AttentionProducts::Seven, &[], DType::F16, 128, 1e-3);
}

/// The interpreter interleaves the blocks, and fails if two add to the same sums in an order that could vary.
#[test]
fn five_products_with_heads_of_64_match_the_cpu() {
    check_attention(AttentionProducts::Five, &[], DType::F16, 64, 1e-3);
}

#[test]
fn five_products_with_heads_of_128_match_the_cpu() {
    check_attention(AttentionProducts::Five, &[], DType::BF16, 128, 6e-3);
}

/// A block that waited for one that has not started would deadlock here.
#[test]
fn five_products_need_only_one_resident_block() {
    check_attention(AttentionProducts::Five, &[("PTX_SIM_PROCESSORS", "1")], DType::BF16, 64, 6e-3);
}

#[test]
fn five_products_that_disagree_are_an_error_and_leave_seven_usable() {
    interpreter_log_of("sm_90", &[("PTX_SIM_FAULT", "tma-sum")], |gpu| {
        let attend = |device: &Device| attend_to_documents(device, [&[0, 140]; 2], [140; 2]);
        gpu.set_attention_products(AttentionProducts::Five)?;
        assert_refused(attend(gpu), &["five products were chosen", "query_gradient", "use seven"]);

        gpu.set_attention_products(AttentionProducts::Seven)?;
        assert_like_cpu(gpu, 6e-3, "seven products", attend);
        assert_eq!(gpu.rejected_kernels(), ["hopper five-product attention bfloat16 64"]);
        Ok(())
    });
}

/// Runs `test` with each backward pass that the GPU has.
fn with_both_backward_passes(test: impl Fn(&Device) -> Result<()>) {
    on_gpu(&["sm_90"], |gpu| {
        let count = if gpu.compute_capability() == Some(90) { 2 } else { 1 };
        for &products in &BOTH_BACKWARD_PASSES[..count] {
            gpu.set_attention_products(products)?;
            test(gpu)?;
        }
        assert_eq!(gpu.rejections(), []);
        Ok(())
    });
}

#[test]
fn five_products_keep_a_nan_in_its_document() {
    on_gpu(&["sm_90"], |gpu| {
        if gpu.compute_capability() == Some(90) {
            gpu.set_attention_products(AttentionProducts::Five)?;
        }
        for dtype in [DType::BF16, DType::F16] {
            packed_documents::check_attention(gpu, dtype, 64)?;
            packed_documents::check_attention(gpu, dtype, 128)?;
        }
        Ok(())
    });
}

/// Attention in a packed batch, whose queries and keys have their own offsets and numbers of tokens.
fn attend_to_documents(device: &Device, offsets: [&[i32]; 2], [queries, keys]: [usize; 2]) -> Result<Vec<Tensor>> {
    let builder = DotProductAttention::builder(2, 64).gqa_groups(1).mask_type(MaskType::PaddingCausalBottomRight);
    let module = builder.build(Scope::new(device, 0).with_dtype(DType::BF16))?;
    let operand = |shape: &[usize], seed| ops::cast(&random(&cpu(), shape, seed), DType::BF16)?.to_device(device);
    let [query_offsets, key_offsets] = offsets.map(|offsets| indices(device, &[offsets.len()], offsets));
    let qkv = [&operand(&[queries, 2, 64], 0)?, &operand(&[keys, 1, 64], 1)?, &operand(&[keys, 1, 64], 2)?];
    let grad_output = operand(&[queries, 2 * 64], 3)?;
    Autocast::new(device, None)?.step(&module, |cx| {
        let cx = cx.with_batch(Batch::packed(&query_offsets).key_cu_seqlens(&key_offsets));
        let (output, saved) = module.forward(&cx, qkv, &AttentionInputs::default())?;
        let found = module.backward(&cx, saved, &grad_output)?;
        Ok(vec![output, found.query, found.key, found.value])
    })
}

/// A warp looks at 32 documents at a time. Some here are empty on one side, and the last has several tiles.
#[test]
fn each_block_finds_its_document_among_many() {
    let offsets = |period: i32, last: i32| {
        let ends = (0..35).map(|document| document % period).chain([last]).scan(0, |end, length| {
            *end += length;
            Some(*end)
        });
        [0].into_iter().chain(ends).collect::<Vec<_>>()
    };
    let offsets = [&offsets(2, 140)[..], &offsets(9, 270)];
    let tokens = offsets.map(|offsets| offsets[36] as usize);
    with_both_backward_passes(|gpu| {
        assert_like_cpu(gpu, 6e-3, "documents", |device| attend_to_documents(device, offsets, tokens));
        Ok(())
    });
}

#[test]
fn offsets_that_decrease_are_reported() {
    with_both_backward_passes(|gpu| {
        // A valid call goes first, since a probe reads tensors and so would get the report.
        attend_to_documents(gpu, [&[0, 1]; 2], [1; 2])?;
        let results = attend_to_documents(gpu, [&[0, 290, 3, 300]; 2], [300; 2])?;
        assert_refused(gpu.synchronize(), &["cu_seqlens has 3", "300 tokens"]);
        assert!(results.iter().all(|result| l2_norm(result) == 0.0));
        Ok(())
    });
}

#[test]
fn a_batch_without_tokens_gives_zero_gradients() {
    with_both_backward_passes(|gpu| {
        let module = MultiheadAttention::builder(64, 1).build(Scope::new(gpu, 0).with_dtype(DType::BF16))?;
        let empty = Tensor::zeros(gpu, &[0, 2, 64], DType::BF16)?;
        let results = train_step(&Autocast::new(gpu, delayed())?, &module, &empty, &empty);
        assert!(results.iter().all(|result| result.shape() == empty.shape()));
        assert!(gradients(&module).iter().all(|gradient| l2_norm(gradient) == 0.0));
        Ok(())
    });
}

const TOKENS: usize = 140;

/// The output and the gradients of query, key and value, for one head whose queries are multiplied by `factors`.
fn attend_with_scaled_queries(device: &Device, factors: &[f32], inputs: &AttentionInputs) -> Result<Vec<Tensor>> {
    let shape = [TOKENS, 1, 1, 64];
    let upload = |tensor: &Tensor| ops::cast(tensor, DType::BF16)?.to_device(device);
    let [query, key, value] = [0, 1, 2].map(|seed| random(&cpu(), &shape, seed));
    let query = ops::multiply(&query, &tensor(&cpu(), &[TOKENS, 1, 1, 1], factors))?;
    // With a scale of one the CPU's scores differ only in the order of their sums.
    let builder = DotProductAttention::builder(1, 64).mask_type(MaskType::NoMask).softmax_scale(1.0);
    let module = builder.build(Scope::new(device, 0).with_dtype(DType::BF16))?;
    Autocast::new(device, None)?.step(&module, |cx| {
        let (output, saved) = module.forward(cx, [&upload(&query)?, &upload(&key)?, &upload(&value)?], inputs)?;
        let found = module.backward(cx, saved, &upload(&random(&cpu(), output.shape(), 3))?)?;
        Ok(vec![output, found.query, found.key, found.value])
    })
}

pub fn check_huge_scores(gpu: &Device) -> Result<()> {
    let factors: Vec<_> = (0..TOKENS).map(|token| [1.0, 60.0, 1.0, 1e4, 1e12][token % 5]).collect();
    let inputs = AttentionInputs::default();
    let found = attend_with_scaled_queries(gpu, &factors, &inputs)?;
    let expected = attend_with_scaled_queries(&cpu(), &factors, &inputs)?;
    assert_close(&found[0], &expected[0], 6e-3);
    assert_close(&found[3], &expected[3], 6e-3);
    // Where one key has all the probability, the other gradients are a rounding error times the huge query.
    assert!(found.iter().all(|result| l2_norm(result).is_finite()));

    let ordinary = attend_with_scaled_queries(gpu, &[1.0; TOKENS], &inputs)?;
    let every_fifth_query = |result: &Tensor| ops::narrow(&result.reshape(&[TOKENS / 5, 5, 64])?, 1, 0..1);
    for index in [0, 1] {
        assert_identical(&[every_fifth_query(&found[index])?], &[every_fifth_query(&ordinary[index])?]);
    }
    Ok(())
}

#[test]
fn huge_scores_stay_exact_and_change_no_other_query() {
    with_both_backward_passes(check_huge_scores);
}

pub fn check_masked_and_bad_queries(gpu: &Device) -> Result<()> {
    const MASKED: usize = 3;
    const BAD: usize = 130;
    let is_masked: Vec<_> = (0..TOKENS).map(|token| token == MASKED).collect();
    let inputs = AttentionInputs::default().mask(&Tensor::from_slice(gpu, &[TOKENS, 1], &is_masked)?);
    let mut factors = [1.0; TOKENS];
    let finite = attend_with_scaled_queries(gpu, &factors, &inputs)?;
    assert!(finite.iter().all(|result| l2_norm(result).is_finite()));

    factors[BAD] = f32::NAN;
    for result in &attend_with_scaled_queries(gpu, &factors, &inputs)?[..2] {
        for (token, row) in values(result).chunks(64).enumerate() {
            assert!(row.iter().all(|value| value.is_nan() == (token == BAD)), "{token}");
            assert_eq!(row == [0.0; 64], token == MASKED);
        }
    }
    Ok(())
}

#[test]
fn a_masked_query_gives_zeros_and_a_bad_one_stays_visible() {
    with_both_backward_passes(check_masked_and_bad_queries);
}

const HIDDEN_SIZE: usize = 16;

/// One case of attention that casts its results.
#[derive(Clone, Copy, Debug)]
struct CastCase {
    dtype: DType,
    head_dim: usize,
    layout: Layout,
    recipe: Recipe,
    /// Whether one channel of the values is infinite.
    has_infinity: bool,
}

/// What two steps give.
struct StepResults {
    /// The last step's output and input gradient, and the weights' gradients.
    exact: Vec<Vec<u8>>,
    grad_qkv_bias: Tensor,
    amax_histories: Vec<Vec<f32>>,
}

impl CastCase {
    /// Two query heads share one key/value head.
    fn fused(self, scope: Scope) -> Result<MultiheadAttention> {
        let builder = MultiheadAttention::builder(HIDDEN_SIZE, 2).gqa_groups(1).kv_channels(self.head_dim);
        builder.mask_type(self.mask_type()).attention_dropout(0.0).fuse_qkv_params(true).build(scope)
    }

    fn mask_type(self) -> MaskType {
        if self.layout == Layout::Packed { MaskType::Padding } else { MaskType::NoMask }
    }

    /// Sets the parameters, which are those of the QKV projection and then of the output's, and runs `pass` twice.
    fn run(
        self,
        gpu: &Device,
        model: &impl Module,
        pass: impl Fn(&Context, &Tensor, &Tensor) -> Result<[Tensor; 2]>,
    ) -> Result<StepResults> {
        for (seed, parameter) in (0..).zip(model.parameters()) {
            let mut elements = values(&scaled(&random(&cpu(), parameter.shape(), seed), 0.4));
            if self.has_infinity && elements.len() == 4 * self.head_dim {
                elements[4 * self.head_dim - 3] = f32::INFINITY;
            }
            parameter.set_value(&Tensor::from_f32(gpu, parameter.shape(), self.dtype, &elements)?)?;
        }
        let (batch, shape) = match self.layout {
            Layout::Packed => (Batch::packed(&indices(gpu, &[4], &[0, 131, 131, 150])), vec![150, HIDDEN_SIZE]),
            Layout::BatchFirst => (Batch::new(self.layout), vec![2, 37, HIDDEN_SIZE]),
            layout => (Batch::new(layout), vec![133, 2, HIDDEN_SIZE]),
        };
        let autocast = Autocast::new(gpu, self.recipe)?;
        let mut results = Vec::new();
        // The second step is larger, so that some codes saturate under delayed scaling.
        for (seed, size) in [(0, 1.0), (2, 1.5)] {
            let rows = |seed| ops::cast(&scaled(&random(&cpu(), &shape, seed), size), self.dtype)?.to_device(gpu);
            let run_pass = |cx: &Context| pass(&cx.with_batch(batch.clone()), &rows(seed)?, &rows(seed + 1)?);
            results = autocast.step(model, run_pass)?.to_vec();
        }
        let [grad_qkv_weight, grad_qkv_bias, grad_proj_weight, _] = gradients(model).try_into().unwrap();
        results.extend([grad_qkv_weight, grad_proj_weight]);
        let exact = results.iter().map(Tensor::to_bytes).collect::<Result<_>>()?;
        Ok(StepResults { exact, grad_qkv_bias, amax_histories: amax_histories(model) })
    }

    /// The same from separate modules, each of which casts its own input.
    fn run_separately(self, gpu: &Device, scope: Scope) -> Result<StepResults> {
        let head_dim = self.head_dim;
        let qkv = Linear::builder(HIDDEN_SIZE, 4 * head_dim).build(scope.at("qkv"))?;
        let core = DotProductAttention::builder(2, head_dim).gqa_groups(1).mask_type(self.mask_type());
        let core = core.build(scope.at("core"))?;
        let proj = Linear::builder(2 * head_dim, HIDDEN_SIZE).build(scope.at("proj"))?;
        self.run(gpu, &(&qkv, &core, &proj), |cx, input, grad_output| {
            let token_shape = &input.shape()[..input.shape().len() - 1];
            let (mixed, qkv_saved) = qkv.forward(cx, input)?;
            let heads =
                ops::split(&mixed.reshape(&[token_shape, &[4, head_dim]].concat())?, token_shape.len(), &[2, 1, 1])?;
            let (context, core_saved) =
                core.forward(cx, [&heads[0], &heads[1], &heads[2]], &AttentionInputs::default())?;
            let (output, proj_saved) = proj.forward(cx, &context)?;

            let found = core.backward(cx, core_saved, &proj.backward(cx, proj_saved, grad_output)?)?;
            let grad_mixed = ops::concatenate(&[found.query, found.key, found.value], token_shape.len())?;
            Ok([output, qkv.backward(cx, qkv_saved, &grad_mixed.reshape(mixed.shape())?)?])
        })
    }

    fn check(self, gpu: &Device) -> Result<()> {
        let scope = Scope::new(gpu, 0).with_dtype(self.dtype).with_f32_gradients(true);
        let module = self.fused(scope.at("fused"))?;
        let fused =
            self.run(gpu, &module, |cx, input, grad_output| forward_backward(cx, &module, input, grad_output))?;
        let separate = self.run_separately(gpu, scope)?;
        assert!(fused.exact == separate.exact, "{self:?}");
        assert_eq!(fused.amax_histories, separate.amax_histories, "{self:?}");
        if self.has_infinity {
            assert!(l2_norm(&fused.grad_qkv_bias).is_nan());
        } else {
            // The rows are added up in another order.
            assert_close(&fused.grad_qkv_bias, &separate.grad_qkv_bias, 1e-6);
        }
        Ok(())
    }
}

#[test]
fn the_fused_casts_give_the_bits_of_separate_ones() {
    let unscaled_e5m2 = Recipe::from(DelayedScaling::new(Format::E5M2).first_scale(FirstScale::One));
    with_both_backward_passes(|gpu| {
        for (dtype, head_dim, layout, recipe, has_infinity) in [
            (DType::BF16, 128, Layout::SequenceFirst, delayed(), false),
            (DType::F16, 64, Layout::Packed, delayed(), false),
            (DType::BF16, 64, Layout::BatchFirst, Recipe::current(Format::E4M3), false),
            (DType::F16, 64, Layout::BatchFirst, Recipe::mxfp8(Format::E4M3), false),
            (DType::F16, 64, Layout::BatchFirst, delayed(), true),
            (DType::BF16, 64, Layout::BatchFirst, unscaled_e5m2, true),
        ] {
            CastCase { dtype, head_dim, layout, recipe, has_infinity }.check(gpu)?;
        }
        Ok(())
    });
}

#[test]
fn a_warm_step_launches_three_kernels_for_attention_and_no_cast_or_copy_around_them() {
    let Some(log) = interpreter_log_of("sm_90", &[], |gpu| {
        gpu.pin_gemm(Some(GemmKernel::Hopper))?;
        let module = MultiheadAttention::builder(64, 1).build(Scope::new(gpu, 0).with_dtype(DType::BF16))?;
        let input = Tensor::full(gpu, &[16, 2, 64], DType::BF16, 0.5)?;
        let autocast = Autocast::new(gpu, delayed())?;
        for _ in 0..4 {
            train_step(&autocast, &module, &input, &input);
        }
        Ok(())
    }) else {
        return;
    };
    // From one forward kernel to the next is a whole step.
    let step = log.rsplit("\"kernel\":\"outputs_").nth(1).unwrap();
    let count = |kernel| launches(step, kernel).len();
    assert_eq!(["queries_", "keys_", "delta", "copy"].map(count), [1, 1, 0, 0]);
    // The module's input, its output's gradient and the two weights.
    assert_eq!(count("convert"), 4);
}

#[test]
fn five_products_are_refused_where_they_cannot_run() {
    assert_refused(cpu().set_attention_products(AttentionProducts::Five), &["cpu:0", "compute capability 9.0"]);
    assert_refused("6".parse::<AttentionProducts>(), &["\"6\"", "use 7 or 5"]);
}
