//! Allocations and copies.

use super::*;
use crate::global::Global;

impl Driver {
    fn holding(&mut self, address: u64) -> Result<&mut Global, Status> {
        self.gpus.get_mut(Global::ordinal_of(address)).map(|gpu| &mut gpu.global).ok_or(INVALID_VALUE)
    }

    /// Bytes that were never written may be copied, and stay so.
    fn copy(&mut self, to: u64, from: u64, length: usize, stream: Handle) -> Result<(), Status> {
        self.on_stream(stream)?;
        let source = self
            .holding(from)?
            .span(from, length, false)
            .map(|(bytes, written)| (bytes.to_vec(), written.to_vec()))
            .map_err(invalid)?;
        let (bytes, written) = self.holding(to)?.span(to, length, true).map_err(invalid)?;
        bytes.copy_from_slice(&source.0);
        written.copy_from_slice(&source.1);
        self.record("copy_on_device", format_args!(",\"bytes\":{length}"));
        Ok(())
    }
}

fn invalid(cause: anyhow::Error) -> Status {
    refuse(INVALID_VALUE, cause)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemGetInfo_v2(free: Out<'_, usize>, total: Out<'_, usize>) -> Status {
    answer(free, |driver| Ok(driver.memory - driver.gpus[driver.current()?].global.used))
        .max(answer(total, |driver| Ok(driver.memory)))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAlloc_v2(address: Out<'_, u64>, length: usize) -> Status {
    answer(address, |driver| {
        let ordinal = driver.current()?;
        driver.record("allocate", format_args!(",\"bytes\":{length}"));
        let global = &mut driver.gpus[ordinal].global;
        match length {
            0 => Err(INVALID_VALUE),
            _ if length > driver.memory - global.used => Err(OUT_OF_MEMORY),
            _ => Ok(global.allocate(length)),
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFree_v2(address: u64) -> Status {
    call(|driver| {
        driver.ordering.forget(address);
        driver.holding(address)?.free(address).map_err(invalid)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemHostRegister_v2(start: usize, length: usize, _flags: u32) -> Status {
    call(|driver| driver.current().map(|_| driver.pinned.push(start..start + length)))
}

#[unsafe(no_mangle)]
extern "C" fn cuPointerGetAttributes(count: u32, attribute: &u32, result: &mut Out<'_, u32>, at: usize) -> Status {
    const MEMORY_TYPE: u32 = 2;
    answer(result.as_deref_mut(), |driver| {
        let is_pinned = driver.pinned.iter().any(|range| range.contains(&at));
        ((count, *attribute) == (1, MEMORY_TYPE)).then_some(is_pinned.into()).ok_or(INVALID_VALUE)
    })
}

#[unsafe(no_mangle)]
pub(super) unsafe extern "C" fn cuMemcpyHtoDAsync_v2(
    to: u64,
    from: *const u8,
    length: usize,
    stream: Handle,
) -> Status {
    call(|driver| {
        driver.on_stream(stream)?;
        driver.record("copy_to_device", format_args!(",\"bytes\":{length}"));
        // SAFETY: the caller has `length` bytes there.
        driver.holding(to)?.write(to, unsafe { std::slice::from_raw_parts(from, length) }).map_err(invalid)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyDtoHAsync_v2(to: *mut u8, from: u64, length: usize, stream: Handle) -> Status {
    call(|driver| {
        driver.on_stream(stream)?;
        driver.record("copy_to_host", format_args!(",\"bytes\":{length}"));
        let mut bytes = vec![0; length];
        driver.holding(from)?.read(from, &mut bytes).map_err(invalid)?;
        // SAFETY: the caller has room for `length` bytes there.
        unsafe { to.copy_from_nonoverlapping(bytes.as_ptr(), length) };
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpyDtoDAsync_v2(to: u64, from: u64, length: usize, stream: Handle) -> Status {
    call(|driver| driver.submit(stream, move |driver, stream| driver.copy(to, from, length, stream)))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpyPeerAsync(
    to: u64,
    to_context: Handle,
    from: u64,
    from_context: Handle,
    length: usize,
    stream: Handle,
) -> Status {
    let matches = [(to, to_context), (from, from_context)]
        .iter()
        .all(|&(address, context)| Global::ordinal_of(address) == context.wrapping_sub(1));
    if matches { cuMemcpyDtoDAsync_v2(to, from, length, stream) } else { INVALID_CONTEXT }
}

fn fill<const N: usize>(to: u64, element: [u8; N], count: usize, stream: Handle) -> Status {
    let work = move |driver: &mut Driver, stream| {
        driver.on_stream(stream)?;
        driver.record("fill", format_args!(",\"bytes\":{}", N * count));
        let (bytes, written) = driver.holding(to)?.span(to, N * count, true).map_err(invalid)?;
        bytes.as_chunks_mut().0.fill(element);
        written.fill(true);
        Ok(())
    };
    if to.is_multiple_of(N as u64) { call(|driver| driver.submit(stream, work)) } else { INVALID_VALUE }
}

#[unsafe(no_mangle)]
extern "C" fn cuMemsetD8Async(to: u64, value: u8, count: usize, stream: Handle) -> Status {
    fill(to, [value], count, stream)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemsetD16Async(to: u64, value: u16, count: usize, stream: Handle) -> Status {
    fill(to, value.to_le_bytes(), count, stream)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemsetD32Async(to: u64, value: u32, count: usize, stream: Handle) -> Status {
    fill(to, value.to_le_bytes(), count, stream)
}
