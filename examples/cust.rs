//! Runs an FP8 linear on a buffer of the `cust` crate, and reads the result on its stream. The GPU copies neither.
#![allow(unsafe_code)]

use std::error::Error;
use std::sync::Arc;

use cust::memory::{AsyncCopyDestination, DeviceBuffer, DevicePointer, DeviceSlice};
use cust::stream::{Stream, StreamFlags};
use ottava::prelude::*;
use ottava::{ForeignBuffer, ForeignStream};

fn main() -> Result<(), Box<dyn Error>> {
    println!("{:?}", row_sums(&Device::cuda(0)?, &[1.0, 2.0, 4.0, 7.0, 14.0, 28.0])?);
    Ok(())
}

/// The sum of each row of three `values`, from a linear whose weights are all one.
fn row_sums(device: &Device, values: &[f32]) -> Result<Vec<f32>, Box<dyn Error>> {
    let _context = cust::quick_init()?;
    let stream = Arc::new(Stream::new(StreamFlags::NON_BLOCKING, None)?);
    let buffer = Arc::new(DeviceBuffer::from_slice(values)?);
    let rows = values.len() / 3;
    // That copy went down the default stream, which a non-blocking one does not wait for.
    cust::context::CurrentContext::synchronize()?;

    let foreign_stream = ForeignStream::from_cust_0_3(device, &stream)?;
    // SAFETY: nothing writes the buffer from here on.
    let foreign_buffer = unsafe { ForeignBuffer::from_cust_0_3(&foreign_stream, &buffer) }?;
    let input = Tensor::from_foreign(device, &[rows, 3], DType::F32, foreign_buffer)?;
    let linear = Linear::builder(3, 1).init(Init::Constant(1.0)).build(Scope::new(device, 0))?;
    let (output, _) = linear.forward(&Context::inference(device, Recipe::current(Format::E4M3))?, &input)?;

    let loan = output.lend(&foreign_stream)?;
    let mut sums = vec![0.0; rows];
    // SAFETY: the loan keeps that many floats there, and the stream is waited for before `sums` is used.
    unsafe {
        DeviceSlice::from_raw_parts(DevicePointer::<f32>::from_raw(loan.address()), rows)
            .async_copy_to(&mut sums[..], &stream)?;
    }
    stream.synchronize()?;
    Ok(sums)
}

#[test]
fn it_sums_the_rows_and_refuses_another_gpu() -> Result<(), Box<dyn Error>> {
    let sums = row_sums(&Device::cuda(0)?, &[1.0, 2.0, 4.0, 7.0, 14.0, 28.0])?;
    assert!((sums[0] - 7.0).abs() < 1e-4 && (sums[1] - 49.0).abs() < 1e-4, "{sums:?}");
    let refusal = row_sums(&Device::cuda(1)?, &[0.0; 3]).unwrap_err().to_string();
    assert!(refusal.contains("not in the primary context of cuda:1"), "{refusal}");
    Ok(())
}
