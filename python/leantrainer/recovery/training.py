"""Runs a training step as leanly as it must, and again if it may and memory runs out even so."""

import contextlib
import functools
import math
import operator
from collections.abc import Callable
from types import NoneType
from typing import Any

import torch
from torch import Tensor
from transformers import Trainer

from leantrainer.base.gauges import free_bytes
from leantrainer.base.oom import Attempt, release_failed_backward
from leantrainer.base.snapshot import Buffers, RandomState
from leantrainer.compat.sharding import local_bytes
from leantrainer.config import LeanConfig
from leantrainer.generation.diagnosis import GenerationMemoryError
from leantrainer.head.heads import find_heads
from leantrainer.head.padded import PaddingNeededError
from leantrainer.head.single_gradients import SingleGradients
from leantrainer.paging.optimizers import adam_state_to_come
from leantrainer.paging.paging import Paging
from leantrainer.recovery.headroom import Headroom
from leantrainer.recovery.micro_batch_losses import MicroBatchLosses, NotAdditiveError
from leantrainer.recovery.runner import Runner
from leantrainer.recovery.window import AccumulationWindow, Job
from leantrainer.report import LeanReport
from leantrainer.schedule.plan import EVERY_LAYER, Schedule, SizeLimit
from leantrainer.schedule.scheduler import Policy, SmallerBatchError
from leantrainer.streaming.streaming import Streaming

Step = Callable[..., Tensor]  # a batch and its count of items, if any -> its loss, after backward

_GRADIENT = operator.attrgetter("grad")  # with `map`, no Python runs for each weight
_WHOLE_BYTES = operator.attrgetter("nbytes")
_COPIES_OF_LOGITS = 3  # in stock's cross-entropy, at its peak


class WrongDenominatorError(Exception):
    """The micro-batches must run again, now that their losses' denominator has been counted."""


def _free_more(streaming: Streaming, paging: Paging, can_run_again: bool) -> bool:
    """In the middle of a step, when its activations have given all that they can."""
    return streaming.release_some() or (not can_run_again and paging.make_room())


class TrainingRunner(Runner):
    """Lives for one call of `train`."""

    def __init__(
        self,
        trainer: Trainer,
        config: LeanConfig,
        report: LeanReport,
        paging: Paging,
        streaming: Streaming,
    ) -> None:
        super().__init__(trainer, config, report, SizeLimit(), training=True)
        self._paging, self._streaming, self._window = paging, streaming, AccumulationWindow()
        # Not the weight itself, which would stay whole beside its shard.
        heads = find_heads(trainer.model)
        self._classes = max((head.module.out_features for head in heads), default=0)
        self._has_unreduced = False  # gradients, which FSDP2 keeps whole between batches
        self._single_gradients = SingleGradients(trainer.model, config)
        self._headroom = Headroom(self.device)
        self._last_resort = math.inf, Schedule(0)  # from what size a batch needs it
        self._free_at_start = 0

    def step(self, step: Step, batch: Any, count: tuple[Any, ...]) -> Tensor:
        job = self._begin(Job(step, batch, count))
        while True:
            try:
                with Attempt(lambda: self.device, self.recovers) as attempt:
                    with self._applied(job):
                        loss = (
                            job.step(job.batch, *job.count)
                            if job.is_whole
                            else self._in_micro_batches(job)
                        )
                    self._note_need(job)
                    is_reduced = self.trainer.accelerator.sync_gradients
                    self._has_unreduced = self.sharding == "FSDP" and not is_reduced
                    self.after_success(job)
                    if (following := self._window.after(job)) is None:
                        return loss
                    job = following
                    continue
            except SmallerBatchError as error:
                job.tried.append(job.least)
                self.split(job, error.rows)
            except WrongDenominatorError:
                pass
            except PaddingNeededError:
                if not (job.can_run_again and self.packing):
                    raise
                self.packing.gaps.give_up()
            except NotAdditiveError:
                self.after_odd_loss(job)
            except GenerationMemoryError:  # the user may have vouched that the batch can be split
                job.tried.append(job.least)
                if not self.halve(job):
                    raise
            release_failed_backward()
            if failure := attempt.finish():
                self._headroom.note_shortage(job.size)
                self.after_failure(job, failure)
                is_early = self._copies_for_each_pass and not job.least.recomputed
                if is_early or not (self._paging.take_back() or self.halve(job)):
                    self._take_last_resort(job)
            job = self._window.rewind(self.found.weights)

    def _begin(self, job: Job) -> Job:
        survey = self.found = self.survey()
        if not self.is_repeatable:
            self._window.close()
        elif set(map(type, map(_GRADIENT, survey.weights))) <= {NoneType}:
            self._window.begin(RandomState.around(self.device), Buffers(survey.buffers))
        elif survey.has_code_between_batches:
            self._window.close()
        job.can_run_again = self._window.add(job, self.trainer.args.gradient_accumulation_steps)
        self._streaming.before_batch(self.trainer.model, job.batch, not job.can_run_again)
        self.choose_rows(job)
        size, leanest = self._last_resort
        if job.size >= size:
            job.least = leanest._replace(rows=job.least.rows)
        return job

    def _take_last_resort(self, job: Job) -> None:
        """The layers' own schedule has failed, and splitting is impossible or too dear."""
        has_offloaded = self.scheduler.taken.offloads  # the layers' inputs, to no avail
        if not job.least.recomputed:
            job.least = job.least._replace(recomputed=EVERY_LAYER)
        elif not job.least.offloads and (job.least.cuts_length or not has_offloaded):
            job.least = job.least._replace(offloads=True)
        elif not job.least.cuts_length:
            job.least = job.least._replace(cuts_length=True)
        elif self._paging.make_room():
            job.least, self._last_resort = Schedule(job.least.rows), (math.inf, Schedule(0))
            return
        elif self._streaming.make_room(self.trainer.model, job.batch):
            job.least, self._last_resort = Schedule(job.rows), (math.inf, Schedule(0))
            self._limit = SizeLimit()  # each micro-batch would read the weights again
            return
        else:
            raise self.out_of_memory(job)
        self._last_resort = job.size, job.least

    def _loss_bytes(self, tokens: int) -> int:
        """What the loss is likely to take, going by how it has used the logits so far."""
        report = self.report
        if not self._classes or not (report.fused or report.fallbacks):
            return 0
        logits = tokens * self._classes * 4
        if not report.fused or any(fallback.operation for fallback in report.fallbacks):
            return _COPIES_OF_LOGITS * logits
        return min(logits, self.config.scratch_bytes)

    def _bytes_beside(self, tokens: int) -> int:
        """What must fit beside the activations when backward begins."""
        return self._loss_bytes(tokens) + self.found.working_bytes

    def _gradient_bytes(self, to_come: bool) -> int:
        weights = (weight for weight in self.found.weights if weight.requires_grad)
        if to_come and self._has_unreduced:
            return 0
        size = local_bytes if self.trainer.accelerator.sync_gradients else _WHOLE_BYTES
        total = sum(size(weight) for weight in weights if not to_come or weight.grad is None)
        return max(total - (self._paging.pager.gradient_bytes if self._paging.pager else 0), 0)

    @property
    def _copies_for_each_pass(self) -> bool:
        """Then each micro-batch would move the paged gradients or the streamed weights again."""
        return self._paging.moves_gradients or self._streaming.moves_weights

    def _policy(self, job: Job) -> Policy:
        survey, headroom = self.found, self._headroom
        if self.is_compiled:  # it is worth keeping compiled until it has been seen not to fit
            is_tight = headroom.was_short(job.size) or not (
                job.can_run_again or headroom.is_measured
            )
        else:
            # Stock would have checkpointed, whatever a later step of the user's comes to need.
            is_owed = (
                survey.checkpointing.is_on or self._paging.has_lent
            ) and not job.can_run_again
            is_tight = is_owed or headroom.is_tight(job.size)
        prefers_layers = (
            survey.user_code or survey.checkpointing.is_on or self._copies_for_each_pass
        )
        splits_loss = job.may_split and job.least.rows > 1 and not prefers_layers
        if (
            not (is_tight and self.recovers)
            or self.why_no_schedule
            or (splits_loss and self.is_compiled)
        ):
            return Policy(job.least)
        self._free_at_start = free_bytes(self.device)
        gradients = self._gradient_bytes(to_come=True)
        if splits_loss and not self._paging.pager:  # the size should suit the second step too
            gradients += sum(w.nbytes for w in adam_state_to_come(self.trainer.optimizer))
        page_more = functools.partial(_free_more, self._streaming, self._paging, job.can_run_again)
        return Policy(
            job.least,
            is_tight=True,
            splits_loss=splits_loss,
            gradient_bytes=gradients,
            loss_bytes=self._bytes_beside,
            page_more=page_more,
            may_fail=job.can_run_again and not job.tried and job.least == Schedule(job.rows),
        )

    def _needs_fused_layers(self, job: Job, policy: Policy) -> bool:
        """For their memory. That costs less than recomputing, but more than micro-batches."""
        headroom = self._headroom
        if self.report.fused_layers:  # what has been measured would take twice as much without
            return not job.is_whole or headroom.is_tight(2 * job.size)
        return headroom.is_measured and not policy.splits_loss and headroom.is_tight(job.size)

    def _applied(self, job: Job) -> contextlib.ExitStack:
        survey, policy = self.found, self._policy(job)
        uses_layers = policy.is_tight or not (job.can_run_again or self.is_compiled)
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._paging.adding_replicas(self.trainer.model_wrapped))
            stack.enter_context(self._streaming.around_step(self.trainer.model_wrapped))
            if job.can_run_again and not (survey.user_code or self.is_compiled):
                stack.enter_context(self._paging.untying())
                stack.enter_context(self._single_gradients.summing())
            may_schedule = self.recovers and not self.why_no_schedule
            if may_schedule and (policy.is_tight or not self.is_compiled):
                stack.enter_context(survey.checkpointing.taken_over())
            if self.config.fuse_layers and not (self.why_no_fused_layers or self.is_compiled):
                is_short = self._needs_fused_layers(job, policy)
                stack.enter_context(survey.layer_fusion.around(job.size, self.report, is_short))
            self.scheduled(stack, job, survey.layers if uses_layers else [], policy, False)
            return stack.pop_all()

    def _note_need(self, job: Job) -> None:
        scheduler = self.scheduler
        if scheduler.tried or scheduler.taken != Schedule(job.least.rows):
            self._headroom.note_shortage(job.size)
        if not scheduler.policy.is_tight:
            return
        passes = scheduler.sizes[: len(scheduler.sizes) * job.least.rows // job.rows or None]
        saved = sum(sizes.layers * sizes.saved for sizes in passes)
        if (free := scheduler.reclaimer.free_before_backward) is not None:
            saved = max(saved, self._free_at_start - free)
        one_layer = max((max(x.saved, x.temporaries) for x in passes), default=saved // 2)
        loss = max((self._bytes_beside(sizes.tokens) for sizes in passes), default=0)
        computed_share = self.packing.computed_share if self.packing else 1.0
        activations = (saved + one_layer + loss) / computed_share
        self._headroom.note_need(job.size, activations, self._gradient_bytes(to_come=False))

    def _in_micro_batches(self, job: Job) -> Tensor:
        weighing = MicroBatchLosses(job.batch, self.weighs_by_rows, job.denominators)
        losses = []
        for part in self.micro_batches_of(job):
            weighing.begin(part, job.count[0] if job.count else None)
            with weighing:
                loss = job.step(part, *job.count)
            losses.append(loss * weighing.share)
        if not weighing.matches():
            if job.denominators is not None:
                raise NotAdditiveError  # they change from one run to the next
            job.denominators = weighing.counted
            raise WrongDenominatorError
        return torch.stack(losses).sum(0)
