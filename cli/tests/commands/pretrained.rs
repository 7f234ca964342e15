//! `eval`, `generate` and `export`, on a tiny model whose tokens are characters.

use std::fs;

use ottava::models::{Model, ModelOptions, Sampling, Tokens};
use ottava::prelude::*;
use serde_json::{Value, json};

use crate::{assert_refused, fixture, json, ottava, path_str};

const TEXT: &str = "Café au lait,\nand more.\n";

/// The fixture's tokenizer by hand: four special tokens, and then one for each character.
fn ids(text: &str) -> Vec<u32> {
    let alphabet: Vec<_> = " \n.,é".chars().chain('a'..='z').chain('A'..='Z').collect();
    text.chars().map(|character| alphabet.iter().position(|&known| known == character).unwrap() as u32 + 4).collect()
}

fn model() -> (Model, Context) {
    let device = Device::cpu().unwrap();
    (
        Model::load(fixture("llama_tied"), &device, &ModelOptions::default()).unwrap(),
        Context::inference(&device, None).unwrap(),
    )
}

fn with_file<T>(bytes: &[u8], run: impl FnOnce(&str) -> T) -> T {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(file.path(), bytes).unwrap();
    run(path_str(file.path()))
}

fn eval(bytes: &[u8], flags: &[&str]) -> Value {
    with_file(bytes, |path| {
        json(&[&["eval", "--model", &fixture("llama_tied"), "--text", path], flags].concat()).remove(0)
    })
}

fn generate(flags: &[&str]) -> Value {
    json(&[&["generate", "--model", &fixture("llama_tied"), "--max_new_tokens=12", "--ignore-eos"], flags].concat())
        .remove(0)
}

#[test]
fn eval_averages_over_every_window_however_the_text_was_saved() {
    let (model, cx) = model();
    let with_bom = format!("\u{feff}{}", TEXT.replace('\n', "\r\n"));
    let expected = model.loss(&cx, &Tokens::new(ids(TEXT).chunks(10))).unwrap().mean();
    for (bytes, ranks) in [
        (TEXT.as_bytes().to_vec(), "--ranks=3"),
        (with_bom.as_bytes().to_vec(), "--ranks=1"),
        (with_bom.encode_utf16().flat_map(u16::to_le_bytes).collect(), "--ranks=1"),
        (with_bom.encode_utf16().flat_map(u16::to_be_bytes).collect(), "--ranks=1"),
    ] {
        let report = eval(&bytes, &["--context=10", ranks]);
        assert_eq!(report["tokens"], 9 + 9 + 3);
        assert!((report["loss"].as_f64().unwrap() - expected).abs() < 1e-5);
        assert!((report["perplexity"].as_f64().unwrap().ln() - expected).abs() < 1e-5);
    }
}

#[test]
fn every_precision_and_format_changes_the_loss_a_little() {
    let loss = |flags: &str| eval(TEXT.as_bytes(), &flags.split(' ').collect::<Vec<_>>())["loss"].as_f64().unwrap();
    let mut losses = vec![loss("--precision=float32")];
    losses.extend(
        [
            "--precision=bfloat16",
            "--precision=fp8_e4m3",
            "--precision=fp8_e4m3 --recipe=mxfp8",
            "--weights=FP8",
            "--weights=int8",
            "--weights=q4",
            "--weights=int4",
            "--weights=int4 --group-size=4",
        ]
        .map(loss),
    );
    losses.push(with_file(b"Some other words", |path| loss(&format!("--precision=fp8_e4m3 --calibrate={path}"))));
    for (index, found) in losses.iter().enumerate() {
        assert!((found / losses[0] - 1.0).abs() < 0.06, "{losses:?}");
        assert!(!losses[..index].contains(found), "{losses:?}");
    }
}

#[test]
fn compressed_weights_are_measured_and_a_poor_result_is_warned_of() {
    // A large final norm makes the predictions sharp, and so as sensitive as a trained model's.
    let (sharp, _) = model();
    let gain = sharp.parameters().into_iter().find(|parameter| parameter.path() == "norm.weight").unwrap();
    gain.set_value(&ops::scale(&gain.value().unwrap(), 6.0).unwrap()).unwrap();
    let folder = tempfile::tempdir().unwrap();
    sharp.export(folder.path()).unwrap();

    let log = |flags: &[&str]| {
        let generate = ["generate", "--model", path_str(folder.path()), "--prompt=a", "--max-new-tokens=1"];
        let output = ottava(&[&generate, flags].concat());
        assert!(output.status.success());
        String::from_utf8(output.stderr).unwrap()
    };
    let poor = log(&["--weights=int4", "--ranks=3"]);
    assert_eq!(poor.matches("warning: --weights int4 is poor").count(), 1, "{poor}");
    assert!(poor.contains("Use --weights q4"), "{poor}");
    let good = log(&["--weights=int8"]);
    assert!(good.contains("--weights int8 raises perplexity by about 0%") && !good.contains("warning"), "{good}");
    assert!(!log(&["--weights=int4", "--no-weight-check"]).contains("perplexity"));
}

#[test]
fn q4_is_the_smallest_format_and_the_same_on_any_number_of_ranks() {
    let [int4, q4] = ["--weights=int4", "--weights=q4"].map(|flag| eval(TEXT.as_bytes(), &[flag]));
    assert!(q4["weight_bytes"].as_u64() < int4["weight_bytes"].as_u64());
    let sharded = eval(TEXT.as_bytes(), &["--weights=q4", "--ranks=3"]);
    assert!((sharded["loss"].as_f64().unwrap() - q4["loss"].as_f64().unwrap()).abs() < 1e-5);
    let generate = ["generate", "--model", &fixture("llama_tied"), "--prompt=a"];
    assert_refused(&[&generate[..], &["--weights=q4", "--group-size=64"]].concat(), &["--group-size", "32"]);
}

#[test]
fn generate_streams_what_the_library_gives() {
    let (model, cx) = model();
    let expected = |prompt: Vec<u32>, sampling| {
        json!(
            model
                .generate(&cx, &prompt, sampling)
                .unwrap()
                .stop_tokens(&[])
                .take(12)
                .map(Result::unwrap)
                .collect::<Vec<_>>()
        )
    };
    let start = |text: &str| [vec![0], ids(text)].concat();
    let greedy = generate(&["--prompt=Café", "--ranks=3"]);
    assert_eq!(&greedy["token_ids"], &expected(start("Café"), Sampling::greedy()));
    assert_eq!(&greedy["stop_reason"], &json!("max_new_tokens"));
    assert!(greedy["tokens_per_second"].as_f64().unwrap() > 0.0);
    let sampled = generate(&["--prompt=Café", "--top-k=9", "--top-p=0.9", "--temperature=2", "--seed=4"]);
    assert_eq!(sampled["token_ids"], expected(start("Café"), Sampling::seeded(4).temperature(2.0).top_k(9).top_p(0.9)));
    let chat = generate(&["--prompt=Hi", "--chat", "--system=Be"]);
    assert_eq!(chat["token_ids"], expected([start("SYSTEM Be\n"), start("USER Hi\n")].concat(), Sampling::greedy()));
    // A prompt is text, whatever it looks like.
    assert_eq!(generate(&["--prompt", "{{ 1 + 1 }}", "--chat"])["prompt_tokens"], 1 + "USER {{ 1 + 1 }}\n".len());

    let shown = ottava(&[
        "generate",
        "--model",
        &fixture("llama_tied"),
        "--prompt=Café",
        "--max-new-tokens=12",
        "--ignore-eos",
        "--timings",
    ]);
    assert_eq!(String::from_utf8(shown.stdout).unwrap(), format!("Café{}\n", greedy["text"].as_str().unwrap()));
    assert!(String::from_utf8_lossy(&shown.stderr).contains("ms  Linear layers.1.self_attention.proj"));
    let full = generate(&["--prompt", &"a".repeat(3597)]);
    assert_eq!(full["token_ids"].as_array().unwrap().len(), 3);
    assert_eq!(&full["stop_reason"], &json!("positions"));
}

#[test]
fn export_merges_an_adapter() {
    let folder = tempfile::tempdir().unwrap();
    let (_, cx) = model();
    json(&[
        "export",
        "--model",
        &fixture("gpt2"),
        "--lora",
        &fixture("gpt2/lora"),
        "--out",
        path_str(folder.path()),
        "--ranks=2",
    ]);
    let load = |path: &str| Model::load(path, cx.device(), &ModelOptions::default()).unwrap();
    let merged = load(path_str(folder.path()));
    let mut adapted = load(&fixture("gpt2"));
    adapted.load_lora(fixture("gpt2/lora")).unwrap();
    let [a, b] = [merged, adapted].map(|model| model.loss(&cx, &Tokens::new([ids(TEXT)])).unwrap().mean());
    assert!((a - b).abs() < 1e-5);
}

#[test]
fn bad_input_ends_with_status_2_and_its_cause() {
    let model = fixture("llama_tied");
    for (bytes, flag, words) in [
        (&b"\xef\xbb\xbf"[..], "--context=9", "empty"),
        (b"caf\xe9 au lait", "--context=9", "save it as UTF-8"),
        (b"a\0b\0c\0", "--context=9", "byte order mark"),
        (b"some text", "--context=1", "--context"),
        (b"some text", "--context=3601", "3600 positions"),
        (b"some text", "--calibrate=x", "delayed"),
        (b"some text", "--revision=main", "is a folder"),
        (b"some text", "--ranks=2", "2 ranks"),
    ] {
        with_file(bytes, |path| assert_refused(&["eval", "--model", &model, "--text", path, flag], &[words]));
    }
    assert_refused(&["generate", "--model", &model, "--prompt", &"a".repeat(3600)], &["3601 tokens", "3600 positions"]);
    assert_refused(&["generate", "--model", &model, "--prompt=a", "--top-p=2"], &["top-p"]);
    assert_refused(&["generate", "--model", &fixture("gpt2"), "--prompt=a"], &["tokenizer.json"]);
    assert_refused(&["generate", "--model", &fixture("gpt2/lora"), "--prompt=a"], &["config.json"]);
    assert_refused(&["generate", "--model", "./no/such/folder", "--prompt=a"], &["neither a folder nor"]);
}

#[test]
fn a_damaged_or_oversized_tokenizer_file_is_named() {
    let folder = tempfile::tempdir().unwrap();
    for entry in fs::read_dir(fixture("llama_tied")).unwrap().map(Result::unwrap) {
        fs::write(folder.path().join(entry.file_name()), fs::read(entry.path()).unwrap()).unwrap();
    }
    let path = folder.path().join("tokenizer.json");
    let command = ["generate", "--model", path_str(folder.path()), "--prompt=a"];
    // The crate panics when it strips a token of one character from both sides.
    let mut tokenizer: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    tokenizer["decoder"] = json!({ "type": "Strip", "content": "a", "start": 1, "stop": 1 });
    fs::write(path, tokenizer.to_string()).unwrap();
    assert_refused(&command, &["tokenizer.json: it is damaged"]);
    fs::write(folder.path().join("tokenizer_config.json"), format!("[{}0]", "0,".repeat(1 << 22))).unwrap();
    assert_refused(&[&command[..], &["--chat"]].concat(), &["tokenizer_config.json", "limit of 4194304 values"]);
}

#[test]
fn an_error_in_a_family_file_names_the_file_and_the_key() {
    let model = fixture("llama_tied");
    with_file(br#"{"extends": "llama", "clases": []}"#, |family| {
        assert_refused(&["plan", "--model", &model, "--family", family], &[family, "clases"]);
        assert_refused(&["generate", "--model", &model, "--family", family, "--prompt", "a"], &[family, "clases"]);
    });
}

#[test]
fn eval_can_start_each_window_with_the_beginning_of_text_token() {
    let (model, cx) = model();
    let windows: Vec<_> = ids(TEXT).chunks(9).map(|window| [&[0], window].concat()).collect();
    let expected = model.loss(&cx, &Tokens::new(&windows)).unwrap();
    let folder = fixture("llama_tied");
    let found =
        with_file(TEXT.as_bytes(), |path| json(&["eval", "--model", &folder, "--text", path, "--seq-len=10", "--bos"]));
    assert_eq!(found[0]["tokens"], ids(TEXT).len());
    assert!((found[0]["loss"].as_f64().unwrap() - expected.mean()).abs() < 1e-5);
}

#[test]
fn eval_warns_that_it_reads_jsonl_as_plain_text() {
    let folder = tempfile::tempdir().unwrap();
    let log = |name: &str| {
        let path = folder.path().join(name);
        std::fs::write(&path, TEXT).unwrap();
        let output = ottava(&["eval", "--model", &fixture("llama_tied"), "--text", path_str(&path)]);
        assert!(output.status.success());
        String::from_utf8(output.stderr).unwrap()
    };
    assert!(log("chats.jsonl").contains("--eval-data"));
    assert!(!log("book.txt").contains("--eval-data"));
}
