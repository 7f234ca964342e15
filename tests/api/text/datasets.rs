//! The tokens and masks of texts and completions, cutting, and reading examples back.

use ottava::text::TokenReader;

use super::*;
use crate::common::assert_warns;

fn completion(prompt: &str, completion: &str) -> Value {
    json!({ "prompt": prompt, "completion": completion })
}

fn jsonl(lines: &[Value]) -> String {
    lines.iter().map(|line| format!("{line}\n")).collect()
}

fn random_text(length: usize) -> String {
    let mut rng = fastrand::Rng::with_seed(0);
    (0..length).map(|_| rng.choice(['a', 'b', 'b', ' ', ' ', '\n', 'é']).unwrap()).collect()
}

#[test]
fn an_example_never_predicts_its_first_token() {
    assert_eq!(Example::new(vec![]).predicted_count(), 0);
    assert_eq!(Example::new(vec![4, 5, 6]).predicted_count(), 2);
    assert_eq!(Example::with_loss_mask(vec![4, 5, 6], vec![true, false, true]).unwrap().predicted_count(), 1);
    assert_refused(Example::with_loss_mask(vec![4, 5], vec![true]), &["1 entries for 2 tokens"]);
    assert_refused(vec![Example::new(vec![4])].example(1), &["no example 1 among 1"]);
}

#[test]
fn texts_and_completions_end_in_one_end_of_text_that_counts() {
    let tokenizer = byte_tokenizer("");
    for (line, expected) in [
        (json!({ "text": "Hi" }), "«<|endoftext|>Hi</s>»"),
        (json!({ "text": "Hi</s>" }), "«<|endoftext|>Hi</s>»"),
        (json!({ "text": "a\r\nc" }), "«<|endoftext|>a\r\nc</s>»"),
        (completion("Q:", " A "), "<|endoftext|>Q:« A </s>»"),
        (completion("Q", "A</s>"), "<|endoftext|>Q«A</s>»"),
        (completion("", "A"), "<|endoftext|>«A</s>»"),
        (completion("Q", ""), "<|endoftext|>Q«</s>»"),
        // One token holds the prompt's space and the completion's first letter.
        (completion("Q ", "bc"), "<|endoftext|>Q« bc</s>»"),
    ] {
        assert_eq!(marked_line(&line, &tokenizer).unwrap(), expected);
    }
}

#[test]
fn spaces_count_where_the_tokenizer_trims_them_from_its_offsets() {
    let mut file: Value = serde_json::from_str(&prompts_file("tokenizers/byte_level.json")).unwrap();
    file["post_processor"] = json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true });
    let config = json!({ "eos_token": "</s>" }).to_string();
    let tokenizer = load_tokenizer(&[("tokenizer.json", &file.to_string()), ("tokenizer_config.json", &config)]);
    assert_eq!(marked_line(&completion("Q ", " A "), &tokenizer).unwrap(), "Q « A </s>»");
}

#[test]
fn the_end_of_text_comes_from_the_tokenizer_or_else_from_the_model() {
    let file = prompts_file("tokenizers/byte_level.json");
    let load = |config: &str, model_config: &str| {
        load_tokenizer(&[("tokenizer.json", &file), ("tokenizer_config.json", config), ("config.json", model_config)])
    };
    assert_eq!(load(r#"{"eos_token": "<|endoftext|>"}"#, r#"{"eos_token_id": 7}"#).end_of_text(), Ok(257));
    assert_eq!(load("{}", r#"{"eos_token_id": 7}"#).end_of_text(), Ok(7));
    assert_eq!(load("{}", r#"{"eos_token_id": [8, 9]}"#).end_of_text(), Ok(8));
    assert_refused(marked_line(&json!({ "text": "a" }), &load("{}", "{}")), &["line 1", "no end-of-text token"]);
}

#[test]
fn one_warning_counts_the_cut_examples_and_those_left_with_nothing() {
    assert_warns(&["2 of 4 examples were cut to 5 tokens, and 1 of 4 examples have no token to predict"], || {
        let tokenizer = byte_tokenizer("");
        let lines = [completion("Q", "AB"), completion("Q", "ABC"), completion("Long", "A"), json!({ "text": "T" })];
        let data = open("data.jsonl", jsonl(&lines), &tokenizer, 5)?;
        let found: Vec<_> = examples(&data).iter().map(|example| marked(example, &tokenizer)).collect();
        let expected = ["<|endoftext|>Q«AB</s>»", "<|endoftext|>Q«ABC»", "<|endoftext|>Long", "«<|endoftext|>T</s>»"];
        assert_eq!(found, expected);

        let summary = data.summary();
        assert_eq!((summary.tokens, summary.predicted_tokens), (18, 8));
        assert_eq!((summary.cut_examples, summary.unpredicted_examples), (2, 1));
        assert_eq!(summary.largest_id, tokenizer.end_of_text()?);
        open("data.jsonl", jsonl(&lines), &tokenizer, 7).map(drop)
    });
}

#[test]
fn a_file_with_nothing_to_predict_says_why() {
    let tokenizer = byte_tokenizer("{% generation %}{% endgeneration %}ab");
    let long_prompt = completion("Long", "A").to_string();
    assert_refused(open("data.jsonl", &long_prompt, &tokenizer, 4), &["data.jsonl", "sequence length of 4", "raise"]);
    assert_refused(open("data.jsonl", &long_prompt, &tokenizer, 1), &["at least 2"]);
    let chat = json!({ "messages": [{ "role": "assistant", "content": "A" }] });
    assert_refused(marked_line(&chat, &tokenizer), &["prints none of the assistant's text"]);
    assert_refused(open("data.txt", "a", &tokenizer, 4), &["data.txt", "too short"]);
    for name in ["data.jsonl", "data.txt", "data"] {
        for text in ["", "\u{feff}", " \r\n\n"] {
            assert_refused(open(name, text, &tokenizer, 4), &[name, "empty"]);
        }
    }
}

#[test]
fn a_long_text_is_cut_to_the_tokens_of_the_whole() {
    let tokenizer = stored_tokenizer("sentence_piece", json!({ "eos_token": "</s>" }));
    let text = random_text(70_000);
    let whole = tokenizer.encode_with_special_tokens(&text).unwrap();
    for length in [10, 30_000] {
        let data = open("data.jsonl", json!({ "text": text }).to_string(), &tokenizer, length).unwrap();
        assert!(data.example(0).unwrap().ids() == &whole[..length]);
        assert_eq!(data.summary().cut_examples, 1);
    }
}

#[test]
fn plain_text_gives_the_windows_of_one_stream_of_tokens() {
    let tokenizer = byte_tokenizer("");
    let text = random_text(70_000);
    let ids = tokenizer.encode(&text).unwrap();
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, text.replace('\n', "\r\n")).unwrap();
    assert!(TokenReader::open(&file, &tokenizer).unwrap().flat_map(Result::unwrap).eq(ids.iter().copied()));

    let data = Dataset::open(&file, &tokenizer, 1000).unwrap();
    assert!(examples(&data).into_iter().eq(ids.chunks(1000).map(|window| Example::new(window.to_vec()))));
    assert_eq!(data.summary().cut_examples, 0);
    for (text, count) in [("acde", 1), ("acdef", 2)] {
        assert_eq!(open("data.txt", text, &tokenizer, 3).unwrap().count(), count);
    }
}

#[test]
fn the_checksum_follows_the_ids_the_masks_and_the_bounds() {
    let tokenizer = byte_tokenizer("");
    let checksum = |name, text: &str, length| open(name, text, &tokenizer, length).unwrap().summary().checksum;
    let of_line = |prompt, answer| checksum("a.jsonl", &completion(prompt, answer).to_string(), UNCUT);
    assert_eq!(of_line("a", "cd"), of_line("a", "cd"));
    assert_ne!(of_line("a", "cd"), of_line("a", "ce"));
    assert_ne!(of_line("a", "cd"), of_line("ac", "d"));
    assert_ne!(checksum("a.txt", "acdefg", 2), checksum("a.txt", "acdefg", 3));
}

#[test]
fn threads_read_one_dataset_in_any_order() {
    let tokenizer = byte_tokenizer("");
    let lines: Vec<_> = (0..50).map(|index| completion(&"q".repeat(index), &index.to_string())).collect();
    let data = open("data.jsonl", jsonl(&lines), &tokenizer, UNCUT).unwrap();
    let expected = examples(&data);
    std::thread::scope(|scope| {
        for seed in 0..4 {
            let (data, expected) = (&data, &expected);
            scope.spawn(move || {
                let mut rng = fastrand::Rng::with_seed(seed);
                for index in std::iter::repeat_with(|| rng.usize(..data.count())).take(2000) {
                    assert_eq!(data.example(index).unwrap(), expected[index]);
                }
            });
        }
    });
    assert_refused(data.example(50), &["no example 50 among 50"]);
}
