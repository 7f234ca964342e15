//! A table of token vectors.

use super::setters;
use crate::comm::Parallel;
use crate::error::{Result, ensure};
use crate::kernels::embedding::{self as kernel, Held};
use crate::kernels::{compress, copy};
use crate::ops;
use crate::plan::{Cost, Workload};
use crate::tensor::Tensor;
use crate::train::{Context, FusedParameter, Init, Module, Parameter, Placement, Scope, Spread, Visitor};

/// Maps `I32` token ids to the rows of its `weight`.
///
/// ```
/// # use ottava::prelude::*;
/// # let device = Device::cpu()?;
/// # let cx = Context::inference(&device, None)?;
/// let embedding = Embedding::builder(100, 32).build(Scope::new(&device, 0))?;
/// let (vectors, _) = embedding.forward(&cx, &Tensor::from_slice(&device, &[3, 1], &[5, 99, 0])?)?;
/// assert_eq!(*vectors.shape(), [3, 1, 32]);
/// # Ok::<(), ottava::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Embedding {
    name: String,
    weight: FusedParameter,
    /// Present if several ranks shard the table.
    sharding: Option<Parallel>,
}

/// The settings of an [`Embedding`].
#[derive(Clone, Debug)]
#[must_use]
pub struct EmbeddingBuilder {
    shape: [usize; 2],
    init: Init,
    parallel: Parallel,
    shards_table: bool,
}

/// What an [`Embedding`] keeps for backward: the ids.
#[derive(Debug)]
pub struct EmbeddingSaved(Option<(Parameter, Tensor)>);

impl EmbeddingBuilder {
    setters! {
        /// The table's first values. Default: normal with deviation 0.023.
        init: Init => init;
    }

    /// Keeps the whole table on each rank, for ids that are sharded like activations. Default: one rank.
    pub fn parallel(self, parallel: Parallel) -> Self {
        Self { parallel, shards_table: false, ..self }
    }

    /// Shards the table's rows, like the weight of a column-parallel head. The tensor-parallel ranks pass the same ids,
    /// and the vectors are all-reduced or, with sequence parallelism, reduce-scattered.
    pub fn vocabulary_parallel(self, parallel: Parallel) -> Self {
        Self { parallel, shards_table: true, ..self }
    }

    /// What it would need, without building it.
    pub fn cost(&self, workload: &Workload) -> Result<Cost> {
        workload.check()?;
        let [rows, size] = self.shape;
        let ids = 4.0 * workload.tokens();
        if !self.shards_table {
            let table = workload.parameter(rows as f64 * size as f64, workload.shards_sequence);
            return Ok(table.then(Cost::of_activations(ids, workload.between(size))));
        }
        let vectors = workload.whole(size as f64);
        Ok(workload.parameter(workload.share(rows) * size as f64, false).then(Cost {
            forward_traffic: workload.reduction(size as f64),
            backward_traffic: workload.gather(vectors),
            ..Cost::of_activations(ids, vectors + workload.between(size))
        }))
    }

    /// Creates the table in `scope`.
    pub fn build(self, scope: Scope) -> Result<Embedding> {
        let name = scope.label("Embedding");
        ensure!(
            !self.shape.contains(&0),
            Config,
            name,
            "the table would have shape {:?}; use at least 1 for each size",
            self.shape
        );
        let rows = self.shape[0];
        let ranks = self.parallel.group().size();
        let sharding = (self.shards_table && ranks > 1).then(|| self.parallel.clone());
        ensure!(sharding.is_none() || rows >= ranks, Config, name, "{rows} rows are too few for {ranks} ranks");
        let placement = match &sharding {
            Some(parallel) => Placement::within(parallel, Spread::Sharded(0)),
            None => Placement::beside(&self.parallel),
        };
        Ok(Embedding {
            name,
            weight: FusedParameter::single(scope.parameter("weight", &self.shape, self.init, placement)?)?,
            sharding,
        })
    }
}

impl Embedding {
    /// For ids below `vocabulary_size`.
    pub fn builder(vocabulary_size: usize, hidden_size: usize) -> EmbeddingBuilder {
        EmbeddingBuilder {
            shape: [vocabulary_size, hidden_size],
            init: Init::default(),
            parallel: Parallel::default(),
            shards_table: false,
        }
    }

    /// The table, which an output head can be tied to.
    pub fn weight(&self) -> &Parameter {
        &self.weight.parts()[0]
    }

    fn held(&self) -> Held {
        let all = self.weight().global_shape()[0];
        Held { first: self.sharding.as_ref().map_or(0, |parallel| parallel.group().shard(all).start), all }
    }

    /// The vectors, with the shape `[ids.., hidden]`.
    pub fn forward(&self, cx: &Context, ids: &Tensor) -> Result<(Tensor, EmbeddingSaved)> {
        cx.attempt(&self.name, || {
            let table = self.weight.read(cx)?.operand;
            kernel::check_indices(&self.name, "the token ids", cx.device(), ids)?;
            let mut rows = match &table.compressed {
                None => kernel::gather(cx.device(), &self.name, &table.into_dense()?, self.held(), ids)?,
                Some(table) => {
                    ensure!(
                        self.sharding.is_none(),
                        Config,
                        self.name,
                        "a compressed table cannot be vocabulary-parallel"
                    );
                    compress::gather(cx.device(), &self.name, table, ids, self.weight().dtype())?
                }
            };
            if let Some(parallel) = &self.sharding {
                let layout = cx.batch().layout();
                if parallel.shards_sequence() {
                    layout.sequence_length(&self.name, rows.shape())?;
                }
                rows = ops::sum_contributions(cx, parallel, &rows, layout.sequence_axis())?.wait()?;
            }
            Ok((rows, EmbeddingSaved(cx.saves().then(|| (self.weight().clone(), ids.clone())))))
        })
    }

    /// Adds to the table's gradient.
    pub fn backward(&self, cx: &Context, saved: EmbeddingSaved, gradient: &Tensor) -> Result<()> {
        cx.attempt(&self.name, || {
            let (weight, ids) = cx.restore(&self.name, saved.0)?;
            let device = self.weight().device();
            ensure!(weight == *self.weight(), State, self.name, "the saved value is another module's");
            let gathered =
                self.sharding.as_ref().map(|parallel| ops::gather_shards(cx, parallel, gradient)).transpose()?;
            let gradient = gathered.as_ref().unwrap_or(gradient);
            gradient.check(
                &self.name,
                "the gradient",
                device,
                &[&ids.shape()[..], &weight.shape()[1..]].concat(),
                weight.dtype(),
            )?;
            self.weight.write_gradient(cx, |target| {
                if !target.should_accumulate {
                    copy::assign(device, target.buffer.whole_window(), None)?;
                }
                kernel::scatter_add(device, &self.name, target.buffer, self.held(), &ids, gradient)
            })
        })
    }
}

impl Module for Embedding {
    fn visit(&self, visitor: &mut Visitor) {
        self.weight().visit(visitor);
    }
}
