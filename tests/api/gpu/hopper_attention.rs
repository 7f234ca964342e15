//! Hopper's own attention kernels (sm_90a).

use ottava::modules::{Softmax, Window};

use super::{assert_like_cpu, interpreter_log_of, log_counter};
use crate::common::*;

/// The lines of the log that launch a kernel whose name starts with `kernel`.
fn launches<'a>(log: &'a str, kernel: &str) -> Vec<&'a str> {
    log.lines().filter(|line| line.contains(&format!("\"kernel\":\"{kernel}"))).collect()
}

fn check_attention(dtype: DType, channels: usize, tolerance: f64) {
    let Some(log) = interpreter_log_of("sm_90", &[], |gpu| {
        let windowed = Window { behind: Some(150), ahead: Some(21) };
        for (layout, [queries, keys], mask_type, window, has_extras) in [
            (Layout::SequenceFirst, [300, 300], MaskType::Causal, Window::default(), false),
            (Layout::BatchFirst, [139, 401], MaskType::Arbitrary, windowed, true),
            (Layout::BatchFirst, [333, 70], MaskType::CausalBottomRight, Window::default(), false),
            (Layout::Packed, [290, 290], MaskType::PaddingCausal, Window::default(), true),
        ] {
            assert_like_cpu(gpu, tolerance, (layout, mask_type), |device| {
                let builder =
                    DotProductAttention::builder(2, channels).gqa_groups(1).mask_type(mask_type).window(window);
                let builder = if has_extras {
                    builder.alibi(true).softmax(Softmax::Learnable).attention_dropout(0.2)
                } else {
                    builder.attention_dropout(0.0)
                };
                let module = builder.build(Scope::new(device, 0).with_dtype(dtype))?;
                let random_operand =
                    |shape: &[usize], seed| ops::cast(&scaled(&random(device, shape, seed), 2.0), dtype);
                let operand = |tokens, heads, seed| match layout {
                    Layout::SequenceFirst => random_operand(&[tokens, 2, heads, channels], seed),
                    Layout::BatchFirst => random_operand(&[1 + usize::from(has_extras), tokens, heads, channels], seed),
                    _ => random_operand(&[tokens, heads, channels], seed),
                };
                let qkv = [&operand(queries, 2, 0)?, &operand(keys, 1, 1)?, &operand(keys, 1, 2)?];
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
        Ok(())
    }) else {
        return;
    };
    for kernel in ["outputs_", "queries_", "keys_"] {
        let kernel_launches = launches(&log, kernel);
        // One probe, and the four cases.
        assert_eq!(kernel_launches.len(), 1 + 4, "{kernel}");
        assert!(kernel_launches.iter().all(|line| log_counter(line, "bank_conflicts") == 0), "{kernel}");
    }
}

#[test]
fn attention_with_heads_of_64_matches_the_cpu() {
    check_attention(DType::BF16, 64, 6e-3);
}

#[test]
fn attention_with_heads_of_128_matches_the_cpu() {
    check_attention(DType::F16, 128, 1e-3);
}
