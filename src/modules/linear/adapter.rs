//! Layers that ride on a linear, such as LoRA.

use std::any::Any;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use super::{Linear, Sharding};
use crate::comm::Parallel;
use crate::error::{Result, ensure, error};
use crate::ops;
use crate::sync::lock;
use crate::tensor::Tensor;
use crate::train::{Context, Layer, Module, Placement, Spread, Visitor};

/// What an adapter on a linear, or on one of its segments, must fit.
///
/// The adapter sees what the GEMM sees: this rank's input features, over the gathered sequence unless the linear is
/// replicated. It gives this rank's output features, or its share of their sum.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct AdapterSite {
    /// The input features over all ranks.
    pub in_features: usize,
    /// The output features over all ranks.
    pub out_features: usize,
    /// For a parameter of `[any, in_features]`.
    pub input_placement: Placement,
    /// For a parameter of `[out_features, any]`.
    pub output_placement: Placement,
    /// This rank's output features, among the linear's.
    pub(in crate::modules) columns: Range<usize>,
    /// Where the input lies among all features, and how its tokens are sharded.
    pub(in crate::modules) first_input: usize,
    pub(in crate::modules) tokens: Parallel,
}

type Erased = Box<dyn Any + Send>;

trait Adapter: Module {
    fn run_forward(&self, cx: &Context, input: &Tensor) -> Result<(Tensor, Erased)>;
    fn run_backward(&self, cx: &Context, saved: Erased, gradient: &Tensor) -> Result<Tensor>;
}

impl<L: Layer> Adapter for L {
    fn run_forward(&self, cx: &Context, input: &Tensor) -> Result<(Tensor, Erased)> {
        self.forward(cx, input).map(|(output, saved)| (output, Box::new(saved) as Erased))
    }

    fn run_backward(&self, cx: &Context, saved: Erased, gradient: &Tensor) -> Result<Tensor> {
        self.backward(cx, *saved.downcast().expect("each saved value stays with its adapter"), gradient)
    }
}

#[derive(Clone)]
pub(super) struct Attached {
    segment: Option<String>,
    columns: Range<usize>,
    adapter: Arc<dyn Adapter>,
}

impl fmt::Debug for Attached {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Adapter({:?})", self.segment)
    }
}

impl Module for Attached {
    fn visit(&self, visitor: &mut Visitor) {
        self.adapter.visit(visitor);
    }
}

/// The adapters of one forward pass, each with what it saved.
#[derive(Debug, Default)]
pub(super) struct Kept(pub Vec<(Attached, Erased)>);

impl Linear {
    /// Every linear of `model`, those inside fused modules included. Each shares its state with the original.
    pub fn all_in(model: &(impl Module + ?Sized)) -> Vec<Self> {
        Visitor::parts_of(model)
    }

    /// The linear of `model` with this [`Self::path`].
    pub fn find(model: &(impl Module + ?Sized), path: &str) -> Result<Self> {
        let all = Self::all_in(model);
        all.iter().find(|linear| linear.path == path).cloned().ok_or_else(|| {
            let known: Vec<_> = all.iter().take(4).map(Self::path).collect();
            error!(Config, "Linear", "none has the path {path:?}; the first paths are {known:?}")
        })
    }

    /// Describes `segment`, or the whole linear.
    pub fn adapter_site(&self, segment: Option<&str>) -> Result<AdapterSite> {
        let group = self.parallel.group();
        let in_features = self.weight().global_shape()[1];
        let names: Vec<_> = self.segments.iter().map(|(name, _)| name.as_str()).collect();
        let index = segment.map(|segment| {
            let found = names.iter().position(|&name| name == segment);
            found.ok_or_else(|| error!(Config, self.name, "no segment is called {segment:?}; there are {names:?}"))
        });
        let sizes = self.segment_sizes();
        let index = index.transpose()?;
        let chosen = index.map_or(0..sizes.len(), |index| index..index + 1);
        let local = |sizes: &[usize]| -> usize {
            sizes
                .iter()
                .map(|&size| if self.sharding == Sharding::Column { group.shard(size).len() } else { size })
                .sum()
        };
        let along = |spread| Placement::within(&self.parallel, spread);
        let beside = Placement::beside(&self.parallel);
        let (input_placement, output_placement) = match self.sharding {
            Sharding::Replicated => (beside.clone(), beside),
            Sharding::Column => (along(Spread::Summed), along(Spread::Sharded(0))),
            Sharding::Row => (along(Spread::Sharded(1)), along(Spread::Summed)),
        };
        let covered = self.segments.iter().filter(|_| index.is_none());
        Ok(AdapterSite {
            in_features,
            out_features: sizes[chosen.clone()].iter().sum(),
            input_placement,
            output_placement: covered.fold(output_placement, |placement, (name, rows)| placement.segment(name, *rows)),
            columns: local(&sizes[..chosen.start])..local(&sizes[..chosen.end]),
            first_input: if self.sharding == Sharding::Row { group.shard(in_features).start } else { 0 },
            tokens: if self.sharding == Sharding::Replicated {
                self.parallel.clone()
            } else {
                self.parallel.with_sequence(false)
            },
        })
    }

    /// Adds `adapter(input)` to the product on `segment`, or on all outputs, in this linear and its clones.
    ///
    /// The linear then visits the adapter's parameters too. See [`AdapterSite`] for what it is given.
    pub fn attach(&self, segment: Option<&str>, adapter: impl Layer + 'static) -> Result<()> {
        let is_own = Self::all_in(&adapter).iter().any(|inner| Arc::ptr_eq(&inner.adapters, &self.adapters));
        ensure!(!is_own, Config, self.name, "a linear cannot be a part of an adapter on itself");
        let columns = self.adapter_site(segment)?.columns;
        let mut all = lock(&self.adapters);
        let is_free = all.iter().all(|other| other.segment.as_deref() != segment);
        ensure!(is_free, State, self.name, "{} already has an adapter; detach that first", segment.unwrap_or("it"));
        all.push(Attached { segment: segment.map(str::to_owned), columns, adapter: Arc::new(adapter) });
        Ok(())
    }

    /// Removes the adapter on `segment`, or on the whole linear, and says whether there was one.
    pub fn detach(&self, segment: Option<&str>) -> bool {
        lock(&self.adapters).extract_if(.., |attached| attached.segment.as_deref() == segment).count() > 0
    }

    /// Whether any adapter is attached.
    pub fn has_adapter(&self) -> bool {
        !lock(&self.adapters).is_empty()
    }

    pub(super) fn attached(&self) -> Vec<Attached> {
        lock(&self.adapters).clone()
    }

    /// What `adapters` add to the product of `input`.
    pub(super) fn adapt(
        &self,
        cx: &Context,
        adapters: Vec<Attached>,
        input: &Tensor,
    ) -> Result<(Option<Tensor>, Kept)> {
        let shape = input.shape().with_columns(self.weight.shape()[0])?;
        let mut sum = None;
        let mut kept = Vec::new();
        for attached in adapters {
            let (output, saved) = attached.adapter.run_forward(cx, input)?;
            let expected = shape.with_columns(attached.columns.len())?;
            output.check(&self.name, "the adapter's output", cx.device(), &expected, input.dtype())?;
            sum = plus(sum, Some(ops::narrow_backward(&output, &shape, shape.len() - 1, attached.columns.clone())?))?;
            kept.push((attached, saved));
        }
        Ok((sum, Kept(kept)))
    }

    /// What the adapters add to this rank's gradient of the input, given the product's.
    pub(super) fn adapt_backward(&self, cx: &Context, kept: Kept, gradient: &Tensor) -> Result<Option<Tensor>> {
        let shape = gradient.shape().with_columns(self.weight.shape()[1])?;
        kept.0.into_iter().try_fold(None, |sum, (attached, saved)| {
            let own = ops::narrow(gradient, shape.len() - 1, attached.columns)?;
            let term = attached.adapter.run_backward(cx, saved, &own)?;
            term.check(&self.name, "the adapter's input gradient", cx.device(), &shape, gradient.dtype())?;
            plus(sum, Some(term))
        })
    }

    /// Adds `change` to the rows `columns` of this rank's weight, which is then no longer compressed.
    pub(in crate::modules) fn add_to_weight(&self, columns: Range<usize>, change: &Tensor) -> Result<()> {
        ensure!(
            !self.weight.is_tied(),
            State,
            self.name,
            "the weight is tied, so a merge would change its other user too"
        );
        self.weight.replace_values(|weight| {
            let change = ops::narrow_backward(change, weight.shape(), 0, columns)?;
            ops::cast(&ops::add(&ops::cast(weight, change.dtype())?, &change)?, weight.dtype())
        })
    }
}

/// The sum of those that are there.
pub(super) fn plus(a: Option<Tensor>, b: Option<Tensor>) -> Result<Option<Tensor>> {
    match (a, b) {
        (Some(a), Some(b)) => ops::add(&a, &b).map(Some),
        (a, b) => Ok(a.or(b)),
    }
}
