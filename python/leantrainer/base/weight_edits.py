"""Hears of the user's code being about to edit a weight in a way that no version counts."""

import contextlib
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from leantrainer.base import data_watch
from leantrainer.compat.pytorch import has_alias


class WeightEdits:
    """Listens from its construction until `close`."""

    def __init__(self, weights: Iterable[Tensor]) -> None:
        plain = (w for w in weights if type(w) is nn.Parameter and w.layout == torch.strided)
        self.may_have_aliases = any(map(has_alias, plain))  # through which an edit is silent
        self.has_reached_data = False  # of any tensor, in this step
        self._listener: Callable[[Tensor], None] | None = None
        self._hook = register_optimizer_step_pre_hook(self._on_step)  # a fused one bumps no version
        data_watch.listen(self)

    def on_data(self, tensor: Tensor) -> None:
        self.has_reached_data |= self._listener is not None and tensor.is_leaf
        if isinstance(tensor, nn.Parameter):
            self.may_have_aliases = True
            if self._listener:
                self._listener(tensor)

    def _on_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        for group in optimizer.param_groups if self._listener else ():
            for weight in group["params"]:
                self.on_data(weight)

    @contextlib.contextmanager
    def telling(self, listener: Callable[[Tensor], None]) -> Iterator[None]:
        """Around one step."""
        self._listener, self.has_reached_data = listener, False
        try:
            yield
        finally:
            self._listener = None

    def close(self) -> None:
        data_watch.stop(self)
        self._hook.remove()
