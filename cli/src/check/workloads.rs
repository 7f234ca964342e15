//! Small runs that together reach every kernel and module, across several ragged tiles.

use ottava::comm::{MeshOptions, Reduction, Transport};
use ottava::fp8::{self, Health, Role, TensorHealth};
use ottava::modules::{QkNorm, Softmax};
use ottava::prelude::*;
use ottava::{Error, Result, limits};

/// The most products in a sum of [`gemm`]. The other runs under a recipe have far wider bounds, or no sums.
pub const LONGEST_FP8_SUM: usize = 272;

pub struct Inputs<'a> {
    pub device: &'a Device,
    pub parallel: &'a Parallel,
    pub seed: u64,
    pub dtype: DType,
    pub recipe: Option<Recipe>,
}

impl Inputs<'_> {
    fn scope(&self) -> Scope {
        Scope::new(self.device, self.seed).with_dtype(self.dtype)
    }

    fn random(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        self.scope().parameter(name, shape, Init::Normal(1.0), Placement::default())?.value()
    }

    /// The results of two steps of `work`, and the gradients that they leave.
    fn steps(&self, model: &impl Module, work: impl Fn(&Context) -> Result<Vec<Tensor>>) -> Result<Vec<Tensor>> {
        let autocast = Autocast::new(self.device, self.recipe)?;
        let mut results = [autocast.step(model, &work)?, autocast.step(model, &work)?].concat();
        model
            .parameters()
            .iter()
            .try_for_each(|parameter| parameter.gradient().map(|gradient| results.extend(gradient)))?;
        Ok(results)
    }

    fn train(&self, layer: &impl Layer, input: &Tensor) -> Result<Vec<Tensor>> {
        self.steps(layer, |cx| {
            let (output, saved) = layer.forward(cx, input)?;
            Ok(vec![layer.backward(cx, saved, &self.random("gradient", output.shape())?)?, output])
        })
    }
}

pub fn cast(inputs: &Inputs<'_>) -> Result<Vec<Tensor>> {
    let mut results = Vec::new();
    for (recipe, role) in
        inputs.recipe.into_iter().flat_map(|recipe| [(recipe, Role::Weight), (recipe, Role::Gradient)])
    {
        let operand = Quantizer::standalone(recipe, role)?.quantize(&inputs.random("x", &[161, 259])?)?;
        for copy in operand.quantized().into_iter().flat_map(|fp8| [fp8.rowwise(), fp8.columnwise()]).flatten() {
            results.push(fp8::dequantize(copy, DType::F32)?);
        }
    }
    Ok(results)
}

pub fn gemm(inputs: &Inputs<'_>) -> Result<Vec<Tensor>> {
    let linear = |[rows, width, out]: [usize; 3]| {
        inputs.train(&Linear::builder(width, out).build(inputs.scope())?, &inputs.random("x", &[rows, width])?)
    };
    Ok([linear([150, 272, 144])?, linear([131, 67, 33])?, linear([3, 261, 20])?].concat())
}

pub fn compressed_gemm(inputs: &Inputs<'_>) -> Result<Vec<Tensor>> {
    let mut results = Vec::new();
    for compression in [Compression::fp8(), Compression::int8(), Compression::int4()] {
        let linear = Linear::builder(272, 20).build(inputs.scope())?;
        linear.weight().compress(compression)?;
        for rows in [3, 11] {
            results.extend(inputs.train(&linear, &inputs.random("x", &[rows, 272])?)?);
        }
    }
    Ok(results)
}

pub fn norm(inputs: &Inputs<'_>) -> Result<Vec<Tensor>> {
    let norm = |kind, shape: [usize; 2]| {
        inputs.train(&Norm::builder(shape[1]).normalization(kind).build(inputs.scope())?, &inputs.random("x", &shape)?)
    };
    // The last two have kernels of their own in bfloat16.
    let all = [
        norm(Normalization::Layer, [5, 4100])?,
        norm(Normalization::Rms, [530, 37])?,
        norm(Normalization::Layer, [9, 776])?,
        norm(Normalization::Rms, [3, 4104])?,
    ];
    Ok(all.concat())
}

/// A norm that casts its result, at the widths of each of its kernels.
pub fn norm_and_linear(inputs: &Inputs<'_>) -> Result<Vec<Tensor>> {
    let mut results = Vec::new();
    for width in [260, 776, 4104] {
        let module = LayerNormLinear::builder(width, 16).build(inputs.scope())?;
        results.extend(inputs.train(&module, &inputs.random("x", &[3, width])?)?);
    }
    Ok(results)
}

pub fn activation(inputs: &Inputs<'_>) -> Result<Vec<Tensor>> {
    use Activation::*;
    let x = inputs.random("x", &[9, 270])?;
    let mut results = Vec::new();
    for activation in
        [Gelu, GeluErf, QGelu, Relu, SRelu, Silu, GeGlu, QGeGlu, ReGlu, SReGlu, SwiGlu, Glu, Activation::CLAMPED_SWIGLU]
    {
        let output = ops::activation(activation, &x, &Quantizer::none())?.into_dense()?;
        results
            .extend([ops::activation_backward(activation, &x, &inputs.random("gradient", output.shape())?)?, output]);
    }
    Ok(results)
}

pub fn dropout(inputs: &Inputs<'_>) -> Result<Vec<Tensor>> {
    inputs.train(&Dropout::new(inputs.scope(), 0.3)?.drop_path(0.2)?, &inputs.random("x", &[9, 20, 141])?)
}

pub fn attention(inputs: &Inputs<'_>) -> Result<Vec<Tensor>> {
    let attend = |channels, batch: &Batch| {
        let builder = DotProductAttention::builder(2, channels)
            .gqa_groups(1)
            .mask_type(if batch.layout() == Layout::Packed { MaskType::PaddingCausal } else { MaskType::Causal })
            .alibi(true)
            .softmax(Softmax::OffByOne)
            .attention_dropout(0.1);
        let module = builder.build(inputs.scope())?;
        let random = |name, heads| match batch.layout() {
            Layout::Packed => inputs.random(name, &[70, heads, channels]),
            _ => inputs.random(name, &[70, 1, heads, channels]),
        };
        let parts = [&random("query", 2)?, &random("key", 1)?, &random("value", 1)?];
        inputs.steps(&module, |cx| {
            let cx = cx.with_batch(batch.clone());
            let (output, saved) = module.forward(&cx, parts, &AttentionInputs::default())?;
            let gradients = module.backward(&cx, saved, &inputs.random("gradient", output.shape())?)?;
            Ok(vec![output, gradients.query, gradients.key, gradients.value])
        })
    };
    let mut results = attend(64, &Batch::packed(&Tensor::from_slice(inputs.device, &[3], &[0, 3, 70])?))?;
    for channels in [36, 64, 72, 128, 136] {
        results.extend(attend(channels, &Batch::default())?);
    }
    Ok(results)
}

pub fn decoding(inputs: &Inputs<'_>) -> Result<Vec<Tensor>> {
    let attention = DotProductAttention::builder(2, 72).gqa_groups(1).build(inputs.scope())?;
    let cx = Context::inference(inputs.device, None)?;
    let mut cache = KvCache::new(1024)?;
    (0..2).try_for_each(|id| cache.add(id))?;
    let extend = |counts: [(u64, usize); 2]| {
        let random = |name, heads| inputs.random(name, &[counts[0].1 + counts[1].1, heads, 72]);
        let parts = [&random("query", 2)?, &random("key", 1)?, &random("value", 1)?];
        Ok(cache.extend(&cx, &counts, |cx, inputs| attention.forward(cx, parts, inputs))?.0)
    };
    // The first sequence is long enough for several blocks to share it.
    [[(0, 37), (1, 2)], [(0, 1), (1, 1)], [(0, 480), (1, 1)], [(0, 1), (1, 1)]].into_iter().map(extend).collect()
}

pub fn operations(inputs: &Inputs<'_>) -> Result<Vec<Tensor>> {
    let x = inputs.random("x", &[35, 2, 3, 134])?;
    let cx = Context::inference(inputs.device, None)?;
    let sums = ops::sum(&x, 0)?;
    let turned = ops::rope(&cx, Rope::new(1e4), &x)?;
    Ok(vec![
        ops::multiply(&x, &sums)?,
        ops::mean(&x, 3)?,
        ops::transpose(&x, 0, 3)?,
        ops::concatenate(&[ops::narrow(&x, 3, 3..70)?, turned], 3)?,
    ])
}

/// Each token takes every expert, so that no rounding can change a choice.
pub fn experts(inputs: &Inputs<'_>) -> Result<Vec<Tensor>> {
    let moe = Moe::builder(40, 24, Experts::new(3, 3)).init(Init::Normal(0.2)).build(inputs.scope())?;
    inputs.train(&moe, &inputs.random("input", &[21, 40])?)
}

pub fn embedding_and_loss(inputs: &Inputs<'_>) -> Result<Vec<Tensor>> {
    let embedding = Embedding::builder(12, 134).init(Init::Normal(2.0)).build(inputs.scope())?;
    let criterion = CrossEntropy::new().ignore_index(3);
    let ids = Tensor::from_slice(inputs.device, &[70], &(0..70).map(|index| index * 7 % 11).collect::<Vec<_>>())?;
    inputs.steps(&embedding, |cx| {
        let (logits, of_embedding) = embedding.forward(cx, &ids)?;
        let (outputs, saved) = criterion.forward(cx, &logits, &ids)?;
        embedding.backward(
            cx,
            of_embedding,
            &criterion.backward(cx, saved, &outputs.loss, Some(&outputs.log_sum_exp))?,
        )?;
        Ok(vec![outputs.loss])
    })
}

pub fn optimiser(inputs: &Inputs<'_>) -> Result<Vec<Tensor>> {
    let parameter = inputs.scope().parameter("weight", &[2051], Init::Normal(1.0), Placement::default())?;
    let mut optimizer = AdamW::new([ParameterGroup::new(&parameter)])?.clipping(1.0)?;
    let mut results = Vec::new();
    for name in ["first", "second"] {
        parameter.set_gradient(&inputs.random(name, &[2051])?)?;
        results.extend([optimizer.step(0.5)?, parameter.value()?]);
    }
    Ok(results)
}

/// In these sizes Hopper fuses the activation and the cast.
pub fn mlp(inputs: &Inputs<'_>) -> Result<Vec<Tensor>> {
    let mlp = |activation| {
        inputs.train(
            &Mlp::builder(48, 128).activation(activation).build(inputs.scope())?,
            &inputs.random("x", &[70, 48])?,
        )
    };
    Ok([mlp(Activation::Gelu)?, mlp(Activation::SwiGlu)?].concat())
}

pub fn graph(inputs: &Inputs<'_>) -> Result<Vec<Tensor>> {
    let model = (Linear::builder(24, 16).build(inputs.scope())?, Dropout::new(inputs.scope(), 0.3)?);
    let mut graph = Graph::training(&Autocast::new(inputs.device, None)?, &model, |cx, inputs| {
        let (output, saved) = model.0.forward(cx, &inputs[0])?;
        Ok(vec![model.0.backward(cx, saved, &model.1.forward(cx, &output)?.0)?])
    });
    let steps = ["a", "b", "c", "d"].into_iter().map(|name| graph.run(&[inputs.random(name, &[9, 24])?]));
    Ok([steps.collect::<Result<Vec<_>>>()?.concat(), model.0.weight().gradient()?.into_iter().collect()].concat())
}

/// What ranks do with each other's results. They are threads, whatever the command's own ranks are.
pub fn shards(inputs: &Inputs<'_>) -> Result<Vec<Tensor>> {
    const CLASSES: usize = 70;
    let threads = MeshOptions::default().transport(Transport::Threads);
    let by_rank = Mesh::run_with(&threads, inputs.device, &[("tensor", 2)], |mesh| {
        let inputs = Inputs { device: mesh.device(), ..*inputs };
        let group = mesh.group("tensor")?;
        let logits = ops::narrow(&inputs.random("logits", &[5, CLASSES])?, 1, group.shard(CLASSES))?;
        let targets = Tensor::from_slice(inputs.device, &[5], &[0, 69, 34, 35, 7])?;
        let criterion = CrossEntropy::new().vocabulary_parallel(group.clone(), CLASSES);
        let (outputs, _) = criterion.forward(&Context::inference(inputs.device, None)?, &logits, &targets)?;
        Ok::<_, Error>([outputs.loss, group.all_reduce(&logits, Reduction::Sum)?.wait()?])
    })?;
    Ok(by_rank.concat())
}

pub fn health(inputs: &Inputs<'_>) -> Result<Vec<Tensor>> {
    let linear = Linear::builder(259, 8).build(inputs.scope())?;
    // Small enough for some values to be clipped.
    linear.set_input_amax(2.0)?;
    let health = Health::default();
    let cx = Context::inference(inputs.device, inputs.recipe)?.monitored(&health);
    linear.forward(&cx, &inputs.random("x", &[41, 259])?)?;
    let figures = |each: &TensorHealth| {
        Tensor::from_slice(inputs.device, &[3], &[each.amax, each.clipped as f32, each.flushed as f32])
    };
    health.take().iter().map(figures).collect()
}

/// The loops behind a benchmark's share of the limit. They have no result to compare, but they must run.
pub fn peak_rates(inputs: &Inputs<'_>) -> Result<Vec<Tensor>> {
    for dtype in [DType::F32, DType::BF16] {
        limits::flops(inputs.device, dtype)?;
    }
    Ok(Vec::new())
}

/// The only one that the command's ranks share.
pub fn layer(inputs: &Inputs<'_>) -> Result<Vec<Tensor>> {
    let builder = TransformerLayer::builder(48, 72, 2 * inputs.parallel.group().size())
        .kv_channels(16)
        .activation(Activation::SwiGlu);
    let builder = builder
        .rope(Rope::new(1e4))
        .qk_norm(QkNorm::new(Normalization::Rms))
        .init(Init::Normal(0.1))
        .output_init(Init::Normal(0.1));
    let input = ops::scatter_sequence(
        &Context::inference(inputs.device, None)?,
        inputs.parallel,
        &inputs.random("x", &[21, 2, 48])?,
    )?;
    inputs.train(&builder.parallel(inputs.parallel.clone()).build(inputs.scope())?, &input)
}
