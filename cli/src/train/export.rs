//! Writes the model of `train` as a Hugging Face folder, with a tokenizer whose tokens are bytes.
//!
//! Its family is Mistral, which is Llama with a sliding window. The model has seen no context longer than `--seq-len`,
//! and the window keeps it to that however much it generates.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use ottava::checkpoint::{Checkpoint, Stored};
use ottava::models::{ExportOptions, Family, Model, ModelOptions};
use ottava::prelude::*;
use serde_json::{Map, Value, json};

use super::SETTINGS_KEY;
use super::model::{ByteModel, ModelFlags, NORM_EPSILON, ROPE_BASE, VOCABULARY_SIZE};
use crate::training::RunSettings;
use crate::training::layout::RankLayout;

pub fn check_no_head_bias(model: &ByteModel) -> Result<()> {
    ensure!(
        model.head_bias().is_frozen(),
        "these weights have a bias in the LM head, which a Llama-style folder cannot hold; only those of a new run \
         can be exported"
    );
    Ok(())
}

/// Writes `model`, which was trained on windows of `seq_len`. All of its ranks must call it.
pub fn export(model: &ByteModel, sizes: &ModelFlags, seq_len: usize, folder: &Path) -> Result<()> {
    let family = Family::built_in("mistral")?;
    let config = json!({
        "model_type": "mistral",
        "vocab_size": VOCABULARY_SIZE,
        "hidden_size": sizes.hidden_size,
        "intermediate_size": sizes.intermediate_size,
        "num_hidden_layers": sizes.num_layers,
        "num_attention_heads": sizes.num_attention_heads,
        "num_key_value_heads": sizes.num_attention_heads,
        "sliding_window": seq_len,
        "rms_norm_eps": NORM_EPSILON,
        "rope_theta": ROPE_BASE,
    });
    let architecture = family.read_config(&config.to_string())?;
    let like = model.head_bias();
    let RankLayout { parallel, sharding, pipeline, .. } = model.layout().clone();
    let options = ModelOptions::default()
        .family(family)
        .dtype(like.dtype())
        .parallel(parallel)
        .sharding(sharding)
        .pipeline(pipeline);
    let exported = Model::new(architecture, like.device(), &options)?;

    let trained = model.parameters();
    for parameter in exported.parameters() {
        let mut parts = Vec::new();
        for path in trained_paths(parameter.path()) {
            let source = trained.iter().find(|source| source.path() == path).with_context(|| format!("no {path}"))?;
            parts.push(source.gather(&source.value()?)?);
        }
        parameter.load(&ops::concatenate(&parts, 0)?)?;
    }

    let options = ExportOptions::default()
        .file("tokenizer.json", byte_tokenizer().to_string())
        .file("tokenizer_config.json", json!({ "tokenizer_class": "PreTrainedTokenizerFast" }).to_string())
        // Otherwise `transformers` would end a text at Mistral's token for that, which is a byte here.
        .file("generation_config.json", json!({ "bos_token_id": null, "eos_token_id": null }).to_string());
    Ok(exported.export_with(folder, &options)?)
}

/// The parameters of a [`ByteModel`] whose rows make up the one at `path` of a [`Model`].
fn trained_paths(path: &str) -> Vec<String> {
    if let Some(module) = path.strip_suffix("layernorm_qkv.weight") {
        ["query", "key", "value"].map(|segment| format!("{module}layernorm_qkv.{segment}_weight")).into()
    } else if path == "norm.weight" {
        vec!["head.layer_norm_weight".to_owned()]
    } else {
        vec![path.to_owned()]
    }
}

/// A byte-level BPE without merges, in which each byte's id is its value.
fn byte_tokenizer() -> Value {
    // As in GPT-2, a byte that prints stands for itself, and the others take the characters from U+0100 on.
    let prints = |byte: u8| matches!(byte, b'!'..=b'~' | 0xa1..=0xac | 0xae..=0xff);
    let mut stand_ins = '\u{100}'..;
    let mut vocabulary = BTreeMap::new();
    for byte in 0..=u8::MAX {
        let character = if prints(byte) { Some(char::from(byte)) } else { stand_ins.next() };
        vocabulary.insert(String::from_iter(character), byte);
    }
    let byte_level =
        json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": true });
    json!({
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": { "type": "BPE", "vocab": vocabulary, "merges": [] },
    })
}

/// Writes the model in a checkpoint of `train --save` to `folder`, in float32.
pub fn export_checkpoint(checkpoint: &Path, folder: &Path) -> Result<()> {
    let device = Device::cpu()?;
    let stored = Stored::open(checkpoint, &Mesh::new(&device, Vec::new())?)?;
    let settings = RunSettings::read(&stored, SETTINGS_KEY)?.context(
        "only a checkpoint of `train` can serve as a model; for one of `finetune`, use the folder of its --out",
    )?;
    let sizes = ModelFlags {
        num_layers: count(&settings, "num-layers")?,
        hidden_size: count(&settings, "hidden-size")?,
        intermediate_size: count(&settings, "intermediate-size")?,
        num_attention_heads: count(&settings, "num-attention-heads")?,
        dropout: 0.0,
    };
    // The model is built before its shapes are compared, so the settings alone must not decide what is allocated.
    let stored_bytes: u64 = stored.files().map(|(_, bytes)| bytes).sum();
    let parameters = sizes.parameters_in_layers();
    ensure!(
        parameters <= stored_bytes as f64,
        "its settings are damaged: they describe {parameters:.3e} parameters, and its files have {stored_bytes} bytes"
    );
    sizes.check_size(&device, 1.0)?;

    let model =
        sizes.build(Scope::new(&device, 0), &RankLayout::default(), &vec![Recompute::Nothing; sizes.num_layers])?;
    Checkpoint::new(&model).load_from(&stored)?;
    model.train_head_bias_unless_zero()?;
    check_no_head_bias(&model)?;
    export(&model, &sizes, count(&settings, "seq-len")?, folder)
}

/// Some counts are stored as numbers, and others as text.
fn count(settings: &Map<String, Value>, flag: &str) -> Result<usize> {
    let parse = |value: &Value| value.to_string().trim_matches('"').parse().ok().filter(|&count| count > 0);
    settings.get(flag).and_then(parse).with_context(|| format!("its setting of --{flag} is damaged"))
}
