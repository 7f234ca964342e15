//! `ottava replay`: runs parity cases, and compares their results with those of a reference implementation.

mod allowance;
mod build;
mod case;
mod keywords;
mod module;
mod options;
mod report;
mod run;
mod sharding;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Args;

use crate::output::{print, printable};
use crate::runtime::Runtime;
use case::Case;
use report::{CaseReport, Verdict};

#[derive(Args)]
pub struct ReplayCommand {
    /// Case files, or folders of them. A case from a folder runs on as many of the ranks as it allows
    #[arg(required = true, value_name = "CASE")]
    cases: Vec<PathBuf>,
    /// Write every result of one case to this safetensors file, in float32
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
}

struct CaseFile {
    path: PathBuf,
    /// Whether the user named its folder, and not the file itself.
    is_from_folder: bool,
}

impl ReplayCommand {
    /// Returns whether no case failed.
    pub fn run(&self, runtime: &Runtime) -> Result<bool> {
        let files = self.case_files()?;
        if let Some(out) = &self.out {
            ensure!(files.len() == 1, "--out takes one case, not {}", files.len());
            ensure!(!is_same_file(out, &files[0].path), "--out {} would overwrite the case", out.display());
        }

        let mut passed = 0;
        let mut failed = 0;
        for file in &files {
            let report = self.replay(runtime, file).with_context(|| file.path.display().to_string())?;
            if runtime.wants_json {
                print(report.to_json())?;
            } else {
                print(printable(&report.to_text()))?;
            }
            match report.verdict() {
                Verdict::Passed => passed += 1,
                Verdict::Failed => failed += 1,
                Verdict::NotCompared => {}
            }
        }
        if !runtime.wants_json {
            print(format_args!("{passed} passed, {failed} failed"))?;
        }
        Ok(failed == 0)
    }

    fn case_files(&self) -> Result<Vec<CaseFile>> {
        let mut files = Vec::new();
        for path in &self.cases {
            if path.is_dir() {
                let paths = list_cases(path).with_context(|| format!("cannot list {}", path.display()))?;
                ensure!(!paths.is_empty(), "{} holds no .safetensors case", path.display());
                files.extend(paths.into_iter().map(|path| CaseFile { path, is_from_folder: true }));
            } else {
                files.push(CaseFile { path: path.clone(), is_from_folder: false });
            }
        }
        Ok(files)
    }

    fn replay<'a>(&self, runtime: &Runtime, file: &'a CaseFile) -> Result<CaseReport<'a>> {
        let case = Case::read(&runtime.device, &file.path)?;
        let tp_size = if file.is_from_folder { largest_valid_tp_size(&case, runtime) } else { runtime.tp_size };
        let by_rank = runtime.run_on_ranks(&runtime.device, tp_size, |device, parallel| {
            run::run_case(&case, case.recipe, device, parallel, runtime.seed)
        })?;

        let mut comparisons = BTreeMap::new();
        if case.is_valid_on(tp_size) {
            comparisons = report::compare(&case, &runtime.device, runtime.seed, &by_rank)?;
        } else {
            // The results cannot be compared, so the run is of use only if they are written.
            ensure!(
                self.out.is_some(),
                "its expectations hold only on divisors of max_ranks = {}, not on {tp_size} ranks",
                case.max_ranks
            );
        }
        runtime.all_reduce_max(comparisons.values_mut().map(|comparison| &mut comparison.error))?;

        if let Some(out) = &self.out
            && runtime.is_main_process()
        {
            case::write_results(out, &by_rank[0].tensors).with_context(|| format!("cannot write {}", out.display()))?;
        }
        Ok(CaseReport { path: &file.path, tp_size, comparisons, traffic: by_rank[0].traffic })
    }
}

fn is_same_file(first: &Path, second: &Path) -> bool {
    matches!((fs::canonicalize(first), fs::canonicalize(second)), (Ok(first), Ok(second)) if first == second)
}

/// The safetensors files in `folder` that are not hidden, sorted by name.
fn list_cases(folder: &Path) -> std::io::Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        let is_safetensors = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("safetensors"));
        let is_hidden = path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
        if is_safetensors && !is_hidden {
            paths.push(path);
        }
    }
    paths.sort();
    Ok(paths)
}

/// The most ranks, up to `--ranks`, on which the case's expectations hold.
fn largest_valid_tp_size(case: &Case, runtime: &Runtime) -> usize {
    (1..=runtime.tp_size.min(ottava::MAX_THREADS))
        .rfind(|&tp_size| case.is_valid_on(tp_size) && runtime.supports_tp_size(tp_size))
        .unwrap_or(runtime.tp_size)
}
