"""Writes chats whose answers are the docstrings of Python's library: python docstring_chats.py FOLDER

It is real text of very unequal lengths that needs no download. The folder gets train.jsonl and held-out.jsonl.
"""

from __future__ import annotations

import ast
import json
import random
import sys
import sysconfig
from pathlib import Path

HELD_OUT_CHATS = 100
SHORTEST_ANSWER = 80
LONGEST_ANSWER = 1000


def read_chats() -> list[str]:
    """One line of JSONL for each public function, class and method, in an order that never changes."""
    lines_by_answer = {}
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if not isinstance(node, ast.FunctionDef | ast.ClassDef) or node.name.startswith("_"):
                continue
            answer = ast.get_docstring(node) or ""
            if SHORTEST_ANSWER <= len(answer) <= LONGEST_ANSWER:
                question = f"What does {node.name} of Python's {path.stem} module do?"
                messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
                # An answer that comes twice must not be both learnt and held out.
                lines_by_answer[answer] = json.dumps({"messages": messages}) + "\n"
    lines = list(lines_by_answer.values())
    random.Random(0).shuffle(lines)
    return lines


def main() -> None:
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    lines = read_chats()
    (folder / "held-out.jsonl").write_text("".join(lines[:HELD_OUT_CHATS]))
    (folder / "train.jsonl").write_text("".join(lines[HELD_OUT_CHATS:]))


if __name__ == "__main__":
    main()
