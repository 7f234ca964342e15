//! Dynamic loss scaling: an update with a bad gradient is skipped on all ranks, and the scale follows.

use ottava::optim::LossScaling;
use ottava::train::Placement;

use crate::common::*;

/// After each of six updates, of which the third has an infinite gradient: the scale, the norm and the weights.
pub fn scales_and_weights(device: &Device) -> Result<Vec<Tensor>> {
    let parameter = Scope::new(device, 0).parameter("weight", &[5], Init::Constant(1.0), Placement::default())?;
    let scaling = LossScaling::default().initial(8.0).growth_interval(2);
    let mut optimizer =
        AdamW::new([ParameterGroup::new(&parameter).epsilon(0.1)])?.clipping(1.0)?.loss_scaling(scaling)?;
    let mut results = Vec::new();
    for step in 0..6 {
        parameter.set_gradient(&ops::multiply(
            &full(device, &[5], if step == 2 { f32::INFINITY } else { 3.0 }),
            &optimizer.loss_scale(),
        )?)?;
        let norm = optimizer.step(0.1)?;
        assert_eq!(optimizer.was_skipped()?, step == 2);
        assert_eq!(optimizer.skipped_updates()?, u64::from(step >= 2));
        results.extend([
            optimizer.loss_scale(),
            if step == 2 { full(device, &[], 0.0) } else { norm },
            parameter.value()?,
        ]);
    }
    Ok(results)
}

#[test]
fn the_scale_halves_after_a_skip_and_doubles_after_good_updates() {
    let results = scales_and_weights(&cpu()).unwrap();
    let device = cpu();
    assert_eq!(results.iter().step_by(3).flat_map(values).collect::<Vec<_>>(), [8.0, 16.0, 8.0, 8.0, 16.0, 16.0]);
    let plain = Scope::new(&device, 0).parameter("weight", &[5], Init::Constant(1.0), Placement::default()).unwrap();
    let mut optimizer = AdamW::new([ParameterGroup::new(&plain).epsilon(0.1)]).unwrap().clipping(1.0).unwrap();
    // Without loss scaling, the five good updates alone must give the same last norm and weights.
    let mut last_norm = None;
    for _ in 0..5 {
        plain.set_gradient(&full(&device, &[5], 3.0)).unwrap();
        last_norm = Some(optimizer.step(0.1).unwrap());
    }
    assert_identical(&results[16..], &[last_norm.unwrap(), plain.value().unwrap()]);
    assert_refused(optimizer.loss_scaling(LossScaling::default().initial(0.0)), &["first scale is 0"]);
}

#[test]
fn float16_gradients_that_would_vanish_still_move_the_weights() {
    let weight_change = |scaling: Option<LossScaling>| {
        let device = cpu();
        let linear = Linear::builder(8, 8).build(Scope::new(&device, 0).with_dtype(DType::F16)).unwrap();
        let mut optimizer = AdamW::new([ParameterGroup::new(&linear).epsilon(1e-12).weight_decay(0.0)]).unwrap();
        if let Some(scaling) = scaling {
            optimizer = optimizer.loss_scaling(scaling).unwrap();
        }
        let before = weights(&linear);
        let gradient = ops::multiply(&full(&device, &[4, 8], 1e-8), &optimizer.loss_scale()).unwrap();
        let [input, gradient] =
            [full(&device, &[4, 8], 1.0), gradient].map(|tensor| ops::cast(&tensor, DType::F16).unwrap());
        train_step(&Autocast::new(&device, None).unwrap(), &linear, &input, &gradient);
        optimizer.step(0.01).unwrap();
        distance(&weights(&linear)[0], &before[0])
    };
    assert_eq!(weight_change(None), 0.0);
    assert!((weight_change(Some(LossScaling::default())) - 0.08).abs() < 1e-3);
}

#[test]
fn one_bad_copy_of_a_replicated_gradient_stops_every_rank() {
    for bad_rank in 0..4 {
        let skipped = Mesh::run(&cpu(), &[("data", 2), ("tensor", 2)], |mesh| {
            let placement = Placement::beside(&Parallel::tensor(mesh.group("tensor")?));
            let parameter = Scope::new(mesh.device(), 0).parameter("weight", &[3], Init::Constant(1.0), placement)?;
            parameter.set_gradient(&full(mesh.device(), &[3], if mesh.rank() == bad_rank { f32::NAN } else { 1.0 }))?;
            let mut optimizer = AdamW::new([ParameterGroup::new(&parameter)])?.data_parallel(mesh.group("data")?);
            optimizer.step(0.1)?;
            Ok::<_, Error>(optimizer.was_skipped()? && values(&parameter.value()?) == [1.0; 3])
        });
        assert_eq!(skipped.unwrap(), [true; 4]);
    }
}
