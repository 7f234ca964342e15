"""State dicts whose `_extra_state` is mutated. The seeds are chosen as for the Rust fuzzer: see docs/limits.md."""

import math
import os
import random
import struct

import pytest
import torch
from layers import MODULES, RECIPES, assert_identical, histories, step, tokens

FIRST_SEED = int(os.environ.get("OTTAVA_FUZZ_SEED", 0))
ROUNDS = int(os.environ.get("OTTAVA_FUZZ_ROUNDS", 60))
WORDS = [struct.pack("<I", count) for count in (0, 1, 2, 3, 1024, 2**31, 2**32 - 1)] + [
    struct.pack("<f", amax) for amax in (1e-45, 1e-38, 1.0, -1.0, -0.0, 3e38, math.inf, math.nan)
]


def mutate(rng, state):
    """Changes the tensor's type or shape, cuts or repeats it, or overwrites one of its words."""
    data = bytearray(state.tolist())
    match rng.randrange(8):
        case 0:
            return rng.choice([state.float(), state.view(torch.int32), state.view(-1, 4), state[0], None, {}, b""])
        case 1:
            data = data[: rng.randrange(len(data))]
        case 2:
            data *= 2
        case _:
            # The header and the first history's amaxes come first, and most of the rest is padding.
            start = 4 * rng.randrange(8)
            data[start : start + 4] = rng.choice([*WORDS, rng.randbytes(4)])
    return torch.tensor(list(data), dtype=torch.uint8)


@pytest.mark.filterwarnings("ignore:_extra_state is Transformer Engine")
def test_a_mutated_state_is_refused_and_changes_nothing_or_else_trains(device):
    module = MODULES["LayerNormMLP"](device=device)
    x = tokens(device)
    for _ in range(2):
        step(module, x, RECIPES["delayed"])
    sample = module.state_dict()

    accepted = 0
    for seed in range(FIRST_SEED, FIRST_SEED + ROUNDS):
        print(f"OTTAVA_FUZZ_SEED={seed}")
        mutated = mutate(random.Random(seed), sample["_extra_state"])
        before = histories(module)
        try:
            module.load_state_dict(sample | {"_extra_state": mutated})
        except ValueError as error:
            assert "_extra_state is" in str(error)
            assert_identical(histories(module), before)
            continue
        accepted += 1
        output, *_ = step(module, x, RECIPES["delayed"])
        assert output.isfinite().all()
    assert ROUNDS == 1 or 0 < accepted < ROUNDS, "the mutations are too harsh or too mild"
