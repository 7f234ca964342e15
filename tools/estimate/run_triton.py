"""Compiles one case of triton_kernels.py in several configurations, and launches each on the interpreter.

Usage: run_triton.py CAPABILITY CASE. estimate.py runs it. It needs no GPU.
"""

from __future__ import annotations

import ctypes
import re
import sys
from dataclasses import dataclass
from typing import Any

import triton
import triton_kernels as kernels
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

ADA = 89
HOPPER = 90
SHARED_KIB = {80: 163, ADA: 99, HOPPER: 227}
# Enough for any argument of any case.
BUFFER_BYTES = 64 << 20
MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
HEADS = 16
SUMS = {
    "fp8_promoted": "promoted",
    "block": "scaled by blocks",
    "block_wgrad": "scaled by vectors",
    "mxfp8": "microscaled",
}
TYPES = {"bf16": "bf16", "f16": "fp16"}


@dataclass(frozen=True)
class Tile:
    """An argument that the kernel reads in tiles of this size: through a tensor map on Hopper, or else a pointer."""

    dtype: str
    rows: int
    columns: int


@dataclass(frozen=True)
class Configuration:
    kernel: Any
    arguments: list[Tile | str]
    constants: dict[str, int | str]
    warps: int
    blocks: int


def promoting_gemm_configurations(kind: str) -> list[Configuration]:
    scales = "*u8" if kind == "mxfp8" else "*fp32"
    configurations = []
    for m, n in [(128, 256), (128, 128)]:
        for k in [128, 64, 32]:
            arguments: list[Tile | str] = [Tile("fp8e4nv", m, 32), Tile("fp8e4nv", n, 32), "*bf16", scales, scales]
            constants: dict[str, int | str] = {"M": m, "N": n, "K": k, "SUMS": SUMS[kind]}
            blocks = kernels.SIZE.value**2 // (m * n)
            configurations.append(Configuration(kernels.promoting_gemm, arguments, constants, 8, blocks))
    return configurations


def gemm_configurations(capability: int, kind: str) -> list[Configuration]:
    if capability == ADA and kind not in TYPES and kind != "fp8":
        return promoting_gemm_configurations(kind)
    # Triton has no E4M3 before Ada.
    dtype = TYPES.get(kind, "fp8e5" if capability == 80 else "fp8e4nv")
    sums = SUMS.get(kind, "kept")
    if capability == 80 and kind == "fp8_promoted":
        # Widened to f16, the products keep all their bits.
        sums = "kept"
    scales = "*u8" if kind == "mxfp8" else "*fp32"
    k_blocks = [64, 32] if kind in TYPES else [128] if sums.startswith("scaled") else [128, 64]
    configurations = []
    for m, n, warps in [(128, 256, 8), (256, 128, 8), (128, 128, 4), (128, 128, 8)]:
        for k in k_blocks:
            arguments: list[Tile | str] = [Tile(dtype, m, k), Tile(dtype, n, k), "*bf16", scales, scales]
            constants: dict[str, int | str] = {
                "M": m,
                "N": n,
                "K": k,
                "SUMS": sums,
                "FORMAT": "e5m2" if dtype == "fp8e5" else "e4m3",
            }
            blocks = kernels.SIZE.value**2 // (m * n)
            configurations.append(Configuration(kernels.gemm, arguments, constants, warps, blocks))
    return configurations


def attention_configurations(part: str, dtype: str, head_dim: int) -> list[Configuration]:
    configurations = []
    for m, n, warps in [(128, 128, 8), (128, 64, 8), (128, 64, 4), (128, 32, 8), (128, 32, 4), (64, 64, 4)]:
        resident = Tile(dtype, m, head_dim)
        streamed = Tile(dtype, n, head_dim)
        arguments: list[Tile | str] = [resident, resident, streamed, streamed, f"*{dtype}", "*fp32", "*fp32"]
        if part == "forward":
            arguments = [resident, streamed, streamed, f"*{dtype}", "*fp32"]
        constants: dict[str, int | str] = {"M": m, "N": n, "D": head_dim}
        kernel = getattr(kernels, f"attention_{part}")
        configurations.append(Configuration(kernel, arguments, constants, warps, HEADS * kernels.SEQUENCE.value // m))
    return configurations


def compile_to_fit(configuration: Configuration, capability: int) -> Any | None:
    """With three stages, or two if those do not fit in shared memory."""

    def type_of(argument: Tile | str) -> str:
        if isinstance(argument, str):
            return argument
        if capability == HOPPER:
            return f"tensordesc<{argument.dtype}[{argument.rows}, {argument.columns}]>"
        return f"*{argument.dtype}"

    function = triton.jit(configuration.kernel)
    types = [type_of(argument) for argument in configuration.arguments]
    signature = dict(zip(function.arg_names, types + ["constexpr"] * len(configuration.constants), strict=True))
    aligned = {(index,): [["tt.divisibility", 16]] for index, kind in enumerate(types) if kind.startswith("*")}
    source = ASTSource(function, signature, configuration.constants, aligned)
    for stages in [3, 2]:
        options = {"num_warps": configuration.warps, "num_stages": stages}
        compiled = triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)
        if compiled.metadata.shared <= SHARED_KIB[capability] << 10:
            return compiled
    return None


class Driver:
    """The few calls of CUDA's driver API that launch a kernel."""

    def __init__(self) -> None:
        self.library = ctypes.CDLL("libcuda.so")
        context = ctypes.c_void_p()
        self.call("cuInit", 0)
        self.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
        self.call("cuCtxSetCurrent", context)

    def call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self.library, name)(*arguments):
            sys.exit(f"{name} failed with status {status}")

    def allocate(self) -> ctypes.c_uint64:
        address = ctypes.c_uint64()
        self.call("cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(BUFFER_BYTES))
        return address

    def tensor_map(self, description: dict[str, Any]) -> ctypes.Array[ctypes.c_char]:
        storage = ctypes.create_string_buffer(256)
        encoded = (ctypes.c_char * 128).from_buffer(storage, -ctypes.addressof(storage) % 128)
        size = kernels.SIZE.value
        element_bytes = description["elem_size"]
        # The first two values of CUtensorMapDataType are the integers of one and of two bytes.
        data_type = element_bytes - 1
        sizes = (ctypes.c_uint64 * 2)(size, size)
        strides = (ctypes.c_uint64 * 1)(size * element_bytes)
        box = (ctypes.c_uint32 * 2)(*reversed(description["block_size"]))
        dense = (ctypes.c_uint32 * 2)(1, 1)
        layout = [sizes, strides, box, dense, 0, description["swizzle"], 0, 0]
        self.call("cuTensorMapEncodeTiled", encoded, data_type, 2, self.allocate(), *layout)
        return encoded

    def launch(self, compiled: Any, configuration: Configuration) -> None:
        # The assembler's line table must refer to the PTX, and not to the Python. The only globals are unused strings.
        ptx = re.sub(r"(?m)//.*|\.loc\s.*|^\.global .*", "", compiled.asm["ptx"].split(".file")[0])
        module = ctypes.c_void_p()
        function = ctypes.c_void_p()
        self.call("cuModuleLoadData", ctypes.byref(module), f"// triton\n{ptx}".encode())
        self.call("cuModuleGetFunction", ctypes.byref(function), module, compiled.metadata.name.encode())
        self.call("cuFuncSetAttribute", function, MAX_DYNAMIC_SHARED_SIZE_BYTES, compiled.metadata.shared)

        # Besides tensor maps and pointers, a kernel has only sizes and strides that it does not use.
        maps = iter(compiled.metadata.tensordesc_meta or [])
        values: list[Any] = []
        for declaration in re.findall(r"\.param [^,)]+", ptx[ptx.index(".entry") : ptx.index("{")]):
            if "[128]" in declaration:
                values.append(self.tensor_map(next(maps)))
            else:
                values.append(self.allocate() if ".ptr" in declaration else ctypes.c_uint64())
        pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        sizes = [configuration.blocks, 1, 1, 32 * compiled.metadata.num_warps, 1, 1, compiled.metadata.shared]
        self.call("cuLaunchKernel", function, *sizes, None, pointers, None)


def main() -> None:
    capability = int(sys.argv[1])
    family, variant = sys.argv[2].split("_", 1)
    if family == "gemm":
        configurations = gemm_configurations(capability, variant)
    else:
        part, dtype, head_dim = variant.split("_")
        configurations = attention_configurations(part, TYPES[dtype], int(head_dim))
    driver = Driver()
    for configuration in configurations:
        if compiled := compile_to_fit(configuration, capability):
            driver.launch(compiled, configuration)


if __name__ == "__main__":
    main()
