"""DDP and FSDP2 train as one process does, and ranks that disagree get an exception."""

import re
from functools import partial

import ottava.pytorch as te
import pytest
import torch
from ranks import data_parallel, disagreement, harness
from ranks.data_parallel import RECIPES, SETUPS, SMALLEST_WEIGHT_BYTES

RANKS = 2


@pytest.fixture(scope="module")
def training(torchrun, device_of_two_ranks, tmp_path_factory):
    folder = tmp_path_factory.mktemp("data_parallel")
    with pytest.MonkeyPatch.context() as patch:
        # As on a GPU, all of ottava's memory is then in tensors, where a search finds what only Rust still holds.
        patch.setenv("OTTAVA_TORCH_ALLOCATOR", "1")
        torchrun(data_parallel.__file__, folder, device_of_two_ranks)
    return harness.Outcomes(folder)


@pytest.fixture(scope="module")
def disagreements(torchrun, tmp_path_factory):
    """Always on the CPU. On a GPU the ranks do not compare their calls, since the host would have to wait."""
    folder = tmp_path_factory.mktemp("disagreement")
    torchrun(disagreement.__file__, folder, "cpu")
    return harness.Outcomes(folder)


def call_in_bfloat16(model, x):
    parameters = {name: parameter.bfloat16() for name, parameter in model.named_parameters()}
    return torch.func.functional_call(model, parameters, x.bfloat16())


def train_on_one_process(setup, initial, device):
    """Takes the ranks' batches as microbatches. So it casts the same tensors, and FP8 needs no wider tolerance."""
    model = data_parallel.Model(device)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.copy_(initial[name])
    call = partial(call_in_bfloat16, model) if setup.build is data_parallel.fsdp_in_bfloat16 else model
    recipe = RECIPES[setup.recipe]
    optimizer = torch.optim.SGD(model.parameters(), data_parallel.LEARNING_RATE)
    record = {"losses": [], "gradients": []}
    for step in range(data_parallel.STEPS):
        optimizer.zero_grad()
        with te.autocast(enabled=recipe is not None, recipe=recipe):
            losses = [data_parallel.loss_of(call, step, rank, device) for rank in range(RANKS)]
        sum(losses).backward()
        for parameter in model.parameters():
            parameter.grad /= RANKS
        record["losses"].append([data_parallel.whole(loss) for loss in losses])
        record["gradients"].append(data_parallel.whole_gradients(model))
        optimizer.step()
    scales = data_parallel.delayed_scales(model) if setup.recipe == "delayed" else {}
    return record | {"final": data_parallel.whole_parameters(model), "scales": scales}


@pytest.mark.parametrize("setup", SETUPS, ids=str)
def test_two_ranks_train_as_one_process_does(setup, training, device_of_two_ranks):
    by_rank = training.by_rank(str(setup))
    expected = train_on_one_process(setup, by_rank[0]["initial"], device_of_two_ranks)
    for rank, record in enumerate(by_rank):
        torch.testing.assert_close(record["losses"], [losses[rank] for losses in expected["losses"]])
        # The gradients are small, so the default absolute tolerance would hide errors.
        torch.testing.assert_close(record["gradients"], expected["gradients"], rtol=1.3e-6, atol=1e-8)
        torch.testing.assert_close(record["final"], expected["final"])
        torch.testing.assert_close(record["scales"], expected["scales"])


@pytest.mark.parametrize("recipe", [name for name in RECIPES if name != "no-fp8"])
def test_fsdp_really_trains_in_fp8(recipe, training):
    [in_fp8, _], [in_float32, _] = (training.by_rank(f"fsdp-{name}") for name in (recipe, "no-fp8"))
    gradient, exact = (record["gradients"][0]["layers.3.weight"] for record in (in_fp8, in_float32))
    assert 0.01 < (gradient - exact).norm() / exact.norm() < 0.25


def test_a_model_from_the_meta_device_is_initialised_like_any_other(training):
    [from_meta, _], [ordinary, _] = (training.by_rank(f"{name}-no-fp8") for name in ("fsdp_from_meta", "fsdp"))
    assert from_meta["initial"].keys() == ordinary["initial"].keys()
    for name, value in from_meta["initial"].items():
        expected = ordinary["initial"][name]
        if value.ndim == 1:
            assert torch.equal(value, expected), name
        else:
            assert float(value.std()) == pytest.approx(float(expected.std()), rel=0.05), name


@pytest.mark.parametrize("job", ["default-recipe", *(str(setup) for setup in SETUPS if setup.recipe == "delayed")])
def test_delayed_scales_are_equal_on_all_ranks(job, training):
    first, second = (record["scales"] for record in training.by_rank(job))
    assert {name.rpartition(".")[2] for name in first} == {"scaling_fwd", "scaling_bwd"}
    assert all(scale[0] != 1 for scale in first.values())
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize("recipe", RECIPES)
def test_fsdp_keeps_no_unsharded_weight_nor_a_copy_of_one_after_the_forward_pass(recipe, training):
    for held in training.by_rank(("held", recipe)):
        assert 0 < max(held["saved"]) < SMALLEST_WEIGHT_BYTES
        assert 0 < max(held["new"]) < SMALLEST_WEIGHT_BYTES


def test_without_fsdp_the_weights_show_among_the_saved_tensors(training):
    for held in training.by_rank(("held", "unsharded")):
        assert max(held["saved"]) >= SMALLEST_WEIGHT_BYTES


@pytest.mark.parametrize("name", [make.__name__ for make in disagreement.DISAGREEMENTS])
def test_ranks_that_disagree_on_a_shape_both_get_an_exception(name, disagreements):
    for errors in disagreements.by_rank(name):
        assert re.search("the ranks (make different calls|hold sequences of)", errors["disagreeing"])
        assert errors["agreeing"] is None  # the group still works


def test_a_rank_that_raises_alone_and_leaves_frees_the_other(disagreements):
    waiting, mistaken = disagreements.by_rank("one-rank-leaves")
    assert "[4, 9]" in mistaken
    assert re.search("connection (closed|reset) by peer", waiting, re.IGNORECASE)
