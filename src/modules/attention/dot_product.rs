//! Attention over given queries, keys and values.

use super::settings::AttentionSettings;
use super::{AttentionInputs, Softmax, attention_setters};
use crate::comm::{Group, Parallel};
use crate::error::{Result, ensure, error};
use crate::kernels::attention::{self as kernel, MAX_SEQUENCE, Problem};
use crate::kernels::embedding::check_indices;
use crate::kernels::random::Key;
use crate::modules::setters;
use crate::ops;
use crate::plan::{Cost, Workload};
use crate::sync::{lock, unique_id};
use crate::tensor::{DType, Tensor};
use crate::train::{Context, Init, Layout, Module, Parameter, Placement, Scope, Spread, Visitor};

/// `softmax(query · keyᵀ) · value`, in memory that is linear in the sequence. It never runs in FP8.
///
/// The inputs are `[tokens.., heads, channels]` in the batch's layout, with the whole sequence and this rank's heads.
/// Under context parallelism they hold this rank's part of the sequence, and the heads of all its context's ranks.
/// The output is `[tokens.., heads * value channels]`. A query that sees no key gives zeros.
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
    id: u64,
    settings: AttentionSettings,
    channels: usize,
    /// This rank's query heads and key/value heads.
    heads: [usize; 2],
    first_head: usize,
    context: Group,
    key: Key,
    slopes: Option<Tensor>,
    offset: Option<Parameter>,
}

/// The settings of a [`DotProductAttention`].
#[derive(Clone, Debug)]
#[must_use]
pub struct DotProductAttentionBuilder {
    pub(super) attention: AttentionSettings,
    pub(super) channels: usize,
    pub(super) parallel: Parallel,
}

/// What a [`DotProductAttention`] keeps for backward: its inputs, its output and two numbers per query and head.
#[derive(Debug)]
pub struct DotProductAttentionSaved(Option<Box<(Key, Problem, [Tensor; 2])>>);

/// The results of [`DotProductAttention::backward`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct AttentionGradients {
    /// The queries'.
    pub query: Tensor,
    /// The keys'.
    pub key: Tensor,
    /// The values'.
    pub value: Tensor,
    /// This rank's heads' contribution to the bias's.
    pub bias: Option<Tensor>,
}

impl DotProductAttentionBuilder {
    attention_setters!(attention);
    setters! {
        /// Shards the heads over the ranks. Default: one rank.
        parallel: Parallel => parallel;
    }

    /// What it would need, without building it.
    pub fn cost(&self, workload: &Workload) -> Result<Cost> {
        self.attention.cost(workload, self.channels)
    }

    /// Creates the parameter, if there is one, in `scope`.
    pub fn build(self, scope: Scope) -> Result<DotProductAttention> {
        let name = scope.label("DotProductAttention");
        let Self { attention: settings, channels, parallel } = self;
        settings.check(&name, parallel.attention_ranks())?;
        ensure!(channels > 0, Config, name, "a head has 0 channels; use at least 1");
        let projected = parallel.group().shard(settings.heads);
        let within = parallel.context().shard(projected.len());
        let own = projected.start + within.start..projected.start + within.end;
        let slopes = || {
            // The device refuses an absurd count before the host tries to list it.
            Tensor::zeros(scope.device(), &[own.len()], DType::F32)?;
            Tensor::from_slice(
                scope.device(),
                &[own.len()],
                &own.clone().map(|head| alibi_slope(head, settings.heads)).collect::<Vec<_>>(),
            )
        };
        let offset = || {
            scope.parameter(
                "softmax_offset",
                &[settings.heads],
                Init::Constant(0.0),
                Placement::within(&parallel, Spread::Sharded(0)),
            )
        };
        Ok(DotProductAttention {
            name,
            id: unique_id(),
            channels,
            heads: [own.len(), settings.groups() / parallel.attention_ranks()],
            first_head: own.start,
            context: parallel.context().clone(),
            slopes: settings.alibi.then(slopes).transpose()?,
            offset: (settings.softmax == Softmax::Learnable).then(offset).transpose()?,
            key: scope.key("attention_dropout"),
            settings,
        })
    }
}

/// The largest power of two of the heads take a geometric series. The rest take every other term of the next finer one.
fn alibi_slope(head: usize, heads: usize) -> f32 {
    let whole = 1usize << heads.ilog2();
    let term = if head < whole { head as f64 + 1.0 } else { (head - whole) as f64 + 0.5 };
    (-8.0 * term / whole as f64).exp2() as f32
}

impl DotProductAttention {
    /// For `heads` query heads over all ranks, each with `channels` channels.
    pub fn builder(heads: usize, channels: usize) -> DotProductAttentionBuilder {
        DotProductAttentionBuilder {
            attention: AttentionSettings::new(heads, 0.0),
            channels,
            parallel: Parallel::default(),
        }
    }

    /// The forward pass on query, key and value. Values may have their own number of channels.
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
            let (output, saved) =
                self.attend(cx, self.by_heads(cx, qkv.map(Tensor::clone))?.each_ref(), inputs, None)?;
            let [output] = self.by_tokens(cx, [output])?;
            Ok((output, saved))
        })
    }

    /// Trades this context-parallel rank's tokens of all heads for all tokens of its own heads.
    pub(super) fn by_heads<const N: usize>(&self, cx: &Context, tensors: [Tensor; N]) -> Result<[Tensor; N]> {
        let layout = cx.batch().layout;
        ops::reshard(&self.name, &cx.group(&self.context), tensors, [layout.sequence_axis(), layout.token_axes()])
    }

    /// The reverse of [`Self::by_heads`].
    pub(super) fn by_tokens<const N: usize>(&self, cx: &Context, tensors: [Tensor; N]) -> Result<[Tensor; N]> {
        let layout = cx.batch().layout;
        ops::reshard(&self.name, &cx.group(&self.context), tensors, [layout.token_axes(), layout.sequence_axis()])
    }

    /// `cross` says whether the keys are other tokens than the queries, if the caller knows.
    pub(super) fn attend(
        &self,
        cx: &Context,
        qkv: [&Tensor; 3],
        inputs: &AttentionInputs,
        cross: Option<bool>,
    ) -> Result<(Tensor, DotProductAttentionSaved)> {
        self.check(cx, qkv)?;
        let [query, key, value] = qkv.map(Tensor::clone);
        let settings = &self.settings;
        let dropout = (settings.dropout > 0.0).then(|| cx.draw(self.key)).flatten().map(|draw| kernel::Dropout {
            draw,
            probability: settings.dropout,
            first_sample: cx.batch().first_sample,
            first_head: self.first_head,
            all_heads: settings.heads,
        });
        let sinks = match &self.offset {
            Some(offset) => Some(ops::narrow(&offset.read(cx)?, 0, self.context.shard(offset.shape()[0]))?),
            None => (settings.softmax == Softmax::OffByOne)
                .then(|| Tensor::zeros(cx.device(), &self.heads[..1], DType::F32))
                .transpose()?,
        };
        let mut problem = Problem {
            query,
            key,
            value,
            layout: cx.batch().layout,
            documents: self.documents(cx, cross)?,
            scale: settings.scale.unwrap_or((self.channels as f64).powf(-0.5) as f32),
            bottom_right: settings.mask_type.is_bottom_right(),
            window: settings.reach(),
            masks: Vec::new(),
            bias: None,
            slopes: self.slopes.clone(),
            sinks,
            dropout,
        };
        inputs.apply(&self.name, settings.mask_type, cross == Some(true), &mut problem)?;
        if let Some(cache) = &inputs.cache {
            let is_causal = settings.mask_type.is_causal() && cross != Some(true);
            ensure!(is_causal && !cx.saves(), Config, self.name, "a cache needs causal self-attention, in inference");
            return Ok((lock(cache).attend(self.id, &problem)?, DotProductAttentionSaved(None)));
        }
        let results = kernel::forward(cx.device(), &problem)?;
        Ok((results[0].clone(), DotProductAttentionSaved(cx.saves().then(|| Box::new((self.key, problem, results))))))
    }

    /// Adds to the sinks' gradient, and returns the inputs'.
    pub fn backward(
        &self,
        cx: &Context,
        saved: DotProductAttentionSaved,
        gradient: &Tensor,
    ) -> Result<AttentionGradients> {
        cx.attempt(&self.name, || {
            let AttentionGradients { query, key, value, bias } = self.attend_backward(cx, saved, gradient.clone())?;
            let [query, key, value] = self.by_tokens(cx, [query, key, value])?;
            Ok(AttentionGradients { query, key, value, bias })
        })
    }

    /// The gradients of [`Self::attend`]'s inputs, from that of this rank's tokens of the output.
    pub(super) fn attend_backward(
        &self,
        cx: &Context,
        saved: DotProductAttentionSaved,
        gradient: Tensor,
    ) -> Result<AttentionGradients> {
        cx.attempt(&self.name, || {
            let [gradient] = &self.by_heads(cx, [gradient])?;
            let (owner, problem, [output, statistics]) = *cx.restore(&self.name, saved.0)?;
            ensure!(owner == self.key, State, self.name, "the saved value is another module's");
            gradient.check(&self.name, "the gradient", cx.device(), output.shape(), output.dtype())?;
            let kernel::Gradients { query, key, value, bias, sinks } =
                kernel::backward(cx.device(), &problem, [&output, &statistics, gradient])?;
            if let Some((offset, own)) = self.offset.as_ref().zip(sinks) {
                let heads = self.context.shard(offset.shape()[0]);
                offset.add_gradient(cx, &ops::narrow_backward(&own, offset.shape(), 0, heads)?)?;
            }
            Ok(AttentionGradients { query, key, value, bias })
        })
    }

    fn check(&self, cx: &Context, [query, key, value]: [&Tensor; 3]) -> Result<()> {
        let name = &self.name;
        let layout = cx.batch().layout;
        let [heads, groups] = self.heads;
        let axes = layout.token_axes();
        let axis = layout.sequence_axis();
        query.check_float(name, "the query", cx.device())?;
        for (what, shape) in [("the query", query.shape()), ("the key", key.shape()), ("the value", value.shape())] {
            ensure!(
                shape.len() == axes + 2,
                Shape,
                name,
                "{what} has shape {shape}; {layout:?} needs {axes} token axes, heads and channels"
            );
            ensure!(
                shape[axis] <= MAX_SEQUENCE,
                Shape,
                name,
                "{what} has a sequence of {}; the limit is {MAX_SEQUENCE}",
                shape[axis]
            );
        }
        let queries = query.shape().with(axes, heads)?.with_columns(self.channels)?;
        let keys = queries.with(axes, groups)?.with(axis, key.shape()[axis])?;
        query.check(name, "the query", cx.device(), &queries, query.dtype())?;
        key.check(name, "the key", cx.device(), &keys, query.dtype())?;
        value.check(name, "the value", cx.device(), &keys.with_columns(value.shape().columns().max(1))?, query.dtype())
    }

    fn documents(&self, cx: &Context, cross: Option<bool>) -> Result<Option<[Tensor; 2]>> {
        let name = &self.name;
        let batch = cx.batch();
        if batch.layout != Layout::Packed {
            ensure!(batch.key_cu_seqlens.is_none(), Config, name, "key_cu_seqlens needs Batch::packed");
            return Ok(None);
        }
        let queries = batch
            .cu_seqlens
            .clone()
            .ok_or_else(|| error!(Config, name, "packed tokens need cu_seqlens; use Batch::packed"))?;
        let keys = batch.key_cu_seqlens.clone().filter(|_| cross != Some(false)).unwrap_or_else(|| queries.clone());
        for offsets in [&queries, &keys] {
            check_indices(name, "cu_seqlens", cx.device(), offsets)?;
            offsets.check(name, "cu_seqlens", cx.device(), &[queries.shape().elements().max(1)], DType::I32)?;
        }
        Ok(Some([queries, keys]))
    }
}

impl Module for DotProductAttention {
    fn visit(&self, visitor: &mut Visitor) {
        self.offset.visit(visitor);
    }
}
