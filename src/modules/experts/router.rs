//! Choosing each token's experts.

use crate::comm::{Parallel, Reduction};
use crate::error::{Result, ensure};
use crate::kernels::reduce;
use crate::kernels::routing::{self, Choices};
use crate::modules::{Linear, LinearBuilder, LinearSaved, setters};
use crate::ops::{self, Permutation};
use crate::plan::{Cost, Workload, calls};
use crate::tensor::{DType, Shape, Tensor};
use crate::train::{Context, Init, Layer, Module, Scope, Visitor};

/// Gives each token the `top_k` most likely experts under `softmax(input · weightᵀ)`. It never runs in FP8.
///
/// ```
/// # use ottava::prelude::*;
/// # let device = Device::cpu()?;
/// # let cx = Context::inference(&device, None)?;
/// let router = Router::builder(32, 8, 2).build(Scope::new(&device, 0))?;
/// let input = ops::random_normal(&device, &[5, 32], DType::F32, 0)?;
/// assert_eq!(*router.forward(&cx, &input)?.0.experts.shape(), [5, 2]);
/// # Ok::<(), ottava::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Router {
    name: String,
    linear: Linear,
    settings: RouterBuilder,
}

/// The settings of a [`Router`].
#[derive(Clone, Debug)]
#[must_use]
pub struct RouterBuilder {
    hidden: usize,
    experts: usize,
    top_k: usize,
    normalizes: bool,
    init: Init,
    parallel: Parallel,
}

/// What a [`Router`] chose.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Routing {
    /// `[tokens.., top_k]` in `I32`, the likeliest first. Ties go to the lower number.
    pub experts: Tensor,
    /// Their f32 weights.
    pub weights: Tensor,
    /// The order that sorts the tokens by those.
    pub permutation: Permutation,
    /// In a step, an f32 scalar: the number of experts, times the sum over them of their share of the choices times
    /// their mean probability. It is 1 when those are even, and covers the tokens of all ranks that shard the sequence.
    pub balancing_loss: Option<Tensor>,
}

/// What a [`Router`] keeps for backward.
#[derive(Debug)]
pub struct RouterSaved(LinearSaved, Option<(Choices, Tensor, Shape)>);

impl RouterBuilder {
    setters! {
        /// Whether each token's weights are divided by their sum. Default: yes.
        normalize: bool => normalizes;
        /// The weight's first values. Default: normal with deviation 0.023.
        init: Init => init;
        /// How the tokens are sharded. Default: one rank.
        parallel: Parallel => parallel;
    }

    /// Creates the parameter `weight` in `scope`.
    pub fn build(self, scope: Scope) -> Result<Router> {
        let name = scope.label("Router");
        Ok(Router { linear: self.linear(&name)?.build(scope)?, name, settings: self })
    }

    /// What it would need, without building it.
    pub fn cost(&self, workload: &Workload) -> Result<Cost> {
        let mut cost = self.linear("Router")?.cost(&workload.recipe(None))?;
        if workload.shards_sequence {
            cost.forward_traffic.all_reduce = calls(1, 8.0 * self.experts as f64);
        }
        let per_token = 4.0 * (self.experts as f64 + 4.0 * self.top_k as f64);
        Ok(cost.then(Cost::of_activations(workload.tokens_of(0) * per_token, 0.0)))
    }

    fn linear(&self, name: &str) -> Result<LinearBuilder> {
        let &Self { hidden, experts, top_k, .. } = self;
        let most = Permutation::MAX_EXPERTS;
        ensure!((1..=most).contains(&experts), Config, name, "there are {experts} experts; use 1 to {most}");
        ensure!((1..=experts).contains(&top_k), Config, name, "top_k is {top_k}; use 1 to the {experts} experts");
        Ok(Linear::builder(hidden, experts).bias(false).init(self.init).replicated(self.parallel.clone()))
    }
}

impl Router {
    /// For tokens of `hidden_size` features.
    pub fn builder(hidden_size: usize, experts: usize, top_k: usize) -> RouterBuilder {
        RouterBuilder {
            hidden: hidden_size,
            experts,
            top_k,
            normalizes: true,
            init: Init::default(),
            parallel: Parallel::default(),
        }
    }

    /// The forward pass on `[tokens.., hidden]`.
    pub fn forward(&self, cx: &Context, input: &Tensor) -> Result<(Routing, RouterSaved)> {
        cx.attempt(&self.name, || {
            let (logits, linear) = self.linear.forward(&cx.with_recipe(None)?, input)?;
            let RouterBuilder { experts: count, top_k, normalizes, .. } = self.settings;
            let choices = routing::choose(cx.device(), &logits, top_k, normalizes)?;
            let shape = logits.shape().with_columns(top_k)?;
            let experts = choices.experts.reshape(&shape)?;
            let weights = choices.weights.reshape(&shape)?;
            let permutation = Permutation::new(&experts, count)?;
            let balance = cx.saves().then(|| self.balance(cx, &choices, &permutation)).transpose()?;
            let (balancing_loss, kept) = balance.map(|[loss, slopes]| (loss, (choices, slopes, shape))).unzip();
            Ok((Routing { experts, weights, permutation, balancing_loss }, RouterSaved(linear, kept)))
        })
    }

    fn balance(&self, cx: &Context, choices: &Choices, permutation: &Permutation) -> Result<[Tensor; 2]> {
        let RouterBuilder { top_k, parallel, .. } = &self.settings;
        let mut totals = vec![
            permutation.sorted.counts.clone(),
            reduce::sum_axis(cx.device(), &choices.probabilities, 0, 1.0, DType::F32)?,
        ];
        for group in parallel.shards_sequence().then(|| parallel.group()).into_iter().chain([parallel.context()]) {
            totals = cx.group(group).all_reduce_together(totals, Reduction::Sum)?.wait()?;
        }
        routing::balance(cx.device(), [&totals[0], &totals[1]], *top_k)
    }

    /// The input's gradient, from the f32 gradients of the weights and, if it was used, of the balancing loss. Ranks
    /// that share that loss all pass the same.
    pub fn backward(
        &self,
        cx: &Context,
        saved: RouterSaved,
        weights: &Tensor,
        balancing_loss: Option<&Tensor>,
    ) -> Result<Tensor> {
        cx.attempt(&self.name, || {
            let device = cx.device();
            let (choices, slopes, shape) = cx.restore(&self.name, saved.1)?;
            weights.check(&self.name, "the weights' gradient", device, &shape, DType::F32)?;
            balancing_loss.map_or(Ok(()), |given| {
                given.check(&self.name, "the balancing loss's gradient", device, &[], DType::F32)
            })?;
            let of_probabilities = balancing_loss.map(|given| ops::multiply(&slopes, given)).transpose()?;
            let of_logits = routing::choose_backward(device, &choices, of_probabilities.as_ref(), Some(weights))?;
            let of_logits = ops::cast(&of_logits, self.linear.weight().dtype())?
                .reshape(&shape.with_columns(slopes.shape()[0])?)?;
            self.linear.backward(cx, saved.0, &of_logits)
        })
    }
}

impl Module for Router {
    fn visit(&self, visitor: &mut Visitor) {
        self.linear.visit(visitor);
    }
}
