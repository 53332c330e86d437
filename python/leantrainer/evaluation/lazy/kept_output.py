"""Collects a head's inputs in place of one output's logits."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from leantrainer.base.fingerprints import fingerprint
from leantrainer.config import LeanConfig
from leantrainer.evaluation.lazy.array import LazyArray
from leantrainer.evaluation.lazy.stored import HeadCopy, StoredLogits, packed_input
from leantrainer.evaluation.lazy.views import view_of
from leantrainer.evaluation.series import Series
from leantrainer.evaluation.storage import Storage
from leantrainer.head.lazy import LazyProjection


class _Identity:
    """Tells whether a later batch's logits came from the same weights, with no copy of them."""

    def __init__(self, form: LazyProjection) -> None:
        head = form.projection
        self._facts = (head.weight.shape, head.dtype, head.scale, head.softcap, form.dtype)
        self._sums = [fingerprint(item) for item in (head.weight, head.bias) if item is not None]

    def matches(self, other: "_Identity") -> bool:
        is_alike = (self._facts, len(self._sums)) == (other._facts, len(other._sums))
        return is_alike and all(map(torch.equal, self._sums, other._sums))


class KeptOutput:
    """The head's inputs and best classes for one output. Lazy once it has a `head`."""

    def __init__(self, storage: Storage, path: str, joins: bool, form: LazyProjection) -> None:
        self._identity = _Identity(form)
        self.head: HeadCopy | None = None
        self.hidden = Series(storage, f"the head's input for {path}", joins)
        self.best = Series(storage, path, joins)
        self._joins = joins

    def has_same_head(self, form: LazyProjection) -> bool:
        return self._identity.matches(_Identity(form))

    def turn_lazy(self, form: LazyProjection, config: LeanConfig, storage: Storage) -> None:
        folder = storage.accumulator.spill_dir
        self.head = HeadCopy(form.projection, form.dtype, config, folder, storage.report)
        storage.heads.append(self.head)
        storage.memory_bytes += self.head.nbytes

    def keep(self, form: LazyProjection, logits: Tensor, gather: Callable[[Any], Any]) -> None:
        hidden, best = gather((packed_input(form.for_kernels(form.shape[:-1])), logits.argmax(-1)))
        self.hidden.add(hidden)
        self.best.add(best)

    def add(self, _: Any) -> None:
        """The collector has only a placeholder to give."""

    def discard(self) -> None:
        self.hidden.discard()
        self.best.discard()

    def finish(self) -> Any:
        def lazy(hidden: np.ndarray, best: np.ndarray) -> LazyArray:
            assert self.head is not None
            return LazyArray(view_of(StoredLogits(self.head, hidden, best), best.shape))

        hidden, best = self.hidden.finish(), self.best.finish()
        return lazy(hidden, best) if self._joins else list(map(lazy, hidden, best))
