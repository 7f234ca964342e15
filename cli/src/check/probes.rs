//! Small runs that together reach every kernel and module, across several ragged tiles.

use std::fmt;

use ottava::Result;
use ottava::fp8::{self, Role};
use ottava::modules::{QkNorm, Softmax};
use ottava::prelude::*;
use ottava::train::Placement;

use crate::flags::recipe_name;

pub struct Probe {
    pub family: &'static str,
    pub dtype: DType,
    pub recipe: Option<Recipe>,
    /// The allowed error, as a share of each result's norm.
    pub tolerance: f64,
    pub run: Run,
}

type Run = fn(&Inputs<'_>) -> Result<Vec<Tensor>>;

pub struct Inputs<'a> {
    pub device: &'a Device,
    pub parallel: &'a Parallel,
    pub seed: u64,
    pub dtype: DType,
    pub recipe: Option<Recipe>,
}

/// The bounds of the parity cases.
const DTYPES: [(DType, f64); 3] = [(DType::F32, 2e-5), (DType::BF16, 3e-2), (DType::F16, 4e-3)];
/// FP8 tensor cores keep 13 bits of each of the 32 terms that they sum, which could lose 32 * 2⁻¹³.
const FP8_SUM: f64 = 1.0 / 256.0;
/// In a whole layer some computed values round to the other FP8 neighbour, which is up to a quarter away in E5M2.
const FP8_LAYER: f64 = 0.25;

pub fn all() -> Vec<Probe> {
    let plain: [(_, Run); 12] = [
        ("gemm", gemm),
        ("compressed gemm", compressed_gemm),
        ("norm", norm),
        ("activation", activation),
        ("attention", attention),
        ("decoding", decoding),
        ("operations", operations),
        ("embedding, loss", embedding_and_loss),
        ("experts", experts),
        ("optimiser", optimiser),
        ("layer", layer),
        ("graph", graph),
    ];
    let mut all: Vec<_> = plain
        .into_iter()
        .flat_map(|(family, run)| {
            DTYPES.map(|(dtype, tolerance)| Probe { family, dtype, recipe: None, tolerance, run })
        })
        .collect();
    let recipe = Some(Recipe::delayed(Format::Hybrid));
    all.push(Probe { family: "fp8 mlp", dtype: DType::BF16, recipe, tolerance: FP8_LAYER, run: mlp });
    all.push(Probe { family: "dropout", dtype: DType::F32, recipe: None, tolerance: 0.0, run: dropout });
    let recipes = [
        Recipe::delayed(Format::Hybrid),
        Recipe::current(Format::E5M2),
        Recipe::block(Format::E4M3),
        Recipe::mxfp8(Format::Hybrid),
    ];
    let fp8: [(_, Run, _); 4] = [
        ("cast", cast, 0.0),
        ("fp8 gemm", gemm, FP8_SUM),
        ("fp8 experts", experts, FP8_LAYER),
        ("fp8 layer", layer, FP8_LAYER),
    ];
    all.extend(fp8.into_iter().flat_map(|(family, run, tolerance)| {
        recipes.map(|recipe| Probe { family, dtype: DType::F32, recipe: Some(recipe), tolerance, run })
    }));
    all
}

impl fmt::Display for Probe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.recipe {
            Some(recipe) => write!(f, "{} ({}, {:?})", self.family, recipe_name(recipe), recipe.format()),
            None => write!(f, "{} ({})", self.family, self.dtype),
        }
    }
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

fn cast(inputs: &Inputs<'_>) -> Result<Vec<Tensor>> {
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

fn gemm(inputs: &Inputs<'_>) -> Result<Vec<Tensor>> {
    let linear = |[rows, width, out]: [usize; 3]| {
        inputs.train(&Linear::builder(width, out).build(inputs.scope())?, &inputs.random("x", &[rows, width])?)
    };
    Ok([linear([150, 272, 144])?, linear([131, 67, 33])?, linear([3, 261, 20])?].concat())
}

fn compressed_gemm(inputs: &Inputs<'_>) -> Result<Vec<Tensor>> {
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

fn norm(inputs: &Inputs<'_>) -> Result<Vec<Tensor>> {
    let norm = |kind, shape: [usize; 2]| {
        inputs.train(&Norm::builder(shape[1]).normalization(kind).build(inputs.scope())?, &inputs.random("x", &shape)?)
    };
    Ok([norm(Normalization::Layer, [5, 4100])?, norm(Normalization::Rms, [530, 37])?].concat())
}

fn activation(inputs: &Inputs<'_>) -> Result<Vec<Tensor>> {
    use Activation::*;
    let (x, mut results) = (inputs.random("x", &[9, 270])?, Vec::new());
    for activation in
        [Gelu, GeluErf, QGelu, Relu, SRelu, Silu, GeGlu, QGeGlu, ReGlu, SReGlu, SwiGlu, Glu, Activation::CLAMPED_SWIGLU]
    {
        let output = ops::activation(activation, &x, &Quantizer::none())?.into_dense()?;
        results
            .extend([ops::activation_backward(activation, &x, &inputs.random("gradient", output.shape())?)?, output]);
    }
    Ok(results)
}

fn dropout(inputs: &Inputs<'_>) -> Result<Vec<Tensor>> {
    inputs.train(&Dropout::new(inputs.scope(), 0.3)?.drop_path(0.2)?, &inputs.random("x", &[9, 20, 141])?)
}

fn attention(inputs: &Inputs<'_>) -> Result<Vec<Tensor>> {
    let attend = |channels| {
        let builder = DotProductAttention::builder(2, channels)
            .gqa_groups(1)
            .alibi(true)
            .softmax(Softmax::OffByOne)
            .attention_dropout(0.1);
        let (module, query) = (builder.build(inputs.scope())?, inputs.random("query", &[70, 1, 2, channels])?);
        let (key, value) =
            (inputs.random("key", &[70, 1, 1, channels])?, inputs.random("value", &[70, 1, 1, channels])?);
        inputs.steps(&module, |cx| {
            let (output, saved) = module.forward(cx, [&query, &key, &value], &AttentionInputs::default())?;
            let gradients = module.backward(cx, saved, &inputs.random("gradient", output.shape())?)?;
            Ok(vec![output, gradients.query, gradients.key, gradients.value])
        })
    };
    Ok([attend(36)?, attend(64)?, attend(72)?, attend(128)?, attend(136)?].concat())
}

fn decoding(inputs: &Inputs<'_>) -> Result<Vec<Tensor>> {
    let attention = DotProductAttention::builder(2, 72).gqa_groups(1).build(inputs.scope())?;
    let (cx, mut cache) = (Context::inference(inputs.device, None)?, KvCache::new(64)?);
    (0..2).try_for_each(|id| cache.add(id))?;
    let extend = |counts: [(u64, usize); 2]| {
        let random = |name, heads| inputs.random(name, &[counts[0].1 + counts[1].1, heads, 72]);
        let parts = [&random("query", 2)?, &random("key", 1)?, &random("value", 1)?];
        Ok(cache.extend(&cx, &counts, |cx, inputs| attention.forward(cx, parts, inputs))?.0)
    };
    [[(0, 37), (1, 2)], [(0, 1), (1, 1)]].into_iter().map(extend).collect()
}

fn operations(inputs: &Inputs<'_>) -> Result<Vec<Tensor>> {
    let (x, cx) = (inputs.random("x", &[35, 2, 3, 134])?, Context::inference(inputs.device, None)?);
    let (sums, turned) = (ops::sum(&x, 0)?, ops::rope(&cx, Rope::new(1e4), &x)?);
    Ok(vec![
        ops::multiply(&x, &sums)?,
        ops::mean(&x, 3)?,
        ops::transpose(&x, 0, 3)?,
        ops::concatenate(&[ops::narrow(&x, 3, 3..70)?, turned], 3)?,
    ])
}

/// Each token takes every expert, so that no rounding can change a choice.
fn experts(inputs: &Inputs<'_>) -> Result<Vec<Tensor>> {
    let moe = Moe::builder(40, 24, Experts::new(3, 3)).init(Init::Normal(0.2)).build(inputs.scope())?;
    inputs.train(&moe, &inputs.random("input", &[21, 40])?)
}

fn embedding_and_loss(inputs: &Inputs<'_>) -> Result<Vec<Tensor>> {
    let (embedding, criterion) = (
        Embedding::builder(12, 134).init(Init::Normal(2.0)).build(inputs.scope())?,
        CrossEntropy::new().ignore_index(3),
    );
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

fn optimiser(inputs: &Inputs<'_>) -> Result<Vec<Tensor>> {
    let parameter = inputs.scope().parameter("weight", &[2051], Init::Normal(1.0), Placement::default())?;
    let (mut optimizer, mut results) = (AdamW::new([ParameterGroup::new(&parameter)])?.clipping(1.0)?, Vec::new());
    for name in ["first", "second"] {
        parameter.set_gradient(&inputs.random(name, &[2051])?)?;
        results.extend([optimizer.step(0.5)?, parameter.value()?]);
    }
    Ok(results)
}

/// In these sizes Hopper fuses the activation and the cast.
fn mlp(inputs: &Inputs<'_>) -> Result<Vec<Tensor>> {
    let mlp = |activation| {
        inputs.train(
            &Mlp::builder(48, 128).activation(activation).build(inputs.scope())?,
            &inputs.random("x", &[70, 48])?,
        )
    };
    Ok([mlp(Activation::Gelu)?, mlp(Activation::SwiGlu)?].concat())
}

fn graph(inputs: &Inputs<'_>) -> Result<Vec<Tensor>> {
    let model = (Linear::builder(24, 16).build(inputs.scope())?, Dropout::new(inputs.scope(), 0.3)?);
    let mut graph = Graph::training(&Autocast::new(inputs.device, None)?, &model, |cx, inputs| {
        let (output, saved) = model.0.forward(cx, &inputs[0])?;
        Ok(vec![model.0.backward(cx, saved, &model.1.forward(cx, &output)?.0)?])
    });
    let steps = ["a", "b", "c", "d"].into_iter().map(|name| graph.run(&[inputs.random(name, &[9, 24])?]));
    Ok([steps.collect::<Result<Vec<_>>>()?.concat(), model.0.weight().gradient()?.into_iter().collect()].concat())
}

/// The only probe that the ranks share.
fn layer(inputs: &Inputs<'_>) -> Result<Vec<Tensor>> {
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
