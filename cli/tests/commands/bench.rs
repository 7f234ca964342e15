//! The form of each benchmark's results, at tiny sizes. No time is asserted.

use std::fs;

use serde_json::{Value, json};

use crate::{assert_refused, ottava, path_str};

const LAYER: &str = "layer --hidden_size 32 --intermediate_size 64 --num_attention_heads 2 --seq_len 9";

fn bench_arguments(line: &str) -> Vec<&str> {
    ["bench"].into_iter().chain(line.split(' ')).collect()
}

/// The report of a benchmark that must succeed.
fn bench(line: &str) -> Value {
    let report = crate::json(&bench_arguments(line)).remove(0)[0].take();
    assert_eq!(report["return_code"], 0);
    report
}

/// A metric of the report's first run.
#[track_caller]
fn metric(report: &Value, name: &str) -> f64 {
    report["result"][name][0].as_f64().unwrap_or_else(|| panic!("{name} is not in {report}"))
}

/// The per-step values behind a metric of the report's first run.
fn series(report: &Value, name: &str) -> Vec<f64> {
    serde_json::from_value(report["raw_data"][name][0].clone()).unwrap()
}

#[track_caller]
fn assert_nearly_equal(a: f64, b: f64) {
    assert!((a / b - 1.0).abs() < 1e-9, "{a} is not {b}");
}

#[test]
fn layer_reports_each_precision_and_action_as_superbench_does() {
    let report = bench(&format!(
        "{LAYER} --ranks 2 --sequence_parallel --num_steps 3 --precision bfloat16 fp8_e5m2 --model_action train inference --run_count 2"
    ));
    assert_eq!([&report["run_count"], &report["result"]["return_code"]], [&json!(2), &json!([0, 0])]);
    for name in ["bf16_train", "bf16_inference", "fp8_e5m2_train", "fp8_e5m2_inference"] {
        let [times, throughputs] = ["step_time", "throughput"].map(|kind| {
            let values = series(&report, &format!("{name}_{kind}"));
            assert_nearly_equal(values.iter().sum::<f64>() / 3.0, metric(&report, &format!("{name}_{kind}")));
            values
        });
        assert_nearly_equal(times[0] * throughputs[0], 2000.0);
        assert_eq!(report["result"].get(format!("{name}_step_time_99.9")).is_some(), name.ends_with("inference"));
        assert!(metric(&report, &format!("{name}_share_of_limit")) > 0.0);
    }
}

#[test]
fn flops_count_the_products_of_every_layer_and_copy() {
    let size = "--hidden_size 16 --num_attention_heads 2 --intermediate_size 24 --seq_len 5 --batch_size 3";
    let model = "model --num_hidden_layers 2 --data-parallel 2 --model";
    // The layers, each one's weights, and the scores of a sample and a head.
    for (command, layers, weights, scores) in [
        ("layer".to_owned(), 1, 16 * (64 + 48), 15),
        (format!("{model} bert-base"), 4, 16 * (64 + 48), 25),
        (format!("{model} llama2-70b --num_key_value_heads 1"), 4, 16 * (48 + 72), 15),
    ] {
        let report =
            bench(&format!("{command} {size} --precision float32 --model_action train inference --num_steps 1"));
        let forward = f64::from(layers * 3 * (2 * 5 * weights + 4 * scores * 16));
        for (action, passes) in [("inference", 1.0), ("train", 3.0)] {
            let metric_of = |name: &str| metric(&report, &format!("fp32_{action}_{name}"));
            assert_nearly_equal(metric_of("flops") * metric_of("step_time") * 1e9, passes * forward);
        }
    }
}

#[test]
fn a_run_ends_at_the_earlier_limit_and_logs_as_it_goes() {
    let steps = |limits: &str| {
        series(&bench(&format!("{LAYER} --ranks 2 --precision float32 {limits}")), "fp32_train_step_time").len()
    };
    assert_eq!(
        ["--num_steps 4 --duration 9999", "--num_steps 4 --duration 1e-9", "--num_steps 0 --duration 1e-9"].map(steps),
        [4, 1, 1]
    );
    assert_refused(&bench_arguments(&format!("{LAYER} --num_steps 0")), &["both 0"]);
    let log = ottava(&bench_arguments(&format!("{LAYER} --precision float32 --num_steps 5 --log_n_steps 2"))).stderr;
    assert_eq!(String::from_utf8(log).unwrap().matches("fp32_train: step ").count(), 2);
}

#[test]
fn every_family_of_models_runs_in_six_precisions() {
    let size = "--hidden_size 16 --num_hidden_layers 1 --num_attention_heads 2 --intermediate_size 24 --seq_len 5 --num_steps 1 --num_warmup 0";
    let every_mode = "--precision float32 bfloat16 float16 fp8_hybrid fp8_e4m3 fp8_e5m2 --model_action train inference";
    for (preset, ranks) in [
        ("bert-base", "--ranks 2 --sequence-parallel"),
        ("gpt2-xl", "--data-parallel 2"),
        ("llama2-70b", "--num_key_value_heads 1"),
    ] {
        let report = bench(&format!("model --model {preset} {size} {every_mode} {ranks}"));
        assert_eq!(report["name"], format!("ottava-{preset}"));
        assert_eq!(
            report["result"].as_object().unwrap().keys().filter(|name| name.ends_with("_step_time")).count(),
            12
        );
    }
    assert_refused(&bench_arguments("model --model llama2-70b --num_hidden_layers 4000"), &["out of memory"]);
}

#[test]
fn gemm_takes_ranges_checks_results_and_goes_on_after_a_failure() {
    let report = bench(
        "gemm --shapes 3:12:4,5,40 --batch 0:2:+2 --in_types fp32 fp16 bf16 fp8e4m3 fp8e5m2 --correctness --num_steps 2",
    );
    for kind in ["fp32", "fp16", "bf16", "fp8e4m3", "fp8e5m2"] {
        for (case, operations) in [("0_3_5_40", 15.0 * 79.0), ("2_12_5_40", 120.0 * 79.0)] {
            let metric_of = |name: &str| metric(&report, &format!("{kind}_{case}_{name}"));
            assert_nearly_equal(metric_of("flops") * metric_of("time") * 1e6, operations);
            assert_eq!([metric_of("correctness"), metric_of("error_rate")], [1.0, 0.0]);
        }
    }
    for (flags, code) in
        [("8,8,64 --in_types bf16 --correctness --eps 1e-9", 3), ("9999999,9999999,8 8,8,64 --in_types bf16", 4)]
    {
        let output = ottava(&bench_arguments(&format!("gemm --json --shapes {flags}")));
        let report = &serde_json::from_slice::<Value>(&output.stdout).unwrap()[0];
        assert_eq!(output.status.code(), Some(1));
        assert!(report["return_code"] == code);
        assert!(metric(report, "bf16_0_8_8_64_flops") > 0.0);
    }
}

#[test]
fn kernels_collectives_and_distributed_inference_report_their_metrics() {
    let report = bench("kernels --rows 9 --hidden_size 40 --seq_len 9 --num_attention_heads 1 --num_steps 1");
    for name in [
        "wall_time",
        "queued_time",
        "d2d_bw",
        "cast_share_of_limit",
        "layer_norm_backward_bw",
        "swiglu_bw",
        "attention_flops",
    ] {
        assert!(metric(&report, name) > 0.0);
    }
    let report = bench(
        "collectives --ranks 3 --operation allreduce allgather reducescatter broadcast alltoall --maxbytes 1K --stepfactor 128 --iters 2 --check 1",
    );
    for (operation, bus_factor_in_thirds) in
        [("allreduce", 4.0), ("allgather", 2.0), ("reducescatter", 2.0), ("broadcast", 3.0), ("alltoall", 2.0)]
    {
        for bytes in [8, 1024] {
            let metric_of = |name: &str| metric(&report, &format!("{operation}_{bytes}_{name}"));
            assert_nearly_equal(metric_of("algbw") * metric_of("time") * 1e3, bytes.into());
            assert_nearly_equal(3.0 * metric_of("busbw") / metric_of("algbw"), bus_factor_in_thirds);
            assert_eq!(metric_of("correctness"), 1.0);
        }
    }
    for kernels in [
        "addmm --communication_kernel allgather --activation_kernel tanh --precision fp8_e4m3",
        "mul --communication_kernel alltoall",
    ] {
        let report = bench(&format!(
            "dist-inference --ranks 2 --batch_size 3 --input_size 8 --hidden_size 9 --num_layers 2 --computation_kernel {kernels}"
        ));
        assert!(series(&report, "step_times").contains(&metric(&report, "step_times_90")));
    }
}

#[test]
fn compare_flags_what_is_slower_missing_or_failed() {
    let folder = tempfile::tempdir().unwrap();
    let [old, new] = ["old.json", "new.json"].map(|name| folder.path().join(name));
    let regressions = |baseline: Value, result: Value| {
        fs::write(&old, format!("\u{feff}{baseline:#}").replace('\n', "\r\n")).unwrap();
        fs::write(&new, json!([{ "name": "b", "result": result }]).to_string()).unwrap();
        let output = ottava(&["bench", "compare", path_str(&old), path_str(&new), "--json"]);
        let listed = serde_json::from_slice::<Value>(&output.stdout).unwrap()["regressions"].take();
        let names: Vec<_> = listed
            .as_array()
            .unwrap()
            .iter()
            .map(|regression| regression["metric"].as_str().unwrap().to_owned())
            .collect();
        assert_eq!(output.status.code(), Some((!names.is_empty()).into()));
        names
    };
    let real = bench(LAYER);
    assert!(regressions(real["result"].clone(), real["result"].clone()).is_empty());
    let baseline = json!([{ "name": "b", "result": { "a_time_99.9": [10], "b_time": [10], "c_bw": [10], "d_flops": [10], "e_bw": [1], "f_bw": [1], "gpu_power:0": [1] } }]);
    let result = json!({ "a_time_99.9": [10, 12], "b_time": [10.4], "c_bw": [9.4], "d_flops": [20], "f_bw": [null], "return_code": [4] });
    assert_eq!(regressions(baseline, result), ["b/a_time_99.9", "b/c_bw", "b/e_bw", "b/f_bw", "b/return_code"]);
    let keys = format!("[{}{{}}]", "{},".repeat(1 << 21));
    for (contents, word) in [
        (&*keys, "limit of 2097152 keys"),
        ("{\"a_time\": ", "not JSON"),
        ("[]", "nothing"),
        ("{\"result\": {}}", "no name"),
        ("{\"a_time\": \"fast\"}", "no number"),
    ] {
        fs::write(&old, contents).unwrap();
        assert_refused(&["bench", "compare", path_str(&old), path_str(&new)], &["old.json", word]);
    }
}

#[test]
fn plots_are_svg_files_with_their_labels() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("plot.svg");
    for (command, labels) in [
        (bench_arguments(LAYER), ["fp8_hybrid_train", "tokens/s"]),
        ([&crate::train::TINY_TRAINING[..], &["--steps=3"]].concat(), ["<polyline", "loss"]),
    ] {
        assert!(ottava(&[&command[..], &["--plot", path_str(&path)]].concat()).status.success());
        let plot = fs::read_to_string(&path).unwrap();
        assert!(plot.starts_with("<svg"));
        assert!(labels.iter().all(|label| plot.contains(label)));
    }
    assert_refused(&["bench", "layer", "--plot", path_str(&path.join("inside.svg"))], &["--plot", "cannot write"]);
}

#[test]
fn impossible_sizes_are_named() {
    for (line, causes) in [
        ("layer --num_attention_heads 7", &["7 heads", "768"][..]),
        ("layer --seq_len 18446744073709551615", &["overflows"]),
        ("layer --intermediate_size 1000000000000", &["out of memory"]),
        ("gemm --shapes 4294967296,4294967296,8", &["overflows"]),
        ("gemm --shapes 1:4000:+1,1:4000:+1,1:4000:+1", &["4096 cases"]),
        ("gemm --shapes 8,8", &["three sizes"]),
        ("gemm --shapes 8,0,8", &["at least 1"]),
        ("collectives", &["--ranks 2"]),
        ("kernels --mem_type htod", &["need a GPU"]),
    ] {
        assert_refused(&bench_arguments(line), causes);
    }
}
