//! A seeded mutation fuzzer, which the tests of the library and of the command share.
//!
//! Each round mutates a valid input and hands it to a reader, in a child process with limits on memory and CPU time.
//! The child logs every mutation to stderr, so that a failure can show what its round did.

mod bytes;
mod json;
mod tensors;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, thread};

use fastrand::Rng;

pub use bytes::mutate_text;
pub use tensors::join_safetensors;

/// A shell line that limits a process to 512 MiB of addresses, and to CPU seconds that only a hang uses up, however
/// busy the machine is. With more than one arena, glibc would reserve 64 MiB for each thread's heap.
pub const RESOURCE_LIMITS: &str =
    "ulimit -c 0; ulimit -t 60; [ $(uname) != Linux ] || ulimit -v 524288; export MALLOC_ARENA_MAX=1";
/// The limit on CPU time is for a whole process, so a long run takes several.
const ROUNDS_PER_PROCESS: u64 = 500;
const SEED_VARIABLE: &str = "OTTAVA_FUZZ_SEED";
const ROUNDS_VARIABLE: &str = "OTTAVA_FUZZ_ROUNDS";
const FOLDER_VARIABLE: &str = "OTTAVA_TEST_FOLDER";
/// The parent searches the child's log for these two.
const START_MARKER: &str = "\nThe round of ";
const ACCEPTED_MARKER: &str = "\nIt was accepted.";

/// The contents of files, by their paths within a folder.
pub type Files = BTreeMap<String, Vec<u8>>;

/// Reads `folder` and the folders inside it.
pub fn read_files(folder: impl AsRef<Path>) -> Files {
    let mut files = Files::new();
    for entry in fs::read_dir(folder).unwrap().map(Result::unwrap) {
        let name = entry.file_name().into_string().unwrap();
        let path = entry.path();
        if path.is_dir() {
            files.extend(read_files(path).into_iter().map(|(inner, bytes)| (format!("{name}/{inner}"), bytes)));
        } else {
            files.insert(name, fs::read(path).unwrap());
        }
    }
    files
}

/// A command that runs the shell line `setup` and then only the calling test, whose [`child_folder`] is `folder`.
pub fn rerun_in_child(setup: &str, folder: &Path) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", &format!("{setup}\nexec \"$@\""), "sh"]).arg(env::current_exe().unwrap());
    command.args(["--exact", thread::current().name().unwrap(), "--nocapture"]).env(FOLDER_VARIABLE, folder);
    command
}

/// The folder that [`rerun_in_child`] passed, or `None` in the parent process.
pub fn child_folder() -> Option<PathBuf> {
    env::var_os(FOLDER_VARIABLE).map(PathBuf::from)
}

/// Runs the calling test again under the resource limits, where it calls `body` once for each seed.
///
/// A round may succeed or return the message of a refusal. It must not crash, hang or run out of memory.
pub fn fuzz(default_rounds: u64, mut body: impl FnMut(&mut Round) -> Result<(), String>) {
    let number_in = |variable| env::var(variable).ok().map(|text| text.parse::<u64>().expect(variable));
    let first_seed = number_in(SEED_VARIABLE).unwrap_or(0);
    let rounds = number_in(ROUNDS_VARIABLE).unwrap_or(default_rounds);
    let seeds = first_seed..first_seed + rounds;
    if let Some(folder) = child_folder() {
        for seed in seeds {
            run_round(seed, &folder, &mut body);
        }
        return;
    }

    let mut accepted = 0;
    for start in seeds.clone().step_by(ROUNDS_PER_PROCESS as usize) {
        accepted += run_child(start, ROUNDS_PER_PROCESS.min(seeds.end - start));
    }
    println!("{accepted} of {rounds} inputs were accepted");
    if seeds == (0..default_rounds) {
        assert!((1..rounds).contains(&accepted), "the mutations are too harsh or too mild");
    }
}

fn run_round(seed: u64, folder: &Path, body: &mut dyn FnMut(&mut Round) -> Result<(), String>) {
    eprintln!("{START_MARKER}{SEED_VARIABLE}={seed} {ROUNDS_VARIABLE}=1");
    fs::remove_dir_all(folder).unwrap();
    fs::create_dir(folder).unwrap();
    match body(&mut Round { rng: Rng::with_seed(seed), folder: folder.to_owned() }) {
        Ok(()) => eprintln!("{ACCEPTED_MARKER}"),
        Err(message) => {
            eprintln!("It was refused: {message:.300}");
            // Under the limit the pool turns a huge allocation into an error, but without it the pool would try.
            assert!(!message.contains("out of memory"));
            assert!(!message.trim().is_empty());
        }
    }
}

/// Runs `rounds` rounds in one child process, and returns how many of their inputs were accepted.
fn run_child(first_seed: u64, rounds: u64) -> u64 {
    let folder = tempfile::tempdir().unwrap();
    let variables = [(SEED_VARIABLE, first_seed.to_string()), (ROUNDS_VARIABLE, rounds.to_string())];
    let output = rerun_in_child(RESOURCE_LIMITS, folder.path()).envs(variables).output().unwrap();
    let log = String::from_utf8_lossy(&output.stderr);
    let last_round = &log[log.rfind(START_MARKER).unwrap_or(0)..];
    assert!(output.status.success(), "{last_round}\n{}. The input is in {}", output.status, folder.keep().display());
    log.matches(ACCEPTED_MARKER).count() as u64
}

/// The making of one input, all of which follows from the seed.
pub struct Round {
    pub rng: Rng,
    /// Where the input's files go. It is empty at the start of a round.
    folder: PathBuf,
}

impl Round {
    pub fn pick<'a, T>(&mut self, choices: &'a [T]) -> &'a T {
        &choices[self.rng.usize(..choices.len())]
    }

    /// Changes one of the files whose names end in `suffix`. JSON may gain keys and values from `donors`, which are
    /// other valid files of its kind.
    pub fn mutate(&mut self, files: &mut Files, suffix: &str, donors: &[&[u8]]) {
        let rng = &mut self.rng;
        let candidates: Vec<_> = files.iter_mut().filter(|(name, _)| name.ends_with(suffix)).collect();
        let (name, bytes) = rng.choice(candidates).unwrap();
        eprintln!("In {name}:");
        let ignores_format = rng.u8(..8) == 0;
        if ignores_format {
            return bytes::mutate(rng, bytes);
        }
        *bytes = match name.rsplit('.').next() {
            Some("json") => json::mutate(rng, bytes, donors).into_bytes(),
            Some("jsonl") => json::mutate_line(rng, bytes).into_bytes(),
            Some("safetensors") => tensors::mutate(rng, bytes, donors),
            _ => mutate_text(rng, &String::from_utf8_lossy(bytes)).into_bytes(),
        };
    }

    /// Writes `files` into the round's folder, and returns that folder's path.
    pub fn write(&self, files: &Files) -> String {
        for (name, bytes) in files {
            let path = self.folder.join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, bytes).unwrap();
        }
        self.folder.to_str().unwrap().to_owned()
    }
}

fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}
