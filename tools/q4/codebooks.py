"""Fits the codebooks of q4 by k-means, and prints them as Rust: python codebooks.py > src/tensor/q4/codebooks.rs

The blocks are synthetic, so the codebooks favour no model. Other codebooks would change every q4 model's outputs.
"""

from __future__ import annotations

import torch

CODEBOOKS = 128
LEVELS = 16
BLOCK = 32
# A block's values are counted in units of which this many make its scale.
UNITS = 128
SAMPLES = 400_000
ITERATIONS = 60
HEADER = """\
//! The codebooks of q4. `tools/q4/codebooks.py` writes this file.

/// The levels of each codebook, in rising order.
pub static CODEBOOKS: [[i8; super::LEVELS]; super::CODEBOOK_COUNT] = ["""


def sample_blocks() -> torch.Tensor:
    """Blocks from normal to heavy-tailed, in units, and with their largest magnitude positive."""
    tail = 0.45 * torch.rand(SAMPLES, 1)
    blocks = torch.randn(SAMPLES, BLOCK) * torch.exp(tail * torch.randn(SAMPLES, BLOCK)) * 2 ** torch.rand(SAMPLES, 1)
    extreme = blocks.gather(1, blocks.abs().argmax(1, keepdim=True))
    # A scale is the largest magnitude, rounded up to three significant bits.
    mantissa, exponent = torch.frexp(extreme.abs())
    scale = torch.ldexp(torch.ceil(8 * mantissa) / 8, exponent)
    return blocks * UNITS / (scale * extreme.sign())


def initial_codebooks() -> torch.Tensor:
    """Cubic curves with random ends, bends and offsets."""
    even = torch.linspace(-1, 1, LEVELS)
    bend = 0.1 + 0.5 * torch.rand(CODEBOOKS, 1)
    curve = (1 - bend) * even + bend * even**3
    high = 2 ** (-torch.rand(CODEBOOKS, 1) / 4)
    low = high * (0.5 + 0.5 * torch.rand(CODEBOOKS, 1))
    offset = 0.08 * (torch.rand(CODEBOOKS, 1) - 0.5) * (1 - even.abs())
    return UNITS * (torch.where(curve > 0, curve * high, curve * low) + offset)


def improve(codebooks: torch.Tensor, blocks: torch.Tensor, importance: torch.Tensor) -> torch.Tensor:
    """Gives each block its best codebook, and moves each level to the mean of the values that it stands for."""
    bins = blocks.round().long() + UNITS
    squared_errors, codes = ((torch.arange(-UNITS, UNITS + 1)[:, None, None] - codebooks) ** 2).min(2)
    errors = torch.nn.functional.embedding_bag(bins, squared_errors, per_sample_weights=importance, mode="sum")
    chosen = errors.argmin(1, keepdim=True)
    levels = (chosen * LEVELS + codes[bins, chosen]).flatten()
    counts = torch.bincount(levels, importance.flatten(), codebooks.numel()).view_as(codebooks)
    sums = torch.bincount(levels, (importance * blocks).flatten(), codebooks.numel()).view_as(codebooks)
    return torch.where(counts > 0, sums / counts, codebooks).sort(1).values


def main() -> None:
    torch.manual_seed(0)
    blocks = sample_blocks()
    importance = torch.exp(0.7 * torch.randn(SAMPLES, BLOCK))
    codebooks = initial_codebooks()
    for _ in range(ITERATIONS):
        codebooks = improve(codebooks, blocks, importance)
    print(HEADER)
    for levels in codebooks.round().clamp(1 - UNITS, UNITS - 1).long().tolist():
        print(f"    {levels},")
    print("];")


if __name__ == "__main__":
    main()
