//! `Router`: top-k routing of tokens to experts, and the load-balancing loss.

use super::settings::{RoutingSettings, routing_setters};
use crate::comm::{Group, Parallel, Reduction};
use crate::error::{Result, ensure, error};
use crate::kernels::routing::{self, BalancingLoss, Scoring, TopK};
use crate::kernels::{OutputMode, elementwise, reduce};
use crate::modules::{Linear, LinearBuilder, LinearSaved, setters};
use crate::ops::{self, Permutation};
use crate::plan::{Cost, Workload, calls};
use crate::tensor::{DType, Shape, Tensor};
use crate::train::{Context, Init, Layer, Module, Parameter, Placement, Scope, Visitor};

/// Routes each token to its `top_k` best experts. By default their scores are `softmax(input · weightᵀ)`. It never runs
/// in FP8.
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
    selection_bias: Option<Parameter>,
    settings: RouterBuilder,
}

/// The settings of a [`Router`].
#[derive(Clone, Debug)]
#[must_use]
pub struct RouterBuilder {
    hidden_size: usize,
    routing: RoutingSettings,
    init: Init,
    parallel: Parallel,
}

/// The experts that a [`Router`] chose for each token, and their weights.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Routing {
    /// The experts' indices, `[tokens.., top_k]` in `I32`, the best first. Ties go to the lower index.
    pub experts: Tensor,
    /// The weight of each of those experts, in f32 and of the same shape.
    pub weights: Tensor,
    /// The permutation that sorts the tokens by expert, for [`ops::permute`] and [`ops::unpermute`].
    pub permutation: Permutation,
    /// The auxiliary load-balancing loss, as an f32 scalar. It is `None` in inference.
    ///
    /// It is `E · Σ fₑ · pₑ` over the `E` experts, where `fₑ` is an expert's fraction of all choices and `pₑ` its mean
    /// probability, so it is 1 under an even load. It covers the tokens of all ranks that shard the sequence. Under
    /// sigmoid scoring, a token's probabilities are its scores divided by their sum over all experts.
    pub balancing_loss: Option<Tensor>,
    /// What that loss is computed from, for a loss of your own. It is `None` in inference.
    pub load: Option<ExpertLoad>,
}

/// How much each expert is used by the tokens of all ranks that shard the sequence, as `[experts]` in f32.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ExpertLoad {
    /// How many tokens chose each expert.
    pub tokens_per_expert: Tensor,
    /// Each expert's probability, summed over the tokens.
    pub probability_sums: Tensor,
}

impl ExpertLoad {
    /// The load of these tokens and those of `other` together, such as two micro-batches.
    pub fn add(&self, other: &Self) -> Result<Self> {
        Ok(Self {
            tokens_per_expert: ops::add(&self.tokens_per_expert, &other.tokens_per_expert)?,
            probability_sums: ops::add(&self.probability_sums, &other.probability_sums)?,
        })
    }

    /// The load of the tokens of all ranks of `group`, such as the data-parallel ones. All must call it.
    pub fn all_reduce(&self, group: &Group) -> Result<Self> {
        let local = vec![self.tokens_per_expert.clone(), self.probability_sums.clone()];
        let totals = group.all_reduce_together(local, Reduction::Sum)?.wait()?;
        let [tokens_per_expert, probability_sums] = totals.try_into().expect("two tensors were reduced");
        Ok(Self { tokens_per_expert, probability_sums })
    }

    /// See [`Routing::balancing_loss`].
    pub(crate) fn balancing_loss(&self, top_k: usize) -> Result<BalancingLoss> {
        let Self { tokens_per_expert, probability_sums } = self;
        routing::load_balancing_loss(tokens_per_expert.device(), tokens_per_expert, probability_sums, top_k)
    }
}

/// What a [`Router`] saves for backward.
#[derive(Clone, Debug)]
pub struct RouterSaved(LinearSaved, Option<TopKSaved>);

crate::impl_visit_tensors!(RouterSaved(linear, top_k));

#[derive(Clone, Debug)]
struct TopKSaved {
    choices: TopK,
    /// `[tokens.., top_k]`
    weights_shape: Shape,
    /// See [`BalancingLoss::derivative`].
    loss_derivative: Tensor,
}

crate::impl_visit_tensors!(TopKSaved { loss_derivative, choices: _, weights_shape: _ });

impl RouterBuilder {
    pub(super) fn new(hidden_size: usize, routing: RoutingSettings) -> Self {
        Self { hidden_size, routing, init: Init::default(), parallel: Parallel::default() }
    }

    routing_setters!();
    setters! {
        /// Whether the trained parameter `bias` is added to the logits, as in gpt-oss. Default: no.
        bias: bool => routing.has_bias;
        /// How the weight is initialised. Default: normal with standard deviation 0.023.
        init: Init => init;
        /// How the tokens are sharded. Default: one rank.
        parallel: Parallel => parallel;
    }

    /// Builds the router, with its parameter `weight` in `scope`, and any `bias` and `selection_bias`.
    pub fn build(self, scope: Scope) -> Result<Router> {
        let name = scope.module_name("Router");
        self.routing.check(&name)?;
        scope.transaction(|| {
            let mut linear = self.linear().build(scope.clone())?;
            if self.routing.has_f32_logits() {
                linear = linear.with_f32_output();
            }
            let mut selection_bias = None;
            if self.routing.has_selection_bias {
                let placement = Placement::beside(&self.parallel);
                selection_bias = Some(scope.f32_buffer("selection_bias", &[self.routing.experts], placement)?);
            }
            Ok(Router { name, linear, selection_bias, settings: self })
        })
    }

    /// Estimates the router's FLOPs, memory and communication under `workload`, without building it.
    pub fn cost(&self, workload: &Workload) -> Result<Cost> {
        self.routing.check("Router")?;
        let RoutingSettings { experts, rule, has_selection_bias, .. } = self.routing;
        let mut cost = self.linear().cost(&workload.recipe(None))?;
        if workload.shards_sequence {
            // The balancing loss sums two f32 values for each expert over the ranks.
            cost.forward_traffic.all_reduce = calls(1, 8.0 * experts as f64);
        }
        if has_selection_bias {
            let count = experts as u64;
            cost = cost.then(Cost { parameters: count, parameter_bytes: 4 * count, ..Cost::default() });
        }
        // A token saves every expert's probability, and under a sigmoid its derivative too. For each choice it saves
        // its expert, its weight and the two indices of the permutation. Each of those takes four bytes.
        let values_per_expert = if rule.scoring == Scoring::Sigmoid { 2.0 } else { 1.0 };
        let bytes_per_token = 4.0 * (values_per_expert * experts as f64 + 4.0 * rule.top_k as f64);
        Ok(cost.then(Cost::from_activation_bytes(workload.local_tokens(0) * bytes_per_token, 0.0)))
    }

    fn linear(&self) -> LinearBuilder {
        let linear = Linear::builder(self.hidden_size, self.routing.experts).bias(self.routing.has_bias);
        linear.init(self.init).replicated(self.parallel.clone())
    }
}

impl Router {
    /// Starts a builder for a router that chooses `top_k` of `experts` experts for tokens of `hidden_size` features.
    pub fn builder(hidden_size: usize, experts: usize, top_k: usize) -> RouterBuilder {
        RouterBuilder::new(hidden_size, RoutingSettings::new(experts, top_k))
    }

    /// Routes the tokens of `input`, which is `[tokens.., hidden_size]`.
    pub fn forward(&self, cx: &Context, input: &Tensor) -> Result<(Routing, RouterSaved)> {
        cx.attempt(&self.name, || {
            let RoutingSettings { experts: expert_count, rule, .. } = self.settings.routing;
            let top_k = rule.top_k;
            let (logits, linear_saved) = self.linear.forward(&cx.with_recipe(None)?, input)?;

            let selection_bias = self.selection_bias.as_ref().map(|bias| bias.read(cx)).transpose()?;
            let choices = routing::top_k(cx.device(), &logits, selection_bias.as_ref(), rule)?;
            let weights_shape = logits.shape().with_columns(top_k)?;
            let experts = choices.experts.reshape(&weights_shape)?;
            let weights = choices.weights.reshape(&weights_shape)?;
            let permutation = Permutation::new(&experts, expert_count)?;

            let mut balancing_loss = None;
            let mut load = None;
            let mut top_k_saved = None;
            if cx.saves() {
                let loss = load.insert(self.expert_load(cx, &choices, &permutation)?).balancing_loss(top_k)?;
                balancing_loss = Some(loss.value);
                top_k_saved = Some(TopKSaved { choices, weights_shape, loss_derivative: loss.derivative });
            }
            Ok((
                Routing { experts, weights, permutation, balancing_loss, load },
                RouterSaved(linear_saved, top_k_saved),
            ))
        })
    }

    fn expert_load(&self, cx: &Context, choices: &TopK, permutation: &Permutation) -> Result<ExpertLoad> {
        let parallel = &self.settings.parallel;
        let tokens_per_expert = permutation.sorted.tokens_per_expert.clone();
        let probability_sums = reduce::sum_axis(cx.device(), &choices.probabilities, 0, 1.0, DType::F32)?;
        let probability_sums = probability_sums.reshape(tokens_per_expert.shape())?;

        // The loss covers the whole sequence, so both are summed over every group that shards it.
        let mut load = ExpertLoad { tokens_per_expert, probability_sums };
        if parallel.shards_sequence() {
            load = load.all_reduce(&cx.group(parallel.group()))?;
        }
        load.all_reduce(&cx.group(parallel.context()))
    }

    /// Runs the backward pass, given the f32 gradients of [`Routing::weights`] and, if it was used, of
    /// [`Routing::balancing_loss`]. It adds to the parameters' gradients, and returns the input's.
    ///
    /// For a balancing loss of your own, pass the gradient of [`ExpertLoad::probability_sums`] in place of that scalar.
    /// Ranks that share one balancing loss must all pass the same gradient for it.
    pub fn backward(
        &self,
        cx: &Context,
        saved: RouterSaved,
        grad_weights: &Tensor,
        grad_balancing_loss: Option<&Tensor>,
    ) -> Result<Tensor> {
        let RouterSaved(linear_saved, top_k_saved) = saved;
        cx.attempt(&self.name, || {
            let device = cx.device();
            let TopKSaved { choices, weights_shape, loss_derivative } = cx.unwrap_saved(&self.name, top_k_saved)?;
            grad_weights.check(&self.name, "the weights' gradient", device, &weights_shape, DType::F32)?;

            let grad_probabilities = match grad_balancing_loss {
                Some(grad_sums) if grad_sums.shape() == loss_derivative.shape() => {
                    grad_sums.check(
                        &self.name,
                        "the probability sums' gradient",
                        device,
                        grad_sums.shape(),
                        DType::F32,
                    )?;
                    Some(grad_sums.clone())
                }
                Some(grad_loss) => {
                    grad_loss.check(&self.name, "the balancing loss's gradient", device, &[], DType::F32)?;
                    Some(ops::multiply(&loss_derivative, grad_loss)?)
                }
                None => None,
            };

            let grad_logits =
                routing::top_k_backward(device, &choices, grad_probabilities.as_ref(), Some(grad_weights))?;
            let logits_shape = weights_shape.with_columns(choices.probabilities.shape().columns())?;
            let grad_logits = ops::cast(&grad_logits, self.linear.weight().dtype())?.reshape(&logits_shape)?;
            self.linear.backward(cx, linear_saved, &grad_logits)
        })
    }

    /// DeepSeek-V3's loss-free balancing: raises the selection bias by `rate` for each expert with fewer tokens than
    /// the mean, and lowers it for each with more. Call it after a step. The host does not wait for the device.
    ///
    /// [Add](ExpertLoad::add) the loads of the step's micro-batches first. Data-parallel ranks must also
    /// [all-reduce](ExpertLoad::all_reduce) theirs, or their biases drift apart.
    pub fn update_selection_bias(&self, load: &ExpertLoad, rate: f32) -> Result<()> {
        let name = &self.name;
        let Some(bias) = &self.selection_bias else {
            return Err(error!(Config, name, "there is no selection bias; build with selection_bias(true)"));
        };
        ensure!(rate.is_finite() && rate >= 0.0, Config, name, "the rate is {rate}; use a finite one of zero or more");
        let device = bias.device();
        load.tokens_per_expert.check(name, "the load", device, bias.shape(), DType::F32)?;

        let change = routing::selection_bias_change(device, &load.tokens_per_expert, rate)?;
        // In place, because a CUDA graph has the bias's address built in.
        bias.unshare_value()?;
        bias.update_value(|values| elementwise::accumulate(device, values, &change, OutputMode::Accumulate))
    }
}

impl Module for Router {
    fn visit(&self, visitor: &mut Visitor) {
        (&self.linear, &self.selection_bias).visit(visitor);
    }
}
