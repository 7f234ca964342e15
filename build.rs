//! Embeds each kernel file's committed PTX and machine code and, if there is an nvcc, a fresh build to try before them.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=cuda\ncargo::rerun-if-changed=ptx");
    let folder =
        |variable| env::var_os(variable).map(PathBuf::from).ok_or_else(|| io::Error::other("run this through cargo"));
    let root = folder("CARGO_MANIFEST_DIR")?;
    let out = folder("OUT_DIR")?;
    let mut files = fs::read_dir(root.join("ptx"))?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    files.sort();

    let mut nvcc = find_nvcc();
    let mut table = String::from("&[\n");
    for committed in files {
        let Some(file) = committed.file_name().and_then(|file| file.to_str()) else { continue };
        let Some((name, target)) = file.strip_suffix(".ptx").and_then(|stem| stem.split_once(".sm_")) else { continue };
        let has_machine_code = committed.with_extension("cubin").exists();
        let fresh = out.join(file);
        let source = root.join("cuda").join(name).with_extension("cu");
        nvcc = nvcc.filter(|nvcc| compile(nvcc, &source, target, &fresh, has_machine_code));
        let builds = nvcc.iter().map(|_| &fresh).chain([&committed]).map(|ptx| embed(ptx, has_machine_code));
        let builds = builds.collect::<Vec<_>>().join(", ");
        let capability = target.trim_end_matches('a');
        table += &format!(
            "KernelFile {{ name: {name:?}, target: {capability}, label: \"{name}.sm_{target}\", builds: &[{builds}] }},\n"
        );
    }
    fs::write(out.join("ptx.rs"), table + "]")
}

/// A `Build`, as Rust.
fn embed(ptx: &Path, has_machine_code: bool) -> String {
    let machine_code = match has_machine_code {
        true => format!("Some(include_bytes!({:?}))", ptx.with_extension("cubin")),
        false => "None".to_owned(),
    };
    format!("Build {{ ptx: include_str!({ptx:?}), machine_code: {machine_code} }}")
}

/// `OTTAVA_NVCC` names it, or rules it out if empty.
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

fn compile(nvcc: &Path, source: &Path, target: &str, ptx: &Path, has_machine_code: bool) -> bool {
    let run = |flags: &[&str], input: &Path, output: &Path| {
        let result = Command::new(nvcc).args(flags).arg(input).arg("-o").arg(output).output();
        match result.map_err(|cause| cause.to_string())? {
            result if result.status.success() => Ok(()),
            result => Err(String::from_utf8_lossy(&result.stderr).lines().next().unwrap_or_default().to_owned()),
        }
    };
    let mut result = run(&["-ptx", "-O3", "-std=c++17", &format!("-arch=compute_{target}")], source, ptx);
    if has_machine_code {
        let gpu = format!("-gencode=arch=compute_{target},code=sm_{target}");
        result = result.and_then(|()| run(&["-cubin", &gpu], ptx, &ptx.with_extension("cubin")));
    }
    let Err(cause) = result else { return true };
    println!("cargo::warning={} failed on {}, so the committed PTX is used: {cause}", nvcc.display(), source.display());
    false
}
