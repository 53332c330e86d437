"""Caps and measures a contender's memory: torch's on a GPU, and the process's data on a CPU."""

import contextlib
import ctypes
import resource
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import psutil
import torch

_HEAP_OVER_CAP = 8  # room for fragments. Pages that are never touched cost nothing.


def caching_malloc(folder: Path) -> dict[str, str]:
    """Builds allocator.c, and returns the environment of a process that uses it."""
    source, library = Path(__file__).with_name("allocator.c"), folder / "allocator.so"
    folder.mkdir(parents=True, exist_ok=True)
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", library], check=True)
    settings = {"mmap_max": 0, "trim_threshold": 2**62, "arena_max": 1, "hugetlb": 1}
    return {
        "LD_PRELOAD": str(library),
        "GLIBC_TUNABLES": ":".join(f"glibc.malloc.{name}={x}" for name, x in settings.items()),
        "ARROW_DEFAULT_MEMORY_POOL": "system",  # its own allocator would reserve a GiB at once
    }


def _data_bytes() -> int:
    return psutil.Process().memory_info().data


def _gpu_peak() -> int:
    peak = torch.cuda.max_memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    return peak


@contextlib.contextmanager
def limited(place: torch.device, cap: int, held: int) -> Iterator[Callable[[], int]]:
    """Gives a function that returns the peak since its last call.

    The cap and the peak count what is allocated from now on, and `held` bytes of what is there.
    A cap of 0 is none.
    """
    if place.type == "cuda":
        others, total = torch.cuda.memory_allocated() - held, torch.cuda.mem_get_info()[1]
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(min((cap or total) / total, 1.0))
        yield lambda: _gpu_peak() - others
        return
    if cap and held >= cap:
        raise MemoryError("the weights alone are over the cap")
    np.empty(_HEAP_OVER_CAP * (cap or 2**30), np.uint8)[:cap] = 0
    others, mark = _data_bytes() - held, ctypes.c_long.in_dll(ctypes.CDLL(None), "data_peak")

    def take_peak() -> int:
        peak, mark.value = max(mark.value, _data_bytes()), _data_bytes()
        return peak - others

    before = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (others + cap, before[1]) if cap else before)
    try:
        yield take_peak
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)
