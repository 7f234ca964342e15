//! Shows what a model would learn from a file: each example's tokens, and which of them the loss counts.
//!
//! ```sh
//! folder=$(cargo run --release -- fetch --model HuggingFaceTB/SmolLM2-135M-Instruct)
//! cargo run --release --example inspect_data -- "$folder" data.jsonl 1024 | head -3
//! ```

use std::io::Write;

use ottava::models::Examples;
use ottava::text::{Dataset, Tokenizer};
use serde_json::json;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [folder, path, sequence_length] = &arguments[..] else {
        return Err("give a model's folder, a file of data, and a sequence length".into());
    };
    let tokenizer = Tokenizer::load(folder)?;
    let data = Dataset::open(path, &tokenizer, sequence_length.parse()?)?;
    eprintln!("{} examples, {:?}", data.count(), data.summary());

    for index in 0..data.count() {
        let example = data.example(index)?;
        let tokens = example.ids().iter().zip(example.loss_mask());
        let counted: Vec<_> = tokens.filter(|&(_, &counts)| counts).map(|(&id, _)| id).collect();
        let line =
            json!({ "learnt": tokenizer.decode(&counted)?, "ids": example.ids(), "loss_mask": example.loss_mask() });
        // A reader such as `head` may have seen enough.
        if writeln!(std::io::stdout(), "{line}").is_err() {
            break;
        }
    }
    Ok(())
}
