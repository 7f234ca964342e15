"""Estimates a layer's step on a GPU, and compares our main loops with Triton's. Nothing is measured."""

from __future__ import annotations

import argparse
import hashlib
import sys
from dataclasses import dataclass
from pathlib import Path

from cards import CARDS, Card
from launches import Launch, profile
from machine_code import CACHE, PTXAS, ROOT

LARGE_LAYER = {"hidden-size": 4096, "intermediate-size": 16384, "num-attention-heads": 32, "seq-len": 2048}
LARGE_BATCH = {"batch-size": 8}
# A main loop does not depend on the number of tiles, so a smaller layer gives its count sooner.
SMALL_LAYER = {"hidden-size": 2048, "intermediate-size": 4096, "seq-len": 2048, "batch-size": 2}
MAX_RATIO = 1.2
# Among a step's twelve GEMMs. fc2 runs wgrad before dgrad, and the other linears after it.
WGRAD_POSITIONS = [4, 7, 9, 11]


def layer_step(ottava: Path, card: Card, sizes: dict[str, int], flags: list[str]) -> list[Launch]:
    """The launches of the third step of `ottava bench layer`. `flags` take the place of the defaults that they name."""
    defaults = {"precision": "fp8_hybrid", **sizes, "warmup-steps": 2, "steps": 1, "device": "cuda"}
    named = {flag.split("=")[0] for flag in flags}
    flags = [f"--{name}={value}" for name, value in defaults.items() if f"--{name}" not in named] + flags
    return profile(card, [ottava, "bench", "layer", *flags], only_last_step=True)


def print_layer(ottava: Path, card: Card, flags: list[str], should_list_opcodes: bool) -> None:
    launches = layer_step(ottava, card, LARGE_LAYER | LARGE_BATCH, flags)
    print(f"An estimate for the {card.name}, from counts of instructions and bytes. It is no measurement.")
    print(
        f"{'launch':<58}{'DRAM MB':>8}{'L2 MB':>7}{'M instr':>9}{'GFLOP':>7}{'loop/MFLOP':>11}"
        f"{'DRAM us':>8}{'issue us':>9}{'bound':>7}{'est. us':>8}"
    )
    for number, launch in enumerate(launches, 1):
        bounds = launch.bounds(card)
        bound = max(bounds, key=bounds.__getitem__)
        per_flop = f"{launch.loop_instructions_per_mflop():.1f}" if launch.flops() else ""
        print(
            f"{number:>2} {launch.file + ' ' + launch.kernel:<55}{launch.dram_bytes / 1e6:>8.0f}"
            f"{launch.l2_bytes / 1e6:>7.0f}{launch.everything.total() / 1e6:>9.1f}{launch.flops() / 1e9:>7.0f}"
            f"{per_flop:>11}{1e6 * bounds['DRAM']:>8.0f}{1e6 * bounds['issue']:>9.0f}{bound:>7}"
            f"{1e6 * launch.seconds(card):>8.0f}"
        )
        if should_list_opcodes:
            for title, mix in [("all", launch.everything), ("main loop", launch.main_loop)]:
                common = [f"{opcode} {count / 1e6:.2f}" for opcode, count in mix.counts.most_common(16) if count]
                print(f"      {title}: {', '.join(common)}")
    total = sum(launch.seconds(card) for launch in launches)
    print(f"{len(launches)} launches, estimated at {1e3 * total:.1f} ms")


@dataclass(frozen=True)
class Comparison:
    """One run of our layer, and the cases of triton_kernels.py that do the same work."""

    flags: list[str]
    gemm: str
    head_dim: int | None = None


COMPARISONS = {
    "bf16": Comparison(["--precision=bfloat16"], "gemm_bf16", head_dim=128),
    "f16": Comparison(["--precision=float16"], "gemm_f16", head_dim=64),
    "fp8": Comparison([], "gemm_fp8_promoted"),
    "fp8-fast": Comparison(["--fast-accumulation"], "gemm_fp8"),
    "block": Comparison(["--recipe=block"], "gemm_block"),
    "mxfp8": Comparison(["--recipe=mxfp8"], "gemm_mxfp8"),
}


def print_loops(ottava: Path, card: Card, names: list[str]) -> bool:
    """Returns whether every loop is within MAX_RATIO of Triton's best configuration."""

    def triton(case: str) -> float:
        command = [sys.executable, str(Path(__file__).with_name("run_triton.py")), str(card.capability), case]
        sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.*")))
        cached = CACHE / f"{case}-{card.capability}-{hashlib.sha256(sources).hexdigest()}"
        if not cached.exists():
            launches = profile(card, command, only_last_step=False)
            cached.write_text(str(min(launch.loop_instructions_per_mflop() for launch in launches)))
        return float(cached.read_text())

    def compare(work: str, ours: list[Launch], case: str) -> bool:
        worst = max(launch.loop_instructions_per_mflop() for launch in ours)
        theirs = triton(case)
        print(f"{work:<40}{worst:>9.1f}{theirs:>9.1f}{worst / theirs:>7.2f}", flush=True)
        return worst <= MAX_RATIO * theirs

    print(f"Machine instructions in the main loop per million tensor-core FLOPs, for the {card.name}")
    print(f"{'work':<40}{'ottava':>9}{'Triton':>9}{'ratio':>7}")
    results = []
    for name in names:
        comparison = COMPARISONS[name]
        heads = {"num-attention-heads": SMALL_LAYER["hidden-size"] // (comparison.head_dim or 128)}
        products = [
            launch for launch in layer_step(ottava, card, SMALL_LAYER | heads, comparison.flags) if launch.flops()
        ]
        gemms = [launch for launch in products if launch.file.startswith("gemm")]
        if name == "block":
            # Both of wgrad's operands have a scale for each 1 x 128 values, which takes more work in any kernel.
            wgrads = [gemms[index] for index in WGRAD_POSITIONS]
            gemms = [launch for index, launch in enumerate(gemms) if index not in WGRAD_POSITIONS]
            results.append(compare("GEMM, block, wgrad", wgrads, "gemm_block_wgrad"))
        # Only the layer's four fprop GEMMs accumulate fast.
        results.append(compare(f"GEMM, {name}", gemms[:4] if name == "fp8-fast" else gemms, comparison.gemm))
        if comparison.head_dim:
            forward, dq, dkv = [launch for launch in products if launch.file.startswith("attention")]
            for part, launch in [("forward", forward), ("dq", dq), ("dkv", dkv)]:
                case = f"attention_{part}_{name}_{comparison.head_dim}"
                results.append(compare(f"attention {part}, {name}, head {comparison.head_dim}", [launch], case))
    return all(results)


def main() -> int:
    shared = argparse.ArgumentParser(add_help=False)
    shared.add_argument("--card", choices=CARDS, default="h100")
    shared.add_argument("--ottava", type=Path, default=ROOT / "target/release/ottava", help="the command to run")
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    layer = commands.add_parser("layer", parents=[shared], help="each launch of one training step")
    layer.add_argument("--opcodes", action="store_true", help="also list each launch's commonest opcodes, in millions")
    layer.add_argument("flags", nargs="*", help="after --, flags for `ottava bench layer`")
    loops = commands.add_parser("loops", parents=[shared], help="the main loops beside Triton's")
    loops.add_argument("--only", nargs="+", choices=COMPARISONS, default=list(COMPARISONS))
    args = parser.parse_args()

    if not PTXAS.exists():
        parser.error("the assembler is missing; run ptx/refresh --check, which installs it")
    if not args.ottava.is_file():
        parser.error(f"{args.ottava} is missing; run cargo build --release, or pass --ottava")
    if args.command == "layer":
        print_layer(args.ottava.resolve(), CARDS[args.card], args.flags, args.opcodes)
        return 0
    return int(not print_loops(args.ottava.resolve(), CARDS[args.card], args.only))


if __name__ == "__main__":
    sys.exit(main())
