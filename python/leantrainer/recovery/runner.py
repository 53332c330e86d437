"""What training and evaluation have in common: what a step may do when memory runs out."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from transformers import Trainer

from leantrainer.base import batches
from leantrainer.base.oom import Failure
from leantrainer.base.weight_edits import WeightEdits
from leantrainer.compat.features import Feature
from leantrainer.compat.hugging_face import is_compiled
from leantrainer.compat.sharding import sharding_of
from leantrainer.config import LeanConfig
from leantrainer.estimation.failed_steps import count_failed_step
from leantrainer.estimation.targets import gpu_arch
from leantrainer.ops.host_store import open_activation_store
from leantrainer.packing.packer import Packer
from leantrainer.recovery.diagnosis import FailureContext, explain, held_beside
from leantrainer.recovery.micro_batch_losses import NotAdditiveError
from leantrainer.recovery.survey import Survey
from leantrainer.recovery.window import Job
from leantrainer.report import Fallback, LeanReport, Recovery
from leantrainer.schedule import independence
from leantrainer.schedule.coupling import from_same_buffers
from leantrainer.schedule.layers import Layer
from leantrainer.schedule.offloading import Offloader
from leantrainer.schedule.plan import Schedule, SizeLimit, evenly
from leantrainer.schedule.scheduler import Policy, Scheduler
from leantrainer.schedule.sharded import room_for_gathering, why_not_fused, why_not_scheduled

_RUNS_ONCE = "it holds code of yours, which may have effects"
_OTHER_MASKS = (
    "Layers that run in parts draw other dropout masks than stock's, from the same distribution. "
    "The results differ from stock's as they would with another seed."
)


def _why_no_retry(trainer: Trainer, training: bool) -> str | None:
    if trainer.accelerator.num_processes > 1 or sharding_of(trainer.model, trainer.args):
        return "other processes cannot wait for a retry"
    optimizer = str(trainer.args.optim).lower()
    if training and ("lomo" in optimizer or "layerwise" in optimizer):
        return "the optimizer changes the weights during backward"
    return None


class Runner:
    """Takes the batches of one run or one evaluation.

    Only a step of library code is ever run again. In any other, the scheduler has to find the room.
    """

    found: Survey  # for the step at hand
    taken: Schedule  # by the attempt that succeeded

    def __init__(
        self,
        trainer: Trainer,
        config: LeanConfig,
        report: LeanReport,
        limit: SizeLimit,
        training: bool,
    ) -> None:
        self.trainer, self.config, self.report = trainer, config, report
        self._limit, self.training = limit, training
        args, model = trainer.args, trainer.model
        self.device: torch.device = args.device
        self._gpu_arch = gpu_arch(self.device)
        self.sharding, self.is_compiled = sharding_of(model, args), is_compiled(model, args)
        self.why_no_schedule = why_not_scheduled(model, args) if self.sharding else None
        self.why_no_fused_layers = self.why_no_schedule or why_not_fused(self.sharding)
        self.recovers = config.recover and report.allows(Feature.RECOVERY)
        self._why_no_retry = _why_no_retry(trainer, training)
        opening = (config, args.output_dir, report, self.device)
        self._offloader = Offloader(self.device, functools.partial(open_activation_store, *opening))
        # That of the latest attempt, which may fail before it has one of its own.
        self.scheduler = Scheduler([], self.device, self._offloader, Policy(Schedule(0)))
        trims = config.trim_padding and report.allows(Feature.PADDING)
        self.packing = Packer(report) if trims and not (self.sharding or self.is_compiled) else None
        self.edits: WeightEdits | None = None
        self.weighs_by_rows = self._has_odd_loss = False
        self._survey: Survey | None = None
        self._said: set[str] = set()
        self._held_before = {self.device: held_beside(model, trainer.optimizer, self.device)}
        self._failure = Failure("", self.device, 0, 0)  # the latest

    def close(self) -> None:
        self.scheduler.policy = Policy(Schedule(0))  # the last one leads back here
        if self.edits:
            self.edits.close()

    def survey(self, anew: bool = False) -> Survey:
        if anew or self._survey is None or self._survey.is_stale:
            assumes_pure = self.config.split_custom_loss
            self._survey = Survey(self.trainer, assumes_pure, self.training, self._survey)
            if self._survey.user_code and not (self.is_compiled or self.edits):
                self.edits = WeightEdits(self._survey.weights)
            if self.sharding:
                self._report_sharding(self._survey)
        return self._survey

    def _report_sharding(self, survey: Survey) -> None:
        if self.recovers and (reason := self.why_no_schedule or survey.why_layers_run_once):
            self.report.add_fallback(Fallback("recovery in the layers", reason))
        if self.training and self.config.fuse_layers and self.why_no_fused_layers:
            self.report.stock_layers[self.why_no_fused_layers] += 1
        if self.config.trim_padding:
            self.report.add_note(f"Under {self.sharding}, no tokens are skipped.", warns=False)

    @property
    def is_repeatable(self) -> bool:
        is_pure = not self.found.user_code or self.found.is_assumed_pure
        return self.recovers and is_pure and self._why_no_retry is None

    def choose_rows(self, job: Job) -> None:
        survey, args = self.found, self.trainer.args
        examples = args.train_batch_size if self.training else args.eval_batch_size
        # The two answers of a preference pair, for one, are not separate examples.
        self._has_odd_loss |= survey.is_assumed_pure and bool(survey.layers) and job.rows > examples
        # Without position_ids, each micro-batch has the whole batch's positions.
        positions = job.batch.get("position_ids") if job.rows > 1 else None
        adapts = isinstance(positions, torch.Tensor) and positions.shape[-1] > survey.rotary_length
        job.may_split = job.can_run_again and not (survey.why_whole or self._has_odd_loss or adapts)
        if job.may_split:
            job.least = Schedule(self._limit.rows_for(job.rows, job.row_size))

    def scheduled(
        self,
        stack: contextlib.ExitStack,
        job: Job,
        layers: list[Layer],
        policy: Policy,
        keeps_outputs: bool,
    ) -> None:
        edits = self.edits if self.found.user_code else None
        layers = layers if self.recovers and not self.why_no_schedule else []
        policy = policy._replace(edits=edits, gpu_arch=self._gpu_arch)
        self.scheduler = Scheduler(layers, self.device, self._offloader, policy)
        if self.is_compiled and layers:  # the layers' stand-ins would break its graph
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        replicated = self.trainer.model if self.trainer.args.n_gpu > 1 else None
        stack.enter_context(self.scheduler.around(replicated))
        if self.sharding == "FSDP" and policy.is_tight:
            stack.enter_context(room_for_gathering(self.scheduler.reclaimer, self.device))
        if self.packing:
            watches_first = edits is not None or (self.training and not job.can_run_again)
            accelerator = self.trainer.accelerator
            stack.enter_context(
                self.packing.around(
                    self.found.models, job.batch, accelerator, edits, watches_first, keeps_outputs
                )
            )

    def micro_batches_of(self, job: Job) -> Iterator[dict[str, Any]]:
        micro_batches = batches.micro_batches(job.batch, job.least.rows)
        for part in from_same_buffers(self.found.buffers, micro_batches, NotAdditiveError):
            if self.packing:
                self.packing.expect(part)
            yield part

    def split(self, job: Job, most_rows: float) -> None:
        job.least = Schedule(evenly(job.rows, most_rows))
        self._limit.lower(job.least.rows, job.row_size)

    def after_failure(self, job: Job, failure: Failure) -> None:
        """Raises if the step cannot run again."""
        self._failure = failure
        taken = self.scheduler.taken._replace(rows=job.least.rows)
        job.tried += [*self.scheduler.tried, job.least.merged(taken)]
        if not job.can_run_again:
            between = "a callback of yours has run since its gradients began to add up"
            is_own = self.found.user_code and not self.found.is_assumed_pure
            raise self.out_of_memory(job, self._why_no_retry or (_RUNS_ONCE if is_own else between))
        if not self.found.user_code and self.survey(anew=True).user_code:
            raise self.out_of_memory(job, _RUNS_ONCE)

    def halve(self, job: Job) -> bool:
        """For a failure that no measurement foresaw. False if the batch cannot be split further."""
        if splits := job.may_split and job.least.rows > 1:
            self.split(job, (job.least.rows + 1) // 2)
        return splits

    def after_odd_loss(self, job: Job) -> None:
        """The micro-batches' losses turned out to be more than the reductions that were watched."""
        if self.found.is_assumed_pure and not self.weighs_by_rows:
            self.weighs_by_rows, job.denominators = True, None
        else:
            self._has_odd_loss, job.may_split, job.least = True, False, Schedule(job.rows)

    def after_success(self, job: Job) -> None:
        """Says what has changed, if memory ran out or the step ran in a way that is new."""
        taken = self.taken = job.least.merged(self.scheduler.taken)
        if self.found.checkpointing.is_on:  # then recomputing is what the user has asked for
            taken = taken._replace(recomputed=0)
        words = taken.describe(job.rows)
        is_new = taken != Schedule(job.rows) and words not in self._said and job.is_whole
        if job.tried or self.scheduler.tried or is_new:
            step = self.trainer.state.global_step + (1 if self.training else 0)
            self.report.add_recovery(
                Recovery(step, self.training, batches.describe(job.batch), words, taken)
            )
            self._said.add(words)
        if self.scheduler.has_other_masks:
            self.report.add_note(_OTHER_MASKS)
        job.tried = []

    def _why_whole(self, job: Job) -> str | None:
        survey = self.found
        if job.may_split or job.rows < 2:
            return None
        if self.scheduler.why_whole:
            return self.scheduler.why_whole
        if any(schedule.layer_rows for schedule in job.tried):
            return "its layers were, but what lies outside them needs all the rows"
        why_whole = independence.CUSTOM_LOSS if self._has_odd_loss else survey.why_whole
        return self._why_no_retry or why_whole

    def out_of_memory(self, job: Job, why_once: str | None = None) -> RuntimeError:
        trainer = self.trainer
        leanest = functools.reduce(Schedule.merged, job.tried, job.least)
        counting = (trainer, self.config, self.found.user_code, job.batch, leanest, self.training)
        doing = "training on" if self.training else "evaluating"
        context = FailureContext(
            doing=f"{doing} {batches.describe(job.batch)}",
            training=self.training,
            tried=tuple(dict.fromkeys(schedule.describe(job.rows) for schedule in job.tried)),
            why_whole=self._why_whole(job),
            count_in=functools.partial(count_failed_step, *counting),
            why_once=why_once,
            is_within_training=not self.training and trainer.is_in_train,
            batch=job.batch,
            config=self.config,
            held_before=self._held_before,
        )
        return explain(trainer.args, trainer.model, trainer.optimizer, self._failure, context)
