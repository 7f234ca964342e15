//! Helpers. Every comparison fails on NaN.

pub use fastrand::Rng;
use ottava::CpuOptions;
pub use ottava::prelude::*;
pub use ottava::{Error, Result};

pub fn cpu() -> Device {
    CpuOptions::default().threads(2).build().unwrap()
}

pub fn every_cpu() -> impl Iterator<Item = Device> {
    ottava::InstructionSet::available()
        .into_iter()
        .map(|set| CpuOptions::default().threads(2).instruction_set(set).build().unwrap())
}

pub fn every_recipe() -> [Option<Recipe>; 5] {
    let format = Format::Hybrid;
    [
        None,
        Some(Recipe::delayed(format)),
        Some(Recipe::current(format)),
        Some(Recipe::block(format)),
        Some(Recipe::mxfp8(format)),
    ]
}

pub fn delayed() -> Recipe {
    Recipe::delayed(Format::Hybrid)
}

/// Uniform in -1..1.
pub fn random(device: &Device, shape: &[usize], seed: u64) -> Tensor {
    let mut rng = Rng::with_seed(seed ^ 0x5eed_5eed_5eed);
    tensor(device, shape, &(0..shape.iter().product()).map(|_| 2.0 * rng.f32() - 1.0).collect::<Vec<_>>())
}

pub fn tensor(device: &Device, shape: &[usize], values: &[f32]) -> Tensor {
    Tensor::from_slice(device, shape, values).unwrap()
}

pub fn full(device: &Device, shape: &[usize], value: f32) -> Tensor {
    Tensor::full(device, shape, DType::F32, value).unwrap()
}

pub fn indices(device: &Device, shape: &[usize], values: &[i32]) -> Tensor {
    Tensor::from_slice(device, shape, values).unwrap()
}

pub fn scaled(tensor: &Tensor, factor: f32) -> Tensor {
    ops::scale(tensor, factor).unwrap()
}

pub fn values(tensor: &Tensor) -> Vec<f32> {
    tensor.to_f32().unwrap()
}

pub fn dot(a: &Tensor, b: &Tensor) -> f64 {
    assert_eq!(a.shape(), b.shape());
    values(a).into_iter().zip(values(b)).map(|(a, b)| f64::from(a) * f64::from(b)).sum()
}

pub fn length(tensor: &Tensor) -> f64 {
    dot(tensor, tensor).sqrt()
}

pub fn distance(a: &Tensor, b: &Tensor) -> f64 {
    assert_eq!(a.shape(), b.shape());
    values(a).into_iter().zip(values(b)).map(|(a, b)| (f64::from(a) - f64::from(b)).powi(2)).sum::<f64>().sqrt()
}

#[track_caller]
pub fn assert_close(found: &Tensor, expected: &Tensor, share: f64) {
    let error = distance(found, expected);
    let allowed = share * length(expected);
    assert!(error <= allowed, "off by {error:e}, with {allowed:e} allowed");
}

/// As in the parity cases, a result near zero counts as 1% of the largest.
#[track_caller]
pub fn assert_all_close(found: &[Tensor], expected: &[Tensor], share: f64, what: impl std::fmt::Debug) {
    assert_eq!(found.len(), expected.len());
    let floor = 0.01 * expected.iter().map(length).fold(0.0, f64::max);
    for (index, (found, expected)) in found.iter().zip(expected).enumerate() {
        let error = distance(found, expected);
        let allowed = share * length(expected).max(floor);
        assert!(error <= allowed, "result {index} is off by {error:e}, with {allowed:e} allowed: {what:?}");
    }
}

#[track_caller]
pub fn assert_identical(found: &[Tensor], expected: &[Tensor]) {
    assert_all_close(found, expected, 0.0, "the bits must be the same");
}

#[track_caller]
pub fn assert_refused<T>(result: Result<T>, words: &[&str]) {
    let message = result.err().expect("an error").to_string();
    assert!(words.iter().all(|word| message.contains(word)), "{message:?} lacks one of {words:?}");
}

/// Moves every parameter off its first value, by the same amounts on any number of ranks.
pub fn shake(model: &impl Module, size: f32) {
    for (seed, parameter) in (0..).zip(model.parameters()) {
        let value = ops::cast(&parameter.gather(&parameter.value().unwrap()).unwrap(), DType::F32).unwrap();
        parameter
            .load(&ops::add(&value, &scaled(&random(value.device(), value.shape(), 1000 + seed), size)).unwrap())
            .unwrap();
    }
}

/// Over all ranks.
pub fn gradients(model: &impl Module) -> Vec<Tensor> {
    model
        .parameters()
        .iter()
        .map(|parameter| parameter.gather(&parameter.gradient().unwrap().expect("a gradient")).unwrap())
        .collect()
}

/// Over all ranks.
pub fn weights(model: &impl Module) -> Vec<Tensor> {
    model.parameters().iter().map(|parameter| parameter.gather(&parameter.value().unwrap()).unwrap()).collect()
}

pub fn histories(model: &impl Module) -> Vec<Vec<f32>> {
    model.scaling_states().iter().map(|state| state.history().unwrap()).collect()
}

/// One step. Returns the output and the input's gradient.
pub fn train(autocast: &Autocast, layer: &impl Layer, input: &Tensor, gradient: &Tensor) -> [Tensor; 2] {
    autocast.step(layer, |cx| both_passes(cx, layer, input, gradient)).unwrap()
}

pub fn both_passes(cx: &Context, layer: &impl Layer, input: &Tensor, gradient: &Tensor) -> Result<[Tensor; 2]> {
    let (output, saved) = layer.forward(cx, input)?;
    Ok([output, layer.backward(cx, saved, gradient)?])
}

pub fn infer(layer: &impl Layer, recipe: impl Into<Option<Recipe>>, input: &Tensor) -> Tensor {
    layer.forward(&Context::inference(input.device(), recipe).unwrap(), input).unwrap().0
}

pub fn linear(device: &Device, inputs: usize, outputs: usize) -> Linear {
    Linear::builder(inputs, outputs).init(Init::Normal(0.3)).build(Scope::new(device, 1)).unwrap()
}

pub fn on_ranks<T: Send>(
    ranks: usize,
    sequence: bool,
    work: impl Fn(&Device, &Parallel) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    Mesh::run(&cpu(), &[("tensor", ranks)], |mesh| {
        let group = mesh.group("tensor")?;
        work(mesh.device(), &if sequence { Parallel::sequence(group) } else { Parallel::tensor(group) })
    })
}
