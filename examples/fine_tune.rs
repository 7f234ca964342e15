//! Teaches a model the chats of a JSONL file, with LoRA and in FP8, and writes an adapter that PEFT loads.
//!
//! ```sh
//! folder=$(cargo run --release -- fetch --model HuggingFaceTB/SmolLM2-135M-Instruct)
//! cargo run --release --features text --example fine_tune -- "$folder" chats.jsonl adapter
//! ```

use ottava::models::{Batches, Model, ModelOptions, Trainer, TrainerOptions};
use ottava::optim::Schedule;
use ottava::prelude::*;
use ottava::text::{Dataset, Tokenizer};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [folder, chats, out] = &arguments[..] else {
        return Err("give a model's folder, a JSONL file and a new folder".into());
    };
    let mut model = Model::load(folder, &Device::auto()?, &ModelOptions::default())?;
    model.add_lora(Lora::builder(16), &["all-linear"], 0)?;
    let data = Dataset::open(chats, &Tokenizer::load(folder)?, 1024)?;
    let batches = Batches::new(&data, 8)?.shuffle(0).packing(1024);

    let options = TrainerOptions::new(batches.per_epoch(), Schedule::cosine(2e-4));
    let mut trainer = Trainer::new(&model, options.recipe(Recipe::delayed(Format::Hybrid)))?;
    trainer.fit(&batches, |update| println!("step {}: loss {:.3}", update.step, update.loss))?;
    Ok(model.save_lora(out)?)
}
