//! Starts `train` without waiting for it, alone or as the processes of a job over loopback TCP.

use std::io::{BufRead, BufReader, Read};
use std::net::TcpListener;
use std::process::{Child, ChildStderr, Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};

use serde_json::Value;

use super::TINY_TRAINING;

/// A process, which is killed if a test fails before it has ended.
pub struct Process {
    pub child: Child,
    stderr: BufReader<ChildStderr>,
    /// What has been read of `stderr`.
    log: String,
}

#[derive(Debug)]
pub struct Ended {
    pub status: ExitStatus,
    /// Null if it has printed none.
    pub report: Value,
    pub log: String,
}

/// The tiny training with `flags`, each of which replaces any that it has of the same name. Flags that start with
/// `finetune` are a whole command line.
fn command(flags: &[&str]) -> Command {
    let name = |flag: &str| flag.split('=').next().unwrap().replace('_', "-");
    let is_kept = |default: &&str| flags.iter().all(|&flag| flag != "finetune" && name(flag) != name(default));
    let mut command = Command::new(env!("CARGO_BIN_EXE_ottava"));
    command.args(TINY_TRAINING.into_iter().filter(is_kept)).args(flags).args(["--json", "--device=cpu", "--threads=1"]);
    command
}

impl Process {
    pub fn train(flags: &[&str]) -> Self {
        Self::spawn(command(flags))
    }

    fn spawn(mut command: Command) -> Self {
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let stderr = BufReader::new(child.stderr.take().unwrap());
        Self { child, stderr, log: String::new() }
    }

    pub fn wait_for_log(&mut self, words: &str) {
        while !self.log.contains(words) {
            assert!(self.stderr.read_line(&mut self.log).unwrap() > 0, "it ended without {words:?}: {}", self.log);
        }
    }

    pub fn wait(mut self) -> Ended {
        let mut stdout = self.child.stdout.take().unwrap();
        let reader = std::thread::spawn(move || serde_json::from_reader(BufReader::new(&mut stdout)));
        self.stderr.read_to_string(&mut self.log).unwrap();
        let report = reader.join().unwrap().unwrap_or_default();
        Ended { status: self.child.wait().unwrap(), report, log: std::mem::take(&mut self.log) }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Ended {
    #[track_caller]
    pub fn assert(&self, status: i32, words: &[&str]) {
        assert_eq!(self.status.code(), Some(status), "{}", self.log);
        assert!(words.iter().all(|word| self.log.contains(word)), "{:?} lacks one of {words:?}", self.log);
    }
}

pub fn train(flags: &[&str]) -> Ended {
    Process::train(flags).wait()
}

/// The meeting point of two processes.
pub struct Job {
    port: u16,
}

impl Job {
    /// Takes a port from below the range that the system hands out, where no connection can take it meanwhile.
    pub fn new() -> Self {
        static TAKEN: AtomicU32 = AtomicU32::new(0);
        let first = std::process::id() % 100 * 100;
        let next = || 10_000 + ((first + TAKEN.fetch_add(1, Ordering::Relaxed)) % 10_000) as u16;
        Self {
            port: std::iter::repeat_with(next).find(|&port| TcpListener::bind(("127.0.0.1", port)).is_ok()).unwrap(),
        }
    }

    pub fn start(&self, rank: usize, flags: &[&str]) -> Process {
        let mut command = command(flags);
        self.join(&mut command, rank);
        Process::spawn(command)
    }

    /// Makes `command` the job's process of this `rank`.
    pub fn join(&self, command: &mut Command, rank: usize) {
        command.arg("--comm=tcp").env("RANK", rank.to_string()).env("WORLD_SIZE", "2");
        command.env("LOCAL_WORLD_SIZE", "2").env("LOCAL_RANK", rank.to_string());
        command.env("MASTER_ADDR", "127.0.0.1").env("MASTER_PORT", self.port.to_string());
    }

    pub fn run(&self, flags_by_rank: [&[&str]; 2]) -> [Ended; 2] {
        [0, 1].map(|rank| self.start(rank, flags_by_rank[rank])).map(Process::wait)
    }
}
