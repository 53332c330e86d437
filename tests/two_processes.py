"""Runs a test file as a script under torchrun, in two CPU processes on the loopback interface."""

import os
import runpy
import subprocess
import sys

from quick_imports import quick_imports


def run_in_two_processes(script, folder):
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    local = ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "CUDA_VISIBLE_DEVICES": "",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    command = [sys.executable, *launch, *local, __file__, script, str(folder)]
    return subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, timeout=400
    )


if __name__ == "__main__":
    with quick_imports():
        from leantrainer import Trainer  # noqa: F401
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
    # A thread of gloo's that frees its last tensors while Python shuts down aborts the process.
    # That happens with torch alone, and after a barrier and `destroy_process_group` too.
    sys.stdout.flush()
    os._exit(0)
