"""Calls tensor-parallel modules with shapes on which the two ranks disagree."""

from functools import partial

import ottava.pytorch as te
import torch
import torch.distributed as dist
from ranks import harness

WIDTH = 16


def linear(mode, out_features=WIDTH, **arguments):
    return te.Linear(WIDTH, out_features, parallel_mode=mode, **arguments)


# Each function makes a module and the shape of its input. With `extra` at 0 on both ranks, they agree.


def tokens_of_a_row_parallel_linear(extra, **arguments):
    return linear("row", **arguments), (4 + extra, WIDTH // 2)


def width_of_a_row_parallel_linear(extra, **arguments):
    return linear("row", WIDTH + extra, **arguments), (4, WIDTH // 2)


def tokens_of_a_column_parallel_linear(extra, **arguments):
    """Its only collective is in the backward pass."""
    return linear("column", **arguments), (4 + extra, WIDTH)


def batch_under_sequence_parallelism(extra, **arguments):
    return linear("column", sequence_parallel=True, **arguments), (4, 2 + extra, WIDTH)


def shards_of_no_sequence(extra, **arguments):
    """Shards may differ by one token, but not by more."""
    return linear("column", sequence_parallel=True, **arguments), (4 + extra, 2, WIDTH)


def tokens_of_a_layer(extra, **arguments):
    return te.TransformerLayer(WIDTH, WIDTH, 2, set_parallel_mode=True, **arguments), (4 + extra, 2, WIDTH)


DISAGREEMENTS = (
    tokens_of_a_row_parallel_linear,
    width_of_a_row_parallel_linear,
    tokens_of_a_column_parallel_linear,
    batch_under_sequence_parallelism,
    shards_of_no_sequence,
    tokens_of_a_layer,
)


def error_of_step(make, extra, device):
    """The message of the exception, or None."""
    try:
        module, shape = make(extra, tp_group=dist.group.WORLD, device=device)
        module(torch.randn(shape, device=device, requires_grad=True)).sum().backward()
    except (ValueError, RuntimeError) as error:
        return str(error)
    return None


def errors(make, device):
    disagreeing = error_of_step(make, 2 * dist.get_rank(), device)
    return {"disagreeing": disagreeing, "agreeing": error_of_step(make, 0, device)}


def error_when_one_rank_leaves(device):
    """Rank 1 sees alone that its input is too wide. Rank 0 waits in a collective until rank 1 leaves the group."""
    group = dist.new_group(timeout=harness.COLLECTIVE_TIMEOUT)
    module = linear("row", tp_group=group, device=device)
    try:
        module(torch.randn(4, WIDTH // 2 + dist.get_rank(), device=device))
    except (ValueError, RuntimeError) as error:
        return str(error)
    finally:
        dist.destroy_process_group(group)
    return None


if __name__ == "__main__":
    jobs = {make.__name__: partial(errors, make) for make in DISAGREEMENTS}
    harness.run_jobs(jobs | {"one-rank-leaves": error_when_one_rank_leaves})
