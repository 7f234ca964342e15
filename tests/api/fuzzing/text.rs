//! The readers of text on mutated input: tokenizers, training data and prompts.

use std::fs;

use ottava::models::{Batches, Examples};
use ottava::text::{Dataset, DecodeStream, EncodeStream, PromptFile, Tokenizer};
use serde_json::json;

use super::{ROOT, fuzz_library};
use crate::common::*;
use crate::fuzz::{Files, Round, read_files};

const TEXT: &str = "Café au lait,\r\n  and 123 more. </s>\n\n東京 🙂\n";

fn stored_files(folder: &str) -> Vec<Vec<u8>> {
    read_files(format!("{ROOT}/tests/models/prompts/{folder}")).into_values().collect()
}

/// The files of each stored tokenizer with each stored chat template.
fn tokenizer_samples() -> Vec<Files> {
    let config = fs::read(format!("{ROOT}/tests/models/finetune/tokenizer_config.json")).unwrap();
    let mut samples = Vec::new();
    for tokenizer in stored_files("tokenizers") {
        for template in stored_files("templates") {
            samples.push(Files::from([
                ("tokenizer.json".to_owned(), tokenizer.clone()),
                ("tokenizer_config.json".to_owned(), config.clone()),
                ("chat_template.jinja".to_owned(), template),
            ]));
        }
    }
    samples
}

/// One line of each form that training data may have.
fn training_lines() -> Vec<String> {
    let question = json!({ "role": "user", "content": "Is it hot?" });
    let answer = json!({ "role": "assistant", "content": "No.", "reasoning": "It is 3 degrees.", "weight": 1 });
    let call = json!({ "type": "function", "function": { "name": "weather", "arguments": { "city": "Oslo" } } });
    let tools = json!([{ "type": "function", "function": { "name": "weather", "description": "Looks it up" } }]);
    let chat_with_call = json!([
        { "role": "system", "content": "Be brief." },
        question,
        { "role": "assistant", "content": "", "tool_calls": [call] },
        { "role": "tool", "content": "3" },
        answer,
    ]);
    let lines = [
        json!({ "text": TEXT }),
        json!({ "prompt": "One and one is", "completion": " two." }),
        json!({ "prompt": [question], "completion": [answer], "tools": tools.to_string() }),
        json!({ "messages": [question, answer, question, answer], "chat_template_kwargs": { "date_string": "1 May" } }),
        json!({ "messages": chat_with_call, "tools": tools }),
        json!({ "messages": [{ "role": "user", "content": [{ "type": "text", "text": "Hi" }] }, answer] }),
    ];
    lines.map(|line| line.to_string()).into()
}

/// Opens the data file `name` among `files`, and checks its examples against its summary.
fn read_data(round: &mut Round, files: &Files, name: &str) -> Result<()> {
    let folder = round.write(files);
    let sequence_length = *round.pick(&[2, 40, 1000, usize::MAX]);
    let data = Dataset::open(format!("{folder}/{name}"), &Tokenizer::load(&folder)?, sequence_length)?;
    let examples: Vec<_> = (0..data.count()).map(|index| data.example(index).unwrap()).collect();
    assert!(examples.iter().all(|example| example.ids().len() <= sequence_length));
    let predicted_tokens: usize = examples.iter().map(|example| example.predicted_count()).sum();
    assert_eq!(predicted_tokens as u64, data.summary().predicted_tokens);
    Batches::new(&data, 2)?.packing(sequence_length).batch(0).map(drop)
}

#[test]
fn training_data() {
    let samples = tokenizer_samples();
    let lines = training_lines();
    fuzz_library(60, |round, _| {
        let mut files = round.pick(&samples).clone();
        let is_plain_text = round.rng.u8(..5) == 0;
        let name = if is_plain_text { "data.txt" } else { "data.jsonl" };
        let text = if is_plain_text { TEXT.to_owned() } else { [0; 2].map(|_| round.pick(&lines).clone()).join("\n") };
        files.insert(name.to_owned(), text.into());
        round.mutate(&mut files, name, &[]);

        // Without an extension, the contents decide the format.
        let mut bytes = files.remove(name).unwrap();
        if round.rng.u8(..8) == 0 {
            let text = format!("\u{feff}{}", String::from_utf8_lossy(&bytes));
            bytes = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        }
        let name = *round.pick(&[name, "data"]);
        files.insert(name.to_owned(), bytes);
        read_data(round, &files, name)
    });
}

/// Finding the assistant's turns takes more of a template than a prompt does.
#[test]
fn chat_templates_on_training_data() {
    let samples = tokenizer_samples();
    let chats = training_lines().split_off(2);
    fuzz_library(40, |round, _| {
        let mut files = round.pick(&samples).clone();
        round.mutate(&mut files, ".jinja", &[]);
        files.insert("data.jsonl".to_owned(), round.pick(&chats).clone().into());
        read_data(round, &files, "data.jsonl")
    });
}

#[test]
fn files_of_prompts() {
    let sample = Files::from([("prompts.jsonl".to_owned(), format!("\"Hello\"\n{}\n", json!(TEXT)).into())]);
    let tokenizer = Tokenizer::load(crate::models::fixture("llama_tied")).unwrap();
    fuzz_library(60, |round, _| {
        let mut files = sample.clone();
        round.mutate(&mut files, "", &[]);
        let prompts =
            PromptFile::open(format!("{}/prompts.jsonl", round.write(&files)), |text| tokenizer.encode(text))?;
        assert!(prompts.line_numbers().is_sorted());
        (0..prompts.line_numbers().len()).try_for_each(|index| prompts.ids(index).map(drop))
    });
}

#[test]
fn tokenizers_on_streams() {
    let tokenizers = stored_files("tokenizers");
    let donors: Vec<_> = tokenizers.iter().map(Vec::as_slice).collect();
    fuzz_library(40, |round, _| {
        let mut files = Files::from([("tokenizer.json".to_owned(), round.pick(&donors).to_vec())]);
        round.mutate(&mut files, "", &donors);
        let tokenizer = Tokenizer::load(round.write(&files))?;

        let mut encoder = EncodeStream::new(&tokenizer);
        let mut ids = Vec::new();
        for line in TEXT.split_inclusive('\n') {
            ids.extend(encoder.push(line)?);
        }
        ids.extend(encoder.finish()?);
        assert_eq!(ids, tokenizer.encode(TEXT)?);

        let mut decoder = DecodeStream::new(&tokenizer);
        ids.into_iter().try_for_each(|id| decoder.push(id).map(drop))?;
        decoder.finish().map(drop)
    });
}
