//! A task that only attention can solve.

use ottava::modules::Window;

use crate::common::*;

const SYMBOLS: i32 = 8;
const HALF: usize = 6;
const SAMPLES: usize = 32;

/// The last loss on repeating a random string, of which the current token tells nothing.
fn copy_loss(window: Window) -> Result<f32> {
    let losses = on_ranks(2, SequenceParallel, |device, parallel| {
        let scope = Scope::new(device, 0);
        let table = |name, rows| {
            Embedding::builder(rows, 32).init(Init::Normal(0.5)).parallel(parallel.clone()).build(scope.at(name))
        };
        let tokens = table("tokens", SYMBOLS as usize)?;
        let positions = table("positions", 2 * HALF)?;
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
            let string: Vec<_> = (0..HALF * SAMPLES).map(|_| rng.i32(0..SYMBOLS)).collect();
            let rows = [
                [string.clone(), vec![0; string.len()]].concat(),
                (0..2 * string.len()).map(|index| (index / SAMPLES) as i32).collect(),
                [vec![-1; string.len()], string].concat(),
            ];
            loss = autocast.step(&model, |cx| {
                let [ids, places, targets] = rows.map(|row| {
                    ops::scatter_sequence(cx, parallel, &indices(device, &[2 * HALF, SAMPLES], &row)).unwrap()
                });
                let (x, of_tokens) = tokens.forward(cx, &ids)?;
                let (place, of_positions) = positions.forward(cx, &places)?;
                let (x, of_layer) = layer.forward(cx, &ops::add(&x, &place)?)?;
                let (logits, of_head) = head.forward(cx, &x)?;
                let (outputs, saved) = criterion.forward(cx, &logits, &targets)?;
                let gradient = criterion.backward(
                    cx,
                    saved,
                    &ops::mean_backward(&full(device, &[], 1.0), targets.shape(), None)?,
                    None,
                )?;
                let gradient = layer.backward(cx, of_layer, &head.backward(cx, of_head, &gradient)?)?;
                tokens.backward(cx, of_tokens, &gradient)?;
                positions.backward(cx, of_positions, &gradient)?;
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
    let seeing = copy_loss(Window::default()).unwrap();
    let blind = copy_loss(Window { behind: Some(0), ahead: None }).unwrap();
    assert!(seeing < 0.02 && blind > 0.95 * (SYMBOLS as f32).ln(), "the losses are {seeing} and {blind}");
}
