"""What every module shares: it holds PyTorch's parameters, and runs one native layer on them."""

import json
import math
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import torch
from torch import nn
from torch.autograd import forward_ad
from torch.distributed import ProcessGroup

from .. import _native
from ..recipe import DelayedScaling
from ._amaxes import of_this_backward_pass
from ._arguments import refuse
from ._devices import runtime_of
from ._function import Call, Layout, NativeFunction, apply
from ._parallel import TensorParallel
from ._recompute import NO_GRAPH_TASK, FirstPasses, is_inside_function, pack_hook
from ._region import OUTSIDE, THREAD, Region
from ._scaling_state import ScalingState
from ._weight_gradients import WeightGradients

Options = dict[str, object]

# PyTorch is removing its tracer.
_is_tracing: Callable[[], bool] = getattr(torch._C, "_is_tracing", lambda: False)
_NODE_TYPE: type = NativeFunction._backward_cls


@dataclass(slots=True)
class Built:
    """A native layer, with what it was built for."""

    module: _native.Module
    # The device, the dtype and the number of threads.
    target: tuple[torch.device, torch.dtype, int]
    layout: Layout
    has_dropout: bool
    scaling_states: list[ScalingState]
    # `BaseModule._edits` when the layout was last found to hold.
    edits: int
    last_recipe: _native.Recipe | None = None


@dataclass(slots=True)
class Transient:
    """What a copy of a module starts afresh."""

    built: Built | None = None
    first_passes: FirstPasses = field(default_factory=FirstPasses)
    delayed_weight_gradients: deque[Callable[[], None]] = field(default_factory=deque)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Transient, ()


class BaseModule(nn.Module):
    """A module that runs as one native call, its parts included."""

    # Counts the writes to any module's options, so that a call need not compare them.
    _edits: ClassVar[list[int]] = [0]

    def __init__(
        self,
        parallel: TensorParallel | None = None,
        sequence_parallel: bool = False,
        fuse_wgrad_accumulation: bool = False,
        delay_wgrad_compute: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__()
        self._parallel = parallel or TensorParallel()
        self.sequence_parallel = sequence_parallel and self._parallel.size > 1
        self.fuse_wgrad_accumulation = fuse_wgrad_accumulation
        self.delay_wgrad_compute = delay_wgrad_compute
        self.name = name
        self._parts: dict[str, BaseModule] = {}
        self._transient = Transient()

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name != "training" and not isinstance(value, torch.Tensor):
            self._edits[0] += 1

    @property
    def tp_group(self) -> ProcessGroup | None:
        return self._parallel.group

    @property
    def tp_size(self) -> int:
        return self._parallel.size

    def set_tensor_parallel_group(self, tp_group: ProcessGroup | None) -> None:
        """Gives a module that was built with only `tp_size` its group."""
        parallel = TensorParallel.of(tp_group, self.tp_size)
        if parallel.size != self.tp_size:
            raise ValueError(f"the group has {parallel.size} ranks, but the module was built for {self.tp_size}")
        self._parallel = parallel
        for part in self._parts.values():
            if part.tp_size == parallel.size:
                part.set_tensor_parallel_group(tp_group)

    def set_context_parallel_group(self, cp_group: object, *arguments: object, **keywords: object) -> None:
        refuse(cp_group=cp_group)

    def reset_parameters(self, defer_init: bool = False) -> None:
        """Initialises the parameters again, unless `defer_init`."""
        for part in self._parts.values():
            part.reset_parameters(defer_init)

    def backward_dw(self) -> None:
        """Under `delay_wgrad_compute`, delivers the weight gradients of the oldest backward pass that still has any."""
        if not self.delay_wgrad_compute:
            return
        if not self._transient.delayed_weight_gradients:
            raise RuntimeError("no weight gradient is waiting; call backward_dw once after each backward pass")
        self._transient.delayed_weight_gradients.popleft()()

    # What subclasses provide.

    def _options(self) -> Options:
        """The native layer's options, as `src/options.rs` reads them."""
        raise NotImplementedError

    def _has_dropout(self) -> bool:
        return any(part._has_dropout() for part in self._parts.values())

    def _communicates(self) -> bool:
        return True

    def _add_part(self, name: str, part: "BaseModule") -> None:
        self.add_module(name, part)
        self._parts[name] = part

    def _parameters_for_call(self) -> list[torch.Tensor]:
        parameters = []
        for name, part in self._parts.items():
            if self._modules.get(name) is not part:
                raise RuntimeError(
                    f"{name} of a {type(self).__name__} was replaced or wrapped, but the module runs as one call and "
                    "would not use it; change its parameters, or compose the parts yourself"
                )
            parameters += part._parameters_for_call()
        return parameters

    def _describe(self, prefix: str, layout: Layout) -> Iterator[ScalingState]:
        """Adds the parameters and the histories to `layout`, and gives the owners of the latter."""
        for name, part in self._parts.items():
            yield from part._describe(f"{prefix}{name}.", layout)

    # The native layer.

    def _layout(self, group: _native.Group | None) -> tuple[Layout, list[ScalingState]]:
        options = json.dumps(_as_json(type(self).__name__, self._options()))
        layout = Layout(options, [], [], {}, group, self.sequence_parallel, self.fuse_wgrad_accumulation)
        return layout, list(self._describe("", layout))

    def _check_options(self) -> None:
        """Ends each constructor, so that bad options raise there. Building takes no memory for the parameters."""
        layout, _ = self._layout(self._parallel.stand_in() if self._communicates() else None)
        _native.Module(runtime_of(torch.device("cpu"), 1), torch.float32, layout)

    def _build(self, target: tuple[torch.device, torch.dtype, int]) -> Built:
        device, dtype, threads = target
        edits = self._edits[0]
        layout, scaling_states = self._layout(self._parallel.to_native() if self._communicates() else None)
        built = self._transient.built
        if built is not None and built.target == target and built.layout == layout:
            built = replace(built, edits=edits)
        else:
            module = _native.Module(runtime_of(device, threads), dtype, layout)
            built = Built(module, target, layout, self._has_dropout(), scaling_states, edits)
        self._transient.built = built
        return built

    def _run(
        self,
        inputs: tuple[torch.Tensor | None, ...],
        is_first_microbatch: bool | None = None,
        attention: object = None,
        dtype: torch.dtype | None = None,
    ) -> tuple[torch.Tensor, ...]:
        """The native layer's outputs. `inputs` are as in `src/layer.rs`.

        Everything is converted to the dtype of `torch.autocast`, or else to `dtype` if that is given.
        """
        main_input = inputs[0]
        if not isinstance(main_input, torch.Tensor):
            raise TypeError(f"the input is a {type(main_input).__name__}; use a tensor")
        device = main_input.device
        parameters = self._parameters_for_call()
        tensors = (*inputs, *parameters)
        if torch._C._is_any_autocast_enabled() and torch.is_autocast_enabled(device.type):
            dtype = torch.get_autocast_dtype(device.type)
        if dtype is None:
            dtype = main_input.dtype
        else:
            tensors = tuple([_converted(tensor, dtype) for tensor in tensors])

        target = (device, dtype, torch.get_num_threads())
        built = self._transient.built
        if built is None or built.target != target or built.edits != self._edits[0]:
            built = self._build(target)

        is_grad_enabled = torch.is_grad_enabled()
        call = self._prepare_call(built, is_grad_enabled)
        call.attention = attention
        if is_first_microbatch is not None:
            call.records_weight_amax = bool(is_first_microbatch)
        needs_gradients = is_grad_enabled and torch._C._any_requires_grad(*tensors)
        # Behind autograd's back, a trace would take the output for a constant, and a tangent would be dropped.
        if not (needs_gradients or _is_tracing() or forward_ad._current_level >= 0):
            return built.module.forward(call, tensors, None)[0]
        if self.fuse_wgrad_accumulation or self.delay_wgrad_compute:
            queue = self._transient.delayed_weight_gradients if self.delay_wgrad_compute else None
            if queue is not None and (call.recasts_weights or not all(each.is_leaf for each in parameters)):
                raise NotImplementedError("delay_wgrad_compute writes to `.grad`, which FSDP and parametrizations miss")
            overwrites = bool(is_first_microbatch)
            call.weight_gradients = WeightGradients(parameters, self.fuse_wgrad_accumulation, overwrites, queue)
        return apply(call, tensors)

    def _prepare_call(self, built: Built, is_grad_enabled: bool) -> Call:
        region = THREAD.regions[-1]
        first_passes = self._transient.first_passes
        scales = None
        graph_task = torch._C._current_graph_task_id()
        hook = pack_hook()
        if graph_task != NO_GRAPH_TASK and (note := first_passes.next_to_repeat(graph_task, _NODE_TYPE, hook)):
            scales = note.scales
            # A region that the checkpointed function has entered itself still holds.
            if region.graph_task != graph_task:
                region = note.region

        is_reentrant = not is_grad_enabled and is_inside_function()
        if is_reentrant or hook is not None:
            first_passes.note(graph_task, region, scales or built.module.scales(), is_reentrant, hook)

        recipe = region.native_recipe
        # A module without linears has nothing to cast, unless attention is in FP8.
        if not built.layout.histories:
            region = OUTSIDE
            if recipe is not None and not recipe.has_fp8_attention:
                recipe = None
        call = Call(built.module, region, recipe, scales)
        if region.pending is not None:
            is_training = is_grad_enabled or is_reentrant
            # A recomputation must count no amax twice.
            if (is_training or region.is_calibrating) and scales is None:
                call.amaxes = region.pending.for_module(built.module)
                call.is_calibrating = region.is_calibrating
            if scales is not None:
                # A reentrant checkpoint's own backward pass is only a part of this one.
                call.backward_amaxes = of_this_backward_pass(region.group)
            if built.last_recipe is not region.native_recipe:
                _note_recipe(built, region)
        rounds_stochastically = recipe is not None and recipe.rounds_stochastically
        if self.training and (built.has_dropout or rounds_stochastically):
            call.dropout_seed = _draw_seed()
        # Both versions of FSDP mark the modules whose parameters they shard.
        call.recasts_weights = "_is_fsdp_managed_module" in self.__dict__
        return call


def _as_json(name: str, value: Any) -> object:
    """The option `name` as JSON can hold it. It may be one of NumPy's or PyTorch's scalars."""
    if isinstance(value, dict):
        return {key: _as_json(key, each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(name, each) for each in value]
    if hasattr(value, "item"):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"{name} is {value}; use a finite number")
    return value


def _converted(tensor: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor | None:
    is_other_float = isinstance(tensor, torch.Tensor) and tensor.dtype is not dtype and tensor.is_floating_point()
    return tensor.to(dtype) if tensor is not None and is_other_float else tensor


def _note_recipe(built: Built, region: Region) -> None:
    built.last_recipe = region.native_recipe
    if isinstance(region.recipe, DelayedScaling):
        for state in built.scaling_states:
            state.recipe = replace(region.recipe)


def _draw_seed() -> int:
    """From the CPU's generator on every device, since reading a GPU's would wait for it. Checkpoints restore both."""
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_())
