//! A layer on another library's stream, with its allocator. The interpreter fails if two streams race for any memory.
#![allow(unsafe_code)]

use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaStream, DevicePtr};
use ottava::{Allocator, ForeignBuffer, ForeignStream};

use super::{ONE_GPU, on_gpu};
use crate::common::*;
use crate::other_frameworks::{external_pass, layer_in, lend_copies, own_pass};

struct StreamAllocator {
    stream: Arc<CudaStream>,
    foreign: ForeignStream,
}

// SAFETY: each buffer is a new slice, which only its owner holds.
unsafe impl Allocator for StreamAllocator {
    fn allocate(&self, bytes: usize) -> Result<ForeignBuffer> {
        // The write races with any kernel that is not ordered after it.
        let slice = self.stream.alloc_zeros::<u8>(bytes).unwrap();
        let (address, _) = slice.device_ptr(&self.stream);
        // SAFETY: the slice has that size, on the stream's GPU.
        unsafe { ForeignBuffer::new(&self.foreign, address, bytes, slice) }
    }
}

#[test]
fn a_layer_runs_on_a_callers_stream_and_memory() {
    on_gpu(ONE_GPU, |gpu| {
        let stream = CudaContext::new(0).unwrap().new_stream().unwrap();
        // SAFETY: the stream is of the primary context, and is its own owner.
        let foreign = unsafe { ForeignStream::new(gpu, stream.cu_stream().cast(), Arc::clone(&stream)) }?;
        let device = gpu.with_allocator(StreamAllocator { stream, foreign: foreign.clone() });

        for recipe in [None, Some(delayed()), Some(Recipe::mxfp8(Format::Hybrid))] {
            let owner = layer_in(Scope::new(gpu, 0));
            let borrower = layer_in(Scope::new(&device, 0).without_values());
            // Our own stream writes this, and reads the results.
            let input = scaled(&random(gpu, &[5, 1, 32], 1), 2.0);
            let work = || {
                lend_copies(&owner, &borrower)?;
                external_pass(&borrower, recipe, &input.to_device(&device)?, true, || Ok(()))
            };
            // SAFETY: the test has its process to itself.
            let found = unsafe { foreign.run(work) }??;
            assert!(found.iter().all(|tensor| tensor.foreign_owner::<cudarc::driver::CudaSlice<u8>>().is_some()));
            assert_identical(&found, &own_pass(&owner, recipe, &input)?);
        }
        Ok(())
    });
}

#[test]
fn host_memory_is_refused_on_a_gpu() {
    on_gpu(ONE_GPU, |gpu| {
        static VALUES: [f32; 2] = [1.0, 2.0];
        // SAFETY: a static lives for ever, and never changes.
        let buffer = unsafe { ForeignBuffer::on_host(VALUES.as_ptr().cast(), 8, ()) };
        assert_refused(Tensor::from_foreign(gpu, &[2], DType::F32, buffer), &["on the host", "cuda:0"]);
        Ok(())
    });
}
