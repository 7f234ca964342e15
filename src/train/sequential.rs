//! Lists and tuples of layers, which run one after another.

use std::sync::Arc;

use super::{Context, Layer};
use crate::error::{Result, error};
use crate::tensor::Tensor;

impl<L: Layer> Layer for [L] {
    type Saved = Vec<L::Saved>;

    fn visit_saved(saved: &mut Self::Saved, visit: &mut dyn FnMut(&mut Tensor)) {
        for layer_saved in saved {
            L::visit_saved(layer_saved, visit);
        }
    }

    fn forward(&self, cx: &Context, input: &Tensor) -> Result<(Tensor, Self::Saved)> {
        let mut hidden = input.clone();
        let mut saved = Vec::with_capacity(self.len());
        for layer in self {
            let (output, layer_saved) = layer.forward(cx, &hidden)?;
            hidden = output;
            saved.push(layer_saved);
        }
        Ok((hidden, saved))
    }

    fn backward(&self, cx: &Context, saved: Self::Saved, gradient: &Tensor) -> Result<Tensor> {
        let found = saved.len();
        let layers = self.len();
        if found != layers {
            return cx.attempt("backward", || {
                Err(error!(State, "backward", "the saved value is of {found} layers, but there are {layers}"))
            });
        }

        let mut gradient = gradient.clone();
        for (layer, layer_saved) in self.iter().zip(saved).rev() {
            gradient = layer.backward(cx, layer_saved, &gradient)?;
        }
        Ok(gradient)
    }
}

/// Implements [`Layer`] for each `$outer` by that of the `$inner` to which it coerces.
macro_rules! impl_layer_by_delegation {
    ($([$($generics:tt)*] $outer:ty => $inner:ty),+) => {$(
        impl<$($generics)*> Layer for $outer {
            type Saved = <$inner as Layer>::Saved;

            fn visit_saved(saved: &mut Self::Saved, visit: &mut dyn FnMut(&mut Tensor)) {
                <$inner>::visit_saved(saved, visit);
            }

            fn forward(&self, cx: &Context, input: &Tensor) -> Result<(Tensor, Self::Saved)> {
                <$inner>::forward(self, cx, input)
            }

            fn backward(&self, cx: &Context, saved: Self::Saved, gradient: &Tensor) -> Result<Tensor> {
                <$inner>::backward(self, cx, saved, gradient)
            }
        }
    )+};
}

impl_layer_by_delegation!(
    [L: Layer] Vec<L> => [L],
    [L: Layer, const N: usize] [L; N] => [L],
    [L: Layer + ?Sized] &L => L,
    [L: Layer + ?Sized] Box<L> => L,
    [L: Layer + ?Sized] Arc<L> => L
);

/// Implements [`Layer`] for a tuple, given its types with their indices, and then the indices in backward order.
macro_rules! impl_layer_for_tuple {
    ($($layer:ident $index:tt)+; $($reversed:tt)+) => {
        impl<$($layer: Layer),+> Layer for ($($layer,)+) {
            type Saved = ($($layer::Saved,)+);

            fn visit_saved(saved: &mut Self::Saved, visit: &mut dyn FnMut(&mut Tensor)) {
                $($layer::visit_saved(&mut saved.$index, visit);)+
            }

            fn forward(&self, cx: &Context, input: &Tensor) -> Result<(Tensor, Self::Saved)> {
                let mut hidden = input.clone();
                let saved = ($({
                    let saved;
                    (hidden, saved) = self.$index.forward(cx, &hidden)?;
                    saved
                },)+);
                Ok((hidden, saved))
            }

            fn backward(&self, cx: &Context, saved: Self::Saved, gradient: &Tensor) -> Result<Tensor> {
                let gradient = gradient.clone();
                $(let gradient = self.$reversed.backward(cx, saved.$reversed, &gradient)?;)+
                Ok(gradient)
            }
        }
    };
}

impl_layer_for_tuple!(A 0; 0);
impl_layer_for_tuple!(A 0 B 1; 1 0);
impl_layer_for_tuple!(A 0 B 1 C 2; 2 1 0);
impl_layer_for_tuple!(A 0 B 1 C 2 D 3; 3 2 1 0);
impl_layer_for_tuple!(A 0 B 1 C 2 D 3 E 4; 4 3 2 1 0);
impl_layer_for_tuple!(A 0 B 1 C 2 D 3 E 4 F 5; 5 4 3 2 1 0);
impl_layer_for_tuple!(A 0 B 1 C 2 D 3 E 4 F 5 G 6; 6 5 4 3 2 1 0);
impl_layer_for_tuple!(A 0 B 1 C 2 D 3 E 4 F 5 G 6 H 7; 7 6 5 4 3 2 1 0);
