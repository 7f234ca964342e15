"""`convert` changes which modules run, and nothing else about a model."""

import copy
import gc
import subprocess
import sys

import ottava.pytorch as te
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

OURS = (te.Linear, te.LayerNorm, te.RMSNorm)
WIDTH = 12


def converted_names(model):
    return [name for name, module in model.named_modules() if isinstance(module, OURS)]


def randomised(model):
    """Norms start as ones and zeros, which would hide a lost weight or bias."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    return model


def small_model(**options):
    inner = nn.Sequential(nn.LayerNorm(20, **options), nn.Linear(20, WIDTH, bias=False, **options))
    return nn.Sequential(nn.Linear(WIDTH, 20, **options), inner, nn.RMSNorm(WIDTH, **options))


def assert_same_output_and_gradients(model, original, run):
    output, expected = run(model), run(original)
    torch.testing.assert_close(output, expected)
    gradient = torch.randn_like(expected) / expected.numel() ** 0.5
    output.backward(gradient)
    expected.backward(gradient)
    torch.testing.assert_close(
        {name: parameter.grad for name, parameter in model.named_parameters()},
        {name: parameter.grad for name, parameter in original.named_parameters()},
    )


class Norm(nn.Module):
    """A norm with any formula `(x, weight, eps)`."""

    def __init__(self, formula):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(WIDTH))
        self.variance_epsilon = 1e-6
        self.formula = formula

    def forward(self, x):
        return self.formula(x, self.weight, self.variance_epsilon)


def rms(x, eps, axis=-1):
    return x * (x.square().mean(axis, keepdim=True) + eps).rsqrt()


class Conv1D(nn.Module):
    def __init__(self, nf, nx):
        super().__init__()
        self.nf = nf
        self.weight = nn.Parameter(torch.randn(nx, nf) / nx)
        self.bias = nn.Parameter(torch.zeros(nf))

    def forward(self, x):
        return torch.addmm(self.bias, x.flatten(0, -2), self.weight).view(*x.shape[:-1], self.nf)


class SquareLinear(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)


CONVERTED = {
    "linear": (lambda: nn.Linear(WIDTH, 7), te.Linear),
    "linear without bias": (lambda: nn.Linear(WIDTH, 7, bias=False), te.Linear),
    "subclass with the same forward": (SquareLinear, te.Linear),
    "conv1d": (lambda: Conv1D(7, WIDTH), te.Linear),
    "square conv1d": (lambda: Conv1D(WIDTH, WIDTH), te.Linear),
    "layer norm": (lambda: nn.LayerNorm(WIDTH, eps=0.1), te.LayerNorm),
    "layer norm without bias": (lambda: nn.LayerNorm(WIDTH, bias=False), te.LayerNorm),
    "layer norm over two axes": (lambda: nn.LayerNorm((5, WIDTH)), te.LayerNorm),
    "rms norm": (lambda: nn.RMSNorm(WIDTH, eps=0.1), te.RMSNorm),
    "rms norm over two axes": (lambda: nn.RMSNorm((5, WIDTH)), te.RMSNorm),
    "probed norm": (lambda: Norm(lambda x, w, eps: w * rms(x, eps)), te.RMSNorm),
    "probed zero-centred norm": (lambda: Norm(lambda x, w, eps: (1 + w) * rms(x, eps)), te.RMSNorm),
}


@pytest.mark.parametrize("case", CONVERTED)
def test_a_converted_module_computes_the_same(case, device):
    make, kind = CONVERTED[case]
    original = randomised(make()).to(device)
    module = te.convert(copy.deepcopy(original))
    assert isinstance(module, kind)
    x = torch.randn(3, 5, WIDTH, device=device)
    assert_same_output_and_gradients(module, original, lambda each: each(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_rms_norm_keeps_pytorchs_default_eps(dtype, device):
    original = nn.RMSNorm(WIDTH, device=device, dtype=dtype)
    x = (3e-4 * torch.randn(4, WIDTH, device=device)).to(dtype)
    torch.testing.assert_close(te.convert(copy.deepcopy(original))(x), original(x))


def test_conv1d_in_fp8_is_the_linear_of_its_transpose(device):
    conv = te.convert(randomised(Conv1D(32, 16)).to(device))
    linear = te.Linear(16, 32, device=device)
    linear.load_state_dict({"weight": conv.weight.t(), "bias": conv.bias})
    x = torch.randn(8, 16, device=device)
    with te.autocast():
        output, expected = conv(x), linear(x)
    (output.square().sum() + expected.square().sum()).backward()
    assert torch.equal(output, expected)
    assert torch.equal(conv.weight.grad, linear.weight.grad.t())
    assert not torch.equal(output, conv(x))


class DoubledLinear(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class MergeableLinear(nn.Linear):
    def merge(self, other):
        self.weight.data += other


class GatedNorm(Norm):
    def forward(self, x, gate=None):
        return super().forward(x if gate is None else x * gate)


class ShiftedConv1D(Conv1D):
    def forward(self, x):
        return super().forward(x) + 1


class QuantisedParameter(nn.Parameter):
    pass


def linear_after(change):
    linear = nn.Linear(WIDTH, WIDTH)
    change(linear)
    return linear


LEFT = {
    "another forward": lambda: DoubledLinear(4, 4),
    "another method": lambda: MergeableLinear(4, 4),
    "a forward on the instance": lambda: linear_after(lambda m: setattr(m, "forward", torch.relu)),
    "a parametrization": lambda: linear_after(parametrizations.weight_norm),
    "pruned": lambda: linear_after(lambda m: prune.l1_unstructured(m, "weight", 0.5)),
    "a buffer": lambda: linear_after(lambda m: m.register_buffer("scale", torch.ones(1))),
    "a tensor subclass": lambda: linear_after(lambda m: setattr(m, "weight", QuantisedParameter(m.weight.data))),
    "lazy": lambda: nn.LazyLinear(4),
    "float64": lambda: nn.Linear(4, 4, dtype=torch.float64),
    "norm without a weight": lambda: nn.LayerNorm(4, elementwise_affine=False),
    "group norm": lambda: nn.GroupNorm(1, 4),
    "embedding": lambda: nn.Embedding(4, 4),
    "prelu": lambda: nn.PReLU(4),
    "not quite conv1d": lambda: ShiftedConv1D(4, 4),
    "gated norm": lambda: GatedNorm(lambda x, w, eps: w * rms(x, eps)),
    "norm that centres": lambda: Norm(lambda x, w, eps: w * rms(x - x.mean(-1, keepdim=True), eps)),
    "eps outside the root": lambda: Norm(lambda x, w, eps: w * x / (x.square().mean(-1, keepdim=True).sqrt() + eps)),
    "another eps": lambda: Norm(lambda x, w, eps: w * rms(x, 2 * eps)),
    "another axis": lambda: Norm(lambda x, w, eps: w * rms(x, eps, axis=1)),
    "weight first": lambda: Norm(lambda x, w, eps: rms(w * x, eps)),
    "squared weight": lambda: Norm(lambda x, w, eps: w * w * rms(x, eps)),
    "clipped input": lambda: Norm(lambda x, w, eps: w * rms(x.clamp(-6e4, 6e4), eps)),
    "rare dropout": lambda: Norm(lambda x, w, eps: nn.functional.dropout(w * rms(x, eps), 1e-7)),
    "norm that rejects the probe": lambda: Norm(lambda x, w, eps: w * rms(x.view(7, WIDTH), eps)),
}


@pytest.mark.parametrize("case", LEFT)
def test_a_module_that_differs_from_ours_stays(case):
    module = LEFT[case]()
    state = torch.get_rng_state()
    assert te.convert(module) is module
    assert torch.equal(torch.get_rng_state(), state)


def test_a_linear_that_its_parent_never_calls_stays():
    class Router(nn.Module):
        def __init__(self):
            super().__init__()
            self.read, self.called = nn.Linear(4, 4), nn.Linear(4, 4)

        def forward(self, x):
            return self.called(x.to(self.called.weight.dtype)) @ self.read.weight

    assert converted_names(te.convert(Router())) == ["called"]


@pytest.mark.parametrize("training", [True, False])
def test_pytorchs_encoder_layer_computes_the_same(training, device):
    original = randomised(nn.TransformerEncoderLayer(WIDTH, 2, 20, dropout=0, batch_first=True)).to(device)
    model = te.convert(copy.deepcopy(original.train(training)))
    assert converted_names(model) == ["linear1", "linear2", "norm1", "norm2"]
    x = torch.randn(2, 5, WIDTH, device=device)
    with torch.set_grad_enabled(training):
        torch.testing.assert_close(model(x), original(x))


def test_parameters_and_their_names_survive():
    model = small_model()
    model[0].bias.requires_grad_(False)
    before = dict(model.named_parameters())
    assert te.convert(model) is model
    assert converted_names(model) == ["0", "1.0", "1.1", "2"]
    assert [(name, id(each)) for name, each in model.named_parameters()] == [(n, id(p)) for n, p in before.items()]
    assert [name for name, each in model.named_parameters() if not each.requires_grad] == ["0.bias"]
    assert [name for name in model.state_dict() if not name.endswith("_extra_state")] == list(before)
    assert model[1][1].bias is None


def test_an_unconverted_models_checkpoint_loads():
    original, model = randomised(small_model()), te.convert(small_model())
    model.load_state_dict(original.state_dict())
    x = torch.randn(4, WIDTH)
    torch.testing.assert_close(model(x), original(x))


def test_an_earlier_optimiser_trains_the_model_in_fp8(device):
    model = small_model(device=device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
    te.convert(model)
    x, target = torch.randn(2, 8, WIDTH, device=device)
    losses = []
    for _ in range(20):
        with te.autocast():
            losses.append(nn.functional.mse_loss(model(x), target))
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < losses[0] / 4
    assert model[0].fp8_meta["scaling_bwd"].amax_history.max() > 0


def test_a_module_that_appears_twice_stays_one_module():
    shared = nn.Linear(4, 4)
    model = te.convert(nn.Sequential(shared, shared, nn.Sequential(shared)))
    assert isinstance(model[0], te.Linear)
    assert model[0] is model[1] is model[2][0]


def test_training_mode_and_attributes_survive():
    model = nn.Sequential(nn.Linear(4, 4).eval(), Norm(lambda x, w, eps: w * rms(x, eps)))
    model[0].label = "first"
    te.convert(model)
    assert [module.training for module in model] == [False, True]
    assert (model[0].label, model[0].in_features, model[1].variance_epsilon) == ("first", 4, 1e-6)


def test_hooks_survive_and_their_handles_still_remove_them():
    model, calls = nn.Sequential(Norm(lambda x, w, eps: w * rms(x, eps))), []

    def record(kind):
        return lambda module, *_: calls.append((kind, module))

    handles = [
        model[0].register_forward_pre_hook(lambda m, args, kwargs: record("before")(m), with_kwargs=True),
        model[0].register_forward_hook(record("forward")),
        model[0].register_full_backward_hook(record("backward")),
        model[0].register_state_dict_post_hook(record("save")),
        model[0].register_load_state_dict_pre_hook(record("load")),
    ]

    def use():
        model(torch.randn(2, WIDTH, requires_grad=True)).sum().backward()
        model.load_state_dict(model.state_dict())

    te.convert(model)
    gc.collect()
    assert isinstance(model[0], te.RMSNorm)
    use()
    assert calls == [(kind, model[0]) for kind in ("before", "forward", "backward", "save", "load")]
    for handle in handles:
        handle.remove()
    use()
    assert len(calls) == 5


def test_a_meta_model_converts_and_then_loads(device):
    def make():
        return nn.Sequential(small_model(), Norm(lambda x, w, eps: (1 + w) * rms(x, eps)), Conv1D(7, WIDTH))

    with torch.device("meta"):
        model = te.convert(make())
    assert converted_names(model) == ["0.0", "0.1.0", "0.1.1", "0.2", "1", "2"]
    assert all(parameter.is_meta for parameter in model.parameters())
    original = randomised(make()).to(device)
    model.to_empty(device=device).load_state_dict(original.state_dict())
    x = torch.randn(4, WIDTH, device=device)
    assert_same_output_and_gradients(model, original, lambda each: each(x))


def test_the_probe_ignores_autocast_and_the_weights_dtype():
    model = nn.Sequential(Conv1D(4, 4), Norm(lambda x, w, eps: w * rms(x, eps))).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        assert converted_names(te.convert(model)) == ["0", "1"]


def test_no_random_numbers_are_drawn_and_a_second_call_changes_nothing():
    model = nn.Sequential(*(make() for make, _ in CONVERTED.values()), te.TransformerLayer(16, 32, 2))
    state = torch.get_rng_state()
    modules = list(te.convert(model).modules())
    assert torch.equal(torch.get_rng_state(), state)
    assert list(te.convert(model).modules()) == modules


@pytest.mark.parametrize(
    ("skip", "converted"),
    [
        ("1.0", ["0", "1.1", "2"]),
        ("1", ["0", "2"]),
        ("*.1", ["0", "1.0", "2"]),
        (["0", "1.?"], ["2"]),
        ("*", []),
    ],
)
def test_skip_keeps_modules_and_their_contents(skip, converted):
    assert converted_names(te.convert(small_model(), skip=skip)) == converted


def test_skipping_one_name_of_a_shared_module_keeps_it_everywhere():
    shared = nn.Linear(4, 4)
    assert list(te.convert(nn.Sequential(shared, shared), skip="1")) == [shared, shared]


@pytest.mark.parametrize(
    ("skip", "error", "message"),
    [(["0", "head"], ValueError, "'head' matches no module"), ([nn.Linear], TypeError, "names or patterns")],
)
def test_a_bad_skip_is_an_error_that_changes_nothing(skip, error, message):
    model = small_model()
    with pytest.raises(error, match=message):
        te.convert(model, skip=skip)
    assert converted_names(model) == []


def test_only_a_module_converts():
    with pytest.raises(TypeError, match="takes a torch.nn.Module, not OrderedDict"):
        te.convert(small_model().state_dict())


def test_a_sharded_model_is_an_error_that_changes_nothing():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    try:
        model = small_model()
        fully_shard(model[1], mesh=init_device_mesh("cpu", (2,)))
        with pytest.raises(ValueError, match="'1.0' is already sharded"):
            te.convert(model)
        assert converted_names(model) == []
    finally:
        torch.distributed.destroy_process_group()


def test_convert_does_not_import_transformers():
    script = (
        "import sys, torch, ottava.pytorch as te; te.convert(torch.nn.PReLU()); print('transformers' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"


DECODER = {
    "vocab_size": 50,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 8,
    "tie_word_embeddings": True,
}
FAMILIES = {
    "llama": DECODER,
    "gemma": DECODER,
    "qwen3": DECODER,
    "gpt2": {"vocab_size": 50, "n_embd": 16, "n_layer": 1, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0},
    "t5": {"vocab_size": 50, "d_model": 16, "d_ff": 24, "d_kv": 8, "num_layers": 1, "num_heads": 2},
}


def transformers_model(family):
    transformers = pytest.importorskip("transformers")
    auto = transformers.AutoModelForSeq2SeqLM if family == "t5" else transformers.AutoModelForCausalLM
    return randomised(auto.from_config(transformers.AutoConfig.for_model(family, **FAMILIES[family]))).eval()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_transformers_model_converts_whole_and_computes_the_same(family, device):
    original = transformers_model(family).to(device)
    model = te.convert(copy.deepcopy(original))
    expected = [name for name, m in original.named_modules() if type(m).__name__.endswith(("Linear", "Conv1D", "Norm"))]
    assert converted_names(model) == expected
    assert model.lm_head.weight is model.get_input_embeddings().weight
    tokens = torch.randint(50, (2, 6), device=device)
    inputs = {"decoder_input_ids": tokens} if family == "t5" else {}
    assert_same_output_and_gradients(model, original, lambda each: each(tokens, **inputs).logits)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_transformers_loads_what_a_converted_model_saved_after_fp8(family, tmp_path):
    model = te.convert(transformers_model(family))
    tokens = torch.randint(50, (2, 6))
    with te.autocast():
        loss = model(tokens, labels=tokens).loss
    loss.backward()
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    assert converted_names(loaded) == []
    torch.testing.assert_close(loaded(tokens).logits, model(tokens).logits)
