//! The command under Open MPI's mpirun.

use std::process::{Command, Output};

use serde_json::Value;

use crate::train::TINY_TRAINING;
use crate::{cases_folder, json, path_str};

fn mpirun(ranks: usize, arguments: &[&str]) -> Command {
    let mut command = Command::new("mpirun");
    command.args(include_str!("../../../tests/mpirun-flags").split_whitespace()).args(["-np", &ranks.to_string()]);
    command.arg(env!("CARGO_BIN_EXE_ottava")).args(arguments).arg("--json").env("OTTAVA_DEVICE", "cpu");
    command
}

fn reports_of(output: Output) -> Vec<Value> {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn the_cases_give_what_threads_give() {
    for (ranks, flag) in [(2, "--comm=mpi"), (2, "--sequence-parallel"), (4, "--comm=auto"), (4, "--sequence-parallel")]
    {
        let found = reports_of(mpirun(ranks, &["replay", path_str(&cases_folder()), flag]).output().unwrap());
        assert_eq!(
            found,
            json(&[
                "replay",
                path_str(&cases_folder()),
                &flag.replace("mpi", "threads"),
                "--ranks",
                &ranks.to_string()
            ])
        );
        assert!(found.iter().all(|report| report["passed"] == true));
        assert!(found.iter().any(|report| report["ranks"] == ranks));
    }
}

#[test]
fn training_and_resuming_give_the_bits_of_threads() {
    for (processes, ranks, flag) in [
        (2, "--ranks=2", "--sequence-parallel"),
        (4, "--ranks=4", "--seed=1"),
        (4, "--ranks=2", "--data-parallel=2"),
        (4, "--ranks=1", "--data-parallel=4"),
    ] {
        let folder = tempfile::tempdir().unwrap();
        let flags = [&TINY_TRAINING[..], &["--dropout=0.1", flag]].concat();
        let run = |extra_flags: &[&str]| match &reports_of(
            mpirun(processes, &[&flags, extra_flags].concat()).output().unwrap(),
        )[..]
        {
            [only] => only["losses"].as_array().unwrap().clone(),
            several => panic!("{several:?}"),
        };
        let losses = [
            run(&["--steps=6", "--save", path_str(folder.path())]),
            run(&["--steps=12", "--resume", path_str(folder.path())]),
        ];
        assert_eq!(Value::from(losses.concat()), json(&[&flags[..], &["--steps=12", ranks]].concat())[0]["losses"]);
    }
}

#[test]
fn a_launch_that_contradicts_the_flags_is_refused() {
    for (flag, word) in
        [("--ranks=4", "--ranks is 4"), ("--comm=threads", "one process"), ("--num-attention-heads=1", "2 ranks")]
    {
        let output = mpirun(2, &[&TINY_TRAINING[..], &[flag]].concat()).output().unwrap();
        assert_eq!(output.status.code(), Some(2), "{output:?}");
        assert!(String::from_utf8_lossy(&output.stderr).contains(word), "{output:?}");
    }
}

#[cfg(target_os = "linux")]
#[test]
fn gpus_take_nccl_or_say_why_they_fall_back() {
    let size = [
        "--hidden-size=16",
        "--intermediate-size=16",
        "--num-attention-heads=2",
        "--num-layers=1",
        "--seq-len=8",
        "--batch-size=2",
    ];
    for (gpus, nccl, words) in
        [(2, "", "over nccl"), (1, "", "to mpi: ranks 0 and 1 share a GPU"), (2, "absent", "Falling back")]
    {
        let mut command = mpirun(
            2,
            &[&["train", "--steps=2", "--sample-length=1", "--device=cuda", "--sequence-parallel"], &size[..]].concat(),
        );
        let output = ptx_sim::stand_in(&mut command, "sm_89", gpus)
            .unwrap()
            .env("OTTAVA_NO_LIBRARY_SEARCH", "1")
            .env("PTX_SIM_NCCL", nccl)
            .output()
            .unwrap();
        assert!(String::from_utf8_lossy(&output.stderr).contains(words), "{output:?}");
        assert_eq!(reports_of(output)[0]["losses"].as_array().unwrap().len(), 2);
    }
}

#[cfg(target_os = "linux")]
#[test]
fn the_end_has_a_time_limit() {
    let never_returns = "int pause(void); int MPI_Finalize(void) { for (;;) pause(); }";
    let sends_never_end = r#"
        #include <mpi.h>
        int MPI_Isend(const void* data, int count, MPI_Datatype type, int to, int tag, MPI_Comm all, MPI_Request* end) {
            return PMPI_Isend(data, count, type, to, tag, all, end) || PMPI_Irecv(0, 0, type, 0, 0, MPI_COMM_SELF, end);
        }"#;
    for code in [never_returns, sends_never_end] {
        let folder = tempfile::tempdir().unwrap();
        let [source, library] = ["stuck.c", "stuck.so"].map(|name| folder.path().join(name));
        std::fs::write(&source, code).unwrap();
        let built = Command::new("mpicc").args(["-shared", "-fPIC", "-o"]).args([&library, &source]).status().unwrap();
        let mut command = mpirun(2, &[&TINY_TRAINING[..], &["--steps=1", "--timeout=3"]].concat());
        // A busy machine may end the job sooner. Only mpirun's own limit must not be what does.
        let output = command.env("LD_PRELOAD", library).output().unwrap();
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(built.success(), "{message}");
        assert!(!output.status.success(), "{message}");
        assert!(!message.contains("time limit for job"), "{message}");
    }
}
