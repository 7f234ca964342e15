//! The sizes of well-known models, for `bench model` and `plan`.

use anyhow::Result;
use clap::ValueEnum;
use ottava::models::{Architecture, Family};
use serde_json::json;

const LLAMA2_MAX_POSITIONS: usize = 4096;

#[derive(Clone, Copy, ValueEnum)]
pub enum Preset {
    BertBase,
    BertLarge,
    Gpt2Small,
    Gpt2Medium,
    Gpt2Large,
    Gpt2Xl,
    #[value(name = "llama2-7b")]
    Llama7b,
    #[value(name = "llama2-13b")]
    Llama13b,
    #[value(name = "llama2-70b")]
    Llama70b,
}

struct ModelSizes {
    hidden: usize,
    layers: usize,
    heads: usize,
    /// The MLP's inner width. `None` leaves it to follow from `hidden`.
    ffn: Option<usize>,
    /// `None` means as many as `heads`.
    kv_heads: Option<usize>,
}

impl Preset {
    fn model_type(self) -> &'static str {
        match self {
            Self::BertBase | Self::BertLarge => "bert",
            Self::Gpt2Small | Self::Gpt2Medium | Self::Gpt2Large | Self::Gpt2Xl => "gpt2",
            Self::Llama7b | Self::Llama13b | Self::Llama70b => "llama",
        }
    }

    fn sizes(self) -> ModelSizes {
        match self {
            Self::BertBase => ModelSizes { hidden: 768, layers: 12, heads: 12, ffn: Some(3072), kv_heads: None },
            Self::BertLarge => ModelSizes { hidden: 1024, layers: 24, heads: 16, ffn: Some(4096), kv_heads: None },
            Self::Gpt2Small => ModelSizes { hidden: 768, layers: 12, heads: 12, ffn: None, kv_heads: None },
            Self::Gpt2Medium => ModelSizes { hidden: 1024, layers: 24, heads: 16, ffn: None, kv_heads: None },
            Self::Gpt2Large => ModelSizes { hidden: 1280, layers: 36, heads: 20, ffn: None, kv_heads: None },
            Self::Gpt2Xl => ModelSizes { hidden: 1600, layers: 48, heads: 25, ffn: None, kv_heads: None },
            Self::Llama7b => ModelSizes { hidden: 4096, layers: 32, heads: 32, ffn: Some(11008), kv_heads: None },
            Self::Llama13b => ModelSizes { hidden: 5120, layers: 40, heads: 40, ffn: Some(13824), kv_heads: None },
            Self::Llama70b => ModelSizes { hidden: 8192, layers: 80, heads: 64, ffn: Some(28672), kv_heads: Some(8) },
        }
    }

    /// The default architecture of the preset's family, with the preset's sizes.
    pub fn architecture(self) -> Result<Architecture> {
        let model_type = self.model_type();
        let default_config = json!({ "model_type": model_type }).to_string();
        let mut architecture = Family::built_in(model_type)?.read_config(&default_config)?;

        let sizes = self.sizes();
        architecture.hidden_size = sizes.hidden;
        architecture.layers = sizes.layers;
        architecture.heads = sizes.heads;
        architecture.intermediate_size = sizes.ffn;
        architecture.kv_heads = sizes.kv_heads;
        if model_type == "llama" {
            architecture.max_positions = LLAMA2_MAX_POSITIONS;
        }
        Ok(architecture)
    }
}
