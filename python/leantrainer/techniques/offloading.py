"""Moves the activations saved for backward off the device: to host memory, and then to disk.

Nothing runs twice for this, so it serves the user's code as well as a library's.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from leantrainer.base.gauges import free_bytes
from leantrainer.compat.pytorch import base_of, version_of
from leantrainer.ops.activation_store import ActivationStore

_LEAST_BYTES = 2**16
_TEMPORARIES = 6  # how many tensors as large as the largest an operation and its backward may need


def _stays(tensor: Tensor, device: torch.device) -> bool:
    return (
        type(tensor) is not Tensor
        or isinstance(base_of(tensor), nn.Parameter)
        or tensor.layout != torch.strided
        or tensor.device.type != device.type
        or tensor.is_nested
        or tensor.is_complex()
        or tensor.nbytes < _LEAST_BYTES
    )


class _Saved:
    """A tensor that is still on the device. Hooks turn off autograd's own check of its version."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor: Tensor | None = tensor.detach()
        self.version = version_of(tensor)
        self.fetch: Callable[[], Tensor] | None = None

    @property
    def is_intact(self) -> bool:
        return self.tensor is not None and version_of(self.tensor) == self.version

    def unpack(self) -> Tensor:
        if self.fetch is not None:
            return self.fetch()
        if not self.is_intact:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                "inplace operation"
            )
        return self.tensor  # type: ignore[return-value]


class Offloader:
    """Owns the store that holds tensors on the host, from the first of them until `close`."""

    def __init__(
        self, device: torch.device, open_activation_store: Callable[[], ActivationStore]
    ) -> None:
        self._device = device
        self._open = open_activation_store
        self._store: ActivationStore | None = None
        self._lock = threading.Lock()
        self.saved_bytes = 0  # in the latest block of `when_short`
        self.was_short = False

    def close(self) -> None:
        """What has been sent stays where it is, for as long as the graph needs it."""
        if self._store:
            self._store.close()
        self._store = None

    def send_away(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Returns the function that brings it back."""
        if _stays(tensor, self._device):
            return _Saved(tensor).unpack
        # The strides are kept, since some backward kernels rely on them.
        shape, strides, dtype = tensor.shape, tensor.stride(), tensor.dtype
        span = 1 + sum((length - 1) * step for length, step in zip(shape, strides, strict=True))
        raw = tensor.detach().as_strided((span,), (1,)).view(torch.uint8)
        with self._lock:  # DataParallel's threads share it
            store = self._store = self._store or self._open()
        fetch = store.put(raw)
        return lambda: fetch().view(dtype).as_strided(shape, strides)

    def always(self) -> contextlib.AbstractContextManager[None]:
        return torch.autograd.graph.saved_tensors_hooks(self.send_away, lambda fetch: fetch())

    @contextlib.contextmanager
    def when_short(self, reserve: int) -> Iterator[None]:
        """Everything goes once less is free than `reserve` and the next operation may need."""
        kept: weakref.WeakSet[_Saved] = weakref.WeakSet()
        self.saved_bytes, self.was_short = 0, False
        largest = free = 0

        def pack(tensor: Tensor) -> _Saved:
            nonlocal largest, free
            saved = _Saved(tensor)
            if _stays(tensor, self._device):
                return saved
            kept.add(saved)
            self.saved_bytes += tensor.nbytes
            largest = max(largest, tensor.nbytes)
            free -= _TEMPORARIES * tensor.nbytes  # the gauge is read again only when it may matter
            if not self.was_short and free < (margin := reserve + _TEMPORARIES * largest):
                free = free_bytes(self._device)
                self.was_short = free < margin
            for item in list(kept) if self.was_short else ():
                if item.is_intact and item.tensor is not None:
                    item.fetch, item.tensor = self.send_away(item.tensor), None
                kept.discard(item)
            return saved

        with torch.autograd.graph.saved_tensors_hooks(pack, _Saved.unpack):
            yield
