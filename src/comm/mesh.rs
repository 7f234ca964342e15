//! Ranks arranged along named axes.

use std::fmt::Display;
use std::panic::resume_unwind;
use std::sync::OnceLock;
use std::thread;

use super::{Group, ThreadCommunicator};
use crate::device::Device;
use crate::error::{Error, Result, ensure, error};

/// One rank's view of all ranks: its device, and its group along each axis.
#[derive(Clone, Debug)]
pub struct Mesh {
    device: Device,
    groups: Vec<Group>,
}

/// Tells the other ranks when this one stops, even by a panic, and even if its groups outlive it.
struct Leaving(Mesh);

impl Drop for Leaving {
    fn drop(&mut self) {
        self.0.abort(if thread::panicking() { "it has panicked" } else { "it has ended" });
    }
}

impl Mesh {
    /// A mesh over transports of your own. The last axis varies fastest in [`Self::rank`].
    pub fn new(device: &Device, groups: Vec<Group>) -> Result<Self> {
        for (index, group) in groups.iter().enumerate() {
            let repeated = groups[..index].iter().any(|earlier| earlier.axis() == group.axis());
            ensure!(!repeated, Config, "Mesh", "two axes are called {:?}", group.axis());
        }
        Ok(Self { device: device.clone(), groups })
    }

    /// Runs `work` on one thread per rank of a mesh with these named sizes, and returns the results in rank order.
    ///
    /// The ranks share out `device`. If one fails, the others' collectives fail too, and the first error is returned.
    pub fn run<T: Send, E: From<Error> + Display + Send>(
        device: &Device,
        axes: &[(&str, usize)],
        work: impl Fn(&Mesh) -> Result<T, E> + Sync,
    ) -> Result<Vec<T>, E> {
        let first_failure = OnceLock::new();
        let run_rank = |rank: Leaving| {
            work(&rank.0).inspect_err(|cause| {
                first_failure.get_or_init(|| rank.0.rank());
                rank.0.abort(&cause.to_string());
            })
        };
        let meshes = Self::of_threads(device, axes)?;
        let mut results = thread::scope(|scope| {
            let spawn = |rank: Leaving| {
                thread::Builder::new().name(format!("rank-{}", rank.0.rank())).spawn_scoped(scope, || run_rank(rank))
            };
            let threads: Result<Vec<_>, _> = meshes.into_iter().map(spawn).collect();
            let threads =
                threads.map_err(|cause| error!(Device, "Mesh", "cannot start a thread for each rank: {cause}"))?;
            Ok::<Vec<_>, Error>(
                threads.into_iter().map(|thread| thread.join().unwrap_or_else(|panic| resume_unwind(panic))).collect(),
            )
        })?;
        results.swap(0, first_failure.get().copied().unwrap_or(0));
        results.into_iter().collect()
    }

    fn of_threads(device: &Device, axes: &[(&str, usize)]) -> Result<Vec<Leaving>> {
        let ranks = axes.iter().fold(1usize, |ranks, axis| ranks.saturating_mul(axis.1));
        let devices = device.split(ranks)?;
        let (mut groups, mut stride) = (vec![Vec::new(); ranks], ranks);
        for &(axis, size) in axes {
            stride /= size;
            for first in (0..ranks).filter(|rank| (rank / stride).is_multiple_of(size)) {
                for (index, end) in
                    ThreadCommunicator::group(size, ThreadCommunicator::DEFAULT_TIMEOUT)?.into_iter().enumerate()
                {
                    groups[first + index * stride].push(Group::new(axis, end)?);
                }
            }
        }
        devices.iter().zip(groups).map(|(device, groups)| Self::new(device, groups).map(Leaving)).collect()
    }

    /// This rank's device.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// This rank's number among all.
    pub fn rank(&self) -> usize {
        self.groups.iter().fold(0, |rank, group| rank * group.size() + group.rank())
    }

    /// The ranks that differ from this one only along `axis`.
    pub fn group(&self, axis: &str) -> Result<Group> {
        self.groups.iter().find(|group| group.axis() == axis).cloned().ok_or_else(|| {
            error!(
                Config,
                "Mesh",
                "no axis is called {axis:?}; there are {:?}",
                self.groups.iter().map(Group::axis).collect::<Vec<_>>()
            )
        })
    }

    fn abort(&self, reason: &str) {
        self.groups.iter().for_each(|group| group.abort(reason));
    }
}
