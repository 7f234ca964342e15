"""What all tests share: the device, a seed, and a way to start several ranks."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

TORCHRUN_TIMEOUT_SECONDS = 600
SHUTDOWN_TIMEOUT_SECONDS = 60
RUN_AND_EXIT = Path(__file__).parent / "ranks" / "run_and_exit.py"


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", choices=["cpu", "cuda"], help="where the modules run")


def pytest_ignore_collect(collection_path, config):
    if collection_path.name == "test_cuda.py" and config.getoption("--device") != "cuda":
        return True
    return None  # False would overrule --ignore


@pytest.fixture(scope="session")
def device(request):
    """`"cpu"` or `"cuda"`."""
    return request.config.getoption("--device")


@pytest.fixture(scope="session")
def device_of_two_ranks(device):
    """NCCL needs a GPU for each rank, so with one GPU two ranks run on the CPU."""
    return device if torch.cuda.device_count() >= 2 else "cpu"


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def run_ranks(script_path, *arguments, ranks=2):
    """Runs a script on several ranks of this machine, and returns what they printed."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launcher, f"--nproc-per-node={ranks}", str(RUN_AND_EXIT), str(script_path), *map(str, arguments)]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    # The scripts import the tests' helpers, as the tests do.
    search_path = [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, search_path))
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as run:
        try:
            output, _ = run.communicate(timeout=TORCHRUN_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            run.terminate()  # torchrun passes SIGTERM on to its ranks, whereas SIGKILL would orphan them
            output, _ = run.communicate(timeout=SHUTDOWN_TIMEOUT_SECONDS)
            pytest.fail(f"{script_path} still ran after {TORCHRUN_TIMEOUT_SECONDS} s:\n{output}", pytrace=False)
    if run.returncode:
        pytest.fail(f"{script_path} exited with status {run.returncode}:\n{output}", pytrace=False)
    return output


@pytest.fixture(scope="session")
def torchrun():
    """A function `(script_path, *arguments, ranks=2)`. It fails the test if a rank fails or hangs."""
    return run_ranks
