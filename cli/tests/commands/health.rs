//! `--health`, and the flags that its advice names.

use serde_json::{Map, Value};

use crate::tiny_model::TinyModel;
use crate::train::TINY_TRAINING;
use crate::{assert_refused, json, ottava, path_str};

/// The arguments of a short run with `flags`.
fn training(flags: &str) -> Vec<&str> {
    TINY_TRAINING.into_iter().chain(["--steps=4"]).chain(flags.split_whitespace()).collect()
}

fn health(flags: &str) -> Map<String, Value> {
    json(&training(&format!("--health {flags}")))[0]["health"].as_object().unwrap().clone()
}

fn report(flags: &str) -> String {
    String::from_utf8(ottava(&training(&format!("--health {flags}"))).stdout).unwrap()
}

fn is_healthy(health: &Map<String, Value>) -> bool {
    health.values().all(|tensor| tensor["verdict"] == "healthy" && tensor["advice"].is_null())
}

#[test]
fn a_healthy_run_reads_as_healthy_in_every_recipe_and_format() {
    for precision in ["fp8_hybrid", "fp8_e4m3", "fp8_e5m2"] {
        for recipe in ["delayed", "current", "block", "mxfp8"] {
            let health = health(&format!("--precision={precision} --recipe={recipe}"));
            assert!(is_healthy(&health), "{health:#?}");
        }
    }
    let report = report("");
    assert_eq!(report.matches("_scaling ").count(), 5, "{report}");
    for part in ["and 7 more, all healthy", "flushed: ", "All 12 tensors are healthy"] {
        assert!(report.contains(part), "{report}");
    }
}

#[test]
fn the_json_has_every_tensor_with_the_worst_first() {
    let health = health("--margin=16 --ranks=2");
    assert_eq!(health.len(), 12);
    assert!(health.values().is_sorted_by_key(|tensor| -tensor["severity"].as_f64().unwrap()));
    let worst = health.values().next().unwrap();
    assert_eq!(worst["verdict"], "flushing");
    assert_eq!(worst["format"], "e4m3");
    assert_eq!(worst["advice"]["flags"][0], "--margin");
    let gradient = &health["layers.0.layernorm_mlp.fc2_gradient_scaling"];
    assert_eq!(gradient["linear"], "layers.0.layernorm_mlp.fc2");
    assert_eq!(gradient["role"], "gradient");
    assert_eq!(gradient["format"], "e5m2");
}

#[test]
fn the_advised_flags_can_be_pasted_and_mend_the_run() {
    for (fault, verdict) in [("--margin -3", "clipping"), ("--margin 16", "flushing")] {
        let report = report(fault);
        assert!(report.contains(&format!("(delayed, {}, float32)", &fault[2..])), "{report}");
        assert!(report.lines().nth(2).unwrap().contains(verdict), "{report}");
        let advised = report.lines().skip_while(|line| !line.starts_with("Run again")).nth(1).unwrap();
        assert!(is_healthy(&health(advised)), "{report}");
    }
}

#[test]
fn linears_that_are_kept_out_are_not_cast() {
    let health = health("--keep-out-of-fp8 layers.0.self_attention *.fc2 --ranks=2 --sequence-parallel --recompute");
    assert_eq!(health.len(), 3);
    assert!(health.values().all(|tensor| tensor["linear"] == "layers.0.layernorm_mlp.fc1"));

    let losses = |flags| json(&training(flags))[0]["losses"].clone();
    assert_eq!(losses("--keep-out-of-fp8 layers.0"), losses("--precision=float32"));
    assert_ne!(losses(""), losses("--precision=float32"));
}

#[test]
fn eval_and_generate_keep_linears_out_and_eval_reports_health() {
    let model = TinyModel::new("byte_level");
    let text = model.write("text.txt", "some text");
    let run = |command: &[&str], flags: &[&str]| json(&[command, &["--model", model.path()], flags].concat()).remove(0);
    let eval = ["eval", "--text", &text];
    let kept_out = ["--precision=fp8_e5m2", "--keep-out-of-fp8=layers.0"];
    assert_eq!(run(&eval, &kept_out)["loss"], run(&eval, &[])["loss"]);
    assert_ne!(run(&eval, &kept_out[..1])["loss"], run(&eval, &[])["loss"]);
    let generate = ["generate", "--prompt=a", "--temperature=0.3"];
    assert_eq!(run(&generate, &kept_out)["token_ids"], run(&generate, &[])["token_ids"]);

    let report = run(&eval, &["--precision=fp8_e4m3", "--health", "--keep-out-of-fp8=*.proj", "--ranks=2"]);
    assert_eq!(report["health"].as_object().unwrap().len(), 6);
    assert_refused(&["eval", "--text", &text, "--model", model.path(), "--health"], &["--health needs an FP8"]);
    assert_refused(&["generate", "--prompt=a", "--model=.", kept_out[1]], &["--keep-out-of-fp8 needs an FP8"]);
}

#[test]
fn a_resumed_run_notes_another_margin_or_other_linears() {
    let folder = tempfile::tempdir().unwrap();
    let run = path_str(folder.path());
    json(&[&TINY_TRAINING[..], &["--steps=1", "--save", run]].concat());
    let resumed = ottava(&[training("--margin=1 --keep-out-of-fp8 layers.0"), vec!["--resume", run]].concat());
    let log = String::from_utf8_lossy(&resumed.stderr);
    assert!(resumed.status.success(), "{log}");
    assert!(log.contains("margin 1") && log.contains("Note: --keep-out-of-fp8 was"), "{log}");
}

#[test]
fn a_margin_or_a_path_that_cannot_apply_is_refused() {
    for (flags, words) in [
        ("--margin=1 --recipe=block", &["--margin", "delayed"][..]),
        ("--margin=1 --precision=float32", &["--margin needs an FP8"]),
        ("--margin=65", &["--margin", "64"]),
        ("--keep-out-of-fp8 layers.0 --precision=bfloat16", &["--keep-out-of-fp8 needs an FP8"]),
        ("--keep-out-of-fp8 layers.0 layers.1 --ranks=2", &["\"layers.1\" matches no", "layers.0.self_attention.proj"]),
    ] {
        assert_refused(&training(flags), words);
    }
    assert_refused(&["plan", "--margin=1"], &["--margin does nothing for `plan`"]);
}
