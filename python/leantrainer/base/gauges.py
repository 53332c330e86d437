"""Reads a device's memory counters, without waiting for the device or resetting anything."""

import os
import resource
from typing import Protocol

import torch

from leantrainer.base.host import available_memory

_PAGE = resource.getpagesize()
_STATM = "/proc/self/statm"


class Gauge(Protocol):
    def in_use(self) -> int: ...

    def high_water_mark(self) -> int: ...

    def limit(self) -> int:
        """About how far `in_use` could rise, as things stand."""

    def close(self) -> None: ...


def allowed_bytes(device: torch.device, total: int) -> int:
    """How much of a GPU torch's allocator may take. Older releases of torch do not say."""
    get_fraction = getattr(torch.cuda, "get_per_process_memory_fraction", lambda _: 1.0)
    return int(total * get_fraction(device.index))


class GpuGauge:
    """The bytes in torch's tensors on one GPU."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def _counter(self, pool: str, name: str) -> int:
        # memory_allocated() and its like would also flatten and sort every other statistic.
        return torch.cuda.memory_stats_as_nested_dict(self._device)[pool]["all"][name]

    def in_use(self) -> int:
        return self._counter("allocated_bytes", "current")

    def high_water_mark(self) -> int:
        return self._counter("allocated_bytes", "peak")

    def limit(self) -> int:
        free, total = torch.cuda.mem_get_info(self._device)
        reserved = torch.cuda.memory_reserved(self._device)
        return min(free + reserved, allowed_bytes(self._device, total))

    def close(self) -> None:
        """It holds nothing."""


class ProcessGauge:
    """The whole process's resident memory."""

    def __init__(self) -> None:
        self._statm = os.open(_STATM, os.O_RDONLY)  # opening costs more than reading

    def in_use(self) -> int:
        return int(os.pread(self._statm, 128, 0).split()[1]) * _PAGE

    def high_water_mark(self) -> int:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

    def limit(self) -> int:
        return self.in_use() + available_memory()

    def close(self) -> None:
        os.close(self._statm)


def free_bytes(device: torch.device) -> int:
    """About how much more this process could allocate there."""
    if device.type != "cuda":
        return available_memory()
    return GpuGauge(device).limit() - torch.cuda.memory_allocated(device)


def capacity_bytes(device: torch.device) -> int:
    """All that this process may hold. On a CPU, where most is not tensors, what is free."""
    return GpuGauge(device).limit() if device.type == "cuda" else available_memory()


def open_gauge(device: torch.device) -> Gauge | None:
    # The statistics are empty until CUDA is first used, and under a pluggable allocator they raise.
    if device.type == "cuda":
        try:
            gauge = GpuGauge(device)
            gauge.in_use()
        except (KeyError, RuntimeError):
            return None
        return gauge
    return ProcessGauge() if device.type == "cpu" and os.path.exists(_STATM) else None
