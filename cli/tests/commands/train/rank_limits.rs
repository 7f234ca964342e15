//! More ranks and threads than a limited address space holds.

use std::process::{Command, Output};

use super::TINY_TRAINING;
use crate::path_str;

/// Trains for one step in an address space of 3 GB.
fn train_within_limit(arguments: &[&str]) -> Output {
    let mut command = Command::new("sh");
    command.args(["-c", "ulimit -c 0; ulimit -v 3000000; exec \"$@\"", "sh", env!("CARGO_BIN_EXE_ottava")]);
    // This many arenas is glibc's default on two cores, and makes the test the same on any machine.
    command.args(arguments).args(["--steps=1", "--device=cpu"]).env("MALLOC_ARENA_MAX", "16").output().unwrap()
}

#[test]
fn too_many_ranks_or_threads_are_refused_with_the_limit() {
    for (flags, words) in [
        ("--data-parallel=4096 --threads=1", "4096 ranks; use 1 to 1024"),
        ("--data-parallel=64 --ranks=64 --threads=1", "4096 ranks; use 1 to 1024"),
        ("--data-parallel=99999999999 --ranks=99999999999 --threads=1", "use 1 to 1024"),
        ("--data-parallel=1024 --threads=1", "ulimit -v"),
        ("--data-parallel=256 --ranks=4 --threads=1", "ulimit -v"),
        ("--threads=4096", "ulimit -v"),
        ("--threads=600 --data-parallel=2", "ulimit -v"),
    ] {
        let output = train_within_limit(&[&TINY_TRAINING[..], &flags.split(' ').collect::<Vec<_>>()].concat());
        assert_eq!(output.status.code(), Some(2), "{flags}: {output:?}");
        assert!(String::from_utf8_lossy(&output.stderr).contains(words), "{flags}: {output:?}");
    }
}

#[test]
fn replicas_whose_weights_do_not_fit_end_in_an_error() {
    let output = train_within_limit(&["train", "--data-parallel=400", "--threads=1"]);
    assert_eq!(output.status.code(), Some(2), "{output:?}");
    assert!(String::from_utf8_lossy(&output.stderr).contains("out of memory"), "{output:?}");
}

#[test]
fn many_ranks_that_fit_train_and_save() {
    let folder = tempfile::tempdir().unwrap();
    let flags = ["--data-parallel=96", "--threads=1", "--save", path_str(folder.path())];
    let output = train_within_limit(&[&TINY_TRAINING[..], &flags].concat());
    assert!(output.status.success(), "{output:?}");
}
