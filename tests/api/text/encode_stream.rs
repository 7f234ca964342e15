//! Streamed tokens against those that the `tokenizers` crate gives for the whole text, for each kind of tokenizer.

use fastrand::Rng;
use ottava::text::{EncodeStream, Tokenizer};
use serde_json::{Value, json};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;

use super::load_tokenizer;

/// Several times the length at which chunks and words are cut.
const TEXT_BYTES: usize = 36_000;
/// The most text that a stream may keep, unless the text is one that cannot be cut.
const MAX_HELD_BYTES: usize = 24_000;

fn added_token(id: usize, content: &str, option: &str) -> Value {
    let mut token = json!({
        "id": id, "content": content, "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        "special": false,
    });
    token[option] = json!(true);
    token
}

/// One `tokenizer.json`, as both read it.
struct Pair {
    ours: Tokenizer,
    reference: tokenizers::Tokenizer,
}

/// `parts` has the normaliser and the pre-tokenizer.
fn tokenizer(model: Value, mut parts: Value) -> Pair {
    let options = [("<a long special token>", "special"), ("<l>", "lstrip"), ("<r>", "rstrip"), ("bbb", "single_word")];
    let mut added: Vec<_> = options.iter().map(|(content, option)| added_token(0, content, option)).collect();
    added.push(added_token(0, "<N>", "normalized"));
    parts["added_tokens"] = json!(added);
    parts["model"] = model;
    let file = parts.to_string();
    Pair { ours: load_tokenizer(&[("tokenizer.json", &file)]), reference: file.parse().unwrap() }
}

/// The characters of `alphabet`, and random merges of the first few and of what they have become.
fn pieces_and_merges(alphabet: &[String]) -> (Vec<String>, Vec<[String; 2]>) {
    let mut rng = Rng::with_seed(1);
    let mut mergeable = alphabet[..5].to_vec();
    let mut merges = Vec::new();
    while merges.len() < 60 {
        let pair = [(); 2].map(|()| rng.choice(&mergeable).unwrap().clone());
        if pair.concat().chars().count() <= 6 && !mergeable.contains(&pair.concat()) {
            mergeable.push(pair.concat());
            merges.push(pair);
        }
    }
    ([&mergeable[..], &alphabet[5..]].concat(), merges)
}

fn strings(characters: &str) -> Vec<String> {
    characters.chars().map(String::from).collect()
}

fn vocabulary(pieces: impl IntoIterator<Item = String>) -> Value {
    pieces.into_iter().enumerate().map(|(id, piece)| (piece, id)).collect()
}

fn with_unknown_and_bytes(pieces: Vec<String>) -> impl Iterator<Item = String> {
    ["<unk>".to_owned()].into_iter().chain(pieces).chain((0..=255).map(|byte| format!("<0x{byte:02X}>")))
}

fn bpe(byte_fallback: bool) -> Value {
    let (pieces, merges) = pieces_and_merges(&strings("ab▁1\n.é"));
    json!({
        "type": "BPE", "vocab": vocabulary(with_unknown_and_bytes(pieces)), "merges": merges, "unk_token": "<unk>",
        "fuse_unk": true, "byte_fallback": byte_fallback,
    })
}

fn byte_level_bpe() -> Value {
    let common = "abĠ1Ċ";
    let mut others: Vec<_> = ByteLevel::alphabet().into_iter().filter(|&byte| !common.contains(byte)).collect();
    others.sort_unstable();
    let (pieces, merges) = pieces_and_merges(&strings(&(common.to_owned() + &String::from_iter(others))));
    json!({ "type": "BPE", "vocab": vocabulary(pieces), "merges": merges })
}

/// Its scores are few and inexact, so that many paths tie but for the rounding of their sums.
fn unigram(byte_fallback: bool) -> Value {
    let (pieces, _) = pieces_and_merges(&strings("ab▁1\n.é"));
    let scored =
        with_unknown_and_bytes(pieces).enumerate().map(|(id, piece)| json!([piece, -1.1 * (1 + id % 3) as f64]));
    json!({ "type": "Unigram", "vocab": scored.collect::<Vec<_>>(), "unk_id": 0, "byte_fallback": byte_fallback })
}

fn metaspace(prepend_scheme: &str, split: bool) -> Value {
    json!({ "type": "Metaspace", "replacement": "▁", "prepend_scheme": prepend_scheme, "split": split })
}

fn byte_level(use_regex: bool) -> Value {
    json!({ "type": "ByteLevel", "add_prefix_space": use_regex, "trim_offsets": false, "use_regex": use_regex })
}

/// Random `parts`, each repeated up to `max_repeats` times.
fn random_text(parts: &[&str], max_repeats: usize) -> String {
    let mut rng = Rng::with_seed(2);
    let mut text = String::new();
    while text.len() < TEXT_BYTES {
        text += &rng.choice(parts).unwrap().repeat(rng.usize(1..=max_repeats));
    }
    text
}

/// Returns the most bytes that went in while no token came out.
#[track_caller]
fn assert_streams_exactly(tokenizer: &Pair, text: &str) -> usize {
    let mut rng = Rng::with_seed(3);
    let mut stream = EncodeStream::new(&tokenizer.ours);
    let mut ids = Vec::new();
    let mut held_bytes = 0;
    let mut most_held_bytes = 0;
    let mut characters = text.chars().peekable();
    while characters.peek().is_some() {
        let piece: String = characters.by_ref().take(rng.usize(1..5000)).collect();
        let new_ids = stream.push(&piece).unwrap();
        held_bytes = if new_ids.is_empty() { held_bytes + piece.len() } else { 0 };
        most_held_bytes = held_bytes.max(most_held_bytes);
        ids.extend(new_ids);
    }
    ids.extend(stream.finish().unwrap());
    assert!(ids == tokenizer.reference.encode_fast(text, false).unwrap().get_ids(), "{text:.60}");
    most_held_bytes
}

#[track_caller]
fn assert_streams_every_text(tokenizer: Pair) {
    let words = ["a", "b", "ab", " ", " ", "\n", "1", ".", "'s", "é", "e\u{301}", "ﬁ", "İ", "日", "😀", "\u{200b}"];
    let added = ["<a long special token>", "<l>", "<r>", "<N>", "<n>", "bbb", " ", "\n", "a"];
    for text in [random_text(&words, 3), random_text(&added, 2), random_text(&["a", "b", "1", "é", "日"], 2)] {
        assert!(assert_streams_exactly(&tokenizer, &text) < MAX_HELD_BYTES, "{text:.60}");
    }
    let spaces = " ".repeat(TEXT_BYTES / 4);
    for text in [
        random_text(&["a", "1", " ", "\n", "ab", "日", "<l>", "<r>"], 1500),
        format!("a\n{spaces}\nb{spaces}<l><r>{spaces}a{spaces}"),
        "a".repeat(TEXT_BYTES + 1),
        "1".repeat(TEXT_BYTES + 1),
    ] {
        assert_streams_exactly(&tokenizer, &text);
    }
}

#[test]
fn byte_level_bpe_with_a_prefix_space() {
    assert_streams_every_text(tokenizer(byte_level_bpe(), json!({ "pre_tokenizer": byte_level(true) })));
}

#[test]
fn byte_level_bpe_with_digits_in_threes() {
    let pattern = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
    let split = json!({ "type": "Split", "pattern": { "Regex": pattern }, "behavior": "Isolated", "invert": false });
    let pre_tokenizer = json!({ "type": "Sequence", "pretokenizers": [split, byte_level(false)] });
    let parts = json!({ "normalizer": { "type": "NFC" }, "pre_tokenizer": pre_tokenizer });
    assert_streams_every_text(tokenizer(byte_level_bpe(), parts));
}

#[test]
fn sentence_piece_bpe() {
    let normalizers = json!([
        { "type": "Prepend", "prepend": "▁" },
        { "type": "Replace", "pattern": { "String": " " }, "content": "▁" },
    ]);
    let parts = json!({ "normalizer": { "type": "Sequence", "normalizers": normalizers } });
    assert_streams_every_text(tokenizer(bpe(true), parts));
    assert_streams_every_text(tokenizer(bpe(false), json!({ "pre_tokenizer": metaspace("first", false) })));
}

#[test]
fn unigram_with_and_without_words() {
    let normalizers = json!([
        { "type": "NFKC" },
        { "type": "Lowercase" },
        { "type": "Strip", "strip_left": true, "strip_right": true },
        { "type": "Replace", "pattern": { "Regex": " {2,}" }, "content": " " },
    ]);
    let normalizer = json!({ "type": "Sequence", "normalizers": normalizers });
    let parts = json!({ "normalizer": normalizer, "pre_tokenizer": metaspace("always", true) });
    assert_streams_every_text(tokenizer(unigram(false), parts));
    assert_streams_every_text(tokenizer(unigram(true), json!({ "pre_tokenizer": metaspace("first", false) })));
}

#[test]
fn word_piece_and_word_level() {
    let pieces = ["[UNK]", "a", "b", "ab", "1", "e", ".", "##a", "##b", "##ab", "##1", "##e"].map(String::from);
    let model = json!({
        "type": "WordPiece", "vocab": vocabulary(pieces.clone()), "unk_token": "[UNK]",
        "continuing_subword_prefix": "##", "max_input_chars_per_word": 100,
    });
    let normalizer =
        json!({ "type": "BertNormalizer", "clean_text": true, "handle_chinese_chars": true, "lowercase": true });
    let parts = json!({ "normalizer": normalizer, "pre_tokenizer": { "type": "BertPreTokenizer" } });
    assert_streams_every_text(tokenizer(model, parts.clone()));
    let model = json!({ "type": "WordLevel", "vocab": vocabulary(pieces), "unk_token": "[UNK]" });
    assert_streams_every_text(tokenizer(model, parts));
}

#[test]
fn a_token_for_each_character_and_none_for_the_unknown() {
    let model = json!({ "type": "BPE", "vocab": vocabulary(strings("ab \n1.é")), "merges": [] });
    assert_streams_every_text(tokenizer(model, json!({})));
}

#[test]
fn a_run_of_whitespace_has_a_limit() {
    let message = tokenizer(bpe(true), json!({})).ours.encode(&" ".repeat(2 << 20)).unwrap_err().to_string();
    assert!(message.contains("limit of 1 MiB"), "{message}");
}
