//! Calibrating q4 while a model loads, and measuring what compression costs.

use super::*;

fn in_q4(options: ModelOptions) -> ModelOptions {
    options.weights(Compression::q4())
}

#[test]
fn a_q4_model_has_the_same_values_on_any_number_of_ranks() {
    for name in ["gpt2", "llama_tied", "mixtral", "bert"] {
        let whole = Model::load(fixture(name), &cpu(), &in_q4(ModelOptions::default())).unwrap();
        on_every_layout(|device, options| {
            let sharded = Model::load(fixture(name), device, &in_q4(options))?;
            for (shard, whole) in sharded.parameters().iter().zip(whole.parameters()) {
                assert!(values(&shard.gather(&shard.value()?)?) == values(&whole.value()?), "{}", whole.path());
            }
            assert_matches(&output(&sharded), &output(&whole), name);
            Ok(())
        });
    }
}

#[test]
fn loading_in_q4_spares_the_columns_that_meet_large_activations() {
    const LOUD_COLUMN: usize = 5;
    let named = |model: &Model, path: &str| model.parameters().into_iter().find(|found| found.path() == path).unwrap();
    for (name, norm, weight) in [
        ("llama", "layers.1.layernorm_mlp.layer_norm_weight", "layers.1.layernorm_mlp.fc1_weight"),
        ("llama_tied", "norm.weight", "embedding.weight"),
    ] {
        let model = load(name, &cpu());
        let mut gains = values(&named(&model, norm).value().unwrap());
        gains[LOUD_COLUMN] = 100.0;
        named(&model, norm).set_value(&tensor(&cpu(), &[gains.len()], &gains)).unwrap();
        let folder = TempDir::new().unwrap();
        model.export(folder.path()).unwrap();

        let loud_column = |weight: &Parameter| ops::narrow(&weight.value().unwrap(), 1, LOUD_COLUMN..LOUD_COLUMN + 1);
        let calibrated = named(&Model::load(folder.path(), &cpu(), &in_q4(ModelOptions::default())).unwrap(), weight);
        let uncalibrated = named(&model, weight);
        let exact = loud_column(&uncalibrated).unwrap();
        uncalibrated.compress(calibrated.compression().unwrap()).unwrap();
        let error = |weight| distance(&loud_column(weight).unwrap(), &exact);
        assert!(error(&calibrated) < 0.3 * error(&uncalibrated), "{name}");
    }
}

#[test]
fn the_divergence_from_reference_logits_is_that_of_the_uncompressed_models() {
    let log_softmax = |row: &[f32]| {
        let normalizer = row.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln();
        row.iter().map(|&logit| f64::from(logit) - normalizer).collect::<Vec<_>>()
    };
    let log_probabilities =
        |model: &Model| values(&output(model)).chunks(VOCABULARY as usize).flat_map(log_softmax).collect::<Vec<_>>();
    on_every_layout(|device, options| {
        for (name, format) in
            [("gpt2", Compression::int4()), ("mixtral", Compression::q4()), ("fp8_blocks", Compression::fp8())]
        {
            let compressing = options.clone().weights(format);
            let exact = Model::load(fixture(name), device, &options)?;
            let compressed = Model::load(fixture(name), device, &compressing)?;
            let pairs = log_probabilities(&exact).into_iter().zip(log_probabilities(&compressed));
            let total: f64 = pairs.map(|(exact, found)| exact.exp() * (exact - found)).sum();
            let expected = total / tokens(&exact).ids().len() as f64;

            let reference = ReferenceLogits::compute(fixture(name), device, &compressing, tokens(&exact))?;
            assert!(reference.divergence(&exact)?.abs() < 1e-6, "{name}");
            assert!((reference.divergence(&compressed)? - expected).abs() < 1e-6, "{name}");
        }
        Ok(())
    });

    let compute = |name, ids: &[u32]| {
        ReferenceLogits::compute(fixture(name), &cpu(), &ModelOptions::default(), Tokens::new([ids]))
    };
    assert_refused(compute("bert", &[1]), &["encoder"]);
    assert_refused(compute("gpt2", &[]), &["no tokens"]);
}

#[test]
fn calibration_never_holds_the_uncompressed_model() {
    let mut architecture = load("llama", &cpu()).architecture().clone();
    architecture.layers = 40;
    architecture.hidden_size = 192;
    let options = ModelOptions::default().family(Family::built_in("llama").unwrap());
    let dense = Model::new(architecture, &cpu(), &options).unwrap();
    let folder = TempDir::new().unwrap();
    dense.export(folder.path()).unwrap();
    let dense_bytes: usize = dense.parameters().iter().map(Parameter::byte_len).sum();

    let device = ottava::CpuOptions::default().threads(1).build().unwrap();
    Model::load(folder.path(), &device, &in_q4(options)).unwrap();
    assert!(device.memory().peak < dense_bytes / 2, "{:?} of {dense_bytes}", device.memory());
}
