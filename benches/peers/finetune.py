"""Timers for a step of LoRA on SmolLM2 on the CPU, in ottava and in `transformers` with PEFT."""

from __future__ import annotations

import json
import math
import statistics
import sys
import tempfile
from functools import cached_property
from pathlib import Path

import finetune_peer
import transformers
from comparison import Measurement, Timer
from decode import MODEL
from docstring_chats import read_chats
from finetune_reference import IGNORED_LABEL, Example, read_examples
from programs import KEEPING_ALLOCATOR, JsonRun, output_of, run_for_json

BATCH_SIZE = 8
SEQ_LEN = 512
LORA_RANK = 16
# These are not timed. The compiler needs two shapes to treat the number of tokens as dynamic.
WARM_UP_STEPS = 2
TIMED_STEPS = 2


def least_flops(examples: list[Example]) -> float:
    """The multiplications and additions in the matrix products that any implementation must do."""
    config = transformers.AutoConfig.from_pretrained(MODEL)
    hidden = config.hidden_size
    kv = config.num_key_value_heads * config.head_dim
    mlp = config.intermediate_size
    linears = 2 * [(hidden, hidden)] + 2 * [(hidden, kv)] + 3 * [(hidden, mlp)]
    # A frozen weight has fprop and dgrad, and an adapter wgrad too.
    base_products = 2
    per_layer = sum(
        2 * (base_products * rows * columns + 3 * LORA_RANK * (rows + columns)) for rows, columns in linears
    )

    tokens = sum(len(example.ids) for example in examples)
    counted = sum(label != IGNORED_LABEL for example in examples for label in example.labels)
    # Attention has two products forward and four backward, over the causal half of the pairs.
    attention = sum(6 * hidden * len(example.ids) ** 2 for example in examples)
    head = 2 * base_products * hidden * config.vocab_size * counted
    return float(config.num_hidden_layers * (per_layer * tokens + attention) + head)


class FineTuning:
    def __init__(self, ottava_binary: str, threads: int, precision: str) -> None:
        self.ottava_binary = ottava_binary
        self.threads = threads
        self.precision = precision
        self.folder = tempfile.TemporaryDirectory()
        self.first_loss: float | None = None

    @cached_property
    def data(self) -> Path:
        path = Path(self.folder.name) / "chats.jsonl"
        path.write_text("".join(read_chats()[: (WARM_UP_STEPS + TIMED_STEPS) * BATCH_SIZE]))
        return path

    def flags(self) -> list[str]:
        flags = [f"--model={MODEL}", f"--data={self.data}", f"--precision={self.precision}", "--learning-rate=1e-4"]
        flags += [f"--steps={WARM_UP_STEPS + TIMED_STEPS}", f"--batch-size={BATCH_SIZE}", f"--seq-len={SEQ_LEN}"]
        return [*flags, f"--lora-rank={LORA_RANK}"]

    def step_seconds(self, run: JsonRun) -> float:
        """Fails unless every library has begun with the same loss."""
        loss = run.report["losses"][0]
        self.first_loss = self.first_loss or loss
        if not math.isclose(loss, self.first_loss, rel_tol=0.02):
            raise RuntimeError(f"the first loss is {loss}, and another library's was {self.first_loss}")
        return float(statistics.mean(run.report["step_seconds"][WARM_UP_STEPS:]))

    def peak_flops(self) -> float:
        """The rate of a loop of multiply-adds that touches no memory, as `bench gemm` measures it."""
        flags = ["--shapes=1024,1024,1024", f"--precision={self.precision}", f"--threads={self.threads}"]
        [report] = json.loads(output_of([self.ottava_binary, "bench", "gemm", "--device=cpu", "--json", *flags]))
        [teraflops] = (values[0] for name, values in report["result"].items() if name.endswith("_flops"))
        [share] = (values[0] for name, values in report["result"].items() if name.endswith("_share_of_limit"))
        return float(1e12 * teraflops / share)

    def ottava(self) -> Timer:
        examples = read_examples(transformers.AutoTokenizer.from_pretrained(MODEL), self.data, SEQ_LEN)
        step_flops = least_flops(examples[WARM_UP_STEPS * BATCH_SIZE :]) / TIMED_STEPS
        command = [
            self.ottava_binary,
            "finetune",
            "--no-shuffle",
            "--device=cpu",
            f"--threads={self.threads}",
            "--json",
        ]

        def run() -> Measurement:
            with tempfile.TemporaryDirectory() as out:
                result = run_for_json([*command, f"--out={out}", *self.flags()])
            seconds = self.step_seconds(result)
            return Measurement(1e3 * seconds, step_flops / seconds / self.peak_flops(), result.peak_megabytes)

        return run

    def peft(self, setup: str) -> Timer:
        """`padded` is the usual set-up. The others are an expert's, and get an allocator that keeps freed memory."""
        environment = {"OMP_NUM_THREADS": str(self.threads)} | ({} if setup == "padded" else KEEPING_ALLOCATOR)

        def run() -> Measurement:
            result = run_for_json([sys.executable, finetune_peer.__file__, setup, *self.flags()], environment)
            return Measurement(1e3 * self.step_seconds(result), peak_megabytes=result.peak_megabytes)

        return run
