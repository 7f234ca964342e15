//! `train --save` and `--resume`, and `ottava checkpoint`.

use std::fs;

use ottava::checkpoint::{Checkpoint, UserState};
use ottava::prelude::{Device, Linear, Scope};
use tempfile::tempdir;

use crate::train::{TINY_TRAINING, losses};
use crate::{assert_refused, json, path_str};

#[test]
fn twelve_steps_and_twelve_more_are_twenty_four() {
    for flags in [&[][..], &["--ranks=2", "--sequence-parallel", "--data-parallel=2"], &["--dtype=float16"]] {
        let folder = tempdir().unwrap();
        let run = |extra_flags: &[&str]| losses(&[&["--dropout=0.1"], flags, extra_flags].concat());
        let path = path_str(folder.path());
        let uninterrupted = run(&["--steps=24"]);
        let first = run(&["--steps=12", "--save", path, "--save-every=5"]);
        assert_eq!(
            [first, run(&["--steps=24", "--resume", path, "--recompute", "--save", path])].concat(),
            uninterrupted
        );
        assert_eq!(run(&["--steps=24", "--recompute=attention"]), uninterrupted);
        assert_eq!(json(&["checkpoint", "inspect", path])[0]["steps"], 24);
    }
}

#[test]
fn other_ranks_and_resharded_files_go_on_alike() {
    let first = tempdir().unwrap();
    let second = tempdir().unwrap();
    let first = path_str(first.path());
    let second = path_str(second.path());
    let run = |extra_flags: &[&str]| losses(&[&["--precision=float32", "--dropout=0.1"], extra_flags].concat());
    let uninterrupted = run(&["--steps=8"]);
    run(&["--steps=4", "--ranks=2", "--save", first]);
    let report =
        json(&["checkpoint", "reshard", first, "--out", second, "--ranks=3", "--max-file-size=20KB"]).remove(0);
    let files = report["files"].as_object().unwrap();
    assert!(files.values().all(|bytes| bytes.as_u64().unwrap() <= 20_000));
    assert!(files.contains_key("rank-2-0.safetensors"));
    assert_eq!(report["tensors"], json(&["checkpoint", "inspect", first])[0]["tensors"]);
    for ranks in ["--ranks=1", "--ranks=4", "--data-parallel=3"] {
        let resumed = run(&["--steps=8", ranks, "--resume", second]);
        assert_eq!(resumed.len(), 4, "{ranks}");
        assert!(resumed.iter().zip(&uninterrupted[4..]).all(|(a, b)| (a - b).abs() < 1e-5), "{ranks}");
    }
}

#[test]
fn what_cannot_be_resumed_or_saved_is_named() {
    let folder = tempdir().unwrap();
    let path = path_str(folder.path());
    let refused = |flags: &[&str], words: &[&str]| assert_refused(&[&TINY_TRAINING, flags].concat(), words);
    refused(&["--resume", path], &["--resume", "no checkpoint"]);
    losses(&["--steps=3", "--save", path]);
    assert_eq!(
        json(&[&TINY_TRAINING[..], &["--steps=3", "--resume", path]].concat())[0]["losses"],
        serde_json::json!([])
    );
    refused(&["--resume", path, "--steps=2"], &["--steps is 2", "made 3"]);
    refused(&["--resume", path, "--num-attention-heads=2"], &["--num-attention-heads 4"]);
    refused(&["--save", &format!("{path}/manifest.json/inside"), "--steps=99999999"], &["--save", "cannot make"]);
    refused(&["--max-file-size=1GB"], &["needs --save"]);
    let file = fs::read_dir(folder.path().join("ottava-data-1")).unwrap().next().unwrap().unwrap().path();
    fs::write(&file, &fs::read(&file).unwrap()[..999]).unwrap();
    refused(&["--resume", path], &["rank-0-0.safetensors", "cut short"]);
    assert_refused(&["checkpoint", "inspect", path], &["cut short"]);
}

#[test]
fn a_reshard_of_a_damaged_step_count_replaces_nothing() {
    let folder = tempdir().unwrap();
    let weights = folder.path().join("weights.safetensors");
    let out = folder.path().join("out");
    let count = safetensors::tensor::TensorView::new(safetensors::Dtype::U8, vec![1], &[3]).unwrap();
    safetensors::serialize_to_file([("autocast/steps", count)], None, &weights).unwrap();
    assert_refused(
        &["checkpoint", "reshard", path_str(&weights), "--out", path_str(&out)],
        &["autocast/steps", "eight bytes"],
    );
    assert!(!out.exists());
}

#[test]
fn settings_that_the_files_cannot_bear_out_build_no_model() -> ottava::Result<()> {
    let folder = tempdir().unwrap();
    let weights = Linear::builder(4, 4).build(Scope::new(&Device::cpu()?, 0))?;
    for (intermediate_size, cause) in [(1 << 20, "they describe 1.258e7 parameters"), (0, "--intermediate-size")] {
        let settings = serde_json::json!({
            "num-layers": 1, "hidden-size": 4, "intermediate-size": intermediate_size, "num-attention-heads": 1,
        });
        Checkpoint::new(&weights)
            .save(&folder, &UserState::default().global("train/settings", settings.to_string()))?;
        assert_refused(&["generate", "--model", path_str(folder.path()), "--prompt=a"], &["damaged", cause]);
    }
    Ok(())
}
