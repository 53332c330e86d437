"""Runs the tests on a real GPU, the most telling first: `make test-gpu [PARTS="first ops"]`.

It installs nothing, needs no network, and shares out the files itself, without pytest-xdist.
"""

import argparse
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import torch

from cuda_sim import virtual_gpu

TESTS = Path(__file__).resolve().parent
TRAINER_FOLDERS = (
    "trainer",
    "base",
    "compat",
    "evaluation",
    "layers",
    "packing",
    "paging",
    "report",
    "safeguards",
    "streaming",
)
# part -> its files. A file belongs to the first part that names it.
FILES = {
    "first": [
        "trainer/test_on_a_gpu.py",
        "recovery/test_gpu_caps.py",
        "ops/test_linear_cross_entropy.py",
        "ops/test_on_a_card.py",
        "trainer/test_first_use.py",
    ],
    "ops": ["ops/test_*.py"],
    "fusion": ["head/test_*.py", "models/test_*.py"],
    "estimate": ["estimation/test_*.py"],
    "recovery": ["recovery/test_*.py", "schedule/test_*.py"],
    "trainer": [f"{folder}/test_*.py" for folder in TRAINER_FOLDERS],
}
PARTS = [*FILES, "two-gpus", "memcheck", "racecheck"]
# Between them these launch every kernel, in full and half precision.
SANITISED = [
    "tests/ops/test_layouts.py::test_misaligned_operands",
    "tests/ops/test_top_k.py::test_matches_a_sort",
]
SETTINGS = {
    "HF_HUB_OFFLINE": "1",
    "LEANTRAINER_TEST_BACKEND": "cuda",
    "OMP_NUM_THREADS": "1",
    "NVIDIA_TF32_OVERRIDE": "0",  # TF32 convolutions are coarser than the tolerances
    "CUBLAS_WORKSPACE_CONFIG": ":4096:2:16:8",  # a T4's, for which the tests' caps leave room
}
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
LEFT_OUT = ["-m", "not large"] if virtual_gpu.IS_RUNNING else []  # simulated products are slow
BYTES_FOR_EACH_PROCESS = 6 * 2**30
NO_TESTS = 5  # pytest's exit status


def files_of(part):
    owners = {}
    for name, patterns in FILES.items():
        for path in (path for pattern in patterns for path in sorted(TESTS.glob(pattern))):
            owners.setdefault(str(path.relative_to(TESTS.parent)), name)
    return [path for path, owner in owners.items() if owner == part]


def commands_of(part, processes):
    """What runs side by side for a part, or why nothing does."""
    if part in FILES:
        files = files_of(part)
        shares = (files[start::processes] for start in range(min(processes, len(files))))
        return [[*PYTEST, *LEFT_OUT, *share] for share in shares]
    if part == "two-gpus":
        if torch.cuda.device_count() < 2:
            return "there is only one GPU"
        folders = (
            f"tests/{folder}" for folder in (*TRAINER_FOLDERS, "recovery", "schedule", "head")
        )
        return [[*PYTEST, "-m", "two_gpus", *folders]]
    if virtual_gpu.IS_RUNNING or not shutil.which("compute-sanitizer"):
        return "it needs compute-sanitizer on PATH, and a real GPU"
    sanitiser = ["compute-sanitizer", "--tool", part, "--error-exitcode", "1"]
    return [[*sanitiser, *PYTEST, test] for test in SANITISED]


def environment_of(part):
    # Trainer would use DataParallel in every test that saw a second GPU.
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")
    settings = {"CUDA_VISIBLE_DEVICES": ",".join(gpus[: 2 if part == "two-gpus" else 1])}
    if part.endswith("check"):  # the allocator would hide an overrun inside one of its own blocks
        settings["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    return os.environ | SETTINGS | settings


def run_part(part, processes):
    """Returns how it went, in words."""
    commands = commands_of(part, processes)
    if isinstance(commands, str):
        return f"skipped: {commands}"
    options = {"cwd": TESTS.parent, "env": environment_of(part), "text": True}
    options |= {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    start, statuses = time.monotonic(), set()
    with ThreadPoolExecutor(processes) as pool:
        runs = [pool.submit(subprocess.run, command, **options) for command in commands]
        for done in (run.result() for run in as_completed(runs)):
            files = " ".join(word for word in done.args if word.startswith("tests/"))
            print(f"\n{part}: {files}\n{done.stdout}", flush=True)
            statuses.add(done.returncode)
    verdict = "passed" if statuses - {NO_TESTS} == {0} else "FAILED"
    return f"{verdict} in {time.monotonic() - start:.0f} s"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default all")
    parser.add_argument("--processes", type=int, help="by default, what cores and memory allow")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"no part is called {', '.join(unknown)}: there are {', '.join(PARTS)}")
    if not torch.cuda.is_available():
        return f"make test-gpu needs an NVIDIA GPU, and torch {torch.__version__} sees none"
    fitting = torch.cuda.get_device_properties(0).total_memory // BYTES_FOR_EACH_PROCESS
    processes = options.processes or max(min(len(os.sched_getaffinity(0)), fitting), 1)
    outcomes = {}
    for part in options.parts or PARTS:
        if part == "first":
            is_well = subprocess.call([sys.executable, "-m", "leantrainer", "doctor"]) == 0
            outcomes["doctor"] = "passed" if is_well else "FAILED"
        outcomes[part] = run_part(part, processes)
    print(*(f"{part}: {outcome}" for part, outcome in outcomes.items()), sep="\n")
    return int(any(outcome.startswith("FAILED") for outcome in outcomes.values()))


if __name__ == "__main__":
    sys.exit(main())
