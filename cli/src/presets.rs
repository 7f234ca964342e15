//! Well-known models by their sizes.

use anyhow::Result;
use clap::ValueEnum;
use ottava::models::{Architecture, Family};
use serde_json::json;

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

impl Preset {
    /// The family, the hidden size, the layers and the heads, and the inner size and key heads if they are set apart.
    fn sizes(self) -> (&'static str, [usize; 3], [Option<usize>; 2]) {
        match self {
            Self::BertBase => ("bert", [768, 12, 12], [Some(3072), None]),
            Self::BertLarge => ("bert", [1024, 24, 16], [Some(4096), None]),
            Self::Gpt2Small => ("gpt2", [768, 12, 12], [None; 2]),
            Self::Gpt2Medium => ("gpt2", [1024, 24, 16], [None; 2]),
            Self::Gpt2Large => ("gpt2", [1280, 36, 20], [None; 2]),
            Self::Gpt2Xl => ("gpt2", [1600, 48, 25], [None; 2]),
            Self::Llama7b => ("llama", [4096, 32, 32], [Some(11008), None]),
            Self::Llama13b => ("llama", [5120, 40, 40], [Some(13824), None]),
            Self::Llama70b => ("llama", [8192, 80, 64], [Some(28672), Some(8)]),
        }
    }

    pub fn architecture(self) -> Result<Architecture> {
        let (family, [hidden, layers, heads], [inner, kv_heads]) = self.sizes();
        let mut architecture = Family::built_in(family)?.read_config(&json!({ "model_type": family }).to_string())?;
        (architecture.hidden_size, architecture.layers, architecture.heads) = (hidden, layers, heads);
        (architecture.intermediate_size, architecture.kv_heads) = (inner, kv_heads);
        if family == "llama" {
            architecture.max_positions = 4096;
        }
        Ok(architecture)
    }
}
