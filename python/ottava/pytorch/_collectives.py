"""ottava's collectives as calls of `torch.distributed`. The native module calls them, in one order on every rank."""

from __future__ import annotations

import weakref
import zlib
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from .. import _native
from .._interop import device_of

# Waits for a collective, and returns its results.
Wait = Callable[[], list[torch.Tensor]]


class Collectives:
    def __init__(self, group: ProcessGroup) -> None:
        # A group that outlived destroy_process_group would keep its threads running while Python exits.
        self._group = weakref.ref(group)
        self.rank = group.rank()
        self.size = group.size()
        self._has_cpu_backend = "cpu" in dist.get_backend_config(group)

    @property
    def group(self) -> ProcessGroup:
        group = self._group()
        if group is None:
            raise RuntimeError("the process group has been destroyed")
        return group

    def compare_calls(self, signature: str, gpu: int | None) -> None:
        """Raises on every rank unless all make the same call. gloo ends the process if their sizes differ.

        On a GPU nothing is compared, since the host would have to wait for it.
        """
        if gpu is None:
            self.exchange(signature, b"", gpu)

    def exchange(self, signature: str, message: bytes, gpu: int | None) -> list[bytes]:
        """Every rank's `message`."""
        device = device_of(None if self._has_cpu_backend else gpu)
        header = torch.tensor([[zlib.crc32(signature.encode()), len(message)]], device=device)
        checksums, lengths = self.all_gather(header, 0, [1] * self.size)()[0].T.tolist()
        if len(set(checksums)) > 1:
            signatures = [each.decode() for each in self.exchange("", signature.encode(), gpu)]
            calls = "; ".join(f"rank {rank}: {each}" for rank, each in enumerate(signatures))
            raise RuntimeError(f"the ranks make different calls, so their modules or shapes differ ({calls})")
        if not any(lengths):
            return [b""] * self.size
        local = torch.tensor(list(message), dtype=torch.uint8, device=device)
        return [bytes(part.tolist()) for part in self.all_gather(local, 0, lengths)()[0].cpu().split(lengths)]

    def all_gather(self, shard: torch.Tensor, axis: int, lengths: list[int]) -> Wait:
        padded = _padded(shard, axis, max(lengths))
        by_rank = shard.new_empty(self.size, *padded.shape)
        work = dist.all_gather_into_tensor(by_rank.view(-1), padded.view(-1), self.group, async_op=True)

        def wait() -> list[torch.Tensor]:
            work.wait()
            if axis == 0 and min(lengths) == max(lengths):
                return [by_rank.flatten(0, 1)]
            return [torch.cat([by_rank[rank].narrow(axis, 0, length) for rank, length in enumerate(lengths)], axis)]

        return wait

    def reduce_scatter(self, whole: torch.Tensor, axis: int, lengths: list[int]) -> Wait:
        longest = max(lengths)
        by_rank = whole
        if axis != 0 or min(lengths) != longest:
            by_rank = torch.stack([_padded(part, axis, longest) for part in whole.split(lengths, axis)])
        shard = whole.new_empty(*whole.shape[:axis], longest, *whole.shape[axis + 1 :])
        work = dist.reduce_scatter_tensor(shard.view(-1), by_rank.view(-1), group=self.group, async_op=True)
        return _after(work, [shard.narrow(axis, 0, lengths[self.rank])])

    def all_reduce(self, tensor: torch.Tensor, is_max: bool) -> Wait:
        # ottava's tensors never change under their holders.
        result = tensor.clone()
        operation = dist.ReduceOp.MAX if is_max else dist.ReduceOp.SUM
        return _after(dist.all_reduce(result, operation, self.group, async_op=True), [result])

    def all_to_all(self, vectors: list[torch.Tensor]) -> Wait:
        """Each pair of ranks swaps equally many elements, as those that hold copies of a key/value head do."""
        lengths = [len(vector) for vector in vectors]
        sent = torch.cat(vectors)
        received = torch.empty_like(sent)
        work = dist.all_to_all_single(received, sent, lengths, lengths, self.group, async_op=True)
        return _after(work, list(received.split(lengths)))


def _after(work: dist.Work, results: list[torch.Tensor]) -> Wait:
    def wait() -> list[torch.Tensor]:
        work.wait()
        return results

    return wait


def _padded(tensor: torch.Tensor, axis: int, length: int) -> torch.Tensor:
    """`tensor` with zeros up to `length`, since the back ends take only equal shards."""
    missing = length - tensor.shape[axis]
    if missing == 0:
        return tensor
    return torch.cat([tensor, tensor.new_zeros(*tensor.shape[:axis], missing, *tensor.shape[axis + 1 :])], axis)


_groups: weakref.WeakKeyDictionary[ProcessGroup, _native.Group] = weakref.WeakKeyDictionary()


def native_group(group: ProcessGroup) -> _native.Group:
    if group not in _groups:
        _groups[group] = _native.Group(Collectives(group))
    return _groups[group]
