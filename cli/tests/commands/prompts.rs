//! Chat templates, special tokens and streaming, against what `make_prompts.py` recorded of `transformers`.

use std::fs;
use std::process::Output;

use serde_json::{Value, json};

use crate::tiny_model::{TinyModel, prompts_file, token_ids};
use crate::{assert_refused, json, ottava};

struct Recording {
    /// What all the cases share.
    inputs: Value,
    cases: Vec<Value>,
}

fn read_recording(name: &str) -> Recording {
    let text = fs::read_to_string(prompts_file(name)).unwrap();
    let mut lines = text.lines().map(|line| serde_json::from_str(line).unwrap());
    Recording { inputs: lines.next().unwrap(), cases: lines.collect() }
}

/// Has the model read a prompt, and generate nothing.
fn read_prompt(model: &TinyModel, prompt: &str, flags: &[&str]) -> Output {
    ottava(
        &[&["generate", "--model", model.path(), "--max-new-tokens=0", "--threads=1", "--prompt", prompt], flags]
            .concat(),
    )
}

/// The prompt's tokens, or the message of a refusal.
fn prompt_ids(model: &TinyModel, prompt: &str, flags: &[&str]) -> Result<Vec<u32>, String> {
    let output = read_prompt(model, prompt, &[flags, &["--json"]].concat());
    let message = String::from_utf8_lossy(&output.stderr).into_owned();
    match output.status.code() {
        Some(0) => Ok(token_ids(&serde_json::from_slice::<Value>(&output.stdout).unwrap()["prompt_token_ids"])),
        Some(2) if message.contains("chat template") => Err(message),
        _ => panic!("{}: {message}", output.status),
    }
}

/// The text of a chat's prompt, by way of a tokenizer that loses nothing.
fn render(template: &str, user: &str, system: Option<&str>) -> Result<String, String> {
    let model = TinyModel::new("byte_level");
    let config =
        json!({ "chat_template": template, "bos_token": "<s>", "eos_token": "</s>", "split_special_tokens": true });
    model.write("tokenizer_config.json", config.to_string());
    let flags = system.map_or(vec!["--chat"], |system| vec!["--chat", "--system", system]);
    Ok(model.tokenizer().decode(&prompt_ids(&model, user, &flags)?, false).unwrap())
}

#[test]
fn r43_templates_give_the_text_of_transformers_or_fail_where_it_does() {
    let Recording { inputs, cases } = read_recording("expected_templates.jsonl");
    let mut differences = Vec::new();
    for case in cases {
        let template = match case["file"].as_str() {
            Some(name) => fs::read_to_string(prompts_file("templates").join(name)).unwrap(),
            None => case["template"].as_str().unwrap().to_owned(),
        };
        let found = render(&template, inputs["user"].as_str().unwrap(), case["system"].as_str());
        if found.as_deref().ok() != case["text"].as_str() {
            differences.push(format!("{template}\nexpected {:?}\n   found   {found:?}", case["text"].as_str()));
        }
    }
    assert!(differences.is_empty(), "{}", differences.join("\n\n"));
}

#[test]
fn r44_tokenizer_configs_give_the_tokens_of_transformers() {
    let Recording { inputs, cases } = read_recording("expected_tokens.jsonl");
    let [user, prompt] = ["user", "prompt"].map(|name| inputs[name].as_str().unwrap());
    let mut differences = Vec::new();
    for case in cases {
        let model = TinyModel::new(case["tokenizer"].as_str().unwrap());
        for (name, content) in case["files"].as_object().unwrap() {
            let content = content.as_str().unwrap();
            if name == "config.json" {
                model.write_config(serde_json::from_str::<Value>(content).unwrap()["model_type"].as_str().unwrap());
            } else {
                model.write(name, content);
            }
        }
        let streamed = String::from_utf8(read_prompt(&model, prompt, &[]).stdout).unwrap();
        for (key, found) in [
            ("ids", json!(prompt_ids(&model, prompt, &[]).unwrap())),
            ("decoded", json!(streamed.strip_suffix('\n'))),
            ("chat_ids", json!(prompt_ids(&model, user, &["--chat"]).ok())),
        ] {
            if found != case[key] {
                differences.push(format!("{key} of {}\nexpected {}\n   found {found}", case["files"], case[key]));
            }
        }
    }
    assert!(differences.is_empty(), "{}", differences.join("\n\n"));
}

#[test]
fn r45_bytes_that_are_not_utf8_stream_as_the_whole_decodes() {
    for tokenizer in ["sentence_piece", "byte_level"] {
        let model = TinyModel::new(tokenizer);
        for seed in ["--seed=1", "--seed=2", "--seed=3"] {
            let sampling = [seed, "--temperature=9", "--max-new-tokens=200", "--ignore-eos"];
            let command = [&["generate", "--model", model.path(), "--prompt=é"], &sampling[..]].concat();
            let report = json(&command).remove(0);
            let ids = [token_ids(&report["prompt_token_ids"]), token_ids(&report["token_ids"])].concat();
            let text = model.tokenizer().decode(&ids, true).unwrap();
            assert!(text.contains(char::REPLACEMENT_CHARACTER));

            let is_hidden = |character: char| character.is_control() && !"\n\t".contains(character);
            let shown = text.replace("\r\n", "\n").replace(is_hidden, "\u{fffd}") + "\n";
            assert_eq!(String::from_utf8(ottava(&command).stdout).unwrap(), shown);
        }
    }
}

#[test]
fn a_failed_template_names_its_line_and_its_cause() {
    for (template, words) in [
        ("a\n{% if true %}\n{{ raise_exception('No system role') }}{% endif %}", "line 3: No system role"),
        ("{{ 'a\nb' }}\n\n{{ missing.role }}", "line 4: an undefined value has no attribute role"),
        ("\n{% endif %}", "line 2: syntax error"),
        ("{% include 'other' %}", "include is not supported"),
        ("{{ 'a'|wordwrap }}", "wordwrap"),
        ("{{ 'a'.encode() }}", "encode of str is not supported"),
        ("{{ 1|tojson(default=1) }}", "default is not supported"),
        ("{{ messages|map(attribute='role') }}", "printing generator"),
        ("{% for m in messages %}{% set a %}{% break %}{% endset %}{% endfor %}", "break or continue"),
    ] {
        let message = render(template, "Hi", None).unwrap_err();
        assert!(message.contains(words), "{message}");
    }
}

#[test]
fn strftime_now_gives_the_local_time() {
    let model = TinyModel::new("byte_level");
    model.write("chat_template.jinja", "{{ strftime_now('%Y-%m-%d') }}");
    let date_in = |zone: &str| {
        let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_ottava"));
        command.args(["generate", "--model", model.path(), "--chat", "--prompt=a", "--json", "--device=cpu"]);
        let report: Value = serde_json::from_slice(&command.env("TZ", zone).output().unwrap().stdout).unwrap();
        model.tokenizer().decode(&token_ids(&report["prompt_token_ids"]), false).unwrap()
    };
    // These zones are more than a day apart.
    assert!(date_in("WEST12") < date_in("EAST-14"));
}

#[test]
fn a_processors_template_serves_if_there_is_no_other() {
    let model = TinyModel::new("byte_level");
    assert!(prompt_ids(&model, "Hi", &["--chat"]).unwrap_err().contains("has no chat template"));
    model.write("chat_template.json", r#"{ "chat_template": "{{ messages|length }}" }"#);
    assert_eq!(model.tokenizer().decode(&prompt_ids(&model, "Hi", &["--chat"]).unwrap(), false).unwrap(), "1");
}

#[test]
fn what_a_tokenizer_config_holds_is_followed_or_named() {
    let model = TinyModel::new("sentence_piece");
    let command = ["generate", "--model", model.path(), "--chat", "--prompt=a</s>"];
    for (mut config, words) in [
        (json!({ "bos_token": 1 }), "bos_token: expected a token"),
        (json!({ "added_tokens_decoder": { "a": { "content": "b" } } }), "added_tokens_decoder"),
        (json!({ "extra_special_tokens": "a" }), "extra_special_tokens"),
        (json!({ "split_special_tokens": "yes" }), "split_special_tokens"),
        (json!({ "sanitize_control_tokens": true }), "sanitize_control_tokens"),
    ] {
        config["chat_template"] = json!("a");
        model.write("tokenizer_config.json", config.to_string());
        assert_refused(&command, &["tokenizer_config.json", words]);
    }
    model.write("tokenizer_config.json", r#"{ "fix_mistral_regex": true, "chat_template": "a" }"#);
    let output = ottava(&command);
    assert!(output.status.success());
    assert!(String::from_utf8_lossy(&output.stderr).contains("warning: fix_mistral_regex"));
}
