//! Each of the command's readers on mutated input.

use std::cell::LazyCell;
use std::fs;
use std::path::Path;
use std::process::Command;

use safetensors::SafeTensors;

use crate::fuzz::{
    Files, RESOURCE_LIMITS, Round, child_folder, fuzz, join_safetensors, mutate_text, read_files, rerun_in_child,
};
use crate::tiny_model::prompts_file;
use crate::train::TINY_TRAINING;
use crate::{cases_folder, fixture, path_str};

fn command(arguments: &[&str]) -> Command {
    eprintln!("ottava {:.300}", arguments.join(" "));
    let mut command = Command::new(env!("CARGO_BIN_EXE_ottava"));
    command.args(arguments).args(["--device=cpu", "--threads=1"]).env("HF_HUB_OFFLINE", "1");
    command
}

/// Returns the message if the command refuses its input. Status 1, a failed check, counts as accepting it.
fn run_command(command: &mut Command) -> Result<(), String> {
    let output = command.output().unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(!message.contains("panicked"), "{message}");
    match output.status.code() {
        Some(0 | 1) => Ok(()),
        Some(2) => Err(message[message.find("error").expect("a cause")..].to_owned()),
        _ => panic!("{}: {message}", output.status),
    }
}

fn run(arguments: &[&str]) -> Result<(), String> {
    run_command(&mut command(arguments))
}

fn one_file(name: &str, bytes: impl Into<Vec<u8>>) -> Files {
    Files::from([(name.to_owned(), bytes.into())])
}

#[test]
fn parity_cases() {
    let samples: Vec<_> = read_files(cases_folder()).into_values().collect();
    let description = |bytes: &Vec<u8>| SafeTensors::read_metadata(bytes).unwrap().1.metadata().clone().unwrap();
    let descriptions: Vec<_> = samples.iter().map(description).collect();
    let donors: Vec<_> = descriptions.iter().map(|metadata| metadata["case"].as_bytes()).collect();
    fuzz(60, |round| {
        let mut files = one_file("case.safetensors", round.pick(&samples).clone());
        round.mutate(&mut files, "", &donors);
        let ranks = *round.pick(&[&[][..], &[], &["--ranks=2"], &["--ranks=2", "--sequence-parallel"]]);
        run(&[&["replay", &round.write(&files)], ranks].concat())
    });
}

/// The checkpoint that the command of `arguments` saves.
fn checkpoint_of(arguments: &[&str]) -> Files {
    let folder = tempfile::tempdir().unwrap();
    run(&[arguments, &["--save", path_str(folder.path())]].concat()).unwrap();
    read_files(&folder)
}

/// A checkpoint's tensors in one plain file. No checksum guards that, so its mutations reach the run's state.
fn as_plain_file(checkpoint: &Files) -> Files {
    let data = checkpoint.iter().filter(|(name, _)| name.ends_with(".safetensors")).map(|(_, bytes)| bytes);
    one_file("model.safetensors", join_safetensors(data))
}

/// Mutates `plain_file`, and returns the folder of a checkpoint that holds the result under valid checksums.
fn mutated_checkpoint(round: &mut Round, plain_file: &Files) -> Result<String, String> {
    let mut files = plain_file.clone();
    round.mutate(&mut files, "", &[]);
    let folder = round.write(&files);
    let checkpoint = format!("{folder}/checkpoint");
    run(&["checkpoint", "reshard", &folder, "--out", &checkpoint])?;
    Ok(checkpoint)
}

#[test]
fn checkpoints() {
    let train = [&TINY_TRAINING[..], &["--dtype=float16"]].concat();
    let samples = LazyCell::new(|| {
        let saved = checkpoint_of(&[&train[..], &["--steps=1"]].concat());
        let plain = as_plain_file(&saved);
        [saved, plain.clone(), plain]
    });
    fuzz(12, |round| {
        let mut files = round.pick(&*samples).clone();
        round.mutate(&mut files, "", &[]);
        let folder = round.write(&files);
        let out = format!("{folder}/out");
        let ranks = *round.pick(&["--ranks=1", "--ranks=2"]);
        run(&["checkpoint", "inspect", &folder, ranks])?;
        if let Err(message) = run(&["checkpoint", "reshard", &folder, "--out", &out, "--max-file-size=30KB", ranks]) {
            assert!(!Path::new(&out).join("manifest.json").exists());
            return Err(message);
        }
        run(&[&train[..], &["--steps=2", "--resume", &out, ranks]].concat())
    });
}

#[test]
fn checkpoints_in_every_layout() {
    let train =
        [&TINY_TRAINING[..3], &["--num-layers=2", "--seq-len=8", "--batch-size=2", "--sample-length=0"]].concat();
    let one_bit = ["--data-parallel=2", "--optimizer=onebit-adam", "--onebit-warmup-steps=1"];
    let layouts: [&[&str]; 6] = [
        &one_bit,
        &["--data-parallel=2", "--shard=parameters"],
        &["--data-parallel=2", "--shard=optimizer", "--moments=fp8"],
        &["--pipeline=2", "--micro-batch-size=1"],
        &["--context-parallel=2", "--dtype=bfloat16"],
        &["--offload=optimizer,parameters", "--offload-memory=16MB"],
    ];
    // Of all runs, this one stores the most kinds of state.
    let sample = LazyCell::new(|| as_plain_file(&checkpoint_of(&[&train[..], &one_bit, &["--steps=2"]].concat())));
    fuzz(12, |round| {
        let checkpoint = mutated_checkpoint(round, &sample)?;
        let layout = *round.pick(&layouts);
        run(&[&train[..], layout, &["--steps=3", "--resume", &checkpoint]].concat())
    });
}

#[test]
fn checkpoints_as_models() {
    let sample = LazyCell::new(|| as_plain_file(&checkpoint_of(&[&TINY_TRAINING[..], &["--steps=1"]].concat())));
    fuzz(12, |round| {
        run(&["generate", "--model", &mutated_checkpoint(round, &sample)?, "--prompt=a", "--max-new-tokens=2"])
    });
}

#[test]
fn checkpoints_of_fine_tuning() {
    let model = format!("--model={}", fixture("llama_tied"));
    let data = format!("--data={}", fixture("../finetune/examples.jsonl"));
    let finetune = ["finetune", &model, &data, "--batch-size=2", "--seq-len=36", "--precision=fp8_hybrid"];
    let methods: [&[&str]; 2] = [&["--dtype=float16"], &["--lora-rank=2", "--schedule=cosine"]];
    let samples = LazyCell::new(|| {
        methods.map(|method| {
            let out = tempfile::tempdir().unwrap();
            as_plain_file(&checkpoint_of(&[&finetune, method, &["--steps=1", "--out", path_str(out.path())]].concat()))
        })
    });
    fuzz(10, |round| {
        let index = round.rng.usize(..methods.len());
        let checkpoint = mutated_checkpoint(round, &samples[index])?;
        let out = format!("--out={checkpoint}-out");
        run(&[&finetune, methods[index], &["--steps=2", "--resume", &checkpoint, &out]].concat())
    });
}

#[test]
fn models_with_their_tokenizers_and_texts() {
    let mut sample = read_files(fixture("llama_tied"));
    sample.insert("book.txt".to_owned(), "Café au lait,\nand more.\n".into());
    let donor = br#"{
        "normalizer": { "type": "Replace", "pattern": { "Regex": " +" }, "content": "a" },
        "pre_tokenizer": { "type": "Metaspace", "replacement": "a", "prepend_scheme": "first", "split": true },
        "decoder": { "type": "Strip", "content": "a", "start": 1, "stop": 1 }
    }"#;
    fuzz(25, |round| {
        let mut files = sample.clone();
        let suffix = *round.pick(&["tokenizer.json", "tokenizer.json", "tokenizer_config.json", ".json", ".txt"]);
        round.mutate(&mut files, suffix, &[donor]);
        let folder = round.write(&files);
        match suffix {
            ".txt" => run(&["eval", "--model", &folder, "--text", &format!("{folder}/book.txt"), "--context=16"]),
            ".json" => run(&["plan", "--model", &folder, "--memory=1TB"])
                .and_then(|()| run(&["generate", "--model", &folder, "--prompt=a café", "--max-new-tokens=3"])),
            _ => run(&["generate", "--model", &folder, "--prompt=Hi", "--chat", "--max-new-tokens=3"])
                .and_then(|()| run(&["generate", "--model", &folder, "--prompt=a café", "--max-new-tokens=3"])),
        }
    });
}

#[test]
fn chat_templates() {
    let snippets = fs::read_to_string(prompts_file("snippets.txt")).unwrap();
    let templates = read_files(prompts_file("templates")).into_values().map(|bytes| String::from_utf8(bytes).unwrap());
    let samples: Vec<_> = templates.chain(snippets.lines().map(str::to_owned)).collect();
    let mut files = read_files(fixture("llama_tied"));
    fuzz(25, |round| {
        let sample = round.pick(&samples).clone();
        files.insert("chat_template.jinja".to_owned(), mutate_text(&mut round.rng, &sample).into());
        let folder = round.write(&files);
        run(&["generate", "--model", &folder, "--prompt=Hi", "--chat", "--system=Be", "--max-new-tokens=1"])
    });
}

#[test]
fn special_tokens() {
    let mut sample = read_files(fixture("llama_tied"));
    let special_tokens = r#"{ "eos_token": { "content": "</s>", "lstrip": true }, "extra_special_tokens": ["<x>"] }"#;
    sample.insert("special_tokens_map.json".to_owned(), special_tokens.into());
    sample.insert("added_tokens.json".to_owned(), r#"{ "<x>": 61, "ab": 62 }"#.into());
    let donor = br#"{
        "added_tokens_decoder": { "2": { "content": "</s>", "special": true, "normalized": true } },
        "tokenizer_class": "LlamaTokenizer", "add_prefix_space": false, "split_special_tokens": true
    }"#;
    fuzz(15, |round| {
        let mut files = sample.clone();
        let suffix = *round.pick(&["special_tokens_map.json", "added_tokens.json", "tokenizer_config.json"]);
        round.mutate(&mut files, suffix, &[donor]);
        run(&["generate", "--model", &round.write(&files), "--prompt=a </s>", "--chat", "--max-new-tokens=1"])
    });
}

#[test]
fn bench_results() {
    let sample = serde_json::json!([{
        "name": "layer",
        "return_code": 0,
        "raw_data": { "fp8_hybrid_train_step_time": [[1.5, 2.5]] },
        "result": {
            "return_code": [0],
            "fp8_hybrid_train_step_time": [2.0, 3.0],
            "fp8_hybrid_train_flops": [0.25],
            "allreduce_8_time": [4.0],
            "allreduce_8_busbw": [1.5],
        },
    }]);
    fuzz(25, |round| {
        let mut files = one_file("new.json", sample.to_string());
        round.mutate(&mut files, "", &[]);
        files.insert("old.json".to_owned(), sample[0]["result"].to_string().into());
        let folder = round.write(&files);
        let mut names = ["old", "new"];
        round.rng.shuffle(&mut names);
        let [first, second] = names.map(|name| format!("{folder}/{name}.json"));
        run(&["bench", "compare", &first, &second])?;
        run(&["plan", "--ranks=2", "--memory=1TB", "--bench", &format!("{folder}/new.json")])
    });
}

#[test]
fn training_results() {
    let sample = r#"{
        "losses": [5.5, 4.25, 3.0, null], "resumed_steps": 2, "tokens_per_second": 100.0,
        "eval_losses": [{ "step": 2, "loss": 5.0 }, { "step": 4, "loss": 4.5 }, { "step": 6, "loss": null }]
    }"#;
    fuzz(10, |round| {
        let mut files = one_file("old.json", sample);
        round.mutate(&mut files, "", &[]);
        let folder = round.write(&files);
        let [plot, result] = ["plot.svg", "old.json"].map(|name| format!("{folder}/{name}"));
        run(&[&TINY_TRAINING[..], &["--steps=2", "--plot", &plot, "--compare", &result]].concat())
    });
}

#[test]
fn the_times_of_millions_of_steps_fit_under_the_cap() {
    let Some(folder) = child_folder() else {
        let output = rerun_in_child(RESOURCE_LIMITS, tempfile::tempdir().unwrap().path()).output().unwrap();
        return assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    };
    let [old, new] = ["old.json", "new.json"].map(|name| folder.join(name));
    fs::write(&old, r#"{ "a_time": 1 }"#).unwrap();
    fs::write(&new, format!(r#"{{ "a_time": [{}1] }}"#, "1,".repeat(5 << 20))).unwrap();
    assert!(command(&["bench", "compare", path_str(&old), path_str(&new)]).status().unwrap().success());
}

#[test]
fn shape_ranges() {
    // The last shape is refused once the others are listed, so none of them runs.
    let last = "4294967291,4294967291,4294967291";
    fuzz(20, |round| {
        let mut texts = ["2:16,8:64:x4,1:9:+4", "0:4:+2"].map(str::to_owned);
        let which = usize::from(round.rng.u8(..4) == 0);
        texts[which] = mutate_text(&mut round.rng, &texts[which]);
        let [shapes, batch] = texts;
        let flags = [format!("--shapes={shapes}"), format!("--shapes={last}"), format!("--batch={batch}")];
        let message = run(&["bench", "gemm", &flags[0], &flags[1], &flags[2]]).unwrap_err();
        if message.contains("4294967291") { Ok(()) } else { Err(message) }
    });
}

/// Runs `fixed` with the flags of `line`, after mutating the value of one of those.
fn run_with_mutated_flag(round: &mut Round, fixed: &[&str], line: &str) -> Result<(), String> {
    let mut flags: Vec<_> = line.split_whitespace().map(str::to_owned).collect();
    let index = round.rng.usize(..flags.len());
    let (name, value) = flags[index].split_once('=').unwrap();
    flags[index] = format!("{name}={}", mutate_text(&mut round.rng, value));
    run(&[fixed, &flags.iter().map(String::as_str).collect::<Vec<_>>()].concat())
}

#[test]
fn the_flags_of_plan() {
    let plan = ["plan", "--model", &fixture("llama/config.json"), "--card=h100", "--network=25gbe"];
    let line = "--ranks=6 --node-size=3 --memory=1GB --headroom=5 --seq-len=12 --batch-size=6 --micro-batch-size=1";
    fuzz(20, |round| run_with_mutated_flag(round, &plan, line));
}

#[test]
fn the_flags_of_layouts() {
    let train =
        [&TINY_TRAINING[..3], &["--num-layers=4", "--seq-len=4", "--batch-size=4", "--sample-length=0"]].concat();
    let train = [&train[..], &["--steps=1"]].concat();
    let lines = [
        "--pipeline=2 --pipeline-layers=1,3 --micro-batch-size=2 --recompute-by-layer=layer:1,nothing:3",
        "--pipeline=2 --pipeline-schedule=interleaved --interleave=2 --micro-batch-size=1",
        "--data-parallel=2 --shard=gradients --shard-within=2 --offload=optimizer --offload-memory=9MB",
        "--context-parallel=2 --keep-out-of-fp8=layers.0,layers.3 --margin=2",
        "--data-parallel=2 --optimizer=onebit-adam --onebit-warmup-steps=1",
    ];
    fuzz(20, |round| {
        let line = *round.pick(&lines);
        run_with_mutated_flag(round, &train, line)
    });
}

#[test]
fn prompts_and_the_flags_of_their_cache() {
    let sample = one_file("prompts.jsonl", "\"Hello\"\n\"a b\"\n\"Hello again\"\n");
    let model = fixture("llama_tied");
    fuzz(12, |round| {
        let mut files = sample.clone();
        let mutates_file = round.rng.bool();
        if mutates_file {
            round.mutate(&mut files, "", &[]);
        }
        let prompts = format!("--prompts={}/prompts.jsonl", round.write(&files));
        let generate = ["generate", "--model", &model, &prompts, "--max-new-tokens=2"];
        if mutates_file {
            return run(&generate);
        }
        run_with_mutated_flag(round, &generate, "--kv-cache-memory=90000 --batch-size=2 --top-k=3 --top-p=0.9")
    });
}

#[test]
fn the_timeout_variable() {
    let weights = fixture("gpt2/lora/expected.safetensors");
    fuzz(10, |round| {
        let seconds = mutate_text(&mut round.rng, "600");
        run_command(command(&["checkpoint", "inspect", &weights, "--ranks=2"]).env("OTTAVA_TIMEOUT", seconds))
    });
}
