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
from contest import HEADER, hold, line
from programs import Candle, Ottava

ROOT = Path(__file__).resolve().parents[2]
PAGE = ROOT / "docs" / "performance.md"


def build(package: str, binary: str, *, native: bool = False) -> str:
    """candle picks some of its instructions when it is compiled, and ottava when it runs."""
    target, flags = (ROOT / "target" / "native", "-C target-cpu=native") if native else (ROOT / "target", "")
    command = ["cargo", "build", "--release", "--locked", "--package", package, "--target-dir", str(target)]
    subprocess.run(command, check=True, cwd=ROOT, env=os.environ | {"RUSTFLAGS": flags})
    return str(target / "release" / binary)


def caption(args: argparse.Namespace) -> str:
    versions = [f"PyTorch {torch.__version__.split('+')[0]}"]
    versions += [f"torchao {found.version}" for found in importlib.metadata.distributions(name="torchao")]
    if args.device == "cuda":
        machine = torch.cuda.get_device_name()
    else:
        cpus = Path("/proc/cpuinfo")
        found = re.search(r"model name\s*: (.*)", cpus.read_text()) if cpus.exists() else None
        machine = f"{found[1] if found else platform.machine()}, {args.threads} threads"
        locked = tomllib.loads((ROOT / "Cargo.lock").read_text())["package"]
        versions += [f"candle {package['version']}" for package in locked if package["name"] == "candle-core"]
    return f"{machine}; {', '.join(versions)}; medians of {args.rounds} rounds."


def write(device: str, lines: list[str]) -> None:
    start, end = f"<!-- peers on {device} -->\n", f"<!-- end of peers on {device} -->\n"
    before, _, rest = PAGE.read_text().partition(start)
    PAGE.write_text(before + start + "\n".join(lines) + "\n" + rest[rest.index(end) :])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--ottava", help="a release build of the command; by default cargo makes one")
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
        every = rows.on_cpu(ours, peer, Candle(build("candle-peer", "candle-peer", native=True), args.threads))
    else:
        every = rows.on_gpu(ours, peer)
    chosen = [row for row in every if (args.only or "").lower() in row.work.lower()]
    if not chosen:
        parser.error(f"no row contains {args.only!r}; they are: {'; '.join(row.work for row in every)}")

    lines, has_failed = [caption(args), "", *HEADER], False
    print(*lines, sep="\n", flush=True)
    for row in chosen:
        outcome = hold(row, args.rounds)
        lines.append(line(row, outcome))
        print(lines[-1], flush=True)
        has_failed |= "ottava" in outcome.failed
    if args.only is None and not has_failed:
        write(args.device, lines)
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
