//! A seeded mutation fuzzer, which the tests of the library and of the command share.

mod bytes;
mod json;
mod tensors;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, thread};

use fastrand::Rng;

pub use bytes::mutate_text;
pub use tensors::join;

/// For each process: 512 MiB of addresses, and CPU seconds that only a hang uses up, however busy the machine is.
/// glibc would reserve 64 MiB for each thread's heap.
pub const CAPS: &str =
    "ulimit -c 0; ulimit -t 60; [ $(uname) != Linux ] || ulimit -v 524288; export MALLOC_ARENA_MAX=1";
const ROUNDS_PER_PROCESS: u64 = 500;
const SEED: &str = "OTTAVA_FUZZ_SEED";
const ROUNDS: &str = "OTTAVA_FUZZ_ROUNDS";
const START: &str = "\nThe round of ";
const ACCEPTED: &str = "\nIt was accepted.";

/// Contents by path within a folder.
pub type Files = BTreeMap<String, Vec<u8>>;

pub fn read_files(folder: impl AsRef<Path>) -> Files {
    let mut files = Files::new();
    for entry in fs::read_dir(folder).unwrap().map(Result::unwrap) {
        let name = entry.file_name().into_string().unwrap();
        let path = entry.path();
        match path.is_dir() {
            true => files.extend(read_files(path).into_iter().map(|(inner, bytes)| (format!("{name}/{inner}"), bytes))),
            false => drop(files.insert(name, fs::read(path).unwrap())),
        }
    }
    files
}

/// This test binary, set to run only the calling test with `folder` as [`given_folder`], after a line of `shell`.
pub fn again(shell: &str, folder: &Path) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", &format!("{shell}\nexec \"$@\""), "sh"]).arg(env::current_exe().unwrap());
    command.args(["--exact", thread::current().name().unwrap(), "--nocapture"]).env("OTTAVA_TEST_FOLDER", folder);
    command
}

pub fn given_folder() -> Option<PathBuf> {
    env::var_os("OTTAVA_TEST_FOLDER").map(PathBuf::from)
}

/// Runs the calling test again under the caps, where it runs `body` for each seed.
///
/// A round may succeed or return a refusal. It must not crash, hang or run out of memory.
pub fn fuzz(default_rounds: u64, mut body: impl FnMut(&mut Round) -> Result<(), String>) {
    let number = |name| env::var(name).ok().map(|text| text.parse::<u64>().expect(name));
    let first = number(SEED).unwrap_or(0);
    let rounds = number(ROUNDS).unwrap_or(default_rounds);
    if let Some(folder) = given_folder() {
        for seed in first..first + rounds {
            eprintln!("{START}{SEED}={seed} {ROUNDS}=1");
            fs::remove_dir_all(&folder).and_then(|()| fs::create_dir(&folder)).unwrap();
            match body(&mut Round { random: Rng::with_seed(seed), folder: folder.clone() }) {
                Ok(()) => eprintln!("{ACCEPTED}"),
                Err(message) => {
                    eprintln!("It was refused: {message:.300}");
                    // The pool turns a huge allocation into an error under the cap, but would make it otherwise.
                    assert!(!message.contains("out of memory") && !message.trim().is_empty());
                }
            }
        }
        return;
    }
    let mut accepted = 0;
    for start in (first..first + rounds).step_by(ROUNDS_PER_PROCESS as usize) {
        let folder = tempfile::tempdir().unwrap();
        let count = ROUNDS_PER_PROCESS.min(first + rounds - start);
        let variables = [(SEED, start.to_string()), (ROUNDS, count.to_string())];
        let output = again(CAPS, folder.path()).envs(variables).output().unwrap();
        let log = String::from_utf8_lossy(&output.stderr);
        let last = &log[log.rfind(START).unwrap_or(0)..];
        assert!(output.status.success(), "{last}\n{}. The input is in {}", output.status, folder.keep().display());
        accepted += log.matches(ACCEPTED).count() as u64;
    }
    println!("{accepted} of {rounds} inputs were accepted");
    let reaches_both = (1..rounds).contains(&accepted);
    assert!(reaches_both || (first, rounds) != (0, default_rounds), "the mutations are too harsh or too mild");
}

/// One input. The seed decides all of it.
pub struct Round {
    pub random: Rng,
    /// Empty at the start.
    folder: PathBuf,
}

impl Round {
    pub fn pick<'a, T>(&mut self, choices: &'a [T]) -> &'a T {
        &choices[self.random.usize(..choices.len())]
    }

    /// Changes one of the files whose names end in `ending`. JSON may gain keys and values from `donors`.
    pub fn mutate(&mut self, files: &mut Files, ending: &str, donors: &[&[u8]]) {
        let random = &mut self.random;
        let candidates: Vec<_> = files.iter_mut().filter(|file| file.0.ends_with(ending)).collect();
        let (name, bytes) = random.choice(candidates).unwrap();
        eprintln!("In {name}:");
        match name.rsplit('.').next() {
            _ if random.u8(..8) == 0 => bytes::mutate(random, bytes),
            Some("json") => *bytes = json::mutate(random, bytes, donors).into_bytes(),
            Some("safetensors") => *bytes = tensors::mutate(random, bytes, donors),
            _ => *bytes = mutate_text(random, &String::from_utf8_lossy(bytes)).into_bytes(),
        }
    }

    /// Returns the folder.
    pub fn write(&self, files: &Files) -> String {
        for (path, bytes) in files.iter().map(|(name, bytes)| (self.folder.join(name), bytes)) {
            fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, bytes)).unwrap();
        }
        self.folder.to_str().unwrap().to_owned()
    }
}

fn pick<T: Copy>(random: &mut Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())]
}
