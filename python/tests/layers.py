"""Small modules, and one way to run any of them."""

import ottava.pytorch as te
import torch
from ottava import recipe

HIDDEN = 32

RECIPES = {
    "none": None,
    "delayed": recipe.DelayedScaling(),
    "current": recipe.Float8CurrentScaling(),
    "block": recipe.Float8BlockScaling(),
    "mxfp8": recipe.MXFP8BlockScaling(),
}

MODULES = {
    "Linear": lambda **options: te.Linear(HIDDEN, 48, **options),
    "split": lambda **options: te.Linear(HIDDEN, 48, parameters_split={"a": 16, "b": 32}, **options),
    "LayerNorm": lambda **options: te.LayerNorm(HIDDEN, **options),
    "RMSNorm": lambda **options: te.RMSNorm(HIDDEN, **options),
    "LayerNormLinear": lambda **options: te.LayerNormLinear(HIDDEN, 48, **options),
    "LayerNormMLP": lambda **options: te.LayerNormMLP(HIDDEN, 64, activation="swiglu", **options),
    "GroupedLinear": lambda **options: te.GroupedLinear(3, HIDDEN, 48, **options),
    "MultiheadAttention": lambda **options: te.MultiheadAttention(HIDDEN, 4, **options),
    "TransformerLayer": lambda **options: te.TransformerLayer(HIDDEN, 64, 4, **options),
}


def region(fp8_recipe):
    return te.autocast(enabled=fp8_recipe is not None, recipe=fp8_recipe)


def tokens(device, scale=1.0):
    return (scale * torch.randn(6, 2, HIDDEN, device=device)).requires_grad_()


def call(module, x):
    return module(x, [5, 0, 7]) if isinstance(module, te.GroupedLinear) else module(x)


def step(module, x, fp8_recipe=None, run=call):
    """The output and all gradients of one pass, with the same dropout masks each time."""
    torch.manual_seed(1)
    with region(fp8_recipe):
        output = run(module, x)
    module.zero_grad()
    x.grad = None
    output.float().square().sum().backward()
    return [output.detach(), x.grad, *(parameter.grad for parameter in module.parameters())]


def assert_identical(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def histories(module):
    return {name: value.cpu() for name, value in module.state_dict().items() if name.endswith("_extra_state")}
