//! Matrices that stay in their files, and are read again for each use.
//!
//! A model of them needs the memory of only one matrix. So its uncompressed weights can run a few tokens on a machine
//! that holds them only compressed. It serves for inference alone, and never reaches a user.

use std::sync::Arc;

use super::{InitialValue, Value};
use crate::device::Device;
use crate::error::Result;
use crate::tensor::{DType, Shape};
use crate::train::{Placement, WeightSource};

/// This rank's shard of a matrix, or of several that are concatenated by rows.
#[derive(Clone)]
pub(super) struct Streamed {
    pub shape: Shape,
    read: Arc<dyn Fn() -> Result<Value> + Send + Sync>,
}

impl Streamed {
    /// Concatenates the rows of `parts`, whenever it is read.
    pub fn concatenate(device: &Device, parts: Vec<Value>, dtype: DType) -> Result<Self> {
        let shape = parts[0].shape().with(0, parts.iter().map(|part| part.shape()[0]).sum())?;
        let device = device.clone();
        let read = move || {
            let parts = parts.iter().cloned().map(Value::in_memory).collect::<Result<_>>()?;
            Value::concatenate(&device, parts, dtype)
        };
        Ok(Self { shape, read: Arc::new(read) })
    }

    pub fn read(&self) -> Result<Value> {
        (self.read)()
    }
}

impl InitialValue {
    /// A matrix that `source` is asked for each time that a pass reads it.
    pub(in crate::train) fn streamed(
        source: &Arc<dyn WeightSource>,
        path: &str,
        global_shape: Shape,
        placement: &Placement,
        dtype: DType,
    ) -> Result<Self> {
        let shape = placement.local_shape(&global_shape)?;
        let source = Arc::clone(source);
        let path = path.to_owned();
        let placement = placement.clone();
        let read = move || Ok(source.read(&path, &global_shape, &placement, dtype)?.0);
        Ok(Self(Value::Streamed(Streamed { shape, read: Arc::new(read) })))
    }
}
