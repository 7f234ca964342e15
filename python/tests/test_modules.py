"""The modules behave as ordinary `nn.Module`s do."""

import copy
import io
import threading

import ottava.pytorch as te
import pytest
import safetensors.torch
import torch
from layers import HIDDEN, MODULES, RECIPES, assert_identical, call, region, step, tokens
from torch import nn
from torch.distributed._functional_collectives import AsyncCollectiveTensor

every_module = pytest.mark.parametrize("make", MODULES.values(), ids=MODULES)
every_recipe = pytest.mark.parametrize("fp8_recipe", RECIPES.values(), ids=RECIPES)


def test_a_linear_and_a_norm_are_pytorchs(device):
    ours = nn.Sequential(te.LayerNorm((2, HIDDEN), device=device), te.Linear(HIDDEN, 8, device=device))
    theirs = nn.Sequential(nn.LayerNorm((2, HIDDEN)), nn.Linear(HIDDEN, 8)).to(device)
    ours.load_state_dict(theirs.state_dict())
    x = tokens(device)
    torch.testing.assert_close(step(ours, x), step(theirs, x), rtol=1e-4, atol=1e-4)


def write_by_fused_adam(module):
    for parameter in module.parameters():
        parameter.grad = torch.ones_like(parameter)
    torch.optim.Adam(module.parameters(), lr=0.1, fused=True).step()


WRITERS = {
    "fused Adam": write_by_fused_adam,
    "data in place": lambda module: module.weight.data.mul_(-3),
    "data assigned": lambda module: setattr(module.weight, "data", torch.randn_like(module.weight)),
    "a new parameter": lambda module: setattr(module, "weight", nn.Parameter(torch.randn_like(module.weight))),
    "transposed memory": lambda module: setattr(
        module.weight, "data", torch.randn_like(module.weight.T.contiguous()).T
    ),
}


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
@pytest.mark.parametrize("is_first_microbatch", [None, False])
def test_a_changed_weight_is_never_stale(device, write, is_first_microbatch):
    module, fresh = (te.Linear(HIDDEN, 48, device=device) for _ in range(2))
    x = tokens(device)
    with region(RECIPES["current"]):
        before = module(x, is_first_microbatch=True)
        write(module)
        fresh.load_state_dict(module.state_dict())
        after = module(x, is_first_microbatch=is_first_microbatch)
        assert_identical(after, fresh(x))
    assert not torch.equal(before, after)


@every_module
def test_copies_and_checkpoints_go_on_bit_for_bit(device, make):
    module = make(device=device)
    step(module, tokens(device, scale=10), RECIPES["delayed"])
    copied = copy.deepcopy(module)
    state, whole = io.BytesIO(), io.BytesIO()
    torch.save(module.state_dict(), state)
    torch.save(module, whole)
    loaded = make(device=device)
    loaded.load_state_dict(torch.load(io.BytesIO(state.getvalue())))
    unpickled = torch.load(io.BytesIO(whole.getvalue()), weights_only=False)

    x = tokens(device)
    expected = step(module, x, RECIPES["delayed"])
    for other in copied, loaded, unpickled:
        assert_identical(step(other, x, RECIPES["delayed"]), expected)


@every_module
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_torch_autocast_computes_as_a_converted_module_does(device, make, dtype):
    module = make(device=device)
    x = tokens(device)
    expected = step(copy.deepcopy(module).to(dtype), x.detach().to(dtype).requires_grad_(), RECIPES["current"])
    with torch.autocast(device, dtype):
        output, *gradients = step(module, x, RECIPES["current"])
    assert_identical([output, *gradients], [expected[0], *(gradient.float() for gradient in expected[1:])])


@every_module
def test_no_parameter_looks_tied_to_a_saver(device, make, tmp_path):
    module, loaded = make(device=device), make(device=device)
    state = module.state_dict()
    assert all(state[name].data_ptr() == parameter.data_ptr() for name, parameter in module.named_parameters())
    storages = [state[name].untyped_storage().data_ptr() for name, _ in module.named_parameters()]
    assert len(set(storages)) == len(storages)
    safetensors.torch.save_model(module, tmp_path / "model")
    safetensors.torch.load_model(loaded, tmp_path / "model")
    assert_identical(list(loaded.parameters()), list(module.parameters()))


def test_a_negated_view_is_read_with_its_sign(device):
    linear = te.Linear(HIDDEN, 8, device=device)
    x = tokens(device)
    assert_identical(linear(torch._neg_view(x)), linear(-x))


VIEWS = {
    "transposed": lambda x: x.transpose(0, 1),
    "expanded": lambda x: x[:1].expand(3, -1, -1),
    "every other row": lambda x: x[::2],
    "later rows": lambda x: x[2:],
    "an axis of one with any stride": lambda x: x.as_strided((3, 1, HIDDEN), (HIDDEN, 5, 1), 1),
    "no rows": lambda x: x[2:2].transpose(0, 1),
}


@pytest.mark.parametrize("view_of", VIEWS.values(), ids=VIEWS)
def test_a_view_is_read_as_its_copy_is(device, view_of):
    linear = te.Linear(HIDDEN, 8, device=device)
    view = view_of(tokens(device).detach())
    copied = view.clone(memory_format=torch.contiguous_format)
    assert_identical(step(linear, view.requires_grad_()), step(linear, copied.requires_grad_()))


@every_module
def test_the_result_of_a_functional_collective_is_read_as_a_plain_tensor_is(device, make):
    module = make(device=device)
    x = tokens(device)
    expected = step(module, x)
    assert_identical(step(module, AsyncCollectiveTensor(x.detach()).requires_grad_()), expected)


def test_split_parameters_lie_end_to_end_even_after_a_move(device):
    for module in MODULES["split"](device=device), MODULES["split"]().to(device, torch.bfloat16):
        assert module.b_weight.data_ptr() == module.a_weight.data_ptr() + module.a_weight.nbytes


@every_module
@every_recipe
def test_gradients_accumulate_and_a_graph_can_be_retained(device, make, fp8_recipe):
    module = make(device=device)
    with region(fp8_recipe):
        loss = call(module, tokens(device)).sum()
    loss.backward(retain_graph=True)
    once = [parameter.grad.clone() for parameter in module.parameters()]
    loss.backward()
    assert_identical([parameter.grad for parameter in module.parameters()], [2 * gradient for gradient in once])


@every_module
@every_recipe
def test_without_gradients_the_output_is_the_same(device, make, fp8_recipe):
    module = make(device=device).eval()
    x = tokens(device)
    outputs = []
    for mode in torch.no_grad, torch.inference_mode, torch.enable_grad:
        with mode(), region(fp8_recipe):
            outputs.append(call(module, x))
    assert [output.requires_grad for output in outputs] == [False, False, True]
    assert_identical(outputs[:2], [outputs[2].detach()] * 2)


@every_module
def test_frozen_parameters_leave_the_other_gradients_as_they_were(device, make):
    module = make(device=device)
    x = tokens(device)
    output, grad_input, *gradients = step(module, x, RECIPES["mxfp8"])
    for parameter in list(module.parameters())[::2]:
        parameter.requires_grad_(False)
    gradients[::2] = [None] * len(gradients[::2])
    assert_identical(step(module, x, RECIPES["mxfp8"]), [output, grad_input, *gradients])


def test_an_output_can_be_changed_in_place_unless_backward_needs_it(device):
    x = tokens(device)
    linear = te.Linear(HIDDEN, 8, device=device)
    assert_identical(step(linear, x, run=lambda m, x: m(x).relu_()), step(linear, x, run=lambda m, x: m(x).relu()))

    heads = x.view(6, 2, 4, 8)
    output = te.DotProductAttention(4, 8)(heads, heads, heads).mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


def test_a_second_derivative_raises(device):
    x = tokens(device)
    (gradient,) = torch.autograd.grad(te.LayerNorm(HIDDEN, device=device)(x).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        (gradient.sum() + x.sum()).backward()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="later releases of PyTorch have no tracer")
def test_a_trace_without_gradients_does_not_take_the_output_for_a_constant(device):
    linear = te.Linear(HIDDEN, 8, device=device).requires_grad_(False)
    x, other = tokens(device).detach(), tokens(device).detach()
    assert_identical(torch.jit.trace(linear, x)(other), linear(other))


def test_a_tangent_raises_instead_of_being_dropped(device):
    linear = te.Linear(HIDDEN, 8, device=device).requires_grad_(False)
    x, other = tokens(device).detach(), tokens(device).detach()
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        linear(torch.autograd.forward_ad.make_dual(x, other))


def test_dropout_follows_the_seed_and_the_mode(device):
    layer = MODULES["TransformerLayer"](device=device)
    x = tokens(device)
    assert_identical(step(layer, x), step(layer, x))
    assert not torch.equal(layer(x), layer(x))
    evaluated = layer.eval()(x)
    layer.train().hidden_dropout = 0.0
    layer.self_attention.core_attention.attention_dropout = 0.0
    assert_identical(layer(x), evaluated)


@pytest.mark.parametrize("name", ["split", "LayerNormLinear", "LayerNormMLP", "MultiheadAttention"])
def test_a_returned_bias_gives_what_an_added_one_does(device, name):
    added = MODULES[name](device=device)
    for parameter in added.parameters():
        nn.init.normal_(parameter, std=0.2)
    returned = MODULES[name](device=device, return_bias=True)
    returned.load_state_dict(added.state_dict())
    x = tokens(device)
    found = step(returned, x, run=lambda module, x: torch.add(*module(x)))
    torch.testing.assert_close(found, step(added, x), rtol=1e-4, atol=1e-4)


def test_weight_gradients_can_go_to_main_grad_and_wait_for_backward_dw(device):
    plain = te.Linear(HIDDEN, 8, device=device)
    fused = te.Linear(HIDDEN, 8, device=device, fuse_wgrad_accumulation=True, delay_wgrad_compute=True)
    fused.load_state_dict(plain.state_dict())
    x = tokens(device)
    *_, grad_weight, grad_bias = step(plain, x)
    with pytest.raises(RuntimeError, match="main_grad"):
        fused(x)

    fused.weight.main_grad = torch.ones_like(fused.weight)
    assert_identical(step(fused, x)[2:], [None, grad_bias])
    assert_identical(fused.weight.main_grad, torch.ones_like(grad_weight))
    fused.backward_dw()
    assert_identical(fused.weight.main_grad, 1 + grad_weight)
    step(fused, x, run=lambda module, x: module(x, is_first_microbatch=True))
    fused.backward_dw()
    assert_identical(fused.weight.main_grad, grad_weight)


def test_a_module_from_the_meta_device_is_initialised_later(device):
    layer = MODULES["TransformerLayer"](device="meta").to_empty(device=device)
    layer.reset_parameters()
    assert layer.layernorm_mlp.fc1_weight.std().item() == pytest.approx(0.023, rel=0.1)
    assert layer.layernorm_mlp.layer_norm_weight.eq(1).all()
    assert layer(tokens(device)).isfinite().all()


def test_a_compiled_model_gives_the_eager_results(device):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = MODULES["TransformerLayer"](device=device)
            self.head = te.Linear(HIDDEN, 8, device=device)

        def forward(self, x):
            with te.autocast(recipe=RECIPES["delayed"]):
                hidden = self.layer(x * 2).relu()
            return self.head(hidden) * 2

    eager = Model()
    compiled = torch.compile(copy.deepcopy(eager), backend="aot_eager")
    for scale in 1, 5, 2:
        x = tokens(device, scale)
        assert_identical(step(compiled, x, RECIPES["mxfp8"]), step(eager, x, RECIPES["mxfp8"]))


def test_threads_share_a_module_and_each_has_its_own_region(device):
    layer = MODULES["TransformerLayer"](device=device).eval()
    x = tokens(device)

    def infer(name):
        with torch.no_grad(), region(RECIPES[name]):
            return [layer(x) for _ in range(20)]

    found = {}
    threads = [threading.Thread(target=lambda name=name: found.update({name: infer(name)})) for name in RECIPES]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_identical(found, {name: infer(name) for name in RECIPES})
