//! Case files that are edited, mistyped or broken.

use std::collections::BTreeMap;
use std::fs;

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::{Value, json};
use tempfile::NamedTempFile;

use crate::{assert_refused, case, json, ottava, text};

type Tensors = BTreeMap<String, (Dtype, Vec<usize>, Vec<u8>)>;

fn read(path: &str) -> Tensors {
    let bytes = fs::read(path).unwrap();
    SafeTensors::deserialize(&bytes)
        .unwrap()
        .iter()
        .map(|(name, view)| (name.to_owned(), (view.dtype(), view.shape().to_vec(), view.data().to_vec())))
        .collect()
}

fn edited(edit: impl FnOnce(&mut Value, &mut Tensors)) -> NamedTempFile {
    edited_copy(&case("layer-gpt"), edit)
}

pub fn edited_copy(path: &str, edit: impl FnOnce(&mut Value, &mut Tensors)) -> NamedTempFile {
    let header = SafeTensors::read_metadata(&fs::read(path).unwrap()).unwrap().1;
    let mut description = serde_json::from_str(&header.metadata().as_ref().unwrap()["case"]).unwrap();
    let mut tensors = read(path);
    edit(&mut description, &mut tensors);
    let views = tensors
        .iter()
        .map(|(name, (dtype, shape, data))| (name, TensorView::new(*dtype, shape.clone(), data).unwrap()));
    let file = NamedTempFile::new().unwrap();
    fs::write(
        &file,
        safetensors::serialize(views, Some([("case".to_owned(), description.to_string())].into())).unwrap(),
    )
    .unwrap();
    file
}

#[test]
fn a_mistyped_description_is_named() {
    for (key, value, words) in [
        ("version", json!(2), &["version is 2"][..]),
        ("module", json!("Lineer"), &["Lineer", "Linear"]),
        ("dtype", json!("float64"), &["dtype", "float64"]),
        ("dtype", json!("bfloat16"), &["dtype float32", "bfloat16"]),
        ("steps", json!(1u64 << 60), &["step1.input is missing"]),
        ("steps", json!("1"), &["steps"]),
        ("recipe", json!({ "kind": "delayed", "amax_history_len": 1u64 << 50 }), &["history length"]),
        ("recipe", json!({ "kind": "delayed", "margn": 1 }), &["margn"]),
        ("tolerance", Value::Null, &["no tolerance"]),
        ("colour", json!(1), &["colour"]),
    ] {
        assert_refused(&["replay", text(edited(|description, _| description[key] = value).path())], words);
    }
    for (key, value, words) in [
        ("activaton", json!("gelu"), &["activaton"][..]),
        ("activation", json!("tanh"), &["tanh", "swiglu"]),
        ("bias", json!("yes"), &["bias"]),
        ("bias", json!(false), &["bias", "no parameter"]),
        ("num_attention_heads", json!(5), &["5 heads", "32"]),
        ("hidden_size", json!(-32), &["hidden_size"]),
        ("hidden_size", json!(1u64 << 40), &["hidden_size"]),
        ("ffn_hidden_size", json!(48), &["fc1_weight", "shape"]),
    ] {
        assert_refused(
            &["replay", text(edited(|description, _| description["options"][key] = value).path()), "--json"],
            words,
        );
    }
}

#[test]
fn a_missing_or_mistyped_tensor_is_named() {
    for name in ["param.self_attention.proj.bias", "step0.grad_output", "expect.step0.output"] {
        assert_refused(&["replay", text(edited(|_, tensors| drop(tensors.remove(name))).path())], &[name, "missing"]);
    }
    for (dtype, word) in [(Dtype::I32, "int32"), (Dtype::U32, "U32")] {
        assert_refused(
            &["replay", text(edited(|_, tensors| tensors.get_mut("step0.input").unwrap().0 = dtype).path())],
            &["input", word],
        );
    }
}

#[test]
fn sizes_far_beyond_the_file_are_refused_before_anything_is_built() {
    let wide = edited(|description, tensors| {
        tensors.insert("param.long".to_owned(), (Dtype::BOOL, vec![1 << 20], vec![0; 1 << 20]));
        ["hidden_size", "ffn_hidden_size"].into_iter().for_each(|key| description["options"][key] = json!(1 << 20));
    });
    assert_refused(&["replay", text(wide.path())], &["sizes make", "parameters"]);
    let empty =
        edited(|_, tensors| drop(tensors.insert("step0.input".to_owned(), (Dtype::F32, vec![0, 1 << 40], vec![]))));
    assert_refused(&["replay", text(empty.path())], &["step0.input", "is empty", "1048576"]);
}

#[test]
fn a_size_may_be_written_as_a_float() {
    let file = edited(|description, _| description["options"]["hidden_size"] = json!(32.0));
    assert_eq!(json(&["replay", text(file.path())])[0]["passed"], true);
}

#[test]
fn an_error_quotes_only_the_ends_of_a_long_value() {
    let file = edited(|description, _| description["module"] = json!("é".repeat(100_000)));
    let message = String::from_utf8(ottava(&["replay", text(file.path())]).stderr).unwrap();
    assert!(message.len() < 5000 && message.contains("é [...] é") && message.contains("is unknown"), "{message}");
}

#[test]
fn a_broken_file_is_refused() {
    let whole = fs::read(case("layer-gpt")).unwrap();
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("case.safetensors");
    assert_refused(&["replay", text(&path)], &["case.safetensors", "cannot open"]);
    assert_refused(&["replay", text(folder.path())], &["no .safetensors"]);
    for bytes in [&[][..], &whole[..5], &whole[..100], &whole[..whole.len() - 1], &[0xff; 64]] {
        fs::write(&path, bytes).unwrap();
        assert_refused(&["replay", text(&path)], &["case.safetensors", "damaged"]);
    }
}

#[test]
fn a_wrong_or_nan_result_fails_with_status_1() {
    for value in [100.0, f32::NAN] {
        let file =
            edited(|_, tensors| tensors.get_mut("step0.input").unwrap().2[..4].copy_from_slice(&value.to_le_bytes()));
        let output = ottava(&["replay", text(file.path()), "--json"]);
        assert_eq!(
            (output.status.code(), &serde_json::from_slice::<Value>(&output.stdout).unwrap()["passed"]),
            (Some(1), &json!(false))
        );
    }
}

#[test]
fn out_writes_results_that_serve_as_expectations() {
    let bare = edited(|description, tensors| {
        description["tolerance"] = Value::Null;
        tensors.retain(|name, _| !name.starts_with("expect."));
    });
    let out = NamedTempFile::new().unwrap();
    assert_eq!(
        json(&["replay", text(bare.path()), "--out", text(out.path()), "--ranks", "2", "--sequence-parallel"])[0]["passed"],
        Value::Null
    );
    let replaced = edited(|_, tensors| {
        tensors.retain(|name, _| !name.starts_with("expect."));
        tensors.extend(read(text(out.path())).into_iter().map(|(name, tensor)| (format!("expect.{name}"), tensor)));
    });
    assert_eq!(json(&["replay", text(replaced.path())])[0]["passed"], true);
    assert_refused(&["replay", text(bare.path()), "--out", text(bare.path())], &["overwrite"]);
}
