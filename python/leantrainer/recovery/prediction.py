"""Runs a prediction step, split if memory runs out, and gives what the whole batch would."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from leantrainer.base.nested import PADDING, leaves, map_leaves
from leantrainer.base.oom import Attempt
from leantrainer.compat.hugging_face import COUNT_ITEMS
from leantrainer.compat.rebinding import swapped
from leantrainer.head.joining import join_rows
from leantrainer.recovery.micro_batch_losses import MicroBatchLosses, NotAdditiveError
from leantrainer.recovery.runner import Runner
from leantrainer.recovery.window import Job
from leantrainer.schedule.scheduler import Policy

Outputs = tuple[Any, Any, Any]  # loss, predictions, labels
Step = Callable[[Any], Outputs]


def _join(parts: list[Any]) -> Any:
    first = parts[0]
    if not isinstance(first, Tensor):
        return first
    if first.dim() == 0:
        raise NotAdditiveError  # a figure of the whole batch
    if (joined := join_rows(parts)) is not None:
        return joined
    if len({part.shape[1:] for part in parts}) > 1:  # generated sequences
        width = max(part.shape[1] for part in parts)
        parts = [
            F.pad(part, [0, 0] * (part.dim() - 2) + [0, width - part.shape[1]], value=PADDING)
            for part in parts
        ]
    return torch.cat(parts)


def _copied(_: str, leaf: Any) -> Any:
    return leaf.clone() if type(leaf) is Tensor else leaf


class PredictionRunner(Runner):
    """Lives for one evaluation."""

    _is_joining = False

    def step(self, step: Step, batch: Any, loss_only: bool) -> Outputs:
        job, survey = Job(step, batch), self.survey()
        self.found = survey
        job.can_run_again = self.is_repeatable
        self.choose_rows(job)
        while True:
            self._is_joining = False
            is_split_first = job.may_split and not survey.user_code
            # A compiled model's layers are left alone until they have been seen not to fit.
            is_left = is_split_first or (self.is_compiled and job.can_run_again and not job.tried)
            try:
                with Attempt(lambda: self.device, self.recovers) as attempt:
                    with contextlib.ExitStack() as stack:
                        layers = [] if is_left else survey.layers
                        self.scheduled(stack, job, layers, Policy(job.least), not loss_only)
                        outputs = self._run(job, step)
                    self.after_success(job)
                    return outputs
            except NotAdditiveError:
                self.after_odd_loss(job)
            if failure := attempt.finish():
                self.after_failure(job, failure)
                if self._is_joining:
                    raise self.out_of_memory(
                        job, "its outputs do not fit, in however many micro-batches they are made"
                    )
                if not self.halve(job) and (job.may_split or not is_left):
                    raise self.out_of_memory(job)

    def _run(self, job: Job, step: Step) -> Outputs:
        if job.is_whole:
            return step(job.batch)
        # Stock counts the items of the batch it is given, which here would be a micro-batch.
        count = getattr(self.trainer, COUNT_ITEMS)([job.batch], self.device)
        with swapped(self.trainer, COUNT_ITEMS, lambda *_: count):
            weighing = MicroBatchLosses(job.batch, self.weighs_by_rows)
            outputs = self._run_micro_batches(job, step, weighing, count)
            if not weighing.matches():
                self._is_joining = False
                weighing = MicroBatchLosses(job.batch, self.weighs_by_rows, weighing.counted)
                outputs = self._run_micro_batches(job, step, weighing, count)
        return outputs

    def _run_micro_batches(
        self, job: Job, step: Step, weighing: MicroBatchLosses, count: Any
    ) -> Outputs:
        total, results = None, []
        for part in self.micro_batches_of(job):
            weighing.begin(part, count)
            with weighing:
                loss, *result = step(part)
            if self.packing:  # or all the micro-batches would need their padding at once
                self.packing.gaps.fill_what_is_kept()
            if loss is not None:
                weighing.check_value(loss)
                total = loss * weighing.share + (0 if total is None else total)
            # A CUDA graph writes the next micro-batch's outputs over these.
            results.append(map_leaves(_copied, result) if self.is_compiled else result)
        self._is_joining = True
        by_path = [dict(leaves(result)) for result in results]
        predictions, labels = map_leaves(
            lambda path, _: _join([part[path] for part in by_path]), results[0]
        )
        return total, predictions, labels
