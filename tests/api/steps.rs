//! A training step is atomic: it either finishes, or leaves weights, scales and the random position as they were.

use crate::common::*;

/// How a step ends without finishing.
#[derive(Clone, Copy, PartialEq)]
enum Interruption {
    Dropped,
    Failed,
}

#[test]
fn a_failed_or_dropped_step_changes_nothing_and_its_gradients_are_refused() {
    let device = cpu();
    let x = random(&device, &[5, 2, 16], 0);
    let run = |interruption: Option<Interruption>| {
        let layer = TransformerLayer::builder(16, 32, 2).build(Scope::new(&device, 0)).unwrap();
        let autocast = Autocast::new(&device, delayed()).unwrap();
        let mut optimizer = AdamW::new([ParameterGroup::new(&layer)]).unwrap();
        train_step(&autocast, &layer, &x, &x);
        if let Some(interruption) = interruption {
            let step = autocast.begin();
            let cx = step.context(Batch::default());
            forward_backward(&cx, &layer, &scaled(&x, 50.0), &scaled(&x, 50.0)).unwrap();
            if interruption == Interruption::Failed {
                assert_refused(layer.forward(&cx, &random(&device, &[5, 2, 15], 0)), &["shape"]);
                assert_refused(step.finish(&layer), &["has failed", "[5, 2, 15]"]);
            }
            drop((step, cx));
            assert_refused(optimizer.step(0.1), &["failed or has not finished"]);
        }
        optimizer.clear_gradients();
        let results = train_step(&autocast, &layer, &x, &x);
        optimizer.step(0.1).unwrap();
        ([results.to_vec(), weights(&layer)].concat(), amax_histories(&layer), autocast.steps())
    };
    let (expected, expected_histories, _) = run(None);
    for (results, histories, steps) in [Interruption::Dropped, Interruption::Failed].map(Some).map(run) {
        assert_identical(&results, &expected);
        assert_eq!(&histories, &expected_histories);
        assert_eq!(steps, 2);
    }
}

#[test]
fn finish_must_reach_every_module_that_ran() {
    let device = cpu();
    let [seen, forgotten] =
        ["seen", "forgotten"].map(|name| Linear::builder(4, 4).build(Scope::new(&device, 0).at(name)).unwrap());
    let result = Autocast::new(&device, delayed())
        .unwrap()
        .step(&seen, |cx| forgotten.forward(cx, &seen.forward(cx, &full(&device, &[4], 1.0))?.0));
    assert_refused(result, &["forgotten.", "does not visit"]);
    assert!(amax_histories(&seen).iter().all(Vec::is_empty));
}

#[test]
fn calls_at_the_wrong_time_are_refused() {
    let device = cpu();
    let layer = linear(&device, 4, 4);
    let other = linear(&device, 4, 4);
    let x = full(&device, &[4], 1.0);
    let autocast = Autocast::new(&device, delayed()).unwrap();
    let inference = Context::inference(&device, None).unwrap();
    let old = autocast.begin();
    let step = autocast.begin();
    assert_refused(old.finish(&layer), &["newer step"]);
    step.finish(&layer).unwrap();
    assert_refused(step.finish(&layer), &["has ended"]);
    assert_refused(layer.forward(&step.context(Batch::default()), &x), &["has ended"]);
    assert_refused(forward_backward(&inference, &layer, &x, &x), &["inference"]);
    assert_refused(
        autocast.step(&layer, |cx| layer.backward(cx, layer.forward(&inference, &x)?.1, &x)),
        &["saved nothing"],
    );
    assert_refused(autocast.step(&layer, |cx| layer.backward(cx, other.forward(cx, &x)?.1, &x)), &["another module's"]);
    assert_refused(
        autocast
            .step(&layer, |cx| layer.forward_with(cx, other.input_quantizer(cx).quantize(&x)?, Epilogue::default())),
        &["another use"],
    );
}

#[test]
fn one_ranks_failure_fails_the_step_on_all_and_the_next_one_works() {
    for fails_last in [false, true] {
        let steps = on_ranks(2, SequenceParallel, |device, parallel| {
            let mlp = LayerNormMlp::builder(8, 8).parallel(parallel.clone()).build(Scope::new(device, 0))?;
            let autocast = Autocast::new(device, delayed())?;
            let x = random(device, &[3, 8], parallel.group().rank() as u64);
            let bad = if parallel.group().rank() == 1 { random(device, &[3, 7], 0) } else { x.clone() };
            let result = autocast.step(&mlp, |cx| {
                forward_backward(cx, &mlp, if fails_last { &x } else { &bad }, &x)?;
                ops::add(&x, &bad)
            });
            assert_refused(result, if fails_last { &["[3, 7]"] } else { &[] });
            assert!(amax_histories(&mlp).iter().all(Vec::is_empty));
            mlp.clear_gradients();
            train_step(&autocast, &mlp, &x, &x);
            Ok(autocast.steps())
        });
        assert_eq!(steps.unwrap(), [1, 1]);
    }
}
