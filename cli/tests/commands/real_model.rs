//! distilgpt2 from the hub. These need the network, so they run with `--ignored`.

use std::fs;
use std::path::Path;

use ottava::models::{Architecture, Model, ModelOptions, Tokens};
use ottava::prelude::*;
use serde_json::json;

use crate::{fixture, json};

const MODEL: &str = "--model=distilbert/distilgpt2";
const TEXT: &str = concat!("--text=", env!("CARGO_MANIFEST_DIR"), "/../LICENSE-APACHE");

/// What `tests/models/compare.py` printed for `transformers` on that text.
const PERPLEXITY: f64 = 15.38904;
const TOKENS: [u32; 48] = [
    351, 262, 9793, 286, 262, 717, 13570, 1803, 287, 262, 1578, 1829, 287, 1248, 1065, 13, 383, 717, 13570, 1803, 373,
    262, 717, 13570, 1803, 287, 262, 1578, 1829, 287, 1248, 1065, 13, 383, 717, 13570, 1803, 373, 262, 717, 13570,
    1803, 287, 262, 1578, 1829, 287, 1248,
];

#[test]
#[ignore = "it downloads 350 MB"]
fn distilgpt2_gives_the_perplexity_and_the_tokens_of_transformers() {
    let excess = |flags: &[&str]| {
        json(&[&["eval", MODEL, TEXT, "--context=512"], flags].concat())[0]["perplexity"].as_f64().unwrap() / PERPLEXITY
            - 1.0
    };
    for ranks in ["--ranks=1", "--ranks=3"] {
        assert!(excess(&[ranks]).abs() < 1e-3);
        let prompt = "--prompt=The history of the printing press begins";
        assert_eq!(json(&["generate", MODEL, prompt, "--max-new-tokens=48", ranks])[0]["token_ids"], json!(TOKENS[..]));
    }
    for recipe in ["delayed", "current", "block", "mxfp8"] {
        let excess = excess(&["--precision=fp8_e4m3", "--recipe", recipe]);
        assert!(excess.abs() < 0.08, "{recipe} is off by {excess}");
    }
    assert!(excess(&["--weights=fp8"]).abs() < 0.03);
}

/// Leaves folders for `tests/models/check_exports.py`, each with the outputs that it must give.
#[test]
#[ignore = "it downloads 350 MB"]
fn exports_and_trained_adapters_load_again() {
    let root = Path::new(env!("CARGO_TARGET_TMPDIR")).join("exports");
    let ids = [5, 40, 17, 9, 33, 60, 21, 4, 12];
    let _ = fs::remove_dir_all(&root);
    let real = json(&["fetch", MODEL])[0]["folder"].as_str().unwrap().to_owned();
    let folders = fs::read_dir(fixture("")).unwrap().map(|entry| entry.unwrap().path());
    let tiny = folders.filter(|folder| !folder.ends_with("variants"));
    let usual =
        tiny.chain([real.into()]).map(|source| (root.join(source.file_name().unwrap()), source, "all-linear", 0.1));
    for (folder, source, target, dropout) in
        usual.chain([(root.join("routers"), fixture("mixtral").into(), "gate", 0.0)])
    {
        let tokens = Tokens::new([ids]);
        let heads = Architecture::load(&source, &ModelOptions::default()).unwrap().heads;
        let ranks = if heads.is_multiple_of(3) { 3 } else { 2 };
        Mesh::run(&Device::cpu().unwrap(), &[("tensor", ranks)], |mesh| {
            let device = mesh.device();
            let options = ModelOptions::default().parallel(Parallel::sequence(mesh.group("tensor")?));
            let output = |model: &Model| model.forward(&Context::inference(device, None)?, &tokens)?.0.to_f32();
            // Checkpoints in block-scaled formats are compressed already.
            let name = source.file_name().unwrap().to_str().unwrap();
            let is_block_scaled = name.starts_with("nvfp4") || name.starts_with("mxfp");
            let compressing =
                if is_block_scaled { options.clone() } else { options.clone().weights(Compression::fp8()) };
            let mut model = Model::load(&source, device, &compressing)?;
            model.export(&folder)?;
            let plain = output(&model)?;
            model.add_lora(Lora::builder(2).alpha(4.0).dropout(dropout), &["all-linear", target], 0)?;
            Autocast::new(device, Recipe::delayed(Format::Hybrid))?.step(&model, |cx| {
                let (output, saved) = model.forward(cx, &tokens)?;
                model.backward(cx, saved, &output)
            })?;
            AdamW::new([ParameterGroup::new(&model)])?.step(0.003)?;
            model.save_lora(folder.join("lora"))?;
            let adapted = output(&model)?;
            let mut reloaded = Model::load(&folder, device, &options)?;
            reloaded.load_lora(folder.join("lora"))?;
            let largest = adapted.iter().fold(0.0f32, |largest, value| largest.max(value.abs()));
            let relative_difference =
                |other: &[f32]| adapted.iter().zip(other).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max) / largest;
            assert!(relative_difference(&output(&reloaded)?) < 1e-5);
            assert!(relative_difference(&plain) > 1e-3);
            if mesh.rank() == 0 {
                fs::write(
                    folder.join("ours.json"),
                    json!({ "ids": ids, "plain": plain, "adapted": adapted }).to_string(),
                )
                .unwrap();
            }
            Ok::<_, ottava::Error>(())
        })
        .unwrap();
    }
}
