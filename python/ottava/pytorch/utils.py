"""The helpers of `transformer_engine.pytorch.utils` that scripts use."""

import math
from collections.abc import Callable
from functools import partial

import torch


def init_method_normal(sigma: float) -> Callable[[torch.Tensor], torch.Tensor]:
    return partial(torch.nn.init.normal_, mean=0.0, std=sigma)


def scaled_init_method_normal(sigma: float, num_layers: int) -> Callable[[torch.Tensor], torch.Tensor]:
    """GPT-2's initialisation of the linears that write to the residual stream, of which a layer has two."""
    return init_method_normal(sigma / math.sqrt(2 * num_layers))


def attention_mask_func(attention_scores: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
    """Hides the scores at which the mask is true, in place."""
    return attention_scores.masked_fill_(attention_mask, -10000.0)


def get_device_compute_capability() -> tuple[int, int]:
    """That of the current GPU, or (0, 0) without one."""
    return torch.cuda.get_device_capability() if torch.cuda.is_available() else (0, 0)


def is_bf16_available(return_reason: bool = False) -> bool | tuple[bool, str]:
    """Every device that ottava runs on has bfloat16."""
    return (True, "") if return_reason else True
