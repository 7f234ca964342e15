//! Tensors as plain data. The maths is in the kernels.

mod compressed;
mod dtype;
mod foreign;
mod host;
mod offload;
pub(crate) mod q4;
mod quantized;
mod recomputation;
mod scaled_codes;
mod shape;
mod tensor_scales;
mod visit;

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use crate::device::{Buffer, Device, Lifetime};
use crate::error::{Result, ensure};
pub(crate) use compressed::BLOCK;
pub use compressed::{CodeType, CompressedTensor, Compression};
pub use dtype::{DType, Element};
pub use offload::Offload;
pub(crate) use offload::{Offloaded, OffloadedTensors};
pub(crate) use quantized::Usage;
pub use quantized::{Operand, QuantizedTensor};
pub(crate) use recomputation::Recomputation;
pub(crate) use scaled_codes::{RowForm, ShardRows, SwizzledScales};
pub use scaled_codes::{ScaleLayout, ScaledCodes};
pub use shape::Shape;
pub(crate) use tensor_scales::TensorScales;
pub(crate) use visit::Visit;
pub use visit::{Disassembled, VisitTensors};

/// A dense, row-major array on a device.
///
/// A tensor is a value: cloning is cheap and shares the memory, and nothing that you hold ever changes under you.
pub struct Tensor {
    buffer: Arc<Buffer>,
    /// Where the elements start in the buffer, in bytes.
    offset: usize,
    shape: Shape,
    dtype: DType,
    device: Device,
}

// A derived `clone` would be inlined into each of its many callers, which slows the build.
impl Clone for Tensor {
    #[inline(never)]
    fn clone(&self) -> Self {
        Self { buffer: Arc::clone(&self.buffer), device: self.device.clone(), ..*self }
    }
}

/// Consecutive elements of a tensor, which a kernel changes in place.
pub(crate) struct SliceMut<'a> {
    pub tensor: &'a mut Tensor,
    pub elements: Range<usize>,
}

impl Tensor {
    /// A tensor with arbitrary contents, for a kernel to fill.
    pub(crate) fn empty(device: &Device, shape: &[usize], dtype: DType) -> Result<Self> {
        Self::empty_for(device, shape, dtype, Lifetime::Unknown)
    }

    /// [`Self::empty`] with a hint for the memory pool.
    pub(crate) fn empty_for(device: &Device, shape: &[usize], dtype: DType, lifetime: Lifetime) -> Result<Self> {
        let shape = Shape::new(shape)?;
        let buffer = Arc::new(device.allocate_for(shape.elements() * dtype.size(), lifetime)?);
        Ok(Self { buffer, offset: 0, shape, dtype, device: device.clone() })
    }

    /// The sizes of the axes.
    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Where the elements are.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The size of the elements in bytes.
    pub fn byte_len(&self) -> usize {
        self.shape.elements() * self.dtype.size()
    }

    /// The same elements under another shape, without a copy.
    pub fn reshape(&self, shape: &[usize]) -> Result<Self> {
        let shape = Shape::new(shape)?;
        let old = self.shape.elements();
        let new = shape.elements();
        ensure!(old == new, Shape, "reshape", "{} holds {old} elements, but {shape} holds {new}", self.shape);
        Ok(Self { shape, ..self.clone() })
    }

    /// The same tensor with another handle on its device, whose request for batch invariance it then carries.
    pub(crate) fn with_handle(self, device: &Device) -> Self {
        assert_eq!(self.device, *device);
        Self { device: device.clone(), ..self }
    }

    /// The elements from `first` on under `shape`, without a copy.
    pub(crate) fn view(&self, first: usize, shape: Shape) -> Self {
        assert!(first + shape.elements() <= self.shape.elements());
        Self { offset: self.offset + first * self.dtype.size(), shape, ..self.clone() }
    }

    /// A range of the first axis, without a copy.
    pub(crate) fn leading_rows(&self, rows: Range<usize>) -> Result<Self> {
        let row_elements: usize = self.shape[1..].iter().product();
        Ok(self.view(rows.start * row_elements, self.shape.with(0, rows.len())?))
    }

    /// A range of `axis` without a copy, if it is contiguous in memory.
    pub(crate) fn view_of(&self, axis: usize, range: Range<usize>) -> Result<Option<Self>> {
        let shape = self.shape.with(axis, range.len())?;
        Ok((self.shape.outer_size(axis) == 1).then(|| self.view(range.start * self.shape.inner_size(axis), shape)))
    }

    /// Whether both read the same memory.
    pub(crate) fn aliases(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.buffer, &other.buffer) && self.offset == other.offset && self.byte_len() == other.byte_len()
    }

    /// A number that is the same for all tensors that share a buffer, and for no other that is alive.
    pub(crate) fn buffer_id(&self) -> usize {
        Arc::as_ptr(&self.buffer).addr()
    }

    pub(crate) fn as_slice_mut(&mut self) -> SliceMut<'_> {
        SliceMut { elements: 0..self.shape.elements(), tensor: self }
    }

    /// Checks that `operation`, running on `device`, can take this tensor as its floating-point argument `name`.
    pub(crate) fn check_float(&self, operation: &str, name: &str, device: &Device) -> Result<()> {
        let dtype = self.dtype;
        ensure!(dtype.is_float(), DType, operation, "{name} has dtype {dtype}; use float32, bfloat16 or float16");
        self.check_device(operation, name, device)
    }

    pub(crate) fn check_device(&self, operation: &str, name: &str, device: &Device) -> Result<()> {
        let found = &self.device;
        ensure!(found == device, Device, operation, "{name} is on device {found}; move it to {device} with to_device");
        Ok(())
    }

    /// Checks the shape, the dtype and the device of `operation`'s argument `name`.
    pub(crate) fn check(
        &self,
        operation: &str,
        name: &str,
        device: &Device,
        shape: &[usize],
        dtype: DType,
    ) -> Result<()> {
        ensure!(self.shape[..] == *shape, Shape, operation, "{name} has shape {}; expected {shape:?}", self.shape);
        ensure!(self.dtype == dtype, DType, operation, "{name} has dtype {}; expected {dtype}", self.dtype);
        self.check_device(operation, name, device)
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tensor({}, {}, {})", self.shape, self.dtype, self.device)
    }
}
