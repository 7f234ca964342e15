//! Mistakes with a tape are errors that say what to do.

use ottava::modules::Residual;

use super::*;

/// Runs `work` on a new tape, with a linear and an input for it.
fn attempt<T>(work: impl FnOnce(&Tape, &Linear, Var) -> Result<T>) -> Result<T> {
    let linear = linear(&cpu(), 4, 4);
    on_tape(&plain(), &linear, |tape| work(tape, &linear, tape.input(&random(&cpu(), &[3, 4], 0))?))
}

#[test]
fn a_tape_runs_backward_once() {
    let spent = |tape: &Tape, linear: &Linear, x: Var| {
        let loss = tape.forward(linear, x)?.sum(None)?;
        tape.backward(&loss)?;
        Ok::<_, Error>(loss)
    };
    assert_refused(attempt(|tape, linear, x| tape.backward(&spent(tape, linear, x)?)), &["already run backward"]);
    assert_refused(attempt(|tape, linear, x| spent(tape, linear, x)?.scale(2.0)), &["already run backward", "value"]);
    attempt(|tape, linear, x| spent(tape, linear, x)?.detach().scale(2.0)).unwrap();
}

#[test]
fn a_bad_loss_or_gradient_is_refused() {
    assert_refused(attempt(|tape, _, x| tape.backward(&x)), &["[3, 4]", "backward_with"]);
    assert_refused(attempt(|tape, _, x| tape.backward(&x.detach().sum(None)?)), &["constant"]);
    assert_refused(attempt(|tape, _, x| tape.backward_with(&[(&x, &full(&cpu(), &[4], 1.0))])), &["[4]", "[3, 4]"]);
    let of_intermediate = attempt(|tape, _, x| {
        let y = x.tanh()?;
        tape.backward(&y.sum(None)?)?.of(&y)
    });
    assert_refused(of_intermediate, &["Tape::input"]);
    let wrong_shape = attempt(|tape, _, x| {
        let [y] = tape.custom([&x], [ops::sum(x.value(), None)?], |_, [gradient]| Ok([gradient]))?;
        tape.backward(&y)
    });
    assert_refused(wrong_shape, &["Tape::custom, input 0", "[3, 4]"]);
}

#[test]
fn variables_stay_on_their_own_tape() {
    let other = |tape: &Tape| Tape::new(tape.context());
    assert_refused(attempt(|tape, linear, x| other(tape).forward(linear, x)), &["another tape"]);
    assert_refused(attempt(|tape, _, x| other(tape).input(x.value())?.add(&x)), &["another tape"]);
    assert_refused(attempt(|tape, _, x| other(tape).backward(&x.sum(None)?)), &["another tape"]);
    let captured = attempt(|tape, linear, x| tape.recompute(linear, [], move |_, _, []| Ok([x.tanh()?])));
    assert_refused(captured, &["Tape::recompute", "another tape"]);
    let unlisted = attempt(|tape, linear, x| {
        let linear = linear.clone();
        tape.recompute(&(), [&x.detach()], move |_, tape, [x]| Ok([tape.forward(&linear, x)?]))
    });
    assert_refused(unlisted, &["Tape::recompute", "does not hold"]);
    let in_inference =
        attempt(|tape, linear, x| tape.with_context(&Context::inference(&cpu(), None)?).forward(linear, x));
    assert_refused(in_inference, &["inference", "evaluating"]);
}

#[test]
fn inference_records_nothing() -> Result<()> {
    let linear = linear(&cpu(), 4, 4);
    let tape = Tape::new(&Context::inference(&cpu(), None)?);
    let loss = tape.forward(&linear, tape.input(&random(&cpu(), &[3, 4], 0))?)?.sum(None)?;
    assert!(!loss.requires_gradient());
    assert_refused(tape.backward(&loss), &["inference"]);
    Ok(())
}

#[test]
fn an_input_that_a_module_does_not_take_is_refused() -> Result<()> {
    let attention = AttentionInputs::default();
    assert_refused(
        attempt(|tape, linear, x| tape.forward_with(linear, Inputs::new(x).attention(&attention))),
        &["Linear", "no attention inputs"],
    );
    let layer = TransformerLayer::builder(4, 8, 2).build(Scope::new(&cpu(), 0))?;
    assert_refused(
        attempt(|tape, _, x| tape.forward_with(&layer, Inputs::new(x).residual(Residual::from_input()))),
        &["TransformerLayer", "no residual"],
    );
    let mlp = LayerNormMlp::builder(4, 8).build(Scope::new(&cpu(), 0))?;
    assert_refused(
        attempt(|tape, _, x| tape.forward_with(&mlp, Inputs::new(&x).accumulate(&x))),
        &["without a residual"],
    );
    Ok(())
}

#[test]
fn a_failed_backward_pass_fails_the_step() -> Result<()> {
    let linear = linear(&cpu(), 4, 4);
    let step = plain().begin();
    let tape = Tape::new(&step.context(Batch::default()));
    let x = tape.input(&random(&cpu(), &[3, 4], 0))?;
    let [broken] = tape.custom([&x], [x.value().clone()], |_, [gradient]| Ok([gradient.reshape(&[5])?]))?;
    assert_refused(tape.backward(&tape.forward(&linear, broken)?.sum(None)?), &["reshape"]);
    assert_refused(step.finish(&linear), &["failed", "reshape"]);
    Ok(())
}
