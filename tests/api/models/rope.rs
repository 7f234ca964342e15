//! RoPE scalings, against what `tests/models/make_variants.py` computed with `transformers`.

use serde_json::{Map, json};

use super::*;

/// For each scaling, the keys of the config that differ from `qwen3`'s.
fn scalings() -> Map<String, Value> {
    serde_json::from_slice(&fs::read(fixture("variants/rope/settings.json")).unwrap()).unwrap()
}

pub(super) fn scaled_fixture(name: &str) -> FixtureCopy {
    let settings = scalings()[name].as_object().unwrap().clone();
    FixtureCopy::of("qwen3").edit_json("config.json", |config| config.as_object_mut().unwrap().extend(settings))
}

/// Compares the scaling `name` on a sequence past the original context, and on one within it.
pub fn assert_scaling_matches(name: &str, device: &Device, options: &ModelOptions) -> Result<()> {
    let model = Model::load(scaled_fixture(name).path(""), device, options)?;
    let key_norm = model.parameters().into_iter().find(|parameter| parameter.path().contains("k_norm")).unwrap();
    for (index, ids) in [ids(19), vec![9, 1, 30, 12, 5]].into_iter().enumerate() {
        model.clear_gradients();
        let logits = Autocast::new(device, None)?.step(&model, |cx| {
            let (logits, saved) = model.forward(cx, &Tokens::new([&ids]))?;
            model.backward(cx, saved, &logits)?;
            Ok(logits)
        })?;
        let expected = |what| expected("variants/rope", &format!("{name}.{index}.{what}"));
        let last_logits = ops::narrow(&logits, 0, ids.len() - 1..ids.len())?.reshape(&[VOCABULARY as usize])?;
        assert_matches(&last_logits, &expected("last_logits"), name);
        assert_all_close(&gradients(&key_norm), &[expected("gradient")], 2e-5, name);
    }
    Ok(())
}

#[test]
fn every_scaling_matches_transformers_within_and_past_the_original_context() {
    on_every_layout(|device, options| {
        scalings().keys().try_for_each(|name| assert_scaling_matches(name, device, &options))
    });
}

#[test]
fn every_scaling_survives_an_export() {
    for name in scalings().keys() {
        let model = scaled_fixture(name).load().unwrap();
        let folder = tempfile::tempdir().unwrap();
        model.export(&folder).unwrap();
        assert_eq!(
            Model::load(&folder, &cpu(), &ModelOptions::default()).unwrap().architecture(),
            model.architecture()
        );
    }
}

#[test]
fn generating_past_the_original_context_gives_the_tokens_of_whole_passes() -> Result<()> {
    let cx = Context::inference(&cpu(), None)?;
    for (name, max_tokens) in [("linear", 32), ("yarn", 64), ("longrope", 64)] {
        let model = scaled_fixture(name).load()?;
        assert_eq!(model.architecture().max_tokens(), max_tokens);
        let mut sequence = ids(12);
        for token in model.generate(&cx, &ids(12), Sampling::greedy())?.stop_tokens(&[]).take(20) {
            let logits = values(&model.forward(&cx, &Tokens::new([&sequence]))?.0);
            let last_logits = &logits[logits.len() - VOCABULARY as usize..];
            sequence.push(Sampler::new(Sampling::greedy())?.pick(last_logits)?);
            assert_eq!(sequence.last(), Some(&token?), "{name}");
        }
        assert_eq!(sequence.len(), 32);
    }
    Ok(())
}

#[test]
fn a_cached_prompt_is_scaled_by_its_own_length() -> Result<()> {
    let model = scaled_fixture("dynamic").load()?;
    assert_eq!(model.architecture().max_tokens(), 1 << 24);
    let logits = logits_in_chunks(&model, &Context::inference(&cpu(), None)?, &ids(19), &[19])?;
    let last_logits = ops::narrow(&logits, 0, 18..19)?.reshape(&[VOCABULARY as usize])?;
    assert_matches(&last_logits, &expected("variants/rope", "dynamic.0.last_logits"), "dynamic");
    Ok(())
}

#[test]
fn a_scaling_that_cannot_be_followed_is_named() {
    let with_rope = |rope: Value| FixtureCopy::of("qwen3").set_config("rope_parameters", rope).load();
    with_rope(json!({ "rope_type": "yarn", "factor": 2, "attn_factor": 0.9, "finetuned": true })).unwrap();
    assert_refused(with_rope(json!({ "rope_type": "proportional" })), &["proportional"]);
    assert_refused(with_rope(json!({ "rope_type": "dynamic" })), &["needs its factor"]);
    assert_refused(with_rope(json!({ "rope_type": "yarn", "factor": -2 })), &["factor: -2.0"]);
    assert_refused(with_rope(json!({ "rope_type": "longrope", "long_factor": [2] })), &["short_factor"]);
    assert_refused(
        with_rope(json!({ "rope_type": "longrope", "short_factor": [1], "long_factor": [2] })),
        &["4 short and 4 long factors"],
    );

    let packed = Batch::packed(&indices(&cpu(), &[2], &[0, 3]));
    let cx = Context::inference(&cpu(), None).unwrap().with_batch(packed);
    let rope = Rope::new(1e4).scaling(ops::RopeScaling::Dynamic { factor: 2.0, original_positions: 2 });
    assert_refused(ops::rope(&cx, rope, &random(&cpu(), &[3, 1, 4], 0)), &["Batch::longest_sequence"]);
}
