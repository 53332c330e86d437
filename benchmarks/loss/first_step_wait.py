"""Times how long a first step waits for its kernels' code, with NVIDIA's real compiler.

It needs no GPU, only the wheels of tests/toolkit/fetch.py. So it leaves out what a GPU adds:
loading the code, and running the first-use check. No set-up overlaps the compiling, as one would.
"""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness.machine import ROOT
from benchmarks.harness.tables import publish
from leantrainer.ops.cuda_libraries import CudaLibraries, find_libraries
from leantrainer.ops.kernel_code import KernelCode
from leantrainer.ops.self_check import start_kernels_of

T4_ARCH = 75
HEADS = {"Language model": "loss", "Classifier": "small head"}


def wait(libraries: CudaLibraries, check: str, folder: str) -> tuple[float, float]:
    """Seconds on the clock, and of processor time."""
    start, cpu_start = time.perf_counter(), time.process_time()
    code, files = KernelCode(libraries, T4_ARCH, Path(folder)), []

    def begin(file: str) -> None:
        files.append(file)
        code.start(file)

    start_kernels_of(check, begin)
    for file in files:
        code.get(file)
    return time.perf_counter() - start, time.process_time() - cpu_start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cuda", type=int, choices=(12, 13), default=13)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    sys.path.insert(0, str(ROOT / f"build/toolkit/cuda{options.cuda}"))
    libraries = find_libraries(options.cuda)
    rows, titles = [], ("Cold", "Its processor time", "Warm")
    for name, check in HEADS.items():
        rounds = []
        for _ in range(options.rounds):
            with tempfile.TemporaryDirectory() as folder:
                rounds.append((*wait(libraries, check, folder), wait(libraries, check, folder)[0]))
        medians = (statistics.median(column) for column in zip(*rounds, strict=True))
        rows.append(
            {"Head": name} | {x: f"{y:.2f} s" for x, y in zip(titles, medians, strict=True)}
        )
    publish("first-step-wait", rows)


if __name__ == "__main__":
    main()
