"""Times `ottava.pytorch` beside the same work from Rust: python pytorch_overhead.py OTTAVA [--device cuda]

The first table has a training step of one layer at GPT-2's size. The second has a stack of modules so tiny that the
difference from Rust is the overhead of a call. PyTorch charges some of that for any autograd function, which an empty
one on the same tensors shows. The sides take turns, and a figure is the median of the rounds' medians.

The command and the package must both be release builds.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import ottava.pytorch as te
import torch
from ottava.recipe import DelayedScaling

# Runs one round, and returns the median seconds of each thing that it times.
Timer = Callable[[], dict[str, float]]

FP8 = "fp8_hybrid"
MOST_RATIO = 1.05
MOST_MICROSECONDS_PER_CALL = 50
# As in a model, this many modules share one region and one backward pass.
DEPTH = 8


@dataclass(frozen=True)
class LayerSize:
    """The names are those of `ottava bench layer`."""

    seq_len: int
    batch_size: int
    hidden_size: int
    intermediate_size: int
    num_attention_heads: int

    def input_shape(self) -> tuple[int, ...]:
        return (self.seq_len, self.batch_size, self.hidden_size)


GPT2 = LayerSize(seq_len=512, batch_size=2, hidden_size=768, intermediate_size=3072, num_attention_heads=12)
TINY = LayerSize(seq_len=16, batch_size=1, hidden_size=16, intermediate_size=16, num_attention_heads=1)


@dataclass(frozen=True)
class Steps:
    warmup: int
    timed: int


class EmptyFunction(torch.autograd.Function):
    """Saves its tensors, and makes an output and gradients without computing them."""

    @staticmethod
    def forward(ctx: Any, *tensors: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(*tensors)
        return torch.empty_like(tensors[0])

    @staticmethod
    def backward(ctx: Any, *grad_outputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(map(torch.empty_like, ctx.saved_tensors))


class EmptyModule(torch.nn.Module):
    """An `EmptyFunction` on the parameters of `like`."""

    def __init__(self, like: torch.nn.Module) -> None:
        super().__init__()
        self.like = like
        self.tensors = list(like.parameters())

    def forward(self, x: torch.Tensor) -> Any:
        return EmptyFunction.apply(x, *self.tensors)  # type: ignore[no-untyped-call]


@dataclass(frozen=True)
class Bench:
    binary: str
    device: str
    threads: int
    rounds: int
    is_small: bool

    def dtype_name(self) -> str:
        """Of weights and activations, as in `ottava bench`."""
        return "float32" if self.device == "cpu" else "bfloat16"

    def dtype(self) -> torch.dtype:
        return torch.float32 if self.device == "cpu" else torch.bfloat16

    def clock(self) -> float:
        """The time once the device is idle, which is when `ottava bench` reads it too."""
        if self.device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    def rust_median(self, flags: list[str], steps: Steps) -> float:
        """In the unit of that benchmark."""
        command = [self.binary, "bench", *flags, "--json", f"--device={self.device}", f"--threads={self.threads}"]
        command += [f"--warmup-steps={steps.warmup}", f"--steps={steps.timed}"]
        process = subprocess.run(command, capture_output=True, text=True)
        if process.returncode != 0:
            raise SystemExit(f"{' '.join(command)} failed: {process.stderr.strip()}")
        [report] = json.loads(process.stdout)
        [[times]] = (values for name, values in report["raw_data"].items() if name.endswith("_time"))
        return float(statistics.median(times))

    def rust_layer(self, size: LayerSize, precision: str, action: str, steps: Steps) -> dict[str, float]:
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in asdict(size).items()]
        flags += [f"--precision={precision}", f"--model-action={action}"]
        return {f"rust {action}": 1e-3 * self.rust_median(["layer", *flags], steps)}

    def rust_linear(self, precision: str, steps: Steps) -> dict[str, float]:
        """Only the GEMMs, as `ottava bench` has no lone Linear. So a Linear's own cost comes out too high."""
        flags = [f"--shapes={TINY.seq_len},{TINY.hidden_size},{TINY.hidden_size}"]
        flags += [f"--precision={'fp8_e4m3' if precision == FP8 else precision}"]
        seconds = 1e-6 * self.rust_median(["gemm", *flags], steps)
        return {"rust inference": seconds, "rust train": 3 * seconds}

    def layer(self, size: LayerSize) -> torch.nn.Module:
        widths = (size.hidden_size, size.intermediate_size, size.num_attention_heads)
        return te.TransformerLayer(
            *widths, hidden_dropout=0.0, attention_dropout=0.0, params_dtype=self.dtype(), device=self.device
        )

    def random_input(self, size: LayerSize) -> torch.Tensor:
        return torch.randn(size.input_shape(), dtype=self.dtype(), device=self.device)

    def train(self, module: torch.nn.Module, size: LayerSize, precision: str, steps: Steps) -> dict[str, float]:
        """As from Rust, a step casts the weights, gives the input a gradient, and updates the scales."""
        x = self.random_input(size).requires_grad_()
        grad_output = self.random_input(size)
        recipe = DelayedScaling()
        times = []
        for _ in range(steps.warmup + steps.timed):
            module.zero_grad()
            x.grad = None
            start = self.clock()
            with te.autocast(recipe=recipe) if precision == FP8 else nullcontext():
                y = module(x)
            y.backward(grad_output)
            del y
            times.append(self.clock() - start)
        return {"train": statistics.median(times[steps.warmup :])}

    def infer(self, module: torch.nn.Module, size: LayerSize, precision: str, steps: Steps) -> dict[str, float]:
        """Unlike Rust, which caches the cast of its own weights, each call casts them."""
        x = self.random_input(size)
        times = []
        with torch.no_grad(), te.autocast(enabled=precision == FP8, recipe=DelayedScaling()):
            for _ in range(steps.warmup + steps.timed):
                start = self.clock()
                module(x)
                times.append(self.clock() - start)
        return {"inference": statistics.median(times[steps.warmup :])}

    def in_turns(self, timers: list[Timer]) -> dict[str, list[float]]:
        """Each round's seconds. Every other round runs in reverse, so that a drifting clock rate favours no side."""
        rounds: dict[str, list[float]] = {}
        for index in range(self.rounds):
            for timer in reversed(timers) if index % 2 else timers:
                for name, seconds in timer().items():
                    rounds.setdefault(name, []).append(seconds)
        return rounds


def print_row(*cells: str) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)


def print_header(*cells: str) -> None:
    print()
    print_row(*cells)
    print("|---" * len(cells) + "|")


def goal(bound: str, is_met: bool) -> str:
    return bound if is_met else f"{bound}, **missed**"


def compare_layers(bench: Bench, size: LayerSize, steps: Steps) -> None:
    print_header("A layer's training step", "Python, ms", "Rust, ms", "Ratio (range over rounds)", "Goal")
    for precision in (bench.dtype_name(), FP8):
        rounds = bench.in_turns(
            [
                partial(bench.train, bench.layer(size), size, precision, steps),
                partial(bench.rust_layer, size, precision, "train", steps),
            ]
        )
        ratios = [python / rust for python, rust in zip(rounds["train"], rounds["rust train"], strict=True)]
        ratio = statistics.median(ratios)
        print_row(
            precision,
            *(f"{1e3 * statistics.median(rounds[name]):.2f}" for name in ("train", "rust train")),
            f"{ratio:.3f} ({min(ratios):.3f} to {max(ratios):.3f})",
            goal(f"{MOST_RATIO}", ratio <= MOST_RATIO),
        )


def print_calls(bench: Bench, name: str, make: Callable[[], torch.nn.Module], precision: str, *rust: Timer) -> None:
    steps = Steps(warmup=1, timed=3) if bench.is_small else Steps(warmup=30, timed=300)
    stack = torch.nn.Sequential(*(make() for _ in range(DEPTH)))
    empty_stack = torch.nn.Sequential(*map(EmptyModule, stack))

    def time_empty() -> dict[str, float]:
        return {"empty": bench.train(empty_stack, TINY, bench.dtype_name(), steps)["train"]}

    python: list[Timer] = [partial(run, stack, TINY, precision, steps) for run in (bench.infer, bench.train)]
    rounds = bench.in_turns([*python, time_empty, *rust])
    times = {key: 1e6 * statistics.median(seconds) for key, seconds in rounds.items()}
    # Inference needs no autograd function. A training step is two calls, which Rust times only together.
    for action, work, calls, empty in ("inference", "inference", 1, 0.0), ("train", "training", 2, times["empty"]):
        whole, in_rust, in_pytorch = (
            times[action] / DEPTH / calls,
            times[f"rust {action}"] / calls,
            empty / DEPTH / calls,
        )
        own = whole - in_rust - in_pytorch
        verdict = goal(f"{MOST_MICROSECONDS_PER_CALL}", own < MOST_MICROSECONDS_PER_CALL)
        print_row(
            f"{name}, {precision}, {work}", *(f"{each:.0f}" for each in (whole, in_rust, in_pytorch, own)), verdict
        )


def compare_calls(bench: Bench) -> None:
    print_header("One tiny call, in µs", "Through Python", "From Rust", "An empty function", "Its own cost", "Goal")
    steps = Steps(warmup=1, timed=3) if bench.is_small else Steps(warmup=200, timed=2000)
    width = TINY.hidden_size
    for precision in (bench.dtype_name(), FP8):
        linear = partial(te.Linear, width, width, params_dtype=bench.dtype(), device=bench.device)
        print_calls(bench, "Linear", linear, precision, partial(bench.rust_linear, precision, steps))
        rust = [partial(bench.rust_layer, TINY, precision, action, steps) for action in ("inference", "train")]
        print_calls(bench, "TransformerLayer", partial(bench.layer, TINY), precision, *rust)
    print(
        "\nFor a Linear, Rust runs only the GEMMs. So its own cost includes the bias, the casts and the scale update."
    )


def at_least_one(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"it is {text}; use 1 or more")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ottava", help="the path of the command, from a release build")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--threads", type=at_least_one, default=torch.get_num_threads(), help="on both sides")
    parser.add_argument("--rounds", type=at_least_one, default=7)
    parser.add_argument("--small", action="store_true", help="a tiny layer and few steps, to try this script")
    arguments = parser.parse_args()
    if not os.access(arguments.ottava, os.X_OK):
        parser.error(f"{arguments.ottava} is no program; build it with cargo build --release")
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("this PyTorch sees no GPU; use --device cpu")

    torch.manual_seed(0)
    torch.set_num_threads(arguments.threads)
    bench = Bench(arguments.ottava, arguments.device, arguments.threads, arguments.rounds, arguments.small)
    print(f"PyTorch {torch.__version__} on {bench.device}; threads: {bench.threads}; rounds: {bench.rounds}")
    if arguments.small:
        compare_layers(bench, TINY, Steps(warmup=1, timed=3))
    else:
        compare_layers(bench, GPT2, Steps(warmup=2, timed=5) if bench.device == "cpu" else Steps(warmup=20, timed=200))
    compare_calls(bench)


if __name__ == "__main__":
    main()
