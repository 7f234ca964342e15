"""A native layer as one node of PyTorch's graph."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from .. import _native
from ._amaxes import PendingAmaxes, of_this_backward_pass
from ._region import Region
from ._weight_gradients import WeightGradients


@dataclass(frozen=True)
class Layout:
    """What a native layer is built from."""

    # JSON, as `src/options.rs` reads it.
    options: str
    # In the order in which calls pass the parameters.
    parameter_names: list[str]
    # For each of those, whether the caller sums its gradient over the sequence-parallel ranks.
    partial_gradients: list[bool]
    histories: dict[str, _native.History]
    group: _native.Group | None
    sequence_parallel: bool
    f32_gradients: bool


@dataclass(slots=True)
class Call:
    """One call of a native layer, apart from the tensors that may need gradients."""

    module: _native.Module
    region: Region
    recipe: _native.Recipe | None
    # Those of a checkpoint's first pass, in place of the present ones.
    scales: _native.Scales | None
    # Where the amaxes go, unless they do not count.
    amaxes: _native.Amaxes | None = None
    # Those of the gradients, if not the ones of the backward pass that will run the node.
    backward_amaxes: PendingAmaxes | None = None
    is_calibrating: bool = False
    records_weight_amax: bool = True
    # None turns dropout off.
    dropout_seed: int | None = None
    # Whether backward casts the weights again, so that no cast waits for it.
    recasts_weights: bool = False
    # An `AttentionCall`, for the modules that take one.
    attention: object = None
    weight_gradients: WeightGradients | None = None


class NativeFunction(torch.autograd.Function):
    """Its tensors are the layer's inputs and then its parameters."""

    @staticmethod
    def forward(ctx: Any, call: Call, *tensors: torch.Tensor | None) -> tuple[torch.Tensor, ...]:
        outputs, ctx.saved, saved_tensors = call.module.forward(call, tensors, ctx.needs_input_grad[1:])
        ctx.save_for_backward(*saved_tensors)
        # The call itself would keep the masks alive behind PyTorch's back.
        ctx.module, ctx.region, ctx.weight_gradients = call.module, call.region, call.weight_gradients
        ctx.backward_amaxes = call.backward_amaxes
        return outputs

    @staticmethod
    def backward(ctx: Any, *grad_outputs: torch.Tensor) -> Any:
        # Gradients are on only under create_graph. Other calls need not pay for the wrapper.
        return (_backward_once if torch.is_grad_enabled() else _backward)(ctx, *grad_outputs)


_apply_directly = super(torch.autograd.Function, NativeFunction).apply


def apply(call: Call, tensors: tuple[torch.Tensor | None, ...]) -> tuple[torch.Tensor, ...]:
    """`NativeFunction.apply`. Its Python wrapper serves only `torch.func`, so other calls go around it."""
    function: Any = NativeFunction.apply if torch._C._are_functorch_transforms_active() else _apply_directly
    outputs: tuple[torch.Tensor, ...] = function(call, *tensors)
    return outputs


def _backward(ctx: Any, *grad_outputs: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    region: Region = ctx.region
    amaxes = None
    if region.pending is not None and not region.is_calibrating:
        amaxes = (ctx.backward_amaxes or of_this_backward_pass(region.group)).for_module(ctx.module)
    gradients = ctx.saved.backward(ctx.saved_tensors, grad_outputs, amaxes)
    if ctx.weight_gradients is not None:
        ctx.weight_gradients.divert(gradients)
    return (None, *gradients)


def _backward_once(ctx: Any, *grad_outputs: torch.Tensor) -> Any:
    """Gives gradients that raise if they are differentiated. They depend on the inputs, whatever `grad_outputs` do."""
    tracked = [each if each.requires_grad else each.detach().requires_grad_() for each in grad_outputs]
    return once_differentiable(_backward)(ctx, *tracked)
