//! Each of the command's readers on mutated input.

use std::cell::LazyCell;
use std::fs;
use std::path::Path;
use std::process::Command;

use safetensors::SafeTensors;

use crate::fuzz::{
    Files, RESOURCE_LIMITS, child_folder, fuzz, join_safetensors, mutate_text, read_files, rerun_in_child,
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

#[test]
fn checkpoints() {
    let train = [&TINY_TRAINING[..], &["--dtype=float16"]].concat();
    let samples = LazyCell::new(|| {
        let folder = tempfile::tempdir().unwrap();
        run(&[&train[..], &["--steps=1", "--save", path_str(folder.path())]].concat()).unwrap();
        let saved = read_files(&folder);
        let data = saved.iter().filter(|(name, _)| name.ends_with(".safetensors")).map(|(_, bytes)| bytes);
        // No checksum guards plain weights, so their mutations reach the run's state.
        let plain = one_file("model.safetensors", join_safetensors(data));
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
    let sample = r#"{ "losses": [5.5, 4.25, 3.0, null], "resumed_steps": 2, "tokens_per_second": 100.0 }"#;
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

#[test]
fn the_timeout_variable() {
    let weights = fixture("gpt2/lora/expected.safetensors");
    fuzz(10, |round| {
        let seconds = mutate_text(&mut round.rng, "600");
        run_command(command(&["checkpoint", "inspect", &weights, "--ranks=2"]).env("OTTAVA_TIMEOUT", seconds))
    });
}
