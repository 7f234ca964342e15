"""Loads what the ignored tests exported in `transformers` and `peft`: python check_exports.py target/tmp/exports"""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

TOLERANCE = 1e-5


@torch.no_grad()
def relative_error(model: Any, ids: list[int], ours: list[float]) -> float:
    """The largest difference, as a share of the largest output."""
    theirs = model.eval()(input_ids=torch.tensor([ids]))[0].flatten()
    return float((theirs - torch.tensor(ours)).abs().max() / theirs.abs().max())


def main() -> None:
    errors = []
    for folder in sorted(Path(sys.argv[1]).iterdir()):
        ours = json.loads((folder / "ours.json").read_text())
        config = json.loads((folder / "config.json").read_text())
        eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
        model = getattr(transformers, config["architectures"][0]).from_pretrained(folder, **eager)
        errors.append(relative_error(model, ours["ids"], ours["plain"]))
        errors.append(
            relative_error(peft.PeftModel.from_pretrained(model, folder / "lora"), ours["ids"], ours["adapted"])
        )
        print(f"{folder.name}: the export is off by {errors[-2]:.1e}, and with its adapter by {errors[-1]:.1e}")
    sys.exit(0 if errors and all(error < TOLERANCE for error in errors) else 1)


if __name__ == "__main__":
    main()
