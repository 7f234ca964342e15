//! Tokenizer classes, which replace the rules of `tokenizer.json`, against what `make_classes.py` recorded.

use serde_json::{Value, json};

use super::{load_tokenizer, prompts_file};

#[test]
fn a_class_tokenises_by_its_own_rules_as_in_transformers() {
    let recording: Value = serde_json::from_str(&prompts_file("expected_classes.json")).unwrap();
    let text = recording["text"].as_str().unwrap();
    for case in recording["cases"].as_array().unwrap() {
        let file = recording["tokenizers"][case["tokenizer"].as_str().unwrap()].to_string();
        let config = case["config"].to_string();
        let tokenizer = load_tokenizer(&[("tokenizer.json", &file), ("tokenizer_config.json", &config)]);
        let ids = tokenizer.encode(text).unwrap();
        assert_eq!(json!(ids), case["ids"], "{config}");
        assert_eq!(tokenizer.decode(&ids).unwrap(), case["decoded"], "{config}");
    }
}
