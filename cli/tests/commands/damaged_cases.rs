//! Case files that are edited, mistyped or broken.

use std::collections::BTreeMap;
use std::fs;

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::{Value, json};
use tempfile::NamedTempFile;

use crate::{assert_refused, case_path, json, ottava, path_str};

/// One tensor of a safetensors file.
pub struct RawTensor {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub bytes: Vec<u8>,
}

type Tensors = BTreeMap<String, RawTensor>;

fn read(path: &str) -> Tensors {
    let bytes = fs::read(path).unwrap();
    SafeTensors::deserialize(&bytes)
        .unwrap()
        .iter()
        .map(|(name, view)| {
            (
                name.to_owned(),
                RawTensor { dtype: view.dtype(), shape: view.shape().to_vec(), bytes: view.data().to_vec() },
            )
        })
        .collect()
}

fn edited_gpt_case(edit: impl FnOnce(&mut Value, &mut Tensors)) -> NamedTempFile {
    edited_copy(&case_path("layer-gpt"), edit)
}

/// A temporary copy of a parity case, after `edit` has changed its description and its tensors.
pub fn edited_copy(path: &str, edit: impl FnOnce(&mut Value, &mut Tensors)) -> NamedTempFile {
    let (_, header) = SafeTensors::read_metadata(&fs::read(path).unwrap()).unwrap();
    let mut description = serde_json::from_str(&header.metadata().as_ref().unwrap()["case"]).unwrap();
    let mut tensors = read(path);
    edit(&mut description, &mut tensors);
    let views = tensors.iter().map(|(name, RawTensor { dtype, shape, bytes })| {
        (name, TensorView::new(*dtype, shape.clone(), bytes).unwrap())
    });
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
        assert_refused(&["replay", path_str(edited_gpt_case(|description, _| description[key] = value).path())], words);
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
            &[
                "replay",
                path_str(edited_gpt_case(|description, _| description["options"][key] = value).path()),
                "--json",
            ],
            words,
        );
    }
}

#[test]
fn a_missing_or_mistyped_tensor_is_named() {
    for name in ["param.self_attention.proj.bias", "step0.grad_output", "expect.step0.output"] {
        assert_refused(
            &["replay", path_str(edited_gpt_case(|_, tensors| drop(tensors.remove(name))).path())],
            &[name, "missing"],
        );
    }
    for (dtype, word) in [(Dtype::I32, "int32"), (Dtype::U32, "U32")] {
        assert_refused(
            &[
                "replay",
                path_str(edited_gpt_case(|_, tensors| tensors.get_mut("step0.input").unwrap().dtype = dtype).path()),
            ],
            &["input", word],
        );
    }
}

#[test]
fn sizes_far_beyond_the_file_are_refused_before_anything_is_built() {
    let wide = edited_gpt_case(|description, tensors| {
        tensors.insert(
            "param.long".to_owned(),
            RawTensor { dtype: Dtype::BOOL, shape: vec![1 << 20], bytes: vec![0; 1 << 20] },
        );
        for key in ["hidden_size", "ffn_hidden_size"] {
            description["options"][key] = json!(1 << 20);
        }
    });
    assert_refused(&["replay", path_str(wide.path())], &["sizes make", "parameters"]);
    let empty =
        edited_gpt_case(|_, tensors| {
            drop(tensors.insert(
                "step0.input".to_owned(),
                RawTensor { dtype: Dtype::F32, shape: vec![0, 1 << 40], bytes: vec![] },
            ))
        });
    assert_refused(&["replay", path_str(empty.path())], &["step0.input", "is empty", "1048576"]);
}

#[test]
fn a_size_may_be_written_as_a_float() {
    let file = edited_gpt_case(|description, _| description["options"]["hidden_size"] = json!(32.0));
    assert_eq!(json(&["replay", path_str(file.path())])[0]["passed"], true);
}

#[test]
fn an_error_quotes_only_the_ends_of_a_long_value() {
    let file = edited_gpt_case(|description, _| description["module"] = json!("é".repeat(100_000)));
    let message = String::from_utf8(ottava(&["replay", path_str(file.path())]).stderr).unwrap();
    assert!(message.len() < 5000, "{message}");
    assert!(message.contains("é [...] é"), "{message}");
    assert!(message.contains("is unknown"), "{message}");
}

#[test]
fn a_broken_file_is_refused() {
    let intact = fs::read(case_path("layer-gpt")).unwrap();
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("case.safetensors");
    assert_refused(&["replay", path_str(&path)], &["case.safetensors", "cannot open"]);
    assert_refused(&["replay", path_str(folder.path())], &["no .safetensors"]);
    for bytes in [&[][..], &intact[..5], &intact[..100], &intact[..intact.len() - 1], &[0xff; 64]] {
        fs::write(&path, bytes).unwrap();
        assert_refused(&["replay", path_str(&path)], &["case.safetensors", "damaged"]);
    }
}

#[test]
fn a_wrong_or_nan_result_fails_with_status_1() {
    for value in [100.0, f32::NAN] {
        let file = edited_gpt_case(|_, tensors| {
            tensors.get_mut("step0.input").unwrap().bytes[..4].copy_from_slice(&value.to_le_bytes())
        });
        let output = ottava(&["replay", path_str(file.path()), "--json"]);
        assert_eq!(
            (output.status.code(), &serde_json::from_slice::<Value>(&output.stdout).unwrap()["passed"]),
            (Some(1), &json!(false))
        );
    }
}

#[test]
fn out_writes_results_that_serve_as_expectations() {
    let bare = edited_gpt_case(|description, tensors| {
        description["tolerance"] = Value::Null;
        tensors.retain(|name, _| !name.starts_with("expect."));
    });
    let out = NamedTempFile::new().unwrap();
    assert_eq!(
        json(&["replay", path_str(bare.path()), "--out", path_str(out.path()), "--ranks", "2", "--sequence-parallel"])
            [0]["passed"],
        Value::Null
    );
    let replaced = edited_gpt_case(|_, tensors| {
        tensors.retain(|name, _| !name.starts_with("expect."));
        tensors.extend(read(path_str(out.path())).into_iter().map(|(name, tensor)| (format!("expect.{name}"), tensor)));
    });
    assert_eq!(json(&["replay", path_str(replaced.path())])[0]["passed"], true);
    assert_refused(&["replay", path_str(bare.path()), "--out", path_str(bare.path())], &["overwrite"]);
}
