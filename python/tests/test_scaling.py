"""When delayed scales change, and how users see them."""

import math
import pickle
import struct

import ottava.pytorch as te
import pytest
import torch
from layers import HIDDEN, MODULES, RECIPES, assert_identical, histories, step, tokens
from ottava.recipe import DelayedScaling


def stored(linear):
    """For each operand, the amax of the next scale and then the past ones."""
    return {name: values for name, history in linear._scaling.histories.items() if (values := history.read())}


def in_format_1(rows, columns, *values):
    return b"ottava\x00\x01" + struct.pack(f"<II{len(values)}f", rows, columns, *values)


def as_state(text):
    return torch.tensor(list(text), dtype=torch.uint8)


def test_scales_change_as_the_outermost_region_and_the_backward_pass_end(device):
    linear = te.Linear(HIDDEN, 8, device=device)
    small, large = tokens(device), tokens(device, scale=9)
    with te.autocast():
        with te.autocast():
            output = linear(large) + linear(small)
        assert stored(linear) == {}
    assert stored(linear) == {
        "input_scaling": [large.abs().max().item()] * 2,
        "weight_scaling": [linear.weight.abs().max().item()] * 2,
    }
    output.backward(torch.full_like(output, 3))
    assert stored(linear)["gradient_scaling"] == [3, 3]


def test_inference_and_a_failed_region_change_no_scale(device):
    linear = te.Linear(HIDDEN, 8, device=device)
    with torch.no_grad(), te.autocast():
        linear(tokens(device))
    with pytest.raises(KeyError), te.autocast():
        linear(tokens(device))
        raise KeyError
    assert stored(linear) == {}
    assert linear.get_extra_state().shape == (0,)
    assert not te.fp8.FP8GlobalStateManager.is_fp8_enabled()


def test_a_history_outlives_a_change_of_dtype_and_is_shared_with_the_layer(device):
    layer = MODULES["TransformerLayer"](device=device)
    step(layer, tokens(device), RECIPES["delayed"])
    step(layer.layernorm_mlp, tokens(device), RECIPES["delayed"])
    step(layer.bfloat16(), tokens(device).detach().bfloat16().requires_grad_(), RECIPES["delayed"])
    assert len(stored(layer.layernorm_mlp)["fc2_gradient_scaling"]) == 1 + 3
    assert len(stored(layer.self_attention.proj)["gradient_scaling"]) == 1 + 2


def test_fp8_meta_is_live_in_both_directions(device):
    recipe = DelayedScaling(margin=1, amax_history_len=3, amax_compute_algo="most_recent")
    linear = te.Linear(HIDDEN, 8, device=device)
    assert linear.fp8_meta == {}
    first, second = tokens(device), tokens(device, scale=5)
    step(linear, first, recipe)
    view = linear.fp8_meta["scaling_fwd"]
    scale, history = view.scale, view.amax_history
    step(linear, second, recipe)
    assert history[:, 0].tolist() == [0, first.abs().max().item(), second.abs().max().item()]
    assert scale[0].item() == pytest.approx(224 / second.abs().max().item())

    # So large a scale clips every input to a value near zero.
    scale[0] = 1e9
    assert step(linear, second, recipe)[0].abs().max() < 1e-5
    assert step(linear, second, recipe)[0].abs().max() > 0.1


def test_calibration_runs_in_high_precision_and_sets_the_inputs_scale(device):
    linear = te.Linear(HIDDEN, 8, device=device)
    x = tokens(device)
    with torch.no_grad():
        with te.autocast(enabled=False, calibrating=True):
            output = linear(x)
            linear(x / 2)
        assert_identical(output, linear(x))
    assert stored(linear) == {"input_scaling": [x.abs().max().item()] * 2}


def test_weights_that_come_without_our_state_start_a_new_history(device):
    linear = te.Linear(HIDDEN, 8, device=device)
    plain = torch.nn.Linear(HIDDEN, 8).state_dict()
    step(linear, tokens(device), RECIPES["delayed"])
    linear.load_state_dict(plain)
    assert stored(linear) == {}
    with pytest.warns(UserWarning, match="Transformer Engine's"):
        linear.load_state_dict(plain | {"_extra_state": as_state(pickle.dumps({"scale_fwd": 1}))})


def test_the_stored_format_loads(device):
    linear = te.Linear(HIDDEN, 8, device=device)
    linear.set_extra_state(as_state(in_format_1(3, 3, 4, 2, 4, *[0] * 6)))
    with te.autocast(recipe=DelayedScaling(amax_history_len=3)), torch.no_grad():
        linear(tokens(device))
    view = linear.fp8_meta["scaling_fwd"]
    assert (view.scale[0].item(), view.amax_history[:, 0].tolist()) == (112, [0, 4, 2])


@pytest.mark.parametrize(
    "text",
    [
        b"{",
        b"ottava\x00\x02" + bytes(8),
        in_format_1(2, 1, 1, 1),
        in_format_1(3, 0),
        in_format_1(3, 2**32 - 1, 1, 1, 1),
        in_format_1(3, 1, 1, 1, 1)[:-1],
        in_format_1(3, 1, 1, 1, math.nan),
        in_format_1(3, 1, 1, -1, 1),
    ],
    ids=range(8),
)
def test_a_damaged_state_raises_and_changes_nothing(device, text):
    linear = te.Linear(HIDDEN, 8, device=device)
    step(linear, tokens(device), RECIPES["delayed"])
    before = histories(linear)
    with pytest.raises(ValueError, match="_extra_state is"):
        linear.set_extra_state(as_state(text))
    assert_identical(histories(linear), before)
