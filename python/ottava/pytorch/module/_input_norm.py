"""The norm at the front of `LayerNormLinear` and `LayerNormMLP`."""

import torch

from .._arguments import check_choice
from .._base import Options
from .._leaf import LeafModule, ParameterRole
from .norm import norm_options


def norm_output_option(is_returned: bool, is_gathered: bool) -> str:
    """As in Transformer Engine, `return_layernorm_output_gathered` only says how the output is returned."""
    if not is_returned:
        return "not_returned"
    return "gathered" if is_gathered else "ungathered"


class WithInputNorm(LeafModule):
    layer_norm_weight: torch.nn.Parameter
    layer_norm_bias: torch.nn.Parameter | None
    return_layernorm_output: bool
    return_layernorm_output_gathered: bool

    def _add_norm(self, size: int, normalization: str, eps: float, zero_centered_gamma: bool, norm_bias: bool) -> None:
        check_choice("normalization", normalization, ("LayerNorm", "RMSNorm"))
        self.normalization = normalization
        self.eps = eps
        self.zero_centered_gamma = zero_centered_gamma
        gamma = ParameterRole(0.0 if zero_centered_gamma else 1.0, is_partial=self.sequence_parallel)
        self._add_parameters({"layer_norm_weight": (size,)}, gamma)
        if normalization == "LayerNorm" and norm_bias:
            self._add_parameters({"layer_norm_bias": (size,)}, ParameterRole(0.0, is_partial=self.sequence_parallel))
        else:
            self.layer_norm_bias = None
            self._absent_names.append("layer_norm_bias")

    def _norm_options(self) -> Options:
        has_bias = "layer_norm_bias" in self._roles
        return norm_options(self.normalization, self.eps, self.zero_centered_gamma, has_bias)

    def _norm_output(self) -> str:
        return norm_output_option(self.return_layernorm_output, self.return_layernorm_output_gathered)
