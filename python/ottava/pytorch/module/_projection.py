"""The weight and the bias of `Linear` and `LayerNormLinear`."""

from collections.abc import Mapping, Sequence

import torch

from .._arguments import check_choice, check_sizes
from .._base import Options
from .._leaf import DEFAULT_INIT, InitMethod, LeafModule, ParameterRole

ParametersSplit = Sequence[str] | Mapping[str, int] | None


def arrange(outputs: tuple[torch.Tensor, ...], bias: torch.Tensor | None) -> torch.Tensor | tuple[torch.Tensor, ...]:
    """The native layer's outputs and a returned bias, in Transformer Engine's order: output, bias, norm output."""
    if bias is not None:
        return (outputs[0], bias.to(outputs[0].dtype) if len(bias) else outputs[0].new_empty(0), *outputs[1:])
    return outputs[0] if len(outputs) == 1 else outputs


class WithProjection(LeafModule):
    weight: torch.nn.Parameter
    bias: torch.Tensor

    def _add_projection(
        self,
        in_features: int,
        out_features: int,
        init_method: InitMethod | None,
        bias: bool,
        return_bias: bool,
        parallel_mode: str | None,
        parameters_split: ParametersSplit,
    ) -> None:
        check_sizes(in_features=in_features, out_features=out_features)
        check_choice("parallel_mode", parallel_mode, (None, "column", "row"))
        is_column, is_row = parallel_mode == "column", parallel_mode == "row"
        self.parallel_mode = parallel_mode
        self.use_bias = bias
        self.return_bias = return_bias
        self._global_in_features = in_features
        self._global_out_features = out_features
        self._split = _split_sizes(parameters_split, out_features)

        sizes = {f"{name}_": size for name, size in self._split} if self._split else {"": out_features}
        if is_column:
            sizes = {prefix: self._parallel.shard("out_features", size) for prefix, size in sizes.items()}
        # As in Transformer Engine, these are this rank's.
        self.in_features = self._parallel.shard("in_features", in_features) if is_row else in_features
        self.out_features = sum(sizes.values())
        self.weight_names = [f"{prefix}weight" for prefix in sizes]
        self.bias_names = [f"{prefix}bias" for prefix in sizes]

        weight_role = ParameterRole(
            init_method or DEFAULT_INIT, partition_dim=0 if is_column else 1 if is_row else None
        )
        self._add_parameters(
            {f"{prefix}weight": (size, self.in_features) for prefix, size in sizes.items()}, weight_role
        )
        if not bias:
            self._add_absent(*self.bias_names)
            return
        bias_role = ParameterRole(
            0.0,
            partition_dim=0 if is_column else None,
            is_partial=is_row and self.sequence_parallel,
            is_read=not return_bias,
        )
        self._add_parameters({f"{prefix}bias": (size,) for prefix, size in sizes.items()}, bias_role)

    def _communicates(self) -> bool:
        return self.parallel_mode is not None

    def _projection_options(self) -> Options:
        return {
            "in_features": self._global_in_features,
            "out_features": self._global_out_features,
            "bias": self.bias_names[0] in self._names_for_call,
            "parallel_mode": self.parallel_mode,
            "parameters_split": self._split,
        }

    def _returned_bias(self) -> torch.Tensor | None:
        if not self.return_bias:
            return None
        biases: list[torch.Tensor] = [getattr(self, name) for name in self.bias_names]
        return biases[0] if len(biases) == 1 else torch.cat(biases)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.use_bias}"


def _split_sizes(split: ParametersSplit, out_features: int) -> list[tuple[str, int]] | None:
    """The name and the output features of each part. Names may end in an underscore."""
    if split is None:
        return None
    if isinstance(split, str) or not split:
        raise ValueError(f"parameters_split is {split!r}; use a tuple of names, or a dict from names to sizes")
    if not isinstance(split, Mapping):
        if out_features % len(split) != 0:
            raise ValueError(f"{out_features} output features do not split into {len(split)} equal parameters")
        split = dict.fromkeys(split, out_features // len(split))
    check_sizes(parameters_split=min(split.values()))
    return [(name.rstrip("_"), size) for name, size in split.items()]
