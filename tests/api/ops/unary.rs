//! The functions of one tensor.

use super::*;

type Forward = Box<dyn Fn(&Tensor) -> Result<Tensor>>;
type Backward = Box<dyn Fn(&Tensor, &Tensor) -> Result<Tensor>>;

pub struct Function {
    name: String,
    pub forward: Forward,
    pub backward: Backward,
    value: Box<dyn Fn(f64) -> f64>,
    slope: Box<dyn Fn(f64) -> f64>,
    /// The errors that each may have, in roundings to f32.
    value_roundings: f64,
    slope_roundings: f64,
}

impl Function {
    fn new(
        name: &str,
        forward: impl Fn(&Tensor) -> Result<Tensor> + 'static,
        backward: impl Fn(&Tensor, &Tensor) -> Result<Tensor> + 'static,
        value: impl Fn(f64) -> f64 + 'static,
        slope: impl Fn(f64) -> f64 + 'static,
    ) -> Self {
        Self {
            name: name.into(),
            forward: Box::new(forward),
            backward: Box::new(backward),
            value: Box::new(value),
            slope: Box::new(slope),
            value_roundings: 6.0,
            slope_roundings: 10.0,
        }
    }

    /// A relative error in the input grows `exponent` times, and the bounds allow for one rounding of that kind.
    fn pow(exponent: f32) -> Self {
        // PyTorch takes roots for ±1/2, which differ from powers at -0 and -∞. The exponent less one is an f32.
        let power = |x: f64, exponent: f32| match exponent {
            0.5 => x.sqrt(),
            -0.5 => x.sqrt().recip(),
            _ => x.powf(exponent.into()),
        };
        let roundings = 6.0 + f64::from(exponent.abs());
        Self {
            value_roundings: roundings,
            // A subnormal power's error is multiplied by the exponent.
            slope_roundings: roundings + 3.0,
            ..Self::new(
                &format!("pow {exponent}"),
                move |x| ops::pow(x, exponent),
                move |x, gradient| ops::pow_backward(x, exponent, gradient),
                move |x| power(x, exponent),
                move |x| if exponent == 0.0 { 0.0 } else { f64::from(exponent) * in_range(power(x, exponent - 1.0)) },
            )
        }
    }

    /// The cap is a power of two, so that dividing by it does not round.
    fn soft_cap() -> Self {
        const CAP: f64 = 0.25;
        Self::new(
            "soft_cap",
            |x| ops::soft_cap(x, CAP as f32),
            |x, gradient| ops::soft_cap_backward(x, CAP as f32, gradient),
            |x| CAP * (x / CAP).tanh(),
            |x| (x / CAP).cosh().powi(-2),
        )
    }
}

/// Infinity for an intermediate result that overflows f32, as it does in PyTorch.
fn in_range(value: f64) -> f64 {
    if (value as f32).is_infinite() { f64::from(value as f32) } else { value }
}

pub fn functions() -> Vec<Function> {
    let sigmoid = |x: f64| 1.0 / (1.0 + (-x).exp());
    let rsqrt = |x: f64| x.sqrt().recip();
    let sign = |x: f64| f64::from(i8::from(x > 0.0) - i8::from(x < 0.0));
    let mut functions = vec![
        Function::new("tanh", ops::tanh, ops::tanh_backward, f64::tanh, |x| x.cosh().powi(-2)),
        Function::new("sigmoid", ops::sigmoid, ops::sigmoid_backward, sigmoid, move |x| sigmoid(x) * sigmoid(-x)),
        Function::new("exp", ops::exp, ops::exp_backward, f64::exp, f64::exp),
        Function::new("log", ops::log, ops::log_backward, f64::ln, f64::recip),
        Function::new("sqrt", ops::sqrt, ops::sqrt_backward, f64::sqrt, move |x| 0.5 * rsqrt(x)),
        Function::new("rsqrt", ops::rsqrt, ops::rsqrt_backward, rsqrt, move |x| -0.5 * in_range(rsqrt(x).powi(3))),
        Function::new("abs", ops::abs, ops::abs_backward, f64::abs, sign),
        Function::new("sin", ops::sin, ops::sin_backward, f64::sin, f64::cos),
        Function::new("cos", ops::cos, ops::cos_backward, f64::cos, |x| -x.sin()),
        Function::new("add_scalar", |x| ops::add_scalar(x, 2.5), |_, dy| Ok(dy.clone()), |x| x + 2.5, |_| 1.0),
        Function::new(
            "clamp",
            |x| ops::clamp(x, -1.0, 1.0),
            |x, gradient| ops::clamp_backward(x, -1.0, 1.0, gradient),
            |x| x.clamp(-1.0, 1.0),
            |x| f64::from(x.abs() <= 1.0),
        ),
        Function::soft_cap(),
    ];
    functions.extend([0.0, 1.0, 2.0, 3.0, 0.5, -0.5, -1.0, -2.0, 4.0, -3.0, 0.3, 1.5, -7.7, 41.0].map(Function::pow));
    functions
}

/// The special values, the edges of each function's range, numbers of every exponent, and many ordinary ones.
fn hard_inputs(random_count: usize) -> Vec<f32> {
    let mut inputs = SPECIAL_VALUES.to_vec();
    inputs.extend([f32::MAX, f32::MIN, f32::MIN_POSITIVE, 1e-45, -1e-45, 88.72, 88.73, -87.4, -103.9, -104.1]);
    inputs.extend([1f32.next_up(), 1f32.next_down(), 9.0, 10.1]);
    // These are close to multiples of π/2. The last is the closest of all f32.
    inputs.extend([std::f32::consts::FRAC_PI_2, std::f32::consts::PI, 252.898_21, 16_367_173.0 * 2f32.powi(72)]);
    let mut rng = Rng::with_seed(0);
    for _ in 0..random_count {
        inputs.push(f32::from_bits(rng.u32(..)));
        inputs.push(220.0 * rng.f32() - 110.0);
        inputs.push(4.0 * rng.f32() - 2.0);
    }
    inputs
}

fn check_values_at(device: &Device, dtype: DType, inputs: &[f32]) -> Result<()> {
    let input = Tensor::from_f32(device, &[inputs.len()], dtype, inputs)?;
    let inputs = widened(&input);
    let gradient = Tensor::full(device, input.shape(), dtype, -1.0)?;
    for function in functions() {
        let case = (&function.name, device.instruction_set());
        let mut values: Vec<Exact> = inputs.iter().map(|&x| (function.value)(x).into()).collect();
        let mut slopes: Vec<Exact> = inputs.iter().map(|&x| (-(function.slope)(x)).into()).collect();
        // One over a square that overflows is zero, as in PyTorch, although the exact result may be subnormal.
        let with_inverse_square = match &*function.name {
            "pow -2" => &mut values[..],
            "pow -1" => &mut slopes[..],
            _ => &mut [],
        };
        for (result, x) in with_inverse_square.iter_mut().zip(&inputs) {
            if in_range(x * x).is_infinite() {
                *result = 0.0.into();
            }
        }
        assert_rounded(&(function.forward)(&input)?, &values, function.value_roundings, case);
        assert_rounded(&(function.backward)(&input, &gradient)?, &slopes, function.slope_roundings, (case, "slope"));
    }
    Ok(())
}

pub fn check_values(device: &Device) -> Result<()> {
    check_values_at(device, DType::F32, &hard_inputs(1500))?;
    check_values_at(device, DType::BF16, &hard_inputs(100))?;
    check_values_at(device, DType::F16, &hard_inputs(100))
}

pub fn check_independence(device: &Device) -> Result<()> {
    let inputs = hard_inputs(6);
    // Every value comes to lie in every lane, and some in a vector's tail.
    let repeated = inputs.repeat(17);
    let [once, many] = [&inputs, &repeated].map(|values| tensor(device, &[values.len()], values));
    let bits =
        |tensor: Tensor| -> Vec<_> { values(&tensor).iter().map(|x| (!x.is_nan()).then(|| x.to_bits())).collect() };
    for Function { name, forward, backward, .. } in functions() {
        assert!(bits(forward(&many)?) == bits(forward(&once)?).repeat(17), "{name}");
        assert!(bits(backward(&many, &many)?) == bits(backward(&once, &once)?).repeat(17), "{name}");
        for shape in [&[][..], &[0], &[3, 0, 2]] {
            let input = full(device, shape, 1.0);
            assert_eq!([forward(&input)?.shape(), backward(&input, &input)?.shape()], [input.shape(); 2]);
        }
    }
    Ok(())
}

#[test]
fn values_and_slopes_are_accurate_over_the_whole_range() -> Result<()> {
    on_every_cpu(check_values)
}

#[test]
fn an_elements_result_does_not_depend_on_where_it_lies() -> Result<()> {
    on_every_cpu(check_independence)
}

#[test]
fn gradients_match_finite_differences() {
    // No step reaches the corner of `clamp` or of `abs`.
    let input = spaced(&cpu(), &[2, 3], 0.75);
    for Function { name, forward, backward, .. } in functions() {
        // That power is too curved for these steps.
        if name != "pow 41" {
            assert_is_gradient(&input, forward, |gradient| backward(&input, gradient), name);
        }
    }
    let logits = scaled(&random(&cpu(), &[3, 7], 0), 60.0);
    assert_is_gradient(&logits, |x| ops::soft_cap(x, 30.0), |dy| ops::soft_cap_backward(&logits, 30.0, dy), "cap 30");
}

#[test]
fn bad_input_is_refused() {
    let device = cpu();
    let x = full(&device, &[2, 3], 1.0);
    assert_refused(ops::tanh(&indices(&device, &[1], &[1])), &["tanh", "int32"]);
    assert_refused(ops::log_backward(&x, &full(&device, &[3], 1.0)), &["log", "gradient", "[3]"]);
    assert_refused(ops::exp_backward(&x, &random_in(&device, &[2, 3], DType::F16, 0)), &["exp", "float16"]);
    assert_refused(ops::pow(&x, f32::NAN), &["pow", "exponent"]);
    assert_refused(ops::clamp(&x, 1.0, 0.0), &["clamp", "bounds"]);
    assert_refused(ops::clamp_backward(&x, f32::NAN, 0.0, &x), &["clamp", "NaN"]);
    for cap in [0.0, -1.0, f32::INFINITY, f32::NAN, 1e-40] {
        assert_refused(ops::soft_cap(&x, cap), &["soft_cap", "cap is"]);
    }
}

#[test]
fn the_gated_exact_gelu_is_the_exact_gelu_times_the_linear_half() -> Result<()> {
    let input = scaled(&random(&cpu(), &[5, 38], 0), 4.0);
    let activate = |activation, input: &Tensor| ops::activation(activation, input, &Quantizer::none())?.into_dense();
    let halves = ops::split(&input, 1, &[19, 19])?;
    let expected = ops::multiply(&activate(Activation::GeluErf, &halves[0])?, &halves[1])?;
    assert_identical(&[activate(Activation::GeGluErf, &input)?], &[expected]);
    let backward = |gradient: &Tensor| ops::activation_backward(Activation::GeGluErf, &input, gradient);
    assert_is_gradient(&input, |input| activate(Activation::GeGluErf, input), backward, "GeGluErf");
    Ok(())
}
