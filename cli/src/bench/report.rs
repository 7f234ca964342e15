//! A benchmark's results as a table, as SuperBench's JSON and as a plot.

use std::path::Path;

use anyhow::Result;
use jiff::Timestamp;
use serde_json::{Map, Value, json};

use super::timing::Measured;
use crate::output::{figure, log, print};
use crate::plot;
use crate::ranks::Shared;

/// SuperBench's return codes.
const INVALID_RESULT: u8 = 3;
const RUNTIME_ERROR: u8 = 4;
const PERCENTILES: [f64; 5] = [50.0, 90.0, 95.0, 99.0, 99.9];

pub struct Metric {
    name: String,
    value: f64,
    series: Option<Vec<f64>>,
}

/// One case's.
pub struct Results {
    /// For people, in the benchmark's unit, from the median step. NaN if the case has none.
    pub rate: f64,
    /// Of the machine's limit.
    pub share: Option<f64>,
    pub metrics: Vec<Metric>,
}

pub fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

fn sorted(values: &[f64]) -> Vec<f64> {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted
}

impl Metric {
    pub fn new(name: impl ToString, value: f64) -> Self {
        Self { name: name.to_string(), value, series: None }
    }

    /// The mean of `series`, which becomes raw data.
    pub fn mean_of(name: impl ToString, series: Vec<f64>) -> Self {
        Self { name: name.to_string(), value: mean(&series), series: Some(series) }
    }

    /// This and its percentiles, each of which is one of its samples.
    pub fn with_percentiles(self) -> Vec<Self> {
        let samples = sorted(self.series.as_deref().unwrap_or(&[self.value]));
        let at = |percent: f64| samples[(percent / 100.0 * (samples.len() - 1) as f64).round_ties_even() as usize];
        let percentiles = PERCENTILES.map(|percent| Self::new(format!("{}_{percent}", self.name), at(percent)));
        [self].into_iter().chain(percentiles).collect()
    }
}

impl Measured {
    pub fn median(&self) -> f64 {
        let sorted = sorted(&self.seconds);
        sorted[(sorted.len() - 1) / 2].midpoint(sorted[sorted.len() / 2])
    }

    /// `amount` per median step, over the limit.
    pub fn share(&self, amount: f64) -> Option<f64> {
        self.limit.map(|limit| amount / self.median() / limit)
    }

    /// Each step's time, with `per_second` units in a second.
    pub fn times(&self, per_second: f64) -> Vec<f64> {
        self.seconds.iter().map(|seconds| per_second * seconds).collect()
    }
}

struct Row {
    name: String,
    /// The median, the least and the most.
    milliseconds: [f64; 3],
    rate: f64,
    share: Option<f64>,
}

pub struct Report {
    title: (String, &'static str),
    unit: &'static str,
    start: Timestamp,
    rows: Vec<Row>,
    failures: Vec<(String, anyhow::Error)>,
    /// One for each run, the present one included.
    codes: Vec<u8>,
    result: Map<String, Value>,
    raw_data: Map<String, Value>,
}

impl Report {
    pub fn start(title: (String, &'static str), unit: &'static str) -> Self {
        let (rows, failures, result, raw_data) = Default::default();
        Self { title, unit, start: Timestamp::now(), rows, failures, codes: vec![0], result, raw_data }
    }

    pub fn add(&mut self, name: String, measured: &Measured, Results { rate, share, metrics }: Results) {
        let share_metric = share.map(|share| Metric::new(format!("{name}_share_of_limit"), share));
        metrics.into_iter().chain(share_metric).for_each(|metric| self.add_metric(metric));
        if let Some(error_rate) = measured.error_rate {
            self.add_metric(Metric::new(format!("{name}_correctness"), f64::from(error_rate == 0.0)));
            self.add_metric(Metric::new(format!("{name}_error_rate"), error_rate));
            if error_rate > 0.0 {
                log(format_args!("{name}: {:.3}% of the checked results are wrong", 100.0 * error_rate));
                self.set_code(INVALID_RESULT);
            }
        }
        let sorted = sorted(&measured.seconds);
        let milliseconds = [measured.median(), sorted[0], sorted[sorted.len() - 1]].map(|seconds| 1e3 * seconds);
        self.rows.push(Row { name, milliseconds, rate, share });
    }

    pub fn add_failure(&mut self, name: String, cause: anyhow::Error) {
        self.set_code(RUNTIME_ERROR);
        self.failures.push((name, cause));
    }

    pub fn end_run(&mut self, metrics: Vec<Metric>) {
        metrics.into_iter().for_each(|metric| self.add_metric(metric));
        self.codes.push(0);
    }

    fn set_code(&mut self, code: u8) {
        self.codes.last_mut().into_iter().for_each(|last| *last = code.max(*last));
    }

    fn add_metric(&mut self, Metric { name, value, series }: Metric) {
        for (map, new) in
            [(&mut self.raw_data, json!(series.unwrap_or_else(|| vec![value]))), (&mut self.result, json!(value))]
        {
            map.entry(&name).or_insert(json!([])).as_array_mut().into_iter().for_each(|runs| runs.push(new.clone()));
        }
    }

    /// Whether every case passed.
    pub fn finish(mut self, shared: &Shared, plot: Option<&Path>) -> Result<bool> {
        self.codes.pop();
        if self.rows.is_empty() && !self.failures.is_empty() {
            let (name, cause) = self.failures.swap_remove(0);
            return Err(cause.context(name));
        }
        self.failures.iter().for_each(|(name, cause)| log(format_args!("{name} failed: {cause:#}")));
        if shared.json { print(self.json()) } else { self.print_table() }?;
        if let Some(path) = plot.filter(|_| shared.is_first()) {
            let bars: Vec<_> = self.rows.iter().map(|row| (row.name.clone(), row.rate)).collect();
            plot::bars(path, &format!("{} on {}", self.title.0, shared.describe()), self.unit, &bars)?;
        }
        Ok(self.codes.iter().all(|&code| code == 0))
    }

    fn print_table(&self) -> Result<()> {
        let width = self.rows.iter().map(|row| row.name.len()).max().unwrap_or(0).max(4);
        print(format_args!(
            "{:width$} {:>10} {:>10} {:>10} {:>11} {:>9}",
            "case", "median ms", "least ms", "most ms", self.unit, "of limit"
        ))?;
        for Row { name, milliseconds, rate, share } in &self.rows {
            let [median, least, most] = milliseconds.map(figure);
            let share = share.map(|share| format!("{:.0}%", 100.0 * share));
            print(format_args!(
                "{name:width$} {median:>10} {least:>10} {most:>10} {:>11} {:>9}",
                figure(*rate),
                share.unwrap_or_default()
            ))?;
        }
        self.result
            .iter()
            .filter(|each| each.0.starts_with("gpu_"))
            .try_for_each(|(name, values)| print(format_args!("{name} {values}")))
    }

    fn json(&self) -> Value {
        let mut result = Map::from_iter([("return_code".to_owned(), json!(self.codes))]);
        result.extend(self.result.clone());
        let [start_time, end_time] =
            [self.start, Timestamp::now()].map(|time| time.strftime("%Y-%m-%d %H:%M:%S").to_string());
        json!([{
            "name": self.title.0,
            "type": self.title.1,
            "run_count": self.codes.len(),
            "return_code": self.codes.iter().max(),
            "start_time": start_time,
            "end_time": end_time,
            "raw_data": self.raw_data,
            "reduce_op": result.keys().map(|name| (name.clone(), Value::Null)).collect::<Map<_, _>>(),
            "result": result,
            "failures": self.failures.iter().map(|(name, cause)| (name.clone(), json!(format!("{cause:#}")))).collect::<Map<_, _>>(),
        }])
    }
}

#[cfg(test)]
mod tests {
    use super::Metric;

    #[test]
    fn percentiles_are_samples_and_ties_go_to_the_even_index() {
        let metrics = Metric::mean_of("time", vec![6.0, 1.0, 5.0, 2.0, 4.0, 3.0]).with_percentiles();
        assert_eq!(metrics.iter().map(|metric| metric.value).collect::<Vec<_>>(), [3.5, 3.0, 5.0, 6.0, 6.0, 6.0]);
        assert_eq!([&metrics[1].name, &metrics[5].name], ["time_50", "time_99.9"]);
    }
}
