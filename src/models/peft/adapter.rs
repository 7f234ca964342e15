//! The modules of a model that can take an adapter, and an adapter on one of them.

use super::NAME;
use super::patterns::ends_with_parts;
use crate::error::{Result, ensure};
use crate::models::embedding_lora::EmbeddingLora;
use crate::models::embeddings::Embeddings;
use crate::models::names::{HEAD, ROUTER_SUFFIX};
use crate::modules::{Embedding, Linear, Lora, LoraBuilder};
use crate::train::{Parameter, Scope};

/// What PEFT appends to the name of a linear for its matrices A and B.
pub(super) const LINEAR_MATRICES: [&str; 2] = ["lora_A.weight", "lora_B.weight"];
/// The same for an embedding.
pub(super) const TABLE_MATRICES: [&str; 2] = ["lora_embedding_A", "lora_embedding_B"];

/// A Hugging Face module that can take an adapter.
pub(super) struct Target {
    /// Its name without the family's prefix, by which its tensors are looked up.
    pub canonical_name: String,
    /// Its name with that prefix, as `transformers` and PEFT know it.
    pub full_name: String,
    pub site: Site,
}

/// What a [`Target`] is in ottava.
pub(super) enum Site {
    /// A linear, or one segment of it.
    Linear {
        linear: Linear,
        segment: Option<String>,
    },
    Table {
        path: &'static str,
        embedding: Embedding,
    },
}

#[derive(Debug)]
pub(super) struct Adapter {
    /// The [full name](Target::full_name) of the module that it adapts.
    pub module: String,
    pub attachment: Attachment,
}

#[derive(Debug)]
pub(super) enum Attachment {
    Linear { linear: Linear, segment: Option<String>, lora: Box<Lora> },
    Table { path: &'static str, lora: EmbeddingLora },
}

/// One of an adapter's two matrices.
pub(super) struct Matrix {
    /// What PEFT appends to the module's name for it.
    pub name: &'static str,
    pub parameter: Parameter,
    /// Whether PEFT stores the parameter's transpose.
    pub is_transposed: bool,
}

impl Target {
    /// Whether `pattern`, one of the targets given to `Model::add_lora`, selects this module.
    pub fn is_selected_by(&self, pattern: &str) -> bool {
        let is_in_all_linear =
            matches!(&self.site, Site::Linear { linear, .. } if linear.path() != HEAD) && !self.is_router();
        ends_with_parts(&self.full_name, pattern) || (pattern == "all-linear" && is_in_all_linear)
    }

    pub fn is_router(&self) -> bool {
        matches!(&self.site, Site::Linear { linear, .. } if linear.path().ends_with(ROUTER_SUFFIX))
    }

    pub fn matrix_names(&self) -> [&'static str; 2] {
        match self.site {
            Site::Linear { .. } => LINEAR_MATRICES,
            Site::Table { .. } => TABLE_MATRICES,
        }
    }

    /// The shapes in which PEFT stores the matrices A and B of this `rank`.
    pub fn stored_shapes(&self, rank: usize) -> Result<[[usize; 2]; 2]> {
        Ok(match &self.site {
            Site::Linear { linear, segment } => {
                let site = linear.adapter_site(segment.as_deref())?;
                [[rank, site.in_features], [site.out_features, rank]]
            }
            Site::Table { embedding, .. } => {
                let shape = embedding.weight().global_shape();
                [[rank, shape[0]], [shape[1], rank]]
            }
        })
    }

    /// Creates an adapter for this module, without attaching it.
    pub fn build(self, settings: LoraBuilder, scope: &Scope) -> Result<Adapter> {
        let attachment = match self.site {
            Site::Linear { linear, segment } => {
                let lora = Box::new(settings.build(&linear, segment.as_deref(), scope)?);
                Attachment::Linear { linear, segment, lora }
            }
            Site::Table { path, embedding } => {
                Attachment::Table { path, lora: EmbeddingLora::new(settings, &embedding, &scope.at(path))? }
            }
        };
        Ok(Adapter { module: self.full_name, attachment })
    }
}

impl Adapter {
    /// The path in ottava of the module that it adapts.
    pub fn path(&self) -> &str {
        match &self.attachment {
            Attachment::Linear { linear, .. } => linear.path(),
            Attachment::Table { path, .. } => path,
        }
    }

    pub fn settings(&self) -> LoraBuilder {
        match &self.attachment {
            Attachment::Linear { lora, .. } => lora.settings(),
            Attachment::Table { lora, .. } => lora.settings,
        }
    }

    /// A and B.
    pub fn matrices(&self) -> [Matrix; 2] {
        let matrix = |name, parameter: &Parameter| Matrix { name, parameter: parameter.clone(), is_transposed: false };
        match &self.attachment {
            Attachment::Linear { lora, .. } => {
                [matrix(LINEAR_MATRICES[0], lora.a()), matrix(LINEAR_MATRICES[1], lora.b())]
            }
            Attachment::Table { lora, .. } => [
                Matrix { is_transposed: true, ..matrix(TABLE_MATRICES[0], lora.a()) },
                matrix(TABLE_MATRICES[1], &lora.b),
            ],
        }
    }

    pub fn attach(&self, embeddings: &mut Embeddings) -> Result<()> {
        match &self.attachment {
            Attachment::Linear { linear, segment, lora } => linear.attach(segment.as_deref(), Lora::clone(lora)),
            Attachment::Table { path, lora } => {
                let table = embeddings.table_mut(path);
                ensure!(table.lora.is_none(), State, NAME, "{} already has an adapter; merge that first", self.module);
                table.lora = Some(lora.clone());
                Ok(())
            }
        }
    }

    pub fn detach(&self, embeddings: &mut Embeddings) {
        match &self.attachment {
            Attachment::Linear { linear, segment, .. } => drop(linear.detach(segment.as_deref())),
            Attachment::Table { path, .. } => embeddings.table_mut(path).lora = None,
        }
    }
}
