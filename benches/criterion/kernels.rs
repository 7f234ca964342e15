//! Each family of kernels. The throughput is in FLOPs for GEMMs and attention, and otherwise in the bytes of the input.

use criterion::{Criterion, Throughput};
use ottava::Result;
use ottava::fp8::{self, Health, Role};
use ottava::optim::MomentType;
use ottava::prelude::*;

use crate::support::{Benchmarks, Precision, bench, precisions, random, usual_dtype};

const ROWS: usize = 1024;
const COLUMNS: usize = 1024;
const HEAD_DIM: usize = 64;

pub fn run(criterion: &mut Criterion, device: &Device) -> Result<()> {
    let scope = Scope::new(device, 0).with_dtype(usual_dtype(device));
    gemm(&mut criterion.benchmark_group("gemm"), &scope)?;
    casts(&mut criterion.benchmark_group("cast"), &scope)?;
    rowwise(&mut criterion.benchmark_group("rows"), &scope)?;
    attention(&mut criterion.benchmark_group("attention"), &scope)?;
    training(&mut criterion.benchmark_group("training"), &scope)
}

fn bytes(tensor: &Tensor) -> Throughput {
    Throughput::Bytes(tensor.byte_len() as u64)
}

fn gemm(group: &mut Benchmarks<'_>, scope: &Scope) -> Result<()> {
    let device = scope.device();
    let flops = 2 * (ROWS * COLUMNS * COLUMNS) as u64;
    for Precision { name, dtype, recipe } in precisions(device) {
        let operand = |role| {
            let quantizer = match recipe {
                Some(recipe) => Quantizer::standalone(recipe, role)?,
                None => Quantizer::none(),
            };
            quantizer.quantize(&random(&scope.with_dtype(dtype), &[ROWS, COLUMNS])?)
        };
        let input = operand(Role::Input)?;
        let weight = operand(Role::Weight)?;
        let grad_output = operand(Role::Gradient)?;
        bench(group, &format!("forward/{name}"), device, Throughput::Elements(flops), || ops::matmul(&input, &weight));
        bench(group, &format!("backward/{name}"), device, Throughput::Elements(2 * flops), || {
            ops::matmul_backward(&input, &weight, &grad_output)
        });
    }
    let row = random(scope, &[1, COLUMNS])?;
    let cx = Context::inference(device, None)?;
    for (name, compression) in [
        ("plain", None),
        ("fp8", Some(Compression::fp8())),
        ("int8", Some(Compression::int8())),
        ("int4", Some(Compression::int4())),
        ("q4", Some(Compression::q4())),
    ] {
        let linear = Linear::builder(COLUMNS, 4 * ROWS).build(scope.clone())?;
        if let Some(compression) = compression {
            linear.weight().compress(compression)?;
        }
        bench(group, &format!("one_row/{name}"), device, Throughput::Elements(8 * (ROWS * COLUMNS) as u64), || {
            linear.forward(&cx, &row)
        });
    }
    Ok(())
}

fn casts(group: &mut Benchmarks<'_>, scope: &Scope) -> Result<()> {
    let device = scope.device();
    let x = random(scope, &[ROWS, COLUMNS])?;
    for (name, recipe) in [
        ("current", Recipe::current(Format::E4M3)),
        ("block", Recipe::block(Format::E4M3)),
        ("mxfp8", Recipe::mxfp8(Format::E4M3)),
        ("nvfp4", Recipe::nvfp4()),
        ("mxfp4", Recipe::mxfp4()),
    ] {
        let quantizer = Quantizer::standalone(recipe, Role::Input)?;
        bench(group, name, device, bytes(&x), || quantizer.quantize(&x));
    }
    let codes = fp8::cast(&x, DType::E4M3, 1.0)?;
    let compressed = ops::quantize(&x, Compression::int4())?;
    bench(group, "known_scale", device, bytes(&x), || fp8::cast(&x, DType::E4M3, 1.0));
    bench(group, "dequantize", device, bytes(codes.codes()), || fp8::dequantize(&codes, x.dtype()));
    bench(group, "compress_int4", device, bytes(&x), || ops::quantize(&x, Compression::int4()));
    bench(group, "decompress_int4", device, bytes(&x), || ops::dequantize(&compressed, x.dtype()));
    let searched = ops::quantize(&x, Compression::q4())?;
    bench(group, "compress_q4", device, bytes(&x), || ops::quantize(&x, Compression::q4()));
    bench(group, "decompress_q4", device, bytes(&x), || ops::dequantize(&searched, x.dtype()));
    let linear = Linear::builder(COLUMNS, 1).build(scope.clone())?;
    let cx = Context::inference(device, Recipe::current(Format::E4M3))?;
    let monitored = linear.input_quantizer(&cx.monitored(&Health::default()));
    bench(group, "current_with_health", device, bytes(&x), || monitored.quantize(&x));
    Ok(())
}

fn rowwise(group: &mut Benchmarks<'_>, scope: &Scope) -> Result<()> {
    let device = scope.device();
    let x = random(scope, &[ROWS, COLUMNS])?;
    let cx = Autocast::new(device, None)?.begin().context(Batch::default());
    let heads = x.reshape(&[ROWS, 1, COLUMNS / HEAD_DIM, HEAD_DIM])?;
    for (name, kind) in [("layer_norm", Normalization::Layer), ("rms_norm", Normalization::Rms)] {
        let norm = Norm::builder(COLUMNS).normalization(kind).build(scope.clone())?;
        bench(group, name, device, bytes(&x), || norm.forward(&cx, &x));
        bench(group, &format!("{name}_and_backward"), device, bytes(&x), || {
            let (_, saved) = norm.forward(&cx, &x)?;
            norm.backward(&cx, saved, &x)
        });
    }
    for (name, activation) in
        [("gelu", Activation::Gelu), ("gelu_erf", Activation::GeluErf), ("swiglu", Activation::SwiGlu)]
    {
        let activate = || ops::activation(activation, &x, &Quantizer::none())?.into_dense();
        let output = activate()?;
        bench(group, name, device, bytes(&x), activate);
        bench(group, &format!("{name}_backward"), device, bytes(&x), || {
            ops::activation_backward(activation, &x, &output)
        });
    }
    let dropout = Dropout::new(scope.clone(), 0.1)?;
    bench(group, "dropout", device, bytes(&x), || dropout.forward(&cx, &x));
    bench(group, "rope", device, bytes(&x), || ops::rope(&cx, Rope::new(1e4), &heads));
    bench(group, "add", device, bytes(&x), || ops::add(&x, &x));
    bench(group, "sum", device, bytes(&x), || ops::sum(&x, 0));
    bench(group, "copy", device, bytes(&x), || ops::narrow(&x, 1, 1..COLUMNS));
    bench(group, "transpose", device, bytes(&x), || ops::transpose(&x, 0, 1));
    Ok(())
}

fn attention(group: &mut Benchmarks<'_>, scope: &Scope) -> Result<()> {
    const HEADS: usize = 8;
    let device = scope.device();
    let attention = DotProductAttention::builder(HEADS, HEAD_DIM).build(scope.clone())?;
    let x = random(scope, &[ROWS, 1, HEADS, HEAD_DIM])?;
    let cx = Autocast::new(device, None)?.begin().context(Batch::default());
    let flops = 2 * (ROWS * ROWS * HEADS * HEAD_DIM) as u64;
    let forward = || attention.forward(&cx, [&x; 3], &AttentionInputs::default());
    bench(group, "causal", device, Throughput::Elements(flops), forward);
    bench(group, "causal_and_backward", device, Throughput::Elements(3 * flops), || {
        let (output, saved) = forward()?;
        attention.backward(&cx, saved, &output)
    });
    let capped = DotProductAttention::builder(HEADS, HEAD_DIM).soft_cap(50.0).build(scope.clone())?;
    bench(group, "soft_capped_and_backward", device, Throughput::Elements(3 * flops), || {
        let (output, saved) = capped.forward(&cx, [&x; 3], &AttentionInputs::default())?;
        capped.backward(&cx, saved, &output)
    });

    let cx = Context::inference(device, None)?;
    let prompt = x.reshape(&[ROWS, HEADS, HEAD_DIM])?;
    let token = random(scope, &[1, HEADS, HEAD_DIM])?;
    for (suffix, is_fp8) in [("", false), ("_fp8_cache", true)] {
        let mut cache = KvCache::new(ROWS + 1)?.with_fp8(is_fp8);
        cache.add(0)?;
        let mut append = |cached_length, new: &Tensor| {
            cache.truncate(0, cached_length)?;
            cache.extend(&cx, &[(0, new.shape()[0])], |cx, inputs| attention.forward(cx, [new; 3], inputs))
        };
        append(0, &prompt)?;
        bench(group, &format!("prefill{suffix}"), device, Throughput::Elements(flops), || append(0, &prompt));
        let bytes = Throughput::Bytes(2 * x.byte_len() as u64);
        bench(group, &format!("decode{suffix}"), device, bytes, || append(ROWS, &token));
    }
    Ok(())
}

fn training(group: &mut Benchmarks<'_>, scope: &Scope) -> Result<()> {
    let device = scope.device();
    let x = random(scope, &[ROWS, COLUMNS])?;
    let loss = CrossEntropy::new();
    let ids = Tensor::from_slice(device, &[ROWS], &(0..ROWS as i32).rev().collect::<Vec<_>>())?;
    let cx = Autocast::new(device, None)?.begin().context(Batch::default());
    bench(group, "normal", device, bytes(&x), || random(&Scope::new(device, 0).with_dtype(x.dtype()), x.shape()));
    bench(group, "embedding", device, bytes(&x), || ops::gather_rows(&x, &ids));
    bench(group, "embedding_backward", device, bytes(&x), || ops::gather_rows_backward(&x, &ids, ROWS));
    bench(group, "cross_entropy_and_backward", device, bytes(&x), || {
        let (outputs, saved) = loss.forward(&cx, &x, &ids)?;
        loss.backward(&cx, saved, &outputs.loss, None)
    });
    let weight = scope.parameter("weight", x.shape(), Init::default(), Placement::default())?;
    weight.set_gradient(&x)?;
    let mut optimizer = AdamW::new([ParameterGroup::new(&weight)])?;
    bench(group, "adamw", device, bytes(&x), || optimizer.update(1e-3));
    for (name, moment_type) in [("adamw_bf16_moments", MomentType::BF16), ("adamw_fp8_moments", MomentType::Fp8)] {
        let mut optimizer = AdamW::new([ParameterGroup::new(&weight)])?.moment_type(moment_type);
        bench(group, name, device, bytes(&x), || optimizer.update(1e-3));
    }
    // GEMMs this small leave the scales' update as most of a step.
    let linears = (0..32).map(|_| Linear::builder(1, 1).build(scope.clone())).collect::<Result<Vec<_>>>()?;
    let one = random(scope, &[1, 1])?;
    let autocast = Autocast::new(device, Recipe::delayed(Format::Hybrid))?;
    bench(group, "scales", device, Throughput::Elements(64), || {
        autocast.step(&linears, |cx| linears.iter().try_for_each(|linear| linear.forward(cx, &one).map(drop)))
    });
    Ok(())
}
