"""A module's amax histories as its `_extra_state`. That is a tensor of bytes, since loaders take only tensors.

A header is followed by one row of float32 for each history: the amax of the next scale, those of past steps from the
newest on, and zeros. All is little-endian.
"""

import math
import struct
import warnings
from itertools import takewhile

import torch
import torch.distributed as dist

_MAGIC = b"ottava\x00\x01"
# The magic bytes, which end in the version, and the numbers of rows and columns.
_HEADER = struct.Struct("<8sII")
# Room for the default history, so that the size is the same in every step.
_MIN_COLUMNS = 1 + 1024
_PICKLE_START = b"\x80"


def encode(histories: list[list[float]]) -> torch.Tensor:
    """Empty if there is nothing to store, except in a distributed job.

    There, loaders such as `torch.distributed.checkpoint` fill a new model's tensors in place, so their sizes must fit.
    """
    is_distributed = dist.is_available() and dist.is_initialized()
    if not histories or not (any(histories) or is_distributed):
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    columns = max(_MIN_COLUMNS, *map(len, histories))
    data = bytearray(_HEADER.pack(_MAGIC, len(histories), columns))
    for values in histories:
        data += struct.pack(f"<{len(values)}f{4 * (columns - len(values))}x", *values)
    return torch.frombuffer(data, dtype=torch.uint8)


def decode(state: object, count: int) -> list[list[float]]:
    """The inverse of `encode`, for a module that has `count` histories."""
    if state is None or (isinstance(state, torch.Tensor) and (state.numel() == 0 or state.is_meta)):
        return [[]] * count
    data = bytes(state.flatten().tolist()) if isinstance(state, torch.Tensor) and state.dtype == torch.uint8 else None
    # Unpickling would run whatever the file says. Transformer Engine's older releases stored a BytesIO.
    if data is None or data.startswith(_PICKLE_START):
        warnings.warn("_extra_state is Transformer Engine's, so the FP8 scales are measured anew", stacklevel=2)
        return [[]] * count

    if len(data) < _HEADER.size or not data.startswith(_MAGIC):
        raise ValueError("_extra_state is damaged, or from a later release of ottava: its header is unknown")
    _, rows, columns = _HEADER.unpack_from(data)
    if rows != count:
        raise ValueError(f"_extra_state is another module's: it has {rows} amax histories, not {count}")
    if columns == 0 or len(data) != _HEADER.size + 4 * rows * columns:
        raise ValueError(f"_extra_state is damaged: {len(data)} bytes do not hold {rows} rows of {columns} amaxes")
    histories = [list(takewhile(bool, row)) for row in struct.iter_unpack(f"<{columns}f", data[_HEADER.size :])]
    if not all(0 < amax < math.inf for values in histories for amax in values):
        raise ValueError("_extra_state is damaged: an amax is negative or not finite")
    return histories
