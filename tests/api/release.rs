//! The library on what release 0071590 left in `tests/release-0071590`.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use crate::common::*;
use crate::models::*;

fn released_file(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("release-0071590").join(name)
}

/// `tools/api/refresh --check` holds `api.txt` against the code.
#[test]
fn the_list_of_public_items_keeps_every_line() {
    let released = fs::read_to_string(released_file("api.txt")).unwrap();
    let current = fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../api.txt")).unwrap();
    let current: BTreeSet<_> = current.lines().collect();
    let lost: Vec<_> = released.lines().filter(|line| !current.contains(line)).collect();
    assert!(lost.is_empty(), "programs that use these would break: {lost:#?}");
}

#[test]
fn its_family_files_give_the_outputs_of_transformers() -> Result<()> {
    for name in ["bert", "gpt2", "gpt_neox", "llama", "mistral", "mixtral", "qwen2", "qwen3", "roberta"] {
        let family = Family::from_json(&fs::read_to_string(released_file(&format!("families/{name}.json"))).unwrap())?;
        let model = Model::load(fixture(name), &cpu(), &ModelOptions::default().family(family))?;
        assert_matches(&output(&model), &expected(name, "output"), name);
    }
    Ok(())
}
