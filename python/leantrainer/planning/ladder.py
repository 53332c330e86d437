"""The plans that recovery would try for a model, as far as the model alone shows."""

from typing import NamedTuple

from torch import nn

from leantrainer.base.known_code import user_parts
from leantrainer.config import LeanConfig
from leantrainer.planning.planner import Planner
from leantrainer.techniques.bodies import Body, find_bodies
from leantrainer.techniques.coupling import why_rows_are_coupled
from leantrainer.techniques.independence import CUSTOM_LOSS, why_model_is_not_split
from leantrainer.techniques.plan import Plan

IN_BODIES = " inside the model"  # how a report tells those pieces from a split at the loss


class Ladder(NamedTuple):
    has_steps: bool = False
    is_in_bodies: bool = False
    why_whole: str | None = None

    @classmethod
    def of(cls, model: nn.Module, lean: LeanConfig | None, length: int) -> "Ladder":
        if lean is None or not lean.recover:
            return cls()
        why_whole = why_model_is_not_split(model, training=True)
        # A hook is left out of the count, so it is no reason for another plan either.
        has_user_modules = any(isinstance(part, nn.Module) for part in user_parts(model))
        if why_whole is None and not has_user_modules:
            return cls(has_steps=True)
        if bodies := [body for body in find_bodies(model) if Body(body).is_known()]:
            reasons = [why_rows_are_coupled(body, length) for body in bodies]
            return cls(True, True, reasons[0] if all(reasons) else None)
        if lean.split_custom_loss and why_whole in (None, CUSTOM_LOSS):
            return cls(has_steps=True)
        return cls(not has_user_modules, why_whole=why_whole or CUSTOM_LOSS)

    def plans(self, rows: int, has_heavy_gradients: bool = False) -> list[Plan]:
        """From the fastest to the leanest. Offloading is left out, since it is not counted."""
        if not self.has_steps:
            return [Plan(rows)]
        splits_last = self.is_in_bodies and has_heavy_gradients
        plans = Planner(has_backward=True).plans(rows, self.why_whole is None, splits_last)
        return [plan for plan in plans if not plan.offloads]

    def describe(self, plan: Plan, rows: int) -> str:
        return plan.describe(rows) + IN_BODIES * (self.is_in_bodies and plan.rows < rows)
