"""When the scales of delayed scaling are updated: as a region ends, and as a backward pass does."""

from __future__ import annotations

import weakref

import torch
from torch.distributed import ProcessGroup

from .. import _native
from ._collectives import native_group
from ._scaling_state import read_edits, refresh_views

# For each group, the modules that have ever shared amaxes over it. Every update covers them all, so that the ranks
# need not run the same ones in each step.
_registered: weakref.WeakKeyDictionary[ProcessGroup, dict[_native.Module, None]] = weakref.WeakKeyDictionary()


class PendingAmaxes:
    """The amaxes that have been measured for one update."""

    def __init__(self, group: ProcessGroup | None) -> None:
        self._group = group
        self._amaxes = _native.Amaxes()
        # The ranks need one order, so this is a set that keeps its own.
        self._modules: dict[_native.Module, None] = {}
        read_edits()

    def for_module(self, module: _native.Module) -> _native.Amaxes:
        self._modules[module] = None
        return self._amaxes

    def update_scales(self) -> None:
        if not self._modules:
            return
        modules, self._modules = self._modules, {}
        read_edits()
        if self._group is None:
            self._amaxes.update(list(modules), None)
        else:
            registered = _registered.setdefault(self._group, {})
            registered.update(modules)
            self._amaxes.update(list(registered), native_group(self._group))
        refresh_views()


# Only its callback keeps an entry alive, so that of a backward pass which fails goes away with that.
_of_backward: weakref.WeakValueDictionary[tuple[int, int], PendingAmaxes] = weakref.WeakValueDictionary()


def of_this_backward_pass(group: ProcessGroup | None) -> PendingAmaxes:
    """The amaxes that update the gradients' scales when the running backward pass ends."""
    key = (torch._C._current_graph_task_id(), id(group))
    pending = _of_backward.get(key)
    if pending is None:
        pending = _of_backward[key] = PendingAmaxes(group)
        torch.autograd.Variable._execution_engine.queue_callback(pending.update_scales)
    return pending


def forget_modules() -> None:
    _registered.clear()
