//! FP4 and FP8 attention in the commands.

use super::*;

const TEXT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/src/train/text.txt");
const SMALL: &str = "train --hidden-size=32 --intermediate-size=64 --num-layers=1 --seq-len=16 --max-new-tokens=1";

fn words(line: &str) -> Vec<&str> {
    line.split_whitespace().collect()
}

fn losses(flags: &str) -> Vec<f64> {
    serde_json::from_value(json(&words(&format!("{SMALL} {flags}")))[0]["losses"].take()).unwrap()
}

#[test]
fn each_flag_changes_the_run_and_all_learn_as_float32_does() {
    let late_mean = |losses: &[f64]| losses[90..].iter().sum::<f64>() / 30.0;
    let exact = losses("--steps=120 --precision=float32");
    let mut seen = Vec::new();
    for (flags, allowed_gap) in [
        ("--precision=nvfp4", 0.04),
        ("--precision=nvfp4 --ranks=2 --sequence-parallel", 0.04),
        ("--precision=nvfp4 --no-hadamard-transform", 0.04),
        ("--precision=nvfp4 --no-stochastic-rounding", 0.04),
        ("--precision=nvfp4 --keep-out-of-fp8=*.fc2", 0.04),
        ("--precision=mxfp4", 0.06),
        ("--precision=fp8_hybrid", 0.02),
        ("--fp8-attention=dpa", 0.02),
        ("--fp8-attention=mha", 0.02),
    ] {
        let found = losses(&format!("--steps=120 {flags}"));
        let gap = late_mean(&found) / late_mean(&exact) - 1.0;
        assert!(gap.abs() < allowed_gap, "{flags}: {gap}");
        assert!(!seen.contains(&found), "{flags}");
        seen.push(found);
    }
}

#[test]
fn a_resumed_run_rounds_as_one_that_never_stopped() {
    let folder = tempfile::tempdir().unwrap();
    let checkpoint = folder.path().join("checkpoint");
    let checkpoint = path_str(&checkpoint);
    losses(&format!("--precision=nvfp4 --steps=3 --save={checkpoint}"));
    let resumed = losses(&format!("--precision=nvfp4 --steps=6 --resume={checkpoint}"));
    assert_eq!(resumed[resumed.len() - 3..], losses("--precision=nvfp4 --steps=6")[3..]);
}

#[test]
fn an_fp4_run_reads_as_healthy() {
    for precision in ["nvfp4", "mxfp4"] {
        let result = json(&words(&format!("{SMALL} --steps=20 --health --precision={precision}"))).remove(0);
        let tensors = result["health"].as_object().unwrap();
        assert_eq!((tensors.len(), &result["recipe"]), (12, &Value::from(precision)));
        assert!(tensors.values().all(|tensor| tensor["verdict"] == "healthy" && tensor["format"] == "e2m1x2"));
    }
}

#[test]
fn flags_that_do_not_apply_are_refused() {
    for (line, message) in [
        ("train --precision=nvfp4 --recipe=block", "--recipe needs an FP8 --precision"),
        ("train --precision=mxfp4 --margin=1", "--margin needs an FP8 --precision"),
        ("train --no-hadamard-transform", "needs --precision nvfp4 or mxfp4"),
        ("train --precision=float32 --no-stochastic-rounding", "needs --precision nvfp4 or mxfp4"),
        ("train --precision=bfloat16 --fp8-attention=dpa", "needs an FP8 or FP4 --precision"),
        ("generate --model=. --prompt=a --precision=nvfp4 --fp8-attention=dpa", "KV cache"),
        ("eval --model=. --text=a --precision=nvfp4 --no-stochastic-rounding", "no gradients"),
        ("eval --model=. --text=a --kv-cache=fp8 --fp8-attention=dpa", "cannot be used with"),
        ("bench layer --precision=nvfp4 --correctness", "ottava check"),
        ("export --model=. --out=a --weights=nvfp4 --group-size=32", "groups of 16"),
    ] {
        assert_refused(&words(line), &[message]);
    }
}

#[test]
fn an_nvfp4_checkpoint_generates_and_exports() {
    let model = fixture("nvfp4_modelopt");
    let output = ottava(&["generate", "--model", &model, "--prompt=abc", "--max-new-tokens=4"]);
    let log = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && log.contains("FP4 activations") && log.contains("--precision nvfp4"), "{log}");

    let loss = |model: &str, flag: &str| {
        json(&["eval", "--model", model, "--text", TEXT, "--context=40", flag])[0]["loss"].as_f64().unwrap()
    };
    let stored = loss(&model, "--precision=float32");
    let root = tempfile::tempdir().unwrap();
    let export = |name: &str, flag: &str| {
        let out = path_str(&root.path().join(name)).to_owned();
        json(&["export", "--model", &model, "--out", &out, flag]);
        out
    };
    assert!((loss(&export("same", "--quantize=nvfp4"), "--precision=float32") - stored).abs() < 1e-5);
    let plain = export("plain", "--dtype=float32");
    let mut changed = vec![loss(&model, "--precision=nvfp4"), loss(&plain, "--precision=mxfp4")];
    for format in ["nvfp4", "mxfp4", "mxfp8"] {
        changed.push(loss(&plain, &format!("--weights={format}")));
    }
    changed.push(loss(&export("mxfp4", "--quantize=mxfp4"), "--precision=float32"));
    changed.push(loss(&export("mxfp8", "--quantize=mxfp8"), "--precision=float32"));
    assert!(
        changed.iter().all(|&found| found != stored && (found / stored - 1.0).abs() < 0.05),
        "{stored} {changed:?}"
    );
}
