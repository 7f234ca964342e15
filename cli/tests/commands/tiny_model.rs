//! A random Llama for tests that bring their own tokenizer or chat template.

use std::fs;
use std::path::{Path, PathBuf};

use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};

use crate::path_str;

/// Enough for each of the stored tokenizers, and some added tokens.
const VOCABULARY_SIZE: usize = 320;
const HIDDEN_SIZE: usize = 8;

/// The path of a file that `make_prompts.py` reads or writes.
pub fn prompts_file(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/models/prompts").join(name)
}

pub struct TinyModel {
    folder: tempfile::TempDir,
}

impl TinyModel {
    /// A model with the stored tokenizer called `tokenizer`.
    pub fn new(tokenizer: &str) -> Self {
        let model = Self { folder: tempfile::tempdir().unwrap() };
        model.write("tokenizer.json", fs::read(prompts_file(&format!("tokenizers/{tokenizer}.json"))).unwrap());
        model.write_config("llama");

        let mut shapes = vec![("model.embed_tokens.weight".to_owned(), vec![VOCABULARY_SIZE, HIDDEN_SIZE])];
        for norm in ["norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"] {
            shapes.push((format!("model.{norm}.weight"), vec![HIDDEN_SIZE]));
        }
        for linear in ["self_attn.q", "self_attn.k", "self_attn.v", "self_attn.o", "mlp.gate", "mlp.up", "mlp.down"] {
            shapes.push((format!("model.layers.0.{linear}_proj.weight"), vec![HIDDEN_SIZE; 2]));
        }
        let mut rng = fastrand::Rng::with_seed(0);
        let bytes: Vec<u8> = (0..VOCABULARY_SIZE * HIDDEN_SIZE).flat_map(|_| (rng.f32() - 0.5).to_le_bytes()).collect();
        let tensors = shapes.into_iter().map(|(name, shape)| {
            let data = &bytes[..size_of::<f32>() * shape.iter().product::<usize>()];
            (name, TensorView::new(Dtype::F32, shape, data).unwrap())
        });
        model.write("model.safetensors", safetensors::serialize(tensors, None).unwrap());
        model
    }

    pub fn write_config(&self, model_type: &str) {
        let config = json!({
            "model_type": model_type,
            "vocab_size": VOCABULARY_SIZE,
            "hidden_size": HIDDEN_SIZE,
            "intermediate_size": HIDDEN_SIZE,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "num_key_value_heads": 2,
            "max_position_embeddings": 2048,
            "tie_word_embeddings": true,
        });
        self.write("config.json", config.to_string());
    }

    /// Writes a file into the model's folder, and returns its path.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> String {
        let path = self.folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        path_str(&path).to_owned()
    }

    pub fn path(&self) -> &str {
        path_str(self.folder.path())
    }

    /// Its `tokenizer.json`, without anything that the other files add.
    pub fn tokenizer(&self) -> tokenizers::Tokenizer {
        tokenizers::Tokenizer::from_file(self.folder.path().join("tokenizer.json")).unwrap()
    }
}

pub fn token_ids(list: &Value) -> Vec<u32> {
    serde_json::from_value(list.clone()).unwrap()
}
