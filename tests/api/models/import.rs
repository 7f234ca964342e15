//! Each family computes what `transformers` does.

use ottava::fp8::Role;
use ottava::train::Timings;
use serde_json::json;

use super::*;

#[test]
fn every_family_matches_transformers_on_one_rank_and_on_three() {
    on_every_layout(|device, options| {
        for name in DECODERS.into_iter().chain(ENCODERS).chain(STORED_IN_FP8) {
            assert_matches(&output(&Model::load(fixture(name), device, &options)?), &expected(name, "output"), name);
        }
        Ok(())
    });
}

#[test]
fn gradients_reach_the_embedding_as_in_transformers() {
    on_every_layout(|device, options| {
        for name in DECODERS.into_iter().chain(ENCODERS) {
            let model = Model::load(fixture(name), device, &options)?;
            Autocast::new(device, None)?.step(&model, |cx| {
                let (output, saved) = model.forward(&cx.evaluating(), &tokens(&model))?;
                model.backward(cx, saved, &output)
            })?;
            assert_all_close(&gradients(&model)[..1], &[expected(name, "embedding_gradient")], 2e-5, name);
        }
        Ok(())
    });
}

#[test]
fn the_loss_is_the_mean_over_all_but_each_sequences_first_token() {
    let model = load("qwen3", &cpu());
    let logits = values(&expected("qwen3", "output"));
    let tokens = tokens(&model);
    let rows = logits.chunks(VOCABULARY as usize).collect::<Vec<_>>();
    let loss = |row: usize| {
        rows[row].iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln()
            - f64::from(rows[row][tokens.ids()[row + 1] as usize])
    };
    let mean = (0..18).chain(19..23).map(loss).sum::<f64>() / 22.0;
    let evaluated = model.loss(&Context::inference(&cpu(), None).unwrap(), &tokens).unwrap();
    let learnt = Autocast::new(&cpu(), None).unwrap().step(&model, |cx| model.learn(cx, &tokens)).unwrap();
    assert!([evaluated, learnt].iter().all(|found| found.tokens == 22 && (found.mean() - mean).abs() < 1e-5));
}

#[test]
fn old_spellings_and_layouts_load_alike() {
    let with_old_rope_keys = |name: &str, old: Value| {
        FixtureCopy::of(name).edit_json("config.json", |config| {
            config.as_object_mut().unwrap().remove("rope_parameters").unwrap();
            config.as_object_mut().unwrap().extend(old.as_object().unwrap().clone());
        })
    };
    let renamed = |name: &str, rename: fn(String) -> String| {
        FixtureCopy::of(name).edit_weights(|tensors| {
            *tensors = std::mem::take(tensors).into_iter().map(|(name, tensor)| (rename(name), tensor)).collect()
        })
    };
    let with_mask = |tensors: &mut StoredTensors| {
        drop(
            tensors
                .insert("h.0.attn.bias".to_owned(), RawTensor { dtype: Dtype::BOOL, shape: vec![1], bytes: vec![1] }),
        )
    };
    let with_head = |tensors: &mut StoredTensors| {
        drop(tensors.insert("lm_head.weight".to_owned(), tensors["model.embed_tokens.weight"].clone()))
    };
    let in_utf16 = FixtureCopy::of("mistral");
    let text = format!("\u{feff}{}", fs::read_to_string(in_utf16.path("config.json")).unwrap().replace('\n', "\r\n"));
    fs::write(in_utf16.path("config.json"), text.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>())
        .unwrap();
    for (name, copy) in [
        (
            "llama_tied",
            with_old_rope_keys(
                "llama_tied",
                json!({ "rope_theta": 500, "rope_scaling": { "type": "linear", "factor": 3.0 } }),
            ),
        ),
        (
            "gpt_neox_sequential",
            with_old_rope_keys(
                "gpt_neox_sequential",
                json!({ "rotary_pct": 1, "rotary_emb_base": 50, "rope_scaling": null }),
            ),
        ),
        ("qwen2", FixtureCopy::of("qwen2").set_config("layer_types", Value::Null)),
        ("gpt2", renamed("gpt2", |name| name.replace("transformer.", "")).edit_weights(with_mask)),
        (
            "bert",
            renamed("bert", |name| {
                format!("bert.{}", name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"))
            }),
        ),
        ("llama_tied", renamed("llama_tied", |name| name.replace("model.embed_tokens", "lm_head"))),
        ("llama_tied", FixtureCopy::of("llama_tied").edit_weights(with_head)),
        ("qwen3", FixtureCopy::of("qwen3").set_config("tie_word_embeddings", json!(true))),
        ("mistral", in_utf16),
    ] {
        assert_matches(&output(&copy.load().unwrap()), &expected(name, "output"), name);
    }
}

#[test]
fn whole_floats_nulls_and_infinities_read_as_python_means_them() {
    let copy = FixtureCopy::of("fp8_blocks")
        .edit_json("generation_config.json", |config| config["eos_token_id"] = json!([2.0]));
    let copy = copy.edit_json("config.json", |config| {
        let mut settings = config["quantization_config"].take();
        settings["weight_block_size"][0] = json!(settings["weight_block_size"][0].as_f64());
        config["compression_config"] = settings;
        config["hidden_size"] = json!(24.0);
        for key in ["attention_dropout", "mlp_bias", "rope_theta"] {
            config[key] = Value::Null;
        }
    });
    let text = fs::read_to_string(copy.path("config.json")).unwrap();
    let unused = r#"{ "note": "a \"NaN\" in C:\\", "limits": [NaN, -Infinity, Infinity],"#;
    fs::write(copy.path("config.json"), text.replacen('{', unused, 1)).unwrap();
    let model = copy.load().unwrap();
    let plain = load("fp8_blocks", &cpu());
    assert_eq!(model.architecture(), plain.architecture());
    assert_eq!(model.stop_tokens(), &[2][..]);
    assert_identical(&[output(&model)], &[output(&plain)]);

    let text = r#"{ "model_type": "gpt2", "n_positions": 1e3, "n_head": null, "scale_attn_weights": null }"#;
    let read = Family::of_config(text).unwrap().read_config(text).unwrap();
    assert_eq!(read.max_positions, 1000);
    assert_eq!(read.heads, 12);
    assert!(!read.scales_scores);
}

#[test]
fn a_user_can_describe_another_family() {
    let family = r#"{ "extends": "qwen3", "model_type": "mine", "classes": ["Mine"], "modules": { "norm": "last" },
        "options": { "epsilon": { "keys": ["tiny"] } } }"#;
    let copy = FixtureCopy::of("qwen3")
        .set_config("model_type", json!("mine"))
        .set_config("architectures", json!(["Mine"]))
        .set_config("tiny", json!(0.01))
        .set_config("rms_norm_eps", json!(5))
        .edit_weights(|tensors| {
            let norm = tensors.remove("model.norm.weight").unwrap();
            tensors.insert("last.weight".to_owned(), norm);
        });
    let model = Model::load(copy.path(""), &cpu(), &ModelOptions::default().family(Family::from_json(family).unwrap()));
    assert_matches(&output(&model.unwrap()), &expected("qwen3", "output"), "mine");
    assert_refused(Family::from_json(&family.replace("epsilon", "delta")), &["no option is called \"delta\""]);
}

#[test]
fn compressed_weights_head_included_stay_near_and_load_as_they_compress() {
    on_every_layout(|device, options| {
        for (name, format, tolerance) in [
            ("gpt2", Compression::int8(), 0.02),
            ("llama", Compression::fp8(), 0.15),
            ("qwen2", Compression::int4().group(4), 0.15),
        ] {
            let loaded = Model::load(fixture(name), device, &options.clone().weights(format))?;
            let later = Model::load(fixture(name), device, &options)?;
            let matrices: Vec<_> = later
                .parameters()
                .into_iter()
                .filter(|parameter| parameter.shape().len() == 2 && parameter.path() != "positions.weight")
                .collect();
            let format_of = |parameter: &Parameter| {
                format.centered(format == Compression::fp8() && !parameter.path().starts_with("layers"))
            };
            for matrix in &matrices {
                matrix.compress(format_of(matrix))?;
            }
            assert_eq!(
                loaded
                    .parameters()
                    .iter()
                    .filter(|parameter| parameter.compression() == Some(format_of(parameter)))
                    .count(),
                matrices.len()
            );
            assert_identical(&[output(&loaded)], &[output(&later)]);
            assert_close(&output(&loaded), &expected(name, "output"), tolerance);
        }
        Ok(())
    });
}

#[test]
fn r21_fp8_state_is_fresh_unless_the_checkpoint_has_static_scales() {
    let amaxes = |model: &Model| {
        Linear::all_in(model).iter().map(|linear| linear.scaling(Role::Input).amax().unwrap()).collect::<Vec<_>>()
    };
    let plain = load("fp8_tensors", &cpu());
    assert!(amaxes(&plain) == [None; 9]);
    assert!(plain.stored_recipe().is_none());
    assert!(Linear::all_in(&plain)[..8].iter().all(|linear| linear.weight().compression().is_some()));
    assert_close(
        &plain.forward(&Context::inference(&cpu(), delayed()).unwrap(), &tokens(&plain)).unwrap().0,
        &output(&plain),
        0.2,
    );

    let scale = |name: &str, value: f32| {
        (
            format!("model.layers.0.self_attn.{name}.input_scale"),
            RawTensor { dtype: Dtype::F32, shape: vec![], bytes: value.to_le_bytes().to_vec() },
        )
    };
    let copy = FixtureCopy::of("fp8_tensors")
        .set_config("quantization_config", json!({ "quant_method": "fp8", "activation_scheme": "static" }));
    let model = copy
        .edit_weights(|tensors| tensors.extend([scale("q_proj", 0.25), scale("v_proj", 0.5), scale("o_proj", 2.0)]))
        .load()
        .unwrap();
    assert_eq!(&amaxes(&model)[..3], &[Some(224.0), Some(896.0), None][..]);
    assert_eq!(model.stored_recipe(), Some(Recipe::delayed(Format::E4M3)));
}

#[test]
fn scales_for_an_fp8_cache_are_passed_over_and_fbgemms_rows_are_read() {
    let scalar = RawTensor { dtype: Dtype::F32, shape: vec![], bytes: 0.5f32.to_le_bytes().to_vec() };
    let with_scales = |copy: FixtureCopy, names: &[&str]| {
        let scales = names.iter().map(|name| (format!("model.layers.1.self_attn.{name}"), scalar.clone()));
        copy.edit_weights(|tensors| tensors.extend(scales))
    };
    let with_cache_scheme = FixtureCopy::of("fp8_channels").edit_json("config.json", |config| {
        config["quantization_config"]["kv_cache_scheme"] = json!({ "num_bits": 8, "type": "float" })
    });
    let fbgemm =
        FixtureCopy::of("fp8_channels").set_config("quantization_config", json!({ "quant_method": "fbgemm_fp8" }));
    for copy in [
        with_scales(with_cache_scheme, &["k_scale", "v_scale", "kv_scale", "k_proj.output_scale"]),
        with_scales(fbgemm, &["q_proj.input_scale_ub"]),
    ] {
        assert_matches(&output(&copy.load().unwrap()), &expected("fp8_channels", "output"), "fp8_channels");
    }
    assert_refused(with_scales(FixtureCopy::of("fp8_channels"), &["logit_scale"]).load(), &["logit_scale"]);
}

#[test]
fn a_timed_context_lists_each_module_once() {
    let model = load("gpt2", &cpu());
    let timings = Timings::default();
    model.forward(&Context::inference(&cpu(), None).unwrap().timed(&timings), &tokens(&model)).unwrap();
    let names: Vec<_> = timings.take().into_iter().map(|(name, _)| name).collect();
    for name in ["TransformerLayer layers.1", "Linear layers.0.layernorm_mlp.fc2", "Linear head", "Embedding positions"]
    {
        assert_eq!(names.iter().filter(|listed| *listed == name).count(), 1, "{name} in {names:?}");
    }
    assert!(timings.take().is_empty());
}

#[test]
fn mixtral_chooses_the_experts_that_transformers_does() {
    let device = cpu();
    let model = load("mixtral", &cpu());
    let cx =
        Context::inference(&device, None).unwrap().with_batch(Batch::packed(&indices(&device, &[3], &[0, 19, 24])));
    let ids: Vec<_> = tokens(&model).ids().iter().map(|&id| id as i32).collect();
    let mut hidden = ops::gather_rows(&model.parameters()[0].value().unwrap(), &indices(&device, &[24], &ids)).unwrap();
    let mut chosen = Vec::new();
    for layer in model.layers() {
        let (outputs, _) = layer.forward_with(&cx, &hidden, &AttentionInputs::default()).unwrap();
        chosen
            .extend(outputs.routing.unwrap().experts.to_vec::<i32>().unwrap().into_iter().map(|expert| expert as f32));
        hidden = outputs.output;
    }
    assert_eq!(chosen, values(&expected("mixtral", "experts")));
}

#[test]
fn learning_adds_the_gradient_of_the_balancing_loss() {
    let [without, once, twice] = [0.0, 0.5, 1.0].map(|weight| {
        let model = FixtureCopy::of("mixtral").set_config("router_aux_loss_coef", json!(weight)).load().unwrap();
        Autocast::new(&cpu(), None).unwrap().step(&model, |cx| model.learn(cx, &tokens(&model))).unwrap();
        gradients(&Linear::find(&model, "layers.0.layernorm_mlp.router").unwrap()).remove(0)
    });
    assert!(distance(&without, &once) > 0.1 * l2_norm(&without));
    assert_close(&ops::add(&without, &twice).unwrap(), &scaled(&once, 2.0), 1e-5);
}

#[test]
fn compressed_experts_compute_with_their_own_values_on_any_number_of_ranks() {
    on_every_layout(|device, options| {
        for format in [Compression::fp8(), Compression::int4(), Compression::q4()] {
            let model = Model::load(fixture("mixtral"), device, &options.clone().weights(format))?;
            let is_compressed = |name: &str| {
                model
                    .parameters()
                    .iter()
                    .any(|parameter| parameter.path().ends_with(name) && parameter.compression().is_some())
            };
            assert!(is_compressed("fc2_weight4"));
            assert!(!is_compressed("router.weight"));
            let from_codes = output(&model);
            for parameter in model.parameters() {
                parameter.decompress()?;
            }
            assert_close(&from_codes, &output(&model), 1e-5);
        }
        Ok(())
    });
}
