//! NVIDIA's libraries beside the driver, found and loaded at run time.
//!
//! Most users have them from pip or conda, whose folders the system's loader does not search.

use std::env;
use std::error::Error as _;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use libloading::Library;

use crate::error::{Result, error};

/// Declares `Functions`, with a field for each of these C functions.
macro_rules! functions {
    ($($name:ident($($argument:ty),*) -> $result:ty;)+) => {
        #[allow(non_snake_case)]
        struct Functions {
            $($name: unsafe extern "C" fn($($argument),*) -> $result,)+
        }

        impl Functions {
            fn of(library: &'static libloading::Library) -> Result<Self, String> {
                Ok(Self {
                    // SAFETY: the signatures are the header's, and the library is never closed.
                    $($name: *unsafe { library.get(stringify!($name).as_bytes()) }
                        .map_err(|_| format!("it lacks {}", stringify!($name)))?,)+
                })
            }
        }
    };
}
pub(super) use functions;

/// What a library is called, and how its files are.
pub(super) struct Wanted<'a> {
    pub name: &'a str,
    /// For the message that none was found, such as `libnccl.so.2`.
    pub description: &'a str,
    /// The preferred one first.
    pub files: &'a [&'a str],
    /// Its folder in NVIDIA's wheels for CUDA 12, such as `cublas`.
    pub wheel: &'a str,
}

impl Wanted<'_> {
    /// What `accept` makes of the first copy that it takes. If it takes none, the error gives each one's cause.
    pub fn load<T>(&self, accept: impl Fn(&'static Library) -> Result<T, String>) -> Result<T> {
        let on_library_path = self.files.iter().map(PathBuf::from);
        let searches = env::var_os("OTTAVA_NO_LIBRARY_SEARCH").is_none_or(|value| value.is_empty());
        let folders = searches.then(|| folders(self.wheel)).into_iter().flatten();
        let installed = folders.flat_map(|folder| self.files.iter().map(move |file| folder.join(file)));
        let mut causes = Vec::new();
        for path in on_library_path.chain(installed.filter(|path| path.is_file())) {
            // SAFETY: loading NVIDIA's library runs only its own initialisers.
            let cause = match unsafe { Library::new(&path) } {
                Ok(library) => match accept(Box::leak(Box::new(library))) {
                    Ok(accepted) => return Ok(accepted),
                    Err(cause) => cause,
                },
                Err(_) if path.is_relative() => continue,
                Err(cause) => cause.source().map_or_else(|| cause.to_string(), ToString::to_string),
            };
            let cause = format!("{}: {cause}", path.display());
            if !causes.contains(&cause) {
                causes.push(cause);
            }
        }
        if causes.is_empty() {
            let others = if searches { ", nor in a conda prefix or among pip's nvidia packages" } else { "" };
            return Err(error!(Device, self.name, "{} is not on the library path{others}", self.description));
        }
        Err(error!(Device, self.name, "no copy of it can be used: {}", causes.join("; ")))
    }
}

/// Where conda and pip put a library.
fn folders(wheel: &str) -> impl Iterator<Item = PathBuf> {
    let of_conda = paths_in("CONDA_PREFIX").flat_map(|prefix| [prefix.join("lib"), prefix.join("Library/bin")]);
    // From CUDA 13 on, most wheels share one folder.
    let within = [format!("{wheel}/lib"), "cu13/lib".into(), format!("{wheel}/bin"), "cu13/bin/x86_64".into()];
    let of_pip = package_folders().flat_map(move |folder| within.clone().map(|rest| folder.join("nvidia").join(rest)));
    of_conda.chain(of_pip)
}

/// Python's `site-packages`, the active environment's first.
fn package_folders() -> impl Iterator<Item = PathBuf> {
    let is_python = |folder: &PathBuf| ["python3", "python"].iter().any(|name| folder.join(name).is_file());
    // Debian's Python is in /usr, and its pip installs to /usr/local.
    let with_local = |folder: PathBuf| folder.parent().map(|prefix| [prefix.to_owned(), prefix.join("local")]);
    let on_path = paths_in("PATH").filter(is_python).filter_map(with_local).flatten();
    let of_user = paths_in("HOME").map(|home| home.join(".local"));
    let prefixes = paths_in("VIRTUAL_ENV").chain(paths_in("CONDA_PREFIX")).chain(on_path).chain(of_user);
    paths_in("PYTHONPATH").chain(prefixes.flat_map(|prefix| package_folders_of(&prefix)))
}

fn package_folders_of(prefix: &Path) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(prefix.join("lib")).into_iter().flatten().flatten();
    let is_python = |name: OsString| name.to_string_lossy().starts_with("python3");
    let mut versions: Vec<_> = entries.filter(|entry| is_python(entry.file_name())).map(|entry| entry.path()).collect();
    versions.sort();
    let of_unix = versions.iter().flat_map(|version| ["site-packages", "dist-packages"].map(|name| version.join(name)));
    of_unix.chain([prefix.join("Lib/site-packages")]).collect()
}

/// Relative paths are left out, so that no library is loaded from whichever folder a program starts in.
fn paths_in(variable: &str) -> impl Iterator<Item = PathBuf> + use<> {
    let paths: Vec<_> = env::split_paths(&env::var_os(variable).unwrap_or_default()).collect();
    paths.into_iter().filter(|path| path.is_absolute())
}
