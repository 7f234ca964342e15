//! A hand-written LoRA adapter beside a frozen FP8 `LayerNormLinear`, under sequence parallelism.
//!
//! Each rank holds a part of the sequence, but the adapter needs the norm's output for all of it. The linear gathers
//! that anyway, and `NormOutput::Gathered` hands it over, so the adapter adds no all-gather.

use ottava::Result;
use ottava::modules::LayerNormLinearSaved;
use ottava::prelude::*;

const INPUT: [usize; 3] = [13, 4, 32]; // [sequence, batch, features]: neither two ranks nor three divide 13
const OUTPUT_FEATURES: usize = 48;
const LORA_RANK: usize = 4;

/// `base(input) + norm(input) · downᵀ · upᵀ`. The LoRA paper calls `down` A and `up` B.
struct Adapted {
    base: LayerNormLinear,
    down: Parameter,
    up: Parameter,
}

impl Adapted {
    fn new(device: &Device, parallel: &Parallel, up_init: Init) -> Result<Self> {
        let scope = Scope::new(device, 0);
        let base = LayerNormLinear::builder(INPUT[2], OUTPUT_FEATURES).column_parallel(parallel.clone());
        let base = base.norm_output(NormOutput::Gathered).build(scope.at("base"))?;
        base.set_frozen(true);
        // `up` is sharded like the base's weight, so each rank finds only a part of `down`'s gradient.
        let [summed, sharded] = [Spread::Summed, Spread::Sharded(0)].map(|spread| Placement::within(parallel, spread));
        let down = scope.parameter("down", &[LORA_RANK, INPUT[2]], Init::Normal(0.2), summed)?;
        let up = scope.parameter("up", &[OUTPUT_FEATURES, LORA_RANK], up_init, sharded)?;
        Ok(Self { base, down, up })
    }
}

impl Module for Adapted {
    fn visit(&self, visitor: &mut Visitor) {
        (&self.base, &self.down, &self.up).visit(visitor);
    }
}

impl Layer for Adapted {
    type Saved = (LayerNormLinearSaved, Tensor, Tensor);

    fn forward(&self, cx: &Context, input: &Tensor) -> Result<(Tensor, Self::Saved)> {
        let (outputs, saved) = self.base.forward_with(cx, input)?;
        let normed = outputs.norm_output.expect("the base was built to return it");
        let low_rank = ops::matmul(&normed, self.down.read(cx)?)?;
        let update = ops::matmul(&low_rank, self.up.read(cx)?)?;
        Ok((ops::add(&outputs.output, &update)?, (saved, normed, low_rank)))
    }

    fn backward(&self, cx: &Context, (saved, normed, low_rank): Self::Saved, gradient: &Tensor) -> Result<Tensor> {
        let (of_low_rank, of_up) = ops::matmul_backward(low_rank, self.up.read(cx)?, gradient)?;
        let (of_normed, of_down) = ops::matmul_backward(normed, self.down.read(cx)?, of_low_rank)?;
        self.up.add_gradient(cx, &of_up)?;
        self.down.add_gradient(cx, &of_down)?;
        // This rank's share only: the base sums over the ranks in the reduce-scatter that it makes anyway.
        Ok(self.base.backward_with(cx, saved, OutputGradients::new(gradient).norm_output(&of_normed))?.input)
    }
}

/// Trains a fresh adapter to imitate one whose `up` is not zero, and returns each step's mean squared error.
fn train(mesh: &Mesh) -> Result<Vec<f32>> {
    let device = mesh.device();
    let parallel = Parallel::sequence(mesh.group("tensor")?);
    let teacher = Adapted::new(device, &parallel, Init::Normal(0.2))?;
    let student = Adapted::new(device, &parallel, Init::Constant(0.0))?;
    let autocast = Autocast::new(device, Recipe::delayed(Format::Hybrid))?;
    let inference = Context::inference(device, None)?;
    let mut optimizer = AdamW::new([ParameterGroup::new(&student)])?;
    let mut losses = Vec::new();
    for seed in 0..60 {
        let input = ops::random_normal(device, &INPUT, DType::F32, seed)?;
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
            let model = Adapted::new(device, &Parallel::sequence(group.clone()), up_init)?;
            let input = ops::narrow(&ops::random_normal(device, &INPUT, DType::F32, 0)?, 0, group.shard(INPUT[0]))?;
            let of_output = ops::random_normal(device, &[INPUT[0], INPUT[1], OUTPUT_FEATURES], DType::F32, 1)?;
            let of_input = Autocast::new(device, Recipe::delayed(Format::Hybrid))?.step(&model, |cx| {
                let (_, saved) = model.forward(cx, &input)?;
                assert_eq!(group.traffic().all_gather.calls, u64::from(ranks > 1));
                model.backward(cx, saved, &ops::narrow(&of_output, 2, group.shard(OUTPUT_FEATURES))?)
            })?;
            let whole = |parameter: &Parameter| parameter.gather(&parameter.gradient()?.unwrap())?.to_f32();
            Ok([group.all_gather(&of_input, 0, INPUT[0])?.wait()?.to_f32()?, whole(&model.down)?, whole(&model.up)?])
        })
    };
    let gap = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| (a - b).abs()).sum::<f32>() / a.len() as f32;
    let expected = &gradients(1, Init::Normal(0.2))?[0];
    for found in [gradients(2, Init::Normal(0.2))?, gradients(3, Init::Normal(0.2))?].concat() {
        assert!(found.iter().zip(expected).all(|(found, expected)| gap(found, expected) < 1e-3));
    }
    // A zero `up` passes nothing back, so this gap is the adapter's share of the input's gradient.
    assert!(gap(&gradients(1, Init::Constant(0.0))?[0][0], &expected[0]) > 0.1);
    Ok(())
}
