//! Finding and loading NCCL and cuBLASLt at run time.
//!
//! Most users have them from pip or conda, whose folders the system's loader does not search.

use std::env;
use std::error::Error as _;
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
            /// Looks up every function. The error names the first that is missing.
            fn load(library: &'static libloading::Library) -> Result<Self, String> {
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

/// A library to look for.
pub(super) struct LibrarySpec<'a> {
    /// The operation that errors name, such as `NCCL`.
    pub name: &'a str,
    /// What the error calls it if no copy is found, such as `libnccl.so.2`.
    pub description: &'a str,
    /// Its possible file names, the preferred one first.
    pub files: &'a [&'a str],
    /// Its folder in NVIDIA's wheels for CUDA 12, such as `cublas`.
    pub wheel: &'a str,
}

impl LibrarySpec<'_> {
    /// Loads each copy in turn until `accept` takes one. If it takes none, the error says what was wrong with each.
    pub fn load<T>(&self, accept: impl Fn(&'static Library) -> Result<T, String>) -> Result<T> {
        let searches_packages = env::var_os("OTTAVA_NO_LIBRARY_SEARCH").is_none_or(|value| value.is_empty());
        let folders = if searches_packages { conda_and_pip_folders(self.wheel) } else { Vec::new() };
        // The system's loader looks a bare file name up on the library path.
        let bare_names = self.files.iter().map(PathBuf::from);
        let in_packages = folders.iter().flat_map(|folder| self.files.iter().map(|file| folder.join(file)));

        let mut causes = Vec::new();
        for path in bare_names.chain(in_packages.filter(|path| path.is_file())) {
            // SAFETY: loading NVIDIA's library runs only its own initialisers.
            let cause = match unsafe { Library::new(&path) } {
                Ok(library) => match accept(Box::leak(Box::new(library))) {
                    Ok(accepted) => return Ok(accepted),
                    Err(cause) => cause,
                },
                // A bare name that does not load is taken to be absent.
                Err(_) if path.is_relative() => continue,
                Err(cause) => cause.source().map_or_else(|| cause.to_string(), ToString::to_string),
            };
            let cause = format!("{}: {cause}", path.display());
            if !causes.contains(&cause) {
                causes.push(cause);
            }
        }

        if causes.is_empty() {
            let elsewhere =
                if searches_packages { ", nor in a conda prefix or among pip's nvidia packages" } else { "" };
            return Err(error!(Device, self.name, "{} is not on the library path{elsewhere}", self.description));
        }
        Err(error!(Device, self.name, "no copy of it can be used: {}", causes.join("; ")))
    }
}

/// The folders where conda and pip may have put a library, on Linux or on Windows.
fn conda_and_pip_folders(wheel: &str) -> Vec<PathBuf> {
    let mut folders = Vec::new();
    for prefix in paths_in("CONDA_PREFIX") {
        folders.push(prefix.join("lib"));
        folders.push(prefix.join("Library/bin"));
    }
    // From CUDA 13 on, most wheels share one folder.
    let wheel_folders = [&format!("{wheel}/lib"), "cu13/lib", &format!("{wheel}/bin"), "cu13/bin/x86_64"];
    for packages in python_package_folders() {
        folders.extend(wheel_folders.map(|folder| packages.join("nvidia").join(folder)));
    }
    folders
}

/// Python's `site-packages` folders, the active environment's first.
fn python_package_folders() -> Vec<PathBuf> {
    let mut prefixes = paths_in("VIRTUAL_ENV");
    prefixes.extend(paths_in("CONDA_PREFIX"));
    for bin in paths_in("PATH") {
        let has_python = ["python3", "python"].iter().any(|name| bin.join(name).is_file());
        if has_python && let Some(prefix) = bin.parent() {
            prefixes.push(prefix.to_owned());
            // Debian's Python is in /usr, and its pip installs to /usr/local.
            prefixes.push(prefix.join("local"));
        }
    }
    prefixes.extend(paths_in("HOME").iter().map(|home| home.join(".local")));

    let mut folders = paths_in("PYTHONPATH");
    folders.extend(prefixes.iter().flat_map(|prefix| package_folders_under(prefix)));
    folders
}

/// The `site-packages` of each Python version that is installed in `prefix`.
fn package_folders_under(prefix: &Path) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(prefix.join("lib")).into_iter().flatten().flatten();
    let pythons = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with("python3"));
    let mut pythons: Vec<_> = pythons.map(|entry| entry.path()).collect();
    pythons.sort_unstable();

    let on_unix = pythons.iter().flat_map(|python| [python.join("site-packages"), python.join("dist-packages")]);
    let on_windows = prefix.join("Lib/site-packages");
    on_unix.chain([on_windows]).collect()
}

/// The paths in an environment variable. Relative ones are left out, so that no library is loaded from whichever folder
/// a program starts in.
fn paths_in(variable: &str) -> Vec<PathBuf> {
    env::split_paths(&env::var_os(variable).unwrap_or_default()).filter(|path| path.is_absolute()).collect()
}
