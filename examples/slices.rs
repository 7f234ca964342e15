//! Moves slices of the `half` and `float8` crates in and out of tensors.

use float8::F8E4M3;
use half::bf16;
use ottava::prelude::*;
use ottava::{ScaleLayout, ScaledCodes, fp8};

fn main() -> ottava::Result<()> {
    let (codes, values) = through_fp8(&[0.5, 1.1, -1000.0].map(bf16::from_f32))?;
    println!("the bytes {:02x?} stand for {values:?}", bytemuck::cast_slice::<_, u8>(&codes));
    Ok(())
}

/// Casts `values` to E4M3 with a scale of one, and returns the codes and what they stand for.
fn through_fp8(values: &[bf16]) -> ottava::Result<(Vec<F8E4M3>, Vec<bf16>)> {
    let device = Device::auto()?;
    let cast = fp8::cast(&Tensor::from_slice(&device, &[values.len()], values)?, DType::E4M3, 1.0)?;
    let codes: Vec<F8E4M3> = cast.codes().to_vec()?;

    let codes_tensor = Tensor::from_slice(&device, &[codes.len()], &codes)?;
    let scaled = ScaledCodes::new(codes_tensor, cast.scales().clone(), ScaleLayout::PerTensor)?;
    Ok((codes, fp8::dequantize(&scaled, DType::BF16)?.to_vec()?))
}

#[test]
fn values_round_and_saturate() -> ottava::Result<()> {
    let (codes, values) = through_fp8(&[0.5, 1.1, -1000.0].map(bf16::from_f32))?;
    assert_eq!(bytemuck::cast_slice::<_, u8>(&codes), [0x30, 0x39, 0xfe]);
    assert_eq!(values, [0.5, 1.125, -448.0].map(bf16::from_f32));
    Ok(())
}
