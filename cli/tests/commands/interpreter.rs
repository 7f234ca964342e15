//! Running the command on the PTX interpreter.

use std::process::{Command, Output};

use serde_json::Value;

/// Runs the command with the interpreter standing in for `gpus` GPUs of the kind `gpu`, and with `settings` in its
/// environment. Its arguments are the words of `line` and then `extra_arguments`, which may hold spaces.
pub fn run_on_interpreter(
    gpu: &str,
    gpus: usize,
    settings: &[(&str, &str)],
    line: &str,
    extra_arguments: &[&str],
) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ottava"));
    command.args(line.split(' ')).args(extra_arguments).env_remove("OTTAVA_DEVICE").envs(settings.iter().copied());
    ptx_sim::stand_in(&mut command, gpu, gpus).unwrap().output().unwrap()
}

pub fn json_lines(bytes: &[u8]) -> Vec<Value> {
    String::from_utf8_lossy(bytes).lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// The JSON lines of a run that must have succeeded.
pub fn reports_of(output: Output) -> Vec<Value> {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    json_lines(&output.stdout)
}
