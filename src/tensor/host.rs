//! Moving elements between tensors, devices and the host.

use std::borrow::Cow;
use std::sync::Arc;

use bytemuck::{Pod, cast_slice_mut};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::{DType, Element, Shape, SliceMut, Tensor};
use crate::device::{Backend, Cuda, Device, ZeroedWord};
use crate::error::{Result, ensure, error};

impl Tensor {
    /// A tensor of zeros.
    pub fn zeros(device: &Device, shape: &[usize], dtype: DType) -> Result<Self> {
        let mut tensor = Self::empty(device, shape, dtype)?;
        match device.backend() {
            Backend::Cpu(_) => tensor.host_mut::<u8>()?.fill(0),
            Backend::Cuda(cuda) => cuda.gpu.clear(tensor.address(), tensor.byte_len())?,
        }
        Ok(tensor)
    }

    /// An f32 zero for a GPU kernel to update, such as an amax. Many share one buffer, so that one memset clears them
    /// all.
    pub(crate) fn zero_scalar(cuda: Cuda<'_>) -> Result<Self> {
        let ZeroedWord { buffer, offset } = cuda.zeroed_word()?;
        Ok(Self { buffer, offset, shape: Shape::SCALAR, dtype: DType::F32, device: cuda.device.clone() })
    }

    /// A floating-point tensor that holds `value` everywhere.
    pub fn full(device: &Device, shape: &[usize], dtype: DType, value: f32) -> Result<Self> {
        check_rounds_to(dtype)?;
        let mut tensor = Self::empty(device, shape, dtype)?;
        let half = if dtype == DType::BF16 { bf16::from_f32(value).to_bits() } else { f16::from_f32(value).to_bits() };
        let element = if dtype == DType::F32 { bytemuck::bytes_of(&value) } else { bytemuck::bytes_of(&half) };
        match device.backend() {
            Backend::Cpu(_) if dtype == DType::F32 => tensor.host_mut()?.fill(value),
            Backend::Cpu(_) => tensor.host_mut()?.fill(half),
            Backend::Cuda(cuda) => cuda.gpu.fill(tensor.address(), element, tensor.shape.elements())?,
        }
        Ok(tensor)
    }

    /// Copies `values`, in row-major order.
    pub fn from_slice<T: Element>(device: &Device, shape: &[usize], values: &[T]) -> Result<Self> {
        check_value_count(shape, values.len())?;
        Self::from_bytes(device, shape, T::DTYPE, bytemuck::cast_slice(values))
    }

    /// Copies `values`, rounded to the floating-point type `dtype`.
    pub fn from_f32(device: &Device, shape: &[usize], dtype: DType, values: &[f32]) -> Result<Self> {
        check_value_count(shape, values.len())?;
        check_rounds_to(dtype)?;
        Self::filled(device, shape, dtype, |bytes| match dtype {
            DType::BF16 => cast_slice_mut::<_, bf16>(bytes).convert_from_f32_slice(values),
            DType::F16 => cast_slice_mut::<_, f16>(bytes).convert_from_f32_slice(values),
            _ => cast_slice_mut(bytes).copy_from_slice(values),
        })
    }

    /// A tensor whose bytes `fill` writes on the host. They are aligned for its elements.
    fn filled(device: &Device, shape: &[usize], dtype: DType, fill: impl FnOnce(&mut [u8])) -> Result<Self> {
        let mut tensor = Self::empty(device, shape, dtype)?;
        match device.backend() {
            Backend::Cpu(_) => fill(tensor.host_mut()?),
            Backend::Cuda(cuda) => {
                let mut words = collect(std::iter::repeat_n(0u32, tensor.byte_len().div_ceil(4)))?;
                let bytes = &mut cast_slice_mut(&mut words)[..tensor.byte_len()];
                fill(bytes);
                cuda.gpu.upload(tensor.address(), bytes)?;
            }
        }
        Ok(tensor)
    }

    /// Copies the elements' bytes, in this machine's byte order.
    pub fn from_bytes(device: &Device, shape: &[usize], dtype: DType, bytes: &[u8]) -> Result<Self> {
        check_bytes(shape, dtype, bytes.len())?;
        let mut tensor = Self::empty(device, shape, dtype)?;
        match device.backend() {
            Backend::Cpu(_) => tensor.host_mut()?.copy_from_slice(bytes),
            Backend::Cuda(cuda) => cuda.gpu.upload(tensor.address(), bytes)?,
        }
        Ok(tensor)
    }

    /// The same values on `device`.
    pub fn to_device(&self, device: &Device) -> Result<Self> {
        // Shared memory is never written, so devices that can reach the same memory need no copy.
        let can_share = device == &self.device
            || matches!((self.device.backend(), device.backend()), (Backend::Cpu(_), Backend::Cpu(_)));
        if can_share { Ok(Self { device: device.clone(), ..self.clone() }) } else { self.copy_to(device) }
    }

    /// The same values in memory of their own.
    pub(crate) fn copy_to(&self, device: &Device) -> Result<Self> {
        let (Backend::Cuda(from), Backend::Cuda(to)) = (self.device.backend(), device.backend()) else {
            return Self::from_bytes(device, &self.shape, self.dtype, &self.read()?);
        };
        let copy = Self::empty(device, &self.shape, self.dtype)?;
        to.gpu.copy(copy.address(), from.gpu, self.address(), self.byte_len())?;
        Ok(copy)
    }

    /// The elements, which must have the type `T`.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        ensure!(self.dtype == T::DTYPE, DType, "to_vec", "the tensor has dtype {}, not {}", self.dtype, T::DTYPE);
        let bytes = self.read()?;
        collect(
            (0..self.shape.elements()).map(|index| T::from_bytes(&bytes[index * size_of::<T>()..][..size_of::<T>()])),
        )
    }

    /// The elements of a floating-point tensor, widened.
    pub fn to_f32(&self) -> Result<Vec<f32>> {
        self.check_float("to_f32", "the tensor", &self.device)?;
        match self.dtype {
            DType::BF16 => collect(self.read()?.as_chunks().0.iter().map(|&pair| bf16::from_ne_bytes(pair).to_f32())),
            DType::F16 => collect(self.read()?.as_chunks().0.iter().map(|&pair| f16::from_ne_bytes(pair).to_f32())),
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
        match self.read()? {
            Cow::Borrowed(bytes) => collect(bytes.iter().copied()),
            Cow::Owned(bytes) => Ok(bytes),
        }
    }

    /// The elements' bytes, which on a CPU are not copied.
    pub(crate) fn read(&self) -> Result<Cow<'_, [u8]>> {
        let Backend::Cuda(cuda) = self.device.backend() else { return Ok(self.host().into()) };
        let mut bytes = collect(std::iter::repeat_n(0, self.byte_len()))?;
        cuda.download(self.address(), &mut bytes)?;
        Ok(bytes.into())
    }

    /// Where a GPU tensor starts.
    pub(crate) fn address(&self) -> u64 {
        self.buffer.address() + self.offset as u64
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
        Ok(cast_slice_mut(&mut buffer.host_mut()[self.offset..][..length]))
    }

    pub(crate) fn is_unshared(&self) -> bool {
        Arc::strong_count(&self.buffer) == 1
    }

    /// Copies the memory if it is shared, so that writing to it can no longer fail.
    pub(crate) fn make_unique(&mut self) -> Result<()> {
        if Arc::get_mut(&mut self.buffer).is_none_or(|buffer| buffer.is_foreign()) {
            *self = self.copy_to(&self.device)?;
        }
        Ok(())
    }
}

impl<'a> SliceMut<'a> {
    pub fn host_bytes(self) -> Result<&'a mut [u8]> {
        let size = self.tensor.dtype.size();
        Ok(&mut self.tensor.host_mut()?[self.elements.start * size..self.elements.end * size])
    }

    /// The elements as a vector that a GPU kernel may write, since no one else holds their memory.
    pub fn writable(self) -> Result<Tensor> {
        self.tensor.make_unique()?;
        Ok(self.tensor.view(self.elements.start, Shape::new(&[self.elements.len()])?))
    }
}

fn check_rounds_to(dtype: DType) -> Result<()> {
    ensure!(dtype.is_float(), DType, "tensor", "cannot round to dtype {dtype}; use float32, bfloat16 or float16");
    Ok(())
}

pub(super) fn check_bytes(shape: &[usize], dtype: DType, given: usize) -> Result<()> {
    let needed = Shape::new(shape)?.elements() * dtype.size();
    ensure!(needed == given, Shape, "tensor", "shape {shape:?} of {dtype} takes {needed} bytes, not {given}");
    Ok(())
}

fn check_value_count(shape: &[usize], given: usize) -> Result<()> {
    let needed = Shape::new(shape)?.elements();
    ensure!(needed == given, Shape, "tensor", "shape {shape:?} takes {needed} values, not {given}");
    Ok(())
}

/// Collects into a vector, with an error instead of an abort if there is no memory for it.
fn collect<T>(values: impl ExactSizeIterator<Item = T>) -> Result<Vec<T>> {
    let mut vector = Vec::new();
    let count = values.len();
    vector.try_reserve_exact(count).map_err(|_| error!(Memory, "read", "out of memory: no room for {count} values"))?;
    vector.extend(values);
    Ok(vector)
}
