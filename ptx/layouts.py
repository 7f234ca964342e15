"""Prints layouts.rs: the offset and size that nvcc gives each field of each kernel's argument.

Usage: layouts.py NVCC. ptx/refresh runs it. The structs are those that a KERNEL takes, and those inside them.
"""

from __future__ import annotations

import re
import subprocess
import sys
import tempfile
from pathlib import Path

CUDA = Path(__file__).resolve().parent.parent / "cuda"
# As templates that nothing instantiates, the kernels take no time to compile.
PRELUDE = """
#include <cstddef>
#define KERNEL(threads, name, Arguments) template <int> __device__ void name(const Arguments& params)
#define HIGH_REGISTER_KERNEL KERNEL
#undef __cluster_dims__
#define __cluster_dims__(...)
"""


def with_includes(name: str, included: set[str]) -> str:
    """The text of a file of cuda/ without comments, and with each header pasted in once."""
    if name in included:
        return ""
    included.add(name)
    text = re.sub(r"(?m)(^|\s)//.*|^#pragma once", "", (CUDA / name).read_text())
    return re.sub(r'#include "(.+)"', lambda include: with_includes(include[1], included), text)


def declared_fields(text: str, struct: str) -> list[tuple[str, str]]:
    """The type and name of each field, or nothing if `struct` is not defined in the text."""
    body = re.search(rf"(?ms)^struct (?:alignas\(\d+\) )?{struct} {{$(.*?)^}};", text)
    if not body:
        return []
    declarations = re.findall(r"(?m)^    (?!static |using )(\w+)([^(){};\n]+);", body[1])
    return [(type, re.search(r"\w+", name)[0]) for type, names in declarations for name in names.split(",")]


def collect(text: str, struct: str, structs: dict[str, list[str]]) -> None:
    """Adds `struct`, and the structs inside it, to `structs`."""
    if fields := declared_fields(text, struct):
        structs[struct] = [name for _, name in fields]
        for type, _ in fields:
            collect(text, type, structs)


def comment_in_ptx(line: str, *constants: str) -> str:
    """A statement that puts `line` in the PTX as a comment, with the values of the constants for %0 and %1."""
    escaped = line.replace('"', '\\"')
    operands = ", ".join(f'"n"({constant})' for constant in constants)
    return f'asm volatile("// layout:{escaped}" :: {operands});\n'


def describe(namespace: str, struct: str, fields: list[str]) -> str:
    """Statements that put the struct's entry of layouts.rs in the PTX."""
    path = f"{namespace}::{struct}"
    code = comment_in_ptx(f"pub const {struct}: Layout = Layout {{ size: %0, fields: &[", f"sizeof({path})")
    for field in fields:
        line = f'    Field {{ name: "{field}", offset: %0, size: %1 }},'
        code += comment_in_ptx(line, f"offsetof({path}, {field})", f"sizeof({path}::{field})")
    return code + comment_in_ptx("] };")


def program() -> str:
    """All of cuda/ with a namespace for each file, and one kernel that describes the structs."""
    sources = ""
    fields_of = {}
    descriptions = {}
    for source in sorted(CUDA.glob("*.cu")):
        text = with_includes(source.name, set())
        namespace = f"{source.stem}_cu"
        sources += f"namespace {namespace} {{\n{text}\n}}\n"
        structs = {}
        for argument in re.findall(r"KERNEL\([^,]+, [^,]+, (\w+)\)", text):
            collect(text, argument, structs)
        for struct, fields in structs.items():
            if fields_of.setdefault(struct, fields) != fields:
                sys.exit(f"{source.name} and another file both define {struct}; rename one")
            descriptions.setdefault(struct, describe(namespace, struct, fields))
    body = "".join(descriptions[struct] for struct in sorted(descriptions))
    return f"{PRELUDE}{sources}__global__ void layouts() {{\n{body}}}\n"


with tempfile.TemporaryDirectory() as folder:
    source = Path(folder) / "layouts.cu"
    output = source.with_suffix(".ptx")
    source.write_text(program())
    subprocess.run([sys.argv[1], "-ptx", "-w", "-std=c++17", "-arch=compute_90a", source, "-o", output], check=True)
    print("// Written by ptx/refresh: how nvcc lays out the kernels' arguments. Offsets and sizes are in bytes.")
    print(*re.findall(r"// layout:(.*)", output.read_text()), sep="\n")
