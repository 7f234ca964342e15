//! GEMMs in f64, and the worst-case bound on each element of one that sums in f32.
//!
//! In whatever order the `k` products are added, each goes through at most `k` roundings. So the sum is within
//! `γ(k) Σ|a·b|` of the exact one, where `γ(k) = ku / (1 - ku)` and `u` is f32's unit roundoff (Higham, *Accuracy and
//! Stability of Numerical Algorithms*, section 3.1). To that are added:
//!
//! - [`EXTRA_ROUNDINGS`], for scales and addends.
//! - On a GPU, a second `u` for each rounding, since tensor cores truncate where a CPU rounds to nearest.
//! - For FP8 tensor cores, which keep fewer bits, `fp8::sum_error` times `Σ|a·b|`, which no partial sum exceeds. This
//!   term alone is not a worst case: it assumes products of both signs.
//! - One rounding of the result to its dtype.
//!
//! FP8 operands are taken after their cast, so the format's step is no part of the bound. `casts.rs` tests the casts.

use std::fmt::Debug;

use ottava::fp8::{self, Role};

use super::compare::dot_in_f64;
use super::*;

/// The roundings of a product besides those of the sum: two when this reference dequantises its factors, up to three
/// when a kernel multiplies it by the two scales, and one when a bias or an earlier gradient is added.
const EXTRA_ROUNDINGS: usize = 6;
/// Below its normal range f16 has a fixed spacing of 2⁻²⁴, so a rounding errs by up to half of that.
const F16_SUBNORMAL_ERROR: f64 = 1.0 / (1 << 25) as f64;

/// A matrix as a GEMM reads it: in f32 on the CPU, with each sum running along one of its rows.
struct GemmOperand(Tensor);

impl GemmOperand {
    /// For sums along the rows of `matrix`, with the values that the recipe's rowwise cast leaves.
    fn rowwise(matrix: &Tensor, recipe: Option<Recipe>, role: Role) -> Result<Self> {
        let Some(recipe) = recipe else { return ops::cast(matrix, DType::F32).map(Self) };
        let cast = Quantizer::standalone(recipe, role)?.quantize(matrix)?;
        fp8::dequantize(cast.quantized().unwrap().rowwise().unwrap(), DType::F32).map(Self)
    }

    /// For sums along the columns of `matrix`, with the values that the recipe's columnwise cast leaves.
    fn columnwise(matrix: &Tensor, recipe: Option<Recipe>, role: Role) -> Result<Self> {
        let mut dense = ops::cast(matrix, DType::F32)?;
        if let Some(recipe) = recipe {
            let cast = Quantizer::standalone(recipe, role)?.quantize(matrix)?;
            dense = fp8::dequantize(cast.quantized().unwrap().columnwise().unwrap(), DType::F32)?;
        }
        ops::transpose(&dense, 0, 1).map(Self)
    }
}

/// `a · bᵀ` for `a` of `[m, k]` and `b` of `[n, k]`.
pub struct ExactGemm {
    a: Vec<f32>,
    b: Vec<f32>,
    /// Added to the product. It has one row or `m` of them.
    addend: Vec<f32>,
    /// `[m, n]`, row-major, without the addend.
    sums: Vec<f64>,
    n: usize,
    k: usize,
    /// The recipe that cast the operands.
    recipe: Option<Recipe>,
}

impl ExactGemm {
    /// What `ops::matmul` computes from two matrices on the CPU, each cast for its role.
    #[cfg(target_os = "linux")]
    pub fn of_casts(recipe: Recipe, (a, a_role): (&Tensor, Role), (b, b_role): (&Tensor, Role)) -> Result<Self> {
        let recipe = Some(recipe);
        Ok(Self::new(GemmOperand::rowwise(a, recipe, a_role)?, GemmOperand::rowwise(b, recipe, b_role)?, recipe))
    }

    fn new(GemmOperand(a): GemmOperand, GemmOperand(b): GemmOperand, recipe: Option<Recipe>) -> Self {
        let m = a.shape()[0];
        let n = b.shape()[0];
        let k = a.shape()[1];
        let a = values(&a);
        let b = values(&b);
        let b_rows: Vec<_> = (0..n).map(|row| &b[row * k..][..k]).collect();
        let mut sums = Vec::with_capacity(m * n);
        for row in 0..m {
            let a_row = &a[row * k..][..k];
            for b_row in &b_rows {
                sums.push(dot_in_f64(a_row, b_row));
            }
        }
        Self { a, b, addend: vec![0.0; n], sums, n, k, recipe }
    }

    fn plus(mut self, addend: Option<Tensor>) -> Self {
        if let Some(addend) = addend {
            self.addend = values(&addend);
        }
        self
    }

    /// The exact result at a row-major index.
    fn element(&self, index: usize) -> f64 {
        self.sums[index] + f64::from(self.addend[index % self.addend.len()])
    }

    /// `Σ|a·b|` at a row-major index, with the addend as one more term.
    fn absolute_sum(&self, index: usize) -> f64 {
        let a_row = &self.a[index / self.n * self.k..][..self.k];
        let b_row = &self.b[index % self.n * self.k..][..self.k];
        let products: f64 = a_row.iter().zip(b_row).map(|(&a, &b)| (f64::from(a) * f64::from(b)).abs()).sum();
        products + f64::from(self.addend[index % self.addend.len()]).abs()
    }

    /// Asserts that every element of `found` is within the bound for its device and dtype.
    #[track_caller]
    pub fn assert_bounds(&self, found: &Tensor, case: impl Debug) {
        let device = found.device();
        let is_gpu = device.compute_capability().is_some();
        let roundoff = unit_roundoff(DType::F32) * if is_gpu { 2.0 } else { 1.0 };
        let ku = (self.k + EXTRA_ROUNDINGS) as f64 * roundoff;
        let truncation = self.recipe.map_or(0.0, |recipe| fp8::sum_error(device, recipe, self.k));
        let relative_sum_error = ku / (1.0 - ku) + truncation;
        let output_roundoff = unit_roundoff(found.dtype());
        let underflow = if found.dtype() == DType::F16 { F16_SUBNORMAL_ERROR } else { 0.0 };

        let found = values(found);
        assert_eq!(found.len(), self.sums.len());
        for (index, &found) in found.iter().enumerate() {
            let exact = self.element(index);
            let error = (f64::from(found) - exact).abs();
            let bound = |absolute_sum: f64| {
                let sum_error = relative_sum_error * absolute_sum;
                sum_error + output_roundoff * (exact.abs() + sum_error) + underflow
            };
            // `Σ|a·b|` is at least the size of the result, so most elements pass without working it out.
            if error <= bound(exact.abs()) {
                continue;
            }
            let allowed = bound(self.absolute_sum(index));
            assert!(
                error <= allowed,
                "element {:?} is {found:e}, not within {allowed:e} of the exact {exact:e}: {case:?}",
                [index / self.n, index % self.n]
            );
        }
    }

    /// The result, rounded to f32.
    pub fn to_tensor(&self, shape: &[usize]) -> Tensor {
        tensor(&cpu(), shape, &(0..self.sums.len()).map(|index| self.element(index) as f32).collect::<Vec<_>>())
    }
}

/// The first training step of a linear with a bias, on one rank.
pub struct LinearStep {
    pub linear: Linear,
    pub recipe: Option<Recipe>,
    /// `[tokens, in_features]`.
    pub input: Tensor,
    /// `[tokens, out_features]`.
    pub grad_output: Tensor,
}

impl LinearStep {
    /// Returns the output and the gradients of the input, the weight and the bias.
    pub fn run(&self) -> Vec<Tensor> {
        let autocast = Autocast::new(self.input.device(), self.recipe).unwrap();
        let results = train_step(&autocast, &self.linear, &self.input, &self.grad_output);
        [results.to_vec(), gradients(&self.linear)].concat()
    }

    /// What [`Self::run`] should return. Call it on the CPU, and first, since a step adds to the gradients.
    pub fn exact(&self) -> Result<ExactLinearStep> {
        let Self { linear, recipe, input, grad_output } = self;
        let weight = &linear.weight().value()?;
        let bias = linear.bias().unwrap();
        let rowwise = |matrix, role| GemmOperand::rowwise(matrix, *recipe, role);
        let columnwise = |matrix, role| GemmOperand::columnwise(matrix, *recipe, role);

        let fprop = ExactGemm::new(rowwise(input, Role::Input)?, rowwise(weight, Role::Weight)?, *recipe);
        let dgrad = ExactGemm::new(rowwise(grad_output, Role::Gradient)?, columnwise(weight, Role::Weight)?, *recipe);
        let wgrad = ExactGemm::new(columnwise(grad_output, Role::Gradient)?, columnwise(input, Role::Input)?, *recipe);
        // The bias gradient sums grad_output before any cast, which is a GEMM with a row of ones.
        let ones = GemmOperand(full(input.device(), &[1, input.shape()[0]], 1.0));
        let bgrad = ExactGemm::new(ones, GemmOperand::columnwise(grad_output, None, Role::Gradient)?, None);
        Ok(ExactLinearStep([
            fprop.plus(Some(bias.value()?)),
            dgrad,
            wgrad.plus(linear.weight().gradient()?),
            bgrad.plus(bias.gradient()?),
        ]))
    }
}

/// The exact results of a [`LinearStep`], in the order of [`LinearStep::run`].
pub struct ExactLinearStep([ExactGemm; 4]);

impl ExactLinearStep {
    #[track_caller]
    pub fn assert_bounds(&self, found: &[Tensor], case: impl Debug) {
        assert_eq!(found.len(), self.0.len());
        for (index, name) in ["fprop", "dgrad", "wgrad", "bias gradient"].into_iter().enumerate() {
            self.0[index].assert_bounds(&found[index], (name, &case));
        }
    }

    /// The results rounded to f32, in the shapes of `found`.
    pub fn to_tensors_like(&self, found: &[Tensor]) -> Vec<Tensor> {
        self.0.iter().zip(found).map(|(exact, found)| exact.to_tensor(found.shape())).collect()
    }
}

/// Runs the step that `build` makes on `gpu`, and compares it with both the exact results and the CPU's.
#[cfg(target_os = "linux")]
#[track_caller]
pub fn assert_linear_step_on_gpu(
    gpu: &Device,
    tolerance: f64,
    case: impl Debug,
    build: impl Fn(&Device) -> Result<LinearStep>,
) {
    let found = build(gpu).unwrap().run();
    let on_cpu = build(&cpu()).unwrap();
    on_cpu.exact().unwrap().assert_bounds(&found, &case);
    assert_all_close(&found, &on_cpu.run(), tolerance, case);
}
