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

#[test]
fn the_model_type_decides_where_transformers_distrusts_or_lacks_a_class() {
    let recording: Value = serde_json::from_str(&prompts_file("expected_classes.json")).unwrap();
    let names_gpt2 =
        |case: &&Value| case["config"]["tokenizer_class"].as_str().is_some_and(|name| name.contains("GPT2"));
    let case = recording["cases"].as_array().unwrap().iter().find(names_gpt2).unwrap();
    let file = recording["tokenizers"][case["tokenizer"].as_str().unwrap()].to_string();
    let encode = |model_type: &str, class: Option<&str>| {
        let config = json!({ "tokenizer_class": class }).to_string();
        let model = json!({ "model_type": model_type }).to_string();
        let files = [("tokenizer.json", file.as_str()), ("tokenizer_config.json", &config), ("config.json", &model)];
        load_tokenizer(&files).encode(recording["text"].as_str().unwrap()).unwrap()
    };
    let (by_file, by_class) = (encode("llama", None), encode("llama", Some("GPT2Tokenizer")));
    assert_ne!(by_file, by_class);
    assert_eq!(encode("olmo2", Some("GPT2Tokenizer")), by_file);
    assert_eq!(encode("opt", None), by_class);
}
