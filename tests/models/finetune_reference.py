"""What `ottava finetune` must compute, written with `transformers` and PyTorch's AdamW."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

IGNORED_LABEL = -100


@dataclass(frozen=True)
class Example:
    ids: list[int]
    labels: list[int]


@dataclass(frozen=True)
class Settings:
    """Each field is the flag of that name."""

    steps: int
    batch_size: int
    seq_len: int
    learning_rate: float
    schedule: str = "constant"
    warmup_steps: int = 0
    weight_decay: float = 0.0
    clip: float = 1.0
    label_smoothing: float = 0.0
    z_loss: float = 0.0

    def flags(self) -> list[str]:
        return ["--no-shuffle", *(f"--{name.replace('_', '-')}={value}" for name, value in asdict(self).items())]


def encode_chat(tokenizer: Any, messages: list[dict[str, str]]) -> Example:
    def ids_of(turns: list[dict[str, str]], awaits_answer: bool = False) -> list[int]:
        return list(tokenizer.apply_chat_template(turns, add_generation_prompt=awaits_answer, return_dict=False))

    ids = ids_of(messages)
    labels = [IGNORED_LABEL] * len(ids)
    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            answer = slice(len(ids_of(messages[:index], awaits_answer=True)), len(ids_of(messages[: index + 1])))
            labels[answer] = ids[answer]
    return Example(ids, labels)


def encode(tokenizer: Any, line: dict[str, Any]) -> Example:
    if "messages" in line:
        return encode_chat(tokenizer, line["messages"])
    if "text" in line:
        ids = [*tokenizer(line["text"]).input_ids, tokenizer.eos_token_id]
        return Example(ids, ids)
    ids = [*tokenizer(line["prompt"] + line["completion"]).input_ids, tokenizer.eos_token_id]
    prompt_length = len(tokenizer(line["prompt"]).input_ids)
    return Example(ids, [IGNORED_LABEL] * prompt_length + ids[prompt_length:])


def read_examples(tokenizer: Any, path: Path, seq_len: int) -> list[Example]:
    examples = (encode(tokenizer, json.loads(line)) for line in path.read_text().splitlines())
    return [Example(example.ids[:seq_len], example.labels[:seq_len]) for example in examples]


def in_batches(examples: list[Example], batch_size: int) -> list[list[Example]]:
    return [examples[first : first + batch_size] for first in range(0, len(examples), batch_size)]


def padded(examples: list[Example]) -> dict[str, torch.Tensor]:
    def pad(rows: list[list[int]], value: int) -> torch.Tensor:
        return pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=value)

    return {
        "input_ids": pad([example.ids for example in examples], 0),
        "attention_mask": pad([[1] * len(example.ids) for example in examples], 0),
        "labels": pad([example.labels for example in examples], IGNORED_LABEL),
    }


def training_loss(model: Any, examples: list[Example], settings: Settings) -> Any:
    # An example with nothing to predict would change only the load-balancing loss of experts.
    batch = padded([example for example in examples if set(example.labels[1:]) - {IGNORED_LABEL}])
    output = model(**batch, use_cache=False)
    if not (settings.label_smoothing or settings.z_loss):
        return output.loss
    targets = batch["labels"][:, 1:]
    is_counted = targets != IGNORED_LABEL
    logits = output.logits[:, :-1][is_counted]
    loss = torch.nn.functional.cross_entropy(logits, targets[is_counted], label_smoothing=settings.label_smoothing)
    return loss + settings.z_loss * logits.logsumexp(-1).square().mean()


def train(model: Any, examples: list[Example], settings: Settings) -> list[float]:
    """Returns the loss of each update."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups: list[dict[str, Any]] = [
        {"params": [matrix for matrix in trained if matrix.ndim > 1], "weight_decay": settings.weight_decay},
        {"params": [vector for vector in trained if vector.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=settings.learning_rate)
    name = "constant_with_warmup" if settings.schedule == "constant" else settings.schedule
    schedule = transformers.get_scheduler(name, optimizer, settings.warmup_steps, settings.steps)

    model.train()
    losses = []
    for batch in islice(cycle(in_batches(examples, settings.batch_size)), settings.steps):
        loss = training_loss(model, batch, settings)
        loss.backward()
        if settings.clip:
            torch.nn.utils.clip_grad_norm_(trained, settings.clip)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


@torch.no_grad()
def held_out_loss(model: Any, examples: list[Example]) -> float:
    """The mean cross-entropy of all counted tokens."""
    model.eval()
    total = 0.0
    tokens = 0
    for example in examples:
        logits = model(input_ids=torch.tensor([example.ids])).logits[0, :-1]
        targets = torch.tensor(example.labels[1:])
        total += torch.nn.functional.cross_entropy(logits, targets, reduction="sum").item()
        tokens += int((targets != IGNORED_LABEL).sum())
    return total / tokens
