"""Writes what `transformers` and PEFT compute for variants of the fixtures. Run it after make_fixtures.py."""

from __future__ import annotations

import json
import shutil
from typing import Any

import peft
import torch
import transformers
from make_fixtures import ROOT, SEQUENCES, write_expected
from safetensors.torch import save_file
from torch import Tensor

VARIANTS = ROOT / "variants"
ORIGINAL = {"original_max_position_embeddings": 16}
FACTORS = {"short_factor": [1.0, 1.1, 1.3, 1.6], "long_factor": [1.2, 2.0, 3.5, 6.0]}
# Each replaces the RoPE of `qwen3`, whose context is cut to 16 positions so that the longer sequence passes it.
ROPES: dict[str, dict[str, Any]] = {
    "linear": {"rope_type": "linear", "factor": 2.0},
    "dynamic": {"rope_type": "dynamic", "factor": 3.0},
    "yarn": {"rope_type": "yarn", "factor": 4.0} | ORIGINAL,
    "yarn_betas": {"rope_type": "yarn", "factor": 4.0, "beta_fast": 2.0, "beta_slow": 0.1, "truncate": False},
    "yarn_mscale": {"rope_type": "yarn", "factor": 8.0, "mscale": 0.7, "mscale_all_dim": 1.3} | ORIGINAL,
    "yarn_attention_factor": {"rope_type": "yarn", "factor": 2.0, "attention_factor": 0.8} | ORIGINAL,
    "longrope": {"rope_type": "longrope", "factor": 4.0} | FACTORS | ORIGINAL,
}
O_PROJ = {"target_modules": ["o_proj"]}
# Each name starts with that of its model.
ADAPTERS: dict[str, dict[str, Any]] = {
    "llama-patterns": {
        "target_modules": r".*\.(q|v)_proj",
        "exclude_modules": ["layers.1.self_attn.q_proj"],
        "rank_pattern": {r"layers\.0\..*_proj": 1},
        "alpha_pattern": {"v_proj": 9, "layers.0.self_attn.v_proj": 1, ".*": 5},
    },
    "llama-tokens": O_PROJ | {"trainable_token_indices": [10, 3], "layers_to_transform": [1]},
    "llama_tied-ends": {"target_modules": ["embed_tokens", "lm_head"]},
    "llama_tied-saved_head": O_PROJ | {"modules_to_save": ["lm_head", "norm", "layers.0.self_attn.k_proj"]},
    "llama_tied-saved_tied": O_PROJ | {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "llama_tied-biases": {"target_modules": ["q_proj"], "bias": "all"},
    "gpt2-tables": {"target_modules": ["wte", "wpe"], "modules_to_save": ["h.1.mlp.c_fc"]},
    "gpt_neox-head": {"target_modules": ["lm_head"]},
    "mixtral-router": {"target_modules": ["gate", "q_proj"]},
    "llama_tied-head_tokens": O_PROJ | {"trainable_token_indices": {"lm_head": [10, 3]}},
    "gpt2-saved_biases": {"target_modules": ["c_attn"], "modules_to_save": ["ln_f"], "bias": "all"},
}


def load(name: str, **settings: Any) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(ROOT / name, dtype=torch.float32, **settings).eval()


def write_ropes() -> None:
    """Each sequence runs alone, since two of the scalings depend on the longest in a batch."""
    tensors: dict[str, Tensor] = {}
    settings = {}
    for name, rope in ROPES.items():
        settings[name] = {"max_position_embeddings": 16, "rope_parameters": rope | {"rope_theta": 100.0}}
        for index, ids in enumerate(SEQUENCES):
            model = load("qwen3", **json.loads(json.dumps(settings[name])))
            logits = model(input_ids=torch.tensor([ids])).logits[0]
            tensors[f"{name}.{index}.last_logits"] = logits[-1].detach()
            (logits.square().sum() / 2).backward()
            tensors[f"{name}.{index}.gradient"] = model.model.layers[0].self_attn.k_norm.weight.grad
    folder = VARIANTS / "rope"
    folder.mkdir(parents=True)
    (folder / "settings.json").write_text(json.dumps(settings, indent=2) + "\n")
    save_file(tensors, folder / "expected.safetensors")


def write_learning() -> None:
    """Mixtral's loss on a padded batch, whose labels leave out every third token, with its load-balancing loss."""
    model = load("mixtral", output_router_logits=True)
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(ids) for ids in SEQUENCES], batch_first=True)
    mask = torch.tensor([[column < len(row) for column in range(ids.shape[1])] for row in SEQUENCES])
    labels = torch.where(mask & (ids % 3 != 0), (ids + 1) % model.config.vocab_size, -100)
    outputs = model(input_ids=ids, attention_mask=mask, labels=labels)
    outputs.loss.backward()
    tensors = {
        "losses": torch.stack([outputs.loss, outputs.aux_loss]).detach(),
        "router_gradient": model.model.layers[0].mlp.gate.weight.grad,
        "embedding_gradient": model.model.embed_tokens.weight.grad,
    }
    (VARIANTS / "learning").mkdir(parents=True)
    save_file(tensors, VARIANTS / "learning/expected.safetensors")


def write_adapters() -> None:
    """The expectation comes from PEFT reading the folder, so that the format is theirs."""
    for name, options in ADAPTERS.items():
        base, folder = name.partition("-")[0], VARIANTS / name
        adapted = peft.get_peft_model(load(base), peft.LoraConfig(r=2, lora_alpha=3, **options))
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter.data += 0.2 * torch.randn_like(parameter)
        adapted.save_pretrained(folder)
        (folder / "README.md").unlink()

        # Saving sorts the keys of the patterns, whose order matters.
        path = folder / "adapter_config.json"
        patterns = {key: value for key, value in options.items() if key.endswith("_pattern")}
        config = json.loads(path.read_text()) | patterns | {"base_model_name_or_path": base}
        path.write_text(json.dumps(config, indent=2) + "\n")
        write_expected(peft.PeftModel.from_pretrained(load(base), folder), folder)


def main() -> None:
    shutil.rmtree(VARIANTS, ignore_errors=True)
    torch.manual_seed(0)
    write_ropes()
    write_learning()
    write_adapters()


if __name__ == "__main__":
    main()
