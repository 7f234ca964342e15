//! Counting what FP8 casts clip and flush.

use ottava::fp8::{Health, TensorHealth};

use crate::common::*;

/// The report on a linear's input and weight. Under the input's fixed scale of 112, two values are too large, three too
/// small, and one is NaN.
pub fn health_of_planted_values(device: &Device) -> Result<Vec<TensorHealth>> {
    let linear = linear(device, 100, 3);
    let health = Health::default();
    let mut input = vec![1.0; 5000];
    input[4990..].copy_from_slice(&[4.0, -4.1, 900.0, 1e-7, -1e-9, 8e-6, 1e-5, 0.0, f32::NAN, 2.0]);
    linear.set_input_amax(4.0)?;
    linear.forward(&Context::inference(device, delayed())?.monitored(&health), &tensor(device, &[50, 100], &input))?;
    Ok(health.take())
}

#[test]
fn planted_values_are_counted() {
    for device in every_cpu() {
        let [input, weight] = &health_of_planted_values(&device).unwrap()[..] else { panic!("two operands") };
        assert_eq!(input.path.as_str(), "input_scaling");
        assert_eq!(input.amax, 900.0);
        assert!((input.scale.unwrap() - 112.0).abs() < 1e-4);
        assert_eq!([input.clipped, input.flushed, input.not_finite], [2.0, 3.0, 1.0].map(|count| count / 5000.0));
        assert_eq!([weight.clipped, weight.not_finite], [0.0; 2]);
    }
}

#[test]
fn monitoring_changes_no_result_and_sees_every_operand_on_every_rank() {
    for recipe in every_recipe().into_iter().flatten() {
        let reports = Mesh::run(&cpu(), &[("tensor", 2)], |mesh| {
            let device = mesh.device();
            let parallel = Parallel::sequence(mesh.group("tensor")?);
            let health = Health::default();
            let run = |adapt_context: &dyn Fn(&Context) -> Context| {
                let layer =
                    TransformerLayer::builder(16, 32, 2).parallel(parallel.clone()).build(Scope::new(device, 0))?;
                let autocast = Autocast::new(device, recipe)?;
                let input = random(device, &[5, 2, 16], mesh.rank() as u64);
                let step = || autocast.step(&layer, |cx| forward_backward(&adapt_context(cx), &layer, &input, &input));
                Ok::<_, Error>([&step()?[..], &step()?, &gradients(&layer)].concat())
            };
            assert_identical(&run(&|cx| cx.monitored(&health))?, &run(&Context::clone)?);
            health.take_across(mesh)
        });
        let reports = reports.unwrap();
        assert_eq!(reports[0].len(), 12);
        assert_eq!(&reports[0], &reports[1]);
        let is_per_tensor = matches!(recipe, Recipe::Delayed(_) | Recipe::Current(_));
        assert!(
            reports[0]
                .iter()
                .all(|report| report.amax > 0.0 && report.clipped < 0.1 && report.scale.is_some() == is_per_tensor)
        );
    }
}
