"""Checks the example fill_mask against `transformers` on ModernBERT: python compare_masked.py PATH_TO_EXAMPLE TEXT"""

from __future__ import annotations

import math
import subprocess
import sys
from pathlib import Path

import torch
import transformers

MODEL = "answerdotai/ModernBERT-base"
MASK_PERIOD = 7
TOLERANCE = 1e-4


@torch.no_grad()
def reference(text: str) -> float:
    """The perplexity of the tokens that the example masks."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForMaskedLM.from_pretrained(MODEL, dtype=torch.float32)
    ids = tokenizer(text, return_tensors="pt").input_ids
    labels = torch.full_like(ids, -100)
    labels[:, 1:-1:MASK_PERIOD] = ids[:, 1:-1:MASK_PERIOD]
    ids[:, 1:-1:MASK_PERIOD] = tokenizer.mask_token_id
    return math.exp(model(ids, labels=labels).loss.item())


def main() -> None:
    example, text = sys.argv[1], Path(sys.argv[2]).read_text()
    expected = reference(text)
    folder = Path(str(transformers.utils.cached_file(MODEL, "config.json"))).parent
    line = subprocess.run([example, folder, text], check=True, capture_output=True, text=True).stdout.strip()
    error = float(line.split()[1]) / expected - 1
    print(f"{line}; transformers has {expected:.6f}, so it is off by {error:+.1e}")
    sys.exit(0 if abs(error) < TOLERANCE else 1)


if __name__ == "__main__":
    main()
