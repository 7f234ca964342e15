//! Checkpoints in NVFP4, MXFP4 and MXFP8, which `tests/models/make_quantized.py` had their makers' code write.

use ottava::parallel::{Pipeline, PipelineSchedule};
use serde_json::json;

use super::*;

const MODELOPT: &str = "nvfp4_modelopt";
const PROJECTION: &str = "model.layers.0.self_attn.q_proj";

fn format_of(name: &str) -> Compression {
    match &name[..5] {
        "nvfp4" => Compression::nvfp4(),
        "mxfp4" => Compression::mxfp4(),
        _ => Compression::mxfp8(),
    }
}

fn export_in(format: Compression) -> ExportOptions {
    ExportOptions::default().quantize(match format {
        _ if format == Compression::nvfp4() => ExportFormat::Nvfp4,
        _ if format == Compression::mxfp4() => ExportFormat::Mxfp4,
        _ => ExportFormat::Mxfp8,
    })
}

fn quantized_weights(model: &Model) -> Vec<Parameter> {
    model.parameters().into_iter().filter(|parameter| parameter.compression().is_some()).collect()
}

/// Feeds the first sequence of [`tokens`] through a KV cache, a token at a time.
pub fn assert_decoding_matches(model: &Model, expected: &Tensor, name: &str) -> Result<()> {
    let cx = Context::inference(model.parameters()[0].device(), None)?;
    let mut cache = model.cache()?;
    cache.add(0)?;
    for (position, id) in ids(4).into_iter().enumerate() {
        let logits = model.extend(&cx, &mut cache, &[(0, &[id])], Logits::Last)?;
        assert_matches(&logits, &ops::narrow(expected, 0, position..position + 1)?, name);
    }
    Ok(())
}

#[test]
fn they_give_the_logits_of_their_dequantised_weights_on_any_ranks() -> Result<()> {
    for name in STORED_BLOCK_SCALED {
        let expected = expected(name, "output");
        for device in every_cpu() {
            let model = load(name, &device);
            assert_matches(&output(&model), &expected, name);
            assert_decoding_matches(&model, &expected, name)?;
        }
        // These ranks split the output projection's one block of 32, and the MLP's second.
        for parallelism in Parallelism::BOTH {
            on_ranks(2, parallelism, |device, parallel| {
                let model = Model::load(fixture(name), device, &ModelOptions::default().parallel(parallel.clone()))?;
                assert_matches(&output(&model), &expected, (name, parallelism));
                Ok(())
            })?;
        }
    }
    Ok(())
}

#[test]
fn they_stay_as_small_as_they_are_stored() {
    for name in STORED_BLOCK_SCALED {
        let weights = quantized_weights(&load(name, &cpu()));
        assert!(weights.len() >= 4 && weights.iter().all(|weight| weight.compression() == Some(format_of(name))));
        let bytes: usize = weights.iter().map(Parameter::byte_len).sum();
        let elements: usize = weights.iter().map(|weight| weight.shape().elements()).sum();
        let bytes_per_weight = bytes as f64 / elements as f64;
        println!("{name}: {bytes_per_weight:.3} bytes a weight");
        assert!(bytes_per_weight <= if name.contains("fp4") { 0.6 } else { 1.05 }, "{name}: {bytes_per_weight}");
    }
}

#[test]
fn they_name_the_recipe_of_their_activations() {
    let formats = STORED_BLOCK_SCALED.map(|name| load(name, &cpu()).stored_recipe().map(Recipe::format));
    assert_eq!(formats, [Some(Format::E2M1), None, Some(Format::E2M1), Some(Format::E4M3), None]);
    // Older releases of ModelOpt write only a file of their own.
    let older = FixtureCopy::of(MODELOPT).set_config("quantization_config", Value::Null).load().unwrap();
    assert_matches(&output(&older), &expected(MODELOPT, "output"), "hf_quant_config.json");
    assert!(matches!(older.stored_recipe(), Some(Recipe::Nvfp4(_))));
    // Some that followed have no `quant_method`.
    let by_library = json!({ "quant_library": "modelopt", "quant_algo": "NVFP4" });
    let model = FixtureCopy::of(MODELOPT).set_config("quantization_config", by_library).load().unwrap();
    assert_matches(&output(&model), &expected(MODELOPT, "output"), "quant_library");
}

#[test]
fn the_file_of_modelopt_may_describe_fp8_rows_or_only_a_kv_cache() -> Result<()> {
    let by_row = tempfile::tempdir().unwrap();
    load("llama", &cpu()).export_with(&by_row, &ExportOptions::default().quantize(ExportFormat::Fp8))?;
    let fp8_output = output(&Model::load(&by_row, &cpu(), &ModelOptions::default())?);
    let copy = FixtureCopy::of("llama");
    let describe = |algorithm: Value| {
        let config = json!({ "quantization": { "quant_algo": algorithm, "kv_cache_quant_algo": "FP8" } });
        fs::write(copy.path("hf_quant_config.json"), config.to_string()).unwrap();
    };

    describe(Value::Null);
    assert_eq!(copy.load()?.stored_recipe(), None);
    assert_matches(&output(&copy.load()?), &expected("llama", "output"), "only a KV cache");

    describe("FP8_PER_CHANNEL_PER_TOKEN".into());
    fs::copy(by_row.path().join("model.safetensors"), copy.path("model.safetensors")).unwrap();
    assert_eq!(copy.load()?.stored_recipe(), Some(Recipe::block(Format::E4M3)));
    assert_identical(&[output(&copy.load()?)], &[fp8_output]);
    Ok(())
}

#[test]
fn a_lora_learns_over_them_and_merges() -> Result<()> {
    for name in STORED_BLOCK_SCALED {
        let device = &cpu();
        let mut model = load(name, device);
        let base = quantized_weights(&model);
        let before = weights(&base);
        model.add_lora(Lora::builder(4), &["all-linear"], 0)?;
        let autocast = Autocast::new(device, model.stored_recipe())?;
        let mut optimizer = AdamW::new([ParameterGroup::new(&model)])?;
        let mut losses = Vec::new();
        for _ in 0..20 {
            losses.push(autocast.step(&model, |cx| model.learn(cx, &tokens(&model)))?.mean());
            optimizer.step(0.02)?;
        }
        assert!(losses[19] < 0.5 * losses[0], "{name}: {losses:?}");
        assert!(base.iter().all(|weight| weight.compression() == Some(format_of(name))));
        assert_identical(&weights(&base), &before);
        let adapted = output(&model);
        model.merge_lora()?;
        assert_matches(&output(&model), &adapted, name);
    }
    Ok(())
}

#[test]
fn an_export_in_their_format_loses_nothing() -> Result<()> {
    for (name, ranks) in STORED_BLOCK_SCALED.into_iter().flat_map(|name| [(name, 1), (name, 2)]) {
        let folder = tempfile::tempdir().unwrap();
        on_ranks(ranks, TensorParallel, |device, parallel| {
            let model = Model::load(fixture(name), device, &ModelOptions::default().parallel(parallel.clone()))?;
            model.export_with(&folder, &export_in(format_of(name)))
        })?;
        let exported = Model::load(&folder, &cpu(), &ModelOptions::default())?;
        assert_matches(&output(&exported), &expected(name, "output"), (name, ranks));
        if name != MODELOPT {
            let original = read_tensors(&fixture(name).join("model.safetensors"));
            let written = read_tensors(&folder.path().join("model.safetensors"));
            assert!(written.keys().eq(original.keys()), "{name}: {:?}", written.keys());
            for (key, tensor) in original.iter().filter(|(_, tensor)| tensor.dtype.bitsize() == 8) {
                assert!(written[key] == *tensor, "{name}: {key}");
            }
        }
    }
    Ok(())
}

#[test]
fn a_pipeline_exports_the_codes_that_one_rank_does() -> Result<()> {
    let [one_rank, two_stages] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let name = "mxfp4_gpt_oss";
    let export = export_in(format_of(name));
    load(name, &cpu()).export_with(&one_rank, &export)?;
    Mesh::run(&cpu(), &[("pipeline", 2)], |mesh| {
        let pipeline = Pipeline::new(&mesh.group("pipeline")?, PipelineSchedule::default())?;
        let options = ModelOptions::default().pipeline(pipeline);
        Model::load(fixture(name), mesh.device(), &options)?.export_with(&two_stages, &export)
    })?;
    let tensors = |folder: &tempfile::TempDir| read_tensors(&folder.path().join("model.safetensors"));
    assert!(tensors(&two_stages) == tensors(&one_rank));
    Ok(())
}

#[test]
fn a_plain_model_is_compressed_and_exported_alike_on_any_ranks() -> Result<()> {
    let plain = tempfile::tempdir().unwrap();
    load("mxfp8_compressed_tensors", &cpu()).export(&plain)?;
    let exact = expected("mxfp8_compressed_tensors", "output");
    for format in [Compression::nvfp4(), Compression::mxfp4(), Compression::mxfp8()] {
        let mut outputs = Vec::new();
        for ranks in [1, 2] {
            let folder = tempfile::tempdir().unwrap();
            let compressed = on_ranks(ranks, TensorParallel, |device, parallel| {
                let options = ModelOptions::default().parallel(parallel.clone());
                Model::load(&plain, device, &options)?.export_with(&folder, &export_in(format))?;
                Ok(output(&Model::load(&plain, device, &options.weights(format))?))
            })?;
            outputs.push([compressed[0].clone(), output(&Model::load(&folder, &cpu(), &ModelOptions::default())?)]);
        }
        assert_all_close(&outputs[1], &outputs[0], 1e-5, format);
        assert!(outputs[0].iter().all(|output| distance(output, &exact) < 0.6 * l2_norm(&exact)), "{format:?}");
    }
    let ragged = load("llama", &cpu()).export_with(plain.path().join("new"), &export_in(Compression::nvfp4()));
    assert_refused(ragged, &["nvfp4", "multiple of 16"]);
    Ok(())
}

#[test]
fn shards_that_chose_their_own_scales_are_rounded_again_for_an_export() -> Result<()> {
    let plain = tempfile::tempdir().unwrap();
    load("mxfp8_compressed_tensors", &cpu()).export(&plain)?;
    for format in [Compression::nvfp4(), Compression::mxfp4(), Compression::mxfp8()] {
        let [from_codes, from_values] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        on_ranks(2, TensorParallel, |device, parallel| {
            let model = Model::load(&plain, device, &ModelOptions::default().parallel(parallel.clone()))?;
            // The ranks split this weight's one block of 32, and their halves differ in magnitude.
            let is_projection = |weight: &Parameter| weight.path() == "layers.0.self_attention.proj.weight";
            let weight = model.parameters().into_iter().find(is_projection).unwrap();
            weight.set_value(&scaled(&weight.value()?, if parallel.group().rank() == 0 { 1.0 } else { 5.0 }))?;
            weight.compress(format)?;
            model.export_with(&from_codes, &export_in(format))?;
            model.export(&from_values)
        })?;
        let requantized = tempfile::tempdir().unwrap();
        let load = |folder| Model::load(folder, &cpu(), &ModelOptions::default());
        load(&from_values)?.export_with(&requantized, &export_in(format))?;
        assert_identical(&[output(&load(&from_codes)?)], &[output(&load(&requantized)?)]);
    }
    Ok(())
}

#[test]
fn the_parts_of_a_fused_weight_get_one_tensor_scale_as_they_load() -> Result<()> {
    let [plain, exported] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    load("mxfp8_compressed_tensors", &cpu()).export(&plain)?;
    let model = Model::load(&plain, &cpu(), &ModelOptions::default().weights(Compression::nvfp4()))?;
    model.export_with(&exported, &export_in(Compression::nvfp4()))?;
    let tensors = read_tensors(&exported.path().join("model.safetensors"));
    let scale = |module: &str| &tensors[&format!("model.layers.0.{module}_proj.weight_global_scale")].bytes;
    assert_eq!([scale("self_attn.k"), scale("self_attn.v")], [scale("self_attn.q"); 2]);
    assert_eq!(scale("mlp.gate"), scale("mlp.up"));
    assert_ne!(scale("mlp.gate"), scale("mlp.down"));
    Ok(())
}

#[test]
fn damaged_ones_are_refused_by_the_tensors_name() {
    let edited = |name: &str, tensor: &str, change: fn(&mut RawTensor)| {
        let key = format!("{PROJECTION}.{tensor}");
        FixtureCopy::of(name).edit_weights(|tensors| change(tensors.get_mut(&key).unwrap())).load()
    };
    assert_refused(edited(MODELOPT, "weight_scale", |scales| scales.bytes[3] = 0x7f), &[PROJECTION, "NaN"]);
    assert_refused(edited(MODELOPT, "weight_scale", |scales| scales.shape.reverse()), &["weight_scale", "shape"]);
    assert_refused(edited(MODELOPT, "weight_scale_2", |scale| scale.bytes.fill(0xff)), &["weight_scale_2"]);
    let mxfp4 = "mxfp4_compressed_tensors";
    assert_refused(edited(mxfp4, "weight_scale", |scales| scales.bytes[0] = 0xff), &[PROJECTION, "NaN"]);
    assert_refused(edited(mxfp4, "weight_scale", |scales| scales.bytes[0] = 0xfe), &[PROJECTION, "overflow"]);
    assert_refused(edited(mxfp4, "weight_packed", |codes| codes.dtype = Dtype::F8_E4M3), &["weight_packed", "dtype"]);
    let nvfp4 = "nvfp4_compressed_tensors";
    assert_refused(edited(nvfp4, "weight_global_scale", |scale| scale.bytes.fill(0)), &[PROJECTION]);
    for (name, tensor) in [(MODELOPT, "weight_scale"), (MODELOPT, "weight_scale_2"), (nvfp4, "weight_global_scale")] {
        let without =
            FixtureCopy::of(name).edit_weights(|tensors| drop(tensors.remove(&format!("{PROJECTION}.{tensor}"))));
        assert_refused(without.load(), &[PROJECTION, "scale"]);
    }
    let awq = json!({ "quant_method": "modelopt", "quant_algo": "NVFP4_AWQ" });
    assert_refused(FixtureCopy::of(MODELOPT).set_config("quantization_config", awq).load(), &["NVFP4_AWQ"]);
}
