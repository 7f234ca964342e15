"""Times one transformer layer in PyTorch eager and in ottava, in turns: python layer.py PATH_TO_OTTAVA"""

from __future__ import annotations

import argparse
import json
import statistics
import subprocess
import time

import torch
import torch.nn.functional as F
from torch import Tensor, nn

SIZES = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12, "seq_len": 512, "batch_size": 2}
WARMUP, STEPS = 2, 5


class Layer(nn.Module):
    """GPT-2's block, with one projection for Q, K and V and PyTorch's fused attention."""

    def __init__(self, hidden: int, inner: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm, self.mlp_norm = nn.LayerNorm(hidden), nn.LayerNorm(hidden)
        self.qkv, self.proj = nn.Linear(hidden, 3 * hidden), nn.Linear(hidden, hidden)
        self.fc1, self.fc2 = nn.Linear(hidden, inner), nn.Linear(inner, hidden)

    def forward(self, x: Tensor) -> Tensor:
        parts = self.qkv(self.attention_norm(x)).chunk(3, dim=-1)
        q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        x = x + self.proj(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        output: Tensor = x + self.fc2(F.gelu(self.fc1(self.mlp_norm(x)), approximate="tanh"))
        return output


def time_pytorch(layer: Layer, x: Tensor, gradient: Tensor) -> float:
    times = []
    for _ in range(WARMUP + STEPS):
        layer.zero_grad()
        x.grad = None
        start = time.perf_counter()
        layer(x).backward(gradient)
        if x.is_cuda:
            torch.cuda.synchronize()
        times.append(1e3 * (time.perf_counter() - start))
    return statistics.median(times[WARMUP:])


def time_ottava(binary: str, precisions: list[str], flags: list[str]) -> dict[str, float]:
    command = [binary, "bench", "layer", "--json", f"--num_warmup={WARMUP}", f"--num_steps={STEPS}", *flags]
    command += ["--precision", *precisions]
    raw = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)[0]["raw_data"]
    return {name: statistics.median(raw[f"{name}_train_step_time"][0]) for name in precisions}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ottava", help="a release build of the ottava command")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="float32 on cpu, bfloat16 on cuda")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    for name, size in SIZES.items():
        parser.add_argument(f"--{name}", type=int, default=size)
    args = parser.parse_args()

    torch.set_num_threads(args.threads)
    plain, dtype = ("fp32", torch.float32) if args.device == "cpu" else ("bf16", torch.bfloat16)
    layer = Layer(args.hidden_size, args.intermediate_size, args.num_attention_heads).to(args.device, dtype)
    x = torch.randn(args.batch_size, args.seq_len, args.hidden_size).to(args.device, dtype).requires_grad_()
    flags = [f"--{name}={getattr(args, name)}" for name in (*SIZES, "threads", "device")]
    rounds = [
        {"pytorch": time_pytorch(layer, x, torch.randn_like(x))}
        | time_ottava(args.ottava, [plain, "fp8_hybrid"], flags)
        for _ in range(args.rounds)
    ]

    print(f"PyTorch {torch.__version__} on {args.device}, {args.threads} threads, medians of {args.rounds} rounds")
    for name in rounds[0]:
        print(f"{name:<22} {statistics.median(times[name] for times in rounds):8.1f} ms")
    for ours, baseline in ((plain, "pytorch"), ("fp8_hybrid", plain)):
        ratios = [times[ours] / times[baseline] for times in rounds]
        label = f"{ours} / {baseline}"
        print(f"{label:<22} {statistics.median(ratios):8.2f}    ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()
