//! Checkpoints of `finetune`.

use std::fs;

use serde_json::json;

use super::{SHORT_RUN, Workspace, as_strs, largest_gap};
use crate::{assert_refused, fixture, json, ottava};

impl Workspace {
    /// The flags with which one command line starts and resumes.
    fn saving(&self) -> [String; 2] {
        let _ = fs::remove_dir_all(self.path("run"));
        ["--save", "--resume"].map(|flag| format!("{flag}={}", self.path("run")))
    }

    /// The bytes of the weights in the folder `out`.
    fn result(&self) -> Vec<u8> {
        fs::read(self.path("out/model.safetensors"))
            .or_else(|_| fs::read(self.path("out/adapter_model.safetensors")))
            .unwrap()
    }
}

#[test]
fn a_resumed_run_repeats_the_unbroken_one_bit_for_bit() {
    let workspace = Workspace::new("gpt2");
    let adapter = format!("--lora={}", fixture("gpt2/lora"));
    let variants: [&[&str]; 6] = [
        &["--packing"],
        &["--precision=fp8_hybrid", "--dtype=bfloat16", "--ranks=3", "--sequence-parallel", "--micro-batch-size=2"],
        &["--precision=float16", "--data-parallel=2"],
        &["--lora-rank=2", "--lora-dropout=0.1", "--precision=fp8_hybrid", "--data-parallel=2", "--ranks=3"],
        &["--lora-rank=2", "--weights=int4", "--precision=bfloat16", "--micro-batch-size=1"],
        &[&adapter, "--weights=fp8", "--precision=fp8_e4m3"],
    ];
    for variant in variants {
        let flags = [variant, &["--warmup-steps=3", "--weight-decay=0.1"]].concat();
        let unbroken = workspace.losses(&flags);
        let unbroken_result = workspace.result();

        // The first stop is within an epoch, and the second at its end. The last run finds nothing left to do.
        let saving = workspace.saving();
        let stops = ["--steps=2", "--steps=3", "--steps=6", "--steps=6"];
        let losses = stops.map(|steps| workspace.losses(&[&flags[..], &as_strs(&saving), &[steps]].concat()));
        assert_eq!(losses.concat(), unbroken, "{variant:?}");
        assert!(workspace.result() == unbroken_result, "{variant:?}");
    }
}

#[test]
fn an_adapters_checkpoint_has_no_base_weights_and_resumes_in_any_layout_on_that_base_alone() {
    let workspace = Workspace::new("llama");
    let unbroken = workspace.losses(&["--lora-rank=2"]);
    let saving = workspace.saving();
    let flags = [&SHORT_RUN[..], &as_strs(&saving), &["--lora-rank=2"]].concat();
    workspace.finetune(&[&flags[..], &["--steps=3"]].concat());

    let stored = json(&["checkpoint", "inspect", &workspace.path("run")]).remove(0);
    for name in stored["tensors"].as_object().unwrap().keys() {
        let is_state = ["fp8/", "user/", "autocast/", "optimizer/ledger"].iter().any(|start| name.starts_with(start));
        assert!(is_state || name.contains("lora_"), "{name}");
    }

    let other_base = Workspace::new("qwen2");
    assert_refused(&as_strs(&other_base.arguments(&flags)), &["--resume", "--model", "checksum"]);
    let other_rank = [&flags[..], &["--lora-rank=4"]].concat();
    assert_refused(&as_strs(&workspace.arguments(&other_rank)), &["--resume", "--lora-rank"]);
    assert_refused(&["generate", "--prompt=a", "--model", &workspace.path("run")], &["checkpoint", "--out"]);

    let same_base = Workspace::new("llama");
    let resumed = same_base.losses(&[&flags[..], &["--ranks=3", "--data-parallel=2", "--packing"]].concat());
    assert!(largest_gap(&resumed, &unbroken[3..]) < 1e-5);
}

#[test]
fn changed_data_and_a_changed_config_get_a_note() {
    let workspace = Workspace::new("llama");
    let saving = workspace.saving();
    workspace.losses(&[&as_strs(&saving)[..], &["--steps=1"]].concat());
    let data = format!("--data={}", workspace.write("other.jsonl", json!({ "text": "sol la" }).to_string()));
    workspace.change_config(&json!({ "rms_norm_eps": 1e-3 }));
    let output = ottava(&as_strs(&workspace.arguments(&[&SHORT_RUN[..], &as_strs(&saving), &[&data]].concat())));
    assert!(output.status.success());
    let log = String::from_utf8_lossy(&output.stderr);
    assert!(
        ["Note: --data was", "Note: --model's config was", "skipped"].iter().all(|words| log.contains(words)),
        "{log}"
    );
}

#[cfg(target_os = "linux")]
#[test]
fn a_signal_stops_two_processes_without_a_result_and_they_resume_their_schedule() {
    use std::process::Command;

    use super::numbers;
    use crate::train::Job;

    let workspace = Workspace::new("gpt2");
    let job = Job::new();
    let flags = [&SHORT_RUN[..], &["--steps=100", "--schedule=cosine", "--data-parallel=2"]].concat();
    let [unbroken, _] = job.run([&as_strs(&workspace.arguments(&flags)); 2]);
    let unbroken_result = workspace.result();

    let saving = workspace.saving();
    let arguments = workspace.arguments(&[&flags[..], &as_strs(&saving)].concat());
    // The run cannot begin before the second process has, so the signal is sure to come in time.
    let mut first = job.start(0, &as_strs(&arguments));
    first.wait_until_signals_are_caught();
    assert!(Command::new("sh").args(["-c", &format!("kill {}", first.child.id())]).status().unwrap().success());
    let second = job.start(1, &as_strs(&arguments));
    let stopped = first.wait();
    stopped.assert(143, &["Stopped by SIGTERM"]);
    second.wait().assert(143, &[]);
    assert!(!fs::exists(workspace.path("out")).unwrap());

    let [resumed, _] = job.run([&as_strs(&arguments); 2]);
    let losses = [&stopped, &resumed].map(|ended| numbers(&ended.report["losses"])).concat();
    assert_eq!(losses, numbers(&unbroken.report["losses"]));
    assert!(workspace.result() == unbroken_result);

    let other_data = format!("--data={}", workspace.write("other.jsonl", json!({ "text": "sol la" }).to_string()));
    let [mine, other] = [&[][..], &[other_data.as_str()]].map(|own| workspace.arguments(&[&flags, own].concat()));
    for ended in job.run([&as_strs(&mine), &as_strs(&other)]) {
        ended.assert(2, &["--data"]);
    }
}
