"""The two FP4 recipes, written for clarity. Like those of `fp8.py`, they return operands quantised and dequantised."""

from __future__ import annotations

import torch
from torch import Tensor

E2M1_MAX = 6.0
E4M3_MAX = 448.0
F32_MAX = torch.finfo(torch.float32).max
BLOCK_SIZES = {"nvfp4": 16, "mxfp4": 32}
HADAMARD_SIGNS = (1, 1, 1, -1, 1, -1, -1, -1, -1, -1, -1, 1, -1, 1, -1, -1)


def round_to_e2m1(x: Tensor) -> Tensor:
    """To the nearest of 0, 0.5, 1, 1.5, 2, 3, 4 and 6, with ties to the even code."""
    step = torch.where(x.abs() < 2, 0.5, torch.where(x.abs() < 4, 1.0, 2.0))
    return ((x / step).round() * step).clamp(-E2M1_MAX, E2M1_MAX)


def nvfp4_scales(block_amaxes: Tensor) -> Tensor:
    """What each block's codes are multiplied by: its E4M3 scale times the tensor's."""
    amax = block_amaxes.max()
    encode_scale = torch.div(E2M1_MAX * E4M3_MAX, amax).clamp(max=F32_MAX) if amax > 0 else torch.tensor(1.0)
    block_scales = (block_amaxes * (encode_scale * (1 / E2M1_MAX))).clamp(max=E4M3_MAX).to(torch.float8_e4m3fn)
    return block_scales.float() * encode_scale.reciprocal()


def mxfp4_scales(block_amaxes: Tensor) -> Tensor:
    """The smallest power of two that clips nothing."""
    return (block_amaxes * (1 / E2M1_MAX)).double().log2().ceil().clamp(-127, 127).exp2().float()


def round_trip(x: Tensor, kind: str, rows: int, columns: int) -> Tensor:
    """One scale per tile. A ragged last tile counts as padded with zeros."""
    height, width = x.shape
    padded = torch.nn.functional.pad(x.float(), (0, -width % columns, 0, -height % rows))
    tiles = padded.reshape(padded.shape[0] // rows, rows, -1, columns)
    amaxes = tiles.abs().amax(dim=(1, 3), keepdim=True)
    scales = nvfp4_scales(amaxes) if kind == "nvfp4" else mxfp4_scales(amaxes)
    codes = round_to_e2m1(tiles * scales.reciprocal().clamp(max=F32_MAX))
    return (codes.to(x.dtype) * scales.to(x.dtype)).reshape(padded.shape)[:height, :width]


def hadamard_transform(x: Tensor) -> Tensor:
    """Mixes each run of 16 rows, after padding them with zeros. The matrix is orthogonal."""
    size = len(HADAMARD_SIGNS)
    entries = [[sign * (-1) ** (i & j).bit_count() / 4 for i, sign in enumerate(HADAMARD_SIGNS)] for j in range(size)]
    runs = torch.nn.functional.pad(x, (0, 0, 0, -len(x) % size)).unflatten(0, (-1, size))
    return torch.matmul(torch.tensor(entries, dtype=x.dtype), runs).flatten(0, 1)


def cast(x: Tensor, kind: str, role: str, has_transform: bool, has_square_tiles: bool) -> tuple[Tensor, Tensor]:
    """The rowwise copy and the columnwise one, rounded to nearest."""
    size = BLOCK_SIZES[kind]
    if role == "weight" and has_square_tiles:
        both = round_trip(x, kind, size, size)
        return both, both
    columnwise = hadamard_transform(x) if has_transform and role != "weight" else x
    return round_trip(x, kind, 1, size), round_trip(columnwise, kind, size, 1)
