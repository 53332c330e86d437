"""Measures the memory of a stretch of code, on a card or in this process, or caps it."""

import contextlib
import ctypes
import gc
import resource
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

# MKL and oneDNN keep buffers and generated kernels, whose sizes depend on the processor's make.
NO_LIBRARY_CACHES = {"MKL_DISABLE_FAST_MM": "1", "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "0"}
# With this in its environment, a process hands freed tensors back, so its size is what is live.
# A second arena, which malloc opens when an allocation fails, would never shrink.
_HANDS_BACK = {"MALLOC_MMAP_THRESHOLD_": "65536", "MALLOC_ARENA_MAX": "1"}
EXACT_MALLOC = _HANDS_BACK | NO_LIBRARY_CACHES


def _status_bytes(field: str) -> int:
    with open("/proc/self/status", "rb", buffering=0) as status:
        return int(status.read(4096).partition(field.encode())[2].split(None, 2)[1]) * 1024


def peak_growth(work: Callable[[], object], place: torch.device) -> int:
    """The most that memory rose above its level before `work`, in bytes."""
    gc.collect()
    if place.type == "cuda":
        torch.cuda.reset_peak_memory_stats(place)
        before = torch.cuda.memory_allocated(place)
        work()
        return torch.cuda.max_memory_allocated(place) - before
    ctypes.CDLL(None).malloc_trim(0)  # or pages that malloc has kept would not count when reused
    Path("/proc/self/clear_refs").write_text("5")  # restarts the high-water mark
    before = _status_bytes("VmRSS")
    work()
    return _status_bytes("VmHWM") - before


def private_bytes() -> int:
    """What RLIMIT_DATA counts: the heap and private maps, but not shared maps of files."""
    return _status_bytes("VmData")


def _fill_the_heaps_holes() -> list[bytes]:
    """malloc serves tensors from freed space that the limit already counts, as extra headroom."""
    start, ballast = private_bytes(), []
    while private_bytes() < start + 2 * 2**20:
        ballast.append(bytes(int(EXACT_MALLOC["MALLOC_MMAP_THRESHOLD_"])))
    return ballast


@contextlib.contextmanager
def memory_cap(headroom: int) -> Iterator[int]:
    """Lets the process grow by `headroom` bytes, from the size that this gives.

    Warm up first: thread stacks count too.
    """
    before = resource.getrlimit(resource.RLIMIT_DATA)
    ballast = _fill_the_heaps_holes()
    start = private_bytes()
    resource.setrlimit(resource.RLIMIT_DATA, (start + headroom, before[1]))
    try:
        yield start
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)
        ballast.clear()
