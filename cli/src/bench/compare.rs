//! `ottava bench compare`: finds the metrics that have regressed from a baseline.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Args;
use serde_json::json;

use super::metrics::{Goal, goal_of, read_metrics};
use crate::output::{format_number, print, printable};
use crate::runtime::Runtime;

#[derive(Args)]
pub struct CompareCommand {
    /// Results from `bench --json`, or a JSON object from `BENCHMARK/METRIC` or `METRIC` to a number
    baseline: PathBuf,
    /// The results to judge, in either of those forms
    result: PathBuf,
    /// How much worse a time or a rate may be, as a share of the baseline's
    #[arg(long, default_value_t = 0.05)]
    threshold: f64,
}

/// One metric in both files. A value is `None` if that file lacks the metric.
struct Comparison<'a> {
    name: &'a str,
    baseline: Option<f64>,
    result: Option<f64>,
}

impl Comparison<'_> {
    /// A result that is missing or NaN never passes.
    fn passes(&self, threshold: f64) -> bool {
        let Some(result) = self.result else { return false };
        let baseline = self.baseline.unwrap_or(result);
        match goal_of(self.name) {
            Some(Goal::Lower) => result <= baseline * (1.0 + threshold),
            Some(Goal::Higher) => result >= baseline * (1.0 - threshold),
            Some(Goal::Zero) => result == 0.0,
            Some(Goal::One) | None => result == 1.0,
        }
    }

    fn relative_change(&self) -> Option<f64> {
        let change = self.result? / self.baseline? - 1.0;
        change.is_finite().then_some(change)
    }
}

/// Turns `BENCHMARK/METRIC` into `METRIC`.
fn without_benchmark(name: &str) -> &str {
    name.split_once('/').map_or(name, |(_, metric)| metric)
}

/// Pairs each metric of the baseline with the result's. Either file may leave the benchmark out of a name.
fn pair_metrics<'a>(baseline: &'a BTreeMap<String, f64>, result: &'a BTreeMap<String, f64>) -> Vec<Comparison<'a>> {
    let mut full_names = BTreeMap::<_, Vec<_>>::new();
    for name in result.keys() {
        full_names.entry(without_benchmark(name)).or_default().push(name);
    }

    let mut comparisons = Vec::new();
    for (name, &baseline_value) in baseline {
        // A name without a benchmark stands for that metric of every benchmark.
        let names = match full_names.get(name.as_str()) {
            Some(names) if !name.contains('/') => names.clone(),
            _ => vec![name],
        };
        for name in names {
            let result_value = result.get(name).or(result.get(without_benchmark(name)));
            comparisons.push(Comparison { name, baseline: Some(baseline_value), result: result_value.copied() });
        }
    }

    // A failed check counts even if the baseline does not mention it.
    let paired_names: BTreeSet<_> = comparisons.iter().map(|comparison| comparison.name).collect();
    for (name, &value) in result {
        let is_check = matches!(goal_of(name), Some(Goal::Zero | Goal::One));
        if is_check && !paired_names.contains(name.as_str()) {
            comparisons.push(Comparison { name, baseline: None, result: Some(value) });
        }
    }
    comparisons
}

impl CompareCommand {
    /// Returns whether no metric is worse or missing.
    pub fn run(&self, runtime: &Runtime) -> Result<bool> {
        ensure!((0.0..f64::INFINITY).contains(&self.threshold), "--threshold is {}; use zero or more", self.threshold);
        let baseline = read_metrics(&self.baseline)?;
        let result = read_metrics(&self.result)?;

        let comparisons = pair_metrics(&baseline, &result);
        let regressions: Vec<_> = comparisons.iter().filter(|comparison| !comparison.passes(self.threshold)).collect();
        if runtime.wants_json {
            print_json(&regressions, comparisons.len())?;
        } else {
            print_text(&regressions, comparisons.len())?;
        }
        Ok(regressions.is_empty())
    }
}

fn print_json(regressions: &[&Comparison<'_>], compared_count: usize) -> Result<()> {
    let mut entries = Vec::new();
    for regression in regressions {
        entries.push(json!({
            "metric": regression.name,
            "baseline": regression.baseline,
            "result": regression.result,
            "change": regression.relative_change(),
        }));
    }
    print(json!({ "passed": regressions.is_empty(), "compared": compared_count, "regressions": entries }))
}

fn print_text(regressions: &[&Comparison<'_>], compared_count: usize) -> Result<()> {
    let format_value = |value: Option<f64>| value.map_or("missing".to_owned(), format_number);
    for regression in regressions {
        let name = printable(regression.name);
        let baseline = format_value(regression.baseline);
        let result = format_value(regression.result);
        let change = regression.relative_change().map(|change| format!(" ({:+.1}%)", 100.0 * change));
        print(format_args!("WORSE {name}: {baseline} -> {result}{}", change.unwrap_or_default()))?;
    }
    print(format_args!("{} of {compared_count} metrics are worse or missing", regressions.len()))
}
