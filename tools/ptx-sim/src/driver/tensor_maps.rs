//! Encoding tensor maps.

use super::*;
use crate::TensorMap;

#[unsafe(no_mangle)]
#[rustfmt::skip]
unsafe extern "C" fn cuTensorMapEncodeTiled(
    map: Out<'_, [u8; 128]>, data_type: u32, axes: u32, address: u64,
    sizes: *const u64, strides: *const u64, box_sizes: *const u32, element_strides: *const u32,
    interleave: u32, swizzle: u32, l2_promotion: u32, fill: u32,
) -> Status {
    let is_aligned = map.as_ref().is_some_and(|map| map.as_ptr().addr().is_multiple_of(64));
    let element_size = [1, 2, 4, 4, 8, 8, 2, 4, 8, 2].get(data_type as usize).filter(|_| is_aligned && axes > 0);
    let Some(&element_size) = element_size else { return INVALID_VALUE };
    let axes = axes as usize;
    // SAFETY: the caller has an entry for each axis, but no stride for the first.
    let (sizes, strides, box_sizes, element_strides) = unsafe {
        use std::slice::from_raw_parts as all;
        (all(sizes, axes).to_vec(), all(strides, axes - 1).to_vec(), all(box_sizes, axes), all(element_strides, axes))
    };
    let is_plain = element_strides.iter().all(|&stride| stride == 1) && (interleave, fill) == (0, 0);
    answer(map, |driver| {
        if !(is_plain && swizzle <= 3 && l2_promotion <= 3 && driver.gpus[driver.current()?].card.capability >= 90) {
            return Err(INVALID_VALUE);
        }
        let box_sizes = box_sizes.iter().map(|&size| size.into()).collect();
        let described = TensorMap { address, element_size, sizes, strides, box_sizes, swizzle: 16 << swizzle };
        described.encode().map_err(|cause| refuse(INVALID_VALUE, cause))
    })
}
