"""Writes what other projects' quantisers make of our inputs: python make_fp4_casts.py TRANSFORMER_ENGINE_CHECKOUT FILE

NVFP4 comes from Transformer Engine's reference quantiser, which needs no GPU, and MXFP4 from torchao 0.18.
Each copy has a code per byte, and lies as the input does.
"""

from __future__ import annotations

import importlib
import sys
import types
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import to_mx

ROWS = 64
COLUMNS = 96


class Quantizer:
    """Stands in for the base class, which needs Transformer Engine's compiled extension."""

    def __init__(self, rowwise: bool, columnwise: bool) -> None:
        self.rowwise_usage = rowwise
        self.columnwise_usage = columnwise


def import_reference(checkout: Path) -> Any:
    for name in ("transformer_engine", "transformer_engine.pytorch", "transformer_engine.pytorch.custom_recipes"):
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = [str(checkout.joinpath(*name.split(".")))]
    stand_ins: dict[str, dict[str, Any]] = {
        "quantized_tensor": {"Quantizer": Quantizer, "QuantizedTensorStorage": object},
        "custom_recipes.gemm": {"MMParams": object, "GEMMType": types.SimpleNamespace(FPROP=None)},
    }
    for name, contents in stand_ins.items():
        module = sys.modules[f"transformer_engine.pytorch.{name}"] = types.ModuleType(name)
        vars(module).update(contents)
    return importlib.import_module("transformer_engine.pytorch.custom_recipes.reference_nvfp4")


def make_input() -> Tensor:
    """Rows of many sizes, with ties, a tile of zeros, and a tile so small that its NVFP4 scale is zero."""
    torch.manual_seed(0)
    x = torch.randn(ROWS, COLUMNS) * (1.5 * torch.randn(ROWS, 1)).exp().clamp(max=20)
    x[5, 7] = 84  # with this amax, NVFP4's tensor scale is a power of two
    x[6, :32] = torch.arange(-24, 24, 1.5).round() / 4
    x[16:32, 32:48] = 0
    x[32:48, :16] *= 1e-8
    return x.clamp(-84, 84)


def unpacked(codes: Tensor) -> Tensor:
    return torch.stack([codes & 0xF, codes >> 4], dim=-1).flatten(-2)


def copies(name: str, by_direction: dict[str, tuple[Tensor, Tensor]]) -> dict[str, Tensor]:
    """Both projects give the columnwise copy transposed."""
    tensors = {}
    for direction, (codes, scales) in by_direction.items():
        for part, tensor in (("codes", unpacked(codes.view(torch.uint8))), ("scales", scales.view(torch.uint8))):
            tensors[f"{name}.{direction}.{part}"] = (tensor if direction == "rowwise" else tensor.T).contiguous()
    return tensors


def nvfp4(reference: Any, name: str, x: Tensor, **options: Any) -> dict[str, Tensor]:
    quantizer = reference.NVFP4QuantizerRef(dtype=None, **options)
    codes, scales, codes_t, scales_t, amax, amax_t = quantizer._quantize(x)
    amaxes = {f"{name}.rowwise.amax": amax.clone(), f"{name}.columnwise.amax": amax_t.clone()}
    return copies(name, {"rowwise": (codes, scales), "columnwise": (codes_t, scales_t)}) | amaxes


def mxfp4(name: str, x: Tensor, mode: Any) -> dict[str, Tensor]:
    def cast(matrix: Tensor) -> tuple[Tensor, Tensor]:
        scales, codes = to_mx(matrix.contiguous(), torch.float4_e2m1fn_x2, 32, mode)
        return codes, scales.reshape(len(matrix), -1)

    return copies(name, {"rowwise": cast(x), "columnwise": cast(x.T)})


if __name__ == "__main__":
    reference = import_reference(Path(sys.argv[1]))
    tensors = {"input": make_input()}
    for dtype in ("float32", "bfloat16"):
        x = tensors["input"].to(getattr(torch, dtype))
        tensors |= nvfp4(reference, f"{dtype}.nvfp4", x)
        tensors |= nvfp4(reference, f"{dtype}.nvfp4-square", x, quant_tile_shape=(16, 16))
        tensors |= mxfp4(f"{dtype}.mxfp4-up", x, ScaleCalculationMode.RCEIL)
        tensors |= mxfp4(f"{dtype}.mxfp4-down", x, ScaleCalculationMode.FLOOR)
    # Transformer Engine has the transform only for bfloat16.
    tensors |= nvfp4(reference, "bfloat16.nvfp4-hadamard", tensors["input"].bfloat16(), with_rht=True)
    save_file(tensors, sys.argv[2])
