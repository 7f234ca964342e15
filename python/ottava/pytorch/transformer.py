"""`TransformerLayer`."""

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed import ProcessGroup

from ._arguments import check_choice, refuse
from ._base import BaseModule, Options
from ._compile import graph_break
from ._leaf import Device, InitMethod
from ._parallel import TensorParallel
from .attention import MultiheadAttention
from .attention._call import AttentionCall, Offsets, RotaryPosEmb, like_input
from .attention._masking import Mask, Window, masking_of
from .attention.dot_product_attention import masking_for_call
from .module import LayerNorm, LayerNormMLP, RMSNorm
from .module._projection import arrange


class TransformerLayer(BaseModule):
    """Self-attention, a decoder's cross-attention, and an MLP, each inside a residual connection.

    It runs as one call, so its parts only hold the parameters and their hooks do not fire. With
    `return_layernorm_output` it also returns the output of its first norm. The hints for speed are those of its parts.
    """

    self_attention: MultiheadAttention
    inter_attention: MultiheadAttention
    layernorm_mlp: LayerNormMLP
    layernorm: LayerNorm | RMSNorm

    def __init__(
        self,
        hidden_size: int,
        ffn_hidden_size: int,
        num_attention_heads: int,
        num_gqa_groups: int | None = None,
        layernorm_epsilon: float = 1e-5,
        hidden_dropout: float = 0.1,
        attention_dropout: float = 0.1,
        init_method: InitMethod | None = None,
        output_layer_init_method: InitMethod | None = None,
        layer_number: int | None = None,
        kv_channels: int | None = None,
        self_attn_mask_type: str = "causal",
        window_size: Window = None,
        bottom_right_diagonal: bool | None = None,
        enc_dec_attn_mask_type: str = "no_mask",
        enc_dec_bottom_right_diagonal: bool | None = None,
        enc_dec_window_size: Window = None,
        tp_group: ProcessGroup | None = None,
        tp_size: int = 1,
        params_dtype: torch.dtype | None = None,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        fuse_wgrad_accumulation: bool = False,
        seq_length: int | None = None,
        micro_batch_size: int | None = None,
        sequence_parallel: bool = False,
        apply_residual_connection_post_layernorm: bool = False,
        output_layernorm: bool = False,
        parallel_attention_mlp: bool = False,
        layer_type: str = "encoder",
        drop_path_rate: float = 0.0,
        set_parallel_mode: bool = False,
        fuse_qkv_params: bool = False,
        rotary_pos_interleaved: bool = False,
        zero_centered_gamma: bool = False,
        qkv_weight_interleaved: bool = True,
        ub_tp_comm_overlap: bool = False,
        ub_overlap_ag: bool = True,
        ub_overlap_rs: bool = True,
        ub_overlap_rs_dgrad: bool = False,
        ub_bulk_dgrad: bool = True,
        ub_bulk_wgrad: bool = True,
        bias: bool = True,
        activation: str = "gelu",
        activation_params: dict[str, float] | None = None,
        normalization: str = "LayerNorm",
        device: Device = None,
        attn_input_format: str = "sbhd",
        name: str | None = None,
        qk_norm_type: str | None = None,
        qk_norm_eps: float = 1e-6,
        qk_norm_before_rope: bool = False,
        softmax_type: str = "vanilla",
        *,
        soft_cap: float | None = None,
        norm_bias: bool = True,
        qk_norm_across_heads: bool = False,
        qk_norm_zero_centered_gamma: bool = False,
        return_layernorm_output: bool = False,
        return_layernorm_output_gathered: bool = False,
    ) -> None:
        super().__init__(TensorParallel.of(tp_group, tp_size), sequence_parallel, fuse_wgrad_accumulation, name=name)
        check_choice("layer_type", layer_type, ("encoder", "decoder"))
        if return_layernorm_output and output_layernorm:
            raise ValueError("return_layernorm_output needs the first norm, which output_layernorm removes")
        self.layer_number = layer_number
        self.layer_type = layer_type
        self.hidden_dropout = hidden_dropout
        self.drop_path_rate = drop_path_rate
        self.self_attn_mask_type = self_attn_mask_type
        self.window_size = window_size
        self.bottom_right_diagonal = bottom_right_diagonal
        self.enc_dec_attn_mask_type = enc_dec_attn_mask_type
        self.enc_dec_window_size = enc_dec_window_size
        self.enc_dec_bottom_right_diagonal = enc_dec_bottom_right_diagonal
        self.apply_residual_connection_post_layernorm = apply_residual_connection_post_layernorm
        self.output_layernorm = output_layernorm
        self.parallel_attention_mlp = parallel_attention_mlp
        self.attn_input_format = attn_input_format

        shared: dict[str, Any] = {
            "init_method": init_method,
            "output_layer_init_method": output_layer_init_method,
            "tp_group": tp_group,
            "tp_size": tp_size,
            "get_rng_state_tracker": get_rng_state_tracker,
            "fuse_wgrad_accumulation": fuse_wgrad_accumulation,
            "sequence_parallel": sequence_parallel,
            "set_parallel_mode": set_parallel_mode,
            "params_dtype": params_dtype,
            "device": device,
            "bias": bias,
            "normalization": normalization,
            "zero_centered_gamma": zero_centered_gamma,
            "norm_bias": norm_bias,
        }
        attention: dict[str, Any] = {
            **shared,
            "hidden_size": hidden_size,
            "num_attention_heads": num_attention_heads,
            "num_gqa_groups": num_gqa_groups,
            "kv_channels": kv_channels,
            "attention_dropout": attention_dropout,
            "layernorm_epsilon": layernorm_epsilon,
            "layer_number": layer_number,
            "fuse_qkv_params": fuse_qkv_params,
            "qkv_weight_interleaved": qkv_weight_interleaved,
            "rotary_pos_interleaved": rotary_pos_interleaved,
            "qk_norm_type": qk_norm_type,
            "qk_norm_eps": qk_norm_eps,
            "qk_norm_before_rope": qk_norm_before_rope,
            "qk_norm_across_heads": qk_norm_across_heads,
            "qk_norm_zero_centered_gamma": qk_norm_zero_centered_gamma,
            "softmax_type": softmax_type,
            "soft_cap": soft_cap,
            "qkv_format": attn_input_format,
        }
        self_attention = MultiheadAttention(
            attn_mask_type=self_attn_mask_type,
            window_size=window_size,
            bottom_right_diagonal=bottom_right_diagonal,
            input_layernorm=not output_layernorm,
            return_layernorm_output=return_layernorm_output,
            return_layernorm_output_gathered=return_layernorm_output_gathered,
            **attention,
        )
        self._add_part("self_attention", self_attention)
        if layer_type == "decoder":
            inter_attention = MultiheadAttention(
                attn_mask_type=enc_dec_attn_mask_type,
                window_size=enc_dec_window_size,
                bottom_right_diagonal=enc_dec_bottom_right_diagonal,
                input_layernorm=True,
                attention_type="cross",
                **attention,
            )
            self._add_part("inter_attention", inter_attention)
        mlp = LayerNormMLP(
            hidden_size,
            ffn_hidden_size,
            layernorm_epsilon,
            activation=activation,
            activation_params=activation_params,
            **shared,
        )
        self._add_part("layernorm_mlp", mlp)
        if output_layernorm:
            norm: dict[str, Any] = {
                "eps": layernorm_epsilon,
                "sequence_parallel": self.sequence_parallel,
                "zero_centered_gamma": zero_centered_gamma,
                "dtype": params_dtype,
                "device": device,
            }
            is_rms = normalization == "RMSNorm"
            self._add_part(
                "layernorm", RMSNorm(hidden_size, **norm) if is_rms else LayerNorm(hidden_size, bias=norm_bias, **norm)
            )
        self._check_options()

    def _options(self) -> Options:
        attention = self.self_attention._attention_options()
        # The native layer has one set of options for its norms, and one for its attentions.
        norm = self.layernorm_mlp._norm_options()
        is_uniform = norm == (self.layernorm._norm_options() if self.output_layernorm else attention["norm"])
        if self.layer_type == "decoder":
            expected = attention | {"norm": norm, "norm_output": "not_returned"}
            is_uniform &= self.inter_attention._attention_options() == expected
        if not is_uniform:
            raise NotImplementedError(
                "the norms of a TransformerLayer must have equal options, and so must its attentions"
            )
        return {
            "module": "TransformerLayer",
            "attention": attention | {"norm": norm},
            "mlp": self.layernorm_mlp._mlp_options(),
            "layer": {
                "hidden_dropout": self.hidden_dropout,
                "drop_path_rate": self.drop_path_rate,
                "is_decoder": self.layer_type == "decoder",
                "apply_residual_connection_post_layernorm": bool(self.apply_residual_connection_post_layernorm),
                "output_layernorm": bool(self.output_layernorm),
                "parallel_attention_mlp": bool(self.parallel_attention_mlp),
            },
        }

    def _has_dropout(self) -> bool:
        return self.hidden_dropout > 0 or self.drop_path_rate > 0 or super()._has_dropout()

    @graph_break
    def forward(
        self,
        hidden_states: torch.Tensor,
        attention_mask: Mask = None,
        self_attn_mask_type: str | None = None,
        window_size: Window = None,
        bottom_right_diagonal: bool | None = None,
        encoder_output: torch.Tensor | None = None,
        enc_dec_attn_mask: Mask = None,
        enc_dec_attn_mask_type: str | None = None,
        enc_dec_window_size: Window = None,
        enc_dec_bottom_right_diagonal: bool | None = None,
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
        """`hidden_states` is `[tokens.., hidden_size]`, with the token axes of `attn_input_format`.

        Both attentions of a decoder get the bias or ALiBi. Only self-attention is rotated.
        """
        if inference_params is not None:
            refuse(inference_params=inference_params)
        offsets = Offsets(cu_seqlens_q, cu_seqlens_kv)
        offsets.refuse_gaps(cu_seqlens_q_padded, cu_seqlens_kv_padded, pad_between_seqs)
        attention = self.self_attention
        mask_type = self_attn_mask_type or self.self_attn_mask_type
        settings = masking_for_call(self, mask_type, window_size, bottom_right_diagonal)
        call = AttentionCall(self.attn_input_format, settings)
        call.set_bias(core_attention_bias_type, core_attention_bias, alibi_slopes)
        call.set_rotary(rotary_pos_emb, attention.rotary_pos_interleaved)
        call.set_offsets(offsets)
        call.masking = attention._masked(call, settings, attention_mask, offsets, hidden_states, None)
        if self.layer_type == "decoder":
            diagonal = enc_dec_bottom_right_diagonal
            settings = masking_of(
                enc_dec_attn_mask_type or self.enc_dec_attn_mask_type,
                self.enc_dec_window_size if enc_dec_window_size is None else enc_dec_window_size,
                self.enc_dec_bottom_right_diagonal if diagonal is None else diagonal,
            )
            call.cross_masking = attention._masked(
                call, settings, enc_dec_attn_mask, offsets, hidden_states, encoder_output
            )

        inputs = (hidden_states, encoder_output, like_input(core_attention_bias, hidden_states))
        return arrange(self._run(inputs, is_first_microbatch, call), None)
