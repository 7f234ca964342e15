//! Finding the metrics that have got worse.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use serde_json::{Value, json};

use super::report::mean;
use crate::output::{figure, print, printable};
use crate::ranks::Shared;
use crate::text_file::read_text;

const MAX_MEBIBYTES: u64 = 512;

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

#[derive(Clone, Copy, PartialEq)]
enum Better {
    Lower,
    Higher,
    /// Whatever the baseline says.
    Zero,
    One,
}

/// Readings such as power have no better side.
fn better(metric: &str) -> Option<Better> {
    let name = metric.rsplit('/').next()?.split(':').next()?;
    let name = name.trim_end_matches(|letter: char| letter.is_ascii_digit() || matches!(letter, '.' | '_'));
    let kinds: [(&[&str], _); 4] = [
        (&["return_code", "error_rate"], Better::Zero),
        (&["correctness"], Better::One),
        (&["time", "times"], Better::Lower),
        (&["throughput", "flops", "bw", "share_of_limit"], Better::Higher),
    ];
    kinds.into_iter().find(|kind| kind.0.iter().any(|end| name.ends_with(end))).map(|kind| kind.1)
}

/// Each metric's mean over its runs.
pub fn read_metrics(path: &Path) -> Result<BTreeMap<String, f64>> {
    let (text, mut runs) = (read_text(path, MAX_MEBIBYTES)?, BTreeMap::<_, Vec<_>>::new());
    let mut add = |name: String, value: &Value| {
        let values = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
        let numbers = values
            .iter()
            .map(|value| value.as_f64().or(value.is_null().then_some(f64::NAN)))
            .collect::<Option<Vec<_>>>();
        ensure!(numbers.is_some() || better(&name).is_none(), "{name} is {value}, which is no number");
        runs.entry(name).or_default().extend(numbers.unwrap_or_default());
        Ok(())
    };
    let mut parse = || {
        // The output of several commands may follow one another.
        for value in serde_json::Deserializer::from_str(&text).into_iter::<Value>() {
            let value = value.context("it is not JSON")?;
            for object in value.as_array().map_or(std::slice::from_ref(&value), Vec::as_slice) {
                match (object["name"].as_str(), object["result"].as_object(), object.as_object()) {
                    (Some(name), Some(result), _) => {
                        result.iter().try_for_each(|(metric, value)| add(format!("{name}/{metric}"), value))?
                    }
                    (.., Some(flat)) => flat.iter().try_for_each(|(metric, value)| add(metric.clone(), value))?,
                    _ => bail!("it holds neither results nor an object of metrics"),
                }
            }
        }
        Ok(())
    };
    parse().with_context(|| path.display().to_string())?;
    runs.retain(|name, _| better(name).is_some());
    ensure!(!runs.is_empty(), "{} holds nothing to compare: no time, rate or check", path.display());
    Ok(runs.into_iter().map(|(name, values)| (name, mean(&values))).collect())
}

fn without_benchmark(name: &str) -> &str {
    name.split_once('/').map_or(name, |parts| parts.1)
}

impl Compare {
    /// Whether nothing is worse or missing.
    pub fn run(&self, shared: &Shared) -> Result<bool> {
        ensure!((0.0..f64::INFINITY).contains(&self.threshold), "--threshold is {}; use zero or more", self.threshold);
        let (baseline, result) = (read_metrics(&self.baseline)?, read_metrics(&self.result)?);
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
