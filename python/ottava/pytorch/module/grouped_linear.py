"""`GroupedLinear`."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch.distributed import ProcessGroup

from .._arguments import check_choice, check_sizes, refuse
from .._base import Options
from .._compile import graph_break
from .._leaf import DEFAULT_INIT, Device, InitMethod, LeafModule, ParameterRole
from .._parallel import TensorParallel
from .._scaling_state import GemmNames


class GroupedLinear(LeafModule):
    """One linear for each group of consecutive rows, with the parameters `weight0`, `bias0` and so on.

    `parallel_mode` only changes their shapes, and no collective runs. The `ub_` arguments, `save_original_input` and
    `use_grouped_tensor` are only hints for speed.
    """

    def __init__(
        self,
        num_gemms: int,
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
        device: Device = None,
        ub_overlap_rs: bool = False,
        ub_overlap_ag: bool = False,
        ub_name: str | None = None,
        delay_wgrad_compute: bool = False,
        save_original_input: bool = False,
        single_grouped_weight: bool = False,
        single_grouped_bias: bool = False,
        name: str | None = None,
        use_grouped_tensor: bool | None = None,
    ) -> None:
        parallel = TensorParallel.of(tp_group, tp_size)
        super().__init__(parallel, sequence_parallel, fuse_wgrad_accumulation, delay_wgrad_compute, name)
        refuse(single_grouped_weight=single_grouped_weight, single_grouped_bias=single_grouped_bias)
        check_sizes(num_gemms=num_gemms, in_features=in_features, out_features=out_features)
        check_choice("parallel_mode", parallel_mode, (None, "column", "row"))
        is_column, is_row = parallel_mode == "column", parallel_mode == "row"
        if is_row and parallel.size > 1 and bias and not return_bias:
            raise ValueError("every rank would add the bias to its partial sum; pass bias=False or return_bias=True")
        self.num_gemms = num_gemms
        self.in_features = parallel.shard("in_features", in_features) if is_row else in_features
        self.out_features = parallel.shard("out_features", out_features) if is_column else out_features
        self.parallel_mode = parallel_mode
        self.use_bias = bias
        self.return_bias = return_bias

        groups = range(num_gemms)
        gemms = [GemmNames(suffix=str(group)) for group in groups]
        self._start(gemms, device, params_dtype, get_rng_state_tracker, rng_tracker_name)
        weight_role = ParameterRole(
            init_method or DEFAULT_INIT, partition_dim=0 if is_column else 1 if is_row else None
        )
        self._add_parameters({f"weight{group}": (self.out_features, self.in_features) for group in groups}, weight_role)
        if bias:
            bias_role = ParameterRole(0.0, partition_dim=0 if is_column else None, is_read=not return_bias)
            self._add_parameters({f"bias{group}": (self.out_features,) for group in groups}, bias_role)
        else:
            self._add_absent(*(f"bias{group}" for group in groups))
        # Optimisers' checkpoints go by position, and Transformer Engine puts each bias after its weight.
        for key in (f"{kind}{group}" for group in groups for kind in ("weight", "bias")):
            if key in self._parameters:
                self._parameters[key] = self._parameters.pop(key)
        self._finish()

    def _communicates(self) -> bool:
        return False

    def _options(self) -> Options:
        return {
            "module": "GroupedLinear",
            "num_gemms": self.num_gemms,
            "in_features": self.in_features,
            "out_features": self.out_features,
            "bias": "bias0" in self._names_for_call,
        }

    @graph_break
    def forward(
        self,
        inp: torch.Tensor,
        m_splits: Sequence[int] | torch.Tensor,
        is_first_microbatch: bool | None = None,
        out: torch.Tensor | None = None,
        dgrad_out: torch.Tensor | None = None,
    ) -> torch.Tensor | tuple[torch.Tensor, list[torch.Tensor]]:
        """`m_splits` has the number of rows in each group. As a tensor on the GPU, it is never read by the host."""
        refuse(out=out, dgrad_out=dgrad_out)
        if len(m_splits) != self.num_gemms:
            raise ValueError(f"m_splits has {len(m_splits)} entries, but there are {self.num_gemms} groups")
        rows = inp.flatten(0, -2) if inp.ndim > 2 else inp
        if isinstance(m_splits, torch.Tensor) and m_splits.is_cuda:
            offsets = torch.nn.functional.pad(m_splits.cumsum(0, dtype=torch.int32), (1, 0))
        else:
            counts = [int(count) for count in m_splits]
            if min(counts) < 0 or sum(counts) != len(rows):
                raise ValueError(f"m_splits is {counts}, but must divide the input's {len(rows)} rows")
            offsets = torch.tensor([0, *accumulate(counts)], dtype=torch.int32, device=inp.device)

        output = self._run((rows, offsets), is_first_microbatch)[0]
        if inp.ndim > 2:
            output = output.view(*inp.shape[:-1], self.out_features)
        if not self.return_bias:
            return output
        return output, [getattr(self, f"bias{group}").to(output.dtype) for group in range(self.num_gemms)]

    def extra_repr(self) -> str:
        return f"num_gemms={self.num_gemms}, in_features={self.in_features}, out_features={self.out_features}"
