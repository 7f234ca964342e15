//! Runs that are stopped by signals, and started again.

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use ottava::Device;
use ottava::checkpoint::Stored;
use ottava::prelude::Mesh;
use serde_json::Value;
use signal_hook::consts::{SIGINT, SIGTERM, SIGUSR1};
use tempfile::tempdir;

use super::processes::{Job, Process};
use super::saved_steps;
use crate::interpreter::{json_lines, reports_of, run_on_interpreter};
use crate::path_str;

const SIGNALS: [(i32, &str); 3] = [(SIGTERM, "SIGTERM"), (SIGINT, "SIGINT"), (SIGUSR1, "SIGUSR1")];

fn send(process: &Process, signal: i32) {
    let script = format!("kill -{signal} {}", process.child.id());
    assert!(Command::new("sh").args(["-c", &script]).status().unwrap().success());
}

impl Process {
    /// No program can catch a signal in its first instants.
    pub fn wait_until_signals_are_caught(&mut self) {
        let wanted: u64 = SIGNALS.iter().map(|(signal, _)| 1 << (signal - 1)).sum();
        while self.child.try_wait().unwrap().is_none() {
            let status = fs::read_to_string(format!("/proc/{}/status", self.child.id())).unwrap();
            let caught = status.split_once("SigCgt:").unwrap().1.split_whitespace().next().unwrap();
            if u64::from_str_radix(caught, 16).unwrap() & wanted == wanted {
                return;
            }
            sleep(Duration::from_millis(1));
        }
        panic!("it ended without catching the signals");
    }
}

/// The name and the bytes of each tensor of a checkpoint.
fn contents(folder: &Path) -> Vec<(String, Vec<u8>)> {
    let mesh = Mesh::new(&Device::cpu().unwrap(), Vec::new()).unwrap();
    let stored = Stored::open(folder, &mesh).unwrap();
    let read = |name: &String| (name.clone(), stored.read(name, mesh.device()).unwrap().to_bytes().unwrap());
    stored.tensors().keys().map(read).collect()
}

#[test]
fn two_processes_signalled_at_twenty_random_moments_end_with_the_bits_of_the_unbroken_run() {
    for (seed, layout) in [(0, "--sequence-parallel"), (1, "--data-parallel=2")] {
        let mut rng = fastrand::Rng::with_seed(seed);
        let job = Job::new();
        let [unbroken_folder, folder] = [0; 2].map(|_| tempdir().unwrap());
        let training = ["--steps=150", "--dropout=0.1", layout];
        let [unbroken, _] = job.run([&[&training[..], &["--save", path_str(unbroken_folder.path())]].concat(); 2]);

        let path = folder.path().join("run");
        let flags =
            [&training[..], &["--save", path_str(&path), "--resume", path_str(&path), "--save-every=3"]].concat();
        let mut losses: Vec<Value> = Vec::new();
        for round in 0..20 {
            let (signal, name) = SIGNALS[round % SIGNALS.len()];
            let target = rng.usize(..2);
            let mut signalled = job.start(target, &flags);
            signalled.wait_until_signals_are_caught();

            // Some signals come while the other process has yet to start, and the rest at any later time.
            let is_before_start = round % 5 == 0;
            if is_before_start {
                send(&signalled, signal);
            }
            let mut other = job.start(1 - target, &flags);
            if !is_before_start {
                if rng.bool() {
                    if target == 0 { &mut signalled } else { &mut other }.wait_for_log("Training");
                }
                sleep(Duration::from_micros(rng.u64(..40_000)));
                send(&signalled, signal);
            }

            let mut ended = [signalled.wait(), other.wait()];
            ended.swap(0, target);
            let report = &ended[0].report;
            assert_eq!(report["resumed_steps"], losses.len(), "{ended:?}");
            losses.extend(report["losses"].as_array().unwrap().iter().cloned());
            assert_eq!(report["saved_steps"], losses.len());
            // On a busy machine, the run may end before the signal comes.
            if is_before_start || losses.len() < 150 {
                assert_eq!(report["stopped_by"], name);
                ended.iter().for_each(|process| process.assert(128 + signal, &[]));
            }
        }

        let [last, _] = job.run([&flags; 2]);
        last.assert(0, &[]);
        losses.extend(last.report["losses"].as_array().unwrap().iter().cloned());
        assert_eq!(Value::from(losses), unbroken.report["losses"]);
        assert_eq!(last.report["sample"], unbroken.report["sample"]);
        assert!(last.report["stopped_by"].is_null());
        assert!(contents(&path) == contents(unbroken_folder.path()));
    }
}

#[test]
fn ranks_that_are_threads_save_at_each_signal() {
    for (signal, name) in SIGNALS {
        let folder = tempdir().unwrap();
        let path = path_str(folder.path());
        let mut process = Process::train(&["--steps=99999999", "--ranks=2", "--data-parallel=2", "--save", path]);
        process.wait_for_log("step 1/");
        send(&process, signal);
        let ended = process.wait();
        ended.assert(128 + signal, &[&format!("Stopped by {name}"), path]);
        assert_eq!(saved_steps(path), ended.report["losses"].as_array().unwrap().len());
    }
}

#[test]
fn a_signal_cuts_a_long_sample_short() {
    let folder = tempdir().unwrap();
    let flags = ["--steps=1", "--sample-length=9999999999", "--ranks=2", "--save", path_str(folder.path())];
    let mut process = Process::train(&flags);
    while !folder.path().join("manifest.json").exists() {
        assert!(process.child.try_wait().unwrap().is_none());
        sleep(Duration::from_millis(1));
    }
    send(&process, SIGTERM);
    process.wait().assert(128 + SIGTERM, &["after step 1,"]);
}

#[test]
fn further_signals_change_nothing_until_a_later_sigint_ends_the_process() {
    let folder = tempdir().unwrap();
    let flags = ["--steps=9", "--save", path_str(folder.path())];
    let job = Job::new();
    let start_alone_and_signal = || {
        let mut process = job.start(0, &flags);
        process.wait_until_signals_are_caught();
        send(&process, SIGUSR1);
        process.wait_for_log("Ctrl-C ends the run at once");
        process
    };

    let impatient = start_alone_and_signal();
    send(&impatient, SIGINT);
    assert_eq!(impatient.wait().status.signal(), Some(SIGINT));

    let first = start_alone_and_signal();
    send(&first, SIGUSR1);
    send(&first, SIGTERM);
    job.start(1, &flags).wait().assert(128 + SIGUSR1, &[]);
    first.wait().assert(128 + SIGUSR1, &[]);
    assert_eq!(saved_steps(&folder), 1);
}

#[test]
fn without_a_folder_to_save_in_a_signal_ends_the_run_at_once() {
    let mut process = Process::train(&["--steps=99999999"]);
    process.wait_for_log("step 1/");
    send(&process, SIGTERM);
    assert_eq!(process.wait().status.signal(), Some(SIGTERM));
}

#[test]
fn on_gpus_watching_for_signals_adds_no_wait_to_a_step_and_saving_changes_no_loss() {
    let size = "--hidden-size=16 --intermediate-size=16 --num-attention-heads=1 --num-layers=1 --seq-len=8";
    let line = format!("train {size} --batch-size=2 --sample-length=0 --device=cuda --json");
    let count_waits = |flags: &[&str]| {
        let log = tempfile::NamedTempFile::new().unwrap();
        let settings = [("PTX_SIM_LOG", path_str(log.path())), ("OTTAVA_NO_LIBRARY_SEARCH", "1")];
        reports_of(run_on_interpreter("sm_89", 2, &settings, &format!("{line} --data-parallel=2"), flags));
        let is_wait = |event: &&Value| event["event"] == "copy_to_host" || event["event"] == "synchronize";
        json_lines(&fs::read(log.path()).unwrap()).iter().filter(is_wait).count()
    };
    let [without_saving, with_saving] = [false, true].map(|saves| {
        // In the first steps the memory pool still replaces segments, and waits for the GPU before it frees one.
        let [short, long] = ["--steps=4", "--steps=6"].map(|steps| {
            let folder = tempdir().unwrap();
            if saves { count_waits(&[steps, "--save", path_str(folder.path())]) } else { count_waits(&[steps]) }
        });
        long - short
    });
    assert_eq!(with_saving, without_saving);

    let folder = tempdir().unwrap();
    let [plain, saved] = [&[][..], &["--graph", "--save-every=1", "--save", path_str(folder.path())]].map(|flags| {
        reports_of(run_on_interpreter("sm_89", 1, &[], &format!("{line} --steps=5"), flags)).remove(0)["losses"].take()
    });
    assert_eq!(plain, saved);
}
