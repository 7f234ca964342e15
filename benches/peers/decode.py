"""Timers for decoding with SmolLM2 on the CPU, in ottava, `transformers` and llama.cpp. They time one token."""

from __future__ import annotations

import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import llama_gguf
import torch
import transformers
from comparison import Measurement, Timer
from programs import run_for_json

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "Once upon a time"
TOKENS = 128


@dataclass(frozen=True)
class Decoding:
    ottava_binary: str
    llama_bench: str
    threads: int

    def ottava(self, *flags: str) -> Timer:
        command = [self.ottava_binary, "generate", f"--model={MODEL}", f"--prompt={PROMPT}", "--device=cpu", "--json"]
        command += [f"--threads={self.threads}", f"--max-new-tokens={TOKENS + 1}", "--ignore-eos", *flags]

        def run() -> Measurement:
            result = run_for_json(command)
            return Measurement(1e3 / result.report["tokens_per_second"], peak_megabytes=result.peak_megabytes)

        return run

    def llama_cpp(self, kind: str) -> Timer:
        """The better of its two kinds of attention."""
        folder = tempfile.TemporaryDirectory()
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
        llama_gguf.write(model, kind, Path(folder.name) / "model.gguf")
        flags = f"-p 0 -n {TOKENS} -t {self.threads} -r 1 -fa 0,1 -o json".split()

        def run() -> Measurement:
            result = run_for_json([self.llama_bench, "-m", f"{folder.name}/model.gguf", *flags])
            tokens_per_second = max(report["avg_ts"] for report in result.report)
            return Measurement(1e3 / tokens_per_second, peak_megabytes=result.peak_megabytes)

        return run

    def transformers(self) -> Timer:
        """A bare loop over the model with its cache, which is faster than `generate`."""
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
        ids = transformers.AutoTokenizer.from_pretrained(MODEL)(PROMPT, return_tensors="pt").input_ids

        @torch.inference_mode()
        def run() -> Measurement:
            output = model(ids)
            start = time.perf_counter()
            for _ in range(TOKENS):
                output = model(output.logits[:, -1:].argmax(-1), past_key_values=output.past_key_values)
            return Measurement(1e3 * (time.perf_counter() - start) / TOKENS)

        return run
