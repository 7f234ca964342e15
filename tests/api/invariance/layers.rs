//! Single linears and attention, in sizes that cross the kernels' tiles.

use std::ops::Range;

use ottava::modules::{LinearCrossEntropy, Scoring, Softmax, Window};

use super::*;

/// Asserts that each of `parts` of the rows of `input` gives on its own what it gives among all of them.
#[track_caller]
pub fn assert_rows_are_invariant(cx: &Context, layer: &impl Layer, input: &Tensor, parts: &[Range<usize>], case: &str) {
    let rows_of = |tensor, rows: &Range<usize>| ops::narrow(tensor, 0, rows.clone()).unwrap();
    let together = layer.forward(cx, input).unwrap().0;
    for rows in parts {
        let alone = layer.forward(cx, &rows_of(input, rows)).unwrap().0;
        assert!(have_same_bits(&alone, &rows_of(&together, rows)), "rows {rows:?} differ in {case}");
    }
}

#[test]
fn a_linear_gives_a_row_the_same_bits_among_any_number() -> Result<()> {
    for device in every_cpu() {
        for seed in 0..60 {
            let rng = &mut Rng::with_seed(seed);
            // Some end within a block of k or a vector, and the last takes the larger blocks of AVX-512.
            let in_features = pick(rng, &[1, 7, 64, 258, 515, 576, 2054]);
            let out_features = pick(rng, &[1, 16, 37, 70]);
            let dtype = random_dtype(rng);
            let recipe = if rng.bool() { pick(rng, &every_recipe()) } else { None };
            let compression = random_compression(rng);

            let linear = Linear::builder(in_features, out_features).build(Scope::new(&device, 0).with_dtype(dtype))?;
            perturb_parameters(&linear, 0.3);
            if let Some(compression) = compression {
                linear.weight().compress(compression)?;
            }
            let input = ops::cast(&random(&device, &[21, in_features], seed), dtype)?;
            let case = format!("case {seed} on {:?}", device.instruction_set());
            let parts = [0..0, 20..21, 3..5, 7..12, 1..9, 2..11];
            assert_rows_are_invariant(&invariant(&device, recipe), &linear, &input, &parts, &case);
        }
    }
    Ok(())
}

#[test]
fn a_tiny_or_huge_token_changes_no_other_in_any_recipe() -> Result<()> {
    for device in every_cpu() {
        let linear = linear(&device, 160, 24);
        let magnitudes = tensor(&device, &[4, 1], &[1.0, 1e-38, 1e30, 0.0]);
        let input = ops::multiply(&random(&device, &[4, 160], 0), &magnitudes)?;
        for recipe in every_recipe() {
            let cx = invariant(&device, recipe);
            assert_rows_are_invariant(&cx, &linear, &input, &[0..1, 1..2, 2..4], &format!("{recipe:?}"));
        }
    }
    Ok(())
}

#[test]
fn experts_do_so_under_sigmoid_and_group_limited_routing() -> Result<()> {
    for device in every_cpu() {
        for (dtype, recipe) in [(DType::F32, None), (DType::BF16, Some(delayed()))] {
            let experts = Experts::new(8, 3).scoring(Scoring::Sigmoid).selection_bias(true).group_limit(4, 2);
            let moe = Moe::builder(40, 24, experts).build(Scope::new(&device, 0).with_dtype(dtype))?;
            perturb_parameters(&moe, 0.3);
            let input = ops::cast(&random(&device, &[70, 40], 0), dtype)?;
            let cx = invariant(&device, recipe);
            assert_rows_are_invariant(&cx, &moe, &input, &[69..70, 3..8, 11..40], &format!("{dtype}"));
        }
    }
    Ok(())
}

#[test]
fn a_tokens_loss_does_not_depend_on_its_chunk() -> Result<()> {
    let device = cpu();
    let head = linear(&device, 300, 50);
    let hidden_states = random(&device, &[23, 300], 0);
    let targets: Vec<_> = (0..23).map(|row| 2 * row).collect();
    let losses = [1, 1000, 1 << 20].map(|bytes| {
        let criterion = LinearCrossEntropy::new(CrossEntropy::new()).chunk_bytes(bytes);
        criterion.loss(&invariant(&device, None), &head, &hidden_states, &targets).unwrap()
    });
    assert!(losses.iter().all(|loss| have_same_bits(loss, &losses[0])));
    Ok(())
}

/// Causal attention over one sequence.
#[derive(Clone, Debug)]
pub struct AttentionCase {
    pub dtype: DType,
    pub heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
    pub window: Option<usize>,
    pub has_sinks: bool,
    pub has_alibi: bool,
    pub soft_cap: Option<f32>,
    /// The tokens that each call adds to a cache. Their sum is the sequence's length.
    pub chunks: Vec<usize>,
}

impl AttentionCase {
    /// Asserts that the sequence gives the same bits alone, in chunks, packed after another, and padded on both sides.
    pub fn assert_invariant(&self, device: &Device) -> Result<()> {
        let cx = invariant(device, None);
        let length = self.chunks.iter().sum();
        let (before, after) = (5, 3);
        let total = before + length + after;
        let sequence = before..before + length;
        let shapes = [[total, self.heads, self.key_dim], [total, 1, self.key_dim], [total, 1, self.value_dim]];
        let mut qkv = Vec::new();
        for (seed, shape) in (0..).zip(shapes) {
            qkv.push(ops::cast(&scaled(&random(device, &shape, seed), 2.0), self.dtype)?);
        }
        let attend = |module: &DotProductAttention, cx: &Context, rows: Range<usize>, inputs: &AttentionInputs| {
            let [query, key, value] = [0, 1, 2].map(|index| {
                let part = ops::narrow(&qkv[index], 0, rows.clone()).unwrap();
                let batch_axis: &[usize] = if cx.batch().layout() == Layout::Packed { &[] } else { &[1] };
                part.reshape(&[&[rows.len()], batch_axis, &part.shape()[1..]].concat()).unwrap()
            });
            module.forward(cx, [&query, &key, &value], inputs).map(|(output, _)| output)
        };
        let causal = self.build(device, MaskType::Causal)?;
        let alone = attend(&causal, &cx, sequence.clone(), &AttentionInputs::default())?;

        let mut cache = KvCache::new(length)?;
        cache.add(0)?;
        let mut chunks = Vec::new();
        for &count in &self.chunks {
            let start = before + cache.length(0)?;
            chunks.push(
                cache.extend(&cx, &[(0, count)], |cx, inputs| attend(&causal, cx, start..start + count, inputs))?,
            );
        }
        assert!(have_same_bits(&ops::concatenate(&chunks, 0)?, &alone), "chunks differ in {self:?}");

        let cu_seqlens = indices(device, &[4], &[0, before, sequence.end, total].map(|offset| offset as i32));
        let packed =
            attend(&causal, &cx.with_batch(Batch::packed(&cu_seqlens)), 0..total, &AttentionInputs::default())?;
        assert!(have_same_bits(&ops::narrow(&packed, 0, sequence.clone())?, &alone), "packing differs in {self:?}");

        let is_padding: Vec<_> = (0..total).map(|token| u8::from(!sequence.contains(&token))).collect();
        let mask = Tensor::from_bytes(device, &[1, 1, 1, total], DType::Bool, &is_padding)?;
        let masking = self.build(device, MaskType::PaddingCausal)?;
        let padded = attend(&masking, &cx, 0..total, &AttentionInputs::default().mask(&mask))?;
        assert!(have_same_bits(&ops::narrow(&padded, 0, sequence)?, &alone), "padding differs in {self:?}");
        Ok(())
    }

    fn build(&self, device: &Device, mask_type: MaskType) -> Result<DotProductAttention> {
        let builder = DotProductAttention::builder(self.heads, self.key_dim)
            .gqa_groups(1)
            .mask_type(mask_type)
            .window(Window { behind: self.window, ahead: None })
            .softmax(if self.has_sinks { Softmax::Learnable } else { Softmax::default() })
            .alibi(self.has_alibi);
        let builder = if let Some(cap) = self.soft_cap { builder.soft_cap(cap) } else { builder };
        let attention = builder.build(Scope::new(device, 0).with_dtype(self.dtype))?;
        perturb_parameters(&attention, 2.0);
        Ok(attention)
    }
}

#[test]
fn attention_gives_the_same_bits_alone_in_chunks_packed_and_padded() -> Result<()> {
    for device in every_cpu() {
        for seed in 0..16 {
            let rng = &mut Rng::with_seed(seed);
            let case = AttentionCase {
                dtype: pick(rng, &[DType::F32, DType::F32, DType::BF16]),
                heads: rng.usize(1..3),
                key_dim: pick(rng, &[8, 19]),
                value_dim: pick(rng, &[8, 21]),
                window: pick(rng, &[None, Some(0), Some(30), Some(110)]),
                has_sinks: rng.bool(),
                has_alibi: rng.bool(),
                soft_cap: rng.bool().then_some(1.5),
                chunks: vec![1, rng.usize(90..200), 1, 1, rng.usize(300..400), 1, rng.usize(2..70), 1],
            };
            case.assert_invariant(&device)?;
        }
    }
    Ok(())
}
