//! Ranks arranged along named axes, like PyTorch's `DeviceMesh`, and running them as threads of one process.

use std::fmt::Display;
use std::panic::resume_unwind;
use std::sync::OnceLock;
use std::thread;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::framing::{read_frame, write_frame};
use super::group::exchange_as_json;
use super::world::rank_count;
use super::{Group, MeshOptions, Transport, World, threads};
use crate::device::Device;
use crate::error::{Error, Result, ensure, error};

const NAME: &str = "Mesh";

/// One rank's view of all ranks: its device, and its group along each axis.
#[derive(Clone, Debug)]
pub struct Mesh {
    device: Device,
    /// One for each axis, the slowest-varying first.
    groups: Vec<Group>,
    transport: Option<Transport>,
    /// See [`World::fallback`].
    fallback: Option<String>,
}

impl Mesh {
    /// A mesh over groups of your own, or a single rank if there are none. The last axis varies fastest in
    /// [`Self::rank`].
    pub fn new(device: &Device, groups: Vec<Group>) -> Result<Self> {
        for (index, group) in groups.iter().enumerate() {
            let is_repeated = groups[..index].iter().any(|earlier| earlier.axis() == group.axis());
            ensure!(!is_repeated, Config, NAME, "two axes are called {:?}", group.axis());
        }
        Ok(Self { device: device.clone(), groups, transport: None, fallback: None })
    }

    pub(super) fn with_transport(self, transport: Transport, fallback: Option<String>) -> Self {
        Self { transport: Some(transport), fallback, ..self }
    }

    /// Runs `work` on one thread per rank of a mesh with these named sizes, and returns the results in rank order.
    ///
    /// The ranks divide `device` among them, as [`Device::split`] does. If one fails, the others' collectives fail
    /// too, and the first error is returned. It ignores any launcher; use [`World`] under one.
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
        let first_failed_rank = OnceLock::new();
        let run_rank = |world: World| {
            world.select_transport(options)?.run(axes, |mesh| {
                let result = work(mesh);
                if result.is_err() {
                    first_failed_rank.get_or_init(|| mesh.rank());
                }
                result
            })
        };

        let worlds = thread_worlds(options, device, rank_count(axes))?;
        let mut results = thread::scope(|scope| -> Result<Vec<_>> {
            let spawn = |world: World| {
                let builder = thread::Builder::new().name(format!("rank-{}", world.rank()));
                let thread = builder.spawn_scoped(scope, || run_rank(world));
                thread.map_err(|cause| error!(Device, NAME, "cannot start a thread for each rank: {cause}"))
            };
            let threads = worlds.into_iter().map(spawn).collect::<Result<Vec<_>>>()?;
            Ok(threads.into_iter().map(|thread| thread.join().unwrap_or_else(|panic| resume_unwind(panic))).collect())
        })?;

        // The other ranks' errors only follow from the first failure, so that is the one to return.
        if let Some(&rank) = first_failed_rank.get() {
            results.swap(0, rank);
        }
        results.into_iter().collect()
    }

    /// This rank's device.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// This rank's number in the whole mesh.
    pub fn rank(&self) -> usize {
        self.groups.iter().fold(0, |rank, group| rank * group.size() + group.rank())
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.groups.iter().map(Group::size).product()
    }

    /// The transport that carries the tensors, unless the groups are your own.
    pub fn transport(&self) -> Option<Transport> {
        self.transport
    }

    /// See [`World::fallback`].
    pub fn fallback(&self) -> Option<&str> {
        self.fallback.as_deref()
    }

    /// The ranks that differ from this one only along `axis`.
    pub fn group(&self, axis: &str) -> Result<Group> {
        let group = self.groups.iter().find(|group| group.axis() == axis);
        group.cloned().ok_or_else(|| {
            let axes: Vec<_> = self.groups.iter().map(Group::axis).collect();
            error!(Config, NAME, "no axis is called {axis:?}; there are {axes:?}")
        })
    }

    /// [`Group::exchange`] among all ranks.
    pub fn exchange(&self, label: &str, message: &[u8]) -> Result<Vec<Vec<u8>>> {
        let damaged = |cause| error!(Communication, label, "a message is damaged: {cause}");
        let mut frames = Vec::new();
        write_frame(&mut frames, message).map_err(damaged)?;
        // Gathering along the fastest-varying axis first leaves the frames in rank order.
        for group in self.groups.iter().rev() {
            frames = group.exchange(label, &frames)?.concat();
        }
        let mut unread = &frames[..];
        (0..self.size()).map(|_| read_frame(&mut unread, frames.len() as u64).map_err(damaged)).collect()
    }

    /// [`Group::all_gather_object`] among all ranks.
    pub(crate) fn all_gather_object<T: Serialize + DeserializeOwned>(&self, label: &str, value: &T) -> Result<Vec<T>> {
        exchange_as_json(label, value, |message| self.exchange(label, message))
    }

    /// Returns `result`, but makes every rank fail if any rank's is an error. See [`Group::propagate_errors`].
    pub(crate) fn propagate_errors<T>(&self, operation: &str, result: Result<T>) -> Result<T> {
        let status = result.as_ref().map(drop).map_err(Clone::clone);
        Group::propagate_errors(&self.groups, operation, status)?;
        result
    }
}

/// One world for each rank, connected as threads of this process.
fn thread_worlds(options: &MeshOptions, device: &Device, ranks: usize) -> Result<Vec<World>> {
    if let Some(transport @ (Transport::Mpi | Transport::Tcp)) = options.transport {
        transport.check()?;
        return Err(error!(Config, NAME, "{transport} connects processes; start them with a launcher such as mpirun"));
    }
    let devices = device.split(ranks)?;
    let endpoints = threads::endpoints(ranks, options.timeouts()?.call);
    let world = |(endpoint, device)| World::new(endpoint, device, Transport::Threads);
    Ok(endpoints.into_iter().zip(&devices).map(world).collect())
}
