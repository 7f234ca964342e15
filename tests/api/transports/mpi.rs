//! Processes under Open MPI's mpirun. Each test starts itself again as the ranks.

use std::fs;
use std::path::Path;
use std::process::{Command, Output};
use std::time::Duration;

use ottava::CpuOptions;
use ottava::comm::{Launcher, MeshOptions, Transport, World};

use super::*;

const FAULT_VARIABLE: &str = "OTTAVA_TEST_FAULT";
/// Where each rank reports, in a file named for its process. Lines on a shared pipe would mix.
const REPORTS_VARIABLE: &str = "OTTAVA_TEST_REPORTS";

/// Joins the other ranks, or returns `None` in the process that starts mpirun.
fn world() -> Option<World> {
    let launcher = Launcher::detect().unwrap()?;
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

fn ends_soon(process: &str) -> bool {
    let has_ended = || fs::read_to_string(format!("/proc/{process}/stat")).map_or(true, |state| state.contains(") Z"));
    (0..3000).any(|_| {
        std::thread::sleep(Duration::from_millis(10));
        has_ended()
    })
}

#[test]
fn a_fault_ends_the_job_with_its_cause_and_leaves_no_process() {
    if let Some(folder) = std::env::var_os(REPORTS_VARIABLE) {
        let report = Path::new(&folder).join(std::process::id().to_string());
        fs::write(&report, "").unwrap();
        std::panic::set_hook(Box::new(move |panic| fs::write(&report, panic.to_string()).unwrap()));
        let train = |mesh: &Mesh| train_with_fault(mesh, &std::env::var(FAULT_VARIABLE).unwrap());
        return world().unwrap().run(&[("data", 1), ("tensor", 2)], train).unwrap();
    }
    for (fault, word) in FAULTS.into_iter().chain([("is killed", "signal 9")]) {
        let folder = tempfile::tempdir().unwrap();
        let timeout = if fault == "stalls" { "3" } else { "60" };
        let output = mpirun(
            2,
            &[
                (FAULT_VARIABLE, fault),
                (REPORTS_VARIABLE, folder.path().to_str().unwrap()),
                ("OTTAVA_TIMEOUT", timeout),
            ],
        );
        let reports: Vec<_> = fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap()).collect();
        let mut text = String::from_utf8_lossy(&[output.stderr, output.stdout].concat()).into_owned();
        text.extend(reports.iter().map(|report| fs::read_to_string(report.path()).unwrap()));
        assert!(!output.status.success(), "{fault}: {text}");
        assert!(text.contains(word), "{fault}: {text}");
        assert!(!text.contains("1 passed"), "{fault}: {text}");
        assert_eq!(reports.len(), 2, "{fault}: {text}");
        assert!(reports.iter().all(|report| ends_soon(report.file_name().to_str().unwrap())), "{fault}: {text}");
    }
}
