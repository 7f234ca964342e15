//! Dealing layers out to the stages of a pipeline.

use std::ops::Range;

use crate::error::{Result, ensure};

const NAME: &str = "balanced_split";

/// Consecutive runs of layers, none empty, whose largest sum of `times` is as small as it can be.
pub fn balanced_split(times: &[f64], stages: usize) -> Result<Vec<Range<usize>>> {
    let layers = times.len();
    ensure!(
        (1..=layers).contains(&stages),
        Config,
        NAME,
        "there are {stages} stages for {layers} layers; use 1 to {layers}"
    );
    let bad = times.iter().find(|time| !(0.0..f64::INFINITY).contains(*time));
    ensure!(bad.is_none(), Config, NAME, "a time is {}; use finite ones of zero or more", bad.unwrap_or(&0.0));
    // Floats that are not negative have the order of their bits.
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

/// Fills the stages up to `limit` from the last, since earlier ones hold more micro-batches at once.
fn fill(times: &[f64], stages: usize, limit: f64) -> Option<Vec<Range<usize>>> {
    let mut runs = Vec::new();
    let mut end = times.len();
    for earlier in (0..stages).rev() {
        let sums = times[earlier..end].iter().rev().scan(0.0, |sum, time| {
            *sum += time;
            Some(*sum)
        });
        let count = Some(sums.take_while(|&sum| sum <= limit).count()).filter(|&count| count > 0)?;
        runs.push(end - count..end);
        end -= count;
    }
    runs.reverse();
    (end == 0).then_some(runs)
}
