//! `ottava check` and `tools/gpu-check`, on the PTX interpreter.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use crate::interpreter::{json_lines, reports_of, run_on_interpreter};
use crate::{assert_refused, path_str};

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

/// Whether a GPU of this capability ever takes `kernel` from the file called `name` that was built for `target`.
fn can_use(capability: u32, name: &str, target: &str, kernel: &str) -> bool {
    let is_portable_fp8_gemm = name.starts_with("gemm_") && kernel.starts_with("fp8_");
    let has_fp8_mma = matches!(capability, 89 | 120);
    match target {
        "90a" => capability == 90,
        "120a" => capability == 120,
        _ if is_portable_fp8_gemm => (target == "89") == has_fp8_mma,
        "89" if name == "gemm_multistage" => has_fp8_mma,
        "89" => capability >= 89,
        _ if name.ends_with("_aligned") => capability < 89,
        _ if name == "attention_multistage_a100" => capability == 80,
        _ if name == "attention_multistage" && kernel.ends_with("128") => capability != 80,
        // It serves only FP8 products by cuBLASLt and on Hopper.
        _ if kernel == "transpose" => capability >= 89,
        _ if kernel == "arrange_scales" => capability >= 90,
        _ if kernel == "transpose_fp4" || kernel == "alpha_and_beta" => capability >= 100,
        // From Hopper on, `mma.sync` cannot show the peak.
        _ => !(name == "peak" && kernel == "tensor_cores" && capability >= 90),
    }
}

/// As `FILE KERNEL`.
fn usable_kernels(capability: u32) -> BTreeSet<String> {
    let mut kernels = BTreeSet::new();
    for entry in fs::read_dir(Path::new(ROOT).join("ptx")).unwrap() {
        let path = entry.unwrap().path();
        let Some(file) = path.file_name().unwrap().to_str().unwrap().strip_suffix(".ptx") else { continue };
        let (name, target) = file.split_once(".sm_").unwrap();
        for entry in fs::read_to_string(&path).unwrap().split(".entry ").skip(1) {
            let kernel = entry.split('(').next().unwrap();
            if can_use(capability, name, target, kernel) {
                kernels.insert(format!("{file} {kernel}"));
            }
        }
    }
    kernels
}

fn assert_check_passes_and_launches_every_kernel(capability: u32) {
    let log = tempfile::NamedTempFile::new().unwrap();
    let settings = [("PTX_SIM_LOG", path_str(log.path())), ("PTX_SIM_CUBLASLT", "right")];
    let checked =
        reports_of(run_on_interpreter(&format!("sm_{capability}"), 1, &settings, "check --json --device=cuda", &[]))
            .remove(0);
    assert_eq!(checked["failed"], 0);
    assert!(checked["passed"] == checked["checks"].as_array().unwrap().len());
    let events = json_lines(&fs::read(log.path()).unwrap());
    let launched: BTreeSet<_> = events
        .iter()
        .filter(|event| event["event"] == "launch")
        .map(|event| format!("{} {}", event["file"].as_str().unwrap(), event["kernel"].as_str().unwrap()))
        .collect();
    let differing: Vec<_> = usable_kernels(capability).symmetric_difference(&launched).cloned().collect();
    assert!(differing.is_empty(), "{differing:#?}");
    for library in ["cublaslt", "nccl"] {
        assert!(events.iter().any(|event| event["event"] == library), "{library}");
    }
}

#[test]
fn check_launches_every_kernel_of_ampere() {
    assert_check_passes_and_launches_every_kernel(80);
}

#[test]
fn check_launches_every_kernel_of_ada() {
    assert_check_passes_and_launches_every_kernel(89);
}

#[test]
fn check_launches_every_kernel_of_hopper() {
    assert_check_passes_and_launches_every_kernel(90);
}

#[test]
fn check_launches_every_kernel_of_blackwell() {
    assert_check_passes_and_launches_every_kernel(120);
}

#[test]
fn check_gives_the_cause_of_each_failure() {
    for (settings, only, cause) in [
        ([("PTX_SIM_NCCL", "fails")], "nccl", "FAIL nccl (one rank): "),
        ([("PTX_SIM_CUBLASLT", "wrong")], "gemm (float32) through", "but the portable kernel gives"),
    ] {
        let output = run_on_interpreter("sm_89", 1, &settings, "check --device=cuda --only", &[only]);
        assert_eq!(output.status.code(), Some(1), "{output:?}");
        assert!(String::from_utf8_lossy(&output.stdout).contains(cause), "{output:?}");
    }
    assert_refused(&["check", "--only", "norm", "nrom"], &["\"nrom\"", "norm (float32)"]);
}

/// Three steps of two kernels, in the format of `ncu --csv`.
fn ncu_csv() -> String {
    let mut csv =
        "==PROF== Connected\n\"ID\",\"Kernel Name\",\"Block Size\",\"Metric Name\",\"Metric Unit\",\"Metric Value\"\n"
            .to_owned();
    for (launch, kernel) in ["tiles_256", "next_step"].repeat(3).into_iter().enumerate() {
        let time = format!("{launch},000,000");
        for (metric, value) in [("gpu__time_duration.sum", time.as_str()), ("dram__throughput.avg", "41.5")] {
            csv += &format!("\"{launch}\",\"{kernel}\",\"(384, 1, 1)\",\"{metric}\",\"\",\"{value}\"\n");
        }
    }
    csv
}

#[test]
fn the_script_runs_the_chosen_parts_and_ends_with_a_table() {
    let folder = tempfile::tempdir().unwrap();
    let peers = "| Work | ottava, ms |\n| GEMM | 2.0 | | eager 1.8 | 0.90 (0.89 to 0.91) | 0.95, **missed** |";
    for (program, script) in [
        ("ncu", format!("until [ \"$1\" = --log-file ]; do shift; done; printf %s '{}' >\"$2\"", ncu_csv())),
        ("python3", format!("[ \"$1\" = -c ] || echo '{peers}'")),
    ] {
        fs::write(folder.path().join(program), format!("#!/bin/sh\n{script}\n")).unwrap();
        fs::set_permissions(folder.path().join(program), fs::Permissions::from_mode(0o755)).unwrap();
    }
    let results = folder.path().join("results.txt");
    let run = |nccl: &str, parts: &[&str]| {
        let mut command = Command::new(Path::new(ROOT).join("tools/gpu-check"));
        command
            .args([env!("CARGO_BIN_EXE_ottava"), path_str(&results), "--small"])
            .args(parts)
            .env("PTX_SIM_NCCL", nccl);
        command.env("PATH", format!("{}:{}", path_str(folder.path()), std::env::var("PATH").unwrap()));
        ptx_sim::stand_in(&mut command, "sm_89", 1).unwrap().output().unwrap()
    };
    let output = run("", &["start", "nccl", "train", "sizes", "products", "ncu", "peers"]);
    let written = fs::read_to_string(&results).unwrap();
    assert!(output.status.success(), "{written}");
    for line in [
        "| NCCL, one rank | passed |",
        "| train | passed | loss from ",
        "| timed GEMMs, portable | passed |",
        "| timed GEMMs, hopper | not run | the GPU is sm_89 |",
        "| timed large layer | passed |",
        "| five products | not run | the GPU is sm_89 |",
        "| ncu | passed | 2 launches take 9.000 ms |",
        "| GEMM | passed | 2.0 ms; 0.90 (0.89 to 0.91) times the fastest peer | 0.95, missed |",
        "| parity | not run | not chosen |",
    ] {
        assert!(written.contains(line), "{line}\n{written}");
        assert!(String::from_utf8_lossy(&output.stdout).contains(line), "{line}\n{written}");
    }
    let failing = run("fails", &["nccl"]);
    assert_eq!(failing.status.code(), Some(1));
    assert!(fs::read_to_string(&results).unwrap().contains("one rank | failed |"));
    assert_eq!(run("", &["nothing"]).status.code(), Some(2));
}

#[test]
fn the_script_tests_the_pytorch_front_end_or_says_why_not() {
    let folder = tempfile::tempdir().unwrap();
    let python = folder.path().join("python3");
    fs::write(&python, "#!/bin/sh\necho \"python3 $*\"\ncase \"$*\" in *\"$FAILS_ON\"*) exit 1; esac\n").unwrap();
    fs::set_permissions(&python, fs::Permissions::from_mode(0o755)).unwrap();
    let results = folder.path().join("results.txt");
    for (fails_on, status, lines) in [
        ("no such words", 0, ["/python/tests --device cuda", "| pytorch, overhead | passed |"]),
        ("torch.cuda", 0, ["| pytorch | not run |", "there is no PyTorch with CUDA"]),
        ("import ottava", 0, ["| pytorch | not run |", "python3 cannot import ottava.pytorch"]),
        ("import pytest", 0, ["| pytorch, tests | not run |", "| pytorch, overhead | passed |"]),
        ("-m pytest", 1, ["| pytorch, tests | failed |", "| pytorch, overhead | passed |"]),
    ] {
        let mut command = Command::new(Path::new(ROOT).join("tools/gpu-check"));
        command.args([env!("CARGO_BIN_EXE_ottava"), path_str(&results), "pytorch"]).env("FAILS_ON", fails_on);
        command.env("PATH", format!("{}:{}", path_str(folder.path()), std::env::var("PATH").unwrap()));
        let output = ptx_sim::stand_in(&mut command, "sm_89", 1).unwrap().output().unwrap();
        let written = fs::read_to_string(&results).unwrap();
        assert_eq!(output.status.code(), Some(status), "{written}");
        for line in lines {
            assert!(written.contains(line), "{line}\n{written}");
        }
    }
}

#[test]
fn the_script_checks_and_times_both_backward_passes_of_hoppers_attention() {
    let results = tempfile::NamedTempFile::new().unwrap();
    let log = tempfile::NamedTempFile::new().unwrap();
    let mut command = Command::new(Path::new(ROOT).join("tools/gpu-check"));
    command.args([env!("CARGO_BIN_EXE_ottava"), path_str(results.path()), "--small", "products"]);
    let output = ptx_sim::stand_in(command.env("PTX_SIM_LOG", log.path()), "sm_90", 1).unwrap().output().unwrap();
    let written = fs::read_to_string(results.path()).unwrap();
    assert!(output.status.success(), "{written}");
    for name in ["check, 5 products", "timed attention, 7 products", "timed large layer, 5 products"] {
        assert!(written.contains(&format!("| {name} | passed |")), "{name}\n{written}");
    }
    assert!(fs::read_to_string(log.path()).unwrap().contains("\"kernel\":\"five_products_bfloat16_64"));
}
