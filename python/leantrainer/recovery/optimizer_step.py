"""An optimizer step cannot be retried, so room for its state is found before it starts."""

import torch
from torch import nn
from torch.optim import Optimizer
from transformers import TrainingArguments

from leantrainer.base.oom import Failure, is_out_of_memory, release_memory
from leantrainer.config import LeanConfig
from leantrainer.paging.optimizers import adam_state_to_come, adam_temporaries
from leantrainer.paging.paging import Paging
from leantrainer.recovery.diagnosis import FailureContext, explain


def try_room_for_adam(optimizer: Optimizer) -> None:
    """Allocates what the first step will, and no more: more would end runs that stock finishes."""
    if state := [weight for weight in adam_state_to_come(optimizer) if weight.grad is not None]:
        temporaries = adam_temporaries(optimizer, lambda weight: weight.grad is not None)
        room = [torch.empty_like(weight) for weight in state + temporaries]
        room.clear()


class OptimizerWatch:
    """Knows how far a run's optimizer step has got, for the error if memory runs out."""

    def __init__(self, paging: Paging, config: LeanConfig) -> None:
        self._paging = paging
        self._config = config
        self.reset()

    def reset(self) -> None:
        self.is_stepping = self._may_have_changed_weights = self._has_stepped = False
        self._earlier_entries = 0

    def before_step(self, optimizer: Optimizer) -> None:
        self.is_stepping = True
        if self._config.recover and not (self._has_stepped or self._paging.pager):
            self._find_room(optimizer)
        self._paging.before_step()
        self._earlier_entries = len(getattr(optimizer, "state", ()))
        self._may_have_changed_weights = self._has_stepped = True

    def _find_room(self, optimizer: Optimizer) -> None:
        """State that fitted by the count may not fit among the allocator's fragments."""
        try:
            return try_room_for_adam(optimizer)
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
        if not self._paging.make_room():
            try_room_for_adam(optimizer)  # for its error, now that the first has let go of all

    def after_step(self) -> None:
        self.is_stepping = self._may_have_changed_weights = False
        self._paging.after_step()

    def explain(
        self, args: TrainingArguments, model: nn.Module, optimizer: Optimizer, failure: Failure
    ) -> Exception:
        """For a failure outside the training steps, which explain their own."""
        doing = "the optimizer's step" if self.is_stepping else "training"
        context = FailureContext(
            doing,
            training=True,
            is_half_updated=self._may_have_changed_weights,
            config=self._config,
        )
        error = explain(args, model, optimizer, failure, context)
        # State that a failed step began takes memory, and half an entry breaks the next step.
        state = getattr(optimizer, "state", {}) if self._may_have_changed_weights else {}
        for weight in list(state)[self._earlier_entries :]:
            del state[weight]
        release_memory(failure.device)
        return error
