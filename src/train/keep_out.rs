//! Keeping chosen linears of a model out of FP8.

use std::cmp::Reverse;

use super::Module;
use crate::comm::Mesh;
use crate::error::{Result, ensure, error};
use crate::fp8::{ScalingState, natural_order};

const NAME: &str = "keep_out_of_fp8";
/// How many of the model's paths an error shows.
const SHOWN_PATHS: usize = 6;

/// Makes the linears of `model` that `patterns` match run in their own dtype from now on, under any recipe. Returns
/// their paths.
///
/// A pattern is the [path of a linear](ScalingState::linear_path), or of a module that holds linears. So `layers.3`
/// matches every linear of that layer, and none of `layers.30`. A `*` stands for any characters, dots included. The
/// experts of a grouped linear share a GEMM, and so a path.
///
/// [FP8 attention](crate::fp8::Recipe::with_fp8_attention) is off in an attention module whose projections are all kept
/// out. A `DotProductAttention` on its own has none, and so follows its context.
///
/// If a pattern matches nothing, it fails and changes nothing. Give every rank the same patterns.
///
/// ```
/// # use ottava::prelude::*;
/// # let device = Device::cpu()?;
/// let layer = TransformerLayer::builder(32, 64, 2).build(Scope::new(&device, 0).at("layers").at(0))?;
/// let kept_out = ottava::train::keep_out_of_fp8(&layer, &["*.fc2"])?;
/// assert_eq!(kept_out, ["layers.0.layernorm_mlp.fc2"]);
/// # Ok::<(), ottava::Error>(())
/// ```
pub fn keep_out_of_fp8(model: &(impl Module + ?Sized), patterns: &[impl AsRef<str>]) -> Result<Vec<String>> {
    let patterns: Vec<_> = patterns.iter().map(AsRef::as_ref).collect();
    let states = model.scaling_states();
    keep_out(&states, &patterns, linear_paths(&states))
}

/// Like [`keep_out_of_fp8`], for ranks that hold different linears, as the stages of a pipeline do. A pattern need only
/// match on one of them. Every rank must call it, with the same patterns.
pub fn keep_out_of_fp8_across(
    model: &(impl Module + ?Sized),
    patterns: &[impl AsRef<str>],
    mesh: &Mesh,
) -> Result<Vec<String>> {
    let patterns: Vec<_> = patterns.iter().map(|pattern| pattern.as_ref().to_owned()).collect();
    let by_rank = mesh.all_gather_object("the patterns to keep out of FP8", &patterns)?;
    let first = &by_rank[0];
    for (rank, other) in by_rank.iter().enumerate() {
        ensure!(other == first, Config, NAME, "rank 0 has the patterns {first:?}, but rank {rank} has {other:?}");
    }

    let states = model.scaling_states();
    let all_paths = mesh.all_gather_object("the paths of the linears", &linear_paths(&states))?.concat();
    keep_out(&states, &patterns.iter().map(String::as_str).collect::<Vec<_>>(), all_paths)
}

fn linear_paths(states: &[ScalingState]) -> Vec<String> {
    let mut paths: Vec<_> = states.iter().map(|state| state.linear_path().to_owned()).collect();
    paths.dedup();
    paths
}

/// `all_paths` are the linears that a pattern may match, of which `states` may belong to only some.
fn keep_out(states: &[ScalingState], patterns: &[&str], mut all_paths: Vec<String>) -> Result<Vec<String>> {
    all_paths.sort_by(|a, b| natural_order(a, b));
    all_paths.dedup();
    for pattern in patterns {
        if !all_paths.iter().any(|path| selects(pattern, path)) {
            return Err(error!(Config, NAME, "{pattern:?} matches no linear; {}", suggest(pattern, &all_paths)));
        }
    }

    let is_selected = |path: &str| patterns.iter().any(|pattern| selects(pattern, path));
    for state in states.iter().filter(|state| is_selected(state.linear_path())) {
        state.keep_out_of_fp8();
    }
    all_paths.retain(|path| is_selected(path));
    Ok(all_paths)
}

/// Whether `pattern` matches `path`, or the path of a module above it.
fn selects(pattern: &str, path: &str) -> bool {
    let modules_above = path.match_indices('.').map(|(dot, _)| &path[..dot]);
    modules_above.chain([path]).any(|path| matches_whole(pattern, path))
}

fn matches_whole(pattern: &str, text: &str) -> bool {
    let mut literals = pattern.split('*');
    let Some(mut rest) = text.strip_prefix(literals.next().unwrap_or_default()) else { return false };
    let Some(last) = literals.next_back() else { return rest.is_empty() };
    // The earliest place of each literal leaves the most text for those after it, so there is no need to backtrack.
    for literal in literals {
        let Some((_, after)) = rest.split_once(literal) else { return false };
        rest = after;
    }
    rest.ends_with(last)
}

/// Shows the `paths` that have the most parts in common with `pattern`.
fn suggest(pattern: &str, paths: &[String]) -> String {
    let Some(last) = paths.last() else { return "the model has none".to_owned() };
    if paths.len() <= SHOWN_PATHS {
        return format!("the model has {paths:?}");
    }
    let shared_parts = |path: &str| path.split('.').filter(|part| pattern.split('.').any(|own| own == *part)).count();
    let mut nearest: Vec<_> = paths.iter().collect();
    nearest.sort_by_cached_key(|path| Reverse(shared_parts(path)));
    format!("the model has {}, such as {:?}, and the last is {last:?}", paths.len(), &nearest[..SHOWN_PATHS])
}
