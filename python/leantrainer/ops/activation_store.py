"""Keeps tensors on the host for a while, and expects them back in the opposite order."""

import threading
import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from leantrainer.ops.pages import HostBuffer, HostSpace, TransferQueue
from leantrainer.ops.self_check import failed_self_check

_RING_BYTES = 16 * 2**20


def _queue_for(device: torch.device) -> TransferQueue | None:
    if device.type == "cpu" or failed_self_check(device, "paging", torch.float32):
        return None
    return TransferQueue(device, _RING_BYTES).open()


class ActivationStore:
    """Owns the rings that carry one step's activations, until `close`.

    Backward wants what forward saved last, so each fetch starts the tensor before it on its way.
    """

    def __init__(self, device: torch.device, space: HostSpace) -> None:
        self._space = space
        self._queue = _queue_for(device)
        self._latest: Callable[[], HostBuffer | None] = lambda: None
        self._lock = threading.Lock()  # DataParallel's threads share it

    def put(self, raw: Tensor) -> Callable[[], Tensor]:
        """Takes a row of bytes. Returns the function that gives it back, on the same device."""
        queue, device = self._queue, raw.device
        with self._lock:
            # They are written once, and private RAM is quicker to get.
            pages = self._space.allocate(len(raw), is_shared=False)
            if queue is None or device != queue.device:
                torch.from_numpy(pages.array()).copy_(raw)
                pages.evict()
                return lambda: torch.from_numpy(pages.array()).to(device)
            queue.send(pages, raw)
            earlier, self._latest = self._latest, weakref.ref(pages)

        def fetch() -> Tensor:
            back = queue.fetch(pages, torch.empty(pages.size, dtype=torch.uint8, device=device))
            if following := earlier():
                queue.prefetch(following)
            return back

        return fetch

    def close(self) -> None:
        """What is stored stays, and fetching it opens the rings again."""
        if self._queue:
            self._queue.close()
