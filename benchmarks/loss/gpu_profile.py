"""Reads kernel times and host waits from torch.profiler, which sees the extension's calls too."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import DeviceType

SPAN = "profiled calls"
WAITS = ("cudaStreamSynchronize", "cudaEventSynchronize", "cudaDeviceSynchronize", "cudaMemcpy")


def profiled(run: Callable[[], object], repeats: int) -> Sequence[Any]:
    run()  # compiles the kernels and fills the allocator's cache
    with torch.profiler.profile() as profiler:
        with torch.profiler.record_function(SPAN):
            for _ in range(repeats):
                run()
        time.sleep(0.01)  # CUDA's clock is not torch's: keep the profiler's last wait well outside
    return profiler.events()


def kernel_seconds(events: Sequence[Any], kernel: str) -> float:
    """Zero if the profiler could not trace the GPU."""
    return 1e-6 * sum(
        event.time_range.elapsed_us()
        for event in events
        if event.device_type == DeviceType.CUDA and event.name == f"{kernel}_kernel"
    )


def host_waits(events: Sequence[Any]) -> int | None:
    """On any thread, but not the profiler's own as it stops. None if it saw no CUDA call."""
    on_host = [event for event in events if event.device_type == DeviceType.CPU]
    (span,) = (event.time_range for event in on_host if event.name == SPAN)
    names = [
        event.name
        for event in on_host
        if event.name.startswith("cuda") and span.start <= event.time_range.start <= span.end
    ]
    return sum(name in WAITS for name in names) if names else None
