"""Looks for the user's code in a step, which decides what may be done with that step."""

from typing import Any

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from leantrainer.base.known_code import is_known, user_code_in_step, user_parts
from leantrainer.base.snapshot import stateful_buffers
from leantrainer.techniques import independence
from leantrainer.techniques.bodies import Body
from leantrainer.techniques.coupling import fixed_rotary_length
from leantrainer.techniques.observing_hooks import are_forward_hooks


class Survey:
    """What was found at one moment. It is taken again when a hook is added or memory runs out."""

    def __init__(self, trainer: Any, bodies: list[Body], vouches: bool, training: bool) -> None:
        model = trainer.model
        self._hooks_registered = RemovableHandle.next_id
        step = "training_step" if training else "prediction_step"
        self.user_code = [*user_code_in_step(trainer, step), *user_parts(model)]
        known = [not self.user_code or body.is_known() for body in bodies]
        self.has_known_body = any(known)
        self.has_unknown_body = not (known and all(known))

        self.is_vouched_for = vouches and bool(self.user_code)
        self.why_whole = independence.why_not_split(trainer, self.is_vouched_for, training)
        if not (self.is_vouched_for or are_forward_hooks(model, self.user_code)):
            self.why_whole = self.why_whole or independence.CUSTOM_LOSS
        # The user's code sees pieces only as a last resort, unless the user has asked for that.
        self.splits_last = bool(self.user_code) and (self.has_known_body or not vouches)

        self.buffers = stateful_buffers(model)
        self.rotary_length = fixed_rotary_length(model)
        groups = getattr(trainer.optimizer, "param_groups", ())  # it may hold a loss's weights too
        weights = (*model.parameters(), *(w for group in groups for w in group["params"]))
        self.weights: list[Tensor] = list(dict.fromkeys(weights))
        callbacks = trainer.callback_handler.callbacks
        self.has_code_between_batches = not all(is_known(c.on_substep_end) for c in callbacks)

    @property
    def is_stale(self) -> bool:
        return self._hooks_registered != RemovableHandle.next_id
