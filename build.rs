//! Embeds the committed PTX of each kernel file and, if there is an nvcc, a fresh build to try before it.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=cuda\ncargo::rerun-if-changed=ptx");
    let folder =
        |variable| env::var_os(variable).map(PathBuf::from).ok_or_else(|| io::Error::other("run this through cargo"));
    let (root, out) = (folder("CARGO_MANIFEST_DIR")?, folder("OUT_DIR")?);
    let mut files = fs::read_dir(root.join("ptx"))?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    files.sort();

    let (mut nvcc, mut table) = (find_nvcc(), String::from("&[\n"));
    for committed in files {
        let Some(file) = committed.file_name().and_then(|file| file.to_str()) else { continue };
        let Some((name, target)) = file.strip_suffix(".ptx").and_then(|stem| stem.split_once(".sm_")) else { continue };
        let fresh = out.join(file);
        nvcc = nvcc.filter(|nvcc| compile(nvcc, &root.join("cuda").join(name).with_extension("cu"), target, &fresh));
        let texts = nvcc.iter().map(|_| &fresh).chain([&committed]).map(|path| format!("include_str!({path:?})"));
        let target = target.trim_end_matches('a');
        table += &format!(
            "Ptx {{ name: {name:?}, target: {target}, texts: &[{}] }},\n",
            texts.collect::<Vec<_>>().join(", ")
        );
    }
    fs::write(out.join("ptx.rs"), table + "]")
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

fn compile(nvcc: &Path, source: &Path, target: &str, output: &Path) -> bool {
    let arch = format!("-arch=compute_{target}");
    let cause =
        match Command::new(nvcc).args(["-ptx", "-O3", "-std=c++17", &arch, "-o"]).args([output, source]).output() {
            Ok(result) if result.status.success() => return true,
            Ok(result) => String::from_utf8_lossy(&result.stderr).lines().next().unwrap_or_default().to_owned(),
            Err(cause) => cause.to_string(),
        };
    println!("cargo::warning={} failed on {}, so the committed PTX is used: {cause}", nvcc.display(), source.display());
    false
}
