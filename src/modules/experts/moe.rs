//! `Moe`: route, permute, dispatch, run each expert's MLP, combine and unpermute.

use super::dense_branch::{DenseBranch, DenseBranchSaved};
use super::dispatcher::TokenDispatcher;
use super::{ExpertLoad, Experts, GroupedLinear, GroupedLinearSaved, MoeBuilder, Router, RouterSaved, Routing};
use crate::comm::Group;
use crate::error::{Result, ensure};
use crate::fp8::Quantizer;
use crate::modules::Activation;
use crate::modules::projections::ProjectionSettings;
use crate::ops;
use crate::tensor::{Shape, Tensor};
use crate::train::{Context, Layer, Module, Visitor};

/// A mixture of experts. Each token's output is the weighted sum of the expert MLPs that the [`Router`] chose for it.
/// Experts have no capacity limit, so no token is dropped.
///
/// Its parameters are `router.weight` and, for expert 0, `fc1_weight0`, `fc1_bias0`, `fc2_weight0` and `fc2_bias0`. The
/// other experts' end in their numbers. [`Experts`] can add `router.bias` and `router.selection_bias`.
///
/// ```
/// # use ottava::prelude::*;
/// # let device = Device::cpu()?;
/// # let cx = Context::inference(&device, None)?;
/// let moe = Moe::builder(32, 64, Experts::new(8, 2)).build(Scope::new(&device, 0))?;
/// let input = ops::random_normal(&device, &[10, 2, 32], DType::F32, 0)?;
/// assert_eq!(moe.forward(&cx, &input)?.0.shape(), input.shape());
/// # Ok::<(), ottava::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Moe {
    pub(super) name: String,
    pub(super) router: Router,
    pub(super) fc1: GroupedLinear,
    pub(super) activation: Activation,
    pub(super) fc2: GroupedLinear,
    pub(super) dense_branch: Option<DenseBranch>,
    /// The expert-parallel ranks, which shard the experts.
    pub(super) expert_group: Group,
    /// The ranks that are all given the same input, as under tensor parallelism without sequence parallelism. Each
    /// routes only its shard of the tokens, and the outputs are all-gathered.
    pub(super) replicated_input_group: Group,
}

/// What a [`Moe`] saves for backward.
#[derive(Clone, Debug)]
pub struct MoeSaved(Option<Box<SavedForBackward>>);

crate::impl_visit_tensors!(MoeSaved(saved));

#[derive(Clone, Debug)]
struct SavedForBackward {
    input_shape: Shape,
    router: RouterSaved,
    routing: Routing,
    dispatcher: TokenDispatcher,
    experts: ExpertsSaved,
    /// The experts' outputs for this rank's tokens, still sorted by expert. The routing weights' gradient needs them.
    permuted_output: Tensor,
    dense_branch: Option<DenseBranchSaved>,
}

crate::impl_visit_tensors!(SavedForBackward {
    router,
    experts,
    permuted_output,
    dense_branch,
    input_shape: _,
    routing: _,
    dispatcher: _,
});

#[derive(Clone, Debug)]
struct ExpertsSaved {
    fc1: GroupedLinearSaved,
    /// The input of the activation.
    fc1_out: Tensor,
    fc2: GroupedLinearSaved,
}

crate::impl_visit_tensors!(ExpertsSaved { fc1, fc1_out, fc2 });

impl Moe {
    /// Starts a builder. `ffn_hidden_size` is the width of the activation's output in one expert.
    pub fn builder(hidden_size: usize, ffn_hidden_size: usize, experts: Experts) -> MoeBuilder {
        MoeBuilder {
            hidden_size,
            ffn_hidden_size,
            experts,
            activation: Activation::default(),
            projections: ProjectionSettings::default(),
        }
    }

    /// Runs the forward pass on `input`, which is `[tokens.., hidden_size]`.
    ///
    /// It also returns the routing of the tokens that this rank routed, with their axes flattened into one.
    pub fn forward_with(&self, cx: &Context, input: &Tensor) -> Result<(Tensor, Routing, MoeSaved)> {
        cx.attempt(&self.name, || {
            let input_shape = *input.shape();
            let expert_group = cx.group(&self.expert_group);

            // Route this rank's tokens.
            let tokens = self.local_tokens(input)?;
            let (routing, router_saved) = self.router.forward(cx, &tokens)?;
            let dispatcher = TokenDispatcher::new(&expert_group, &routing.permutation)?;

            // Sort them by expert, and send them to the experts' ranks.
            let permuted_input = ops::permute(&tokens, &routing.permutation)?;
            let expert_input = dispatcher.dispatch(&expert_group, permuted_input)?;

            let (expert_output, experts_saved) = self.experts_forward(cx, expert_input, &dispatcher.expert_offsets)?;

            // Bring the results back, and sum each token's with its routing weights.
            let permuted_output = dispatcher.combine(&expert_group, expert_output)?;
            let local_output = ops::unpermute(&permuted_output, &routing.permutation, &routing.weights)?;
            let mut output = self.gather_tokens(cx, local_output, &input_shape)?;

            let mut dense_branch_saved = None;
            if let Some(dense_branch) = &self.dense_branch {
                let (mixed_output, saved) = dense_branch.forward(cx, input, output)?;
                output = mixed_output;
                dense_branch_saved = Some(saved);
            }

            let saved = SavedForBackward {
                input_shape,
                router: router_saved,
                routing: routing.clone(),
                dispatcher,
                experts: experts_saved,
                permuted_output,
                dense_branch: dense_branch_saved,
            };
            Ok((output, routing, MoeSaved(cx.saves().then(|| Box::new(saved)))))
        })
    }

    /// Runs the backward pass, given the output's gradient and, if it was used, that of the
    /// [load-balancing loss](Routing::balancing_loss). It adds to the parameters' gradients, and returns the input's.
    pub fn backward_with(
        &self,
        cx: &Context,
        saved: MoeSaved,
        grad_output: &Tensor,
        grad_balancing_loss: Option<&Tensor>,
    ) -> Result<Tensor> {
        let MoeSaved(saved) = saved;
        cx.attempt(&self.name, || {
            let saved = *cx.unwrap_saved(&self.name, saved)?;
            let Routing { permutation, weights, .. } = saved.routing;
            let expert_group = cx.group(&self.expert_group);
            let is_from_this_module = saved.dense_branch.is_some() == self.dense_branch.is_some();
            ensure!(is_from_this_module, State, self.name, "the saved value is another module's");
            let dtype = saved.permuted_output.dtype();
            grad_output.check(&self.name, "the gradient", cx.device(), &saved.input_shape, dtype)?;

            let mut grad_routed_output = grad_output.clone();
            let mut grad_dense_branch_input = None;
            if let Some((dense_branch, branch_saved)) = self.dense_branch.as_ref().zip(saved.dense_branch) {
                let gradients = dense_branch.backward(cx, branch_saved, grad_output)?;
                grad_routed_output = gradients.experts_output;
                grad_dense_branch_input = Some(gradients.input);
            }

            // The backward of the unpermute, and of the combine, which is a dispatch.
            let grad_local_output = self.local_tokens(&grad_routed_output)?;
            let (grad_permuted_output, grad_weights) =
                ops::unpermute_backward(&saved.permuted_output, &permutation, &weights, &grad_local_output)?;
            drop(saved.permuted_output);
            let grad_expert_output = saved.dispatcher.dispatch(&expert_group, grad_permuted_output)?;

            let grad_expert_input = self.experts_backward(cx, saved.experts, grad_expert_output)?;

            // The backward of the dispatch, which is a combine, and of the router and the permute.
            let grad_permuted_input = saved.dispatcher.combine(&expert_group, grad_expert_input)?;
            let grad_router_input = self.router.backward(cx, saved.router, &grad_weights, grad_balancing_loss)?;
            let grad_tokens = ops::permute_backward(&grad_permuted_input, &permutation)?;
            let grad_tokens = ops::add(&grad_tokens, &grad_router_input)?;
            let grad_input = self.gather_tokens(cx, grad_tokens, &saved.input_shape)?;

            match grad_dense_branch_input {
                Some(grad_dense_branch_input) => ops::add(&grad_input, &grad_dense_branch_input),
                None => Ok(grad_input),
            }
        })
    }

    /// See [`Router::update_selection_bias`].
    pub fn update_selection_bias(&self, load: &ExpertLoad, rate: f32) -> Result<()> {
        self.router.update_selection_bias(load, rate)
    }

    /// Runs each local expert's MLP on its rows of `input`, which `offsets` delimits. The input is taken by value, so
    /// that it can be freed once fc1 has read it.
    fn experts_forward(&self, cx: &Context, input: Tensor, offsets: &Tensor) -> Result<(Tensor, ExpertsSaved)> {
        let (fc1_out, fc1_saved) = self.fc1.forward(cx, &input, offsets)?;
        drop(input);
        let act_out = ops::activation(self.activation, &fc1_out, &Quantizer::none())?.into_dense()?;
        let (output, fc2_saved) = self.fc2.forward(cx, &act_out, offsets)?;
        Ok((output, ExpertsSaved { fc1: fc1_saved, fc1_out, fc2: fc2_saved }))
    }

    /// The backward pass of [`Self::experts_forward`]. Each tensor is freed after its last use, to keep the peak low.
    fn experts_backward(&self, cx: &Context, saved: ExpertsSaved, grad_output: Tensor) -> Result<Tensor> {
        let grad_act_out = self.fc2.backward(cx, saved.fc2, &grad_output)?;
        drop(grad_output);
        let grad_fc1_out = ops::activation_backward(self.activation, &saved.fc1_out, &grad_act_out)?;
        drop(grad_act_out);
        drop(saved.fc1_out);
        self.fc1.backward(cx, saved.fc1, &grad_fc1_out)
    }

    /// The tokens of `tensor` that this rank routes, as `[tokens, hidden_size]`.
    fn local_tokens(&self, tensor: &Tensor) -> Result<Tensor> {
        let shape = tensor.shape();
        let local_rows = self.replicated_input_group.shard(shape.rows());
        tensor.reshape(&[shape.rows(), shape.columns()])?.leading_rows(local_rows)
    }

    /// The inverse of [`Self::local_tokens`], for a tensor that had `shape`.
    fn gather_tokens(&self, cx: &Context, local_tokens: Tensor, shape: &Shape) -> Result<Tensor> {
        cx.group(&self.replicated_input_group).all_gather(&local_tokens, 0, shape.rows())?.wait()?.reshape(shape)
    }
}

impl Module for Moe {
    fn visit(&self, visitor: &mut Visitor) {
        (&self.router, &self.fc1, &self.fc2, &self.dense_branch).visit(visitor);
    }
}

/// These passes ignore the load-balancing loss. To train with it, use [`Moe::forward_with`] and [`Moe::backward_with`].
impl Layer for Moe {
    type Saved = MoeSaved;

    fn visit_saved(saved: &mut Self::Saved, visit: &mut dyn FnMut(&mut Tensor)) {
        crate::VisitTensors::visit_tensors(saved, visit);
    }

    fn forward(&self, cx: &Context, input: &Tensor) -> Result<(Tensor, MoeSaved)> {
        let (output, _routing, saved) = self.forward_with(cx, input)?;
        Ok((output, saved))
    }

    fn backward(&self, cx: &Context, saved: MoeSaved, grad_output: &Tensor) -> Result<Tensor> {
        self.backward_with(cx, saved, grad_output, None)
    }
}
