"""Turns the interpreter's counts of PTX lines into counts of machine instructions, by the disassembly's line table."""

from __future__ import annotations

import functools
import hashlib
import re
import statistics
import subprocess
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import networkx

ROOT = Path(__file__).resolve().parents[2]
# ptx/refresh installs these.
TOOLS = ROOT / "target/nvcc"
PTXAS = TOOLS / "nvidia/cu13/bin/ptxas"
HOPPER_PTXAS = TOOLS / "12.9/nvidia/cuda_nvcc/bin/ptxas"
NVDISASM = TOOLS / "nvidia/cu13/bin/nvdisasm"
CACHE = ROOT / "target/estimate"

INSTRUCTION = re.compile(r"\s+/\*[0-9a-f]+\*/\s+(?P<guard>@\S+ )?(?P<opcode>[\w.]+)(?P<operands>.*);")
MMA = re.compile(r"([HQ])MMA\.168(\d+)")
WGMMA = re.compile(r"([HQ])GMMA\.64x(\d+)x(\d+)")
PRODUCT = re.compile(r"[HQ]G?MMA")
CP_ASYNC = re.compile(r"LDGSTS")
# What a producer warp does: a TMA load, or an arrival at an mbarrier.
FILLS_STAGE = re.compile(r"UTMALDG|SYNCS\.ARRIVE")
# The assembler moves arithmetic out of loops, but leaves these where the PTX has them.
UNMOVED = re.compile(r"BRA|EXIT|BAR|LDG|STG|LDS|STS|ATOM|RED|SHFL|SYNCS|UTMA|WARPGROUP|[HQ]G?MMA")
ENDS_BLOCK = re.compile(r"BRA|EXIT")
# An inner loop with fewer iterations than this is part of one main loop with the loop around it.
MIN_TRIP_COUNT = 5
# One producer warp feeds eight others, and may serve several of their iterations at once.
MIN_PRODUCER_SHARE = 1 / 36


@dataclass(frozen=True)
class Instruction:
    opcode: str
    ptx_line: int
    is_predicated: bool
    branch_target: str | None

    def tensor_flops(self) -> int:
        """For one warp, which computes 16 rows."""
        if shape := WGMMA.match(self.opcode):
            return 2 * 16 * int(shape[2]) * int(shape[3])
        if shape := MMA.match(self.opcode):
            return 2 * 16 * 8 * int(shape[2])
        return 0

    def is_fp8_product(self) -> bool:
        return self.opcode.startswith(("QMMA", "QGMMA"))


@dataclass
class BasicBlock:
    label: str | None = None
    instructions: list[Instruction] = field(default_factory=list)

    def unmoved_lines(self) -> list[int]:
        unmoved = [instruction for instruction in self.instructions if UNMOVED.match(instruction.opcode)]
        # A predicated instruction may come from a branch of the PTX that the warp skipped.
        unconditional = [instruction for instruction in unmoved if not instruction.is_predicated]
        return [instruction.ptx_line for instruction in unconditional or unmoved[-1:]]


def disassemble(ptx: str, kernel: str, capability: int) -> str:
    is_hopper_only = ".target sm_90a" in ptx
    architecture = "sm_90a" if is_hopper_only else f"sm_{capability}"
    stem = CACHE / hashlib.sha256(f"{architecture} {kernel} {ptx}".encode()).hexdigest()
    listing = stem.with_suffix(".sass")
    if not listing.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        source = stem.with_suffix(".ptx")
        cubin = stem.with_suffix(".cubin")
        source.write_text(ptx)
        ptxas = HOPPER_PTXAS if is_hopper_only else PTXAS
        flags = [f"-arch={architecture}", "-lineinfo", f"--entry={kernel}"]
        subprocess.run([ptxas, *flags, source, "-o", cubin], check=True, capture_output=True)
        command = [str(NVDISASM), "--print-code", "--print-line-info-ptx", str(cubin)]
        listing.write_bytes(subprocess.run(command, check=True, capture_output=True).stdout)
        source.unlink()
        cubin.unlink()
    return listing.read_text()


@functools.cache
def basic_blocks(ptx: str, kernel: str, capability: int) -> list[BasicBlock]:
    blocks = [BasicBlock()]
    ptx_line = 0
    for line in disassemble(ptx, kernel, capability).splitlines():
        if line.startswith("$"):
            # The subroutines that follow a kernel are the rare paths of divisions and square roots.
            break
        if location := re.search(r'"\.nv_debug_ptx_txt[^"]*", line (\d+)', line):
            ptx_line = int(location[1])
        elif label := re.match(r"(\.L_x_\d+):", line):
            blocks.append(BasicBlock(label[1]))
        elif parts := INSTRUCTION.match(line):
            opcode = parts["opcode"]
            target = re.search(r"\.L_x_\d+", parts["operands"]) if opcode.startswith("BRA") else None
            # A branch can also have its condition as an operand.
            is_predicated = bool(parts["guard"]) or (target is not None and "," in parts["operands"])
            blocks[-1].instructions.append(Instruction(opcode, ptx_line, is_predicated, target[0] if target else None))
            if ENDS_BLOCK.match(opcode):
                blocks.append(BasicBlock())
    return [block for block in blocks if block.instructions or block.label]


def block_executions(blocks: list[BasicBlock], line_counts: Mapping[int, float]) -> list[float]:
    """How often each basic block runs, given how often each line of the PTX does."""
    # If the assembler has copied a product, as when it unrolls a loop, the copies share that line's executions.
    copies = Counter(line for block in blocks for line in {i.ptx_line for i in block.instructions if i.tensor_flops()})
    executions: list[float] = []
    for block in blocks:
        products = [instruction.ptx_line for instruction in block.instructions if instruction.tensor_flops()]
        lines = products or block.unmoved_lines() or [instruction.ptx_line for instruction in block.instructions]
        count = statistics.median_low([line_counts.get(line, 0) / max(copies[line], 1) for line in lines] or [0])
        if executions and block.label is None and not products:
            # It can be reached only through the block before it.
            count = min(count, executions[-1])
        executions.append(count)
    return executions


def natural_loops(blocks: list[BasicBlock], executions: list[float]) -> dict[int, set[int]]:
    """The blocks of each loop that ran, by the index of its header."""
    label_index = {block.label: index for index, block in enumerate(blocks)}
    graph = networkx.DiGraph()
    for index, block in enumerate(blocks):
        last = block.instructions[-1] if block.instructions else None
        if last and last.branch_target in label_index:
            graph.add_edge(index, label_index[last.branch_target])
        if last is None or last.is_predicated or not ENDS_BLOCK.match(last.opcode):
            graph.add_edge(index, index + 1)

    dominator_tree = networkx.DiGraph(
        (parent, child) for child, parent in networkx.immediate_dominators(graph, 0).items()
    )
    loops: dict[int, set[int]] = {}
    for latch, header in graph.edges:
        is_back_edge = (
            header in dominator_tree and latch in dominator_tree and networkx.has_path(dominator_tree, header, latch)
        )
        if is_back_edge and executions[header] > 0:
            body = (
                set() if latch == header else networkx.ancestors(networkx.restricted_view(graph, [header], []), latch)
            )
            loops.setdefault(header, {header}).update(body, {latch})
    return loops


def main_loop_blocks(blocks: list[BasicBlock], executions: list[float]) -> set[int]:
    """The blocks of the innermost loop around each product, and of the loops that feed those."""
    loops = natural_loops(blocks, executions)

    def innermost_loops(opcodes: re.Pattern[str]) -> set[int]:
        headers = set()
        for index, block in enumerate(blocks):
            if executions[index] and any(opcodes.match(instruction.opcode) for instruction in block.instructions):
                enclosing = [header for header, body in loops.items() if index in body]
                headers.update(sorted(enclosing, key=lambda header: len(loops[header]))[:1])
        return headers

    multiplying = innermost_loops(PRODUCT)
    # Other loops with cp.async belong to an epilogue.
    loading = {header for header in innermost_loops(CP_ASYNC) if loops[header] & multiplying}
    headers = multiplying | loading | innermost_loops(FILLS_STAGE)

    # A loop over tiles is the innermost one of a peeled first iteration, and of whatever signals an epilogue.
    busiest = max((executions[header] for header in multiplying), default=0)

    def is_loop_over_tiles(header: int) -> bool:
        if header not in multiplying and executions[header] < MIN_PRODUCER_SHARE * busiest:
            return True
        return any(executions[inner] >= MIN_TRIP_COUNT * executions[header] for inner in headers & loops[header])

    return {index for header in headers if not is_loop_over_tiles(header) for index in loops[header]}
