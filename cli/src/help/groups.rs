//! The heading that each flag is listed under. A flag has one spelling, and so one place, in all commands.

use clap::Command;

struct Group {
    heading: &'static str,
    /// Without their leading `--`, and in the order of the help.
    flags: &'static str,
}

const GROUPS: [Group; 16] = [
    Group { heading: "Model", flags: "model revision family lora" },
    Group {
        heading: "Input",
        flags: "data eval-data eval-every text bos prompt prompts chat system packing no-shuffle",
    },
    Group { heading: "Output", flags: "out plot compare health timings json" },
    Group {
        heading: "What to run",
        flags: "model-action kernels collective computation-kernel activation-kernel epilogue only no-kernels",
    },
    Group { heading: "Planning", flags: "card memory headroom gpu node-size network bench" },
    Group {
        heading: "Sizes",
        flags: "seq-len batch-size micro-batch-size num-layers hidden-size intermediate-size num-attention-heads \
                num-key-value-heads head-size input-size rows num-classes sample-count shapes minbytes maxbytes \
                stepfactor kv-cache-memory",
    },
    Group {
        heading: "Steps",
        flags: "steps epochs warmup-steps eval-every duration run-count log-n-steps device-clock learning-rate \
                schedule weight-decay clip dropout label-smoothing z-loss recompute recompute-by-layer",
    },
    Group { heading: "LoRA", flags: "lora-rank lora-alpha lora-dropout lora-targets" },
    Group { heading: "Sampling", flags: "max-new-tokens ignore-eos temperature top-k top-p" },
    Group {
        heading: "Precision",
        flags: "precision dtype weights quantize group-size no-weight-check recipe margin fp8-attention \
                no-hadamard-transform no-stochastic-rounding keep-out-of-fp8 calibrate kv-cache batch-invariant \
                float-decoding",
    },
    Group { heading: "Checks", flags: "correctness eps threshold" },
    Group { heading: "Checkpoints", flags: "save save-every resume start-from max-file-size" },
    Group { heading: "Memory", flags: "shard shard-within offload offload-memory moments" },
    Group {
        heading: "Ranks",
        flags: "ranks sequence-parallel overlap context-parallel context-exchange pipeline pipeline-schedule \
                interleave pipeline-layers data-parallel optimizer onebit-warmup-steps comm timeout",
    },
    Group { heading: "GPU only", flags: "graph fast-accumulation gemm tune attention-products" },
    Group { heading: "General", flags: "device threads seed help version" },
];

/// Puts the flags of `command` under their headings. One that has no group keeps its own heading, and comes first.
pub fn arrange(mut command: Command) -> Command {
    for Group { heading, flags } in GROUPS {
        for (order, name) in flags.split(' ').enumerate() {
            let Some(flag) = command.get_arguments().find(|flag| flag.get_long() == Some(name)) else { continue };
            let id = flag.get_id().clone();
            // This also moves the flag to the end, and clap lists headings in the order of their first flags.
            command = command.mut_arg(id, |flag| flag.help_heading(heading).display_order(order));
        }
    }
    command
}
