"""Transformer Engine's PyTorch interface: `import ottava.pytorch as te`."""

from . import attention, distributed, fp8, module, quantization, utils
from ._devices import empty_cache, memory_allocated
from .alias import install_as_transformer_engine
from .attention import DotProductAttention, MultiheadAttention, RotaryPositionEmbedding
from .conversion import convert
from .distributed import checkpoint
from .module import GroupedLinear, LayerNorm, LayerNormLinear, LayerNormMLP, Linear, RMSNorm
from .quantization import (
    autocast,
    fp8_autocast,
    fp8_model_init,
    get_default_recipe,
    is_fp8_available,
    is_fp8_block_scaling_available,
    is_mxfp8_available,
    is_nvfp4_available,
    quantized_model_init,
)
from .transformer import TransformerLayer
from .utils import get_device_compute_capability, is_bf16_available

__all__ = [
    "DotProductAttention",
    "GroupedLinear",
    "LayerNorm",
    "LayerNormLinear",
    "LayerNormMLP",
    "Linear",
    "MultiheadAttention",
    "RMSNorm",
    "RotaryPositionEmbedding",
    "TransformerLayer",
    "attention",
    "autocast",
    "checkpoint",
    "convert",
    "distributed",
    "empty_cache",
    "fp8",
    "fp8_autocast",
    "fp8_model_init",
    "get_default_recipe",
    "get_device_compute_capability",
    "install_as_transformer_engine",
    "is_bf16_available",
    "is_fp8_available",
    "is_fp8_block_scaling_available",
    "is_mxfp8_available",
    "is_nvfp4_available",
    "memory_allocated",
    "module",
    "quantization",
    "quantized_model_init",
    "utils",
]
