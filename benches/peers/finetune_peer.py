"""One timed fine-tuning with `transformers` and PEFT, which finetune.py runs as a process of its own."""

from __future__ import annotations

import argparse
import json
import sys
import time
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

sys.path.append(str(Path(__file__).resolve().parents[2] / "tests" / "models"))
from finetune_reference import IGNORED_LABEL, Example, in_batches, padded, read_examples

SETUPS = ("padded", "packed", "compiled")


def packed_attention(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: None, **options: Any
) -> tuple[torch.Tensor, None]:
    """SDPA on each example by itself. A CPU has no kernel for packed ones, and a mask would compute all the pairs."""
    lengths = options["example_lengths"].tolist()
    outputs = [
        torch.nn.functional.scaled_dot_product_attention(
            q, k, v, is_causal=True, scale=options["scaling"], enable_gqa=True
        ).transpose(1, 2)
        for q, k, v in zip(*(tensor.split(lengths, dim=2) for tensor in (query, key, value)), strict=True)
    ]
    return torch.cat(outputs, dim=1), None


def packed_loss(model: Any, examples: list[Example]) -> Any:
    """Without padding, and with logits only for the tokens that count."""
    targets = torch.tensor([label for example in examples for label in [*example.labels[1:], IGNORED_LABEL]])
    counted = (targets != IGNORED_LABEL).nonzero()[:, 0]
    logits = model(
        input_ids=torch.tensor([[token for example in examples for token in example.ids]]),
        position_ids=torch.tensor([[position for example in examples for position in range(len(example.ids))]]),
        example_lengths=torch.tensor([len(example.ids) for example in examples]),
        logits_to_keep=counted,
        use_cache=False,
    ).logits
    return torch.nn.functional.cross_entropy(logits[0].float(), targets[counted])


def load_model(arguments: argparse.Namespace) -> Any:
    # The compiler would specialise it for the lengths of each batch.
    transformers.AttentionInterface.register("packed", torch.compiler.disable(packed_attention))
    model = transformers.AutoModelForCausalLM.from_pretrained(
        arguments.model,
        dtype=getattr(torch, arguments.precision),
        attn_implementation="sdpa" if arguments.setup == "padded" else "packed",
    )
    layers = model.model.layers
    if arguments.lora_rank:
        config = peft.LoraConfig(r=arguments.lora_rank, lora_alpha=arguments.lora_rank, target_modules="all-linear")
        model = peft.get_peft_model(model, config, autocast_adapter_dtype=False)
    if arguments.setup == "compiled":
        # The first layer's input needs no gradient, and each kind of linear is a variant of its own.
        torch._dynamo.config.recompile_limit = 64
        for layer in layers:
            layer.compile()
    return model.train()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("setup", choices=SETUPS)
    for flag in ("--model", "--data", "--precision"):
        parser.add_argument(flag, required=True)
    for flag in ("--steps", "--batch-size", "--seq-len", "--lora-rank"):
        parser.add_argument(flag, type=int)
    parser.add_argument("--learning-rate", type=float)
    arguments = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    examples = read_examples(tokenizer, Path(arguments.data), arguments.seq_len)
    batches = in_batches(examples, arguments.batch_size)[: arguments.steps]
    model = load_model(arguments)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=arguments.learning_rate, weight_decay=0, fused=True)

    losses = []
    step_seconds = []
    for batch in batches:
        start = time.perf_counter()
        is_padded = arguments.setup == "padded"
        loss = model(**padded(batch), use_cache=False).loss if is_padded else packed_loss(model, batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        step_seconds.append(time.perf_counter() - start)
    print(json.dumps({"losses": losses, "step_seconds": step_seconds}))


if __name__ == "__main__":
    main()
