"""`LayerNorm` and `RMSNorm`."""

import math
from collections.abc import Iterable
from typing import ClassVar

import torch

from .._arguments import check_sizes
from .._base import Options
from .._compile import graph_break
from .._leaf import Device, LeafModule, ParameterRole


def norm_options(normalization: str, eps: float, zero_centered_gamma: bool, has_bias: bool) -> Options:
    """The native options of a norm, whether it is a module or a part of one."""
    return {
        "normalization": normalization,
        "eps": eps,
        "zero_centered_gamma": bool(zero_centered_gamma),
        "bias": has_bias,
    }


class _Norm(LeafModule):
    _normalization: ClassVar[str]
    weight: torch.nn.Parameter

    def _create(
        self,
        shape: int | Iterable[int] | None,
        eps: float,
        sequence_parallel: bool | None,
        dtype: torch.dtype | None,
        zero_centered_gamma: bool,
        device: Device,
        has_bias: bool,
    ) -> None:
        if shape is None:
            raise TypeError(f"{type(self).__name__} needs normalized_shape")
        self.normalized_shape = tuple(shape) if isinstance(shape, Iterable) else (shape,)
        check_sizes(normalized_shape=min(self.normalized_shape, default=0))
        self.eps = eps
        self.zero_centered_gamma = zero_centered_gamma
        self._start([], device, dtype)
        is_partial = bool(sequence_parallel)
        gamma = ParameterRole(0.0 if zero_centered_gamma else 1.0, is_partial=is_partial)
        self._add_parameters({"weight": self.normalized_shape}, gamma)
        if has_bias:
            self._add_parameters({"bias": self.normalized_shape}, ParameterRole(0.0, is_partial=is_partial))
        self._finish()

    def _norm_options(self) -> Options:
        return norm_options(self._normalization, self.eps, self.zero_centered_gamma, has_bias="bias" in self._roles)

    def _options(self) -> Options:
        return {"module": "Norm", "size": math.prod(self.normalized_shape), "norm": self._norm_options()}

    def _parameters_for_call(self) -> list[torch.Tensor]:
        parameters = super()._parameters_for_call()
        return parameters if len(self.normalized_shape) == 1 else [parameter.flatten() for parameter in parameters]

    @graph_break
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        """Computes in the dtype of `torch.autocast`, or else in the weight's."""
        axes = len(self.normalized_shape)
        if axes == 1:
            return self._run((input,), dtype=self.weight.dtype)[0]
        if input.shape[-axes:] != self.normalized_shape:
            raise ValueError(f"the input has shape {list(input.shape)}; it must end in {list(self.normalized_shape)}")
        return self._run((input.flatten(-axes),), dtype=self.weight.dtype)[0].view(input.shape)

    def extra_repr(self) -> str:
        return f"{self.normalized_shape}, eps={self.eps}, zero_centered_gamma={self.zero_centered_gamma}"


class LayerNorm(_Norm):
    """Layer normalisation over the last axes, with the parameters `weight` and `bias`.

    `hidden_size` and `params_dtype` are earlier names of `normalized_shape` and `dtype`. `sequence_parallel` only tags
    the parameters, and `sm_margin` is a hint for speed.
    """

    _normalization = "LayerNorm"
    bias: torch.Tensor

    def __init__(
        self,
        normalized_shape: int | Iterable[int] | None = None,
        eps: float = 1e-5,
        sequence_parallel: bool | None = None,
        params_dtype: torch.dtype | None = None,
        zero_centered_gamma: bool = False,
        hidden_size: int | None = None,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
        sm_margin: int | dict[str, int] = 0,
        bias: bool = True,
    ) -> None:
        super().__init__()
        shape = hidden_size if normalized_shape is None else normalized_shape
        self._create(shape, eps, sequence_parallel, dtype or params_dtype, zero_centered_gamma, device, bias)
        if not bias:
            self._add_absent("bias")


class RMSNorm(_Norm):
    """Root mean square normalisation over the last axes, with the parameter `weight`. See `LayerNorm`."""

    _normalization = "RMSNorm"

    def __init__(
        self,
        normalized_shape: int | Iterable[int] | None = None,
        eps: float = 1e-5,
        sequence_parallel: bool | None = None,
        params_dtype: torch.dtype | None = None,
        zero_centered_gamma: bool = False,
        hidden_size: int | None = None,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
        sm_margin: int | dict[str, int] = 0,
    ) -> None:
        super().__init__()
        shape = hidden_size if normalized_shape is None else normalized_shape
        self._create(shape, eps, sequence_parallel, dtype or params_dtype, zero_centered_gamma, device, has_bias=False)
