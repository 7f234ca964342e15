//! Collects a benchmark's results, and writes them as a table, as SuperBench's JSON and as a plot.

use std::path::Path;

use anyhow::Result;
use jiff::Timestamp;
use serde_json::{Map, Value, json};

use super::benchmark::Benchmark;
use super::measurement::{CaseResults, Measurement, Metric};
use crate::output::{format_number, log, print};
use crate::plot::{self, Bar};
use crate::runtime::Runtime;

// SuperBench's return codes. A run gets the highest of those of its cases.
const SUCCESS: u8 = 0;
const INVALID_RESULT: u8 = 3;
const RUNTIME_ERROR: u8 = 4;

/// One case in the table.
struct Row {
    case_name: String,
    median_ms: f64,
    min_ms: f64,
    max_ms: f64,
    rate: f64,
    utilization: Option<f64>,
}

/// A case that could not run.
struct Failure {
    case_name: String,
    cause: anyhow::Error,
}

pub struct Report {
    name: String,
    category: &'static str,
    unit: &'static str,
    start_time: Timestamp,
    rows: Vec<Row>,
    failures: Vec<Failure>,
    /// One for each run that has ended.
    return_codes: Vec<u8>,
    current_return_code: u8,
    /// For each metric, an array with its value in each run.
    values: Map<String, Value>,
    /// For each metric, an array with its samples in each run.
    samples: Map<String, Value>,
}

/// Appends `value` to the array under `name`, which is created if need be.
fn append(arrays: &mut Map<String, Value>, name: &str, value: Value) {
    if let Value::Array(array) = arrays.entry(name).or_insert(json!([])) {
        array.push(value);
    }
}

impl Report {
    pub fn start<B: Benchmark>(bench: &B) -> Self {
        Self {
            name: bench.name(),
            category: B::CATEGORY,
            unit: B::UNIT,
            start_time: Timestamp::now(),
            rows: Vec::new(),
            failures: Vec::new(),
            return_codes: Vec::new(),
            current_return_code: SUCCESS,
            values: Map::new(),
            samples: Map::new(),
        }
    }

    pub fn add_case(&mut self, case_name: String, measurement: &Measurement, results: CaseResults) {
        self.add_metrics(results.metrics);
        if let Some(utilization) = results.utilization {
            self.add_metric(Metric::new(format!("{case_name}_share_of_limit"), utilization));
        }
        if let Some(error_rate) = measurement.error_rate {
            self.add_metric(Metric::new(format!("{case_name}_correctness"), f64::from(error_rate == 0.0)));
            self.add_metric(Metric::new(format!("{case_name}_error_rate"), error_rate));
            if error_rate > 0.0 {
                log(format_args!("{case_name}: {:.3}% of the checked results are wrong", 100.0 * error_rate));
                self.raise_return_code(INVALID_RESULT);
            }
        }
        self.rows.push(Row {
            case_name,
            median_ms: 1e3 * measurement.median_seconds(),
            min_ms: 1e3 * measurement.min_seconds(),
            max_ms: 1e3 * measurement.max_seconds(),
            rate: results.rate,
            utilization: results.utilization,
        });
    }

    pub fn add_failure(&mut self, case_name: String, cause: anyhow::Error) {
        self.raise_return_code(RUNTIME_ERROR);
        self.failures.push(Failure { case_name, cause });
    }

    pub fn add_metrics(&mut self, metrics: Vec<Metric>) {
        for metric in metrics {
            self.add_metric(metric);
        }
    }

    fn add_metric(&mut self, metric: Metric) {
        append(&mut self.samples, &metric.name, json!(metric.samples));
        append(&mut self.values, &metric.name, json!(metric.value));
    }

    fn raise_return_code(&mut self, code: u8) {
        self.current_return_code = self.current_return_code.max(code);
    }

    /// Ends one of the `--run-count` runs over all cases.
    pub fn end_run(&mut self) {
        self.return_codes.push(self.current_return_code);
        self.current_return_code = SUCCESS;
    }

    /// Writes the report, and returns whether every case passed. If no case ran, the first failure is the error.
    pub fn finish(mut self, runtime: &Runtime, plot_path: Option<&Path>) -> Result<bool> {
        if self.rows.is_empty() && !self.failures.is_empty() {
            let Failure { case_name, cause } = self.failures.swap_remove(0);
            return Err(cause.context(case_name));
        }
        for Failure { case_name, cause } in &self.failures {
            log(format_args!("{case_name} failed: {cause:#}"));
        }

        if runtime.wants_json {
            print(self.to_json())?;
        } else {
            self.print_table()?;
        }
        if let Some(path) = plot_path
            && runtime.is_main_process()
        {
            let bars: Vec<_> = self.rows.iter().map(|row| Bar { label: &row.case_name, value: row.rate }).collect();
            plot::write_bar_chart(path, &format!("{} on {}", self.name, runtime.describe()), self.unit, &bars)?;
        }
        Ok(self.return_codes.iter().all(|&code| code == SUCCESS))
    }

    fn print_table(&self) -> Result<()> {
        let width = self.rows.iter().map(|row| row.case_name.len()).fold("case".len(), usize::max);
        print(format_args!(
            "{:width$} {:>10} {:>10} {:>10} {:>11} {:>9}",
            "case", "median ms", "least ms", "most ms", self.unit, "of limit"
        ))?;
        for row in &self.rows {
            let percent = row.utilization.map(|utilization| format!("{:.0}%", 100.0 * utilization));
            print(format_args!(
                "{:width$} {:>10} {:>10} {:>10} {:>11} {:>9}",
                row.case_name,
                format_number(row.median_ms),
                format_number(row.min_ms),
                format_number(row.max_ms),
                format_number(row.rate),
                percent.unwrap_or_default()
            ))?;
        }
        // Power and temperature belong to no case, so they follow the table.
        for (name, values) in self.values.iter().filter(|(name, _)| name.starts_with("gpu_")) {
            print(format_args!("{name} {values}"))?;
        }
        Ok(())
    }

    fn to_json(&self) -> Value {
        let mut result = Map::from_iter([("return_code".to_owned(), json!(self.return_codes))]);
        result.extend(self.values.clone());
        // The metrics already cover all ranks, so none needs a reduction.
        let reduce_ops: Map<_, _> = result.keys().map(|name| (name.clone(), Value::Null)).collect();
        let mut failures = Map::new();
        for Failure { case_name, cause } in &self.failures {
            failures.insert(case_name.clone(), json!(format!("{cause:#}")));
        }
        let format_time = |time: Timestamp| time.strftime("%Y-%m-%d %H:%M:%S").to_string();
        json!([{
            "name": self.name,
            "type": self.category,
            "run_count": self.return_codes.len(),
            "return_code": self.return_codes.iter().max(),
            "start_time": format_time(self.start_time),
            "end_time": format_time(Timestamp::now()),
            "raw_data": self.samples,
            "reduce_op": reduce_ops,
            "result": result,
            "failures": failures,
        }])
    }
}
