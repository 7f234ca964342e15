//! Against `transformers` and PEFT.

use serde::Deserialize;
use serde_json::Value;

use super::{EXAMPLES, Workspace, as_strs, largest_gap, numbers};
use crate::fixture;

/// A line of the file that `make_finetune.py` writes.
#[derive(Deserialize)]
struct Case {
    model: String,
    lora: bool,
    config: Value,
    flags: Vec<String>,
    losses: Vec<f64>,
    eval_loss: f64,
}

#[test]
fn every_family_has_the_losses_of_transformers_in_every_layout() {
    let layouts: [&[&str]; 6] = [
        &[],
        &["--micro-batch-size=1"],
        &["--packing", "--recompute=attention"],
        &["--ranks=3"],
        &["--ranks=3", "--sequence-parallel", "--packing", "--micro-batch-size=2", "--data-parallel=2"],
        &["--data-parallel=5"],
    ];
    for line in include_str!("../../../../tests/models/finetune/expected.jsonl").lines() {
        let Case { model, lora, config, mut flags, losses, eval_loss } = serde_json::from_str(line).unwrap();
        let workspace = Workspace::new(&model);
        workspace.change_config(&config);
        flags.push(format!("--eval-data={EXAMPLES}"));
        if lora {
            flags.push(format!("--lora={}/lora", fixture(&model)));
        }
        // The load-balancing loss pools the tokens of a pass, so it depends on how they are divided.
        let has_balancing = config["output_router_logits"] == true;
        let keeps_whole_batches = |layout: &&[&str]| layout.iter().all(|&flag| flag == "--ranks=3");
        for layout in layouts.into_iter().filter(|layout| !has_balancing || keeps_whole_batches(layout)) {
            let report = workspace.finetune(&[&as_strs(&flags), layout].concat());
            let gap = largest_gap(&numbers(&report["losses"]), &losses);
            let held_out_gap = (report["eval_loss"].as_f64().unwrap() - eval_loss).abs();
            assert!(gap < 1e-4 && held_out_gap < 1e-4, "{model} with {layout:?} is off by {gap} and {held_out_gap}");
        }
    }
}
