"""Removes each fence, wait and barrier of the committed PTX in turn, and lists those whose loss fails no GPU test.

The interpreter does the removing, while the tests run once. One that it does not miss needs a comment in cuda/ that
starts with "Unchecked:" or "Redundant:". Run ptx/refresh first, which installs the compiler.
"""

from __future__ import annotations

import argparse
import os
import re
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
NVCC = ROOT / "target/nvcc/nvidia/cu13/bin/nvcc"
SETTLED = ROOT / "target/removed-barriers.txt"
TESTS = ["cargo", "test", "--no-fail-fast", "--test", "api", "--test", "commands", "--", "gpu"]
ORDERING = re.compile(
    r"\s*(?:@\S+ )?((?:bar|fence|membar|mbarrier\.try_wait|cp\.async\.(?:bulk\.)?(?:commit|wait)"
    r"|wgmma\.(?:fence|commit|wait))[\w.:]*)"
)
LOCATION = re.compile(r"\s*\.loc\s+(\d+ \d+ \d+)(?:.*inlined_at (\d+ \d+ \d+))?")


@dataclass(frozen=True)
class SourceLine:
    path: Path
    number: int

    def __str__(self) -> str:
        return f"{self.path.name}:{self.number}"

    def is_explained(self) -> bool:
        above = reversed(self.path.read_text().splitlines()[: self.number - 1])
        for line in above:
            if not line.lstrip().startswith("//"):
                return False
            if re.search("// (Unchecked|Redundant):", line):
                return True
        return False


@dataclass(frozen=True)
class Instruction:
    name: str
    """As the interpreter knows it: the file, the kernel, and the line within that."""
    opcode: str
    source: tuple[SourceLine, ...]
    """Its own line, and then those that it was inlined at."""


def instructions(label: str, ptx: str) -> list[Instruction]:
    """They have their source only if `ptx` has line information."""
    files = {number: Path(path) for number, path in re.findall(r'\.file\s+(\d+) "([^"]+)"', ptx)}
    found: list[Instruction] = []
    callers: dict[str, list[str]] = {}
    places: list[str] = []
    kernel, first_line = "", 0
    lines = ptx.splitlines()
    for number, line in enumerate(lines):
        if entry := re.match(r"\.visible \.entry (\w+)", line):
            kernel, first_line = entry[1], number
        elif location := LOCATION.match(line):
            places = callers[location[1]] = [location[1], *callers.get(location[2], [])]
        # The second try of a wait for an mbarrier is part of the same wait.
        elif (ordering := ORDERING.match(line)) and lines[number - 1] != "AGAIN:":
            source = [SourceLine(files[file], int(at)) for file, at, _ in map(str.split, places)]
            ours = tuple(line for line in source if line.path.parent == ROOT / "cuda")
            found.append(Instruction(f"{label} {kernel} {number - first_line}", ordering[1], ours))
    return found


def with_sources(path: Path) -> list[Instruction]:
    """The committed PTX has no line information, so the file is compiled again."""
    committed = instructions(path.stem, path.read_text())
    if not committed:
        return []
    name, target = path.stem.split(".sm_")
    flags = ["-ptx", "-O3", "-std=c++17", "-lineinfo", f"-arch=compute_{target}", "-o", "-"]
    ptx = subprocess.run([NVCC, *flags, ROOT / f"cuda/{name}.cu"], check=True, stdout=subprocess.PIPE, text=True).stdout
    located = instructions(path.stem, ptx)
    if [each.opcode for each in located] != [each.opcode for each in committed]:
        sys.exit(f"{path.name} is stale; run ptx/refresh")
    return [Instruction(ours.name, ours.opcode, theirs.source) for ours, theirs in zip(committed, located, strict=True)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--resume", action="store_true", help="keep what the last run caught, if ptx/ is as it was")
    args = parser.parse_args()
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        every = [each for found in pool.map(with_sources, sorted(ROOT.glob("ptx/*.ptx"))) for each in found]
    explained = {each.name for each in every if any(line.is_explained() for line in each.source)}
    with SETTLED.open("a" if args.resume else "w") as settled:
        settled.writelines(f"{name}\n" for name in explained)
    tests = subprocess.run(TESTS, cwd=ROOT, env=os.environ | {"PTX_SIM_REMOVALS": str(SETTLED)})

    caught_or_explained = set(SETTLED.read_text().splitlines())
    missed = [each for each in every if each.name not in caught_or_explained]
    copies = Counter(each.source for each in every)
    for source in dict.fromkeys(each.source for each in missed):
        alike = [each for each in missed if each.source == source]
        print(f"{alike[0].opcode} at {', from '.join(map(str, source))}: {len(alike)} of {copies[source]} copies")
        print(*(f"    {each.name}" for each in alike), sep="\n")
    caught = len(every) - len(explained) - len(missed)
    print(f"{len(every)} removals: {caught} caught, {len(explained)} explained by a comment, {len(missed)} missed")
    return int(bool(missed) or tests.returncode != 0)


if __name__ == "__main__":
    sys.exit(main())
