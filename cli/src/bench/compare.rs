//! Finding the metrics that have got worse.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Args;
use serde_json::json;

use super::metrics::{Better, better, read_metrics};
use crate::output::{figure, print, printable};
use crate::ranks::Shared;

#[derive(Args)]
pub struct Compare {
    /// Results from `bench --json`, or a JSON object from `BENCHMARK/METRIC` or `METRIC` to a number
    baseline: PathBuf,
    /// Likewise
    result: PathBuf,
    /// How much worse a time or a rate may be, as a share of the baseline's
    #[arg(long, default_value_t = 0.05)]
    threshold: f64,
}

fn without_benchmark(name: &str) -> &str {
    name.split_once('/').map_or(name, |parts| parts.1)
}

impl Compare {
    /// Whether nothing is worse or missing.
    pub fn run(&self, shared: &Shared) -> Result<bool> {
        ensure!((0.0..f64::INFINITY).contains(&self.threshold), "--threshold is {}; use zero or more", self.threshold);
        let baseline = read_metrics(&self.baseline)?;
        let result = read_metrics(&self.result)?;
        let mut by_metric = BTreeMap::<_, Vec<_>>::new();
        result
            .iter()
            .for_each(|(name, &value)| by_metric.entry(without_benchmark(name)).or_default().push((name, Some(value))));
        let mut rows = Vec::new();
        for (name, &old) in &baseline {
            let found = match (name.contains('/'), by_metric.get(name.as_str())) {
                (false, Some(all)) => all.clone(),
                _ => vec![(name, result.get(name).or(result.get(without_benchmark(name))).copied())],
            };
            rows.extend(found.into_iter().map(|(name, new)| (name, Some(old), new)));
        }
        // A failure counts even if the baseline does not mention it.
        let is_check = |name: &str| matches!(better(name), Some(Better::Zero | Better::One));
        let known: std::collections::BTreeSet<_> = rows.iter().map(|row| row.0).collect();
        rows.extend(
            result
                .iter()
                .filter(|each| is_check(each.0) && !known.contains(each.0))
                .map(|(name, &new)| (name, None, Some(new))),
        );

        let worse: Vec<_> = rows
            .iter()
            .filter(|&&(name, old, new)| !new.is_some_and(|new| self.passes(name, old.unwrap_or(new), new)))
            .collect();
        let change = |old: Option<f64>, new: Option<f64>| Some(new? / old? - 1.0).filter(|change| change.is_finite());
        if shared.json {
            let listed = worse.iter().map(|&&(name, old, new)| json!({ "metric": name, "baseline": old, "result": new, "change": change(old, new) }));
            print(
                json!({ "passed": worse.is_empty(), "compared": rows.len(), "regressions": listed.collect::<Vec<_>>() }),
            )?;
            return Ok(worse.is_empty());
        }
        for &&(name, old, new) in &worse {
            let [before, after] = [old, new].map(|value| value.map_or("missing".to_owned(), figure));
            let change = change(old, new).map(|change| format!(" ({:+.1}%)", 100.0 * change));
            print(format_args!("WORSE {}: {before} -> {after}{}", printable(name), change.unwrap_or_default()))?;
        }
        print(format_args!("{} of {} metrics are worse or missing", worse.len(), rows.len())).map(|()| worse.is_empty())
    }

    /// NaN never does.
    fn passes(&self, name: &str, old: f64, new: f64) -> bool {
        match better(name) {
            Some(Better::Lower) => new <= old * (1.0 + self.threshold),
            Some(Better::Higher) => new >= old * (1.0 - self.threshold),
            Some(Better::Zero) => new == 0.0,
            _ => new == 1.0,
        }
    }
}
