//! Memory and streams of the `cudarc` crate.
#![allow(unsafe_code)]

use std::sync::Arc;

use cudarc::driver::{CudaContext, result};
use ottava::{ForeignBuffer, ForeignStream};

use super::{ONE_CARD, on_gpu};
use crate::common::*;

#[test]
fn a_callers_memory_goes_in_and_out_without_a_copy() {
    on_gpu(ONE_CARD, |gpu| {
        let stream = CudaContext::new(0).unwrap().new_stream().unwrap();
        let (theirs, foreign) =
            (Arc::new(stream.clone_htod(&[1.0f32, 2.0, 3.0, 4.0]).unwrap()), ForeignStream::from_cudarc_0_19(&stream)?);
        let wrap =
            |shape: &[usize]| Tensor::from_foreign(gpu, shape, DType::F32, ForeignBuffer::from_cudarc_0_19(&theirs)?);
        assert_refused(wrap(&[5]), &["20 bytes, not 16"]);
        assert_refused(full(&cpu(), &[1], 0.0).lend(&foreign), &["cuda:0", "cpu:0"]);

        let before = gpu.memory().in_use;
        let x = wrap(&[2, 2])?;
        assert_eq!((gpu.memory().in_use, Arc::strong_count(&theirs)), (before, 2));
        let (loan, mut sums) = (ops::add(&x, &x)?.lend(&foreign)?, [0.0f32; 4]);
        // SAFETY: the loan keeps four floats there, and the stream is waited for before they are used.
        unsafe { result::memcpy_dtoh_async(&mut sums, loan.address(), stream.cu_stream()) }.unwrap();
        stream.synchronize().unwrap();
        assert_eq!(sums, [2.0, 4.0, 6.0, 8.0]);

        // An update writes the parameter's copy, never the caller's memory.
        let linear = linear(gpu, 2, 2);
        linear.weight().set_value(&x)?;
        linear.weight().set_gradient(&x)?;
        drop(x);
        assert_eq!(Arc::strong_count(&theirs), 1);
        AdamW::new([ParameterGroup::new(&linear).weight_decay(0.0)])?.step(0.5)?;
        assert_close(&linear.weight().value()?, &tensor(gpu, &[2, 2], &[0.5, 1.5, 2.5, 3.5]), 1e-5);
        assert_eq!(stream.clone_dtoh(&*theirs).unwrap(), [1.0, 2.0, 3.0, 4.0]);
        Ok(())
    });
}
