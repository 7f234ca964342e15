//! The command with `--device cuda`, on the PTX interpreter.

use std::fs;

use crate::damaged_cases::edited_copy;
use crate::interpreter::{json_lines, reports_of, run_on_interpreter};
use crate::{case_path, cases_folder, path_str};

fn assert_every_case_passes(gpu: &str, gpus: usize, multi_rank_flags: &str) {
    for ranks in ["--ranks=1", multi_rank_flags] {
        let reports = reports_of(run_on_interpreter(
            gpu,
            gpus,
            &[("OTTAVA_NO_POOL", "1")],
            &format!("replay --device=cuda --json {ranks}"),
            &[path_str(&cases_folder())],
        ));
        assert_eq!(
            reports.iter().filter(|report| report["passed"] == true).count(),
            fs::read_dir(cases_folder()).unwrap().count()
        );
    }
}

#[test]
fn every_case_passes_on_ampere() {
    assert_every_case_passes("sm_80", 2, "--ranks=2");
}

#[test]
fn every_case_passes_on_ada() {
    assert_every_case_passes("sm_89", 1, "--ranks=2 --sequence-parallel");
}

#[test]
fn every_case_passes_through_the_multistage_kernels() {
    assert_every_case_passes("sm_89", 1, "--ranks=2 --sequence-parallel --gemm=multistage");
}

#[test]
fn every_case_passes_on_hopper() {
    assert_every_case_passes("sm_90", 4, "--ranks=4 --sequence-parallel");
}

#[test]
fn every_case_passes_through_the_hopper_kernels() {
    let log = tempfile::NamedTempFile::new().unwrap();
    let line = "replay --device=cuda --json --gemm=hopper";
    let settings = [("PTX_SIM_LOG", path_str(log.path())), ("OTTAVA_NO_POOL", "1")];
    let reports = reports_of(run_on_interpreter("sm_90", 1, &settings, line, &[path_str(&cases_folder())]));
    assert!(reports.iter().all(|report| report["passed"] == true));
    let log = fs::read_to_string(log.path()).unwrap();
    for (kernel, min_launches) in [
        ("tiles_128", 400),
        ("tiles_256", 2),
        ("keys_bfloat16_64", 2),
        ("outputs_float16_128", 2),
        ("fp8_outputs_float16_64", 2),
        ("fp8_outputs_bfloat16_128", 2),
    ] {
        assert!(log.matches(kernel).count() >= min_launches, "{kernel}");
    }
    let refused = run_on_interpreter("sm_89", 1, &[], line, &[&case_path("layernorm")]);
    assert!(String::from_utf8_lossy(&refused.stderr).contains("need compute capability 9.0"));
}

#[test]
fn every_case_with_block_scales_passes_on_blackwell() {
    let has_block_scales = |path: &String| ["fp4", "mxfp8", "block"].iter().any(|kind| path.contains(kind));
    let paths = fs::read_dir(cases_folder()).unwrap().map(|entry| path_str(&entry.unwrap().path()).to_owned());
    let paths: Vec<_> = paths.filter(has_block_scales).collect();
    for (gpu, gemm, launch) in [("sm_120", "multistage", "block_scaled_e2m1x2"), ("sm_100", "cublaslt", "Vec16E4M3")] {
        let log = tempfile::NamedTempFile::new().unwrap();
        let folder = tempfile::tempdir().unwrap();
        for (index, path) in paths.iter().enumerate() {
            fs::copy(path, folder.path().join(format!("{index}.safetensors"))).unwrap();
        }
        let settings = [("PTX_SIM_CUBLASLT", "right"), ("PTX_SIM_LOG", path_str(log.path())), ("OTTAVA_NO_POOL", "1")];
        for ranks in ["--ranks=1", "--ranks=2 --sequence-parallel"] {
            let line = format!("replay --device=cuda --json --gemm={gemm} {ranks}");
            let reports = reports_of(run_on_interpreter(gpu, 2, &settings, &line, &[path_str(folder.path())]));
            assert_eq!(reports.iter().filter(|report| report["passed"] == true).count(), paths.len());
        }
        let launches = fs::read_to_string(log.path()).unwrap().matches(launch).count();
        assert!(launches > 50, "{gpu}: {launches}");
    }
}

#[test]
fn every_case_passes_with_the_other_pins() {
    for (gpu, gemm) in [("sm_80", "cublaslt"), ("sm_89", "cublaslt"), ("sm_90", "portable")] {
        let line = format!("replay --device=cuda --json --gemm={gemm}");
        let reports = reports_of(run_on_interpreter(
            gpu,
            1,
            &[("PTX_SIM_CUBLASLT", "right")],
            &line,
            &[path_str(&cases_folder())],
        ));
        assert!(reports.iter().all(|report| report["passed"] == true));
    }
}

/// Weights that are too large by some factor give the same results as a kernel whose inverse scale is too large by it.
#[test]
fn a_wrong_scale_fails_despite_the_allowance() {
    let planted = [
        ("linear-current-hybrid", 1.005),
        ("linear-current-e5m2", 1.005),
        ("groupedlinear-current", 1.005),
        ("layernormmlp-swiglu-current", 1.02),
        ("moe-current", 1.02),
        ("layer-llama-current", 1.05),
    ];
    let files = planted.map(|(name, factor): (_, f32)| {
        edited_copy(&case_path(name), |_, tensors| {
            let matrices =
                tensors.iter_mut().filter(|(name, tensor)| name.starts_with("param.") && tensor.shape.len() == 2);
            for bytes in matrices.flat_map(|(_, tensor)| tensor.bytes.as_chunks_mut().0) {
                *bytes = (factor * f32::from_le_bytes(*bytes)).to_le_bytes();
            }
        })
    });
    for (gpu, gemm) in [("sm_80", "portable"), ("sm_89", "portable"), ("sm_89", "cublaslt"), ("sm_90", "hopper")] {
        let line = format!("replay --device=cuda --json --gemm={gemm}");
        let paths = files.each_ref().map(|file| path_str(file.path()));
        let reports = json_lines(&run_on_interpreter(gpu, 1, &[("PTX_SIM_CUBLASLT", "right")], &line, &paths).stdout);
        let verdicts: Vec<_> = reports.iter().map(|report| report["passed"].as_bool()).collect();
        assert_eq!(verdicts, planted.map(|_| Some(false)), "{gpu}, {gemm}");
    }
}

#[test]
fn the_fixed_rule_gives_the_large_case_to_the_hopper_gemm() {
    let log = tempfile::NamedTempFile::new().unwrap();
    let settings = [("PTX_SIM_LOG", path_str(log.path()))];
    reports_of(run_on_interpreter(
        "sm_90",
        1,
        &settings,
        "replay --device=cuda --json",
        &[&case_path("linear-delayed-large")],
    ));
    // Each of the three products, and its probe.
    assert_eq!(fs::read_to_string(log.path()).unwrap().matches("\"kernel\":\"tiles_").count(), 2 * 3);
}

#[test]
fn a_hopper_kernel_whose_loads_never_arrive_traps() {
    for name in ["linear-bfloat16", "attention-bfloat16-64"] {
        let output = run_on_interpreter(
            "sm_90",
            1,
            &[("PTX_SIM_FAULT", "tma")],
            "replay --device=cuda --gemm=hopper",
            &[&case_path(name)],
        );
        let message = String::from_utf8_lossy(&output.stderr);
        let words = ["deadlock", "the kernel trapped", "the probe of hopper", "pin the portable GEMM"];
        assert!(!output.status.success(), "{message}");
        assert!(words.iter().all(|word| message.contains(word)), "{message}");
    }
}

/// `tools/ptx-sim/remove_barriers.py` does this for every fence, wait and barrier of every kernel.
#[test]
fn no_proxy_fence_of_hoppers_attention_can_be_removed() {
    let caught = tempfile::NamedTempFile::new().unwrap();
    let settings = [("PTX_SIM_REMOVALS", path_str(caught.path()))];
    reports_of(run_on_interpreter(
        "sm_90",
        1,
        &settings,
        "replay --device=cuda --json",
        &[&case_path("attention-bfloat16-64")],
    ));
    let caught = fs::read_to_string(caught.path()).unwrap();
    let ptx = include_str!("../../../ptx/attention_hopper.sm_90a.ptx");
    let kernel = ptx.split(".entry ").find(|entry| entry.starts_with("outputs_bfloat16_64(")).unwrap();
    let fences: Vec<_> = kernel.lines().enumerate().filter(|(_, line)| line.contains("fence.proxy.async")).collect();
    assert!(fences.len() > 1);
    for (line, _) in fences {
        assert!(caught.contains(&format!("attention_hopper.sm_90a outputs_bfloat16_64 {line}\n")), "line {line}");
    }
}

#[test]
fn graphs_change_no_loss_on_several_ranks() {
    let size = "--hidden-size=16 --intermediate-size=16 --num-attention-heads=2 --num-layers=1 --seq-len=4";
    let line = format!("train {size} --batch-size=1 --steps=4 --ranks=2 --sequence-parallel --sample-length=0 --json");
    let log = tempfile::NamedTempFile::new().unwrap();
    let run = |flags: &[&str]| run_on_interpreter("sm_89", 2, &[("PTX_SIM_LOG", path_str(log.path()))], &line, flags);
    let [plain, replayed] = [&[][..], &["--graph"]].map(|flags| reports_of(run(flags)).remove(0)["losses"].take());
    assert_eq!(plain, replayed);
    assert_eq!(fs::read_to_string(log.path()).unwrap().matches("end_of_replay").count(), 2 * 2);

    for (flags, advice) in
        [(["--graph", "--comm=threads"], "use NCCL"), (["--graph", "--data-parallel=2"], "--batch-size of 2")]
    {
        let refused = run(&flags);
        assert_eq!(refused.status.code(), Some(2));
        assert!(String::from_utf8_lossy(&refused.stderr).contains(advice));
    }
}

#[test]
fn graphs_change_no_loss() {
    let size =
        "--hidden-size=16 --intermediate-size=16 --num-attention-heads=1 --num-layers=1 --seq-len=8 --batch-size=2";
    let log = tempfile::NamedTempFile::new().unwrap();
    let [plain, replayed] = [&[][..], &["--graph"]].map(|flags| {
        let line = format!("train {size} --steps=6 --dropout=0.1 --fast-accumulation --sample-length=0 --json");
        reports_of(run_on_interpreter("sm_90", 1, &[("PTX_SIM_LOG", path_str(log.path()))], &line, flags)).remove(0)
                ["losses"]
                .take()
    });
    assert!(plain == replayed);
    assert_eq!(plain.as_array().unwrap().len(), 6);
    assert_eq!(fs::read_to_string(log.path()).unwrap().matches("end_of_replay").count(), 4);
    for bench in [
        "layer --hidden_size=16 --intermediate_size=16 --num_attention_heads=1 --seq_len=4 --graph --model_action=train,inference",
        "gemm --shapes=9,16,32 --epilogue --gemm=hopper --device_clock",
    ] {
        assert_eq!(
            reports_of(run_on_interpreter("sm_90", 1, &[], &format!("bench {bench} --num_steps=2 --json"), &[]))[0][0]
                ["return_code"],
            0
        );
    }
}

#[test]
fn every_case_passes_through_the_stand_in_for_cublaslt() {
    let log = tempfile::NamedTempFile::new().unwrap();
    let line = "replay --device=cuda --json --gemm=cuBLASLt";
    let settings = [("PTX_SIM_CUBLASLT", "right"), ("PTX_SIM_LOG", path_str(log.path())), ("OTTAVA_NO_POOL", "1")];
    let reports = reports_of(run_on_interpreter("sm_90", 1, &settings, line, &[path_str(&cases_folder())]));
    assert!(reports.iter().all(|report| report["passed"] == true));
    assert!(fs::read_to_string(log.path()).unwrap().matches("cublaslt").count() > reports.len());
    let missing = run_on_interpreter("sm_90", 1, &[], line, &[&case_path("layernorm")]);
    assert_eq!(missing.status.code(), Some(2));
    assert!(String::from_utf8_lossy(&missing.stderr).contains("cublasLtCreate"));

    let size = "--hidden_size=16 --intermediate_size=32 --num_attention_heads=1 --seq_len=8";
    let tuned = run_on_interpreter("sm_90", 1, &settings, &format!("bench layer {size} --tune --num_steps=1"), &[]);
    assert!(tuned.status.success());
    assert!(String::from_utf8_lossy(&tuned.stderr).contains("e5m2 e4m3 bfloat16 16x16x32: "));
}

#[test]
fn a_tiny_model_learns_as_on_the_cpu() {
    let size =
        "--hidden-size=32 --intermediate-size=32 --num-attention-heads=2 --num-layers=1 --seq-len=16 --batch-size=2";
    let [gpu, cpu] = ["--device=auto", "--device=cpu --dtype=bfloat16"].map(|device| {
        let line =
            format!("train {size} --steps=30 --warmup-steps=5 --learning-rate=0.02 --sample-length=2 --json {device}");
        let report = reports_of(run_on_interpreter("sm_89", 1, &[], &line, &[])).remove(0);
        assert_eq!(report["dtype"], "bfloat16");
        serde_json::from_value::<Vec<f64>>(report["losses"].clone()).unwrap()
    });
    let late_mean = |losses: &[f64]| losses[20..].iter().sum::<f64>() / 10.0;
    assert!(gpu != cpu, "{gpu:?} and {cpu:?}");
    assert!(late_mean(&gpu) < 0.6 * gpu[0], "{gpu:?} and {cpu:?}");
    assert!((late_mean(&gpu) / late_mean(&cpu) - 1.0).abs() < 0.03, "{gpu:?} and {cpu:?}");
}

#[test]
fn a_model_learns_through_the_hopper_gemm_and_attention() {
    let log = tempfile::NamedTempFile::new().unwrap();
    let size =
        "--hidden-size=64 --intermediate-size=32 --num-attention-heads=1 --num-layers=1 --seq-len=16 --batch-size=2";
    let [gpu, cpu] = ["--device=cuda --gemm=hopper", "--device=cpu --dtype=bfloat16"].map(|device| {
        let line =
            format!("train {size} --steps=10 --warmup-steps=2 --learning-rate=0.02 --sample-length=0 --json {device}");
        let report =
            reports_of(run_on_interpreter("sm_90", 1, &[("PTX_SIM_LOG", path_str(log.path()))], &line, &[])).remove(0);
        serde_json::from_value::<Vec<f64>>(report["losses"].clone()).unwrap()
    });
    assert!(gpu[9] < 0.75 * gpu[0], "{gpu:?} and {cpu:?}");
    assert!((gpu[9] / cpu[9] - 1.0).abs() < 0.03, "{gpu:?} and {cpu:?}");
    let log = fs::read_to_string(log.path()).unwrap();
    for (kernel, per_step) in [("tiles_", 12), ("outputs_", 1), ("queries_", 1), ("keys_", 1)] {
        assert!(log.matches(&format!("\"kernel\":\"{kernel}")).count() >= 10 * per_step, "{kernel}");
    }
}

#[test]
fn benchmarks_check_their_results_against_the_cpu() {
    for bench in [
        "layer --hidden_size=32 --intermediate_size=16 --num_attention_heads=1 --seq_len=4 --graph",
        "gemm --shapes=9,16,32 --epilogue",
        "kernels --rows=3 --hidden_size=8 --seq_len=4 --num_attention_heads=1 --kernels=d2d,cast_mxfp8,gelu,attention",
    ] {
        let line = format!("bench {bench} --correctness --device_clock --num_warmup=0 --num_steps=2 --json");
        let result = reports_of(run_on_interpreter("sm_89", 1, &[], &line, &[])).remove(0)[0]["result"].take();
        let checked: Vec<_> =
            result.as_object().unwrap().iter().filter(|(name, _)| name.ends_with("_correctness")).collect();
        assert!(!checked.is_empty(), "{result}");
        assert!(checked.iter().all(|(_, runs)| runs[0] == 1.0), "{result}");
    }
}

#[test]
fn a_warm_step_takes_few_launches_and_meets_no_bank_conflicts_in_gemms_or_attention() {
    let log = tempfile::NamedTempFile::new().unwrap();
    let size = "--hidden_size=128 --intermediate_size=128 --num_attention_heads=2 --seq_len=128 --batch_size=1";
    reports_of(run_on_interpreter(
        "sm_89",
        1,
        &[("PTX_SIM_LOG", path_str(log.path()))],
        &format!("bench layer {size} --precision=fp8_hybrid --num_warmup=3 --num_steps=1 --json"),
        &[],
    ));
    // The benchmark reads the device before and after each step.
    let events = json_lines(&fs::read(log.path()).unwrap());
    let step = events
        .rsplit(|event| event["event"] == "copy_to_host" || event["event"] == "synchronize")
        .find(|run| !run.is_empty())
        .unwrap();
    let count = |file: &str| {
        step.iter().filter(|event| event["file"].as_str().is_some_and(|name| name.starts_with(file))).count()
    };
    // Attention takes one launch for the forward pass, one for dQ, and one for dK and dV.
    assert_eq!([count("gemm_"), count("attention"), count("random")], [12, 3, 1]);
    assert!(step.len() <= 33, "{} commands", step.len());
    for event in step {
        assert!(event["event"] == "launch" || event["event"] == "fill", "{event}");
        let is_tiled =
            event["kernel"].as_str().is_some_and(|name| name.starts_with("fp8_") || name.contains("bfloat16"));
        assert!(!is_tiled || event["bank_conflicts"] == 0, "{event}");
    }
}

#[test]
fn cuda_says_why_it_cannot_be_used_and_auto_takes_the_cpu() {
    for (gpu, gpus, driver, reason) in [
        ("sm_75", 1, "13000", "sm_75"),
        ("sm_90", 0, "13000", "NO_DEVICE"),
        ("sm_90", 1, "12020", "CUDA 12.2"),
        ("sm_90", 1, "stub", "STUB_LIBRARY"),
        ("sm_90", 1, "contained", "status 226, CUDA_ERROR_CONTAINED"),
    ] {
        let replay = |device| {
            run_on_interpreter(
                gpu,
                gpus,
                &[("PTX_SIM_DRIVER", driver)],
                &format!("replay --json --device={device}"),
                &[&case_path("layernorm")],
            )
        };
        let refused = replay("cuda");
        assert_eq!(refused.status.code(), Some(2), "{refused:?}");
        assert!(String::from_utf8_lossy(&refused.stderr).contains(reason), "{refused:?}");
        assert_eq!(reports_of(replay("auto"))[0]["passed"], true);
    }
    let on_oldest_driver = run_on_interpreter(
        "sm_80",
        1,
        &[("PTX_SIM_DRIVER", "12040")],
        "replay --json --device=cuda",
        &[&case_path("layernorm")],
    );
    assert_eq!(reports_of(on_oldest_driver)[0]["passed"], true);
    let short_of_memory = run_on_interpreter(
        "sm_80",
        1,
        &[("PTX_SIM_MEMORY", "4000")],
        "replay --device=cuda",
        &[&case_path("layernorm")],
    );
    assert_eq!(short_of_memory.status.code(), Some(2));
    assert!(String::from_utf8_lossy(&short_of_memory.stderr).contains("out of memory"));
}

#[test]
fn a_cublaslt_that_is_newer_than_the_driver_is_passed_over() {
    let settings = [("PTX_SIM_CUBLASLT", "right"), ("PTX_SIM_DRIVER", "12080"), ("OTTAVA_NO_LIBRARY_SEARCH", "1")];
    let output =
        run_on_interpreter("sm_89", 1, &settings, "replay --device=cuda --gemm=cublaslt", &[&case_path("layernorm")]);
    assert!(String::from_utf8_lossy(&output.stderr).contains("libcublasLt 12, which"), "{output:?}");
}

#[test]
fn check_passes_and_report_lists_the_gpus() {
    let line = "check --json --device=cpu --ranks=3 --sequence-parallel";
    let checked = reports_of(run_on_interpreter("sm_89", 1, &[], line, &[])).remove(0);
    assert_eq!(checked["failed"], 0);
    assert!(checked["passed"] == checked["checks"].as_array().unwrap().len());
    let short_of_memory = run_on_interpreter("sm_80", 1, &[("PTX_SIM_MEMORY", "4000")], "check --device=cuda", &[]);
    assert_eq!(short_of_memory.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&short_of_memory.stdout).contains("FAIL gemm (float32)"));

    let report = reports_of(run_on_interpreter(
        "sm_80",
        2,
        &[("PTX_SIM_MEMORY", "100000")],
        "report --json --device=cuda:1",
        &[],
    ))
    .remove(0);
    assert_eq!(report["device"], "cuda:1");
    assert_eq!(report["formats_by_card"][2]["formats"]["NVFP4"], "emulated");
    assert_eq!(report["cuda"]["driver"], "13.0");
    assert_eq!(report["cuda"]["cards"][1]["capability"], 80);
    assert_eq!(["optimiser", "gemm"].map(|family| report["kernels"][family]["usable"] == true), [true, false]);
    let report = reports_of(run_on_interpreter("sm_75", 1, &[], "report --json", &[])).remove(0);
    assert_eq!(report["device"], "cpu:0");
    assert!(report["cuda"]["reason"].as_str().unwrap().contains("sm_75"));
}

#[test]
fn benchmarks_run_on_a_gpu_and_read_its_sensors_if_there_is_nvml() {
    let gemm = "bench gemm --device=cuda --json --shapes=9,16,32 --in_types=fp8e5m2 --correctness --num_steps=1";
    let result = reports_of(run_on_interpreter("sm_80", 2, &[("PTX_SIM_NVML", "1")], gemm, &["--ranks=2"])).remove(0)
        [0]["result"]
        .take();
    assert_eq!(
        ["gpu_power:0", "gpu_power:1", "gpu_temperature:1"].map(|name| result[name][0].as_f64()),
        [100.0, 201.0, 42.0].map(Some)
    );
    assert!(result["fp8e5m2_0_9_16_32_share_of_limit"][0].is_number());
    let kernels = "bench kernels --device=cuda --json --rows=2 --hidden_size=8 --seq_len=4 --num_attention_heads=1 --num_steps=1 --num_warmup=0";
    let result = reports_of(run_on_interpreter("sm_90", 1, &[], kernels, &[])).remove(0)[0]["result"].take();
    assert!(result["h2d_bw"][0].is_number());
    assert!(result["gpu_power:0"].is_null());
    assert!(result["attention_share_of_limit"].is_null());
}
