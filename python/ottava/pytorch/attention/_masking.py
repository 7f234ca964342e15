"""Transformer Engine's arguments for masks and windows, as the native attention takes them."""

import warnings
from dataclasses import dataclass
from functools import lru_cache

import torch

from .._arguments import check_choice

Mask = torch.Tensor | tuple[torch.Tensor, torch.Tensor] | list[torch.Tensor] | None
Window = tuple[int, int] | list[int] | None

_MASK_TYPES = (
    "no_mask",
    "causal",
    "causal_bottom_right",
    "padding",
    "padding_causal",
    "padding_causal_bottom_right",
    "arbitrary",
)


@dataclass(frozen=True, slots=True)
class Masking:
    """Which keys each query sees. In a mask, true hides. A side of the window is None if it has no limit."""

    mask_type: str
    window_left: int | None
    window_right: int | None
    bottom_right_diagonal: bool | None
    mask: torch.Tensor | None = None
    query_padding: torch.Tensor | None = None

    @property
    def has_padding(self) -> bool:
        return self.mask_type.startswith("padding")

    @property
    def is_bottom_right(self) -> bool:
        if "causal" in self.mask_type:
            return self.mask_type.endswith("bottom_right")
        return self.bottom_right_diagonal is not False


def masking_of(mask_type: str, window: Window, bottom_right_diagonal: bool | None) -> Masking:
    """The checked settings, without a mask."""
    return _masking_of(mask_type, None if window is None else tuple(window), bottom_right_diagonal)


@lru_cache(maxsize=256)
def _masking_of(mask_type: str, window: tuple[int, ...] | None, bottom_right_diagonal: bool | None) -> Masking:
    mask_type = mask_type.replace(",", "_").replace("-", "_").replace("causal_padding", "padding_causal")
    check_choice("the attention mask type", mask_type, _MASK_TYPES)
    # A causal module's window is (-1, 0), which must not make a call with another mask type causal.
    if window is None or window == (-1, 0):
        window = (-1, -1)
    if len(window) != 2 or min(window) < -1:
        raise ValueError(f"window_size is {window}; use (left, right), each at least 0, or -1 for no limit")
    left, right = (None if side == -1 else side for side in window)
    if "causal" in mask_type and right:
        warnings.warn(f"window_size is {window}, but a {mask_type} mask hides all later keys", stacklevel=2)
    return Masking(mask_type, left, right, bottom_right_diagonal)


def with_mask(
    settings: Masking, mask: torch.Tensor | tuple[torch.Tensor, torch.Tensor] | list[torch.Tensor]
) -> Masking:
    """`mask` is a tensor, or for padding a pair of the queries' and the keys'."""
    if not settings.has_padding and settings.mask_type != "arbitrary":
        # Scripts pass their models' own masks here, in any convention, since Transformer Engine does not read them.
        warnings.warn(
            f"the attention mask is not used with the mask type {settings.mask_type}; for that, use a padding type or "
            "arbitrary",
            stacklevel=2,
        )
        return settings
    query_padding = None
    if not isinstance(mask, torch.Tensor):
        if not settings.has_padding or len(mask) != 2:
            raise ValueError("only a padding mask type takes a pair of masks: the queries', and then the keys'")
        query_padding, mask = mask
    for each in (mask, query_padding):
        if each is not None and each.dtype != torch.bool:
            raise TypeError(f"the attention mask has dtype {each.dtype}; use bool, with true for what is hidden")
    left, right = settings.window_left, settings.window_right
    return Masking(settings.mask_type, left, right, settings.bottom_right_diagonal, mask, query_padding)


def padding_mask(cu_seqlens: torch.Tensor, length: int) -> torch.Tensor:
    """`[batch, 1, 1, length]`, for sequences that are padded on the right."""
    return torch.arange(length, device=cu_seqlens.device) >= cu_seqlens.diff().view(-1, 1, 1, 1)


def aligned_to_true_lengths(masking: Masking, has_alibi: bool) -> Masking:
    """Transformer Engine's bottom-right diagonal ends at each sequence's last query and key that are not padding.

    The native one ends at the tensors' last ones. That differs only if queries and keys have different padding.
    """
    mask, query_padding = masking.mask, masking.query_padding
    if mask is None or query_padding is None or mask is query_padding or not masking.is_bottom_right:
        return masking
    if has_alibi:
        raise NotImplementedError("ottava has no bottom-right ALiBi for queries and keys with different padding")
    left = masking.window_left
    right = 0 if "causal" in masking.mask_type else masking.window_right
    if left is None and right is None:
        return masking

    shift = (~mask).sum(-1, keepdim=True) - (~query_padding).sum(-1, keepdim=True)
    diagonal = torch.arange(query_padding.shape[-1], device=mask.device)[:, None] + shift
    keys = torch.arange(mask.shape[-1], device=mask.device)
    if left is not None:
        mask = mask | (keys < diagonal - left)
    if right is not None:
        mask = mask | (keys > diagonal + right)
    return Masking("padding", None, None, None, mask, query_padding)
