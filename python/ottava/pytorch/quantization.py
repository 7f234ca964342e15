"""FP8 regions, and what callers ask before they open one."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Literal, ParamSpec, TypeVar, overload

import torch
import torch.distributed as dist

from ..recipe import DelayedScaling, Recipe
from ._amaxes import PendingAmaxes, forget_modules
from ._arguments import refuse
from ._compile import graph_break
from ._region import THREAD, Region
from ._scaling_state import BACKWARD_KEY, FORWARD_KEY

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def get_default_recipe() -> Recipe:
    """Delayed scaling, on every device."""
    return DelayedScaling()


get_default_fp8_recipe = get_default_recipe


class autocast:
    """Runs the GEMMs of this thread's modules in FP8. Regions nest, and an inner one may turn FP8 off.

    A backward pass follows its forward pass, wherever it runs. Delayed scales are updated as the outermost region ends,
    and those of the gradients as a backward pass does. `amax_reduction_group` shares them; by default all ranks do.

    With `enabled=False, calibrating=True`, each linear's input gets the scale that fits it in this region.
    """

    def __init__(
        self,
        enabled: bool = True,
        calibrating: bool = False,
        recipe: Recipe | None = None,
        amax_reduction_group: "dist.ProcessGroup | None" = None,
    ) -> None:
        if isinstance(enabled, Recipe) or isinstance(calibrating, Recipe):
            raise TypeError("a recipe was given for `enabled` or `calibrating`; give it by keyword, as recipe=...")
        if recipe is not None and not isinstance(recipe, Recipe):
            raise TypeError(f"recipe is {recipe!r}; use one from ottava.recipe, such as DelayedScaling()")
        self._enabled = enabled
        self._calibrating = calibrating
        self._recipe = recipe
        self._group = amax_reduction_group

    # The stack changes in these two themselves. A KeyboardInterrupt in a wrapper around them would leave FP8 on.

    def __enter__(self) -> None:
        THREAD.regions.append(self._region())

    def __exit__(self, error_type: type[BaseException] | None, *details: object) -> None:
        THREAD.regions.pop()
        self._end(has_failed=error_type is not None)

    @graph_break
    def _end(self, has_failed: bool) -> None:
        if len(THREAD.regions) > 1:
            return
        pending, THREAD.pending = THREAD.pending, {}
        if not has_failed:
            for amaxes in pending.values():
                amaxes.update_scales()

    def __call__(self, function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
        """Runs each call of `function` in this region."""

        @functools.wraps(function)
        def in_region(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
            with self:
                return function(*arguments, **keywords)

        return in_region

    @graph_break
    def _region(self) -> Region:
        graph_task = torch._C._current_graph_task_id()
        if not self._enabled and not self._calibrating:
            return Region(graph_task=graph_task)
        recipe = self._recipe or get_default_recipe()
        native_recipe = recipe._to_native()
        group = pending = None
        if isinstance(recipe, DelayedScaling):
            group = self._reduction_group() if recipe.reduce_amax else None
            if group not in THREAD.pending:
                THREAD.pending[group] = PendingAmaxes(group)
            pending = THREAD.pending[group]
        if self._enabled:
            return Region(recipe, native_recipe, False, group, pending, graph_task)
        # The other recipes take their scales from each tensor, so they have nothing to calibrate.
        return Region(None, None, pending is not None, group, pending, graph_task)

    def _reduction_group(self) -> "dist.ProcessGroup | None":
        group = self._group
        if group is None and dist.is_available() and dist.is_initialized():
            group = dist.group.WORLD
        return group if group is not None and group.size() > 1 else None


def fp8_autocast(
    enabled: bool = True,
    calibrating: bool = False,
    fp8_recipe: Recipe | None = None,
    fp8_group: "dist.ProcessGroup | None" = None,
) -> autocast:
    """`autocast` under its earlier name."""
    return autocast(enabled, calibrating, fp8_recipe, fp8_group)


def quantized_model_init(
    enabled: bool = True, recipe: Recipe | None = None, preserve_high_precision_init_val: bool = False
) -> AbstractContextManager[None]:
    """Only a hint for speed. Weights stay ordinary parameters, and are cast in each call."""
    refuse(preserve_high_precision_init_val=preserve_high_precision_init_val)
    return nullcontext()


fp8_model_init = quantized_model_init


class FP8GlobalStateManager:
    """What scripts ask of the region that they are in."""

    @staticmethod
    def is_fp8_enabled() -> bool:
        return THREAD.regions[-1].recipe is not None

    @staticmethod
    def is_fp8_calibration() -> bool:
        return THREAD.regions[-1].is_calibrating

    @staticmethod
    def get_fp8_recipe() -> Recipe:
        return THREAD.regions[-1].recipe or get_default_recipe()

    @staticmethod
    def get_meta_tensor_key(forward: bool = True) -> str:
        return FORWARD_KEY if forward else BACKWARD_KEY

    @staticmethod
    def is_fp8_available() -> tuple[bool, str]:
        return check_fp8_support()

    @staticmethod
    def reset() -> None:
        """Forgets which modules the ranks share amaxes for. Each module keeps its own history."""
        forget_modules()


def check_fp8_support() -> tuple[bool, str]:
    """Whether FP8 can run, and if not, why. Every recipe runs on every device that ottava does."""
    if torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 0):
        return False, "ottava needs a GPU of compute capability 8.0 or later, or tensors on the CPU"
    return True, ""


check_mxfp8_support = check_fp8_block_scaling_support = check_nvfp4_support = check_fp8_support


class _Availability:
    """A check as a function that gives its reason only on request."""

    def __init__(self, check: Callable[[], tuple[bool, str]]) -> None:
        self._check = check

    @overload
    def __call__(self, return_reason: Literal[False] = False) -> bool: ...
    @overload
    def __call__(self, return_reason: Literal[True]) -> tuple[bool, str]: ...
    def __call__(self, return_reason: bool = False) -> bool | tuple[bool, str]:
        is_available, reason = self._check()
        return (is_available, reason) if return_reason else is_available


is_fp8_available = is_mxfp8_available = is_fp8_block_scaling_available = _Availability(check_fp8_support)
is_nvfp4_available = is_fp8_available
