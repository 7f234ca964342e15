//! Ranks arranged along named axes.

use std::fmt::Display;
use std::panic::resume_unwind;
use std::sync::OnceLock;
use std::thread;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::group::as_json;
use super::tcp::{read_frame, write_frame};
use super::world::ranks_of;
use super::{Group, MeshOptions, Transport, World, threads};
use crate::device::Device;
use crate::error::{Error, Result, ensure, error};

const NAME: &str = "Mesh";

/// One rank's view of all ranks: its device, and its group along each axis.
#[derive(Clone, Debug)]
pub struct Mesh {
    device: Device,
    groups: Vec<Group>,
    transport: Option<Transport>,
    fallback: Option<String>,
}

impl Mesh {
    /// A mesh over groups of your own, or a lone rank if there are none. The last axis varies fastest in [`Self::rank`].
    pub fn new(device: &Device, groups: Vec<Group>) -> Result<Self> {
        for (index, group) in groups.iter().enumerate() {
            let repeated = groups[..index].iter().any(|earlier| earlier.axis() == group.axis());
            ensure!(!repeated, Config, NAME, "two axes are called {:?}", group.axis());
        }
        Ok(Self { device: device.clone(), groups, transport: None, fallback: None })
    }

    pub(super) fn carried_by(self, transport: Transport, fallback: Option<String>) -> Self {
        Self { transport: Some(transport), fallback, ..self }
    }

    /// Runs `work` on one thread per rank of a mesh with these named sizes, and returns the results in rank order.
    ///
    /// The ranks share out `device`. If one fails, the others' collectives fail too, and the first error is returned.
    /// It pays no heed to a launcher; [`World`] does.
    pub fn run<T: Send, E: From<Error> + Display + Send>(
        device: &Device,
        axes: &[(&str, usize)],
        work: impl Fn(&Mesh) -> Result<T, E> + Sync,
    ) -> Result<Vec<T>, E> {
        Self::run_with(&MeshOptions::default(), device, axes, work)
    }

    /// [`Self::run`] with another transport or time limit.
    pub fn run_with<T: Send, E: From<Error> + Display + Send>(
        options: &MeshOptions,
        device: &Device,
        axes: &[(&str, usize)],
        work: impl Fn(&Mesh) -> Result<T, E> + Sync,
    ) -> Result<Vec<T>, E> {
        let first_failure = OnceLock::new();
        let run_rank = |world: World| {
            let world = world.choose(options)?;
            world.run(axes, |mesh| work(mesh).inspect_err(|_| _ = first_failure.get_or_init(|| mesh.rank())))
        };
        let worlds = worlds_of_threads(options, device, ranks_of(axes))?;
        let mut results = thread::scope(|scope| {
            let spawn = |world: World| {
                thread::Builder::new().name(format!("rank-{}", world.rank())).spawn_scoped(scope, || run_rank(world))
            };
            let threads: Result<Vec<_>, _> = worlds.into_iter().map(spawn).collect();
            let threads =
                threads.map_err(|cause| error!(Device, NAME, "cannot start a thread for each rank: {cause}"))?;
            Ok::<Vec<_>, Error>(
                threads.into_iter().map(|thread| thread.join().unwrap_or_else(|panic| resume_unwind(panic))).collect(),
            )
        })?;
        results.swap(0, first_failure.get().copied().unwrap_or(0));
        results.into_iter().collect()
    }

    /// This rank's device.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// This rank's number among all.
    pub fn rank(&self) -> usize {
        self.groups.iter().fold(0, |rank, group| rank * group.size() + group.rank())
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.groups.iter().map(Group::size).product()
    }

    /// What carries the tensors, unless the groups are your own.
    pub fn transport(&self) -> Option<Transport> {
        self.transport
    }

    /// See [`World::fallback`].
    pub fn fallback(&self) -> Option<&str> {
        self.fallback.as_deref()
    }

    /// The ranks that differ from this one only along `axis`.
    pub fn group(&self, axis: &str) -> Result<Group> {
        self.groups.iter().find(|group| group.axis() == axis).cloned().ok_or_else(|| {
            error!(
                Config,
                NAME,
                "no axis is called {axis:?}; there are {:?}",
                self.groups.iter().map(Group::axis).collect::<Vec<_>>()
            )
        })
    }

    /// [`Group::exchange`] among all ranks.
    pub fn exchange(&self, label: &str, message: &[u8]) -> Result<Vec<Vec<u8>>> {
        let mut frames = Vec::new();
        let damaged = |cause| error!(Communication, label, "a message is damaged: {cause}");
        write_frame(&mut frames, message).map_err(damaged)?;
        for group in self.groups.iter().rev() {
            frames = group.exchange(label, &frames)?.concat();
        }
        let mut rest = &frames[..];
        (0..self.size()).map(|_| read_frame(&mut rest, frames.len() as u64).map_err(damaged)).collect()
    }

    /// [`Self::exchange`] of plain data.
    pub(crate) fn exchange_values<T: Serialize + DeserializeOwned>(&self, label: &str, own: &T) -> Result<Vec<T>> {
        as_json(label, own, |message| self.exchange(label, message))
    }

    /// `outcome`, unless that is fine and another rank's is not.
    pub(crate) fn agree<T>(&self, operation: &str, outcome: Result<T>) -> Result<T> {
        Group::all_agree(&self.groups, operation, outcome.as_ref().map(drop).map_err(Clone::clone)).and(outcome)
    }
}

fn worlds_of_threads(options: &MeshOptions, device: &Device, ranks: usize) -> Result<Vec<World>> {
    if let Some(transport @ (Transport::Mpi | Transport::Tcp)) = options.transport {
        transport.check()?;
        return Err(error!(Config, NAME, "{transport} connects processes; start them with a launcher such as mpirun"));
    }
    let devices = device.split(ranks)?;
    let [_, timeout] = options.limits()?;
    let endpoints = threads::endpoints(ranks, timeout).into_iter();
    Ok(endpoints.zip(&devices).map(|(endpoint, device)| World::over(endpoint, device, Transport::Threads)).collect())
}
