//! The families of `tests/models/make_families.py`: outputs, all gradients, the cache, adapters and export.

use serde_json::json;

use super::*;

/// Their heads divide among two ranks.
pub const TWO_RANK_FAMILIES: [&str; 14] = [
    "gptj",
    "opt",
    "opt_post_norm",
    "gemma",
    "gemma2",
    "gemma3_text",
    "phi3",
    "olmo2",
    "qwen2_moe",
    "qwen3_moe",
    "deepseek_v3",
    "deepseek_v3_lite",
    "gpt_oss",
    "modernbert",
];

fn decoders() -> impl Iterator<Item = &'static str> {
    TWO_RANK_FAMILIES.into_iter().filter(|&name| name != "modernbert")
}

/// Runs `work` on one rank, and on two with and without sequence parallelism.
pub fn on_one_rank_and_two(work: impl Fn(&Device, ModelOptions) -> Result<()> + Sync) {
    work(&cpu(), ModelOptions::default()).unwrap();
    for parallelism in Parallelism::BOTH {
        on_ranks(2, parallelism, |device, parallel| work(device, ModelOptions::default().parallel(parallel.clone())))
            .unwrap();
    }
}

/// One step on the loss that `make_families.py` differentiated, without dropout. Returns that loss.
fn learn(model: &Model, device: &Device) -> Result<f32> {
    Autocast::new(device, None)?.step(model, |cx| {
        let cx = cx.evaluating();
        if model.architecture().causal {
            let without_balancing = LossOptions::default().balancing_weight(0.0);
            return Ok(model.learn_with(&cx, &tokens(model), without_balancing)?.mean() as f32);
        }
        let tape = Tape::new(&cx);
        let loss = model.forward_on(&tape, &tokens(model))?.pow(2.0)?.mean(None)?.scale(0.5)?;
        tape.backward(&loss)?;
        loss.value().to_scalar()
    })
}

/// Asserts that the output, the loss and every gradient are within 1e-4 of those of `transformers`.
pub fn assert_family_matches(name: &str, device: &Device, options: &ModelOptions) -> Result<()> {
    let model = Model::load(fixture(name), device, options)?;
    assert_matches(&output(&model), &expected(name, "output"), name);

    let RawTensor { bytes, .. } = &read_tensors(&fixture(name).join("loss.safetensors"))["loss"];
    let expected_loss = Tensor::from_bytes(&cpu(), &[], DType::F32, bytes)?;
    assert_matches(&full(&cpu(), &[], learn(&model, device)?), &expected_loss, name);

    // The gradients are stored as the weights of a checkpoint.
    let copy = FixtureCopy::of(name);
    fs::rename(copy.path("gradients.safetensors"), copy.path("model.safetensors")).unwrap();
    let expected_gradients = copy.load()?.parameters();
    let mut found = Vec::new();
    let mut wanted = Vec::new();
    for parameter in model.parameters().iter().filter(|parameter| !parameter.is_frozen()) {
        let stored = expected_gradients.iter().find(|stored| stored.path() == parameter.path()).unwrap().value()?;
        let gradient = parameter.gather(&parameter.gradient()?.expect("every trained parameter has a gradient"))?;
        assert_matches(&gradient, &stored, (name, parameter.path()));
        found.push(gradient);
        wanted.push(stored);
    }
    // Small gradients must agree relative to their size too.
    assert_all_close(&found, &wanted, 1e-4, name);
    Ok(())
}

#[test]
fn outputs_and_gradients_match_transformers_on_one_rank_and_two() {
    on_one_rank_and_two(|device, options| {
        TWO_RANK_FAMILIES.iter().try_for_each(|name| assert_family_matches(name, device, &options))
    });
}

#[test]
fn so_they_do_with_a_sharded_context_or_vocabulary_and_with_recomputation() -> Result<()> {
    Mesh::run(&cpu(), &[("ranks", 2)], |mesh| {
        let group = mesh.group("ranks")?;
        let default = ModelOptions::default;
        for options in [
            default().parallel(Parallel::default().with_context(group.clone())?).recompute(Recompute::Attention),
            default().parallel(Parallel::sequence(group)).vocabulary_parallel(true).recompute(Recompute::Layer),
        ] {
            TWO_RANK_FAMILIES.iter().try_for_each(|name| assert_family_matches(name, mesh.device(), &options))?;
        }
        Ok::<_, Error>(())
    })?;
    Ok(())
}

#[test]
fn a_cache_gives_the_logits_of_one_pass() {
    on_one_rank_and_two(|device, options| {
        for name in decoders() {
            let model = Model::load(fixture(name), device, &options)?;
            let cx = Context::inference(device, None)?;
            let (whole, _) = model.forward(&cx, &Tokens::new([ids(30)]))?;
            for lengths in [&[5, 4, 3][..], &[1]] {
                assert_all_close(
                    &[logits_in_chunks(&model, &cx, &ids(30), lengths)?],
                    std::slice::from_ref(&whole),
                    1e-5,
                    name,
                );
            }
        }
        Ok(())
    });
}

#[test]
fn an_export_holds_the_fixtures_own_tensors() -> Result<()> {
    let root = tempfile::tempdir().unwrap();
    for name in TWO_RANK_FAMILIES {
        let folder = root.path().join(name);
        on_ranks(2, SequenceParallel, |device, parallel| {
            let options = ModelOptions::default().dtype(DType::BF16).parallel(parallel.clone());
            Model::load(fixture(name), device, &options)?.export(&folder)
        })?;
        let exported = read_tensors(&folder.join("model.safetensors"));
        let original = read_tensors(&fixture(name).join("model.safetensors"));
        assert!(exported.keys().eq(original.keys()), "{name}");
        // A selection bias stays in f32.
        let is_same = |key: &String| exported[key] == original[key] || key.ends_with("e_score_correction_bias");
        assert!(exported.keys().all(is_same), "{name}");

        let reloaded = Model::load(&folder, &cpu(), &ModelOptions::default())?;
        assert_eq!(reloaded.architecture(), load(name, &cpu()).architecture());
        assert_matches(&output(&reloaded), &expected(name, "output"), name);
    }
    Ok(())
}

#[test]
fn pefts_adapters_load_save_and_merge() -> Result<()> {
    const WEIGHTS: &str = "adapter_model.safetensors";
    let root = tempfile::tempdir().unwrap();
    let names: Vec<_> = TWO_RANK_FAMILIES.into_iter().filter(|name| fixture(name).join("lora").exists()).collect();
    assert_eq!(names.len(), 9);
    for name in names {
        let adapter = format!("{name}/lora");
        let saved = root.path().join(name);
        on_ranks(2, SequenceParallel, |device, parallel| {
            let mut model = Model::load(fixture(name), device, &ModelOptions::default().parallel(parallel.clone()))?;
            model.load_lora(fixture(&adapter))?;
            assert_matches(&output(&model), &expected(&adapter, "output"), name);
            learn(&model, device)?;
            let is_trained = |parameter: &Parameter| parameter.gradient().unwrap().is_some();
            assert!(model.parameters().iter().all(|each| is_trained(each) == each.path().contains("lora")), "{name}");

            model.save_lora(&saved)?;
            model.untie_and_merge_lora()?;
            assert_matches(&output(&model), &expected(&adapter, "output"), name);
            Ok(())
        })?;
        assert!(read_tensors(&saved.join(WEIGHTS)) == read_tensors(&fixture(&adapter).join(WEIGHTS)), "{name}");
    }
    Ok(())
}

#[test]
fn every_decoder_learns_in_fp8_with_its_dropout_and_balancing_loss() -> Result<()> {
    for name in decoders() {
        let device = cpu();
        let model = Model::load(fixture(name), &device, &ModelOptions::default().dtype(DType::BF16))?;
        let autocast = Autocast::new(&device, delayed())?;
        let mut optimizer = AdamW::new([ParameterGroup::new(&model)])?;
        let mut losses = Vec::new();
        for _ in 0..12 {
            losses.push(autocast.step(&model, |cx| model.learn(cx, &tokens(&model)))?.mean());
            optimizer.step(2e-2)?;
        }
        assert!(losses[11] < 0.8 * losses[0], "{name}: {losses:?}");
    }
    Ok(())
}

#[test]
fn compressed_weights_and_fp8_exports_stay_near() -> Result<()> {
    let root = tempfile::tempdir().unwrap();
    for name in TWO_RANK_FAMILIES {
        let exact = expected(name, "output");
        let compressed = Model::load(fixture(name), &cpu(), &ModelOptions::default().weights(Compression::int8()))?;
        assert!(distance(&output(&compressed), &exact) < 0.1 * l2_norm(&exact), "{name}");

        // Calibration builds the model a second time. Four bits are coarse for so few channels.
        let in_q4 = Model::load(fixture(name), &cpu(), &ModelOptions::default().weights(Compression::q4()))?;
        assert!(distance(&output(&in_q4), &exact) < 0.6 * l2_norm(&exact), "{name}");

        let folder = root.path().join(name);
        let exported = load(name, &cpu()).export_with(&folder, &ExportOptions::default().quantize(ExportFormat::Fp8));
        if name == "gpt_oss" {
            assert_refused(exported, &["stacked", "bfloat16"]);
            continue;
        }
        exported?;
        let reloaded = Model::load(&folder, &cpu(), &ModelOptions::default())?;
        assert!(distance(&output(&reloaded), &exact) < 0.3 * l2_norm(&exact), "{name}");
    }
    Ok(())
}

#[test]
fn the_planner_counts_every_parameter() -> Result<()> {
    for name in TWO_RANK_FAMILIES {
        let model = load(name, &cpu());
        let plans = Planner::new(ottava::plan::Workload::new(16, 2), 1).plans(model.architecture(), u64::MAX)?;
        let elements: usize = model.parameters().iter().map(|parameter| parameter.shape().elements()).sum();
        assert_eq!(plans[0].stages[0].cost.parameters, elements as u64, "{name}");
    }
    Ok(())
}

/// The fixture's config with the keys of `old` in place of `rope_parameters` and `layer_types`.
fn with_old_keys(name: &str, old: Value) -> FixtureCopy {
    FixtureCopy::of(name).edit_json("config.json", |config| {
        let config = config.as_object_mut().unwrap();
        config.retain(|key, _| key != "rope_parameters" && key != "layer_types");
        config.extend(old.as_object().unwrap().clone());
    })
}

fn with_renamed_tensors(copy: FixtureCopy, rename: fn(&str) -> String) -> FixtureCopy {
    copy.edit_weights(|tensors| {
        *tensors = std::mem::take(tensors).into_iter().map(|(name, tensor)| (rename(&name), tensor)).collect()
    })
}

fn with_extra_tensor(copy: FixtureCopy, name: &str) -> FixtureCopy {
    let tensor = RawTensor { dtype: Dtype::F32, shape: vec![1], bytes: vec![0; 4] };
    copy.edit_weights(|tensors| drop(tensors.insert(name.to_owned(), tensor)))
}

fn multimodal_gemma3() -> FixtureCopy {
    let multimodal = FixtureCopy::of("gemma3_text").edit_json("config.json", |config| {
        config.as_object_mut().unwrap().remove("architectures");
        *config = json!({
            "model_type": "gemma3", "architectures": ["Gemma3ForConditionalGeneration"], "text_config": config,
            "vision_config": { "hidden_size": 8 },
        });
    });
    with_renamed_tensors(multimodal, |name| format!("language_model.{name}"))
}

#[test]
fn an_adapter_of_a_multimodal_model_has_the_names_of_that_model() -> Result<()> {
    let copy = multimodal_gemma3();
    let mut model = copy.load()?;
    model.add_lora(Lora::builder(2), &["q_proj"], 0)?;
    perturb_parameters(&model.parameters().into_iter().filter(|each| !each.is_frozen()).collect::<Vec<_>>(), 0.3);
    model.save_lora(copy.path("lora"))?;
    let tensors = read_tensors(&copy.path("lora/adapter_model.safetensors"));
    assert!(tensors.contains_key("base_model.model.model.language_model.layers.0.self_attn.q_proj.lora_A.weight"));
    let mut reloaded = copy.load()?;
    reloaded.load_lora(copy.path("lora"))?;
    assert_identical(&[output(&reloaded)], &[output(&model)]);
    Ok(())
}

#[test]
fn an_exported_config_names_nothing_that_the_folder_lacks() -> Result<()> {
    let copy = FixtureCopy::of("deepseek_v3").set_config("auto_map", json!({ "AutoConfig": "custom.Config" }));
    let copy = copy.set_config("num_nextn_predict_layers", json!(1));
    copy.load()?.export(copy.path("export"))?;
    let config: Value = serde_json::from_slice(&fs::read(copy.path("export/config.json")).unwrap()).unwrap();
    assert_eq!((config.get("auto_map"), &config["num_nextn_predict_layers"]), (None, &json!(0)));
    Ok(())
}

#[test]
fn configs_and_checkpoints_as_the_hub_has_them_load_alike() {
    let gemma3_keys = json!({
        "rope_theta": 300, "rope_local_base_freq": 20, "sliding_window_pattern": 2,
        "rope_scaling": { "rope_type": "linear", "factor": 2.0 },
    });
    let phi3_keys = json!({
        "rope_theta": 10000.0, "partial_rotary_factor": 0.5,
        "rope_scaling": { "type": "su", "short_factor": [1.5, 2.0], "long_factor": [3.0, 5.0] },
    });
    let masked_lm = with_old_keys("modernbert", json!({ "global_rope_theta": 300, "local_rope_theta": 20 }));
    let masked_lm = with_renamed_tensors(masked_lm, |name| format!("model.{name}"));

    for (name, copy) in [
        ("gemma", FixtureCopy::of("gemma").set_config("hidden_act", json!("gelu"))),
        ("gemma2", with_old_keys("gemma2", json!({ "rope_theta": 10000.0 }))),
        ("gemma3_text", with_old_keys("gemma3_text", gemma3_keys)),
        ("gemma3_text", with_extra_tensor(multimodal_gemma3(), "vision_tower.vision_model.post_layernorm.bias")),
        ("phi3", with_old_keys("phi3", phi3_keys)),
        ("qwen2_moe", with_old_keys("qwen2_moe", json!({}))),
        ("gpt_oss", FixtureCopy::of("gpt_oss").set_config("layer_types", Value::Null)),
        ("modernbert", with_extra_tensor(masked_lm, "decoder.bias")),
        ("opt", with_renamed_tensors(FixtureCopy::of("opt"), |name| name.replace("model.decoder", "decoder"))),
        // The layer after the last predicts a second token in training.
        ("deepseek_v3", with_extra_tensor(FixtureCopy::of("deepseek_v3"), "model.layers.2.eh_proj.weight")),
    ] {
        assert_matches(&output(&copy.load().unwrap()), &expected(name, "output"), name);
    }
}

#[test]
fn modernberts_dropouts_act_in_training_alone() -> Result<()> {
    for key in ["mlp_dropout", "attention_dropout"] {
        let model = FixtureCopy::of("modernbert").set_config(key, json!(0.3)).load()?;
        let exact = expected("modernbert", "output");
        assert_matches(&output(&model), &exact, key);
        let (dropped, _) = Autocast::new(&cpu(), None)?.step(&model, |cx| model.forward(cx, &tokens(&model)))?;
        assert!(distance(&dropped, &exact) > 0.05 * l2_norm(&exact), "{key}");
    }
    Ok(())
}

#[test]
fn what_cannot_be_followed_is_refused_by_name() {
    let load_with = |name, key, value| FixtureCopy::of(name).set_config(key, value).load();
    assert_refused(load_with("gemma2", "model_type", json!("falcon")), &["falcon", "--family", "ModelOptions::blocks"]);
    assert_refused(load_with("gemma2", "model_type", json!("gemma3")), &["text_config"]);
    assert_refused(load_with("gemma2", "final_logit_softcapping", json!(0)), &["logit_soft_cap is 0"]);
    assert_refused(load_with("gemma3_text", "sliding_window_pattern", json!(0)), &["full_attention_period is 0"]);
    assert_refused(load_with("gemma3_text", "use_bidirectional_attention", json!(true)), &["bidirectional"]);
    let scaled_window = json!({ "sliding_attention": { "rope_type": "default", "factor": 2 } });
    assert_refused(load_with("gemma3_text", "rope_parameters", scaled_window), &["sliding_attention.factor"]);
    assert_refused(load_with("gptj", "rotary_dim", json!(10)), &["10 channels", "has 8"]);
    assert_refused(load_with("qwen3_moe", "decoder_sparse_step", json!(0)), &["expert_layer_period is 0"]);
    assert_refused(load_with("deepseek_v3", "scoring_func", json!("softmax")), &["scoring_func"]);
    assert_refused(load_with("deepseek_v3", "num_key_value_heads", json!(2)), &["latent attention", "kv_heads"]);
    assert_refused(load_with("gpt_oss", "num_local_experts", json!(2)), &["router.weight"]);
    assert_refused(load_with("gpt_oss", "intermediate_size", json!(5)), &["gate_up_proj", "[3, 16, 10]"]);
    let without_rope = FixtureCopy::of("gpt_oss").set_config("rope_parameters", Value::Null);
    assert_refused(without_rope.load(), &["rope_scaling.rope_type"]);

    let gemma2 = load("gemma2", &cpu());
    assert_refused(gemma2.architecture().layer(0), &["Architecture::block"]);
    assert_eq!((gemma2.layers().len(), gemma2.blocks().len()), (0, 2));
}

#[test]
fn a_norm_across_heads_works_where_ranks_replicate_a_head() -> Result<()> {
    on_ranks(4, SequenceParallel, |device, parallel| {
        assert_family_matches("olmo2", device, &ModelOptions::default().parallel(parallel.clone()))
    })?;
    Ok(())
}
