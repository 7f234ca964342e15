//! Shapes whose sizes are known not to overflow.

use std::fmt;
use std::ops::Deref;

use crate::error::{Result, ensure};

/// The sizes of a tensor's axes. It dereferences to a slice.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Shape {
    sizes: [usize; Self::MAX_AXES],
    axes: usize,
}

impl Shape {
    /// The most axes that a tensor may have.
    pub const MAX_AXES: usize = 6;
    /// The most elements that a tensor may have: few enough that no byte offset overflows.
    pub const MAX_ELEMENTS: usize = usize::MAX >> 8;
    pub(crate) const SCALAR: Self = Self { sizes: [0; Self::MAX_AXES], axes: 0 };

    /// Checks `sizes` against [`Self::MAX_AXES`] and [`Self::MAX_ELEMENTS`].
    pub fn new(sizes: &[usize]) -> Result<Self> {
        let axes = sizes.len();
        ensure!(axes <= Self::MAX_AXES, Shape, "shape", "{axes} axes; the limit is {}", Self::MAX_AXES);
        // An empty axis counts as one, so that the product of any of the others is safe too.
        let elements = sizes.iter().fold(1usize, |product, &size| product.saturating_mul(size.max(1)));
        let limit = Self::MAX_ELEMENTS;
        ensure!(elements <= limit, Memory, "shape", "the size of {sizes:?} overflows; the limit is {limit} elements");
        let mut shape = Self { sizes: [0; Self::MAX_AXES], axes };
        shape.sizes[..axes].copy_from_slice(sizes);
        Ok(shape)
    }

    /// The number of elements.
    pub fn elements(&self) -> usize {
        self.iter().product()
    }

    /// The size of the last axis; 1 for a scalar.
    pub fn columns(&self) -> usize {
        self.last().copied().unwrap_or(1)
    }

    /// The product of all axes but the last.
    pub fn rows(&self) -> usize {
        self.leading().iter().product()
    }

    /// All axes but the last.
    pub(crate) fn leading(&self) -> &[usize] {
        &self[..self.axes.saturating_sub(1)]
    }

    /// The size of `axis`, or an error of `operation` if there is no such axis.
    pub(crate) fn size_of(&self, operation: &str, axis: usize) -> Result<usize> {
        ensure!(axis < self.axes, Shape, operation, "the shape {self} has no axis {axis}");
        Ok(self[axis])
    }

    /// This shape with another size on `axis`, which must exist.
    pub(crate) fn with(mut self, axis: usize, size: usize) -> Result<Self> {
        self.sizes[axis] = size;
        Self::new(&self)
    }

    pub(crate) fn with_columns(self, columns: usize) -> Result<Self> {
        Self::new(&[self.leading(), &[columns]].concat())
    }

    /// The product of the axes before `axis`.
    pub(crate) fn outer_size(&self, axis: usize) -> usize {
        self[..axis].iter().product()
    }

    /// The product of the axes after `axis`, which is its stride in elements.
    pub(crate) fn inner_size(&self, axis: usize) -> usize {
        self[axis + 1..].iter().product()
    }

    /// The element strides that read this shape as `target` by repeating its axes of size one, if that is possible.
    pub(crate) fn broadcast_strides(&self, target: &[usize]) -> Option<[usize; Self::MAX_AXES]> {
        let missing = target.len().checked_sub(self.axes)?;
        let mut strides = [0; Self::MAX_AXES];
        let mut stride = 1;
        for (axis, &size) in self.iter().enumerate().rev() {
            match size {
                1 => {}
                _ if size == target[missing + axis] => strides[missing + axis] = stride,
                _ => return None,
            }
            stride *= size;
        }
        Some(strides)
    }
}

impl Deref for Shape {
    type Target = [usize];

    fn deref(&self) -> &[usize] {
        &self.sizes[..self.axes]
    }
}

impl<const N: usize> PartialEq<[usize; N]> for Shape {
    fn eq(&self, other: &[usize; N]) -> bool {
        self[..] == other[..]
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", &self[..])
    }
}

impl fmt::Debug for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
