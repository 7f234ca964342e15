//! LoRA in PEFT's format.

use serde_json::json;

use super::*;

const WEIGHTS: &str = "adapter_model.safetensors";

#[test]
fn pefts_adapters_load_save_and_merge() {
    let root = tempfile::tempdir().unwrap();
    on_every_layout(|device, options| {
        for name in ["gpt2", "gpt_neox", "llama", "bert"] {
            let peft_adapter = format!("{name}/lora");
            let load = || Model::load(fixture(name), device, &options);
            let mut model = load()?;
            let mut reloaded = load()?;
            // All ranks of one layout must name the same folder, and other layouts another.
            let layout = format!("{options:?}");
            let saved_adapter =
                root.path().join(format!("{name}-{}-{}", layout.contains("of 3"), layout.contains("sequence: true")));
            model.load_lora(fixture(&peft_adapter))?;
            assert_matches(&output(&model), &expected(&peft_adapter, "output"), name);
            model.save_lora(&saved_adapter)?;
            assert!(
                read_tensors(&saved_adapter.join(WEIGHTS)) == read_tensors(&fixture(&peft_adapter).join(WEIGHTS)),
                "{name}"
            );
            reloaded.load_lora(&saved_adapter)?;
            reloaded.merge_lora()?;
            assert_matches(&output(&reloaded), &expected(&peft_adapter, "output"), name);
            assert_eq!(reloaded.parameters().len(), load()?.parameters().len());
        }
        Ok(())
    });
}

#[test]
fn routers_are_adapted_only_by_name_and_listed_as_peft_finds_them() -> Result<()> {
    let one_router = "model.layers.1.block_sparse_moe.gate";
    for (target, expected) in [("all-linear", &[][..]), ("gate", &["gate"]), (one_router, &[one_router])] {
        let root = tempfile::tempdir().unwrap();
        let load = || Model::load(fixture("mixtral"), &cpu(), &ModelOptions::default());
        let mut model = load()?;
        let mut reloaded = load()?;
        model.add_lora(Lora::builder(2), &[target], 0)?;
        model.save_lora(root.path())?;
        let config: serde_json::Value =
            serde_json::from_slice(&std::fs::read(root.path().join("adapter_config.json")).unwrap()).unwrap();
        let listed = config["target_modules"].as_array().unwrap().iter().map(|name| name.as_str().unwrap());
        assert_eq!(listed.filter(|name| name.ends_with("gate")).collect::<Vec<_>>(), expected);
        reloaded.load_lora(root.path())?;
        assert_eq!(reloaded.parameters().len(), model.parameters().len());
    }
    Ok(())
}

#[test]
fn a_lora_learns_over_weights_that_exist_only_in_fp8() {
    let device = cpu();
    let mut model =
        Model::load(fixture("llama_tied"), &device, &ModelOptions::default().weights(Compression::fp8())).unwrap();
    let base = model.parameters();
    let before = weights(&model);
    let untouched = output(&model);
    model.add_lora(Lora::builder(4), &["all-linear"], 0).unwrap();
    assert_close(&output(&model), &untouched, 1e-6);
    assert_eq!(model.parameters().iter().filter(|parameter| !parameter.is_frozen()).count(), 2 * 7 * 2);
    let autocast = Autocast::new(&device, delayed()).unwrap();
    let mut optimizer = AdamW::new([ParameterGroup::new(&model)]).unwrap();
    let step = |_| {
        let loss = autocast.step(&model, |cx| model.learn(cx, &tokens(&model))).unwrap();
        optimizer.step(0.02).unwrap();
        loss.mean()
    };
    let losses: Vec<_> = (0..40).map(step).collect();
    assert!(losses[39] < 0.4 * losses[0], "{losses:?}");
    assert_identical(&weights(&base), &before);
}

#[test]
fn an_adapter_that_does_not_fit_is_refused_and_changes_nothing() {
    let mut model = load("llama", &cpu());
    let with_setting = |key: &str, value: Value| {
        FixtureCopy::of("llama/lora").edit_json("adapter_config.json", |config| config[key] = value)
    };
    let last = "base_model.model.model.layers.1.mlp.down_proj.lora_B.weight";
    for (copy, words) in [
        (with_setting("use_dora", json!(true)), "use_dora"),
        (with_setting("bias", json!("all")), "bias"),
        (with_setting("modules_to_save", json!(["lm_head"])), "modules_to_save"),
        (with_setting("init_lora_weights", json!("pissa")), "pissa"),
        (with_setting("peft_type", json!("IA3")), "IA3"),
        (with_setting("alpha_pattern", json!({ "(?<=q)_proj": 1 })), "(?<=q)_proj"),
        (with_setting("alpha_pattern", json!([1])), "alpha_pattern = [1]"),
        (with_setting("use_rslora", json!(1)), "use true or false"),
        (with_setting("r", json!(2.5)), "r = 2.5 is no rank"),
        (with_setting("r", json!(1u64 << 40)), "q_proj.lora_A.weight: it has shape [2, 24]"),
        (FixtureCopy::of("llama/lora").edit_tensors(WEIGHTS, |tensors| drop(tensors.remove(last))), last),
        (FixtureCopy::of("gpt2/lora"), "c_attn"),
    ] {
        assert_refused(model.load_lora(copy.path("")), &[words]);
    }
    assert_refused(model.add_lora(Lora::builder(2), &["q_proj", "_proj"], 0), &["\"_proj\""]);
    assert!(model.parameters().iter().all(|parameter| !parameter.is_frozen() && !parameter.path().contains("lora")));
    model.add_lora(Lora::builder(2), &["layers.1.mlp.down_proj"], 0).unwrap();
    assert_refused(model.load_lora(fixture("llama/lora")), &["already has an adapter"]);
    assert_matches(&output(&model), &expected("llama", "output"), "llama");

    load("llama", &cpu()).load_lora(with_setting("bias", Value::Null).path("")).unwrap();

    let mut tied = load("gpt2", &cpu());
    tied.add_lora(Lora::builder(2), &["lm_head"], 0).unwrap();
    assert_refused(tied.merge_lora(), &["tied"]);
}
