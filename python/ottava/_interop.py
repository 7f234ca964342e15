"""The few things that the native module asks of PyTorch."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor

current_stream = torch.cuda.current_stream


def device_guard(gpu: int | None) -> AbstractContextManager[object]:
    """Makes `gpu` the current one, unless it is None, and the former one again on exit."""
    if gpu is None and not torch.cuda.is_initialized():
        return nullcontext()
    return torch.cuda.device(torch.cuda.current_device() if gpu is None else gpu)


def device_of(gpu: int | None) -> torch.device:
    return torch.device("cpu") if gpu is None else torch.device("cuda", gpu)


def allocate(size: int, gpu: int | None) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device=device_of(gpu))


def alias(owner: torch.Tensor, byte_offset: int, shape: list[int], dtype: torch.dtype) -> torch.Tensor:
    """A tensor on the storage of `owner`. Unlike a view, it may be changed in place after a function returns it."""
    start = owner.storage_offset() * owner.element_size() + byte_offset
    empty = torch.empty(0, dtype=dtype, device=owner.device)
    return empty.set_(owner.untyped_storage(), start // dtype.itemsize, shape)  # type: ignore[call-overload, no-any-return]


def readable(tensor: object, gpu: int | None) -> torch.Tensor:
    """`tensor` with its values in order at its address, on the device `gpu`. It raises if they cannot be."""
    # PyTorch's tensor-parallel modules return these, and count on the next operator to wait.
    if isinstance(tensor, AsyncCollectiveTensor):
        tensor = tensor.wait()
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"a {type(tensor).__name__} was given for a tensor")
    if not (tensor.is_cpu if gpu is None else tensor.device == device_of(gpu)):
        raise RuntimeError(f"a tensor is on device {tensor.device}, but the input is on {device_of(gpu)}")
    if tensor.layout != torch.strided:
        raise TypeError(f"a tensor has the layout {tensor.layout}; use a dense one")
    # PyTorch's own copy would read past the storage too, so this comes first.
    if tensor.numel() and not _has_memory(tensor):
        raise RuntimeError(
            f"a {type(tensor).__name__} of shape {list(tensor.shape)} has no memory of its own; it may be sharded, as "
            "a DTensor is, or freed. Apply FSDP to a whole ottava module, not to its parts"
        )
    # Weights that are mapped from a safetensors file start wherever its header ends.
    if tensor.data_ptr() % tensor.element_size():
        tensor = tensor.clone()
    return tensor.resolve_neg().contiguous()


def _has_memory(tensor: torch.Tensor) -> bool:
    """Whether the storage of `tensor` reaches to its last element."""
    offset = int(tensor.storage_offset())
    # A view into a storage that has been freed has its offset as its address.
    has_address = tensor.data_ptr() not in (0, offset * tensor.element_size())
    last = offset + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return has_address and (last + 1) * tensor.element_size() <= tensor.untyped_storage().nbytes()
