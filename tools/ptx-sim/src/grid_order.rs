//! The happens-before order between the blocks of a kernel that has `ld.acquire`, and their races in global memory.
//!
//! A block may touch a word that another has written only after it has acquired a flag which that block released.

use std::collections::HashMap;
use std::rc::Rc;

use anyhow::{Result, ensure};

use crate::global_memory::AccessKind;
use crate::vector_clock::{Accessor, Epoch, VectorClock};

/// Narrower accesses are not checked.
const WORD_BYTES: u64 = 4;

/// For each cluster, the times up to which its accesses are known to have happened.
type GridClock = HashMap<u64, VectorClock>;

#[derive(Default)]
pub struct GridOrder {
    /// By the address of the word.
    last_writes: HashMap<u64, Write>,
    /// All that has been released to each flag, by its address.
    flags: HashMap<u64, Rc<GridClock>>,
    /// For each cluster, oldest first.
    acquisitions: HashMap<u64, Vec<Acquisition>>,
}

#[derive(Clone, Copy)]
struct Write {
    cluster: u64,
    epoch: Epoch,
}

struct Acquisition {
    epoch: Epoch,
    clock: Rc<GridClock>,
}

impl GridOrder {
    pub fn access(
        &mut self,
        cluster: u64,
        accessor: Accessor<'_>,
        address: u64,
        bytes: usize,
        kind: AccessKind,
    ) -> Result<()> {
        for word in words(address, bytes) {
            if let Some(&write) = self.last_writes.get(&word) {
                ensure!(
                    write.cluster == cluster || self.has_acquired(cluster, accessor, write),
                    "race: global byte {word:#x} is used with no release and acquire since block {} wrote it",
                    write.cluster
                );
            }
        }
        if kind == AccessKind::Write {
            self.set_writer(cluster, accessor.epoch, address, bytes);
        }
        Ok(())
    }

    /// Makes these bytes count as written at `epoch`.
    pub fn set_writer(&mut self, cluster: u64, epoch: Epoch, address: u64, bytes: usize) {
        self.last_writes.extend(words(address, bytes).map(|word| (word, Write { cluster, epoch })));
    }

    fn has_acquired(&self, cluster: u64, accessor: Accessor<'_>, write: Write) -> bool {
        self.acquisitions.get(&cluster).into_iter().flatten().rev().any(|acquisition| {
            let known = acquisition.clock.get(&write.cluster);
            !accessor.races_with(acquisition.epoch)
                && known.is_some_and(|clock| write.epoch.time <= clock.ordered[write.epoch.agent()])
        })
    }

    pub fn acquire(&mut self, cluster: u64, epoch: Epoch, flag: u64) {
        let Some(clock) = self.flags.get(&flag) else { return };
        let acquisitions = self.acquisitions.entry(cluster).or_default();
        let is_repeated = |last: &Acquisition| last.epoch.thread == epoch.thread && Rc::ptr_eq(&last.clock, clock);
        if !acquisitions.last().is_some_and(is_repeated) {
            acquisitions.push(Acquisition { epoch, clock: Rc::clone(clock) });
        }
    }

    /// Publishes all that happens before `clock`, including what the cluster had acquired by then.
    pub fn release(&mut self, cluster: u64, clock: &VectorClock, flag: u64) {
        let published = Rc::make_mut(self.flags.entry(flag).or_default());
        published.entry(cluster).or_default().join(clock);
        for acquisition in self.acquisitions.get(&cluster).into_iter().flatten() {
            if acquisition.epoch.time <= clock.ordered[acquisition.epoch.agent()] {
                for (&other, other_clock) in acquisition.clock.iter() {
                    published.entry(other).or_default().join(other_clock);
                }
            }
        }
    }
}

fn words(address: u64, bytes: usize) -> impl Iterator<Item = u64> {
    (0..bytes as u64 / WORD_BYTES).map(move |index| address + index * WORD_BYTES)
}
