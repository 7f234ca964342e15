"""Compiles the kernels that calibrate clusters and waits between blocks: python compile_clusters.py FOLDER

Needs triton==3.9.0, whose Gluon dialect can multicast, and no GPU.
"""

from __future__ import annotations

import sys
from pathlib import Path

import triton
import triton.language as tl
from compile import save
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon._runtime import GluonASTSource
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

HOPPER = GPUTarget("cuda", 90, 32)


def multicast(source: tma.tensor_descriptor, target: gl.tensor) -> None:
    """Copies 64 x 64 values. One load reaches both blocks, which then trade their halves of the rows for columns."""
    tile = gl.allocate_shared_memory(source.dtype, source.block_shape, source.layout)
    loaded = mbarrier.allocate_mbarrier()
    both_are_ready = mbarrier.allocate_mbarrier(two_ctas=True)
    mbarrier.init(loaded, count=1)
    mbarrier.init(both_are_ready, count=1)
    mbarrier.expect(loaded, source.nbytes_per_cta)
    mbarrier.arrive(both_are_ready)
    mbarrier.wait(both_are_ready, 0)
    tma.async_load(source, [0, 0], loaded, tile, multicast=True)
    mbarrier.wait(loaded, 0, deps=[tile])

    by_rows: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0], cga_layout=[[1, 0]])
    by_columns: gl.constexpr = gl.BlockedLayout([1, 8], [8, 4], [4, 1], [1, 0], cga_layout=[[0, 1]])
    rows = gl.arange(0, 64, gl.SliceLayout(1, by_columns))
    columns = gl.arange(0, 64, gl.SliceLayout(0, by_columns))
    gl.store(target + rows[:, None] * 64 + columns[None, :], gl.convert_layout(tile.load(by_rows), by_columns))


def tma_sum(target: tma.tensor_descriptor) -> None:
    """Adds each element's index to 32 x 32 floats."""
    layout: gl.constexpr = gl.BlockedLayout([1, 4], [4, 8], [4, 1], [1, 0])
    rows = gl.arange(0, 32, gl.SliceLayout(1, layout))
    columns = gl.arange(0, 32, gl.SliceLayout(0, layout))
    terms = (rows[:, None] * 32 + columns[None, :]).to(gl.float32)
    tile = gl.allocate_shared_memory(target.dtype, target.block_shape, target.layout, terms)
    fence_async_shared()
    tma.async_atomic_add(target, [0, 0], tile)
    tma.store_wait(0)


def in_turn(turn: tl.tensor, values: tl.tensor) -> None:
    """The blocks double 128 values and add their own index, in the order of their indices."""
    while tl.atomic_add(turn, 0, sem="acquire") != tl.program_id(0):
        pass
    elements = values + tl.arange(0, 128)
    tl.store(elements, 2 * tl.load(elements) + tl.program_id(0))
    tl.debug_barrier()
    tl.atomic_add(turn, 1, sem="release")


def halves(a: tl.tensor, b: tl.tensor, results: tl.tensor) -> None:
    """Sums, products and maxima of 256 pairs."""
    indices = tl.arange(0, 256)
    left = tl.load(a + indices)
    right = tl.load(b + indices)
    tl.store(results + indices, left + right)
    tl.store(results + 256 + indices, left * right)
    tl.store(results + 512 + indices, tl.maximum(left, right, propagate_nan=tl.PropagateNan.ALL))


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    aligned = [["tt.divisibility", 16]]
    in_both_blocks = gl.NVMMASharedLayout(128, 16, cga_layout=[[0, 0]])
    signature = {"source": f"tensordesc<fp16[64, 64],{in_both_blocks!r}>", "target": "*fp16"}
    source = GluonASTSource(gluon.jit(multicast), signature, {}, {(1,): aligned})
    save(folder / "multicast", triton.compile(source, target=HOPPER, options={"num_ctas": 2}))

    signature = {"target": f"tensordesc<fp32[32, 32],{gl.NVMMASharedLayout(128, 32)!r}>"}
    save(folder / "tma_sum", triton.compile(GluonASTSource(gluon.jit(tma_sum), signature), target=HOPPER))

    source = ASTSource(triton.jit(in_turn), {"turn": "*i32", "values": "*i32"})
    save(folder / "in_turn", triton.compile(source, target=HOPPER))
    for dtype in ("fp16", "bf16"):
        signature = dict.fromkeys(["a", "b", "results"], f"*{dtype}")
        source = ASTSource(triton.jit(halves), signature, {}, {(index,): aligned for index in range(3)})
        save(folder / f"halves_{dtype}", triton.compile(source, target=HOPPER))
