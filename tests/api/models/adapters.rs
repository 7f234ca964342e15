//! LoRA in PEFT's format.

use serde_json::json;

use super::*;

const WEIGHTS: &str = "adapter_model.safetensors";

#[test]
fn pefts_adapters_load_save_and_merge() {
    let root = tempfile::tempdir().unwrap();
    on_every_layout(|device, options| {
        for name in ["gpt2", "gpt_neox", "llama", "bert"] {
            let theirs = format!("{name}/lora");
            let load = || Model::load(fixture(name), device, &options);
            let mut model = load()?;
            let mut again = load()?;
            // Each layout has options of its own, which all its ranks print alike but for the rank.
            let layout = format!("{options:?}");
            let ours =
                root.path().join(format!("{name}-{}-{}", layout.contains("of 3"), layout.contains("sequence: true")));
            model.load_lora(fixture(&theirs))?;
            assert_matches(&output(&model), &expected(&theirs, "output"), name);
            model.save_lora(&ours)?;
            assert!(read(&ours.join(WEIGHTS)) == read(&fixture(&theirs).join(WEIGHTS)), "{name}");
            again.load_lora(&ours)?;
            again.merge_lora()?;
            assert_matches(&output(&again), &expected(&theirs, "output"), name);
            assert_eq!(again.parameters().len(), load()?.parameters().len());
        }
        Ok(())
    });
}

#[test]
fn routers_are_adapted_only_by_name_and_listed_as_peft_finds_them() -> Result<()> {
    let one = "model.layers.1.block_sparse_moe.gate";
    for (target, expected) in [("all-linear", &[][..]), ("gate", &["gate"]), (one, &[one])] {
        let root = tempfile::tempdir().unwrap();
        let load = || Model::load(fixture("mixtral"), &cpu(), &ModelOptions::default());
        let mut model = load()?;
        let mut again = load()?;
        model.add_lora(Lora::builder(2), &[target], 0)?;
        model.save_lora(root.path())?;
        let config: serde_json::Value =
            serde_json::from_slice(&std::fs::read(root.path().join("adapter_config.json")).unwrap()).unwrap();
        let listed = config["target_modules"].as_array().unwrap().iter().map(|name| name.as_str().unwrap());
        assert_eq!(listed.filter(|name| name.ends_with("gate")).collect::<Vec<_>>(), expected);
        again.load_lora(root.path())?;
        assert_eq!(again.parameters().len(), model.parameters().len());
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
    assert_eq!(model.parameters().iter().filter(|each| !each.is_frozen()).count(), 2 * 7 * 2);
    let autocast = Autocast::new(&device, delayed()).unwrap();
    let mut optimizer = AdamW::new([ParameterGroup::new(&model)]).unwrap();
    let step = |_| {
        let loss = autocast.step(&model, |cx| model.learn(cx, &tokens(&model))).unwrap();
        optimizer.step(0.02).map(|_| loss.mean()).unwrap()
    };
    let losses: Vec<_> = (0..40).map(step).collect();
    assert!(losses[39] < 0.4 * losses[0], "{losses:?}");
    assert_identical(&weights(&base), &before);
}

#[test]
fn an_adapter_that_does_not_fit_is_refused_and_changes_nothing() {
    let mut model = load("llama", &cpu());
    let with =
        |key: &str, value: Value| Copy::of("llama/lora").json("adapter_config.json", |config| config[key] = value);
    let last = "base_model.model.model.layers.1.mlp.down_proj.lora_B.weight";
    for (copy, words) in [
        (with("use_dora", json!(true)), "use_dora"),
        (with("bias", json!("all")), "bias"),
        (with("modules_to_save", json!(["lm_head"])), "modules_to_save"),
        (with("init_lora_weights", json!("pissa")), "pissa"),
        (with("peft_type", json!("IA3")), "IA3"),
        (with("alpha_pattern", json!({ "q.*": 1 })), "q.*"),
        (with("alpha_pattern", json!([1])), "alpha_pattern = [1]"),
        (with("use_rslora", json!(1)), "use true or false"),
        (with("r", json!(2.5)), "r = 2.5 is no rank"),
        (with("r", json!(1u64 << 40)), "q_proj.lora_A.weight: it has shape [2, 24]"),
        (Copy::of("llama/lora").tensors(WEIGHTS, |all| drop(all.remove(last))), last),
        (Copy::of("gpt2/lora"), "c_attn"),
    ] {
        assert_refused(model.load_lora(copy.path("")), &[words]);
    }
    assert_refused(model.add_lora(Lora::builder(2), &["q_proj", "_proj"], 0), &["\"_proj\""]);
    assert!(model.parameters().iter().all(|each| !each.is_frozen() && !each.path().contains("lora")));
    model.add_lora(Lora::builder(2), &["layers.1.mlp.down_proj"], 0).unwrap();
    assert_refused(model.load_lora(fixture("llama/lora")), &["already has an adapter"]);
    assert_matches(&output(&model), &expected("llama", "output"), "llama");

    load("llama", &cpu()).load_lora(with("bias", Value::Null).path("")).unwrap();

    let mut tied = load("gpt2", &cpu());
    tied.add_lora(Lora::builder(2), &["lm_head"], 0).unwrap();
    assert_refused(tied.merge_lora(), &["tied"]);
}
