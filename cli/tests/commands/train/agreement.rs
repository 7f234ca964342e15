//! Processes of one job that were given different flags or files.

use std::fs;

use tempfile::tempdir;

use super::processes::{Job, train};
use super::saved_steps;
use crate::path_str;

/// Asserts that both processes end before their first step, with each of `words` in their errors.
#[track_caller]
fn assert_disagree(flags_by_rank: [&[&str]; 2], words: &[&str]) {
    for ended in Job::new().run(flags_by_rank) {
        ended.assert(2, words);
        assert!(!ended.log.contains("step 1/"), "{}", ended.log);
    }
}

#[test]
fn every_flag_that_differs_is_named() {
    let folder = tempdir().unwrap();
    let [save, resume] = ["--save", "--resume"].map(|flag| format!("{flag}={}", folder.path().display()));
    let flags = [
        "--seed=1",
        "--learning-rate=0.01",
        "--warmup-steps=1",
        "--clip=2",
        "--dropout=0.1",
        "--steps=2",
        "--seq-len=8",
        "--batch-size=4",
        "--num-layers=2",
        "--hidden-size=16",
        "--intermediate-size=32",
        "--num-attention-heads=2",
        "--precision=fp8_e4m3",
        "--health",
        "--recompute=layer",
        "--prompt=a",
        "--sample-length=1",
        "--save-every=1",
        "--max-file-size=1MB",
        &save,
        &resume,
    ];
    let names = flags.map(|flag| format!("{} is ", flag.split('=').next().unwrap()));
    assert_disagree([&[], &flags], &names.each_ref().map(String::as_str));

    assert_disagree([&[], &["--seed=1"]], &["disagree: --seed is 0 on rank 0, but 1 on rank 1\n"]);
    assert_disagree([&[], &["--recipe=block"]], &["delayed", "block"]);
    assert_disagree([&[], &["--dtype=bfloat16"]], &["float32", "bfloat16"]);
    assert_disagree([&[], &["--sequence-parallel"]], &["--sequence-parallel is"]);
    assert_disagree([&[], &["--data-parallel=2"]], &["--data-parallel is"]);
}

#[test]
fn texts_are_compared_by_their_contents_and_flags_by_their_values() {
    let folder = tempdir().unwrap();
    let [first, copy, other] = [("first", "abcd"), ("copy", "\u{feff}abcd"), ("other", "abce")].map(|(name, text)| {
        fs::write(folder.path().join(name), text).unwrap();
        format!("--text={}", folder.path().join(name).display())
    });
    assert_disagree([&["--data-parallel=2", &first], &["--data-parallel=2", &other]], &["--text is 4 bytes"]);

    let common = ["--steps=2", "--data-parallel=2"];
    let respelt = [&copy, "--learning-rate=3e-3", "--recipe=Delayed", "--dtype=float32", "--recompute", "--prompt=a"];
    for ended in Job::new().run([&[&common[..], &[&first]].concat(), &[&common[..], &respelt].concat()]) {
        ended.assert(0, &[]);
    }
}

#[test]
fn folders_are_compared_by_what_they_hold() {
    let parent = tempdir().unwrap();
    let [first, second, alias] = ["first", "second", "second/../first"].map(|name| parent.path().join(name));
    let [first, second, alias] = [&first, &second, &alias].map(|path| path_str(path));
    train(&["--steps=1", "--save", first]).assert(0, &[]);
    train(&["--steps=1", "--save", second, "--seed=1"]).assert(0, &[]);

    assert_disagree([&["--save", first], &["--save", second]], &["--save", "rank 0's folder"]);
    assert_disagree([&["--resume", first], &["--resume", second]], &["--resume", "disagree"]);
    let weights = [first, second].map(|folder| format!("{folder}/ottava-data-1/rank-0-0.safetensors"));
    assert_disagree([&["--resume", &weights[0]], &["--resume", &weights[1]]], &["--resume is"]);
    assert_eq!([saved_steps(first), saved_steps(second)], [1, 1]);

    let flags = |path| ["--steps=2", "--save", path, "--resume", path];
    for ended in Job::new().run([&flags(first), &flags(alias)]) {
        ended.assert(0, &[]);
    }
    assert_eq!(saved_steps(first), 2);
}
