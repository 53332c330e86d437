"""What the scheduler must know of a `generate` that is running."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from contextvars import ContextVar

from torch import Tensor

from leantrainer.schedule.layers import Layer, Stack
from leantrainer.schedule.plan import SizeLimit

_current: ContextVar["Decoding | None"] = ContextVar("decoding", default=None)


class Decoding:
    """One run of `generate`. `can_shrink` says whether it could start again with fewer rows."""

    def __init__(self, can_shrink: Callable[[], bool]) -> None:
        self._can_shrink = can_shrink
        self._limits: dict[Stack, SizeLimit] = {}

    @property
    def was_scheduled(self) -> bool:
        return bool(self._limits)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def forget_shortages(self) -> None:
        """The cache filled the memory, which says nothing of how many rows a layer can take."""
        for stack, limit in self._limits.items():
            stack.limits[False] = limit

    def leaves_alone(self, layer: Layer, hidden: Tensor) -> bool:
        limit = layer.stack.limits[False]
        if layer.stack not in self._limits:
            self._limits[layer.stack] = copy.copy(limit)
        is_one_token = hidden.dim() == 3 and hidden.shape[1] == 1
        return is_one_token and (not limit.is_set or self._can_shrink())


def is_plain_decoding(layer: Layer, hidden: Tensor) -> bool:
    """A pass over one new token is bound by Python's time, and gains little from being cut."""
    decoding = _current.get()
    return decoding is not None and decoding.leaves_alone(layer, hidden)
