//! Compares sentences by meaning, with all-MiniLM-L6-v2.
//!
//! ```sh
//! folder=$(cargo run --release -- fetch --model sentence-transformers/all-MiniLM-L6-v2)
//! cargo run --release --example sentence_embeddings -- "$folder" "A cat sleeps." "A kitten naps." "Shares fell."
//! ```

use std::path::Path;

use ottava::models::{Model, ModelOptions, Tokens};
use ottava::prelude::*;
use tokenizers::Tokenizer;

fn main() -> tokenizers::Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [folder, sentences @ ..] = &arguments[..] else {
        return Err("give a model's folder, and then sentences".into());
    };
    let device = Device::auto()?;
    let model = Model::load(folder, &device, &ModelOptions::default())?;
    let mut tokenizer: Tokenizer = std::fs::read_to_string(Path::new(folder).join("tokenizer.json"))?.parse()?;
    tokenizer.with_padding(None).with_truncation(None)?;

    let encodings = tokenizer.encode_batch(sentences.to_vec(), true)?;
    let tokens = Tokens::new(encodings.iter().map(|encoding| encoding.get_ids()));
    let (hidden, _) = model.forward(&Context::inference(&device, None)?, &tokens)?;

    // This model's embedding is the mean of its tokens' hidden states.
    let embed = |rows| ops::mean(&ops::narrow(&hidden, 0, rows)?, 0)?.to_f32();
    let embeddings = tokens.rows().map(embed).collect::<Result<Vec<_>, _>>()?;
    let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f32>();
    // Each row holds the cosine similarities of one sentence to all.
    for (sentence, embedding) in sentences.iter().zip(&embeddings) {
        for other in &embeddings {
            print!("{:8.4}", dot(embedding, other) / (dot(embedding, embedding) * dot(other, other)).sqrt());
        }
        println!("  {sentence}");
    }
    Ok(())
}
