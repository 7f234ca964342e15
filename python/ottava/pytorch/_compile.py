"""Keeping `torch.compile` out of ottava's calls."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])


def graph_break(function: _Function) -> _Function:
    """Runs `function` eagerly. It reads addresses and changes scaling state, neither of which a graph can hold."""
    return cast(_Function, torch.compiler.disable(function))
