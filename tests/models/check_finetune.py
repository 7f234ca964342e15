"""Compares ten steps of `ottava finetune` on a real model with `transformers`: python check_finetune.py OTTAVA"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from docstring_chats import read_chats
from finetune_reference import Settings, held_out_loss, read_examples, train

TOLERANCE = 1e-3
SETTINGS = Settings(
    steps=10, batch_size=4, seq_len=160, learning_rate=5e-5, schedule="cosine", warmup_steps=2, weight_decay=0.1
)
LORA_SETTINGS = replace(SETTINGS, learning_rate=1e-3)
LORA_FLAGS = ["--lora-rank=8", "--lora-alpha=16"]
HELD_OUT_EXAMPLES = 4
LAYOUTS = [
    [],
    ["--micro-batch-size=1"],
    ["--packing"],
    ["--ranks=3"],
    ["--ranks=3", "--sequence-parallel", "--packing", "--micro-batch-size=2"],
    ["--data-parallel=3", "--micro-batch-size=1"],
]


@dataclass(frozen=True)
class Comparison:
    ottava: str
    model_name: str
    # It has train.jsonl and held-out.jsonl.
    folder: Path

    def finetune(self, out: Path, flags: list[str]) -> Any:
        files = [f"--data={self.folder}/train.jsonl", f"--eval-data={self.folder}/held-out.jsonl", f"--out={out}"]
        command = [self.ottava, "finetune", f"--model={self.model_name}", "--precision=float32", "--json"]
        return json.loads(subprocess.run([*command, *files, *flags], check=True, stdout=subprocess.PIPE).stdout)

    def load(self, out: Path | None, is_adapter: bool) -> Any:
        """The result in `out`, or else the pretrained model."""
        source = self.model_name if is_adapter or out is None else out
        model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
        return peft.PeftModel.from_pretrained(model, out, is_trainable=True) if is_adapter else model

    def errors(self, uses_lora: bool) -> list[float]:
        settings = LORA_SETTINGS if uses_lora else SETTINGS
        lora_flags = LORA_FLAGS if uses_lora else []
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.model_name)
        examples = read_examples(tokenizer, self.folder / "train.jsonl", settings.seq_len)
        held_out = read_examples(tokenizer, self.folder / "held-out.jsonl", settings.seq_len)

        initial_adapter = None
        if uses_lora:
            # The two libraries draw other random numbers, so PEFT starts from an adapter that has learnt nothing.
            initial_adapter = self.folder / "initial"
            self.finetune(initial_adapter, [*replace(settings, steps=1, learning_rate=0).flags(), *lora_flags])
        expected = train(self.load(initial_adapter, uses_lora), examples, settings)

        errors = []
        for layout in LAYOUTS:
            with tempfile.TemporaryDirectory() as out:
                result = self.finetune(Path(out), [*settings.flags(), *lora_flags, *layout])
                held_out_error = abs(result["eval_loss"] - held_out_loss(self.load(Path(out), uses_lora), held_out))
            loss_error = max(abs(ours - theirs) for ours, theirs in zip(result["losses"], expected, strict=True))
            name = " ".join([*lora_flags, *layout]) or "no flags"
            print(f"{name}: losses are off by {loss_error:.1e}, and the held-out loss by {held_out_error:.1e}")
            errors += [loss_error, held_out_error]
        return errors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ottava")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    chats = read_chats()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.jsonl").write_text("".join(chats[: SETTINGS.steps * SETTINGS.batch_size]))
        Path(folder, "held-out.jsonl").write_text("".join(chats[-HELD_OUT_EXAMPLES:]))
        comparison = Comparison(arguments.ottava, arguments.model, Path(folder))
        errors = comparison.errors(uses_lora=False) + comparison.errors(uses_lora=True)
    sys.exit(0 if all(error < TOLERANCE for error in errors) else 1)


if __name__ == "__main__":
    main()
