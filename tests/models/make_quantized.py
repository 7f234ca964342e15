"""Writes tiny checkpoints in NVFP4, MXFP4 and MXFP8, and the logits of their dequantised weights.

    python make_quantized.py

ModelOpt 0.49 and compressed-tensors 0.21 write and dequantise their own formats. OpenAI's writer of gpt-oss needs a
GPU, so torchao 0.18 makes those codes, and `transformers` reads them back.
"""

from __future__ import annotations

import copy
import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import modelopt.torch.quantization as modelopt
import torch
import transformers
from compressed_tensors import quantization
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.compressors.nvfp4 import unpack_fp4_from_uint8
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from make_fixtures import COMMON_OPTIONS, ROOT, SEQUENCES, randomise, write_expected, write_tokenizer
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization.qtensor import NVFP4QTensor
from safetensors.torch import load_file, save_file
from torch import Tensor
from torchao.prototype.mx_formats.mx_tensor import to_mx

SIZES = {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "num_hidden_layers": 1}


def random_model(model_type: str, **options: Any) -> Any:
    config = transformers.AutoConfig.for_model(model_type, **COMMON_OPTIONS | SIZES | options)
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.config.architectures = [type(model).__name__]
    randomise(model)
    return model.eval()


def new_folder(name: str) -> Path:
    shutil.rmtree(ROOT / name, ignore_errors=True)
    return ROOT / name


def finish(model: Any, folder: Path, dequantise: Callable[[dict[str, Tensor], str], Tensor]) -> None:
    """Gives `model` the weights that `folder` stands for, and writes its logits."""
    stored = load_file(folder / "model.safetensors")
    for name, module in model.named_modules():
        if f"{name}.weight_scale" in stored:
            module.weight.data = dequantise(stored, name)
    (folder / "generation_config.json").unlink(missing_ok=True)
    write_expected(model, folder)


def write_modelopt(model: Any) -> None:
    def dequantise(stored: dict[str, Tensor], name: str) -> Tensor:
        codes = stored[f"{name}.weight"]
        weight = NVFP4QTensor(torch.Size([len(codes), 2 * codes.shape[1]]), torch.float32, codes)
        scales = {"scale": stored[f"{name}.weight_scale"], "double_scale": stored[f"{name}.weight_scale_2"]}
        values: Tensor = weight.dequantize(torch.float32, block_sizes={-1: 16}, **scales)
        return values

    folder = new_folder("nvfp4_modelopt")
    ids = torch.tensor(SEQUENCES[:1])
    quantised = modelopt.quantize(copy.deepcopy(model).bfloat16(), modelopt.NVFP4_DEFAULT_CFG, lambda each: each(ids))
    export_hf_checkpoint(quantised, export_dir=folder)
    finish(copy.deepcopy(model), folder, dequantise)
    write_tokenizer(folder)


def calibrate(linear: Any) -> None:
    """What llm-compressor's min-max observer does."""
    arguments = linear.quantization_scheme.weights
    groups = linear.weight.float().unflatten(1, (-1, arguments.group_size))
    global_scale = None
    if hasattr(linear, "weight_global_scale"):
        global_scale = linear.weight_global_scale.data = generate_gparam(groups.min(), groups.max())
    linear.weight_scale.data, _ = calculate_qparams(groups.amin(-1), groups.amax(-1), arguments, global_scale)


def write_compressed_tensors(model: Any, name: str, preset: str) -> None:
    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])

    def dequantise(stored: dict[str, Tensor], name: str) -> Tensor:
        codes = stored.get(f"{name}.weight")
        if codes is None:
            packed = stored[f"{name}.weight_packed"]
            codes = unpack_fp4_from_uint8(packed, len(packed), 2 * packed.shape[1], torch.float32)
        scales = stored[f"{name}.weight_scale"]
        scales = (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()
        global_scale = stored.get(f"{name}.weight_global_scale")
        values: Tensor = quantization.dequantize(codes, scales, args=scheme.weights, global_scale=global_scale)
        return values

    folder = new_folder(name)
    quantised = copy.deepcopy(model).bfloat16()
    config = quantization.QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    quantization.apply_quantization_config(quantised, config)
    for module in quantised.modules():
        if hasattr(module, "quantization_scheme"):
            calibrate(module)
    compressor = ModelCompressor.from_pretrained_model(quantised)
    compressor.compress_model(quantised)
    quantised.save_pretrained(folder)
    compressor.update_config(str(folder))
    finish(copy.deepcopy(model), folder, dequantise)


def write_gpt_oss() -> None:
    options = {"intermediate_size": 32, "num_local_experts": 3, "num_experts_per_tok": 2, "sliding_window": 5}
    folder = new_folder("mxfp4_gpt_oss")
    random_model("gpt_oss", **options).bfloat16().save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        scales, codes = to_mx(tensors.pop(name).mT.contiguous(), torch.float4_e2m1fn_x2, 32)
        tensors[f"{name}_blocks"] = codes.view(torch.uint8).unflatten(-1, (-1, 16))
        tensors[f"{name}_scales"] = scales.view(torch.uint8).reshape(tensors[f"{name}_blocks"].shape[:-1])
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    unconverted = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    settings = {"modules_to_not_convert": unconverted, "quant_method": "mxfp4"}
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    (folder / "generation_config.json").unlink()
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    dequantising = transformers.Mxfp4Config(dequantize=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=dequantising, **eager)
    # Its rotary frequencies stay in float32, and every weight is exact in bfloat16.
    write_expected(model.float(), folder)


if __name__ == "__main__":
    torch.manual_seed(0)
    llama = random_model("llama", intermediate_size=96)
    write_compressed_tensors(llama, "nvfp4_compressed_tensors", "NVFP4A16")
    write_compressed_tensors(llama, "mxfp4_compressed_tensors", "MXFP4")
    write_compressed_tensors(llama, "mxfp8_compressed_tensors", "MXFP8")
    write_gpt_oss()
    write_modelopt(llama)
