//! What cannot be loaded or run gets an error that names it.

use serde_json::json;

use super::*;

#[test]
fn an_unsupported_architecture_or_option_is_named() {
    let fp8 = |settings: Value| json!({ "quant_method": "compressed-tensors", "config_groups": { "all": settings } });
    for (name, key, value, words) in [
        ("gpt2", "model_type", json!("t5"), "\"t5\" is not supported"),
        ("gpt2", "model_type", Value::Null, "no model_type"),
        ("gpt2", "architectures", json!(["GPT2ForSequenceClassification"]), "GPT2ForSequenceClassification"),
        ("gpt2", "add_cross_attention", json!(true), "add_cross_attention"),
        ("gpt2", "activation_function", json!("mish"), "activation_function = \"mish\""),
        ("gpt2", "n_head", json!(-3), "n_head = -3"),
        ("gpt2", "n_head", json!(0), "0 heads"),
        ("gpt2", "n_head", json!(5), "5 heads"),
        ("gpt2", "n_layer", json!(1e9), "n_layer in config.json: there are 1000000000 layers; use 1 to 4096"),
        ("gpt2", "n_layer", json!(1), "h.1.attn.c_attn.bias has no place"),
        ("gpt2", "n_layer", json!(3), "transformer.h.2.ln_1.weight is missing"),
        ("gpt2", "n_embd", json!(1u64 << 40), "n_embd in config.json: hidden_size is 1099511627776; the limit is"),
        ("gpt2", "n_embd", json!(24.5), "n_embd = 24.5"),
        ("gpt2", "n_inner", json!(1u64 << 24), "c_fc.weight: it has shape [24, 43]"),
        ("gpt2", "hidden_size", json!(48), "n_embd is 24, but hidden_size is 48"),
        ("qwen3", "rope_parameters", json!({ "rope_type": "linear" }), "needs its factor"),
        ("qwen3", "rope_parameters", json!({ "rope_type": "linear", "factor": 0 }), "Linear(0.0)"),
        ("qwen3", "rope_scaling", json!({ "mrope_section": [1] }), "mrope_section"),
        ("qwen3", "partial_rotary_factor", json!(0.5), "partial_rotary_factor"),
        ("qwen2", "layer_types", json!(["linear_attention"]), "linear_attention"),
        ("mistral", "sliding_window", json!(0), "sliding_window"),
        ("llama_tied", "attention_bias", json!(false), "k_proj.bias has no place"),
        ("bert", "position_embedding_type", json!("relative_key"), "relative_key"),
        ("bert", "is_decoder", json!(true), "is_decoder"),
        ("qwen3", "quantization_config", json!({ "quant_method": "gptq" }), "gptq"),
        ("fp8_tensors", "quantization_config", fp8(json!({ "weights": { "type": "int" } })), "type = \"int\""),
        (
            "fp8_tensors",
            "quantization_config",
            fp8(json!({ "output_activations": { "num_bits": 8 } })),
            "output_activations",
        ),
        ("fp8_tensors", "quantization_config", fp8(json!({ "input_activations": { "dynamic": "yes" } })), "dynamic"),
        ("fp8_blocks", "quantization_config", json!({ "quant_method": "fp8" }), "weight_scale_inv: the shape [6, 2]"),
        (
            "fp8_blocks",
            "quantization_config",
            json!({ "quant_method": "fp8", "weight_block_size": [0, 1] }),
            "weight_block_size",
        ),
    ] {
        assert_refused(FixtureCopy::of(name).set_config(key, value).load(), &[words]);
    }
}

#[test]
fn a_missing_misshapen_cut_or_pickled_file_is_named() {
    let name = "model.layers.1.self_attn.k_proj.weight";
    let change = |fixture, change: fn(&mut RawTensor)| {
        FixtureCopy::of(fixture).edit_weights(|tensors| change(tensors.get_mut(name).unwrap())).load()
    };
    assert_refused(
        FixtureCopy::of("qwen2").edit_weights(|tensors| drop(tensors.remove(name))).load(),
        &[name, "missing"],
    );
    assert_refused(change("qwen2", |tensor| tensor.shape = vec![12, 48]), &[name, "[12, 48]", "[24, 24]"]);
    assert_refused(change("qwen2", |tensor| tensor.dtype = Dtype::I16), &[name, "I16"]);
    assert_refused(change("fp8_tensors", |tensor| tensor.bytes[5] = 0xff), &[name, "NaN"]);
    assert_refused(
        FixtureCopy::of("fp8_tensors").edit_weights(|tensors| drop(tensors.remove(&format!("{name}_scale")))).load(),
        &["k_proj.weight_scale"],
    );

    let copy = FixtureCopy::of("qwen2");
    let bytes = fs::read(fixture("qwen2/model.safetensors")).unwrap();
    for length in [0, 5, 300, bytes.len() - 1] {
        fs::write(copy.path("model.safetensors"), &bytes[..length]).unwrap();
        assert_refused(copy.load(), &["model.safetensors", "cut short"]);
    }
    fs::write(copy.path("model.safetensors"), "version https://git-lfs.github.com/spec/v1\n").unwrap();
    assert_refused(copy.load(), &["Git LFS"]);
    fs::rename(copy.path("model.safetensors"), copy.path("pytorch_model.bin")).unwrap();
    assert_refused(copy.load(), &["pickled", "pytorch_model.bin"]);
    fs::write(copy.path("config.json"), "{ \"model_type\":").unwrap();
    assert_refused(copy.load(), &["config.json", "line 1"]);

    let sharded = FixtureCopy::of("llama");
    fs::remove_file(sharded.path("model-00002-of-00002.safetensors")).unwrap();
    assert_refused(sharded.load(), &["model-00002-of-00002"]);
    let outside = sharded
        .edit_json("model.safetensors.index.json", |index| index["weight_map"]["x"] = json!("../model.safetensors"));
    assert_refused(outside.load(), &["../model.safetensors", "in this folder"]);
}

#[test]
fn a_file_of_another_format_is_told_how_to_convert() {
    let zip_archive = b"PK\x03\x04\0\0\x08\x08\0\0\0\0 and so on";
    let old_pickle = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20 and so on";
    let options = ModelOptions::default();
    for (start, words) in [(&zip_archive[..], "torch.save"), (old_pickle, "torch.save"), (b"GGUF\x03\0\0\0", "GGUF")] {
        let copy = FixtureCopy::of("qwen2");
        fs::write(copy.path("model.safetensors"), start).unwrap();
        assert_refused(copy.load(), &[words, "save_pretrained"]);
        assert_refused(Model::load(copy.path("model.safetensors"), &cpu(), &options), &[words]);
    }

    let adapter = FixtureCopy::of("llama/lora");
    fs::rename(adapter.path("adapter_model.safetensors"), adapter.path("adapter.pt")).unwrap();
    assert_refused(load("llama", &cpu()).load_lora(adapter.path("")), &["adapter.pt", "save_file"]);
}

#[test]
fn keys_that_a_family_does_not_read_are_named() {
    let config = json!({
        "model_type": "granite", "hidden_size": 24, "logits_scaling": 8.0, "embedding_multiplier": 12.0,
        "rope_scaling": null, "unset": null, "use_cache": true, "_name_or_path": "granite",
    });
    let unread =
        |family: Value, config: &Value| Family::from_json(&family.to_string())?.unread_keys(&config.to_string());
    let granite = json!({ "extends": "llama", "model_type": "granite" });
    assert_eq!(unread(granite, &config).unwrap(), ["embedding_multiplier", "logits_scaling"]);
    assert_eq!(unread(json!({ "extends": "llama", "ignored_keys": ["logits_scaling"] }), &config).unwrap().len(), 1);

    // A built-in family's class is fixed, unless the config brings its own.
    let llama = Family::built_in("llama").unwrap();
    assert!(llama.unread_keys(r#"{ "scale_emb": 12 }"#).unwrap().is_empty());
    assert_eq!(llama.unread_keys(r#"{ "scale_emb": 12, "auto_map": {} }"#).unwrap(), ["scale_emb"]);

    for name in DECODERS.into_iter().chain(ENCODERS).chain(STORED_IN_FP8) {
        let config: Value = serde_json::from_slice(&fs::read(fixture(name).join("config.json")).unwrap()).unwrap();
        let keys = unread(json!({ "extends": config["model_type"] }), &config).unwrap();
        assert!(keys.is_empty(), "{name}: {keys:?}");
    }
}

#[test]
fn json_past_its_limits_is_refused_before_it_is_parsed() {
    for (file, mebibytes) in [("config.json", 16), ("generation_config.json", 16), ("model.safetensors.index.json", 64)]
    {
        let copy = FixtureCopy::of("llama");
        fs::File::create(copy.path(file)).unwrap().set_len((mebibytes << 20) + 1).unwrap();
        assert_refused(copy.load(), &[file, &format!("limit of {mebibytes} MiB")]);
    }
    let zeros = |count| format!("{{\"a\": [{}0]}}", "0,".repeat(count));
    assert_refused(Family::of_config(&zeros(1 << 20)), &["config.json", "limit of 1048576 values"]);
    assert_refused(Family::from_json(&zeros(1 << 16)), &["limit of 65536 values"]);
    assert_refused(Family::from_json(&zeros(1 << 19)), &["limit of 1 MiB"]);
    assert_refused(Family::of_config(&"{\"a\":".repeat(200)), &["recursion limit"]);
    let infinite = r#"{ "rope_theta": -Infinity, "model_type": "llama" }"#;
    assert_refused(Family::of_config(infinite).unwrap().read_config(infinite), &["rope_theta", "-Infinity"]);
}

#[test]
fn a_mistyped_entry_of_a_family_is_named_by_its_path() {
    for (entry, words) in [
        (r#""prefix": 5"#, "prefix: invalid type: integer `5`"),
        (r#""options": { "heads": { "keys": "n" } }"#, r#"options.heads.keys: invalid type: string "n""#),
        (r#""modules": { "norm": true }"#, "a module takes a name"),
    ] {
        assert_refused(Family::from_json(&format!(r#"{{ "extends": "llama", {entry} }}"#)), &[words]);
    }
}

#[test]
fn a_family_that_cannot_be_exported_is_named() {
    let deep = json!({ "extends": "llama", "options": { "epsilon": { "keys": ["a.".repeat(100_000)] } } });
    assert_refused(Family::from_json(&deep.to_string()), &["epsilon", "200 bytes"]);
    let shared = r#"{ "extends": "llama", "ignored": ["o_proj.weight"],
        "modules": { "layers.{}.self_attention.proj": "layers.0.self_attn.o_proj" } }"#;
    let options = ModelOptions::default().family(Family::from_json(shared).unwrap());
    let folder = tempfile::tempdir().unwrap();
    let model = Model::load(fixture("llama"), &cpu(), &options).unwrap();
    assert_refused(model.export(folder.path().join("out")), &["layers.0.self_attn.o_proj.weight", "two tensors"]);
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);
}

#[test]
fn input_that_a_model_cannot_take_is_named() {
    let decoder = load("qwen2", &cpu());
    let encoder = load("roberta", &cpu());
    let cx = Context::inference(&cpu(), None).unwrap();
    assert_refused(decoder.generate(&cx, &ids(41), Sampling::greedy()), &["41 tokens", "40 positions"]);
    assert_refused(decoder.generate(&cx, &[], Sampling::greedy()), &["empty"]);
    assert_refused(encoder.forward(&cx, &Tokens::new([ids(39)])), &["39 tokens", "38 positions"]);
    assert_refused(encoder.generate(&cx, &[5], Sampling::greedy()), &["encoder"]);
    assert_refused(encoder.forward(&cx, &Tokens::new([[5]]).types(&[1]).unwrap()), &["token type 1"]);
    assert_refused(decoder.forward(&cx, &Tokens::new([[5]]).types(&[0]).unwrap()), &["token types"]);
    assert_refused(
        Model::load(fixture("fp8_blocks"), &cpu(), &ModelOptions::default().weights(Compression::int4())),
        &["stored in FP8"],
    );
    let on_two_ranks = |mesh: &Mesh| {
        Model::load(
            fixture("qwen2"),
            mesh.device(),
            &ModelOptions::default().parallel(Parallel::tensor(mesh.group("tensor")?)),
        )
    };
    assert_refused(Mesh::run(&cpu(), &[("tensor", 2)], on_two_ranks), &["3 key/value groups", "2 ranks"]);
    assert_eq!(decoder.forward(&cx, &Tokens::new([[0u32; 0]; 0])).unwrap().0.shape(), &[0, 61]);
}
