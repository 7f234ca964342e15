//! The tape: modules give the same bits on it, operations pass the gradient checker, and misuse is refused.

mod checker;
mod collectives;
mod misuse;
mod modules;
mod operations;

pub use ottava::autograd::*;

use crate::common::*;

/// One step on a new tape.
pub fn on_tape<T>(autocast: &Autocast, model: &impl Module, work: impl FnOnce(&Tape) -> Result<T>) -> Result<T> {
    autocast.step(model, |cx| work(&Tape::new(cx)))
}

/// [`train_step`] on a tape.
pub fn taped_step<L: Layer + Clone + 'static>(
    autocast: &Autocast,
    layer: &L,
    input: &Tensor,
    grad_output: &Tensor,
) -> Result<[Tensor; 2]> {
    on_tape(autocast, layer, |tape| {
        let input = tape.input(input)?;
        let output = tape.forward(layer, &input)?;
        Ok([output.value().clone(), tape.backward_with(&[(&output, grad_output)])?.of(&input)?])
    })
}

pub fn plain() -> Autocast {
    Autocast::new(&cpu(), None).unwrap()
}
