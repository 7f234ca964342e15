//! The flags that every command takes, and the ranks that they and a launcher describe.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};
use ottava::comm::{Launcher, MeshOptions, Transport, World};
use ottava::prelude::{Mesh, Parallel};
use ottava::{CpuOptions, Device, GemmKernel};

use crate::flags::at_least_one;
use crate::output::{self, log};

#[derive(Args)]
#[command(next_help_heading = "Shared options")]
pub struct SharedFlags {
    /// auto, cpu, cuda or cuda:N. OTTAVA_DEVICE overrides auto
    #[arg(long, global = true, default_value = "auto")]
    device: String,
    /// Tensor-parallel ranks, as threads [default: 1, or a launcher's processes]
    #[arg(long, global = true, value_parser = at_least_one)]
    ranks: Option<usize>,
    /// Also shard the sequence over the ranks
    #[arg(long, global = true)]
    sequence_parallel: bool,
    /// The transport between ranks
    #[arg(long, global = true, ignore_case = true, default_value = "auto")]
    comm: Comm,
    /// How long a rank waits for a silent one [default: OTTAVA_TIMEOUT, or 120 at the start and 600 later]
    #[arg(long, global = true, value_name = "SECONDS", value_parser = seconds)]
    timeout: Option<Duration>,
    /// CPU threads, shared among a machine's ranks [default: all]
    #[arg(long, global = true, value_parser = at_least_one)]
    threads: Option<usize>,
    /// Pins a GPU's matrix products to portable, hopper or cublaslt [default: by the GPU and their size]
    #[arg(long, global = true)]
    gemm: Option<GemmKernel>,
    /// Decides initial weights, data order, dropout and sampling
    #[arg(long, global = true, default_value_t = 0)]
    seed: u64,
    /// Write only JSON to standard output
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Comm {
    Auto,
    Threads,
    Nccl,
    Mpi,
    Tcp,
}

fn seconds(text: &str) -> Result<Duration> {
    Duration::try_from_secs_f64(text.parse()?).ok().filter(|time| !time.is_zero()).context("use a positive number")
}

pub struct Shared {
    pub device: Device,
    /// The tensor-parallel ones.
    pub ranks: usize,
    /// The data-parallel copies of those.
    pub replicas: usize,
    pub sequence_parallel: bool,
    pub seed: u64,
    pub json: bool,
    /// What `--gemm` pins.
    pub gemm: Option<GemmKernel>,
    /// What `--comm` asks for.
    pub transport: Option<Transport>,
    options: MeshOptions,
    /// Under a launcher.
    world: Option<World>,
    has_announced: std::sync::Once,
}

impl SharedFlags {
    /// Joins the other processes, if a launcher started several.
    pub fn connect(self, replicas: usize) -> Result<Shared> {
        let transport = match self.comm {
            Comm::Auto => None,
            Comm::Threads => Some(Transport::Threads),
            Comm::Nccl => Some(Transport::Nccl),
            Comm::Mpi => Some(Transport::Mpi),
            Comm::Tcp => Some(Transport::Tcp),
        };
        let needs_launcher = matches!(self.comm, Comm::Mpi | Comm::Tcp);
        let launcher = Launcher::detect()?.filter(|launcher| launcher.size() > 1 || needs_launcher);
        launcher.as_ref().inspect(|launcher| output::set_rank(launcher.rank()));
        if let Some(transport) = transport {
            transport.check().with_context(|| format!("--comm {transport}"))?;
            ensure!(
                launcher.is_some() || !needs_launcher,
                "--comm {transport} connects processes; start them with a launcher such as mpirun"
            );
        }
        let cpu = self.threads.map_or_else(CpuOptions::default, |threads| CpuOptions::default().threads(threads));
        let (device, ranks) = match &launcher {
            None => (Device::named(&self.device, cpu)?, self.ranks.unwrap_or(1)),
            Some(launcher) => {
                let name = launcher.name();
                let size = launcher.size();
                ensure!(
                    size.is_multiple_of(replicas),
                    "--data-parallel {replicas} does not divide the {size} processes that {name} started"
                );
                let ranks = size / replicas;
                let asked = self.ranks.unwrap_or(size / replicas);
                ensure!(
                    asked == ranks,
                    "--ranks is {asked}, but the {size} processes that {name} started make {ranks}; leave it out"
                );
                (launcher.device(&self.device, cpu)?, ranks)
            }
        };
        device.pin_gemm(self.gemm)?;
        let options = MeshOptions::default().transport(transport).timeout(self.timeout);
        let world = launcher.map(|launcher| World::join(&launcher, &device, &options)).transpose()?;
        let Self { sequence_parallel, seed, json, gemm, .. } = self;
        Ok(Shared {
            device,
            ranks,
            replicas,
            sequence_parallel,
            seed,
            json,
            gemm,
            transport,
            options,
            world,
            has_announced: std::sync::Once::new(),
        })
    }
}

impl Shared {
    /// Whether this process prints and writes results.
    pub fn is_first(&self) -> bool {
        self.world.as_ref().is_none_or(|world| world.rank() == 0)
    }

    /// Whether work can run on this many of the ranks. Processes that are left over repeat it, in sets of that size.
    pub fn can_use(&self, ranks: usize) -> bool {
        self.world.as_ref().is_none_or(|world| world.size().is_multiple_of(ranks))
    }

    /// The most devices, each with the memory of [`Self::device`], that one model is spread over.
    pub fn devices_per_model(&self) -> usize {
        if self.world.is_some() || self.device.card_name().is_some() { self.ranks } else { 1 }
    }

    /// Runs `work` on a mesh with the axes `data` and `tensor`, and returns the results of this process's ranks in order.
    pub fn on_mesh<T: Send>(
        &self,
        device: &Device,
        ranks: usize,
        work: impl Fn(&Mesh, &Parallel) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        let work = |mesh: &Mesh| {
            if let Some((reason, transport)) = mesh.fallback().zip(mesh.transport()) {
                self.has_announced.call_once(|| log(format_args!("Falling back from NCCL to {transport}: {reason}")));
            }
            let group = mesh.group("tensor")?;
            work(mesh, &if self.sequence_parallel { Parallel::sequence(group) } else { Parallel::tensor(group) })
        };
        match &self.world {
            Some(world) => Ok(vec![world.run(&[("data", world.size() / ranks), ("tensor", ranks)], work)?]),
            None => {
                // A reference on another device cannot use this one's transport.
                let options =
                    if *device == self.device { self.options.clone() } else { self.options.clone().transport(None) };
                Mesh::run_with(&options, device, &[("data", self.replicas), ("tensor", ranks)], work)
            }
        }
    }

    /// [`Self::on_mesh`] for work that needs only its part of `device`.
    pub fn on_ranks<T: Send>(
        &self,
        device: &Device,
        ranks: usize,
        work: impl Fn(&Device, &Parallel) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        self.on_mesh(device, ranks, |mesh, parallel| {
            work(if self.world.is_some() { device } else { mesh.device() }, parallel)
        })
    }

    /// Replaces each of `values` with the largest that any process has there. In the total order NaN is the largest.
    pub fn take_largest<'a>(&self, values: impl Iterator<Item = &'a mut f64>) -> Result<()> {
        let (Some(world), mut values) = (&self.world, values.collect::<Vec<_>>()) else { return Ok(()) };
        let own: Vec<_> = values.iter().flat_map(|value| value.to_le_bytes()).collect();
        for message in world.exchange(&format!("the largest of {} results", values.len()), &own)? {
            for (value, theirs) in values.iter_mut().zip(message.as_chunks().0) {
                **value = std::cmp::max_by(**value, f64::from_le_bytes(*theirs), f64::total_cmp);
            }
        }
        Ok(())
    }

    /// Whether `holds` is true in any process. All must call it.
    pub fn in_any_process(&self, holds: bool) -> Result<bool> {
        let mut anywhere = f64::from(holds);
        self.take_largest([&mut anywhere].into_iter())?;
        Ok(anywhere > 0.0)
    }

    /// Tells the other processes why this one gives up.
    pub fn abort(&self, reason: &str) {
        self.world.as_ref().inspect(|world| world.abort(reason));
    }

    /// Where the work runs, for people.
    pub fn describe(&self) -> String {
        let device = &self.device;
        let kind = device.instruction_set().map(|set| format!("{set}, {} threads", device.threads()));
        let mut text = format!("{device} ({})", kind.as_deref().or(device.card_name()).unwrap_or_default());
        match (self.ranks, self.sequence_parallel) {
            (1, _) => {}
            (ranks, true) => text += &format!(", {ranks} ranks with sequence parallelism"),
            (ranks, false) => text += &format!(", {ranks} tensor-parallel ranks"),
        }
        text.extend((self.replicas > 1).then(|| format!(", {} data-parallel copies", self.replicas)));
        text.extend(self.world.as_ref().map(|world| format!(", as processes over {}", world.transport())));
        text
    }
}
