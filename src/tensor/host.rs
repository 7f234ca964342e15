//! Moving elements between tensors and the host.

use std::sync::Arc;

use bytemuck::Pod;
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::{DType, Element, Shape, Tensor, Window};
use crate::device::Device;
use crate::error::{Result, ensure, error};

impl Tensor {
    /// A tensor of zeros.
    pub fn zeros(device: &Device, shape: &[usize], dtype: DType) -> Result<Self> {
        let mut tensor = Self::empty(device, shape, dtype)?;
        tensor.host_mut::<u8>()?.fill(0);
        Ok(tensor)
    }

    /// A floating-point tensor that holds `value` everywhere.
    pub fn full(device: &Device, shape: &[usize], dtype: DType, value: f32) -> Result<Self> {
        let element = Self::from_f32(device, &[], dtype, &[value])?;
        let mut tensor = Self::empty(device, shape, dtype)?;
        tensor.host_mut::<u8>()?.chunks_exact_mut(dtype.size()).for_each(|to| to.copy_from_slice(element.host()));
        Ok(tensor)
    }

    /// Copies `values`, in row-major order.
    pub fn from_slice<T: Element>(device: &Device, shape: &[usize], values: &[T]) -> Result<Self> {
        check_count(shape, values.len())?;
        Self::from_bytes(device, shape, T::DTYPE, bytemuck::cast_slice(values))
    }

    /// Copies `values`, rounded to the floating-point type `dtype`.
    pub fn from_f32(device: &Device, shape: &[usize], dtype: DType, values: &[f32]) -> Result<Self> {
        check_count(shape, values.len())?;
        let mut tensor = Self::empty(device, shape, dtype)?;
        match dtype {
            DType::F32 => tensor.host_mut::<f32>()?.copy_from_slice(values),
            DType::BF16 => tensor.host_mut::<bf16>()?.convert_from_f32_slice(values),
            DType::F16 => tensor.host_mut::<f16>()?.convert_from_f32_slice(values),
            _ => {
                return Err(error!(DType, "tensor", "cannot round to dtype {dtype}; use float32, bfloat16 or float16"));
            }
        }
        Ok(tensor)
    }

    /// Copies the elements' bytes, in this machine's byte order.
    pub fn from_bytes(device: &Device, shape: &[usize], dtype: DType, bytes: &[u8]) -> Result<Self> {
        let (needed, given) = (Shape::new(shape)?.elements() * dtype.size(), bytes.len());
        ensure!(needed == given, Shape, "tensor", "shape {shape:?} of {dtype} takes {needed} bytes, not {given}");
        let mut tensor = Self::empty(device, shape, dtype)?;
        tensor.host_mut()?.copy_from_slice(bytes);
        Ok(tensor)
    }

    /// The elements, which must have the type `T`.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        ensure!(self.dtype == T::DTYPE, DType, "to_vec", "the tensor has dtype {}, not {}", self.dtype, T::DTYPE);
        collect(self.host::<u8>().chunks_exact(size_of::<T>()).map(T::from_bytes))
    }

    /// The elements of a floating-point tensor, widened.
    pub fn to_f32(&self) -> Result<Vec<f32>> {
        self.check_float("to_f32", "the tensor", &self.device)?;
        match self.dtype {
            DType::BF16 => collect(self.host::<bf16>().iter().map(|value| value.to_f32())),
            DType::F16 => collect(self.host::<f16>().iter().map(|value| value.to_f32())),
            _ => self.to_vec(),
        }
    }

    /// The value of a floating-point tensor with one element.
    pub fn to_scalar(&self) -> Result<f32> {
        ensure!(self.shape.elements() == 1, Shape, "to_scalar", "the shape {} is not one element", self.shape);
        Ok(self.to_f32()?[0])
    }

    /// The elements' bytes, in this machine's byte order.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        collect(self.host().iter().copied())
    }

    /// The memory of a CPU tensor.
    pub(crate) fn host<T: Pod>(&self) -> &[T] {
        bytemuck::cast_slice(&self.buffer.host()[self.offset..][..self.byte_len()])
    }

    /// The memory of a CPU tensor, which is copied first if another tensor shares it.
    pub(crate) fn host_mut<T: Pod>(&mut self) -> Result<&mut [T]> {
        self.make_unique()?;
        let length = self.byte_len();
        let buffer = Arc::get_mut(&mut self.buffer).expect("the buffer was just made unique");
        Ok(bytemuck::cast_slice_mut(&mut buffer.host_mut()[self.offset..][..length]))
    }

    /// Copies the memory if it is shared, so that writing to it can no longer fail.
    pub(crate) fn make_unique(&mut self) -> Result<()> {
        if Arc::get_mut(&mut self.buffer).is_none() {
            *self = Self::from_bytes(&self.device, &self.shape, self.dtype, self.host())?;
        }
        Ok(())
    }
}

impl<'a> Window<'a> {
    pub fn host_bytes(self) -> Result<&'a mut [u8]> {
        let size = self.tensor.dtype.size();
        Ok(&mut self.tensor.host_mut()?[self.elements.start * size..self.elements.end * size])
    }
}

fn check_count(shape: &[usize], given: usize) -> Result<()> {
    let needed = Shape::new(shape)?.elements();
    ensure!(needed == given, Shape, "tensor", "shape {shape:?} takes {needed} values, not {given}");
    Ok(())
}

fn collect<T>(values: impl ExactSizeIterator<Item = T>) -> Result<Vec<T>> {
    let (mut all, count) = (Vec::new(), values.len());
    all.try_reserve_exact(count).map_err(|_| error!(Memory, "read", "out of memory: no room for {count} values"))?;
    all.extend(values);
    Ok(all)
}
