"""The calls that stock would have made for lazy logits, kept in case they are needed after all."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from leantrainer.base.snapshot import apart_from_saved_hooks
from leantrainer.head.formula import Description


@dataclass(eq=False)
class Replay:
    compute: Callable[..., Any]  # from the parents' values
    parents: tuple["Replay", ...]
    form: Description | None  # None for a tuple of pieces
    keeps_gradient: bool

    def follow(self, values: dict["Replay", Any], is_elsewhere: bool) -> Any:
        """`is_elsewhere` says that a checkpoint has begun or ended since the head ran."""
        if self not in values:
            inputs = [parent.follow(values, is_elsewhere) for parent in self.parents]
            is_inference = torch.is_inference_mode_enabled() and not self.keeps_gradient
            with (
                torch.inference_mode(is_inference),
                torch.set_grad_enabled(self.keeps_gradient),
                apart_from_saved_hooks() if is_elsewhere else contextlib.nullcontext(),
            ):
                values[self] = self.compute(*inputs)
        return values[self]
