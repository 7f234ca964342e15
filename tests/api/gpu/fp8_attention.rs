//! Attention in FP8: Hopper's kernel, and the portable one that the other GPUs use.

use ottava::modules::{Softmax, Window};

use super::{assert_like_cpu, interpreter_log_of, launches};
use crate::common::*;
use crate::fp8_attention::dot_product;

/// Where sums differ by `e`, some outputs round to their other neighbour, a step `s` of about 0.09 away. That makes an
/// error of √(e s), and Hopper's FP8 sums have an `e` of up to 0.002.
fn tolerance() -> Tolerance {
    Tolerance::with_fp8_flips(0.013, Some(Recipe::current(Format::E4M3)), 16)
}

fn check_every_layout(gpu: &Device, dtype: DType, channels: usize) {
    let windowed = Window { behind: Some(150), ahead: Some(21) };
    for (layout, [queries, keys], mask_type, window) in [
        (Layout::SequenceFirst, [140, 140], MaskType::Causal, Window::default()),
        (Layout::BatchFirst, [70, 530], MaskType::NoMask, Window::default()),
        (Layout::BatchFirst, [139, 301], MaskType::NoMask, windowed),
        (Layout::Packed, [290, 290], MaskType::PaddingCausal, Window::default()),
    ] {
        let is_packed = layout == Layout::Packed;
        assert_like_cpu(gpu, tolerance(), (layout, mask_type), |device| {
            let builder = DotProductAttention::builder(2, channels).gqa_groups(1).mask_type(mask_type).window(window);
            let builder = builder.attention_dropout(if is_packed { 0.2 } else { 0.0 });
            let builder = builder.softmax(if is_packed { Softmax::OffByOne } else { Softmax::Vanilla });
            let module = builder.build(Scope::new(device, 0).with_dtype(dtype))?;
            let random_operand = |shape: &[usize], seed| ops::cast(&scaled(&random(device, shape, seed), 2.0), dtype);
            let operand = |tokens, heads, seed| match layout {
                Layout::SequenceFirst => random_operand(&[tokens, 2, heads, channels], seed),
                Layout::BatchFirst => random_operand(&[1, tokens, heads, channels], seed),
                _ => random_operand(&[tokens, heads, channels], seed),
            };
            let qkv = [&operand(queries, 2, 0)?, &operand(keys, 1, 1)?, &operand(keys, 1, 2)?];
            let documents = indices(device, &[5], &[0, 3, 3, 200, 290]);
            let batch = if is_packed { Batch::packed(&documents) } else { Batch::new(layout) };
            Autocast::new(device, dot_product())?.step(&module, |cx| {
                let cx = cx.with_batch(batch);
                let (output, saved) = module.forward(&cx, qkv, &AttentionInputs::default())?;
                let found = module.backward(&cx, saved, &random_operand(output.shape(), 4)?)?;
                Ok(vec![output, found.query, found.key, found.value])
            })
        });
    }
}

fn check_hopper(dtype: DType, channels: usize) {
    let Some(log) = interpreter_log_of("sm_90", &[], |gpu| {
        check_every_layout(gpu, dtype, channels);
        assert!(gpu.rejections().is_empty());
        Ok(())
    }) else {
        return;
    };
    // One is the probe's.
    assert_eq!(launches(&log, &format!("fp8_outputs_{dtype}_{channels}")).len(), 5);
}

#[test]
fn hoppers_kernel_matches_the_cpu_at_64_channels() {
    check_hopper(DType::BF16, 64);
}

#[test]
fn hoppers_kernel_matches_the_cpu_at_128_channels() {
    check_hopper(DType::F16, 128);
}

#[test]
fn a_kernel_that_does_not_load_is_rejected_and_the_portable_one_matches_the_cpu() {
    interpreter_log_of("sm_90", &[("PTX_SIM_FAULT", "compiler")], |gpu| {
        let attend = |device: &Device| {
            let attention = DotProductAttention::builder(1, 64).build(Scope::new(device, 0).with_dtype(DType::F16))?;
            let states = ops::cast(&random(device, &[150, 1, 1, 64], 0), DType::F16)?;
            let cx = Context::inference(device, dot_product())?;
            Ok(vec![attention.forward(&cx, [&states; 3], &AttentionInputs::default())?.0])
        };
        assert_like_cpu(gpu, tolerance(), "after a failed probe", attend);
        assert!(gpu.rejections().iter().any(|rejection| rejection.kernel.contains("fp8 attention")));
        Ok(())
    });
}
