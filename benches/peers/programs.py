"""Timers that run a program: ottava's command, or candle."""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import tempfile
from dataclasses import asdict, dataclass
from typing import Any

from comparison import AttentionSize, LayerSize, Measurement, Timer

# Freed memory is kept, so that no step pays for page faults.
KEEPING_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}


def output_of(command: list[str], environment: dict[str, str] | None = None) -> str:
    process = subprocess.run(command, capture_output=True, text=True, env=os.environ | (environment or {}))
    if process.returncode != 0:
        raise RuntimeError(f"exit status {process.returncode}: {process.stderr.strip()}")
    return process.stdout


@dataclass(frozen=True)
class JsonRun:
    report: Any
    peak_megabytes: float
    """The resident peak of the whole process."""


def run_for_json(command: list[str], environment: dict[str, str] | None = None) -> JsonRun:
    with tempfile.NamedTemporaryFile("r") as kibibytes:
        output = output_of(["time", "--format=%M", f"--output={kibibytes.name}", *command], environment)
        return JsonRun(json.loads(output), int(kibibytes.read()) * 1024 / 1e6)


def flags_of(size: LayerSize | AttentionSize) -> list[str]:
    return [f"--{name}={value}" for name, value in asdict(size).items()]


@dataclass(frozen=True)
class Ottava:
    binary: str
    device: str
    threads: int
    seconds: float

    def timer(self, flags: list[str], milliseconds_per_unit: float = 1.0) -> Timer:
        command = [self.binary, "bench", *flags, "--json", f"--device={self.device}", f"--threads={self.threads}"]
        command += ["--warmup-steps=3", "--steps=0", f"--duration={self.seconds}", "--device-clock"]

        def run() -> Measurement:
            [report] = json.loads(output_of(command))
            # The report has one list of times, whose key ends in "_time", and at most one share of the limit.
            [[times]] = (values for name, values in report["raw_data"].items() if name.endswith("_time"))
            shares = (values[0] for name, values in report["result"].items() if name.endswith("_share_of_limit"))
            return Measurement(milliseconds_per_unit * statistics.median(times), next(shares, None))

        return run

    def layer(self, size: LayerSize, precision: str, *flags: str) -> Timer:
        return self.timer(["layer", *flags_of(size), f"--precision={precision}", *flags])

    def gemm(self, size: int, *flags: str) -> Timer:
        return self.timer(["gemm", f"--shapes={size},{size},{size}", *flags], milliseconds_per_unit=1e-3)

    def kernel(self, name: str, rows: int, columns: int) -> Timer:
        return self.timer(["kernels", f"--kernels={name}", f"--rows={rows}", f"--hidden-size={columns}"])

    def attention(self, size: AttentionSize, *flags: str) -> Timer:
        return self.timer(["kernels", "--kernels=attention", *flags_of(size), *flags])


@dataclass(frozen=True)
class Candle:
    binary: str
    threads: int

    def timer(self, workload: str, steps: int, *sizes: int) -> Timer:
        command = [self.binary, workload, *map(str, (steps, *sizes))]
        return lambda: Measurement(
            float(output_of(command, KEEPING_ALLOCATOR | {"RAYON_NUM_THREADS": str(self.threads)}))
        )

    def layer(self, size: LayerSize, steps: int) -> Timer:
        widths = (size.hidden_size, size.intermediate_size, size.num_attention_heads)
        return self.timer("layer", steps, size.batch_size, size.seq_len, *widths)

    def attention(self, size: AttentionSize) -> Timer:
        return self.timer("attention", 1, size.seq_len, size.num_attention_heads, size.head_size)

    def gemm(self, size: int) -> Timer:
        return self.timer("gemm", 3, size)
