//! The flags that every command takes, and the device and the ranks that they and a launcher describe.

use std::sync::Once;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};
use ottava::comm::{Launcher, MeshOptions, Settings, Transport, World};
use ottava::prelude::{Mesh, Parallel};
use ottava::{AttentionProducts, CpuOptions, Device, GemmKernel};

use crate::flags::at_least_one;
use crate::output::{self, log};

#[derive(Args)]
pub struct GlobalFlags {
    /// Where to run: auto, cpu, cuda or cuda:N. OTTAVA_DEVICE overrides auto
    #[arg(long, global = true, default_value = "auto")]
    device: String,
    /// Tensor-parallel ranks, as threads [default: 1, or a launcher's processes]
    #[arg(long, global = true, value_parser = at_least_one)]
    ranks: Option<usize>,
    /// Also shard the sequence over the ranks
    #[arg(long, global = true)]
    sequence_parallel: bool,
    /// The transport between ranks
    #[arg(long, global = true, ignore_case = true, value_name = "TRANSPORT", default_value = "auto")]
    comm: TransportName,
    /// How long a rank waits for a silent one [default: OTTAVA_TIMEOUT, or 120 at the start and 600 later]
    #[arg(long, global = true, value_name = "SECONDS", value_parser = parse_seconds)]
    timeout: Option<Duration>,
    /// CPU threads, shared among a machine's ranks [default: all]
    #[arg(long, global = true, value_parser = at_least_one)]
    threads: Option<usize>,
    /// Pins the GEMMs to portable, multistage, hopper or cublaslt [default: by the GPU and their size]
    #[arg(long, global = true, value_name = "KERNEL")]
    gemm: Option<GemmKernel>,
    /// The matrix products in the backward pass of Hopper's attention: 7, or 5 with an ordered sum [default: 7]
    #[arg(long, global = true, value_name = "N")]
    attention_products: Option<AttentionProducts>,
    /// Decides initial weights, data order, dropout and sampling
    #[arg(long, global = true, default_value_t = 0)]
    seed: u64,
    /// Write only JSON to standard output
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum TransportName {
    Auto,
    Threads,
    Nccl,
    Mpi,
    Tcp,
}

impl TransportName {
    /// `None` leaves the choice to the library.
    fn transport(self) -> Option<Transport> {
        match self {
            Self::Auto => None,
            Self::Threads => Some(Transport::Threads),
            Self::Nccl => Some(Transport::Nccl),
            Self::Mpi => Some(Transport::Mpi),
            Self::Tcp => Some(Transport::Tcp),
        }
    }
}

/// In a collective each rank hears from every other, so its time and memory grow with the square of the ranks.
const MAX_THREAD_RANKS: usize = 1024;

fn parse_seconds(text: &str) -> Result<Duration> {
    Duration::try_from_secs_f64(text.parse()?).ok().filter(|time| !time.is_zero()).context("use a positive number")
}

pub fn is_gpu(device: &Device) -> bool {
    device.card_name().is_some()
}

/// The sizes of the mesh's axes beside the tensor-parallel one.
#[derive(Clone, Copy)]
pub struct OuterRanks {
    pub pipeline: usize,
    pub data: usize,
    pub context: usize,
}

impl OuterRanks {
    pub fn data_parallel(data: usize) -> Self {
        Self { pipeline: 1, data, context: 1 }
    }

    fn product(self) -> usize {
        self.pipeline.saturating_mul(self.data).saturating_mul(self.context)
    }

    /// Each size with its flag.
    fn flags(self) -> [(&'static str, usize); 3] {
        [("--pipeline", self.pipeline), ("--data-parallel", self.data), ("--context-parallel", self.context)]
    }

    /// The axes that communicate most vary fastest, and so stay within a node.
    fn axes(self, tp_size: usize) -> [(&'static str, usize); 4] {
        [("pipeline", self.pipeline), ("data", self.data), ("context", self.context), ("tensor", tp_size)]
    }
}

/// Where a command runs. Its ranks are threads of this process, or else the processes that a launcher started.
pub struct Runtime {
    pub device: Device,
    /// The number of tensor-parallel ranks, which `--ranks` gives.
    pub tp_size: usize,
    pub outer_ranks: OuterRanks,
    pub is_sequence_parallel: bool,
    pub seed: u64,
    pub wants_json: bool,
    /// The kernel that `--gemm` pins.
    pub pinned_gemm: Option<GemmKernel>,
    /// What `--attention-products` asks for.
    pub attention_products: Option<AttentionProducts>,
    /// The transport that `--comm` asks for.
    pub requested_transport: Option<Transport>,
    /// The ranks on this machine.
    local_ranks: usize,
    mesh_options: MeshOptions,
    /// The connection to the other processes, if a launcher started this one.
    world: Option<World>,
    /// Keeps the note on a fallback from NCCL from being printed for every mesh.
    fallback_note: Once,
}

impl GlobalFlags {
    /// Opens the device, and joins the other processes if a launcher started several.
    pub fn connect(self, outer_ranks: OuterRanks, mut cpu_options: CpuOptions) -> Result<Runtime> {
        if let Some(kernel @ (GemmKernel::Portable | GemmKernel::Multistage)) = self.gemm {
            ensure!(
                self.attention_products.is_none(),
                "--gemm {kernel} turns off the kernels that --attention-products chooses between; use one of them"
            );
        }
        let transport = self.comm.transport();
        let needs_launcher = matches!(self.comm, TransportName::Mpi | TransportName::Tcp);
        let launcher = Launcher::detect()?.filter(|launcher| launcher.size() > 1 || needs_launcher);
        if let Some(launcher) = &launcher {
            output::set_rank(launcher.rank());
        }
        if let Some(transport) = transport {
            transport.check().with_context(|| format!("--comm {transport}"))?;
            ensure!(
                launcher.is_some() || !needs_launcher,
                "--comm {transport} connects processes; start them with a launcher such as mpirun"
            );
        }

        let tp_size = match &launcher {
            Some(launcher) => self.tp_size_under_launcher(launcher, outer_ranks)?,
            None => self.ranks.unwrap_or(1),
        };
        let ranks = tp_size.saturating_mul(outer_ranks.product());
        if let Some(threads) = self.threads {
            cpu_options = cpu_options.threads(threads);
        }
        let device = match &launcher {
            Some(launcher) => launcher.device(&self.device, cpu_options)?,
            None => Device::named(&self.device, cpu_options)?,
        };
        device.pin_gemm(self.gemm)?;
        device.set_attention_products(self.attention_products.unwrap_or_default())?;

        let mesh_options = MeshOptions::default().transport(transport).timeout(self.timeout);
        let world = match &launcher {
            Some(launcher) => Some(World::join(launcher, &device, &mesh_options)?),
            None => None,
        };
        Ok(Runtime {
            device,
            tp_size,
            outer_ranks,
            local_ranks: launcher.as_ref().map_or(ranks, Launcher::local_size),
            is_sequence_parallel: self.sequence_parallel,
            seed: self.seed,
            wants_json: self.json,
            pinned_gemm: self.gemm,
            attention_products: self.attention_products,
            requested_transport: transport,
            mesh_options,
            world,
            fallback_note: Once::new(),
        })
    }

    /// The launcher's world size decides the number of ranks, so `--ranks` can only agree with it.
    fn tp_size_under_launcher(&self, launcher: &Launcher, outer_ranks: OuterRanks) -> Result<usize> {
        let name = launcher.name();
        let world_size = launcher.size();
        let given = outer_ranks.flags().into_iter().filter(|&(_, size)| size > 1);
        ensure!(
            world_size.is_multiple_of(outer_ranks.product()),
            "{} does not divide the {world_size} processes that {name} started",
            given.map(|(flag, size)| format!("{flag} {size}")).collect::<Vec<_>>().join(" times ")
        );
        let tp_size = world_size / outer_ranks.product();
        let requested = self.ranks.unwrap_or(tp_size);
        ensure!(
            requested == tp_size,
            "--ranks is {requested}, but the {world_size} processes that {name} started make {tp_size}; leave it out"
        );
        Ok(tp_size)
    }
}

impl Runtime {
    /// Refuses more ranks than can run as threads.
    pub fn check_rank_count(&self) -> Result<()> {
        let ranks = self.local_ranks;
        ensure!(
            self.world.is_some() || ranks <= MAX_THREAD_RANKS,
            "{ranks} ranks; use 1 to {MAX_THREAD_RANKS} as threads, or start them as processes with a launcher"
        );
        Ok(())
    }

    /// Whether this is the process that prints and writes results.
    pub fn is_main_process(&self) -> bool {
        self.world.as_ref().is_none_or(|world| world.rank() == 0)
    }

    /// Whether a launcher has started this process, and so perhaps others.
    pub fn has_other_processes(&self) -> bool {
        self.world.is_some()
    }

    /// Whether work can run on `tp_size` ranks. A launcher's other processes repeat it, in groups of that size.
    pub fn supports_tp_size(&self, tp_size: usize) -> bool {
        self.world.as_ref().is_none_or(|world| world.size().is_multiple_of(tp_size))
    }

    /// Whether each rank has the memory of [`Self::device`] to itself. Ranks that are threads on a CPU all share it.
    pub fn has_device_per_rank(&self) -> bool {
        self.world.is_some() || is_gpu(&self.device)
    }

    /// The ranks that together hold one copy of a model.
    pub fn ranks_per_copy(&self) -> usize {
        self.tp_size * self.outer_ranks.pipeline * self.outer_ranks.context
    }

    /// Each rank's share of this machine's memory.
    pub fn host_memory_per_rank(&self) -> Result<u64> {
        Ok((CpuOptions::default().threads(1).build()?.memory().limit / self.local_ranks) as u64)
    }

    /// Runs `work` on each rank of a mesh with the axes `pipeline`, `data`, `context` and `tensor`. Returns the results
    /// of this process's ranks, in their order.
    pub fn run_on_mesh<T: Send>(
        &self,
        device: &Device,
        tp_size: usize,
        work: impl Fn(&Mesh, &Parallel) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        let run_rank = |mesh: &Mesh| {
            if let Some((reason, transport)) = mesh.fallback().zip(mesh.transport()) {
                self.fallback_note.call_once(|| log(format_args!("Falling back from NCCL to {transport}: {reason}")));
            }
            let group = mesh.group("tensor")?;
            let parallel = if self.is_sequence_parallel { Parallel::sequence(group) } else { Parallel::tensor(group) };
            work(mesh, &parallel)
        };
        if let Some(world) = &self.world {
            let OuterRanks { pipeline, context, .. } = self.outer_ranks;
            let axes =
                OuterRanks { data: world.size() / (pipeline * context * tp_size), ..self.outer_ranks }.axes(tp_size);
            return Ok(vec![world.run(&axes, run_rank)?]);
        }

        let mut options = self.mesh_options.clone();
        if *device != self.device {
            // A reference run on another device, such as the CPU, cannot use the transport chosen for this one.
            options = options.transport(None);
        }
        Mesh::run_with(&options, device, &self.outer_ranks.axes(tp_size), run_rank)
    }

    /// Like [`Self::run_on_mesh`], for work that needs only its rank's handle on `device`.
    pub fn run_on_ranks<T: Send>(
        &self,
        device: &Device,
        tp_size: usize,
        work: impl Fn(&Device, &Parallel) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        self.run_on_mesh(device, tp_size, |mesh, parallel| {
            // A launcher's mesh stays on the device that the process joined with, which `device` need not be.
            let rank_device = if self.world.is_some() { device } else { mesh.device() };
            work(rank_device, parallel)
        })
    }

    /// Replaces each of `values` with its maximum over all processes. A positive NaN counts as the largest.
    pub fn all_reduce_max<'a>(&self, values: impl Iterator<Item = &'a mut f64>) -> Result<()> {
        let Some(world) = &self.world else { return Ok(()) };
        let mut values: Vec<_> = values.collect();
        let local_message: Vec<_> = values.iter().flat_map(|value| value.to_le_bytes()).collect();
        for message in world.exchange(&format!("the largest of {} results", values.len()), &local_message)? {
            let (remote_values, _) = message.as_chunks();
            for (value, remote_value) in values.iter_mut().zip(remote_values) {
                **value = std::cmp::max_by(**value, f64::from_le_bytes(*remote_value), f64::total_cmp);
            }
        }
        Ok(())
    }

    /// Whether `condition` is true in any process. It is a collective, so every process must call it.
    pub fn is_true_in_any_process(&self, condition: bool) -> Result<bool> {
        let mut flag = f64::from(condition);
        self.all_reduce_max(std::iter::once(&mut flag))?;
        Ok(flag > 0.0)
    }

    /// Fails in every process unless all have the same `settings`, and names those that differ. All must call it.
    pub fn check_settings(&self, settings: &Settings) -> Result<()> {
        let Some(world) = &self.world else { return Ok(()) };
        Ok(world.check_settings(settings)?)
    }

    /// Fails in every process unless all run `command`, and lay their ranks out alike.
    pub fn check_command(&self, command: &str) -> Result<()> {
        let mut settings = Settings::default()
            .with("the command", command)
            .with("--sequence-parallel", self.is_sequence_parallel && self.tp_size > 1);
        for (flag, size) in self.outer_ranks.flags() {
            settings = settings.with(flag, size);
        }
        self.check_settings(&settings)
    }

    /// Tells the other processes why this one gives up.
    pub fn abort(&self, reason: &str) {
        if let Some(world) = &self.world {
            world.abort(reason);
        }
    }

    /// Describes the device and the ranks, for logs and plot titles.
    pub fn describe(&self) -> String {
        let device = &self.device;
        let mut text = match device.instruction_set() {
            Some(instruction_set) => format!("{device} ({instruction_set}, {} threads)", device.threads()),
            None => format!("{device} ({})", device.card_name().unwrap_or_default()),
        };
        if self.tp_size > 1 {
            let ranks =
                if self.is_sequence_parallel { "ranks with sequence parallelism" } else { "tensor-parallel ranks" };
            text += &format!(", {} {ranks}", self.tp_size);
        }
        let OuterRanks { pipeline, data, context } = self.outer_ranks;
        for (size, what) in
            [(context, "context-parallel ranks"), (pipeline, "pipeline ranks"), (data, "data-parallel copies")]
        {
            if size > 1 {
                text += &format!(", {size} {what}");
            }
        }
        if let Some(world) = &self.world {
            text += &format!(", as processes over {}", world.transport());
        }
        text
    }
}
