//! Dealing layers out to the stages of a pipeline.

use std::ops::Range;

use crate::error::{Result, ensure};

const NAME: &str = "balanced_split";

/// Gives each stage a range of layers, none empty, so that the slowest stage is as fast as it can be.
///
/// `times` has one entry for each layer.
pub fn balanced_split(times: &[f64], stages: usize) -> Result<Vec<Range<usize>>> {
    let layers = times.len();
    ensure!(
        (1..=layers).contains(&stages),
        Config,
        NAME,
        "there are {stages} stages for {layers} layers; use 1 to {layers}"
    );
    let bad_time = times.iter().find(|time| !(0.0..f64::INFINITY).contains(*time));
    ensure!(
        bad_time.is_none(),
        Config,
        NAME,
        "a time is {}; use finite ones of zero or more",
        bad_time.unwrap_or(&0.0)
    );
    // Bisect on the limit for a stage's time. Floats that are not negative have the order of their bits.
    let mut low = 0;
    let mut high = f64::INFINITY.to_bits();
    while low < high {
        let middle = low.midpoint(high);
        match fill(times, stages, f64::from_bits(middle)) {
            Some(_) => high = middle,
            None => low = middle + 1,
        }
    }
    Ok(fill(times, stages, f64::from_bits(high)).expect("every sum fits infinity"))
}

/// Gives each stage as many layers as fit in the time `limit`, or fails if the layers do not all fit.
///
/// The last stage is filled first, since earlier ones hold the activations of more micro-batches at once.
fn fill(times: &[f64], stages: usize, limit: f64) -> Option<Vec<Range<usize>>> {
    let mut ranges = Vec::new();
    let mut end = times.len();
    for earlier_stages in (0..stages).rev() {
        let mut start = end;
        let mut time = 0.0;
        // Each earlier stage must be left one layer.
        while start > earlier_stages && time + times[start - 1] <= limit {
            start -= 1;
            time += times[start];
        }
        if start == end {
            return None;
        }
        ranges.push(start..end);
        end = start;
    }
    ranges.reverse();
    (end == 0).then_some(ranges)
}
