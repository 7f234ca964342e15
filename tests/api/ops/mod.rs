//! The functions, softmaxes, selections and batched products of `ops`, against references in f64.
//!
//! Each `check_` function takes a device, so that it runs on every instruction set here, and on a GPU.

pub mod along_axis;
pub mod binary;
pub mod every_operation;
pub mod products;
pub mod selection;
pub mod unary;
pub mod views;

use std::fmt::Debug;

use crate::common::*;
use crate::finite_differences::assert_matches_finite_differences;

pub const FLOATS: [DType; 3] = [DType::F32, DType::BF16, DType::F16];
/// The largest relative error of one rounding to f32.
const ROUNDOFF: f64 = f32::EPSILON as f64 / 2.0;
const SPECIAL_VALUES: [f32; 7] = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, 0.0, -0.0, 1.0, -1.0];

fn on_every_cpu(check: fn(&Device) -> Result<()>) -> Result<()> {
    every_cpu().try_for_each(|device| check(&device))
}

/// [`random`] values, rounded to `dtype`.
fn random_in(device: &Device, shape: &[usize], dtype: DType, seed: u64) -> Tensor {
    Tensor::from_f32(device, shape, dtype, &values(&random(&cpu(), shape, seed))).unwrap()
}

fn widened(tensor: &Tensor) -> Vec<f64> {
    values(tensor).into_iter().map(f64::from).collect()
}

/// Elements of any dtype, whose bytes are random. Floats are finite.
fn arbitrary(device: &Device, shape: &[usize], dtype: DType, seed: u64) -> Result<Tensor> {
    if dtype.is_float() {
        return Ok(random_in(device, shape, dtype, seed));
    }
    let mut bytes = vec![0; shape.iter().product::<usize>() * dtype.size()];
    Rng::with_seed(seed).fill(&mut bytes);
    Tensor::from_bytes(device, shape, dtype, &bytes)
}

/// The coordinates of each element of `shape`, in order.
fn coordinates(shape: &[usize]) -> impl Iterator<Item = Vec<usize>> {
    (0..shape.iter().product()).map(move |mut index: usize| {
        let mut coordinates = vec![0; shape.len()];
        for (coordinate, size) in coordinates.iter_mut().zip(shape).rev() {
            *coordinate = index % size;
            index /= size;
        }
        coordinates
    })
}

/// The index of the element at `coordinates`, in a tensor that broadcasts to them.
fn index_of(shape: &[usize], coordinates: &[usize]) -> usize {
    let own_coordinates = &coordinates[coordinates.len() - shape.len()..];
    shape.iter().zip(own_coordinates).fold(0, |index, (size, coordinate)| index * size + coordinate % size)
}

/// For each row along `axis`, the indices of its elements.
fn rows_along(shape: &[usize], axis: usize) -> Vec<Vec<usize>> {
    let stride: usize = shape[axis + 1..].iter().product();
    let starts = coordinates(shape).enumerate().filter(|(_, coordinates)| coordinates[axis] == 0);
    starts.map(|(start, _)| (0..shape[axis]).map(|step| start + step * stride).collect()).collect()
}

/// Asserts that `found` has `shape`, and holds the bytes of the elements of `source` at `indices`.
#[track_caller]
fn assert_copied(found: &Tensor, shape: &[usize], source: &Tensor, indices: impl Iterator<Item = usize>) {
    let size = source.dtype().size();
    let bytes = source.to_bytes().unwrap();
    let expected: Vec<u8> = indices.flat_map(|index| &bytes[index * size..][..size]).copied().collect();
    assert_eq!((&found.shape()[..], found.dtype()), (shape, source.dtype()));
    assert!(found.to_bytes().unwrap() == expected, "{found:?} differs from its part of {source:?}");
}

/// An exact result, with the magnitude that its errors are relative to. For a sum, that is the sum of its terms'.
#[derive(Clone, Copy, Debug, Default)]
struct Exact {
    value: f64,
    magnitude: f64,
}

impl From<f64> for Exact {
    fn from(value: f64) -> Self {
        Self { value, magnitude: value.abs() }
    }
}

impl std::ops::AddAssign<f64> for Exact {
    fn add_assign(&mut self, term: f64) {
        self.value += term;
        self.magnitude += term.abs();
    }
}

/// Asserts that each element is within `roundings` roundings to f32 of the exact result, and one to its own dtype.
#[track_caller]
fn assert_rounded(found: &Tensor, expected: &[Exact], roundings: f64, case: impl Debug) {
    let dtype = found.dtype();
    let (smallest, largest) = match dtype {
        DType::F32 => (2f64.powi(-149), f64::from(f32::MAX)),
        DType::BF16 => (2f64.powi(-133), 255.0 * 2f64.powi(120)),
        _ => (2f64.powi(-24), 65504.0),
    };
    let found = widened(found);
    assert_eq!(found.len(), expected.len(), "{case:?}");
    for (index, (&found, &Exact { value, magnitude })) in found.iter().zip(expected).enumerate() {
        let in_f32 = roundings * (ROUNDOFF * magnitude + 2f64.powi(-149));
        let allowed = in_f32 + unit_roundoff(dtype) * value.abs() + smallest;
        let is_right = if !value.is_finite() {
            found == value || (found.is_nan() && value.is_nan())
        } else if found.is_infinite() {
            found.signum() == value.signum() && value.abs() + allowed > largest
        } else {
            (found - value).abs() <= allowed
        };
        assert!(is_right, "element {index} is {found:e}, not {value:e}, in {dtype}: {case:?}");
    }
}

/// Checks `backward`, which takes the gradient of the result, against finite differences of `forward` at `input`.
#[track_caller]
fn assert_is_gradient(
    input: &Tensor,
    forward: impl Fn(&Tensor) -> Result<Tensor>,
    backward: impl Fn(&Tensor) -> Result<Tensor>,
    case: impl Debug,
) {
    let gradient = random(input.device(), forward(input).unwrap().shape(), 99);
    let loss = |input: &Tensor| dot(&forward(input).unwrap(), &gradient);
    assert_matches_finite_differences(&backward(&gradient).unwrap(), input, loss, case);
}

/// Distinct values from `first` on in a random order, so far apart that no finite difference reorders them.
fn spaced(device: &Device, shape: &[usize], first: f32) -> Tensor {
    let mut elements: Vec<f32> = (0..shape.iter().product()).map(|step: usize| first + 0.1 * step as f32).collect();
    Rng::with_seed(1).shuffle(&mut elements);
    tensor(device, shape, &elements)
}
