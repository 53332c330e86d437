"""Makes our own code choose alike in a layer's forward pass and in its recomputation.

A hook or a patch may begin or end between the two, which must still save the same tensors.
"""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")
_current: ContextVar[dict[Hashable, Any] | None] = ContextVar("decisions", default=None)


class Decisions:
    """Those of one call of a layer."""

    def __init__(self) -> None:
        self._made: dict[Hashable, Any] = {}

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        token = _current.set(self._made)
        try:
            yield
        finally:
            _current.reset(token)


def decide(subject: Hashable, choose: Callable[[], T]) -> T:
    made = _current.get()
    if made is None:
        return choose()
    if subject not in made:
        made[subject] = choose()
    return made[subject]
