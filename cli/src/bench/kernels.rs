//! `ottava bench kernels`: the cost of a launch, and the rates of copies and of single kernels.

use std::cell::Cell;
use std::rc::Rc;

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};
use ottava::Shape;
use ottava::fp8::{FirstScale, Role};
use ottava::prelude::*;

use super::benchmark::{Benchmark, RankContext, Roofline, TimedStep, random_normal};
use super::measurement::{CaseResults, Measurement, Metric};
use super::ranges::without_duplicates;
use super::timing::TimingFlags;
use crate::explicit_flags::ExplicitFlags;
use crate::flags::{at_least_one, name_of};
use crate::precision::{DTypeName, default_dtype};
use crate::runtime::{Runtime, is_gpu};
use crate::tolerance::rounding_tolerance;

const LAUNCHES_PER_STEP: usize = 100;
/// No kernel moves more bytes than this for each element of its `[rows, hidden_size]` tensor.
const MAX_BYTES_PER_ELEMENT: usize = 16;

#[derive(Args)]
pub struct KernelsBench {
    /// The kernels to time [default: all that the device has]
    #[arg(long, alias = "mem-type", ignore_case = true, num_args = 1.., value_delimiter = ',')]
    kernels: Vec<Kernel>,
    /// Rows of the tensor that is copied, cast, normed or activated
    #[arg(long, default_value_t = 8192, value_parser = at_least_one)]
    rows: usize,
    /// Columns of that tensor
    #[arg(long, default_value_t = 4096, value_parser = at_least_one)]
    hidden_size: usize,
    /// Tokens in attention's sequence
    #[arg(long, default_value_t = 2048, value_parser = at_least_one)]
    seq_len: usize,
    /// Attention heads
    #[arg(long, default_value_t = 12, value_parser = at_least_one)]
    num_attention_heads: usize,
    /// Channels in each attention head
    #[arg(long, default_value_t = 64, value_parser = at_least_one)]
    head_size: usize,
    /// The type of the tensors [default: float32 on a CPU, bfloat16 on a GPU]
    #[arg(long, ignore_case = true)]
    dtype: Option<DTypeName>,
    /// Also compare the results of casts, norms, activations and attention with the CPU's
    #[arg(long, alias = "check")]
    correctness: bool,
    #[command(flatten)]
    timing: TimingFlags,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
#[value(rename_all = "snake_case")]
enum Kernel {
    /// A hundred tiny kernels, with a wait for each
    Wall,
    /// A hundred tiny kernels, with one wait at the end
    Queued,
    /// One tiny kernel, by the device's clock
    Event,
    #[value(name = "h2d", alias = "htod")]
    ToDevice,
    #[value(name = "d2h", alias = "dtoh")]
    ToHost,
    #[value(name = "d2d", alias = "dtod")]
    OnDevice,
    Cast,
    CastBlock,
    CastMxfp8,
    LayerNorm,
    LayerNormBackward,
    RmsNorm,
    Gelu,
    GeluBackward,
    Swiglu,
    /// Causal, forward and backward
    Attention,
}

impl Kernel {
    /// The flags that this kernel reads, of those that only some kernels read.
    fn flags(self) -> &'static [&'static str] {
        match self {
            Self::Wall | Self::Queued | Self::Event => &[],
            Self::Attention => &["seq-len", "num-attention-heads", "head-size", "correctness", "attention-products"],
            Self::ToDevice | Self::ToHost | Self::OnDevice => &["rows", "hidden-size"],
            _ => &["rows", "hidden-size", "correctness"],
        }
    }

    fn can_run_on(self, device: &Device) -> bool {
        is_gpu(device) || !matches!(self, Self::ToDevice | Self::ToHost)
    }
}

pub struct KernelCase {
    kernel: Kernel,
    dtype: DType,
}

impl KernelsBench {
    pub fn run(&self, runtime: &Runtime, explicit_flags: &ExplicitFlags) -> Result<bool> {
        let device = &runtime.device;
        let kernels = if self.kernels.is_empty() { Kernel::value_variants() } else { &self.kernels };
        let is_unread = |flag: &&str| !kernels.iter().any(|kernel| kernel.flags().contains(flag));
        let size_flags = ["rows", "hidden-size", "seq-len", "num-attention-heads", "head-size"];
        let unread_size_flags: Vec<_> = size_flags.into_iter().filter(is_unread).collect();
        explicit_flags.refuse(&unread_size_flags, "runs no kernel that it sizes")?;
        if is_unread(&"correctness") {
            explicit_flags.refuse(&["correctness"], "runs no kernel that computes anything")?;
        }
        if is_unread(&"attention-products") {
            explicit_flags.refuse(&["attention-products"], "runs no backward pass of attention")?;
        }
        ensure!(
            self.kernels.iter().all(|kernel| kernel.can_run_on(device)),
            "h2d and d2h need a GPU, but the device is {device}"
        );
        // This fails if a count of bytes could overflow.
        Shape::new(&[self.rows, self.hidden_size, MAX_BYTES_PER_ELEMENT])?;

        let dtype = self.dtype.map_or(default_dtype(device), DType::from);
        let cases: Vec<_> = without_duplicates(kernels)
            .into_iter()
            .filter(|kernel| kernel.can_run_on(device))
            .map(|kernel| KernelCase { kernel, dtype })
            .collect();
        self.timing.run(self, &cases, runtime)
    }

    /// The bytes that a kernel must read and write, without scales and statistics.
    fn bytes_moved(&self, case: &KernelCase) -> usize {
        let elements = self.rows * self.hidden_size;
        let dense_bytes = elements * case.dtype.size();
        let fp8_bytes = elements;
        match case.kernel {
            Kernel::ToDevice | Kernel::ToHost => dense_bytes,
            Kernel::Cast => dense_bytes + fp8_bytes,
            // These write a rowwise and a columnwise copy.
            Kernel::CastBlock | Kernel::CastMxfp8 => dense_bytes + 2 * fp8_bytes,
            Kernel::LayerNormBackward | Kernel::GeluBackward | Kernel::Swiglu => 3 * dense_bytes,
            _ => 2 * dense_bytes,
        }
    }

    fn attention_step<'a>(&self, scope: &Scope) -> Result<TimedStep<'a>> {
        let heads = self.num_attention_heads;
        let autocast = Autocast::new(scope.device(), None)?;
        let attention = DotProductAttention::builder(heads, self.head_size).build(scope.clone())?;
        let random_heads = |name| random_normal(&scope.at(name), &[self.seq_len, 1, heads, self.head_size]);
        let query = random_heads("query")?;
        let key = random_heads("key")?;
        let value = random_heads("value")?;
        let grad_output = random_heads("gradient")?.reshape(&[self.seq_len, 1, heads * self.head_size])?;

        Ok(TimedStep::with_outputs(Roofline::Flops(scope.dtype()), move || {
            let step = autocast.begin();
            let cx = step.context(Batch::default());
            let (output, saved) = attention.forward(&cx, [&query, &key, &value], &AttentionInputs::default())?;
            let gradients = attention.backward(&cx, saved, &grad_output)?;
            // Outputs are compared row by row, and one head's gradient for an early token can be mostly rounding
            // errors. So a row holds all the heads of a token.
            let merge_heads = |gradient: Tensor| gradient.reshape(output.shape());
            Ok([merge_heads(gradients.query)?, merge_heads(gradients.key)?, merge_heads(gradients.value)?, output])
        }))
    }
}

/// Launches [`LAUNCHES_PER_STEP`] additions of one element.
fn launch_step<'a>(scope: &Scope, kernel: Kernel) -> Result<TimedStep<'a>> {
    let input = random_normal(scope, &[1])?;
    Ok(TimedStep::new(Roofline::None, move || {
        for _ in 0..LAUNCHES_PER_STEP {
            let _sum = ops::add(&input, &input)?;
            if kernel == Kernel::Wall {
                input.device().synchronize()?;
            }
        }
        Ok(())
    }))
}

fn cast_step<'a>(roofline: Roofline, recipe: Recipe, input: Tensor) -> Result<TimedStep<'a>> {
    let quantizer = Quantizer::standalone(recipe, Role::Input)?;
    Ok(TimedStep::with_outputs(roofline, move || Ok([quantizer.quantize(&input)?])))
}

fn norm_step<'a>(roofline: Roofline, scope: &Scope, kind: Normalization, input: Tensor) -> Result<TimedStep<'a>> {
    let cx = Context::inference(scope.device(), None)?;
    let norm = Norm::builder(input.shape()[1]).normalization(kind).build(scope.clone())?;
    Ok(TimedStep::with_outputs(roofline, move || {
        let (output, _) = norm.forward(&cx, &input)?;
        Ok([output])
    }))
}

/// Times only the backward pass. The forward pass, whose saved statistics it consumes, is the step's preparation.
fn norm_backward_step<'a>(roofline: Roofline, scope: &Scope, input: Tensor) -> Result<TimedStep<'a>> {
    let norm = Rc::new(LayerNorm::builder(input.shape()[1]).build(scope.clone())?);
    let grad_output = random_normal(&scope.at("gradient"), input.shape())?;
    let cx = Autocast::new(scope.device(), None)?.begin().context(Batch::default());
    let saved_for_backward = Rc::new(Cell::new(None));

    let forward = {
        let norm = Rc::clone(&norm);
        let cx = cx.clone();
        let saved_for_backward = Rc::clone(&saved_for_backward);
        move || {
            let (_, saved) = norm.forward(&cx, &input)?;
            saved_for_backward.set(Some(saved));
            Ok(())
        }
    };
    let backward = move || {
        let saved = saved_for_backward.take().expect("every step is prepared");
        Ok([norm.backward(&cx, saved, &grad_output)?])
    };
    Ok(TimedStep { prepare: Box::new(forward), ..TimedStep::with_outputs(roofline, backward) })
}

fn activation_step<'a>(roofline: Roofline, activation: Activation, input: Tensor) -> TimedStep<'a> {
    let no_cast = Quantizer::none();
    TimedStep::with_outputs(roofline, move || Ok([ops::activation(activation, &input, &no_cast)?]))
}

impl Benchmark for KernelsBench {
    type Case = KernelCase;
    const CATEGORY: &str = "micro";
    const UNIT: &str = "GB/s";

    fn name(&self) -> String {
        "ottava-kernels".to_owned()
    }

    fn case_name(&self, case: &KernelCase) -> String {
        name_of(&case.kernel)
    }

    fn build_step<'a>(&'a self, case: &KernelCase, rank: RankContext<'a>) -> Result<TimedStep<'a>> {
        let scope = rank.scope(case.dtype);
        let device = rank.mesh.device();
        let columns = self.hidden_size;
        let random_input = || random_normal(&scope, &[self.rows, columns]);
        let roofline = Roofline::Bandwidth(self.bytes_moved(case));
        match case.kernel {
            Kernel::Wall | Kernel::Queued => launch_step(&scope, case.kernel),
            Kernel::Event => {
                let input = random_normal(&scope, &[1])?;
                let step = TimedStep::new(Roofline::None, move || ops::add(&input, &input));
                Ok(TimedStep { uses_device_clock: true, ..step })
            }
            Kernel::ToDevice => {
                let host_input = random_input()?.to_device(&Device::cpu()?)?;
                Ok(TimedStep::new(Roofline::None, move || host_input.to_device(device)))
            }
            Kernel::ToHost => {
                let input = random_input()?;
                Ok(TimedStep::new(Roofline::None, move || input.to_bytes()))
            }
            Kernel::OnDevice => {
                // A clone would share the memory, whereas splitting the columns must copy every element.
                let input = random_input()?;
                let halves = [columns / 2, columns - columns / 2];
                Ok(TimedStep::new(Roofline::None, move || ops::split(&input, 1, &halves)))
            }
            Kernel::Cast => {
                let recipe = DelayedScaling::new(Format::Hybrid).first_scale(FirstScale::One);
                cast_step(roofline, recipe.into(), random_input()?)
            }
            Kernel::CastBlock => cast_step(roofline, Recipe::block(Format::Hybrid), random_input()?),
            Kernel::CastMxfp8 => cast_step(roofline, Recipe::mxfp8(Format::Hybrid), random_input()?),
            Kernel::LayerNorm => norm_step(roofline, &scope, Normalization::Layer, random_input()?),
            Kernel::RmsNorm => norm_step(roofline, &scope, Normalization::Rms, random_input()?),
            Kernel::LayerNormBackward => norm_backward_step(roofline, &scope, random_input()?),
            Kernel::Gelu => Ok(activation_step(roofline, Activation::Gelu, random_input()?)),
            Kernel::Swiglu => {
                let gate_and_up = random_normal(&scope, &[self.rows, 2 * columns])?;
                Ok(activation_step(roofline, Activation::SwiGlu, gate_and_up))
            }
            Kernel::GeluBackward => {
                let input = random_input()?;
                let grad_output = random_normal(&scope.at("gradient"), input.shape())?;
                let backward = move || Ok([ops::activation_backward(Activation::Gelu, &input, &grad_output)?]);
                Ok(TimedStep::with_outputs(roofline, backward))
            }
            Kernel::Attention => self.attention_step(&scope),
        }
    }

    fn tolerance(&self, case: &KernelCase, _: &Device) -> Option<f64> {
        if !self.correctness || !case.kernel.flags().contains(&"correctness") {
            return None;
        }
        let is_cast = matches!(case.kernel, Kernel::Cast | Kernel::CastBlock | Kernel::CastMxfp8);
        Some(if is_cast { 0.0 } else { rounding_tolerance(case.dtype) })
    }

    fn results(&self, case: &KernelCase, measurement: &Measurement, runtime: &Runtime) -> CaseResults {
        let name = self.case_name(case);
        let ranks = runtime.tp_size as f64;
        let calls_per_step = if matches!(case.kernel, Kernel::Wall | Kernel::Queued) { LAUNCHES_PER_STEP } else { 1 };
        let milliseconds_per_call = measurement.scaled_step_times(1e3 / calls_per_step as f64);
        let mut metrics = vec![Metric::mean_of(format!("{name}_time"), milliseconds_per_call)];
        match case.kernel {
            Kernel::Wall | Kernel::Queued | Kernel::Event => CaseResults { rate: f64::NAN, utilization: None, metrics },
            Kernel::Attention => {
                let seq_len = self.seq_len as f64;
                let channels = self.num_attention_heads as f64 * self.head_size as f64;
                // Two GEMMs forward and four backward each take 2 FLOPs per channel, for each of the s (s + 1) / 2
                // pairs of a query and a key that the causal mask leaves.
                let flops = 6.0 * seq_len * (seq_len + 1.0) * channels;
                metrics.push(Metric::new(format!("{name}_flops"), flops / measurement.median_seconds() / 1e12));
                CaseResults { rate: f64::NAN, utilization: measurement.utilization(ranks * flops), metrics }
            }
            _ => {
                let bytes = self.bytes_moved(case) as f64;
                metrics.push(Metric::new(format!("{name}_bw"), bytes / measurement.min_seconds() / 1e9));
                let rate = bytes / measurement.median_seconds() / 1e9;
                CaseResults { rate, utilization: measurement.utilization(ranks * bytes), metrics }
            }
        }
    }
}
