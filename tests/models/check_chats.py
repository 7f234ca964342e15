"""Compares the ids and loss masks of chats with `transformers`, for any number of chat templates.

    cargo build --example inspect_data
    python check_chats.py ../../target/debug/examples/inspect_data MODEL_FOLDER TEMPLATE...

Where a template has no `generation` blocks and changes its earlier turns, `transformers` has no mask to compare with.
Then the mask must cover what the assistant says and nothing that the others say, and it is printed to be read.
"""

from __future__ import annotations

import collections
import itertools
import json
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import transformers

Chat = dict[str, Any]


def chat(*turns: str) -> Chat:
    """Each turn starts with the first letter of its role."""
    roles = {"S": "system", "U": "user", "A": "assistant"}
    return {"messages": [{"role": roles[turn[0]], "content": turn} for turn in turns]}


def chat_with_tools() -> Chat:
    call = {"id": "abcdefghi", "type": "function", "function": {"name": "add", "arguments": {"b": 1, "a": 2.5}}}
    parameters = {"type": "object", "properties": {"a": {"type": "number", "description": "First"}}, "required": ["a"]}
    tool = {"type": "function", "function": {"name": "add", "description": "Adds", "parameters": parameters}}
    messages = chat("U1#", "A1#", "U2#", "A2#")["messages"]
    messages[1:1] = [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "name": "add", "tool_call_id": "abcdefghi", "content": "T1#"},
    ]
    return {"messages": messages, "tools": [tool]}


def chat_with_reasoning() -> Chat:
    messages = chat("U1#", "A1#", "U2#", "A2#")["messages"]
    messages[1]["reasoning_content"] = "Hm."
    messages[3]["content"] = "<think>\nWell.\n</think>\n\nA2#"
    return {"messages": messages}


CHATS = {
    "one turn": chat("U1# is  2 é", "A1#   3 "),
    "three turns": chat("S1#", "U1#", "A1#", "U2#", "A2#", "U3#", "A3#"),
    "greeting": chat("A1#", "U1#", "A2#", "U2#"),
    "tools": chat_with_tools(),
    "reasoning": chat_with_reasoning(),
}


def mask_from_prefixes(tokenizer: Any, line: Chat) -> list[bool] | None:
    """None unless the chat up to each turn's start and end gives a prefix of the whole."""

    def render(end: int, prompts: bool) -> Any:
        messages = line["messages"][:end]
        return tokenizer.apply_chat_template(messages, line.get("tools"), tokenize=False, add_generation_prompt=prompts)

    text = render(len(line["messages"]), False)
    spans = []
    for index, message in enumerate(line["messages"]):
        if message["role"] == "assistant":
            try:
                before, through = render(index, True), render(index + 1, False)
                ignores_flag = before == render(index, False)
            except Exception:
                return None
            # A template that ignores the flag may end every chat with a generation prompt.
            if ignores_flag or not (text.startswith(through) and through.startswith(before)):
                return None
            spans.append((len(before), len(through)))
    offsets = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)["offset_mapping"]
    return [any(start < last and first < end for first, last in spans) for start, end in offsets]


def check(program: str, folder: Path, tokenizer: Any, line: Chat) -> tuple[str, str]:
    """Returns a verdict, and what to read about it."""
    (folder / "data.jsonl").write_text(json.dumps(line))
    run = subprocess.run([program, folder, folder / "data.jsonl", "99999"], capture_output=True, text=True)
    try:
        expected = tokenizer.apply_chat_template(line["messages"], line.get("tools"), return_assistant_tokens_mask=True)
    except Exception as cause:
        return ("both refuse", "") if run.returncode else ("WRONG", f"transformers refuses: {cause}")
    if run.returncode:
        return "refused", run.stderr.strip()
    found = json.loads(run.stdout)
    if found["ids"] != expected["input_ids"]:
        return "WRONG", f"{tokenizer.decode(found['ids'])!r} for {tokenizer.decode(expected['input_ids'])!r}"

    text = ""
    for counts, tokens in itertools.groupby(zip(found["ids"], found["loss_mask"], strict=True), lambda pair: pair[1]):
        part = tokenizer.decode([id for id, _ in tokens])
        text += f"«{part}»" if counts else part
    has_blocks = re.search(r"\{%-?\s*generation\s*-?%\}", tokenizer.chat_template)
    mask = expected["assistant_masks"] if has_blocks else mask_from_prefixes(tokenizer, line)
    if mask is not None:
        return ("equal", "") if found["loss_mask"] == mask else ("WRONG", repr(text))
    counted = re.findall(r"[ASTU]\d#", "".join(re.findall("«(.*?)»", text, re.DOTALL)))
    return "to read" if counted == re.findall(r"A\d#", text) else "WRONG", repr(text)


def main() -> None:
    program, model_folder, *templates = sys.argv[1:]
    transformers.logging.set_verbosity_error()
    verdicts: collections.Counter[str] = collections.Counter()
    with tempfile.TemporaryDirectory() as folder:
        for path in Path(model_folder).glob("*.json"):
            shutil.copyfile(path, Path(folder, path.name))
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder)
        for template in map(Path, templates):
            tokenizer.chat_template = template.read_text()
            shutil.copyfile(template, Path(folder, "chat_template.jinja"))
            for name, line in CHATS.items():
                verdict, details = check(program, Path(folder), tokenizer, line)
                verdicts[verdict] += 1
                if details:
                    print(f"{verdict}: {template.name}, {name}: {details}")
    print(dict(verdicts))
    sys.exit(verdicts["WRONG"] > 0)


if __name__ == "__main__":
    main()
