//! A block of your own that trains in FP8, with one layer kept out of it.
//!
//! `impl_module!` lists the block's parts, the tape differentiates it, and `WithRecipe` keeps its gate in float32.
//! A `Health` monitor watches every cast, and so shows which linears ran in FP8.

use ottava::Result;
use ottava::fp8::Health;
use ottava::prelude::*;

const FEATURES: usize = 16;

/// `input + gate(input) * mlp(input)`
struct GatedBlock {
    mlp: LayerNormMlp,
    gate: WithRecipe<Linear>,
}

ottava::impl_module!(GatedBlock { mlp, gate });

impl GatedBlock {
    fn new(scope: Scope) -> Result<Self> {
        let mlp = LayerNormMlp::builder(FEATURES, 4 * FEATURES).build(scope.at("mlp"))?;
        // The gate reads the input without a norm, where one outlier would set the FP8 scale of all values.
        let gate = WithRecipe::new(Linear::builder(FEATURES, FEATURES).build(scope.at("gate"))?, None);
        Ok(Self { mlp, gate })
    }

    fn forward(&self, tape: &Tape, input: &Tensor) -> Result<Var> {
        tape.forward(&self.mlp, input)?.multiply(tape.forward(&self.gate, input)?)?.add(input)
    }
}

/// Teaches a block to square its input, and returns each step's mean squared error.
fn train(device: &Device, health: &Health) -> Result<Vec<f32>> {
    let block = GatedBlock::new(Scope::new(device, 0))?;
    let autocast = Autocast::new(device, Recipe::delayed(Format::Hybrid))?;
    let mut optimizer = AdamW::new([ParameterGroup::new(&block)])?;
    let mut losses = Vec::new();
    for seed in 0..150 {
        let input = ops::random_normal(device, &[64, FEATURES], DType::F32, seed)?;
        let target = ops::multiply(&input, &input)?;
        let loss = autocast.step(&block, |cx| {
            // Monitoring slows each cast, so a real run would watch only some steps.
            let tape = Tape::new(&cx.monitored(health));
            let loss = block.forward(&tape, &input)?.subtract(&target)?.pow(2.0)?.mean(None)?;
            tape.backward(&loss)?;
            loss.value().to_scalar()
        })?;
        losses.push(loss);
        optimizer.step(1e-2)?;
    }
    Ok(losses)
}

fn main() -> Result<()> {
    let health = Health::default();
    for (step, loss) in train(&Device::auto()?, &health)?.iter().enumerate().step_by(25) {
        println!("step {step:3}: loss {loss:.3}");
    }
    println!("Cast to FP8 (nothing of the gate's):");
    for operand in health.take() {
        println!("  {:24} amax {:.2}", operand.path, operand.amax);
    }
    Ok(())
}

#[test]
fn it_learns_with_only_the_mlp_in_fp8() -> Result<()> {
    let health = Health::default();
    let losses = train(&Device::cpu()?, &health)?;
    assert!(losses[losses.len() - 1] < losses[0] / 5.0, "{losses:?}");

    let operands = health.take();
    let cast_count = |linear| operands.iter().filter(|operand| operand.path.starts_with(linear)).count();
    // A linear in FP8 casts three operands: its input, its weight and its output's gradient.
    assert_eq!(["mlp.fc1", "mlp.fc2", "gate"].map(cast_count), [3, 3, 0]);
    Ok(())
}
