//! `Model`: embeddings, a stack of transformer layers and an LM head, with its forward and backward passes.

use super::embeddings::{Embeddings, TableSaved};
use super::import::Origin;
use super::loss::LearningHistory;
use super::names::{HEAD, ParameterPath, TOKEN_EMBEDDING};
use super::options::compression_for_module;
use super::peft::Adapters;
use super::{Architecture, Family, ModelOptions, Tokens};
use crate::comm::{Group, Parallel};
use crate::device::Device;
use crate::error::{Result, ensure, error};
use crate::fp8::Recipe;
use crate::kernels::attention::MAX_SEQUENCE_LENGTH;
use crate::modules::{
    AttentionInputs, ExpertLoad, Linear, LinearBuilder, LinearSaved, Norm, NormSaved, OutputGradients,
    TransformerLayer, TransformerLayerSaved,
};
use crate::ops::{self, Dropout, DropoutSaved};
use crate::tensor::Tensor;
use crate::train::{Batch, Context, Init, Layer, Module, Scope, Visitor};

pub(super) const NAME: &str = "Model";
/// Logits are `[tokens, vocabulary]`.
const VOCABULARY_AXIS: usize = 1;

/// A transformer that maps token ids to logits or, if it is an encoder, to hidden states.
///
/// Its parameters are under `embedding`, `positions`, `token_types`, `layers.N`, `norm` and `head`. An FP8 recipe
/// applies to the layers, and never to the LM head. Every rank gets the whole output. Threads can share one model for
/// inference.
#[derive(Debug)]
pub struct Model {
    pub(super) architecture: Architecture,
    pub(super) parallel: Parallel,
    /// The ranks that shard the token embedding and the LM head.
    pub(super) vocabulary_group: Group,
    pub(super) embeddings: Embeddings,
    embedding_dropout: Dropout,
    layers: Vec<TransformerLayer>,
    /// In a post-norm model it follows the embeddings. Otherwise it follows the last layer.
    norm: Norm,
    /// An encoder has none.
    pub(super) head: Option<Linear>,
    pub(super) family: Option<Family>,
    /// `None` unless the model was loaded from a folder.
    pub(super) origin: Option<Origin>,
    pub(super) adapters: Adapters,
    /// What the model was built with.
    pub(super) options: ModelOptions,
    pub(super) learning_history: LearningHistory,
}

/// What a [`Model`] saves for backward.
#[derive(Debug)]
pub struct ModelSaved {
    /// How the tokens were packed, which the caller's context does not know.
    batch: Batch,
    embeddings: Vec<TableSaved>,
    embedding_norm: Option<NormSaved>,
    embedding_dropout: DropoutSaved,
    layers: Vec<TransformerLayerSaved>,
    /// Summed over the layers, if they have experts.
    pub(super) expert_load: Option<ExpertLoad>,
    final_norm: Option<NormSaved>,
    head: Option<LinearSaved>,
}

impl Model {
    /// Creates a model with randomly initialised weights.
    pub fn new(architecture: Architecture, device: &Device, options: &ModelOptions) -> Result<Self> {
        let model = Self::build(architecture, options.scope(device), options)?;
        for parameter in model.parameters() {
            // A layer's experts share one buffer, so compressing the first one's weight compresses them all.
            if parameter.shape().len() != 2 || parameter.compression().is_some() {
                continue;
            }
            let module_path = ParameterPath::parse(parameter.path()).module;
            if let Some(compression) = compression_for_module(options.weight_compression, module_path) {
                parameter.compress(compression)?;
            }
        }
        Ok(Self { family: options.family.clone(), ..model })
    }

    /// Builds the modules. Their weights come from `scope`, which either initialises or imports them.
    pub(super) fn build(architecture: Architecture, scope: Scope, options: &ModelOptions) -> Result<Self> {
        architecture.check()?;
        let Architecture { hidden_size, layers: layer_count, .. } = architecture;
        let recompute = options.recompute_by_layer.clone().unwrap_or_else(|| vec![options.recompute; layer_count]);
        ensure!(
            recompute.len() == layer_count,
            Config,
            NAME,
            "recompute_by_layer lists {} layers, but there are {layer_count}",
            recompute.len()
        );
        ensure!(
            !options.is_vocabulary_parallel || options.weight_compression.is_none(),
            Config,
            NAME,
            "compressed weights cannot be vocabulary-parallel; choose one"
        );
        let parallel = options.parallel.clone();
        let vocabulary_group = if options.is_vocabulary_parallel { parallel.group().clone() } else { Group::default() };
        let vocabulary_parallel = Parallel::tensor(vocabulary_group.clone());

        let embeddings = Embeddings::new(&architecture, &scope, &vocabulary_parallel)?;
        let embedding_dropout = Dropout::new(scope.at(TOKEN_EMBEDDING), architecture.embedding_dropout as f32)?;

        let mut layers = Vec::new();
        for (index, recompute) in recompute.into_iter().enumerate() {
            let builder = architecture.layer(index)?.parallel(parallel.clone()).recompute(recompute);
            layers.push(builder.build(scope.at("layers").at(index))?);
        }
        let norm = Norm::builder(hidden_size)
            .normalization(architecture.normalization())
            .epsilon(architecture.epsilon as f32)
            .build(scope.at("norm"))?;

        let mut head = None;
        if architecture.causal {
            let mut builder = head_builder(&architecture, &vocabulary_group);
            if architecture.tied_head {
                builder = builder.tied_weight(embeddings.token_weight());
            }
            head = Some(builder.build(scope.at(HEAD))?);
        }

        Ok(Self {
            architecture,
            parallel,
            vocabulary_group,
            embeddings,
            embedding_dropout,
            layers,
            norm,
            head,
            family: None,
            origin: None,
            adapters: Adapters::default(),
            options: options.clone(),
            learning_history: LearningHistory::default(),
        })
    }

    /// A new LM head whose weight is a copy of the token embedding's, to take the place of a tied one.
    pub(super) fn untied_head(&self) -> Result<Linear> {
        let tied = self.embeddings.token_weight();
        let builder = head_builder(&self.architecture, &self.vocabulary_group).init(Init::Constant(0.0));
        let head = builder.build(self.options.scope(tied.device()).at(HEAD))?;
        head.weight().set_value(&tied.value()?)?;
        head.weight().set_frozen(tied.is_frozen());
        if let Some(compression) = tied.compression() {
            head.weight().compress(compression)?;
        }
        Ok(head)
    }

    /// Whether this is the one rank that writes files and warnings.
    pub(super) fn is_first_rank(&self) -> bool {
        self.parallel.group().rank() == 0 && self.parallel.context().rank() == 0
    }

    /// The model's sizes and options.
    pub fn architecture(&self) -> &Architecture {
        &self.architecture
    }

    /// The transformer layers, in order.
    pub fn layers(&self) -> &[TransformerLayer] {
        &self.layers
    }

    /// The tokens that end a text, from the `eos_token_id` of the folder that the model was loaded from.
    pub fn stop_tokens(&self) -> &[u32] {
        self.origin.as_ref().map_or(&[], |origin| &origin.stop_tokens)
    }

    /// If the checkpoint is meant to run with FP8 activations, the recipe that is closest to how it quantises them.
    ///
    /// Only the context's recipe decides how activations are cast, so pass this one to the context. Any static scales
    /// of the checkpoint are already loaded.
    pub fn stored_recipe(&self) -> Option<Recipe> {
        self.origin.as_ref()?.recipe
    }

    /// Runs the forward pass. It returns one row for each token: the logits of the next token or, if the model is not
    /// causal, the last hidden state.
    pub fn forward(&self, cx: &Context, tokens: &Tokens) -> Result<(Tensor, ModelSaved)> {
        let (hidden_states, saved) = self.hidden_states(cx, tokens)?;
        let Some(head) = &self.head else { return Ok((hidden_states, saved)) };
        let (local_logits, head_saved) = head.forward(&cx.with_recipe(None)?, &hidden_states)?;
        Ok((self.gather_logits(cx, &local_logits)?, ModelSaved { head: Some(head_saved), ..saved }))
    }

    /// All-gathers the ranks' shards of the vocabulary.
    pub(super) fn gather_logits(&self, cx: &Context, local_logits: &Tensor) -> Result<Tensor> {
        let group = cx.group(&self.vocabulary_group);
        cx.attempt(NAME, || group.all_gather(local_logits, VOCABULARY_AXIS, self.architecture.vocabulary_size)?.wait())
    }

    /// Runs the forward pass without the LM head, and returns each token's last hidden state.
    pub fn hidden_states(&self, cx: &Context, tokens: &Tokens) -> Result<(Tensor, ModelSaved)> {
        cx.attempt(NAME, || {
            let total = tokens.ids.len();
            ensure!(
                total <= MAX_SEQUENCE_LENGTH,
                Shape,
                NAME,
                "there are {total} tokens; one call takes at most {MAX_SEQUENCE_LENGTH}"
            );

            let past_length = 0;
            let mut cu_seqlens = vec![0];
            let mut position_ids = Vec::new();
            for rows in tokens.rows() {
                cu_seqlens.push(rows.end as i32);
                position_ids.extend(self.position_ids(past_length, &tokens.ids[rows])?);
            }
            let cu_seqlens = Tensor::from_slice(cx.device(), &[cu_seqlens.len()], &cu_seqlens)?;
            let batch = Batch::packed(&cu_seqlens).sequence_length(total).placed_like(cx.batch());
            let batch = batch.longest_sequence(tokens.rows().map(|rows| rows.len()).max().unwrap_or(0));

            let embedding_ids = self.embeddings.upload_ids(cx.device(), tokens, &position_ids)?;
            self.forward_packed(&cx.with_batch(batch), &embedding_ids, &AttentionInputs::default())
        })
    }

    /// The positions of the tokens `ids`, which follow `past_length` earlier tokens of their sequence.
    pub(super) fn position_ids(&self, past_length: usize, ids: &[u32]) -> Result<Vec<u32>> {
        let length = past_length + ids.len();
        let limit = self.architecture.max_tokens();
        ensure!(
            length <= limit,
            Shape,
            NAME,
            "a sequence has {length} tokens, but the model has only {limit} positions"
        );
        let Some(padding_id) = self.architecture.positions_after_padding else {
            return Ok((past_length as u32..length as u32).collect());
        };

        let mut last_position = padding_id + past_length as u32;
        let mut positions = Vec::with_capacity(ids.len());
        for &id in ids {
            if id == padding_id {
                positions.push(padding_id);
            } else {
                last_position += 1;
                positions.push(last_position);
            }
        }
        Ok(positions)
    }

    /// The forward pass up to the LM head, for tokens whose packing `cx` describes.
    pub(super) fn forward_packed(
        &self,
        cx: &Context,
        embedding_ids: &[Tensor],
        attention_inputs: &AttentionInputs,
    ) -> Result<(Tensor, ModelSaved)> {
        // The embeddings, which every rank computes for all tokens.
        let (mut embedded, embeddings_saved) = self.embeddings.forward(cx, embedding_ids)?;
        let mut embedding_norm_saved = None;
        if self.architecture.post_norm {
            let (ln_out, saved) = self.norm.forward(cx, &embedded)?;
            embedded = ln_out;
            embedding_norm_saved = Some(saved);
        }
        let (mut hidden_states, dropout_saved) = self.embedding_dropout.forward(cx, &embedded)?;

        // The layers, which run on this rank's shard of the sequence.
        hidden_states = ops::scatter_sequence(cx, &self.parallel, &hidden_states)?;
        let mut layers_saved = Vec::new();
        let mut expert_load: Option<ExpertLoad> = None;
        for layer in &self.layers {
            let (outputs, saved) = layer.forward_with(cx, &hidden_states, attention_inputs)?;
            hidden_states = outputs.output;
            layers_saved.push(saved);
            if let Some(load) = outputs.routing.and_then(|routing| routing.load) {
                expert_load = Some(match expert_load {
                    Some(earlier_layers) => earlier_layers.add(&load)?,
                    None => load,
                });
            }
        }
        hidden_states = ops::gather_sequence(cx, &self.parallel, &hidden_states)?;

        // The final norm.
        let mut final_norm_saved = None;
        if !self.architecture.post_norm {
            let (ln_out, saved) = self.norm.forward(cx, &hidden_states)?;
            hidden_states = ln_out;
            final_norm_saved = Some(saved);
        }

        let saved = ModelSaved {
            batch: cx.batch().clone(),
            embeddings: embeddings_saved,
            embedding_norm: embedding_norm_saved,
            embedding_dropout: dropout_saved,
            layers: layers_saved,
            expert_load,
            final_norm: final_norm_saved,
            head: None,
        };
        Ok((hidden_states, saved))
    }

    /// The LM head, or an error if the model is an encoder.
    pub(super) fn head(&self) -> Result<&Linear> {
        self.head.as_ref().ok_or_else(|| error!(Config, NAME, "this model is an encoder, which predicts no next token"))
    }

    /// Runs the backward pass, given the gradient of what [`Self::forward`] or [`Self::hidden_states`] returned. It
    /// adds to the parameters' gradients.
    pub fn backward(&self, cx: &Context, saved: ModelSaved, grad_output: &Tensor) -> Result<()> {
        let has_sharded_logits = saved.head.is_some() && self.vocabulary_group.size() > 1;
        if !has_sharded_logits {
            return self.backward_sharded(cx, saved, grad_output.clone(), None);
        }
        let shape = grad_output.shape();
        let classes = self.architecture.vocabulary_size;
        let grad_local_logits = cx.attempt(NAME, || {
            ensure!(shape.columns() == classes, Shape, NAME, "the gradient has shape {shape}, for {classes} logits");
            ops::narrow(grad_output, VOCABULARY_AXIS, self.vocabulary_group.shard(classes))
        })?;
        self.backward_sharded(cx, saved, grad_local_logits, None)
    }

    /// The backward pass, given the gradient of the hidden states or of this rank's shard of the logits. It takes that
    /// by value, so that it is freed before the layers run.
    pub(super) fn backward_sharded(
        &self,
        cx: &Context,
        saved: ModelSaved,
        grad_output: Tensor,
        grad_probability_sums: Option<Tensor>,
    ) -> Result<()> {
        let cx = &cx.with_batch(saved.batch);
        cx.attempt(NAME, || {
            ensure!(saved.layers.len() == self.layers.len(), State, NAME, "the saved value is another module's");

            // The LM head and the final norm.
            let mut gradient = grad_output;
            if let Some(head_saved) = saved.head {
                gradient = self.head()?.backward(cx, head_saved, &gradient)?;
            }
            if let Some(norm_saved) = saved.final_norm {
                gradient = self.norm.backward(cx, norm_saved, &gradient)?;
            }

            // The layers. Every rank has the same gradient of the gathered sequence, so it just takes its shard.
            // The pass ends where nothing further down is trained.
            let are_embeddings_trained =
                is_trained(&self.embeddings) || (self.architecture.post_norm && is_trained(&self.norm));
            let skipped_layers = if are_embeddings_trained {
                0
            } else {
                self.layers.iter().take_while(|&layer| !is_trained(layer)).count()
            };
            gradient = ops::scatter_sequence(cx, &self.parallel, &gradient)?;
            for (layer, layer_saved) in self.layers.iter().zip(saved.layers).skip(skipped_layers).rev() {
                let mut grad_outputs = OutputGradients::new(&gradient);
                if let Some(grad_probability_sums) = &grad_probability_sums {
                    grad_outputs = grad_outputs.balancing_loss(grad_probability_sums);
                }
                gradient = layer.backward_with(cx, layer_saved, grad_outputs)?.input;
            }
            if !are_embeddings_trained {
                return Ok(());
            }
            gradient = ops::scatter_sequence_backward(cx, &self.parallel, &gradient)?;

            // The embeddings.
            gradient = self.embedding_dropout.backward(cx, saved.embedding_dropout, &gradient)?;
            if let Some(norm_saved) = saved.embedding_norm {
                gradient = self.norm.backward(cx, norm_saved, &gradient)?;
            }
            self.embeddings.backward(cx, saved.embeddings, &gradient)
        })
    }
}

fn is_trained(module: &impl Module) -> bool {
    module.parameters().iter().any(|parameter| !parameter.is_frozen())
}

pub(super) fn head_builder(architecture: &Architecture, vocabulary_group: &Group) -> LinearBuilder {
    Linear::builder(architecture.hidden_size, architecture.vocabulary_size)
        .bias(false)
        .column_parallel(Parallel::tensor(vocabulary_group.clone()))
}

impl Module for Model {
    fn visit(&self, visitor: &mut Visitor) {
        (&self.embeddings, &self.layers, &self.norm, &self.head).visit(visitor);
    }
}
