//! Low-rank adaptation.

use super::{AdapterSite, Linear, setters};
use crate::error::{Result, ensure};
use crate::kernels::dropout::{self, Mask};
use crate::kernels::gemm::{self, Product};
use crate::kernels::quantize::Emit;
use crate::ops::{self, Dropout};
use crate::tensor::{DType, Tensor};
use crate::train::{Context, FusedParameter, Init, Layer, Module, Parameter, Scope, Visitor};

/// `alpha / rank * dropout(input) · Aᵀ · Bᵀ`, riding on a linear. It never runs in FP8.
///
/// Its parameters are `lora_a` and `lora_b`, under the linear's path and the segment. B starts at zero.
///
/// ```
/// # use ottava::prelude::*;
/// # let device = Device::cpu()?;
/// let scope = Scope::new(&device, 0);
/// let layer = TransformerLayer::builder(32, 64, 4).build(scope.clone())?;
/// layer.set_frozen(true);
/// Lora::builder(4).attach(&Linear::find(&layer, "self_attention.layernorm_qkv")?, Some("query"), scope)?;
/// assert_eq!(layer.parameters().iter().filter(|each| !each.is_frozen()).count(), 2);
/// # Ok::<(), ottava::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Lora {
    name: String,
    settings: LoraBuilder,
    site: AdapterSite,
    segment: Option<String>,
    factors: [Parameter; 2],
    dropout: Dropout,
}

/// The settings of a [`Lora`].
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct LoraBuilder {
    pub(crate) rank: usize,
    pub(crate) alpha: f32,
    pub(crate) dropout: f32,
}

/// What a [`Lora`] keeps for backward: its input, and that input times A.
#[derive(Debug)]
pub struct LoraSaved(Option<(u64, [Tensor; 4], Option<Mask>)>);

impl LoraBuilder {
    setters! {
        /// The numerator of the result's factor. Default: the rank.
        alpha: f32 => alpha;
        /// The probability of dropping an element of the input. Default: 0.
        dropout: f32 => dropout;
    }

    /// Creates the parameters in `scope`, and attaches them to `segment` of `linear`, or to all of it.
    pub fn attach(self, linear: &Linear, segment: Option<&str>, scope: Scope) -> Result<Lora> {
        scope.building(|| {
            let lora = self.build(linear, segment, &scope)?;
            linear.attach(segment, lora.clone()).map(|()| lora)
        })
    }

    pub(crate) fn build(self, linear: &Linear, segment: Option<&str>, scope: &Scope) -> Result<Lora> {
        let site = linear.adapter_site(segment)?;
        let Self { rank, alpha, .. } = self;
        let parts = [linear.path(), segment.unwrap_or_default()].into_iter().filter(|part| !part.is_empty());
        let scope = parts.fold(scope.with_dtype(linear.weight().dtype()), |scope, part| scope.at(part));
        let name = scope.label("Lora");
        ensure!(
            rank > 0 && alpha.is_finite(),
            Config,
            name,
            "the rank is {rank} and alpha {alpha}; use at least 1, and a finite number"
        );
        // The deviation of PEFT's uniform values.
        let init = Init::Normal((3.0 * site.in_features as f32).sqrt().recip());
        scope.building(|| {
            let a = scope.parameter("lora_a", &[rank, site.in_features], init, site.input_placement.clone())?;
            let b = scope.parameter(
                "lora_b",
                &[site.out_features, rank],
                Init::Constant(0.0),
                site.output_placement.clone(),
            )?;
            let dropout = Dropout::new(scope.prefixed("lora_"), self.dropout)?;
            let segment = segment.map(str::to_owned);
            Ok(Lora { name, settings: self, site, segment, factors: [a, b], dropout })
        })
    }
}

fn product(product: Product, left: &Tensor, right: &Tensor) -> Result<Tensor> {
    let operands = [&left.into(), &right.into()];
    let emit = Emit::dense(left.dtype());
    gemm::gemm(left.device(), product, operands, gemm::Epilogue::default(), &emit)?.emitted.into_dense()
}

impl Lora {
    /// For factors of this inner size.
    pub fn builder(rank: usize) -> LoraBuilder {
        LoraBuilder { rank, alpha: rank as f32, dropout: 0.0 }
    }

    /// A, of `[rank, in]`.
    pub fn a(&self) -> &Parameter {
        &self.factors[0]
    }

    /// B, of `[out, rank]`.
    pub fn b(&self) -> &Parameter {
        &self.factors[1]
    }

    /// What it was built with.
    pub fn settings(&self) -> LoraBuilder {
        self.settings
    }

    /// Adds this to the weight of `linear`, which it rides on, and detaches it. A compressed weight is decompressed,
    /// and a tied one is refused.
    pub fn merge(&self, linear: &Linear) -> Result<()> {
        ensure!(linear.parameters().contains(self.a()), State, self.name, "it is not attached to {:?}", linear.path());
        let [a, b] = [self.a(), self.b()].map(|factor| ops::cast(&factor.value()?, DType::F32));
        let change = product(Product::InputGradient, &ops::scale(&b?, self.scale())?, &a?)?;
        linear.add_to_weight(self.site.columns.clone(), &change)?;
        linear.detach(self.segment.as_deref());
        Ok(())
    }

    fn scale(&self) -> f32 {
        self.settings.alpha / self.settings.rank as f32
    }
}

fn dropped(mask: Option<&Mask>, input: &Tensor) -> Result<Tensor> {
    let apply = |mask| dropout::apply(input.device(), mask, input, None, &Emit::dense(input.dtype()))?.into_dense();
    mask.map_or_else(|| Ok(input.clone()), apply)
}

impl Module for Lora {
    fn visit(&self, visitor: &mut Visitor) {
        self.factors.visit(visitor);
    }
}

impl Layer for Lora {
    type Saved = LoraSaved;

    fn forward(&self, cx: &Context, input: &Tensor) -> Result<(Tensor, LoraSaved)> {
        cx.attempt(&self.name, || {
            let a = self.a().read(cx)?;
            let b = self.b().read(cx)?;
            let shape = input.shape();
            input.check(&self.name, "the input", cx.device(), &shape.with_columns(a.shape()[1])?, a.dtype())?;
            let first_position = || ops::first_position(cx, &self.name, &self.site.tokens, shape);
            let mask = self.dropout.mask(cx, shape, self.site.first_input, first_position)?;
            let input = dropped(mask.as_ref(), input)?;
            let inner = ops::scale(&product(Product::Forward, &input, &a)?, self.scale())?;
            let output = product(Product::Forward, &inner, &b)?;
            Ok((output, LoraSaved(cx.saves().then_some((self.a().id(), [input, inner, a, b], mask)))))
        })
    }

    fn backward(&self, cx: &Context, saved: LoraSaved, gradient: &Tensor) -> Result<Tensor> {
        cx.attempt(&self.name, || {
            let (owner, [input, inner, a, b], mask) = cx.restore(&self.name, saved.0)?;
            ensure!(owner == self.a().id(), State, self.name, "the saved value is another module's");
            gradient.check(
                &self.name,
                "the gradient",
                cx.device(),
                &inner.shape().with_columns(b.shape()[0])?,
                b.dtype(),
            )?;
            let of_inner = ops::scale(&product(Product::InputGradient, gradient, &b)?, self.scale())?;
            for (factor, gradient, input) in [(self.a(), &of_inner, &input), (self.b(), gradient, &inner)] {
                FusedParameter::single(factor.clone())?.write_gradient(cx, |target| {
                    gemm::weight_gradient(
                        cx.device(),
                        [&gradient.into(), &input.into()],
                        target.buffer,
                        target.should_accumulate,
                    )
                })?;
            }
            dropped(mask.as_ref(), &product(Product::InputGradient, &of_inner, &a)?)
        })
    }
}
