//! `DotProductAttention`, `MultiheadAttention`, which adds the projections around it, and the KV cache.

mod cache;
mod context_parallel;
mod dot_product;
mod inputs;
mod kernel_inputs;
mod multihead;
mod multihead_builder;
mod qk_norm;
mod qk_transform;
mod qkv_layout;
mod qkv_route;
mod ring;
mod settings;

pub use cache::{CacheUsage, KvCache};
pub use dot_product::{AttentionGradients, DotProductAttention, DotProductAttentionBuilder, DotProductAttentionSaved};
pub use inputs::AttentionInputs;
pub use multihead::{MultiheadAttention, MultiheadAttentionSaved};
pub use multihead_builder::MultiheadAttentionBuilder;
pub(super) use multihead_builder::multihead_setters;
pub use qk_norm::QkNorm;
pub(super) use settings::attention_setters;
pub use settings::{MaskType, Softmax, Window};
