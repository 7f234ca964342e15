//! What mpirun, srun and torchrun tell a process.

use super::rendezvous::Meeting;
use crate::device::{CpuOptions, Device};
use crate::error::{Result, ensure, error};

const NAME: &str = "launcher";
const MAX_PROCESSES: usize = 4096;
const DEFAULT_PORT: u16 = 29500;
/// Slurm's batch and interactive shells have step numbers from here on.
const FIRST_SHELL_STEP: u64 = 0xffff_fff0;

/// One launcher's variables. Of several names for one thing, the first that is set counts.
struct Variables {
    launcher: &'static str,
    rank: &'static str,
    size: &'static [&'static str],
    local_rank: &'static [&'static str],
    local_size: &'static [&'static str],
}

/// Inner launchers come first: srun may start mpirun, and either may start torchrun.
const KNOWN: [Variables; 5] = [
    Variables {
        launcher: "torchrun",
        rank: "RANK",
        size: &["WORLD_SIZE"],
        local_rank: &["LOCAL_RANK"],
        local_size: &["LOCAL_WORLD_SIZE", "LOCAL_SIZE"],
    },
    Variables {
        launcher: "mpirun",
        rank: "OMPI_COMM_WORLD_RANK",
        size: &["OMPI_COMM_WORLD_SIZE"],
        local_rank: &["OMPI_COMM_WORLD_LOCAL_RANK"],
        local_size: &["OMPI_COMM_WORLD_LOCAL_SIZE"],
    },
    Variables {
        launcher: "mpirun",
        rank: "MV2_COMM_WORLD_RANK",
        size: &["MV2_COMM_WORLD_SIZE"],
        local_rank: &["MV2_COMM_WORLD_LOCAL_RANK"],
        local_size: &["MV2_COMM_WORLD_LOCAL_SIZE"],
    },
    Variables {
        launcher: "mpirun",
        rank: "PMI_RANK",
        size: &["PMI_SIZE"],
        local_rank: &["MPI_LOCALRANKID", "PALS_LOCAL_RANKID", "SLURM_LOCALID"],
        local_size: &["MPI_LOCALNRANKS", "PALS_LOCAL_SIZE"],
    },
    Variables {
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
    pub(super) serves_mpi: bool,
    pub(super) meeting: Option<Meeting>,
}

struct Environment<'a>(&'a dyn Fn(&str) -> Option<String>);

impl Environment<'_> {
    fn first<'a>(&self, names: &[&'a str]) -> Option<(&'a str, String)> {
        names
            .iter()
            .find_map(|&name| Some((name, (self.0)(name)?.trim().to_owned())).filter(|found| !found.1.is_empty()))
    }

    fn text(&self, names: &[&str]) -> Option<String> {
        self.first(names).map(|found| found.1)
    }

    fn number(&self, names: &[&str], range: std::ops::RangeInclusive<usize>) -> Result<Option<usize>> {
        let Some((name, text)) = self.first(names) else { return Ok(None) };
        let number = text.parse().ok().filter(|number| range.contains(number));
        ensure!(
            number.is_some(),
            Config,
            NAME,
            "{name} is {text:?}; use a number from {} to {}",
            range.start(),
            range.end()
        );
        Ok(number)
    }

    /// The script of `sbatch` and the shell of `salloc` see the job's task count, but are one process.
    fn is_slurm_shell(&self) -> bool {
        match self.text(&["SLURM_STEP_ID", "SLURM_STEPID"]) {
            Some(step) => !step.parse::<u64>().is_ok_and(|step| step < FIRST_SHELL_STEP),
            None => self.text(&["ENVIRONMENT"]).as_deref() == Some("BATCH"),
        }
    }

    /// The most tasks on a node, from a list such as `4(x2),3`.
    fn slurm_tasks_per_node(&self) -> Option<usize> {
        self.text(&["SLURM_STEP_TASKS_PER_NODE"])?
            .split(',')
            .filter_map(|run| run.split('(').next()?.parse().ok())
            .max()
    }

    fn meeting(&self) -> Result<Option<Meeting>> {
        let nodes = self.text(&["SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST"]);
        let Some(host) = self.text(&["MASTER_ADDR"]).or(nodes.as_deref().map(first_host)) else { return Ok(None) };
        let ids = ["SLURM_JOB_ID", "SLURM_STEP_ID", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"]
            .map(|name| self.text(&[name]));
        let number = |index: usize| ids[index].as_ref().and_then(|id| id.parse::<u32>().ok()).map(u64::from);
        // Below the ports that the system hands out, and different for jobs that share a node.
        let of_job = number(0).map(|job| (20_000 + (job * 7 + number(1).unwrap_or(0)) % 9_000) as u16);
        let port = self.number(&["MASTER_PORT"], 1..=u16::MAX.into())?.map(|port| port as u16);
        Ok(Some(Meeting {
            host,
            port: port.or(of_job).unwrap_or(DEFAULT_PORT),
            has_store: self.text(&["TORCHELASTIC_USE_AGENT_STORE"]).as_deref() == Some("True"),
            // Under torchrun, each node's processes may belong to a Slurm step of their own.
            job: ids[if ids[2].is_some() { 2.. } else { 0.. }].iter().flatten().cloned().collect::<Vec<_>>().join("."),
        }))
    }
}

/// The first of a list such as `rack[1-2]n[01-04,07],login`.
fn first_host(nodes: &str) -> String {
    let mut host = String::new();
    let mut in_brackets = false;
    let mut skips = false;
    for letter in nodes.chars() {
        match letter {
            '[' | ']' => (in_brackets, skips) = (letter == '[', false),
            ',' | '-' if in_brackets => skips = true,
            ',' => break,
            _ if skips => {}
            _ => host.push(letter),
        }
    }
    host
}

impl Launcher {
    /// The launcher that this process's variables name, if any. Variables that do not fit together are an error.
    pub fn detect() -> Result<Option<Self>> {
        Self::from_variables(|name| std::env::var_os(name).map(|value| value.to_string_lossy().into_owned()))
    }

    /// Likewise from variables that you look up.
    pub fn from_variables(variable: impl Fn(&str) -> Option<String>) -> Result<Option<Self>> {
        let environment = Environment(&variable);
        let is_set = |known: &&Variables| {
            environment.first(known.size).is_some()
                && environment.first(&[known.rank]).is_some()
                && !(known.launcher == "srun" && environment.is_slurm_shell())
        };
        let Some(known) = KNOWN.iter().find(is_set) else {
            let of_many =
                environment.first(&["WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"]).filter(|size| size.1 != "1");
            return match of_many.or(environment.first(&["PMIX_RANK", "PMI_RANK", "OMPI_COMM_WORLD_RANK"])) {
                Some((name, value)) => Err(error!(
                    Config,
                    NAME, "{name} is {value:?}, but the rank and the size are not both set; set RANK and WORLD_SIZE"
                )),
                None => Ok(None),
            };
        };
        let size = environment.number(known.size, 1..=MAX_PROCESSES)?.unwrap_or(1);
        let rank = environment.number(&[known.rank], 0..=size - 1)?.unwrap_or(0);
        let local_rank = environment.number(known.local_rank, 0..=size - 1)?.unwrap_or(rank);
        let local_size = environment.number(known.local_size, local_rank + 1..=size)?;
        let most_per_node = environment.slurm_tasks_per_node().filter(|tasks| (local_rank + 1..=size).contains(tasks));
        Ok(Some(Self {
            name: known.launcher,
            rank,
            size,
            local_rank,
            local_size: local_size.or(most_per_node).unwrap_or(size),
            has_own_cores: known.launcher == "srun" && environment.first(&["SLURM_CPUS_PER_TASK"]).is_some(),
            serves_mpi: environment.first(&["TORCHELASTIC_RUN_ID"]).is_none()
                && environment
                    .first(&["OMPI_COMM_WORLD_RANK", "MV2_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK"])
                    .is_some(),
            meeting: environment.meeting()?,
        }))
    }

    /// `mpirun`, `srun`, or `torchrun` for any launcher with its variables.
    pub fn name(&self) -> &str {
        self.name
    }

    /// This process's number.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of processes, which is at most 4096.
    pub fn size(&self) -> usize {
        self.size
    }

    /// This process's number on its machine.
    pub fn local_rank(&self) -> usize {
        self.local_rank
    }

    /// The processes on this machine, or all if the launcher does not say.
    pub fn local_size(&self) -> usize {
        self.local_size
    }

    /// This process's part of [`Device::named`]: its share of the machine's threads and memory, or its turn of the GPUs.
    pub fn device(&self, name: &str, cpu: CpuOptions) -> Result<Device> {
        let cpu = cpu.shared_among(if self.has_own_cores { 1 } else { self.local_size }, self.local_rank);
        Device::named_in_turn(name, cpu, self.local_rank)
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_first_host_of_a_node_list() {
        let lists = ["n[01-04,07],m", "gpu-a,gpu-b", "rack[1-2]-n[3,5]", "solo", "n[9"];
        assert_eq!(lists.map(super::first_host), ["n01", "gpu-a", "rack1-n3", "solo", "n9"]);
    }
}
