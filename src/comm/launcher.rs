//! Reading a process's rank and the world size from the environment variables of mpirun, srun and torchrun.

use std::ops::RangeInclusive;

use super::rendezvous::RendezvousConfig;
use crate::device::{CpuOptions, Device};
use crate::error::{Result, ensure, error};

const NAME: &str = "launcher";
const MAX_PROCESSES: usize = 4096;
/// torchrun's default for `MASTER_PORT`.
const DEFAULT_PORT: u16 = 29500;
/// Slurm's batch and interactive shells have step numbers from here on.
const FIRST_SHELL_STEP: u64 = 0xffff_fff0;

/// The names of one launcher's variables. Of several names for one thing, the first that is set counts.
struct LauncherVariables {
    launcher: &'static str,
    rank: &'static str,
    size: &'static [&'static str],
    local_rank: &'static [&'static str],
    local_size: &'static [&'static str],
}

/// Launchers can be nested, and the innermost counts. So they are in that order: srun may start mpirun, and either may
/// start torchrun.
static LAUNCHERS: [LauncherVariables; 5] = [
    LauncherVariables {
        launcher: "torchrun",
        rank: "RANK",
        size: &["WORLD_SIZE"],
        local_rank: &["LOCAL_RANK"],
        local_size: &["LOCAL_WORLD_SIZE", "LOCAL_SIZE"],
    },
    LauncherVariables {
        launcher: "mpirun",
        rank: "OMPI_COMM_WORLD_RANK",
        size: &["OMPI_COMM_WORLD_SIZE"],
        local_rank: &["OMPI_COMM_WORLD_LOCAL_RANK"],
        local_size: &["OMPI_COMM_WORLD_LOCAL_SIZE"],
    },
    LauncherVariables {
        launcher: "mpirun",
        rank: "MV2_COMM_WORLD_RANK",
        size: &["MV2_COMM_WORLD_SIZE"],
        local_rank: &["MV2_COMM_WORLD_LOCAL_RANK"],
        local_size: &["MV2_COMM_WORLD_LOCAL_SIZE"],
    },
    LauncherVariables {
        launcher: "mpirun",
        rank: "PMI_RANK",
        size: &["PMI_SIZE"],
        local_rank: &["MPI_LOCALRANKID", "PALS_LOCAL_RANKID", "SLURM_LOCALID"],
        local_size: &["MPI_LOCALNRANKS", "PALS_LOCAL_SIZE"],
    },
    LauncherVariables {
        launcher: "srun",
        rank: "SLURM_PROCID",
        size: &["SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"],
        local_rank: &["SLURM_LOCALID"],
        local_size: &[],
    },
];

/// This process's place in a job that mpirun, srun or torchrun started.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Launcher {
    name: &'static str,
    rank: usize,
    size: usize,
    local_rank: usize,
    local_size: usize,
    /// Whether the launcher gave this process cores of its own.
    has_own_cores: bool,
    /// Whether an MPI library can reach the other processes.
    pub(super) supports_mpi: bool,
    /// `None` if no variable names rank 0's host.
    pub(super) rendezvous: Option<RendezvousConfig>,
}

/// A variable that is set, with its trimmed value, which is not empty.
struct Variable<'a> {
    name: &'a str,
    value: String,
}

struct Environment<'a> {
    lookup: &'a dyn Fn(&str) -> Option<String>,
}

impl Environment<'_> {
    /// The first of `names` that is set and not blank.
    fn first_set<'a>(&self, names: &[&'a str]) -> Option<Variable<'a>> {
        names.iter().find_map(|&name| {
            let value = (self.lookup)(name)?.trim().to_owned();
            if value.is_empty() { None } else { Some(Variable { name, value }) }
        })
    }

    fn has_any(&self, names: &[&str]) -> bool {
        self.first_set(names).is_some()
    }

    fn text(&self, names: &[&str]) -> Option<String> {
        self.first_set(names).map(|variable| variable.value)
    }

    /// A value that is set, but is no number in `range`, is an error.
    fn number(&self, names: &[&str], range: RangeInclusive<usize>) -> Result<Option<usize>> {
        let Some(Variable { name, value }) = self.first_set(names) else { return Ok(None) };
        let number = value.parse().ok().filter(|number| range.contains(number));
        let (min, max) = range.into_inner();
        ensure!(number.is_some(), Config, NAME, "{name} is {value:?}; use a number from {min} to {max}");
        Ok(number)
    }

    /// The innermost launcher that has set both a rank and a size.
    fn find_launcher(&self) -> Option<&'static LauncherVariables> {
        LAUNCHERS.iter().find(|variables| {
            let is_set = self.has_any(variables.size) && self.has_any(&[variables.rank]);
            is_set && !(variables.launcher == "srun" && self.is_slurm_shell())
        })
    }

    /// Fails if a variable says that this is one of several processes, though no launcher's set is complete. Each
    /// process would otherwise run the whole job by itself.
    fn check_no_partial_launch(&self) -> Result<()> {
        let size = self.first_set(&["WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"]).filter(|size| size.value != "1");
        let rank = self.first_set(&["PMIX_RANK", "PMI_RANK", "OMPI_COMM_WORLD_RANK"]);
        match size.or(rank) {
            Some(Variable { name, value }) => Err(error!(
                Config,
                NAME, "{name} is {value:?}, but the rank and the size are not both set; set RANK and WORLD_SIZE"
            )),
            None => Ok(()),
        }
    }

    /// The script of `sbatch` and the shell of `salloc` see the job's task count, but are one process.
    fn is_slurm_shell(&self) -> bool {
        match self.text(&["SLURM_STEP_ID", "SLURM_STEPID"]) {
            Some(step) => !step.parse::<u64>().is_ok_and(|step| step < FIRST_SHELL_STEP),
            None => self.text(&["ENVIRONMENT"]).as_deref() == Some("BATCH"),
        }
    }

    /// The largest number of tasks on any node, from a list such as `4(x2),3`.
    fn slurm_max_tasks_per_node(&self) -> Option<usize> {
        let list = self.text(&["SLURM_STEP_TASKS_PER_NODE"])?;
        list.split(',').filter_map(|entry| entry.split('(').next()?.parse().ok()).max()
    }

    /// A port below those that the system hands out, and different for Slurm jobs and steps that share a node.
    fn slurm_port(&self) -> Option<u16> {
        let id = |name| self.text(&[name])?.parse::<u32>().ok().map(u64::from);
        let job = id("SLURM_JOB_ID")?;
        let step = id("SLURM_STEP_ID").unwrap_or(0);
        Some((20_000 + (job * 7 + step) % 9_000) as u16)
    }

    /// A string that is the same for all processes of this launch.
    fn job_id(&self) -> String {
        // Under torchrun, each node's processes may belong to a Slurm step of their own, so Slurm's ids are left out.
        let names: &[&str] = if self.has_any(&["TORCHELASTIC_RUN_ID"]) {
            &["TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"]
        } else {
            &["SLURM_JOB_ID", "SLURM_STEP_ID", "TORCHELASTIC_RESTART_COUNT"]
        };
        names.iter().filter_map(|&name| self.text(&[name])).collect::<Vec<_>>().join(".")
    }

    fn rendezvous(&self) -> Result<Option<RendezvousConfig>> {
        let node_list = self.text(&["SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST"]);
        let Some(host) = self.text(&["MASTER_ADDR"]).or(node_list.as_deref().map(first_host)) else { return Ok(None) };
        let port = match self.number(&["MASTER_PORT"], 1..=u16::MAX.into())? {
            Some(port) => port as u16,
            None => self.slurm_port().unwrap_or(DEFAULT_PORT),
        };
        let has_store = self.text(&["TORCHELASTIC_USE_AGENT_STORE"]).as_deref() == Some("True");
        Ok(Some(RendezvousConfig { host, port, has_store, job_id: self.job_id() }))
    }
}

/// The first host of a Slurm node list. That of `rack[1-2]n[01-04,07],login` is `rack1n01`.
fn first_host(node_list: &str) -> String {
    let mut host = String::new();
    let mut is_in_brackets = false;
    let mut is_past_first_number = false;
    for character in node_list.chars() {
        match character {
            '[' | ']' => {
                is_in_brackets = character == '[';
                is_past_first_number = false;
            }
            ',' | '-' if is_in_brackets => is_past_first_number = true,
            ',' => break,
            _ if is_past_first_number => {}
            _ => host.push(character),
        }
    }
    host
}

impl Launcher {
    /// The launcher that this process's variables name, if any. Variables that do not fit together are an error.
    pub fn detect() -> Result<Option<Self>> {
        Self::from_variables(|name| std::env::var_os(name).map(|value| value.to_string_lossy().into_owned()))
    }

    /// Like [`Self::detect`], but `lookup` gives the value of each variable.
    pub fn from_variables(lookup: impl Fn(&str) -> Option<String>) -> Result<Option<Self>> {
        let environment = Environment { lookup: &lookup };
        let Some(variables) = environment.find_launcher() else {
            environment.check_no_partial_launch()?;
            return Ok(None);
        };

        let size = environment.number(variables.size, 1..=MAX_PROCESSES)?.unwrap_or(1);
        let rank = environment.number(&[variables.rank], 0..=size - 1)?.unwrap_or(0);
        let local_rank = environment.number(variables.local_rank, 0..=size - 1)?.unwrap_or(rank);
        let local_sizes = local_rank + 1..=size;
        let local_size = match environment.number(variables.local_size, local_sizes.clone())? {
            Some(local_size) => local_size,
            None => environment.slurm_max_tasks_per_node().filter(|tasks| local_sizes.contains(tasks)).unwrap_or(size),
        };

        let is_under_torchrun = environment.has_any(&["TORCHELASTIC_RUN_ID"]);
        let has_mpi_rank =
            environment.has_any(&["OMPI_COMM_WORLD_RANK", "MV2_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK"]);
        Ok(Some(Self {
            name: variables.launcher,
            rank,
            size,
            local_rank,
            local_size,
            has_own_cores: variables.launcher == "srun" && environment.has_any(&["SLURM_CPUS_PER_TASK"]),
            supports_mpi: has_mpi_rank && !is_under_torchrun,
            rendezvous: environment.rendezvous()?,
        }))
    }

    /// `mpirun`, `srun`, or `torchrun` for any launcher with its variables.
    pub fn name(&self) -> &str {
        self.name
    }

    /// This process's rank in the job.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of processes, which is at most 4096.
    pub fn size(&self) -> usize {
        self.size
    }

    /// This process's rank among those on its machine.
    pub fn local_rank(&self) -> usize {
        self.local_rank
    }

    /// The number of processes on this machine, or of all processes if the launcher does not say.
    pub fn local_size(&self) -> usize {
        self.local_size
    }

    /// Like [`Device::named`], for this process: its share of the machine's threads and memory, or the GPU of its local
    /// rank. Local ranks wrap around if there are fewer GPUs.
    pub fn device(&self, name: &str, cpu: CpuOptions) -> Result<Device> {
        let sharing_processes = if self.has_own_cores { 1 } else { self.local_size };
        let cpu = cpu.share_of_rank(self.local_rank, sharing_processes);
        Device::named_for_local_rank(name, cpu, self.local_rank)
    }
}
