//! The solvers for recompute choices and pipeline splits, against exhaustive searches.

use ottava::plan::{Choice, Frontier, balanced_split};

use crate::common::*;

/// The time and the peak bytes of one choice for each stage. All but one of the micro-batches in flight hold their
/// saved activations while that one goes through.
fn simulate(selection: &[Choice], in_flight: u64) -> (f64, u64) {
    let mut saved_bytes_in_use = (in_flight - 1) * selection.iter().map(|choice| choice.saved_bytes).sum::<u64>();
    let mut peak = 0;
    for choice in selection {
        saved_bytes_in_use += choice.saved_bytes;
        peak = peak.max(saved_bytes_in_use + choice.temporary_bytes);
    }
    (selection.iter().map(|choice| choice.time).sum(), peak)
}

#[test]
fn the_solver_equals_an_exhaustive_search() {
    for seed in 0..300 {
        let rng = &mut Rng::with_seed(seed);
        let choice = |rng: &mut Rng| Choice {
            time: rng.u32(..20).into(),
            saved_bytes: rng.u64(..30),
            temporary_bytes: rng.u64(..60),
        };
        let stages: Vec<Vec<_>> =
            (0..rng.usize(1..7)).map(|_| (0..rng.usize(1..4)).map(|_| choice(rng)).collect()).collect();
        let in_flight = rng.u64(1..4);
        let mut selections = vec![Vec::new()];
        for choices in &stages {
            selections = selections
                .iter()
                .flat_map(|selection| choices.iter().map(move |&choice| [&selection[..], &[choice]].concat()))
                .collect();
        }
        let frontier = Frontier::new(&stages, in_flight as usize).unwrap();
        let outcomes: Vec<_> = selections.iter().map(|selection| simulate(selection, in_flight)).collect();
        let min_bytes = outcomes.iter().map(|&(_, peak)| peak).min().unwrap();
        assert_eq!(frontier.least_bytes(), min_bytes);
        if min_bytes > 0 {
            assert_refused(
                frontier.fastest_within(min_bytes - 1),
                &[&format!("the least that would do is {min_bytes}")],
            );
        }
        for budget in (min_bytes..min_bytes + 150).step_by(3) {
            let found = frontier.fastest_within(budget).unwrap();
            let selection: Vec<_> = stages.iter().zip(&found.choices).map(|(choices, &index)| choices[index]).collect();
            assert_eq!(simulate(&selection, in_flight), (found.time, found.peak_bytes));
            let best = outcomes.iter().filter(|&&(_, peak)| peak <= budget).map(|&(time, _)| time).reduce(f64::min);
            assert!(found.peak_bytes <= budget, "seed {seed}");
            assert!(Some(found.time) == best, "seed {seed}");
        }
    }
}

#[test]
fn a_balanced_split_equals_an_exhaustive_search() {
    fn best(times: &[f64], stages: usize) -> f64 {
        let with_cut = |cut: usize| times[..cut].iter().sum::<f64>().max(best(&times[cut..], stages - 1));
        if stages == 1 {
            times.iter().sum()
        } else {
            (1..=times.len() + 1 - stages).map(with_cut).fold(f64::MAX, f64::min)
        }
    }
    for seed in 0..300 {
        let rng = &mut Rng::with_seed(seed);
        let times: Vec<f64> = (0..rng.usize(1..10)).map(|_| rng.u32(..9).into()).collect();
        let stages = rng.usize(1..=times.len());
        let ranges = balanced_split(&times, stages).unwrap();
        assert!(ranges.len() == stages);
        assert!(ranges.iter().all(|range| !range.is_empty()));
        assert!(ranges.iter().cloned().flatten().eq(0..times.len()));
        assert_eq!(ranges.into_iter().map(|range| times[range].iter().sum()).fold(0.0, f64::max), best(&times, stages));
    }
}

#[test]
fn chains_that_make_no_sense_are_refused() {
    assert_refused(balanced_split(&[1.0], 2), &["2 stages for 1 layers"]);
    assert_refused(balanced_split(&[f64::NAN], 1), &["NaN"]);
    assert_refused(Frontier::new(&[vec![]], 1), &["stage 0"]);
    assert_refused(Frontier::new(&[], 0), &["in flight"]);
}
