//! The second level of scales of a weight that is held in NVFP4.

use std::sync::Arc;

use bytemuck::{Pod, Zeroable};

use super::{DType, Shape, Tensor};
use crate::device::Device;
use crate::error::Result;

/// The rows that have one scale. They start where those before them end.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
struct ScaledRows {
    end: u32,
    scale: f32,
}

/// An f32 for each range of a matrix's rows. A fused weight has several, since a checkpoint gives Q, K and V, and each
/// expert, a scale of its own.
#[derive(Clone, Debug)]
pub(crate) struct TensorScales {
    /// There is at least one.
    ranges: Arc<[ScaledRows]>,
    /// A GPU's copy of their bytes.
    pub on_gpu: Option<Tensor>,
    /// Where the matrix starts among their rows, if it is a slice of a larger one.
    pub first_row: usize,
}

impl TensorScales {
    /// The same scale for any row.
    pub fn uniform(scale: f32) -> Self {
        Self { ranges: Arc::new([ScaledRows { end: u32::MAX, scale }]), on_gpu: None, first_row: 0 }
    }

    /// Those of a matrix with this scale for each row. Neighbours that are equal share an entry.
    pub fn of_rows(scales: impl Iterator<Item = f32>) -> Self {
        let mut ranges: Vec<ScaledRows> = Vec::new();
        for (end, scale) in (1..).zip(scales) {
            match ranges.last_mut() {
                Some(last) if last.scale == scale => last.end = end,
                _ => ranges.push(ScaledRows { end, scale }),
            }
        }
        match ranges[..] {
            [] => Self::uniform(1.0),
            [only] => Self::uniform(only.scale),
            _ => Self { ranges: ranges.into(), on_gpu: None, first_row: 0 },
        }
    }

    /// The number of ranges.
    pub fn count(&self) -> usize {
        self.ranges.len()
    }

    pub fn of_row(&self, row: usize) -> f32 {
        self.ranges[self.ranges.partition_point(|range| range.end as usize <= self.first_row + row)].scale
    }

    /// The scale as an f32 scalar on the GPU, if all rows have the same.
    pub fn only_scale_on_gpu(&self) -> Option<Tensor> {
        let ranges = self.on_gpu.as_ref().filter(|_| self.count() == 1)?;
        let bytes = ranges.view(std::mem::offset_of!(ScaledRows, scale), Shape::new(&[size_of::<f32>()]).ok()?);
        Some(Tensor { dtype: DType::F32, shape: Shape::new(&[]).ok()?, ..bytes })
    }

    pub fn byte_len(&self) -> usize {
        size_of_val(&*self.ranges)
    }

    pub fn to_device(&self, device: &Device) -> Result<Self> {
        let upload = || Tensor::from_bytes(device, &[self.byte_len()], DType::U8, bytemuck::cast_slice(&self.ranges));
        Ok(Self { on_gpu: device.is_gpu().then(upload).transpose()?, ..self.clone() })
    }
}
