"""What is compared on each device, and our goals."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import torch
from comparison import AttentionSize, LayerSize, Peer, Row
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


def layer_peers(peer: PyTorch, size: LayerSize, name: str, **options: bool) -> list[Peer]:
    make_timer = partial(peer.layer, size, **options)
    return [(name, make_timer), (f"{name} compiled", partial(make_timer, compile=True))]


def kernel_rows(ours: Ottava, peer: PyTorch, rows: int, columns: int, goal: float) -> list[Row]:
    def row(name: str, workload: str) -> Row:
        peer_timer = partial(peer.kernel, name, rows, columns)
        peers = [("eager", peer_timer), ("compiled", partial(peer_timer, compile=True))]
        return Row(workload, partial(ours.kernel, name, rows, columns), peers, share_goal=goal)

    return [row(name, workload) for name, workload in KERNELS.items()]


def has_bf16_arithmetic() -> bool:
    """Without it, PyTorch's bfloat16 is several times slower than its float32."""
    return bool(torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


def on_cpu(ours: Ottava, peer: PyTorch, candle: Candle) -> list[Row]:
    gpt2 = LayerSize(hidden_size=768, intermediate_size=3072, num_attention_heads=12, batch_size=2, seq_len=512)
    small = LayerSize(hidden_size=128, intermediate_size=512, num_attention_heads=4, batch_size=2, seq_len=64)
    long = LayerSize(hidden_size=512, intermediate_size=2048, num_attention_heads=8, batch_size=1, seq_len=4096)
    wide = LayerSize(hidden_size=2048, intermediate_size=8192, num_attention_heads=16, batch_size=1, seq_len=256)
    attention = AttentionSize(seq_len=2048, num_attention_heads=12, head_size=64)
    one_head = AttentionSize(seq_len=4096, num_attention_heads=1, head_size=64)
    has_bf16 = has_bf16_arithmetic()
    size = 2048
    plain = partial(ours.layer, gpt2, "float32")
    # FP8's other tensors take the dtype in which the CPU is fastest, as the peers' do.
    fp8_flags = ["fp8_hybrid", "--dtype=bfloat16" if has_bf16 else "--dtype=float32"]
    fp8 = partial(ours.layer, gpt2, *fp8_flags)
    one_thread, two_threads = (partial(replace(ours, threads=count).layer, gpt2, "float32") for count in (1, 2))

    def gemm_peers(dtype: torch.dtype) -> list[Peer]:
        return [("eager", partial(peer.gemm, size, dtype)), ("oneDNN", partial(peer.gemm, size, dtype, onednn=True))]

    def gemm_row(name: str, kind: str, peers: list[Peer]) -> Row:
        return Row(f"GEMM, {name}", partial(ours.gemm, size, f"--precision={kind}"), peers, share_goal=0.85)

    bf16_peer = replace(peer, dtype=torch.bfloat16)

    def in_any_precision(size: LayerSize) -> list[Peer]:
        """A user who can take FP8's error can take bfloat16's. Float32 wins on a CPU without bf16 dot products."""
        bf16_peers = layer_peers(bf16_peer, size, "bf16") if has_bf16 else []
        torchao = partial((bf16_peer if has_bf16 else peer).layer, size, fp8=True, compile=True)
        return [*bf16_peers, *layer_peers(peer, size, "float32"), ("torchao compiled", torchao)]

    def fp8_layer_row(name: str, size: LayerSize, speedup_goal: float | None, share_goal: float | None) -> Row:
        our_timer = partial(ours.layer, size, *fp8_flags)
        return Row(f"{name}, FP8", our_timer, in_any_precision(size), speedup_goal if has_bf16 else 1.25, share_goal)

    def sdpa(peer: PyTorch, size: AttentionSize) -> Peer:
        return ("SDPA", partial(peer.attention, size, SDPBackend.FLASH_ATTENTION))

    fp8_gemm_peers: list[Peer] = [
        ("`_scaled_mm`", partial(peer.fp8_gemm, size)),
        ("float32", partial(peer.gemm, size, torch.float32, onednn=True)),
    ]
    bf16_rows = []
    if has_bf16:
        fp8_gemm_peers.append(("bf16", partial(peer.gemm, size, torch.bfloat16, onednn=True)))
        bf16_attention = partial(ours.attention, attention, "--dtype=bfloat16")
        bf16_rows = [
            Row("GPT-2 layer, bfloat16", partial(ours.layer, gpt2, "bfloat16"), layer_peers(bf16_peer, gpt2, "bf16")),
            gemm_row("bfloat16", "bfloat16", gemm_peers(torch.bfloat16)),
            Row("Attention, bfloat16", bf16_attention, [sdpa(bf16_peer, attention)]),
        ]
    return [
        Row(
            "GPT-2 layer, float32",
            plain,
            [*layer_peers(peer, gpt2, "float32"), ("candle", partial(candle.layer, gpt2, steps=1))],
            speedup_goal=1.2,
        ),
        fp8_layer_row("GPT-2 layer", gpt2, speedup_goal=1.8, share_goal=0.82),
        Row("GPT-2 layer, FP8, beside our float32", fp8, [("float32", plain)], speedup_goal=1 / 1.1),
        fp8_layer_row("Long layer", long, speedup_goal=None, share_goal=0.72),
        fp8_layer_row("Wide layer", wide, speedup_goal=1.5, share_goal=None),
        Row(
            "Small layer, float32",
            partial(ours.layer, small, "float32"),
            [*layer_peers(peer, small, "float32"), ("candle", partial(candle.layer, small, steps=21))],
        ),
        fp8_layer_row("Small layer", small, speedup_goal=5, share_goal=None),
        gemm_row("float32", "float32", [*gemm_peers(torch.float32), ("candle", partial(candle.gemm, size))]),
        gemm_row("FP8", "fp8_e4m3", fp8_gemm_peers),
        *kernel_rows(ours, peer, rows=8192, columns=4096, goal=0.8),
        Row(
            "Attention, float32",
            partial(ours.attention, attention),
            [sdpa(peer, attention), ("candle", partial(candle.attention, attention))],
            speedup_goal=1.2,
        ),
        Row("Attention, one head", partial(ours.attention, one_head), [sdpa(peer, one_head)]),
        *bf16_rows,
        Row("Two threads", two_threads, [("one thread", one_thread)], speedup_goal=1.8),
        Row(
            "Two ranks",
            partial(two_threads, "--ranks=2", "--sequence-parallel"),
            [("one rank", two_threads)],
            speedup_goal=1 / 1.15,
        ),
    ]


def on_gpu(ours: Ottava, peer: PyTorch) -> list[Row]:
    large = LayerSize(hidden_size=4096, intermediate_size=16384, num_attention_heads=32, batch_size=8, seq_len=2048)
    small = LayerSize(hidden_size=1024, intermediate_size=4096, num_attention_heads=16, batch_size=2, seq_len=512)
    attention = AttentionSize(seq_len=8192, num_attention_heads=32, head_size=128)
    fp8 = partial(ours.layer, large, "fp8_hybrid")
    backends = {"flash": SDPBackend.FLASH_ATTENTION, "cuDNN": SDPBackend.CUDNN_ATTENTION}
    sdpa = [(f"SDPA {name}", partial(peer.attention, attention, backend)) for name, backend in backends.items()]

    own_gemm_flags = ("--gemm=hopper",) if torch.cuda.get_device_capability() == (9, 0) else ("--gemm=portable",)
    small_fp8 = partial(ours.layer, small, "fp8_hybrid", "--graph")
    small_peers = [*layer_peers(peer, small, "bf16"), *layer_peers(peer, small, "graph of bf16", graph=True)]

    def gemm_rows(size: int) -> list[Row]:
        our_gemm = partial(ours.gemm, size, *own_gemm_flags)
        peer_timer = partial(peer.fp8_gemm, size)
        with_epilogue = [("`_scaled_mm`", partial(peer_timer, epilogue=True))]
        return [
            Row(f"GEMM of {size}, FP8", our_gemm, [("`_scaled_mm`", peer_timer)], speedup_goal=0.95),
            Row(
                f"GEMM of {size}, FP8, with GELU and a cast",
                partial(our_gemm, "--epilogue"),
                with_epilogue,
                speedup_goal=1,
            ),
        ]

    plain_gemm = [("eager", partial(peer.gemm, 8192, peer.dtype))]
    return [
        *gemm_rows(4096),
        *gemm_rows(8192),
        Row("GEMM of 8192, bfloat16", partial(ours.gemm, 8192, "--precision=bfloat16", *own_gemm_flags), plain_gemm),
        Row("Attention", partial(ours.attention, attention), sdpa, speedup_goal=0.9),
        Row("Large layer, FP8, beside bfloat16", fp8, layer_peers(peer, large, "bf16"), speedup_goal=1.7),
        Row("Small layer, FP8 as a graph, beside bfloat16", small_fp8, small_peers, speedup_goal=1),
        Row("Large layer, FP8", fp8, layer_peers(peer, large, "torchao", fp8=True), speedup_goal=1.1),
        Row("Large layer, bfloat16", partial(ours.layer, large, "bfloat16"), layer_peers(peer, large, "bf16")),
        *kernel_rows(ours, peer, rows=32768, columns=4096, goal=0.85),
    ]
