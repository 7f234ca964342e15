//! The step times of a case, and the metrics that a benchmark computes from them.

const PERCENTILES: [f64; 5] = [50.0, 90.0, 95.0, 99.0, 99.9];

pub fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

fn sorted(values: &[f64]) -> Vec<f64> {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted
}

/// What was measured of one case. It is the same on every rank.
#[derive(Default)]
pub struct Measurement {
    /// The time of each step on its slowest rank.
    pub step_seconds: Vec<f64>,
    /// The FLOPs or bytes per second that the devices reach at best, summed over the ranks.
    pub peak_rate: Option<f64>,
    /// The fraction of the results that were wrong on the worst rank, if they were checked.
    pub error_rate: Option<f64>,
}

impl Measurement {
    pub fn median_seconds(&self) -> f64 {
        let sorted = sorted(&self.step_seconds);
        sorted[(sorted.len() - 1) / 2].midpoint(sorted[sorted.len() / 2])
    }

    pub fn min_seconds(&self) -> f64 {
        self.step_seconds.iter().copied().fold(f64::INFINITY, f64::min)
    }

    pub fn max_seconds(&self) -> f64 {
        self.step_seconds.iter().copied().fold(0.0, f64::max)
    }

    /// The fraction of the peak rate that the median step reaches. `work_per_step` is the FLOPs or bytes of all ranks.
    pub fn utilization(&self, work_per_step: f64) -> Option<f64> {
        self.peak_rate.map(|peak_rate| work_per_step / self.median_seconds() / peak_rate)
    }

    pub fn step_milliseconds(&self) -> Vec<f64> {
        self.scaled_step_times(1e3)
    }

    pub fn step_microseconds(&self) -> Vec<f64> {
        self.scaled_step_times(1e6)
    }

    /// Each step's seconds times `factor`.
    pub fn scaled_step_times(&self, factor: f64) -> Vec<f64> {
        self.step_seconds.iter().map(|seconds| factor * seconds).collect()
    }
}

/// What a benchmark reports for one case.
pub struct CaseResults {
    /// The rate of the median step in the benchmark's unit, for the table and the plot. NaN if the case has none.
    pub rate: f64,
    /// See [`Measurement::utilization`].
    pub utilization: Option<f64>,
    pub metrics: Vec<Metric>,
}

/// A named number in the JSON output.
pub struct Metric {
    pub name: String,
    pub value: f64,
    /// What the value was computed from. The output lists these as `raw_data`.
    pub samples: Vec<f64>,
}

impl Metric {
    pub fn new(name: String, value: f64) -> Self {
        Self { name, value, samples: vec![value] }
    }

    pub fn mean_of(name: String, samples: Vec<f64>) -> Self {
        Self { name, value: mean(&samples), samples }
    }

    /// This metric, followed by its percentiles. Each of those is one of the samples, without interpolation.
    pub fn with_percentiles(self) -> Vec<Self> {
        let samples = sorted(&self.samples);
        let percentiles = PERCENTILES.map(|percent| {
            let index = (percent / 100.0 * (samples.len() - 1) as f64).round_ties_even() as usize;
            Self::new(format!("{}_{percent}", self.name), samples[index])
        });
        std::iter::once(self).chain(percentiles).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::Metric;

    #[test]
    fn percentiles_are_samples_and_ties_go_to_the_even_index() {
        let metrics = Metric::mean_of("time".to_owned(), vec![6.0, 1.0, 5.0, 2.0, 4.0, 3.0]).with_percentiles();
        assert_eq!(metrics.iter().map(|metric| metric.value).collect::<Vec<_>>(), [3.5, 3.0, 5.0, 6.0, 6.0, 6.0]);
        assert_eq!([&metrics[1].name, &metrics[5].name], ["time_50", "time_99.9"]);
    }
}
