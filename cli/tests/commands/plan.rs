//! `ottava plan`.

use std::fs;

use super::*;

fn words(line: &str) -> Vec<&str> {
    line.split(' ').collect()
}

#[test]
fn a_preset_has_its_published_size_and_every_listed_layout_fits() {
    assert_eq!(json(&words("plan --memory 1TB"))[0]["layouts"][0]["stages"][0]["parameters"], 124_439_808);
    let found = json(&words("plan --model Llama2-70B --ranks 64 --gpu --memory 80GB --seq_len 4096 --batch-size 512"))
        .remove(0);
    let layouts = found["layouts"].as_array().unwrap();
    assert!(layouts.len() > 3);
    for layout in layouts {
        let stages = layout["stages"].as_array().unwrap();
        let number = |key: &str| layout[key].as_u64().unwrap();
        assert_eq!(number("tensor") * number("data") * stages.len() as u64, 64);
        assert_eq!(stages.iter().map(|stage| stage["recompute"].as_array().unwrap().len()).sum::<usize>(), 80);
        assert!(number("peak_memory") <= 80_000_000_000);
        assert!(layout["step_seconds"].is_null());
    }
}

#[test]
fn a_config_and_bench_results_give_step_times() {
    let folder = tempfile::tempdir().unwrap();
    let [layer, collectives] = [
        "bench layer --hidden_size=16 --intermediate_size=16 --num_attention_heads=1 --seq_len=4 --num_steps=2 --precision=fp8_hybrid",
        "bench collectives --ranks=2 --maxbytes=1K --num_steps=2",
    ]
    .map(|line| {
        let path = folder.path().join(words(line)[1]);
        fs::write(&path, json(&words(line))[0].to_string()).unwrap();
        path
    });
    for model in [fixture("llama"), fixture("llama/config.json")] {
        let line = ["plan", "--model", &model, "--ranks=2", "--bench", path_str(&layer), path_str(&collectives)];
        let layouts = json(&line)[0]["layouts"].take();
        assert!(layouts.as_array().unwrap().iter().all(|layout| layout["step_seconds"].as_f64().unwrap() > 0.0));
        assert!(String::from_utf8(ottava(&line).stdout).unwrap().contains("Step, s"));
        assert_refused(&line[..6], &["--bench", "bench collectives"]);
    }
    assert_refused(&["plan", "--precision=float16", "--bench", path_str(&layer)], &["fp16_train_flops"]);
}

#[test]
fn bad_requests_are_named() {
    assert_refused(&words("plan --model llama2-7b --memory 1GB"), &["1000000000 bytes", "the least that would do is"]);
    assert_refused(&words("plan --seq-len 5000"), &["5000 tokens", "1024"]);
    assert_refused(&words("plan --ranks 99999"), &["99999 ranks"]);
    assert_refused(&words("plan --gpu"), &["--memory"]);
    assert_refused(&words("plan --sequence-parallel"), &["--sequence-parallel"]);
    assert_refused(&["plan", "--model", &fixture("llama/model.safetensors")], &["model.safetensors"]);
}
