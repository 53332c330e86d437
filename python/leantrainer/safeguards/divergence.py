"""Stops a run whose loss stays non-finite, which stock logs as 0.0 and saves."""

from collections.abc import Mapping
from typing import Any

import torch
from accelerate import Accelerator
from torch import nn
from transformers import TrainerControl, TrainingArguments

from leantrainer.compat.features import Feature
from leantrainer.compat.hugging_face import OPTIMIZERS
from leantrainer.compat.sharding import sharding_of
from leantrainer.report import Fallback, LeanReport
from leantrainer.safeguards.bf16 import lacks_bf16

# Each loss waits on the device, and several steps are read together.
STEPS_BETWEEN_READS = 10
# With finite weights a run can recover: GradScaler skips the step, and ignored labels add nothing.
PATIENCE = 20
_SHORTEST_HOPELESS_RUN = 3
_IGNORED = -100


def _non_finite_weights(model: nn.Module) -> list[str]:
    # The extremes show NaN and infinity without a temporary the size of the weight.
    finite = {
        name: torch.stack(weight.detach().aminmax()).isfinite().all()
        for name, weight in model.named_parameters()
        if weight.requires_grad and weight.is_floating_point() and weight.numel()
        if not (weight.is_meta or nn.parameter.is_lazy(weight))
    }
    if not finite:
        return []
    device = next(iter(finite.values())).device
    flags = torch.stack([flag.to(device) for flag in finite.values()]).tolist()
    return [name for name, is_finite in zip(finite, flags, strict=True) if not is_finite]


class DivergenceGuard:
    """Watches the losses and the weights of one call of `train`."""

    def __init__(
        self,
        model: nn.Module,
        args: TrainingArguments,
        accelerator: Accelerator,
        report: LeanReport,
    ) -> None:
        self._args, self._accelerator, self._report = args, accelerator, report
        self._is_on = report.allows(Feature.DIVERGENCE)
        if sharding := sharding_of(model, args):
            reason = f"{sharding} shards them, so only the loss is watched"
            report.add_fallback(Fallback("the check for NaN weights", reason, has_cure=False))
        self._model = nn.Module() if sharding else model
        self._broken_at_start = _non_finite_weights(self._model)  # some hold -inf on purpose
        self._unread: dict[int, list[torch.Tensor]] = {}
        self._last_labels: Any = None
        self._steps = self._bad_steps_in_a_row = self._first_bad_step = 0

    def note_batch(self, inputs: Any) -> None:
        self._last_labels = inputs.get("labels") if isinstance(inputs, Mapping) else None

    def note_loss(self, step: int, loss: torch.Tensor) -> None:
        if self._is_on:
            # Not the loss itself: a CUDA graph writes its next outputs over it.
            self._unread.setdefault(step, []).append(loss.detach().clone())

    def check(self, step: int, control: TrainerControl, in_search: bool) -> None:
        if self._is_on and (finding := self._divergence(step, control)):
            message = f"Training stopped at step {step}: {finding}"
            if not in_search:
                raise FloatingPointError(message)
            # A hyperparameter search expects some of its trials to diverge.
            self._report.add_note(message)
            control.should_training_stop = True
            control.should_save = control.should_evaluate = False

    def _read(self) -> None:
        if not self._unread:
            return
        steps = (torch.cat([loss.flatten() for loss in step]) for step in self._unread.values())
        finite = torch.stack([losses.isfinite().any() for losses in steps])
        # Summed over the processes, so that they all stop or none does.
        counts = self._accelerator.reduce(
            finite.float().to(self._accelerator.device), "sum"
        ).tolist()
        for step, count in zip(self._unread, counts, strict=True):
            self._steps += 1
            self._bad_steps_in_a_row = 0 if count else self._bad_steps_in_a_row + 1
            if self._bad_steps_in_a_row == 1:
                self._first_bad_step = step
        self._unread.clear()

    def _was_never_finite(self) -> bool:
        return self._bad_steps_in_a_row == self._steps > 0

    def _divergence(self, step: int, control: TrainerControl) -> str | None:
        is_last = control.should_training_stop
        uses_weights = control.should_save or control.should_evaluate or is_last
        if not uses_weights and step % STEPS_BETWEEN_READS:
            return None
        self._read()
        bad_steps = self._bad_steps_in_a_row
        broken = _non_finite_weights(self._model) if uses_weights or bad_steps else []
        broken = [name for name in broken if name not in self._broken_at_start]
        is_hopeless = is_last and self._was_never_finite() and bad_steps >= _SHORTEST_HOPELESS_RUN
        if not (broken or is_hopeless or bad_steps >= PATIENCE):
            return None
        facts = []
        if bad_steps:
            facts.append(f"the loss has not been finite since step {self._first_bad_step}")
        if broken:
            facts.append(f"{len(broken)} weights hold NaN or infinity, {broken[0]} among them")
        return f"{', and '.join(facts)}. Likely cause: {self._likely_cause(bool(broken))}."

    def _likely_cause(self, has_broken_weights: bool) -> str:
        labels = self._last_labels
        if isinstance(labels, torch.Tensor):
            if not labels.isfinite().all():
                return "the labels hold NaN or infinity"
            if not has_broken_weights and (labels == _IGNORED).all():
                return "every label is -100. Check the masking, and what truncation leaves"
        if self._broken_at_start:
            return f"{self._broken_at_start[0]} held NaN or infinity before training began"
        if self._accelerator.scaler is not None and not has_broken_weights:
            wider = "fp32" if lacks_bf16(self._args.device) else "bf16 or fp32"
            return (
                "activations overflow fp16, as they often do in models pretrained in bf16. Use "
                f"{wider}, and otherwise check the inputs and lower the learning rate"
            )
        if self._was_never_finite() or not (rate := self._learning_rate()):
            return "NaN or infinity in the inputs, or a division by zero or log(0) in the loss"
        clipping = "" if (self._args.max_grad_norm or 0) > 0 else " and set max_grad_norm"
        return (
            f"the learning rate, {rate:g}, is too high. Lower it{clipping}, "
            "and otherwise look for NaN in that step's batch or gradients"
        )

    def _learning_rate(self) -> float:
        """An optimizer that the user made ignores the one in the arguments."""
        rates = [
            float(group.get("initial_lr", group.get("lr")) or 0)
            for optimizer in getattr(self._accelerator, OPTIMIZERS, ())[-1:]
            for group in optimizer.param_groups
        ]
        return max(rates, default=self._args.learning_rate)
