//! An output that several tasks write at once, in parts that interleave and so cannot be handed out as slices.

use std::marker::PhantomData;

use super::Prefetch;
use crate::error::Result;
use crate::tensor::{DType, SliceMut, Tensor};

/// A tensor's memory, borrowed for several threads to write disjoint ranges of its elements.
pub struct SharedRows<'a> {
    start: *mut u8,
    element_count: usize,
    pub dtype: DType,
    borrow: PhantomData<&'a mut [u8]>,
}

// SAFETY: this is a `&mut [u8]`, and the callers of `elements_mut` keep their ranges disjoint.
unsafe impl Sync for SharedRows<'_> {}

impl<'a> SharedRows<'a> {
    pub fn new(tensor: &'a mut Tensor) -> Result<Self> {
        Self::from_slice_mut(tensor.as_slice_mut())
    }

    pub fn from_slice_mut(slice: SliceMut<'a>) -> Result<Self> {
        let element_count = slice.elements.len();
        let dtype = slice.tensor.dtype();
        Ok(Self { start: slice.host_bytes()?.as_mut_ptr(), element_count, dtype, borrow: PhantomData })
    }

    /// The same memory without its first `count` elements.
    pub fn skip(&self, count: usize) -> SharedRows<'_> {
        assert!(count <= self.element_count);
        let start = self.start.wrapping_add(count * self.dtype.size());
        SharedRows { start, element_count: self.element_count - count, dtype: self.dtype, borrow: PhantomData }
    }

    /// A prefetch of the `[rows, columns]` block that starts at element `start`. `stride` is in elements.
    pub fn prefetch_block(&self, start: usize, rows: usize, columns: usize, stride: usize) -> Prefetch {
        let size = self.dtype.size();
        Prefetch::new(self.start.wrapping_add(start * size), rows, columns * size, stride * size)
    }

    /// The bytes of `length` elements from `first` on.
    ///
    /// # Safety
    /// No two ranges that are alive together may overlap.
    #[allow(clippy::mut_from_ref)]
    pub unsafe fn elements_mut(&self, first: usize, length: usize) -> &mut [u8] {
        assert!(first + length <= self.element_count);
        let size = self.dtype.size();
        // SAFETY: the range lies within the borrowed memory, and the caller guarantees that it is exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(first * size), length * size) }
    }
}
