//! Each operation on variables, against finite differences.

use ottava::ops::Comparison;

use super::*;

type Function = fn(&Var, &Var) -> Result<Var>;

/// Each takes `a` of `[2, 3, 4]` and a positive `b` of `[3, 4]`.
const FUNCTIONS: &[(&str, Function)] = &[
    ("add and subtract", |a, b| a.add(b)?.subtract(b.scale(3.0)?)?.add_scalar(1.0)),
    ("multiply and divide", |a, b| a.multiply(a)?.divide(b)),
    ("maximum and minimum", |a, b| a.maximum(b.add_scalar(-1.5)?)?.add(a.minimum(b.add_scalar(-1.4)?)?.scale(2.0)?)),
    ("tanh and sigmoid", |a, b| a.tanh()?.add(b.sigmoid()?)),
    ("exp and log", |a, b| a.exp()?.add(b.log()?)),
    ("roots and powers", |a, b| a.pow(3.0)?.add(b.sqrt()?)?.multiply(b.rsqrt()?)),
    ("sin, cos and abs", |a, b| a.abs()?.sin()?.add(b.cos()?)),
    ("clamp and soft_cap", |a, b| a.clamp(-0.5, 0.5)?.add(b.soft_cap(1.5)?)),
    ("activation and cast", |a, b| a.add(b)?.activation(Activation::SwiGlu)?.cast(DType::F32)),
    ("softmax", |a, b| a.softmax(1)?.add(b.log_softmax(1)?)),
    ("reductions", |a, b| a.sum(0)?.multiply(b.mean(None)?)?.cumsum(1)),
    ("where", |a, b| a.where_(&a.compare(Comparison::Greater, full(a.value().device(), &[], 2.0))?, b.multiply(a)?)),
    ("linear", |a, b| a.linear(b)),
    ("max and unsqueeze", |a, b| a.max(2)?.unsqueeze(2)?.multiply(b)),
    ("batched_matmul", |a, b| a.batched_matmul(b.transpose(0, 1)?)),
    ("views", |a, b| a.narrow(2, 1..3)?.reshape(&[3, 4])?.add(b)?.broadcast(&[2, 3, 4])?.split_heads(2)),
    ("split with an unused part", |a, b| {
        let [first, _, last] = a.split(1, [1, 1, 1])?;
        Var::concatenate(&[last, first.clone(), first], 1)?.multiply(b)
    }),
    ("top_k", |a, b| a.add(b)?.top_k(2, 2).map(|top| top.values)),
    ("take_along_axis", |a, b| a.add(b)?.take_along_axis(&indices(a.value().device(), &[2, 3, 2], &[1; 12]), 2)),
    ("rows", |a, b| {
        let rows = indices(a.value().device(), &[2, 3], &[2, 0, 2, 1, 1, 0]);
        b.gather_rows(&rows)?.multiply(a)?.scatter_rows(&rows, 4)
    }),
];

#[test]
fn every_operation_passes_the_gradient_check() -> Result<()> {
    let a = random(&cpu(), &[2, 3, 4], 0);
    let b = ops::add_scalar(&random(&cpu(), &[3, 4], 1), 1.5)?;
    for (name, function) in FUNCTIONS {
        let checked = GradientCheck::new().run(&(), [&a, &b], |_, [a, b]| function(&a, &b));
        assert_eq!(checked.unwrap_or_else(|error| panic!("{name}: {error}")).len(), 2);
    }
    Ok(())
}

#[test]
fn a_value_that_is_used_often_gets_the_sum_and_an_unused_one_zero() -> Result<()> {
    let device = cpu();
    let gain = Scope::new(&device, 0).parameter("gain", &[1], Init::Constant(3.0), Placement::default())?;
    on_tape(&plain(), &gain, |tape| {
        let x = tape.input(&tensor(&device, &[2], &[1.0, 2.0]))?;
        let unused = tape.input(&full(&device, &[3], 1.0))?;
        let gained = x.multiply(tape.parameter(&gain)?)?;
        // 9x² + 3x + x · constant
        let loss = gained.multiply(&gained)?.add(&gained)?.add(x.multiply(x.detach())?)?.sum(None)?;
        let gradients = tape.backward(&loss)?;
        assert_eq!(values(&gradients.of(&x)?), [22.0, 41.0]);
        assert_eq!(values(&gradients.of(&unused)?), [0.0; 3]);
        Ok(())
    })?;
    assert_eq!(values(&gain.gradient()?.unwrap()), [33.0]);
    Ok(())
}

#[test]
fn a_custom_operation_gets_zeros_for_an_unused_output() -> Result<()> {
    let x = random(&cpu(), &[3], 0);
    GradientCheck::new().run(&(), [&x, &x], |tape, [a, b]| {
        let outputs = [ops::add(a.value(), b.value())?, ops::subtract(a.value(), b.value())?];
        let [_, difference] = tape.custom([&a, &b], outputs, |_, [grad_sum, grad_difference]| {
            Ok([ops::add(&grad_sum, &grad_difference)?, ops::subtract(&grad_sum, &grad_difference)?])
        })?;
        Ok(difference)
    })?;
    Ok(())
}

#[test]
fn a_long_tape_does_not_overflow_the_stack() -> Result<()> {
    on_tape(&plain(), &(), |tape| {
        let x = tape.input(&full(&cpu(), &[], 1.0))?;
        let y = (0..50_000).try_fold(x.clone(), |y, _| y.reshape(&[]))?;
        assert_eq!(tape.backward(&y)?.of(&x)?.to_scalar()?, 1.0);
        Ok(())
    })
}
