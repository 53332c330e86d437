"""Runs the shipped CUDA backend on the CPU. See docs/internals/simulator.md.

run.py                          the kernels' tests, under ASan and UBSan
run.py PYTEST_ARGUMENTS         some of them
run.py --gpus N script.py ...   Python on virtual T4s; also -m module and -c program
"""

import argparse
import os
import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from cuda_sim import build, toolchain
from cuda_sim.virtual_gpu import launch

# (pytest's arguments, variant). The op tests run twice, on opposite cards and thread orders.
SUITE = [
    (sorted(map(str, Path(__file__).parent.glob("test_*.py"))), 0),
    (["tests/ops"], 0),
    (["tests/ops"], 1),
]
ASAN_OPTIONS = [
    "detect_leaks=0",  # Python and torch keep much for good; test_failures.py looks for leaks
    "allocator_may_return_null=1",
    "malloc_context_size=0",
    "malloc_fill_byte=255",  # fresh memory is NaN in every float type
    f"max_malloc_fill_size={64 << 20}",
]


def sanitised_environment() -> dict[str, str]:
    # ASan must load first, and finds C++'s exception functions only if they load with it.
    preloaded = [
        toolchain.run("gcc", f"-print-file-name={name}").strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    return os.environ | {
        "LD_PRELOAD": ":".join(preloaded),
        "ASAN_OPTIONS": ":".join(ASAN_OPTIONS),
        "UBSAN_OPTIONS": "print_stacktrace=1",
        "PYTHONPATH": str(build.PACKAGES),
        "OMP_NUM_THREADS": "1",
        "HF_HUB_OFFLINE": "1",
        "CUDA_VISIBLE_DEVICES": "",
        "LEANTRAINER_TEST_BACKEND": "sim",
    }


def pytest_command(arguments: list[str]) -> list[str]:
    # Capturing descriptors would lose the report of a sanitiser that ends the process.
    return [sys.executable, "-m", "pytest", "-q", "--capture=sys", "-m", "not large", *arguments]


def run_part(part: tuple[list[str], int]) -> bool:
    arguments, variant = part
    done = subprocess.run(
        pytest_command(["-p", "no:cacheprovider", *arguments]),
        cwd=toolchain.ROOT,
        env=sanitised_environment() | {"LEANTRAINER_SIM_VARIANT": str(variant)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )
    folder = os.path.relpath(os.path.commonpath(arguments))
    print(f"\n{folder}, simulated, LEANTRAINER_SIM_VARIANT={variant}\n{done.stdout}", flush=True)
    return done.returncode == 0


def run_sanitised(arguments: list[str]) -> int:
    build.install()
    if arguments:
        return subprocess.call(pytest_command(arguments), env=sanitised_environment())
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return 0 if all(list(pool.map(run_part, SUITE))) else 1


def run_on_virtual_gpus(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--gpus", type=int, choices=range(1, launch.MAX_GPUS + 1), required=True)
    parser.add_argument("--mib", type=int, default=launch.T4_MIB, help="the memory of each")
    parser.add_argument("--no-values", action="store_true", help="count memory at full size")
    for flag in ("-m", "-c"):
        parser.add_argument(flag, nargs=argparse.REMAINDER, help="as for python")
    parser.add_argument("script", nargs=argparse.REMAINDER)
    options = parser.parse_args(arguments)
    program = ["-m", *options.m] if options.m else ["-c", *options.c] if options.c else []
    environment = launch.environment(options.gpus, options.mib, not options.no_values)
    os.execve(sys.executable, [sys.executable, *program, *options.script], environment)


def main(arguments: list[str]) -> int | None:
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        sys.exit("The CUDA stand-in needs Linux on x86-64.")
    wants_gpus = any(argument.startswith("--gpus") for argument in arguments)
    try:
        return (run_on_virtual_gpus if wants_gpus else run_sanitised)(arguments)
    except toolchain.CompileError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
