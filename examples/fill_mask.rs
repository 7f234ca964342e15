//! A head of your own on a pretrained encoder: ModernBERT's masked language model, and its perplexity on a text.
//!
//! ```sh
//! folder=$(cargo run --release -- fetch --model answerdotai/ModernBERT-base)
//! cargo run --release --example fill_mask -- "$folder" "Paris is the capital of France, and lies on the Seine."
//! ```

use std::path::Path;

use ottava::models::{Model, ModelOptions, Tokens};
use ottava::prelude::*;
use safetensors::SafeTensors;
use tokenizers::Tokenizer;

/// One token in this many is masked, and then predicted.
const MASK_PERIOD: usize = 7;

struct Head {
    dense: Linear,
    norm: Norm,
    decoder: Linear,
}

ottava::impl_module!(Head { dense, norm, decoder });

impl Head {
    /// A `Model` does not read task heads, so this takes the float32 tensors from `weights` itself.
    fn load(model: &Model, device: &Device, weights: &SafeTensors<'_>) -> tokenizers::Result<Self> {
        let hidden_size = model.architecture().hidden_size;
        let scope = Scope::new(device, 0);
        let token_embedding = model.token_embedding();
        let head = Self {
            dense: Linear::builder(hidden_size, hidden_size).bias(false).build(scope.at("head.dense"))?,
            norm: LayerNorm::builder(hidden_size).norm_bias(false).build(scope.at("head.norm"))?,
            decoder: Linear::builder(hidden_size, model.architecture().vocabulary_size)
                .tied_weight(token_embedding)
                .build(scope.at("decoder"))?,
        };
        for parameter in head.parameters().iter().filter(|&parameter| parameter != token_embedding) {
            let stored = weights.tensor(parameter.path())?;
            parameter.load(&Tensor::from_bytes(device, stored.shape(), DType::F32, stored.data())?)?;
        }
        Ok(head)
    }

    fn forward(&self, tape: &Tape, hidden_states: &Var) -> ottava::Result<Var> {
        let activated = tape.forward(&self.dense, hidden_states)?.activation(Activation::GeluErf)?;
        tape.forward(&self.decoder, tape.forward(&self.norm, activated)?)
    }
}

fn main() -> tokenizers::Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [folder, text] = &arguments[..] else { return Err("give the model's folder, and then a text".into()) };
    let folder = Path::new(folder);
    let device = Device::auto()?;
    let model = Model::load(folder, &device, &ModelOptions::default())?;
    let weights = std::fs::read(folder.join("model.safetensors"))?;
    let head = Head::load(&model, &device, &SafeTensors::deserialize(&weights)?)?;

    let tokenizer: Tokenizer = std::fs::read_to_string(folder.join("tokenizer.json"))?.parse()?;
    let mask = tokenizer.token_to_id("[MASK]").ok_or("the tokenizer has no [MASK]")?;
    let mut ids = tokenizer.encode(text.as_str(), true)?.get_ids().to_vec();
    // The first and the last token only mark the text's ends.
    let rows: Vec<_> = (1..ids.len() as i32 - 1).step_by(MASK_PERIOD).collect();
    let targets: Vec<_> = rows.iter().map(|&row| std::mem::replace(&mut ids[row as usize], mask) as i32).collect();
    let upload = |values: &[i32]| Tensor::from_slice(&device, &[values.len()], values);

    let tape = Tape::new(&Context::inference(&device, None)?);
    let hidden_states = model.hidden_states_on(&tape, &Tokens::new([ids]))?;
    let logits = head.forward(&tape, &hidden_states.gather_rows(&upload(&rows)?)?)?;
    let loss = tape.cross_entropy(&CrossEntropy::new(), &logits, &upload(&targets)?)?.loss.mean(None)?;
    println!("perplexity {:.6} on {} masked tokens", loss.value().to_scalar()?.exp(), rows.len());
    Ok(())
}
