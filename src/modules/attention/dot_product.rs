//! `DotProductAttention`: softmax attention over given queries, keys and values.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use super::inputs::AttentionType;
use super::kernel_inputs::KernelInputs;
use super::ring::Ring;
use super::settings::AttentionSettings;
use super::{AttentionInputs, Softmax, attention_setters};
use crate::comm::Parallel;
use crate::device::Device;
use crate::error::{Result, ensure, error};
use crate::fp8::{Fp8Attention, Quantizer, Recipe};
use crate::kernels::attention::fp8::round_output;
use crate::kernels::attention::{
    self as kernel, BackwardInputs, Chunk, CuSeqlens, ForwardOutputs, MAX_SEQUENCE_LENGTH, Problem,
};
use crate::kernels::embedding::check_indices;
use crate::kernels::heads::Heads;
use crate::kernels::quantize::{Emit, Emitted};
use crate::kernels::random::Key;
use crate::modules::setters;
use crate::ops;
use crate::plan::{Cost, Workload};
use crate::sync::{lock, unique_id};
use crate::tensor::{DType, Operand, Tensor};
use crate::train::{Context, FirstCall, Init, Layout, Module, Parameter, Placement, Scope, Spread, Visitor};

/// Computes `softmax(scale · query · keyᵀ) · value`, in memory that is linear in the sequence length. It runs in FP8
/// only under a recipe [that asks for that](crate::fp8::Recipe::with_fp8_attention).
///
/// The inputs are `[tokens.., heads, head_dim]` in the batch's layout, with the whole sequence and this rank's heads.
/// Under context parallelism they hold this rank's part of the sequence instead, and the heads of its whole
/// context-parallel group. The output is `[tokens.., heads * value head_dim]`. A query whose keys are all masked gives
/// zeros.
///
/// With fewer key/value heads than tensor-parallel ranks, each rank passes the one head that its queries attend to. It
/// gets back its own queries' share of that head's gradient.
///
/// ```
/// # use ottava::prelude::*;
/// # let device = Device::cpu()?;
/// # let cx = Context::inference(&device, None)?;
/// let attention = DotProductAttention::builder(4, 8).gqa_groups(2).build(Scope::new(&device, 0))?;
/// let query = ops::random_normal(&device, &[10, 1, 4, 8], DType::F32, 0)?;
/// let key = ops::random_normal(&device, &[10, 1, 2, 8], DType::F32, 1)?;
/// let (output, _) = attention.forward(&cx, [&query, &key, &key], &AttentionInputs::default())?;
/// assert_eq!(*output.shape(), [10, 1, 32]);
/// # Ok::<(), ottava::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct DotProductAttention {
    pub(super) name: String,
    /// Identifies this module's keys and values in a KV cache.
    id: u64,
    settings: AttentionSettings,
    head_dim: usize,
    /// The global indices of the query heads that this rank computes.
    local_heads: Range<usize>,
    local_kv_heads: usize,
    pub(super) parallel: Parallel,
    dropout_key: Key,
    /// One f32 slope for each local head. A module without ALiBi makes them in the first call that turns it on.
    default_alibi_slopes: Arc<OnceLock<Tensor>>,
    /// The learned attention sinks. They are sharded over the tensor-parallel ranks, but not the context-parallel ones.
    softmax_offset: Option<Parameter>,
    pub(super) first_forward: FirstCall,
}

/// The settings of a [`DotProductAttention`].
#[derive(Clone, Debug)]
#[must_use]
pub struct DotProductAttentionBuilder {
    pub(super) settings: AttentionSettings,
    pub(super) head_dim: usize,
    pub(super) parallel: Parallel,
}

/// What a [`DotProductAttention`] saves for backward: its inputs, its output, and two softmax statistics for each query
/// and head.
#[derive(Clone, Debug)]
pub struct DotProductAttentionSaved(Option<Box<SavedForBackward>>);

crate::impl_visit_tensors!(DotProductAttentionSaved(saved));

#[derive(Clone, Debug)]
struct SavedForBackward {
    /// Identifies the module, so that another one refuses this value.
    dropout_key: Key,
    inputs: KernelInputs,
    ring: Option<Ring>,
    output: Tensor,
    softmax_stats: Tensor,
}

crate::impl_visit_tensors!(SavedForBackward { inputs, output, softmax_stats, dropout_key: _, ring: _ });

/// The gradients that [`DotProductAttention::backward`] returns.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct AttentionGradients {
    /// The gradient of the queries.
    pub query: Tensor,
    /// The gradient of the keys.
    pub key: Tensor,
    /// The gradient of the values.
    pub value: Tensor,
    /// The contribution of this rank's heads and queries to the gradient of the attention bias, if there was one.
    pub bias: Option<Tensor>,
}

/// The gradients of the inputs of [`DotProductAttention::attend`].
pub(super) struct AttendGradients {
    /// That of the tensor that held the query, as `[tokens.., features]`.
    pub with_query: Emitted,
    /// Likewise for each other tensor that held the key or the value.
    pub others: Vec<Tensor>,
    pub bias: Option<Tensor>,
}

impl DotProductAttentionBuilder {
    attention_setters!(settings);
    setters! {
        /// The tensor-parallel and context-parallel ranks. Default: one rank.
        parallel: Parallel => parallel;
    }

    /// Estimates the module's FLOPs and memory under `workload`, without building it.
    pub fn cost(&self, workload: &Workload) -> Result<Cost> {
        self.settings.cost(workload, self.head_dim)
    }

    /// Builds the module. With [`Softmax::Learnable`] it has the parameter `softmax_offset` in `scope`.
    pub fn build(self, scope: Scope) -> Result<DotProductAttention> {
        let name = scope.module_name("DotProductAttention");
        let Self { settings, head_dim, parallel } = self;
        let all_to_all_group = parallel.all_to_all_group();
        settings.check(&name, parallel.group().size(), all_to_all_group.size())?;
        ensure!(head_dim > 0, Config, name, "a head has 0 channels; use at least 1");

        // Tensor parallelism shards the heads, and context parallelism's all-to-all shards each of those shards again.
        let tensor_shard = parallel.group().shard(settings.heads);
        let context_shard = all_to_all_group.shard(tensor_shard.len());
        let local_heads = tensor_shard.start + context_shard.start..tensor_shard.start + context_shard.end;

        let mut default_alibi_slopes = OnceLock::new();
        if settings.has_alibi {
            default_alibi_slopes = alibi_slopes_on(scope.device(), local_heads.clone(), settings.heads)?.into();
        }
        let mut softmax_offset = None;
        if settings.softmax == Softmax::Learnable {
            let placement = Placement::within(&parallel, Spread::Sharded(0));
            softmax_offset =
                Some(scope.parameter("softmax_offset", &[settings.heads], Init::Constant(0.0), placement)?);
        }

        Ok(DotProductAttention {
            name,
            id: unique_id(),
            head_dim,
            local_heads,
            local_kv_heads: settings.local_kv_heads(parallel.group().size()) / all_to_all_group.size(),
            parallel,
            dropout_key: scope.rng_key("attention_dropout"),
            default_alibi_slopes: Arc::new(default_alibi_slopes),
            softmax_offset,
            first_forward: FirstCall::default(),
            settings,
        })
    }
}

fn alibi_slopes_on(device: &Device, local_heads: Range<usize>, total_heads: usize) -> Result<Tensor> {
    let shape = [local_heads.len()];
    // An absurd number of heads makes this return an error, where the `Vec` below would abort the process.
    Tensor::zeros(device, &shape, DType::F32)?;
    let slopes: Vec<_> = local_heads.map(|head| alibi_slope(head, total_heads)).collect();
    Tensor::from_slice(device, &shape, &slopes)
}

/// The slope of the ALiBi paper. With `n` the largest power of two up to `total_heads`, the first `n` heads get the
/// geometric series `2^(-8i/n)`. The others get every second term of the series for `2n`, which lie between those.
fn alibi_slope(head: usize, total_heads: usize) -> f32 {
    let n = 1usize << total_heads.ilog2();
    let i = if head < n { head as f64 + 1.0 } else { (head - n) as f64 + 0.5 };
    (-8.0 * i / n as f64).exp2() as f32
}

impl DotProductAttention {
    /// Starts a builder, for `heads` query heads over all ranks, each of dimension `head_dim`.
    pub fn builder(heads: usize, head_dim: usize) -> DotProductAttentionBuilder {
        DotProductAttentionBuilder { settings: AttentionSettings::new(heads), head_dim, parallel: Parallel::default() }
    }

    /// Runs the forward pass on `[query, key, value]`. The values may have another head dimension than the others.
    pub fn forward(
        &self,
        cx: &Context,
        qkv: [&Tensor; 3],
        inputs: &AttentionInputs,
    ) -> Result<(Tensor, DotProductAttentionSaved)> {
        cx.attempt(&self.name, || {
            ensure!(
                inputs.encoder_output.is_none(),
                Config,
                self.name,
                "there are no projections to apply to an encoder output"
            );
            ensure!(
                inputs.rope_angles.is_none(),
                Config,
                self.name,
                "it takes no rope angles; rotate the queries and keys first, or use MultiheadAttention"
            );
            self.warn_if_unsharded(cx, qkv[0])?;
            let qkv = self.shard_by_heads(cx, qkv.map(Tensor::clone))?.map(Heads::from);
            let (output, saved) = self.attend(cx, qkv, inputs, AttentionType::Unknown, Quantizer::none())?;
            Ok((output.into_dense()?, saved))
        })
    }

    /// Attention itself. The inputs are [sharded by heads](Self::shard_by_heads), and the output by tokens.
    ///
    /// `next` casts the output in the same pass, unless that is resharded, rounded to FP8 first, or from a KV cache.
    pub(super) fn attend(
        &self,
        cx: &Context,
        qkv: [Heads; 3],
        inputs: &AttentionInputs,
        attention_type: AttentionType,
        next: Quantizer,
    ) -> Result<(Operand, DotProductAttentionSaved)> {
        let [mut query, key, value] = if inputs.has_cache() { self.enter_cache(cx, qkv)? } else { qkv };
        self.check_qkv(cx, &query, &key, &value)?;
        // The kernels find the request for batch invariance on the query's device.
        query.tensor = query.tensor.with_handle(cx.device());
        let settings = inputs.settings(&self.name, &self.settings)?;
        let alibi_slopes = settings.has_alibi.then(|| self.alibi_slopes(cx, inputs)).transpose()?;
        let dropout = self.dropout(cx);
        let sinks = self.sinks(cx)?;
        let mut problem = Problem {
            query,
            key,
            value,
            layout: cx.batch().layout(),
            cu_seqlens: self.cu_seqlens(cx, attention_type)?,
            query_chunk: Chunk::default(),
            kv_chunk: Chunk::default(),
            softmax_scale: settings.softmax_scale.unwrap_or((self.head_dim as f64).powf(-0.5) as f32),
            soft_cap: settings.soft_cap,
            is_bottom_right: settings.mask_type.is_bottom_right(inputs.is_diagonal_bottom_right),
            window: settings.window_size(),
            mask: None,
            query_padding: None,
            bias: None,
            alibi_slopes,
            sinks,
            dropout,
            has_fp8_probabilities: false,
        };
        let has_ring = self.parallel.has_ring() && !inputs.has_cache();
        let ring = has_ring.then(|| Ring::new(cx, &self.name, &self.parallel, &problem, attention_type)).transpose()?;
        let scores = ring.as_ref().map_or(problem.scores_shape(), |ring| ring.scores_shape(&problem));
        inputs.add_to_problem(&self.name, settings.mask_type, attention_type, scores, &mut problem)?;

        let is_causal = settings.mask_type.is_causal() && attention_type != AttentionType::CrossAttention;
        ensure!(
            inputs.has_cache() || !(is_causal && cx.batch().needs_cache),
            Config,
            self.name,
            "the model is generating, but this attention got no KV cache; pass it the block's AttentionInputs"
        );
        if let Some(cache) = &inputs.cache {
            ensure!(is_causal && !cx.saves(), Config, self.name, "a cache needs causal self-attention, in inference");
            let output = lock(cache).attend(self.id, &problem)?;
            return Ok((self.leave_cache(cx, output)?.into(), DotProductAttentionSaved(None)));
        }

        // A scale for the whole tensor would make a sequence's answer depend on the others.
        let fp8 = cx.recipe().filter(|_| !cx.is_batch_invariant()).map_or(Fp8Attention::Off, Recipe::fp8_attention);
        let rounds_output = fp8 == Fp8Attention::DotProduct || (fp8 == Fp8Attention::Multihead && !next.casts());
        let dense = Emit::dense(problem.query.dtype());
        let inputs = KernelInputs::new(cx.device(), problem, fp8)?;

        let is_resharded = self.parallel.all_to_all_group().size() > 1;
        let next = if is_resharded || rounds_output { Quantizer::none() } else { next };
        let next = if cx.saves() { next.keeping_dense() } else { next };
        let mut stats = None;
        let emitted = next.cast_output_of(cx.device(), dense, |emit| {
            let ForwardOutputs { output, softmax_stats } = match &ring {
                Some(ring) => ring.forward(cx, &inputs.in_high_precision(cx.device())?, emit)?,
                None => inputs.forward(cx.device(), emit)?,
            };
            stats = Some(softmax_stats);
            Ok(output)
        })?;
        let mut output = emitted.operand;
        let saved = stats.filter(|_| cx.saves()).zip(output.dense().cloned()).map(|(softmax_stats, output)| {
            Box::new(SavedForBackward { dropout_key: self.dropout_key, inputs, ring, output, softmax_stats })
        });
        if rounds_output {
            output = round_output(cx.device(), &output.into_dense()?)?.into();
        }
        if is_resharded {
            let [resharded] = self.shard_by_tokens(cx, [output.into_dense()?])?;
            output = resharded.into();
        }
        Ok((output, DotProductAttentionSaved(saved)))
    }

    /// Runs the backward pass. It returns the inputs' gradients, and adds to that of any `softmax_offset`.
    pub fn backward(
        &self,
        cx: &Context,
        saved: DotProductAttentionSaved,
        grad_output: &Tensor,
    ) -> Result<AttentionGradients> {
        cx.attempt(&self.name, || {
            let AttentionGradients { query, key, value, bias } =
                self.attend_backward_separately(cx, saved, grad_output.clone())?;
            let [query, key, value] = self.shard_by_tokens(cx, [query, key, value])?;
            Ok(AttentionGradients { query, key, value, bias })
        })
    }

    /// [`Self::attend_backward`] for a query, key and value that were whole tensors. Gradients get their shapes.
    pub(super) fn attend_backward_separately(
        &self,
        cx: &Context,
        saved: DotProductAttentionSaved,
        grad_output: Tensor,
    ) -> Result<AttentionGradients> {
        let emit = Emit::dense(grad_output.dtype());
        let AttendGradients { with_query, others, bias } = self.attend_backward(cx, saved, grad_output, &emit)?;
        let by_heads = |gradient: &Tensor, heads: usize| {
            gradient.reshape(&[gradient.shape().leading(), &[heads, gradient.shape().columns() / heads]].concat())
        };
        Ok(AttentionGradients {
            query: by_heads(&with_query.into_dense()?, self.local_heads.len())?,
            key: by_heads(&others[0], self.local_kv_heads)?,
            value: by_heads(&others[1], self.local_kv_heads)?,
            bias,
        })
    }

    /// The backward pass of [`Self::attend`]. `grad_output` is sharded by tokens, and the results by heads. `emit` is
    /// for the gradient of the tensor that held the query.
    pub(super) fn attend_backward(
        &self,
        cx: &Context,
        saved: DotProductAttentionSaved,
        grad_output: Tensor,
        emit: &Emit,
    ) -> Result<AttendGradients> {
        let DotProductAttentionSaved(saved) = saved;
        cx.attempt(&self.name, || {
            let [grad_output] = self.shard_by_heads(cx, [grad_output])?;
            let SavedForBackward { dropout_key, inputs, ring, output, softmax_stats } =
                *cx.unwrap_saved(&self.name, saved)?;
            ensure!(dropout_key == self.dropout_key, State, self.name, "the saved value is another module's");
            grad_output.check(&self.name, "the gradient", cx.device(), output.shape(), output.dtype())?;

            let problem = inputs.in_high_precision(cx.device())?;
            drop(inputs);
            let inputs = BackwardInputs { output: &output, softmax_stats: &softmax_stats, grad_output: &grad_output };
            let kernel::Gradients { with_query, others, bias, sinks: grad_sinks } = match ring {
                Some(ring) => ring.backward(cx, &problem, inputs, emit)?,
                None => kernel::backward(cx.device(), &problem, inputs, emit)?,
            };

            if let Some((offset, grad_sinks)) = self.softmax_offset.as_ref().zip(grad_sinks) {
                let used_heads = self.parallel.all_to_all_group().shard(offset.shape()[0]);
                offset.add_gradient(cx, &ops::narrow_backward(&grad_sinks, offset.shape(), 0, used_heads)?)?;
            }
            Ok(AttendGradients { with_query, others, bias })
        })
    }

    fn check_qkv(&self, cx: &Context, query: &Heads, key: &Heads, value: &Heads) -> Result<()> {
        let name = &self.name;
        let device = cx.device();
        let layout = cx.batch().layout();
        let token_axes = layout.token_axes();
        let sequence_axis = layout.sequence_axis();
        query.tensor.check_float(name, "the query", device)?;
        for (what, shape) in [("the query", query.shape()), ("the key", key.shape()), ("the value", value.shape())] {
            ensure!(
                shape.len() == token_axes + 2,
                Shape,
                name,
                "{what} has shape {shape}; {layout:?} needs {token_axes} token axes, heads and channels"
            );
            let length = shape[sequence_axis];
            ensure!(
                length <= MAX_SEQUENCE_LENGTH,
                Shape,
                name,
                "{what} has a sequence of {length}; the limit is {MAX_SEQUENCE_LENGTH}"
            );
        }

        let head_axis = token_axes;
        let key_length = key.shape()[sequence_axis];
        let query_shape = query.shape().with(head_axis, self.local_heads.len())?.with_columns(self.head_dim)?;
        let key_shape = query_shape.with(head_axis, self.local_kv_heads)?.with(sequence_axis, key_length)?;
        query.check(name, "the query", &query.tensor, &query_shape)?;
        key.check(name, "the key", &query.tensor, &key_shape)?;
        let value_shape = key_shape.with_columns(value.shape().columns().max(1))?;
        value.check(name, "the value", &query.tensor, &value_shape)
    }

    /// The dropout of the attention weights, or `None` if its probability is zero or `cx` is not training.
    fn dropout(&self, cx: &Context) -> Option<kernel::Dropout> {
        if self.settings.dropout == 0.0 {
            return None;
        }
        Some(kernel::Dropout {
            philox: cx.next_philox_state(self.dropout_key)?,
            probability: self.settings.dropout,
            first_global_sample: cx.batch().first_sample,
            first_global_head: self.local_heads.start,
            global_heads: self.settings.heads,
        })
    }

    /// The call's own slopes, or else the default ones.
    fn alibi_slopes(&self, cx: &Context, inputs: &AttentionInputs) -> Result<Tensor> {
        let slopes = match inputs.alibi_slopes.as_ref().or(self.default_alibi_slopes.get()) {
            Some(slopes) => slopes,
            None => {
                let slopes = alibi_slopes_on(cx.device(), self.local_heads.clone(), self.settings.heads)?;
                self.default_alibi_slopes.get_or_init(|| slopes)
            }
        };
        slopes.check(&self.name, "the tensor of ALiBi slopes", cx.device(), &[self.local_heads.len()], DType::F32)?;
        Ok(slopes.clone())
    }

    /// For each local head, the logit whose exponential is added to the softmax's denominator.
    fn sinks(&self, cx: &Context) -> Result<Option<Tensor>> {
        if let Some(offset) = &self.softmax_offset {
            let used_heads = self.parallel.all_to_all_group().shard(offset.shape()[0]);
            Ok(Some(ops::narrow(&offset.read(cx)?, 0, used_heads)?))
        } else if self.settings.softmax == Softmax::OffByOne {
            Ok(Some(Tensor::zeros(cx.device(), &[self.local_heads.len()], DType::F32)?))
        } else {
            Ok(None)
        }
    }

    /// The documents' offsets, if the batch is packed.
    fn cu_seqlens(&self, cx: &Context, attention_type: AttentionType) -> Result<Option<CuSeqlens>> {
        let name = &self.name;
        let batch = cx.batch();
        if batch.layout() != Layout::Packed {
            ensure!(batch.key_cu_seqlens.is_none(), Config, name, "key_cu_seqlens needs Batch::packed");
            return Ok(None);
        }
        let Some(cu_seqlens_q) = &batch.cu_seqlens else {
            return Err(error!(Config, name, "packed tokens need cu_seqlens; use Batch::packed"));
        };
        // A decoder layer's two attentions share one batch, whose `key_cu_seqlens` describes the encoder output.
        let cu_seqlens_kv = match &batch.key_cu_seqlens {
            Some(key_cu_seqlens) if attention_type != AttentionType::SelfAttention => key_cu_seqlens,
            _ => cu_seqlens_q,
        };

        let expected_shape = [cu_seqlens_q.shape().elements().max(1)];
        for cu_seqlens in [cu_seqlens_q, cu_seqlens_kv] {
            check_indices(name, "cu_seqlens", cx.device(), cu_seqlens)?;
            cu_seqlens.check(name, "cu_seqlens", cx.device(), &expected_shape, DType::I32)?;
        }
        Ok(Some(CuSeqlens { query: cu_seqlens_q.clone(), kv: cu_seqlens_kv.clone() }))
    }
}

impl Module for DotProductAttention {
    fn visit(&self, visitor: &mut Visitor) {
        self.softmax_offset.visit(visitor);
    }
}
