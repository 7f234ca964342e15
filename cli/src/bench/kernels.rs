//! The cost of a launch, and the rates of copies and of single kernels.

use std::cell::Cell;
use std::rc::Rc;

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};
use ottava::fp8::Role;
use ottava::prelude::*;

use super::report::{Metric, Results};
use super::timing::{Benchmark, Limit, Measured, Place, Subject, Timing};
use super::{distinct, random};
use crate::flags::{FloatName, at_least_one, name_of, preferred_dtype};
use crate::idle_flags::Typed;
use crate::ranks::Shared;
use crate::tolerance::of_rounding;

const LAUNCHES_PER_STEP: usize = 100;

#[derive(Args)]
pub struct KernelsBench {
    /// [default: all that the device has]
    #[arg(long, alias = "mem-type", ignore_case = true, num_args = 1.., value_delimiter = ',')]
    kernels: Vec<Kernel>,
    /// Rows of the tensor that is copied, cast, normed or activated
    #[arg(long, default_value_t = 8192, value_parser = at_least_one)]
    rows: usize,
    /// Its columns
    #[arg(long, default_value_t = 4096, value_parser = at_least_one)]
    hidden_size: usize,
    /// Attention's tokens
    #[arg(long, default_value_t = 2048, value_parser = at_least_one)]
    seq_len: usize,
    /// Its heads
    #[arg(long, default_value_t = 12, value_parser = at_least_one)]
    num_attention_heads: usize,
    /// Their channels
    #[arg(long, default_value_t = 64, value_parser = at_least_one)]
    head_size: usize,
    /// [default: float32 on a CPU, bfloat16 on a GPU]
    #[arg(long, ignore_case = true)]
    dtype: Option<FloatName>,
    /// Also compare the results of casts, norms, activations and attention with the CPU's
    #[arg(long, alias = "check")]
    correctness: bool,
    #[command(flatten)]
    timing: Timing,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
#[value(rename_all = "snake_case")]
enum Kernel {
    /// A hundred tiny kernels, with a wait for each
    Wall,
    /// Likewise with one wait at the end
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
    /// The flags that apply to it, and not to all.
    fn flags(self) -> &'static [&'static str] {
        match self {
            Self::Wall | Self::Queued | Self::Event => &[],
            Self::Attention => &["seq-len", "num-attention-heads", "head-size", "correctness"],
            Self::ToDevice | Self::ToHost | Self::OnDevice => &["rows", "hidden-size"],
            _ => &["rows", "hidden-size", "correctness"],
        }
    }
}

pub struct Case(Kernel, DType);

impl KernelsBench {
    pub fn check_flags(&self, typed: &Typed) -> Result<()> {
        let is_read = |flag| self.kernels.is_empty() || self.kernels.iter().any(|kernel| kernel.flags().contains(flag));
        let idle = Kernel::value_variants().iter().flat_map(|kernel| kernel.flags()).filter(|flag| !is_read(flag));
        let (checks, sizes): (Vec<_>, Vec<_>) = idle.partition(|&&flag| flag == "correctness");
        typed.refuse(sizes, "runs no kernel that it sizes")?;
        typed.refuse(checks, "runs no kernel that computes anything")
    }

    pub fn run(&self, shared: &Shared) -> Result<bool> {
        let is_gpu = shared.device.card_name().is_some();
        let exists = |kernel: &Kernel| is_gpu || !matches!(kernel, Kernel::ToDevice | Kernel::ToHost);
        ensure!(self.kernels.iter().all(exists), "h2d and d2h need a GPU, but the device is {}", shared.device);
        ottava::Shape::new(&[self.rows, self.hidden_size, 16])?;
        let kernels = if self.kernels.is_empty() { Kernel::value_variants() } else { &self.kernels };
        let dtype = self.dtype.map_or(preferred_dtype(&shared.device), DType::from);
        self.timing.run(
            self,
            &distinct(kernels).into_iter().filter(exists).map(|kernel| Case(kernel, dtype)).collect::<Vec<_>>(),
            shared,
        )
    }

    /// The least that it must read and write, without scales and statistics.
    fn bytes(&self, &Case(kernel, dtype): &Case) -> usize {
        let elements = self.rows * self.hidden_size;
        let size = dtype.size();
        match kernel {
            Kernel::ToDevice | Kernel::ToHost => elements * size,
            Kernel::Cast => elements * (size + 1),
            Kernel::CastBlock | Kernel::CastMxfp8 => elements * (size + 2),
            Kernel::LayerNormBackward | Kernel::GeluBackward | Kernel::Swiglu => 3 * elements * size,
            _ => 2 * elements * size,
        }
    }

    fn attention<'a>(&self, scope: &Scope) -> Result<Subject<'a>> {
        let heads = self.num_attention_heads;
        let channels = self.head_size;
        let autocast = Autocast::new(scope.device(), None)?;
        let attention = DotProductAttention::builder(heads, channels).build(scope.clone())?;
        let draw = |name| random(&scope.at(name), &[self.seq_len, 1, heads, channels]);
        let query = draw("query")?;
        let key = draw("key")?;
        let value = draw("value")?;
        let gradient = draw("gradient")?.reshape(&[self.seq_len, 1, heads * channels])?;
        let both = move |cx: &Context| {
            let (output, saved) = attention.forward(cx, [&query, &key, &value], &AttentionInputs::default())?;
            let gradients = attention.backward(cx, saved, &gradient)?;
            // A row for each token. One head's row of an early token's gradient can be mostly rounding errors.
            let by_token = |gradient: Tensor| gradient.reshape(output.shape());
            Ok([by_token(gradients.query)?, by_token(gradients.key)?, by_token(gradients.value)?, output])
        };
        Ok(Subject::with_results(Limit::Flops(scope.dtype()), move || {
            both(&autocast.begin().context(Batch::default()))
        }))
    }
}

fn norm_backward<'a>(limit: Limit, scope: &Scope, input: Tensor) -> Result<Subject<'a>> {
    let norm = LayerNorm::builder(input.shape()[1]).build(scope.clone())?;
    let gradient = random(&scope.at("gradient"), input.shape())?;
    let shared =
        Rc::new((norm, Autocast::new(scope.device(), None)?.begin().context(Batch::default()), Cell::new(None)));
    let forward = Rc::clone(&shared);
    let prepare =
        move || forward.0.forward(&forward.1, &input).map(|own| forward.2.set(Some(own.1))).map_err(Into::into);
    let backward = move || shared.2.take().map(|saved| shared.0.backward(&shared.1, saved, &gradient)).transpose();
    Ok(Subject { prepare: Box::new(prepare), ..Subject::with_results(limit, backward) })
}

impl Benchmark for KernelsBench {
    type Case = Case;
    const UNIT: &str = "GB/s";

    fn title(&self) -> (String, &'static str) {
        ("ottava-kernels".to_owned(), "micro")
    }

    fn name(&self, case: &Case) -> String {
        name_of(&case.0)
    }

    fn subject<'a>(&'a self, case @ &Case(kernel, dtype): &Case, place: Place<'a>) -> Result<Subject<'a>> {
        let scope = place.scope(dtype);
        let device = place.mesh.device();
        let columns = self.hidden_size;
        let x = match kernel {
            Kernel::Attention => return self.attention(&scope),
            Kernel::Wall | Kernel::Queued | Kernel::Event => random(&scope, &[1])?,
            _ => random(&scope, &[self.rows, if kernel == Kernel::Swiglu { 2 * columns } else { columns }])?,
        };
        let limit = Limit::Bandwidth(self.bytes(case));
        let none = Quantizer::none();
        let cx = Context::inference(device, None)?;
        let cast = |recipe: Recipe, x: Tensor| {
            Quantizer::standalone(recipe, Role::Input)
                .map(|own| Subject::with_results(limit, move || Ok([own.quantize(&x)?])))
        };
        let norm = |kind, x: Tensor| {
            Norm::builder(columns)
                .normalization(kind)
                .build(scope.clone())
                .map(|own| Subject::with_results(limit, move || Ok([own.forward(&cx, &x)?.0])))
        };
        Ok(match kernel {
            Kernel::Wall | Kernel::Queued | Kernel::Attention => Subject::new(Limit::None, move || {
                (0..LAUNCHES_PER_STEP).try_for_each(|_| {
                    ops::add(&x, &x).and_then(|_| if kernel == Kernel::Wall { device.synchronize() } else { Ok(()) })
                })
            }),
            Kernel::Event => Subject { uses_device_clock: true, ..Subject::new(Limit::None, move || ops::add(&x, &x)) },
            Kernel::ToDevice => {
                x.to_device(&Device::cpu()?).map(|x| Subject::new(Limit::None, move || x.to_device(device)))?
            }
            Kernel::ToHost => Subject::new(Limit::None, move || x.to_bytes()),
            Kernel::OnDevice => {
                Subject::new(Limit::None, move || ops::split(&x, 1, &[columns / 2, columns - columns / 2]))
            }
            Kernel::Cast => {
                cast(DelayedScaling::new(Format::Hybrid).first_scale(ottava::fp8::FirstScale::One).into(), x)?
            }
            Kernel::CastBlock => cast(Recipe::block(Format::Hybrid), x)?,
            Kernel::CastMxfp8 => cast(Recipe::mxfp8(Format::Hybrid), x)?,
            Kernel::LayerNorm => norm(Normalization::Layer, x)?,
            Kernel::RmsNorm => norm(Normalization::Rms, x)?,
            Kernel::LayerNormBackward => norm_backward(limit, &scope, x)?,
            Kernel::Gelu => Subject::with_results(limit, move || Ok([ops::activation(Activation::Gelu, &x, &none)?])),
            Kernel::Swiglu => {
                Subject::with_results(limit, move || Ok([ops::activation(Activation::SwiGlu, &x, &none)?]))
            }
            Kernel::GeluBackward => random(&scope.at("gradient"), x.shape()).map(|gradient| {
                Subject::with_results(limit, move || Ok([ops::activation_backward(Activation::Gelu, &x, &gradient)?]))
            })?,
        })
    }

    fn tolerance(&self, &Case(kernel, dtype): &Case, _: &Device) -> Option<f64> {
        let is_cast = matches!(kernel, Kernel::Cast | Kernel::CastBlock | Kernel::CastMxfp8);
        let tolerance = if is_cast { 0.0 } else { of_rounding(dtype) };
        (self.correctness && kernel.flags().contains(&"correctness")).then_some(tolerance)
    }

    fn results(&self, case: &Case, measured: &Measured, shared: &Shared) -> Results {
        let name = self.name(case);
        let ranks = shared.ranks as f64;
        let time = |calls: usize| Metric::mean_of(format!("{name}_time"), measured.times(1e3 / calls as f64));
        match case.0 {
            Kernel::Wall | Kernel::Queued => {
                Results { rate: f64::NAN, share: None, metrics: vec![time(LAUNCHES_PER_STEP)] }
            }
            Kernel::Event => Results { rate: f64::NAN, share: None, metrics: vec![time(1)] },
            Kernel::Attention => {
                let length = self.seq_len as f64;
                let channels = self.num_attention_heads as f64 * self.head_size as f64;
                let operations = 6.0 * length * (length + 1.0) * channels;
                let metrics =
                    vec![time(1), Metric::new(format!("{name}_flops"), operations / measured.median() / 1e12)];
                Results { rate: f64::NAN, share: measured.share(ranks * operations), metrics }
            }
            _ => {
                let bytes = self.bytes(case) as f64;
                let least = measured.seconds.iter().copied().fold(f64::INFINITY, f64::min);
                let metrics = vec![time(1), Metric::new(format!("{name}_bw"), bytes / least / 1e9)];
                Results { rate: bytes / measured.median() / 1e9, share: measured.share(ranks * bytes), metrics }
            }
        }
    }
}
