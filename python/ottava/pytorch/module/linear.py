"""`Linear`."""

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed import ProcessGroup

from .._arguments import refuse
from .._base import Options
from .._compile import graph_break
from .._leaf import Device, InitMethod
from .._parallel import TensorParallel
from .._scaling_state import GemmNames
from ._projection import ParametersSplit, WithProjection, arrange


class Linear(WithProjection):
    """`inp @ weight.T + bias`, in FP8 within `autocast`. The sizes are those over all tensor-parallel ranks.

    It returns the output, and then the bias if `return_bias`. The `ub_` arguments, `symmetric_ar_type` and
    `save_original_input` are only hints for speed.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        sequence_parallel: bool = False,
        fuse_wgrad_accumulation: bool = False,
        tp_group: ProcessGroup | None = None,
        tp_size: int = 1,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        rng_tracker_name: str | None = None,
        init_method: InitMethod | None = None,
        bias: bool = True,
        return_bias: bool = False,
        params_dtype: torch.dtype | None = None,
        parallel_mode: str | None = None,
        parameters_split: ParametersSplit = None,
        device: Device = None,
        ub_overlap_ag: bool = False,
        ub_overlap_rs: bool = False,
        ub_overlap_rs_dgrad: bool = False,
        ub_bulk_dgrad: bool = False,
        ub_bulk_wgrad: bool = False,
        ub_name: str | None = None,
        delay_wgrad_compute: bool = False,
        symmetric_ar_type: str | None = None,
        save_original_input: bool = False,
        name: str | None = None,
    ) -> None:
        parallel = TensorParallel.of(tp_group, tp_size)
        super().__init__(parallel, sequence_parallel, fuse_wgrad_accumulation, delay_wgrad_compute, name)
        self._start([GemmNames()], device, params_dtype, get_rng_state_tracker, rng_tracker_name)
        self._add_projection(in_features, out_features, init_method, bias, return_bias, parallel_mode, parameters_split)
        self._finish()

    def _options(self) -> Options:
        return {"module": "Linear", "linear": self._projection_options()}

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
