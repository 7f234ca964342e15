"""Compiles the kernels that calibrate the interpreter: python compile.py FOLDER

Needs triton==3.6.0, and no GPU.
"""

from __future__ import annotations

import re
import sys
from pathlib import Path
from typing import Any

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource


def gemm(
    a: tl.tensor, b: tl.tensor, c: tl.tensor, m: tl.tensor, n: tl.tensor, k: tl.tensor, IS_B_N_MAJOR: tl.constexpr
) -> None:
    """c = a · bᵀ, or a · b if IS_B_N_MAJOR, which makes the loads transpose."""
    rows = tl.program_id(0) * 64 + tl.arange(0, 64)
    columns = tl.program_id(1) * 64 + tl.arange(0, 64)
    accumulator = tl.zeros((64, 64), tl.float32)
    for start in range(0, k, 64):
        k_indices = start + tl.arange(0, 64)
        left = tl.load(a + rows[:, None] * k + k_indices[None, :], (rows[:, None] < m) & (k_indices[None, :] < k), 0.0)
        offsets = (
            k_indices[:, None] * n + columns[None, :] if IS_B_N_MAJOR else columns[None, :] * k + k_indices[:, None]
        )
        accumulator = tl.dot(
            left, tl.load(b + offsets, (columns[None, :] < n) & (k_indices[:, None] < k), 0.0), accumulator
        )
    tl.store(c + rows[:, None] * n + columns[None, :], accumulator, (rows[:, None] < m) & (columns[None, :] < n))


def tma_gemm(
    a: tl.tensor_descriptor,
    b: tl.tensor_descriptor,
    c: tl.tensor_descriptor | tl.tensor,
    k: tl.tensor,
    BLOCK_K: tl.constexpr,
    IS_MN_MAJOR: tl.constexpr,
    IS_WARP_SPECIALISED: tl.constexpr,
) -> None:
    """c = a · bᵀ, or aᵀ · b if IS_MN_MAJOR, in tiles of 128."""
    row = tl.program_id(0) * 128
    column = tl.program_id(1) * 128
    accumulator = tl.zeros((128, 128), tl.float32)
    for start in tl.range(0, k, BLOCK_K, warp_specialize=IS_WARP_SPECIALISED):
        if IS_MN_MAJOR:
            accumulator = tl.dot(a.load([start, row]).T, b.load([start, column]), accumulator)
        else:
            accumulator = tl.dot(a.load([row, start]), b.load([column, start]).T, accumulator)
    if IS_WARP_SPECIALISED:
        # Triton cannot split a descriptor's store among warpgroups, so c is a pointer to 256 by 256.
        corner = c + tl.program_id(0) * 128 * 256 + column
        tl.store(corner + tl.arange(0, 128)[:, None] * 256 + tl.arange(0, 128), accumulator.to(tl.float16))
    else:
        c.store([row, column], accumulator.to(tl.float16))


def scaled_gemm(
    a: tl.tensor,
    a_scales: tl.tensor,
    b: tl.tensor,
    b_scales: tl.tensor,
    c: tl.tensor,
    A_FORMAT: tl.constexpr,
    B_FORMAT: tl.constexpr,
    ROW_BYTES: tl.constexpr,
    ROW_SCALES: tl.constexpr,
) -> None:
    """c = a · bᵀ, 32 by 32, with a scale for each block of a row."""
    lines = tl.arange(0, 32)
    codes = tl.arange(0, ROW_BYTES)
    scale_offsets = lines[:, None] * ROW_SCALES + tl.arange(0, ROW_SCALES)[None, :]
    left = tl.load(a + lines[:, None] * ROW_BYTES + codes[None, :])
    right = tl.load(b + lines[None, :] * ROW_BYTES + codes[:, None])
    product = tl.dot_scaled(
        left, tl.load(a_scales + scale_offsets), A_FORMAT, right, tl.load(b_scales + scale_offsets), B_FORMAT
    )
    tl.store(c + lines[:, None] * 32 + lines[None, :], product)


def transposed_product(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> None:
    """c = (a · b)ᵀ, all 64 by 64. On Hopper, stmatrix does the transposing."""
    offsets = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    product = tl.dot(tl.load(a + offsets), tl.load(b + offsets))
    tl.store(c + offsets, product.to(tl.float16).T)


def softmax(x: tl.tensor, y: tl.tensor, n: tl.tensor) -> None:
    columns = tl.arange(0, 1024)
    values = tl.load(x + tl.program_id(0) * n + columns, columns < n, -float("inf"))
    weights = tl.exp(values - tl.max(values))
    tl.store(y + tl.program_id(0) * n + columns, weights / tl.sum(weights), columns < n)


def attention(q: tl.tensor, k: tl.tensor, v: tl.tensor, out: tl.tensor) -> None:
    """Causal, for one head of size 32."""
    rows = tl.program_id(0) * 64 + tl.arange(0, 64)
    channels = tl.arange(0, 32)
    queries = tl.load(q + rows[:, None] * 32 + channels[None, :])
    row_max = tl.full((64,), -1e30, tl.float32)
    row_sum = tl.zeros((64,), tl.float32)
    output = tl.zeros((64, 32), tl.float32)
    for start in range(0, tl.program_id(0) * 64 + 64, 32):
        keys = start + tl.arange(0, 32)
        scores = tl.dot(queries, tl.load(k + keys[None, :] * 32 + channels[:, None]))
        scores = tl.where(keys[None, :] <= rows[:, None], scores, -float("inf"))
        new_row_max = tl.maximum(row_max, tl.max(scores, 1))
        weights = tl.exp(scores - new_row_max[:, None])
        rescale = tl.exp(row_max - new_row_max)
        values = tl.load(v + keys[:, None] * 32 + channels[None, :])
        output = tl.dot(weights.to(tl.float16), values, output * rescale[:, None])
        row_max = new_row_max
        row_sum = row_sum * rescale + tl.sum(weights, 1)
    tl.store(out + rows[:, None] * 32 + channels[None, :], (output / row_sum[:, None]).to(tl.float16))


def convert(x: tl.tensor, y: tl.tensor) -> None:
    indices = tl.program_id(0) * 512 + tl.arange(0, 512)
    tl.store(y + indices, tl.load(x + indices).to(y.dtype.element_ty))


def write(path: Path, kernel: Any, capability: int, types: list[str], **constants: int | str) -> None:
    function = triton.jit(kernel)
    signature = dict(zip(function.arg_names, types + ["constexpr"] * len(constants), strict=True))
    aligned = {(index,): [["tt.divisibility", 16]] for index, kind in enumerate(types) if "desc" not in kind}
    source = ASTSource(function, signature, constants, aligned)
    save(path, triton.compile(source, target=GPUTarget("cuda", capability, 32)))


def save(path: Path, compiled: Any) -> None:
    # Debugging records hold paths, and comments only take room.
    code = re.sub(r"//.*|\.loc\s.*|\$L__(tmp|func_\w+?)\d+:", "", compiled.asm["ptx"].split(".file")[0])
    lines = [" ".join(line.split()) for line in code.splitlines() if line.strip()]
    head = [f"// {compiled.metadata.shared} bytes of shared memory, {32 * compiled.metadata.num_warps} threads"]
    for tensor_map in compiled.metadata.tensordesc_meta or []:
        rows, columns = tensor_map["block_size"]
        head.append(
            f"// tensor map: {rows} by {columns} of {tensor_map['elem_size']} bytes, swizzle {tensor_map['swizzle']}"
        )
    path.with_suffix(".ptx").write_text("\n".join([*head, *lines, ""]))


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    sizes = ["i32"] * 3
    for capability, a, b, is_b_n_major in [
        (80, "fp16", "fp16", False),
        (80, "bf16", "bf16", True),
        (89, "fp8e4nv", "fp8e4nv", False),
        (89, "fp8e5", "fp8e4nv", True),
        (89, "fp8e4nv", "fp8e5", False),
    ]:
        write(
            folder / f"gemm_{a}_{b}", gemm, capability, [f"*{a}", f"*{b}", "*fp32", *sizes], IS_B_N_MAJOR=is_b_n_major
        )
    write(folder / "softmax", softmax, 80, ["*fp32", "*fp32", "i32"])
    write(folder / "attention", attention, 80, ["*fp16"] * 4)
    for fp8 in ("fp8e4nv", "fp8e5"):
        write(folder / f"narrow_{fp8}", convert, 89, ["*fp32", f"*{fp8}"])
        write(folder / f"widen_{fp8}", convert, 89, [f"*{fp8}", "*fp32"])
    write(folder / "hopper_gemm_fp16_fp16", gemm, 90, ["*fp16", "*fp16", "*fp32", *sizes], IS_B_N_MAJOR=True)
    write(folder / "transposed_product", transposed_product, 90, ["*fp16"] * 3)
    write(folder / "hopper_attention", attention, 90, ["*fp16"] * 4)
    for a, b, block_k, is_mn_major, is_warp_specialised in [
        ("fp16", "fp16", 16, False, False),
        ("fp16", "fp16", 64, False, True),
        ("bf16", "bf16", 64, True, False),
        ("fp8e4nv", "fp8e5", 128, False, False),
        ("fp8e5", "fp8e4nv", 64, False, False),
    ]:
        tile = f"{block_k}, 128" if is_mn_major else f"128, {block_k}"
        result = "*fp16" if is_warp_specialised else "tensordesc<fp16[128, 128]>"
        types = [f"tensordesc<{a}[{tile}]>", f"tensordesc<{b}[{tile}]>", result, "i32"]
        options = {"BLOCK_K": block_k, "IS_MN_MAJOR": is_mn_major, "IS_WARP_SPECIALISED": is_warp_specialised}
        write(folder / f"tma_gemm_{a}_{b}_{block_k}", tma_gemm, 90, types, **options)
    for name, a, b, scale_type, row_bytes, row_scales in [
        ("mxfp8", "e4m3", "e5m2", "u8", 128, 4),
        ("mxfp4", "e2m1", "e2m1", "u8", 64, 4),
        ("nvfp4", "e2m1", "e2m1", "fp8e4nv", 64, 8),
    ]:
        types = ["*u8", f"*{scale_type}"] * 2 + ["*fp32"]
        path = folder / f"scaled_gemm_{name}"
        write(path, scaled_gemm, 120, types, A_FORMAT=a, B_FORMAT=b, ROW_BYTES=row_bytes, ROW_SCALES=row_scales)
