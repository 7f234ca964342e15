//! Memory and streams of the `cudarc` crate.
#![allow(unsafe_code)]

use std::sync::{Arc, Mutex};

use cudarc::driver::{CudaContext, result};
use ottava::{ForeignBuffer, ForeignStream};

use super::{ONE_GPU, interpreter_log_of, on_gpu};
use crate::common::*;

#[test]
fn a_callers_memory_goes_in_and_out_without_a_copy() {
    on_gpu(ONE_GPU, |gpu| {
        let stream = CudaContext::new(0).unwrap().new_stream().unwrap();
        let cudarc_slice = Arc::new(stream.clone_htod(&[1.0f32, 2.0, 3.0, 4.0]).unwrap());
        let foreign = ForeignStream::from_cudarc_0_19(&stream)?;
        let wrap = |shape: &[usize]| {
            Tensor::from_foreign(gpu, shape, DType::F32, ForeignBuffer::from_cudarc_0_19(&cudarc_slice)?)
        };
        assert_refused(wrap(&[5]), &["20 bytes, not 16"]);
        assert_refused(full(&cpu(), &[1], 0.0).lend(&foreign), &["cuda:0", "cpu:0"]);

        let before = gpu.memory().in_use;
        let x = wrap(&[2, 2])?;
        assert_eq!(gpu.memory().in_use, before);
        assert_eq!(Arc::strong_count(&cudarc_slice), 2);
        let loan = ops::add(&x, &x)?.lend(&foreign)?;
        let mut sums = [0.0f32; 4];
        // SAFETY: the loan keeps four floats there, and the stream is waited for before they are used.
        unsafe { result::memcpy_dtoh_async(&mut sums, loan.address(), stream.cu_stream()) }.unwrap();
        stream.synchronize().unwrap();
        assert_eq!(sums, [2.0, 4.0, 6.0, 8.0]);

        // An update writes the parameter's copy, never the caller's memory.
        let linear = linear(gpu, 2, 2);
        linear.weight().set_value(&x)?;
        linear.weight().set_gradient(&x)?;
        drop(x);
        assert_eq!(Arc::strong_count(&cudarc_slice), 1);
        AdamW::new([ParameterGroup::new(&linear).weight_decay(0.0)])?.step(0.5)?;
        assert_close(&linear.weight().value()?, &tensor(gpu, &[2, 2], &[0.5, 1.5, 2.5, 3.5]), 1e-5);
        assert_eq!(stream.clone_dtoh(&*cudarc_slice).unwrap(), [1.0, 2.0, 3.0, 4.0]);
        Ok(())
    });
}

#[test]
fn a_graph_keeps_the_callers_memory_that_it_reads() {
    on_gpu(ONE_GPU, |gpu| {
        let cudarc_slice =
            Arc::new(CudaContext::new(0).unwrap().new_stream().unwrap().clone_htod(&[1.0f32, 2.0]).unwrap());
        let shared_tensor =
            Mutex::new(Tensor::from_foreign(gpu, &[2], DType::F32, ForeignBuffer::from_cudarc_0_19(&cudarc_slice)?)?);
        let work = |_: &Context, inputs: &[Tensor]| Ok(vec![ops::add(&inputs[0], &shared_tensor.lock().unwrap())?]);
        let mut graph = Graph::inference(&Context::inference(gpu, None)?, None::<Linear>, work);
        while graph.replays() == 0 {
            graph.run(&[full(gpu, &[2], 0.0)])?;
        }
        *shared_tensor.lock().unwrap() = full(gpu, &[2], 0.0);
        assert_eq!(Arc::strong_count(&cudarc_slice), 2);
        drop(graph);
        assert_eq!(Arc::strong_count(&cudarc_slice), 1);
        Ok(())
    });
}

#[test]
fn a_loan_to_a_threads_own_stream_that_ends_on_another_waits_for_the_gpu() {
    let work = |gpu: &Device| {
        // SAFETY: this is `CU_STREAM_PER_THREAD`, which needs no owner.
        let stream = unsafe { ForeignStream::new(gpu, std::ptr::without_provenance_mut(2), ()) }?;
        let tensor = full(gpu, &[2], 0.0);
        let here = tensor.lend(&stream)?;
        let elsewhere = tensor.lend(&stream)?;
        drop(here);
        std::thread::spawn(move || drop(elsewhere)).join().unwrap();
        // Freeing it would wait too.
        std::mem::forget((tensor, gpu.clone()));
        Ok(())
    };
    let Some(log) = interpreter_log_of("sm_89", &[], work) else { return };
    assert_eq!(log.matches("synchronize").count(), 1, "{log}");
}
