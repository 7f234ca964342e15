"""PyTorch multiplies float32 with MKL, which keeps its fastest kernels for Intel's CPUs unless it is told otherwise."""

from __future__ import annotations

import os
import subprocess
import sys
from pathlib import Path

LIBRARY = Path(__file__).resolve().parents[2] / "target" / "mkl-fast-path.so"
VENDOR_TESTS = "int mkl_serv_intel_cpu_true(void) { return 1; } int mkl_serv_intel_cpu(void) { return 1; }"


def restart_on_fast_path() -> None:
    """On an AMD CPU, starts this script again with MKL's tests of the vendor replaced."""
    cpus = Path("/proc/cpuinfo")
    preloaded = os.environ.get("LD_PRELOAD", "")
    if str(LIBRARY) in preloaded or not (cpus.exists() and "AuthenticAMD" in cpus.read_text()):
        return
    LIBRARY.parent.mkdir(exist_ok=True)
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", LIBRARY], input=VENDOR_TESTS, text=True, check=True)
    os.execve(sys.executable, sys.orig_argv, os.environ | {"LD_PRELOAD": f"{LIBRARY} {preloaded}"})
