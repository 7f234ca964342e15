"""Stores the losses of `transformers` and PEFT as they fine-tune the tiny models: python make_finetune.py"""

from __future__ import annotations

import json
import shutil
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from finetune_reference import Settings, held_out_loss, read_examples, train

FIXTURES = Path(__file__).parent / "fixtures"
FOLDER = Path(__file__).parent / "finetune"
# Eleven examples make each epoch end in a smaller batch.
PLAIN = Settings(steps=8, batch_size=4, seq_len=36, learning_rate=3e-3)
DECAYING = replace(PLAIN, schedule="cosine", warmup_steps=2, weight_decay=0.5)


@dataclass(frozen=True)
class Case:
    model: str
    settings: Settings
    # Whether it goes on training the fixture's adapter.
    lora: bool = False
    # What it changes in the fixture's config.json.
    config: dict[str, Any] = field(default_factory=dict)


CASES = [
    Case("llama", DECAYING),
    Case("llama", DECAYING, lora=True),
    Case("llama_tied", replace(PLAIN, label_smoothing=0.1, z_loss=0.01)),
    Case("gpt2", PLAIN, config={"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}),
    Case("gpt_neox", replace(PLAIN, schedule="linear", clip=0), lora=True),
    Case("mistral", replace(PLAIN, warmup_steps=3, clip=0.1)),
    Case("mixtral", PLAIN),
    Case("mixtral", PLAIN, config={"output_router_logits": True}),
    Case("qwen2", replace(DECAYING, schedule="linear")),
    Case("qwen3", PLAIN),
]


def run(case: Case) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(FIXTURES / "llama_tied" / "tokenizer.json", folder)
        shutil.copy(FOLDER / "tokenizer_config.json", folder)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    examples = read_examples(tokenizer, FOLDER / "examples.jsonl", case.settings.seq_len)

    model = transformers.AutoModelForCausalLM.from_pretrained(FIXTURES / case.model, dtype=torch.float32, **case.config)
    if case.lora:
        model = peft.PeftModel.from_pretrained(model, FIXTURES / case.model / "lora", is_trainable=True)
    return {
        "model": case.model,
        "lora": case.lora,
        "config": case.config,
        "flags": case.settings.flags(),
        "losses": train(model, examples, case.settings),
        "eval_loss": held_out_loss(model, examples),
    }


if __name__ == "__main__":
    (FOLDER / "expected.jsonl").write_text("".join(json.dumps(run(case)) + "\n" for case in CASES))
