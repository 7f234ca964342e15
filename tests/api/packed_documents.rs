//! A NaN or an infinity in one document of a packed batch must not reach the others.

use crate::common::*;

/// A kernel's tiles of the first and the last document overlap the second, which holds the bad values.
const OFFSETS: [i32; 4] = [0, 133, 138, 170];
const TOKENS: usize = OFFSETS[3] as usize;
const BAD_ROWS: std::ops::Range<usize> = OFFSETS[1] as usize..OFFSETS[2] as usize;

/// Random rows. Those of the second document are `bad`, if there is such a value.
fn tokens(device: &Device, row_shape: &[usize], dtype: DType, seed: u64, bad: Option<f32>) -> Result<Tensor> {
    let shape = [&[TOKENS], row_shape].concat();
    let mut elements = values(&random(&cpu(), &shape, seed));
    let width = elements.len() / TOKENS;
    if let Some(bad) = bad {
        elements[BAD_ROWS.start * width..BAD_ROWS.end * width].fill(bad);
    }
    Tensor::from_f32(device, &shape, dtype, &elements)
}

fn other_documents(results: &[Tensor]) -> Result<Vec<Tensor>> {
    let pieces = results
        .iter()
        .flat_map(|result| [ops::narrow(result, 0, 0..BAD_ROWS.start), ops::narrow(result, 0, BAD_ROWS.end..TOKENS)]);
    pieces.collect()
}

pub fn check_attention(device: &Device, dtype: DType, channels: usize) -> Result<()> {
    let builder = DotProductAttention::builder(2, channels).gqa_groups(1).mask_type(MaskType::Padding);
    let module = builder.attention_dropout(0.0).build(Scope::new(device, 0).with_dtype(dtype))?;
    let run = |bad| {
        let operand = |heads, seed| tokens(device, &[heads, channels], dtype, seed, bad);
        Autocast::new(device, None)?.step(&module, |cx| {
            let cx = cx.with_batch(Batch::packed(&indices(device, &[4], &OFFSETS)));
            let qkv = [&operand(2, 0)?, &operand(1, 1)?, &operand(1, 2)?];
            let (output, saved) = module.forward(&cx, qkv, &AttentionInputs::default())?;
            let gradients = module.backward(&cx, saved, &tokens(device, &[2 * channels], dtype, 3, bad)?)?;
            Ok(vec![output, gradients.query, gradients.key, gradients.value])
        })
    };
    let with_nan = run(Some(f32::NAN))?;
    assert!(with_nan.iter().all(|result| l2_norm(result).is_nan()));
    assert_identical(&other_documents(&with_nan)?, &other_documents(&run(None)?)?);
    Ok(())
}

/// The bad values change the scales that documents share, so the others' results can only be expected to be finite.
pub fn check_layer(device: &Device, recipe: Option<Recipe>, bad: f32) -> Result<()> {
    let builder = TransformerLayer::builder(64, 32, 1).rope(Rope::new(1e4)).mask_type(MaskType::PaddingCausal);
    let layer = builder.build(Scope::new(device, 0).with_dtype(DType::BF16))?;
    let [input, gradient] = [0, 1].map(|seed| tokens(device, &[64], DType::BF16, seed, Some(bad)));
    let results = Autocast::new(device, recipe)?.step(&layer, |cx| {
        forward_backward(&cx.with_batch(Batch::packed(&indices(device, &[4], &OFFSETS))), &layer, &input?, &gradient?)
    })?;
    assert!(results.iter().all(|result| l2_norm(result).is_nan()));
    assert!(other_documents(&results)?.iter().all(|result| l2_norm(result).is_finite()), "{recipe:?}");
    Ok(())
}

#[test]
fn nan_and_infinity_stay_in_their_document() {
    for device in every_cpu() {
        check_attention(&device, DType::F32, 36).unwrap();
        check_attention(&device, DType::BF16, 64).unwrap();
        for recipe in every_recipe() {
            check_layer(&device, recipe, f32::NAN).unwrap();
            check_layer(&device, recipe, f32::INFINITY).unwrap();
        }
    }
}
