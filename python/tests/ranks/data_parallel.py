"""Trains a small model under DDP and FSDP2, each rank on its own batches."""

import gc
from dataclasses import dataclass
from functools import partial

import ottava.pytorch as te
import torch
import torch.distributed as dist
from ottava import recipe as recipes
from ranks import harness
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

# So few tokens that every activation takes fewer bytes than the smallest weight does in FP8.
WIDTH = 128
INPUT_SHAPE = (4, 1, WIDTH)
SMALLEST_WEIGHT_BYTES = WIDTH * WIDTH
STEPS = 3
# A power of two, so that an update rounds alike on a shard and on a whole tensor.
LEARNING_RATE = 2.0**-3

RECIPES = {
    "no-fp8": None,
    # A measured first scale would depend on which batch a process sees first.
    "delayed": recipes.DelayedScaling(amax_history_len=4, first_scale="one"),
    "current": recipes.Float8CurrentScaling(),
    "block": recipes.Float8BlockScaling(),
    "mxfp8": recipes.MXFP8BlockScaling(),
}


class Model(torch.nn.Module):
    def __init__(self, device):
        super().__init__()
        shared = {"hidden_dropout": 0.0, "attention_dropout": 0.0, "device": device}
        llama = {"normalization": "RMSNorm", "activation": "swiglu", "bias": False, "fuse_qkv_params": True}
        layers = [
            # Its query, key and value weights are three parameters, which one GEMM needs side by side.
            te.TransformerLayer(WIDTH, WIDTH, 4, **shared),
            te.TransformerLayer(WIDTH, WIDTH, 4, **shared, **llama),
            te.LayerNorm(WIDTH, device=device),
            te.Linear(WIDTH, WIDTH, device=device),
        ]
        self.layers = torch.nn.ModuleList(layers)
        self.checkpoints_layers = False

    def forward(self, x):
        for layer in self.layers:
            x = te.checkpoint(layer, x) if self.checkpoints_layers else layer(x)
        return x


def loss_of(model, step, rank, device):
    """The ranks' batches differ in size, so that their amaxes differ."""
    generator = torch.Generator().manual_seed(100 * step + rank)
    x, target = ((1 + 2 * rank) * torch.randn(2, *INPUT_SHAPE, generator=generator)).to(device)
    # A reentrant checkpoint runs no backward pass unless its input needs a gradient.
    return torch.nn.functional.mse_loss(model(x.requires_grad_()).float(), target)


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().to("cpu", copy=True)


def plain_name(name):
    """The name without those of DDP's and the checkpoint's wrappers."""
    return name.removeprefix("module.").replace("._checkpoint_wrapped_module", "")


def whole_parameters(model):
    return {plain_name(name): whole(parameter) for name, parameter in model.named_parameters()}


def whole_gradients(model):
    return {plain_name(name): whole(parameter.grad) for name, parameter in model.named_parameters()}


def delayed_scales(model):
    return {
        f"{plain_name(name)}.{key}": whole(module.fp8_meta[key].scale)
        for name, module in model.named_modules()
        for key in ("scaling_fwd", "scaling_bwd")
        if key in getattr(module, "fp8_meta", ())
    }


def shard_each_layer(model, device, **options):
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh, **options)
    return model


def ddp(device):
    return DistributedDataParallel(Model(device))


def fsdp(device):
    return shard_each_layer(Model(device), device)


def fsdp_as_one_unit(device):
    return fully_shard(Model(device), mesh=init_device_mesh(device, (dist.get_world_size(),)))


def fsdp_from_meta(device):
    model = shard_each_layer(Model("meta"), device).to_empty(device=device)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.fill_(torch.nan)  # shows a parameter that no module resets
    for module in model.modules():
        if hasattr(module, "reset_parameters"):
            module.reset_parameters()
    return model


def fsdp_with_te_checkpoint(device):
    model = fsdp(device)
    model.checkpoints_layers = True
    return model


def fsdp_with_torch_checkpoint(device):
    model = Model(device)
    model.layers = torch.nn.ModuleList(map(checkpoint_wrapper, model.layers))
    return shard_each_layer(model, device)


def fsdp_in_bfloat16(device):
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    return shard_each_layer(Model(device), device, mp_policy=policy)


@dataclass(frozen=True)
class Setup:
    build: object
    recipe: str

    def __str__(self):
        return f"{self.build.__name__}-{self.recipe}"


VARIANTS = (
    ddp,
    fsdp_as_one_unit,
    fsdp_from_meta,
    fsdp_with_te_checkpoint,
    fsdp_with_torch_checkpoint,
    fsdp_in_bfloat16,
)
SETUPS = [Setup(fsdp, recipe) for recipe in RECIPES]
SETUPS += [Setup(build, recipe) for build in VARIANTS for recipe in ("no-fp8", "delayed")]


def train(build, recipe, device):
    model = build(device)
    record = {"initial": whole_parameters(model), "losses": [], "gradients": []}
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE)
    for step in range(STEPS):
        optimizer.zero_grad()
        # As in TE, amaxes are reduced over the whole world unless a group is named.
        with te.autocast(enabled=recipe is not None, recipe=recipe):
            loss = loss_of(model, step, dist.get_rank(), device)
        loss.backward()
        record["losses"].append(whole(loss))
        record["gradients"].append(whole_gradients(model))
        optimizer.step()
    is_delayed = isinstance(recipe, recipes.DelayedScaling)
    return record | {"final": whole_parameters(model), "scales": delayed_scales(model) if is_delayed else {}}


def live_storages():
    """Each storage that a tensor in Python holds, by its address. While the result lives, no address is reused."""
    gc.collect()
    tensors = (x for x in gc.get_objects() if type(x) in (torch.Tensor, torch.nn.Parameter))
    return {x.untyped_storage().data_ptr(): x.untyped_storage() for x in tensors}


def held_after_forward(build, recipe, device):
    """The bytes of each storage that a forward pass saves, and of each new one that it leaves alive in any way."""
    model = build(device)
    saved = []

    def pack(tensor):
        saved.append(tensor)
        return tensor

    before = live_storages()
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):  # noqa: SIM117
        with te.autocast(enabled=recipe is not None, recipe=recipe):
            loss = loss_of(model, 0, dist.get_rank(), device)
    new = [storage.nbytes() for address, storage in live_storages().items() if address not in before]
    # gloo's threads may still hold FSDP2's buffer for a whole layer, as they do with PyTorch's own modules.
    gather_buffers = {sum(x.numel() * x.element_size() for x in layer.parameters()) for layer in model.layers}
    held = {
        "saved": [tensor.untyped_storage().nbytes() for tensor in saved],
        "new": [size for size in new if size not in gather_buffers],
    }
    loss.backward()
    return held


if __name__ == "__main__":
    gc.freeze()  # keeps PyTorch's own objects out of the searches for tensors
    jobs = {str(setup): partial(train, setup.build, RECIPES[setup.recipe]) for setup in SETUPS}
    jobs["default-recipe"] = partial(train, ddp, recipes.DelayedScaling())
    jobs |= {("held", name): partial(held_after_forward, fsdp, recipe) for name, recipe in RECIPES.items()}
    jobs["held", "unsharded"] = partial(held_after_forward, Model, None)
    harness.run_jobs(jobs)
