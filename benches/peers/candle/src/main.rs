//! Prints the median milliseconds that candle takes for one piece of work in float32 on the CPU.

use std::time::Instant;

use candle_core::{D, DType, Device, Result, Tensor, Var, bail};
use candle_nn::{Linear, Module, VarBuilder, VarMap, layer_norm, linear, ops};

const USAGE: &str = "usage: candle-peer layer STEPS BATCH LENGTH HIDDEN INNER HEADS
       candle-peer attention STEPS LENGTH HEADS CHANNELS
       candle-peer gemm STEPS SIZE";

type Work = Box<dyn Fn() -> Result<()>>;

fn random(shape: &[usize]) -> Result<Tensor> {
    Tensor::randn(0f32, 1.0, shape, &Device::Cpu)
}

fn causal_mask(length: usize) -> Result<Tensor> {
    Tensor::tril2(length, DType::F32, &Device::Cpu)?.log()
}

/// candle's fused softmax, norm and attention have no backward pass, so training takes the composed ones.
fn attend([query, key, value]: [&Tensor; 3], mask: &Tensor) -> Result<Tensor> {
    let scores = (query / (query.dim(D::Minus1)? as f64).sqrt())?.matmul(&key.t()?)?;
    ops::softmax(&scores.broadcast_add(mask)?, D::Minus1)?.matmul(value)
}

fn differentiate(output: &Tensor, gradient: &Tensor) -> Result<()> {
    (output * gradient)?.sum_all()?.backward().map(drop)
}

fn layer([batch, length, hidden, inner, heads]: [usize; 5]) -> Result<Work> {
    let variables = VarMap::new();
    let at = VarBuilder::from_varmap(&variables, DType::F32, &Device::Cpu);
    let norms = [layer_norm(hidden, 1e-5, at.pp("first"))?, layer_norm(hidden, 1e-5, at.pp("second"))?];
    let qkv = linear(hidden, 3 * hidden, at.pp("qkv"))?;
    let proj = linear(hidden, hidden, at.pp("proj"))?;
    let mlp: [Linear; 2] = [linear(hidden, inner, at.pp("fc1"))?, linear(inner, hidden, at.pp("fc2"))?];
    let tokens = [batch * length, hidden];
    let input = Var::from_tensor(&random(&tokens)?)?;
    let gradient = random(&tokens)?;
    let mask = causal_mask(length)?;
    let norm = move |index: usize, x: &Tensor| {
        ops::layer_norm_slow(x, norms[index].weight(), norms[index].bias().expect("it is affine"), 1e-5)
    };
    Ok(Box::new(move || {
        let fused = qkv.forward(&norm(0, &input)?)?.reshape((batch, length, 3 * heads, ()))?.transpose(1, 2)?;
        let part = |index| fused.narrow(1, index * heads, heads)?.contiguous();
        let context = attend([&part(0)?, &part(1)?, &part(2)?], &mask)?.transpose(1, 2)?.reshape(&tokens)?;
        let x = (input.as_tensor() + proj.forward(&context)?)?;
        differentiate(&(&x + mlp[1].forward(&mlp[0].forward(&norm(1, &x)?)?.gelu()?)?)?, &gradient)
    }))
}

fn attention([length, heads, channels]: [usize; 3]) -> Result<Work> {
    let draw = || Var::from_tensor(&random(&[heads, length, channels])?);
    let query = draw()?;
    let key = draw()?;
    let value = draw()?;
    let gradient = draw()?.detach();
    let mask = causal_mask(length)?;
    Ok(Box::new(move || differentiate(&attend([&query, &key, &value], &mask)?, &gradient)))
}

fn gemm(size: usize) -> Result<Work> {
    let input = random(&[size, size])?;
    let weight = random(&[size, size])?;
    Ok(Box::new(move || input.matmul(&weight.t()?).map(drop)))
}

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let Some((name, numbers)) = arguments.split_first() else { bail!("{USAGE}") };
    let numbers = numbers.iter().map(|number| number.parse()).collect::<std::result::Result<Vec<usize>, _>>()?;
    let (steps, work) = match (name.as_str(), &numbers[..]) {
        ("layer", &[steps @ (1..), batch, length, hidden, inner, heads]) => {
            (steps, layer([batch, length, hidden, inner, heads])?)
        }
        ("attention", &[steps @ (1..), length, heads, channels]) => (steps, attention([length, heads, channels])?),
        ("gemm", &[steps @ (1..), size]) => (steps, gemm(size)?),
        _ => bail!("{USAGE}"),
    };
    let time = |_| {
        let start = Instant::now();
        work().map(|()| 1e3 * start.elapsed().as_secs_f64())
    };
    work()?;
    let mut times = (0..steps).map(time).collect::<Result<Vec<_>>>()?;
    times.sort_by(f64::total_cmp);
    println!("{}", times[steps / 2]);
    Ok(())
}
