//! Encoding tensor maps for TMA.

use std::slice::from_raw_parts;

use super::ffi::*;
use super::state::write_result;
use crate::tensor_map::{TENSOR_MAP_BYTES, TensorMap};

/// For each `CUtensorMapDataType`.
const ELEMENT_SIZES: [u64; 10] = [1, 2, 4, 4, 8, 8, 2, 4, 8, 2];

/// It refuses interleaving, element strides and filling with NaN, none of which is simulated.
#[unsafe(no_mangle)]
#[rustfmt::skip]
unsafe extern "C" fn cuTensorMapEncodeTiled(
    out: Out<'_, [u8; TENSOR_MAP_BYTES]>, data_type: u32, rank: u32, address: u64,
    sizes: *const u64, strides: *const u64, box_sizes: *const u32, element_strides: *const u32,
    interleave: u32, swizzle: u32, l2_promotion: u32, out_of_bounds_fill: u32,
) -> Status {
    let Some(&element_size) = ELEMENT_SIZES.get(data_type as usize) else { return INVALID_VALUE };
    let is_aligned = out.as_ref().is_some_and(|out| out.as_ptr().addr().is_multiple_of(64));
    if !is_aligned || rank == 0 {
        return INVALID_VALUE;
    }

    let rank = rank as usize;
    // SAFETY: the caller has a size for each axis.
    let sizes = unsafe { from_raw_parts(sizes, rank) }.to_vec();
    // SAFETY: the caller has a stride for each axis but the first.
    let strides = unsafe { from_raw_parts(strides, rank - 1) }.to_vec();
    // SAFETY: the caller has a box size for each axis.
    let box_sizes = unsafe { from_raw_parts(box_sizes, rank) }.iter().map(|&size| size.into()).collect();
    // SAFETY: the caller has an element stride for each axis.
    let is_dense = unsafe { from_raw_parts(element_strides, rank) }.iter().all(|&stride| stride == 1);
    let is_supported = is_dense && interleave == 0 && out_of_bounds_fill == 0 && swizzle <= 3 && l2_promotion <= 3;

    write_result(out, |driver| {
        if !is_supported || driver.gpus[driver.current_ordinal()?].spec.capability < 90 {
            return Err(INVALID_VALUE);
        }
        let map = TensorMap { address, element_size, sizes, strides, box_sizes, swizzle: 16 << swizzle };
        map.encode().map_err(|cause| refuse(INVALID_VALUE, cause))
    })
}
