"""What is special on a GPU: streams, PyTorch's allocator, and moves between devices. It needs --device cuda."""

import copy
import gc

import ottava.pytorch as te
import pytest
import torch
from ottava.recipe import DelayedScaling

WIDTH = 128
INPUT_SHAPE = (64, 2, WIDTH)
# Far longer than the host takes to queue a step.
SLEEP_CYCLES = 1 << 30

RECIPES = pytest.mark.parametrize("recipe", [None, DelayedScaling(amax_history_len=4)], ids=["no-fp8", "delayed"])


def make_layer(device):
    return te.TransformerLayer(WIDTH, 4 * WIDTH, 2, hidden_dropout=0.0, attention_dropout=0.0, device=device)


def forward(module, x, recipe):
    with te.autocast(enabled=recipe is not None, recipe=recipe):
        return module(x)


def step(module, x, recipe):
    """The output, and the gradients of the input and the matrices. That of a key's bias is only rounding errors."""
    module.zero_grad()
    x = x.detach().requires_grad_()
    y = forward(module, x, recipe)
    y.backward(x.detach().flip(0))
    gradients = {name: parameter.grad for name, parameter in module.named_parameters() if parameter.ndim == 2}
    return {"output": y.detach(), "grad_input": x.grad} | gradients


def scaling_state(module):
    metas = (module.fp8_meta[key] for key in ("scaling_fwd", "scaling_bwd"))
    return [tensor.to("cpu", copy=True) for meta in metas for tensor in (meta.scale, meta.amax_history)]


@RECIPES
def test_work_on_a_side_stream_is_ordered_without_synchronising(recipe):
    layer = make_layer("cuda")
    twin = copy.deepcopy(layer)
    x = torch.randn(INPUT_SHAPE, device="cuda")
    late_input = torch.zeros_like(x)
    side = torch.cuda.Stream()
    torch.cuda.synchronize()
    # Loading a kernel or growing a stream's pool may synchronise, so the first steps do both.
    for _ in range(2):
        with torch.cuda.stream(side):
            step(layer, x, recipe)
        torch.cuda.synchronize()
        step(twin, x, recipe)
        torch.cuda.synchronize()
    expected = step(twin, x, recipe)
    torch.cuda.synchronize()

    with torch.cuda.stream(side):
        torch.cuda._sleep(SLEEP_CYCLES)
        woken = side.record_event()
        late_input.copy_(x)  # a kernel on any other stream would read zeros
        results = {name: tensor.clone() for name, tensor in step(layer, late_input, recipe).items()}
        has_waited = woken.query()
    side.synchronize()
    torch.testing.assert_close(results, expected, rtol=0, atol=0)
    assert not has_waited


@RECIPES
def test_saved_activations_are_in_pytorchs_memory_and_are_returned(recipe):
    layer = make_layer("cuda")
    x = torch.randn(INPUT_SHAPE, device="cuda")

    def allocated():
        gc.collect()
        return torch.cuda.memory_allocated()

    step(layer, x, recipe)  # makes what lasts: the scaling state and workspaces
    layer.zero_grad()
    at_rest = allocated()

    y = forward(layer, x, recipe)
    # Beside the output there is at least the input of the MLP's activation, which is four times as wide.
    assert allocated() - at_rest >= y.nbytes + 4 * y.numel()
    y.sum().backward()
    layer.zero_grad()
    del y
    assert allocated() == at_rest

    forward(layer, x, recipe)  # a graph that is dropped without a backward pass
    assert allocated() == at_rest


# The bounds are those of `ottava bench layer --correctness`.
@pytest.mark.parametrize(
    ("dtype", "recipe", "tolerance"),
    [
        (torch.float32, None, 2e-5),
        (torch.float16, None, 4e-3),
        (torch.bfloat16, None, 3e-2),
        (torch.bfloat16, DelayedScaling(), 0.25),
    ],
    ids=["float32", "float16", "bfloat16", "delayed"],
)
def test_results_match_the_cpus(dtype, recipe, tolerance):
    on_cpu = make_layer("cpu").to(dtype)
    on_gpu = copy.deepcopy(on_cpu).cuda()
    x = torch.randn(INPUT_SHAPE, dtype=dtype)
    results = step(on_gpu, x.cuda(), recipe)
    for name, expected in step(on_cpu, x, recipe).items():
        assert results[name].is_cuda, name
        assert (results[name].cpu().double() - expected.double()).norm() <= tolerance * expected.double().norm(), name


@pytest.mark.parametrize(("source", "target"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_a_move_between_devices_keeps_the_scaling_state(source, target):
    recipe = DelayedScaling(amax_history_len=4)
    stays = te.Linear(WIDTH, WIDTH, device=source)
    x = torch.randn(INPUT_SHAPE)
    step(stays, 8 * x.to(source), recipe)
    moved = copy.deepcopy(stays).to(target)
    torch.testing.assert_close(scaling_state(moved), scaling_state(stays), rtol=0, atol=0)

    # A module that had lost its history would now take its scales from this smaller input.
    step(stays, x.to(source), recipe)
    step(moved, x.to(target), recipe)
    torch.testing.assert_close(scaling_state(moved), scaling_state(stays))


def test_an_input_on_another_device_is_refused():
    with pytest.raises((ValueError, RuntimeError), match="is on device"):
        te.Linear(WIDTH, WIDTH, device="cuda")(torch.randn(INPUT_SHAPE))
