//! `generate --prompts`, and the flags of the KV cache.

use std::fs;

use serde_json::{Value, json};
use tempfile::NamedTempFile;

use crate::{assert_refused, fixture, json, ottava, path_str};

const PROMPTS: [&str; 4] =
    ["The same long start of a text, and one end", "Café\nau lait", "The same long start of a text, and another", "a"];

fn file_of(bytes: impl AsRef<[u8]>) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    fs::write(file.path(), bytes).unwrap();
    file
}

fn lines_of(prompts: &[&str]) -> String {
    prompts.iter().map(|prompt| format!("{}\n", json!(prompt))).collect()
}

/// Calls `run` with the arguments of `generate`, then `source`, and then the words of `flags`.
fn with_arguments<T>(source: [&str; 2], flags: &str, run: impl FnOnce(&[&str]) -> T) -> T {
    let model = fixture("llama_tied");
    let mut arguments = vec!["generate", "--model", &model, source[0], source[1]];
    arguments.extend(flags.split_whitespace());
    run(&arguments)
}

/// The JSON lines, with their times set to null.
fn generate(source: [&str; 2], flags: &str) -> Vec<Value> {
    let mut reports = with_arguments(source, flags, json);
    for report in &mut reports {
        for key in ["tokens_per_second", "prompt_seconds"] {
            assert!(report[key].take().is_number());
        }
    }
    reports
}

#[test]
fn each_prompt_gets_the_line_that_it_gets_alone() {
    let file = file_of(lines_of(&PROMPTS));
    for (flags, batch_flags) in [
        ("--max-new-tokens=40", ""),
        ("--max-new-tokens=0", "--batch-size=1"),
        ("--max-new-tokens=9 --chat --system=Hi --top-p=0.9 --seed=3", "--batch-size=3 --ranks=3"),
        ("--max-new-tokens=30 --ignore-eos --kv-cache=fp8 --temperature=1", "--kv-cache-memory=16KiB"),
        ("--max-new-tokens=9 --batch-invariant --precision=fp8_e4m3 --kv-cache=fp8", ""),
    ] {
        let alone = PROMPTS.map(|prompt| generate(["--prompt", prompt], flags).remove(0));
        assert_eq!(generate(["--prompts", path_str(file.path())], &format!("{flags} {batch_flags}")), alone, "{flags}");
    }
}

#[test]
fn the_texts_are_printed_in_order_with_blank_lines_between() {
    let text = |source| String::from_utf8(with_arguments(source, "--max-new-tokens=5", ottava).stdout).unwrap();
    let file = file_of(lines_of(&PROMPTS));
    assert_eq!(text(["--prompts", path_str(file.path())]), PROMPTS.map(|prompt| text(["--prompt", prompt])).join("\n"));
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let read = |bytes: Vec<u8>| generate(["--prompts", path_str(file_of(bytes).path())], "--max-new-tokens=0");
    let expected = read(lines_of(&PROMPTS).into());
    let saved = format!("\u{feff}{}", lines_of(&PROMPTS).replace('\n', " \r\n\r\n").trim_end());
    assert_eq!(read(saved.encode_utf16().flat_map(u16::to_le_bytes).collect()), expected);
    assert_eq!(read(saved.into()), expected);
}

#[test]
fn many_more_prompts_than_run_together_keep_their_order() {
    let prompts: Vec<_> = (0..1000).map(|index| "a".repeat(1 + index % 7)).collect();
    let file = file_of(lines_of(&prompts.iter().map(String::as_str).collect::<Vec<_>>()));
    let reports = generate(["--prompts", path_str(file.path())], "--max-new-tokens=2");
    assert_eq!(reports.len(), 1000);
    assert!(reports.iter().enumerate().all(|(index, report)| *report == reports[index % 7]));
}

#[test]
fn errors_name_the_line_before_anything_is_printed() {
    let too_long = lines_of(&["a", &"a".repeat(20_000)]);
    for (content, flags, words) in [
        ("\"a\"\n\nHello\n", "", &["line 3", "plain text", "jq -R"][..]),
        ("\"a\"\n{\"prompt\": \"b\"}\n", "", &["line 2", "an object"]),
        ("[\"a\", \"b\"]\n", "", &["line 1", "a list"]),
        ("\"a\"\n\"b\n", "", &["line 2", "not JSON"]),
        ("\n \n", "", &["empty"]),
        (&too_long, "", &["line 2", "20001 tokens", "positions"]),
        (&lines_of(&["a", &"a".repeat(900)]), "--kv-cache-memory=16KiB", &["line 2", "KV cache"]),
        ("\"a\"\n", "--kv-cache-memory=10", &["--kv-cache-memory"]),
        ("\"a\"\n", "--prompt=b", &["--prompt"]),
        ("\"a\"\n", "--batch-size=0", &["at least 1"]),
        ("\"a\"\n", "--batch-invariant --graph", &["--graph"]),
    ] {
        with_arguments(["--prompts", path_str(file_of(content).path())], flags, |all| assert_refused(all, words));
    }
    with_arguments(["--prompt", "a"], "--batch-size=2", |all| assert_refused(all, &["--batch-size"]));
}

#[test]
fn scales_that_follow_the_batch_get_a_warning() {
    let file = file_of(lines_of(&PROMPTS));
    for (flags, is_warned) in [("--recipe=current", true), ("--recipe=block", false), ("--batch-invariant", false)] {
        let flags = format!("--max-new-tokens=1 --precision=fp8_e4m3 {flags}");
        let output = with_arguments(["--prompts", path_str(file.path())], &flags, ottava);
        assert!(output.status.success());
        assert_eq!(String::from_utf8_lossy(&output.stderr).contains("affect each other"), is_warned, "{flags}");
    }
}

#[test]
fn eval_measures_what_an_fp8_cache_costs() {
    let text = file_of(PROMPTS.concat());
    let model = fixture("llama_tied");
    let eval = ["eval", "--model", &model, "--text", path_str(text.path()), "--seq-len=32", "--kv-cache=fp8"];
    let [exact, rounded] = [&eval[..6], &eval].map(|arguments| json(arguments).remove(0));
    assert_eq!(exact["tokens"], rounded["tokens"]);
    let change = (rounded["loss"].as_f64().unwrap() / exact["loss"].as_f64().unwrap() - 1.0).abs();
    assert!(change > 1e-6 && change < 0.02, "{change}");
}

#[test]
fn batch_invariance_refuses_the_flags_of_per_tensor_scales() {
    for flag in ["--margin=1", "--calibrate=text.txt"] {
        let flags = format!("--batch-invariant --precision=fp8_e4m3 {flag}");
        with_arguments(["--prompt", "a"], &flags, |arguments| assert_refused(arguments, &["cannot be used with"]));
    }
}
