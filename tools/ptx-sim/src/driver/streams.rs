//! Streams and events.

use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use super::*;
use crate::ordering::Clock;

const NOT_READY: Status = 600;

static DRAINING: Mutex<()> = Mutex::new(());

#[derive(Default)]
pub(super) struct Events {
    made: Handle,
    all: HashMap<Handle, Event>,
}

/// Only its card's streams may record it.
struct Event {
    card: usize,
    clock: Clock,
    follows_nccl: bool,
    is_timed: bool,
    recorded: Option<Instant>,
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamCreate(stream: Out<'_, Handle>, _flags: u32) -> Status {
    answer(stream, |driver| {
        driver.streams.push(driver.current()?);
        Ok(driver.streams.len())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetStreamPriorityRange(least: Out<'_, i32>, greatest: Out<'_, i32>) -> Status {
    answer(least, |driver| driver.current().map(|_| 0)).max(answer(greatest, |_| Ok(-5)))
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamCreateWithPriority(stream: Out<'_, Handle>, flags: u32, _priority: i32) -> Status {
    cuStreamCreate(stream, flags)
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamDestroy_v2(stream: Handle) -> Status {
    call(|driver| driver.streams.get_mut(stream.wrapping_sub(1)).map(|card| *card = usize::MAX).ok_or(INVALID_HANDLE))
}

fn wait_for_stalled_work() {
    while nccl::STALLED.load(Relaxed) > 0 {
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
}

/// As when a real driver loads a module: it waits for the cards, and keeps other threads' queries waiting meanwhile.
pub(super) fn drain() {
    let _held = DRAINING.lock();
    wait_for_stalled_work();
}

fn synchronize(streams: impl FnOnce(&mut Driver) -> Result<Vec<usize>, Status>) -> Status {
    wait_for_stalled_work();
    call(|driver| {
        streams(driver)?.into_iter().for_each(|stream| driver.ordering.synchronize(stream));
        driver.record("synchronize", "");
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamSynchronize(stream: Handle) -> Status {
    synchronize(|driver| driver.on_stream(stream).map(|_| vec![driver.stream]))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSynchronize() -> Status {
    synchronize(|driver| {
        let card = driver.on_stream(0)?;
        Ok((1..=driver.streams.len())
            .filter(|stream| driver.streams[stream - 1] == card)
            .chain([driver.stream])
            .collect())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventCreate(event: Out<'_, Handle>, flags: u32) -> Status {
    const DISABLE_TIMING: u32 = 2;
    answer(event, |driver| {
        let card = driver.current()?;
        let Events { made, all } = &mut driver.events;
        *made += 1;
        all.insert(
            *made,
            Event {
                card,
                clock: Clock::new(),
                follows_nccl: false,
                is_timed: flags & DISABLE_TIMING == 0,
                recorded: None,
            },
        );
        Ok(*made)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventRecord(event: Handle, stream: Handle) -> Status {
    call(|driver| {
        let card = driver.on_stream(stream)?;
        let event = driver.events.all.get_mut(&event).filter(|event| event.card == card).ok_or(INVALID_HANDLE)?;
        event.clock = driver.ordering.now(driver.stream).clone();
        event.recorded = event.is_timed.then(Instant::now);
        event.follows_nccl = driver.nccl_streams.contains(&driver.stream);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamWaitEvent(stream: Handle, event: Handle, _flags: u32) -> Status {
    call(|driver| {
        driver.on_stream(stream)?;
        let event = driver.events.all.get(&event).ok_or(INVALID_HANDLE)?;
        driver.ordering.wait(driver.stream, &event.clock);
        if event.follows_nccl {
            driver.record("wait_for_nccl", "");
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventQuery(event: Handle) -> Status {
    drop(DRAINING.lock());
    call(|driver| {
        let is_stalled =
            driver.events.all.get(&event).ok_or(INVALID_HANDLE)?.follows_nccl && nccl::STALLED.load(Relaxed) > 0;
        if is_stalled { Err(NOT_READY) } else { Ok(()) }
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventDestroy_v2(event: Handle) -> Status {
    call(|driver| driver.events.all.remove(&event).map(drop).ok_or(INVALID_HANDLE))
}

#[unsafe(no_mangle)]
extern "C" fn cuEventElapsedTime(milliseconds: Out<'_, f32>, start: Handle, end: Handle) -> Status {
    answer(milliseconds, |driver| {
        let time = |event| driver.events.all.get(&event).and_then(|event| event.recorded).ok_or(INVALID_HANDLE);
        Ok(1e3 * (time(end)? - time(start)?).as_secs_f32())
    })
}
