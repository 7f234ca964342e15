"""The autocast region that a thread is in."""

import threading
from dataclasses import dataclass

from torch.distributed import ProcessGroup

from .. import _native
from ..recipe import Recipe
from ._amaxes import PendingAmaxes


@dataclass(frozen=True, slots=True, eq=False)
class Region:
    # These two are None in high precision.
    recipe: Recipe | None = None
    native_recipe: _native.Recipe | None = None
    is_calibrating: bool = False
    # The ranks that share their amaxes.
    group: ProcessGroup | None = None
    # Present under delayed scaling and calibration.
    pending: PendingAmaxes | None = None
    # The backward pass in which it was entered, or PyTorch's -1 for none.
    graph_task: int = -1


OUTSIDE = Region()


class ThreadState(threading.local):
    def __init__(self) -> None:
        # The innermost is last.
        self.regions = [OUTSIDE]
        # What the outermost region updates as it ends, by the group that shares it.
        self.pending: dict[ProcessGroup | None, PendingAmaxes] = {}


THREAD = ThreadState()
