//! The examples that `--help` ends with.

use super::heading;

pub struct Example {
    /// The subcommand, as in `bench gemm`.
    pub command: &'static str,
    pub purpose: &'static str,
    /// What follows the subcommand, as a shell would read it.
    pub arguments: &'static str,
}

/// A command's first example is its simplest, which the help of the command above it shows too.
pub const EXAMPLES: &[Example] = &[
    Example {
        command: "finetune",
        purpose: "Teach a chat model your own chats, with LoRA",
        arguments: "--model HuggingFaceTB/SmolLM2-135M-Instruct --data chats.jsonl --lora-rank 16 --out adapter",
    },
    Example {
        command: "finetune",
        purpose: "Train all weights in FP8, and draw the losses. The same line resumes the run if it is stopped",
        arguments: "--model distilbert/distilgpt2 --data book.txt --eval-data other.txt --out tuned --packing \
                    --precision fp8_hybrid --schedule cosine --plot loss.svg --save run --resume run",
    },
    Example {
        command: "train",
        purpose: "Learn a text in FP8, draw the losses, and write a model for `generate`",
        arguments: "--text book.txt --steps 300 --plot loss.svg --out model",
    },
    Example {
        command: "train",
        purpose: "Keep the first layer out of FP8, and see how the others fare",
        arguments: "--precision fp8_e4m3 --keep-out-of-fp8 layers.0 --health",
    },
    Example {
        command: "train",
        purpose: "Train on two ranks. The same line resumes the run if it is stopped",
        arguments: "--ranks 2 --save run --resume run --save-every 50",
    },
    Example {
        command: "eval",
        purpose: "Measure a model's perplexity on a text",
        arguments: "--model distilbert/distilgpt2 --text book.txt",
    },
    Example {
        command: "eval",
        purpose: "The same in FP8, with advice on the recipe",
        arguments: "--model distilbert/distilgpt2 --text book.txt --precision fp8_e4m3 --health",
    },
    Example {
        command: "generate",
        purpose: "Ask a chat model",
        arguments: "--model HuggingFaceTB/SmolLM2-135M-Instruct --chat --prompt 'What is FP8?'",
    },
    Example {
        command: "generate",
        purpose: "Sample a story, with the weights compressed to 8 bits",
        arguments: "--model distilbert/distilgpt2 --prompt 'Once upon a time' --weights fp8 --temperature 0.8",
    },
    Example {
        command: "generate",
        purpose: "Answer a file of prompts together, with one JSON string on each line",
        arguments: "--model HuggingFaceTB/SmolLM2-135M-Instruct --chat --prompts prompts.jsonl --json",
    },
    Example {
        command: "fetch",
        purpose: "Download a model for later",
        arguments: "--model HuggingFaceTB/SmolLM2-135M-Instruct",
    },
    Example {
        command: "export",
        purpose: "Write an FP8 checkpoint in the compressed-tensors format",
        arguments: "--model HuggingFaceTB/SmolLM2-135M-Instruct --out smol-fp8 --quantize fp8 --dtype bfloat16",
    },
    Example {
        command: "export",
        purpose: "Merge an adapter into its base model",
        arguments: "--model HuggingFaceTB/SmolLM2-135M-Instruct --lora adapter --out merged",
    },
    Example { command: "checkpoint inspect", purpose: "Verify the checkpoint in the folder run", arguments: "run" },
    Example {
        command: "checkpoint reshard",
        purpose: "Copy a checkpoint into smaller files",
        arguments: "run --out smaller --max-file-size 100MB",
    },
    Example {
        command: "replay",
        purpose: "Run the repository's parity cases on up to four ranks",
        arguments: "tests/parity/cases --ranks 4",
    },
    Example {
        command: "bench layer",
        purpose: "Compare a layer's step in two precisions",
        arguments: "--precision bfloat16 fp8_hybrid --seq-len 256",
    },
    Example {
        command: "bench model",
        purpose: "Time the inference of a two-layer BERT",
        arguments: "--model bert-base --num-layers 2 --model-action inference",
    },
    Example {
        command: "bench gemm",
        purpose: "Time and check GEMMs whose m doubles from 256 to 1024",
        arguments: "--shapes 256:1024,1024,1024 --precision float32 fp8_e4m3 --correctness",
    },
    Example {
        command: "bench kernels",
        purpose: "Time two kernels on a 4096 x 1024 tensor",
        arguments: "--kernels cast rms_norm --rows 4096 --hidden-size 1024",
    },
    Example {
        command: "bench collectives",
        purpose: "Time two collectives between two ranks",
        arguments: "--ranks 2 --collective all-reduce all-gather --maxbytes 4M",
    },
    Example {
        command: "bench dist-inference",
        purpose: "Time four layers of a GEMM and an all-reduce on two ranks",
        arguments: "--ranks 2 --num-layers 4",
    },
    Example {
        command: "bench compare",
        purpose: "List what has become more than 10% slower",
        arguments: "before.json after.json --threshold 0.1",
    },
    Example {
        command: "plan",
        purpose: "Find the layouts in which Llama 3 70B trains on 64 H100s, and the command for the best",
        arguments: "--model llama3-70b --card h100 --ranks 64 --seq-len 8192 --batch-size 128",
    },
    Example {
        command: "check",
        purpose: "Check the first GPU's GEMM and attention kernels",
        arguments: "--device cuda:0 --only gemm attention",
    },
    Example { command: "report", purpose: "See what this machine can run", arguments: "" },
];

impl Example {
    pub fn command_line(&self) -> String {
        format!("ottava {} {}", self.command, self.arguments).trim_end().to_owned()
    }
}

/// The examples of the command at `path`, or else the first of each of its subcommands.
pub fn section(path: &str) -> String {
    let parent: Vec<_> = path.split_whitespace().collect();
    let mut shown_subcommands = Vec::new();
    let mut lines = vec![heading("Examples:")];
    for example in EXAMPLES {
        let words: Vec<_> = example.command.split(' ').collect();
        let Some(words_below) = words.strip_prefix(&parent[..]) else { continue };
        if let Some(&subcommand) = words_below.first() {
            if shown_subcommands.contains(&subcommand) {
                continue;
            }
            shown_subcommands.push(subcommand);
        }
        lines.push(format!("  # {}\n  {}", example.purpose, example.command_line()));
    }
    lines.join("\n")
}
