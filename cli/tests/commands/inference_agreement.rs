//! The processes of `eval`, `generate` and `export` must have been given the same work.

use std::fs;
use std::path::Path;
use std::process::{Command, Output, Stdio};

use crate::tiny_model::TinyModel;
use crate::train::Job;

/// Runs two processes with the `shared` arguments, and each with its own `flags`.
fn run(shared: &[&str], flags: [&[&str]; 2]) -> [Output; 2] {
    let job = Job::new();
    let children = [0, 1].map(|rank| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_ottava"));
        command.args(shared).args(flags[rank]).args(["--device=cpu", "--threads=1"]);
        job.join(&mut command, rank);
        command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    });
    children.map(|child| child.wait_with_output().unwrap())
}

#[track_caller]
fn assert_both_refuse(shared: &[&str], flags: [&[&str]; 2], words: &str) {
    for output in run(shared, flags) {
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(2) && message.contains(words), "{message}");
    }
}

#[test]
fn texts_are_compared_by_their_tokens() {
    let model = TinyModel::new("byte_level");
    let eval = ["eval", "--model", model.path(), "--text"];
    let text = model.write("text.txt", "some text");
    let [main, _] = run(&eval, [&[&text], &[&model.write("copy.txt", "some text")]]);
    assert!(String::from_utf8_lossy(&main.stdout).contains("over 8 tokens"), "{main:?}");
    assert_both_refuse(&eval, [&[&text], &[&model.write("other.txt", "same text")]], "different texts");
}

#[test]
fn flags_that_change_the_result_are_named() {
    let model = TinyModel::new("byte_level");
    let eval = ["eval", "--model", model.path(), "--text", &model.write("text.txt", "some text")];
    assert_both_refuse(&eval, [&[], &["--context=4"]], "--context");
    assert_both_refuse(&eval, [&[], &["--precision=fp8_e4m3"]], "--precision");
    assert_both_refuse(&eval, [&["--weights=int8"], &["--weights=int4"]], "--weights");

    let generate = ["generate", "--model", model.path(), "--temperature=1"];
    assert_both_refuse(&generate, [&["--prompt=ab"], &["--prompt=ba"]], "--prompt");
    assert_both_refuse(&generate, [&["--prompt=ab"], &["--prompt=ab", "--seed=1"]], "the sampling");
}

#[test]
fn another_tuning_of_the_same_model_is_noticed() {
    let [model, tuned] = [(); 2].map(|()| TinyModel::new("byte_level"));
    let mut weights = fs::read(Path::new(tuned.path()).join("model.safetensors")).unwrap();
    // The file's last tensor is the final norm.
    *weights.last_mut().unwrap() ^= 0x80;
    tuned.write("model.safetensors", weights);

    let out = tempfile::tempdir().unwrap();
    for command in
        [&["generate", "--prompt=ab", "--model"], &["export", &format!("--out={}", out.path().display()), "--model"]]
    {
        assert_both_refuse(command, [&[model.path()], &[tuned.path()]], "the weights of --model");
    }
}
