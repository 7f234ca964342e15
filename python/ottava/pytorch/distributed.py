"""Activation checkpointing, under the name of the module that has it in Transformer Engine."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, TypeVar

import torch.utils.checkpoint

from ._arguments import refuse
from ._compile import graph_break

_Result = TypeVar("_Result")
_Context = AbstractContextManager[object]


@graph_break
def checkpoint(
    function: Callable[..., _Result],
    *args: Any,
    use_reentrant: bool = True,
    distribute_saved_activations: bool = False,
    tp_group: object = None,
    get_rng_state_tracker: Callable[[], Any] | None = None,
    context_fn: Callable[[], tuple[_Context, _Context]] = torch.utils.checkpoint.noop_context_fn,
    determinism_check: str = "default",
    debug: bool = False,
    **kwargs: Any,
) -> _Result:
    """Runs `function(*args, **kwargs)`, and again in the backward pass instead of keeping its activations.

    The second run has the same recipe, scales and dropout masks. That holds for `torch.utils.checkpoint` too, which
    this calls. It always takes the variant that is not reentrant, which gives the same results in more cases.
    """
    refuse(distribute_saved_activations=distribute_saved_activations)
    if get_rng_state_tracker is not None:
        context_fn = partial(_with_tracker, get_rng_state_tracker(), context_fn)
    try:
        result: _Result = torch.utils.checkpoint.checkpoint(
            partial(function, **kwargs),
            *args,
            use_reentrant=False,
            context_fn=context_fn,
            determinism_check=determinism_check,
            debug=debug,
        )
    except BaseException as error:
        _remove_checkpoint_hooks(error)
        raise
    return result


def _remove_checkpoint_hooks(error: BaseException) -> None:
    """Removes the saved-tensor hooks that `torch.utils.checkpoint` leaves installed when its function raises.

    In PyTorch 2.11 they last as long as a local variable of that call, which the error's traceback keeps alive.
    Meanwhile every backward pass would run the failed function again.
    """
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_globals is vars(torch.utils.checkpoint):
            frame.clear()


def _with_tracker(tracker: Any, context_fn: Callable[[], tuple[_Context, _Context]]) -> tuple[_Context, _Context]:
    """The contexts of `context_fn`, of which the second also rewinds the tracker's generators."""
    first_context, second_context = context_fn()
    first_states = tracker.get_states()

    @contextmanager
    def rewound() -> Iterator[None]:
        present_states = tracker.get_states()
        tracker.set_states(first_states)
        try:
            with second_context:
                yield
        finally:
            tracker.set_states(present_states)

    return first_context, rewound()
