"""Removes each fence, wait and barrier of the committed PTX in turn, and lists those whose loss fails no GPU test.

The interpreter does the removing, while the tests run once. Each that no test misses needs a comment in cuda/ that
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
from dataclasses import dataclass, replace
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
NVCC = ROOT / "target/nvcc/nvidia/cu13/bin/nvcc"
# One name per line, for each instruction that needs no more trials. The interpreter appends those that it catches.
RESULTS = ROOT / "target/removed-barriers.txt"
TESTS = ["cargo", "test", "--no-fail-fast", "--test", "api", "--test", "commands", "--", "gpu"]
SYNC_INSTRUCTION = re.compile(
    r"\s*(?:@\S+ )?((?:bar|fence|membar|ld\.acquire|mbarrier\.try_wait|cp\.async\.(?:bulk\.)?(?:commit|wait)"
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
        """Whether the comment right above it says why no test needs it."""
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


def sync_instructions(label: str, ptx: str) -> list[Instruction]:
    """The fences, waits and barriers. They have their source only if `ptx` has line information."""
    files = {number: Path(path) for number, path in re.findall(r'\.file\s+(\d+) "([^"]+)"', ptx)}
    found: list[Instruction] = []
    # For each "file line column" of a `.loc`: itself, and then all that it was inlined at.
    inline_stacks: dict[str, list[str]] = {}
    locations: list[str] = []
    kernel = ""
    first_line = 0
    lines = ptx.splitlines()
    for number, line in enumerate(lines):
        if entry := re.match(r"\.visible \.entry (\w+)", line):
            kernel = entry[1]
            first_line = number
        elif location := LOCATION.match(line):
            locations = inline_stacks[location[1]] = [location[1], *inline_stacks.get(location[2], [])]
        # The second try of a wait for an mbarrier is part of the same wait.
        elif (sync := SYNC_INSTRUCTION.match(line)) and lines[number - 1] != "AGAIN:":
            source = [SourceLine(files[file], int(at)) for file, at, _ in map(str.split, locations)]
            in_our_kernels = tuple(line for line in source if line.path.parent == ROOT / "cuda")
            found.append(Instruction(f"{label} {kernel} {number - first_line}", sync[1], in_our_kernels))
    return found


def with_sources(path: Path) -> list[Instruction]:
    """The committed PTX has no line information, so the file is compiled again."""
    committed = sync_instructions(path.stem, path.read_text())
    if not committed:
        return []
    name, target = path.stem.split(".sm_")
    flags = ["-ptx", "-O3", "-std=c++17", "-lineinfo", f"-arch=compute_{target}", "-o", "-"]
    ptx = subprocess.run([NVCC, *flags, ROOT / f"cuda/{name}.cu"], check=True, stdout=subprocess.PIPE, text=True).stdout
    located = sync_instructions(path.stem, ptx)
    if [instruction.opcode for instruction in located] != [instruction.opcode for instruction in committed]:
        sys.exit(f"{path.name} is stale; run ptx/refresh")
    return [replace(old, source=new.source) for old, new in zip(committed, located, strict=True)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--resume", action="store_true", help="keep what the last run caught, if ptx/ is as it was")
    args = parser.parse_args()
    instructions: list[Instruction] = []
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for found in pool.map(with_sources, sorted(ROOT.glob("ptx/*.ptx"))):
            instructions += found
    explained = {
        instruction.name for instruction in instructions if any(line.is_explained() for line in instruction.source)
    }
    with RESULTS.open("a" if args.resume else "w") as results:
        results.writelines(f"{name}\n" for name in explained)
    tests = subprocess.run(TESTS, cwd=ROOT, env=os.environ | {"PTX_SIM_REMOVALS": str(RESULTS)})

    caught_or_explained = set(RESULTS.read_text().splitlines())
    missed = [instruction for instruction in instructions if instruction.name not in caught_or_explained]
    copies = Counter(instruction.source for instruction in instructions)
    for source in dict.fromkeys(instruction.source for instruction in missed):
        missed_copies = [instruction for instruction in missed if instruction.source == source]
        place = ", from ".join(map(str, source))
        print(f"{missed_copies[0].opcode} at {place}: {len(missed_copies)} of {copies[source]} copies")
        print(*(f"    {instruction.name}" for instruction in missed_copies), sep="\n")
    caught = len(instructions) - len(explained) - len(missed)
    print(
        f"{len(instructions)} removals: {caught} caught, {len(explained)} explained by a comment, {len(missed)} missed"
    )
    return int(bool(missed) or tests.returncode != 0)


if __name__ == "__main__":
    sys.exit(main())
