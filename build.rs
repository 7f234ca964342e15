//! Embeds the CUDA kernels, by writing the table that `src/device/cuda/modules.rs` includes.
//!
//! The table has each file's committed PTX, and its cubin if it has one. If there is an nvcc, it also has a fresh
//! build of the same source, which is tried first.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=cuda\ncargo::rerun-if-changed=ptx");
    let root = cargo_folder("CARGO_MANIFEST_DIR")?;
    let out = cargo_folder("OUT_DIR")?;
    let mut paths = fs::read_dir(root.join("ptx"))?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    paths.sort();

    let mut nvcc = find_nvcc();
    let mut table = String::from("&[\n");
    for committed in paths {
        // The files of interest have names like `norm.sm_89.ptx`.
        let Some(file) = committed.file_name().and_then(|file| file.to_str()) else { continue };
        let Some((name, target)) = file.strip_suffix(".ptx").and_then(|stem| stem.split_once(".sm_")) else { continue };
        let has_cubin = committed.with_extension("cubin").exists();

        let mut builds = Vec::new();
        if let Some(compiler) = &nvcc {
            let source = root.join("cuda").join(name).with_extension("cu");
            let fresh = out.join(file);
            match compile(compiler, &source, target, &fresh, has_cubin) {
                Ok(()) => builds.push(build_literal(&fresh, has_cubin)),
                Err(cause) => {
                    let compiler = compiler.display();
                    let source = source.display();
                    println!("cargo::warning={compiler} failed on {source}, so the committed PTX is used: {cause}");
                    // One warning is enough, so the remaining files are not tried.
                    nvcc = None;
                }
            }
        }
        builds.push(build_literal(&committed, has_cubin));

        let builds = builds.join(", ");
        let capability = target.trim_end_matches('a');
        table += &format!(
            "KernelFile {{ name: {name:?}, target: {capability}, label: \"{name}.sm_{target}\", builds: &[{builds}] }},\n"
        );
    }
    fs::write(out.join("ptx.rs"), table + "]")
}

fn cargo_folder(variable: &str) -> io::Result<PathBuf> {
    env::var_os(variable).map(PathBuf::from).ok_or_else(|| io::Error::other("run this through cargo"))
}

/// The Rust source of a `Build` that embeds this PTX file, and the cubin next to it.
fn build_literal(ptx: &Path, has_cubin: bool) -> String {
    let cubin =
        if has_cubin { format!("Some(include_bytes!({:?}))", ptx.with_extension("cubin")) } else { "None".to_owned() };
    format!("Build {{ ptx: include_str!({ptx:?}), cubin: {cubin} }}")
}

/// The nvcc that `OTTAVA_NVCC` names, or else that of the CUDA toolkit or the path. An empty `OTTAVA_NVCC` means none.
fn find_nvcc() -> Option<PathBuf> {
    let variable = |name: &str| {
        println!("cargo::rerun-if-env-changed={name}");
        env::var_os(name)
    };
    if let Some(named) = variable("OTTAVA_NVCC") {
        return (!named.is_empty()).then(|| named.into());
    }
    let toolkits = ["CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(variable).map(|root| Path::new(&root).join("bin"));
    let path = env::var_os("PATH").unwrap_or_default();
    toolkits
        .chain(env::split_paths(&path))
        .map(|folder| folder.join(format!("nvcc{}", env::consts::EXE_SUFFIX)))
        .find(|file| file.is_file())
}

/// Compiles `source` to `ptx`, and assembles that into a cubin next to it if one is wanted.
fn compile(nvcc: &Path, source: &Path, target: &str, ptx: &Path, wants_cubin: bool) -> Result<(), String> {
    run_nvcc(nvcc, &["-ptx", "-O3", "-std=c++17", &format!("-arch=compute_{target}")], source, ptx)?;
    if wants_cubin {
        let gencode = format!("-gencode=arch=compute_{target},code=sm_{target}");
        run_nvcc(nvcc, &["-cubin", &gencode], ptx, &ptx.with_extension("cubin"))?;
    }
    Ok(())
}

/// Fails with the first line of nvcc's errors.
fn run_nvcc(nvcc: &Path, flags: &[&str], input: &Path, output: &Path) -> Result<(), String> {
    let result =
        Command::new(nvcc).args(flags).arg(input).arg("-o").arg(output).output().map_err(|cause| cause.to_string())?;
    if result.status.success() {
        return Ok(());
    }
    Err(String::from_utf8_lossy(&result.stderr).lines().next().unwrap_or_default().to_owned())
}
