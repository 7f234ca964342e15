//! Trains a candle model whose middle is two of ottava's FP8 layers. It learns to repeat the token before the last.

use candle_core::{D, Result, Tensor, Var};
use ottava::interop::candle_0_11::Bridge;
use ottava::prelude::*;

const VOCABULARY: usize = 16;
const HIDDEN: usize = 32;
const SEQUENCE: usize = 12;
const BATCH_SIZE: usize = 16;

fn main() -> Result<()> {
    for (step, loss) in losses()?.iter().enumerate().step_by(20) {
        println!("step {step:3}: loss {loss:.3}");
    }
    Ok(())
}

fn losses() -> Result<Vec<f32>> {
    let device = Device::cpu()?;
    let host = candle_core::Device::Cpu;
    let scope = Scope::new(&device, 0);
    let builder = TransformerLayer::builder(HIDDEN, 64, 4).rope(Rope::new(100.0)).init(Init::Normal(0.15));
    let build = |index| builder.clone().hidden_dropout(0.0).attention_dropout(0.0).build(scope.at(index));
    let layers = [build(0)?, build(1)?];
    let bridge = Bridge::new(&layers, &host)?;

    // The embedding table, the head, the loss and the update are candle's.
    let pseudo_random = (Tensor::arange(0f32, (VOCABULARY * HIDDEN) as f32, &host)?.sqr()?.sin()? * 0.5)?;
    let embedding_table = Var::from_tensor(&pseudo_random.reshape((VOCABULARY, HIDDEN))?)?;
    let head = Var::zeros((HIDDEN, VOCABULARY), candle_core::DType::F32, &host)?;
    let vars = [bridge.vars(), vec![embedding_table.clone(), head.clone()]].concat();

    let autocast = Autocast::new(&device, Recipe::delayed(Format::Hybrid))?;
    let mut random = fastrand::Rng::with_seed(0);
    let train = |_| {
        let ids = Tensor::from_iter((0..SEQUENCE * BATCH_SIZE).map(|_| random.u32(..VOCABULARY as u32)), &host)?;
        let step = autocast.begin();
        let hidden = embedding_table.embedding(&ids)?.reshape((SEQUENCE, BATCH_SIZE, HIDDEN))?;
        let hidden = bridge.forward(&step.context(Batch::default()), &layers, &hidden)?;
        let logits = hidden.narrow(0, 1, SEQUENCE - 1)?.flatten_to(1)?.matmul(&head)?;
        let target_logits =
            logits.gather(&ids.narrow(0, 0, (SEQUENCE - 1) * BATCH_SIZE)?.unsqueeze(1)?, 1)?.squeeze(1)?;
        let loss = (logits.exp()?.sum(D::Minus1)?.log()? - target_logits)?.mean_all()?;

        let gradients = loss.backward()?;
        step.finish(&layers)?;
        for var in &vars {
            let gradient = gradients.get(var).expect("every Var leads to the loss");
            var.set(&var.sub(&(gradient * 0.3)?)?)?;
        }
        loss.to_scalar()
    };
    (0..=200).map(train).collect()
}

#[test]
fn it_learns_what_only_attention_can() -> Result<()> {
    let losses = losses()?;
    assert!(losses[0] > 2.7 && losses[200] < 0.3, "{losses:?}");
    Ok(())
}
