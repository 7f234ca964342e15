//! Sampled tokens follow the distribution that the settings describe.

use super::*;

#[test]
fn frequencies_follow_temperature_then_top_k_then_top_p() {
    let logits = [0.1f32, 0.4, 0.0, 0.2, 0.3].map(f32::ln);
    let seeded = Sampling::seeded(3);
    for (settings, weights) in [
        (seeded, [1.0, 4.0, 0.0, 2.0, 3.0]),
        (seeded.temperature(0.5), [1.0, 16.0, 0.0, 4.0, 9.0]),
        (seeded.top_k(3), [0.0, 4.0, 0.0, 2.0, 3.0]),
        (seeded.top_p(0.75), [0.0, 4.0, 0.0, 2.0, 3.0]),
        (seeded.top_k(3).top_p(0.75), [0.0, 4.0, 0.0, 0.0, 3.0]),
        (seeded.top_p(1e-9), [0.0, 1.0, 0.0, 0.0, 0.0]),
        (Sampling::greedy(), [0.0, 1.0, 0.0, 0.0, 0.0]),
    ] {
        let mut sampler = Sampler::new(settings).unwrap();
        let mut frequencies = [0.0f64; 5];
        let total = weights.iter().sum::<f64>();
        for _ in 0..20_000 {
            frequencies[sampler.pick(&logits).unwrap() as usize] += 1.0 / 20_000.0;
        }
        let is_near =
            |(found, weight): (&f64, f64)| (found - weight / total).abs() < if weight == 0.0 { 1e-9 } else { 0.012 };
        assert!(frequencies.iter().zip(weights).all(is_near), "{settings:?} gave {frequencies:?}");
    }
}

#[test]
fn bad_settings_and_logits_are_refused() {
    let seeded = Sampling::seeded(0);
    for (settings, word) in
        [(seeded.temperature(-1.0), "temperature"), (seeded.top_k(0), "top-k"), (seeded.top_p(f64::NAN), "top-p")]
    {
        assert_refused(Sampler::new(settings), &[word]);
    }
    for logits in [&[0.0, f32::NAN][..], &[f32::INFINITY], &[f32::NEG_INFINITY], &[]] {
        assert_refused(Sampler::new(seeded).unwrap().pick(logits), &["logits"]);
    }
}
