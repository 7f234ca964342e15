"""What is compared on each device, and our goals."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import torch
from contest import Attention, Entrant, Layer, Row
from programs import Candle, Ottava
from pytorch import PyTorch
from torch.nn.attention import SDPBackend

KERNELS = {
    "cast": "Cast with amax",
    "cast_block": "Block cast, both ways",
    "cast_mxfp8": "MXFP8 cast, both ways",
    "layer_norm": "LayerNorm",
    "layer_norm_backward": "LayerNorm backward",
    "rms_norm": "RMSNorm",
    "gelu": "GELU",
    "gelu_backward": "GELU backward",
    "swiglu": "SwiGLU",
}


def layers(peer: PyTorch, size: Layer, name: str, **options: bool) -> list[Entrant]:
    work = partial(peer.layer, size, **options)
    return [(name, work), (f"{name} compiled", partial(work, compile=True))]


def kernels(ours: Ottava, peer: PyTorch, rows: int, columns: int, goal: float) -> list[Row]:
    def row(name: str, work: str) -> Row:
        theirs = partial(peer.kernel, name, rows, columns)
        rivals = [("eager", theirs), ("compiled", partial(theirs, compile=True))]
        return Row(work, partial(ours.kernel, name, rows, columns), rivals, share_goal=goal)

    return [row(name, work) for name, work in KERNELS.items()]


def on_cpu(ours: Ottava, peer: PyTorch, candle: Candle) -> list[Row]:
    gpt2, small = Layer(768, 3072, 12, 2, 512), Layer(128, 512, 4, 2, 64)
    attention, size = Attention(2048, 12, 64), 2048
    plain, fp8 = partial(ours.layer, gpt2, "float32"), partial(ours.layer, gpt2, "fp8_hybrid")
    one, two = (partial(replace(ours, threads=count).layer, gpt2, "float32") for count in (1, 2))

    def products(dtype: torch.dtype) -> list[Entrant]:
        return [("eager", partial(peer.gemm, size, dtype)), ("oneDNN", partial(peer.gemm, size, dtype, onednn=True))]

    def gemm(name: str, kind: str, rivals: list[Entrant]) -> Row:
        return Row(f"GEMM, {name}", partial(ours.gemm, size, f"--in_types={kind}"), rivals, share_goal=0.85)

    bf16_peer = replace(peer, dtype=torch.bfloat16)

    def in_any_precision(size: Layer) -> list[Entrant]:
        """A user who can take FP8's error can take bfloat16's. Float32 wins on a CPU without bf16 dot products."""
        return [
            *layers(bf16_peer, size, "bf16"),
            *layers(peer, size, "float32"),
            ("torchao compiled", partial(bf16_peer.layer, size, fp8=True, compile=True)),
        ]

    def sdpa(peer: PyTorch) -> Entrant:
        return ("SDPA", partial(peer.attention, attention, SDPBackend.FLASH_ATTENTION))

    fp8_products: list[Entrant] = [
        ("`_scaled_mm`", partial(peer.fp8_gemm, size)),
        ("bf16", partial(peer.gemm, size, torch.bfloat16, onednn=True)),
        ("float32", partial(peer.gemm, size, torch.float32, onednn=True)),
    ]
    return [
        Row(
            "GPT-2 layer, float32",
            plain,
            [*layers(peer, gpt2, "float32"), ("candle", partial(candle.layer, gpt2, 1))],
            1.2,
        ),
        Row("GPT-2 layer, bfloat16", partial(ours.layer, gpt2, "bfloat16"), layers(bf16_peer, gpt2, "bf16")),
        Row("GPT-2 layer, FP8", fp8, in_any_precision(gpt2), 1.8),
        Row("GPT-2 layer, FP8, beside our float32", fp8, [("float32", plain)], 1 / 1.1),
        Row(
            "Small layer, float32",
            partial(ours.layer, small, "float32"),
            [*layers(peer, small, "float32"), ("candle", partial(candle.layer, small, 21))],
        ),
        Row("Small layer, FP8", partial(ours.layer, small, "fp8_hybrid"), in_any_precision(small), 5),
        gemm("float32", "fp32", [*products(torch.float32), ("candle", partial(candle.gemm, size))]),
        gemm("bfloat16", "bf16", products(torch.bfloat16)),
        gemm("FP8", "fp8e4m3", fp8_products),
        *kernels(ours, peer, 8192, 4096, 0.8),
        Row(
            "Attention, float32",
            partial(ours.attention, attention),
            [sdpa(peer), ("candle", partial(candle.attention, attention))],
            1.2,
        ),
        Row("Attention, bfloat16", partial(ours.attention, attention, "--dtype=bfloat16"), [sdpa(bf16_peer)]),
        Row("Two threads", two, [("one thread", one)], 1.8),
        Row("Two ranks", partial(two, "--ranks=2", "--sequence-parallel"), [("one rank", two)], 1 / 1.15),
    ]


def on_gpu(ours: Ottava, peer: PyTorch) -> list[Row]:
    large, small = Layer(4096, 16384, 32, 8, 2048), Layer(1024, 4096, 16, 2, 512)
    attention, fp8 = Attention(8192, 32, 128), partial(ours.layer, large, "fp8_hybrid")
    backends = {"flash": SDPBackend.FLASH_ATTENTION, "cuDNN": SDPBackend.CUDNN_ATTENTION}
    sdpa = [(f"SDPA {name}", partial(peer.attention, attention, backend)) for name, backend in backends.items()]

    own = ("--gemm=hopper",) if torch.cuda.get_device_capability() == (9, 0) else ("--gemm=portable",)
    small_fp8 = partial(ours.layer, small, "fp8_hybrid", "--graph")
    small_rivals = [*layers(peer, small, "bf16"), *layers(peer, small, "graph of bf16", graph=True)]

    def gemms(size: int) -> list[Row]:
        product, theirs = partial(ours.gemm, size, *own), partial(peer.fp8_gemm, size)
        with_epilogue = [("`_scaled_mm`", partial(theirs, epilogue=True))]
        return [
            Row(f"GEMM of {size}, FP8", product, [("`_scaled_mm`", theirs)], 0.95),
            Row(f"GEMM of {size}, FP8, with GELU and a cast", partial(product, "--epilogue"), with_epilogue, 1),
        ]

    plain_gemm = [("eager", partial(peer.gemm, 8192, peer.dtype))]
    return [
        *gemms(4096),
        *gemms(8192),
        Row("GEMM of 8192, bfloat16", partial(ours.gemm, 8192, "--in_types=bf16", *own), plain_gemm),
        Row("Attention", partial(ours.attention, attention), sdpa, 0.9),
        Row("Large layer, FP8, beside bfloat16", fp8, layers(peer, large, "bf16"), 1.7),
        Row("Small layer, FP8 as a graph, beside bfloat16", small_fp8, small_rivals, 1),
        Row("Large layer, FP8", fp8, layers(peer, large, "torchao", fp8=True), 1.1),
        Row("Large layer, bfloat16", partial(ours.layer, large, "bfloat16"), layers(peer, large, "bf16")),
        *kernels(ours, peer, 32768, 4096, 0.85),
    ]
