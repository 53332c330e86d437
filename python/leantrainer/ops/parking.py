"""Keeps tensors on the host for a while, and expects them back in the opposite order."""

import threading
import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from leantrainer.base.oom import Attempt
from leantrainer.ops.pages import Conveyor, HostSpace, Pages
from leantrainer.ops.self_check import distrust

_RING_BYTES = 16 * 2**20
_SMALL_RING_BYTES = 2**19


def _opened_conveyor(device: torch.device) -> Conveyor | None:
    if device.type == "cpu" or distrust(device, "paging", torch.float32):
        return None
    with Attempt(lambda: device):
        return Conveyor(device, _RING_BYTES).open()
    return Conveyor(device, _SMALL_RING_BYTES).open()


class Parking:
    """Owns the rings that carry one step's activations, until `close`.

    Backward wants what forward saved last, so each fetch starts the tensor before it on its way.
    """

    def __init__(self, device: torch.device, space: HostSpace) -> None:
        self._space = space
        self._conveyor = _opened_conveyor(device)
        self._latest: Callable[[], Pages | None] = lambda: None
        self._lock = threading.Lock()  # DataParallel's threads share it

    def park(self, raw: Tensor) -> Callable[[], Tensor]:
        """Takes a row of bytes. Returns the function that gives it back, on the same device."""
        conveyor, device = self._conveyor, raw.device
        with self._lock:
            # They are written once, and private RAM is quicker to get.
            pages = self._space.allocate(len(raw), is_shared=False)
            if conveyor is None or device != conveyor.device:
                torch.from_numpy(pages.array()).copy_(raw)
                pages.evict()
                return lambda: torch.from_numpy(pages.array()).to(device)
            conveyor.send(pages, raw)
            earlier, self._latest = self._latest, weakref.ref(pages)

        def fetch() -> Tensor:
            back = conveyor.fetch(pages, torch.empty(pages.size, dtype=torch.uint8, device=device))
            if following := earlier():
                conveyor.prefetch(following)
            return back

        return fetch

    def close(self) -> None:
        """What is parked stays, and fetching it opens the rings again."""
        if self._conveyor:
            self._conveyor.close()
