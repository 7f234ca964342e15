//! The gradient checker finds wrong gradients, and changes nothing.

use super::*;

/// `x`, with a gradient that is `factor` times too large.
fn with_wrong_gradient(tape: &Tape, x: &Var, factor: f32) -> Result<Var> {
    let [y] = tape.custom([x], [x.value().clone()], move |_, [gradient]| Ok([ops::scale(&gradient, factor)?]))?;
    Ok(y)
}

#[test]
fn a_wrong_gradient_is_named_however_little_its_tensor_matters() {
    let linear = linear(&cpu(), 6, 4);
    let x = random(&cpu(), &[5, 6], 0);
    for (factor, weight) in [(1.03, 1.0), (0.0, 1.0), (f32::NAN, 1.0), (2.0, 0.01)] {
        let checked = GradientCheck::new().run(&linear, [&x, &x], |tape, [a, b]| {
            tape.forward(&linear, a.add(with_wrong_gradient(tape, &b, factor)?.scale(weight)?)?)
        });
        let message = checked.unwrap_err().to_string();
        assert!(
            message.contains("input 1") && !message.contains("input 0") && !message.contains("weight"),
            "{message}"
        );
    }
    // This use of the bias is hidden from the tape.
    let checked = GradientCheck::new()
        .run(&linear, [&x], |tape, [x]| tape.forward(&linear, x)?.add(linear.bias().unwrap().value()?));
    assert_refused(checked, &["bias by 0.5"]);
}

#[test]
fn kinks_pass_and_values_and_gradients_stay() -> Result<()> {
    let mlp = Mlp::builder(32, 128).activation(Activation::Relu).build(Scope::new(&cpu(), 0))?;
    let x = random(&cpu(), &[40, 32], 0);
    train_step(&plain(), &mlp, &x, &x);
    let before = [weights(&mlp), gradients(&mlp)].concat();

    let checked = GradientCheck::new().run(&mlp, [&x], |tape, [x]| tape.forward(&mlp, x))?;
    let names: Vec<_> = checked.iter().map(|gradient| gradient.name.as_str()).collect();
    assert_eq!(names, ["input 0", "fc1_weight", "fc1_bias", "fc2_weight", "fc2_bias"]);

    let calls = std::cell::Cell::new(0);
    let failing = GradientCheck::new().run(&mlp, [], |tape, []| {
        tape.forward(&mlp, &x)?.narrow(0, 0..if calls.replace(calls.get() + 1) < 3 { 40 } else { 41 })
    });
    assert_refused(failing, &["narrow"]);
    assert_identical(&[weights(&mlp), gradients(&mlp)].concat(), &before);
    Ok(())
}

#[test]
fn what_cannot_be_checked_is_refused() -> Result<()> {
    let x = random(&cpu(), &[3], 0);
    let check = GradientCheck::new();
    assert_refused(check.run(&(), [&ops::cast(&x, DType::BF16)?], |_, [x]| Ok(x)), &["input 0", "float32"]);
    assert_refused(check.run(&(), [&x], |_, [x]| x.scale(0.0)?.log()), &["not finite"]);
    assert_refused(check.run(&(), [], |_, []| Ok(Var::from(&x))), &["no input"]);
    assert_refused(check.clone().directions(0).run(&(), [&x], |_, [x]| Ok(x)), &["0 directions"]);
    let on_two_ranks = on_ranks(2, TensorParallel, |device, parallel| {
        let linear = Linear::builder(3, 4).column_parallel(parallel.clone()).build(Scope::new(device, 0))?;
        check.run(&linear, [&random(device, &[2, 3], 0)], |tape, [x]| tape.forward(&linear, x))
    });
    assert_refused(on_two_ranks, &["several ranks"]);
    Ok(())
}
