//! The operations that broadcast: quotients, extremes, comparisons and choices.

use ottava::ops::Comparison;

use super::*;

type Forward = fn(&Tensor, &Tensor) -> Result<Tensor>;
type Backward = fn(&Tensor, &Tensor, &Tensor) -> Result<(Tensor, Tensor)>;
/// The value, and its slopes by both operands.
type Reference = fn(f64, f64) -> [f64; 3];

/// The share of `maximum`'s gradient that `a` gets.
fn share(a: f64, b: f64) -> f64 {
    match a.partial_cmp(&b) {
        Some(std::cmp::Ordering::Less) => 0.0,
        Some(std::cmp::Ordering::Equal) => 0.5,
        _ => 1.0,
    }
}

fn unless_nan(a: f64, b: f64, value: f64) -> f64 {
    if a.is_nan() || b.is_nan() { f64::NAN } else { value }
}

pub const OPERATIONS: [(Forward, Backward, Reference); 3] = [
    (ops::divide, ops::divide_backward, |a, b| [a / b, 1.0 / b, -a / b / b]),
    (ops::maximum, ops::maximum_backward, |a, b| [unless_nan(a, b, a.max(b)), share(a, b), share(b, a)]),
    (ops::minimum, ops::minimum_backward, |a, b| [unless_nan(a, b, a.min(b)), share(b, a), share(a, b)]),
];

/// Two shapes, and the one that they broadcast to.
const SHAPES: [[&[usize]; 3]; 8] = [
    [&[2, 531], &[2, 531], &[2, 531]],
    [&[], &[19], &[19]],
    [&[], &[], &[]],
    [&[37, 1], &[33], &[37, 33]],
    [&[3, 1, 5], &[4, 1], &[3, 4, 5]],
    [&[2, 1, 2, 1, 2, 1], &[3, 1, 3, 1, 3], &[2, 3, 2, 3, 2, 3]],
    [&[2, 3, 1, 1], &[1, 3, 2, 1], &[2, 3, 2, 1]],
    [&[0, 1], &[3], &[0, 3]],
];

fn check_operands(a: &Tensor, b: &Tensor, gradient: &Tensor) -> Result<()> {
    let [a_values, b_values, gradients] = [a, b, gradient].map(widened);
    for (case, (forward, backward, reference)) in OPERATIONS.into_iter().enumerate() {
        let mut expected = Vec::new();
        let mut grad_a = vec![Exact::default(); a_values.len()];
        let mut grad_b = vec![Exact::default(); b_values.len()];
        for (at, gradient) in coordinates(gradient.shape()).zip(&gradients) {
            let [a_index, b_index] = [a, b].map(|operand| index_of(operand.shape(), &at));
            let [value, a_slope, b_slope] = reference(a_values[a_index], b_values[b_index]);
            expected.push(value.into());
            grad_a[a_index] += gradient * a_slope;
            grad_b[b_index] += gradient * b_slope;
        }
        let output = forward(a, b)?;
        let found = backward(a, b, gradient)?;
        assert_eq!([output.shape(), found.0.shape(), found.1.shape()], [gradient.shape(), a.shape(), b.shape()]);
        assert_rounded(&output, &expected, 1.0, (case, a, b));
        assert_rounded(&found.0, &grad_a, 8.0, (case, a, b));
        assert_rounded(&found.1, &grad_b, 8.0, (case, a, b));
    }
    Ok(())
}

pub fn check_values(device: &Device) -> Result<()> {
    for dtype in FLOATS {
        for shapes in SHAPES {
            let [a, b, gradient] = [0, 1, 2].map(|index| random_in(device, shapes[index], dtype, index as u64));
            check_operands(&a, &b, &gradient)?;
        }
        let special = Tensor::from_f32(device, &[7], dtype, &SPECIAL_VALUES)?;
        let a = ops::broadcast(&special, &[7, 7])?;
        check_operands(&a, &ops::transpose(&a, 0, 1)?, &random_in(device, &[7, 7], dtype, 2))?;
    }
    Ok(())
}

fn check_comparisons_of<T: PartialOrd + Copy>(tensor: &Tensor, values: &[T]) -> Result<()> {
    use Comparison::*;
    let column = tensor.reshape(&[values.len(), 1])?;
    for comparison in [Less, LessOrEqual, Equal, NotEqual, GreaterOrEqual, Greater] {
        let holds = |a: T, b: T| match comparison {
            Less => a < b,
            LessOrEqual => a <= b,
            Equal => a == b,
            NotEqual => a != b,
            GreaterOrEqual => a >= b,
            Greater => a > b,
        };
        let expected: Vec<_> = values.iter().flat_map(|&a| values.iter().map(move |&b| holds(a, b))).collect();
        assert_eq!(ops::compare(&column, comparison, tensor)?.to_vec::<bool>()?, expected, "{comparison:?}");
    }
    Ok(())
}

pub fn check_comparisons(device: &Device) -> Result<()> {
    for dtype in FLOATS {
        check_comparisons_of(&Tensor::from_f32(device, &[7], dtype, &SPECIAL_VALUES)?, &SPECIAL_VALUES)?;
    }
    // An f32 cannot tell some of these apart, and the bits of others are those of a NaN.
    let integers = [i32::MIN, -2, -1, 0, 1, 1 << 24, (1 << 24) + 1, i32::MAX - 1, i32::MAX];
    check_comparisons_of(&indices(device, &[9], &integers), &integers)
}

pub fn check_choices(device: &Device) -> Result<()> {
    for dtype in [DType::F32, DType::BF16, DType::F16, DType::I32, DType::Bool, DType::E4M3] {
        for [a_shape, b_shape, shape] in SHAPES {
            let source = arbitrary(device, a_shape, dtype, 0)?;
            let sources = coordinates(shape).map(|at| index_of(a_shape, &at));
            assert_copied(&ops::broadcast(&source, shape)?, shape, &source, sources);
            check_choice(device, dtype, [a_shape, b_shape, &[]], shape)?;
            check_choice(device, dtype, [b_shape, a_shape, shape], shape)?;
        }
    }

    let condition = Tensor::from_slice(device, &[4], &[true, false, true, false])?;
    let on_true = tensor(device, &[4], &[1.0, f32::NAN, 3.0, f32::INFINITY]);
    let on_false = tensor(device, &[4], &[f32::NEG_INFINITY, 2.0, f32::NAN, 4.0]);
    assert_eq!(values(&ops::where_(&condition, &on_true, &on_false)?), [1.0, 2.0, 3.0, 4.0]);
    assert_eq!(values(&ops::where_backward(&condition, &on_true, &[], &[4])?.0), [4.0]);
    Ok(())
}

/// `shapes` are those of the condition and of both sides.
fn check_choice(device: &Device, dtype: DType, shapes: [&[usize]; 3], shape: &[usize]) -> Result<()> {
    let [condition_shape, true_shape, false_shape] = shapes;
    // Any byte but zero is true.
    let mask: Vec<u8> = values(&random(&cpu(), condition_shape, 3)).iter().map(|x| (200.0 * x) as u8).collect();
    let condition = Tensor::from_bytes(device, condition_shape, DType::Bool, &mask)?;
    let on_true = arbitrary(device, true_shape, dtype, 1)?;
    let on_false = arbitrary(device, false_shape, dtype, 2)?;

    let true_count = on_true.shape().elements();
    let false_count = on_false.shape().elements();
    let both = ops::concatenate(&[on_true.reshape(&[true_count])?, on_false.reshape(&[false_count])?], 0)?;
    let chosen = |at: Vec<usize>| match mask[index_of(condition_shape, &at)] {
        0 => true_count + index_of(false_shape, &at),
        _ => index_of(true_shape, &at),
    };
    assert_copied(&ops::where_(&condition, &on_true, &on_false)?, shape, &both, coordinates(shape).map(chosen));

    if dtype.is_float() {
        let gradient = random_in(device, shape, dtype, 4);
        let mut expected = vec![Exact::default(); true_count + false_count];
        for (at, term) in coordinates(shape).zip(widened(&gradient)) {
            expected[chosen(at)] += term;
        }
        let (grad_true, grad_false) = ops::where_backward(&condition, &gradient, true_shape, false_shape)?;
        assert_rounded(&grad_true, &expected[..true_count], 8.0, shapes);
        assert_rounded(&grad_false, &expected[true_count..], 8.0, shapes);
    }
    Ok(())
}

#[test]
fn quotients_and_extremes_are_right() -> Result<()> {
    on_every_cpu(check_values)
}

#[test]
fn comparisons_are_right() -> Result<()> {
    on_every_cpu(check_comparisons)
}

#[test]
fn choices_and_broadcasts_copy_any_dtype() -> Result<()> {
    on_every_cpu(check_choices)
}

#[test]
fn gradients_match_finite_differences() -> Result<()> {
    let a = spaced(&cpu(), &[3, 1, 4], 0.5);
    let b = spaced(a.device(), &[2, 4], 0.75);
    for (case, (forward, backward, _)) in OPERATIONS.into_iter().enumerate() {
        assert_is_gradient(&a, |a| forward(a, &b), |gradient| Ok(backward(&a, &b, gradient)?.0), case);
        assert_is_gradient(&b, |b| forward(&a, b), |gradient| Ok(backward(&a, &b, gradient)?.1), case);
    }
    let condition = ops::compare(&a, Comparison::Less, &b)?;
    let backward = |gradient: &Tensor| ops::where_backward(&condition, gradient, a.shape(), b.shape());
    assert_is_gradient(&a, |a| ops::where_(&condition, a, &b), |gradient| Ok(backward(gradient)?.0), "on_true");
    assert_is_gradient(&b, |b| ops::where_(&condition, &a, b), |gradient| Ok(backward(gradient)?.1), "on_false");
    assert_is_gradient(&a, |a| ops::broadcast(a, &[2, 3, 5, 4]), |dy| ops::add_backward(dy, a.shape()), "broadcast");
    Ok(())
}

#[test]
fn bad_input_is_refused() -> Result<()> {
    let device = cpu();
    let x = full(&device, &[2, 3], 1.0);
    let other = full(&device, &[2], 1.0);
    let integers = indices(&device, &[1], &[1]);
    let mask = Tensor::zeros(&device, &[3], DType::Bool)?;
    assert_refused(ops::divide(&x, &other), &["divide", "do not broadcast"]);
    assert_refused(ops::maximum(&x, &integers), &["maximum", "int32"]);
    assert_refused(ops::minimum_backward(&x, &x, &other), &["minimum", "gradient"]);
    assert_refused(ops::compare(&x, Comparison::Less, &integers), &["compare", "int32"]);
    assert_refused(ops::compare(&mask, Comparison::Equal, &mask), &["compare", "bool"]);
    assert_refused(ops::where_(&x, &x, &x), &["where", "condition", "bool"]);
    assert_refused(ops::where_(&mask, &x, &integers), &["where", "on_false", "int32"]);
    assert_refused(ops::where_(&mask, &other, &other), &["where", "do not broadcast"]);
    assert_refused(ops::where_backward(&mask, &x, &[3], &[]), &["where", "gradient"]);
    assert_refused(ops::broadcast(&x, &[3]), &["broadcast", "[2, 3]"]);
    assert_refused(ops::broadcast(&x, &[usize::MAX, 2, 3]), &["overflows"]);
    Ok(())
}
