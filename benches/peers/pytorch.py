"""Timers for PyTorch and torchao, at the best settings we know."""

from __future__ import annotations

import contextlib
import ctypes
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from comparison import AttentionSize, LayerSize, Measurement, Timer
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

E4M3 = torch.float8_e4m3fn
WARMUP_STEPS = 2
MAX_GPU_CLOCK_HZ = 3e9

Step = Callable[[], object]


def configure(threads: int) -> None:
    torch.set_num_threads(threads)
    # All layers share `Block.forward`. Past this many variants of it, PyTorch would run them eagerly without a word.
    torch._dynamo.config.recompile_limit = 64
    # Left alone, glibc hands large tensors back to the system, and every step pays for their page faults.
    with contextlib.suppress(OSError):
        m_trim_threshold = -1
        m_mmap_max = -4
        libc = ctypes.CDLL("libc.so.6")
        libc.mallopt(m_trim_threshold, -1)
        libc.mallopt(m_mmap_max, 0)


def compiled(function: Any, device: str) -> Any:
    return torch.compile(function, dynamic=False, options={"cpp_wrapper": device == "cpu"})


class Block(nn.Module):
    """GPT-2's block, with one projection for Q, K and V and fused attention."""

    def __init__(self, size: LayerSize) -> None:
        super().__init__()
        hidden = size.hidden_size
        ffn_hidden = size.intermediate_size
        self.heads = size.num_attention_heads
        self.attention_norm = nn.LayerNorm(hidden)
        self.mlp_norm = nn.LayerNorm(hidden)
        self.qkv = nn.Linear(hidden, 3 * hidden)
        self.proj = nn.Linear(hidden, hidden)
        self.fc1 = nn.Linear(hidden, ffn_hidden)
        self.fc2 = nn.Linear(ffn_hidden, hidden)

    def forward(self, x: Tensor) -> Tensor:
        parts = self.qkv(self.attention_norm(x)).chunk(3, dim=-1)
        q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        x = x + self.proj(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        output: Tensor = x + self.fc2(F.gelu(self.fc1(self.mlp_norm(x)), approximate="tanh"))
        return output


def cast(x: Tensor) -> tuple[Tensor, Tensor]:
    """As in delayed scaling: E4M3 codes under a known scale, and the amax."""
    return (x.float() * 2.0).clamp(-448.0, 448.0).to(E4M3), x.abs().amax()


def cast_in_blocks(x: Tensor, block_size: int) -> list[Tensor]:
    """With a power-of-two scale for each block, both rowwise and columnwise."""
    results = []
    for blocks, axis in ((x.unflatten(1, (-1, block_size)), 2), (x.unflatten(0, (-1, block_size)), 1)):
        scales = torch.exp2(torch.floor(torch.log2(448.0 / blocks.abs().amax(axis, keepdim=True).float())))
        results += [(blocks * scales).to(E4M3), scales]
    return results


def seconds_on_cpu(step: Step) -> float:
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def seconds_on_gpu(step: Step) -> float:
    """Without the host's time: the GPU is kept busy until the whole step has been queued.

    An untimed step comes first, as in `ottava bench --device-clock`, so that both meet a warm GPU.
    """
    host_seconds = seconds_on_cpu(step)
    start = torch.cuda.Event(enable_timing=True)
    end = torch.cuda.Event(enable_timing=True)
    torch.cuda._sleep(int(3 * host_seconds * MAX_GPU_CLOCK_HZ))
    step()
    start.record()
    step()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3


def as_graph(step: Step) -> Step:
    """PyTorch wants the work to have run on a side stream before it is captured."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(WARMUP_STEPS):
            step()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):
        step()

    def replay() -> Step:
        graph.replay()
        # This keeps the tensors alive that the graph reads.
        return step

    return replay


@dataclass(frozen=True)
class PyTorch:
    device: str
    seconds: float
    dtype: torch.dtype

    def random(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.device, dtype=self.dtype)

    def timer(self, step: Step) -> Timer:
        time_one_step = partial(seconds_on_gpu if self.device == "cuda" else seconds_on_cpu, step)

        def run() -> Measurement:
            time_one_step()
            deadline = time.perf_counter() + self.seconds
            times = [time_one_step()]
            while time.perf_counter() < deadline:
                times.append(time_one_step())
            return Measurement(1e3 * statistics.median(times))

        for _ in range(WARMUP_STEPS):
            step()
        return run

    def layer(self, size: LayerSize, *, fp8: bool = False, compile: bool = False, graph: bool = False) -> Timer:
        block = Block(size).to(self.device, self.dtype)
        if fp8:
            from torchao.float8 import Float8LinearConfig, convert_to_float8_training

            convert_to_float8_training(block, config=Float8LinearConfig(emulate=self.device == "cpu"))
        x, grad_output = (self.random(size.batch_size, size.seq_len, size.hidden_size) for _ in range(2))
        inputs = [x.requires_grad_(), *block.parameters()]
        run = compiled(block, self.device) if compile else block

        def step() -> None:
            torch.autograd.grad(run(x), inputs, grad_output)

        return self.timer(as_graph(step) if graph else step)

    def gemm(self, size: int, dtype: torch.dtype, *, onednn: bool = False) -> Timer:
        x = self.random(size, size).to(dtype)
        weight = self.random(size, size).to(dtype)
        if onednn:
            return self.timer(lambda: torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], ""))
        return self.timer(lambda: F.linear(x, weight))

    def fp8_gemm(self, size: int, *, epilogue: bool = False) -> Timer:
        """The epilogue is GELU and a cast, as one compiled kernel."""
        x, weight, scale = (tensor.float() for tensor in (*self.random(2, size, size), self.random().abs()))
        x = x.to(E4M3)
        weight = weight.to(E4M3).t()
        apply_epilogue = (
            compiled(lambda y: cast(F.gelu(y, approximate="tanh")), self.device) if epilogue else lambda y: y
        )
        return self.timer(lambda: apply_epilogue(torch._scaled_mm(x, weight, scale, scale, out_dtype=self.dtype)))

    def kernel(self, name: str, rows: int, columns: int, *, compile: bool = False) -> Timer:
        x = self.random(rows, 2 * columns if name == "swiglu" else columns)
        dy = self.random(rows, columns)
        gamma, beta = self.random(2, columns)
        shape = [columns]
        aten = torch.ops.aten
        _, mean, rstd = aten.native_layer_norm(dy, shape, gamma, beta, 1e-5)
        kernels: dict[str, Callable[[Tensor], object]] = {
            "cast": cast,
            "cast_block": lambda x: cast_in_blocks(x, 128),
            "cast_mxfp8": lambda x: cast_in_blocks(x, 32),
            "layer_norm": lambda x: F.layer_norm(x, shape, gamma, beta),
            "layer_norm_backward": lambda x: aten.native_layer_norm_backward(
                dy, x, shape, mean, rstd, gamma, beta, [True] * 3
            ),
            "rms_norm": lambda x: F.rms_norm(x, shape, gamma),
            "gelu": lambda x: F.gelu(x, approximate="tanh"),
            "gelu_backward": lambda x: aten.gelu_backward(dy, x, approximate="tanh"),
            "swiglu": lambda x: F.silu(x[:, :columns]) * x[:, columns:],
        }
        run = compiled(kernels[name], self.device) if compile else kernels[name]
        return self.timer(lambda: run(x))

    def attention(self, size: AttentionSize, backend: SDPBackend) -> Timer:
        *inputs, grad_output = (
            self.random(1, size.num_attention_heads, size.seq_len, size.head_size) for _ in range(4)
        )
        query, key, value = (tensor.requires_grad_() for tensor in inputs)

        def step() -> None:
            with sdpa_kernel(backend):
                torch.autograd.grad(
                    F.scaled_dot_product_attention(query, key, value, is_causal=True), inputs, grad_output
                )

        return self.timer(step)
