"""PyTorch holds what is saved for backward, so that it can free, offload and recompute it."""

import copy
import gc
import os
import subprocess
import sys
from contextlib import nullcontext
from functools import partial

import ottava.pytorch as te
import pytest
import torch
from layers import HIDDEN, MODULES, RECIPES, assert_identical, call, histories, region, step, tokens
from ottava.recipe import DelayedScaling
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

every_module = pytest.mark.parametrize("make", MODULES.values(), ids=MODULES)
every_recipe = pytest.mark.parametrize("fp8_recipe", RECIPES.values(), ids=RECIPES)

CHECKPOINTS = {
    "te": te.checkpoint,
    "torch": partial(checkpoint, use_reentrant=False),
    "reentrant": partial(checkpoint, use_reentrant=True),
}
every_checkpoint = pytest.mark.parametrize("checkpointed", CHECKPOINTS.values(), ids=CHECKPOINTS)

# Scales, amaxes and the dropout counter stay with ottava.
SCALARS_BYTES = 256


def unwrapped(function, x):
    return function(x)


def bytes_in_use(device):
    gc.collect()
    return torch.cuda.memory_allocated() if device == "cuda" else te.memory_allocated()


@every_module
@every_recipe
def test_backward_needs_only_what_the_hooks_give_back(device, make, fp8_recipe):
    module = make(device=device)
    x = tokens(device)
    expected = step(copy.deepcopy(module), x, fp8_recipe)
    leaves = {tensor.data_ptr() for tensor in (x, *module.parameters())}
    originals = []

    def pack(tensor):
        originals.append(tensor)
        return tensor.detach().clone()

    def run(module, x):
        with saved_tensors_hooks(pack, lambda tensor: tensor):
            output = call(module, x).clone()
        for tensor in originals:
            if tensor.data_ptr() not in leaves:
                tensor.data.zero_()
        return output

    assert_identical(step(module, x, fp8_recipe, run), expected)
    assert originals


@every_checkpoint
@pytest.mark.parametrize("name", ["none", "current", "mxfp8"])
def test_a_checkpoint_frees_the_activations(device, checkpointed, name):
    layer = MODULES["TransformerLayer"](device=device)
    x = torch.randn(256, 2, HIDDEN, device=device, requires_grad=True)
    step(layer, x, RECIPES[name])
    before = bytes_in_use(device)
    with region(RECIPES[name]):
        plain = layer(x)
        assert bytes_in_use(device) - before > 8 * x.nbytes
        del plain
        output = checkpointed(layer, x)
    # A GPU's allocator rounds each scalar up.
    slack = SCALARS_BYTES if device == "cpu" else x.nbytes // 4
    assert bytes_in_use(device) - before <= output.nbytes + slack


@every_checkpoint
@every_recipe
@pytest.mark.parametrize("backward_order", [[0, 1, 2], [2, 1, 0]])
def test_a_checkpoint_repeats_recipe_scales_and_dropout(device, checkpointed, fp8_recipe, backward_order):
    """Three micro-batches are in flight, with other scales each. A layer runs twice in a segment, and in two."""
    plain = nn.ModuleList([MODULES["TransformerLayer"](device=device), te.Linear(HIDDEN, HIDDEN, device=device)])
    batches = [tokens(device, scale) for scale in (1, 30, 1000)]

    def train(model, wrap):
        layer, linear = model

        def segment(x):
            with te.autocast(enabled=False):
                x = linear(x)
            return layer(layer(x)).tanh() * x

        torch.manual_seed(1)
        losses = []
        for x in batches:
            with region(fp8_recipe):
                losses.append(wrap(linear, wrap(segment, x)).square().mean())
        for index in backward_order:
            losses[index].backward()
        return [*losses, *(parameter.grad for parameter in model.parameters())], histories(model)

    found, found_histories = train(copy.deepcopy(plain), checkpointed)
    expected, expected_histories = train(plain, unwrapped)
    assert_identical(found[:3], expected[:3])
    # Autograd adds up a shared parameter's gradients in another order.
    for gradient, expected_gradient in zip(found[3:], expected[3:], strict=True):
        assert (gradient - expected_gradient).norm() <= 1e-5 * expected_gradient.norm()
    assert_identical(found_histories, expected_histories)


@every_checkpoint
def test_a_region_may_be_inside_a_checkpoint_or_around_backward(device, checkpointed):
    plain = MODULES["LayerNormMLP"](device=device)
    recomputed = copy.deepcopy(plain)
    for scale in 1, 20, 3:
        x = tokens(device, scale)
        expected = step(plain, x, RECIPES["delayed"])
        with region(RECIPES["mxfp8"]):
            inside = te.autocast(recipe=RECIPES["delayed"])(recomputed)
            found = step(recomputed, x, run=lambda _, x, inside=inside: checkpointed(inside, x))
        assert_identical(found, expected)


@pytest.mark.parametrize("inner", CHECKPOINTS.values(), ids=CHECKPOINTS)
@pytest.mark.parametrize("ends_in_inner", [False, True])
@every_checkpoint
def test_checkpoints_nest(device, checkpointed, inner, ends_in_inner):
    plain = nn.ModuleList(MODULES["TransformerLayer"](device=device) for _ in range(3))
    batches = [tokens(device, scale) for scale in (1, 30, 1000)]

    def train(model, outer, inner):
        def segment(x):
            x = inner(model[2], model[1](inner(model[0], x)))
            return x if ends_in_inner else x.sin()

        torch.manual_seed(1)
        losses = []
        for x in batches:
            with te.autocast():
                losses.append(outer(segment, x).square().mean())
        for index in 1, 0, 2:
            losses[index].backward()
        return [parameter.grad for parameter in model.parameters()], histories(model)

    found = train(copy.deepcopy(plain), checkpointed, inner)
    assert_identical(found, train(plain, unwrapped, unwrapped))


@every_checkpoint
@pytest.mark.parametrize("inner_recipe", [None, DelayedScaling(margin=8), RECIPES["mxfp8"]])
@pytest.mark.parametrize("outer_recipe", [None, RECIPES["delayed"]])
def test_a_module_may_run_in_several_regions_and_segments(device, checkpointed, inner_recipe, outer_recipe):
    plain = te.Linear(HIDDEN, HIDDEN, device=device)
    x = tokens(device)

    def train(linear, wrap):
        def segment(x):
            x = 9 * linear(x)
            for _ in range(2):
                with region(inner_recipe):
                    x = 9 * linear(x)
            return x

        results = []
        for _ in range(3):
            x.grad = None
            with te.autocast(recipe=outer_recipe) if outer_recipe else nullcontext():
                output = wrap(segment, wrap(segment, x))
            output.square().sum().backward()
            results += [output, x.grad]
        return results, histories(linear)

    assert_identical(train(copy.deepcopy(plain), checkpointed), train(plain, unwrapped))


@every_checkpoint
@pytest.mark.parametrize("recipe_name", ["delayed", "mxfp8"])
def test_a_compiled_checkpoint_gives_the_eager_results(device, checkpointed, recipe_name):
    inputs = [tokens(device, scale) for scale in (1, 5, 2)]

    def train(layer, run):
        results = [step(layer, x, RECIPES[recipe_name], run) for x in inputs]
        return results, histories(layer)

    def run(layer, x):
        return checkpointed(layer, x * 2).relu()

    torch.compiler.reset()
    plain = MODULES["TransformerLayer"](device=device)
    assert_identical(train(copy.deepcopy(plain), torch.compile(run, backend="aot_eager")), train(plain, run))


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, KeyboardInterrupt])
@pytest.mark.parametrize("depth", [1, 2])
def test_training_goes_on_while_an_error_from_a_checkpoint_is_kept(device, error, depth):
    """A notebook keeps its last error, and a search for the largest batch retries inside `except`."""
    linear, x = te.Linear(HIDDEN, 8, device=device), tokens(device)
    expected = step(linear, x, None)

    def failing(x):
        linear(x)
        raise error("the first try")

    for _ in range(depth):
        failing = partial(te.checkpoint, failing)
    with pytest.raises(error) as kept:
        failing(x)

    try:
        results = step(linear, x, None)
    except error:
        pytest.fail("the backward pass ran the failed function again")
    assert_identical(results, expected)
    assert str(kept.value) == "the first try"


def test_too_many_regions_before_backward_raise(device):
    linear = te.Linear(HIDDEN, 8, device=device)
    outputs = []
    for _ in range(129):
        with te.autocast():
            outputs.append(te.checkpoint(linear, tokens(device)))
    outputs[1].sum().backward()
    with pytest.raises(RuntimeError, match="128 or more autocast regions"):
        outputs[0].sum().backward()


@every_recipe
def test_steps_leave_no_memory_behind(device, fp8_recipe):
    layer = MODULES["TransformerLayer"](device=device)
    x = tokens(device)
    in_use = []
    for _ in range(4):
        step(layer, x, fp8_recipe)
        with torch.no_grad(), region(fp8_recipe):
            layer(x)
        in_use.append(bytes_in_use(device))
    assert in_use[3] == in_use[2]


def test_pytorchs_allocator_gives_the_same_results(tmp_path):
    """This is the path of every GPU call."""
    program = """
import sys, torch, ottava.pytorch as te
from layers import *
torch.manual_seed(0)
modules, x = [make(device="cpu") for make in MODULES.values()], tokens("cpu")
results = [step(module, x, recipe) for module in modules for recipe in RECIPES.values()]
torch.save([[[each.clone() for each in result] for result in results], te.memory_allocated()], sys.argv[1])
"""
    runs = []
    for setting in "01":
        environment = os.environ | {"OTTAVA_TORCH_ALLOCATOR": setting}
        path = tmp_path / setting
        subprocess.run(
            [sys.executable, "-c", program, path], env=environment, cwd=os.path.dirname(__file__), check=True
        )
        runs.append(torch.load(path))
    (own_results, own_bytes), (torch_results, torch_bytes) = runs
    assert_identical(torch_results, own_results)
    assert torch_bytes <= SCALARS_BYTES < own_bytes
