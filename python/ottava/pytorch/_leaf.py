"""The modules that own parameters and amax histories themselves."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ._arguments import check_choice
from ._base import BaseModule
from ._devices import default_device
from ._function import Layout
from ._scaling_state import GemmNames, ScalingState
from .utils import init_method_normal

InitMethod = Callable[[torch.Tensor], object]
Device = torch.device | str | int | None

DEFAULT_INIT = init_method_normal(0.023)
PARAMS_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class ParameterRole:
    """How a parameter starts, and how it lies on the tensor-parallel ranks."""

    # A function for a weight, and a constant for the others.
    init: InitMethod | float
    partition_dim: int | None = None
    # Whether each sequence-parallel rank has only a partial sum of the gradient.
    is_partial: bool = False
    # False for a bias that is returned instead of added.
    is_read: bool = True


class LeafModule(BaseModule):
    def _start(
        self,
        gemms: Sequence[GemmNames],
        device: Device,
        params_dtype: torch.dtype | None,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        rng_tracker_name: str | None = None,
    ) -> None:
        """Follows `__init__`, before the first parameter is added."""
        self.params_dtype = params_dtype or torch.get_default_dtype()
        check_choice("params_dtype", self.params_dtype, PARAMS_DTYPES)
        self.get_rng_state_tracker = get_rng_state_tracker
        self.rng_tracker_name = rng_tracker_name
        self._initial_device = default_device() if device is None else torch.device(device)
        self._scaling = ScalingState(gemms)
        self._roles: dict[str, ParameterRole] = {}
        self._names_for_call: list[str] = []
        self._absent_names: list[str] = []
        # The names of the parameters that one GEMM reads together.
        self._fused_names: list[list[str]] = []

    def _add_parameters(self, shapes: dict[str, tuple[int, ...]], role: ParameterRole) -> None:
        """Adds parameters that lie end to end, so that a GEMM can read them as one without a copy."""
        rows = [shape[0] for shape in shapes.values()]
        other_axes = next(iter(shapes.values()))[1:]
        whole = torch.empty(sum(rows), *other_axes, dtype=self.params_dtype, device=self._initial_device)
        for name, part in zip(shapes, whole.split(rows), strict=True):
            self._roles[name] = role
            self.register_parameter(name, nn.Parameter(part))
            if role.is_read:
                self._names_for_call.append(name)
        if len(shapes) > 1:
            self._fused_names.append(list(shapes))

    def _add_absent(self, *names: str) -> None:
        """As in Transformer Engine, a bias that is turned off is an empty tensor."""
        self._absent_names += names
        for name in names:
            setattr(self, name, torch.empty(0, dtype=self.params_dtype, device=self._initial_device))

    def _finish(self) -> None:
        self._check_options()
        self.reset_parameters(defer_init=self._initial_device.type == "meta")

    def reset_parameters(self, defer_init: bool = False) -> None:
        """Initialises the parameters again, unless `defer_init`. Those on the meta device first get memory."""
        if defer_init:
            return
        if any(getattr(self, name).is_meta for name in self._roles):
            self.to_empty(device=default_device(), recurse=False)
        with torch.no_grad():
            for name, role in self._roles.items():
                if callable(role.init):
                    with self._rng_of_this_rank():
                        role.init(getattr(self, name))
                else:
                    getattr(self, name).fill_(role.init)
        self._scaling.load(None)

    def _rng_of_this_rank(self) -> AbstractContextManager[object]:
        if self.get_rng_state_tracker is None:
            return nullcontext()
        names = [] if self.rng_tracker_name is None else [self.rng_tracker_name]
        fork: AbstractContextManager[object] = self.get_rng_state_tracker().fork(*names)
        return fork

    # Callers find the gradients that they must sum by attributes, which PyTorch drops when it remakes a parameter.

    def _tag_parameters(self) -> None:
        for name in self._parameters:
            self._tag_parameter(name)

    def _tag_parameter(self, name: str) -> None:
        role = vars(self).get("_roles", {}).get(name)
        parameter = self._parameters[name]
        if role is None or parameter is None:
            return
        tags = vars(parameter)
        tags["sequence_parallel"] = role.is_partial
        if role.partition_dim is not None:
            tags.update(tensor_model_parallel=True, partition_dim=role.partition_dim, partition_stride=1)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if param is not None and name in vars(self).get("_absent_names", ()):
            raise RuntimeError(f"this {type(self).__name__} was built without {name}, and would never add it")
        super().register_parameter(name, param)
        self._tag_parameter(name)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._tag_parameters()

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        storages = [self._storage_of(names[0]) for names in self._fused_names]
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self._tag_parameters()
        for names, storage in zip(self._fused_names, storages, strict=True):
            if self._storage_of(names[0]) not in (None, storage):
                self._lay_end_to_end(names)
        return self

    def _storage_of(self, name: str) -> int | None:
        """Identifies the storage of an ordinary parameter."""
        parameter = self._parameters.get(name)
        return parameter.untyped_storage()._cdata if type(parameter) is nn.Parameter else None

    def _lay_end_to_end(self, names: list[str]) -> None:
        """Undoes the scattering of a move to another device or dtype."""
        parts = [getattr(self, name) for name in names]
        whole = torch.cat([part.data for part in parts])
        for part, rows in zip(parts, whole.split([len(part) for part in parts]), strict=True):
            part.data = rows

    def _parameters_for_call(self) -> list[torch.Tensor]:
        parameters = self._parameters
        # Parametrizations and FSDP's first version put a plain tensor in a parameter's place.
        return [
            parameter if (parameter := parameters.get(name)) is not None else getattr(self, name)
            for name in self._names_for_call
        ]

    def _describe(self, prefix: str, layout: Layout) -> Iterator[ScalingState]:
        for name in self._names_for_call:
            layout.parameter_names.append(prefix + name)
            layout.partial_gradients.append(self._roles[name].is_partial)
        layout.histories.update({prefix + name: history for name, history in self._scaling.histories.items()})
        yield self._scaling

    @property
    def fp8_meta(self) -> dict[str, Any]:
        """Once delayed scaling has run: its `recipe`, and live views under `scaling_fwd` and `scaling_bwd`."""
        views = self._scaling.views()
        return {"recipe": self._scaling.recipe, **views} if views else {}

    def get_extra_state(self) -> torch.Tensor:
        return self._scaling.to_tensor()

    def set_extra_state(self, state: object) -> None:
        self._scaling.load(state)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """Loaders take tensors on one storage for tied weights, and keep only the first. So each part gets its own."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for key in (prefix + name for names in self._fused_names for name in names):
            part = destination.get(key)
            if type(part) is torch.Tensor and part.is_contiguous() and not part.is_meta:
                start = int(part.storage_offset()) * part.element_size()
                # A slice of a storage shares its memory.
                storage = part.untyped_storage()[start : start + part.nbytes]
                destination[key] = part.new_empty(0).set_(storage, 0, part.shape, part.stride())

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        """A plain checkpoint has no `_extra_state`. Its weights then get scales that are measured anew."""
        _metadata, _strict, missing_keys, *_ = arguments
        super()._load_from_state_dict(state_dict, prefix, *arguments)
        key = f"{prefix}_extra_state"
        if key in missing_keys:
            missing_keys.remove(key)
        if key not in state_dict and any(prefix + name in state_dict for name in self._roles):
            self._scaling.load(None)
