use ottava::plan::{Choice, Frontier, balanced_split};

use crate::common::*;

/// The time and the peak of one way, by running it: all but one micro-batch wait while that one goes through.
fn simulate(way: &[Choice], in_flight: u64) -> (f64, u64) {
    let mut held = (in_flight - 1) * way.iter().map(|choice| choice.saved_bytes).sum::<u64>();
    let peaks = way.iter().map(|choice| {
        held += choice.saved_bytes;
        held + choice.temporary_bytes
    });
    (way.iter().map(|choice| choice.time).sum(), peaks.max().unwrap())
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
        let mut ways = vec![Vec::new()];
        for choices in &stages {
            ways =
                ways.iter().flat_map(|way| choices.iter().map(move |&choice| [&way[..], &[choice]].concat())).collect();
        }
        let (all, frontier): (Vec<_>, _) = (
            ways.iter().map(|way| simulate(way, in_flight)).collect(),
            Frontier::new(&stages, in_flight as usize).unwrap(),
        );
        let least = all.iter().map(|way| way.1).min().unwrap();
        assert_eq!(frontier.least_bytes(), least);
        if least > 0 {
            assert_refused(frontier.fastest_within(least - 1), &[&format!("the least that would do is {least}")]);
        }
        for budget in (least..least + 150).step_by(3) {
            let found = frontier.fastest_within(budget).unwrap();
            let way: Vec<_> = stages.iter().zip(&found.choices).map(|(choices, &index)| choices[index]).collect();
            assert_eq!(simulate(&way, in_flight), (found.time, found.peak_bytes));
            let best = all.iter().filter(|way| way.1 <= budget).map(|way| way.0).reduce(f64::min);
            assert!(found.peak_bytes <= budget && Some(found.time) == best, "seed {seed}");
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
        let runs = balanced_split(&times, stages).unwrap();
        assert!(
            runs.len() == stages
                && runs.iter().all(|run| !run.is_empty())
                && runs.iter().cloned().flatten().eq(0..times.len())
        );
        assert_eq!(runs.into_iter().map(|run| times[run].iter().sum()).fold(0.0, f64::max), best(&times, stages));
    }
}

#[test]
fn chains_that_make_no_sense_are_refused() {
    assert_refused(balanced_split(&[1.0], 2), &["2 stages for 1 layers"]);
    assert_refused(balanced_split(&[f64::NAN], 1), &["NaN"]);
    assert_refused(Frontier::new(&[vec![]], 1), &["stage 0"]);
    assert_refused(Frontier::new(&[], 0), &["in flight"]);
}
