//! Bad shapes, options, data and sizes: each gives an error that names its cause, and leaves the state as it was.

use ottava::comm::split;
use ottava::{CpuOptions, Shape};

use crate::common::*;

#[test]
fn a_wrong_shape_dtype_or_device() {
    let device = cpu();
    let other_device = CpuOptions::default().ordinal(1).build().unwrap();
    let scope = Scope::new(&device, 0);
    let autocast = Autocast::new(&device, delayed()).unwrap();
    let good = random(&device, &[3, 2, 8], 0);
    let bad: [(Tensor, &[&str]); 5] = [
        (random(&device, &[3, 2, 7], 0), &["shape", "[3, 2, 7]", "8"]),
        (full(&device, &[], 1.0), &["shape", "[]"]),
        (ops::cast(&good, DType::BF16).unwrap(), &["dtype bfloat16", "float32"]),
        (Tensor::zeros(&device, &[3, 2, 8], DType::I32).unwrap(), &["dtype int32"]),
        (good.to_device(&other_device).unwrap(), &["device cpu:1", "cpu:0"]),
    ];
    macro_rules! check {
        ($($builder:expr),+) => {$(
            let layer = $builder.build(scope.clone()).unwrap();
            for (tensor, words) in &bad {
                assert_refused(autocast.step(&layer, |cx| forward_backward(cx, &layer, tensor, &good)), words);
                assert_refused(autocast.step(&layer, |cx| forward_backward(cx, &layer, &good, tensor)), words);
            }
            assert_refused(layer.forward(&Context::inference(&other_device, None).unwrap(), &bad[4].0), &["device"]);
            assert!(amax_histories(&layer).iter().all(Vec::is_empty));
            assert!(layer.parameters().iter().all(|parameter| parameter.gradient().unwrap().is_none()));
        )+};
    }
    check!(
        Linear::builder(8, 8),
        RmsNorm::builder(8),
        LayerNormLinear::builder(8, 8),
        Mlp::builder(8, 4),
        LayerNormMlp::builder(8, 4)
    );
    check!(MultiheadAttention::builder(8, 2), TransformerLayer::builder(8, 4, 2));
}

#[test]
fn options_that_cannot_work() {
    let device = cpu();
    let layer = || TransformerLayer::builder(12, 16, 6);
    let scope = Scope::new(&device, 0);
    for (builder, words) in [
        (TransformerLayer::builder(10, 16, 3), &["3 heads", "10"][..]),
        (TransformerLayer::builder(10, 16, 0), &["0 heads"]),
        (TransformerLayer::builder(12, 0, 6), &["0 out"]),
        (layer().gqa_groups(4), &["6 heads", "4 key/value groups"]),
        (layer().hidden_dropout(1.0), &["hidden dropout is 1"]),
        (layer().attention_dropout(f32::NAN), &["attention dropout is NaN"]),
        (layer().epsilon(-1.0), &["epsilon is -1"]),
        (layer().rope(Rope::new(1e4).fraction(0.5)), &["1 of 2 channels"]),
        (layer().output_layernorm(true).norm_output(NormOutput::Gathered), &["output_layernorm"]),
        (layer().parallel_attention_mlp(true).decoder(true), &["parallel_attention_mlp"]),
        (layer().cross_mask_type(MaskType::Padding), &["need a decoder"]),
    ] {
        assert_refused(builder.build(scope.clone()), words);
    }
    assert!(layer().build(scope.clone()).unwrap().parameters().iter().all(|parameter| !parameter.path().contains('#')));
    assert_refused(
        MultiheadAttention::builder(8, 2).norm_output(NormOutput::Ungathered).build(scope.clone()),
        &["no norm"],
    );
    assert_refused(Linear::builder(4, 4).build(scope.with_dtype(DType::E4M3)), &["dtype is e4m3"]);
    assert_refused(
        Autocast::new(&device, Recipe::from(DelayedScaling::new(Format::E4M3).history_len(0))),
        &["history length is 0"],
    );
    assert_refused(Device::named("tpu", CpuOptions::default()), &["tpu", "cpu"]);
    assert_refused(
        on_ranks(4, TensorParallel, |device, parallel| layer().parallel(parallel.clone()).build(Scope::new(device, 0))),
        &["6 heads", "4 ranks"],
    );
    assert_refused(on_ranks(0, TensorParallel, |_, _| Ok(())), &["0 ranks"]);
}

#[test]
fn an_output_or_its_gradient_is_never_dropped_in_silence() {
    let device = cpu();
    let scope = Scope::new(&device, 0);
    let autocast = Autocast::new(&device, None).unwrap();
    let x = full(&device, &[2, 4], 1.0);
    let module = LayerNormLinear::builder(4, 4).return_bias(true).build(scope).unwrap();
    let backward =
        |gradients| autocast.step(&module, |cx| module.backward_with(cx, module.forward_with(cx, &x)?.1, gradients));
    assert_refused(autocast.step(&module, |cx| module.forward(cx, &x)), &["forward_with"]);
    assert_refused(backward(OutputGradients::new(&x)), &["bias was returned"]);
    assert_refused(backward(OutputGradients::new(&x).norm_output(&x)), &["none is returned"]);
}

#[test]
fn bad_data_inside_a_tensor() {
    let device = cpu();
    let scope = Scope::new(&device, 0);
    let cx = Context::inference(&device, None).unwrap();
    let embedding = Embedding::builder(5, 4).build(scope.clone()).unwrap();
    for bad in [5, -1] {
        let ids = indices(&device, &[2], &[0, bad]);
        assert_refused(embedding.forward(&cx, &ids), &[&format!("{bad} at position 1"), "0..5"]);
        assert_refused(
            CrossEntropy::new().forward(&cx, &full(&device, &[2, 5], 0.0), &ids),
            &[&format!("{bad} at position 1"), "0..5"],
        );
    }
    let attention =
        MultiheadAttention::builder(4, 1).rope(Rope::new(10.0)).mask_type(MaskType::Padding).build(scope).unwrap();
    for offsets in [&[0, 2][..], &[0, 4, 3], &[-1, 3], &[0, -7, 3], &[]] {
        let cx = cx.with_batch(Batch::packed(&indices(&device, &[offsets.len()], offsets)));
        assert_refused(attention.forward(&cx, &full(&device, &[3, 4], 1.0)), &["cu_seqlens"]);
    }
    let x = full(&device, &[3, 1, 4], 1.0);
    let mask = Tensor::zeros(&device, &[1, 1, 1, 4], DType::Bool).unwrap();
    assert_refused(attention.forward(&cx, &x), &["needs a mask"]);
    assert_refused(
        attention.forward_with(&cx, &x, &AttentionInputs::default().mask(&mask), None),
        &["[1, 1, 1, 4]", "[1, 1, 3, 3]"],
    );
}

#[test]
fn shards_that_are_not_the_split() {
    for batch in [Batch::default(), Batch::default().sequence_length(6)] {
        let result = on_ranks(2, SequenceParallel, |device, parallel| {
            let mlp = Mlp::builder(4, 4).parallel(parallel.clone()).build(Scope::new(device, 0))?;
            mlp.forward(
                &Context::inference(device, None)?.with_batch(batch.clone()),
                &full(device, &[2 + 2 * parallel.group().rank(), 4], 1.0),
            )
        });
        assert_refused(result, &["sequence", "6", "3"]);
    }
}

#[test]
fn r29_sizes_past_31_bits_are_exact_or_refused() {
    assert_eq!(Shape::new(&[19_345_706, 128]).unwrap().elements(), 2_476_250_368);
    assert_eq!(split(5 << 30, 5, 4), 4 << 30..5 << 30);
    assert_eq!(split(usize::MAX, 2, 1).end, usize::MAX);
    let device = CpuOptions::default().memory_limit(1 << 20).build().unwrap();
    let scope = Scope::new(&device, 0);
    assert_refused(Tensor::zeros(&device, &[19_345_706, 128], DType::F32), &["out of memory"]);
    for huge in [1 << 33, usize::MAX / 2 + 1, usize::MAX] {
        assert_refused(Tensor::zeros(&device, &[huge, 0, huge], DType::F32), &["overflows"]);
        assert_refused(Linear::builder(huge, huge).build(scope.clone()), &["overflows"]);
        assert!(matches!(
            Mlp::builder(4, huge).activation(Activation::SwiGlu).build(scope.clone()),
            Err(Error::Memory(_))
        ));
        assert!(matches!(
            MultiheadAttention::builder(4, huge).kv_channels(4).build(scope.clone()),
            Err(Error::Memory(_))
        ));
        assert!(matches!(
            DotProductAttention::builder(huge, 4).alibi(true).build(scope.clone()),
            Err(Error::Memory(_))
        ));
    }
    let unlimited = CpuOptions::default().memory_limit(usize::MAX).build().unwrap();
    assert_refused(Tensor::zeros(&unlimited, &[1 << 55], DType::F32), &["the system refused"]);
}

#[test]
fn running_out_of_memory_at_any_point_leaves_the_state_whole() {
    let mut successes = 0;
    let mut failures = 0;
    for limit in (0..400).map(|step| 20_000 + 997 * step) {
        let device = CpuOptions::default().threads(1).memory_limit(limit).build().unwrap();
        let Ok(layer) = TransformerLayer::builder(16, 32, 2).build(Scope::new(&device, 0)) else { continue };
        let read_weights =
            || layer.parameters().iter().map(|parameter| values(&parameter.value().unwrap())).collect::<Vec<_>>();
        let before = read_weights();
        let mut optimizer = AdamW::new([ParameterGroup::new(&layer)]).unwrap().clipping(1.0).unwrap();
        let stepped = Autocast::new(&device, delayed()).and_then(|autocast| {
            let x = Tensor::from_slice(&device, &[4, 2, 16], &values(&random(&cpu(), &[128], 0)))?;
            autocast.step(&layer, |cx| forward_backward(cx, &layer, &x, &x))
        });
        assert!(amax_histories(&layer).iter().all(|history| history.len() == usize::from(stepped.is_ok())));
        let result = stepped.and_then(|_| optimizer.step(0.1));
        assert!(matches!(result, Ok(_) | Err(Error::Memory(_))));
        assert!((read_weights() == before) == result.is_err());
        if result.is_ok() {
            successes += 1;
        } else {
            failures += 1;
        }
    }
    assert!(successes > 20 && failures > 20, "{successes} successes and {failures} failures");
}
