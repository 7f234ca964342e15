//! Files of data as people save them, and the errors for those that cannot be read.

use super::*;

const TEMPLATE: &str = "{% for m in messages %}{{ raise_exception('No system role') if m.role == 'system' }}\
    {{ m.content }};{% endfor %}";
const LINES: [&str; 3] = [
    r#"{"text": "Café"}"#,
    r#"{"prompt": "Q", "completion": "A"}"#,
    r#"{"messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]}"#,
];

fn clean_file() -> String {
    LINES.join("\n") + "\n"
}

#[test]
fn every_way_to_save_jsonl_gives_the_examples_of_a_clean_file() {
    let tokenizer = byte_tokenizer(TEMPLATE);
    let read = |name: &str, bytes: &[u8]| examples(&open(name, bytes, &tokenizer, UNCUT).unwrap());
    let expected = read("data.jsonl", clean_file().as_bytes());
    assert_eq!(expected.len(), 3);

    let windows = format!("\u{feff}{}", clean_file().replace('\n', "\r\n"));
    let with_all_columns = |missing: &str| {
        let columns =
            format!(r#"{{"id": 7, "text": {0}, "prompt": {0}, "completion": {0}, "messages": {0}, "#, missing);
        LINES.map(|line| line.replacen('{', &columns, 1)).join("\n")
    };
    for bytes in [
        LINES.join("\n").into_bytes(),
        LINES.join("\r").into_bytes(),
        format!("{}{}\n\n", " \n".repeat(40_000), LINES.join(" \n\t\n ")).into_bytes(),
        LINES.map(|line| format!("\u{feff}{line}\n")).concat().into_bytes(),
        windows.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        windows.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        windows.into_bytes(),
        with_all_columns("null").into_bytes(),
        with_all_columns("NaN").into_bytes(),
        clean_file().replace(r#"{"messages""#, r#"{"prompt": "Q", "messages""#).into_bytes(),
    ] {
        for name in ["data.jsonl", "data"] {
            assert_eq!(read(name, &bytes), expected, "{:.200}", String::from_utf8_lossy(&bytes).trim());
        }
    }
}

#[test]
fn the_name_decides_the_format_and_otherwise_the_first_line() {
    let tokenizer = byte_tokenizer(TEMPLATE);
    let count = |name: &str, text: &str| open(name, text, &tokenizer, UNCUT).map(|data| data.count());
    for name in ["a.JSONL", "a.ndjson", "a.Json"] {
        assert_eq!(count(name, &clean_file()), Ok(3));
        assert_refused(count(name, "Some prose"), &[name, "line 1", "not JSON"]);
    }
    assert_eq!(count("a.TXT", &clean_file()), Ok(1));
    for prose in ["Well, the text, again\nb", "[Chapter 1]\nb", "{{Infobox}}\nb", "PAR1 is a gene\nb", "Text\nb"] {
        assert_eq!(count("a.md", prose), Ok(1));
    }
}

#[cfg(unix)]
#[test]
fn a_pipe_gives_the_examples_of_a_file() {
    use std::io::Write;
    use std::os::fd::AsRawFd;

    let tokenizer = byte_tokenizer(TEMPLATE);
    for text in [clean_file(), "Some prose\n".repeat(9)] {
        let (reader, mut writer) = std::io::pipe().unwrap();
        writer.write_all(text.as_bytes()).unwrap();
        drop(writer);
        let piped = Dataset::open(format!("/dev/fd/{}", reader.as_raw_fd()), &tokenizer, 32).unwrap();
        assert_eq!(examples(&piped), examples(&open("data", &text, &tokenizer, 32).unwrap()));
    }
}

#[test]
fn a_bad_line_is_named_with_its_number_and_its_cause() {
    let tokenizer = byte_tokenizer(TEMPLATE);
    let answer = r#"{"role": "assistant", "content": "A"}"#;
    let chat = |message: &str| format!(r#"{{"messages": [{message}, {answer}]}}"#);
    for (line, words) in [
        (r#"{"text": "a""#, "not JSON: EOF"),
        (r#"{"text": "a"} {"text": "b"}"#, "not JSON: trailing characters at column 15"),
        (r#"{"text": "\ud83d"}"#, "not JSON"),
        (&"[".repeat(1000), "recursion limit"),
        (r#"["a"]"#, "it is a list, not an object"),
        (r#""a""#, "it is a string, not an object"),
        (r#"{"instruction": "a", "output": "b"}"#, r#"its keys are ["instruction", "output"]"#),
        (r#"{"text": null}"#, "other than null"),
        (r#"{"text": "a", "prompt": "b", "completion": "c"}"#, "several formats"),
        (&format!(r#"{{"text": "a", "messages": [{answer}]}}"#), "several formats"),
        (r#"{"prompt": "a"}"#, "completion is missing"),
        (r#"{"prompt": null, "completion": "a"}"#, "prompt is missing or null"),
        (r#"{"text": 1}"#, "text is a number"),
        (r#"{"prompt": "a", "completion": 4}"#, "completion is a number"),
        (&format!(r#"{{"prompt": [{answer}], "completion": "a"}}"#), "completion is a string"),
        (&format!(r#"{{"prompt": [{answer}], "completion": [{{"role": "user", "content": ""}}]}}"#), "must start with"),
        (r#"{"messages": "a"}"#, "messages is a string"),
        (r#"{"messages": []}"#, "empty list"),
        (r#"{"messages": [{"role": "gpt", "content": "a"}]}"#, r#"no assistant message to learn from; its roles are"#),
        (&chat("1"), "message 1 of messages is a number"),
        (&chat(r#"{"from": "human", "value": "a"}"#), "message 1 of messages has no role"),
        (&chat(r#"{"role": "user", "text": "a"}"#), "has no content"),
        (&chat(r#"{"role": "user", "content": 4}"#), "content of message 1 of messages is a number"),
        (&chat(r#"{"role": "system", "content": "a"}"#), "the chat template failed in line 1: No system role"),
        (&format!(r#"{{"messages": [{answer}], "tools": 1}}"#), "tools is a number"),
        (&format!(r#"{{"text": "{}"}}"#, "a".repeat(16 << 20)), "limit of 16 MiB"),
    ] {
        let text = format!("{}\r\n{line}\n{}", clean_file(), clean_file());
        assert_refused(open("data.jsonl", text, &tokenizer, UNCUT), &["data.jsonl: line 5: ", words]);
    }
    let latin_1 = [clean_file().as_bytes(), b"{\"text\": \"caf\xe9\"}"].concat();
    assert_refused(open("data.jsonl", latin_1, &tokenizer, UNCUT), &["data.jsonl", "line 4", "save it as UTF-8"]);
}

#[test]
fn other_formats_are_refused_with_advice_whatever_their_name() {
    let tokenizer = byte_tokenizer(TEMPLATE);
    for (bytes, words) in [
        (&br#"[{"text": "a"}]"#[..], "jq -c"),
        (b"\n[\n  {\n    \"text\": \"a\"\n  }\n]", "line 2: it is a JSON array"),
        (b"{\n  \"text\": \"a\"\n}", "whole on one line"),
        (b"prompt,completion\r\na,b", "read_csv"),
        (b",\"Text\",label\n0,a,1", "read_csv"),
        (b"text\na", "read_csv"),
        (b"\x1f\x8b\x08\0", "gzip -dc"),
        (b"\x28\xb5\x2f\xfd", "zstd -dc"),
        (b"PAR1\x15\x04", "read_parquet"),
        (b"PK\x03\x04", "ZIP"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ] {
        for name in ["data.json", "data"] {
            assert_refused(open(name, bytes, &tokenizer, UNCUT), &[name, words]);
        }
    }
    assert_refused(open("data.CSV", "a,b\nc,d", &tokenizer, UNCUT), &["read_csv"]);

    let folder = tempfile::tempdir().unwrap();
    assert_refused(Dataset::open(folder.path(), &tokenizer, UNCUT), &["cannot"]);
    assert_refused(Dataset::open(folder.path().join("missing"), &tokenizer, UNCUT), &["missing: cannot open it"]);
}
