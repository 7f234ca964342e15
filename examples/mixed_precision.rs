//! A block of your own that trains in FP8, with one layer kept out of it.
//!
//! `Module` lists the block's parts, `Layer` gives it both passes, and `WithRecipe` keeps its gate in float32.
//! A `Health` monitor watches every cast, and so shows which linears ran in FP8.

use ottava::Result;
use ottava::fp8::Health;
use ottava::modules::{LayerNormMlpSaved, LinearSaved};
use ottava::prelude::*;

const FEATURES: usize = 16;

/// `input + gate(input) * mlp(input)`
struct GatedBlock {
    mlp: LayerNormMlp,
    gate: WithRecipe<Linear>,
}

struct GatedBlockSaved {
    mlp: LayerNormMlpSaved,
    gate: LinearSaved,
    branch: Tensor,
    gains: Tensor,
}

impl GatedBlock {
    fn new(scope: Scope) -> Result<Self> {
        let mlp = LayerNormMlp::builder(FEATURES, 4 * FEATURES).build(scope.at("mlp"))?;
        // The gate reads the input without a norm, where one outlier would set the FP8 scale of all values.
        let gate = WithRecipe::new(Linear::builder(FEATURES, FEATURES).build(scope.at("gate"))?, None);
        Ok(Self { mlp, gate })
    }
}

impl Module for GatedBlock {
    fn visit(&self, visitor: &mut Visitor) {
        (&self.mlp, &self.gate).visit(visitor);
    }
}

impl Layer for GatedBlock {
    type Saved = GatedBlockSaved;

    fn forward(&self, cx: &Context, input: &Tensor) -> Result<(Tensor, Self::Saved)> {
        let (branch, mlp) = self.mlp.forward(cx, input)?;
        let (gains, gate) = self.gate.forward(cx, input)?;
        let output = ops::add(input, &ops::multiply(&branch, &gains)?)?;
        Ok((output, GatedBlockSaved { mlp, gate, branch, gains }))
    }

    fn backward(&self, cx: &Context, saved: Self::Saved, grad_output: &Tensor) -> Result<Tensor> {
        let (grad_branch, grad_gains) = ops::multiply_backward(&saved.branch, &saved.gains, grad_output)?;
        let grad_input_from_mlp = self.mlp.backward(cx, saved.mlp, &grad_branch)?;
        let grad_input_from_gate = self.gate.backward(cx, saved.gate, &grad_gains)?;
        // The input was used three times, so three gradients add up.
        ops::add(grad_output, &ops::add(&grad_input_from_mlp, &grad_input_from_gate)?)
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
            let cx = &cx.monitored(health); // this slows each cast, so a real run would watch only some steps
            let (output, saved) = block.forward(cx, &input)?;
            let error = ops::subtract(&output, &target)?; // the gradient of half the squared error
            block.backward(cx, saved, &error)?;
            ops::mean(&ops::multiply(&error, &error)?, None)?.to_scalar()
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
