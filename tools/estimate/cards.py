"""The rates that the estimate assumes for each card. docs/estimate.md gives their sources."""

from __future__ import annotations

from dataclasses import dataclass

# No kernel holds a data sheet's peak. These are the best published rates on an H100, as fractions of its peaks.
SUSTAINED_16_BIT = 795 / 989
SUSTAINED_FP8 = 1403 / 1979
SUSTAINED_ATTENTION = 625 / 989
SUSTAINED_DRAM = 0.9
L2_BYTES_PER_CYCLE = 5120
LAUNCH_SECONDS = 2e-6


@dataclass(frozen=True)
class Card:
    name: str
    capability: int
    sms: int
    hertz: float
    peak_16_bit_flops: float
    peak_fp8_flops: float
    """Zero if it has no FP8 tensor cores."""
    dram_bytes_per_second: float
    fp32_lanes: int
    """Per SM."""


CARDS = {
    "h100": Card("H100 SXM", 90, 132, 1.83e9, 989e12, 1979e12, 3.35e12, 128),
    "l40s": Card("L40S", 89, 142, 2.52e9, 362e12, 733e12, 0.864e12, 128),
    "a100": Card("A100 SXM 80GB", 80, 108, 1.41e9, 312e12, 0, 2.039e12, 64),
}
