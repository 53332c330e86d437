"""Holds a run within `memory_limit`, so that the allocator refuses whatever would pass it."""

import contextlib
import resource
from collections.abc import Iterator

import torch

from leantrainer.base.gauges import allowed_bytes
from leantrainer.base.oom import memory_held
from leantrainer.base.sizes import format_size


@contextlib.contextmanager
def _limited_gpu(device: torch.device, limit: int) -> Iterator[None]:
    total = torch.cuda.mem_get_info(device)[1]
    before = allowed_bytes(device, total)
    if torch.cuda.memory_reserved(device) > limit:
        torch.cuda.empty_cache()  # the allocator checks its limit only when it needs more
    torch.cuda.set_per_process_memory_fraction(min(limit, before) / total, device)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(before / total, device)


@contextlib.contextmanager
def _limited_process(_: torch.device, limit: int) -> Iterator[None]:
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    lowest = limit if soft == resource.RLIM_INFINITY else min(limit, soft)
    resource.setrlimit(resource.RLIMIT_DATA, (lowest, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))


def limited(device: torch.device, gpus: int, limit: int | None) -> contextlib.ExitStack:
    """Applies the limit to each device that the trainer uses. A lower one that is set stays."""
    if limit is None:
        return contextlib.ExitStack()
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"memory_limit works on a CPU or a CUDA GPU, not on '{device}'")
    devices = [torch.device("cuda", index) for index in range(gpus)] if gpus > 1 else [device]
    with contextlib.ExitStack() as stack:
        for each in devices:
            if (held := memory_held(each)) >= limit:
                raise ValueError(
                    f"memory_limit is {format_size(limit)}, but this process already holds "
                    f"{format_size(held)} on {each}, the model's weights included"
                )
            stack.enter_context(
                (_limited_gpu if each.type == "cuda" else _limited_process)(each, limit)
            )
        return stack.pop_all()
