//! Tokenised examples to train on, and the trait for a collection of them.

use crate::error::{Result, ensure, error};

/// One sequence of token ids, and which of its tokens the loss counts.
///
/// ```
/// use ottava::models::Example;
///
/// // A prompt of two tokens, and a completion of one.
/// let example = Example::with_loss_mask(vec![5, 17, 2], vec![false, false, true])?;
/// assert_eq!(example.predicted_count(), 1);
/// # Ok::<(), ottava::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Example {
    ids: Vec<u32>,
    loss_mask: Vec<bool>,
}

impl Example {
    /// An example whose tokens all count.
    pub fn new(ids: Vec<u32>) -> Self {
        let loss_mask = vec![true; ids.len()];
        Self { ids, loss_mask }
    }

    /// An example that counts the prediction of `ids[i]` where `loss_mask[i]` is true. The mask is not shifted.
    pub fn with_loss_mask(ids: Vec<u32>, loss_mask: Vec<bool>) -> Result<Self> {
        ensure!(
            loss_mask.len() == ids.len(),
            Shape,
            "Example",
            "the loss mask has {} entries for {} tokens; give one for each token",
            loss_mask.len(),
            ids.len()
        );
        Ok(Self { ids, loss_mask })
    }

    /// The token ids.
    pub fn ids(&self) -> &[u32] {
        &self.ids
    }

    /// For each token, whether the loss counts its prediction.
    pub fn loss_mask(&self) -> &[bool] {
        &self.loss_mask
    }

    /// How many tokens the loss counts. Nothing predicts the first token, so it is never among them.
    pub fn predicted_count(&self) -> usize {
        self.loss_mask.iter().skip(1).filter(|&&counts| counts).count()
    }
}

/// Examples that can be read in any order, and by several ranks at once.
pub trait Examples: Sync {
    /// How many examples there are.
    fn count(&self) -> usize;

    /// The example at `index`, which must be the same on every call. An index past the last is an error.
    fn example(&self, index: usize) -> Result<Example>;
}

impl Examples for &[Example] {
    fn count(&self) -> usize {
        self.len()
    }

    fn example(&self, index: usize) -> Result<Example> {
        let past_the_end = || error!(Config, "Examples", "there is no example {index} among {}", self.len());
        self.get(index).cloned().ok_or_else(past_the_end)
    }
}

impl Examples for Vec<Example> {
    fn count(&self) -> usize {
        self.len()
    }

    fn example(&self, index: usize) -> Result<Example> {
        self.as_slice().example(index)
    }
}
