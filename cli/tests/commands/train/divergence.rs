//! Runs that diverge, and the checkpoints that must survive them.

use std::path::Path;

use tempfile::{TempDir, tempdir};

use super::processes::{Ended, train};
use super::saved_steps;
use crate::path_str;

/// A folder with a checkpoint of step 60, whose loss is about 3.
fn good_run() -> TempDir {
    let folder = tempdir().unwrap();
    train(&["--steps=60", "--save", path_str(folder.path())]).assert(0, &[]);
    folder
}

fn go_on(folder: &TempDir, flags: &[&str]) -> Ended {
    let path = path_str(folder.path());
    train(&[&["--save", path, "--resume", path], flags].concat())
}

fn next_loss(folder: &Path) -> f64 {
    let steps = format!("--steps={}", saved_steps(folder).as_u64().unwrap() + 1);
    train(&[&steps, "--resume", path_str(folder)]).report["losses"][0].as_f64().unwrap()
}

#[test]
fn weights_that_are_not_finite_behind_a_finite_loss_are_not_saved() {
    for flags in [&["--steps=61"][..], &["--steps=99", "--save-every=1", "--ranks=2", "--data-parallel=2"]] {
        let folder = good_run();
        let ended = go_on(&folder, &[&["--precision=float16", "--learning-rate=1e6"], flags].concat());
        let usable = format!("of step 60, is in {}", folder.path().display());
        ended.assert(1, &["diverged at step 61", "weight is not finite", &usable]);
        assert!(ended.report["losses"][0].is_f64());
        assert_eq!(saved_steps(&folder), 60);
    }
}

#[test]
fn a_loss_that_explodes_on_its_way_to_nan_replaces_nothing() {
    let folder = good_run();
    let ended = go_on(&folder, &["--steps=200", "--save-every=1", "--learning-rate=1e3"]);
    ended.assert(1, &["exploded", "diverged", "of step 60, is in"]);
    assert_eq!(saved_steps(&folder), 60);

    let empty = tempdir().unwrap();
    go_on(&empty, &["--steps=30", "--save-every=1", "--learning-rate=1e4"]).assert(1, &["no usable checkpoint"]);
    assert_eq!(std::fs::read_dir(&empty).unwrap().count(), 0);
}

#[test]
fn a_last_state_that_has_exploded_but_is_finite_is_saved_apart() {
    let folder = good_run();
    let exploded = folder.path().join("exploded");
    let ended = go_on(&folder, &["--steps=61", "--learning-rate=10"]);
    ended.assert(0, &["warning", "exploded", path_str(&exploded), "of step 60, is in"]);
    assert_eq!(ended.report["saved_steps"], 60);
    assert_eq!([saved_steps(&folder), saved_steps(&exploded)], [60, 61]);

    // An empty folder has nothing to lose.
    let empty = tempdir().unwrap();
    go_on(&empty, &["--steps=3", "--learning-rate=1e3"]).assert(0, &["exploded", "no usable checkpoint"]);
    assert_eq!(saved_steps(&empty), 3);
}

#[test]
fn a_loss_that_creeps_up_leaves_a_checkpoint_from_before() {
    let folder = good_run();
    let good_loss = next_loss(folder.path());
    let ended = go_on(&folder, &["--steps=400", "--save-every=4", "--learning-rate=30", "--warmup-steps=9000"]);
    ended.assert(0, &["before the loss rose"]);
    let kept = ended.log.split_once("It is kept in ").unwrap().1.lines().next().unwrap();
    assert!(next_loss(Path::new(kept)) < good_loss + 1.0, "{}", ended.log);
}

#[test]
fn a_high_loss_on_a_new_text_is_no_divergence() {
    let folder = tempdir().unwrap();
    let text = folder.path().join("book.txt");
    let run_on = |contents: &str, flags: &[&str]| {
        std::fs::write(&text, contents).unwrap();
        go_on(&folder, &[&["--text", path_str(&text)], flags].concat())
    };
    run_on("abc", &["--steps=150", "--learning-rate=0.1"]).assert(0, &[]);
    let ended = run_on("cbaxyz", &["--steps=153", "--save-every=1", "--learning-rate=1e-4"]);
    assert!(ended.report["losses"][2].as_f64().unwrap() > 12.0, "{ended:?}");
    assert!(!ended.log.contains("warning"), "{}", ended.log);
    assert_eq!(saved_steps(&folder), 153);
}

#[test]
fn a_restart_does_not_take_an_exploded_checkpoint_for_a_usable_one() {
    let folder = tempdir().unwrap();
    for steps in [10, 20] {
        let ended = go_on(&folder, &[&format!("--steps={steps}"), "--save-every=5", "--learning-rate=30"]);
        ended.assert(0, &["exploded", "no usable checkpoint"]);
        assert_eq!(saved_steps(&folder), steps);
    }
}
