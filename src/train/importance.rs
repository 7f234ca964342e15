//! How much each column of a weight matters, judged by the size of the inputs that it multiplies.
//!
//! A few channels of a language model's activations are hundreds of times larger than the rest. An error in their
//! columns does that much more harm, so q4's search weights it accordingly.

use std::collections::HashMap;
use std::sync::Mutex;

use super::Parameter;
use crate::error::Result;
use crate::sync::lock;
use crate::tensor::Tensor;

/// Every weight is taken to have also seen this many tokens whose channels are all alike. So no column counts for
/// nothing, and an expert that few tokens reached does not follow them too closely.
const PRIOR_TOKENS: f32 = 3.0;

/// Collects the inputs of the linears, by the paths of their weights.
#[derive(Debug, Default)]
pub(crate) struct ImportanceLog {
    /// The sum over tokens of each channel's square, relative to the mean square of its token.
    sums: Mutex<HashMap<String, Vec<f32>>>,
}

impl ImportanceLog {
    /// Records that the rows of `input` were multiplied by each of `weights`, which must be unsharded.
    pub fn record(&self, weights: &[Parameter], input: &Tensor) -> Result<()> {
        let columns = input.shape().columns();
        let values = input.to_f32()?;
        let mut sums_by_path = lock(&self.sums);
        for weight in weights {
            let sums = sums_by_path.entry(weight.path().to_owned()).or_insert_with(|| vec![PRIOR_TOKENS; columns]);
            for token in values.chunks(columns.max(1)) {
                // Each token counts the same. The first one's activations can otherwise drown all the others'.
                let mean_square = token.iter().map(|value| value * value).sum::<f32>() / columns as f32;
                if mean_square.is_normal() {
                    for (sum, value) in sums.iter_mut().zip(token) {
                        *sum += value * value / mean_square;
                    }
                }
            }
        }
        Ok(())
    }

    /// All that was recorded.
    pub fn take(&self) -> Importance {
        Importance(std::mem::take(&mut lock(&self.sums)))
    }
}

/// A positive number for each column of each weight that a pass multiplied by. Only their ratios matter.
#[derive(Default)]
pub(crate) struct Importance(HashMap<String, Vec<f32>>);

impl Importance {
    /// That of all columns of the unsharded weight at `path`.
    pub fn of(&self, path: &str) -> Option<&[f32]> {
        self.0.get(path).map(Vec::as_slice)
    }
}
