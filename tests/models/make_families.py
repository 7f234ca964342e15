"""Writes tiny random models that run on two ranks, with their outputs and all gradients: python make_families.py"""

from __future__ import annotations

import copy
import shutil
import tempfile
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from make_fixtures import COMMON_OPTIONS, ROOT, SEQUENCES, randomise, write_expected
from safetensors.torch import save_file

SMALL = COMMON_OPTIONS | {"hidden_size": 16, "num_attention_heads": 4}
FFN = {"intermediate_size": 22}
GQA = FFN | {"num_key_value_heads": 2, "head_dim": 6}
GEMMA2 = GQA | {"sliding_window": 5, "query_pre_attn_scalar": 3}
QWEN_MOE = GQA | {"num_hidden_layers": 3, "moe_intermediate_size": 6, "num_experts": 4, "num_experts_per_tok": 2}
SLIDING = {"use_sliding_window": True, "sliding_window": 5}
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 10}
DEEPSEEK = FFN | {
    "num_key_value_heads": 4,
    "kv_lora_rank": 7,
    "qk_nope_head_dim": 5,
    "qk_rope_head_dim": 4,
    "v_head_dim": 3,
    "moe_intermediate_size": 5,
    "n_routed_experts": 6,
    "num_experts_per_tok": 3,
    "first_k_dense_replace": 1,
}
GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "rope_theta": 300.0, "factor": 2.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 20.0},
}
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "gptj": ("gptj", {"num_attention_heads": 2, "rotary_dim": 6, "n_inner": 22}),
    "opt": ("opt", {"ffn_dim": 22}),
    "opt_post_norm": ("opt", {"ffn_dim": 22, "do_layer_norm_before": False, "word_embed_proj_dim": 10}),
    "gemma": ("gemma", GQA | {"hidden_size": 20}),
    "gemma2": ("gemma2", GEMMA2 | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 2.0}),
    "gemma3_text": ("gemma3_text", GEMMA2 | {"sliding_window_pattern": 2, "rope_parameters": GEMMA3_ROPE}),
    "phi3": (
        "phi3",
        FFN
        | {"hidden_size": 32, "num_key_value_heads": 2, "sliding_window": 7, "partial_rotary_factor": 0.5}
        | {"original_max_position_embeddings": 32, "max_position_embeddings": 64}
        | {"rope_parameters": {"rope_type": "longrope", "short_factor": [1.5, 2.0], "long_factor": [3.0, 5.0]}},
    ),
    "olmo2": ("olmo2", GQA | {"attention_bias": True}),
    "qwen2_moe": ("qwen2_moe", QWEN_MOE | SLIDING | {"mlp_only_layers": [1], "shared_expert_intermediate_size": 10}),
    "qwen3_moe": ("qwen3_moe", QWEN_MOE | SLIDING | {"decoder_sparse_step": 2, "norm_topk_prob": True}),
    "deepseek_v3": (
        "deepseek_v3",
        DEEPSEEK
        | {"q_lora_rank": 9, "n_group": 3, "topk_group": 2, "n_shared_experts": 2, "attention_bias": True}
        | {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}},
    ),
    "deepseek_v3_lite": (
        "deepseek_v3",
        DEEPSEEK
        | {"q_lora_rank": None, "n_group": 1, "topk_group": 1, "norm_topk_prob": False, "rope_interleave": False},
    ),
    "gpt_oss": (
        "gpt_oss",
        GQA
        | {"intermediate_size": 6, "num_local_experts": 3, "num_experts_per_tok": 2, "sliding_window": 5}
        | {"swiglu_limit": 1.25, "rope_parameters": YARN | {"truncate": False}},
    ),
    "modernbert": (
        "modernbert",
        FFN
        | {"num_hidden_layers": 4, "local_attention": 6, "global_rope_theta": 300.0, "local_rope_theta": 20.0}
        | {"cls_token_id": 0, "sep_token_id": 2},
    ),
}
ADAPTER_TARGETS = {
    "gptj": ["q_proj", "fc_in"],
    "opt_post_norm": ["v_proj", "out_proj", "project_in"],
    "gemma2": ["q_proj", "down_proj", "embed_tokens"],
    "phi3": ["qkv_proj", "gate_up_proj"],
    "olmo2": ["k_proj", "up_proj"],
    "qwen2_moe": ["q_proj", "o_proj"],
    "deepseek_v3": ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"],
    "gpt_oss": ["q_proj", "v_proj"],
    "modernbert": ["Wqkv", "Wo"],
}


def load(auto_class: Any, folder: Path) -> Any:
    """Only the eager code has every family's soft cap and sinks, and takes experts of any size."""
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return auto_class.from_pretrained(folder, dtype=torch.float32, **eager).eval()


def loss_of(model: Any) -> torch.Tensor:
    """The mean next-token loss, or for an encoder half the mean square of the output."""
    batches = [torch.tensor([ids]) for ids in SEQUENCES]
    if not model.can_generate():
        return torch.cat([model(ids)[0][0] for ids in batches]).square().mean() / 2
    count = sum(ids.shape[1] - 1 for ids in batches)
    return torch.stack([model(ids, labels=ids, num_items_in_batch=count).loss for ids in batches]).sum()


def write_gradients(model: Any, folder: Path) -> None:
    """They take the weights' place in a checkpoint, so that they get the names and layouts of one."""
    model.zero_grad()
    loss = loss_of(model)
    loss.backward()
    for parameter in model.parameters():
        parameter.data = parameter.grad
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.zero_()
    with tempfile.TemporaryDirectory() as temporary:
        model.save_pretrained(temporary)
        shutil.copy(Path(temporary) / "model.safetensors", folder / "gradients.safetensors")
    save_file({"loss": loss.detach()}, folder / "loss.safetensors")


def write_model(name: str, model_type: str, options: dict[str, Any]) -> None:
    folder = ROOT / name
    shutil.rmtree(folder, ignore_errors=True)
    torch.manual_seed(0)
    auto_class = transformers.AutoModel if model_type == "modernbert" else transformers.AutoModelForCausalLM
    model = auto_class.from_config(transformers.AutoConfig.for_model(model_type, **copy.deepcopy(SMALL | options)))
    randomise(model)
    for buffer_name, buffer in model.named_buffers():
        if buffer_name.endswith("e_score_correction_bias"):
            buffer.normal_(0.0, 0.2)
    model.bfloat16().save_pretrained(folder)
    write_expected(load(auto_class, folder), folder)
    write_gradients(load(auto_class, folder), folder)

    if name in ADAPTER_TARGETS:
        settings = peft.LoraConfig(r=2, lora_alpha=3, target_modules=ADAPTER_TARGETS[name])
        adapted = peft.get_peft_model(load(auto_class, folder), settings)
        randomise(adapted, "lora_")
        adapted.peft_config["default"].base_model_name_or_path = name
        adapted.save_pretrained(folder / "lora", save_embedding_layers=False)
        (folder / "lora/README.md").unlink()
        write_expected(adapted, folder / "lora")


def main() -> None:
    for name, (model_type, options) in MODELS.items():
        write_model(name, model_type, options)


if __name__ == "__main__":
    main()
