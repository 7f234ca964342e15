//! `Model`: embeddings, a stack of blocks and an LM head, whose forward pass runs on a tape.

use std::any::Any;
use std::sync::Arc;

use super::embeddings::Embeddings;
use super::import::Origin;
use super::learning::LearningHistory;
use super::names::{HEAD, OUTPUT_PROJECTION, ParameterPath, TOKEN_EMBEDDING};
use super::options::compression_for_module;
use super::peft::Adapters;
use super::stages::Stages;
use super::{Architecture, BlockSite, Family, ModelOptions, Tokens};
use crate::autograd::{GatheredGradient, OutputHandle, Tape, Var};
use crate::blocks::Block;
use crate::comm::{Group, Parallel};
use crate::device::Device;
use crate::error::{Result, ensure, error};
use crate::fp8::Recipe;
use crate::kernels::attention::MAX_SEQUENCE_LENGTH;
use crate::modules::{AttentionInputs, Linear, LinearBuilder, Norm, TransformerLayer};
use crate::ops::Dropout;
use crate::tensor::Tensor;
use crate::train::{Batch, Context, Init, Module, Parameter, Scope, Visitor};

pub(super) const NAME: &str = "Model";
/// Logits are `[tokens, vocabulary]`.
const VOCABULARY_AXIS: usize = 1;

/// A transformer that maps token ids to logits or, if it is an encoder, to hidden states.
///
/// Its parameters are under `embedding`, `positions`, `token_types`, `layers.N`, `norm` and `head`, and in some
/// families `embedding_norm`, `project_in` and `project_out`. An FP8 recipe applies only to the layers. Every rank gets
/// the whole output. Threads can share one model for inference.
#[derive(Debug)]
pub struct Model {
    pub(super) architecture: Architecture,
    pub(super) parallel: Parallel,
    /// The ranks that shard the token embedding and the LM head.
    pub(super) vocabulary_group: Group,
    pub(super) stages: Stages,
    pub(super) embeddings: Embeddings,
    embedding_dropout: Dropout,
    embedding_norm: Option<Norm>,
    blocks: Vec<Arc<dyn Block>>,
    /// Clones of the blocks, if they are all of this type.
    transformer_layers: Vec<TransformerLayer>,
    final_norm: Option<Norm>,
    /// It takes the hidden states to the token embedding's width, if that is another.
    output_projection: Option<Linear>,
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
    /// It tells one model from another.
    token_weight: Parameter,
    tape: Tape,
    output: OutputHandle,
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
        Ok(Self { family: options.family.as_ref().map(|family| family.for_architecture(&model.architecture)), ..model })
    }

    /// Builds the modules. Their weights come from `scope`, which either initialises or imports them.
    pub(super) fn build(architecture: Architecture, scope: Scope, options: &ModelOptions) -> Result<Self> {
        architecture.check()?;
        let layer_count = architecture.layers;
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

        let pipeline = &options.pipeline;
        let stages = Stages::new(pipeline, &architecture)?;
        let scope = scope.with_sharding(&options.sharding);
        let first_scope = pipeline.stage_scope(&scope, 0);
        let last_scope = pipeline.stage_scope(&scope, pipeline.last_stage());
        let is_tied = architecture.causal && architecture.tied_head;
        let token_scope = if is_tied { pipeline.tied_scope(&scope) } else { first_scope.clone() };

        let embeddings = Embeddings::new(&architecture, &first_scope, &token_scope, &vocabulary_parallel)?;
        let embedding_dropout = Dropout::new(scope.at(TOKEN_EMBEDDING), architecture.embedding_dropout as f32)?;

        let norm = |exists: bool, scope: Scope| exists.then(|| architecture.norm().build(scope)).transpose();
        // The one norm of a post-norm model has the path that others give to their last.
        let embedding_norm_path = if architecture.post_norm { "norm" } else { "embedding_norm" };
        let embedding_norm = norm(architecture.has_embedding_norm(), first_scope.at(embedding_norm_path))?;

        let mut blocks = Vec::new();
        for (index, recompute) in recompute.into_iter().enumerate() {
            let scope = pipeline.stage_scope(&scope, stages.of_layer(index)).at("layers").at(index);
            let site = BlockSite { architecture: &architecture, index, scope, parallel: &parallel };
            blocks.push(options.build_block(site, recompute)?);
        }
        let as_transformer_layer = |block: &Arc<dyn Block>| (block.as_ref() as &dyn Any).downcast_ref().cloned();
        let transformer_layers = blocks.iter().map(as_transformer_layer).collect::<Option<_>>().unwrap_or_default();

        let final_norm = norm(architecture.has_final_norm(), last_scope.at("norm"))?;
        let output_projection = projection_builder(architecture.hidden_size, architecture.embedding_width());
        let output_projection =
            output_projection.map(|builder| builder.build(last_scope.at(OUTPUT_PROJECTION))).transpose()?;

        let mut head = None;
        if architecture.causal {
            let mut builder = head_builder(&architecture, &vocabulary_group);
            if architecture.tied_head {
                builder = builder.tied_weight(embeddings.token_weight());
            }
            head = Some(builder.build(last_scope.at(HEAD))?);
        }

        Ok(Self {
            architecture,
            parallel,
            vocabulary_group,
            stages,
            embeddings,
            embedding_dropout,
            embedding_norm,
            blocks,
            transformer_layers,
            final_norm,
            output_projection,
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
        self.stages.check_one_rank("untying the LM head")?;
        let tied = self.embeddings.token_weight();
        let builder = head_builder(&self.architecture, &self.vocabulary_group).init(Init::Constant(0.0));
        let head = builder.build(self.options.scope(tied.device()).with_sharding(&self.options.sharding).at(HEAD))?;
        head.weight().set_value(&tied.value()?)?;
        head.weight().set_frozen(tied.is_frozen());
        if let Some(compression) = tied.compression() {
            head.weight().compress(compression)?;
        }
        if let Some((bias, old_bias)) = head.bias().zip(self.head()?.bias()) {
            bias.set_value(&old_bias.value()?)?;
            bias.set_frozen(old_bias.is_frozen());
        }
        Ok(head)
    }

    /// The model's sizes and options.
    pub fn architecture(&self) -> &Architecture {
        &self.architecture
    }

    /// The layers, in order, if they are all `TransformerLayer`s. Otherwise it is empty, as for Gemma 2.
    pub fn layers(&self) -> &[TransformerLayer] {
        &self.transformer_layers
    }

    /// The layers, in order, whatever their type. In a pipeline, those of other ranks have no values.
    pub fn blocks(&self) -> &[Arc<dyn Block>] {
        &self.blocks
    }

    /// The token embedding's weight, to which a head of your own can be tied.
    pub fn token_embedding(&self) -> &Parameter {
        self.embeddings.token_weight()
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
        let tape = Tape::new(cx);
        let output = self.forward_on(&tape, tokens)?;
        self.with_saved(tape, &output)
    }

    /// [`Self::forward`] on a tape, for a loss of your own. [`Tape::backward`] then takes the place of
    /// [`Self::backward`].
    pub fn forward_on(&self, tape: &Tape, tokens: &Tokens) -> Result<Var> {
        self.through_all_stages(tape, tokens, |hidden_states| {
            if self.head.is_some() { self.logits(tape, &hidden_states) } else { Ok(hidden_states) }
        })
    }

    /// Runs the LM head, and all-gathers the ranks' shards of the vocabulary.
    pub(super) fn logits(&self, tape: &Tape, hidden_states: &Var) -> Result<Var> {
        let mut logits = tape.with_recipe(None)?.forward(self.head()?, hidden_states)?;
        tape.context().attempt(NAME, || {
            if let Some(cap) = self.architecture.logit_soft_cap {
                logits = logits.soft_cap(cap as f32)?;
            }
            let classes = self.architecture.vocabulary_size;
            tape.all_gather(&self.vocabulary_group, &logits, VOCABULARY_AXIS, classes, GatheredGradient::Whole)
        })
    }

    /// Runs the forward pass without the LM head, and returns each token's last hidden state.
    pub fn hidden_states(&self, cx: &Context, tokens: &Tokens) -> Result<(Tensor, ModelSaved)> {
        let tape = Tape::new(cx);
        let hidden_states = self.hidden_states_on(&tape, tokens)?;
        self.with_saved(tape, &hidden_states)
    }

    fn with_saved(&self, tape: Tape, output: &Var) -> Result<(Tensor, ModelSaved)> {
        let token_weight = self.embeddings.token_weight().clone();
        Ok((output.value().clone(), ModelSaved { token_weight, output: tape.handle(NAME, output)?, tape }))
    }

    /// [`Self::hidden_states`] on a tape, for a head of your own.
    pub fn hidden_states_on(&self, tape: &Tape, tokens: &Tokens) -> Result<Var> {
        self.through_all_stages(tape, tokens, Ok)
    }

    /// What `finish` makes of the last hidden states. In a pipeline it runs on the last stage, and all get its result.
    pub(super) fn through_all_stages(
        &self,
        tape: &Tape,
        tokens: &Tokens,
        finish: impl Fn(Var) -> Result<Var>,
    ) -> Result<Var> {
        let pipeline = &self.stages.pipeline;
        if pipeline.group().size() == 1 {
            return finish(self.forward_stage(tape, tokens, 0, None)?);
        }
        let cx = tape.context();
        if cx.saves() {
            let message = "a pipeline saves nothing for a backward pass of your own; call learn, or infer";
            return cx.attempt(NAME, || Err(error!(State, NAME, "{message}")));
        }
        let run_stage = |stage, input: Option<Tensor>| {
            let output = self.forward_stage(tape, tokens, stage, input.map(Var::from))?;
            Ok(if stage == pipeline.last_stage() { finish(output)? } else { output }.value().clone())
        };
        pipeline.infer(cx, run_stage).map(Var::from)
    }

    /// Runs one pipeline stage on the output of the stage before, if there is one.
    pub(super) fn forward_stage(&self, tape: &Tape, tokens: &Tokens, stage: usize, input: Option<Var>) -> Result<Var> {
        let cx = tape.context();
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
            let tape = &tape.with_context(&cx.with_batch(batch));

            let input = match input {
                Some(input) => input,
                None => self.embed(tape, &self.embeddings.upload_ids(cx.device(), tokens, &position_ids)?)?,
            };
            self.run_layers(tape, stage, input, &AttentionInputs::default())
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
            let offset = self.architecture.position_offset;
            return Ok(((offset + past_length) as u32..(offset + length) as u32).collect());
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

    /// The forward pass up to the LM head, for tokens whose packing the tape's context describes.
    pub(super) fn forward_packed(
        &self,
        tape: &Tape,
        embedding_ids: &[Tensor],
        attention_inputs: &AttentionInputs,
    ) -> Result<Var> {
        self.stages.check_one_rank("generation")?;
        let batch = Batch { needs_cache: attention_inputs.has_cache(), ..tape.context().batch().clone() };
        let tape = &tape.with_context(&tape.context().with_batch(batch));

        self.run_layers(tape, 0, self.embed(tape, embedding_ids)?, attention_inputs)
    }

    /// This rank's shard of the sequence's embeddings, which every rank computes for all tokens.
    fn embed(&self, tape: &Tape, embedding_ids: &[Tensor]) -> Result<Var> {
        let mut hidden_states = self.embeddings.forward(tape, embedding_ids)?;
        if let Some(norm) = &self.embedding_norm {
            hidden_states = tape.forward(norm, hidden_states)?;
        }
        hidden_states = tape.forward(&self.embedding_dropout, hidden_states)?;

        tape.scatter_sequence(&self.parallel, &hidden_states)
    }

    /// Runs the layers of `stage` on this rank's shard of the sequence. The last stage goes on to the LM head's input.
    fn run_layers(
        &self,
        tape: &Tape,
        stage: usize,
        mut hidden_states: Var,
        attention_inputs: &AttentionInputs,
    ) -> Result<Var> {
        for index in self.stages.layers[stage].clone() {
            let output = self.blocks[index].forward_on(tape, &hidden_states, attention_inputs)?;
            let (found, expected) = (output.shape(), hidden_states.shape());
            ensure!(found == expected, Shape, NAME, "layer {index} turned the shape {expected} into {found}");
            hidden_states = output;
        }
        if stage < self.stages.pipeline.last_stage() {
            return Ok(hidden_states);
        }

        hidden_states = tape.gather_sequence(&self.parallel, &hidden_states, GatheredGradient::Whole)?;

        if let Some(norm) = &self.final_norm {
            hidden_states = tape.forward(norm, hidden_states)?;
        }
        if let Some(projection) = &self.output_projection {
            hidden_states = tape.with_recipe(None)?.forward(projection, hidden_states)?;
        }
        Ok(hidden_states)
    }

    /// Visits the modules of the selected pipeline stages.
    pub(super) fn visit_stages(&self, visitor: &mut Visitor, is_selected: impl Fn(usize) -> bool) {
        let has_first = is_selected(0);
        has_first.then_some(&self.embeddings).visit(visitor);
        for (_, layers) in self.stages.layers.iter().enumerate().filter(|&(stage, _)| is_selected(stage)) {
            self.blocks[layers.clone()].visit(visitor);
        }
        // Programs index `parameters()`, in which BERT's norm of the embeddings follows the layers.
        has_first.then_some(&self.embedding_norm).visit(visitor);
        is_selected(self.stages.pipeline.last_stage())
            .then_some((&self.final_norm, &self.output_projection, &self.head))
            .visit(visitor);
    }

    /// The LM head, or an error if the model is an encoder.
    pub(super) fn head(&self) -> Result<&Linear> {
        self.head.as_ref().ok_or_else(|| error!(Config, NAME, "this model is an encoder, which predicts no next token"))
    }

    /// Runs the backward pass, given the gradient of what [`Self::forward`] or [`Self::hidden_states`] returned. It
    /// adds to the parameters' gradients.
    pub fn backward(&self, cx: &Context, saved: ModelSaved, grad_output: &Tensor) -> Result<()> {
        let ModelSaved { token_weight, tape, output } = saved;
        cx.attempt(NAME, || {
            ensure!(
                token_weight == *self.embeddings.token_weight(),
                State,
                NAME,
                "the saved value is another module's"
            );
            tape.run_backward(NAME, cx, vec![output.seed(NAME, cx, grad_output.clone())?]).map(drop)
        })
    }
}

/// The linear between the token embedding's width and the hidden size, if they differ.
pub(super) fn projection_builder(in_features: usize, out_features: usize) -> Option<LinearBuilder> {
    (in_features != out_features).then(|| Linear::builder(in_features, out_features).bias(false))
}

pub(super) fn head_builder(architecture: &Architecture, vocabulary_group: &Group) -> LinearBuilder {
    Linear::builder(architecture.embedding_width(), architecture.vocabulary_size)
        .bias(architecture.head_bias)
        .column_parallel(Parallel::tensor(vocabulary_group.clone()))
}

impl Module for Model {
    fn visit(&self, visitor: &mut Visitor) {
        self.visit_stages(visitor, |stage| self.stages.pipeline.holds(stage));
    }
}
