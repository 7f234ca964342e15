"""The Rust part, in `python/src`. It is private."""

from collections.abc import Sequence
from typing import final

import torch

VERSION: str

@final
class Runtime:
    def __new__(cls, gpu: int | None, threads: int, uses_torch_allocator: bool) -> Runtime: ...
    def release_cached_memory(self) -> None: ...
    def memory_in_use(self) -> int: ...

@final
class Group:
    def __new__(cls, collectives: object) -> Group: ...

@final
class Recipe:
    @staticmethod
    def delayed(
        fp8_format: str, margin: int, history_len: int, uses_most_recent: bool, starts_at_one: bool
    ) -> Recipe: ...
    @staticmethod
    def current(fp8_format: str, fast_accumulation: bool) -> Recipe: ...
    @staticmethod
    def block(fp8_format: str) -> Recipe: ...
    @staticmethod
    def mxfp8(fp8_format: str) -> Recipe: ...
    def target_max(self, is_gradient: bool) -> float: ...

@final
class History:
    def read(self) -> list[float]: ...
    def write(self, values: Sequence[float]) -> None: ...

@final
class Scales: ...

@final
class Amaxes:
    def update(self, modules: Sequence[Module], group: Group | None) -> None: ...

@final
class Saved:
    def backward(
        self, saved_tensors: Sequence[torch.Tensor], grad_outputs: Sequence[torch.Tensor], amaxes: Amaxes | None
    ) -> list[torch.Tensor | None]: ...

@final
class Module:
    def __new__(cls, runtime: Runtime, dtype: torch.dtype, layout: object) -> Module: ...
    def scales(self) -> Scales: ...
    def forward(
        self, call: object, tensors: Sequence[torch.Tensor | None], needs_gradient: Sequence[bool] | None
    ) -> tuple[tuple[torch.Tensor, ...], Saved | None, list[torch.Tensor]]: ...
