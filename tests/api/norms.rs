//! LayerNorm of rows whose variance is tiny or zero next to their mean, or whose first element is an outlier.

use crate::common::*;

#[test]
fn r30_a_large_mean_costs_no_precision() {
    for device in every_cpu() {
        for mean in [100.0, 1000.0, 10000.0] {
            let row: Vec<f32> = (0..16u8).map(|index| mean + 0.001 * f32::from(index)).collect();
            let exact_mean = row.iter().map(|&value| f64::from(value)).sum::<f64>() / 16.0;
            let centred: Vec<_> = row.iter().map(|&value| f64::from(value) - exact_mean).collect();
            let deviation = (centred.iter().map(|value| value * value).sum::<f64>() / 16.0 + 1e-5).sqrt();
            let expected =
                tensor(&device, &[1, 16], &centred.iter().map(|value| (value / deviation) as f32).collect::<Vec<_>>());

            let input = tensor(&device, &[1, 16], &row);
            let scope = Scope::new(&device, 0);
            let cx = Context::inference(&device, delayed()).unwrap();
            let linear =
                LayerNormLinear::builder(16, 4).norm_output(NormOutput::Ungathered).build(scope.at("linear")).unwrap();
            let mlp = LayerNormMlp::builder(16, 4).norm_output(NormOutput::Gathered).build(scope.at("mlp")).unwrap();
            assert_close(&infer(&LayerNorm::builder(16).build(scope).unwrap(), None, &input), &expected, 1e-6);
            assert_close(&linear.forward_with(&cx, &input).unwrap().0.norm_output.unwrap(), &expected, 1e-6);
            assert_close(&mlp.forward_with(&cx, &input, None).unwrap().0.norm_output.unwrap(), &expected, 1e-6);
        }
    }
}

#[test]
fn r30_a_constant_row_gives_beta() {
    for device in every_cpu() {
        let norm = LayerNorm::builder(37).build(Scope::new(&device, 0)).unwrap();
        perturb_parameters(&norm, 1.0);
        assert_identical(
            &[infer(&norm, None, &full(&device, &[37], 12345.678))],
            &[norm.bias().unwrap().value().unwrap()],
        );
    }
}

/// With the tolerance of Transformer Engine's own test, which outputs near zero find hardest.
pub fn assert_an_outlier_costs_no_precision(device: &Device) {
    let mut row = values(&random(device, &[768], 0));
    row[0] = 20.0;
    let mean = row.iter().map(|&value| f64::from(value)).sum::<f64>() / 768.0;
    let variance = row.iter().map(|&value| (f64::from(value) - mean).powi(2)).sum::<f64>() / 768.0;
    let norm = LayerNorm::builder(768).build(Scope::new(device, 0)).unwrap();
    for (found, value) in values(&infer(&norm, None, &tensor(device, &[1, 768], &row))).into_iter().zip(&row) {
        let expected = (f64::from(*value) - mean) / (variance + 1e-5).sqrt();
        assert!((f64::from(found) - expected).abs() <= 1e-7 + 1.3e-6 * expected.abs(), "{found} for {expected}");
    }
}

#[test]
fn an_outlying_first_element_costs_no_precision() {
    every_cpu().for_each(|device| assert_an_outlier_costs_no_precision(&device));
}
