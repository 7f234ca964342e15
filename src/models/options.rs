//! How a model is stored and sharded, as opposed to what it computes.

use super::Family;
use super::custom_blocks::BlockFactory;
use super::names::{HEAD, POSITION_EMBEDDING, ROUTER_SUFFIX, TOKEN_EMBEDDING, TOKEN_TYPE_EMBEDDING};
use crate::comm::Parallel;
use crate::device::Device;
use crate::modules::{LinearCrossEntropy, Recompute, setters};
use crate::parallel::{Pipeline, Sharding};
use crate::tensor::{CodeType, Compression, DType};
use crate::train::Scope;

/// The dtype, weight compression, sharding and recomputation of a [`Model`](super::Model).
#[derive(Clone, Debug)]
#[must_use]
pub struct ModelOptions {
    pub(super) dtype: DType,
    pub(super) weight_compression: Option<Compression>,
    pub(super) parallel: Parallel,
    pub(super) sharding: Sharding,
    pub(super) pipeline: Pipeline,
    pub(super) family: Option<Family>,
    pub(super) is_vocabulary_parallel: bool,
    pub(super) recompute: Recompute,
    pub(super) recompute_by_layer: Option<Vec<Recompute>>,
    pub(super) head_chunk_bytes: usize,
    pub(super) name: Option<String>,
    pub(super) block_factory: Option<BlockFactory>,
    /// Whether a loaded model's matrices stay in their files, and are read uncompressed for each use.
    pub(super) is_streamed: bool,
    seed: u64,
    has_f32_gradients: bool,
}

impl Default for ModelOptions {
    fn default() -> Self {
        Self {
            dtype: DType::F32,
            weight_compression: None,
            parallel: Parallel::default(),
            sharding: Sharding::default(),
            pipeline: Pipeline::default(),
            family: None,
            is_vocabulary_parallel: false,
            recompute: Recompute::Nothing,
            recompute_by_layer: None,
            head_chunk_bytes: LinearCrossEntropy::DEFAULT_CHUNK_BYTES,
            name: None,
            block_factory: None,
            is_streamed: false,
            seed: 0,
            has_f32_gradients: false,
        }
    }
}

impl ModelOptions {
    setters! {
        /// The dtype of parameters and activations, whatever the checkpoint holds. Default: float32.
        dtype: DType => dtype;
        /// Keeps the weights of the linears, the token embedding and the LM head only in this quantised format, and
        /// freezes them. In FP8, FP4 and q4 the last two are [centred](Compression::centered), and nothing else is.
        /// Loading in q4 first runs a few tokens through the stored weights, to learn which columns matter. Default:
        /// not compressed.
        weights: Compression => weight_compression;
        /// The ranks that shard the layers. Their number must divide the query heads, and divide or be a multiple of
        /// the key/value heads. Default: one rank.
        parallel: Parallel => parallel;
        /// How the data-parallel ranks share the state, and whether the weights are offloaded. Adapters stay whole. If
        /// the weights are sharded, all replicas must make every call, an export too. Default: not at all.
        sharding: Sharding => sharding;
        /// The ranks that each hold some of the layers. All must make every call. Such a model learns, gives losses and
        /// outputs, takes adapters and exports, but does not generate. Default: one rank.
        pipeline: Pipeline => pipeline;
        /// Whether the tensor-parallel ranks also shard the token embedding and the LM head. It cannot be combined with
        /// [`Self::weights`]. Default: no.
        vocabulary_parallel: bool => is_vocabulary_parallel;
        /// The family that names the tensors for import, export and LoRA. Default: the built-in family of the config's
        /// `model_type`.
        family: Family => family;
        /// Which activations every layer recomputes in the backward pass. Default: none.
        recompute: Recompute => recompute;
        /// The same with one entry for each layer. It overrides [`Self::recompute`].
        recompute_by_layer: Vec<Recompute> => recompute_by_layer;
        /// The most memory that a rank's logits take in `loss`, `learn` and `learn_with`. See
        /// [`LinearCrossEntropy::chunk_bytes`]. Default: 80 MiB.
        head_chunk_bytes: usize => head_chunk_bytes;
        /// The seed of dropout, and of a new model's weights. Default: 0.
        seed: u64 => seed;
        /// Whether gradients accumulate in f32 whatever the dtype. See [`Scope::with_f32_gradients`]. Default: no.
        f32_gradients: bool => has_f32_gradients;
    }

    /// The name by which others can load the model, such as its name on the hub. A saved adapter gives it as its base
    /// model. Default: the folder that the model is loaded from.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    pub(super) fn scope(&self, device: &Device) -> Scope {
        let scope = Scope::new(device, self.seed).with_dtype(self.dtype).with_f32_gradients(self.has_f32_gradients);
        scope.with_streamed_matrices(self.is_streamed)
    }

    pub(super) fn streamed(&self) -> Self {
        Self { is_streamed: true, sharding: Sharding::default(), pipeline: Pipeline::default(), ..self.clone() }
    }
}

/// The format for the weight matrix of the module at `module_path`, given what [`ModelOptions::weights`] asked for.
pub(super) fn compression_for_module(requested: Option<Compression>, module_path: &str) -> Option<Compression> {
    let requested = requested?;
    if matches!(module_path, POSITION_EMBEDDING | TOKEN_TYPE_EMBEDDING) || module_path.ends_with(ROUTER_SUFFIX) {
        return None;
    }
    // The levels of FP8, FP4 and q4 are densest around zero, so subtracting the mean row helps them.
    let gains_from_center = matches!(requested.code_type(), CodeType::E4M3 | CodeType::E2M1 | CodeType::Q4);
    let should_center = matches!(module_path, TOKEN_EMBEDDING | HEAD) && gains_from_center;
    Some(requested.centered(should_center))
}
