"""Records how the tokenizer classes of `transformers` replace the rules of a tokenizer.json: python make_classes.py

It writes prompts/expected_classes.json, with tokenizers whose rules differ from those of every class.
"""

from __future__ import annotations

import json
import tempfile
from pathlib import Path
from typing import Any

import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

TEXT = "Is it  12 or   3, cafe\u0301? IT'S ok.\n\n ok"


def byte_level() -> Tokenizer:
    """Like SmolLM2's, it splits digits off first. No merge gives its token for " ok"."""
    merges = [("Ġ", "Ġ"), ("1", "2"), ("Ġ", "3"), ("'", "S"), (".", "Ċ")]
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *("".join(pair) for pair in merges), "Ġok"]
    tokenizer = Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, merges, ignore_merges=True))
    tokenizer.normalizer = normalizers.Lowercase()
    digits = pre_tokenizers.Digits(individual_digits=True)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([digits, pre_tokenizers.ByteLevel(add_prefix_space=False)])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def sentence_piece() -> Tokenizer:
    merges = [("▁", "▁"), ("1", "2")]
    pieces = ["<unk>", "▁", *sorted(set(TEXT + TEXT.lower()) - {" "}), *("".join(pair) for pair in merges)]
    tokenizer = Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, merges, unk_token="<unk>"))
    tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.decoder = decoders.Metaspace()
    return tokenizer


FILES = {build.__name__: build().to_str() for build in [byte_level, sentence_piece]}


def record(name: str, class_name: str, **options: Any) -> dict[str, Any]:
    config = {"tokenizer_class": class_name} | options
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "tokenizer.json").write_text(FILES[name])
        Path(folder, "tokenizer_config.json").write_text(json.dumps(config))
        Path(folder, "config.json").write_text(json.dumps({"model_type": "llama"}))
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer.encode(TEXT, add_special_tokens=False)
    return {"tokenizer": name, "config": config, "ids": ids, "decoded": tokenizer.decode(ids)}


def main() -> None:
    cases = [record(name, "PreTrainedTokenizerFast") for name in FILES]
    for class_name in ["GPT2Tokenizer", "GPTNeoXTokenizer", "Qwen2Tokenizer"]:
        cases += [record("byte_level", class_name), record("byte_level", class_name, add_prefix_space=True)]
    cases += [record("sentence_piece", class_name) for class_name in ["GemmaTokenizer", "LlamaTokenizer"]]
    tokenizers = {name: json.loads(text) for name, text in FILES.items()}
    recording = {"transformers": transformers.__version__, "text": TEXT, "tokenizers": tokenizers, "cases": cases}
    (Path(__file__).parent / "prompts/expected_classes.json").write_text(json.dumps(recording) + "\n")


if __name__ == "__main__":
    main()
