//! All ranks of a job, as one of them sees them.

use std::fmt::{self, Display};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::time::Duration;

use super::host::HostCommunicator;
use super::mailbox::{Endpoint, Mailbox, Wire};
use super::nccl::{self, NcclCommunicator};
use super::tcp::Tcp;
use super::{Communicator, Group, Launcher, Mesh, MeshOptions, Transport, rendezvous, threads};
use crate::device::Device;
use crate::error::{Error, Result, ensure, error};

const NAME: &str = "World";

/// This process's connection to the others of its job. Dropping it waits until they have ended too, or one has failed.
///
/// ```no_run
/// use ottava::CpuOptions;
/// use ottava::comm::{Launcher, MeshOptions, World};
///
/// let launcher = Launcher::detect()?.expect("start this with mpirun");
/// let device = launcher.device("auto", CpuOptions::default())?;
/// let world = World::join(&launcher, &device, &MeshOptions::default())?;
/// world.run(&[("tensor", world.size())], |mesh| mesh.exchange("a greeting", b"hello"))?;
/// # Ok::<(), ottava::Error>(())
/// ```
pub struct World {
    host: HostCommunicator,
    device: Device,
    transport: Transport,
    fallback: Option<String>,
}

impl World {
    /// Connects to the other processes, which must all call it. It fails if no transport can serve this launch.
    ///
    /// With MPI, a process can join only once, unless you initialise MPI yourself with `MPI_THREAD_MULTIPLE`.
    pub fn join(launcher: &Launcher, device: &Device, options: &MeshOptions) -> Result<Self> {
        let [start, timeout] = options.limits()?;
        let rank = launcher.rank();
        let size = launcher.size();
        options.transport.map_or(Ok(()), Transport::check)?;
        if size == 1 {
            return Self::over(threads::endpoints(1, timeout).remove(0), device, Transport::Threads).choose(options);
        }
        let mailbox = Arc::default();
        let between_hosts = host_transport(launcher, device, options.transport)?;
        let wire = connect(launcher, between_hosts, &mailbox, [start, timeout])?;
        Self::over(Endpoint { rank, size, timeout, mailbox, wire }, device, between_hosts).choose(options)
    }

    pub(super) fn over(endpoint: Endpoint, device: &Device, transport: Transport) -> Self {
        Self { host: HostCommunicator::of_all(endpoint), device: device.clone(), transport, fallback: None }
    }

    /// Takes NCCL if it is wanted and every rank can. All ranks must call it.
    pub(super) fn choose(mut self, options: &MeshOptions) -> Result<Self> {
        let is_needed = options.transport == Some(Transport::Nccl);
        let is_wanted = is_needed || (options.transport.is_none() && self.device.card_name().is_some());
        if self.transport != Transport::Threads {
            self.host.exchange(if is_wanted { "a start on GPUs" } else { "a start without NCCL" }, &[])?;
        }
        if !is_wanted || (self.size() == 1 && !is_needed) {
            return Ok(self);
        }
        match nccl::obstacle(&self.host, &self.device)? {
            None => self.transport = Transport::Nccl,
            Some(obstacle) => {
                ensure!(!is_needed, Config, NAME, "NCCL cannot serve: {obstacle}");
                let has_fallback = self.transport != Transport::Tcp;
                ensure!(
                    has_fallback,
                    Config,
                    NAME,
                    "NCCL cannot serve ({obstacle}), nor can MPI; ask for the transport tcp"
                );
                self.fallback = Some(obstacle);
            }
        }
        Ok(self)
    }

    /// This process's number.
    pub fn rank(&self) -> usize {
        self.host.rank()
    }

    /// The number of processes.
    pub fn size(&self) -> usize {
        self.host.size()
    }

    /// This rank's device.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// What carries the tensors.
    pub fn transport(&self) -> Transport {
        self.transport
    }

    /// Why GPUs use a slower transport than NCCL, if that was not asked for. Tell your user.
    pub fn fallback(&self) -> Option<&str> {
        self.fallback.as_deref()
    }

    /// Runs `work` on this rank of a mesh with these named sizes, whose product is the number of processes.
    ///
    /// If `work` fails or panics, the other ranks' calls fail with the cause, and this world makes no more.
    pub fn run<T, E: From<Error> + Display>(
        &self,
        axes: &[(&str, usize)],
        work: impl FnOnce(&Mesh) -> Result<T, E>,
    ) -> Result<T, E> {
        let mesh = self.mesh(axes).inspect_err(|cause| self.abort(&cause.to_string()))?;
        match catch_unwind(AssertUnwindSafe(|| work(&mesh))) {
            Ok(result) => result.inspect_err(|cause| self.abort(&format!("{cause:#}"))),
            Err(panic) => {
                let message =
                    panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
                self.abort(&format!("it has panicked: {}", message.unwrap_or("without a message")));
                resume_unwind(panic)
            }
        }
    }

    /// [`Group::exchange`] among all processes.
    pub fn exchange(&self, label: &str, message: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.host.exchange(label, message)
    }

    /// Makes the other ranks' calls fail with `reason`, for a failure outside [`Self::run`].
    pub fn abort(&self, reason: &str) {
        self.host.abort(reason);
    }

    fn mesh(&self, axes: &[(&str, usize)]) -> Result<Mesh> {
        let rank = self.rank();
        let size = self.size();
        let mut stride = self.size();
        ensure!(
            ranks_of(axes) == size,
            Config,
            NAME,
            "the axes {axes:?} have {} ranks, but there are {size}",
            ranks_of(axes)
        );
        if !self.host.endpoint.wire.is_in_process() {
            self.host.exchange(&format!("a mesh of {axes:?}"), &[])?;
        }
        let group = |&(axis, length): &(&str, usize)| {
            stride /= length;
            let first = rank - rank / stride % length * stride;
            let host = self.host.among(&(0..length).map(|index| first + index * stride).collect::<Vec<_>>());
            match self.transport {
                Transport::Nccl => Group::boxed(axis, NcclCommunicator::over(host, &self.device)?),
                _ => Group::new(axis, host),
            }
        };
        let mesh = Mesh::new(&self.device, axes.iter().map(group).collect::<Result<_>>()?)?;
        Ok(mesh.carried_by(self.transport, self.fallback.clone()))
    }
}

impl Drop for World {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.abort("it has panicked");
        }
        self.host.endpoint.close();
    }
}

pub(super) fn ranks_of(axes: &[(&str, usize)]) -> usize {
    axes.iter().fold(1, |ranks, axis| ranks.saturating_mul(axis.1))
}

/// What will connect the hosts. It is decided before any waiting, so that a hopeless launch is refused at once.
fn host_transport(launcher: &Launcher, device: &Device, wanted: Option<Transport>) -> Result<Transport> {
    let no_mpi = Transport::Mpi.check().err();
    let name = launcher.name();
    let size = launcher.size();
    let no_mpi =
        no_mpi.map(|cause| cause.to_string()).or((!launcher.serves_mpi).then(|| format!("{name} has not set up MPI")));
    let refuse =
        |cause: &str| Err(error!(Config, NAME, "{name} started {size} processes, which cannot be connected: {cause}"));
    let no_address = "no address is known; set MASTER_ADDR to rank 0's host";
    match (wanted, device.card_name().is_some(), no_mpi) {
        (Some(Transport::Threads), ..) => refuse("threads serve only one process"),
        (Some(Transport::Nccl), false, _) => refuse(&format!("NCCL needs GPUs, but the device is {device}")),
        (Some(Transport::Tcp), ..) | (None | Some(Transport::Nccl), true, Some(_)) => {
            if launcher.meeting.is_some() {
                Ok(Transport::Tcp)
            } else {
                refuse(no_address)
            }
        }
        (.., None) => Ok(Transport::Mpi),
        (.., Some(cause)) => refuse(&format!("{cause}. Start them with mpirun, or ask for the transport tcp")),
    }
}

fn connect(
    launcher: &Launcher,
    transport: Transport,
    mailbox: &Arc<Mailbox>,
    [start, timeout]: [Duration; 2],
) -> Result<Box<dyn Wire>> {
    match (transport, &launcher.meeting) {
        #[cfg(feature = "mpi")]
        (Transport::Mpi, _) => Ok(Box::new(super::mpi::Mpi::start(launcher, mailbox, start)?)),
        (Transport::Tcp, Some(meeting)) => {
            let wire =
                rendezvous::connect(launcher, meeting, start).and_then(|streams| Tcp::new(streams, mailbox, timeout));
            Ok(Box::new(wire.map_err(|cause| error!(Communication, NAME, "{cause}"))?))
        }
        _ => unreachable!("the transport was checked"),
    }
}

impl fmt::Debug for World {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("World")
            .field("rank", &self.rank())
            .field("size", &self.size())
            .field("device", &self.device)
            .field("transport", &self.transport)
            .finish_non_exhaustive()
    }
}
