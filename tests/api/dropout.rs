//! Dropout masks: their rate, and what they are keyed by.

use crate::common::*;

/// Dropout of ones, which is zero where an element is dropped and `1 / (1 - p)` elsewhere.
fn mask(cx: &Context, dropout: &Dropout, shape: &[usize]) -> Tensor {
    dropout.forward(cx, &full(cx.device(), shape, 1.0)).unwrap().0
}

/// The context of the first micro-batch of step zero.
fn first_context(device: &Device, batch: Batch) -> Context {
    Autocast::new(device, None).unwrap().begin().context(batch)
}

#[test]
fn r34_shards_and_replicas_draw_the_mask_of_one_rank() {
    let run = |device: &Device, parallel: &Parallel| {
        let dropout = Dropout::new(Scope::new(device, 0), 0.5)?.parallel(parallel.clone());
        let cx = first_context(device, Batch::default());
        ops::gather_sequence(
            &cx,
            parallel,
            &dropout.forward(&cx, &ops::scatter_sequence(&cx, parallel, &full(device, &[64, 1, 32], 1.0))?)?.0,
        )
    };
    let one_rank = run(&cpu(), &Parallel::default()).unwrap();
    assert_ne!(values(&one_rank)[..1024], values(&one_rank)[1024..]);
    for parallelism in Parallelism::BOTH {
        assert_identical(&on_ranks(2, parallelism, run).unwrap(), &[one_rank.clone(), one_rank.clone()]);
    }
}

#[test]
fn every_seed_path_step_micro_batch_call_and_sample_has_its_own_mask() {
    let device = cpu();
    let shape = [50, 2, 300];
    let new = |seed, path| Dropout::new(Scope::new(&device, seed).at(path), 0.25).unwrap();
    let dropout = new(0, "a");
    let autocast = Autocast::new(&device, None).unwrap();
    let step = autocast.begin();
    let cx = step.context(Batch::default());
    let mut masks = [&dropout, &dropout, &new(1, "a"), &new(0, "b")].map(|dropout| mask(&cx, dropout, &shape)).to_vec();
    masks.push(mask(&step.context(Batch::default()), &dropout, &shape));
    masks.push(mask(&first_context(&device, Batch::default().first_sample(2)), &dropout, &shape));
    assert_identical(&[mask(&cx.evaluating(), &dropout, &shape)], &[full(&device, &shape, 1.0)]);
    step.finish(&dropout).unwrap();
    masks.push(mask(&autocast.begin().context(Batch::default()), &dropout, &shape));
    for (index, mask) in masks.iter().enumerate() {
        assert!(values(mask).iter().all(|&value| value == 0.0 || value == 1.0 / 0.75));
        // Independent masks with mean one have a mean product of one.
        for other in masks[..index].iter().chain([&full(&device, &shape, 1.0)]) {
            approx::assert_abs_diff_eq!(dot(mask, other) / 30000.0, 1.0, epsilon = 0.02);
        }
    }
}

#[test]
fn drop_path_drops_the_same_whole_samples_in_every_layout() {
    let device = cpu();
    let dropout = Dropout::new(Scope::new(&device, 0), 0.0).unwrap().drop_path(0.5).unwrap();
    let by_sample = values(&mask(&first_context(&device, Batch::new(Layout::BatchFirst)), &dropout, &[200, 3, 4]));
    assert!(by_sample.chunks(12).all(|sample| sample == [0.0; 12] || sample == [2.0; 12]));
    approx::assert_abs_diff_eq!(by_sample.iter().sum::<f32>() / 2400.0, 1.0, epsilon = 0.25);
    assert_eq!(
        values(
            &ops::transpose(&mask(&first_context(&device, Batch::default()), &dropout, &[3, 200, 4]), 0, 1).unwrap()
        ),
        by_sample
    );
    let packed = Batch::packed(&indices(&device, &[201], &(0..=600).step_by(3).collect::<Vec<_>>()));
    assert_eq!(values(&mask(&first_context(&device, packed), &dropout, &[600, 4])), by_sample);
}

#[test]
fn attention_dropout_drops_weights_at_its_rate() {
    let device = cpu();
    let attention = DotProductAttention::builder(2, 100)
        .mask_type(MaskType::NoMask)
        .attention_dropout(0.25)
        .build(Scope::new(&device, 0))
        .unwrap();
    // With equal scores and one-hot values, the output is the matrix of weights.
    let one_hot: Vec<_> = (0..20000).map(|index| f32::from(index / 200 == index % 100)).collect();
    let zeros = full(&device, &[100, 1, 2, 100], 0.0);
    let value = tensor(&device, &[100, 1, 2, 100], &one_hot);
    let weights = values(
        &attention
            .forward(&first_context(&device, Batch::default()), [&zeros, &zeros, &value], &AttentionInputs::default())
            .unwrap()
            .0,
    );
    assert!(weights.iter().all(|&weight| weight == 0.0 || (weight * 75.0 - 1.0).abs() < 1e-6));
    approx::assert_abs_diff_eq!(weights.iter().sum::<f32>() / 200.0, 1.0, epsilon = 0.02);
    assert_ne!(weights[..100], weights[100..200]);
}
