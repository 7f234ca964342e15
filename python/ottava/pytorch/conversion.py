"""Swaps the linears and norms of any model for ottava's."""

import dis
import inspect
from collections.abc import Callable, Iterable, Iterator
from fnmatch import fnmatchcase
from itertools import pairwise
from types import CodeType, FunctionType

import torch
from torch import nn
from torch.nn.modules.module import _WrappedHook

from ._leaf import PARAMS_DTYPES
from .module import LayerNorm, Linear, RMSNorm

# A class may define these and still be replaced without loss.
_REPLACEABLE_METHODS = frozenset({"__init__", "__repr__", "extra_repr", "forward", "reset_parameters"})

_HOOK_TABLES = tuple(name for name, value in vars(nn.Module()).items() if "hook" in name and isinstance(value, dict))


class TransposedLinear(Linear):
    """A `Linear` whose weight is [in_features, out_features], as that of transformers' `Conv1D` is."""

    def _parameters_for_call(self) -> list[torch.Tensor]:
        weight, bias = super()._parameters_for_call()
        return [weight.t(), bias]


def convert(model: nn.Module, *, skip: str | Iterable[str] = ()) -> nn.Module:
    """Replaces the linears and norms in `model` by ottava's, in place.

    Returns `model`, or its replacement if it is itself a linear or a norm. After an error `model` is unchanged.

    The new modules hold the same `Parameter` objects under the same names. So tied weights stay tied, and an optimiser
    made earlier still works. They also keep the hooks, the training mode and any other attributes.

    These are replaced, if their parameters are float32, bfloat16 or float16:

    - `nn.Linear`, unless its parent uses the weight without calling it, as `nn.MultiheadAttention` does;
    - transformers' `Conv1D`, whose weight stays transposed;
    - `nn.LayerNorm` and `nn.RMSNorm` that have a weight;
    - any other module that gives RMSNorm's output on a probe, such as Llama's, T5's or Gemma's norm.

    A module stays if it has more than its replacement would: another `forward`, other methods, parametrizations,
    buffers or further parameters.

    `skip` holds module names, as `named_modules` gives them, or `fnmatch` patterns. A module that matches stays, with
    all that it contains. A pattern that matches no module is an error.

    Convert before sharding. Our classes do not derive from PyTorch's, so convert after any step that looks for
    `nn.Linear`, such as adding PEFT's adapters or resizing transformers' embeddings.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"convert takes a torch.nn.Module, not {type(model).__name__}")
    kept = _skipped(model, skip)
    parents = [module for module in model.modules() if module._modules]
    not_called = {kind: _children_read_but_not_called(kind) for kind in {type(parent) for parent in parents}}
    for parent in parents:
        kept.update(id(child) for name, child in parent.named_children() if name in not_called[type(parent)])

    # Everything that can fail comes before the first change to the model.
    replacements: dict[int, nn.Module] = {}
    for name, module in model.named_modules():
        if id(module) not in kept and (replacement := _replacement(name, module)) is not None:
            replacements[id(module)] = replacement

    for module in list(model.modules()):
        if id(module) in replacements:
            _move_hooks(module, replacements[id(module)])
        # named_children would hide the second name of a child that is registered twice.
        for name, registered in list(module._modules.items()):
            if id(registered) in replacements:
                module._modules[name] = replacements[id(registered)]
    return replacements.get(id(model), model)


def _skipped(model: nn.Module, skip: str | Iterable[str]) -> set[int]:
    """The ids of the modules that `skip` names, and of all that they contain."""
    named = list(model.named_modules(remove_duplicate=False))
    skipped: set[int] = set()
    for pattern in [skip] if isinstance(skip, str) else skip:
        if not isinstance(pattern, str):
            raise TypeError(f"skip holds module names or patterns, not {type(pattern).__name__}")
        matches = [module for name, module in named if name == pattern or fnmatchcase(name, pattern)]
        if not matches:
            raise ValueError(f"skip={pattern!r} matches no module; the names are those of model.named_modules()")
        skipped.update(id(inner) for module in matches for inner in module.modules())
    return skipped


def _children_read_but_not_called(parent: type) -> frozenset[str]:
    """The names `x` for which `forward` reads `.x.weight`, while no method uses `.x` other than for its parameters.

    Such a child never runs, so replacing it would only make it look as if it ran in FP8.
    """
    read, used = set(), set()
    for base in parent.__mro__:
        for method_name, method in vars(base).items():
            if base is nn.Module or not inspect.isfunction(method):
                continue
            code = getattr(inspect.unwrap(method), "__code__", method.__code__)
            for attribute, following in _attribute_loads(code):
                if following not in ("weight", "bias"):
                    used.add(attribute)
                elif following == "weight" and method_name == "forward":
                    read.add(attribute)
    return frozenset(read - used)


def _attribute_loads(code: CodeType) -> Iterator[tuple[str, object]]:
    """Each attribute that `code` loads, with the operand of the instruction that follows."""
    instructions = (each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG")
    for instruction, following in pairwise(instructions):
        if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            yield instruction.argval, following.argval
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _attribute_loads(constant)


def _replacement(name: str, module: nn.Module) -> nn.Module | None:
    """Our module with the parameters and attributes of `module`, or None if we have no equal of it."""
    if isinstance(module, Linear | LayerNorm | RMSNorm) or not _is_plain(module):
        return None
    replacement = _equal_on_meta(module)
    if replacement is None:
        return None
    parameters = list(module.parameters())
    # FSDP writes gathered parameters to the module that it saw when it sharded, so ours would never get them.
    if any(hasattr(each, "device_mesh") or hasattr(each, "_fsdp_flattened") for each in parameters):
        raise ValueError(f"module {name!r} is already sharded; convert the model before sharding it")
    # A tensor subclass, such as a quantised weight, gives the operators a meaning of its own.
    if any(type(each) is not nn.Parameter for each in parameters):
        return None

    if hasattr(replacement, "bias"):
        # Models test `bias is None`, which the empty tensor of a module without a bias would fail.
        del replacement.bias
    for parameter_name, parameter in module._parameters.items():
        replacement.register_parameter(parameter_name, parameter)
    replacement.training = module.training
    # Parents read their children's settings, such as `variance_epsilon`.
    for attribute, value in vars(module).items():
        if not hasattr(replacement, attribute) and attribute != "_compiled_call_impl":
            setattr(replacement, attribute, value)
    return replacement


def _is_plain(module: nn.Module) -> bool:
    """Whether `module` is no more than a weight, perhaps a bias, and its class's `forward`."""
    parameters = {name: each for name, each in module._parameters.items() if each is not None}
    if set(parameters) not in ({"weight"}, {"weight", "bias"}) or module._modules or module._buffers:
        return False
    if any(
        nn.parameter.is_lazy(each) or each.dtype not in PARAMS_DTYPES or each.numel() == 0
        for each in parameters.values()
    ):
        return False
    if "forward" in vars(module):
        return False
    # Static methods do not count: the `kernels` package adds one to Llama's norm.
    return not any(
        isinstance(value, FunctionType | property) and (hasattr(nn.Module, name) or not name.startswith("_"))
        for base in type(module).__mro__
        if base not in (nn.Module, object)
        for name, value in vars(base).items()
        if name not in _REPLACEABLE_METHODS
    )


def _equal_on_meta(module: nn.Module) -> nn.Module | None:
    """Our module that computes what the plain `module` does. On the meta device it draws no random numbers."""
    weight = module.get_parameter("weight")
    bias = module._parameters.get("bias") is not None
    forward = type(module).forward
    # Lightning rebinds nn.Linear and nn.LayerNorm while it builds a model, so these are the classes' own addresses.
    if forward is nn.modules.linear.Linear.forward and weight.ndim == 2:
        return Linear(weight.shape[1], weight.shape[0], bias=bias, params_dtype=weight.dtype, device="meta")
    if forward is nn.modules.normalization.LayerNorm.forward:
        return LayerNorm(weight.shape, eps=vars(module)["eps"], bias=bias, dtype=weight.dtype, device="meta")
    if forward is nn.modules.normalization.RMSNorm.forward and not bias:
        eps = vars(module)["eps"]
        # PyTorch's default is the epsilon of the type that it computes in, which is float32 for all of PARAMS_DTYPES.
        eps = torch.finfo(torch.float32).eps if eps is None else eps
        return RMSNorm(weight.shape, eps=eps, dtype=weight.dtype, device="meta")

    # A further argument, such as the optional gate of Mamba's norm, does something that a probe would not see.
    if len(inspect.signature(forward).parameters) != 2:
        return None
    if weight.ndim == 2 and bias and _is_conv1d(module):
        return TransposedLinear(weight.shape[0], weight.shape[1], params_dtype=weight.dtype, device="meta")
    if weight.ndim == 1 and not bias:
        epsilons = [value for name, value in vars(module).items() if "eps" in name and isinstance(value, float)]
        for eps in epsilons:
            for zero_centered in (False, True):
                if _is_rms_norm(module, eps, zero_centered):
                    return RMSNorm(
                        weight.shape, eps=eps, zero_centered_gamma=zero_centered, dtype=weight.dtype, device="meta"
                    )
    return None


def _is_conv1d(module: nn.Module) -> bool:
    """Whether `module` computes `x @ weight + bias`, with its output width in `nf`."""
    if vars(module).get("nf") != module.get_parameter("weight").shape[1]:
        return False
    weight, bias = _probe_values(5, 3), _probe_values(3)
    stand_in = _stand_in(module, weight=weight, bias=bias)
    vars(stand_in).update(nx=5, nf=3)
    return _computes(stand_in, lambda x: x @ weight + bias, [_probe_values(4, 5), _probe_values(2, 4, 5)])


def _is_rms_norm(module: nn.Module, eps: float, zero_centered: bool) -> bool:
    """Whether `module` computes RMSNorm over its last axis."""
    width = module.get_parameter("weight").shape[0]
    weight = _probe_values(width)
    gamma = 1 + weight if zero_centered else weight
    # The small input shows how eps enters, and the large one shows clipping. The ranks show which axis is normalised.
    inputs = [_probe_values(3, width) * eps**0.5, _probe_values(2, 3, width), _probe_values(2, 2, 3, width) * 1e5]
    return _computes(
        _stand_in(module, weight=weight),
        lambda x: x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * gamma,
        inputs,
    )


def _probe_values(*shape: int) -> torch.Tensor:
    """Fixed values of both signs. Their mean is not zero, which tells LayerNorm from RMSNorm."""
    generator = torch.Generator().manual_seed(len(shape))
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu") + 0.5


def _stand_in(module: nn.Module, **parameters: torch.Tensor) -> nn.Module:
    """A shallow copy of `module` with other parameters. The real ones may be on the meta device, or all ones."""
    stand_in = object.__new__(type(module))
    vars(stand_in).update(vars(module), _parameters={**module._parameters, **parameters}, _buffers={}, _modules={})
    return stand_in


def _computes(stand_in: nn.Module, formula: Callable[[torch.Tensor], torch.Tensor], inputs: list[torch.Tensor]) -> bool:
    """Whether `stand_in` gives the output of `formula` in training and in evaluation, without random numbers."""
    with torch.random.fork_rng(devices=[]), torch.no_grad(), torch.autocast("cpu", enabled=False), torch.device("cpu"):
        random_state = torch.get_rng_state()
        for training in (True, False):
            stand_in.training = training
            for x in inputs:
                try:
                    # Calling `forward` itself keeps the user's hooks from seeing the probe.
                    torch.testing.assert_close(stand_in.forward(x.clone()), formula(x), rtol=1e-5, atol=1e-5)
                except Exception:
                    # Whatever way a foreign module rejects the probe, it is not the module that we look for.
                    return False
        return torch.equal(random_state, torch.get_rng_state())


def _move_hooks(module: nn.Module, replacement: nn.Module) -> None:
    """Gives `replacement` the hook tables of `module` themselves, so that the hooks' handles still remove them."""
    for name in _HOOK_TABLES:
        table = getattr(module, name)
        for key, hook in table.items():
            # A hook on load_state_dict holds a weak reference to its module.
            if isinstance(hook, _WrappedHook) and hook.with_module:
                table[key] = _WrappedHook(hook.hook, replacement)
        table.update(getattr(replacement, name))
        setattr(replacement, name, table)
    replacement._is_full_backward_hook = module._is_full_backward_hook
