//! `ottava replay`: runs parity cases and compares.

mod allowance;
mod build;
mod case;
mod options;
mod run;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Args;
use ottava::Device;
use ottava::comm::{Count, Traffic};
use serde_json::{Value, json};

use crate::output::{print, printable};
use crate::ranks::Shared;
use crate::tolerance::distance;
use case::Case;
use run::Results;

#[derive(Args)]
pub struct Replay {
    /// Case files, or folders of them. A case from a folder runs on as many of the ranks as it allows
    #[arg(required = true, value_name = "CASE")]
    cases: Vec<PathBuf>,
    /// Write every result of one case to this safetensors file, in float32
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
}

/// How far one result is from its expectation, on the rank where that is furthest.
struct Distance {
    error: f64,
    /// The case's own, plus the allowance.
    tolerance: f64,
    /// For the sums of the device's tensor cores.
    allowance: f64,
}

impl Distance {
    fn passes(&self) -> bool {
        self.error <= self.tolerance
    }

    fn share(&self) -> f64 {
        if self.error == 0.0 { 0.0 } else { (self.error / self.tolerance).abs() }
    }
}

struct Report<'a> {
    path: &'a Path,
    ranks: usize,
    distances: BTreeMap<String, Distance>,
    traffic: [Traffic; 2],
}

impl Replay {
    /// Whether no case failed.
    pub fn run(&self, shared: &Shared) -> Result<bool> {
        let device = shared.device.clone();
        let files = self.files()?;
        if let Some(out) = &self.out {
            ensure!(files.len() == 1, "--out takes one case, not {}", files.len());
            let overwrites =
                fs::canonicalize(out).is_ok_and(|out| fs::canonicalize(&files[0].0).is_ok_and(|case| case == out));
            ensure!(!overwrites, "--out {} would overwrite the case", out.display());
        }
        let mut verdicts = Vec::new();
        for (path, from_folder) in &files {
            let report =
                self.replay(shared, &device, path, *from_folder).with_context(|| path.display().to_string())?;
            if shared.json { print(report.json()) } else { print(printable(&report.text())) }?;
            verdicts.push(report.passed());
        }
        let count = |verdict| verdicts.iter().filter(|&&each| each == Some(verdict)).count();
        if !shared.json {
            print(format_args!("{} passed, {} failed", count(true), count(false)))?;
        }
        Ok(count(false) == 0)
    }

    /// Each case, and whether it came from a folder.
    fn files(&self) -> Result<Vec<(PathBuf, bool)>> {
        let mut files = Vec::new();
        for path in &self.cases {
            if !path.is_dir() {
                files.push((path.clone(), false));
                continue;
            }
            let entries = fs::read_dir(path)
                .and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>, _>>());
            let mut found = entries.with_context(|| format!("cannot list {}", path.display()))?;
            let is_hidden =
                |file: &Path| file.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
            found.retain(|file| {
                file.extension().is_some_and(|end| end.eq_ignore_ascii_case("safetensors")) && !is_hidden(file)
            });
            ensure!(!found.is_empty(), "{} holds no .safetensors case", path.display());
            found.sort();
            files.extend(found.into_iter().map(|file| (file, true)));
        }
        Ok(files)
    }

    fn replay<'a>(&self, shared: &Shared, device: &Device, path: &'a Path, from_folder: bool) -> Result<Report<'a>> {
        let case = Case::read(device, path)?;
        let allows = |ranks: usize| case.expected.is_empty() || case.max_ranks.is_multiple_of(ranks);
        let fewer =
            (1..=shared.ranks.min(ottava::MAX_THREADS)).rev().find(|&ranks| allows(ranks) && shared.can_use(ranks));
        let ranks = fewer.filter(|_| from_folder).unwrap_or(shared.ranks);
        let by_rank = shared
            .on_ranks(device, ranks, |device, parallel| run::run(&case, case.recipe, device, parallel, shared.seed))?;
        ensure!(
            allows(ranks) || self.out.is_some(),
            "its expectations hold only on divisors of max_ranks = {}, not on {ranks} ranks",
            case.max_ranks
        );
        let mut distances =
            if allows(ranks) { compare(&case, device, shared.seed, &by_rank)? } else { BTreeMap::new() };
        shared.take_largest(distances.values_mut().map(|distance| &mut distance.error))?;
        if let Some(out) = self.out.as_ref().filter(|_| shared.is_first()) {
            case::write_results(out, &by_rank[0].tensors).with_context(|| format!("cannot write {}", out.display()))?;
        }
        Ok(Report { path, ranks, distances, traffic: by_rank[0].traffic })
    }
}

fn compare(case: &Case, device: &Device, seed: u64, by_rank: &[Results]) -> Result<BTreeMap<String, Distance>> {
    let allowances = allowance::for_tensor_cores(case, device, seed)?;
    let mut distances = BTreeMap::new();
    for (name, (expected, tolerance)) in &case.expected {
        let values = expected.to_f32()?;
        let mut errors = Vec::new();
        for rank in by_rank {
            let result = rank
                .tensors
                .get(name)
                .with_context(|| format!("it expects {name}, which its module does not produce"))?;
            ensure!(
                result.shape() == expected.shape(),
                "expect.{name} has shape {}, but the result has {}",
                expected.shape(),
                result.shape()
            );
            errors.push(distance(&result.to_f32()?, &values));
        }
        // In the total order NaN is the largest.
        let error = errors.into_iter().max_by(f64::total_cmp).unwrap_or(f64::NAN);
        let allowance = allowances.get(name).copied().unwrap_or(0.0);
        distances.insert(name.clone(), Distance { error, tolerance: tolerance + allowance, allowance });
    }
    Ok(distances)
}

impl Report<'_> {
    fn passed(&self) -> Option<bool> {
        (!self.distances.is_empty()).then(|| self.distances.values().all(Distance::passes))
    }

    fn name(&self) -> String {
        self.path.file_stem().unwrap_or_default().to_string_lossy().into_owned()
    }

    fn json(&self) -> Value {
        let count = |count: Count| json!({ "calls": count.calls, "bytes": count.bytes });
        let [forward, backward] = self.traffic.map(|traffic| {
            json!({ "all_gather": count(traffic.all_gather), "reduce_scatter": count(traffic.reduce_scatter), "all_reduce": count(traffic.all_reduce) })
        });
        let results = self.distances.iter().map(|(name, each)| {
            (name.clone(), json!({ "error": each.error, "tolerance": each.tolerance, "allowance": each.allowance }))
        });
        json!({
            "case": self.name(),
            "passed": self.passed(),
            "file": self.path.to_string_lossy(),
            "ranks": self.ranks,
            "collectives": { "forward": forward, "backward": backward },
            "results": Value::Object(results.collect()),
        })
    }

    fn text(&self) -> String {
        let verdict = self.passed().map_or("ran ", |passed| if passed { "ok  " } else { "FAIL" });
        let worst = self.distances.values().map(Distance::share).max_by(f64::total_cmp);
        let margin =
            worst.map_or("not compared".to_owned(), |share| format!("{:5.1}% of its tolerance", 100.0 * share));
        let mut text = format!(
            "{verdict} {:<44} {} rank{}  {margin}",
            self.name(),
            self.ranks,
            if self.ranks == 1 { ' ' } else { 's' }
        );
        for (name, Distance { error, tolerance, .. }) in
            self.distances.iter().filter(|(_, distance)| !distance.passes())
        {
            text += &format!("\n     {name} is off by {error:.3e}; {tolerance:.3e} is allowed");
        }
        text
    }
}
