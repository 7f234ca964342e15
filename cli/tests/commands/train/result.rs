//! The model that `train` leaves, in `--out` or in a checkpoint.

use std::fs;

use ottava::checkpoint::Stored;
use ottava::prelude::*;
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::json;
use tempfile::tempdir;

use super::{TINY_TRAINING, losses};
use crate::{assert_refused, json, path_str};

#[test]
fn the_folder_of_out_and_a_checkpoint_both_generate_what_was_learnt() {
    let folder = tempdir().unwrap();
    let [text, out, run, exported] = ["text", "out", "run", "exported"].map(|name| folder.path().join(name));
    let [text, out, run, exported] = [&text, &out, &run, &exported].map(|path| path_str(path));
    fs::write(text, "dö re\n").unwrap();
    losses(&["--steps=120", "--text", text, "--out", out, "--save", run, "--ranks=2", "--data-parallel=2"]);
    json(&["export", "--model", run, "--out", exported]);

    // This is more than a window, past which RoPE alone would lose the text.
    for model in [out, run, exported] {
        let generated = json(&["generate", "--model", model, "--prompt=dö re\n", "--max-new-tokens=70"]).remove(0);
        assert_eq!(generated["prompt_token_ids"], json!("dö re\n".as_bytes()));
        assert_eq!(generated["text"], "dö re\n".repeat(10));
    }
}

#[test]
fn the_exported_model_has_the_loss_of_the_trained_one() {
    let folder = tempdir().unwrap();
    let [text, out, run] = ["text", "out", "run"].map(|name| folder.path().join(name));
    let [text, out, run] = [&text, &out, &run].map(|path| path_str(path));
    losses(&["--steps=30", "--precision=float32", "--out", out, "--save", run]);

    // Every window of this text is the same.
    fs::write(text, "e".repeat(17)).unwrap();
    let trained = losses(&["--steps=31", "--precision=float32", "--resume", run, "--text", text])[0];
    let exported = json(&["eval", "--model", out, "--text", text])[0]["loss"].as_f64().unwrap();
    assert!((trained - exported).abs() < 1e-5, "{trained} and {exported}");
}

#[test]
fn weights_with_a_bias_in_the_head_go_on_training_it_and_cannot_be_exported() {
    let folder = tempdir().unwrap();
    let [weights, run, out] = ["weights.safetensors", "run", "out"].map(|name| folder.path().join(name));
    let [weights, run, out] = [&weights, &run, &out].map(|path| path_str(path));
    let mesh = Mesh::new(&Device::cpu().unwrap(), Vec::new()).unwrap();
    let read = |name: &str| Stored::open(run, &mesh).unwrap().read(name, mesh.device()).unwrap();
    losses(&["--steps=2", "--save", run]);
    assert_eq!(read("head.bias").to_f32().unwrap(), [0.0; 256]);

    let stored = Stored::open(run, &mesh).unwrap();
    let bytes_of = |name: &str| match name {
        "head.bias" => 0.5f32.to_le_bytes().repeat(256),
        _ => read(name).to_bytes().unwrap(),
    };
    let names = stored.tensors().keys().filter(|name| !name.contains('/'));
    let contents: Vec<_> = names.map(|name| (name, bytes_of(name))).collect();
    let views = contents
        .iter()
        .map(|(name, bytes)| (name, TensorView::new(Dtype::F32, read(name).shape().to_vec(), bytes).unwrap()));
    fs::write(weights, safetensors::serialize(views, None).unwrap()).unwrap();
    drop(stored);

    losses(&["--steps=2", "--resume", weights, "--save", run]);
    assert!(read("head.bias").to_f32().unwrap().iter().all(|bias| (0.49..0.51).contains(bias) && *bias != 0.5));
    assert_refused(&[&TINY_TRAINING[..], &["--resume", run, "--out", out]].concat(), &["--out", "bias"]);
    assert_refused(&["export", "--model", run, "--out", out], &["bias"]);
}

#[test]
fn micro_batches_change_no_loss() {
    let training = ["--steps=5", "--precision=float32", "--dropout=0.1"];
    let whole = losses(&training);
    for layout in ["--ranks=1", "--data-parallel=3", "--data-parallel=9"] {
        let accumulated = losses(&[&training[..], &["--micro-batch-size=2", layout]].concat());
        assert!(whole.iter().zip(&accumulated).all(|(a, b)| (a - b).abs() < 1e-5), "{whole:?} and {accumulated:?}");
    }
    let peak =
        |flag| json(&["train", "--steps=1", "--sample-length=0", "--seq-len=256", flag])[0]["peak_memory"].as_u64();
    assert!(peak("--micro-batch-size=1").unwrap() < peak("--micro-batch-size=16").unwrap() / 2);
}
