"""Compares q4 with llama.cpp's Q4_0 in bytes and perplexity: python q4.py OTTAVA LLAMA_CPP_BIN TEXT...

llama-quantize makes the Q4_0 files. Their weights are dequantised into model folders, so that `ottava eval` scores
every format on the same tokens and windows. It fails unless q4 is smaller than the default Q4_0, and no worse.
"""

from __future__ import annotations

import argparse
import json
import math
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import gguf
import llama_gguf
import torch
import transformers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT_LENGTH = 512
# By default, llama.cpp keeps this model's tied embedding in Q8_0.
PEER_FLAGS = {"Q4_0": [], "Q4_0 --pure": ["--pure"]}
OUR_FORMATS = ("int8", "fp8", "q4", "int4")
# The windows on which llama-perplexity is compared with the dequantised weights.
CHECKED_WINDOWS = 4


def run(*command: str | Path) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def evaluate(ottava: str, model: str | Path, text: Path, *flags: str) -> Any:
    window = f"--seq-len={CONTEXT_LENGTH}"
    return json.loads(run(ottava, "eval", f"--model={model}", f"--text={text}", window, "--json", *flags))


@torch.no_grad()
def check_against_llama_cpp(programs: Path, file: Path, model: Any, text: Path) -> None:
    """llama-perplexity scores the second half of each window, and also rounds the activations to 8 bits."""
    flags = ["-m", str(file), "-f", str(text)]
    ids = json.loads(run(programs / "llama-tokenize", *flags, "--ids", "--no-escape"))
    windows = torch.tensor(ids[: CHECKED_WINDOWS * CONTEXT_LENGTH]).view(CHECKED_WINDOWS, 1, CONTEXT_LENGTH)
    is_unscored = torch.arange(CONTEXT_LENGTH) <= CONTEXT_LENGTH // 2
    losses = [model(window, labels=window.masked_fill(is_unscored, -100)).loss.item() for window in windows]
    sizes = ["-c", str(CONTEXT_LENGTH), "--chunks", str(CHECKED_WINDOWS)]
    output = run(programs / "llama-perplexity", *flags, *sizes, "--no-escape")
    theirs = re.findall(r"\[\d+\]([\d.]+)", output)[-1]
    print(f"llama-perplexity gives {theirs}, and the dequantised weights {math.exp(sum(losses) / len(losses)):.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ottava")
    parser.add_argument("llama_cpp_bin", type=Path, help="the folder of llama-quantize")
    parser.add_argument("texts", nargs="+", type=Path)
    parser.add_argument("--formats", nargs="+", default=OUR_FORMATS, help="those of --weights, with q4 among them")
    arguments = parser.parse_args()
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    weight_count = sum(parameter.numel() for parameter in model.parameters())
    source = Path(json.loads(run(arguments.ottava, "fetch", f"--model={MODEL}", "--json"))["folder"])
    sizes: dict[str, int] = {}
    perplexities: dict[str, list[float]] = {}

    def measure(name: str, folder: Path, *flags: str, size: int | None = None) -> None:
        reports = [evaluate(arguments.ottava, folder, text, *flags) for text in arguments.texts]
        sizes[name] = size or reports[0]["weight_bytes"]
        perplexities[name] = [report["perplexity"] for report in reports]
        line = f"{name:12} {sizes[name]:>11,} bytes {8 * sizes[name] / weight_count:5.2f} bits"
        for found, exact in zip(perplexities[name], perplexities["float32"], strict=True):
            line += f"  {found:7.3f} ({found / exact - 1:+.1%})"
        print(line, flush=True)

    measure("float32", source)
    for name in arguments.formats:
        measure(name, source, f"--weights={name}")
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        exact, rounded = folder / "F32.gguf", folder / "Q4_0.gguf"
        llama_gguf.write(model, "F32", exact, tokenizer=source / "tokenizer.json")
        for file in source.glob("*token*"):
            (folder / file.name).write_bytes(file.read_bytes())
        for name, flags in PEER_FLAGS.items():
            run(arguments.llama_cpp_bin / "llama-quantize", *flags, exact, rounded, "Q4_0")
            llama_gguf.read_into(model, rounded)
            model.save_pretrained(folder)
            measure(name, folder, size=sum(int(tensor.n_bytes) for tensor in gguf.GGUFReader(rounded).tensors))
            if not flags:
                check_against_llama_cpp(arguments.llama_cpp_bin, rounded, model, arguments.texts[0])

    is_better = all(ours <= theirs for ours, theirs in zip(perplexities["q4"], perplexities["Q4_0"], strict=True))
    sys.exit(0 if is_better and sizes["q4"] <= sizes["Q4_0"] else 1)


if __name__ == "__main__":
    main()
