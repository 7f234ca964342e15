//! Several runs in one plot.

use std::fs;
use std::path::Path;

use crate::train::TINY_TRAINING;
use crate::{assert_refused, json, path_str};

fn command<'a>(plot: &'a Path, results: &[&'a str]) -> Vec<&'a str> {
    [&TINY_TRAINING[..], &["--steps=5", "--plot", path_str(plot), "--compare"], results].concat()
}

/// The points of each curve in this colour. A line of just two points belongs to the legend, and is left out.
fn polylines(plot: &str, colour: &str) -> Vec<Vec<[i32; 2]>> {
    let pixel =
        |pair: &str| pair.split_once(',').map(|(x, y)| [x, y].map(|coordinate| coordinate.parse().unwrap())).unwrap();
    let in_colour = plot.lines().filter(|line| line.starts_with("<polyline") && line.contains(colour));
    let points = in_colour.map(|line| line.split_once("points=\"").unwrap().1.split_once('"').unwrap().0);
    points
        .map(|points| points.split_whitespace().map(pixel).collect::<Vec<_>>())
        .filter(|points| points.len() > 2)
        .collect()
}

#[test]
fn earlier_results_are_labelled_lines_at_their_own_steps() {
    let folder = tempfile::tempdir().unwrap();
    let [plot, same, resumed] = ["plot.svg", "same.json", "R&D's.json"].map(|name| folder.path().join(name));
    fs::write(&same, json(&[&TINY_TRAINING[..], &["--steps=5"]].concat())[0].to_string()).unwrap();
    fs::write(&resumed, r#"{"losses": [9, 8, 7, null], "resumed_steps": 2}"#).unwrap();
    json(&command(&plot, &[path_str(&same), path_str(&resumed)]));
    let plot = fs::read_to_string(plot).unwrap();
    for label in ["\nsame\n", "\nR&amp;D&apos;s\n", "\nfp8_hybrid\n", "\nAbove same, as a 1-step mean\n"] {
        assert!(plot.contains(label), "{label}");
    }

    // Each has its losses, and then its gaps to the first.
    let [first, second, this_run] = ["#1F6FB2", "#E69F00", "#009E73"].map(|colour| polylines(&plot, colour));
    assert_eq!(this_run, first);
    assert_eq!(this_run[0].len(), 5);
    assert!(this_run[1].iter().all(|[_, y]| *y == this_run[1][0][1]));
    for chart in 0..2 {
        assert_eq!(second[chart].len(), 3);
        assert!(second[chart].iter().zip(&first[chart][2..]).all(|(a, b)| a[0] == b[0] && a[1] < b[1]));
    }
}

#[cfg(unix)]
#[test]
fn a_file_name_stays_text_and_any_numbers_can_be_drawn() {
    let folder = tempfile::tempdir().unwrap();
    let [plot, result] = ["plot.svg", "<script>\u{1}\"é.json"].map(|name| folder.path().join(name));
    let extremes = r#"{
        "losses": [1e308, 3e38, -3e38, 0], "resumed_steps": 4294967295,
        "eval_losses": [{"step": 4294967295, "loss": 1.79e308}, {"step": 4294967299, "loss": -1.79e308}]
    }"#;
    fs::write(&result, extremes).unwrap();
    json(&command(&plot, &[path_str(&result)]));
    let plot = fs::read_to_string(plot).unwrap();
    assert!(plot.contains("&lt;script&gt;\u{fffd}&quot;é"));
    assert!(!plot.contains("<script"));
    assert!(!plot.contains('\u{1}'));
}

#[test]
fn bad_results_are_named() {
    let folder = tempfile::tempdir().unwrap();
    let [plot, result] = ["plot.svg", "old.json"].map(|name| folder.path().join(name));
    assert_refused(&command(&plot, &[path_str(&result)]), &["--compare", "old.json", "cannot open"]);
    for (contents, cause) in [
        ("", "not JSON"),
        ("[]", "no losses"),
        (r#"{"losses": []}"#, "no losses"),
        (r#"{"losses": ["low"]}"#, "no losses"),
        (r#"{"losses": [1], "resumed_steps": -1}"#, "resumed_steps"),
        (r#"{"losses": [1], "eval_losses": [{"step": 4611686018427387903, "loss": 1}]}"#, "from step 0 to 1"),
        (&format!("[{}0]", "0,".repeat(1 << 22)), "limit of 4194304 values"),
    ] {
        fs::write(&result, contents).unwrap();
        assert_refused(&command(&plot, &[path_str(&result)]), &["--compare", "old.json", cause]);
    }
    assert_refused(&command(&plot, &[path_str(&result); 8]), &["8 files", "limit is 7"]);
    assert_refused(&["train", "--compare", path_str(&result)], &["--plot"]);
}
