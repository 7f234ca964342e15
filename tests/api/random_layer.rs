//! Transformer layers with sizes and options drawn from a seed, for the property tests.

use ottava::modules::{QkNorm, Softmax, TransformerLayerBuilder, Window};
use ottava::plan::{Cost, Workload};

use crate::common::*;

#[derive(Debug)]
pub struct RandomLayer {
    seed: u64,
    builder: TransformerLayerBuilder,
    layout: Layout,
    shape: Vec<usize>,
    encoder_shape: Option<Vec<usize>>,
    norm_output: NormOutput,
    pub dtype: DType,
}

pub struct Built {
    pub layer: TransformerLayer,
    /// The input, and then any encoder output. They are whole.
    pub inputs: Vec<Tensor>,
    parallel: Parallel,
}

impl RandomLayer {
    /// The heads divide among `ranks`, and `size` bounds the widths and the sequence. All kinds of dropout are on.
    pub fn new(seed: u64, ranks: usize, size: usize) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let groups = ranks * rng.usize(1..3);
        let hidden = rng.usize(6..size);
        let samples = rng.usize(1..4);
        let layout = pick(rng, &[Layout::SequenceFirst, Layout::BatchFirst, Layout::Packed]);
        let shape = |length| match layout {
            Layout::SequenceFirst => vec![length, samples, hidden],
            Layout::BatchFirst => vec![samples, length, hidden],
            _ => vec![length, hidden],
        };
        // Activations with a kink would trip finite differences; the parity cases cover those.
        let smooth = [
            Activation::Gelu,
            Activation::GeluErf,
            Activation::QGelu,
            Activation::Silu,
            Activation::SwiGlu,
            Activation::GeGlu,
            Activation::Glu,
        ];
        let mut builder = TransformerLayer::builder(hidden, rng.usize(1..size), groups * rng.usize(1..3))
            .gqa_groups(groups)
            .kv_channels(4 * rng.usize(1..6))
            .activation(pick(rng, &smooth))
            .normalization(pick(rng, &[Normalization::Layer, Normalization::Rms]))
            .zero_centered_gamma(rng.bool())
            .bias(rng.bool())
            .fuse_qkv_params(rng.bool())
            .qkv_weight_interleaved(rng.bool())
            .mask_type(pick(rng, &[MaskType::Causal, MaskType::NoMask]))
            .window(Window {
                behind: rng.bool().then(|| rng.usize(..size)),
                ahead: rng.bool().then(|| rng.usize(..size)),
            })
            .alibi(rng.bool())
            .softmax(pick(rng, &[Softmax::Vanilla, Softmax::OffByOne, Softmax::Learnable]))
            .hidden_dropout(0.2)
            .attention_dropout(0.2)
            .drop_path_rate(0.15);
        if rng.bool() {
            builder = builder.rope(Rope::new(100.0).fraction(pick(rng, &[0.5, 1.0])).interleaved(rng.bool()));
        }
        if rng.bool() {
            let kind = pick(rng, &[Normalization::Layer, Normalization::Rms, Normalization::L2]);
            builder = builder.qk_norm(QkNorm::new(kind).epsilon(1e-2).before_rope(rng.bool()));
        }
        let side_by_side = rng.usize(..5) == 0;
        let [decoder, post_norm, normed_residual] = [(); 3].map(|()| !side_by_side && rng.usize(..3) == 0);
        let decoder = decoder && layout != Layout::Packed;
        let norm_output = if post_norm {
            NormOutput::NotReturned
        } else {
            pick(rng, &[NormOutput::NotReturned, NormOutput::Ungathered, NormOutput::Gathered])
        };
        let builder = builder
            .parallel_attention_mlp(side_by_side)
            .decoder(decoder)
            .output_layernorm(post_norm)
            .residual_post_norm(normed_residual);
        let (shape, encoder_shape) = (shape(rng.usize(1..size)), decoder.then(|| shape(rng.usize(1..size))));
        Self {
            seed,
            builder: builder.norm_output(norm_output),
            layout,
            shape,
            encoder_shape,
            norm_output,
            dtype: DType::F32,
        }
    }

    pub fn recompute(self, part: Recompute) -> Self {
        Self { builder: self.builder.recompute(part), ..self }
    }

    /// Nothing for a decoder, whose encoder output has a length of its own.
    pub fn cost(&self, parallel: &Parallel, recipe: Option<Recipe>) -> Option<Cost> {
        let length = self.shape[self.layout.sequence_axis()];
        let ranks = parallel.group().size();
        let workload =
            Workload::new(length, self.shape[..self.shape.len() - 1].iter().product::<usize>() / length).recipe(recipe);
        let workload = if parallel.shards_sequence() {
            workload.sequence_parallel(ranks)
        } else {
            workload.tensor_parallel(ranks)
        };
        self.encoder_shape.is_none().then(|| self.builder.cost(&workload).unwrap())
    }

    pub fn batch(&self, device: &Device) -> Batch {
        let tokens = self.shape[0] as i32;
        match self.layout {
            Layout::Packed => Batch::packed(&indices(device, &[4], &[0, tokens / 3, tokens / 3, tokens])),
            layout => Batch::new(layout),
        }
    }

    pub fn build(&self, device: &Device, parallel: &Parallel) -> Built {
        let layer = self
            .builder
            .clone()
            .parallel(parallel.clone())
            .build(Scope::new(device, self.seed).with_dtype(self.dtype))
            .unwrap();
        perturb_parameters(&layer, (self.shape[self.shape.len() - 1] as f32).powf(-0.5));
        let inputs = (0..)
            .zip([&self.shape].into_iter().chain(&self.encoder_shape))
            .map(|(index, shape)| self.draw(device, shape, index));
        Built { layer, inputs: inputs.collect(), parallel: parallel.clone() }
    }

    fn draw(&self, device: &Device, shape: &[usize], index: u64) -> Tensor {
        ops::cast(&random(device, shape, 16 * self.seed + index), self.dtype).unwrap()
    }

    /// The gradients that arrive for the output and the norm's output.
    pub fn arriving(&self, device: &Device) -> [Tensor; 2] {
        [2, 3].map(|index| self.draw(device, &self.shape, index))
    }

    /// One step. Returns the outputs, and the gradients of the inputs and then of the parameters, all whole.
    pub fn run(&self, Built { layer, inputs, parallel }: &Built, autocast: &Autocast) -> Result<[Vec<Tensor>; 2]> {
        let device = inputs[0].device();
        let step = autocast.begin();
        let cx = &step.context(self.batch(device));
        let shard = |tensor: &Tensor| ops::scatter_sequence(cx, parallel, tensor);
        let whole = |tensor: &Tensor| ops::gather_sequence(cx, parallel, tensor);
        let mut extra = AttentionInputs::default();
        if let Some(encoder_output) = inputs.get(1) {
            extra = extra.encoder_output(&shard(encoder_output)?);
        }
        let (outputs, saved) = layer.forward_with(cx, &shard(&inputs[0])?, &extra)?;
        let [of_output, of_norm] = self.arriving(device);
        let mut results = vec![whole(&outputs.output)?];
        let mut arriving = OutputGradients::new(&shard(&of_output)?);
        if let Some(normed) = outputs.norm_output {
            let gathered = self.norm_output == NormOutput::Gathered;
            let by_context = &Parallel::default().with_context(parallel.context().clone())?;
            arriving = arriving.norm_output(&if gathered {
                scaled(&ops::scatter_sequence(cx, by_context, &of_norm)?, 1.0 / parallel.group().size() as f32)
            } else {
                shard(&of_norm)?
            });
            results.push(if gathered { ops::gather_sequence(cx, by_context, &normed)? } else { whole(&normed)? });
        }
        layer.clear_gradients();
        let found = layer.backward_with(cx, saved, arriving)?;
        let of_inputs = [found.input].iter().chain(&found.encoder_output).map(whole).collect::<Result<Vec<_>>>()?;
        step.finish(layer)?;
        Ok([results, [of_inputs, gradients(layer)].concat()])
    }

    /// All results of two steps.
    pub fn two_steps(&self, device: &Device, parallel: &Parallel, recipe: Option<Recipe>) -> Result<Vec<Tensor>> {
        let built = self.build(device, parallel);
        let autocast = Autocast::new(device, recipe)?;
        Ok([self.run(&built, &autocast)?.concat(), self.run(&built, &autocast)?.concat()].concat())
    }
}

fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}
