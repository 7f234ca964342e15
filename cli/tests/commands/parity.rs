//! Every parity case, on every number of ranks that it allows.

use std::fs;

use safetensors::SafeTensors;
use serde_json::{Value, json};

use crate::{assert_refused, case_path, cases_folder, json, path_str};

#[test]
fn every_case_passes_on_each_allowed_rank_count() {
    let max_ranks = |path: &_| {
        let (_, header) = SafeTensors::read_metadata(&fs::read(path).unwrap()).unwrap();
        serde_json::from_str::<Value>(&header.metadata().as_ref().unwrap()["case"]).unwrap()["max_ranks"]
            .as_u64()
            .unwrap()
    };
    let cases: Vec<_> = fs::read_dir(cases_folder())
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .map(|path| (max_ranks(&path), path))
        .collect();
    for ranks in 1..=cases.iter().map(|&(max_ranks, _)| max_ranks).max().unwrap() {
        let allowed: Vec<_> = cases
            .iter()
            .filter(|(max_ranks, _)| max_ranks.is_multiple_of(ranks))
            .map(|(_, path)| path_str(path))
            .collect();
        if allowed.is_empty() {
            continue;
        }
        for sequence in [&[][..], &["--sequence-parallel"]] {
            let reports = json(&[&["replay", "--ranks", &ranks.to_string()], sequence, &allowed].concat());
            assert_eq!(reports.len(), allowed.len());
            assert!(reports.iter().all(|report| report["passed"] == true && report["ranks"] == ranks));
        }
    }
}

#[test]
fn a_folder_runs_each_case_on_the_ranks_that_it_allows() {
    let reports = json(&["replay", path_str(&cases_folder()), "--ranks", "3"]);
    assert_eq!(reports.len(), fs::read_dir(cases_folder()).unwrap().count());
    assert!(reports.iter().any(|report| report["ranks"] == 2));
    assert!(reports.iter().all(|report| report["ranks"] != 3));
    assert_refused(&["replay", &case_path("linear-float32"), "--ranks", "2"], &["max_ranks = 1"]);
}

#[test]
fn collectives_are_counted_over_both_steps() {
    for (form, bytes) in [("plain", 1024), ("ungathered", 1024), ("gathered", 4096)] {
        let report =
            &json(&["replay", &case_path(&format!("layernormlinear-{form}-fp8")), "--ranks=2", "--sequence_parallel"])
                [0];
        assert_eq!(report["collectives"]["forward"]["all_gather"], json!({ "calls": 2, "bytes": bytes }));
        assert_eq!(report["collectives"]["backward"]["reduce_scatter"], json!({ "calls": 2, "bytes": 4096 }));
    }
}
