"""`DotProductAttention`."""

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed import ProcessGroup

from .._arguments import check_choice, check_sizes, refuse
from .._base import Options
from .._compile import graph_break
from .._leaf import Device, LeafModule, ParameterRole
from .._parallel import TensorParallel
from ._call import QKV_FORMATS, AttentionCall, Offsets, like_input
from ._masking import Mask, Masking, Window, masking_of


class DotProductAttention(LeafModule):
    """Softmax attention over this rank's heads, in memory that is linear in the sequence length. It is never in FP8.

    The arguments of `forward` override those given here. `soft_cap` makes a score `s` `soft_cap * tanh(s / soft_cap)`.
    `checkpoint_core_attention`, `max_seqlen_q`, `max_seqlen_kv`, `fast_zero_fill` and `num_splits` are only hints for
    speed.
    """

    softmax_offset: torch.nn.Parameter | None

    def __init__(
        self,
        num_attention_heads: int,
        kv_channels: int | tuple[int, int],
        num_gqa_groups: int | None = None,
        attention_dropout: float = 0.0,
        qkv_format: str = "sbhd",
        attn_mask_type: str = "causal",
        window_size: Window = None,
        bottom_right_diagonal: bool | None = None,
        sequence_parallel: bool = False,
        tp_size: int = 1,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        tp_group: ProcessGroup | None = None,
        layer_number: int | None = None,
        attention_type: str = "self",
        cp_group: object = None,
        cp_global_ranks: object = None,
        cp_stream: object = None,
        cp_comm_type: str = "p2p",
        softmax_scale: float | None = None,
        softmax_type: str = "vanilla",
        return_max_logit: bool = False,
        name: str | None = None,
        *,
        soft_cap: float | None = None,
        params_dtype: torch.dtype | None = None,
        device: Device = None,
    ) -> None:
        # Its inputs have the whole sequence either way, so sequence_parallel changes nothing here.
        super().__init__(TensorParallel.of(tp_group, tp_size), name=name)
        refuse(cp_group=cp_group, return_max_logit=return_max_logit)
        check_choice("qkv_format", qkv_format, QKV_FORMATS)
        check_choice("attention_type", attention_type, ("self", "cross"))
        check_choice("softmax_type", softmax_type, ("vanilla", "off-by-one", "learnable"))
        key_channels, value_channels = (
            kv_channels if isinstance(kv_channels, tuple | list) else (kv_channels, kv_channels)
        )
        self.num_attention_heads = num_attention_heads
        self.num_gqa_groups = num_attention_heads if num_gqa_groups is None else num_gqa_groups
        check_sizes(
            num_attention_heads=num_attention_heads,
            num_gqa_groups=self.num_gqa_groups,
            kv_channels=min(key_channels, value_channels),
        )
        self.hidden_size_per_attention_head_k = key_channels
        self.hidden_size_per_attention_head_v = value_channels
        self.attention_dropout = attention_dropout
        self.qkv_format = qkv_format
        self.attn_mask_type = attn_mask_type
        self.window_size = window_size
        self.bottom_right_diagonal = bottom_right_diagonal
        self.layer_number = 1 if layer_number is None else layer_number
        self.attention_type = attention_type
        self.softmax_scale = softmax_scale
        self.softmax_type = softmax_type
        self.soft_cap = soft_cap
        masking_of(attn_mask_type, window_size, bottom_right_diagonal)

        self._start([], device, params_dtype)
        if softmax_type == "learnable":
            local_heads = num_attention_heads // self.tp_size
            self._add_parameters({"softmax_offset": (local_heads,)}, ParameterRole(0.0, partition_dim=0))
        else:
            self.softmax_offset = None
        self._finish()

    def _core_options(self) -> Options:
        return {
            "num_attention_heads": self.num_attention_heads,
            "num_gqa_groups": self.num_gqa_groups,
            "kv_channels": self.hidden_size_per_attention_head_k,
            "attention_dropout": self.attention_dropout,
            "softmax_scale": self.softmax_scale,
            "softmax_type": self.softmax_type,
            "soft_cap": self.soft_cap,
        }

    def _options(self) -> Options:
        return {"module": "DotProductAttention", "core": self._core_options()}

    def _has_dropout(self) -> bool:
        return self.attention_dropout > 0

    @graph_break
    def forward(
        self,
        query_layer: torch.Tensor | None = None,
        key_layer: torch.Tensor | None = None,
        value_layer: torch.Tensor | None = None,
        attention_mask: Mask = None,
        qkv_format: str | None = None,
        cu_seqlens_q: torch.Tensor | None = None,
        cu_seqlens_kv: torch.Tensor | None = None,
        cu_seqlens_q_padded: torch.Tensor | None = None,
        cu_seqlens_kv_padded: torch.Tensor | None = None,
        max_seqlen_q: int | None = None,
        max_seqlen_kv: int | None = None,
        attn_mask_type: str | None = None,
        window_size: Window = None,
        bottom_right_diagonal: bool | None = None,
        checkpoint_core_attention: bool = False,
        core_attention_bias_type: str = "no_bias",
        core_attention_bias: torch.Tensor | None = None,
        alibi_slopes: torch.Tensor | None = None,
        fast_zero_fill: bool = True,
        inference_params: object = None,
        pad_between_seqs: bool | None = None,
        fp8_output: bool = False,
        bf16_backward: bool = False,
        num_splits: int | None = 1,
        score_mod: object = None,
        score_mod_bprop: object = None,
        score_mod_tensors: object = None,
        score_mod_bprop_tensors: object = None,
        qkv_layer: torch.Tensor | None = None,
        kv_layer: torch.Tensor | None = None,
        qkv_interleave_dim: int = -3,
    ) -> torch.Tensor:
        """The inputs are `[tokens.., heads, channels]`. The output has the heads merged into its last axis."""
        refuse(
            inference_params=inference_params,
            fp8_output=fp8_output,
            score_mod=score_mod,
            score_mod_bprop=score_mod_bprop,
            score_mod_tensors=score_mod_tensors,
            score_mod_bprop_tensors=score_mod_bprop_tensors,
        )
        tensors = [each for each in (query_layer, key_layer, value_layer) if each is not None]
        for packed in (qkv_layer, kv_layer):
            if packed is not None:
                tensors += packed.unbind(qkv_interleave_dim)
        if len(tensors) != 3:
            raise ValueError("pass query_layer, key_layer and value_layer; or query_layer and kv_layer; or qkv_layer")
        query, key, value = tensors
        if value.shape[-1:] != (self.hidden_size_per_attention_head_v,):
            channels = self.hidden_size_per_attention_head_v
            raise ValueError(f"the value has shape {list(value.shape)}; kv_channels says that it ends in {channels}")

        qkv_format = qkv_format or self.qkv_format
        check_choice("qkv_format", qkv_format, QKV_FORMATS)
        settings = masking_for_call(self, attn_mask_type or self.attn_mask_type, window_size, bottom_right_diagonal)
        offsets = Offsets(cu_seqlens_q, cu_seqlens_kv)
        offsets.refuse_gaps(cu_seqlens_q_padded, cu_seqlens_kv_padded, pad_between_seqs)
        call = AttentionCall(qkv_format, settings)
        call.set_bias(core_attention_bias_type, core_attention_bias, alibi_slopes)
        call.set_offsets(offsets)
        has_own_keys = cu_seqlens_kv is not None and cu_seqlens_kv is not cu_seqlens_q
        call.masking = call.masked(settings, attention_mask, offsets, query, key if has_own_keys else None, 1)

        inputs = (query, key, like_input(core_attention_bias, query), value)
        # `softmax_offset` is usually float32, whatever the inputs are.
        dtype = query.dtype if self.softmax_offset is not None else None
        return self._run(inputs, attention=call, dtype=dtype)[0]


def masking_for_call(module: Any, mask_type: str, window: Window, bottom_right_diagonal: bool | None) -> Masking:
    """A call's settings, and where it has none, the `window_size` and `bottom_right_diagonal` of `module`."""
    return masking_of(
        mask_type,
        module.window_size if window is None else window,
        module.bottom_right_diagonal if bottom_right_diagonal is None else bottom_right_diagonal,
    )
