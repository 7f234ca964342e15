"""Runs a script, and then ends the process without Python's shutdown.

FSDP2 keeps gloo's threads alive past `destroy_process_group`. One that then frees a tensor during the shutdown aborts
the process, in about one run of seven, with `torch.nn.Linear` too.
"""

import os
import runpy
import sys

if __name__ == "__main__":
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
    sys.stdout.flush()
    os._exit(0)
