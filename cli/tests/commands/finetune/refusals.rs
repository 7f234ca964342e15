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
