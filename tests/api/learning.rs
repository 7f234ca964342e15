//! End-to-end training in FP8, on a copying task that only attention can solve.

use ottava::modules::Window;

use crate::common::*;

const SYMBOLS: i32 = 8;
const STRING_LENGTH: usize = 6;
const SAMPLES: usize = 32;

/// Trains a model to read a random string and then repeat it while it reads zeros. Returns the last loss.
fn copy_loss(window: Window) -> Result<f32> {
    let losses = on_ranks(2, SequenceParallel, |device, parallel| {
        let scope = Scope::new(device, 0);
        let embedding = |name, rows| {
            Embedding::builder(rows, 32).init(Init::Normal(0.5)).parallel(parallel.clone()).build(scope.at(name))
        };
        let tokens = embedding("tokens", SYMBOLS as usize)?;
        let positions = embedding("positions", 2 * STRING_LENGTH)?;
        let layer = TransformerLayer::builder(32, 64, 2)
            .hidden_dropout(0.0)
            .attention_dropout(0.0)
            .window(window)
            .parallel(parallel.clone())
            .build(scope.at("layer"))?;
        let head =
            LayerNormLinear::builder(32, SYMBOLS as usize).replicated(parallel.clone()).build(scope.at("head"))?;
        let model = (&tokens, &positions, &layer, &head);
        let criterion = CrossEntropy::new().ignore_index(-1);
        let autocast = Autocast::new(device, delayed())?;
        let mut optimizer = AdamW::new([ParameterGroup::new(&model)])?.clipping(1.0)?;
        let mut rng = Rng::with_seed(0);
        let mut loss = 0.0;
        for _ in 0..150 {
            let string: Vec<_> = (0..STRING_LENGTH * SAMPLES).map(|_| rng.i32(0..SYMBOLS)).collect();
            let rows = [
                [string.clone(), vec![0; string.len()]].concat(),
                (0..2 * string.len()).map(|index| (index / SAMPLES) as i32).collect(),
                [vec![-1; string.len()], string].concat(),
            ];
            loss = autocast.step(&model, |cx| {
                let [ids, position_ids, targets] = rows.map(|row| {
                    ops::scatter_sequence(cx, parallel, &indices(device, &[2 * STRING_LENGTH, SAMPLES], &row)).unwrap()
                });
                let (x, tokens_saved) = tokens.forward(cx, &ids)?;
                let (position_vectors, positions_saved) = positions.forward(cx, &position_ids)?;
                let (x, layer_saved) = layer.forward(cx, &ops::add(&x, &position_vectors)?)?;
                let (logits, head_saved) = head.forward(cx, &x)?;
                let (outputs, saved) = criterion.forward(cx, &logits, &targets)?;
                let gradient = criterion.backward(
                    cx,
                    saved,
                    &ops::mean_backward(&full(device, &[], 1.0), targets.shape(), None)?,
                    None,
                )?;
                let gradient = layer.backward(cx, layer_saved, &head.backward(cx, head_saved, &gradient)?)?;
                tokens.backward(cx, tokens_saved, &gradient)?;
                positions.backward(cx, positions_saved, &gradient)?;
                ops::mean(&outputs.loss, None)?.to_scalar()
            })?;
            optimizer.step(0.01)?;
        }
        Ok(loss)
    });
    // The second rank holds the half that is scored.
    Ok(losses?[1])
}

#[test]
fn fp8_learns_to_copy_but_not_without_attention() {
    let with_attention = copy_loss(Window::default()).unwrap();
    let without_attention = copy_loss(Window { behind: Some(0), ahead: None }).unwrap();
    assert!(with_attention < 0.02, "the losses are {with_attention} and {without_attention}");
    assert!(
        without_attention > 0.95 * (SYMBOLS as f32).ln(),
        "the losses are {with_attention} and {without_attention}"
    );
}
