//! Fine-tunes distilgpt2 on a UTF-8 text in FP8, and writes a folder that `transformers` loads.
//!
//! ```sh
//! folder=$(cargo run --release -- fetch --model distilbert/distilgpt2)
//! cargo run --release --example fine_tune -- "$folder" README.md tuned
//! ```

use std::path::Path;

use ottava::models::{Model, ModelOptions, Tokens};
use ottava::prelude::*;
use tokenizers::Tokenizer;

const STEPS: usize = 20;
const SEQUENCE_LENGTH: usize = 128;
const BATCH_SIZE: usize = 2;

fn main() -> tokenizers::Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [folder, text_path, output_folder] = &arguments[..] else {
        return Err("give a model's folder, a text and a new folder".into());
    };
    let device = Device::auto()?;
    let model = Model::load(folder, &device, &ModelOptions::default())?;
    let tokenizer: Tokenizer = std::fs::read_to_string(Path::new(folder).join("tokenizer.json"))?.parse()?;
    let encoding = tokenizer.encode(std::fs::read_to_string(text_path)?, false)?;
    let mut sequences = encoding.get_ids().chunks(SEQUENCE_LENGTH).cycle();

    let sample = Tokens::new(sequences.clone().take(BATCH_SIZE));
    let sample_loss = || model.loss(&Context::inference(&device, None)?, &sample).map(|loss| loss.mean());
    println!("loss before: {:.3}", sample_loss()?);

    let autocast = Autocast::new(&device, Recipe::delayed(Format::Hybrid))?;
    let mut optimizer = AdamW::new([ParameterGroup::new(&model)])?.clipping(1.0)?;
    for step in 1..=STEPS {
        let batch = Tokens::new(sequences.by_ref().take(BATCH_SIZE));
        let loss = autocast.step(&model, |cx| model.learn(cx, &batch))?;
        optimizer.step(1e-4)?;
        println!("step {step}: {:.3}", loss.mean());
    }
    println!("loss after: {:.3}", sample_loss()?);
    Ok(model.export(output_folder)?)
}
