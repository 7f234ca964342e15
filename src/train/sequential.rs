//! Lists and tuples of layers, which run one after another.

use std::sync::Arc;

use super::{Context, Layer};
use crate::error::{Result, error};
use crate::tensor::Tensor;

impl<L: Layer> Layer for [L] {
    type Saved = Vec<L::Saved>;

    fn forward(&self, cx: &Context, input: &Tensor) -> Result<(Tensor, Self::Saved)> {
        self.iter().try_fold((input.clone(), Vec::with_capacity(self.len())), |(hidden, mut all), layer| {
            let (output, saved) = layer.forward(cx, &hidden)?;
            all.push(saved);
            Ok((output, all))
        })
    }

    fn backward(&self, cx: &Context, saved: Self::Saved, gradient: &Tensor) -> Result<Tensor> {
        let found = saved.len();
        let layers = self.len();
        if found != layers {
            return cx.attempt("backward", || {
                Err(error!(State, "backward", "the saved value is of {found} layers, but there are {layers}"))
            });
        }
        let mut backwards = self.iter().zip(saved).rev();
        backwards.try_fold(gradient.clone(), |gradient, (layer, saved)| layer.backward(cx, saved, &gradient))
    }
}

macro_rules! through {
    ($([$($generics:tt)*] $outer:ty => $inner:ty),+) => {$(
        impl<$($generics)*> Layer for $outer {
            type Saved = <$inner as Layer>::Saved;

            fn forward(&self, cx: &Context, input: &Tensor) -> Result<(Tensor, Self::Saved)> {
                <$inner>::forward(self, cx, input)
            }

            fn backward(&self, cx: &Context, saved: Self::Saved, gradient: &Tensor) -> Result<Tensor> {
                <$inner>::backward(self, cx, saved, gradient)
            }
        }
    )+};
}

through!(
    [L: Layer] Vec<L> => [L],
    [L: Layer, const N: usize] [L; N] => [L],
    [L: Layer + ?Sized] &L => L,
    [L: Layer + ?Sized] Box<L> => L,
    [L: Layer + ?Sized] Arc<L> => L
);

macro_rules! tuple {
    ($($layer:ident $index:tt)+; $($reversed:tt)+) => {
        impl<$($layer: Layer),+> Layer for ($($layer,)+) {
            type Saved = ($($layer::Saved,)+);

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

tuple!(A 0; 0);
tuple!(A 0 B 1; 1 0);
tuple!(A 0 B 1 C 2; 2 1 0);
tuple!(A 0 B 1 C 2 D 3; 3 2 1 0);
tuple!(A 0 B 1 C 2 D 3 E 4; 4 3 2 1 0);
tuple!(A 0 B 1 C 2 D 3 E 4 F 5; 5 4 3 2 1 0);
tuple!(A 0 B 1 C 2 D 3 E 4 F 5 G 6; 6 5 4 3 2 1 0);
tuple!(A 0 B 1 C 2 D 3 E 4 F 5 G 6 H 7; 7 6 5 4 3 2 1 0);
