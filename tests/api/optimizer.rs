//! AdamW, clipping and data-parallel averaging.

use ottava::optim::{Averaging, clip_gradients, gradient_norm, reduce_gradients};
use ottava::train::Placement;

use crate::common::*;

fn ones(device: &Device, dtype: DType) -> Parameter {
    Scope::new(device, 0).with_dtype(dtype).parameter("ones", &[3], Init::Constant(1.0), Placement::default()).unwrap()
}

/// AdamW for one weight, in f64.
#[derive(Default)]
struct ReferenceAdamW {
    rate_factor: f64,
    beta1: f64,
    beta2: f64,
    epsilon: f64,
    decay: f64,
    steps: i32,
    first_moment: f64,
    second_moment: f64,
}

impl ReferenceAdamW {
    /// Returns the new weight.
    fn update(&mut self, weight: f64, gradient: f64, rate: f64) -> f64 {
        self.steps += 1;
        self.first_moment = self.beta1 * self.first_moment + (1.0 - self.beta1) * gradient;
        self.second_moment = self.beta2 * self.second_moment + (1.0 - self.beta2) * gradient * gradient;
        let mean = self.first_moment / (1.0 - self.beta1.powi(self.steps));
        let variance = self.second_moment / (1.0 - self.beta2.powi(self.steps));
        let direction = mean / (variance.sqrt() + self.epsilon);
        weight - self.rate_factor * rate * (direction + self.decay * weight)
    }
}

#[test]
fn adamw_follows_its_formula_in_each_group() -> Result<()> {
    let device = cpu();
    let parameters = [(); 2].map(|()| ones(&device, DType::F32));
    let second =
        ParameterGroup::new(&parameters[1]).learning_rate_factor(0.5).betas(0.8, 0.9).epsilon(0.01).weight_decay(0.3);
    let mut optimizer = AdamW::new([ParameterGroup::new(&parameters[0]), second])?;
    let mut references = [
        ReferenceAdamW {
            rate_factor: 1.0,
            beta1: 0.9,
            beta2: 0.999,
            epsilon: 1e-8,
            decay: 0.01,
            ..ReferenceAdamW::default()
        },
        ReferenceAdamW {
            rate_factor: 0.5,
            beta1: 0.8,
            beta2: 0.9,
            epsilon: 0.01,
            decay: 0.3,
            ..ReferenceAdamW::default()
        },
    ];
    let mut expected_weights = [1.0; 2];
    for (gradient, rate) in [(0.5, 0.1), (-2.0, 0.05), (0.25, 0.2)] {
        for parameter in &parameters {
            parameter.set_gradient(&full(&device, &[3], gradient as f32))?;
        }
        optimizer.step(rate as f32)?;
        for (group, parameter) in parameters.iter().enumerate() {
            expected_weights[group] = references[group].update(expected_weights[group], gradient, rate);
            assert_close(&parameter.value()?, &full(&device, &[3], expected_weights[group] as f32), 2e-6);
            assert!(parameter.gradient()?.is_none());
        }
    }
    Ok(())
}

#[test]
fn master_weights_gather_small_updates_and_follow_writes() -> Result<()> {
    let device = cpu();
    let parameter = ones(&device, DType::BF16);
    let mut optimizer = AdamW::new([ParameterGroup::new(&parameter).weight_decay(0.0)])?;
    parameter.set_gradient(&full(&device, &[3], 1.0))?;
    let snapshot = parameter.value()?;
    // Each update is less than half of a bf16 step, so only an f32 master weight can add them up.
    for _ in 0..250 {
        optimizer.update(1e-3)?;
    }
    assert_eq!([values(&parameter.value()?), values(&snapshot)], [[0.75; 3], [1.0; 3]]);
    parameter.set_value(&full(&device, &[3], 4.0))?;
    optimizer.update(0.5)?;
    assert_eq!(values(&parameter.value()?), [3.5; 3]);
    Ok(())
}

#[test]
fn clipping_counts_every_element_once_on_any_ranks() {
    let run = |device: &Device, parallel: &Parallel| {
        let layer = TransformerLayer::builder(16, 30, 4).parallel(parallel.clone()).build(Scope::new(device, 0))?;
        let x = ops::scatter_sequence(&Context::inference(device, None)?, parallel, &random(device, &[7, 2, 16], 0))?;
        train_step(&Autocast::new(device, None)?, &layer, &x, &x);
        let global_norm =
            || gradients(&layer).iter().map(|gradient| dot(gradient, gradient)).sum::<f64>().sqrt() as f32;
        let before = global_norm();
        assert!(before > 1.0);
        for (limit, returned, norm_after) in [(1e6, before, before), (0.5, before, 0.5)] {
            approx::assert_relative_eq!(clip_gradients(&layer, limit)?.to_scalar()?, returned, max_relative = 1e-6);
            approx::assert_relative_eq!(global_norm(), norm_after, max_relative = 1e-6);
        }
        Ok(())
    };
    for (ranks, parallelism) in [(1, TensorParallel), (2, TensorParallel), (4, SequenceParallel)] {
        on_ranks(ranks, parallelism, run).unwrap();
    }
}

#[test]
fn the_norm_of_huge_or_tiny_gradients_is_right() {
    let parameter = ones(&cpu(), DType::F32);
    for size in [1e30, 1e-30] {
        parameter.set_gradient(&tensor(parameter.device(), &[3], &[3.0 * size, 0.0, 4.0 * size])).unwrap();
        approx::assert_relative_eq!(
            gradient_norm(&parameter).unwrap().to_scalar().unwrap(),
            5.0 * size,
            max_relative = 1e-6,
            epsilon = 0.0
        );
    }
}

#[test]
fn a_bad_gradient_on_one_rank_skips_the_update_on_all() {
    let results = on_ranks(2, TensorParallel, |device, parallel| {
        let linear = Linear::builder(2, 2).column_parallel(parallel.clone()).build(Scope::new(device, 0))?;
        let before = weights(&linear);
        linear.weight().set_gradient(&full(device, &[1, 2], [1.0, f32::NAN][parallel.group().rank()]))?;
        let norm = AdamW::new([ParameterGroup::new(&linear)])?.clipping(1.0)?.step(0.1)?.to_scalar()?;
        assert_identical(&weights(&linear), &before);
        Ok(norm)
    });
    assert!(results.unwrap().iter().all(|norm| norm.is_nan()));
}

#[test]
fn a_mesh_of_data_and_tensor_ranks_matches_one_rank() {
    let run = |mesh: &Mesh| {
        let device = mesh.device();
        let data = mesh.group("data")?;
        let parallel = Parallel::sequence(mesh.group("tensor")?);
        let layer = TransformerLayer::builder(16, 32, 2).parallel(parallel.clone()).build(Scope::new(device, 0))?;
        let autocast = Autocast::new(device, None)?;
        let samples = data.shard(4);
        let learn = |weight: f32| {
            autocast.step(&layer, |cx| {
                let cx = &cx.with_batch(Batch::default().first_sample(samples.start));
                let x = ops::scatter_sequence(
                    cx,
                    &parallel,
                    &ops::narrow(&random(device, &[5, 4, 16], 0), 1, samples.clone())?,
                )?;
                forward_backward(cx, &layer, &x, &scaled(&x, weight))
            })
        };
        learn(1.0)?;
        reduce_gradients(&layer, &data, Averaging::Tokens(5 * samples.len() as u64))?;
        let by_tokens = gradients(&layer);
        layer.clear_gradients();
        learn(1.0 / samples.len() as f32)?;
        let norm = AdamW::new([ParameterGroup::new(&layer).epsilon(1e-2)])?.data_parallel(data).step(0.01)?;
        Ok::<_, Error>([by_tokens, vec![norm], weights(&layer)])
    };
    let one_rank = Mesh::run(&cpu(), &[("data", 1), ("tensor", 1)], run).unwrap().remove(0);
    for results in Mesh::run(&cpu(), &[("data", 2), ("tensor", 2)], run).unwrap() {
        for (found, expected) in results.iter().zip(&one_rank) {
            assert_all_close(found, expected, 2e-5, "a mesh of four");
        }
    }
}

#[test]
fn a_lone_rank_averages_its_gradients_in_place() -> Result<()> {
    let device = cpu();
    let linear = linear(&device, 300, 300);
    let gradient = random(&device, &[300, 300], 0);
    linear.weight().set_gradient(&gradient)?;
    let peak = device.memory().peak;
    ottava::optim::reduce_gradients(&linear, &Group::default(), ottava::optim::Averaging::Tokens(4))?;
    assert!(device.memory().peak < peak + 1000);
    assert_identical(&[linear.weight().gradient()?.unwrap()], &[scaled(&gradient, 0.25)]);
    Ok(())
}
