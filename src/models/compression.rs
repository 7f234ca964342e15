//! What a model's stored weights say about their compression: which columns matter, and how much the result has lost.
//!
//! Both run a few tokens through a model whose matrices are streamed from their files, so the uncompressed weights are
//! never all in memory.

use std::path::Path;
use std::sync::Arc;

use super::{Architecture, Model, ModelOptions, Tokens};
use crate::comm::Parallel;
use crate::device::Device;
use crate::error::{Result, ensure};
use crate::tensor::{CodeType, Compression, DType, Shape, Tensor};
use crate::train::{Context, Importance, ImportanceLog};

const NAME: &str = "ReferenceLogits";
/// The tokens that calibrate q4. The large channels are much the same for any input, so few are needed.
const CALIBRATION_TOKENS: usize = 128;
/// The most values of a streamed matrix that are held as they are stored.
const MAX_UNCOMPRESSED_VALUES: usize = 1 << 22;

/// The logits that a model's stored weights give for a few tokens. They show what compressing it has cost.
///
/// ```
/// use ottava::models::{Model, ModelOptions, ReferenceLogits, Tokens};
/// use ottava::prelude::*;
///
/// # let folder = "tests/models/fixtures/gpt2";
/// let device = Device::auto()?;
/// let options = ModelOptions::default().weights(Compression::q4());
/// let reference = ReferenceLogits::compute(folder, &device, &options, Tokens::new([[5, 17, 3, 9]]))?;
/// let model = Model::load(folder, &device, &options)?;
/// assert!(reference.divergence(&model)? < ReferenceLogits::POOR_DIVERGENCE);
/// # Ok::<(), ottava::Error>(())
/// ```
#[derive(Debug)]
pub struct ReferenceLogits {
    tokens: Tokens,
    logits: Tensor,
}

impl ReferenceLogits {
    /// From this [divergence](Self::divergence) on, a more exact format is advisable. Perplexity rises by about 16%.
    pub const POOR_DIVERGENCE: f64 = 0.15;

    /// Runs `tokens` through the model in `folder`, as `options` describe it but without their compression. Some tens
    /// of tokens of ordinary text are enough. All ranks must call it.
    ///
    /// It holds one matrix at a time. One of more than 2²² values is held in int8 with groups of 32, which is nearly
    /// exact.
    pub fn compute(folder: impl AsRef<Path>, device: &Device, options: &ModelOptions, tokens: Tokens) -> Result<Self> {
        ensure!(!tokens.ids().is_empty(), Shape, NAME, "there are no tokens; give at least one");
        let model = Model::load(folder, device, &options.streamed())?;
        let logits = logits_of(&model, device, &tokens)?;
        drop(model);
        device.release_cached_memory();
        Ok(Self { tokens, logits })
    }

    /// The mean Kullback-Leibler divergence of `model`'s predictions from these, in nats per token. All ranks must call
    /// it.
    ///
    /// It estimates by how much the loss rises on such text, so perplexity rises by a factor of about its exponential.
    pub fn divergence(&self, model: &Model) -> Result<f64> {
        let device = self.logits.device();
        let logits = logits_of(model, device, &self.tokens)?;
        let (shape, reference_shape) = (logits.shape(), self.logits.shape());
        ensure!(shape == reference_shape, Shape, NAME, "the logits have shape {shape}, and these {reference_shape}");

        let mut total = 0.0;
        for row in 0..shape.rows() {
            let read_row = |logits: &Tensor| logits.leading_rows(row..row + 1)?.to_f32();
            total += divergence_of_row(&read_row(&self.logits)?, &read_row(&logits)?);
        }
        Ok(total / shape.rows() as f64)
    }
}

fn logits_of(model: &Model, device: &Device, tokens: &Tokens) -> Result<Tensor> {
    // An encoder has no logits.
    model.head()?;
    Ok(model.forward(&Context::inference(device, None)?, tokens)?.0)
}

fn divergence_of_row(reference_logits: &[f32], logits: &[f32]) -> f64 {
    let log_sum_exp = |logits: &[f32]| {
        let largest = logits.iter().copied().fold(f32::MIN, f32::max);
        f64::from(largest) + logits.iter().map(|logit| f64::from((logit - largest).exp())).sum::<f64>().ln()
    };
    let reference_normalizer = log_sum_exp(reference_logits);
    let mut expected_difference = 0.0;
    for (&reference_logit, &logit) in reference_logits.iter().zip(logits) {
        let probability = (f64::from(reference_logit) - reference_normalizer).exp();
        expected_difference += probability * f64::from(reference_logit - logit);
    }
    expected_difference - reference_normalizer + log_sum_exp(logits)
}

/// The format in which a streamed matrix of `shape` is held while it is used.
pub(super) fn streamed_format(shape: &Shape) -> Option<Compression> {
    (shape.elements() > MAX_UNCOMPRESSED_VALUES).then(|| Compression::int8().group(32))
}

/// The importance of the columns of the model in `folder`, if `options` ask for a format that can use it.
///
/// The pass is unsharded, in f32 and on the host, so that the codes depend on neither the ranks nor the device.
pub(super) fn measure_importance(folder: &Path, device: &Device, options: &ModelOptions) -> Result<Importance> {
    let is_q4 = options.weight_compression.is_some_and(|format| format.code_type() == CodeType::Q4);
    if !is_q4 || options.is_streamed {
        return Ok(Importance::default());
    }
    let host = device.host()?;
    let model = Model::load(folder, &host, &options.streamed().dtype(DType::F32).parallel(Parallel::default()))?;

    let log = Arc::<ImportanceLog>::default();
    let cx = Context::inference(&host, None)?.measuring_importance(&log);
    let (hidden_states, _) = model.hidden_states(&cx, &calibration_tokens(model.architecture()))?;
    if let Ok(head) = model.head() {
        log.record(std::slice::from_ref(head.weight()), &hidden_states)?;
    }
    host.release_cached_memory();
    Ok(log.take())
}

/// Ids that follow Zipf's law, as a text's do, since tokenizers number the frequent tokens first. The very first are
/// left out, which tend to be bytes and special tokens.
fn calibration_tokens(architecture: &Architecture) -> Tokens {
    const OCTAVES: f64 = 7.0;
    // Its multiples spread evenly, and no two neighbours are close.
    const GOLDEN_RATIO: f64 = 1.618_033_988_749_895;
    let id = |index: usize| {
        let fraction = (index as f64 * GOLDEN_RATIO).fract();
        (architecture.vocabulary_size as f64 * (-OCTAVES * fraction).exp2()) as u32
    };
    let ids: Vec<_> = (1..=CALIBRATION_TOKENS).map(id).collect();
    Tokens::new(ids.chunks(architecture.max_tokens().max(1)))
}
