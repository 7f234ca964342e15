//! A hand-written LoRA adapter beside a frozen FP8 `LayerNormLinear`, under sequence parallelism.
//!
//! Each rank holds a part of the sequence, but the adapter needs the norm's output for all of it. The linear gathers
//! that anyway, and `NormOutput::Gathered` hands it over, so the adapter adds no all-gather.

use ottava::Result;
use ottava::modules::LayerNormLinearSaved;
use ottava::prelude::*;

const SEQUENCE: usize = 13; // neither two ranks nor three divide it
const BATCH: usize = 4;
const INPUT_FEATURES: usize = 32;
const INPUT_SHAPE: [usize; 3] = [SEQUENCE, BATCH, INPUT_FEATURES];
const OUTPUT_FEATURES: usize = 48;
const LORA_RANK: usize = 4;

/// `base(input) + norm(input) · downᵀ · upᵀ`. The LoRA paper calls `down` A and `up` B.
struct LoraLinear {
    base: LayerNormLinear,
    down: Parameter,
    up: Parameter,
}

/// What the forward pass saves for the backward pass.
struct LoraLinearSaved {
    base: LayerNormLinearSaved,
    norm_output: Tensor,
    /// `norm_output · downᵀ`
    low_rank: Tensor,
}

impl LoraLinear {
    fn new(device: &Device, parallel: &Parallel, up_init: Init) -> Result<Self> {
        let scope = Scope::new(device, 0);
        let base = LayerNormLinear::builder(INPUT_FEATURES, OUTPUT_FEATURES).column_parallel(parallel.clone());
        let base = base.norm_output(NormOutput::Gathered).build(scope.at("base"))?;
        base.set_frozen(true);
        // `up` is sharded like the base's weight, so each rank finds only a part of `down`'s gradient.
        let summed = Placement::within(parallel, Spread::Summed);
        let sharded = Placement::within(parallel, Spread::Sharded(0));
        let down = scope.parameter("down", &[LORA_RANK, INPUT_FEATURES], Init::Normal(0.2), summed)?;
        let up = scope.parameter("up", &[OUTPUT_FEATURES, LORA_RANK], up_init, sharded)?;
        Ok(Self { base, down, up })
    }
}

impl Module for LoraLinear {
    fn visit(&self, visitor: &mut Visitor) {
        (&self.base, &self.down, &self.up).visit(visitor);
    }
}

impl Layer for LoraLinear {
    type Saved = LoraLinearSaved;

    fn forward(&self, cx: &Context, input: &Tensor) -> Result<(Tensor, Self::Saved)> {
        let (outputs, base) = self.base.forward_with(cx, input)?;
        let norm_output = outputs.norm_output.expect("the base was built to return it");
        let low_rank = ops::matmul(&norm_output, self.down.read(cx)?)?;
        let update = ops::matmul(&low_rank, self.up.read(cx)?)?;
        Ok((ops::add(&outputs.output, &update)?, LoraLinearSaved { base, norm_output, low_rank }))
    }

    fn backward(&self, cx: &Context, saved: Self::Saved, grad_output: &Tensor) -> Result<Tensor> {
        let (grad_low_rank, grad_up) = ops::matmul_backward(saved.low_rank, self.up.read(cx)?, grad_output)?;
        let (grad_norm_output, grad_down) =
            ops::matmul_backward(saved.norm_output, self.down.read(cx)?, grad_low_rank)?;
        self.up.add_gradient(cx, &grad_up)?;
        self.down.add_gradient(cx, &grad_down)?;
        // This rank's share only: the base sums over the ranks in the reduce-scatter that it makes anyway.
        let gradients = OutputGradients::new(grad_output).norm_output(&grad_norm_output);
        Ok(self.base.backward_with(cx, saved.base, gradients)?.input)
    }
}

/// Trains a fresh adapter to imitate one whose `up` is not zero, and returns each step's mean squared error.
fn train(mesh: &Mesh) -> Result<Vec<f32>> {
    let device = mesh.device();
    let parallel = Parallel::sequence(mesh.group("tensor")?);
    let teacher = LoraLinear::new(device, &parallel, Init::Normal(0.2))?;
    let student = LoraLinear::new(device, &parallel, Init::Constant(0.0))?;
    let autocast = Autocast::new(device, Recipe::delayed(Format::Hybrid))?;
    let inference = Context::inference(device, None)?;
    let mut optimizer = AdamW::new([ParameterGroup::new(&student)])?;
    let mut losses = Vec::new();
    for seed in 0..60 {
        let input = ops::random_normal(device, &INPUT_SHAPE, DType::F32, seed)?;
        let input = ops::scatter_sequence(&inference, &parallel, &input)?;
        let (target, _) = teacher.forward(&inference, &input)?;
        let error = autocast.step(&student, |cx| {
            let (output, saved) = student.forward(cx, &input)?;
            let error = ops::subtract(&output, &target)?; // the gradient of half the squared error
            student.backward(cx, saved, &error)?;
            Ok(error)
        })?;
        optimizer.step(2e-2)?;
        let error = parallel.group().all_gather(&error, 2, OUTPUT_FEATURES)?.wait()?; // only to report the loss
        losses.push(ops::mean(&ops::multiply(&error, &error)?, None)?.to_scalar()?);
    }
    Ok(losses)
}

fn main() -> Result<()> {
    let losses = &Mesh::run(&Device::auto()?, &[("tensor", 2)], train)?[0];
    for (step, loss) in losses.iter().enumerate().step_by(10) {
        println!("step {step:2}: loss {loss:.5}");
    }
    Ok(())
}

#[test]
fn the_loss_falls() -> Result<()> {
    let losses = &Mesh::run(&Device::cpu()?, &[("tensor", 2)], train)?[0];
    assert!(losses[losses.len() - 1] < losses[0] / 20.0, "{losses:?}");
    Ok(())
}

#[test]
fn several_ranks_match_one_with_one_all_gather() -> Result<()> {
    let gradients = |ranks, up_init| {
        Mesh::run(&Device::cpu()?, &[("tensor", ranks)], |mesh| -> Result<_> {
            let device = mesh.device();
            let group = mesh.group("tensor")?;
            let model = LoraLinear::new(device, &Parallel::sequence(group.clone()), up_init)?;
            let input =
                ops::narrow(&ops::random_normal(device, &INPUT_SHAPE, DType::F32, 0)?, 0, group.shard(SEQUENCE))?;
            let grad_output = ops::random_normal(device, &[SEQUENCE, BATCH, OUTPUT_FEATURES], DType::F32, 1)?;
            let grad_input = Autocast::new(device, Recipe::delayed(Format::Hybrid))?.step(&model, |cx| {
                let (_, saved) = model.forward(cx, &input)?;
                assert_eq!(group.traffic().all_gather.calls, u64::from(ranks > 1));
                model.backward(cx, saved, &ops::narrow(&grad_output, 2, group.shard(OUTPUT_FEATURES))?)
            })?;
            let full_grad_input = group.all_gather(&grad_input, 0, SEQUENCE)?.wait()?.to_f32()?;
            let full_gradient = |parameter: &Parameter| parameter.gather(&parameter.gradient()?.unwrap())?.to_f32();
            Ok([full_grad_input, full_gradient(&model.down)?, full_gradient(&model.up)?])
        })
    };
    let mean_difference =
        |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| (a - b).abs()).sum::<f32>() / a.len() as f32;
    let expected = &gradients(1, Init::Normal(0.2))?[0];
    for found in [gradients(2, Init::Normal(0.2))?, gradients(3, Init::Normal(0.2))?].concat() {
        assert!(found.iter().zip(expected).all(|(found, expected)| mean_difference(found, expected) < 1e-3));
    }
    // A zero `up` passes nothing back, so this difference is the adapter's share of the input's gradient.
    assert!(mean_difference(&gradients(1, Init::Constant(0.0))?[0][0], &expected[0]) > 0.1);
    Ok(())
}
