"""Fine-tunes a causal language model from transformers on a text file, in FP8 or in float32.

    torchrun --standalone --nproc-per-node=2 fine_tune.py distilbert/distilgpt2 book.txt --framework fsdp2

Each rank uses a GPU if there are any, and otherwise the CPU. The last tenth of the text is held out.
With `--precision float32` the model stays unconverted, as a baseline.
"""

import argparse
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import ottava.pytorch as te
import torch
import torch.distributed as dist
from ottava.recipe import DelayedScaling
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer


class Training(NamedTuple):
    """A model that is ready for several ranks, with the calls that train it."""

    model: torch.nn.Module
    optimizer: torch.optim.Optimizer
    loss: Callable[[torch.Tensor], torch.Tensor]
    backward: Callable[[torch.Tensor], None]


def with_accelerate(model: Any, fp8: bool, learning_rate: float, device: torch.device) -> Training:
    """accelerate enters the FP8 region itself, and runs the rest of the model in bfloat16."""
    from accelerate import Accelerator
    from accelerate.utils import TERecipeKwargs

    te.install_as_transformer_engine()
    accelerator = Accelerator(
        cpu=device.type == "cpu",
        mixed_precision="fp8" if fp8 else "no",
        kwargs_handlers=[TERecipeKwargs(amax_history_len=16, amax_compute_algo="max")] if fp8 else [],
    )
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=learning_rate))
    return Training(model, optimizer, lambda tokens: model(tokens, labels=tokens).loss, accelerator.backward)


def with_fsdp2(model: Any, fp8: bool, learning_rate: float, device: torch.device) -> Training:
    """Shards each transformer block, and then what remains."""
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for module in model.modules():
        if type(module).__name__ in model._no_split_modules:
            fully_shard(module, mesh=mesh)
    fully_shard(model, mesh=mesh)
    recipe = DelayedScaling(amax_history_len=16, amax_compute_algo="max")

    def loss(tokens: torch.Tensor) -> Any:
        # Evaluation runs outside FP8, as it does under accelerate.
        with te.autocast(enabled=fp8 and model.training, recipe=recipe):
            return model(tokens, labels=tokens).loss

    return Training(model, torch.optim.AdamW(model.parameters(), lr=learning_rate), loss, torch.Tensor.backward)


def report(label: str, loss: torch.Tensor) -> None:
    """Prints the mean of the ranks' losses."""
    total = loss.detach().clone()
    dist.all_reduce(total)
    if dist.get_rank() == 0:
        print(f"{label} loss {total.item() / dist.get_world_size():.4f}", flush=True)


def fine_tune(options: argparse.Namespace, device: torch.device) -> torch.nn.Module:
    """Trains on random rows of the text, and returns the trained model."""
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokens = torch.tensor(tokenizer(options.text.read_text(encoding="utf-8"), verbose=False).input_ids, device=device)
    if len(tokens) < 10 * options.length:
        raise SystemExit(f"{options.text} has {len(tokens)} tokens, and needs at least {10 * options.length}")
    rows = tokens.unfold(0, options.length, options.length)
    train, held_out = rows.tensor_split([len(rows) - len(rows) // 10])

    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32, use_cache=False)
    fp8 = options.precision == "fp8"
    if fp8:
        te.convert(model, skip=options.skip)
    prepare = with_accelerate if options.framework == "accelerate" else with_fsdp2
    training = prepare(model, fp8, options.learning_rate, device)

    def evaluate(label: str) -> None:
        training.model.eval()
        with torch.no_grad():
            total = torch.stack([training.loss(batch) * len(batch) for batch in held_out.split(options.batch)]).sum()
        report(label, total / len(held_out))
        training.model.train()

    evaluate("initial held-out")
    torch.manual_seed(dist.get_rank())
    batches = torch.randint(len(train), (options.steps, options.batch))
    for step, batch in enumerate(batches, start=1):
        loss = training.loss(train[batch])
        training.backward(loss)
        training.optimizer.step()
        training.optimizer.zero_grad()
        report(f"step {step}", loss)
    evaluate("final held-out")
    return training.model


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("text", type=Path)
    parser.add_argument("--framework", choices=["accelerate", "fsdp2"], default="accelerate")
    parser.add_argument("--precision", choices=["fp8", "float32"], default="fp8")
    parser.add_argument("--skip", nargs="*", default=[], help="modules to keep out of FP8, such as lm_head")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch", type=int, default=2, help="rows per rank and step")
    parser.add_argument("--length", type=int, default=64, help="tokens per row")
    parser.add_argument("--learning-rate", type=float, default=5e-5)
    return parser


def main() -> None:
    options = parser().parse_args()
    if "LOCAL_RANK" not in os.environ:
        raise SystemExit("start this script with torchrun; --help shows how")
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    fine_tune(options, device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
