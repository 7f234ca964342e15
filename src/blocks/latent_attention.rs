//! `LatentAttention`: the multi-head latent attention (MLA) of DeepSeek-V2 and V3.

use super::Block;
use crate::autograd::{Tape, Var};
use crate::comm::Parallel;
use crate::error::{Result, ensure};
use crate::fp8::Role;
use crate::impl_module;
use crate::modules::{
    AttentionInputs, DotProductAttention, DotProductAttentionBuilder, LayerNormLinear, LayerNormLinearBuilder, Linear,
    LinearBuilder, MaskType, Normalization, Window, setters,
};
use crate::ops::Rope;
use crate::plan::{Cost, Workload};
use crate::tensor::Shape;
use crate::train::Scope;

/// Self-attention whose keys and values, and optionally queries, are projected up from a narrow latent vector.
///
/// A head's query and key each have channels without position, and then channels that RoPE rotates. The key's rotated
/// channels are the same for all heads. Values have a size of their own. A KV cache holds the keys and values of each
/// head, and not the latent.
///
/// Its parameters are under `query` (or `query_down` and `query_up`), `kv_down`, `kv_up` and `proj`. Tensor parallelism
/// shards the heads, and replicates the two down-projections.
///
/// ```
/// # use ottava::prelude::*;
/// # let device = Device::cpu()?;
/// # let tape = Tape::new(&Context::inference(&device, None)?);
/// use ottava::blocks::{LatentAttention, LatentSizes};
///
/// let sizes =
///     LatentSizes { query_rank: Some(24), kv_rank: 16, plain_channels: 8, rope_channels: 4, value_channels: 6 };
/// let attention = LatentAttention::builder(32, 4, sizes).build(Scope::new(&device, 0))?;
/// let x = tape.input(&ops::random_normal(&device, &[10, 2, 32], DType::F32, 0)?)?;
/// assert_eq!(attention.forward_on(&tape, &x, &AttentionInputs::default())?.shape(), x.shape());
/// # Ok::<(), ottava::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct LatentAttention {
    /// It makes the queries, or their latent if there is a `query_up`.
    query: Linear,
    query_up: Option<LayerNormLinear>,
    /// It makes the latent, and then the keys' rotated channels.
    kv_down: Linear,
    /// For each head, it makes the key's plain channels and then the value.
    kv_up: LayerNormLinear,
    core_attention: DotProductAttention,
    proj: Linear,
    settings: LatentAttentionBuilder,
}

impl_module!(LatentAttention { query, query_up, kv_down, kv_up, core_attention, proj, settings: _ });

/// The widths in a [`LatentAttention`], each with its key in DeepSeek's config.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LatentSizes {
    /// `q_lora_rank`: the queries' latent. With `None`, one linear makes the queries.
    pub query_rank: Option<usize>,
    /// `kv_lora_rank`: the latent of the keys and values.
    pub kv_rank: usize,
    /// `qk_nope_head_dim`: a query's and a key's channels that are not rotated.
    pub plain_channels: usize,
    /// `qk_rope_head_dim`: those that are.
    pub rope_channels: usize,
    /// `v_head_dim`
    pub value_channels: usize,
}

/// The settings of a [`LatentAttention`].
#[derive(Clone, Debug)]
#[must_use]
pub struct LatentAttentionBuilder {
    hidden_size: usize,
    heads: usize,
    sizes: LatentSizes,
    rope: Rope,
    softmax_scale: Option<f32>,
    mask_type: MaskType,
    window: Window,
    dropout: f32,
    epsilon: f32,
    has_bias: bool,
    parallel: Parallel,
}

impl LatentAttentionBuilder {
    setters! {
        /// The rotation of the rotated channels. Default: a base of 10,000, with interleaved pairs.
        rope: Rope => rope;
        /// What the scores are multiplied by. Default: one over the square root of a key's channels.
        softmax_scale: f32 => softmax_scale;
        /// Which keys a query may attend to. Default: causal.
        mask_type: MaskType => mask_type;
        /// Limits attention to a sliding window. Default: no limit.
        window: Window => window;
        /// The dropout probability of the attention weights. Default: 0.
        attention_dropout: f32 => dropout;
        /// The constant under the square root of the latents' RMSNorms. Default: 1e-6.
        epsilon: f32 => epsilon;
        /// Whether the down-projections and the output projection have biases. Default: no.
        bias: bool => has_bias;
        /// The ranks that share the module. Default: one rank.
        parallel: Parallel => parallel;
    }

    /// Builds the module, with its parameters in `scope`.
    pub fn build(self, scope: Scope) -> Result<LatentAttention> {
        self.check(&scope.module_name("LatentAttention"))?;
        scope.transaction(|| {
            let core_attention = self.core(self.key_channels()).build(scope.at("core_attention"))?;
            let query_name = if self.sizes.query_rank.is_some() { "query_down" } else { "query" };
            Ok(LatentAttention {
                query: self.query().build(scope.at(query_name))?,
                query_up: self.query_up().map(|builder| builder.build(scope.at("query_up"))).transpose()?,
                kv_down: self.kv_down().build(scope.at("kv_down"))?,
                kv_up: self.kv_up().build(scope.at("kv_up"))?,
                core_attention,
                proj: self.proj().build(scope.at("proj"))?,
                settings: self.clone(),
            })
        })
    }

    /// Estimates the module's FLOPs, memory and communication under `workload`, without building it.
    pub fn cost(&self, workload: &Workload) -> Result<Cost> {
        self.check("LatentAttention")?;
        let mut cost = self.query().cost(workload)?;
        if let Some(query_up) = self.query_up() {
            cost = cost.then(query_up.cost(workload)?);
        }
        cost = cost.then(self.kv_down().cost(workload)?).then(self.kv_up().cost(workload)?);

        let rope_channels = self.sizes.rope_channels as f64;
        let shared_key = Cost {
            forward_traffic: workload.all_gather_traffic(workload.full_activation_bytes(rope_channels)),
            backward_traffic: workload.reduce_traffic(rope_channels),
            ..Cost::default()
        };
        // One product is as wide as the keys and the other as the values, so their mean gives the work and the memory.
        let core = self.core((self.key_channels() + self.sizes.value_channels).div_ceil(2)).cost(workload)?;
        Ok(cost.then(shared_key).then(core).then(self.proj().cost(workload)?))
    }

    fn check(&self, name: &str) -> Result<()> {
        let LatentSizes { query_rank, kv_rank, plain_channels, rope_channels, value_channels } = self.sizes;
        let sizes = [query_rank.unwrap_or(1), kv_rank, plain_channels, rope_channels, value_channels];
        ensure!(!sizes.contains(&0), Config, name, "a size in {:?} is 0; use at least 1", self.sizes);
        for size in sizes {
            // This fails if the width of a projection could overflow.
            Shape::new(&[2, self.heads.max(1), size])?;
        }
        self.rope.checked_pairs(rope_channels, None).map(drop)
    }

    fn key_channels(&self) -> usize {
        self.sizes.plain_channels + self.sizes.rope_channels
    }

    fn query(&self) -> LinearBuilder {
        match self.sizes.query_rank {
            Some(rank) => self.down_projection(rank),
            None => Linear::builder(self.hidden_size, self.heads * self.key_channels())
                .bias(false)
                .column_parallel(self.parallel.clone()),
        }
    }

    fn query_up(&self) -> Option<LayerNormLinearBuilder> {
        Some(self.up_projection(self.sizes.query_rank?, self.key_channels()))
    }

    fn kv_down(&self) -> LinearBuilder {
        self.down_projection(self.sizes.kv_rank + self.sizes.rope_channels)
    }

    fn kv_up(&self) -> LayerNormLinearBuilder {
        self.up_projection(self.sizes.kv_rank, self.sizes.plain_channels + self.sizes.value_channels)
    }

    fn down_projection(&self, out_features: usize) -> LinearBuilder {
        Linear::builder(self.hidden_size, out_features).bias(self.has_bias).replicated(self.parallel.clone())
    }

    fn up_projection(&self, rank: usize, channels_per_head: usize) -> LayerNormLinearBuilder {
        LayerNormLinear::builder(rank, self.heads * channels_per_head)
            .normalization(Normalization::Rms)
            .epsilon(self.epsilon)
            .bias(false)
            .column_parallel(self.parallel.clone())
    }

    fn core(&self, channels: usize) -> DotProductAttentionBuilder {
        let core = DotProductAttention::builder(self.heads, channels)
            .mask_type(self.mask_type)
            .window(self.window)
            .attention_dropout(self.dropout)
            .parallel(self.parallel.clone());
        match self.softmax_scale {
            Some(scale) => core.softmax_scale(scale),
            None => core,
        }
    }

    fn proj(&self) -> LinearBuilder {
        Linear::builder(self.heads * self.sizes.value_channels, self.hidden_size)
            .bias(self.has_bias)
            .row_parallel(self.parallel.clone())
    }
}

impl LatentAttention {
    /// Starts a builder. `hidden_size` and the number of `heads` are global, before any tensor-parallel sharding.
    pub fn builder(hidden_size: usize, heads: usize, sizes: LatentSizes) -> LatentAttentionBuilder {
        LatentAttentionBuilder {
            hidden_size,
            heads,
            sizes,
            rope: Rope::new(10_000.0).interleaved(true),
            softmax_scale: None,
            mask_type: MaskType::Causal,
            window: Window::default(),
            dropout: 0.0,
            epsilon: 1e-6,
            has_bias: false,
            parallel: Parallel::default(),
        }
    }

    fn projections(&self) -> impl Iterator<Item = &Linear> {
        let query_up = self.query_up.as_ref().map(LayerNormLinear::linear);
        [&self.query, &self.kv_down, self.kv_up.linear(), &self.proj].into_iter().chain(query_up)
    }

    /// Applies RoPE to `states`, which are `[tokens.., heads, channels]`.
    fn rotate(&self, tape: &Tape, states: &Var) -> Result<Var> {
        let parallel = &self.settings.parallel;
        if parallel.has_ring() {
            let cx = tape.context().for_ring_shard("LatentAttention", parallel, states.value())?;
            return tape.with_context(&cx).rope(self.settings.rope, states);
        }
        // RoPE counts positions along the whole sequence, so context-parallel ranks first trade tokens for heads.
        let layout = tape.context().batch().layout();
        let group = parallel.context();
        let by_heads = tape.all_to_all(group, states, layout.sequence_axis(), layout.token_axes())?;
        let rotated = tape.rope(self.settings.rope, &by_heads)?;
        tape.all_to_all(group, &rotated, layout.token_axes(), layout.sequence_axis())
    }
}

impl Block for LatentAttention {
    fn forward_on(&self, tape: &Tape, input: &Var, attention: &AttentionInputs) -> Result<Var> {
        let LatentSizes { kv_rank, plain_channels, rope_channels, value_channels, .. } = self.settings.sizes;
        let feature_axis = tape.context().batch().layout().token_axes();
        let channel_axis = feature_axis + 1;
        ensure!(
            input.shape().len() == feature_axis + 1,
            Shape,
            "LatentAttention",
            "the input has shape {}; the batch's layout needs {feature_axis} token axes and the hidden one",
            input.shape()
        );

        // The queries.
        let mut query = tape.forward(&self.query, input)?;
        if let Some(query_up) = &self.query_up {
            query = tape.forward(query_up, query)?;
        }
        let query = query.split_heads(plain_channels + rope_channels)?;
        let [plain_query, rope_query] = query.split(channel_axis, [plain_channels, rope_channels])?;
        let query = Var::concatenate(&[plain_query, self.rotate(tape, &rope_query)?], channel_axis)?;

        // The keys and the values.
        let [latent, rope_key] = tape.forward(&self.kv_down, input)?.split(feature_axis, [kv_rank, rope_channels])?;
        let key_value = tape.forward(&self.kv_up, latent)?.split_heads(plain_channels + value_channels)?;
        let [plain_key, value] = key_value.split(channel_axis, [plain_channels, value_channels])?;
        let rope_key = tape.enter_tensor_parallel(&self.settings.parallel, &rope_key)?;
        let rope_key = rope_key.split_heads(rope_channels)?.broadcast(rope_query.shape())?;
        let key = Var::concatenate(&[plain_key, self.rotate(tape, &rope_key)?], channel_axis)?;

        let core_cx =
            tape.context().for_attention_between(self.projections().map(|linear| linear.scaling(Role::Input)));
        let context =
            tape.with_context(&core_cx).attention(&self.core_attention, [&query, &key, &value], None, attention)?;
        tape.forward(&self.proj, context)
    }
}
