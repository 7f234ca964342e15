//! What a first run on a GPU finds and loads.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;

use serde_json::Value;

use crate::interpreter::{json_lines, reports_of, run_on_interpreter};
use crate::path_str;

const LIBRARIES: [&str; 2] = ["libcublasLt.so.13", "libnccl.so.2"];

#[test]
fn the_driver_compiles_only_the_kernels_that_are_launched() {
    let log = tempfile::NamedTempFile::new().unwrap();
    let size = "--hidden_size=64 --intermediate_size=16 --num_attention_heads=1 --seq_len=4";
    let line = format!("bench layer {size} --precision=fp8_hybrid --num_warmup=0 --num_steps=1 --json");
    reports_of(run_on_interpreter("sm_90", 1, &[("PTX_SIM_LOG", path_str(log.path()))], &line, &[]));
    let events = json_lines(&fs::read(log.path()).unwrap());
    let is_for_hopper = |event: &&Value| event["file"].as_str().unwrap().ends_with("sm_90a");
    let events_of_kind = |kind| events.iter().filter(move |event| event["event"] == kind);
    let (hopper_loads, other_loads): (Vec<_>, Vec<_>) = events_of_kind("load").partition(is_for_hopper);
    assert_eq!(hopper_loads.len(), 2, "{hopper_loads:?}");
    assert!(hopper_loads.iter().all(|load| load["machine_code"] == true), "{hopper_loads:?}");
    let launches = events_of_kind("launch").filter(|launch| !is_for_hopper(launch));
    let launched: BTreeSet<_> = launches.map(|launch| format!("{} {}", launch["file"], launch["kernel"])).collect();
    assert!(other_loads.len() == launched.len(), "{other_loads:?}");
    assert!(other_loads.iter().all(|load| load["kernels"] == 1), "{other_loads:?}");
}

/// Asks for the report of a machine whose library path holds only the driver, and whose `variable` names `path`.
fn command(root: &Path, variable: &str, path: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ottava"));
    command.args(["report", "--device=cuda", "--no-kernels", "--json"]).env_clear();
    command.env("LD_LIBRARY_PATH", root.join("driver")).env("PTX_SIM_CUBLASLT", "right").env(variable, root.join(path));
    command
}

fn report(root: &Path, variable: &str, path: &str) -> Value {
    reports_of(command(root, variable, path).output().unwrap()).remove(0)
}

/// Puts the interpreter into `folder` under this name.
fn install(folder: &Path, name: &str) {
    fs::create_dir_all(folder).unwrap();
    symlink(std::env::current_exe().unwrap().with_file_name("libptx_sim.so"), folder.join(name)).unwrap();
}

#[test]
fn libraries_are_found_where_pip_and_conda_put_them() {
    const PACKAGES: &str = "env/lib/python3.12/site-packages";
    let for_cuda_12 = [format!("{PACKAGES}/nvidia/cublas/lib"), format!("{PACKAGES}/nvidia/nccl/lib")];
    let for_cuda_13 = [format!("{PACKAGES}/nvidia/cu13/lib"), for_cuda_12[1].clone()];
    let in_conda = ["env/lib".to_owned(), "env/lib".to_owned()];
    for (variable, path, folders) in [
        ("VIRTUAL_ENV", "env", &for_cuda_12),
        ("VIRTUAL_ENV", "env", &for_cuda_13),
        ("CONDA_PREFIX", "env", &in_conda),
        ("CONDA_PREFIX", "env", &for_cuda_13),
        ("PYTHONPATH", PACKAGES, &for_cuda_13),
        ("PATH", "env/bin", &for_cuda_13),
    ] {
        let root = tempfile::tempdir().unwrap();
        let root = root.path();
        install(&root.join("driver"), "libcuda.so");
        install(&root.join("env/bin"), "python3");
        for (folder, name) in folders.iter().zip(LIBRARIES) {
            install(&root.join(folder), name);
        }
        let report = report(root, variable, path);
        assert_eq!(report["cublaslt"]["version"], 130_100, "{variable}: {report}");
        assert!(report["transports"].as_array().unwrap().contains(&"nccl".into()), "{variable}: {report}");
    }
}

#[test]
fn a_library_that_does_not_load_is_named_and_passed_over() {
    let root = tempfile::tempdir().unwrap();
    let root = root.path();
    install(&root.join("driver"), "libcuda.so");
    fs::create_dir_all(root.join("env/lib")).unwrap();
    let broken = root.join("env/lib").join(LIBRARIES[0]);
    fs::write(&broken, "no library").unwrap();
    let reason = report(root, "CONDA_PREFIX", "env")["cublaslt"]["reason"].take();
    assert!([path_str(&broken), "too short"].iter().all(|word| reason.as_str().unwrap().contains(word)), "{reason}");
    install(&root.join("env/lib/python3.11/site-packages/nvidia/cu13/lib"), LIBRARIES[0]);
    assert_eq!(report(root, "CONDA_PREFIX", "env")["cublaslt"]["version"], 130_100);

    let unsearched = command(root, "CONDA_PREFIX", "env").env("OTTAVA_NO_LIBRARY_SEARCH", "1").output().unwrap();
    assert!(reports_of(unsearched)[0]["cublaslt"]["version"].is_null());
}
