"""Moves SmolLM2's weights between `transformers` and llama.cpp's GGUF files."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import gguf
import torch


def gguf_name(model: Any, name: str) -> str:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    return str(names.get_name(name, try_suffixes=(".weight",)))


def row_order(model: Any, name: str, rows: int) -> torch.Tensor:
    """The row in `transformers` of each row in GGUF. llama.cpp's rotary pairs are adjacent, not half a head apart."""
    order = torch.arange(rows)
    if not name.endswith(("q_proj.weight", "k_proj.weight")):
        return order
    return order.view(-1, 2, model.config.head_dim // 2).transpose(1, 2).flatten()


def add_tokenizer(writer: Any, path: Path) -> None:
    tokenizer = json.loads(path.read_text())
    ids = tokenizer["model"]["vocab"]
    special = {token["content"] for token in tokenizer["added_tokens"]}
    tokens = sorted(ids, key=ids.get)
    merges = tokenizer["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens])
    writer.add_token_merges([merge if isinstance(merge, str) else " ".join(merge) for merge in merges])
    writer.add_add_bos_token(False)


def write(model: Any, kind: str, path: Path, tokenizer: Path | None = None) -> None:
    """Writes every matrix as `kind`, such as `Q8_0`. Without a `tokenizer.json`, the file serves only for timing."""
    config = model.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_vocab_size(config.vocab_size)
    if tokenizer:
        add_tokenizer(writer, tokenizer)
    else:
        writer.add_tokenizer_model("none")
    matrix_type = gguf.GGMLQuantizationType[kind]
    for name, parameter in model.named_parameters():
        values = parameter.detach()[row_order(model, name, len(parameter))].numpy()
        if values.ndim == 2:
            writer.add_tensor(gguf_name(model, name), gguf.quantize(values, matrix_type), raw_dtype=matrix_type)
        else:
            writer.add_tensor(gguf_name(model, name), values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@torch.no_grad()
def read_into(model: Any, path: Path) -> None:
    """Gives `model` the file's dequantised weights."""
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    for name, parameter in model.named_parameters():
        tensor = tensors[gguf_name(model, name)]
        values = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        parameter[row_order(model, name, len(parameter))] = values
