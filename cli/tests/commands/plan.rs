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
    assert_refused(&words("plan --ranks 99999"), &["99999 ranks", "65536"]);
    assert_refused(&words("plan --gpu"), &["--memory"]);
    assert_refused(&words("plan --node-size 4"), &["--card or --bench"]);
    assert_refused(&words("plan --ranks 4 --shard-within 3"), &["groups of 3"]);
    assert_refused(&words("plan --ranks 4 --shard-within 2 --optimizer onebit-adam"), &["leave out --shard-within"]);
    assert_refused(&words("plan --ranks 4 --context-parallel 3"), &["3 context-parallel ranks"]);
    assert_refused(&words("plan --ranks 4 --shard gradients --optimizer onebit-adam"), &["1-bit Adam", "sharding"]);
    assert_refused(&words("plan --sequence-parallel"), &["--sequence-parallel"]);
    assert_refused(&["plan", "--model", &fixture("llama/model.safetensors")], &["model.safetensors"]);
}

#[test]
fn presets_have_their_published_parameter_counts() {
    for (preset, count) in [
        ("llama3-8b", 8_030_261_248u64),
        ("llama3-70b", 70_553_706_496),
        ("llama3-405b", 405_853_388_800),
        ("mistral-7b", 7_241_732_096),
        ("mixtral-8x7b", 46_702_792_704),
        ("qwen2.5-7b", 7_615_616_512),
        ("qwen2.5-72b", 72_706_203_648),
    ] {
        assert_eq!(
            json(&["plan", "--memory=1PB", "--model", preset])[0]["layouts"][0]["stages"][0]["parameters"],
            count,
            "{preset}"
        );
    }
}

#[test]
fn the_table_explains_its_columns_and_ends_with_a_command_in_which_a_path_stays_one_word() {
    let folder = tempfile::tempdir().unwrap();
    let model = folder.path().join("it's $(mine)");
    fs::create_dir(&model).unwrap();
    fs::copy(fixture("llama/config.json"), model.join("config.json")).unwrap();
    let output = ottava(&[
        "plan",
        "--card=a100",
        "--ranks=2",
        "--moments=fp8",
        "--offload=optimizer",
        "--model",
        path_str(&model),
    ]);
    let text = String::from_utf8(output.stdout).unwrap();
    for heading in ["Tensor", "Shard", "Schedule", "Memory", "Host", "Traffic", "Step, s"] {
        assert!(text.contains(&format!("{heading}: ")), "{heading} in {text}");
    }
    let command = shlex::split(text.lines().last().unwrap()).unwrap();
    assert!(command.contains(&format!("--model={}", model.display())), "{command:?}");
    assert!(command.join(" ").contains("--offload optimizer --moments fp8 --offload-memory 1MB"), "{command:?}");
}

#[test]
fn a_plan_may_have_more_ranks_than_threads_could_run() {
    let found = json(&words("plan --ranks 2048 --card h100 --data-parallel 2048")).remove(0);
    assert_eq!(found["layouts"][0]["data"], 2048);
}
