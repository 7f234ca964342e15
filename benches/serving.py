"""Times 32 prompts of mixed length together and in turn, and compares their tokens: python serving.py OTTAVA [FLAG...]

Further flags, such as --batch-invariant, go to `ottava generate`. A rate counts the new tokens, over the time for both
the prompts and the decoding, without loading the model.
"""

from __future__ import annotations

import argparse
import json
import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT_COUNT = 32
TEXT = """The keeper of the lighthouse climbed the stairs at dusk, as he had on every evening for thirty years. Below him
the village was lighting its lamps, and the last boats were coming in with the tide. He trimmed the wick, polished the
great lens, and wrote the wind and the weather into his book. A letter had come that morning from the capital, and he
had not yet opened it, because he knew what it would say. Machines now tended most of the lights along the coast. His
daughter, who studied the currents of the northern sea, had asked him to come and live with her in the city, where
there were libraries and warm rooms and no stairs at all."""


@dataclass
class Run:
    token_ids: list[list[int]]
    prompt_tokens: int
    seconds: float

    def rate(self) -> float:
        return sum(map(len, self.token_ids)) / self.seconds


def mixed_prompts() -> list[str]:
    """Each starts at another word of the text, so that no two share a prefix. They have 3 to 65 words."""
    words = TEXT.split()
    lengths = [3 + 2 * (13 * index % PROMPT_COUNT) for index in range(PROMPT_COUNT)]
    return [" ".join(words[start : start + length]) for start, length in enumerate(lengths)]


def generate(command: list[str], batch_size: int) -> Run:
    process = subprocess.run([*command, f"--batch-size={batch_size}"], check=True, capture_output=True, text=True)
    reports = [json.loads(line) for line in process.stdout.splitlines()]
    return Run(
        token_ids=[report["token_ids"] for report in reports],
        prompt_tokens=sum(report["prompt_tokens"] for report in reports),
        seconds=float(re.findall(r"new tokens, in ([\d.]+) s", process.stderr)[-1]),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ottava")
    parser.add_argument("--formats", default="float32,int8,fp8", help="float32, or values of --weights")
    parser.add_argument("--tokens", type=int, default=64)
    arguments, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "prompts.jsonl"
        path.write_text("".join(json.dumps(prompt) + "\n" for prompt in mixed_prompts()))
        for weights in arguments.formats.split(","):
            command = [arguments.ottava, "generate", f"--model={MODEL}", f"--prompts={path}", "--device=cpu", "--json"]
            command += [f"--max-new-tokens={arguments.tokens}", "--ignore-eos", *flags]
            command += [] if weights == "float32" else [f"--weights={weights}"]
            in_turn = generate(command, batch_size=1)
            together = generate(command, batch_size=PROMPT_COUNT)
            equal = sum(a == b for a, b in zip(in_turn.token_ids, together.token_ids, strict=True))
            print(
                f"{weights:8} {in_turn.rate():6.1f} tokens/s in turn, {together.rate():6.1f} together: "
                f"{together.rate() / in_turn.rate():.2f} times. {equal} of {PROMPT_COUNT} prompts, "
                f"of {together.prompt_tokens} tokens in all, got the same tokens",
                flush=True,
            )


if __name__ == "__main__":
    main()
