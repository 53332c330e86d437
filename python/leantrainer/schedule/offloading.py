"""Moves the activations saved for backward off the device: to host memory, and then to disk.

Nothing runs twice for this, so it serves the user's code as well as a library's.
"""

import threading
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from leantrainer.base.streamed import Streamed
from leantrainer.compat import pytorch
from leantrainer.compat.rebinding import swapped
from leantrainer.compat.sharding import is_freed

_LEAST_BYTES = 2**16

Fetch = Callable[[], Tensor]


class Store(Protocol):
    def put(self, raw: Tensor) -> Fetch: ...

    def close(self) -> None: ...


def is_weight(tensor: Tensor) -> bool:
    is_one = isinstance(tensor, nn.Parameter | Streamed)
    return is_one or isinstance(pytorch.base_of(tensor), nn.Parameter)


def _span(tensor: Tensor) -> int:
    """The elements from its first to its last."""
    return 1 + sum(
        (size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    )


class Offloader:
    """Owns the store that holds tensors on the host, from the first of them until `close`."""

    def __init__(self, device: torch.device, open_store: Callable[[], Store]) -> None:
        self._device = device
        self._open = open_store
        self._store: Store | None = None
        self._lock = threading.Lock()  # DataParallel's threads share it
        self._opener: int | None = None  # the thread, whose rings may need room to be made

    def close(self) -> None:
        """What has been sent stays where it is, for as long as the graph needs it."""
        if self._store:
            self._store.close()
        self._store = None

    def takes(self, tensor: Tensor) -> bool:
        return (
            type(tensor) is Tensor
            and tensor.layout == torch.strided
            and tensor.device.type == self._device.type
            and not (tensor.is_nested or tensor.is_complex() or is_weight(tensor))
            and tensor.nbytes >= _LEAST_BYTES
            and self._opener != threading.get_ident()
            and not is_freed(tensor)
        )

    def send_away(self, tensor: Tensor) -> Fetch:
        """Copies it. The strides are kept, since some backward kernels rely on them."""
        if not self.takes(tensor):
            return tensor.detach().clone().detach
        shape, strides, dtype = tensor.shape, tensor.stride(), tensor.dtype
        raw = tensor.detach().as_strided((_span(tensor),), (1,)).view(torch.uint8)
        with self._lock, swapped(self, "_opener", threading.get_ident()):
            store = self._store = self._store or self._open()
        fetch = store.put(raw)
        return lambda: fetch().view(dtype).as_strided(shape, strides)

    def send_graph_away(self, roots: Iterable[Any], device: torch.device, wanted: float) -> int:
        """Offloads what these nodes and their ancestors saved, oldest first. Returns the bytes.

        Hooks that are set beforehand would slow every step, and torch.func refuses to run in them.
        """
        nodes = list(dict.fromkeys(filter(None, roots)))
        seen, sent = set(nodes), 0
        for node in nodes:
            earlier = {source for source, _ in node.next_functions if source} - seen
            seen |= earlier
            nodes += earlier
        for node in sorted(nodes, key=pytorch.sequence_number_of):
            for slot, tensor in pytorch.saved_without_hooks(node):
                if tensor.device == device and self.takes(tensor):
                    fetch = self.send_away(
                        tensor
                    )  # first, since a hook that fails loses the tensor
                    slot.register_hooks(lambda _, fetch=fetch: fetch, lambda fetch: fetch())
                    sent += tensor.nbytes
            if sent >= wanted:
                break
        return sent
