"""Writes a tiny random model of each family with `transformers`, and what it computes: python make_fixtures.py"""

from __future__ import annotations

import json
import shutil
import string
from pathlib import Path
from typing import Any

import peft
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import Tensor

ROOT = Path(__file__).parent / "fixtures"
ALPHABET = ["<s>", "<pad>", "</s>", "<unk>", *" \n.,é", *string.ascii_letters]
# The second holds RoBERTa's padding token, which takes no position.
SEQUENCES = [[(7 * index * index + 3) % len(ALPHABET) for index in range(19)], [9, 1, 30, 12, 5]]
COMMON_OPTIONS = {
    "vocab_size": len(ALPHABET),
    "hidden_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "max_position_embeddings": 40,
    "bos_token_id": 0,
    "pad_token_id": 1,
    "eos_token_id": 2,
}
FFN_OPTIONS = {"intermediate_size": 43}
GQA_OPTIONS = FFN_OPTIONS | {"num_key_value_heads": 3, "head_dim": 8}
LLAMA3_ROPE = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "gpt2": ("gpt2", {"n_inner": 43, "scale_attn_by_inverse_layer_idx": True}),
    "gpt_neox": ("gpt_neox", FFN_OPTIONS | {"rotary_pct": 0.5}),
    "gpt_neox_sequential": (
        "gpt_neox",
        FFN_OPTIONS
        | {"rotary_pct": 1.0, "rotary_emb_base": 50, "use_parallel_residual": False, "attention_bias": False},
    ),
    "llama": (
        "llama",
        GQA_OPTIONS | {"mlp_bias": True, "rope_parameters": {"rope_type": "llama3", "rope_theta": 100.0} | LLAMA3_ROPE},
    ),
    "llama_tied": (
        "llama",
        GQA_OPTIONS
        | {"tie_word_embeddings": True, "attention_bias": True, "max_position_embeddings": 1200}
        | {"rope_parameters": {"rope_type": "linear", "rope_theta": 500.0, "factor": 3.0}},
    ),
    "mistral": ("mistral", GQA_OPTIONS | {"sliding_window": 5}),
    "qwen2": ("qwen2", GQA_OPTIONS | {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}),
    "qwen3": ("qwen3", GQA_OPTIONS | {"rms_norm_eps": 0.01}),
    "bert": ("bert", FFN_OPTIONS),
    "roberta": ("roberta", FFN_OPTIONS | {"type_vocab_size": 1, "hidden_act": "relu"}),
}
ADAPTERS: dict[str, dict[str, Any]] = {
    "gpt2": {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True},
    "gpt_neox": {"target_modules": ["query_key_value", "dense"], "use_rslora": True},
    "llama": {"target_modules": ["q_proj", "v_proj", "up_proj", "down_proj"], "rank_pattern": {"v_proj": 3}},
    "bert": {"target_modules": ["key", "value"], "alpha_pattern": {"key": 9}},
}
CHAT_TEMPLATE = "{% for each in messages %}{{ bos_token }}{{ each.role.upper() }} {{ each.content }}\n{% endfor %}"


def randomise(model: Any, matching: str = "") -> None:
    """Biases and norms too, so that one in the wrong place shows."""
    for name, parameter in model.named_parameters():
        if matching in name:
            is_gamma = parameter.dim() == 1 and name.endswith("weight")
            parameter.data = (0.25 * torch.randn_like(parameter) + float(is_gamma)).bfloat16().float()


def write_expected(model: Any, folder: Path, *, with_gradient: bool = False) -> None:
    model.eval()
    token_types = getattr(model.config, "type_vocab_size", 0)
    batches = [{"input_ids": torch.tensor([ids])} for ids in SEQUENCES]
    if token_types:
        for batch in batches:
            batch["token_type_ids"] = batch["input_ids"] % token_types
    embedding = model.get_input_embeddings()
    output = torch.cat([model(**batch)[0][0] for batch in batches])
    tensors = {"output": output.detach()}
    if with_gradient:
        (output.square().sum() / 2).backward()
        tensors["embedding_gradient"] = embedding.weight.grad
    save_file(tensors, folder / "expected.safetensors")


def write_tokenizer(folder: Path) -> None:
    vocabulary = {token: index for index, token in enumerate(ALPHABET)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="<unk>"))
    tokenizer.add_special_tokens(ALPHABET[:4])
    tokenizer.decoder = tokenizers.decoders.Fuse()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.enable_truncation(8)
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "chat_template": CHAT_TEMPLATE}))


def quantised(weight: Tensor, tile: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """E4M3 codes, and a scale for each tile."""
    rows, columns = (min(size, limit) for size, limit in zip(tile, weight.shape, strict=True))
    scales = torch.nn.functional.max_pool2d(weight.abs()[None], (rows, columns), ceil_mode=True)[0] / 448
    element_scales = scales.repeat_interleave(rows, 0).repeat_interleave(columns, 1)[: len(weight), : weight.shape[1]]
    return (weight / element_scales).to(torch.float8_e4m3fn), scales


def write_fp8(name: str, tile: tuple[int, int], scale_name: str, settings: dict[str, Any]) -> None:
    """Its expectation comes from `transformers` reading the result, so that the format is theirs."""
    options = COMMON_OPTIONS | GQA_OPTIONS | {"intermediate_size": 48}
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model("llama", **options))
    randomise(model)
    folder = ROOT / name
    model.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    for key in [key for key in tensors if key.endswith("_proj.weight")]:
        tensors[key], scales = quantised(tensors[key], tile)
        tensors[key.removesuffix("weight") + scale_name] = scales.flatten() if scales.numel() == 1 else scales
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    write_expected(transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), folder)


def compressed_tensors(strategy: str) -> dict[str, Any]:
    weights = {"num_bits": 8, "type": "float", "symmetric": True, "dynamic": False, "strategy": strategy}
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "ignore": ["lm_head"],
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
    }


def write_mixtral() -> None:
    """Its expectation also lists each layer's experts for each token."""
    options = (
        COMMON_OPTIONS | GQA_OPTIONS | {"intermediate_size": 12, "num_local_experts": 5, "router_aux_loss_coef": 0.5}
    )
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model("mixtral", **options))
    torch.manual_seed(1)
    randomise(model)
    folder = ROOT / "mixtral"
    model.bfloat16().save_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    chosen: list[Tensor] = []
    for layer in model.model.layers:
        layer.mlp.gate.register_forward_hook(lambda _module, _inputs, outputs: chosen.append(outputs[2]))
    write_expected(model, folder, with_gradient=True)
    layers = len(model.model.layers)
    experts = torch.stack([torch.cat(chosen[index::layers]) for index in range(layers)]).float()
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "expected.safetensors").items()}
    save_file(tensors | {"experts": experts}, folder / "expected.safetensors")


def main() -> None:
    shutil.rmtree(ROOT, ignore_errors=True)  # so the other scripts that write fixtures must run afterwards
    torch.manual_seed(0)
    for name, (model_type, options) in MODELS.items():
        is_encoder = model_type in ("bert", "roberta")
        auto_class = transformers.AutoModel if is_encoder else transformers.AutoModelForCausalLM
        model = auto_class.from_config(transformers.AutoConfig.for_model(model_type, **COMMON_OPTIONS | options))
        randomise(model)
        model.bfloat16().save_pretrained(ROOT / name, max_shard_size="20KB" if name == "llama" else "1GB")
        model = auto_class.from_pretrained(ROOT / name, dtype=torch.float32)
        write_expected(model, ROOT / name, with_gradient=True)
        if name in ADAPTERS:
            adapted = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=3, **ADAPTERS[name]))
            randomise(adapted, "lora_")
            adapted.peft_config["default"].base_model_name_or_path = name
            adapted.save_pretrained(ROOT / name / "lora", save_embedding_layers=False)
            (ROOT / name / "lora/README.md").unlink()
            write_expected(adapted, ROOT / name / "lora")
    write_tokenizer(ROOT / "llama_tied")
    block = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [8, 12]}
    write_fp8("fp8_blocks", (8, 12), "weight_scale_inv", block)
    write_fp8("fp8_channels", (1, 99), "weight_scale", compressed_tensors("channel"))
    write_fp8("fp8_tensors", (99, 99), "weight_scale", compressed_tensors("tensor"))
    write_mixtral()


if __name__ == "__main__":
    main()
