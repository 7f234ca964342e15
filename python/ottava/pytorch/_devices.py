"""The native runtime of each device, and the memory that ottava holds."""

import os

import torch

from .. import _native

# On the CPU the default is ottava's pool, which reuses its blocks without a call into Python.
_CPU_USES_TORCH_ALLOCATOR = os.environ.get("OTTAVA_TORCH_ALLOCATOR") == "1"

_runtimes: dict[tuple[torch.device, int], _native.Runtime] = {}


def default_device() -> torch.device:
    """PyTorch's default device if that has been set, or else a GPU if there is one."""
    device = torch.get_default_device()
    return torch.device("cuda") if device.type == "cpu" and torch.cuda.is_available() else device


def runtime_of(device: torch.device, threads: int) -> _native.Runtime:
    if device.type not in ("cpu", "cuda"):
        raise RuntimeError(f"the input is on device {device}; ottava runs on cpu and cuda")
    is_gpu = device.type == "cuda"
    key = (device, 1 if is_gpu else threads)
    if key not in _runtimes:
        _runtimes[key] = _native.Runtime(device.index if is_gpu else None, threads, is_gpu or _CPU_USES_TORCH_ALLOCATOR)
    return _runtimes[key]


def memory_allocated() -> int:
    """The bytes of live tensors in ottava's own pool: on the CPU, outputs, saved activations and gradients."""
    return sum(runtime.memory_in_use() for runtime in _runtimes.values())


def empty_cache() -> None:
    """Returns the unused memory of ottava's own pool to the system."""
    for runtime in list(_runtimes.values()):
        runtime.release_cached_memory()
