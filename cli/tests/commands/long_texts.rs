//! `eval` and `--calibrate` on texts of many chunks.

use std::io::Write;
use std::net::TcpListener;
use std::process::{Command, Output, Stdio};

use ottava::models::{Model, ModelOptions, Tokens};
use ottava::prelude::*;
use serde_json::Value;

use crate::assert_refused;
use crate::fuzz::RESOURCE_LIMITS;
use crate::tiny_model::TinyModel;

/// The bytes that are read at a time.
const CHUNK_BYTES: usize = 1 << 16;
const CONTEXT: usize = 50;

fn eval_command(model: &TinyModel, flags: &[&str]) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", &format!("{RESOURCE_LIMITS}\nexec \"$@\""), "sh", env!("CARGO_BIN_EXE_ottava")]);
    command.args(["eval", "--model", model.path(), "--context", &CONTEXT.to_string()]).args(flags);
    command.args(["--json", "--device=cpu", "--threads=1"]);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

fn eval(model: &TinyModel, flags: &[&str], input: &[u8]) -> Output {
    let mut child = eval_command(model, flags).spawn().unwrap();
    // A command that fails stops reading.
    let _ = child.stdin.take().unwrap().write_all(input);
    child.wait_with_output().unwrap()
}

fn report_of(output: Output) -> Value {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

fn random_text(length: usize) -> String {
    let mut rng = fastrand::Rng::with_seed(0);
    (0..length).map(|_| rng.choice(['a', 'b', 'b', ' ', ' ', '\n', 'é']).unwrap()).collect()
}

#[test]
fn a_long_text_gives_the_loss_of_its_whole_tokens_from_any_source_on_any_ranks() {
    let model = TinyModel::new("sentence_piece");
    // In UTF-16 with its mark and CRLF, a surrogate pair and then a line ending lie across two chunks.
    let units = CHUNK_BYTES / 2;
    let text = format!("{}😀{}\n{}", "a".repeat(units - 2), "b".repeat(units - 2), random_text(9000));
    let with_crlf = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let utf16: Vec<_> = with_crlf.encode_utf16().flat_map(u16::to_le_bytes).collect();

    let ids = model.tokenizer().encode(&*text, false).unwrap().get_ids().to_vec();
    let device = Device::cpu().unwrap();
    let loaded = Model::load(model.path(), &device, &ModelOptions::default()).unwrap();
    let expected = loaded.loss(&Context::inference(&device, None).unwrap(), &Tokens::new(ids.chunks(CONTEXT))).unwrap();

    let file = model.write("text.txt", &text);
    for (path, input, ranks) in [
        (&*file, &[][..], "--ranks=1"),
        ("/dev/stdin", with_crlf.as_bytes(), "--ranks=1"),
        ("/dev/stdin", &utf16, "--ranks=2"),
    ] {
        let report = report_of(eval(&model, &["--text", path, ranks], input));
        assert_eq!(report["tokens"], expected.tokens);
        assert!((report["loss"].as_f64().unwrap() - expected.mean()).abs() < 1e-5);
    }
}

#[test]
fn calibration_reads_a_pipe_on_several_ranks() {
    let model = TinyModel::new("byte_level");
    let text = random_text(20_000);
    let [short, long] = [("short.txt", "a few words"), ("long.txt", &text)].map(|(name, text)| model.write(name, text));
    let loss = |calibration: &str, input: &str| {
        let flags = ["--text", &short, "--precision=fp8_e4m3", "--ranks=2", "--calibrate", calibration];
        report_of(eval(&model, &flags, input.as_bytes()))["loss"].clone()
    };
    assert_eq!(loss("/dev/stdin", &text), loss(&long, ""));
    assert_ne!(loss(&short, ""), loss(&long, ""));
}

#[test]
fn a_text_that_could_not_be_tokenised_at_once_fits_under_the_cap() {
    // Words this long are one unknown token each, which leaves the model little to do.
    let model = TinyModel::new("word_piece");
    let mut tokenizer = model.tokenizer();
    tokenizer.with_normalizer(None::<tokenizers::NormalizerWrapper>).unwrap();
    tokenizer.with_pre_tokenizer(Some(tokenizers::pre_tokenizers::delimiter::CharDelimiterSplit::new(' ')));
    model.write("tokenizer.json", tokenizer.to_string(false).unwrap());
    let words = 2 * CONTEXT;
    let text = ("a".repeat(100_000) + " ").repeat(words);
    assert_eq!(report_of(eval(&model, &["--text=/dev/stdin"], text.as_bytes()))["tokens"], words - 2);
}

#[test]
fn a_wrong_byte_late_in_a_text_is_named() {
    let model = TinyModel::new("byte_level");
    let bytes = [random_text(CHUNK_BYTES).as_bytes(), b"\xff"].concat();
    let file = model.write("text.txt", &bytes);
    assert_refused(&["eval", "--model", model.path(), "--text", &file], &[&file, "save it as UTF-8"]);

    let short = model.write("short.txt", "a few words");
    for flags in [&["--text=/dev/stdin"][..], &["--text", &short, "--precision=fp8_e4m3", "--calibrate=/dev/stdin"]] {
        let output = eval(&model, &[flags, &["--ranks=2"]].concat(), &bytes);
        let message = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.code(), Some(2), "{message}");
        assert!(message.contains("/dev/stdin: it is neither UTF-8"), "{message}");
    }
}

#[test]
fn processes_must_read_the_same_text() {
    let model = TinyModel::new("byte_level");
    let run = |texts: [&str; 2]| {
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port().to_string();
        let children = [0, 1].map(|rank| {
            let file = model.write(&format!("{rank}.txt"), texts[rank]);
            let mut command = eval_command(&model, &["--text", &file, "--comm=tcp"]);
            command.envs([("WORLD_SIZE", "2"), ("MASTER_ADDR", "127.0.0.1"), ("MASTER_PORT", &port)]);
            command.env("RANK", rank.to_string()).spawn().unwrap()
        });
        children.map(|child| child.wait_with_output().unwrap())
    };
    let [main, _] = run(["some text", "some text"]);
    assert_eq!(report_of(main)["tokens"], "some text".len() - 1);
    for output in run(["some text", "same text"]) {
        assert!(String::from_utf8_lossy(&output.stderr).contains("different texts"));
    }
}
