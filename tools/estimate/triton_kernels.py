"""The Triton kernels that our main loops are compared with.

Their sizes are constants and multiples of the tiles, so they need no bounds checks. On Hopper they load with TMA.
"""

from __future__ import annotations

import triton
import triton.language as tl

# The rows, columns and k of the GEMMs, and the length of attention's sequence. All heads read the same memory.
SIZE = tl.constexpr(4096)
SEQUENCE = tl.constexpr(2048)
# What the scores are multiplied by, in units of log2(e).
SCALE_LOG2 = tl.constexpr(0.1275)


@triton.jit  # type: ignore[untyped-decorator]
def load_tile(
    source: tl.core.base_value,
    row: tl.tensor,
    column: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STRIDE: tl.constexpr,
) -> tl.tensor:
    if isinstance(source, tl.tensor_descriptor):
        return source.load([row, column])
    else:
        offsets = tl.arange(0, ROWS)[:, None] * STRIDE + tl.arange(0, COLUMNS)[None, :]
        return tl.load(source + (row * STRIDE + column) + offsets)


@triton.jit  # type: ignore[untyped-decorator]
def store_tile(target: tl.tensor, row: tl.tensor, column: tl.tensor, values: tl.tensor, STRIDE: tl.constexpr) -> None:
    offsets = tl.arange(0, values.shape[0])[:, None] * STRIDE + tl.arange(0, values.shape[1])[None, :]
    tl.store(target + (row * STRIDE + column) + offsets, values.to(target.dtype.element_ty))


@triton.jit  # type: ignore[untyped-decorator]
def from_e8m0(exponents: tl.tensor) -> tl.tensor:
    return (exponents.to(tl.uint32) << 23).to(tl.float32, bitcast=True)


def gemm(
    a: tl.core.base_value,
    b: tl.core.base_value,
    d: tl.tensor,
    a_scales: tl.tensor,
    b_scales: tl.tensor,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    SUMS: tl.constexpr,
    FORMAT: tl.constexpr,
) -> None:
    """d = a · bᵀ in tiles of M x N x K. SUMS says what becomes of each k-block's product."""
    row = tl.program_id(0) // (SIZE // N) * M
    column = tl.program_id(0) % (SIZE // N) * N
    sums = tl.zeros((M, N), tl.float32)
    for start in range(0, SIZE, K):
        left = load_tile(a, row, start, M, K, SIZE)
        right = load_tile(b, column, start, N, K, SIZE)
        if SUMS == "kept":
            sums = tl.dot(left, right.T, sums)
        elif SUMS == "promoted":
            sums = tl.dot(left, right.T, sums, max_num_imprecise_acc=K)
        elif SUMS == "scaled by blocks":
            row_scales = tl.load(a_scales + start // K * SIZE + row + tl.arange(0, M))
            sums += tl.dot(left, right.T) * (row_scales * tl.load(b_scales + start // K * SIZE + column))[:, None]
        elif SUMS == "scaled by vectors":
            row_scales = tl.load(a_scales + start // K * SIZE + row + tl.arange(0, M))
            column_scales = tl.load(b_scales + start // K * SIZE + column + tl.arange(0, N))
            sums += tl.dot(left, right.T) * row_scales[:, None] * column_scales[None, :]
        else:
            groups = start // 32 + tl.arange(0, K // 32)[None, :]
            left_scales = tl.load(a_scales + (row + tl.arange(0, M))[:, None] * (SIZE // 32) + groups)
            right_scales = tl.load(b_scales + (column + tl.arange(0, N))[:, None] * (SIZE // 32) + groups)
            sums = tl.dot_scaled(left, left_scales, FORMAT, right.T, right_scales, FORMAT, sums)
    store_tile(d, row, column, sums, SIZE)


def promoting_gemm(
    a: tl.core.base_value,
    b: tl.core.base_value,
    d: tl.tensor,
    a_scales: tl.tensor,
    b_scales: tl.tensor,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    SUMS: tl.constexpr,
) -> None:
    """The same with each 32 of k promoted, as ours are on Ada. There Triton promotes only between dots."""
    row = tl.program_id(0) // (SIZE // N) * M
    column = tl.program_id(0) % (SIZE // N) * N
    rows = row + tl.arange(0, M)
    columns = column + tl.arange(0, N)
    sums = tl.zeros((M, N), tl.float32)
    for start in range(0, SIZE, K):
        if SUMS == "scaled by blocks" or SUMS == "scaled by vectors":
            row_scales = tl.load(a_scales + start // 128 * SIZE + rows)[:, None]
        if SUMS == "scaled by blocks":
            row_scales *= tl.load(b_scales + start // 128 * SIZE + column)
        for step in tl.static_range(K // 32):
            k = start + 32 * step
            left = load_tile(a, row, k, M, 32, SIZE)
            right = load_tile(b, column, k, N, 32, SIZE)
            # Without this limit, Triton would fold the addition that follows into the dot.
            partial = tl.dot(left, right.T, max_num_imprecise_acc=32)
            if SUMS == "promoted":
                sums += partial
            elif SUMS == "scaled by blocks":
                sums += partial * row_scales
            elif SUMS == "microscaled":
                left_scales = from_e8m0(tl.load(a_scales + k // 32 * SIZE + rows))
                right_scales = from_e8m0(tl.load(b_scales + k // 32 * SIZE + columns))
                sums += partial * left_scales[:, None] * right_scales[None, :]
            elif step == 0:
                block_sums = partial
            else:
                block_sums += partial
        if SUMS == "scaled by vectors":
            sums += block_sums * row_scales * tl.load(b_scales + start // 128 * SIZE + columns)[None, :]
    store_tile(d, row, column, sums, SIZE)


def attention_forward(
    q: tl.core.base_value,
    k: tl.core.base_value,
    v: tl.core.base_value,
    output: tl.tensor,
    lse: tl.tensor,
    M: tl.constexpr,
    N: tl.constexpr,
    D: tl.constexpr,
) -> None:
    """Causal. A block has M queries, and meets N keys at a time: first those below the diagonal, then those on it."""
    first = tl.program_id(0) % (SEQUENCE // M) * M
    rows = first + tl.arange(0, M)
    queries = load_tile(q, first, 0, M, D, D)
    row_max = tl.full((M,), -float("inf"), tl.float32)
    row_sum = tl.zeros((M,), tl.float32)
    result = tl.zeros((M, D), tl.float32)
    for is_diagonal in tl.static_range(2):
        for start in range(first * is_diagonal, first + M * is_diagonal, N):
            scores = tl.dot(queries, load_tile(k, start, 0, N, D, D).T)
            if is_diagonal:
                scores = tl.where(start + tl.arange(0, N)[None, :] <= rows[:, None], scores, -float("inf"))
            new_max = tl.maximum(row_max, tl.max(scores, 1) * SCALE_LOG2)
            weights = tl.math.exp2(scores * SCALE_LOG2 - new_max[:, None])
            correction = tl.math.exp2(row_max - new_max)
            row_max = new_max
            row_sum = row_sum * correction + tl.sum(weights, 1)
            values = load_tile(v, start, 0, N, D, D)
            result = tl.dot(weights.to(values.dtype), values, result * correction[:, None])
    tl.store(lse + rows, row_max + tl.math.log2(row_sum))
    store_tile(output, first, 0, result / row_sum[:, None], D)


def attention_dq(
    q: tl.core.base_value,
    do: tl.core.base_value,
    k: tl.core.base_value,
    v: tl.core.base_value,
    dq: tl.tensor,
    lse: tl.tensor,
    delta: tl.tensor,
    M: tl.constexpr,
    N: tl.constexpr,
    D: tl.constexpr,
) -> None:
    """A block has M queries, and meets N keys at a time."""
    first = tl.program_id(0) % (SEQUENCE // M) * M
    rows = first + tl.arange(0, M)
    queries = load_tile(q, first, 0, M, D, D)
    grad_outputs = load_tile(do, first, 0, M, D, D)
    row_lse = tl.load(lse + rows)[:, None]
    row_delta = tl.load(delta + rows)[:, None]
    result = tl.zeros((M, D), tl.float32)
    for is_diagonal in tl.static_range(2):
        for start in range(first * is_diagonal, first + M * is_diagonal, N):
            keys = load_tile(k, start, 0, N, D, D)
            p = tl.math.exp2(tl.dot(queries, keys.T) * SCALE_LOG2 - row_lse)
            if is_diagonal:
                p = tl.where(start + tl.arange(0, N)[None, :] <= rows[:, None], p, 0.0)
            dp = tl.dot(grad_outputs, load_tile(v, start, 0, N, D, D).T)
            result = tl.dot((p * (dp - row_delta)).to(keys.dtype), keys, result)
    store_tile(dq, first, 0, result, D)


def attention_dkv(
    k: tl.core.base_value,
    v: tl.core.base_value,
    q: tl.core.base_value,
    do: tl.core.base_value,
    dkv: tl.tensor,
    lse: tl.tensor,
    delta: tl.tensor,
    M: tl.constexpr,
    N: tl.constexpr,
    D: tl.constexpr,
) -> None:
    """A block has M keys, and meets N queries at a time."""
    first = tl.program_id(0) % (SEQUENCE // M) * M
    keys = load_tile(k, first, 0, M, D, D)
    values = load_tile(v, first, 0, M, D, D)
    dk = tl.zeros((M, D), tl.float32)
    dv = tl.zeros((M, D), tl.float32)
    for is_past_diagonal in tl.static_range(2):
        for start in range(first + M * is_past_diagonal, SEQUENCE if is_past_diagonal else first + M, N):
            columns = start + tl.arange(0, N)
            queries = load_tile(q, start, 0, N, D, D)
            grad_outputs = load_tile(do, start, 0, N, D, D)
            p = tl.math.exp2(tl.dot(keys, queries.T) * SCALE_LOG2 - tl.load(lse + columns)[None, :])
            if not is_past_diagonal:
                p = tl.where(first + tl.arange(0, M)[:, None] <= columns[None, :], p, 0.0)
            dv = tl.dot(p.to(keys.dtype), grad_outputs, dv)
            ds = p * (tl.dot(values, grad_outputs.T) - tl.load(delta + columns)[None, :])
            dk = tl.dot(ds.to(keys.dtype), queries, dk)
    store_tile(dkv, first, 0, dk, D)
    store_tile(dkv, SEQUENCE + first, 0, dv, D)
