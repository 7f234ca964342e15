//! The help that the binary prints, and the spellings that it no longer shows. `cli/src/help/tests.rs` walks the tree.

use serde_json::Value;

use crate::tiny_model::TinyModel;
use crate::{json, ottava};

fn words(line: &str) -> Vec<&str> {
    line.split_whitespace().collect()
}

fn help(command: &str) -> String {
    let output = ottava(&words(&format!("{command} --help")));
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn help_leaves_out_the_flags_that_a_command_refuses() {
    let fetch = help("fetch");
    assert!(fetch.contains("--model") && fetch.contains("\n  ottava fetch --model "), "{fetch}");
    assert!(!fetch.contains("--ranks") && !fetch.contains("--gemm"), "{fetch}");
    assert_eq!(ottava(&["help", "fetch"]).stdout, fetch.as_bytes());
    assert!(!help("bench gemm").contains("--sequence-parallel"));
    assert!(help("bench layer").contains("--sequence-parallel"));
    assert!(String::from_utf8_lossy(&ottava(&["--version"]).stdout).starts_with("ottava 0."));
}

#[test]
fn old_spellings_are_hidden_and_give_the_same_json_keys() {
    let tiny_model = "--hidden-size=8 --intermediate-size=8 --num-attention-heads=1 --seq-len=4 --precision=float32";
    for (command, shared, old, new, metric) in [
        (
            "bench gemm",
            "--shapes=4,4,4",
            "--in_types=fp8e4m3 --batch=2",
            "--precision=fp8_e4m3 --batch-size=2",
            "fp8e4m3_2_4_4_4_flops",
        ),
        ("bench gemm", "--shapes=4,4,4", "--in-types=bf16", "--precision=bfloat16", "bf16_0_4_4_4_flops"),
        (
            "bench collectives",
            "--ranks=2 --maxbytes=8",
            "--operation=alltoall --check=1",
            "--collective=all-to-all --correctness",
            "alltoall_8_time",
        ),
        (
            "bench dist-inference",
            "--input-size=4",
            "--communication-kernel=allgather",
            "--collective=all-gather",
            "step_times",
        ),
        ("bench model", tiny_model, "--num-hidden-layers=1", "--num-layers=1", "fp32_train_step_time"),
    ] {
        let old = format!("{old} --num_steps=1 --num-warmup=0");
        let new = format!("{new} --steps=1 --warmup-steps=0");
        let metrics = |flags: &str| -> Vec<String> {
            let reports = json(&words(&format!("{command} {shared} {flags}"))).remove(0);
            reports[0]["result"].as_object().unwrap().keys().cloned().collect()
        };
        assert!(metrics(&new).iter().any(|name| name == metric), "{command} {new}");
        assert_eq!(metrics(&old), metrics(&new));

        let help = help(command);
        let is_listed = |flag: &str| help.contains(&format!("{} ", flag.split('=').next().unwrap().replace('_', "-")));
        assert!(words(&new).into_iter().all(is_listed), "{help}");
        assert!(!words(&old).into_iter().any(is_listed), "{help}");
    }
}

#[test]
fn eval_takes_the_length_of_its_windows_as_the_other_commands_do() {
    let model = TinyModel::new("byte_level");
    let text = model.write("text.txt", "some text of several windows");
    let eval = |flag| -> Value { json(&["eval", "--model", model.path(), "--text", &text, flag]).remove(0) };
    let report = eval("--seq-len=4");
    assert_eq!(report["context"], 4);
    assert_eq!(report["loss"], eval("--context=4")["loss"]);
}
