"""Runs a prediction step, in pieces if memory runs out, and gives what the whole batch would."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from leantrainer.base.nested import PADDING, leaves, map_leaves
from leantrainer.base.oom import Attempt
from leantrainer.compat.hugging_face import COUNT_ITEMS
from leantrainer.fusion.joining import join_rows
from leantrainer.recovery.runner import Job, Runner
from leantrainer.techniques.piece_losses import NotAdditiveError, PieceLosses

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
        job, survey = Job(step, batch), self.survey(anew=self._planner.has_failed)
        self.begin(job, survey)
        if survey.user_code and self.retries and (job.may_split or self.is_compiled):
            job.start = self.witness.start(survey.user_code, survey.weights, batch)
        while True:
            self._is_joining = False
            try:
                with Attempt(lambda: self.device, self.recovers) as attempt:
                    with contextlib.ExitStack() as stack:
                        self.enter_seam(stack, job, keeps_outputs=not loss_only)
                        outputs = self._run(job, step)
                    self.check_pieces(job)
                    self.after_success(job)
                    return outputs
            except NotAdditiveError:
                self.after_odd_loss(job)
            if failure := attempt.finish():
                self.after_failure(job, failure)
            why_once = job.start.obstacle() if job.start else None
            if failure and self._is_joining:
                why_once = "its outputs do not fit, in however many pieces they are made"
            if why_once:
                raise self.out_of_memory(job, why_once)
            if job.start:
                job.start.restore()

    def _run(self, job: Job, step: Step) -> Outputs:
        if job.plan.rows == job.rows:
            return step(job.batch)
        # Stock counts the items of the batch it is given, which here would be a piece.
        count = getattr(self.trainer, COUNT_ITEMS)([job.batch], self.device)
        vars(self.trainer)[COUNT_ITEMS] = lambda *_: count
        try:
            weighing = PieceLosses(job.batch, self.weighs_by_rows)
            outputs = self._run_pieces(job, step, weighing, count)
            if not weighing.came_true():
                self._is_joining = False
                if job.start and job.start.obstacle() is None:
                    job.start.restore()
                outputs = self._run_pieces(
                    job, step, PieceLosses(job.batch, self.weighs_by_rows, weighing.counted), count
                )
        finally:
            del vars(self.trainer)[COUNT_ITEMS]
        return outputs

    def _run_pieces(self, job: Job, step: Step, weighing: PieceLosses, count: Any) -> Outputs:
        total, results = None, []
        for piece in self.pieces_of(job):
            weighing.begin(piece, count)
            with weighing:
                loss, *result = step(piece)
            if self.seam.regrouping:  # or all the pieces would need their padding at once
                self.seam.regrouping.fill_what_is_kept()
            if loss is not None:
                weighing.check_value(loss)
                total = loss * weighing.piece_weight + (0 if total is None else total)
            # A CUDA graph writes the next piece's outputs over these.
            results.append(map_leaves(_copied, result) if self.is_compiled else result)
        self._is_joining = True
        by_path = [dict(leaves(result)) for result in results]
        predictions, labels = map_leaves(
            lambda path, _: _join([part[path] for part in by_path]), results[0]
        )
        return total, predictions, labels
