//! Bad usage and bad data, which must show before any training and leave nothing behind.

use std::fs;

use serde_json::json;

use super::{EXAMPLES, SHORT_RUN, Workspace, as_strs};
use crate::{assert_refused, ottava};

impl Workspace {
    #[track_caller]
    fn assert_refused(&self, flags: &[&str], words: &[&str]) {
        let arguments = self.arguments(flags);
        assert_refused(&as_strs(&arguments), words);
        assert!(!String::from_utf8_lossy(&ottava(&as_strs(&arguments)).stderr).contains("step 1/"));
        assert!(!fs::exists(self.path("out")).unwrap());
    }
}

#[test]
fn bad_flags_are_named() {
    let workspace = Workspace::new("llama");
    let taken = format!("--out={}", workspace.path("model"));
    for (flags, words) in [
        (&["--steps=1", "--epochs=1"][..], &["--steps", "--epochs"][..]),
        (&["--seq-len=1"], &["--seq-len", "at least 2"]),
        (&["--seq-len=41"], &["--seq-len", "40 positions"]),
        (&["--learning-rate=NaN"], &["--learning-rate", "finite"]),
        (&["--clip=-1"], &["--clip", "zero or more"]),
        (&["--label-smoothing=1.5"], &["--label-smoothing", "less than 1"]),
        (&["--weights=fp8"], &["--weights", "--lora-rank"]),
        (&["--lora-rank=2", "--lora-alpha=0"], &["--lora-alpha", "more than zero"]),
        (&["--lora-alpha=8"], &["--lora-rank"]),
        (&["--lora-rank=2", "--lora-targets=query"], &["--lora-targets", "query", "q_proj"]),
        (&["--lora-rank=99999999999"], &["--lora-rank", "memory"]),
        (&["--lora-rank=2", "--lora=adapter"], &["--lora-rank", "--lora "]),
        (&["--eval-every=2"], &["--eval-data"]),
        (&["--health"], &["--health", "FP8"]),
        (&["--precision=fp8_hybrid", "--keep-out-of-fp8=layers.9"], &["layers.9"]),
        (&[&taken], &["--out", "no empty folder"]),
    ] {
        workspace.assert_refused(flags, words);
    }
    workspace.assert_refused(&[&format!("--save={}", workspace.path("out/run"))], &["--save", "--out"]);
    Workspace::new("bert").assert_refused(&[], &["encoder"]);
}

#[test]
fn a_bad_line_of_either_file_is_an_error_with_its_number() {
    let workspace = Workspace::new("llama");
    let path = workspace.write("bad.jsonl", fs::read_to_string(EXAMPLES).unwrap() + "{\"prompt\": \"do\"}\n");
    for flag in ["--data", "--eval-data"] {
        workspace.assert_refused(&[&format!("{flag}={path}"), "--steps=1"], &[flag, "bad.jsonl", "line 12"]);
    }
    let answer = json!({ "messages": [{ "role": "assistant", "content": "do", "weight": 0 }] });
    let data = format!("--data={}", workspace.write("weighted.jsonl", answer.to_string()));
    workspace.assert_refused(&[&data], &["line 1", "weight other than 1"]);

    workspace.change_config(&json!({ "vocab_size": 20 }));
    workspace.assert_refused(&[], &["token id", "only 20 tokens"]);
}

#[test]
fn a_run_that_diverges_writes_no_result() {
    let workspace = Workspace::new("llama");
    // With one step, no training loss shows it.
    for steps in ["--steps=1", "--steps=6"] {
        let flags = [&SHORT_RUN[..], &[steps, "--learning-rate=1e38", "--weight-decay=1e9"]].concat();
        let output = ottava(&as_strs(&workspace.arguments(&flags)));
        assert_eq!(output.status.code(), Some(1));
        assert!(String::from_utf8_lossy(&output.stderr).contains("diverged"));
        assert!(!fs::exists(workspace.path("out")).unwrap());
    }
}

#[test]
fn likely_mistakes_that_are_no_errors_are_warned_of() {
    let workspace = Workspace::new("llama");
    let misnamed = format!("--data={}", workspace.write("lines.txt", fs::read(EXAMPLES).unwrap()));
    for (flag, words) in [
        (misnamed.as_str(), "looks like JSONL"),
        ("--warmup-steps=6", "ends within its --warmup-steps"),
        ("--learning-rate=10", "the loss has exploded"),
    ] {
        let output = ottava(&as_strs(&workspace.arguments(&[&SHORT_RUN[..], &[flag]].concat())));
        assert!(output.status.success());
        assert!(String::from_utf8_lossy(&output.stderr).contains(words), "{flag}");
    }
}

#[test]
fn a_run_that_diverges_early_still_reports_its_health() {
    let workspace = Workspace::new("llama");
    let flags = [&SHORT_RUN[..], &["--learning-rate=1e38", "--weight-decay=1e9", "--precision=fp8_hybrid", "--health"]];
    let output = ottava(&as_strs(&workspace.arguments(&flags.concat())));
    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&output.stdout).contains("not finite"));
}

#[test]
fn a_result_whose_folder_was_taken_meanwhile_goes_beside_it() {
    let workspace = Workspace::new("llama");
    // The first check cannot see that this leads into the folder of `--out`.
    let save = format!("--save={}", workspace.path("model/../out/run"));
    let report = workspace.finetune(&[&SHORT_RUN[..], &[&save, "--ranks=3"]].concat());
    assert_eq!(report["folder"], workspace.path("out-2"));
    assert!(fs::exists(workspace.path("out-2/model.safetensors")).unwrap());
}

#[test]
fn the_result_and_the_checkpoint_outlive_an_evaluation_that_fails() {
    let workspace = Workspace::new("llama");
    // Only held-out examples reach the embedding of `Q`, which becomes NaN. Frozen weights are not checked.
    let path = workspace.path("model/model-00001-of-00002.safetensors");
    let mut bytes = fs::read(&path).unwrap();
    let (header_length, header) = safetensors::SafeTensors::read_metadata(&bytes).unwrap();
    let embedding = header.info("model.embed_tokens.weight").unwrap();
    let row_bytes = 2 * embedding.shape[1];
    bytes[8 + header_length + embedding.data_offsets.0 + 51 * row_bytes..][..row_bytes].fill(0xff);
    fs::write(path, bytes).unwrap();

    let held_out = workspace.write("held-out.txt", "Quintet");
    let own_flags = [format!("--eval-data={held_out}"), format!("--save={}", workspace.path("run"))];
    let output = ottava(&as_strs(&workspace.arguments(&[&as_strs(&own_flags)[..], &["--lora-rank=2"]].concat())));
    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&output.stderr).contains("the held-out loss is not finite"));
    for name in ["run/manifest.json", "out/adapter_config.json"] {
        assert!(fs::exists(workspace.path(name)).unwrap(), "{name}");
    }
}
