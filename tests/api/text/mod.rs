//! Tokenizers, chat templates and files of training data.

mod chats;
mod classes;
mod datasets;
mod encode_stream;
mod files;

use std::fs;
use std::path::Path;

use ottava::Result;
use ottava::models::{Example, Examples};
use ottava::text::{Dataset, Tokenizer};
use serde_json::{Value, json};

/// A sequence length that cuts nothing.
const UNCUT: usize = usize::MAX;

/// The text of a file that the scripts in `tests/models` read or write.
fn prompts_file(name: &str) -> String {
    fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("models/prompts").join(name)).unwrap()
}

/// Loads a folder with these files, and then removes it.
fn load_tokenizer(files: &[(&str, &str)]) -> Tokenizer {
    let folder = tempfile::tempdir().unwrap();
    for (name, text) in files {
        fs::write(folder.path().join(name), text).unwrap();
    }
    Tokenizer::load(folder.path()).unwrap()
}

/// One of the stored tokenizers, with `config` as its `tokenizer_config.json`.
fn stored_tokenizer(name: &str, config: Value) -> Tokenizer {
    let file = prompts_file(&format!("tokenizers/{name}.json"));
    load_tokenizer(&[("tokenizer.json", &file), ("tokenizer_config.json", &config.to_string())])
}

/// It has a token for each byte and one for ` b`, and puts `<|endoftext|>` before a text. Its end of text is `</s>`.
fn byte_tokenizer(template: impl Into<Value>) -> Tokenizer {
    stored_tokenizer("byte_level", json!({ "bos_token": "<s>", "eos_token": "</s>", "chat_template": template.into() }))
}

fn open(name: &str, bytes: impl AsRef<[u8]>, tokenizer: &Tokenizer, sequence_length: usize) -> Result<Dataset> {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join(name), bytes).unwrap();
    Dataset::open(folder.path().join(name), tokenizer, sequence_length)
}

fn examples(data: &Dataset) -> Vec<Example> {
    (0..data.count()).map(|index| data.example(index).unwrap()).collect()
}

/// The text of an example of the [`byte_tokenizer`], with `«` and `»` around what the loss counts.
fn marked(example: &Example, tokenizer: &Tokenizer) -> String {
    let tokens: Vec<_> = example.ids().iter().zip(example.loss_mask()).collect();
    let mut text = String::new();
    for run in tokens.chunk_by(|a, b| a.1 == b.1) {
        let spelled: String = run.iter().map(|&(&id, _)| spell(id, tokenizer)).collect();
        text += &if *run[0].1 { format!("«{spelled}»") } else { spelled };
    }
    text
}

fn spell(id: u32, tokenizer: &Tokenizer) -> String {
    let special = ["<|endoftext|>", "<s>", "</s>"].into_iter().find(|text| tokenizer.encode(text).unwrap() == [id]);
    special.map_or_else(|| tokenizer.decode(&[id]).unwrap(), str::to_owned)
}

/// The one example of a file that holds `line`, as [`marked`] shows it.
fn marked_line(line: &Value, tokenizer: &Tokenizer) -> Result<String> {
    Ok(marked(&open("data.jsonl", line.to_string(), tokenizer, UNCUT)?.example(0)?, tokenizer))
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T>, expected: &[&str]) {
    let message = result.unwrap_err().to_string();
    assert!(expected.iter().all(|words| message.contains(words)), "{expected:?} is not in: {message}");
}
