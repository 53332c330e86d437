"""Whether a batch is known to fit, so that its step can run as stock's, with nothing measured."""

import math

import torch

from leantrainer.base.gauges import free_bytes

_MARGIN = 1.25  # which leaves a fifth of the room spare
_PLENTY = 8  # with this many times the need, not even an optimizer's new state makes it tight
_NEARLY = 0.7  # of a batch that was short of room


class Headroom:
    """Remembers, for one run, what the largest batch that was measured took."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._size = self._activations = self._fixed = 0.0
        self._short_size = math.inf
        self._free = 0
        self.is_measured = False

    def note_need(self, size: float, activations: float, fixed: int) -> None:
        if size >= self._size or activations > self._activations:
            self._size, self._activations, self._fixed = size, activations, fixed
        self.is_measured = True

    def note_shortage(self, size: float) -> None:
        self._short_size = min(self._short_size, size)

    def was_short(self, size: float) -> bool:
        return size >= _NEARLY * self._short_size

    def is_tight(self, size: float) -> bool:
        """A size of 0 is a batch that holds no tensors, and so says nothing."""
        if not self.is_measured or self.was_short(size):
            return True
        growth = size / self._size if size and self._size else math.sqrt(_PLENTY)
        need = self._fixed + self._activations * max(growth, growth**2)  # as attention can
        if _PLENTY * need > self._free:
            self._free = free_bytes(self._device)
        return _MARGIN * need > self._free
