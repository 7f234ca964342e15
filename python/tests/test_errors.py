"""Bad input is an exception that names the cause, after which the module still works."""

import ottava.pytorch as te
import pytest
import torch
from layers import HIDDEN, MODULES, assert_identical, step, tokens
from ottava import recipe
from torch.autograd.graph import saved_tensors_hooks

REFUSED = [
    (lambda: te.autocast(recipe.DelayedScaling()), TypeError, "by keyword"),
    (lambda: te.autocast(True, recipe.DelayedScaling()), TypeError, "by keyword"),
    (lambda: te.Linear(0, 4), ValueError, "in_features is 0"),
    (lambda: te.Linear(4, 4, parallel_mode="rows"), ValueError, "parallel_mode is 'rows'"),
    (lambda: te.Linear(4, 4, params_dtype=torch.float64), ValueError, "params_dtype"),
    (lambda: te.Linear(4, 4, parameters_split={"a": 3}), ValueError, "3 features, but the output has 4"),
    (lambda: te.Linear(4, 4, no_such_argument=1), TypeError, "no_such_argument"),
    (lambda: te.LayerNorm(4, eps=-1), ValueError, "epsilon is -1"),
    (lambda: te.LayerNorm(4, eps=float("nan")), ValueError, "finite"),
    (lambda: te.LayerNormMLP(4, 4, activation="tanh"), ValueError, "activation is 'tanh'"),
    (lambda: te.LayerNormMLP(4, 4, activation="clamped_swiglu", activation_params={"a": 1}), ValueError, "field `a`"),
    (lambda: te.LayerNormMLP(4, 4, tp_size=2), ValueError, "set_parallel_mode"),
    (lambda: te.GroupedLinear(2, 4, 4, single_grouped_weight=True), NotImplementedError, "single_grouped_weight"),
    (lambda: te.DotProductAttention(4, 8, cp_group=object()), NotImplementedError, "cp_group"),
    (lambda: te.DotProductAttention(4, 8, window_size=(-2, 0)), ValueError, "window_size"),
    (lambda: te.TransformerLayer(8, 8, 4, num_gqa_groups=3), ValueError, "4 heads do not divide into 3"),
    (lambda: te.TransformerLayer(8, 8, 4, hidden_dropout=1.5), ValueError, "hidden dropout is 1.5"),
    (lambda: te.TransformerLayer(8, 8, 4, self_attn_mask_type="casual"), ValueError, "'casual'"),
    (lambda: te.autocast(recipe="delayed"), TypeError, "ottava.recipe"),
    (lambda: recipe.DelayedScaling(margin=100), ValueError, "margin is 100"),
    (lambda: recipe.DelayedScaling(fp8_format="HYBRID"), TypeError, "Format.HYBRID"),
    (lambda: recipe.DelayedScaling(fp8_mha=True), ValueError, "fp8_dpa"),
    (lambda: recipe.DelayedScaling(override_linear_precision=(0, 0, 1)), NotImplementedError, "override_linear"),
    (lambda: recipe.Float8BlockScaling(w_block_scaling_dim=1), NotImplementedError, "w_block_scaling_dim"),
    (lambda: recipe.NVFP4BlockScaling(nvfp4_4over6="all"), NotImplementedError, "nvfp4_4over6"),
]


@pytest.mark.parametrize(("make", "kind", "words"), REFUSED, ids=[words for *_, words in REFUSED])
def test_a_bad_option_raises_at_once(make, kind, words):
    with pytest.raises(kind, match=words):
        make()


def test_a_bad_call_raises_and_leaves_the_module_as_it_was(device):
    layer = MODULES["TransformerLayer"](device=device)
    x = tokens(device)
    expected = step(layer, x)
    float_mask = torch.zeros(2, 1, 1, 6, device=device)
    short_table = te.RotaryPositionEmbedding(8).to(device)(5)
    for bad_call, kind, words in [
        (lambda: layer(x[..., :8]), ValueError, "shape"),
        (lambda: layer(x[0]), ValueError, "token axes"),
        (lambda: layer(x.sum()), ValueError, "token axes"),
        (lambda: layer(x.bfloat16()), ValueError, "dtype"),
        (lambda: layer(x.double()), TypeError, "float64"),
        (lambda: layer(x.int()), ValueError, "int32"),
        (lambda: layer(x.to("meta")), RuntimeError, "device meta"),
        (lambda: layer(x.to_sparse()), TypeError, "sparse"),
        (lambda: layer([x]), TypeError, "list"),
        (lambda: layer(x, encoder_output=x), ValueError, "self-attention"),
        (lambda: layer(x, self_attn_mask_type="padding"), ValueError, "needs a mask"),
        (lambda: layer(x, float_mask, "padding"), TypeError, "use bool"),
        (lambda: layer(x, core_attention_bias=x), ValueError, "core_attention_bias"),
        (lambda: layer(x, rotary_pos_emb=short_table), ValueError, "5 positions"),
        (lambda: layer(x, inference_params=object()), NotImplementedError, "inference_params"),
    ]:
        with pytest.raises(kind, match=words):
            bad_call()
    assert_identical(step(layer, x), expected)


@pytest.mark.parametrize("m_splits", [[5, 7], [5, 0, 8], [13, -1, 0]])
def test_splits_must_divide_the_rows(device, m_splits):
    with pytest.raises(ValueError, match="m_splits"):
        MODULES["GroupedLinear"](device=device)(tokens(device), m_splits)


@pytest.mark.parametrize("bytes_left", [0, 4])
@pytest.mark.parametrize("name", ["a_weight", "b_weight"])
def test_a_parameter_without_memory_raises(device, name, bytes_left):
    linear = MODULES["split"](device=device)
    setattr(linear, name, torch.nn.Parameter(torch.randn(48, HIDDEN, device=device)[-len(getattr(linear, name)) :]))
    getattr(linear, name).untyped_storage().resize_(bytes_left)
    with pytest.raises(RuntimeError, match=f"{name}: .* has no memory"):
        linear(tokens(device))


@pytest.mark.parametrize("bytes_left", [0, 4, 4 * HIDDEN * HIDDEN - 4])
@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("name", ["input", "weight"])
def test_a_tensor_that_outruns_its_storage_raises(device, name, is_transposed, bytes_left):
    linear = te.Linear(HIDDEN, HIDDEN, device=device)
    tensors = {"input": torch.randn(HIDDEN, HIDDEN, device=device), "weight": linear.weight}
    if is_transposed:
        tensors[name].data = tensors[name].data.T
    tensors[name].untyped_storage().resize_(bytes_left)
    with pytest.raises(RuntimeError, match="has no memory"):
        linear(tensors["input"])


@pytest.mark.parametrize(
    ("change", "kind", "words"),
    [
        (lambda weight: weight.to("meta"), RuntimeError, "weight: .* on device meta"),
        (torch.Tensor.double, TypeError, "weight: .*float64"),
        (torch.Tensor.to_sparse, TypeError, "weight: .*sparse"),
        (torch.Tensor.tolist, TypeError, "weight: a list was given for a tensor"),
    ],
)
def test_a_parameter_that_cannot_be_read_is_named(device, change, kind, words):
    linear = te.Linear(HIDDEN, 8, device=device)
    vars(linear)["weight"] = change(linear._parameters.pop("weight").detach())
    with torch.no_grad(), pytest.raises(kind, match=words):
        linear(tokens(device))


def test_a_saved_tensor_that_comes_back_short_raises(device):
    with saved_tensors_hooks(lambda tensor: tensor.flatten()[:1], lambda tensor: tensor):
        output = te.LayerNorm(HIDDEN, device=device)(tokens(device))
    with pytest.raises(ValueError, match="a saved tensor came back"):
        output.sum().backward()


def test_a_part_that_the_fused_call_would_skip_raises(device):
    layer = MODULES["TransformerLayer"](device=device)
    layer.layernorm_mlp.eps = 0.1
    with pytest.raises(NotImplementedError, match="equal options"):
        layer(tokens(device))
    layer.self_attention.proj = torch.nn.Linear(HIDDEN, HIDDEN)
    with pytest.raises(RuntimeError, match="proj of a MultiheadAttention was replaced"):
        layer(tokens(device))


def test_a_tensor_parallel_module_needs_its_group(device):
    with pytest.raises(RuntimeError, match="set_tensor_parallel_group"):
        te.Linear(HIDDEN, 8, tp_size=2, parallel_mode="column", device=device)(tokens(device))


def test_what_would_be_lost_raises(device):
    linear = te.Linear(HIDDEN, 8, bias=False, delay_wgrad_compute=True, device=device)
    with pytest.raises(RuntimeError, match="built without bias"):
        linear.bias = torch.nn.Parameter(torch.ones(8))
    with pytest.raises(NotImplementedError, match="delay_wgrad_compute"):
        torch.nn.utils.parametrizations.weight_norm(linear)(tokens(device))


@pytest.mark.parametrize("name", ["Linear", "LayerNorm", "TransformerLayer"])
def test_unaligned_tensors_give_the_results_of_aligned_ones(name):
    """transformers maps weights from files whose header may have any length."""

    def unaligned(tensor):
        memory = bytearray(b"x" + tensor.detach().numpy().tobytes())
        return torch.frombuffer(memory, dtype=tensor.dtype, offset=1).view(tensor.shape)

    module = MODULES[name](device="cpu")
    x = tokens("cpu")
    expected = step(module, x)
    for parameter in module.parameters():
        parameter.data = unaligned(parameter)
        assert parameter.data_ptr() % 2 == 1
    assert_identical(step(module, unaligned(x).requires_grad_()), expected)
