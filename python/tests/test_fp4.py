"""Stochastic rounding, which the parity cases leave out."""

import ottava.pytorch as te
import pytest
import torch
from ottava import recipe as recipes
from torch.utils.checkpoint import checkpoint

RECIPES = [recipes.NVFP4BlockScaling, recipes.MXFP4BlockScaling]


def input_gradient(module, recipe, seed, run=lambda module, x: module(x)):
    torch.manual_seed(0)
    x = torch.randn(32, 2, 64, device="cpu", requires_grad=True)
    grad_output = torch.randn_like(x)
    torch.manual_seed(seed)
    with te.autocast(recipe=recipe):
        y = run(module, x)
    y.backward(grad_output)
    return x.grad


@pytest.mark.parametrize("kind", RECIPES)
def test_rounding_follows_pytorchs_seed_in_training_and_is_to_nearest_otherwise(kind):
    module = te.LayerNormMLP(64, 64, device="cpu")
    first = input_gradient(module, kind(), 1)
    assert torch.equal(input_gradient(module, kind(), 1), first)
    assert not torch.equal(input_gradient(module, kind(), 2), first)
    nearest = input_gradient(module, kind(disable_stochastic_rounding=True), 1)
    assert not torch.equal(nearest, first)
    assert torch.equal(input_gradient(module.eval(), kind(), 1), nearest)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoint_rounds_alike(is_reentrant):
    module = te.LayerNormMLP(64, 64, device="cpu")
    recipe = recipes.NVFP4BlockScaling()
    found = input_gradient(module, recipe, 1, lambda module, x: checkpoint(module, x, use_reentrant=is_reentrant))
    assert torch.equal(found, input_gradient(module, recipe, 1))


def test_nvfp4_is_available():
    assert te.is_nvfp4_available(return_reason=True) == (True, "")
    assert recipes.NVFP4BlockScaling.nvfp4() and not recipes.MXFP4BlockScaling.nvfp4()
