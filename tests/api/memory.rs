//! Memory use, above all of what is saved for backward, measured on the device's pool.

use ottava::CpuOptions;
use ottava::fp8::CurrentScaling;

use crate::common::*;

/// The bytes that only the saved value of one forward pass holds.
fn saved_bytes(layer: &impl Layer, device: &Device, recipe: Option<Recipe>, shape: &[usize]) -> usize {
    let cx = Autocast::new(device, recipe).unwrap().begin().context(Batch::default());
    let (_, saved) = layer.forward(&cx, &random(device, shape, 0)).unwrap();
    let in_use_with_saved = device.memory().in_use;
    drop(saved);
    in_use_with_saved - device.memory().in_use
}

#[test]
fn a_per_tensor_linear_keeps_one_byte_per_input_element() {
    const SCALE_BYTES: usize = 4;
    let device = cpu();
    let linear = linear(&device, 96, 40);
    assert_eq!(saved_bytes(&linear, &device, None, &[500, 96]), 4 * 500 * 96);
    for recipe in [delayed(), CurrentScaling::new(Format::E5M2).into()] {
        assert_eq!(saved_bytes(&linear, &device, Some(recipe), &[500, 96]), 500 * 96 + SCALE_BYTES);
        // The norm keeps its input and two numbers per row, and the activation its input.
        let mlp = LayerNormMlp::builder(96, 200).build(Scope::new(&device, 0)).unwrap();
        assert_eq!(
            saved_bytes(&mlp, &device, Some(recipe), &[500, 96]),
            500 * (4 * (96 + 2 + 200) + 96 + 200) + 2 * SCALE_BYTES
        );
    }
    linear.set_frozen(true);
    assert_eq!(saved_bytes(&linear, &device, Some(delayed()), &[500, 96]), 0);
}

#[test]
fn a_sequence_parallel_linear_keeps_only_its_shard() {
    for returns_gathered_input in [false, true] {
        let saved_bytes_by_rank = on_ranks(2, SequenceParallel, |device, parallel| {
            let linear = Linear::builder(96, 40)
                .column_parallel(parallel.clone())
                .return_gathered_input(returns_gathered_input)
                .build(Scope::new(device, 0))?;
            let cx = Autocast::new(device, delayed())?.begin().context(Batch::default().sequence_length(500));
            let (_, saved) = linear.forward_with(&cx, random(device, &[250, 96], 0), Epilogue::default())?;
            parallel.group().exchange("the other rank has let go of this one's shard", &[])?;
            let in_use_with_saved = device.memory().in_use;
            drop(saved);
            Ok(in_use_with_saved - device.memory().in_use)
        });
        assert_eq!(saved_bytes_by_rank.unwrap(), [250 * 96 + 4; 2]);
    }
}

#[test]
fn attention_memory_is_linear_in_the_sequence() {
    let [short, long] = [1024, 4096].map(|tokens| {
        let device = CpuOptions::default().threads(1).build().unwrap();
        let attention = MultiheadAttention::builder(16, 1).build(Scope::new(&device, 0)).unwrap();
        let x = random(&device, &[tokens, 1, 16], 0);
        train_step(&Autocast::new(&device, None).unwrap(), &attention, &x, &x);
        device.memory().peak
    });
    assert!(long <= 4 * short, "{short} and {long} bytes");
}

#[test]
fn a_gemm_makes_no_wide_copy_of_its_weight() {
    let device = CpuOptions::default().threads(1).build().unwrap();
    let linear = Linear::builder(2048, 2048)
        .init(Init::Constant(0.5))
        .build(Scope::new(&device, 0).with_dtype(DType::BF16))
        .unwrap();
    let output = infer(&linear, None, &Tensor::full(&device, &[4, 2048], DType::BF16, 1.0).unwrap());
    assert!(values(&output).iter().all(|&value| value == 1024.0));
    assert!(device.memory().peak < 2 * 2048 * 2048 + (2 << 20));
}

#[test]
fn a_warm_step_takes_nothing_from_the_system() {
    for recipe in every_recipe() {
        let device = cpu();
        let layer = TransformerLayer::builder(64, 128, 4).build(Scope::new(&device, 0)).unwrap();
        let x = random(&device, &[40, 2, 64], 0);
        let autocast = Autocast::new(&device, recipe).unwrap();
        let mut optimizer = AdamW::new([ParameterGroup::new(&layer)]).unwrap();
        let readings = [(); 6].map(|()| {
            train_step(&autocast, &layer, &x, &x);
            optimizer.step(1e-3).unwrap();
            device.memory()
        });
        assert_eq!(readings[3], readings[5]);
    }
}

#[test]
fn recompute_keeps_less() {
    let device = cpu();
    let [nothing, attention, layer] = [Recompute::Nothing, Recompute::Attention, Recompute::Layer].map(|part| {
        let layer = TransformerLayer::builder(64, 256, 4).recompute(part).build(Scope::new(&device, 0)).unwrap();
        saved_bytes(&layer, &device, Some(delayed()), &[100, 2, 64]) as f64 / (200.0 * 64.0)
    });
    println!("bytes per token and channel: {nothing}, {attention}, {layer}");
    assert!(layer < 4.01 && attention < nothing - 16.0, "{nothing} {attention} {layer}");
}

#[test]
fn ten_times_the_tokens_take_at_most_eleven_times_the_memory() {
    for recipe in every_recipe() {
        let [short, long] = [256, 2560].map(|length| {
            let device = cpu();
            let layer = TransformerLayer::builder(64, 256, 2).build(Scope::new(&device, 0)).unwrap();
            let before = device.memory().in_use;
            let input = random(&device, &[length, 1, 64], 0);
            train_step(&Autocast::new(&device, recipe).unwrap(), &layer, &input, &input);
            device.memory().peak - before
        });
        assert!(long <= 11 * short, "{short} {long}");
    }
}

#[test]
fn loras_on_frozen_linears_keep_neither_a_norms_output_nor_an_activations() -> Result<()> {
    const RANK: usize = 4;
    let device = cpu();
    let scope = Scope::new(&device, 0);
    let mlp = LayerNormMlp::builder(96, 200).activation(Activation::SwiGlu).build(scope.clone())?;
    mlp.set_frozen(true);
    let without_adapters = saved_bytes(&mlp, &device, None, &[500, 96]);
    for (path, segment) in [("fc1", Some("gate")), ("fc1", Some("up")), ("fc2", None)] {
        Lora::builder(RANK).attach(&Linear::find(&mlp, path)?, segment, scope.clone())?;
    }
    for recipe in [None, Some(delayed())] {
        assert_eq!(saved_bytes(&mlp, &device, recipe, &[500, 96]), without_adapters + 3 * 500 * RANK * 4);
    }
    Ok(())
}
