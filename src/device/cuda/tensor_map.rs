//! Tensor maps: the descriptors that Hopper's tensor memory accelerator (TMA) copies by.

use cudarc::driver::sys::{
    CUtensorMapDataType, CUtensorMapFloatOOBfill, CUtensorMapInterleave, CUtensorMapL2promotion, CUtensorMapSwizzle,
};

use super::Gpu;
use super::driver::call;
use crate::error::Result;

/// A `CUtensorMap`, aligned as it is in a kernel's argument.
#[derive(Clone, Copy, Default)]
#[repr(C, align(64))]
pub(crate) struct TensorMap(pub [u64; 16]);

/// Where the driver writes a map. Some versions of its header ask for this alignment.
#[derive(Default)]
#[repr(C, align(128))]
struct DriverOutput {
    map: TensorMap,
}

/// A tensor's three axes in elements, from the contiguous one outwards.
#[derive(Clone, Copy)]
pub(crate) struct TensorMapSizes {
    pub columns: usize,
    pub rows: usize,
    pub planes: usize,
}

/// The tile that one TMA copy moves. Its rows must have 64 or 128 bytes, which is then also the width of the swizzle in
/// shared memory.
#[derive(Clone, Copy)]
pub(crate) struct TmaBox {
    pub columns: usize,
    pub rows: usize,
}

impl Gpu {
    /// Describes a contiguous tensor of 1- or 2-byte elements, whose address and rows are 16-byte aligned.
    pub fn tensor_map(
        &self,
        address: u64,
        element_size: usize,
        sizes: TensorMapSizes,
        tma_box: TmaBox,
    ) -> Result<TensorMap> {
        let mut output = DriverOutput::default();
        let dimensions = [sizes.columns as u64, sizes.rows as u64, sizes.planes as u64];
        let row_bytes = sizes.columns as u64 * element_size as u64;
        let strides = [row_bytes, sizes.rows as u64 * row_bytes];
        let data_type = match element_size {
            1 => CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT8,
            _ => CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT16,
        };
        let swizzle = match tma_box.columns * element_size {
            64 => CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_64B,
            _ => CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
        };
        self.make_current()?;
        // SAFETY: the result has a map's size, each list has an entry for each axis, and the address is not read.
        unsafe {
            call!(cuTensorMapEncodeTiled(
                (&raw mut output).cast(),
                data_type,
                3,
                std::ptr::without_provenance_mut(address as usize),
                dimensions.as_ptr(),
                strides.as_ptr(),
                [tma_box.columns as u32, tma_box.rows as u32, 1].as_ptr(),
                [1; 3].as_ptr(),
                CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                swizzle,
                CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE
            ))?;
        }
        Ok(output.map)
    }
}
