"""Times ottava and its peers in turns, and writes the table in docs/performance.md."""

from __future__ import annotations

import argparse
import importlib.metadata
import os
import platform
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import mkl
import pytorch
import rows
import torch
from comparison import HEADER, format_row, measure, without_goal
from programs import Candle, Ottava

ROOT = Path(__file__).resolve().parents[2]
PAGE = ROOT / "docs" / "performance.md"


def build(package: str, binary: str, *, native: bool = False) -> str:
    """candle picks some of its instructions when it is compiled, and ottava when it runs."""
    target = ROOT / "target" / "native" if native else ROOT / "target"
    flags = "-C target-cpu=native" if native else ""
    command = ["cargo", "build", "--release", "--locked", "--package", package, "--target-dir", str(target)]
    subprocess.run(command, check=True, cwd=ROOT, env=os.environ | {"RUSTFLAGS": flags})
    return str(target / "release" / binary)


def caption(args: argparse.Namespace) -> str:
    versions = [f"PyTorch {torch.__version__.split('+')[0]}"]
    versions += [f"torchao {package.version}" for package in importlib.metadata.distributions(name="torchao")]
    if args.device == "cuda":
        machine = torch.cuda.get_device_name()
    else:
        cpus = Path("/proc/cpuinfo")
        model = re.search(r"model name\s*: (.*)", cpus.read_text()) if cpus.exists() else None
        machine = f"{model[1] if model else platform.machine()}, {args.threads} threads"
        locked = tomllib.loads((ROOT / "Cargo.lock").read_text())["package"]
        versions += [f"candle {package['version']}" for package in locked if package["name"] == "candle-core"]
    return f"{machine}; {', '.join(versions)}; medians of {args.rounds} rounds."


def update_page(device: str, lines: list[str]) -> None:
    start = f"<!-- peers on {device} -->\n"
    end = f"<!-- end of peers on {device} -->\n"
    before, _, old_table_and_after = PAGE.read_text().partition(start)
    PAGE.write_text(before + start + "\n".join(lines) + "\n" + old_table_and_after[old_table_and_after.index(end) :])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--ottava", help="a release build of the command; by default cargo makes one")
    parser.add_argument("--llama-bench", default=str(ROOT / "target/llama.cpp/bin/llama-bench"), help="a native build")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=0.7, help="of each turn")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--only", metavar="TEXT", help="print the rows that contain this, and leave the page alone")
    args = parser.parse_args()
    if min(args.rounds, args.threads) < 1 or not args.seconds > 0:
        parser.error("--rounds, --seconds and --threads must be positive")

    if args.device == "cpu":
        mkl.restart_on_fast_path()
    pytorch.configure(args.threads)
    ours = Ottava(args.ottava or build("ottava-cli", "ottava"), args.device, args.threads, args.seconds)
    peer = pytorch.PyTorch(args.device, args.seconds, torch.float32 if args.device == "cpu" else torch.bfloat16)
    if args.device == "cpu":
        all_rows = rows.on_cpu(ours, peer, Candle(build("candle-peer", "candle-peer", native=True), args.threads))
        # A GPU's machine need not have the packages that this imports.
        import model_rows

        all_rows += model_rows.on_cpu(ours.binary, args.llama_bench, args.threads)
    else:
        all_rows = rows.on_gpu(ours, peer)
    chosen = [row for row in all_rows if (args.only or "").lower() in row.workload.lower()]
    if not chosen:
        parser.error(f"no row contains {args.only!r}; they are: {'; '.join(row.workload for row in all_rows)}")

    table = list(HEADER)
    has_failed = False
    print(caption(args), "", *table, sep="\n", flush=True)
    for row in chosen:
        results = measure(row, args.rounds)
        table.append(format_row(row, results))
        print(table[-1], flush=True)
        has_failed |= "ottava" in results.failed
    if args.only is None and not has_failed:
        update_page(args.device, [caption(args), "", *map(without_goal, table)])
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
