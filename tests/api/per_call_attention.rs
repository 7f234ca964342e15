//! The options that `AttentionInputs` sets for one call: mask types, windows, ALiBi and tables of RoPE's angles.

use ottava::modules::{DotProductAttentionBuilder, MultiheadAttentionBuilder, QkNorm, TransformerLayerBuilder, Window};
use ottava::ops::RopeAngles;

use crate::common::*;

const HIDDEN_SIZE: usize = 8;
const HEADS: usize = 4;
const TOKENS: usize = 9;
const ENCODER_TOKENS: usize = 12;
const WINDOW: Window = Window { behind: Some(3), ahead: Some(1) };
const ROPE_BASE: f64 = 100.0;
const EVERY_RECOMPUTE: [Recompute; 3] = [Recompute::Nothing, Recompute::Attention, Recompute::Layer];

fn inputs() -> AttentionInputs {
    AttentionInputs::default()
}

/// Its heads have 8 channels.
fn layer() -> TransformerLayerBuilder {
    TransformerLayer::builder(HIDDEN_SIZE, 16, HEADS).kv_channels(8).gqa_groups(2).init(Init::Normal(0.4))
}

/// A mask for two samples, of which the second ends in two padding tokens.
fn padding(device: &Device, tokens: usize) -> Tensor {
    let is_padding: Vec<_> = (0..2 * tokens).map(|index| index >= 2 * tokens - 2).collect();
    Tensor::from_slice(device, &[2, 1, 1, tokens], &is_padding).unwrap()
}

/// The output and the gradients of the query, the key and the value.
fn attention_passes(
    builder: DotProductAttentionBuilder,
    [query, key, value]: &[Tensor; 3],
    inputs: &AttentionInputs,
) -> Result<Vec<Tensor>> {
    let device = query.device();
    let module = builder.build(Scope::new(device, 0).with_dtype(query.dtype()))?;
    Autocast::new(device, None)?.step(&module, |cx| {
        let (output, saved) = module.forward(cx, [query, key, value], inputs)?;
        let found = module.backward(cx, saved, &ops::cast(&random(device, output.shape(), 3), query.dtype())?)?;
        Ok(vec![output, found.query, found.key, found.value])
    })
}

/// The output, the parameters' gradients and the inputs' gradients. That of any attention bias comes last.
fn layer_passes(device: &Device, builder: TransformerLayerBuilder, inputs: &AttentionInputs) -> Result<Vec<Tensor>> {
    let layer = builder.build(Scope::new(device, 0))?;
    let shape = [TOKENS, 2, HIDDEN_SIZE];
    let (output, found) = Autocast::new(device, None)?.step(&layer, |cx| {
        let (outputs, saved) = layer.forward_with(cx, &random(device, &shape, 0), inputs)?;
        Ok((outputs.output, layer.backward_with(cx, saved, OutputGradients::new(&random(device, &shape, 1)))?))
    })?;
    let results = [output].into_iter().chain(gradients(&layer)).chain([found.input]);
    Ok(results.chain(found.encoder_output).chain(found.attention_bias).collect())
}

#[test]
fn each_option_gives_the_bits_of_a_module_that_was_built_with_it() -> Result<()> {
    let device = &cpu();
    let qkv = [(TOKENS, 0), (ENCODER_TOKENS, 1), (ENCODER_TOKENS, 2)]
        .map(|(tokens, seed)| random(device, &[tokens, 2, HEADS, 8], seed));
    let attention = DotProductAttention::builder(HEADS, 8).attention_dropout(0.2);
    for mask_type in [
        MaskType::NoMask,
        MaskType::Causal,
        MaskType::CausalBottomRight,
        MaskType::Padding,
        MaskType::PaddingCausal,
        MaskType::PaddingCausalBottomRight,
        MaskType::Arbitrary,
    ] {
        // Each call overrides a module that has the opposite settings.
        let other_type = if mask_type == MaskType::Causal { MaskType::Padding } else { MaskType::Causal };
        for (window, other_window, alibi) in [(WINDOW, Window::default(), true), (Window::default(), WINDOW, false)] {
            let overrides = inputs().mask_type(mask_type).window(window).alibi(alibi);

            let mask = padding(device, ENCODER_TOKENS);
            let built = attention.clone().mask_type(mask_type).window(window).alibi(alibi);
            let other = attention.clone().mask_type(other_type).window(other_window).alibi(!alibi);
            let expected = attention_passes(built, &qkv, &inputs().mask(&mask))?;
            assert_identical(&attention_passes(other, &qkv, &overrides.clone().mask(&mask))?, &expected);

            let mask = padding(device, TOKENS);
            let built = layer().mask_type(mask_type).window(window).alibi(alibi);
            let expected = layer_passes(device, built, &inputs().mask(&mask))?;
            for recompute in EVERY_RECOMPUTE {
                let other = layer().mask_type(other_type).window(other_window).alibi(!alibi).recompute(recompute);
                assert_identical(&layer_passes(device, other, &overrides.clone().mask(&mask))?, &expected);
            }
        }
    }
    Ok(())
}

#[test]
fn the_default_slopes_follow_the_global_head_and_last_for_one_call() -> Result<()> {
    on_ranks(2, TensorParallel, |device, parallel| {
        let cx = Context::inference(device, None)?;
        let builder = DotProductAttention::builder(HEADS, 8).parallel(parallel.clone());
        let plain = builder.clone().build(Scope::new(device, 0))?;
        let with_alibi = builder.alibi(true).build(Scope::new(device, 0))?;
        let states = random(device, &[TOKENS, 2, HEADS / 2, 8], 0);
        let run = |module: &DotProductAttention, inputs| [module.forward(&cx, [&states; 3], &inputs).unwrap().0];

        let slopes = [[0.25, 0.0625], [0.015625, 0.00390625]][parallel.group().rank()];
        let expected = run(&with_alibi, inputs());
        assert_identical(&run(&plain, inputs().alibi_slopes(&tensor(device, &[2], &slopes))), &expected);
        for _ in 0..2 {
            assert_identical(&run(&plain, inputs().alibi(true)), &expected);
            assert_identical(&run(&plain, inputs()), &run(&with_alibi, inputs().alibi(false)));
        }
        Ok(())
    })
    .map(drop)
}

/// Attention that is not causal, with a window, slopes of any sign, and unequal numbers of queries and keys.
#[derive(Clone, Copy, Debug)]
pub struct DiagonalCase {
    queries: usize,
    keys: usize,
    is_bottom_right: bool,
    window: Window,
}

impl DiagonalCase {
    const SLOPES: [f32; 3] = [-1.5, 0.0, 0.3];

    pub fn all() -> Vec<Self> {
        let windowed = Window { behind: Some(20), ahead: Some(9) };
        let mut cases = Vec::new();
        for (queries, keys) in [(37, 140), (140, 37)] {
            for (is_bottom_right, window) in [(false, windowed), (false, Window::default()), (true, windowed)] {
                cases.push(Self { queries, keys, is_bottom_right, window });
            }
        }
        cases
    }

    fn run_with(self, device: &Device, dtype: DType, inputs: &AttentionInputs) -> Result<Vec<Tensor>> {
        let heads = Self::SLOPES.len();
        let qkv = [(self.queries, 0), (self.keys, 1), (self.keys, 2)]
            .map(|(tokens, seed)| ops::cast(&random(device, &[tokens, 1, heads, 64], seed), dtype).unwrap());
        attention_passes(DotProductAttention::builder(heads, 64).mask_type(MaskType::NoMask), &qkv, inputs)
    }

    pub fn run(self, device: &Device, dtype: DType) -> Result<Vec<Tensor>> {
        let inputs = inputs().window(self.window).bottom_right_diagonal(self.is_bottom_right);
        self.run_with(device, dtype, &inputs.alibi_slopes(&tensor(device, &[3], &Self::SLOPES)))
    }

    /// The same attention, with a mask for the window and a bias for ALiBi.
    fn run_spelled_out(self, device: &Device) -> Result<Vec<Tensor>> {
        let Self { queries, keys, window, .. } = self;
        let shift = if self.is_bottom_right { keys as i64 - queries as i64 } else { 0 };
        let distances = (0..queries * keys).map(|index| (index % keys) as i64 - (index / keys) as i64 - shift);
        let exceeds = |distance, limit: Option<usize>| limit.is_some_and(|limit| distance > limit as i64);
        let is_hidden = |distance: i64| exceeds(distance, window.ahead) || exceeds(-distance, window.behind);
        let mask: Vec<_> = distances.clone().map(is_hidden).collect();
        let bias_of = |slope: f32| distances.clone().map(move |distance| -slope * distance.abs() as f32);
        let bias: Vec<_> = Self::SLOPES.into_iter().flat_map(bias_of).collect();
        let inputs = inputs().mask(&Tensor::from_slice(device, &[queries, keys], &mask)?);
        self.run_with(device, DType::F32, &inputs.bias(&tensor(device, &[3, queries, keys], &bias)))
    }
}

#[test]
fn windows_and_slopes_measure_from_either_diagonal() -> Result<()> {
    for device in every_cpu() {
        for case in DiagonalCase::all() {
            assert_all_close(&case.run(&device, DType::F32)?, &case.run_spelled_out(&device)?, 1e-5, case);
        }
    }
    Ok(())
}

#[test]
fn a_causal_mask_type_decides_its_own_diagonal() -> Result<()> {
    let case = DiagonalCase::all()[0];
    for (mask_type, other_diagonal) in [(MaskType::Causal, true), (MaskType::CausalBottomRight, false)] {
        let causal = inputs().mask_type(mask_type);
        let expected = case.run_with(&cpu(), DType::F32, &causal)?;
        assert_identical(&case.run_with(&cpu(), DType::F32, &causal.bottom_right_diagonal(other_diagonal))?, &expected);
    }
    Ok(())
}

#[test]
fn cross_attention_takes_inputs_of_its_own() -> Result<()> {
    let device = &cpu();
    let encoder_output = random(device, &[ENCODER_TOKENS, 2, HIDDEN_SIZE], 2);
    let mask = padding(device, ENCODER_TOKENS);
    let built = layer().decoder(true).cross_mask_type(MaskType::Padding).cross_window(WINDOW).alibi(true);
    let expected = layer_passes(device, built, &inputs().encoder_output(&encoder_output).encoder_mask(&mask))?;

    let cross = inputs().mask_type(MaskType::Padding).window(WINDOW).alibi(true);
    for given in [
        inputs().encoder_output(&encoder_output).encoder_mask(&mask).cross_attention(cross.clone()),
        inputs().cross_attention(cross.mask(&mask).encoder_output(&encoder_output)),
    ] {
        for recompute in EVERY_RECOMPUTE {
            let decoder = layer().decoder(true).recompute(recompute);
            assert_identical(&layer_passes(device, decoder, &given.clone().alibi(true))?, &expected);
        }
    }
    Ok(())
}

#[test]
fn the_gradient_of_a_bias_includes_cross_attentions_share() -> Result<()> {
    let device = &cpu();
    let encoder_output = random(device, &[TOKENS, 2, HIDDEN_SIZE], 2);
    let bias = random(device, &[HEADS, TOKENS, TOKENS], 3);
    let direction = scaled(&random(device, bias.shape(), 4), 0.05);
    let grad_output = random(device, &[TOKENS, 2, HIDDEN_SIZE], 1);
    for is_shared in [true, false] {
        let run = |bias: &Tensor| {
            let own = if is_shared { inputs().bias(bias) } else { inputs() };
            let given = own.encoder_output(&encoder_output).cross_attention(inputs().bias(bias));
            layer_passes(device, layer().decoder(true).output_init(Init::Normal(0.1)), &given)
        };
        let loss = |sign| Ok::<_, Error>(dot(&run(&ops::add(&bias, &scaled(&direction, sign))?)?[0], &grad_output));
        let expected = (loss(1.0)? - loss(-1.0)?) / 2.0;
        let found = dot(run(&bias)?.last().unwrap(), &direction);
        assert!((found / expected - 1.0).abs() < 1e-2, "{found} against {expected}");
    }
    Ok(())
}

/// The table that stands for `Rope::new(ROPE_BASE)` on `width` channels.
fn rope_table(device: &Device, rows: usize, width: usize, is_interleaved: bool) -> Tensor {
    let angle = |index: usize| {
        let channel = index % width;
        let pair = if is_interleaved { channel / 2 } else { channel % (width / 2) };
        ((index / width) as f64 * ROPE_BASE.powf(-2.0 * pair as f64 / width as f64)) as f32
    };
    tensor(device, &[rows, width], &(0..rows * width).map(angle).collect::<Vec<_>>())
}

#[test]
fn a_table_of_ropes_own_angles_gives_its_results() -> Result<()> {
    let device = &cpu();
    let norm = QkNorm::new(Normalization::Rms);
    let encoder = inputs().encoder_output(&random(device, &[ENCODER_TOKENS, 2, HIDDEN_SIZE], 2));
    for (builder, given) in [
        (layer(), inputs()),
        (layer().fuse_qkv_params(true).recompute(Recompute::Layer), inputs()),
        (layer().qk_norm(norm).recompute(Recompute::Attention), inputs()),
        (layer().decoder(true), encoder),
    ] {
        for (width, is_interleaved) in [(8, false), (8, true), (4, false), (6, true)] {
            let rope = Rope::new(ROPE_BASE).fraction(width as f64 / 8.0).interleaved(is_interleaved);
            let angles = RopeAngles::new(&rope_table(device, TOKENS, width, is_interleaved));
            let with_angles = given.clone().rope_angles(angles.interleaved(is_interleaved));
            let found = layer_passes(device, builder.clone(), &with_angles)?;
            assert_all_close(&found, &layer_passes(device, builder.clone().rope(rope), &given)?, 1e-5, rope);
        }
    }
    Ok(())
}

#[test]
fn a_kv_cache_follows_the_options_of_each_call() -> Result<()> {
    let device = &cpu();
    let cx = Context::inference(device, None)?;
    let layer = layer().mask_type(MaskType::NoMask).build(Scope::new(device, 0))?;
    let angles = RopeAngles::new(&scaled(&random(device, &[TOKENS, 6], 1), 3.0));
    let slopes = random(device, &[HEADS], 2);
    let with_options = |inputs: &AttentionInputs| {
        inputs.clone().mask_type(MaskType::Causal).window(WINDOW).alibi_slopes(&slopes).rope_angles(angles.clone())
    };
    let input = random(device, &[TOKENS, HIDDEN_SIZE], 0);
    let packed = cx.with_batch(Batch::packed(&indices(device, &[2], &[0, TOKENS as i32])));
    let expected = layer.forward_with(&packed, &input, &with_options(&inputs()))?.0.output;

    let mut cache = KvCache::new(100)?;
    cache.add(0)?;
    let mut extend = |input: Tensor, options: &dyn Fn(&AttentionInputs) -> AttentionInputs| {
        cache.extend(&cx, &[(0, input.shape()[0])], |cx, inputs| layer.forward_with(cx, &input, &options(inputs)))
    };
    for rows in [0..5, 5..6, 6..TOKENS] {
        let (outputs, _) = extend(ops::narrow(&input, 0, rows.clone())?, &with_options)?;
        assert_close(&outputs.output, &ops::narrow(&expected, 0, rows)?, 1e-5);
    }
    let token = ops::narrow(&input, 0, 0..1)?;
    assert_refused(extend(token.clone(), &with_options), &["position 9", "0..9"]);
    assert_refused(extend(token, &|inputs| inputs.clone().mask_type(MaskType::Padding)), &["needs causal"]);
    Ok(())
}

/// Where the six tokens of an [`AnglesCase`] lie.
#[derive(Clone, Copy, Debug)]
enum Places {
    SequenceFirst,
    BatchFirst,
    Documents,
    Explicit,
}

/// Two query heads and one key/value head that see their whole sequence, rotated by tables of unrelated angles.
#[derive(Clone, Copy, Debug)]
pub struct AnglesCase {
    places: Places,
    width: usize,
    is_interleaved: bool,
    has_key_table: bool,
}

impl AnglesCase {
    const HEAD_DIM: usize = 43;
    const TOKENS: usize = 6;
    const ROWS: usize = 5;

    pub fn all() -> Vec<Self> {
        let mut cases = Vec::new();
        for (places, width, has_key_table) in [
            (Places::SequenceFirst, 38, false),
            (Places::BatchFirst, 32, true),
            (Places::Documents, 2, false),
            (Places::Explicit, 42, true),
        ] {
            cases.extend([false, true].map(|is_interleaved| Self { places, width, is_interleaved, has_key_table }));
        }
        cases
    }

    /// Each token's sequence and position.
    fn sequences_and_positions(self) -> [[usize; Self::TOKENS]; 2] {
        match self.places {
            Places::SequenceFirst => [[0, 1, 0, 1, 0, 1], [0, 0, 1, 1, 2, 2]],
            Places::BatchFirst => [[0, 0, 0, 1, 1, 1], [0, 1, 2, 0, 1, 2]],
            Places::Documents => [[0, 1, 1, 1, 1, 1], [0, 0, 1, 2, 3, 4]],
            Places::Explicit => [[0, 0, 0, 1, 1, 1], [4, 0, 2, 3, 3, 1]],
        }
    }

    /// That of the queries and that of the keys. The angles reach those of a long sequence.
    fn tables(self, device: &Device) -> [Tensor; 2] {
        let table = |width, seed| scaled(&random(device, &[Self::ROWS, width], seed), 1e5);
        let queries = table(self.width, 2);
        [queries.clone(), if self.has_key_table { table(self.width - 4, 3) } else { queries }]
    }

    fn builder() -> MultiheadAttentionBuilder {
        let builder = MultiheadAttention::builder(HIDDEN_SIZE, 2).gqa_groups(1).kv_channels(Self::HEAD_DIM);
        builder.mask_type(MaskType::NoMask).attention_dropout(0.0).bias(false).init(Init::Normal(0.6))
    }

    /// The output and the input's gradient, as `[tokens, hidden size]`.
    pub fn run(self, device: &Device, dtype: DType) -> Result<Vec<Tensor>> {
        let positions = self.sequences_and_positions()[1].map(|position| position as i32);
        let batch_first = Batch::new(Layout::BatchFirst);
        let (batch, shape) = match self.places {
            Places::SequenceFirst => (Batch::default(), vec![3, 2, HIDDEN_SIZE]),
            Places::BatchFirst => (batch_first, vec![2, 3, HIDDEN_SIZE]),
            Places::Documents => (Batch::packed(&indices(device, &[3], &[0, 1, 6])), vec![6, HIDDEN_SIZE]),
            Places::Explicit => (batch_first.positions(&indices(device, &[2, 3], &positions)), vec![2, 3, HIDDEN_SIZE]),
        };
        let [queries, keys] = self.tables(device);
        let inputs = inputs().rope_angles(RopeAngles::new(&queries).keys(&keys).interleaved(self.is_interleaved));
        let module = Self::builder().build(Scope::new(device, 0).with_dtype(dtype))?;
        let rows = |seed| ops::cast(&random(device, &shape, seed), dtype);
        Autocast::new(device, None)?.step(&module, |cx| {
            let cx = cx.with_batch(batch);
            let (outputs, saved) = module.forward_with(&cx, &rows(0)?, &inputs, None)?;
            let found = module.backward_with(&cx, saved, OutputGradients::new(&rows(1)?))?;
            [outputs.output, found.input].iter().map(|rows| rows.reshape(&[Self::TOKENS, HIDDEN_SIZE])).collect()
        })
    }

    /// `x cos(a) + rotate_half(x) sin(a)` on the leading channels of `head`.
    fn rotate(self, head: &[f64], table: &[f64], position: usize) -> Vec<f64> {
        let width = table.len() / Self::ROWS;
        let mut rotated = head.to_vec();
        for (channel, angle) in table[position * width..][..width].iter().enumerate() {
            let partner = if self.is_interleaved { channel ^ 1 } else { (channel + width / 2) % width };
            let sign = if channel < partner { -1.0 } else { 1.0 };
            rotated[channel] = head[channel] * angle.cos() + sign * head[partner] * angle.sin();
        }
        rotated
    }

    /// The module's output in f64. `weights` are those of the queries, the keys, the values and the output.
    fn reference(self, input: &[f64], weights: &[Vec<f64>], [query_table, key_table]: &[Vec<f64>; 2]) -> Vec<f64> {
        let [sequences, positions] = self.sequences_and_positions();
        let project = |row: &[f64], weight: &[f64]| -> Vec<_> {
            weight.chunks(row.len()).map(|weights| dot_f64(row, weights)).collect()
        };
        let [queries, keys, values] =
            [0, 1, 2].map(|part| input.chunks(HIDDEN_SIZE).map(|row| project(row, &weights[part])).collect::<Vec<_>>());
        let mut output = Vec::new();
        for token in 0..Self::TOKENS {
            let mut context = Vec::new();
            for query in queries[token].chunks(Self::HEAD_DIM) {
                let query = self.rotate(query, query_table, positions[token]);
                let weight_of = |other: usize| {
                    let score = dot_f64(&query, &self.rotate(&keys[other], key_table, positions[other]));
                    if sequences[other] == sequences[token] {
                        (score / (Self::HEAD_DIM as f64).sqrt()).exp()
                    } else {
                        0.0
                    }
                };
                let shares: Vec<_> = (0..Self::TOKENS).map(weight_of).collect();
                let mean = |channel: usize| {
                    let column: Vec<_> = values.iter().map(|value| value[channel]).collect();
                    dot_f64(&shares, &column) / shares.iter().sum::<f64>()
                };
                context.extend((0..Self::HEAD_DIM).map(mean));
            }
            output.extend(project(&context, &weights[3]));
        }
        output
    }

    /// What [`Self::run`] should give. The gradient comes from central differences, so it assumes no backward formula.
    fn expected(self, device: &Device) -> Result<Vec<Tensor>> {
        const STEP: f64 = 1e-5;
        let widen = |tensor: &Tensor| values(tensor).into_iter().map(f64::from).collect::<Vec<_>>();
        let shape = [Self::TOKENS, HIDDEN_SIZE];
        let weights: Vec<_> = weights(&Self::builder().build(Scope::new(device, 0))?).iter().map(widen).collect();
        let tables = self.tables(device).each_ref().map(widen);
        let [input, grad_output] = [0, 1].map(|seed| widen(&random(device, &shape, seed)));
        let loss = |index: usize, step: f64| {
            let mut moved = input.clone();
            moved[index] += step;
            dot_f64(&self.reference(&moved, &weights, &tables), &grad_output)
        };
        let gradient = (0..input.len()).map(|index| (loss(index, STEP) - loss(index, -STEP)) / (2.0 * STEP)).collect();
        let narrow = |wide: Vec<f64>| tensor(device, &shape, &wide.iter().map(|&x| x as f32).collect::<Vec<_>>());
        Ok(vec![narrow(self.reference(&input, &weights, &tables)), narrow(gradient)])
    }
}

fn dot_f64(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

#[test]
fn any_angles_match_a_float64_reference_in_both_passes() -> Result<()> {
    for case in AnglesCase::all() {
        let expected = case.expected(&cpu())?;
        for device in every_cpu() {
            assert_all_close(&case.run(&device, DType::F32)?, &expected, 2e-6, case);
        }
    }
    Ok(())
}

/// Batches of three packed tokens that need a row which a table of two lacks, each with the position at fault.
pub fn batches_past_two_rows(device: &Device) -> [(Batch, i32); 4] {
    let document = Batch::packed(&indices(device, &[2], &[0, 3]));
    let explicit = |position| (document.clone().positions(&indices(device, &[3], &[0, position, 1])), position);
    [(document.clone(), 2), explicit(2), explicit(-1), explicit(i32::MAX)]
}

/// The output's values for three tokens and a table of two rows.
pub fn rotate_by_two_rows(device: &Device, batch: Batch) -> Result<Vec<f32>> {
    let cx = Context::inference(device, None)?.with_batch(batch);
    let module = AnglesCase::builder().build(Scope::new(device, 0))?;
    let inputs = inputs().rope_angles(RopeAngles::new(&random(device, &[2, 8], 0)));
    module.forward_with(&cx, &random(device, &[3, HIDDEN_SIZE], 1), &inputs, None)?.0.output.to_f32()
}

#[test]
fn a_position_without_a_row_is_refused() {
    let device = &cpu();
    for (batch, position) in batches_past_two_rows(device) {
        assert_refused(rotate_by_two_rows(device, batch), &[&format!("position {position},"), "0..2"]);
    }
}

#[test]
fn bad_options_are_refused() -> Result<()> {
    let device = &cpu();
    let refuse =
        |builder, given: AttentionInputs, words| assert_refused(layer_passes(device, builder, &given), &[words]);
    let in_bf16 = |tensor: &Tensor| ops::cast(tensor, DType::BF16).unwrap();

    let slopes = random(device, &[HEADS], 0);
    refuse(layer(), inputs().mask_type(MaskType::Padding), "needs a mask");
    refuse(layer(), inputs().alibi_slopes(&random(device, &[HEADS + 1], 0)), "ALiBi slopes");
    refuse(layer(), inputs().alibi_slopes(&in_bf16(&slopes)), "ALiBi slopes");
    refuse(layer(), inputs().alibi_slopes(&slopes).alibi(false), "turned off");

    let decoder = || layer().decoder(true);
    let encoder = inputs().encoder_output(&random(device, &[TOKENS, 2, HIDDEN_SIZE], 0));
    let cross = |cross_inputs| encoder.clone().cross_attention(cross_inputs);
    let mask = padding(device, TOKENS);
    let bias = |seed| random(device, &[TOKENS, TOKENS], seed);
    refuse(layer(), inputs().cross_attention(inputs()), "only a decoder layer");
    refuse(decoder(), cross(inputs().cross_attention(inputs())), "only a decoder layer");
    refuse(decoder(), cross(inputs().mask(&mask)).encoder_mask(&mask), "mask is set both");
    refuse(decoder(), cross(encoder.clone()), "encoder output is set both");
    refuse(decoder(), cross(inputs().bias(&bias(0))).bias(&bias(1)), "different biases");

    let table = random(device, &[TOKENS, 8], 0);
    let angles = |table: &Tensor| inputs().rope_angles(RopeAngles::new(table));
    let short = random(device, &[TOKENS - 1, 8], 0);
    refuse(layer(), angles(&short), "8 positions, but the sequence has 9");
    refuse(layer(), inputs().rope_angles(RopeAngles::new(&table).keys(&short)), "8 positions");
    refuse(layer(), angles(&random(device, &[TOKENS, 7], 0)), "7 channels");
    refuse(layer(), angles(&random(device, &[TOKENS, 10], 0)), "10 channels");
    refuse(layer(), angles(&table.reshape(&[TOKENS, 1, 1, 8])?), "[positions, channels]");
    refuse(layer(), angles(&in_bf16(&table)), "table of angles");
    refuse(layer().rope(Rope::new(ROPE_BASE)), angles(&table), "a rope of its own");
    refuse(decoder(), cross(angles(&table)), "not cross-attention");
    let qkv = [0, 1, 2].map(|seed| random(device, &[TOKENS, 2, HEADS, 8], seed));
    assert_refused(
        attention_passes(DotProductAttention::builder(HEADS, 8), &qkv, &angles(&table)),
        &["no rope angles"],
    );
    Ok(())
}
