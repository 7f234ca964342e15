"""Checks the command against `transformers` on real models: python compare.py PATH_TO_OTTAVA TEXT"""

from __future__ import annotations

import argparse
import json
import math
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
import transformers

MODELS = ["distilbert/distilgpt2", "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
PROMPT = "The history of the printing press begins"
NEW_TOKENS = 48
CONTEXT_LENGTH = 512
VARIANTS = {
    **{recipe: ["--precision=fp8_e4m3", f"--recipe={recipe}"] for recipe in ("delayed", "current", "block", "mxfp8")},
    **{f"{kind} weights": [f"--weights={kind}"] for kind in ("fp8", "int8", "q4", "int4")},
}


def ottava(binary: str, *arguments: str) -> Any:
    return json.loads(subprocess.run([binary, *arguments, "--json"], check=True, capture_output=True).stdout)


@torch.no_grad()
def reference(name: str, text: str) -> tuple[float, list[int]]:
    """The perplexity, and the greedy tokens."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ids = torch.tensor(tokenizer(text, add_special_tokens=False).input_ids)
    windows = [window[None] for window in ids.split(CONTEXT_LENGTH) if len(window) > 1]
    total_loss = sum(model(window, labels=window).loss.item() * (window.numel() - 1) for window in windows)
    prompt = tokenizer(PROMPT, return_tensors="pt")
    tokens = model.generate(**prompt, max_new_tokens=NEW_TOKENS, do_sample=False)[0, prompt.input_ids.numel() :]
    return math.exp(total_loss / sum(window.numel() - 1 for window in windows)), tokens.tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary")
    parser.add_argument("text", type=Path)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--calibrate", help="another text, for static scales")
    arguments = parser.parse_args()
    has_passed = True
    variants = VARIANTS.copy()
    if arguments.calibrate:
        variants["calibrated"] = ["--precision=fp8_e4m3", f"--calibrate={arguments.calibrate}"]
    for name in arguments.models:
        expected, tokens = reference(name, arguments.text.read_text())
        print(f"{name}: perplexity {expected:.5f}, tokens {tokens}")
        evaluate = ["eval", f"--model={name}", f"--text={arguments.text}", f"--seq-len={CONTEXT_LENGTH}"]
        generate = ["generate", f"--model={name}", f"--prompt={PROMPT}", f"--max-new-tokens={NEW_TOKENS}"]
        for ranks in (["--ranks=1"], ["--ranks=3"], ["--ranks=3", "--sequence-parallel"]):
            error = ottava(arguments.binary, *evaluate, *ranks)["perplexity"] / expected - 1
            has_same_tokens = ottava(arguments.binary, *generate, *ranks)["token_ids"] == tokens
            print(f"  float32 {' '.join(ranks)}: {error:+.1e}, the same tokens: {has_same_tokens}")
            has_passed &= has_same_tokens and abs(error) < 1e-3
        for variant, flags in variants.items():
            print(f"  {variant}: {ottava(arguments.binary, *evaluate, *flags)['perplexity'] / expected - 1:+.2%}")
    sys.exit(0 if has_passed else 1)


if __name__ == "__main__":
    main()
