//! What happens to the folder of `--save` when runs are repeated, meet there or forget `--resume`.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde_json::json;
use tempfile::tempdir;

use super::processes::{Process, train};
use super::saved_steps;
use crate::{assert_refused, ottava, path_str};

/// Each file in and below `folder`, with the time of its last change.
fn listing(folder: &Path) -> Vec<(PathBuf, SystemTime)> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        let modified = path.metadata().unwrap().modified().unwrap();
        files.extend(if path.is_dir() { listing(&path) } else { vec![(path, modified)] });
    }
    files.sort();
    files
}

#[test]
fn one_command_starts_a_run_and_changes_nothing_once_that_has_ended() {
    let parent = tempdir().unwrap();
    let [folder, other_spelling, plot] =
        ["new/run", "new/../new/run/", "loss.svg"].map(|name| parent.path().join(name));
    let flags =
        ["--steps=4", "--save", path_str(&folder), "--resume", path_str(&other_spelling), "--plot", path_str(&plot)];
    let first = train(&flags);
    first.assert(0, &["no checkpoint yet"]);

    let before = listing(parent.path());
    let again = train(&flags);
    again.assert(0, &["after step 4"]);
    assert!(!again.log.contains("warning"), "{}", again.log);
    assert_eq!(again.report["losses"], json!([]));
    assert_eq!(again.report["sample"], first.report["sample"]);
    assert_eq!(listing(parent.path()), before);

    for mistyped in ["new/rnu", "new"].map(|name| parent.path().join(name)) {
        train(&["--save", path_str(&folder), "--resume", path_str(&mistyped)]).assert(2, &["--resume"]);
    }
    assert_eq!(listing(parent.path()), before);
}

#[test]
fn a_second_run_is_refused_until_the_first_is_killed() {
    let [folder, other] = [0; 2].map(|_| tempdir().unwrap());
    let [path, other] = [&folder, &other].map(|folder| path_str(folder.path()));
    train(&["--steps=1", "--save", other]).assert(0, &[]);
    let mut first = Process::train(&["--steps=99999999", "--save", path]);
    first.wait_for_log("step 1/");

    let second = train(&["--steps=2", "--ranks=2", "--save", path]);
    second.assert(2, &["--save", "another run", path]);
    assert!(!second.log.contains("step 1/"));
    assert_refused(&["checkpoint", "reshard", other, "--out", path], &["another run"]);

    drop(first);
    train(&["--steps=2", "--save", path]).assert(0, &[]);
    assert_eq!(saved_steps(path), 2);
}

#[test]
fn a_checkpoint_that_is_not_resumed_is_kept_and_named() {
    let [folder, other] = [0; 2].map(|_| tempdir().unwrap());
    let path = path_str(folder.path());
    let kept = |name: &str| path_str(&folder.path().join(name)).to_owned();
    let unbroken = train(&["--steps=12"]).report["losses"].take();
    train(&["--steps=10", "--save", path]).assert(0, &[]);

    train(&["--steps=4", "--save-every=1", "--save", path]).assert(0, &["warning", "--resume", &kept("kept-step-10")]);
    assert_eq!(saved_steps(path), 4);
    let mut rescued = train(&["--steps=12", "--resume", &kept("kept-step-10"), "--save", path]);
    rescued.assert(0, &[&kept("kept-step-4")]);
    assert_eq!(rescued.report["losses"].take(), json!([unbroken[10], unbroken[11]]));

    // Another checkpoint of the same step must not take the place of the first.
    train(&["--steps=4", "--seed=1", "--save", path]).assert(0, &[&kept("kept-step-12")]);
    train(&["--steps=1", "--save", path_str(other.path())]).assert(0, &[]);
    let resharded = ottava(&["checkpoint", "reshard", path_str(other.path()), "--out", path]);
    assert!(String::from_utf8_lossy(&resharded.stderr).contains(&kept("kept-step-4-2")), "{resharded:?}");
    assert_eq!(["", "kept-step-4", "kept-step-4-2", "kept-step-10"].map(kept).map(saved_steps), [1, 4, 4, 10]);

    let in_place = ottava(&["checkpoint", "reshard", path, "--out", path, "--max-file-size=20KB"]);
    assert!(in_place.status.success() && in_place.stderr.is_empty(), "{in_place:?}");
}

#[test]
fn resuming_on_another_text_of_the_same_length_gets_a_note() {
    let folder = tempdir().unwrap();
    let path = path_str(folder.path());
    let text = folder.path().join("book.txt");
    let run_on = |contents: &str, steps: &str| {
        fs::write(&text, contents).unwrap();
        train(&[steps, "--text", path_str(&text), "--save", path, "--resume", path])
    };
    run_on("abc", "--steps=1").assert(0, &[]);
    assert!(!run_on("abc", "--steps=2").log.contains("Note"));
    run_on("abd", "--steps=3").assert(0, &["Note: --text"]);
}

#[test]
fn one_command_starts_from_other_weights_and_then_resumes_its_own() {
    let [base, folder] = [0; 2].map(|_| tempdir().unwrap());
    let [base, folder] = [path_str(base.path()), path_str(folder.path())];
    train(&["--steps=3", "--save", base]).assert(0, &[]);
    let requeued = |steps| train(&[steps, "--start-from", base, "--save", folder, "--resume", folder]).report;
    let [first, second] = ["--steps=5", "--steps=8"].map(requeued);
    assert_eq!([&first["resumed_steps"], &second["resumed_steps"]], [3, 5]);
    assert_eq!(second["losses"][2], train(&["--steps=8"]).report["losses"][7]);
    train(&["--start-from", base, "--save", folder, "--resume", base]).assert(2, &["--start-from needs one folder"]);
}
