"""`LayerNormMLP`."""

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed import ProcessGroup

from .. import distributed
from .._arguments import check_choice, check_sizes
from .._base import Options
from .._compile import graph_break
from .._leaf import DEFAULT_INIT, Device, InitMethod, ParameterRole
from .._parallel import TensorParallel
from .._scaling_state import GemmNames
from ._input_norm import WithInputNorm
from ._projection import arrange

_PLAIN_ACTIVATIONS = ("gelu", "gelu_erf", "qgelu", "relu", "srelu", "silu")
_GATED_ACTIVATIONS = ("geglu", "geglu_erf", "qgeglu", "reglu", "sreglu", "swiglu", "glu", "clamped_swiglu")
_CLAMPED_SWIGLU_DEFAULTS = {"limit": 7.0, "alpha": 1.702, "glu_linear_offset": 1.0}


class LayerNormMLP(WithInputNorm):
    """`fc2(activation(fc1(norm(inp))))`. With a gated activation, the first half of fc1's rows is the gate.

    It returns what `LayerNormLinear` does, with `fc2_bias` as the bias. `checkpoint` keeps only the input for backward.
    The `ub_` arguments, `symmetric_ar_type`, `seq_length` and `micro_batch_size` are only hints for speed.
    """

    fc1_weight: torch.nn.Parameter
    fc1_bias: torch.Tensor
    fc2_weight: torch.nn.Parameter
    fc2_bias: torch.Tensor

    def __init__(
        self,
        hidden_size: int,
        ffn_hidden_size: int,
        eps: float = 1e-5,
        sequence_parallel: bool = False,
        return_bias: bool = False,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        tp_group: ProcessGroup | None = None,
        tp_size: int = 1,
        init_method: InitMethod | None = None,
        bias: bool = True,
        normalization: str = "LayerNorm",
        activation: str = "gelu",
        activation_params: dict[str, float] | None = None,
        output_layer_init_method: InitMethod | None = None,
        fuse_wgrad_accumulation: bool = False,
        params_dtype: torch.dtype | None = None,
        return_layernorm_output: bool = False,
        return_layernorm_output_gathered: bool = False,
        seq_length: int | None = None,
        micro_batch_size: int | None = None,
        set_parallel_mode: bool = False,
        zero_centered_gamma: bool = False,
        device: Device = None,
        ub_overlap_ag: bool = False,
        name: str | None = None,
        ub_overlap_rs: bool = False,
        ub_overlap_rs_dgrad: bool = False,
        ub_bulk_dgrad: bool = False,
        ub_bulk_wgrad: bool = False,
        delay_wgrad_compute: bool = False,
        symmetric_ar_type: str | None = None,
        checkpoint: bool = False,
        *,
        norm_bias: bool = True,
    ) -> None:
        parallel = TensorParallel.of(tp_group, tp_size)
        parallel.require_parallel_mode(set_parallel_mode)
        super().__init__(parallel, sequence_parallel, fuse_wgrad_accumulation, delay_wgrad_compute, name)
        check_sizes(hidden_size=hidden_size, ffn_hidden_size=ffn_hidden_size)
        check_choice("activation", activation, _PLAIN_ACTIVATIONS + _GATED_ACTIVATIONS)
        if activation_params and activation != "clamped_swiglu":
            raise ValueError(f"activation_params are for clamped_swiglu, not {activation}")
        self.hidden_size = hidden_size
        self.ffn_hidden_size = ffn_hidden_size
        self.activation = activation
        self.activation_params = activation_params
        self.use_bias = bias
        self.return_bias = return_bias
        self.return_layernorm_output = return_layernorm_output
        self.return_layernorm_output_gathered = return_layernorm_output_gathered
        self.checkpoint = checkpoint

        self._start([GemmNames("fc1_"), GemmNames("fc2_")], device, params_dtype, get_rng_state_tracker)
        self._add_norm(hidden_size, normalization, eps, zero_centered_gamma, norm_bias)
        width = parallel.shard("ffn_hidden_size", ffn_hidden_size)
        fc1_rows = 2 * width if activation in _GATED_ACTIVATIONS else width
        fc1_role = ParameterRole(init_method or DEFAULT_INIT, partition_dim=0 if set_parallel_mode else None)
        fc2_role = ParameterRole(
            output_layer_init_method or DEFAULT_INIT, partition_dim=1 if set_parallel_mode else None
        )
        self._add_parameters({"fc1_weight": (fc1_rows, hidden_size)}, fc1_role)
        if bias:
            self._add_parameters({"fc1_bias": (fc1_rows,)}, ParameterRole(0.0, fc1_role.partition_dim))
        self._add_parameters({"fc2_weight": (hidden_size, width)}, fc2_role)
        if bias:
            self._add_parameters({"fc2_bias": (hidden_size,)}, ParameterRole(0.0, is_partial=self.sequence_parallel))
        else:
            self._add_absent("fc1_bias", "fc2_bias")
        self._finish()

    def _mlp_options(self) -> Options:
        activation: object = self.activation
        if activation == "clamped_swiglu":
            activation = {activation: _CLAMPED_SWIGLU_DEFAULTS | (self.activation_params or {})}
        return {
            "hidden_size": self.hidden_size,
            "ffn_hidden_size": self.ffn_hidden_size,
            "activation": activation,
            "bias": "fc1_bias" in self._roles,
        }

    def _options(self) -> Options:
        return {
            "module": "LayerNormMlp",
            "norm": self._norm_options(),
            "mlp": self._mlp_options(),
            "norm_output": self._norm_output(),
            "return_bias": bool(self.return_bias and self.use_bias),
        }

    def _parameters_for_call(self) -> list[torch.Tensor]:
        parameters = super()._parameters_for_call()
        if self.return_bias and self.use_bias:
            # `fc2_bias` gets its gradient from whoever adds it.
            parameters[-1] = parameters[-1].detach()
        return parameters

    @graph_break
    def forward(
        self, inp: torch.Tensor, is_first_microbatch: bool | None = None
    ) -> torch.Tensor | tuple[torch.Tensor, ...]:
        if self.checkpoint and torch.is_grad_enabled():
            outputs = distributed.checkpoint(lambda inp: self._run((inp,), is_first_microbatch), inp)
        else:
            outputs = self._run((inp,), is_first_microbatch)
        return arrange(outputs, self.fc2_bias if self.return_bias else None)

    def extra_repr(self) -> str:
        return f"hidden_size={self.hidden_size}, ffn_hidden_size={self.ffn_hidden_size}, activation={self.activation}"
