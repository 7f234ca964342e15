//! Short runs of a tiny model.

use std::fs;

use crate::{assert_refused, json, ottava, text};

const TINY: [&str; 7] = [
    "train",
    "--hidden_size=32",
    "--intermediate-size=64",
    "--num-layers=1",
    "--seq-len=16",
    "--batch-size=8",
    "--sample-length=5",
];

fn losses(flags: &[&str]) -> Vec<f64> {
    let report = json(&[&TINY, flags].concat()).remove(0);
    assert!(report["tokens_per_second"].as_f64().unwrap() > 0.0);
    report["losses"].as_array().unwrap().iter().map(|loss| loss.as_f64().unwrap()).collect()
}

#[test]
fn every_precision_learns_on_two_ranks_as_float32_does_on_one() {
    let (exact, late) =
        (losses(&["--steps=120", "--precision=float32"]), |losses: &[f64]| losses[100..].iter().sum::<f64>() / 20.0);
    assert!(exact.len() == 120 && late(&exact) < exact[0] / 2.0);
    let mut seen = vec![exact.clone()];
    for flag in [
        "--precision=FP8_Hybrid",
        "--precision=fp8_e4m3",
        "--precision=fp8_e5m2",
        "--precision=bfloat16",
        "--precision=float16",
        "--recipe=current",
        "--recipe=block",
        "--recipe=mxfp8",
        "--dtype=bfloat16",
    ] {
        let found = losses(&["--steps=120", "--ranks=2", "--sequence-parallel", flag]);
        assert!((late(&found) / late(&exact) - 1.0).abs() < 0.03 && !seen.contains(&found), "{flag}");
        seen.push(found);
    }
}

#[test]
fn a_run_repeats_whatever_its_length_and_threads() {
    let long = losses(&["--steps=9", "--threads=3", "--dropout=0.1"]);
    assert_eq!(losses(&["--steps=4", "--threads=1", "--dropout=0.1"]), long[..4]);
    assert_ne!(losses(&["--steps=4", "--seed=1", "--dropout=0.1"]), long[..4]);
}

#[test]
fn a_text_shorter_than_a_window_works_and_is_sampled() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, "abc").unwrap();
    let output = ottava(&[&TINY[..], &["--steps=80", "--text", text(file.path())]].concat());
    assert!(String::from_utf8(output.stdout).unwrap().ends_with("abcabcab\n"));
}

#[test]
fn bad_usage_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("book.txt");
    assert_refused(&["train", "--text", text(&path)], &["book.txt", "cannot open"]);
    assert_refused(&["train", "--text", text(folder.path())], &["--text", "cannot"]);
    for (contents, word) in [("", "empty"), ("\u{feff}\r\n", "empty"), ("a", "too short")] {
        fs::write(&path, contents).unwrap();
        assert_refused(&["train", "--text", text(&path)], &["book.txt", word]);
    }
    for (flags, words) in [
        (&["--ranks=3"][..], &["4 heads", "3 ranks"][..]),
        (&["--ranks=0"], &["--ranks", "at least 1"]),
        (&["--ranks=99999999999"], &["ranks", "4096"]),
        (&["--hidden-size=99999999999"], &["out of memory"]),
        (&["--seq-len=99999999999", "--batch-size=99999999999"], &["--seq-len", "limit"]),
        (&["--precision=float32", "--recipe=block"], &["--recipe"]),
        (&["--precision=fp4"], &["fp4", "fp8_hybrid"]),
        (&["--device=tpu"], &["tpu"]),
        (&["--comm=MPI"], &["--comm mpi"]),
        (&["--learning-rate=NaN"], &["learning rate is NaN"]),
    ] {
        assert_refused(&[&["train"], flags].concat(), words);
    }
}
