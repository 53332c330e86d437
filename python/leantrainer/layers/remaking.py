"""Lets a projection save what its input was made from, which is kept anyway, in place of the input.

Those tensors go through `save_for_backward` like any others, so whatever hooks are set can drop or
offload them, and autograd checks their versions.
"""

import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from leantrainer.compat.pytorch import saved_tensor_hooks, version_of

_MOST_OFFERS = 4  # the norms of queries and keys come between the readers of a layer's first norm


class Recipe:
    """Makes a result again, once for all the projections that read it."""

    def __init__(self, function: Callable[..., Tensor]) -> None:
        self._function = function
        self.readers = 0
        self._reads = 0
        self._made: Tensor | None = None

    def make(self, sources: Sequence[Tensor | None], dtype: torch.dtype) -> Tensor:
        made = self._made
        if made is None or made.dtype != dtype or torch.is_grad_enabled():
            made = self._function(*sources).to(dtype)
        self._reads += 1
        self._made = made.detach() if self._reads % self.readers else None
        return made


def _current_hook() -> Any:
    hooks = saved_tensor_hooks()
    return hooks and hooks[0]


class Offer:
    """A recent result, with its recipe. It holds no tensor once that result is gone."""

    def __init__(self, result: Tensor, recipe: Recipe, sources: tuple[Tensor | None, ...]) -> None:
        self.recipe = recipe
        held: dict[Any, Any] = {"sources": sources, "hook": _current_hook()}
        self._held = held
        self._result = weakref.ref(result, lambda _: held.clear())
        self._versions = self._versions_with(result)

    @property
    def sources(self) -> tuple[Tensor | None, ...]:
        return self._held["sources"]

    def _versions_with(self, result: Tensor) -> list[int]:
        return [version_of(x) for x in (result, *self.sources) if x is not None]

    def is_for(self, tensor: Tensor) -> bool:
        """A layer that is recomputed has hooks of its own, and will not have its input's recipe."""
        return (
            self._result() is tensor
            and self._held["hook"] is _current_hook()
            and self._versions == self._versions_with(tensor)
        )

    def cast(self, result: Tensor, dtype: torch.dtype) -> Tensor:
        """Autocast would make a copy for each reader."""
        if result.dtype != dtype and dtype not in self._held:
            self._held[dtype] = result.detach().to(dtype)
        return self._held.get(dtype, result)


class _Offers(threading.local):
    def __init__(self) -> None:
        self.latest: deque[Offer] = deque(maxlen=_MOST_OFFERS)


_offers = _Offers()


def offer(result: Tensor, function: Callable[..., Tensor], *sources: Tensor | None) -> Tensor:
    """Says that `result` is `function(*sources)`, and returns it."""
    if result.requires_grad:  # or nothing else keeps the sources
        _offers.latest.appendleft(Offer(result, Recipe(function), sources))
    return result


def offer_for(tensor: Tensor) -> Offer | None:
    return next((item for item in _offers.latest if item.is_for(tensor)), None)


def forget_offers() -> None:
    _offers.latest.clear()
