//! Adapters, such as LoRA: layers that see a linear's input, and whose output is added to its product.

use std::any::Any;
use std::fmt;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use super::Linear;
use super::traffic::Sharding;
use crate::comm::Parallel;
use crate::error::{Result, ensure, error};
use crate::kernels::copy;
use crate::modules::LoraSaved;
use crate::ops;
use crate::sync::lock;
use crate::tensor::{Recomputation, Shape, Tensor};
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
    /// The global index of this rank's first input feature.
    pub(in crate::modules) first_input_feature: usize,
    /// How the tokens that the adapter sees are sharded.
    pub(in crate::modules) token_parallel: Parallel,
}

/// An adapter's saved value, whose type only the adapter knows.
type AnySaved = Box<dyn Any + Send>;

/// [`Layer`] without its associated type, so that a linear can hold adapters of different types.
trait Adapter: Module {
    fn run_forward(&self, cx: &Context, input: &Tensor) -> Result<(Tensor, AnySaved)>;
    fn run_backward(&self, cx: &Context, saved: AnySaved, gradient: &Tensor) -> Result<Tensor>;
}

impl<L: Layer> Adapter for L {
    fn run_forward(&self, cx: &Context, input: &Tensor) -> Result<(Tensor, AnySaved)> {
        self.forward(cx, input).map(|(output, saved)| (output, Box::new(saved) as AnySaved))
    }

    fn run_backward(&self, cx: &Context, saved: AnySaved, gradient: &Tensor) -> Result<Tensor> {
        self.backward(cx, *saved.downcast().expect("each saved value stays with its adapter"), gradient)
    }
}

#[derive(Clone)]
pub(super) struct AttachedAdapter {
    /// Absent if the adapter covers all output features.
    segment: Option<String>,
    /// The columns of this rank's product that it adds to.
    columns: Range<usize>,
    adapter: Arc<dyn Adapter>,
}

impl fmt::Debug for AttachedAdapter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Adapter({:?})", self.segment)
    }
}

impl Module for AttachedAdapter {
    fn visit(&self, visitor: &mut Visitor) {
        self.adapter.visit(visitor);
    }
}

/// One adapter of one forward pass, with what it saved.
#[derive(Clone, Debug)]
struct AdapterSaved {
    attached: AttachedAdapter,
    /// Not every adapter's saved value can be cloned. So clones share it, and the first backward pass takes it.
    saved: Arc<Mutex<Option<AnySaved>>>,
}

/// What all adapters of one forward pass saved.
#[derive(Clone, Debug, Default)]
pub(super) struct AdaptersSaved {
    adapters: Vec<AdapterSaved>,
    /// Present if the LoRAs among them have let go of their input.
    input: Option<Recomputation>,
}

impl AdaptersSaved {
    pub fn is_empty(&self) -> bool {
        self.adapters.is_empty()
    }

    /// Has the LoRAs drop their input, which the backward pass gets from `recomputation`.
    pub fn replace_input(&mut self, recomputation: Recomputation) {
        for adapter in &self.adapters {
            if let Some(lora) = lock(&adapter.saved).as_mut().and_then(|saved| saved.downcast_mut::<LoraSaved>()) {
                lora.drop_input();
                self.input = Some(recomputation.clone());
            }
        }
    }
}

/// What one adapter adds to these `columns` of the product.
struct SegmentOutput {
    columns: Range<usize>,
    values: Tensor,
}

#[derive(Default)]
pub(super) struct AdaptersForward {
    /// The sum of the adapters' outputs, in the shape of this rank's product.
    pub output: Option<Tensor>,
    pub saved: AdaptersSaved,
}

impl Linear {
    /// Every linear of `model`, those inside fused modules included. Each shares its state with the original.
    pub fn all_in(model: &(impl Module + ?Sized)) -> Vec<Self> {
        Visitor::modules_of_type(model)
    }

    /// The linear of `model` with this [`Self::path`].
    pub fn find(model: &(impl Module + ?Sized), path: &str) -> Result<Self> {
        let linears = Self::all_in(model);
        if let Some(found) = linears.iter().find(|linear| linear.path == path) {
            return Ok(found.clone());
        }
        let known: Vec<_> = linears.iter().take(4).map(Self::path).collect();
        Err(error!(Config, "Linear", "none has the path {path:?}; the first paths are {known:?}"))
    }

    /// The sizes and placements for an adapter on `segment`, or on the whole linear.
    pub fn adapter_site(&self, segment: Option<&str>) -> Result<AdapterSite> {
        let group = self.parallel.group();
        let sharding = self.plan.sharding;
        let in_features = self.weight().global_shape()[1];
        let sizes = self.segment_sizes();
        let covered = match segment {
            Some(name) => self.segment_index(name).map(|index| index..index + 1)?,
            None => 0..sizes.len(),
        };

        // The matrix on the linear's sharded side is sharded like it. The ranks each hold the other, and sum its
        // gradient.
        let spread = |spread| Placement::within(&self.parallel, spread);
        let input_placement = match sharding {
            Sharding::Replicated => Placement::beside(&self.parallel),
            Sharding::Column => spread(Spread::Summed),
            Sharding::Row => spread(Spread::Sharded(1)),
        };
        let mut output_placement = match sharding {
            Sharding::Replicated => Placement::beside(&self.parallel),
            Sharding::Column => spread(Spread::Sharded(0)),
            Sharding::Row => spread(Spread::Summed),
        };
        if segment.is_none() {
            for segment in &self.segments {
                output_placement = output_placement.segment(&segment.name, segment.features);
            }
        }

        let replicated_heads = match (&self.replicated_heads, segment) {
            (Some(heads), Some(_)) => heads.of_part(covered.start),
            (heads, _) => heads.clone(),
        };
        let output_placement = output_placement.with_replicated_heads(replicated_heads);

        let local_sizes = self.local_segment_sizes();
        let first_column: usize = local_sizes[..covered.start].iter().sum();
        let end_column: usize = local_sizes[..covered.end].iter().sum();
        Ok(AdapterSite {
            in_features,
            out_features: sizes[covered].iter().sum(),
            input_placement,
            output_placement,
            columns: first_column..end_column,
            first_input_feature: if sharding == Sharding::Row { group.shard(in_features).start } else { 0 },
            token_parallel: match sharding {
                Sharding::Replicated => self.parallel.clone(),
                Sharding::Column | Sharding::Row => self.parallel.without_sequence_parallel(),
            },
        })
    }

    /// The output features of each segment on this rank.
    fn local_segment_sizes(&self) -> Vec<usize> {
        let group = self.parallel.group();
        if self.segments.is_empty() {
            return vec![self.weight.shape()[0]];
        }
        match &self.replicated_heads {
            Some(heads) => heads.local_parts(group.size()).map(|part| part.rows).collect(),
            None if self.plan.sharding == Sharding::Column => {
                self.segment_sizes().into_iter().map(|size| group.shard(size).len()).collect()
            }
            None => self.segment_sizes(),
        }
    }

    fn segment_index(&self, name: &str) -> Result<usize> {
        let names: Vec<_> = self.segments.iter().map(|segment| segment.name.as_str()).collect();
        let index = names.iter().position(|&candidate| candidate == name);
        index.ok_or_else(|| error!(Config, self.name, "no segment is called {name:?}; there are {names:?}"))
    }

    /// Adds `adapter(input)` to the product on `segment`, or on all outputs, in this linear and its clones.
    ///
    /// The linear then visits the adapter's parameters too. See [`AdapterSite`] for what it is given.
    pub fn attach(&self, segment: Option<&str>, adapter: impl Layer + 'static) -> Result<()> {
        let contains_self = Self::all_in(&adapter).iter().any(|inner| Arc::ptr_eq(&inner.adapters, &self.adapters));
        ensure!(!contains_self, Config, self.name, "a linear cannot be a part of an adapter on itself");
        let columns = self.adapter_site(segment)?.columns;
        let mut adapters = lock(&self.adapters);
        let is_free = adapters.iter().all(|other| other.segment.as_deref() != segment);
        ensure!(is_free, State, self.name, "{} already has an adapter; detach that first", segment.unwrap_or("it"));
        adapters.push(AttachedAdapter { segment: segment.map(str::to_owned), columns, adapter: Arc::new(adapter) });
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

    pub(super) fn attached_adapters(&self) -> Vec<AttachedAdapter> {
        lock(&self.adapters).clone()
    }

    pub(super) fn adapters_forward(
        &self,
        cx: &Context,
        adapters: Vec<AttachedAdapter>,
        input: &Tensor,
    ) -> Result<AdaptersForward> {
        let product_shape = input.shape().with_columns(self.weight.shape()[0])?;
        let mut forward = AdaptersForward::default();
        let mut segments = Vec::new();
        for attached in adapters {
            let (output, saved) = attached.adapter.run_forward(cx, input)?;
            let expected = product_shape.with_columns(attached.columns.len())?;
            output.check(&self.name, "the adapter's output", cx.device(), &expected, input.dtype())?;
            if expected == product_shape {
                forward.output = add_optional(forward.output, Some(output))?;
            } else {
                segments.push(SegmentOutput { columns: attached.columns.clone(), values: output });
            }
            forward.saved.adapters.push(AdapterSaved { attached, saved: Arc::new(Mutex::new(Some(saved))) });
        }
        forward.output = add_optional(forward.output, join_segments(segments, &product_shape)?)?;
        Ok(forward)
    }

    /// What the adapters add to this rank's gradient of the input, given the product's `gradient`.
    pub(super) fn adapters_backward(
        &self,
        cx: &Context,
        adapters: AdaptersSaved,
        gradient: &Tensor,
    ) -> Result<Option<Tensor>> {
        let input_shape = gradient.shape().with_columns(self.weight.shape()[1])?;
        let feature_axis = input_shape.len() - 1;
        let recomputed_input = adapters.input.as_ref().map(Recomputation::run).transpose()?;

        let mut sum = None;
        for AdapterSaved { attached, saved } in adapters.adapters {
            let mut saved = lock(&saved).take().ok_or_else(|| {
                error!(State, self.name, "with an adapter, a second backward needs a second forward pass")
            })?;
            if let Some((lora, input)) = saved.downcast_mut::<LoraSaved>().zip(recomputed_input.as_ref()) {
                lora.restore_input(input)?;
            }
            let grad_output = ops::narrow(gradient, feature_axis, attached.columns)?;
            let grad_input = attached.adapter.run_backward(cx, saved, &grad_output)?;
            grad_input.check(
                &self.name,
                "the adapter's input gradient",
                cx.device(),
                &input_shape,
                gradient.dtype(),
            )?;
            sum = add_optional(sum, Some(grad_input))?;
        }
        Ok(sum)
    }

    /// Merges an adapter: adds `change` to the rows of this rank's weight that give the product's `columns`.
    ///
    /// A compressed weight becomes dense.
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

/// The outputs side by side in one copy, with zeros for the segments that have no adapter.
fn join_segments(mut segments: Vec<SegmentOutput>, product_shape: &Shape) -> Result<Option<Tensor>> {
    segments.sort_by_key(|segment| (segment.columns.start, segment.columns.end));
    let Some(SegmentOutput { values: first, .. }) = segments.first() else { return Ok(None) };
    let adapted_columns: usize = segments.iter().map(|segment| segment.columns.len()).sum();
    let zeros_shape = product_shape.with_columns(product_shape.columns() - adapted_columns)?;
    let zeros = Tensor::zeros(first.device(), &zeros_shape, first.dtype())?;

    let mut pieces = Vec::new();
    let mut next_column = 0;
    for SegmentOutput { columns, values } in &segments {
        pieces.push((&zeros, 0..columns.start - next_column));
        pieces.push((values, 0..columns.len()));
        next_column = columns.end;
    }
    pieces.push((&zeros, 0..product_shape.columns() - next_column));
    pieces.retain(|(_, columns)| !columns.is_empty());
    copy::join(first.device(), product_shape.len() - 1, &pieces).map(Some)
}

/// `a + b`, where an absent tensor counts as zero.
pub(super) fn add_optional(a: Option<Tensor>, b: Option<Tensor>) -> Result<Option<Tensor>> {
    match (a, b) {
        (Some(a), Some(b)) => ops::add(&a, &b).map(Some),
        (a, b) => Ok(a.or(b)),
    }
}
