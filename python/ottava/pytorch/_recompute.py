"""Repeating a module's FP8 casts when activation checkpointing runs it again.

`torch.utils.checkpoint` recomputes inside the backward pass. The autocast region has ended by then, and delayed scales
have moved on. So a module notes both in each call that may be under a checkpoint. A recomputation finds the note of its
first call by autograd's sequence numbers, which count the nodes of a graph in the order of their making. Its further
calls take the notes after that.
"""

from __future__ import annotations

import weakref
from bisect import bisect_right
from contextlib import suppress
from dataclasses import dataclass
from operator import attrgetter

import torch
from torch.autograd.function import BackwardCFunction

from .. import _native
from ._region import Region

# What a module remembers. Each micro-batch that waits for its backward pass is usually one region.
MAX_REGIONS = 128
MAX_CALLS = 4096

NO_GRAPH_TASK = -1


@dataclass(slots=True)
class Note:
    """One call of a first pass."""

    region: Region
    scales: _native.Scales
    # The sequence number of its node, or of the reentrant checkpoint's node around it.
    position: int
    is_reentrant: bool
    # These count the changes of the region, and of the hook on saved tensors, since the log began.
    region_number: int
    segment_number: int


def is_inside_function() -> bool:
    """Whether this is the `forward` of an autograd function, as the first pass of a reentrant checkpoint is.

    Only that turns off forward-mode gradients too, apart from inference mode.
    """
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def pack_hook() -> object:
    """The innermost hook on saved tensors, or None. Each pass of a checkpoint that is not reentrant has its own."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return None if hooks is None else hooks[0]


class _HookIdentity:
    """Tells whether a hook is the last one again. It must not keep that alive, which would keep its inputs too."""

    def __init__(self) -> None:
        self._last: weakref.ref[object] | None = None

    def has_changed(self, hook: object) -> bool:
        is_same = self._last is None if hook is None else self._last is not None and self._last() is hook
        if is_same:
            return False
        self._last = None
        # A hook that takes no weak reference is no checkpoint's.
        with suppress(TypeError):
            self._last = weakref.ref(hook)
        return True


class _Log:
    """The notes that one thread has made, in order."""

    def __init__(self) -> None:
        self._notes: list[Note] = []
        self._last_forgotten = -1
        self._noting_hook = _HookIdentity()
        # The recomputation that is under way, and the note that its last call took.
        self._recomputation: tuple[int, int] | None = None
        self._recomputing_hook = _HookIdentity()
        self._cursor = 0
        self._is_reentrant = False

    def add(self, region: Region, scales: _native.Scales, position: int, is_reentrant: bool, hook: object) -> None:
        notes = self._notes
        last = notes[-1] if notes else Note(region, scales, position, is_reentrant, 0, 0)
        region_number = last.region_number + (region is not last.region)
        segment_number = last.segment_number + self._noting_hook.has_changed(hook)
        notes.append(Note(region, scales, position, is_reentrant, region_number, segment_number))
        while len(notes) > MAX_CALLS or region_number - notes[0].region_number >= MAX_REGIONS:
            self._last_forgotten = notes.pop(0).position

    def next_to_repeat(self, graph_task: int, position: int, is_function: bool, hook: object) -> Note | None:
        """`position` is that of the running node, and `is_function` says if that may be a reentrant checkpoint's."""
        notes = self._notes
        is_other_hook = self._recomputing_hook.has_changed(hook)
        if (graph_task, position) != self._recomputation or (is_other_hook and not self._is_reentrant):
            if position <= self._last_forgotten:
                raise RuntimeError(
                    f"a checkpointed module ran in {MAX_REGIONS} or more autocast regions, or {MAX_CALLS} times, "
                    "before this backward pass; run the backward passes sooner"
                )
            return self._begin(graph_task, position, is_function, hook)
        is_last = self._cursor + 1 == len(notes)
        if not is_last and (
            self._is_reentrant or notes[self._cursor + 1].segment_number == notes[self._cursor].segment_number
        ):
            self._cursor += 1
        return notes[self._cursor]

    def _begin(self, graph_task: int, position: int, is_function: bool, hook: object) -> Note | None:
        notes = self._notes
        # A reentrant checkpoint's node was made before its calls. It also sets off the recomputation of a checkpoint
        # around it.
        cursor = bisect_right(notes, position - 1, key=attrgetter("position"))
        self._is_reentrant = (
            is_function
            and cursor < len(notes)
            and notes[cursor].is_reentrant
            and "_recomputation_hook" not in getattr(hook, "__qualname__", "")
        )
        self._recomputation = None
        if not self._is_reentrant:
            # The running node is the last of the checkpointed ones to have saved a tensor.
            cursor = bisect_right(notes, position, key=attrgetter("position")) - 1
            while cursor > 0 and notes[cursor - 1].segment_number == notes[cursor].segment_number:
                cursor -= 1
        if cursor < 0:
            return None
        self._recomputation = (graph_task, position)
        self._cursor = cursor
        return notes[cursor]

    def end(self) -> None:
        """Does nothing, but keeps the log alive as a callback of its backward pass."""


class FirstPasses:
    """A module's notes."""

    def __init__(self) -> None:
        self._ordinary = _Log()
        # A reentrant checkpoint runs a backward pass of its own on what it has recomputed, in which the checkpoints
        # inside it recompute in turn. Their notes are kept by the backward pass that made them, since on a GPU that has
        # a thread, and so sequence numbers, of its own.
        self._nested: weakref.WeakValueDictionary[int, _Log] = weakref.WeakValueDictionary()

    def note(self, graph_task: int, region: Region, scales: _native.Scales, is_reentrant: bool, hook: object) -> None:
        log = self._ordinary if graph_task == NO_GRAPH_TASK else self._nested.get(graph_task)
        if log is None:
            log = self._nested[graph_task] = _Log()
            torch.autograd.Variable._execution_engine.queue_callback(log.end)
        next_position = torch._C._autograd._get_sequence_nr()
        log.add(region, scales, next_position - 1 if is_reentrant else next_position, is_reentrant, hook)

    def next_to_repeat(self, graph_task: int, own_node: type, hook: object) -> Note | None:
        """The call that this one repeats, in a backward pass. `own_node` is the type of ottava's nodes."""
        node = torch._C._current_autograd_node()
        if node is None:
            return None
        enclosing = max((task for task in self._nested if task < graph_task), default=NO_GRAPH_TASK)
        is_function = isinstance(node, BackwardCFunction) and not isinstance(node, own_node)
        log = self._nested.get(enclosing, self._ordinary)
        return log.next_to_repeat(graph_task, node._sequence_nr(), is_function, hook)
