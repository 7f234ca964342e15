"""A module's tensor-parallel ranks."""

from dataclasses import dataclass
from types import SimpleNamespace

from torch.distributed import ProcessGroup

from .. import _native
from ._collectives import native_group


@dataclass(frozen=True)
class TensorParallel:
    """The group may come later, through `set_tensor_parallel_group`."""

    group: ProcessGroup | None = None
    size: int = 1

    @staticmethod
    def of(tp_group: ProcessGroup | None, tp_size: int) -> "TensorParallel":
        """As in Transformer Engine, a group's size overrides `tp_size`."""
        if tp_group is not None and not isinstance(tp_group, ProcessGroup):
            raise TypeError(f"tp_group is {tp_group!r}; use a process group that this rank belongs to")
        if tp_size < 1:
            raise ValueError(f"tp_size is {tp_size}; use at least 1")
        return TensorParallel(tp_group, tp_size if tp_group is None else tp_group.size())

    def __deepcopy__(self, memo: object) -> "TensorParallel":
        """A process group cannot be copied, so a copy of a module runs on the same one."""
        return self

    def shard(self, name: str, length: int) -> int:
        """This rank's share of `length`. The first ranks hold what is left over."""
        share, left_over = divmod(length, self.size)
        if left_over == 0:
            return share
        if self.group is None:
            raise ValueError(f"{name} is {length}, which {self.size} ranks share unevenly; pass tp_group")
        return share + (self.group.rank() < left_over)

    def require_parallel_mode(self, set_parallel_mode: bool) -> None:
        # Transformer Engine would divide the weights, and never add up their products.
        if self.size > 1 and not set_parallel_mode:
            raise ValueError(f"there are {self.size} tensor-parallel ranks; pass set_parallel_mode=True")

    def to_native(self) -> _native.Group | None:
        if self.size == 1:
            return None
        if self.group is None:
            raise RuntimeError(f"tp_size is {self.size}; pass tp_group, or call set_tensor_parallel_group first")
        return native_group(self.group)

    def stand_in(self) -> _native.Group:
        """A group of this size without collectives, on which a module's options can be checked."""
        return _native.Group(SimpleNamespace(rank=0, size=self.size))
