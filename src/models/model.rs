//! Embeddings, a stack of layers and a head.

use super::import::Origin;
use super::names::{HEAD, ROUTER, split_path};
use super::peft::Adapted;
use super::{Architecture, Family, Positions, Tokens};
use crate::comm::{Group, Parallel};
use crate::device::Device;
use crate::error::{Result, ensure, error};
use crate::fp8::Recipe;
use crate::kernels::attention::MAX_SEQUENCE;
use crate::modules::{
    AttentionInputs, Embedding, EmbeddingSaved, Linear, LinearSaved, Norm, NormSaved, OutputGradients, Recompute,
    TransformerLayer, TransformerLayerSaved,
};
use crate::ops::{self, Dropout, DropoutSaved};
use crate::tensor::{CodeType, Compression, DType, Tensor};
use crate::train::{Batch, Context, Layer, Module, Scope, Visitor};

pub(super) const NAME: &str = "Model";

/// A transformer over token ids. Threads can share one for inference.
///
/// Its parameters are under `embedding`, `positions`, `token_types`, `layers.N`, `norm` and `head`. Every rank gets the
/// whole output. A recipe applies to the layers, and never to the head.
#[derive(Debug)]
pub struct Model {
    pub(super) architecture: Architecture,
    pub(super) parallel: Parallel,
    /// The ranks that shard the token table and the head.
    pub(super) vocabulary: Group,
    /// Of tokens, positions and token types.
    tables: [Option<Embedding>; 3],
    dropout: Dropout,
    layers: Vec<TransformerLayer>,
    /// After the embeddings if norms come last, and else after the layers.
    norm: Norm,
    head: Option<Linear>,
    pub(super) family: Option<Family>,
    pub(super) origin: Option<Origin>,
    pub(super) adapters: Vec<Adapted>,
}

/// How a [`Model`] is held.
#[derive(Clone, Debug)]
#[must_use]
pub struct ModelOptions {
    pub(super) dtype: DType,
    pub(super) weights: Option<Compression>,
    pub(super) parallel: Parallel,
    pub(super) family: Option<Family>,
    vocabulary_parallel: bool,
    recompute: Recompute,
    recompute_by_layer: Option<Vec<Recompute>>,
    seed: u64,
    f32_gradients: bool,
}

impl Default for ModelOptions {
    fn default() -> Self {
        Self {
            dtype: DType::F32,
            weights: None,
            parallel: Parallel::default(),
            family: None,
            vocabulary_parallel: false,
            recompute: Recompute::Nothing,
            recompute_by_layer: None,
            seed: 0,
            f32_gradients: false,
        }
    }
}

impl ModelOptions {
    crate::modules::setters! {
        /// The type of parameters and activations, whatever the files hold. Default: float32.
        dtype: DType => dtype;
        /// Holds the linears' weights, the token table and the head only as codes, frozen. In FP8 the last two are
        /// [centred](Compression::centered), and nothing else is. Default: not compressed.
        weights: Compression => weights;
        /// Shards the layers. The ranks must divide the key/value heads. Default: one rank.
        parallel: Parallel => parallel;
        /// Whether the tensor-parallel ranks also shard the token table and the head, which excludes
        /// [`Self::weights`]. Default: no.
        vocabulary_parallel: bool => vocabulary_parallel;
        /// The names for import, export and adapters. Default: the built-in family of the config's `model_type`.
        family: Family => family;
        /// What each layer's backward pass computes again. Default: nothing.
        recompute: Recompute => recompute;
        /// The same for each layer on its own, in place of that.
        recompute_by_layer: Vec<Recompute> => recompute_by_layer;
        /// Decides dropout, and a new model's weights. Default: 0.
        seed: u64 => seed;
        /// See [`Scope::with_f32_gradients`]. Default: no.
        f32_gradients: bool => f32_gradients;
    }

    pub(super) fn scope(&self, device: &Device) -> Scope {
        Scope::new(device, self.seed).with_dtype(self.dtype).with_f32_gradients(self.f32_gradients)
    }
}

/// What a [`Model`] keeps for backward.
#[derive(Debug)]
pub struct ModelSaved {
    batch: Batch,
    tables: Vec<EmbeddingSaved>,
    dropout: DropoutSaved,
    layers: Vec<TransformerLayerSaved>,
    norm: NormSaved,
    head: Option<LinearSaved>,
}

impl Model {
    /// A model with random weights.
    pub fn new(architecture: Architecture, device: &Device, options: &ModelOptions) -> Result<Self> {
        let model = Self::build(architecture, options.scope(device), options)?;
        // A layer's experts share one store, so the first compresses them all.
        for parameter in
            model.parameters().iter().filter(|each| each.shape().len() == 2 && each.compression().is_none())
        {
            Self::compression(options.weights, split_path(parameter.path()).0)
                .map_or(Ok(()), |own| parameter.compress(own))?;
        }
        Ok(Self { family: options.family.clone(), ..model })
    }

    /// What the option `weights` means for the matrix of `module`.
    pub(super) fn compression(weights: Option<Compression>, module: &str) -> Option<Compression> {
        let is_fp8 = weights.is_some_and(|format| format.code_type() == CodeType::E4M3);
        match module {
            "positions" | "token_types" => None,
            _ if module.ends_with(ROUTER) => None,
            // Only a float's error grows with its size, so integer codes gain nothing.
            "embedding" | HEAD if is_fp8 => weights.map(|format| format.centered(true)),
            _ => weights.map(|format| format.centered(false)),
        }
    }

    pub(super) fn build(architecture: Architecture, scope: Scope, options: &ModelOptions) -> Result<Self> {
        let parallel = &options.parallel;
        let layers = architecture.layers;
        architecture.check()?;
        let recompute = options.recompute_by_layer.clone().unwrap_or_else(|| vec![options.recompute; layers]);
        let listed = recompute.len();
        ensure!(listed == layers, Config, NAME, "recompute_by_layer lists {listed} layers, but there are {layers}");
        let is_compatible = !options.vocabulary_parallel || options.weights.is_none();
        ensure!(is_compatible, Config, NAME, "compressed weights cannot be vocabulary-parallel; choose one");
        let vocabulary = if options.vocabulary_parallel { parallel.group().clone() } else { Group::default() };
        let by_vocabulary = Parallel::tensor(vocabulary.clone());
        let Architecture { hidden_size, vocabulary_size, token_types, .. } = architecture;
        let table = |name, rows| Embedding::builder(rows, hidden_size).build(scope.at(name));
        let embedding = Embedding::builder(vocabulary_size, hidden_size)
            .vocabulary_parallel(by_vocabulary.clone())
            .build(scope.at("embedding"))?;
        let positions =
            (architecture.positions == Positions::Learned).then(|| table("positions", architecture.max_positions));
        let types = (token_types > 0).then(|| table("token_types", token_types));
        let layer = |index| {
            architecture
                .layer(index)?
                .parallel(parallel.clone())
                .recompute(recompute[index])
                .build(scope.at("layers").at(index))
        };
        let norm =
            Norm::builder(hidden_size).normalization(architecture.normalization()).epsilon(architecture.epsilon as f32);
        let head = Linear::builder(hidden_size, vocabulary_size).bias(false).column_parallel(by_vocabulary);
        let head = if architecture.tied_head { head.tied_weight(embedding.weight()) } else { head };
        Ok(Self {
            tables: [Some(embedding), positions.transpose()?, types.transpose()?],
            dropout: Dropout::new(scope.at("embedding"), architecture.embedding_dropout as f32)?,
            layers: (0..architecture.layers).map(layer).collect::<Result<_>>()?,
            norm: norm.build(scope.at("norm"))?,
            head: architecture.causal.then(|| head.build(scope.at(HEAD))).transpose()?,
            parallel: parallel.clone(),
            vocabulary,
            architecture,
            family: None,
            origin: None,
            adapters: Vec::new(),
        })
    }

    /// Its sizes and options.
    pub fn architecture(&self) -> &Architecture {
        &self.architecture
    }

    /// The layers, in order.
    pub fn layers(&self) -> &[TransformerLayer] {
        &self.layers
    }

    /// The tokens that end a text, by the folder's `eos_token_id`.
    pub fn stop_tokens(&self) -> &[u32] {
        self.origin.as_ref().map_or(&[], |origin| &origin.stop_tokens)
    }

    /// If the checkpoint is meant to run with FP8 activations, the recipe that comes nearest to its own.
    ///
    /// Activations follow the context's recipe alone, so pass this one to it. Static scales are already in place.
    pub fn stored_recipe(&self) -> Option<Recipe> {
        self.origin.as_ref()?.recipe
    }

    /// For each token, the next one's logits, or the last hidden state if the model is not causal.
    pub fn forward(&self, cx: &Context, tokens: &Tokens) -> Result<(Tensor, ModelSaved)> {
        let (output, saved) = self.forward_sharded(cx, tokens)?;
        Ok((if self.head.is_some() { self.gather_logits(cx, &output)? } else { output }, saved))
    }

    pub(super) fn gather_logits(&self, cx: &Context, own: &Tensor) -> Result<Tensor> {
        cx.attempt(NAME, || cx.group(&self.vocabulary).all_gather(own, 1, self.architecture.vocabulary_size)?.wait())
    }

    /// With only this rank's logits.
    pub(super) fn forward_sharded(&self, cx: &Context, tokens: &Tokens) -> Result<(Tensor, ModelSaved)> {
        let (hidden, saved) = self.hidden_states(cx, tokens)?;
        let Some(head) = &self.head else { return Ok((hidden, saved)) };
        let (logits, head) = head.forward(&cx.with_recipe(None)?, &hidden)?;
        Ok((logits, ModelSaved { head: Some(head), ..saved }))
    }

    /// The forward pass without the head.
    pub fn hidden_states(&self, cx: &Context, tokens: &Tokens) -> Result<(Tensor, ModelSaved)> {
        cx.attempt(NAME, || {
            let total = tokens.ids.len();
            let mut offsets = vec![0];
            let mut positions = Vec::new();
            ensure!(
                total <= MAX_SEQUENCE,
                Shape,
                NAME,
                "there are {total} tokens; one call takes at most {MAX_SEQUENCE}"
            );
            for rows in tokens.rows() {
                offsets.push(rows.end as i32);
                positions.extend(self.positions(0, &tokens.ids[rows])?);
            }
            let batch = Batch::packed(&Tensor::from_slice(cx.device(), &[offsets.len()], &offsets)?);
            let cx = cx.with_batch(batch.sequence_length(total).first_sample(cx.batch().first_sample));
            self.run(&cx, &self.indices(cx.device(), tokens, &positions)?, &AttentionInputs::default())
        })
    }

    /// The positions of `ids`, which follow `earlier` tokens.
    pub(super) fn positions(&self, earlier: usize, ids: &[u32]) -> Result<Vec<u32>> {
        let length = earlier + ids.len();
        let most = self.architecture.max_tokens();
        ensure!(length <= most, Shape, NAME, "a sequence has {length} tokens, but the model has only {most} positions");
        let Some(padding) = self.architecture.positions_after_padding else {
            return Ok((earlier as u32..length as u32).collect());
        };
        let next = |last: &mut u32, &id: &u32| {
            *last += u32::from(id != padding);
            Some(if id == padding { padding } else { *last })
        };
        Ok(ids.iter().scan(padding + earlier as u32, next).collect())
    }

    /// The hidden states of tokens that `cx` describes as packed.
    pub(super) fn run(
        &self,
        cx: &Context,
        indices: &[Tensor],
        inputs: &AttentionInputs,
    ) -> Result<(Tensor, ModelSaved)> {
        let (embedded, tables) = self.embed(cx, indices)?;
        let first = self.architecture.post_norm.then(|| self.norm.forward(cx, &embedded)).transpose()?;
        let (hidden, dropout) = self.dropout.forward(cx, first.as_ref().map_or(&embedded, |normed| &normed.0))?;
        let mut hidden = ops::scatter_sequence(cx, &self.parallel, &hidden)?;
        let mut layers = Vec::new();
        for layer in &self.layers {
            let (outputs, saved) = layer.forward_with(cx, &hidden, inputs)?;
            hidden = outputs.output;
            layers.push(saved);
        }
        let hidden = ops::gather_sequence(cx, &self.parallel, &hidden)?;
        let (hidden, norm) = match first {
            Some((_, saved)) => (hidden, saved),
            None => self.norm.forward(cx, &hidden)?,
        };
        Ok((hidden, ModelSaved { batch: cx.batch().clone(), tables, dropout, layers, norm, head: None }))
    }

    /// The rows to look up, for each table that the model has.
    pub(super) fn indices(&self, device: &Device, tokens: &Tokens, positions: &[u32]) -> Result<Vec<Tensor>> {
        ensure!(
            tokens.types.is_none() || self.tables[2].is_some(),
            Config,
            NAME,
            "token types came, but the model has none"
        );
        let zeros = vec![0; tokens.ids.len()];
        let mut all = Vec::new();
        let lists = [
            ("token id", &tokens.ids[..]),
            ("position", positions),
            ("token type", tokens.types.as_ref().unwrap_or(&zeros)),
        ];
        for (table, (what, ids)) in self.tables.iter().zip(lists) {
            let Some(table) = table else { continue };
            // Checked here, so that a GPU refuses before a cache has changed.
            let rows = table.weight().global_shape()[0];
            let bad = ids.iter().find(|&&id| id as usize >= rows);
            ensure!(bad.is_none(), Data, NAME, "the {what} {} is out of range; use 0..{rows}", bad.unwrap_or(&0));
            all.push(Tensor::from_slice::<i32>(device, &[ids.len()], bytemuck::cast_slice(ids))?);
        }
        Ok(all)
    }

    fn embed(&self, cx: &Context, indices: &[Tensor]) -> Result<(Tensor, Vec<EmbeddingSaved>)> {
        let mut sum = None;
        let mut all_saved = Vec::new();
        for (table, ids) in self.tables.iter().flatten().zip(indices) {
            let (vectors, saved) = table.forward(cx, ids)?;
            sum = Some(sum.map_or_else(|| Ok(vectors.clone()), |sum| ops::add(&sum, &vectors))?);
            all_saved.push(saved);
        }
        Ok((sum.expect("every model has a table of tokens"), all_saved))
    }

    pub(super) fn head(&self) -> Result<&Linear> {
        self.head.as_ref().ok_or_else(|| error!(Config, NAME, "this model is an encoder, which predicts no next token"))
    }

    /// Adds to the parameters' gradients, given the gradient of what the forward pass returned.
    pub fn backward(&self, cx: &Context, saved: ModelSaved, gradient: &Tensor) -> Result<()> {
        if saved.head.is_none() || self.vocabulary.size() == 1 {
            return self.backward_sharded(cx, saved, gradient.clone(), None);
        }
        let shape = gradient.shape();
        let classes = self.architecture.vocabulary_size;
        let own = cx.attempt(NAME, || {
            ensure!(shape.columns() == classes, Shape, NAME, "the gradient has shape {shape}, for {classes} logits");
            ops::narrow(gradient, 1, self.vocabulary.shard(classes))
        });
        self.backward_sharded(cx, saved, own?, None)
    }

    /// It takes the gradient, so that one of logits is freed before the layers run.
    pub(super) fn backward_sharded(
        &self,
        cx: &Context,
        saved: ModelSaved,
        mut gradient: Tensor,
        of_balance: Option<Tensor>,
    ) -> Result<()> {
        let cx = &cx.with_batch(saved.batch);
        cx.attempt(NAME, || {
            ensure!(saved.layers.len() == self.layers.len(), State, NAME, "the saved value is another module's");
            if let Some(head) = saved.head {
                gradient = self.head()?.backward(cx, head, &gradient)?;
            }
            let (first, last) =
                if self.architecture.post_norm { (Some(saved.norm), None) } else { (None, Some(saved.norm)) };
            let through_norm = |saved: Option<NormSaved>, gradient: Tensor| match saved {
                Some(saved) => self.norm.backward(cx, saved, &gradient),
                None => Ok(gradient),
            };
            gradient = ops::scatter_sequence(cx, &self.parallel, &through_norm(last, gradient)?)?;
            for (layer, saved) in self.layers.iter().zip(saved.layers).rev() {
                let arriving = of_balance.iter().fold(OutputGradients::new(&gradient), OutputGradients::balancing_loss);
                gradient = layer.backward_with(cx, saved, arriving)?.input;
            }
            gradient = ops::scatter_sequence_backward(cx, &self.parallel, &gradient)?;
            gradient = through_norm(first, self.dropout.backward(cx, saved.dropout, &gradient)?)?;
            self.tables
                .iter()
                .flatten()
                .zip(saved.tables)
                .try_for_each(|(table, saved)| table.backward(cx, saved, &gradient))
        })
    }
}

impl Module for Model {
    fn visit(&self, visitor: &mut Visitor) {
        (&self.tables, &self.layers, &self.norm, &self.head).visit(visitor);
    }
}
