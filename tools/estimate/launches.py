"""Reads the interpreter's profile, and works out the time that bounds each launch. docs/estimate.md has the method."""

from __future__ import annotations

import json
import math
import os
import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cards import (
    L2_BYTES_PER_CYCLE,
    LAUNCH_SECONDS,
    SUSTAINED_16_BIT,
    SUSTAINED_ATTENTION,
    SUSTAINED_DRAM,
    SUSTAINED_FP8,
    Card,
)
from machine_code import ROOT, BasicBlock, basic_blocks, block_executions, main_loop_blocks

SECTOR_BYTES = 32
# The kernel that ends a training step.
STEP_END = "next_step"
# The units with fewer lanes than the schedulers can feed.
FP32_OPCODES = re.compile(r"FADD|FMUL|FFMA|IMAD")
INTEGER_OPCODES = re.compile(r"IADD|VIADD|LEA|LOP|SHF\b|PRMT|SEL|FSEL|[IFH]SETP|V?[IFH]MNMX|F2FP|BMSK|SGXT")
SPECIAL_OPCODES = re.compile(r"MUFU|F2F\b|F2I|I2F\b|POPC|FLO")


@dataclass
class InstructionMix:
    """Executions by one warp each, of each opcode."""

    counts: Counter[str] = field(default_factory=Counter)

    def add(self, block: BasicBlock, executions: float) -> None:
        for instruction in block.instructions:
            self.counts[instruction.opcode] += round(executions)

    def total(self) -> int:
        return self.counts.total()

    def issue_cycles(self, card: Card) -> float:
        """On one SM, whose four schedulers each issue one instruction per cycle."""

        def cycles_of(opcodes: re.Pattern[str], lanes: int) -> float:
            return sum(count for opcode, count in self.counts.items() if opcodes.match(opcode)) * 32 / lanes

        fp32 = cycles_of(FP32_OPCODES, card.fp32_lanes)
        return max(self.total() / 4, fp32, cycles_of(INTEGER_OPCODES, 64), cycles_of(SPECIAL_OPCODES, 16))


@dataclass
class Launch:
    """The totals of a whole grid."""

    file: str
    kernel: str
    blocks: int
    dram_bytes: float
    l2_bytes: float
    fp8_flops: float = 0
    half_flops: float = 0
    main_loop_flops: float = 0
    everything: InstructionMix = field(default_factory=InstructionMix)
    main_loop: InstructionMix = field(default_factory=InstructionMix)
    between_main_loops: InstructionMix = field(default_factory=InstructionMix)
    """What the warps that multiply do outside their main loop, while the tensor cores wait for them."""

    def flops(self) -> float:
        return self.fp8_flops + self.half_flops

    def loop_instructions_per_mflop(self) -> float:
        return 1e6 * self.main_loop.total() / self.main_loop_flops if self.main_loop_flops else math.inf

    def bounds(self, card: Card) -> dict[str, float]:
        """The seconds that each resource needs."""
        # The share of the grid that the busiest SM gets.
        share = math.ceil(self.blocks / card.sms) / self.blocks

        def issue_seconds(mix: InstructionMix) -> float:
            return share * mix.issue_cycles(card) / card.hertz

        bounds = {
            "DRAM": self.dram_bytes / (SUSTAINED_DRAM * card.dram_bytes_per_second),
            "L2": self.l2_bytes / (L2_BYTES_PER_CYCLE * card.hertz),
            "issue": issue_seconds(self.everything),
        }
        if self.flops():
            sustained = SUSTAINED_ATTENTION if self.file.startswith("attention") else SUSTAINED_16_BIT
            products = self.half_flops / (sustained * card.peak_16_bit_flops)
            if self.fp8_flops:
                products += self.fp8_flops / (SUSTAINED_FP8 * card.peak_fp8_flops)
            bounds["tensor"] = share * card.sms * products + issue_seconds(self.between_main_loops)
        return bounds

    def seconds(self, card: Card) -> float:
        return LAUNCH_SECONDS + max(self.bounds(card).values())


def count_launch(record: dict[str, Any], folder: Path, card: Card) -> Launch:
    """Scales the blocks that the interpreter ran up to the grid."""
    scale = record["blocks"] / record["blocks_run"]
    launch = Launch(
        file=record["file"].split(".")[0],
        kernel=record["kernel"],
        blocks=record["blocks"],
        # A byte that is read again is taken to come from L2.
        dram_bytes=sum(min(size, scale * moved) for size, moved in record["traffic"]),
        l2_bytes=scale * SECTOR_BYTES * record["sectors"],
    )
    blocks = basic_blocks((folder / f"{record['module']}.ptx").read_text(), launch.kernel, card.capability)
    by_warp = [block_executions(blocks, {line: scale * n for line, n in warp}) for warp in record["executions"]]
    main_loop = main_loop_blocks(blocks, [sum(counts) for counts in zip(*by_warp, strict=True)])

    for executions in by_warp:
        flops_before = launch.flops()
        for block, count in zip(blocks, executions, strict=True):
            for instruction in block.instructions if count else []:
                if instruction.is_fp8_product():
                    launch.fp8_flops += count * instruction.tensor_flops()
                else:
                    launch.half_flops += count * instruction.tensor_flops()
        is_multiplying_warp = launch.flops() > flops_before

        for index, (block, count) in enumerate(zip(blocks, executions, strict=True)):
            launch.everything.add(block, count)
            if index in main_loop:
                launch.main_loop.add(block, count)
                launch.main_loop_flops += count * sum(instruction.tensor_flops() for instruction in block.instructions)
            elif is_multiplying_warp:
                launch.between_main_loops.add(block, count)
    return launch


def profile(card: Card, command: Sequence[str | Path], only_last_step: bool) -> list[Launch]:
    """Runs `command` on the interpreter."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        flags = ["--arch", f"sm_{card.capability}", "--memory", str(80 << 30), "--profile", name]
        # An installed cuBLASLt must not take GEMMs that the interpreter could not count.
        environment = os.environ | {"OTTAVA_NO_LIBRARY_SEARCH": "1"}
        run = subprocess.run([ROOT / "tools/ptx-sim/run", *flags, *command], env=environment, capture_output=True)
        if run.returncode != 0:
            raise SystemExit(f"{command[0]} failed on the interpreter:\n{run.stderr.decode()}")

        records = [json.loads(line) for line in (folder / "launches.jsonl").read_text().splitlines()]
        if only_last_step:
            # Between steps, the benchmark may measure the peak rate.
            records = [record for record in records if not record["file"].startswith("peak")]
            step_ends = [index for index, record in enumerate(records) if record["kernel"] == STEP_END]
            if len(step_ends) < 2:
                raise SystemExit("the estimate needs at least two training steps")
            records = records[step_ends[-2] + 1 : step_ends[-1] + 1]
        return [count_launch(record, folder, card) for record in records]
