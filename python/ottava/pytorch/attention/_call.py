"""The arguments of one attention call, checked and as `src/attention.rs` reads them."""

from dataclasses import dataclass

import torch

from .._arguments import check_choice, refuse
from ._masking import Mask, Masking, aligned_to_true_lengths, padding_mask, with_mask

RotaryPosEmb = torch.Tensor | tuple[torch.Tensor, torch.Tensor] | None

QKV_FORMATS = ("sbhd", "bshd", "thd")
_BIAS_TYPES = ("no_bias", "pre_scale_bias", "post_scale_bias", "alibi")


@dataclass(slots=True)
class Rotary:
    query_angles: torch.Tensor
    key_angles: torch.Tensor | None
    interleaved: bool


@dataclass(slots=True)
class AttentionCall:
    qkv_format: str
    masking: Masking
    # That of a decoder layer's cross-attention.
    cross_masking: Masking | None = None
    bias_type: str = "no_bias"
    alibi_slopes: torch.Tensor | None = None
    rotary: Rotary | None = None
    # These are set for `thd` alone.
    cu_seqlens_q: torch.Tensor | None = None
    cu_seqlens_kv: torch.Tensor | None = None

    def set_bias(self, bias_type: str, bias: torch.Tensor | None, alibi_slopes: torch.Tensor | None) -> None:
        """The bias itself may need a gradient, so it is passed among the inputs."""
        if bias_type == "no_bias" and bias is None and alibi_slopes is None:
            return
        check_choice("core_attention_bias_type", bias_type, _BIAS_TYPES)
        if (bias is not None) != bias_type.endswith("scale_bias"):
            raise ValueError(
                "core_attention_bias goes with the types pre_scale_bias and post_scale_bias, and only those"
            )
        if alibi_slopes is not None and bias_type != "alibi":
            raise ValueError("alibi_slopes need core_attention_bias_type='alibi'")
        if alibi_slopes is not None and alibi_slopes.ndim != 1:
            raise NotImplementedError("ottava takes one ALiBi slope for each head, and none for each sample")
        self.bias_type = bias_type
        self.alibi_slopes = None if alibi_slopes is None else alibi_slopes.detach().float()

    def set_rotary(self, angles: RotaryPosEmb, interleaved: bool) -> None:
        if angles is None:
            return
        query_angles, key_angles = (angles, angles) if isinstance(angles, torch.Tensor) else angles
        key_table = None if key_angles is query_angles else _table(key_angles)
        self.rotary = Rotary(_table(query_angles), key_table, bool(interleaved))

    def set_offsets(self, offsets: "Offsets") -> None:
        if self.qkv_format != "thd":
            return
        if offsets.cu_seqlens_q is None:
            raise ValueError("the format thd needs cu_seqlens_q")
        self.cu_seqlens_q = offsets.cu_seqlens_q.int()
        self.cu_seqlens_kv = None if offsets.cu_seqlens_kv is None else offsets.cu_seqlens_kv.int()

    def masked(
        self,
        settings: Masking,
        mask: Mask,
        offsets: "Offsets",
        queries: torch.Tensor,
        keys: torch.Tensor | None,
        shards: int,
    ) -> Masking:
        """`settings` with its mask. `keys` is None in self-attention. A tensor is one of `shards` of a sequence."""
        if mask is None and settings.has_padding and self.qkv_format != "thd" and offsets.cu_seqlens_q is not None:
            axis = self.qkv_format.index("s")
            mask = padding_mask(offsets.cu_seqlens_q, queries.shape[axis] * shards)
            if keys is not None:
                cu_seqlens_kv = offsets.cu_seqlens_q if offsets.cu_seqlens_kv is None else offsets.cu_seqlens_kv
                mask = (mask, padding_mask(cu_seqlens_kv, keys.shape[axis] * shards))
        if mask is None:
            return settings
        return aligned_to_true_lengths(with_mask(settings, mask), has_alibi=self.bias_type == "alibi")


@dataclass(slots=True)
class Offsets:
    """Where the sequences start: in the tokens for `thd`, and otherwise as if there were no padding."""

    cu_seqlens_q: torch.Tensor | None
    cu_seqlens_kv: torch.Tensor | None

    def refuse_gaps(
        self, padded_q: torch.Tensor | None, padded_kv: torch.Tensor | None, pad_between_seqs: bool | None
    ) -> None:
        if padded_q is None and padded_kv is None and not pad_between_seqs:
            return
        refuse(pad_between_seqs=pad_between_seqs)
        for padded, plain in (padded_q, self.cu_seqlens_q), (padded_kv, self.cu_seqlens_kv):
            if padded is not None and padded is not plain and (plain is None or not torch.equal(padded, plain)):
                raise NotImplementedError("ottava takes no gaps between packed sequences; pack them end to end")


def _table(angles: torch.Tensor) -> torch.Tensor:
    if angles.ndim != 4 or angles.shape[1:3] != (1, 1):
        raise ValueError(f"rotary_pos_emb has shape {list(angles.shape)}; use [positions, 1, 1, rotated channels]")
    return angles.detach().flatten(1).float()


def like_input(bias: torch.Tensor | None, main_input: torch.Tensor) -> torch.Tensor | None:
    """An attention bias in the input's dtype."""
    return None if bias is None else bias.to(main_input.dtype)
