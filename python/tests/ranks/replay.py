"""Runs each parity case that allows two ranks, with and without sequence parallelism."""

from functools import partial

import parity
import torch.distributed as dist
from ranks import harness

MODES = ("tensor-parallel", "sequence-parallel")


def replay(case, mode, device):
    parallel = parity.Parallel(dist.get_rank(), dist.get_world_size(), shards_sequence=mode == "sequence-parallel")
    return parity.run(case, device, parallel)


if __name__ == "__main__":
    cases = parity.TWO_RANK_CASES
    harness.run_jobs({(case.name, mode): partial(replay, case, mode) for case in cases for mode in MODES})
