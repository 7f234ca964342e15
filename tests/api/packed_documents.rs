//! What is not finite in one packed document stays there.

use crate::common::*;

/// A kernel's tiles of the first and the last document overlap the second, which holds the bad values.
const OFFSETS: [i32; 4] = [0, 133, 138, 170];
const TOKENS: usize = OFFSETS[3] as usize;
const SPOILT: std::ops::Range<usize> = OFFSETS[1] as usize..OFFSETS[2] as usize;

/// Random rows. Those of the second document are `bad`, if there is such a value.
fn tokens(device: &Device, row: &[usize], dtype: DType, seed: u64, bad: Option<f32>) -> Result<Tensor> {
    let shape = [&[TOKENS], row].concat();
    let mut all = values(&random(&cpu(), &shape, seed));
    let width = all.len() / TOKENS;
    if let Some(bad) = bad {
        all[SPOILT.start * width..SPOILT.end * width].fill(bad);
    }
    Tensor::from_f32(device, &shape, dtype, &all)
}

fn other_documents(results: &[Tensor]) -> Result<Vec<Tensor>> {
    let pieces =
        results.iter().flat_map(|all| [ops::narrow(all, 0, 0..SPOILT.start), ops::narrow(all, 0, SPOILT.end..TOKENS)]);
    pieces.collect()
}

pub fn check_attention(device: &Device, dtype: DType, channels: usize) -> Result<()> {
    let builder = DotProductAttention::builder(2, channels).gqa_groups(1).mask_type(MaskType::Padding);
    let module = builder.attention_dropout(0.0).build(Scope::new(device, 0).with_dtype(dtype))?;
    let run = |bad| {
        let side = |heads, seed| tokens(device, &[heads, channels], dtype, seed, bad);
        Autocast::new(device, None)?.step(&module, |cx| {
            let cx = cx.with_batch(Batch::packed(&indices(device, &[4], &OFFSETS)));
            let parts = [&side(2, 0)?, &side(1, 1)?, &side(1, 2)?];
            let (output, saved) = module.forward(&cx, parts, &AttentionInputs::default())?;
            let gradients = module.backward(&cx, saved, &tokens(device, &[2 * channels], dtype, 3, bad)?)?;
            Ok(vec![output, gradients.query, gradients.key, gradients.value])
        })
    };
    let spoilt = run(Some(f32::NAN))?;
    assert!(spoilt.iter().all(|result| l2_norm(result).is_nan()));
    assert_identical(&other_documents(&spoilt)?, &other_documents(&run(None)?)?);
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
