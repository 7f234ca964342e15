//! Attention reads Q, K and V where their projection wrote them, and writes their gradients there.

use ottava::GemmKernel;
use ottava::modules::OutputGradients;

use super::{assert_like_cpu, interpreter_log_of, launches, log_counter};
use crate::common::*;

const HIDDEN_SIZE: usize = 16;

/// Both passes of grouped-query attention, for each order of the heads in a projection's output.
fn check_every_layout(gpu: &Device, dtype: DType, head_dim: usize, tolerance: f64) {
    let rope = Rope::new(1e4);
    let base = MultiheadAttention::builder(HIDDEN_SIZE, 4).gqa_groups(2).kv_channels(head_dim).init(Init::Normal(0.3));
    let base = base.bias(false).fuse_qkv_params(true);
    let cross = base.clone().cross_attention(true).mask_type(MaskType::NoMask);
    for (name, builder, layout, token_shape) in [
        ("interleaved", base.clone(), Layout::SequenceFirst, &[70, 2][..]),
        ("concatenated", base.clone().qkv_weight_interleaved(false).rope(rope), Layout::BatchFirst, &[2, 37]),
        ("packed", base.rope(rope.interleaved(true).fraction(0.5)), Layout::Packed, &[140]),
        ("cross", cross, Layout::SequenceFirst, &[21, 2]),
    ] {
        assert_like_cpu(gpu, tolerance, name, |device| {
            let module = builder.clone().build(Scope::new(device, 0).with_dtype(dtype))?;
            let random_rows = |token_shape: &[usize], seed| {
                ops::cast(&random(&cpu(), &[token_shape, &[HIDDEN_SIZE]].concat(), seed), dtype)?.to_device(device)
            };
            let mut inputs = AttentionInputs::default();
            if name == "cross" {
                inputs = inputs.encoder_output(&random_rows(&[67, 2], 2)?);
            }
            let documents = indices(device, &[3], &[0, 9, 140]);
            let batch = if layout == Layout::Packed { Batch::packed(&documents) } else { Batch::new(layout) };
            let results = Autocast::new(device, None)?.step(&module, |cx| {
                let cx = cx.with_batch(batch);
                let (outputs, saved) = module.forward_with(&cx, &random_rows(token_shape, 0)?, &inputs, None)?;
                let found = module.backward_with(&cx, saved, OutputGradients::new(&random_rows(token_shape, 1)?))?;
                Ok([outputs.output, found.input].into_iter().chain(found.encoder_output).collect::<Vec<_>>())
            })?;
            Ok([results, gradients(&module)].concat())
        });
    }
}

fn assert_nothing_is_copied(log: &str) {
    assert_eq!(launches(log, "copy").len(), 0);
    // One launch rotates both queries and keys, in each pass of two cases.
    assert_eq!(launches(log, "rotate").len(), 2 * 2);
}

#[test]
fn on_the_portable_kernels() {
    let Some(log) = interpreter_log_of("sm_80", &[], |gpu| {
        check_every_layout(gpu, DType::F32, 12, 2e-5);
        Ok(())
    }) else {
        return;
    };
    assert_nothing_is_copied(&log);
}

#[test]
fn on_hoppers_kernels() {
    let Some(log) = interpreter_log_of("sm_90", &[], |gpu| {
        check_every_layout(gpu, DType::F16, 64, 2e-3);
        Ok(())
    }) else {
        return;
    };
    assert_nothing_is_copied(&log);
    // One probe, and the four cases.
    assert_eq!(launches(&log, "outputs_").len(), 1 + 4);
}

#[test]
fn delta_reads_only_the_sectors_that_it_needs() {
    const SHAPE: [usize; 4] = [40, 2, 3, 64];
    let Some(log) = interpreter_log_of("sm_80", &[], |gpu| {
        gpu.pin_gemm(Some(GemmKernel::Portable))?;
        let module = DotProductAttention::builder(3, 64).build(Scope::new(gpu, 0).with_dtype(DType::BF16))?;
        let operand = Tensor::full(gpu, &SHAPE, DType::BF16, 0.5)?;
        Autocast::new(gpu, None)?.step(&module, |cx| {
            let (output, saved) = module.forward(cx, [&operand; 3], &AttentionInputs::default())?;
            module.backward(cx, saved, &output).map(drop)
        })
    }) else {
        return;
    };
    let line = log.lines().find(|line| line.contains("\"kernel\":\"delta")).unwrap();
    let needed_bytes = 2 * DType::BF16.size() * SHAPE.iter().product::<usize>();
    let ratio = 32.0 * log_counter(line, "sectors") as f64 / needed_bytes as f64;
    assert!((1.0..=1.05).contains(&ratio), "it moves {ratio} times what it needs");
}
