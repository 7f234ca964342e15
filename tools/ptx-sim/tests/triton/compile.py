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
    a: tl.tensor, b: tl.tensor, c: tl.tensor, m: tl.tensor, n: tl.tensor, k: tl.tensor, B_BY_ROWS: tl.constexpr
) -> None:
    """c = a · bᵀ, or a · b if B_BY_ROWS, which makes the loads transpose."""
    rows, columns = tl.program_id(0) * 64 + tl.arange(0, 64), tl.program_id(1) * 64 + tl.arange(0, 64)
    total = tl.zeros((64, 64), tl.float32)
    for start in range(0, k, 64):
        depth = start + tl.arange(0, 64)
        left = tl.load(a + rows[:, None] * k + depth[None, :], (rows[:, None] < m) & (depth[None, :] < k), 0.0)
        offsets = depth[:, None] * n + columns[None, :] if B_BY_ROWS else columns[None, :] * k + depth[:, None]
        total = tl.dot(left, tl.load(b + offsets, (columns[None, :] < n) & (depth[:, None] < k), 0.0), total)
    tl.store(c + rows[:, None] * n + columns[None, :], total, (rows[:, None] < m) & (columns[None, :] < n))


def tma_gemm(
    a: tl.tensor_descriptor,
    b: tl.tensor_descriptor,
    c: tl.tensor_descriptor | tl.tensor,
    k: tl.tensor,
    DEPTH: tl.constexpr,
    BY_DEPTH: tl.constexpr,
    SPECIALISED: tl.constexpr,
) -> None:
    """c = a · bᵀ, or aᵀ · b if BY_DEPTH, in tiles of 128."""
    row, column = tl.program_id(0) * 128, tl.program_id(1) * 128
    total = tl.zeros((128, 128), tl.float32)
    for start in tl.range(0, k, DEPTH, warp_specialize=SPECIALISED):
        if BY_DEPTH:
            total = tl.dot(a.load([start, row]).T, b.load([start, column]), total)
        else:
            total = tl.dot(a.load([row, start]), b.load([column, start]).T, total)
    if SPECIALISED:  # Triton cannot split a descriptor's store among warpgroups, so c is a pointer to 256 by 256.
        corner = c + tl.program_id(0) * 128 * 256 + column
        tl.store(corner + tl.arange(0, 128)[:, None] * 256 + tl.arange(0, 128), total.to(tl.float16))
    else:
        c.store([row, column], total.to(tl.float16))


def softmax(x: tl.tensor, y: tl.tensor, n: tl.tensor) -> None:
    columns = tl.arange(0, 1024)
    values = tl.load(x + tl.program_id(0) * n + columns, columns < n, -float("inf"))
    weights = tl.exp(values - tl.max(values))
    tl.store(y + tl.program_id(0) * n + columns, weights / tl.sum(weights), columns < n)


def attention(q: tl.tensor, k: tl.tensor, v: tl.tensor, out: tl.tensor) -> None:
    """Causal, for one head of 32 channels."""
    rows, channels = tl.program_id(0) * 64 + tl.arange(0, 64), tl.arange(0, 32)
    queries = tl.load(q + rows[:, None] * 32 + channels[None, :])
    largest, total = tl.full((64,), -1e30, tl.float32), tl.zeros((64,), tl.float32)
    output = tl.zeros((64, 32), tl.float32)
    for start in range(0, tl.program_id(0) * 64 + 64, 32):
        keys = start + tl.arange(0, 32)
        scores = tl.dot(queries, tl.load(k + keys[None, :] * 32 + channels[:, None]))
        scores = tl.where(keys[None, :] <= rows[:, None], scores, -float("inf"))
        higher = tl.maximum(largest, tl.max(scores, 1))
        weights, decay = tl.exp(scores - higher[:, None]), tl.exp(largest - higher)
        values = tl.load(v + keys[:, None] * 32 + channels[None, :])
        output = tl.dot(weights.to(tl.float16), values, output * decay[:, None])
        largest, total = higher, total * decay + tl.sum(weights, 1)
    tl.store(out + rows[:, None] * 32 + channels[None, :], (output / total[:, None]).to(tl.float16))


def convert(x: tl.tensor, y: tl.tensor) -> None:
    indices = tl.program_id(0) * 512 + tl.arange(0, 512)
    tl.store(y + indices, tl.load(x + indices).to(y.dtype.element_ty))


def write(path: Path, kernel: Any, capability: int, types: list[str], **constants: int) -> None:
    function = triton.jit(kernel)
    signature = dict(zip(function.arg_names, types + ["constexpr"] * len(constants), strict=True))
    aligned = {(index,): [["tt.divisibility", 16]] for index, kind in enumerate(types) if "desc" not in kind}
    source = ASTSource(function, signature, constants, aligned)
    compiled = triton.compile(source, target=GPUTarget("cuda", capability, 32))
    # Debugging records hold paths, and comments only take room.
    code = re.sub(r"//.*|\.loc\s.*|\$L__(tmp|func_\w+?)\d+:", "", compiled.asm["ptx"].split(".file")[0])
    lines = [" ".join(line.split()) for line in code.splitlines() if line.strip()]
    head = [f"// {compiled.metadata.shared} bytes of shared memory, {32 * compiled.metadata.num_warps} threads"]
    for each in compiled.metadata.tensordesc_meta or []:
        rows, columns = each["block_size"]
        head.append(f"// tensor map: {rows} by {columns} of {each['elem_size']} bytes, swizzle {each['swizzle']}")
    path.with_suffix(".ptx").write_text("\n".join([*head, *lines, ""]))


if __name__ == "__main__":
    folder, sizes = Path(sys.argv[1]), ["i32"] * 3
    for capability, a, b, by_rows in [
        (80, "fp16", "fp16", False),
        (80, "bf16", "bf16", True),
        (89, "fp8e4nv", "fp8e4nv", False),
        (89, "fp8e5", "fp8e4nv", True),
        (89, "fp8e4nv", "fp8e5", False),
    ]:
        write(folder / f"gemm_{a}_{b}", gemm, capability, [f"*{a}", f"*{b}", "*fp32", *sizes], B_BY_ROWS=by_rows)
    write(folder / "softmax", softmax, 80, ["*fp32", "*fp32", "i32"])
    write(folder / "attention", attention, 80, ["*fp16"] * 4)
    for fp8 in ("fp8e4nv", "fp8e5"):
        write(folder / f"narrow_{fp8}", convert, 89, ["*fp32", f"*{fp8}"])
        write(folder / f"widen_{fp8}", convert, 89, [f"*{fp8}", "*fp32"])
    write(folder / "hopper_gemm_fp16_fp16", gemm, 90, ["*fp16", "*fp16", "*fp32", *sizes], B_BY_ROWS=True)
    write(folder / "hopper_attention", attention, 90, ["*fp16"] * 4)
    for a, b, depth, by_depth, specialised in [
        ("fp16", "fp16", 16, False, False),
        ("fp16", "fp16", 64, False, True),
        ("bf16", "bf16", 64, True, False),
        ("fp8e4nv", "fp8e5", 128, False, False),
        ("fp8e5", "fp8e4nv", 64, False, False),
    ]:
        tile = f"{depth}, 128" if by_depth else f"128, {depth}"
        result = "*fp16" if specialised else "tensordesc<fp16[128, 128]>"
        types = [f"tensordesc<{a}[{tile}]>", f"tensordesc<{b}[{tile}]>", result, "i32"]
        options = {"DEPTH": depth, "BY_DEPTH": by_depth, "SPECIALISED": specialised}
        write(folder / f"tma_gemm_{a}_{b}_{depth}", tma_gemm, 90, types, **options)
