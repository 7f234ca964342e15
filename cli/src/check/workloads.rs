//! Small workloads that together reach every kernel and every module.
//!
//! Their odd sizes are chosen to span several tiles and to leave the last one partly filled.

use ottava::comm::{ContextExchange, MeshOptions, Reduction, Transport};
use ottava::fp8::{self, Health, Role};
use ottava::modules::{QkNorm, Scoring, Softmax};
use ottava::ops::RopeAngles;
use ottava::optim::MomentType;
use ottava::prelude::*;
use ottava::{Error, Result, limits};

/// The largest k of any GEMM in [`gemm`]. The other FP8 workloads have far wider tolerances, or no GEMM.
pub const MAX_FP8_GEMM_K: usize = 272;
const ROPE_BASE: f64 = 1e4;

/// Returns the tensors that must agree between two devices.
pub type Workload = fn(&Setup<'_>) -> Result<Vec<Tensor>>;

/// Where one rank runs a workload, and in which precision.
pub struct Setup<'a> {
    pub device: &'a Device,
    pub parallel: &'a Parallel,
    pub seed: u64,
    pub dtype: DType,
    pub recipe: Option<Recipe>,
}

impl Setup<'_> {
    fn scope(&self) -> Scope {
        Scope::new(self.device, self.seed).with_dtype(self.dtype)
    }

    /// Standard normal values. They depend only on the seed and `name`, so they are the same on every device.
    pub fn random(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        self.scope().parameter(name, shape, Init::Normal(1.0), Placement::default())?.value()
    }

    /// Returns the results of two steps, and then the parameters' gradients. Under delayed scaling, only the second
    /// step uses scales from an amax history.
    fn run_two_steps(
        &self,
        model: &impl Module,
        step: impl Fn(&Context) -> Result<Vec<Tensor>>,
    ) -> Result<Vec<Tensor>> {
        let autocast = Autocast::new(self.device, self.recipe)?;
        let mut results = autocast.step(model, &step)?;
        results.extend(autocast.step(model, &step)?);
        for parameter in model.parameters() {
            results.extend(parameter.gradient()?);
        }
        Ok(results)
    }

    /// Runs two steps of a forward and a backward pass, each of which gives the input's gradient and the output.
    fn train(&self, layer: &impl Layer, input: &Tensor) -> Result<Vec<Tensor>> {
        self.run_two_steps(layer, |cx| {
            let (output, saved) = layer.forward(cx, input)?;
            let grad_input = layer.backward(cx, saved, &self.random("gradient", output.shape())?)?;
            Ok(vec![grad_input, output])
        })
    }
}

pub fn cast(setup: &Setup<'_>) -> Result<Vec<Tensor>> {
    let mut results = Vec::new();
    let Some(recipe) = setup.recipe else { return Ok(results) };
    // The kernels for 16 bits need aligned rows.
    let columns = if setup.dtype == DType::F32 { 259 } else { 264 };
    for role in [Role::Weight, Role::Gradient] {
        let operand = Quantizer::standalone(recipe, role)?.quantize(&setup.random("x", &[161, columns])?)?;
        let Some(quantized) = operand.quantized() else { continue };
        for copy in [quantized.rowwise(), quantized.columnwise()].into_iter().flatten() {
            results.push(fp8::dequantize(copy, DType::F32)?);
        }
    }
    Ok(results)
}

pub fn gemm(setup: &Setup<'_>) -> Result<Vec<Tensor>> {
    let mut results = Vec::new();
    for (m, n, k) in [(150, 144, MAX_FP8_GEMM_K), (131, 33, 67), (3, 20, 261)] {
        let linear = Linear::builder(k, n).build(setup.scope())?;
        results.extend(setup.train(&linear, &setup.random("x", &[m, k])?)?);
    }
    Ok(results)
}

/// In FP4, cuBLASLt takes none of [`gemm`]'s shapes. So this adds a linear without a bias, whose rows are aligned.
pub fn fp4_gemm(setup: &Setup<'_>) -> Result<Vec<Tensor>> {
    let aligned = Linear::builder(160, 96).bias(false).build(setup.scope())?;
    Ok([gemm(setup)?, setup.train(&aligned, &setup.random("x", &[64, 160])?)?].concat())
}

pub fn compressed_gemm(setup: &Setup<'_>) -> Result<Vec<Tensor>> {
    let mut results = Vec::new();
    let formats = [
        Compression::fp8,
        Compression::int8,
        Compression::int4,
        Compression::q4,
        Compression::nvfp4,
        Compression::mxfp4,
        Compression::mxfp8,
    ];
    for compression in formats {
        let linear = Linear::builder(272, 20).build(setup.scope())?;
        linear.weight().compress(compression())?;
        for rows in [3, 11] {
            results.extend(setup.train(&linear, &setup.random("x", &[rows, 272])?)?);
        }
    }
    Ok(results)
}

pub fn norm(setup: &Setup<'_>) -> Result<Vec<Tensor>> {
    let mut results = Vec::new();
    for (kind, rows, columns) in [
        (Normalization::Layer, 5, 4100),
        (Normalization::Rms, 530, 37),
        // In 16 bits, these two widths take the aligned kernels.
        (Normalization::Layer, 9, 776),
        (Normalization::Rms, 3, 4104),
    ] {
        let norm = Norm::builder(columns).normalization(kind).build(setup.scope())?;
        results.extend(setup.train(&norm, &setup.random("x", &[rows, columns])?)?);
    }
    Ok(results)
}

/// A norm that casts its output to FP8, at a width for each of its kernels.
pub fn norm_and_linear(setup: &Setup<'_>) -> Result<Vec<Tensor>> {
    let mut results = Vec::new();
    for width in [260, 776, 4104] {
        let module = LayerNormLinear::builder(width, 16).build(setup.scope())?;
        results.extend(setup.train(&module, &setup.random("x", &[3, width])?)?);
    }
    Ok(results)
}

pub fn activation(setup: &Setup<'_>) -> Result<Vec<Tensor>> {
    use Activation::*;
    let mut results = Vec::new();
    for activation in [
        Gelu,
        GeluErf,
        QGelu,
        Relu,
        SRelu,
        Silu,
        GeGlu,
        GeGluErf,
        QGeGlu,
        ReGlu,
        SReGlu,
        SwiGlu,
        Glu,
        Activation::CLAMPED_SWIGLU,
    ] {
        // In 16 bits, the second width takes the aligned kernels.
        for columns in [270, 256] {
            let input = setup.random("x", &[9, columns])?;
            let output = ops::activation(activation, &input, &Quantizer::none())?.into_dense()?;
            let grad_input = ops::activation_backward(activation, &input, &setup.random("gradient", output.shape())?)?;
            results.extend([grad_input, output]);
        }
    }
    Ok(results)
}

pub fn dropout(setup: &Setup<'_>) -> Result<Vec<Tensor>> {
    let dropout = Dropout::new(setup.scope(), 0.3)?.drop_path(0.2)?;
    // In 16 bits, the second width takes the aligned kernels.
    let mut results = setup.train(&dropout, &setup.random("x", &[9, 20, 141])?)?;
    results.extend(setup.train(&dropout, &setup.random("x", &[9, 20, 136])?)?);
    Ok(results)
}

/// The tokens in each batch of [`attention`].
const ATTENTION_TOKENS: usize = 70;

pub fn attention(setup: &Setup<'_>) -> Result<Vec<Tensor>> {
    let cu_seqlens = Tensor::from_slice(setup.device, &[3], &[0, 3, ATTENTION_TOKENS as i32])?;
    let packed_head_size = 64;
    let mut results = attend(setup, packed_head_size, None, &Batch::packed(&cu_seqlens))?;
    for head_size in [36, 64, 72, 128, 136] {
        results.extend(attend(setup, head_size, None, &Batch::default())?);
    }
    // A soft cap has kernels of its own, for this size.
    results.extend(attend(setup, 128, Some(1.5), &Batch::default())?);
    Ok(results)
}

/// Hopper has FP8 kernels for the last two sizes.
pub fn fp8_attention(setup: &Setup<'_>) -> Result<Vec<Tensor>> {
    let mut results = Vec::new();
    for head_size in [36, 64, 128] {
        results.extend(attend(setup, head_size, None, &Batch::default())?);
    }
    Ok(results)
}

/// Causal attention of two query heads to one key and value head, with dropout. Without a recipe it has ALiBi too,
/// which Hopper's FP8 kernels lack.
fn attend(setup: &Setup<'_>, head_size: usize, soft_cap: Option<f32>, batch: &Batch) -> Result<Vec<Tensor>> {
    let is_packed = batch.layout() == Layout::Packed;
    let mut builder = DotProductAttention::builder(2, head_size)
        .gqa_groups(1)
        .mask_type(if is_packed { MaskType::PaddingCausal } else { MaskType::Causal })
        .alibi(setup.recipe.is_none())
        .softmax(Softmax::OffByOne)
        .attention_dropout(0.1);
    if let Some(cap) = soft_cap {
        builder = builder.soft_cap(cap);
    }
    let module = builder.build(setup.scope())?;
    let random_heads = |name, heads| {
        if is_packed {
            setup.random(name, &[ATTENTION_TOKENS, heads, head_size])
        } else {
            setup.random(name, &[ATTENTION_TOKENS, 1, heads, head_size])
        }
    };
    let query = random_heads("query", 2)?;
    let key = random_heads("key", 1)?;
    let value = random_heads("value", 1)?;
    setup.run_two_steps(&module, |cx| {
        let cx = cx.with_batch(batch.clone());
        let (output, saved) = module.forward(&cx, [&query, &key, &value], &AttentionInputs::default())?;
        let gradients = module.backward(&cx, saved, &setup.random("gradient", output.shape())?)?;
        Ok(vec![output, gradients.query, gradients.key, gradients.value])
    })
}

/// Attention through a KV cache that holds two sequences, with prefills and single-token steps in turn, in the
/// model's dtype and in FP8.
pub fn decoding(setup: &Setup<'_>) -> Result<Vec<Tensor>> {
    let mut results = attend_through_cache(setup, KvCache::new(1024)?)?;
    results.extend(attend_through_cache(setup, KvCache::new(1024)?.with_fp8(true))?);
    Ok(results)
}

fn attend_through_cache(setup: &Setup<'_>, mut cache: KvCache) -> Result<Vec<Tensor>> {
    const HEAD_SIZE: usize = 72;
    const LONG_SEQUENCE_ID: u64 = 0;
    const SHORT_SEQUENCE_ID: u64 = 1;
    let attention = DotProductAttention::builder(2, HEAD_SIZE).gqa_groups(1).build(setup.scope())?;
    let cx = Context::inference(setup.device, None)?;
    cache.add(LONG_SEQUENCE_ID)?;
    cache.add(SHORT_SEQUENCE_ID)?;

    let mut results = Vec::new();
    // The long sequence grows until its keys are split among several thread blocks.
    for (long_tokens, short_tokens) in [(37, 2), (1, 1), (480, 1), (1, 1)] {
        let random_heads = |name, heads| setup.random(name, &[long_tokens + short_tokens, heads, HEAD_SIZE]);
        let query = random_heads("query", 2)?;
        let key = random_heads("key", 1)?;
        let value = random_heads("value", 1)?;
        let new_tokens = [(LONG_SEQUENCE_ID, long_tokens), (SHORT_SEQUENCE_ID, short_tokens)];
        let (output, _) =
            cache.extend(&cx, &new_tokens, |cx, inputs| attention.forward(cx, [&query, &key, &value], inputs))?;
        results.push(output);
    }
    Ok(results)
}

/// The operations between modules: reductions, broadcasts, copies and RoPE.
pub fn operations(setup: &Setup<'_>) -> Result<Vec<Tensor>> {
    const FIRST_AXIS: usize = 0;
    const LAST_AXIS: usize = 3;
    let input = setup.random("x", &[35, 2, 3, 134])?;
    let cx = Context::inference(setup.device, None)?;
    let sums = ops::sum(&input, FIRST_AXIS)?;
    let rotated = ops::rope(&cx, Rope::new(ROPE_BASE), &input)?;
    Ok(vec![
        ops::multiply(&input, &sums)?,
        ops::mean(&input, LAST_AXIS)?,
        ops::transpose(&input, FIRST_AXIS, LAST_AXIS)?,
        ops::concatenate(&[ops::narrow(&input, LAST_AXIS, 3..70)?, rotated], LAST_AXIS)?,
    ])
}

/// Self-attention that is rotated by a table of angles, which has a kernel of its own.
pub fn rope_angles(setup: &Setup<'_>) -> Result<Vec<Tensor>> {
    let module = MultiheadAttention::builder(24, 2).kv_channels(20).init(Init::Normal(0.2)).build(setup.scope())?;
    let table = ops::cast(&setup.random("angles", &[21, 14])?, DType::F32)?;
    let inputs = AttentionInputs::default().rope_angles(RopeAngles::new(&table));
    let input = setup.random("x", &[21, 2, 24])?;
    let grad_output = setup.random("gradient", input.shape())?;
    setup.run_two_steps(&module, |cx| {
        let (outputs, saved) = module.forward_with(cx, &input, &inputs, None)?;
        Ok(vec![module.backward_with(cx, saved, OutputGradients::new(&grad_output))?.input, outputs.output])
    })
}

pub fn experts(setup: &Setup<'_>) -> Result<Vec<Tensor>> {
    experts_of_size(setup, 40, 24)
}

/// DeepSeek-V3's router, whose selection bias moves between the two steps.
pub fn routing(setup: &Setup<'_>) -> Result<Vec<Tensor>> {
    let router = Router::builder(40, 12, 3)
        .scoring(Scoring::Sigmoid)
        .group_limit(4, 2)
        .selection_bias(true)
        .scaling_factor(2.5)
        .bias(true)
        .init(Init::Normal(0.2))
        .build(setup.scope())?;
    let input = setup.random("input", &[21, 40])?;
    setup.run_two_steps(&router, |cx| {
        let (routing, saved) = router.forward(cx, &input)?;
        let grad_weights = ops::cast(&setup.random("gradient", routing.weights.shape())?, DType::F32)?;
        let grad_input = router.backward(cx, saved, &grad_weights, routing.balancing_loss.as_ref())?;
        if let Some(load) = &routing.load {
            router.update_selection_bias(load, 0.1)?;
        }
        Ok(vec![routing.weights, grad_input])
    })
}

/// Their rows are aligned in FP8 too, as Hopper's GEMM needs.
pub fn aligned_experts(setup: &Setup<'_>) -> Result<Vec<Tensor>> {
    experts_of_size(setup, 48, 32)
}

fn experts_of_size(setup: &Setup<'_>, hidden_size: usize, ffn_hidden_size: usize) -> Result<Vec<Tensor>> {
    const EXPERT_COUNT: usize = 3;
    // Each token goes to every expert, so that no rounding can change its routing.
    let top_k = EXPERT_COUNT;
    let moe = Moe::builder(hidden_size, ffn_hidden_size, Experts::new(EXPERT_COUNT, top_k))
        .init(Init::Normal(0.2))
        .build(setup.scope())?;
    setup.train(&moe, &setup.random("input", &[21, hidden_size])?)
}

/// The embedding's outputs serve as the logits of the loss.
pub fn embedding_and_loss(setup: &Setup<'_>) -> Result<Vec<Tensor>> {
    let embedding = Embedding::builder(12, 134).init(Init::Normal(2.0)).build(setup.scope())?;
    let criterion = CrossEntropy::new().ignore_index(3).label_smoothing(0.1).z_loss(0.01);
    let ids: Vec<i32> = (0..70).map(|index| index * 7 % 11).collect();
    let ids = Tensor::from_slice(setup.device, &[ids.len()], &ids)?;
    setup.run_two_steps(&embedding, |cx| {
        let (logits, embedding_saved) = embedding.forward(cx, &ids)?;
        let (outputs, loss_saved) = criterion.forward(cx, &logits, &ids)?;
        // The gradient is then written over them.
        drop(logits);
        let grad_logits = criterion.backward(cx, loss_saved, &outputs.loss, Some(&outputs.log_sum_exp))?;
        embedding.backward(cx, embedding_saved, &grad_logits)?;
        Ok(vec![outputs.loss])
    })
}

pub fn optimizer(setup: &Setup<'_>) -> Result<Vec<Tensor>> {
    const SHAPE: &[usize] = &[2051];
    const LEARNING_RATE: f32 = 0.5;
    let parameter = setup.scope().parameter("weight", SHAPE, Init::Normal(1.0), Placement::default())?;
    let mut optimizer = AdamW::new([ParameterGroup::new(&parameter)])?.clipping(1.0)?;
    let mut results = Vec::new();
    for gradient_name in ["first", "second"] {
        parameter.set_gradient(&setup.random(gradient_name, SHAPE)?)?;
        let gradient_norm = optimizer.step(LEARNING_RATE)?;
        results.extend([gradient_norm, parameter.value()?]);
    }
    Ok(results)
}

/// AdamW with moments in bfloat16 and in FP8, and the first compressed update of 1-bit Adam.
pub fn small_optimizers(setup: &Setup<'_>) -> Result<Vec<Tensor>> {
    const SHAPE: &[usize] = &[7, 293];
    let mut results = Vec::new();
    for moment_type in [MomentType::BF16, MomentType::Fp8] {
        let parameter = setup.scope().parameter("weight", SHAPE, Init::Normal(1.0), Placement::default())?;
        let warmup_updates = 2;
        let mut optimizer =
            AdamW::new([ParameterGroup::new(&parameter)])?.moment_type(moment_type).one_bit(warmup_updates)?;
        // The same gradient throughout keeps every step far from zero, where rounding could turn its sign.
        let gradient = setup.random("gradient", SHAPE)?;
        for _ in 0..=warmup_updates {
            parameter.set_gradient(&gradient)?;
            optimizer.step(0.1)?;
        }
        results.push(parameter.value()?);
    }
    Ok(results)
}

/// At these sizes the Hopper GEMM fuses the activation and the cast into its epilogue.
pub fn mlp(setup: &Setup<'_>) -> Result<Vec<Tensor>> {
    let mut results = Vec::new();
    for activation in [Activation::Gelu, Activation::SwiGlu] {
        let mlp = Mlp::builder(48, 128).activation(activation).build(setup.scope())?;
        results.extend(setup.train(&mlp, &setup.random("x", &[70, 48])?)?);
    }
    Ok(results)
}

/// Enough training steps for a CUDA graph to be captured and then replayed.
pub fn graph(setup: &Setup<'_>) -> Result<Vec<Tensor>> {
    let linear = Linear::builder(24, 16).build(setup.scope())?;
    let dropout = Dropout::new(setup.scope(), 0.3)?;
    let autocast = Autocast::new(setup.device, None)?;
    let mut graph = Graph::training(&autocast, (&linear, &dropout), |cx, inputs| {
        let (output, saved) = linear.forward(cx, &inputs[0])?;
        let (grad_output, _) = dropout.forward(cx, &output)?;
        Ok(vec![linear.backward(cx, saved, &grad_output)?])
    });

    let mut results = Vec::new();
    for input_name in ["a", "b", "c", "d"] {
        results.extend(graph.run(&[setup.random(input_name, &[9, 24])?])?);
    }
    results.extend(linear.weight().gradient()?);
    Ok(results)
}

/// The kernels that combine the shards of several ranks. These ranks are two threads, whatever the command's are.
pub fn shards(setup: &Setup<'_>) -> Result<Vec<Tensor>> {
    const CLASSES: usize = 70;
    let options = MeshOptions::default().transport(Transport::Threads);
    let by_rank = Mesh::run_with(&options, setup.device, &[("tensor", 2)], |mesh| {
        let setup = Setup { device: mesh.device(), ..*setup };
        let group = mesh.group("tensor")?;
        let logits = ops::narrow(&setup.random("logits", &[5, CLASSES])?, 1, group.shard(CLASSES))?;
        // These include the first and the last class of each shard.
        let targets = Tensor::from_slice(setup.device, &[5], &[0, 69, 34, 35, 7])?;
        let criterion =
            CrossEntropy::new().label_smoothing(0.1).z_loss(0.01).vocabulary_parallel(group.clone(), CLASSES);
        let (outputs, _) = criterion.forward(&Context::inference(setup.device, None)?, &logits, &targets)?;

        let ring = Parallel::default().with_context(group.clone())?.with_context_exchange(ContextExchange::Ring);
        let attention = DotProductAttention::builder(2, 10).parallel(ring.clone()).build(setup.scope())?;
        let cx = Context::inference(setup.device, None)?;
        let states = ops::scatter_sequence(&cx, &ring, &setup.random("states", &[13, 2, 2, 10])?)?;
        let (attended, _) = attention.forward(&cx, [&states; 3], &AttentionInputs::default())?;
        Ok::<_, Error>([outputs.loss, group.all_reduce(&logits, Reduction::Sum)?.wait()?, attended])
    })?;
    Ok(by_rank.concat())
}

/// The counts of values that an FP8 cast clips or flushes to zero.
pub fn health(setup: &Setup<'_>) -> Result<Vec<Tensor>> {
    let linear = Linear::builder(259, 8).build(setup.scope())?;
    // This amax is small enough for some of the input to be clipped.
    linear.set_input_amax(2.0)?;
    let health = Health::default();
    let cx = Context::inference(setup.device, setup.recipe)?.monitored(&health);
    linear.forward(&cx, &setup.random("x", &[41, 259])?)?;

    let mut results = Vec::new();
    for tensor in health.take() {
        let statistics = [tensor.amax, tensor.clipped as f32, tensor.flushed as f32];
        results.push(Tensor::from_slice(setup.device, &[statistics.len()], &statistics)?);
    }
    Ok(results)
}

/// The kernels that measure a device's peak FLOP rate for the benchmarks. They have no result, but they must run.
pub fn peak_rates(setup: &Setup<'_>) -> Result<Vec<Tensor>> {
    for dtype in [DType::F32, DType::BF16] {
        limits::flops(setup.device, dtype)?;
    }
    Ok(Vec::new())
}

/// A whole transformer layer. This is the only workload that is sharded over the command's ranks.
pub fn layer(setup: &Setup<'_>) -> Result<Vec<Tensor>> {
    const HIDDEN_SIZE: usize = 48;
    const FFN_SIZE: usize = 72;
    let cx = Context::inference(setup.device, None)?;
    let input = ops::scatter_sequence(&cx, setup.parallel, &setup.random("x", &[21, 2, HIDDEN_SIZE])?)?;
    let heads = 2 * setup.parallel.group().size();
    let layer = TransformerLayer::builder(HIDDEN_SIZE, FFN_SIZE, heads)
        .kv_channels(16)
        .activation(Activation::SwiGlu)
        .rope(Rope::new(ROPE_BASE))
        .qk_norm(QkNorm::new(Normalization::Rms))
        .init(Init::Normal(0.1))
        .output_init(Init::Normal(0.1))
        .parallel(setup.parallel.clone())
        .build(setup.scope())?;
    setup.train(&layer, &input)
}
