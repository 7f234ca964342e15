//! Reading a tensor as if it had a larger shape, by repeating it along some axes.

use super::cuda::args::Array;
use super::cuda::kernel_argument;
use crate::error::{Result, error};
use crate::tensor::{Shape, Tensor};

kernel_argument! {
    /// Where each element of the larger shape lies in the tensor. Both back ends use it.
    ///
    /// The axes are listed from the innermost, and neighbours that one stride can step through are merged. A *run* is
    /// one pass along the innermost: its elements are consecutive in the tensor, or all the same one.
    #[derive(Default)]
    pub struct Broadcast {
        axis_count: usize,
        sizes: [usize; Shape::MAX_AXES],
        /// Zero along an axis that repeats.
        strides: [usize; Shape::MAX_AXES],
    }

    /// A GPU tensor with its broadcast.
    #[derive(Default)]
    pub struct BroadcastArray {
        pub values: Array,
        pub broadcast: Broadcast,
    }
}

impl Broadcast {
    pub fn new(shape: &Shape, target: &Shape) -> Result<Self> {
        let strides = shape
            .broadcast_strides(target)
            .ok_or_else(|| error!(Shape, "broadcast", "the shape {shape} does not broadcast to {target}"))?;
        let mut merged = Self { axis_count: 1, sizes: [1; Shape::MAX_AXES], strides: [0; Shape::MAX_AXES] };
        for (&size, stride) in target.iter().zip(strides).rev().filter(|&(&size, _)| size > 1) {
            let mut axis = merged.axis_count - 1;
            if merged.sizes[axis] == 1 {
                merged.strides[axis] = stride;
            } else if stride != merged.sizes[axis] * merged.strides[axis] {
                axis += 1;
                merged.axis_count += 1;
                merged.strides[axis] = stride;
            }
            merged.sizes[axis] *= size;
        }
        Ok(merged)
    }

    /// Where the larger shape's element `index` lies in the tensor.
    pub fn offset(&self, mut index: usize) -> usize {
        let outermost = self.axis_count - 1;
        let mut offset = 0;
        for (size, stride) in self.sizes[..outermost].iter().zip(self.strides) {
            offset += index % size * stride;
            index /= size;
        }
        offset + index * self.strides[outermost]
    }

    pub fn run_length(&self) -> usize {
        self.sizes[0]
    }

    /// Fills `to` with the larger shape's elements from `index` on. `read(offset, to)` reads consecutive ones.
    pub fn read(&self, mut index: usize, mut to: &mut [f32], read: impl Fn(usize, &mut [f32])) {
        while !to.is_empty() {
            let run = super::cpu::take(&mut to, self.run_length() - index % self.run_length());
            if self.strides[0] == 0 {
                read(self.offset(index), &mut run[..1]);
                let value = run[0];
                run.fill(value);
            } else {
                read(self.offset(index), run);
            }
            index += run.len();
        }
    }
}

impl BroadcastArray {
    pub fn new(tensor: &Tensor, target: &Shape) -> Result<Self> {
        Ok(Self { values: tensor.into(), broadcast: Broadcast::new(tensor.shape(), target)? })
    }
}
