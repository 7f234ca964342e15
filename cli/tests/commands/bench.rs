//! The form of a benchmark's results.

use crate::{assert_refused, json};

#[test]
fn layer_reports_each_precision_and_action_as_superbench_does() {
    let size = "--hidden_size 32 --intermediate_size 64 --num_attention_heads 2 --seq_len 9 --batch_size 2 --ranks 2 --sequence_parallel";
    let command =
        format!("bench layer {size} --num_steps 3 --precision bfloat16 fp8_e5m2 --model_action train inference");
    let report = &json(&command.split(' ').collect::<Vec<_>>())[0][0];
    assert_eq!(report["return_code"], 0);
    for name in ["bf16_train", "bf16_inference", "fp8_e5m2_train", "fp8_e5m2_inference"] {
        let [times, throughputs] = ["step_time", "throughput"].map(|metric| {
            let values: Vec<f64> =
                serde_json::from_value(report["raw_data"][format!("{name}_{metric}")][0].clone()).unwrap();
            let mean = report["result"][format!("{name}_{metric}")][0].as_f64().unwrap();
            assert!(values.len() == 3 && (values.iter().sum::<f64>() / 3.0 / mean - 1.0).abs() < 1e-9);
            values
        });
        assert!((times[0] * throughputs[0] - 2000.0).abs() < 1e-6);
    }
}

#[test]
fn impossible_sizes_are_named() {
    assert_refused(&["bench", "layer", "--num_attention_heads", "7"], &["7 heads", "768"]);
    assert_refused(&["bench", "layer", "--seq_len", "18446744073709551615"], &["overflows"]);
    assert_refused(&["bench", "layer", "--intermediate_size", "1000000000000"], &["out of memory"]);
}
