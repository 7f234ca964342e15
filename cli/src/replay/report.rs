//! Compares a case's results with its expectations, and describes the outcome as text or as JSON.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use ottava::Device;
use ottava::comm::{Count, Traffic};
use serde_json::{Map, Value, json};

use super::allowance::tensor_core_allowances;
use super::case::Case;
use super::run::{RankResults, TrafficByPass};
use crate::tolerance::l2_distance;

/// How far one result is from its expectation. All three numbers are absolute L2 distances.
pub struct Comparison {
    /// On the rank where it is largest.
    pub error: f64,
    /// The case's own tolerance, plus `allowance`.
    tolerance: f64,
    /// See [`tensor_core_allowances`].
    allowance: f64,
}

impl Comparison {
    fn passes(&self) -> bool {
        self.error <= self.tolerance
    }

    /// A NaN is made positive, so that `total_cmp` takes it for the largest.
    fn fraction_of_tolerance(&self) -> f64 {
        if self.error == 0.0 { 0.0 } else { (self.error / self.tolerance).abs() }
    }
}

/// Compares each expectation of `case` with the result of every rank in this process.
pub fn compare(
    case: &Case,
    device: &Device,
    seed: u64,
    by_rank: &[RankResults],
) -> Result<BTreeMap<String, Comparison>> {
    let allowances = tensor_core_allowances(case, device, seed)?;
    let mut comparisons = BTreeMap::new();
    for (name, expectation) in &case.expectations {
        let expected_shape = expectation.tensor.shape();
        let expected_values = expectation.tensor.to_f32()?;
        let mut errors = Vec::new();
        for RankResults { tensors, .. } in by_rank {
            let result =
                tensors.get(name).with_context(|| format!("it expects {name}, which its module does not produce"))?;
            ensure!(
                result.shape() == expected_shape,
                "expect.{name} has shape {expected_shape}, but the result has {}",
                result.shape()
            );
            errors.push(l2_distance(&result.to_f32()?, &expected_values));
        }
        // Unlike `f64::max`, this keeps a NaN.
        let error = errors.into_iter().max_by(f64::total_cmp).unwrap_or(f64::NAN);
        let allowance = allowances.get(name).copied().unwrap_or(0.0);
        comparisons.insert(name.clone(), Comparison { error, tolerance: expectation.tolerance + allowance, allowance });
    }
    Ok(comparisons)
}

pub enum Verdict {
    Passed,
    Failed,
    /// The case has no expectations, or they do not hold on this many ranks.
    NotCompared,
}

pub struct CaseReport<'a> {
    pub path: &'a Path,
    pub tp_size: usize,
    /// By the name of the result.
    pub comparisons: BTreeMap<String, Comparison>,
    pub traffic: TrafficByPass,
}

impl CaseReport<'_> {
    pub fn verdict(&self) -> Verdict {
        if self.comparisons.is_empty() {
            Verdict::NotCompared
        } else if self.comparisons.values().all(Comparison::passes) {
            Verdict::Passed
        } else {
            Verdict::Failed
        }
    }

    fn case_name(&self) -> String {
        self.path.file_stem().unwrap_or_default().to_string_lossy().into_owned()
    }

    pub fn to_json(&self) -> Value {
        let passed = match self.verdict() {
            Verdict::Passed => json!(true),
            Verdict::Failed => json!(false),
            Verdict::NotCompared => Value::Null,
        };
        let mut results = Map::new();
        for (name, Comparison { error, tolerance, allowance }) in &self.comparisons {
            results.insert(name.clone(), json!({ "error": error, "tolerance": tolerance, "allowance": allowance }));
        }
        json!({
            "case": self.case_name(),
            "passed": passed,
            "file": self.path.to_string_lossy(),
            "ranks": self.tp_size,
            "collectives": {
                "forward": traffic_as_json(&self.traffic.forward),
                "backward": traffic_as_json(&self.traffic.backward),
            },
            "results": results,
        })
    }

    /// One line for the case, and one more for each result that failed.
    pub fn to_text(&self) -> String {
        let verdict = match self.verdict() {
            Verdict::Passed => "ok",
            Verdict::Failed => "FAIL",
            Verdict::NotCompared => "ran",
        };
        let margin = match self.comparisons.values().map(Comparison::fraction_of_tolerance).max_by(f64::total_cmp) {
            Some(worst_fraction) => format!("{:5.1}% of its tolerance", 100.0 * worst_fraction),
            None => "not compared".to_owned(),
        };
        let ranks = if self.tp_size == 1 { "rank" } else { "ranks" };
        let mut text = format!("{verdict:<4} {:<44} {} {ranks:<5}  {margin}", self.case_name(), self.tp_size);
        for (name, comparison) in self.comparisons.iter().filter(|(_, comparison)| !comparison.passes()) {
            let Comparison { error, tolerance, .. } = comparison;
            text += &format!("\n     {name} is off by {error:.3e}; {tolerance:.3e} is allowed");
        }
        text
    }
}

fn traffic_as_json(traffic: &Traffic) -> Value {
    let count_as_json = |count: Count| json!({ "calls": count.calls, "bytes": count.bytes });
    json!({
        "all_gather": count_as_json(traffic.all_gather),
        "reduce_scatter": count_as_json(traffic.reduce_scatter),
        "all_reduce": count_as_json(traffic.all_reduce),
    })
}
