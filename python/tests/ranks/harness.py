"""Runs many jobs under one torchrun, which takes seconds to start, and carries their results back to the tests."""

import os
import pickle
import sys
import traceback
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

COLLECTIVE_TIMEOUT = timedelta(seconds=60)


@dataclass(frozen=True)
class Raised:
    traceback: str


def run_jobs(jobs):
    """The main function of a script that takes FOLDER DEVICE. `jobs` maps keys to functions of the device."""
    folder, device = sys.argv[1:]
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo", timeout=COLLECTIVE_TIMEOUT)
    outcomes = {}
    for key, job in jobs.items():
        torch.manual_seed(0)
        try:
            outcomes[key] = job(device)
        except Exception:
            outcomes[key] = Raised(traceback.format_exc())
    (Path(folder) / f"rank{dist.get_rank()}.pickle").write_bytes(pickle.dumps(outcomes))
    dist.barrier()
    dist.destroy_process_group()


class Outcomes:
    """What `run_jobs` left in a folder."""

    def __init__(self, folder):
        self.ranks = [pickle.loads((folder / f"rank{rank}.pickle").read_bytes()) for rank in range(2)]

    def by_rank(self, key):
        """What a job returned on each rank. If it raised on any, the test fails."""
        outcomes = [outcomes[key] for outcomes in self.ranks]
        for rank, outcome in enumerate(outcomes):
            if isinstance(outcome, Raised):
                pytest.fail(f"rank {rank} raised:\n{outcome.traceback}", pytrace=False)
        return outcomes
