//! Runs the `ottava` binary as a user would.

mod bench;
mod checkpoints;
mod damaged_cases;
mod export;
mod finetune;
mod formats;
#[cfg(unix)]
#[path = "../../../tests/fuzz/mod.rs"]
mod fuzz;
#[cfg(unix)]
mod fuzzing;
#[cfg(all(target_os = "linux", feature = "slow-tests"))]
mod gpu;
#[cfg(all(target_os = "linux", feature = "slow-tests"))]
mod gpu_check;
#[cfg(target_os = "linux")]
mod gpu_start;
mod health;
mod help;
mod hub;
mod idle_flags;
#[cfg(unix)]
mod inference_agreement;
#[cfg(target_os = "linux")]
mod interpreter;
#[cfg(unix)]
mod long_texts;
mod many_prompts;
#[cfg(feature = "mpi")]
mod mpi;
mod parity;
mod plan;
mod plot;
mod pretrained;
mod prompts;
mod real_model;
#[cfg(feature = "slow-tests")]
mod rehearsal;
#[cfg(target_os = "linux")]
mod release;
#[cfg(unix)]
mod template_limits;
mod tiny_model;
mod train;

use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use serde_json::Value;

/// Runs the command on the CPU, and waits for its end.
fn ottava(arguments: &[&str]) -> Output {
    Command::new(env!("CARGO_BIN_EXE_ottava")).args(arguments).env("OTTAVA_DEVICE", "cpu").output().unwrap()
}

/// One value per line of a successful run with `--json`.
fn json(arguments: &[&str]) -> Vec<Value> {
    let output = ottava(&[arguments, &["--json"]].concat());
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.success(), "{arguments:?}: {}\n{text}", String::from_utf8_lossy(&output.stderr));
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// Asserts that the command ends with status 2, prints no result, and has each of `words` in its message.
#[track_caller]
fn assert_refused(arguments: &[&str], words: &[&str]) {
    let output = ottava(arguments);
    let message = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(2), "{message}");
    assert_eq!(output.stdout.len(), 0, "{message}");
    assert!(words.iter().all(|word| message.contains(word)), "{message:?} lacks one of {words:?}");
}

/// The folder of the parity cases.
fn cases_folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/parity/cases")
}

fn case_path(name: &str) -> String {
    path_str(&cases_folder().join(name).with_extension("safetensors")).to_owned()
}

/// The path of a tiny model, or of a file in one.
fn fixture(name: &str) -> String {
    format!("{}/../tests/models/fixtures/{name}", env!("CARGO_MANIFEST_DIR"))
}

fn path_str(path: &Path) -> &str {
    path.to_str().unwrap()
}
