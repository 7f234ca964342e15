//! Processes under Open MPI's mpirun. Each test starts itself again as the ranks.

use std::process::{Command, Output};

use ottava::CpuOptions;
use ottava::comm::{Launcher, MeshOptions, Transport, World};

use super::*;

const FAULT: &str = "OTTAVA_TEST_FAULT";

fn world() -> Option<World> {
    let launcher = Launcher::detect().unwrap()?;
    eprintln!("pid {}", std::process::id());
    let world =
        World::join(&launcher, &launcher.device("cpu", CpuOptions::default()).unwrap(), &MeshOptions::default())
            .unwrap();
    assert_eq!(world.transport(), Transport::Mpi);
    Some(world)
}

fn mpirun(ranks: usize, settings: &[(&str, &str)]) -> Output {
    Command::new("mpirun")
        .args(include_str!("../../mpirun-flags").split_whitespace())
        .args(["-np", &ranks.to_string()])
        .arg(std::env::current_exe().unwrap())
        .args(["--exact", std::thread::current().name().unwrap(), "--nocapture"])
        .envs(settings.iter().copied())
        .output()
        .expect("mpirun is installed")
}

#[test]
fn every_call_works() {
    if let Some(world) = world() {
        return world
            .run(&[("all", world.size())], |mesh| make_every_call(mesh.device(), &mesh.group("all")?))
            .unwrap();
    }
    for ranks in [2, 4] {
        let output = mpirun(ranks, &[]);
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        assert_eq!(String::from_utf8_lossy(&output.stdout).matches("1 passed").count(), ranks);
    }
}

#[test]
fn a_fault_ends_the_job_with_its_cause_and_leaves_no_process() {
    if let Some(world) = world() {
        return world
            .run(&[("data", 1), ("tensor", 2)], |mesh| train_with_fault(mesh, &std::env::var(FAULT).unwrap()))
            .unwrap();
    }
    for (fault, word) in FAULTS.into_iter().chain([("is killed", "signal 9")]) {
        let output = mpirun(2, &[(FAULT, fault), ("OTTAVA_TIMEOUT", if fault == "stalls" { "3" } else { "60" })]);
        let text = String::from_utf8_lossy(&[output.stderr, output.stdout].concat()).into_owned();
        assert!(!output.status.success() && text.contains(word) && !text.contains("1 passed"), "{fault}: {text}");
        let pids: Vec<_> = text.lines().filter_map(|line| line.strip_prefix("pid ")).collect();
        let is_alive =
            |pid: &&str| std::fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|state| !state.contains(") Z"));
        // A process that mpirun has killed may take a moment to go.
        let all_go = (0..200)
            .any(|_| !pids.iter().any(is_alive) || (std::thread::sleep(std::time::Duration::from_millis(10)), false).1);
        assert!(pids.len() == 2 && all_go, "{fault}: {text}");
    }
}
