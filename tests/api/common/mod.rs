//! What the tests share: devices, recipes, tensors, single steps and comparisons.

mod compare;
mod exact;
mod own_process;
mod planted_faults;

pub use compare::*;
pub use exact::*;
pub use fastrand::Rng;
use ottava::CpuOptions;
pub use ottava::prelude::*;
pub use ottava::{Error, Result};
pub use own_process::*;

/// A new CPU device with the best instruction set. It has two threads, so that kernels do split their work.
pub fn cpu() -> Device {
    CpuOptions::default().threads(2).build().unwrap()
}

/// One device for each instruction set of this machine. The scalar one comes first, and the best one last.
pub fn every_cpu() -> impl Iterator<Item = Device> {
    ottava::InstructionSet::available()
        .into_iter()
        .map(|set| CpuOptions::default().threads(2).instruction_set(set).build().unwrap())
}

/// No FP8, and then each kind of scaling in the hybrid format.
pub fn every_fp8_recipe() -> [Option<Recipe>; 5] {
    let format = Format::Hybrid;
    [
        None,
        Some(Recipe::delayed(format)),
        Some(Recipe::current(format)),
        Some(Recipe::block(format)),
        Some(Recipe::mxfp8(format)),
    ]
}

/// Those of [`every_fp8_recipe`], and then NVFP4 and MXFP4.
pub fn every_recipe() -> [Option<Recipe>; 7] {
    let [none, delayed, current, block, mxfp8] = every_fp8_recipe();
    [none, delayed, current, block, mxfp8, Some(Recipe::nvfp4()), Some(Recipe::mxfp4())]
}

/// [`every_recipe`] without stochastic rounding, whose numbers depend on the step and on the module's path.
pub fn every_recipe_to_nearest() -> [Option<Recipe>; 7] {
    every_recipe().map(|recipe| match recipe? {
        Recipe::Nvfp4(settings) => settings.stochastic_rounding(false).into(),
        Recipe::Mxfp4(settings) => settings.stochastic_rounding(false).into(),
        fp8 => Some(fp8),
    })
}

/// Delayed scaling in the hybrid format, for tests that need just one recipe.
pub fn delayed() -> Recipe {
    Recipe::delayed(Format::Hybrid)
}

/// F32 values that are uniform in -1..1, and the same on every device.
pub fn random(device: &Device, shape: &[usize], seed: u64) -> Tensor {
    // The mask keeps these values apart from those of a test's own generator with the same seed.
    let mut rng = Rng::with_seed(seed ^ 0x5eed_5eed_5eed);
    let mut elements = vec![0.0; shape.iter().product()];
    for element in &mut elements {
        *element = 2.0 * rng.f32() - 1.0;
    }
    tensor(device, shape, &elements)
}

pub fn tensor(device: &Device, shape: &[usize], values: &[f32]) -> Tensor {
    Tensor::from_slice(device, shape, values).unwrap()
}

/// An F32 tensor in which every element is `value`.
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

/// Asserts that `result` is an error whose message contains each of `words`.
#[track_caller]
pub fn assert_refused<T>(result: Result<T>, words: &[&str]) {
    let message = result.err().expect("an error").to_string();
    assert!(words.iter().all(|word| message.contains(word)), "{message:?} lacks one of {words:?}");
}

/// Adds noise of up to `amplitude` to every parameter, the same on any number of ranks. A bias that is still zero or a
/// gamma that is still one would hide a kernel that ignores it.
pub fn perturb_parameters(model: &impl Module, amplitude: f32) {
    for (seed, parameter) in (1000..).zip(model.parameters()) {
        let gathered = parameter.gather(&parameter.value().unwrap()).unwrap();
        let value = ops::cast(&gathered, DType::F32).unwrap();
        let noise = scaled(&random(value.device(), value.shape(), seed), amplitude);
        parameter.load(&ops::add(&value, &noise).unwrap()).unwrap();
    }
}

/// Each parameter's gradient, gathered from all ranks.
pub fn gradients(model: &impl Module) -> Vec<Tensor> {
    model
        .parameters()
        .iter()
        .map(|parameter| parameter.gather(&parameter.gradient().unwrap().expect("a gradient")).unwrap())
        .collect()
}

/// Each parameter's value, gathered from all ranks.
pub fn weights(model: &impl Module) -> Vec<Tensor> {
    model.parameters().iter().map(|parameter| parameter.gather(&parameter.value().unwrap()).unwrap()).collect()
}

/// The amax history of each FP8 operand, newest first.
pub fn amax_histories(model: &impl Module) -> Vec<Vec<f32>> {
    model.scaling_states().iter().map(|state| state.history().unwrap()).collect()
}

/// One forward and one backward pass as a step of their own. Returns the output and the input's gradient.
pub fn train_step(autocast: &Autocast, layer: &impl Layer, input: &Tensor, grad_output: &Tensor) -> [Tensor; 2] {
    autocast.step(layer, |cx| forward_backward(cx, layer, input, grad_output)).unwrap()
}

/// Returns the output and the input's gradient.
pub fn forward_backward(cx: &Context, layer: &impl Layer, input: &Tensor, grad_output: &Tensor) -> Result<[Tensor; 2]> {
    let (output, saved) = layer.forward(cx, input)?;
    Ok([output, layer.backward(cx, saved, grad_output)?])
}

pub fn infer(layer: &impl Layer, recipe: impl Into<Option<Recipe>>, input: &Tensor) -> Tensor {
    layer.forward(&Context::inference(input.device(), recipe).unwrap(), input).unwrap().0
}

/// An F32 linear with a bias. Two of the same size have the same weights.
pub fn linear(device: &Device, in_features: usize, out_features: usize) -> Linear {
    Linear::builder(in_features, out_features).init(Init::Normal(0.3)).build(Scope::new(device, 1)).unwrap()
}

/// What the ranks of a tensor-parallel group shard.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Parallelism {
    /// Only the weights.
    TensorParallel,
    /// The sequence between the linears as well.
    SequenceParallel,
}
pub use Parallelism::{SequenceParallel, TensorParallel};

impl Parallelism {
    pub const BOTH: [Self; 2] = [TensorParallel, SequenceParallel];

    /// Sequence parallelism if `shards_sequence`, for tests that choose by their seed.
    pub fn sequence_if(shards_sequence: bool) -> Self {
        if shards_sequence { SequenceParallel } else { TensorParallel }
    }

    pub fn over(self, group: Group) -> Parallel {
        match self {
            TensorParallel => Parallel::tensor(group),
            SequenceParallel => Parallel::sequence(group),
        }
    }
}

/// Runs `work` on each rank of a tensor-parallel group of threads, and returns the results by rank.
pub fn on_ranks<T: Send>(
    ranks: usize,
    parallelism: Parallelism,
    work: impl Fn(&Device, &Parallel) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    Mesh::run(&cpu(), &[("tensor", ranks)], |mesh| work(mesh.device(), &parallelism.over(mesh.group("tensor")?)))
}
