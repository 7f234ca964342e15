//! Runs an FP8 linear on candle's CUDA tensors, forward and backward.

use candle_core::{Result, Var};
use ottava::interop::candle_0_11::Bridge;
use ottava::prelude::*;

fn main() -> Result<()> {
    let [output, grad_input, grad_weight] = forward_and_backward()?;
    println!("output {output:?}\ngradient of the input {grad_input:?}\ngradient of the weight {grad_weight:?}");
    Ok(())
}

/// The output, the gradient of the input and that of the weight.
fn forward_and_backward() -> Result<[Vec<f32>; 3]> {
    let device = Device::cuda(0)?;
    let gpu = candle_core::Device::new_cuda_with_stream(0)?;
    let linear = Linear::builder(2, 1).bias(false).init(Init::Constant(3.0)).build(Scope::new(&device, 0))?;
    let bridge = Bridge::new(&linear, &gpu)?;
    let input = Var::new(&[[1f32, 2.0], [4.0, 8.0]], &gpu)?;

    let step = Autocast::new(&device, Recipe::mxfp8(Format::E4M3))?.begin();
    let output = bridge.forward(&step.context(Batch::default()), &linear, &input)?;
    let gradients = output.backward()?;
    step.finish(&linear)?;

    let gradient_of = |var: &Var| gradients.get(var).expect("it leads to the output").flatten_all()?.to_vec1();
    Ok([output.flatten_all()?.to_vec1()?, gradient_of(&input)?, gradient_of(&bridge.vars()[0])?])
}

#[test]
fn both_passes_are_right() -> Result<()> {
    assert_eq!(forward_and_backward()?, [vec![9.0, 36.0], vec![3.0; 4], vec![5.0, 10.0]]);
    Ok(())
}

#[test]
fn memory_passes_both_ways_without_a_copy() -> Result<()> {
    use ottava::interop::candle_0_11::{from_candle, to_candle};

    let device = Device::cuda(0)?;
    let gpu = candle_core::Device::new_cuda_with_stream(0)?;
    let stream = ottava::ForeignStream::from_cudarc_0_19(&gpu.as_cuda_device()?.cuda_stream())?;
    let address = |tensor: &Tensor| tensor.lend(&stream).map(|loan| loan.address());
    let tensor = Tensor::from_slice(&device, &[2, 2], &[1f32, 2.0, 3.0, 4.0])?;
    let original_address = address(&tensor)?;

    let copied = to_candle(tensor.clone(), &gpu)?;
    assert_ne!(address(&from_candle(&copied, &device)?)?, original_address);
    let moved = to_candle(tensor, &gpu)?;
    let second_row = from_candle(&moved.narrow(0, 1, 1)?, &device)?;
    assert_eq!(moved.to_vec2::<f32>()?, copied.to_vec2::<f32>()?);
    drop(moved);
    assert_eq!((address(&second_row)?, second_row.to_f32()?), (original_address + 8, vec![3.0, 4.0]));
    assert!(from_candle(&copied, &Device::cpu()?).unwrap_err().to_string().contains("use the same"));
    Ok(())
}
