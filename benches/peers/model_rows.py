"""What is compared on a whole model, on the CPU. These rows need `transformers`, PEFT and llama.cpp."""

from __future__ import annotations

from functools import partial

from comparison import Peer, Row
from decode import Decoding
from finetune import FineTuning
from rows import has_bf16_arithmetic


def on_cpu(ottava: str, llama_bench: str, threads: int) -> list[Row]:
    decoding = Decoding(ottava, llama_bench, threads)

    def decoding_row(name: str, flags: list[str], kind: str, goal: float | None, *others: Peer) -> Row:
        peers: list[Peer] = [(f"llama.cpp {kind}", partial(decoding.llama_cpp, kind)), *others]
        return Row(f"Decoding, {name}", partial(decoding.ottava, *flags), peers, speedup_goal=goal)

    precision = "bfloat16" if has_bf16_arithmetic() else "float32"
    tuning = FineTuning(ottava, threads, precision)
    setups = [(f"PEFT {setup}", partial(tuning.peft, setup)) for setup in ("compiled", "packed", "padded")]
    return [
        decoding_row("float32", [], "F32", None, ("`transformers`", decoding.transformers)),
        decoding_row("int8", ["--weights=int8"], "Q8_0", 1.3),
        decoding_row("FP8", ["--weights=fp8"], "Q8_0", 1.3),
        decoding_row("q4", ["--weights=q4"], "Q4_0", 1),
        decoding_row("int4", ["--weights=int4"], "Q4_0", None),
        Row(f"Fine-tuning, {precision}", tuning.ottava, setups, speedup_goal=1.5, max_rounds=3),
    ]
