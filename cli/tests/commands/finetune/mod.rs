//! `finetune` on the tiny models, whose losses in `transformers` `tests/models/make_finetune.py` has stored.

mod reference;
mod refusals;
mod resuming;

use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{assert_refused, fixture, json, ottava, path_str};

const EXAMPLES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/models/finetune/examples.jsonl");
const SHORT_RUN: [&str; 4] = ["--steps=6", "--batch-size=4", "--seq-len=36", "--learning-rate=3e-3"];

/// A folder for one test's files, with a copy of a tiny model that has a tokenizer and a chat template.
struct Workspace {
    folder: TempDir,
}

impl Workspace {
    fn new(model: &str) -> Self {
        let workspace = Self { folder: tempfile::tempdir().unwrap() };
        let model_folder = workspace.folder.path().join("model");
        fs::create_dir(&model_folder).unwrap();
        let files = fs::read_dir(fixture(model)).unwrap().map(|entry| entry.unwrap().path());
        let tokenizer_files =
            [fixture("llama_tied/tokenizer.json").into(), Path::new(EXAMPLES).with_file_name("tokenizer_config.json")];
        for file in files.filter(|path| path.is_file()).chain(tokenizer_files) {
            fs::copy(&file, model_folder.join(file.file_name().unwrap())).unwrap();
        }
        workspace
    }

    fn path(&self, name: &str) -> String {
        path_str(&self.folder.path().join(name)).to_owned()
    }

    /// Returns the file's path.
    fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> String {
        fs::write(self.path(name), contents).unwrap();
        self.path(name)
    }

    fn change_config(&self, changes: &Value) {
        let mut config: Value = serde_json::from_slice(&fs::read(self.path("model/config.json")).unwrap()).unwrap();
        config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        self.write("model/config.json", config.to_string());
    }

    /// The command line that trains the model on the stored examples. Each of `flags` replaces any earlier one of its
    /// name. The folder `out` is removed first.
    fn arguments(&self, flags: &[&str]) -> Vec<String> {
        let _ = fs::remove_dir_all(self.path("out"));
        let paths = [
            format!("--model={}", self.path("model")),
            format!("--data={EXAMPLES}"),
            format!("--out={}", self.path("out")),
        ];
        let all: Vec<&str> = paths.iter().map(String::as_str).chain(flags.iter().copied()).collect();
        let name = |flag: &str| flag.split('=').next().unwrap().to_owned();
        let is_last = |index: &usize| all[index + 1..].iter().all(|later| name(later) != name(all[*index]));
        let kept = (0..all.len()).filter(is_last).map(|index| all[index]);
        std::iter::once("finetune").chain(kept).map(str::to_owned).collect()
    }

    fn finetune(&self, flags: &[&str]) -> Value {
        json(&as_strs(&self.arguments(flags))).remove(0)
    }

    /// The losses of [`SHORT_RUN`] with `flags`.
    fn losses(&self, flags: &[&str]) -> Vec<f64> {
        numbers(&self.finetune(&[&SHORT_RUN, flags].concat())["losses"])
    }
}

fn as_strs(arguments: &[String]) -> Vec<&str> {
    arguments.iter().map(String::as_str).collect()
}

fn numbers(list: &Value) -> Vec<f64> {
    serde_json::from_value(list.clone()).unwrap()
}

fn largest_gap(first: &[f64], second: &[f64]) -> f64 {
    assert_eq!(first.len(), second.len());
    first.iter().zip(second).map(|(a, b)| (a - b).abs()).max_by(f64::total_cmp).unwrap()
}

#[test]
fn every_precision_learns_as_float32_does_in_every_layout() {
    let workspace = Workspace::new("llama");
    let precisions: [&[&str]; 8] = [
        &["--precision=bfloat16"],
        &["--precision=float16"],
        &["--precision=fp8_hybrid"],
        &["--precision=fp8_hybrid", "--dtype=bfloat16", "--margin=1"],
        &["--precision=fp8_e4m3", "--recipe=current"],
        &["--precision=fp8_e4m3", "--recipe=block"],
        &["--precision=fp8_e4m3", "--recipe=mxfp8"],
        &["--precision=fp8_e4m3", "--keep-out-of-fp8=layers.0"],
    ];
    // With five replicas, some have no example.
    let layouts: [&[&str]; 3] = [
        &["--micro-batch-size=1"],
        &["--ranks=3", "--sequence-parallel", "--recompute=layer"],
        &["--data-parallel=5", "--ranks=3"],
    ];
    for kind in ["--seed=0", "--lora-rank=4"] {
        let exact = workspace.losses(&[kind]);
        for (precision, layout) in precisions.iter().flat_map(|precision| layouts.map(|layout| (precision, layout))) {
            let flags = [&[kind], *precision, layout].concat();
            let gap = largest_gap(&workspace.losses(&flags), &exact);
            assert!(gap > 1e-5 && gap < 0.15, "{flags:?} is off by {gap}");
        }
    }
}

#[test]
fn adapters_learn_on_compressed_weights_and_stored_fp8_trains_whole() {
    let assert_learns = |workspace: &Workspace, flags: &[&str]| {
        let losses = workspace.losses(&[flags, &["--batch-size=11", "--learning-rate=1e-2"]].concat());
        assert!(losses[5] < losses[0] - 0.1, "{flags:?}: {losses:?}");
    };
    let workspace = Workspace::new("llama");
    for weights in ["--weights=fp8", "--weights=int8", "--weights=int4", "--weights=q4"] {
        assert_learns(&workspace, &[weights, "--lora-rank=4"]);
        assert_learns(&workspace, &[weights, "--lora-rank=4", "--ranks=3", "--precision=fp8_hybrid"]);
    }
    let workspace = Workspace::new("fp8_blocks");
    assert_learns(&workspace, &["--lora-rank=4"]);
    let report = ottava(&as_strs(&workspace.arguments(&SHORT_RUN)));
    let stored = json(&["checkpoint", "inspect", &workspace.path("out")]).remove(0);
    let elements = |tensor: &Value| numbers(&tensor["shape"]).iter().product::<f64>();
    let all: f64 = stored["tensors"].as_object().unwrap().values().map(elements).sum();
    assert!(String::from_utf8_lossy(&report.stderr).contains(&format!("Training {all} parameters")));
}

#[test]
fn the_result_loads_and_has_the_held_out_loss() {
    let workspace = Workspace::new("llama");
    let text = workspace.write("book.txt", "A scale goes up, and then it comes down again.\n".repeat(9));
    let eval = |flags: &[&str]| json(&[&["eval", "--text", &text, "--context=36"], flags].concat())[0]["loss"].as_f64();
    let data = [format!("--data={text}"), format!("--eval-data={text}")];
    let flags = [&SHORT_RUN[..], &as_strs(&data), &["--ranks=3", "--data-parallel=2", "--eval-every=4"]].concat();
    let [model, out] = ["model", "out"].map(|name| workspace.path(name));

    let report = workspace.finetune(&flags);
    let held_out = report["eval_losses"].as_array().unwrap();
    assert_eq!(json!(held_out.iter().map(|entry| &entry["step"]).collect::<Vec<_>>()), json!([0, 4, 6]));
    assert!((held_out[0]["loss"].as_f64().unwrap() - eval(&["--model", &model]).unwrap()).abs() < 1e-5);
    assert!((report["eval_loss"].as_f64().unwrap() - eval(&["--model", &out]).unwrap()).abs() < 1e-5);

    // The held-out loss is that of the written weights, so FP8 has no part in it.
    let lora = ["--lora-rank=2", "--lora-alpha=8", "--lora-targets=q_proj,lm_head", "--precision=fp8_hybrid"];
    let report = workspace.finetune(&[&flags[..], &lora].concat());
    assert!((report["eval_loss"].as_f64().unwrap() - eval(&["--model", &model, "--lora", &out]).unwrap()).abs() < 1e-5);
    let config: Value = serde_json::from_slice(&fs::read(workspace.path("out/adapter_config.json")).unwrap()).unwrap();
    assert_eq!([&config["r"], &config["lora_alpha"]], [&json!(2), &json!(8.0)]);
    assert_eq!(config["base_model_name_or_path"], model);
    assert_refused(&["generate", "--prompt=a", "--model", &out], &["is an adapter", "--lora"]);
    assert_eq!(config["target_modules"].as_array().unwrap().len(), 3);
}

#[test]
fn epochs_read_every_example_once_in_an_order_that_the_seed_decides() {
    let workspace = Workspace::new("llama");
    let lines: String = (1..=7).map(|length| json!({ "text": "do re mi fa"[..length] }).to_string() + "\n").collect();
    let data = format!("--data={}", workspace.write("seven.jsonl", lines));
    let losses = |flag| {
        numbers(&workspace.finetune(&[&data, "--epochs=2", "--batch-size=1", "--learning-rate=0", flag])["losses"])
    };
    let in_order = losses("--no-shuffle");
    assert_eq!(in_order[..7], in_order[7..]);

    let shuffled = losses("--seed=1");
    assert_ne!(shuffled[..7], shuffled[7..]);
    assert_ne!(shuffled, losses("--seed=2"));
    let sorted = |losses: &[f64]| {
        let mut losses = losses.to_vec();
        losses.sort_by(f64::total_cmp);
        losses
    };
    for epoch in shuffled.chunks(7) {
        assert_eq!(sorted(epoch), sorted(&in_order[..7]));
    }
    assert_eq!(numbers(&workspace.finetune(&[&data, "--batch-size=3"])["losses"]).len(), 3);
}

#[test]
fn micro_batches_and_packing_bound_the_memory() {
    let workspace = Workspace::new("llama");
    let text = workspace.write("book.txt", "A scale goes up, and then it comes down again.\n".repeat(100));
    let data = format!("--data={text}");
    let peak = |flag| workspace.finetune(&[&data, "--steps=1", "--batch-size=100", flag])["peak_memory"].as_u64();
    let whole = peak("--no-shuffle").unwrap();
    for flag in ["--packing", "--micro-batch-size=2"] {
        assert!(peak(flag).unwrap() < whole / 4, "{flag}");
    }
}

#[test]
fn dropout_follows_the_config_and_the_adapter_whatever_the_layout() {
    let workspace = Workspace::new("gpt2");
    let first_loss = |seed| workspace.losses(&["--no-shuffle", seed])[0];
    assert_ne!(first_loss("--seed=0"), first_loss("--seed=1"));
    let with_all_dropout =
        |layout: &[&str]| workspace.losses(&[&["--lora-rank=2", "--lora-dropout=0.3"], layout].concat());
    let whole = with_all_dropout(&[]);
    for layout in [
        &["--packing"][..],
        &["--data-parallel=3"],
        &["--micro-batch-size=1", "--ranks=3", "--sequence-parallel", "--recompute"],
    ] {
        assert!(largest_gap(&with_all_dropout(layout), &whole) < 1e-5, "{layout:?}");
    }

    workspace.change_config(&json!({ "attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0 }));
    assert_eq!(first_loss("--seed=0"), first_loss("--seed=1"));
    assert_ne!(workspace.losses(&["--lora-rank=2"]), workspace.losses(&["--lora-rank=2", "--lora-dropout=0.5"]));
}

#[test]
fn the_text_report_counts_cut_examples_and_the_plot_has_held_out_dots() {
    let workspace = Workspace::new("llama");
    let own_flags = [format!("--eval-data={EXAMPLES}"), "--eval-every=3".to_owned()];
    let flags = [&SHORT_RUN[..], &as_strs(&own_flags)].concat();
    let earlier = workspace.finetune(&flags);
    assert_eq!(earlier["cut_examples"], 2);
    let plot_flags = [
        format!("--plot={}", workspace.path("loss.svg")),
        format!("--compare={}", workspace.write("earlier.json", earlier.to_string())),
    ];
    let flags = [&flags[..], &as_strs(&plot_flags), &["--precision=fp8_hybrid", "--health"]].concat();
    let output = ottava(&as_strs(&workspace.arguments(&flags)));
    let [text, log] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success(), "{log}");
    assert!(log.lines().any(|line| line.starts_with("warning") && line.contains("cut")), "{log}");
    assert!(text.contains("Held-out loss") && text.contains("The model is in"), "{text}");
    // Each of two runs has three, in both charts.
    assert_eq!(fs::read_to_string(workspace.path("loss.svg")).unwrap().matches("<circle").count(), 12);
}

#[cfg(target_os = "linux")]
#[test]
fn gpus_give_the_losses_of_the_cpu() {
    use crate::interpreter::{reports_of, run_on_interpreter};

    let workspace = Workspace::new("llama");
    let flags = ["--steps=2", "--batch-size=2", "--no-shuffle", "--lora-rank=2", "--label-smoothing=0.1", "--packing"];
    let expected = workspace.losses(&flags);
    let arguments = workspace.arguments(&[&SHORT_RUN[..], &flags, &["--precision=fp8_hybrid", "--ranks=3"]].concat());
    let output = run_on_interpreter("sm_89", 3, &[], "finetune --device=cuda --json", &as_strs(&arguments)[1..]);
    assert!(largest_gap(&numbers(&reports_of(output)[0]["losses"]), &expected) < 0.1);
}
