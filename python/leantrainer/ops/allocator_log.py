"""Hides the line that torch logs for each failed GPU allocation, while we recover from those."""

import contextlib
from collections.abc import Iterator

import torch

from leantrainer import _C


@contextlib.contextmanager
def without_allocator_warnings(device: torch.device, recovers: bool) -> Iterator[None]:
    """A failure that is not cured still raises an error, which has the same facts."""
    with contextlib.ExitStack() as stack:
        if recovers and device.type == "cuda":
            _C.allocator_log_hide()
            stack.callback(_C.allocator_log_show)
        yield
