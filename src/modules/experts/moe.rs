//! A router, and an MLP for each expert.

use super::dense_branch::{DenseBranch, DenseBranchSaved};
use super::exchange::Exchange;
use super::{Experts, GroupedLinear, GroupedLinearSaved, MoeBuilder, Router, RouterSaved, Routing};
use crate::comm::Group;
use crate::error::{Result, ensure};
use crate::fp8::Quantizer;
use crate::modules::Activation;
use crate::ops;
use crate::tensor::{Shape, Tensor};
use crate::train::{Context, Layer, Module, Visitor};

/// A mixture of experts: for each token, the weighted sum of the MLPs that its [`Router`] chose. No token is dropped.
///
/// Its parameters are `router.weight`, and `fc1_weight0`, `fc1_bias0`, `fc2_weight0`, `fc2_bias0` and so on.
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
    pub(super) dense: Option<DenseBranch>,
    pub(super) owners: Group,
    /// The ranks that are all given the same tokens, and so share them out here.
    pub(super) sharing: Group,
}

/// What a [`Moe`] keeps for backward.
#[derive(Debug)]
pub struct MoeSaved(Option<Box<Kept>>);

#[derive(Debug)]
struct Kept {
    shape: Shape,
    router: RouterSaved,
    routing: Routing,
    exchange: Exchange,
    fc1: GroupedLinearSaved,
    preactivation: Tensor,
    fc2: GroupedLinearSaved,
    /// The experts' outputs for this rank's tokens.
    rows: Tensor,
    dense: Option<DenseBranchSaved>,
}

impl Moe {
    /// `ffn_hidden_size` is the output width of one expert's activation.
    pub fn builder(hidden_size: usize, ffn_hidden_size: usize, experts: Experts) -> MoeBuilder {
        MoeBuilder {
            hidden: hidden_size,
            inner: ffn_hidden_size,
            experts,
            activation: Activation::default(),
            projections: Default::default(),
        }
    }

    /// The output for `[tokens.., hidden]`, and the routing of this rank's tokens, as rows.
    pub fn forward_with(&self, cx: &Context, input: &Tensor) -> Result<(Tensor, Routing, MoeSaved)> {
        cx.attempt(&self.name, || {
            let shape = *input.shape();
            let owners = cx.group(&self.owners);
            let own = self.own_rows(input)?;
            let (routing, router) = self.router.forward(cx, &own)?;
            let exchange = Exchange::new(&owners, &routing.permutation)?;
            let sorted = exchange.dispatch(&owners, ops::permute(&own, &routing.permutation)?)?;
            let (preactivation, fc1) = self.fc1.forward(cx, &sorted, &exchange.offsets)?;
            drop(sorted);
            let (rows, fc2) = self.fc2.forward(
                cx,
                &ops::activation(self.activation, &preactivation, &Quantizer::none())?.into_dense()?,
                &exchange.offsets,
            )?;
            let rows = exchange.collect(&owners, rows)?;
            let output = self.all_rows(cx, &ops::unpermute(&rows, &routing.permutation, &routing.weights)?, &shape)?;
            let (mixed, dense) =
                self.dense.as_ref().map(|dense| dense.forward(cx, input, output.clone())).transpose()?.unzip();
            let kept = Kept { shape, router, routing: routing.clone(), exchange, fc1, preactivation, fc2, rows, dense };
            Ok((mixed.unwrap_or(output), routing, MoeSaved(cx.saves().then(|| Box::new(kept)))))
        })
    }

    /// The input's gradient, from the output's and, if it was used, that of the [balancing loss](Routing::balancing_loss).
    pub fn backward_with(
        &self,
        cx: &Context,
        saved: MoeSaved,
        gradient: &Tensor,
        balancing_loss: Option<&Tensor>,
    ) -> Result<Tensor> {
        cx.attempt(&self.name, || {
            let Kept { shape, router, routing, exchange, fc1, preactivation, fc2, rows, dense } =
                *cx.restore(&self.name, saved.0)?;
            let owners = cx.group(&self.owners);
            let Routing { permutation, weights, .. } = routing;
            ensure!(dense.is_some() == self.dense.is_some(), State, self.name, "the saved value is another module's");
            gradient.check(&self.name, "the gradient", cx.device(), &shape, rows.dtype())?;
            let branch =
                self.dense.as_ref().zip(dense).map(|(dense, saved)| dense.backward(cx, saved, gradient)).transpose()?;
            let own = self.own_rows(branch.as_ref().map_or(gradient, |[_, of_experts]| of_experts))?;
            let (mut passing, of_weights) = ops::unpermute_backward(&rows, &permutation, &weights, &own)?;
            drop(rows);
            passing = self.fc2.backward(cx, fc2, &exchange.dispatch(&owners, passing)?)?;
            passing = ops::activation_backward(self.activation, &preactivation, &passing)?;
            drop(preactivation);
            passing = exchange.collect(&owners, self.fc1.backward(cx, fc1, &passing)?)?;
            let through_router = self.router.backward(cx, router, &of_weights, balancing_loss)?;
            let all = self.all_rows(
                cx,
                &ops::add(&ops::permute_backward(&passing, &permutation)?, &through_router)?,
                &shape,
            )?;
            branch.map_or(Ok(all.clone()), |[through_branch, _]| ops::add(&all, &through_branch))
        })
    }

    fn own_rows(&self, tokens: &Tensor) -> Result<Tensor> {
        let shape = tokens.shape();
        tokens.reshape(&[shape.rows(), shape.columns()])?.leading_rows(self.sharing.shard(shape.rows()))
    }

    fn all_rows(&self, cx: &Context, own: &Tensor, shape: &Shape) -> Result<Tensor> {
        cx.group(&self.sharing).all_gather(own, 0, shape.rows())?.wait()?.reshape(shape)
    }
}

impl Module for Moe {
    fn visit(&self, visitor: &mut Visitor) {
        (&self.router, &self.fc1, &self.fc2, &self.dense).visit(visitor);
    }
}

/// It leaves the balancing loss unused.
impl Layer for Moe {
    type Saved = MoeSaved;

    fn forward(&self, cx: &Context, input: &Tensor) -> Result<(Tensor, MoeSaved)> {
        self.forward_with(cx, input).map(|(output, _, saved)| (output, saved))
    }

    fn backward(&self, cx: &Context, saved: MoeSaved, gradient: &Tensor) -> Result<Tensor> {
        self.backward_with(cx, saved, gradient, None)
    }
}
