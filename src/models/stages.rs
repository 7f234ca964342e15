//! Which pipeline stage holds which part of a model.
//!
//! Every rank builds all modules, so that all know the same names. Those of other ranks' stages have no values.

use std::ops::Range;

use super::model::NAME;
use super::names::{HEAD, OUTPUT_PROJECTION};
use super::{Architecture, Model};
use crate::comm::Group;
use crate::error::{Result, ensure};
use crate::parallel::{Pipeline, ShardLevel};
use crate::tensor::Tensor;
use crate::train::{Module, Parameter, Visitor};

/// A model's pipeline, and the layers of each stage. The first has the embeddings, and the last the LM head.
#[derive(Debug)]
pub(super) struct Stages {
    pub pipeline: Pipeline,
    pub layers: Vec<Range<usize>>,
}

/// A model that visits the modules of all stages.
pub(super) struct AllStages<'a>(pub &'a Model);

impl Stages {
    pub fn new(pipeline: &Pipeline, architecture: &Architecture) -> Result<Self> {
        Ok(Self { pipeline: pipeline.clone(), layers: pipeline.split_layers(architecture.layers)? })
    }

    pub fn of_layer(&self, index: usize) -> usize {
        self.layers.iter().position(|layers| layers.contains(&index)).unwrap_or(0)
    }

    /// Fails if there are several ranks, which `what` cannot run on.
    pub fn check_one_rank(&self, what: &str) -> Result<()> {
        ensure!(self.pipeline.group().size() == 1, Config, NAME, "{what} needs a model that is not in a pipeline");
        Ok(())
    }
}

impl Model {
    /// The stage of the module or the parameter at `path`. That of a tied weight is the first.
    pub(super) fn stage_of(&self, path: &str) -> usize {
        let mut parts = path.split('.');
        match parts.next().unwrap_or_default() {
            "layers" => self.stages.of_layer(parts.next().and_then(|index| index.parse().ok()).unwrap_or(0)),
            // The one norm of a post-norm model follows the embeddings.
            "norm" if self.architecture.post_norm => 0,
            "norm" | OUTPUT_PROJECTION | HEAD => self.stages.pipeline.last_stage(),
            _ => 0,
        }
    }

    /// The groups whose ranks together hold one copy of the model.
    pub(super) fn groups_holding_one_model(&self) -> [Group; 4] {
        let sharding = &self.options.sharding;
        let replicas =
            if sharding.level() == ShardLevel::Parameters { sharding.replicas().clone() } else { Group::default() };
        [self.parallel.group().clone(), self.parallel.context().clone(), replicas, self.stages.pipeline.group().clone()]
    }

    /// Whether this is the one rank that writes files and warnings.
    pub(super) fn is_first_rank(&self) -> bool {
        self.groups_holding_one_model().iter().all(|group| group.rank() == 0)
    }

    /// Runs `work` on the first rank only, and returns `None` on the others. If it fails, every rank gets an error.
    pub(super) fn on_first_rank<T>(&self, operation: &str, work: impl FnOnce() -> Result<T>) -> Result<Option<T>> {
        let result = if self.is_first_rank() { work().map(Some) } else { Ok(None) };
        self.propagate_errors(operation, result.as_ref().map(drop).map_err(Clone::clone))?;
        result
    }

    /// Runs `decide` on the first rank only, and gives every rank its answer or its error.
    pub(super) fn decide_on_first_rank(&self, operation: &str, decide: impl FnOnce() -> Result<bool>) -> Result<bool> {
        let mut answer = self.on_first_rank(operation, decide)?.unwrap_or(false);
        for group in self.groups_holding_one_model() {
            answer = group.all_gather_object("the first rank's answer", &answer)?[0];
        }
        Ok(answer)
    }

    /// Fails on every rank if `outcome` is an error on any.
    pub(super) fn propagate_errors(&self, operation: &str, outcome: Result<()>) -> Result<()> {
        Group::propagate_errors(&self.groups_holding_one_model(), operation, outcome)
    }

    /// The unsharded values of `parameter`, which may be of any stage, on the first rank. All ranks must call it.
    /// `local` gives this rank's shard of them.
    pub(super) fn gather_on_first_rank(
        &self,
        parameter: &Parameter,
        local: impl FnOnce() -> Result<Tensor>,
    ) -> Result<Option<Tensor>> {
        let [within_stage @ .., stages] = &self.groups_holding_one_model();
        let holder = self.stages.pipeline.rank_of(self.stage_of(parameter.path()));
        let gathered = if stages.rank() == holder { Some(parameter.gather(&local()?)?) } else { None };
        if within_stage.iter().any(|group| group.rank() > 0) {
            return Ok(None);
        }
        match gathered {
            Some(gathered) if holder > 0 => stages.send(&gathered, 0).map(|()| None),
            None if stages.rank() == 0 => stages.receive(parameter.device(), holder)?.wait().map(Some),
            gathered => Ok(gathered),
        }
    }
}

impl Module for AllStages<'_> {
    fn visit(&self, visitor: &mut Visitor) {
        self.0.visit_stages(visitor, |_| true);
    }
}
