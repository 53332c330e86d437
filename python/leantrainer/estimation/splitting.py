"""Where a model's batch may be split, as far as the model alone shows."""

from typing import NamedTuple

from torch import nn

from leantrainer.base.known_code import user_parts
from leantrainer.config import LeanConfig
from leantrainer.schedule.coupling import why_rows_are_coupled
from leantrainer.schedule.independence import CUSTOM_LOSS, why_model_is_not_split
from leantrainer.schedule.layers import find_layers
from leantrainer.schedule.plan import EVERY_LAYER, Schedule


class Splitting(NamedTuple):
    recovers: bool = False
    at_loss: bool = False
    in_layers: bool = False
    why_whole: str | None = None

    @classmethod
    def of(cls, model: nn.Module, lean: LeanConfig | None) -> "Splitting":
        if lean is None or not lean.recover:
            return cls()
        why_whole = why_model_is_not_split(model, training=True)
        # A hook is left out of the count, so it is no reason for another schedule either.
        if any(isinstance(part, nn.Module) for part in user_parts(model)):
            why_whole = why_whole or CUSTOM_LOSS
        if why_whole is None or (why_whole == CUSTOM_LOSS and lean.split_custom_loss):
            return cls(True, at_loss=True, in_layers=True)
        layers = [layer.module for layer in find_layers([model]) if layer.is_known()]
        reasons = [why_rows_are_coupled(layer, training=True) for layer in layers]
        if not all(reasons):
            return cls(True, in_layers=True)
        return cls(True, why_whole=reasons[0] if reasons else why_whole)

    def leanest(self, rows: int) -> Schedule:
        """Of those that need no copies, which are all that advice counts on."""
        if not self.recovers:
            return Schedule(rows)
        if self.at_loss:
            return Schedule(1, 0, EVERY_LAYER)
        return Schedule(rows, int(self.in_layers and rows > 1), EVERY_LAYER)
