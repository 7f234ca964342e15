//! Edge cases of attention masks: queries that see no key, causality, and biases that act as masks.

use crate::common::*;

fn attention(device: &Device, mask_type: MaskType) -> DotProductAttention {
    DotProductAttention::builder(2, 32).mask_type(mask_type).build(Scope::new(device, 0)).unwrap()
}

/// Returns the output and the gradients of query, key and value. The shapes give the axes before the heads.
fn run_attention(
    device: &Device,
    mask_type: MaskType,
    batch: Batch,
    query_shape: &[usize],
    key_shape: &[usize],
    inputs: &AttentionInputs,
) -> [Tensor; 4] {
    let module = attention(device, mask_type);
    let cx = Autocast::new(device, None).unwrap().begin().context(batch);
    let [query, key, value] = [(query_shape, 0), (key_shape, 1), (key_shape, 2)]
        .map(|(tokens, seed)| random(device, &[tokens, &[2, 32]].concat(), seed));
    let (output, saved) = module.forward(&cx, [&query, &key, &value], inputs).unwrap();
    let gradients = module.backward(&cx, saved, &random(device, output.shape(), 3)).unwrap();
    [output, gradients.query, gradients.key, gradients.value]
}

#[test]
fn r22_queries_that_see_nothing_give_and_take_zeros() {
    for device in every_cpu() {
        let offsets = |offsets: [i32; 4]| indices(&device, &[4], &offsets);
        let packed = || Batch::packed(&offsets([0, 76, 110, 256])).key_cu_seqlens(&offsets([0, 1, 2, 3]));
        let [output, grad_query, ..] = run_attention(
            &device,
            MaskType::PaddingCausalBottomRight,
            packed(),
            &[256],
            &[3],
            &AttentionInputs::default(),
        );
        let nonzero_rows: Vec<_> = values(&output)
            .chunks(64)
            .enumerate()
            .filter(|(_, row)| *row != [0.0; 64])
            .map(|(index, _)| index)
            .collect();
        assert_eq!(nonzero_rows, [75, 109, 255]);
        // With one key the softmax is constant.
        assert_eq!(l2_norm(&grad_query), 0.0);
        let [_, grad_query, grad_key, _] =
            run_attention(&device, MaskType::PaddingCausal, packed(), &[256], &[3], &AttentionInputs::default());
        assert_eq!([l2_norm(&grad_query), l2_norm(&grad_key)], [0.0; 2]);

        let results = run_attention(
            &device,
            MaskType::CausalBottomRight,
            Batch::default(),
            &[4, 1],
            &[2, 1],
            &AttentionInputs::default(),
        );
        assert!(results[..2].iter().all(|result| values(result)[..128] == [0.0; 128]));
        assert!(results.iter().all(|result| l2_norm(result) > 0.1));

        let mask = Tensor::from_slice(&device, &[2, 1, 1, 3], &[true, true, true, false, false, true]).unwrap();
        for result in run_attention(
            &device,
            MaskType::Padding,
            Batch::new(Layout::BatchFirst),
            &[2, 3],
            &[2, 3],
            &AttentionInputs::default().mask(&mask),
        ) {
            assert!(values(&result)[..192] == [0.0; 192]);
            assert!(l2_norm(&result) > 0.1);
        }
    }
}

#[test]
fn r23_the_last_token_changes_no_earlier_output() {
    for device in every_cpu() {
        for tokens in [1, 3, 17, 130] {
            let layer = TransformerLayer::builder(32, 48, 2)
                .rope(Rope::new(1e4))
                .init(Init::Normal(0.2))
                .build(Scope::new(&device, 0))
                .unwrap();
            let inputs = [1, 2].map(|seed| {
                ops::concatenate(&[random(&device, &[tokens - 1, 1, 32], 0), random(&device, &[1, 1, 32], seed)], 0)
                    .unwrap()
            });
            // After a step, delayed scales no longer depend on the input.
            train_step(&Autocast::new(&device, delayed()).unwrap(), &layer, &inputs[0], &inputs[0]);
            for recipe in [None, Some(delayed())] {
                let [a, b] = inputs
                    .each_ref()
                    .map(|input| ops::split(&infer(&layer, recipe, input), 0, &[tokens - 1, 1]).unwrap());
                assert_identical(&a[..1], &b[..1]);
                assert!(distance(&a[1], &b[1]) > 0.1);
            }
        }
    }
}

#[test]
fn a_hugely_negative_bias_hides_like_a_mask() {
    let device = cpu();
    let hidden = [false, true, false, true, true];
    let masked = AttentionInputs::default().mask(&Tensor::from_slice(&device, &[5], &hidden).unwrap());
    let expected = run_attention(&device, MaskType::Arbitrary, Batch::default(), &[3, 1], &[5, 1], &masked);
    for penalty in [-1e9, f32::MIN, f32::NEG_INFINITY] {
        let biased = AttentionInputs::default().bias(&tensor(
            &device,
            &[5],
            &hidden.map(|hidden| if hidden { penalty } else { 0.0 }),
        ));
        assert_identical(
            &run_attention(&device, MaskType::NoMask, Batch::default(), &[3, 1], &[5, 1], &biased),
            &expected,
        );
    }
}

#[test]
fn a_masked_encoder_output_is_as_if_it_were_shorter() {
    let device = cpu();
    let builder = TransformerLayer::builder(16, 24, 2)
        .decoder(true)
        .cross_mask_type(MaskType::Padding)
        .init(Init::Normal(0.3))
        .fuse_qkv_params(true);
    let layer = builder.build(Scope::new(&device, 0)).unwrap();
    let cx = Context::inference(&device, None).unwrap();
    let output_with_padding = |padding: &[bool]| {
        let encoder_output = ops::narrow(&random(&device, &[4, 1, 16], 1), 0, 0..padding.len()).unwrap();
        let mask = Tensor::from_slice(&device, &[1, 1, 1, padding.len()], padding).unwrap();
        layer
            .forward_with(
                &cx,
                &random(&device, &[4, 1, 16], 0),
                &AttentionInputs::default().encoder_output(&encoder_output).encoder_mask(&mask),
            )
            .unwrap()
            .0
            .output
    };
    assert_close(&output_with_padding(&[false, false, true, true]), &output_with_padding(&[false; 2]), 1e-6);
    assert!(distance(&output_with_padding(&[false; 4]), &output_with_padding(&[false; 2])) > 1e-3);
}

#[test]
fn a_bad_query_stays_visible() {
    for device in every_cpu() {
        let good = random(&device, &[3, 1, 2, 32], 0);
        let cx = Context::inference(&device, None).unwrap();
        let output = attention(&device, MaskType::Causal)
            .forward(&cx, [&scaled(&good, f32::NAN), &good, &good], &AttentionInputs::default())
            .unwrap()
            .0;
        assert!(values(&output).iter().all(|value| value.is_nan()));
    }
}

/// Its backward pass splits a lone key/value head among tasks, but not each of many.
#[test]
fn a_lone_head_has_the_gradients_that_it_has_among_many_documents() {
    const TOKENS: usize = 700;
    const EMPTY_DOCUMENTS: usize = 16;
    let gradients = |threads: usize, offsets: &[i32]| {
        let device = ottava::CpuOptions::default().threads(threads).build().unwrap();
        let module = DotProductAttention::builder(5, 20)
            .gqa_groups(1)
            .mask_type(MaskType::PaddingCausal)
            .softmax(ottava::modules::Softmax::Learnable)
            .build(Scope::new(&device, 0))
            .unwrap();
        let step = Autocast::new(&device, None).unwrap();
        let step = step.begin();
        let cx = step.context(Batch::packed(&indices(&device, &[offsets.len()], offsets)));
        let [query, key, value] =
            [(5, 0), (1, 1), (1, 2)].map(|(heads, seed)| random(&device, &[TOKENS, heads, 20], seed));
        let (output, saved) = module.forward(&cx, [&query, &key, &value], &AttentionInputs::default()).unwrap();
        let gradients = module.backward(&cx, saved, &random(&device, output.shape(), 3)).unwrap();
        step.finish(&module).unwrap();
        let grad_sinks = module.parameters()[0].gradient().unwrap().unwrap();
        [gradients.query, gradients.key, gradients.value, grad_sinks]
    };
    let two_documents = [0, 30, TOKENS as i32];
    let split = gradients(2, &two_documents);
    let whole = gradients(2, &[&[0; EMPTY_DOCUMENTS][..], &two_documents].concat());
    assert_all_close(&split, &whole, 2e-6, "split");
    assert!(values(&split[1]) != values(&whole[1]), "the head was not split");
    assert_identical(&gradients(5, &two_documents), &split);
}
