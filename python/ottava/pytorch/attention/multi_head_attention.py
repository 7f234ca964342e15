"""`MultiheadAttention`."""

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed import ProcessGroup

from .._arguments import check_choice, check_sizes, refuse
from .._base import BaseModule, Options
from .._compile import graph_break
from .._leaf import Device, InitMethod
from .._parallel import TensorParallel
from ..module import LayerNorm, LayerNormLinear, Linear, RMSNorm
from ..module._input_norm import norm_output_option
from ..module._projection import arrange
from ..module.norm import norm_options
from ._call import AttentionCall, Offsets, RotaryPosEmb, like_input
from ._masking import Mask, Masking, Window
from .dot_product_attention import DotProductAttention, masking_for_call

# The native layer wants a norm's options even if it has no norm.
_NO_NORM = norm_options("LayerNorm", eps=0.0, zero_centered_gamma=False, has_bias=False)


class MultiheadAttention(BaseModule):
    """An optional norm, the query, key and value projections, `DotProductAttention` and the output projection.

    It returns the output, then the bias of `proj` if `return_bias`, and then the norm's output if there is a norm and
    `return_layernorm_output`. The hints for speed are those of `LayerNormLinear` and `DotProductAttention`.
    """

    layernorm_qkv: LayerNormLinear
    qkv: Linear
    layernorm_query: LayerNormLinear
    query_layer: Linear
    key_value: Linear
    core_attention: DotProductAttention
    proj: Linear
    q_norm: LayerNorm | RMSNorm | None
    k_norm: LayerNorm | RMSNorm | None

    def __init__(
        self,
        hidden_size: int,
        num_attention_heads: int,
        kv_channels: int | None = None,
        attention_dropout: float = 0.1,
        layernorm_epsilon: float = 1e-5,
        init_method: InitMethod | None = None,
        output_layer_init_method: InitMethod | None = None,
        layer_number: int | None = None,
        attn_mask_type: str = "causal",
        window_size: Window = None,
        bottom_right_diagonal: bool | None = None,
        tp_group: ProcessGroup | None = None,
        tp_size: int = 1,
        num_gqa_groups: int | None = None,
        fuse_wgrad_accumulation: bool = False,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        sequence_parallel: bool = False,
        params_dtype: torch.dtype | None = None,
        return_bias: bool = False,
        return_layernorm_output: bool = False,
        input_layernorm: bool = False,
        attention_type: str = "self",
        set_parallel_mode: bool = False,
        fuse_qkv_params: bool = False,
        zero_centered_gamma: bool = False,
        qkv_weight_interleaved: bool = True,
        rotary_pos_interleaved: bool = False,
        ub_overlap_ag: bool = False,
        ub_overlap_rs: bool = False,
        ub_overlap_rs_dgrad: bool = False,
        ub_bulk_dgrad: bool = False,
        ub_bulk_wgrad: bool = False,
        bias: bool = True,
        normalization: str = "LayerNorm",
        device: Device = None,
        qkv_format: str = "sbhd",
        name: str | None = None,
        qk_norm_type: str | None = None,
        qk_norm_eps: float = 1e-6,
        qk_norm_before_rope: bool = False,
        seq_length: int | None = None,
        micro_batch_size: int | None = None,
        softmax_type: str = "vanilla",
        *,
        soft_cap: float | None = None,
        norm_bias: bool = True,
        qk_norm_across_heads: bool = False,
        qk_norm_zero_centered_gamma: bool = False,
        return_layernorm_output_gathered: bool = False,
    ) -> None:
        parallel = TensorParallel.of(tp_group, tp_size)
        parallel.require_parallel_mode(set_parallel_mode)
        super().__init__(parallel, sequence_parallel, fuse_wgrad_accumulation, name=name)
        check_sizes(hidden_size=hidden_size, num_attention_heads=num_attention_heads)
        check_choice("normalization", normalization, ("LayerNorm", "RMSNorm"))
        check_choice("qk_norm_type", qk_norm_type, (None, "RMSNorm", "LayerNorm", "L2Normalization"))
        self.hidden_size = hidden_size
        self.attn_mask_type = attn_mask_type
        self.window_size = window_size
        self.bottom_right_diagonal = bottom_right_diagonal
        self.layer_number = 1 if layer_number is None else layer_number
        self.qkv_format = qkv_format
        self.attention_type = attention_type
        self.input_layernorm = input_layernorm
        self.return_bias = return_bias
        self.return_layernorm_output = return_layernorm_output and input_layernorm
        self.return_layernorm_output_gathered = return_layernorm_output_gathered
        self.fuse_qkv_params = fuse_qkv_params
        self.qkv_weight_interleaved = qkv_weight_interleaved and fuse_qkv_params
        self.rotary_pos_interleaved = rotary_pos_interleaved
        self.qk_norm_type = qk_norm_type
        self.qk_norm_eps = qk_norm_eps
        self.qk_norm_before_rope = qk_norm_before_rope
        self.qk_norm_across_heads = qk_norm_across_heads
        self.qk_norm_zero_centered_gamma = qk_norm_zero_centered_gamma

        head_dim = hidden_size // num_attention_heads if kv_channels is None else kv_channels
        core_attention = DotProductAttention(
            num_attention_heads,
            head_dim,
            num_gqa_groups,
            attention_dropout,
            qkv_format,
            attn_mask_type,
            window_size,
            bottom_right_diagonal,
            tp_size=tp_size,
            tp_group=tp_group,
            layer_number=layer_number,
            attention_type=attention_type,
            softmax_type=softmax_type,
            soft_cap=soft_cap,
            params_dtype=params_dtype,
            device=device,
        )
        self.num_attention_heads = num_attention_heads
        self.num_gqa_groups = core_attention.num_gqa_groups
        self.hidden_size_per_attention_head = head_dim
        self.hidden_size_q = num_attention_heads * head_dim
        # With fewer key/value heads than ranks, each rank has a copy of one.
        self.hidden_size_kv = max(self.num_gqa_groups, parallel.size) * head_dim

        shared: dict[str, Any] = {
            "sequence_parallel": sequence_parallel,
            "fuse_wgrad_accumulation": fuse_wgrad_accumulation,
            "tp_group": tp_group,
            "tp_size": tp_size,
            "get_rng_state_tracker": get_rng_state_tracker,
            "bias": bias,
            "params_dtype": params_dtype,
            "device": device,
        }
        norm: dict[str, Any] = {
            "eps": layernorm_epsilon,
            "normalization": normalization,
            "zero_centered_gamma": zero_centered_gamma,
            "norm_bias": norm_bias,
        }
        # Transformer Engine's order of parts is that of the parameters, by which optimisers' checkpoints go.
        self._add_qk_norms(params_dtype, device)
        self._add_input_projections(
            shared | {"init_method": init_method, "parallel_mode": "column" if set_parallel_mode else None}, norm
        )
        self._add_part("core_attention", core_attention)
        proj = Linear(
            self.hidden_size_q,
            hidden_size,
            init_method=output_layer_init_method,
            return_bias=return_bias,
            parallel_mode="row" if set_parallel_mode else None,
            **shared,
        )
        self._add_part("proj", proj)
        self._check_options()

    def _add_qk_norms(self, dtype: torch.dtype | None, device: Device) -> None:
        if self.qk_norm_type in (None, "L2Normalization"):
            self.q_norm = self.k_norm = None
            return
        kind = RMSNorm if self.qk_norm_type == "RMSNorm" else LayerNorm
        for name, heads in ("q_norm", self.num_attention_heads), ("k_norm", self.num_gqa_groups):
            size = self.hidden_size_per_attention_head * (heads if self.qk_norm_across_heads else 1)
            zero_centered = self.qk_norm_zero_centered_gamma
            self._add_part(
                name, kind(size, self.qk_norm_eps, zero_centered_gamma=zero_centered, dtype=dtype, device=device)
            )

    def _add_input_projections(self, linear: dict[str, Any], norm: dict[str, Any]) -> None:
        def add(name: str, parts: dict[str, int], has_norm: bool, is_split: bool) -> None:
            options = dict(linear)
            options.update(in_features=self.hidden_size, out_features=sum(parts.values()))
            options["parameters_split"] = parts if is_split else None
            self._add_part(name, LayerNormLinear(**options, **norm) if has_norm else Linear(**options))

        query = {"query": self.hidden_size_q}
        key_value = {"key": self.hidden_size_kv, "value": self.hidden_size_kv}
        has_norm = self.input_layernorm
        is_split = not self.fuse_qkv_params
        if self.attention_type == "self":
            self._input_name = "layernorm_qkv" if has_norm else "qkv"
            add(self._input_name, query | key_value, has_norm, is_split)
        else:
            self._input_name = "layernorm_query" if has_norm else "query_layer"
            add(self._input_name, query, has_norm, is_split and has_norm)
            add("key_value", key_value, False, is_split)

    def _attention_options(self) -> Options:
        first = self._parts[self._input_name]
        qk_norm = {
            "normalization": self.qk_norm_type,
            "eps": self.qk_norm_eps,
            "zero_centered_gamma": bool(self.qk_norm_zero_centered_gamma),
            "before_rope": bool(self.qk_norm_before_rope),
            "across_heads": bool(self.qk_norm_across_heads),
        }
        return {
            "hidden_size": self.hidden_size,
            "core": self.core_attention._core_options(),
            "norm": first._norm_options() if isinstance(first, LayerNormLinear) else _NO_NORM,
            "norm_output": norm_output_option(self.return_layernorm_output, self.return_layernorm_output_gathered),
            "bias": bool(self.proj.use_bias),
            "fuse_qkv_params": bool(self.fuse_qkv_params),
            "qkv_weight_interleaved": bool(self.qkv_weight_interleaved),
            "qk_norm": None if self.qk_norm_type is None else qk_norm,
        }

    def _options(self) -> Options:
        return {
            "module": "MultiheadAttention",
            "attention": self._attention_options(),
            "input_layernorm": bool(self.input_layernorm),
            "is_cross_attention": self.attention_type == "cross",
            "proj_bias": bool(self.proj.use_bias and not self.proj.return_bias),
        }

    def _masked(
        self,
        call: AttentionCall,
        settings: Masking,
        mask: Mask,
        offsets: Offsets,
        hidden_states: torch.Tensor,
        encoder_output: torch.Tensor | None,
    ) -> Masking:
        shards = self.tp_size if self.sequence_parallel else 1
        return call.masked(settings, mask, offsets, hidden_states, encoder_output, shards)

    @graph_break
    def forward(
        self,
        hidden_states: torch.Tensor,
        attention_mask: Mask = None,
        encoder_output: torch.Tensor | None = None,
        attn_mask_type: str | None = None,
        window_size: Window = None,
        bottom_right_diagonal: bool | None = None,
        is_first_microbatch: bool | None = None,
        checkpoint_core_attention: bool = False,
        inference_params: object = None,
        rotary_pos_emb: RotaryPosEmb = None,
        core_attention_bias_type: str = "no_bias",
        core_attention_bias: torch.Tensor | None = None,
        alibi_slopes: torch.Tensor | None = None,
        cu_seqlens_q: torch.Tensor | None = None,
        cu_seqlens_kv: torch.Tensor | None = None,
        cu_seqlens_q_padded: torch.Tensor | None = None,
        cu_seqlens_kv_padded: torch.Tensor | None = None,
        max_seqlen_q: int | None = None,
        max_seqlen_kv: int | None = None,
        fast_zero_fill: bool = True,
        pad_between_seqs: bool | None = None,
    ) -> torch.Tensor | tuple[torch.Tensor, ...]:
        """`hidden_states` is `[tokens.., hidden_size]`, with the token axes of `qkv_format`."""
        if inference_params is not None:
            refuse(inference_params=inference_params)
        offsets = Offsets(cu_seqlens_q, cu_seqlens_kv)
        offsets.refuse_gaps(cu_seqlens_q_padded, cu_seqlens_kv_padded, pad_between_seqs)
        settings = masking_for_call(self, attn_mask_type or self.attn_mask_type, window_size, bottom_right_diagonal)
        call = AttentionCall(self.qkv_format, settings)
        call.set_bias(core_attention_bias_type, core_attention_bias, alibi_slopes)
        call.set_rotary(rotary_pos_emb, self.rotary_pos_interleaved)
        call.set_offsets(offsets)
        call.masking = self._masked(call, settings, attention_mask, offsets, hidden_states, encoder_output)

        inputs = (hidden_states, encoder_output, like_input(core_attention_bias, hidden_states))
        return arrange(self._run(inputs, is_first_microbatch, call), self.proj._returned_bias())
