//! An output that several tasks write at once, in parts that interleave and so cannot be handed out as slices.

use std::marker::PhantomData;

use super::Prefetch;
use crate::error::Result;
use crate::tensor::{DType, Tensor, Window};

/// A tensor's memory, borrowed for several threads to write runs of elements.
pub struct SharedRows<'a> {
    start: *mut u8,
    elements: usize,
    pub dtype: DType,
    borrow: PhantomData<&'a mut [u8]>,
}

// SAFETY: this is a `&mut [u8]`, and the callers of `run` keep their runs apart.
unsafe impl Sync for SharedRows<'_> {}

impl<'a> SharedRows<'a> {
    pub fn new(tensor: &'a mut Tensor) -> Result<Self> {
        Self::within(tensor.whole_window())
    }

    pub fn within(window: Window<'a>) -> Result<Self> {
        let elements = window.elements.len();
        let dtype = window.tensor.dtype();
        Ok(Self { start: window.host_bytes()?.as_mut_ptr(), elements, dtype, borrow: PhantomData })
    }

    /// A block that starts at element `start`. `stride` is in elements.
    pub fn upcoming(&self, start: usize, [rows, columns]: [usize; 2], stride: usize) -> Prefetch {
        let size = self.dtype.size();
        Prefetch::new(self.start.wrapping_add(start * size), rows, columns * size, stride * size)
    }

    /// The bytes of `length` elements from `first` on.
    ///
    /// # Safety
    /// No two runs that are alive together may overlap.
    #[allow(clippy::mut_from_ref)]
    pub unsafe fn run(&self, first: usize, length: usize) -> &mut [u8] {
        assert!(first + length <= self.elements);
        let size = self.dtype.size();
        // SAFETY: the run lies within the borrowed memory, and the caller vouches that it is exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(first * size), length * size) }
    }
}
