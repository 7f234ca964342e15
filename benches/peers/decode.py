"""Times decoding on the CPU in ottava, `transformers` and llama.cpp, in turns: python decode.py OTTAVA LLAMA_BENCH"""

from __future__ import annotations

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import llama_gguf
import mkl
import torch
import transformers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "Once upon a time"
GGUF_KINDS = ("F32", "Q8_0", "Q4_0")
# Each of our weights' formats, and llama.cpp's of the same size.
GGUF_KIND_FOR_WEIGHTS = {"float32": "F32", "fp8": "Q8_0", "int8": "Q8_0", "q4": "Q4_0", "int4": "Q4_0"}


@torch.inference_mode()
def transformers_speed(model: Any, ids: torch.Tensor, tokens: int) -> float:
    """A bare loop over the model with its cache, which is faster than `generate`."""
    output = model(ids)
    start = time.perf_counter()
    for _ in range(tokens):
        output = model(output.logits[:, -1:].argmax(-1), past_key_values=output.past_key_values)
    return tokens / (time.perf_counter() - start)


def run(command: list[str]) -> tuple[Any, int]:
    """The JSON that it prints, and its peak resident megabytes, by GNU time."""
    process = subprocess.run(["time", "--format=%M", *command], check=True, capture_output=True)
    return json.loads(process.stdout), int(process.stderr.split()[-1]) * 1024 // 10**6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ottava")
    parser.add_argument("llama_bench")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--tokens", type=int, default=128)
    arguments = parser.parse_args()
    mkl.restart_on_fast_path()
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    ids = transformers.AutoTokenizer.from_pretrained(MODEL)(PROMPT, return_tensors="pt").input_ids
    tokens = arguments.tokens
    threads = torch.get_num_threads()
    peak_megabytes = {}

    def ottava_speed(weights: str) -> float:
        command = [arguments.ottava, "generate", f"--model={MODEL}", f"--prompt={PROMPT}", "--device=cpu", "--json"]
        command += [f"--threads={threads}", f"--max-new-tokens={tokens + 1}", "--ignore-eos"]
        report, peak_megabytes[weights] = run(command if weights == "float32" else [*command, f"--weights={weights}"])
        return float(report["tokens_per_second"])

    def llama_cpp_speed(kind: str) -> float:
        """The better of its two kinds of attention."""
        flags = f"-p 0 -n {tokens} -t {threads} -r 1 -fa 0,1 -o json".split()
        reports, peak_megabytes[kind] = run([arguments.llama_bench, "-m", f"{folder}/{kind}.gguf", *flags])
        return max(float(report["avg_ts"]) for report in reports)

    bf16_model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    subjects: dict[str, Callable[[], float]] = {
        "transformers, float32": partial(transformers_speed, model, ids, tokens),
        "transformers, bfloat16": partial(transformers_speed, bf16_model, ids, tokens),
        **{kind: partial(llama_cpp_speed, kind) for kind in GGUF_KINDS},
        **{weights: partial(ottava_speed, weights) for weights in GGUF_KIND_FOR_WEIGHTS},
    }
    with tempfile.TemporaryDirectory() as folder:
        for kind in GGUF_KINDS:
            llama_gguf.write(model, kind, Path(folder) / f"{kind}.gguf")
        rounds = [{name: measure() for name, measure in subjects.items()} for _ in range(arguments.rounds)]
    for name in subjects:
        program = ""
        if name in GGUF_KIND_FOR_WEIGHTS:
            program = "ottava, "
        elif name in GGUF_KINDS:
            program = "llama.cpp, "
        line = f"{program + name:24} {statistics.median(speeds[name] for speeds in rounds):6.1f} tokens/s"
        if name in peak_megabytes:
            line += f"  {peak_megabytes[name]} MB"
        if name in GGUF_KIND_FOR_WEIGHTS:
            kind = GGUF_KIND_FOR_WEIGHTS[name]
            ratios = [speeds[name] / speeds[kind] for speeds in rounds]
            line += f"  {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}) of {kind}"
        print(line)


if __name__ == "__main__":
    main()
