"""Runs the command on tiny models of random options, beside `transformers`: python sweep_families.py PATH_TO_OTTAVA

For each it compares the loss on one rank and on two, the greedy tokens, and the loss of the export and of a trained
adapter once `transformers` and PEFT have loaded those.
"""

from __future__ import annotations

import argparse
import copy
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import peft
import tokenizers
import torch
import transformers
from make_families import MODELS, SMALL, YARN, load
from make_fixtures import randomise, write_tokenizer

TEXT = "The quick brown fox, and a dog."
NEW_TOKENS = 6
TOLERANCE = 1e-4
LINEAR_ROPE = {"rope_type": "linear", "rope_theta": 50.0, "factor": 2.0}
# For each option, the values that are tried if a family's config has it.
CHOICES: dict[str, list[Any]] = {
    "num_hidden_layers": [1, 3, 4],
    "num_key_value_heads": [1, 2, 4],
    "tie_word_embeddings": [False, True],
    "attention_bias": [False, True],
    "qkv_bias": [False, True],
    "enable_bias": [False, True],
    "_remove_final_layer_norm": [False, True],
    "rms_norm_eps": [1e-6, 1e-2],
    "hidden_act": ["silu", "gelu", "relu"],
    "hidden_activation": ["gelu_pytorch_tanh", "gelu", "silu"],
    "sliding_window": [3, 8, 100],
    "use_sliding_window": [False, True],
    "max_window_layers": [0, 2, 28],
    "final_logit_softcapping": [None, 1.0, 30.0],
    "norm_topk_prob": [False, True],
    "num_experts_per_tok": [1, 2],
    "decoder_sparse_step": [1, 2],
    "first_k_dense_replace": [0, 1, 5],
    "n_shared_experts": [0, 1, 2],
    "routed_scaling_factor": [1.0, 2.5],
    "rope_interleave": [False, True],
}
# These have one RoPE for all layers, and take any scaling.
SCALED_FAMILIES = ("gemma", "gemma2", "olmo2", "qwen2_moe", "qwen3_moe", "deepseek_v3", "gpt_oss")


def random_options(model_type: str, options: dict[str, Any], generator: random.Random) -> dict[str, Any]:
    defaults = transformers.AutoConfig.for_model(model_type)
    options = copy.deepcopy(SMALL | options)
    for key, values in CHOICES.items():
        is_fixed = model_type == "deepseek_v3" and key == "num_key_value_heads"
        if hasattr(defaults, key) and not is_fixed:
            options[key] = generator.choice(values)
    if model_type in SCALED_FAMILIES:
        options["rope_parameters"] = dict(generator.choice([YARN, LINEAR_ROPE, {"rope_type": "default"}]))
    return options


def ottava(binary: str, *arguments: str | Path) -> Any:
    result = subprocess.run([binary, *arguments, "--json"], check=False, capture_output=True, text=True)
    if result.returncode != 0:
        raise RuntimeError(result.stderr)
    return json.loads(result.stdout.splitlines()[-1])


@torch.no_grad()
def errors_of(binary: str, root: Path) -> dict[str, float]:
    """`root` holds the model in `model`."""
    folder, text = root / "model", root / "text.txt"
    text.write_text(TEXT)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_truncation()
    ids = torch.tensor([tokenizer.encode(TEXT, add_special_tokens=False).ids])
    model = load(transformers.AutoModelForCausalLM, folder)
    loss = model(ids, labels=ids).loss.item()

    evaluate: list[str | Path] = ["eval", "--model", folder, "--text", text]
    errors = {f"{ranks} ranks": ottava(binary, *evaluate, f"--ranks={ranks}")["loss"] - loss for ranks in (1, 2)}

    flags = [f"--prompt={TEXT[:9]}", f"--max-new-tokens={NEW_TOKENS}", "--ignore-eos"]
    tokens = ottava(binary, "generate", "--model", folder, *flags)["token_ids"]
    whole = torch.tensor([tokenizer.encode(TEXT[:9]).ids + tokens])
    logits = model(whole).logits[0, -NEW_TOKENS - 1 : -1]
    errors["tokens"] = (logits.max(1).values - logits[range(NEW_TOKENS), tokens]).max().item()

    ottava(binary, "export", "--model", folder, "--out", root / "export", "--dtype=float32")
    errors["export"] = load(transformers.AutoModelForCausalLM, root / "export")(ids, labels=ids).loss.item() - loss

    training = ["--steps=2", "--batch-size=1", "--lora-rank=2", "--learning-rate=0.05"]
    ottava(binary, "finetune", "--model", folder, "--data", text, "--out", root / "lora", *training)
    adapted_loss = peft.PeftModel.from_pretrained(model, root / "lora").eval()(input_ids=ids, labels=ids).loss.item()
    errors["adapter"] = ottava(binary, *evaluate, "--lora", root / "lora")["loss"] - adapted_loss
    return errors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    failures = 0
    for seed in range(arguments.rounds):
        for name, (model_type, base_options) in MODELS.items():
            if model_type == "modernbert":
                continue
            torch.manual_seed(seed)
            options = random_options(model_type, base_options, random.Random(f"{name} {seed}"))
            config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(options))
            model = transformers.AutoModelForCausalLM.from_config(config)
            randomise(model)
            with tempfile.TemporaryDirectory() as root:
                folder = Path(root) / "model"
                model.save_pretrained(folder)
                write_tokenizer(folder)
                (folder / "tokenizer_config.json").write_text(
                    json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"})
                )
                try:
                    errors = errors_of(arguments.binary, Path(root))
                    has_passed = all(abs(error) < TOLERANCE for error in errors.values())
                    outcome = f"off by {max(map(abs, errors.values())):.1e}" if has_passed else f"{errors}"
                except (RuntimeError, ValueError) as error:
                    has_passed, outcome = False, str(error)
            failures += not has_passed
            print(f"{name}, seed {seed}: {outcome}" + ("" if has_passed else f"\n  FAILED with {options}"), flush=True)
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    main()
