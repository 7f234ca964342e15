"""`LayerNormLinear`."""

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed import ProcessGroup

from .._arguments import check_choice, check_sizes, refuse
from .._base import Options
from .._compile import graph_break
from .._leaf import Device, InitMethod
from .._parallel import TensorParallel
from .._scaling_state import GemmNames
from ._input_norm import WithInputNorm
from ._projection import ParametersSplit, WithProjection, arrange


class LayerNormLinear(WithInputNorm, WithProjection):
    """A norm and then a `Linear`, for which the norm's kernel also casts.

    It returns the output, then the bias if `return_bias`, and then the norm's output if `return_layernorm_output`. With
    `return_layernorm_output_gathered`, that covers the whole sequence, and its gradient is summed over the ranks.
    The `ub_` arguments and `symmetric_ar_type` are only hints for speed.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        eps: float = 1e-5,
        sequence_parallel: bool = False,
        fuse_wgrad_accumulation: bool = False,
        tp_group: ProcessGroup | None = None,
        tp_size: int = 1,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        init_method: InitMethod | None = None,
        bias: bool = True,
        normalization: str = "LayerNorm",
        return_bias: bool = False,
        params_dtype: torch.dtype | None = None,
        parallel_mode: str | None = None,
        return_layernorm_output: bool = False,
        return_layernorm_output_gathered: bool = False,
        parameters_split: ParametersSplit = None,
        zero_centered_gamma: bool = False,
        device: Device = None,
        ub_overlap_ag: bool = False,
        ub_overlap_rs: bool = False,
        ub_overlap_rs_dgrad: bool = False,
        ub_bulk_wgrad: bool = False,
        ub_bulk_dgrad: bool = False,
        ub_name: str | None = None,
        delay_wgrad_compute: bool = False,
        symmetric_ar_type: str | None = None,
        name: str | None = None,
        *,
        norm_bias: bool = True,
    ) -> None:
        parallel = TensorParallel.of(tp_group, tp_size)
        super().__init__(parallel, sequence_parallel, fuse_wgrad_accumulation, delay_wgrad_compute, name)
        check_sizes(in_features=in_features)
        # A norm needs all input features.
        check_choice("parallel_mode", parallel_mode, (None, "column"))
        if return_layernorm_output and return_layernorm_output_gathered and self.sequence_parallel:
            check_choice("parallel_mode", parallel_mode, ("column",))
        self.return_layernorm_output = return_layernorm_output
        self.return_layernorm_output_gathered = return_layernorm_output_gathered
        self._start([GemmNames()], device, params_dtype, get_rng_state_tracker)
        self._add_norm(in_features, normalization, eps, zero_centered_gamma, norm_bias)
        self._add_projection(in_features, out_features, init_method, bias, return_bias, parallel_mode, parameters_split)
        self._finish()

    def _options(self) -> Options:
        return {
            "module": "LayerNormLinear",
            "norm": self._norm_options(),
            "linear": self._projection_options(),
            "norm_output": self._norm_output(),
        }

    @graph_break
    def forward(
        self,
        inp: torch.Tensor,
        is_first_microbatch: bool | None = None,
        fp8_output: bool = False,
        fp8_grad: bool = False,
    ) -> torch.Tensor | tuple[torch.Tensor, ...]:
        if fp8_output or fp8_grad:
            refuse(fp8_output=fp8_output, fp8_grad=fp8_grad)
        return arrange(self._run((inp,), is_first_microbatch), self._returned_bias())
