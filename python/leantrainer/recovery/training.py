"""Runs a training step, and runs it again more leanly if memory runs out."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from leantrainer.base.gauges import free_bytes
from leantrainer.base.oom import Attempt
from leantrainer.config import LeanConfig
from leantrainer.fusion.heads import find_heads
from leantrainer.fusion.padded import PaddingNeededError
from leantrainer.optim.paging import Paging
from leantrainer.planning.planner import Planner
from leantrainer.recovery.body_retry import NeedsWholeError
from leantrainer.recovery.headroom import ROOMY
from leantrainer.recovery.runner import Job, Runner
from leantrainer.recovery.undoing import PureStart
from leantrainer.recovery.window import Window
from leantrainer.report import LeanReport
from leantrainer.techniques.checkpointing import checkpointed
from leantrainer.techniques.piece_losses import NotAdditiveError, PieceLosses
from leantrainer.techniques.single_gradients import SingleGradients

Step = Callable[..., Tensor]  # a batch and its count of items, if any -> its loss, after backward

_COPIES_OF_LOGITS = 3  # in stock's cross-entropy, at its peak
# torch.func refuses to run under hooks on saved tensors.
_TRANSFORMS = {"func", "vmap", "vjp", "jacrev", "hessian", "grad_and_value", "functional_call"}


class WrongDenominatorError(Exception):
    """The pieces must run again, now that what their losses are divided by has been counted."""


class TrainingRunner(Runner):
    """Lives for one call of `train`."""

    def __init__(
        self, trainer: Any, config: LeanConfig, report: LeanReport, paging: Paging
    ) -> None:
        super().__init__(trainer, config, report, Planner(has_backward=True))
        self.paging = paging
        self._window = Window()
        heads = (head.module.weight for head in find_heads(trainer.model))
        self._head = max(heads, key=len, default=None)
        self._single_gradients = SingleGradients(trainer.model, config)
        self._roomy_size = 0.0
        self._has_offloaded = False

    def step(self, step: Step, batch: Any, count: tuple[Any, ...]) -> Tensor:
        job = self._begin(Job(step, batch, count))
        while True:
            was_whole = job.is_whole
            try:
                with Attempt(lambda: self.device, self.recovers) as attempt:
                    with self._applied(job):
                        loss = (
                            job.step(job.batch, *job.count) if was_whole else self._in_pieces(job)
                        )
                    self.check_pieces(job)
                    self.after_success(job)
                    if (following := self._window.after(job)) is None:
                        return loss
                    job = following
                    continue
            except WrongDenominatorError:
                pass
            except (PaddingNeededError, NeedsWholeError) as error:
                self.seam.avoid(error)
                start = self._window.rewind(job, not was_whole) if self.retries else "no retry"
                if isinstance(start, str):
                    raise
                job = start
                continue
            except NotAdditiveError:
                self.after_odd_loss(job)
            if failure := attempt.finish():
                self.after_failure(job, failure)
            first = self._window.rewind(job, not (was_whole and job.is_whole))
            if isinstance(first, str):
                raise self.out_of_memory(job, why_once=first)
            job = first

    def _begin(self, job: Job) -> Job:
        window, survey = self._window, self.survey(anew=self._planner.has_failed)
        has_user_code = bool(survey.user_code)
        may_replay = not (survey.has_code_between_batches or (has_user_code and survey.why_whole))
        most_batches = self.trainer.args.gradient_accumulation_steps
        is_first = window.advance(survey.weights, may_replay and self.retries, most_batches)
        self.begin(job, survey, window.is_replayable)
        stands_alone = self.retries and not is_first and (has_user_code or not window.is_replayable)
        if self.retries and has_user_code:
            job.start = self.witness.start(survey.user_code, survey.weights, job.batch)
        elif self.retries and (is_first or stands_alone):
            job.start = PureStart(self.device, survey.buffers)
        window.add(job, stands_alone)
        return job

    def _head_bytes(self, tokens: int) -> int:
        """What the loss is likely to take, going by how it has used the logits so far."""
        if self._head is None:
            return 0
        report, logits = self.report, tokens * len(self._head) * 4
        is_unseen = not (report.fused or report.fallbacks)
        if is_unseen or any(fallback.operation for fallback in report.fallbacks):
            return _COPIES_OF_LOGITS * logits
        own = min(logits, self.config.scratch_bytes) if report.fused else logits
        return own + self._head.numel() * 4 * self._head.requires_grad

    def _applied(self, job: Job) -> contextlib.ExitStack:
        survey = self.found
        with contextlib.ExitStack() as stack:
            if job.plan.offloads:
                stack.enter_context(self.offloader.always())
            elif survey.user_code and survey.has_unknown_body and self.recovers:
                stack.enter_context(self._offloading_when_short(job))
            if job.plan.checkpoints:
                stack.enter_context(checkpointed(self.trainer.model))
            if self._window.earlier:
                stack.enter_context(self._window.earlier.watching(self.trainer.accelerator))
            elif not (survey.user_code or self.is_compiled):
                # Not beside earlier gradients, which rely on each weight's arriving whole.
                if self.paging:
                    stack.enter_context(self.paging.untying())
                if self.trainer.accelerator.num_processes == 1 and not self.is_sharded:
                    stack.enter_context(self._single_gradients.summing())
            stack.callback(self.offloader.close)
            avoids_retry = survey.user_code or not self.retries
            self.enter_seam(stack, job, head_bytes=self._head_bytes if avoids_retry else None)
            return stack.pop_all()

    @contextlib.contextmanager
    def _offloading_when_short(self, job: Job) -> Iterator[None]:
        """For the user's own layers, which cannot be run again."""
        size, offloader = job.rows * job.row_size, self.offloader
        cannot = self.is_sharded or self.is_compiled or _TRANSFORMS & self.witness.names
        if cannot or size <= self._roomy_size:
            yield
            return
        trained = [weight.nbytes for weight in self.found.weights if weight.requires_grad]
        with offloader.when_short(max(trained, default=0)):
            yield
        if not offloader.was_short:
            if free_bytes(self.device) > ROOMY * (offloader.saved_bytes + sum(trained)):
                self._roomy_size = size
        elif not self._has_offloaded:
            self._has_offloaded = True
            self.add_recovery(job, job.plan._replace(offloads=True).describe(job.rows))

    def _in_pieces(self, job: Job) -> Tensor:
        weighing = PieceLosses(job.batch, self.weighs_by_rows, job.denominators)
        losses = []
        for piece in self.pieces_of(job):
            weighing.begin(piece, job.count[0] if job.count else None)
            with weighing:
                loss = job.step(piece, *job.count)
            losses.append(loss * weighing.piece_weight)
        if not weighing.came_true():
            if job.denominators is not None:
                raise NotAdditiveError  # they change from one run to the next
            job.denominators = weighing.counted
            raise WrongDenominatorError
        return torch.stack(losses).sum(0)
