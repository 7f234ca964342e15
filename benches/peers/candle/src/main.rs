//! Prints the median milliseconds that candle takes for one piece of work in float32 on the CPU.

use std::time::Instant;

use candle_core::{D, DType, Device, Result, Tensor, Var, bail};
use candle_nn::{Module, VarBuilder, VarMap, layer_norm, linear, ops};

const USAGE: &str = "usage: candle-peer layer STEPS BATCH LENGTH HIDDEN INNER HEADS
       candle-peer attention STEPS LENGTH HEADS CHANNELS
       candle-peer gemm STEPS SIZE";

/// One timed step.
type Step = Box<dyn Fn() -> Result<()>>;

fn random(shape: &[usize]) -> Result<Tensor> {
    Tensor::randn(0f32, 1.0, shape, &Device::Cpu)
}

fn causal_mask(length: usize) -> Result<Tensor> {
    Tensor::tril2(length, DType::F32, &Device::Cpu)?.log()
}

/// candle's fused softmax, norm and attention have no backward pass, so training takes the composed ones.
fn attend(query: &Tensor, key: &Tensor, value: &Tensor, mask: &Tensor) -> Result<Tensor> {
    let scores = (query / (query.dim(D::Minus1)? as f64).sqrt())?.matmul(&key.t()?)?;
    ops::softmax(&scores.broadcast_add(mask)?, D::Minus1)?.matmul(value)
}

fn backward(output: &Tensor, grad_output: &Tensor) -> Result<()> {
    (output * grad_output)?.sum_all()?.backward().map(drop)
}

fn layer(batch: usize, length: usize, hidden: usize, ffn_hidden: usize, heads: usize) -> Result<Step> {
    let variables = VarMap::new();
    let builder = VarBuilder::from_varmap(&variables, DType::F32, &Device::Cpu);
    let norms = [layer_norm(hidden, 1e-5, builder.pp("first"))?, layer_norm(hidden, 1e-5, builder.pp("second"))?];
    let qkv = linear(hidden, 3 * hidden, builder.pp("qkv"))?;
    let proj = linear(hidden, hidden, builder.pp("proj"))?;
    let fc1 = linear(hidden, ffn_hidden, builder.pp("fc1"))?;
    let fc2 = linear(ffn_hidden, hidden, builder.pp("fc2"))?;
    let tokens = [batch * length, hidden];
    let input = Var::from_tensor(&random(&tokens)?)?;
    let grad_output = random(&tokens)?;
    let mask = causal_mask(length)?;
    let norm = move |index: usize, x: &Tensor| {
        ops::layer_norm_slow(x, norms[index].weight(), norms[index].bias().expect("it is affine"), 1e-5)
    };
    Ok(Box::new(move || {
        let fused = qkv.forward(&norm(0, &input)?)?.reshape((batch, length, 3 * heads, ()))?.transpose(1, 2)?;
        let part = |index| fused.narrow(1, index * heads, heads)?.contiguous();
        let context = attend(&part(0)?, &part(1)?, &part(2)?, &mask)?.transpose(1, 2)?.reshape(&tokens)?;
        let x = (input.as_tensor() + proj.forward(&context)?)?;
        let mlp_output = fc2.forward(&fc1.forward(&norm(1, &x)?)?.gelu()?)?;
        backward(&(&x + mlp_output)?, &grad_output)
    }))
}

fn attention(length: usize, heads: usize, head_dim: usize) -> Result<Step> {
    let random_var = || Var::from_tensor(&random(&[heads, length, head_dim])?);
    let query = random_var()?;
    let key = random_var()?;
    let value = random_var()?;
    let grad_output = random_var()?.detach();
    let mask = causal_mask(length)?;
    Ok(Box::new(move || backward(&attend(&query, &key, &value, &mask)?, &grad_output)))
}

fn gemm(size: usize) -> Result<Step> {
    let input = random(&[size, size])?;
    let weight = random(&[size, size])?;
    Ok(Box::new(move || input.matmul(&weight.t()?).map(drop)))
}

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let Some((name, numbers)) = arguments.split_first() else { bail!("{USAGE}") };
    let numbers = numbers.iter().map(|number| number.parse()).collect::<std::result::Result<Vec<usize>, _>>()?;
    let (steps, step) = match (name.as_str(), &numbers[..]) {
        ("layer", &[steps @ (1..), batch, length, hidden, ffn_hidden, heads]) => {
            (steps, layer(batch, length, hidden, ffn_hidden, heads)?)
        }
        ("attention", &[steps @ (1..), length, heads, head_dim]) => (steps, attention(length, heads, head_dim)?),
        ("gemm", &[steps @ (1..), size]) => (steps, gemm(size)?),
        _ => bail!("{USAGE}"),
    };
    let time = |_| {
        let start = Instant::now();
        step().map(|()| 1e3 * start.elapsed().as_secs_f64())
    };
    step()?;
    let mut times = (0..steps).map(time).collect::<Result<Vec<_>>>()?;
    times.sort_by(f64::total_cmp);
    println!("{}", times[steps / 2]);
    Ok(())
}
