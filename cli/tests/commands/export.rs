//! `ottava export`: what it writes, where, and what it leaves when it cannot finish.

use std::fs;
use std::process::{Command, Stdio};

use super::*;

fn file_names(folder: &Path) -> Vec<String> {
    let names = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let mut names: Vec<_> = names.collect();
    names.sort();
    names
}

fn loss(model: &str, flags: &[&str]) -> f64 {
    let text = concat!(env!("CARGO_MANIFEST_DIR"), "/src/train/text.txt");
    json(&[&["eval", "--model", model, "--text", text, "--context=200"], flags].concat())[0]["loss"].as_f64().unwrap()
}

#[test]
fn quantize_writes_fp8_and_weights_says_that_it_does_not() {
    let root = tempfile::tempdir().unwrap();
    let model = fixture("llama_tied");
    let export = |name: &str, flag: &str| {
        let out = root.path().join(name);
        let output = ottava(&["export", "--model", &model, "--out", path_str(&out), flag]);
        assert!(output.status.success(), "{output:?}");
        let has_fp8 = String::from_utf8_lossy(&fs::read(out.join("model.safetensors")).unwrap()).contains("F8_E4M3");
        (has_fp8, String::from_utf8(output.stderr).unwrap())
    };
    assert_eq!(export("fp8", "--quantize=fp8"), (true, String::new()));
    assert!((loss(path_str(&root.path().join("fp8")), &[]) - loss(&model, &[])).abs() < 0.02);

    let (has_fp8, log) = export("rounded", "--weights=fp8");
    assert!(!has_fp8 && log.contains("--quantize fp8"), "{log}");
    assert!(String::from_utf8_lossy(&ottava(&["export", "--help"]).stdout).contains("still write them in --dtype"));
}

#[test]
fn an_adapter_on_a_tied_head_is_merged_into_a_head_of_its_own() {
    let out = tempfile::tempdir().unwrap();
    let model = fixture("llama_tied");
    let adapter = fixture("variants/llama_tied-ends");
    json(&["export", "--model", &model, "--lora", &adapter, "--out", path_str(out.path())]);
    assert!((loss(path_str(out.path()), &[]) - loss(&model, &["--lora", &adapter])).abs() < 1e-5);
}

#[cfg(unix)]
#[test]
fn the_working_directory_is_filled_in_place() {
    let out = tempfile::tempdir().unwrap();
    let script = r#""$0" export --device=cpu --model "$1" --out . && test -f config.json"#;
    let mut command = Command::new("sh");
    command.args(["-c", script, env!("CARGO_BIN_EXE_ottava"), &fixture("qwen3")]).current_dir(&out);
    assert!(command.output().unwrap().status.success());
    assert_eq!(file_names(out.path()), ["config.json", "generation_config.json", "model.safetensors"]);
}

#[cfg(unix)]
#[test]
fn a_write_that_fails_names_the_output_and_leaves_nothing() {
    let root = tempfile::tempdir().unwrap();
    let out = root.path().join("out");
    // A limit on the size of files stands in for a full disk.
    let script = r#"trap '' XFSZ; ulimit -f 8; exec "$0" export --device=cpu --model "$1" --out "$2""#;
    let arguments = ["-c", script, env!("CARGO_BIN_EXE_ottava"), &fixture("qwen3"), path_str(&out)];
    let output = Command::new("sh").args(arguments).output().unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(message.contains(&format!("{}: it cannot be written", out.display())), "{message}");
    assert!(file_names(root.path()).is_empty());
}

#[cfg(unix)]
#[test]
fn a_signal_leaves_either_the_whole_export_or_nothing() {
    let root = tempfile::tempdir().unwrap();
    let model = root.path().join("model");
    let out = root.path().join("out");
    let mut architecture = ottava::models::Architecture::default();
    architecture.vocabulary_size = 30_000;
    architecture.hidden_size = 96;
    let options = ottava::models::ModelOptions::default().family(ottava::models::Family::built_in("gpt2").unwrap());
    let device = ottava::Device::cpu().unwrap();
    ottava::models::Model::new(architecture, &device, &options).unwrap().export(&model).unwrap();

    let mut command = Command::new(env!("CARGO_BIN_EXE_ottava"));
    command.args(["export", "--device=cpu", "--model", path_str(&model), "--out", path_str(&out)]);
    let mut child = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    while file_names(root.path()).len() == 1 && child.try_wait().unwrap().is_none() {
        std::thread::yield_now();
    }
    if child.try_wait().unwrap().is_none() {
        Command::new("sh").args(["-c", &format!("kill -TERM {}", child.id())]).status().unwrap();
    }
    match child.wait().unwrap().code() {
        Some(143) => assert_eq!(file_names(root.path()), ["model"]),
        Some(0) => assert_eq!([file_names(root.path()), file_names(&out)].concat().len(), 4),
        status => panic!("{status:?}"),
    }
}

#[test]
fn keys_that_a_family_drops_and_remarks_in_an_adapter_get_a_warning() {
    let root = tempfile::tempdir().unwrap();
    let copy_with_key = |source: &str, file: &str, key: &str| {
        let folder = root.path().join(key);
        fs::create_dir(&folder).unwrap();
        for name in file_names(Path::new(source)) {
            fs::copy(Path::new(source).join(&name), folder.join(&name)).unwrap();
        }
        let mut config: Value = serde_json::from_slice(&fs::read(folder.join(file)).unwrap()).unwrap();
        config[key] = 8.into();
        fs::write(folder.join(file), config.to_string()).unwrap();
        folder
    };
    let model = copy_with_key(&fixture("llama_tied"), "config.json", "logits_scaling");
    let adapter = copy_with_key(&fixture("variants/llama_tied-ends"), "adapter_config.json", "my_remark");
    let family = root.path().join("family.json");
    fs::write(&family, r#"{ "extends": "llama" }"#).unwrap();

    let out = root.path().join("out");
    let [model, adapter, family, out] = [&model, &adapter, &family, &out].map(|path| path_str(path));
    let output =
        ottava(&["export", "--model", model, "--lora", adapter, "--family", family, "--out", out, "--ranks=3"]);
    let log = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{log}");
    assert_eq!([log.matches("logits_scaling = 8").count(), log.matches("my_remark").count()], [1, 1], "{log}");
}

#[test]
fn every_command_tells_how_to_convert_a_file_from_torch_save() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("weights.pt");
    fs::write(&file, b"PK\x03\x04\0\0\x08\x08\0\0\0\0 and so on").unwrap();
    let [file, folder] = [path_str(&file), path_str(folder.path())];
    for arguments in [
        &["checkpoint", "inspect", file][..],
        &["checkpoint", "inspect", folder],
        &["train", "--resume", file],
        &["export", "--model", file, "--out", "unused"],
        &["export", "--model", &fixture("llama"), "--lora", file, "--out", "unused"],
        &["replay", file],
    ] {
        assert_refused(arguments, &["torch.save", "save_file"]);
    }
}
