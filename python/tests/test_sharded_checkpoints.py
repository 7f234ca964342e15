"""A sharded model resumes through PyTorch's loaders, which fill a new one in place. As a script, this is one rank."""

import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from layers import MODULES, RECIPES, assert_identical, histories, step, tokens
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


def test_a_sharded_model_resumes_with_its_scales(torchrun, tmp_path):
    assert torchrun(__file__, tmp_path).count("resumed twice") == 2


def run_rank(folder):
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    trained, from_shards, from_whole = (
        fully_shard(MODULES["TransformerLayer"](device="cpu"), mesh=mesh) for _ in "abc"
    )
    step(trained, tokens("cpu", scale=10), RECIPES["delayed"])

    dcp.save(get_model_state_dict(trained), checkpoint_id=folder)
    state = get_model_state_dict(from_shards)
    dcp.load(state, checkpoint_id=folder)
    set_model_state_dict(from_shards, state)
    whole = get_model_state_dict(trained, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
    set_model_state_dict(from_whole, whole, options=StateDictOptions(full_state_dict=True, broadcast_from_rank0=True))

    x = tokens("cpu")
    expected = step(trained, x, RECIPES["delayed"])[:2]
    for resumed in from_shards, from_whole:
        assert_identical(step(resumed, x, RECIPES["delayed"])[:2], expected)
        assert_identical(histories(resumed), histories(trained))
    print("resumed twice")
    dist.destroy_process_group()


if __name__ == "__main__":
    run_rank(sys.argv[1])
