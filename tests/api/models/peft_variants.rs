//! Adapters that go beyond LoRA on the layers' linears, against PEFT's results from `make_variants.py`.

use serde_json::json;

use super::*;

const WEIGHTS: &str = "adapter_model.safetensors";
const CONFIG: &str = "adapter_config.json";
/// Each name starts with that of its model.
pub const ADAPTER_VARIANTS: [&str; 11] = [
    "llama-patterns",
    "llama-tokens",
    "llama_tied-ends",
    "llama_tied-saved_head",
    "llama_tied-saved_tied",
    "llama_tied-biases",
    "gpt2-tables",
    "gpt_neox-head",
    "mixtral-router",
    "llama_tied-head_tokens",
    "gpt2-saved_biases",
];

fn load_adapted(name: &str, device: &Device, options: &ModelOptions) -> Result<Model> {
    let mut model = Model::load(fixture(name.split_once('-').unwrap().0), device, options)?;
    model.load_lora(fixture(&format!("variants/{name}")))?;
    Ok(model)
}

fn trainable_paths(model: &Model) -> Vec<String> {
    let parameters = model.parameters().into_iter().filter(|parameter| !parameter.is_frozen());
    parameters.map(|parameter| parameter.path().to_owned()).collect()
}

#[test]
fn each_matches_peft_when_loaded_saved_again_merged_and_exported() {
    for ranks in [1, 3] {
        let root = tempfile::tempdir().unwrap();
        on_ranks(ranks, Parallelism::SequenceParallel, |device, parallel| {
            let options = ModelOptions::default().parallel(parallel.clone()).vocabulary_parallel(true);
            for name in ADAPTER_VARIANTS {
                let expected = expected(&format!("variants/{name}"), "output");
                let model = load_adapted(name, device, &options)?;
                assert_matches(&output(&model), &expected, name);

                let saved = root.path().join(name);
                model.save_lora(&saved)?;
                let mut reloaded = Model::load(fixture(name.split_once('-').unwrap().0), device, &options)?;
                reloaded.load_lora(&saved)?;
                assert_eq!(trainable_paths(&reloaded), trainable_paths(&model), "{name}");

                let exported = root.path().join(format!("{name}-merged"));
                reloaded.untie_and_merge_lora()?;
                reloaded.export(&exported)?;
                assert_matches(&output(&Model::load(&exported, device, &options)?), &expected, name);
            }
            Ok(())
        })
        .unwrap();
    }
}

#[test]
fn what_peft_trains_along_is_not_frozen_and_is_saved_under_pefts_names() -> Result<()> {
    for (name, expected) in [
        ("llama_tied-saved_head", &["norm.weight", "head.weight"][..]),
        ("llama_tied-saved_tied", &["embedding.weight"]),
        ("llama_tied-ends", &[]),
        ("gpt_neox-head", &[]),
        ("llama-tokens", &[]),
        ("llama_tied-head_tokens", &[]),
        ("gpt2-tables", &["layers.1.layernorm_mlp.fc1_weight", "layers.1.layernorm_mlp.fc1_bias"]),
    ] {
        let model = load_adapted(name, &cpu(), &ModelOptions::default())?;
        let trained: Vec<_> = trainable_paths(&model).into_iter().filter(|path| !path.contains("lora")).collect();
        assert_eq!(trained, expected);
        let folder = tempfile::tempdir().unwrap();
        model.save_lora(&folder)?;
        let original = read_tensors(&fixture(&format!("variants/{name}/{WEIGHTS}")));
        assert!(read_tensors(&folder.path().join(WEIGHTS)) == original, "{name}");
    }
    Ok(())
}

#[test]
fn adapters_on_the_ends_work_over_compressed_weights() -> Result<()> {
    for name in ["llama_tied-ends", "llama_tied-saved_head", "llama-tokens"] {
        let model = load_adapted(name, &cpu(), &ModelOptions::default().weights(Compression::int8()))?;
        assert_close(&output(&model), &expected(&format!("variants/{name}"), "output"), 0.05);
    }
    Ok(())
}

#[test]
fn a_saved_segment_of_an_fp8_weight_is_exact_and_leaves_the_others_alone() -> Result<()> {
    let qkv = |model: &Model| weights(&Linear::find(model, "layers.0.self_attention.layernorm_qkv").unwrap()).remove(0);
    let saved_key = "base_model.model.model.layers.0.self_attn.k_proj.weight";
    let adapter = FixtureCopy::of("variants/llama_tied-saved_head");
    let mut model = load("fp8_tensors", &cpu());
    let mut expected = values(&qkv(&model));
    let key_bytes = &read_tensors(&adapter.path(WEIGHTS))[saved_key].bytes;
    expected[48 * 24..72 * 24].copy_from_slice(&values(&Tensor::from_bytes(&cpu(), &[24, 24], DType::F32, key_bytes)?));

    let without_bias = adapter.edit_tensors(WEIGHTS, |tensors| tensors.retain(|name, _| !name.ends_with("bias")));
    model.load_lora(without_bias.path(""))?;
    assert_eq!(values(&qkv(&model)), expected);
    Ok(())
}

#[test]
fn an_embeddings_adapter_has_the_gradients_of_the_table_that_it_adds_to() {
    on_every_layout(|device, options| {
        let options = options.vocabulary_parallel(true);
        let mut model = Model::load(fixture("qwen3"), device, &options)?;
        model.add_lora(Lora::builder(2).alpha(6.0), &["embed_tokens"], 0)?;
        assert_matches(&output(&model), &expected("qwen3", "output"), "A starts at zero");
        model.parameters()[1].load(&scaled(&random(device, &[61, 2], 0), 0.1))?;
        // The padding token would add to B's gradient, and not to the table's.
        let tokens = Tokens::new([[9, 30, 60, 9, 5]]);
        let learn = |model: &Model| Autocast::new(device, None)?.step(model, |cx| model.learn(cx, &tokens));
        learn(&model)?;
        let matrices = &model.parameters()[1..3];
        let [a, b] = weights(&matrices).try_into().unwrap();
        let found = gradients(&matrices);

        model.merge_lora()?;
        model.set_frozen(false);
        learn(&model)?;
        let (grad_a, grad_b) = ops::matmul_backward(&a, &b, scaled(&gradients(&model)[0], 3.0))?;
        assert_all_close(&found, &[grad_a, grad_b], 2e-5, "A and B");
        Ok(())
    });
}

#[test]
fn a_module_that_the_config_leaves_out_gets_no_adapter_and_a_remark_changes_nothing() -> Result<()> {
    let edited = |key: &str, value: Value| -> Result<Model> {
        let mut model = load("llama", &cpu());
        model.load_lora(FixtureCopy::of("llama/lora").edit_json(CONFIG, |config| config[key] = value).path(""))?;
        Ok(model)
    };
    assert_eq!(trainable_paths(&edited("layers_to_transform", json!(0))?).len(), 8);
    assert_eq!(trainable_paths(&edited("exclude_modules", json!(".*self_attn.*"))?).len(), 8);
    assert_eq!(trainable_paths(&edited("target_modules", json!("^(?!.*vision).*_proj"))?).len(), 16);
    let with_embedding = json!(["q_proj", "v_proj", "up_proj", "down_proj", "embed_tokens"]);
    for targets in [json!("ALL-LINEAR"), json!(["all-linear"]), json!(".*_proj"), with_embedding] {
        assert_eq!(trainable_paths(&edited("target_modules", targets)?).len(), 16);
    }
    assert_matches(&output(&edited("trained_by", json!("a script"))?), &expected("llama/lora", "output"), "remark");
    Ok(())
}

#[test]
fn a_failed_load_undoes_the_untying_and_the_replaced_tensors() {
    let mut model = load("llama_tied", &cpu());
    model.add_lora(Lora::builder(2), &["layers.1.self_attn.o_proj"], 0).unwrap();
    let before = weights(&model);
    let head = "base_model.model.lm_head.weight";
    let edited = |change: fn(&mut RawTensor)| {
        FixtureCopy::of("variants/llama_tied-saved_head")
            .edit_tensors(WEIGHTS, |tensors| change(tensors.get_mut(head).unwrap()))
    };
    let with_added_token = |tensor: &mut RawTensor| {
        tensor.shape[0] += 1;
        tensor.bytes.extend([0; 4 * 24]);
    };
    for (copy, words) in [
        (edited(|_| ()), "already has an adapter"),
        (edited(with_added_token), "62 rows and the model 61; if tokens were added"),
        (edited(|tensor| tensor.dtype = Dtype::I32), "int32"),
    ] {
        assert_refused(model.load_lora(copy.path("")), &[words]);
        assert!(model.architecture().tied_head);
        assert_identical(&weights(&model), &before);
    }

    let past_the_end = FixtureCopy::of("variants/llama-tokens")
        .edit_json(CONFIG, |config| config["trainable_token_indices"] = json!([61, 3]));
    assert_refused(load("llama", &cpu()).load_lora(past_the_end.path("")), &["token 61", "0..61"]);
}
