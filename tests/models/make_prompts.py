"""Records what `transformers` makes of chat templates and tokenizer configs: python make_prompts.py

It reads prompts/templates/ and prompts/snippets.txt, which has a template in each line. It writes the tokenizers in
prompts/tokenizers/, and a line of JSON for each case in prompts/expected_*.jsonl.
"""

from __future__ import annotations

import json
import string
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tokenizers
import transformers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

ROOT = Path(__file__).parent / "prompts"
SYSTEM = " Be brief. /no_think"
USER = '<think>\nHm.\n</think>\n\nIs 2 < 3 & 3 > 2, Zoë? It\'s "late". '
PROMPT = "a <x> b</s>c<s> <Y>d<z><|endoftext|> it ' s , is n't <X> ."
NAMED_TOKENS = "".join(
    f"{{{{ {name}_token }}}}|" for name in ["bos", "eos", "unk", "sep", "pad", "cls", "mask", "image", "add_bos"]
)
WHITESPACE_TEMPLATES = [
    "a\n",
    "a\n\n",
    "a\r\n  {% if true %}\r\n b\r{{ 'c\r\nd' }}\r\n\t{% endif %}  \n{# note #}\n  {{ 1 }}\n",
    "  {%+ if true +%}\n a {% endif %}\n  {# note -#}  b  {{- 'c\\\nd' -}}  \n",
    "a\n  {% raw %}\n b\n  {% endraw %}\nc {%- raw -%} d {%- endraw -%} e",
]

# A file's name, and its text or JSON.
Files = dict[str, Any]


def byte_level() -> tokenizers.Tokenizer:
    vocabulary = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġb"]
    tokenizer = tokenizers.Tokenizer(models.BPE({piece: id for id, piece in enumerate(vocabulary)}, [("Ġ", "b")]))
    tokenizer.add_special_tokens(["<|endoftext|>"])
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.post_processor = processors.TemplateProcessing("<|endoftext|> $A", None, [("<|endoftext|>", 257)])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def sentence_piece() -> tokenizers.Tokenizer:
    special = ["<unk>", "<s>", "</s>"]
    vocabulary = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *string.ascii_letters, "▁b"]
    ids = {piece: id for id, piece in enumerate(vocabulary)}
    tokenizer = tokenizers.Tokenizer(models.BPE(ids, [("▁", "b")], unk_token="<unk>", byte_fallback=True))
    tokenizer.add_special_tokens(special)
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    restore = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    tokenizer.decoder = decoders.Sequence(restore)
    return tokenizer


def word_piece() -> tokenizers.Tokenizer:
    """Its file also asks for truncation and padding."""
    letters = string.ascii_lowercase
    vocabulary = ["[PAD]", "[UNK]", *letters, *(f"##{letter}" for letter in letters), *string.punctuation]
    tokenizer = tokenizers.Tokenizer(models.WordPiece({piece: id for id, piece in enumerate(vocabulary)}))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece(cleanup=False)
    tokenizer.enable_truncation(4)
    tokenizer.enable_padding(length=90)
    return tokenizer


def added(content: str, **options: bool) -> dict[str, Any]:
    return {"content": content} | options


def typed(content: str, **options: bool) -> dict[str, Any]:
    return {"__type": "AddedToken"} | added(content, **options)


def config(**entries: Any) -> Files:
    return {"tokenizer_config.json": {"chat_template": NAMED_TOKENS} | entries}


def special_tokens_map(**entries: Any) -> Files:
    return {"special_tokens_map.json": entries}


def sentence_piece_cases() -> Iterator[Files]:
    yield config()
    yield config(bos_token="<s>", eos_token=typed("</s>"), pad_token=None, sep_token="<z>", cls_token="<x>")
    yield config(mask_token=typed("<x>", lstrip=True, rstrip=True), image_token="<z>", add_bos_token=False)
    yield config(add_eos_token=True, eos_token="</s>", image_token=typed("<z>"), model_max_length=float("inf"))
    yield config(additional_special_tokens=["<z>", typed("<x>", rstrip=True)], extra_special_tokens={})
    yield config(additional_special_tokens=["<z>"], extra_special_tokens=["<x>"])
    yield config(additional_special_tokens=["<z>"], extra_special_tokens={"image_token": "<x>"})
    yield config(split_special_tokens=True, added_tokens_decoder={"313": added("<x>", normalized=False)})
    yield config(added_tokens_decoder={"1000": added("<x>", special=True), "400": added("<z>", normalized=False)})
    yield config(added_tokens_decoder={"2": added("</s>", lstrip=True, special=True, normalized=True)})
    yield config(added_tokens_decoder={"313": added("<x>", single_word=True, normalized=False)}, pad_token="<x>")
    yield config(bos_token="<x>", image_token="<Y>") | special_tokens_map(bos_token="<s>", image_token="<z>")
    yield config(bos_token="<s>") | special_tokens_map(bos_token=None, pad_token=added("<x>", lstrip=True))
    yield config() | special_tokens_map(additional_special_tokens=["<z>", "<x>"])
    yield config(additional_special_tokens=["<z>"]) | special_tokens_map(additional_special_tokens=["<x>"])
    yield config(extra_special_tokens=["<z>"]) | special_tokens_map(extra_special_tokens=[added("<x>")])
    older_files = special_tokens_map(bos_token="<s>", pad_token="<z>") | {"added_tokens.json": {"<x>": 314, "<z>": 313}}
    yield config() | older_files
    yield config(added_tokens_decoder={}) | older_files
    yield config(clean_up_tokenization_spaces=True)
    yield config(add_prefix_space=False)
    yield config(tokenizer_class="LlamaTokenizer")
    yield config(tokenizer_class="LlamaTokenizer", legacy=True)
    yield config(tokenizer_class="LlamaTokenizer", add_prefix_space=False, bos_token=None)
    yield config(tokenizer_class="LlamaTokenizerFast") | {"config.json": {"model_type": "mistral"}}

    named = [{"name": "tool_use", "template": "a"}, {"name": "default", "template": "b"}]
    yield config(chat_template=named)
    yield config(chat_template=named[:1])
    yield config(chat_template={"default": "c"})
    yield config() | {"chat_template.jinja": "d\r\n", "chat_template.json": {"chat_template": "e"}}
    yield config(chat_template="f") | {"chat_template.json": {"chat_template": "g"}}
    yield config() | {"chat_template.jinja": "h", "additional_chat_templates/tool_use.jinja": "i"}
    yield config() | {"chat_template.jinja": "j", "additional_chat_templates/default.jinja": "k"}
    yield config() | {"additional_chat_templates/tool_use.jinja": "l"}


def tokenizer_cases() -> Iterator[tuple[str, Files]]:
    for files in sentence_piece_cases():
        yield "sentence_piece", files
    for name in ["GPT2Tokenizer", "GPTNeoXTokenizerFast", "LlamaTokenizerFast", "Qwen2Tokenizer"]:
        yield "byte_level", config(tokenizer_class=name)
    yield "byte_level", config(tokenizer_class="GPT2Tokenizer", add_prefix_space=True)
    yield "word_piece", config(clean_up_tokenization_spaces=True)
    yield "word_piece", config(added_tokens_decoder={"86": added("<X>")})


def load(name: str, files: Files) -> Any:
    base = {"config.json": {"model_type": "llama"}, "tokenizer.json": (ROOT / f"tokenizers/{name}.json").read_text()}
    with tempfile.TemporaryDirectory() as folder:
        for file_name, content in (base | files).items():
            path = Path(folder, file_name)
            path.parent.mkdir(exist_ok=True)
            path.write_bytes((content if isinstance(content, str) else json.dumps(content)).encode())
        return transformers.AutoTokenizer.from_pretrained(folder)


def chat(tokenizer: Any, system: str | None, **options: Any) -> Any:
    """None if `transformers` refuses."""
    messages = [{"role": "system", "content": system}] if system else []
    messages.append({"role": "user", "content": USER})
    try:
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False, **options)
    except Exception as cause:
        print(f"Refused: {cause!r:.110}")
        return None


def expected_templates() -> Iterator[dict[str, Any]]:
    tokenizer = load("sentence_piece", config(bos_token="<s>", eos_token="</s>"))
    for path in sorted(ROOT.glob("templates/*.jinja")):
        for system in [SYSTEM, None]:
            text = chat(tokenizer, system, chat_template=path.read_text(), tokenize=False)
            yield {"file": path.name, "system": system, "text": text}
    for template in [*(ROOT / "snippets.txt").read_text().splitlines(), *WHITESPACE_TEMPLATES]:
        text = chat(tokenizer, SYSTEM, chat_template=template, tokenize=False)
        yield {"template": template, "system": SYSTEM, "text": text}


def expected_tokens() -> Iterator[dict[str, Any]]:
    for name, files in tokenizer_cases():
        tokenizer = load(name, files)
        ids = tokenizer.encode(PROMPT)
        # As text, the files can hold Python's `Infinity`.
        texts = {key: value if isinstance(value, str) else json.dumps(value) for key, value in files.items()}
        decoded = tokenizer.decode(ids, skip_special_tokens=True)
        yield {"tokenizer": name, "files": texts, "ids": ids, "decoded": decoded, "chat_ids": chat(tokenizer, None)}


def write_lines(name: str, inputs: dict[str, str], cases: Iterator[dict[str, Any]]) -> None:
    """The first line holds what all cases share."""
    lines = [inputs | {"transformers": transformers.__version__}, *cases]
    (ROOT / name).write_text("".join(json.dumps(line) + "\n" for line in lines))


def main() -> None:
    (ROOT / "tokenizers").mkdir(exist_ok=True)
    for build in [byte_level, sentence_piece, word_piece]:
        build().save(str(ROOT / f"tokenizers/{build.__name__}.json"), pretty=False)
    write_lines("expected_templates.jsonl", {"user": USER}, expected_templates())
    write_lines("expected_tokens.jsonl", {"user": USER, "prompt": PROMPT}, expected_tokens())


if __name__ == "__main__":
    main()
