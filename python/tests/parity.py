"""Runs the cases of tests/parity through `ottava.pytorch`. The README there describes their files."""

import json
import math
import re
import runpy
import sys
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import ottava.pytorch as te
import torch
import torch.distributed as dist
from ottava import recipe as recipes
from safetensors import safe_open

REFERENCE = Path(__file__).resolve().parents[2] / "tests" / "parity"
sys.path.append(str(REFERENCE))  # for what layers.py imports
# By its path, since these tests have a module of the same name.
reference = SimpleNamespace(**runpy.run_path(str(REFERENCE / "layers.py")))

MISSING_MODULES = ("MoE", "LatentAttention")
MISSING_OPTIONS = ("num_experts",)
# These options of a case are no arguments of a constructor.
CALL_OPTIONS = ("m_splits", "core_attention_bias_type")
ROPE_OPTIONS = ("rotary_base", "rotary_percent")

COLUMN_PARALLEL = re.compile(r"fc1_|(qkv|layernorm_query|key_value)\.(?!layer_norm_)|softmax_offset")
ROW_PARALLEL = re.compile(r"fc2_weight|proj\.weight")


@dataclass(frozen=True)
class Case:
    name: str
    version: int
    module: str
    options: dict
    dtype: str
    recipe: dict | None
    steps: int
    max_ranks: int
    tolerance: dict
    tensors: dict

    @staticmethod
    def read(path):
        with safe_open(path, "pt") as file:
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            return Case(name=path.stem, tensors=tensors, **json.loads(file.metadata()["case"]))

    def obstacle(self):
        """The module or option of this case that the front end lacks, or None."""
        if self.module in MISSING_MODULES:
            return self.module
        return next((option for option in MISSING_OPTIONS if option in self.options), None)

    def tensors_under(self, prefix):
        return {name.removeprefix(prefix): tensor for name, tensor in self.tensors.items() if name.startswith(prefix)}

    def is_gated(self):
        return self.options.get("activation") in (*reference.GATES, "clamped_swiglu")

    def sequence_axis(self):
        return 1 if self.options.get("attn_input_format", self.options.get("qkv_format")) == "bshd" else 0


ALL_CASES = [Case.read(path) for path in sorted((REFERENCE / "cases").glob("*.safetensors"))]
CASES = [case for case in ALL_CASES if case.obstacle() is None]
TWO_RANK_CASES = [case for case in CASES if case.max_ranks % 2 == 0]


@dataclass(frozen=True)
class Parallel:
    """This process's place among the tensor-parallel ranks, which are the whole world."""

    rank: int = 0
    size: int = 1
    shards_sequence: bool = False

    def group(self):
        return dist.group.WORLD if self.size > 1 else None

    def arguments(self):
        return {"tp_group": self.group(), "tp_size": self.size, "sequence_parallel": self.shards_sequence}


ONE_PROCESS = Parallel()


# Each sharding can cut a rank's part out of a tensor, and can join the parts into the wholes that must be right.


@dataclass(frozen=True)
class Replicated:
    def shard(self, tensor, parallel):
        return tensor

    def wholes(self, parts):
        return parts


@dataclass(frozen=True)
class PartialSum:
    def shard(self, tensor, parallel):
        return tensor / parallel.size

    def wholes(self, parts):
        return [sum(parts)]


@dataclass(frozen=True)
class Split:
    axis: int
    # A gated MLP stacks two blocks, the gates and the values, and each rank has a part of both.
    blocks: int = 1

    def shard(self, tensor, parallel):
        blocks = tensor.tensor_split(self.blocks, self.axis)
        return torch.cat([block.tensor_split(parallel.size, self.axis)[parallel.rank] for block in blocks], self.axis)

    def wholes(self, parts):
        by_block = zip(*(part.tensor_split(self.blocks, self.axis) for part in parts), strict=True)
        return [torch.cat([piece for block in by_block for piece in block], self.axis)]


def parameter_sharding(case, name):
    mode = case.options.get("parallel_mode")
    if COLUMN_PARALLEL.search(name) or (mode == "column" and name in ("weight", "bias")):
        return Split(0, blocks=2 if "fc1_" in name and case.is_gated() else 1)
    if ROW_PARALLEL.search(name) or (mode == "row" and name == "weight"):
        return Split(1)
    return Replicated()


def activation_sharding(case, name, parallel):
    """Of an input or an output, or of the gradient of one."""
    if name == "grad_layernorm_output" and case.options.get("return_layernorm_output_gathered"):
        return PartialSum()
    name = name.removeprefix("grad_")
    mode = case.options.get("parallel_mode")
    if name in ("query", "key", "value"):
        return Split(-2)
    if name == "output" and (mode == "column" or case.module == "DotProductAttention"):
        return Split(-1)
    if name == "input" and mode == "row":
        return Split(-1)
    if name == "layernorm_output" and case.options.get("return_layernorm_output_gathered"):
        return Replicated()
    if name in ("input", "output", "layernorm_output", "encoder_output") and parallel.shards_sequence:
        return Split(case.sequence_axis())
    return Replicated()


class Mlp(torch.nn.Module):
    """Two linears around the reference's activation, since TE has no MLP without a norm."""

    def __init__(self, case, **arguments):
        super().__init__()
        hidden, ffn = case.options["hidden_size"], case.options["ffn_hidden_size"]
        self.fc1 = te.Linear(hidden, 2 * ffn if case.is_gated() else ffn, parallel_mode="column", **arguments)
        self.fc2 = te.Linear(ffn, hidden, parallel_mode="row", **arguments)
        self.reference = reference.Layers(case.options, recipe=None, parameter=None)
        self.reference.linear = lambda x, prefix, *_: {"fc1_": self.fc1, "fc2_": self.fc2}[prefix](x)

    def forward(self, x):
        return self.reference.mlp(x, prefix="")


class Branch(torch.nn.Module):
    """A LayerNormMLP, and then a norm with the same options."""

    def __init__(self, case, **arguments):
        super().__init__()
        self.mlp = te.LayerNormMLP(**case.options, **arguments, set_parallel_mode=True)
        self.output_norm = getattr(te, case.options["normalization"])(
            case.options["hidden_size"],
            zero_centered_gamma=case.options["zero_centered_gamma"],
            **{name: arguments[name] for name in ("params_dtype", "device", "sequence_parallel")},
        )

    def forward(self, x):
        return self.output_norm(self.mlp(x))


def name_in_case(parameter_name):
    """The cases have flat names where `Mlp` and `Branch` have submodules."""
    return re.sub(r"^(fc[12])\.", r"\1_", parameter_name).removeprefix("mlp.")


def build_module(case, device, parallel):
    options = {name: value for name, value in case.options.items() if name not in CALL_OPTIONS + ROPE_OPTIONS}
    if "window_size" in options:
        options["window_size"] = tuple(options["window_size"])
    if case.module == "DotProductAttention":
        options["kv_channels"] = (options["kv_channels"], case.tensors["step0.value"].shape[-1])
        return te.DotProductAttention(**options, **parallel.arguments()).to(device)

    storage = {"params_dtype": getattr(torch, case.dtype), "device": device}
    if case.module in ("LayerNorm", "RMSNorm"):
        return getattr(te, case.module)(**options, **storage)
    if case.module in ("MLP", "Branch"):
        return (Mlp if case.module == "MLP" else Branch)(case, **storage, **parallel.arguments())
    if case.module in ("LayerNormMLP", "MultiheadAttention", "TransformerLayer"):
        options["set_parallel_mode"] = parallel.size > 1
    return getattr(te, case.module)(**options, **storage, **parallel.arguments())


def build_recipe(description):
    kind = description["kind"]
    fields = {name: value for name, value in description.items() if name.startswith(("fp8_", "disable_"))}
    if kind == "nvfp4":
        return recipes.NVFP4BlockScaling(**fields)
    if kind == "mxfp4":
        return recipes.MXFP4BlockScaling(enable_2d_quantization=not fields.pop("disable_2d_quantization"), **fields)
    fields["fp8_format"] = recipes.Format[description["format"].upper()]
    if kind == "delayed":
        names = ("margin", "amax_history_len", "amax_compute_algo", "first_scale")
        return recipes.DelayedScaling(**fields, **{name: description[name] for name in names})
    kinds = {
        "current": recipes.Float8CurrentScaling,
        "block": recipes.Float8BlockScaling,
        "mxfp8": recipes.MXFP8BlockScaling,
    }
    return kinds[kind](**fields)


def rotary_angles(case):
    options = case.options
    embedding = te.RotaryPositionEmbedding(
        options.get("kv_channels", options["hidden_size"] // options["num_attention_heads"]),
        interleaved=options.get("rotary_pos_interleaved", False),
        **{name: options[name] for name in ROPE_OPTIONS if name in options},
    )
    return embedding(case.tensors["step0.input"].shape[case.sequence_axis()])


def call_module(case, module, inputs, device):
    """The outputs, by name."""
    keywords = inputs | {name: case.options[name] for name in CALL_OPTIONS if name in case.options}
    positional = [keywords.pop(name) for name in ("input", "query", "key", "value") if name in keywords]
    if "cu_seqlens" in keywords:
        keywords["cu_seqlens_q"] = keywords["cu_seqlens_kv"] = keywords.pop("cu_seqlens")
    if "rotary_base" in case.options:
        keywords["rotary_pos_emb"] = rotary_angles(case).to(device)
    outputs = module(*positional, **keywords)
    if case.options.get("return_layernorm_output"):
        return dict(zip(("output", "layernorm_output"), outputs, strict=True))
    return {"output": outputs}


@dataclass(frozen=True)
class Result:
    """One rank's part of a result."""

    tensor: torch.Tensor
    sharding: Replicated | PartialSum | Split


def run(case, device, parallel=ONE_PROCESS, *, uses_fp8=True):
    """This rank's results, under the names of their expectations."""
    module = build_module(case, device, parallel)
    parameters = {name_in_case(name): parameter for name, parameter in module.named_parameters()}
    values = case.tensors_under("param.")
    assert parameters.keys() == values.keys()
    for name, parameter in parameters.items():
        value = parameter_sharding(case, name).shard(values[name], parallel)
        assert (parameter.shape, parameter.dtype) == (value.shape, value.dtype), name
        with torch.no_grad():
            parameter.copy_(value)

    results = {}

    def record(name, tensor, sharding):
        assert tensor.dtype == getattr(torch, case.dtype), name
        results[name] = Result(tensor.detach().to("cpu", torch.float64), sharding)

    recipe = build_recipe(case.recipe) if case.recipe and uses_fp8 else None
    for step in range(case.steps):
        given = {
            name: activation_sharding(case, name, parallel).shard(tensor, parallel).to(device, copy=True)
            for name, tensor in case.tensors_under(f"step{step}.").items()
        }
        inputs = {name: x.requires_grad_(x.is_floating_point()) for name, x in given.items() if "grad_" not in name}
        with te.autocast(enabled=recipe is not None, recipe=recipe, amax_reduction_group=parallel.group()):
            outputs = call_module(case, module, inputs, device)
        torch.autograd.backward(list(outputs.values()), [given[f"grad_{name}"] for name in outputs])
        gradients = {f"grad_{name}": x.grad for name, x in inputs.items() if x.requires_grad}
        for name, tensor in (outputs | gradients).items():
            record(f"step{step}.{name}", tensor, activation_sharding(case, name, parallel))

    for name, parameter in parameters.items():
        is_partial = getattr(parameter, "sequence_parallel", False)
        record(f"grad.{name}", parameter.grad, PartialSum() if is_partial else parameter_sharding(case, name))
    return results


def tensor_core_allowances(case):
    """What a GPU's FP8 sums may add to each tolerance, by the rule in the cases' README."""
    expected = case.tensors_under("expect.")
    given = (tensor for name, tensor in case.tensors.items() if not name.startswith("expect."))
    longest_sum = max(max(x.shape[-1], math.prod(x.shape[:-1])) for x in given)
    # The least exact kernel in "FP8 sums" of docs/gpu.md.
    interval = min(longest_sum, 128)
    capability = torch.cuda.get_device_capability()
    block, bits = (8, 23) if capability < (8, 9) else (16, 13) if capability == (8, 9) else (32, 13)
    sum_error = (math.sqrt(interval) + interval / block) * 2.0**-bits
    allowances = {name: sum_error * float(tensor.norm()) for name, tensor in expected.items()}

    rounding_error = {"float32": 2e-5, "float16": 4e-3, "bfloat16": 3e-2}[case.dtype]
    casts = {"TransformerLayer": 2, "LayerNormMLP": 1, "Branch": 1, "MultiheadAttention": 1}.get(case.module, 0)
    if casts and sum_error > rounding_error:
        for name, without_fp8 in run(case, "cpu", uses_fp8=False).items():
            quantization_error = float((without_fp8.tensor - expected[name]).norm())
            grown = allowances[name]
            for _ in range(casts):
                grown = math.sqrt(grown * math.sqrt(12) * quantization_error)
            allowances[name] = max(allowances[name], min(grown, math.sqrt(2) * quantization_error))
    return allowances


def misses(case, results_by_rank, device):
    """A line for each result that is outside its tolerance."""
    expected = case.tensors_under("expect.")
    assert all(results.keys() == expected.keys() for results in results_by_rank)
    allowances = tensor_core_allowances(case) if device == "cuda" and case.recipe else {}
    lines = []
    for name, expectation in expected.items():
        tolerance = case.tolerance[name] + allowances.get(name, 0.0)
        sharding = results_by_rank[0][name].sharding
        for whole in sharding.wholes([results[name].tensor for results in results_by_rank]):
            assert whole.shape == expectation.shape, name
            error = float((whole - expectation).norm())
            if not error <= tolerance:  # NaN fails too
                lines.append(f"{name} is off by {error:.3g}; the tolerance is {tolerance:.3g}")
    return lines
