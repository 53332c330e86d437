"""What training and evaluation have in common: which plans a step may take, and in what order."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from leantrainer.base import batches
from leantrainer.base.oom import Failure
from leantrainer.compat.features import Feature
from leantrainer.compat.hugging_face import is_compiled, sharding_in_use
from leantrainer.config import LeanConfig
from leantrainer.ops.host_store import open_activation_store
from leantrainer.optim.paging import Paging, placement_of
from leantrainer.planning.dry_run import DryRun, Setup
from leantrainer.planning.planner import Counts, Planner
from leantrainer.planning.targets import gpu_arch
from leantrainer.recovery.diagnosis import FailureContext, explain, is_spread
from leantrainer.recovery.seam import Seam, Surroundings
from leantrainer.recovery.survey import Survey
from leantrainer.recovery.undoing import PureStart, Start, Witness
from leantrainer.report import LeanReport, Recovery
from leantrainer.techniques import independence
from leantrainer.techniques.coupling import from_same_buffers
from leantrainer.techniques.observing_hooks import only_observing
from leantrainer.techniques.offloading import Offloader
from leantrainer.techniques.piece_losses import NotAdditiveError
from leantrainer.techniques.plan import Plan
from leantrainer.techniques.regrouping import Regrouping


def _why_no_retry(trainer: Any, training: bool) -> str | None:
    if trainer.accelerator.num_processes > 1 or sharding_in_use(trainer.args):
        return "other processes cannot wait for a retry"
    optimizer = str(trainer.args.optim).lower()
    if training and ("lomo" in optimizer or "layerwise" in optimizer):
        return "the optimizer changes the weights during backward"
    return None


class Job:
    """A batch, how it is to be run, and the state to go back to if that fails."""

    def __init__(self, step: Callable[..., Any], batch: Any, count: tuple[Any, ...] = ()) -> None:
        self.step, self.batch, self.count = step, batch, count
        self.rows = batches.row_count(batch)
        self.row_size = batches.item_count(batch) / self.rows
        self.may_split = False
        self.plan = Plan(self.rows)
        self.tried: list[Plan] = []
        self.denominators: list[float] | None = None  # counted, after a wrong guess
        self.start: Start | PureStart | None = None

    @property
    def is_whole(self) -> bool:
        return self.plan.rows == self.rows


class Runner:
    """Takes the batches of one run or one evaluation through a planner's plans.

    A step of library code alone is simply split and run again. Any other relies on the seam, and
    runs again only as a last resort, if all that it changed can be undone.
    """

    found: Survey  # for the step at hand
    paging: Paging | None = None  # in training

    def __init__(
        self, trainer: Any, config: LeanConfig, report: LeanReport, planner: Planner
    ) -> None:
        self.trainer, self.config, self.report, self._planner = trainer, config, report, planner
        self.training = planner.has_backward
        args, model = trainer.args, trainer.model
        self.device = args.device
        self.recovers = config.recover and report.allows(Feature.RECOVERY)
        self._why_no_retry = _why_no_retry(trainer, self.training)
        self.retries = self.recovers and self._why_no_retry is None
        opening = (config, args.output_dir, report, self.device)
        self.offloader = Offloader(self.device, functools.partial(open_activation_store, *opening))
        self.is_sharded, self.is_compiled = bool(sharding_in_use(args)), is_compiled(model, args)
        trims = config.trim_padding and report.allows(Feature.PADDING)
        regrouping = Regrouping(report) if trims and not self.is_compiled else None
        self.seam = Seam(model, self.offloader, regrouping)
        # The seam would break a compiled model's graph, so it waits for memory to run out.
        self._uses_seam = (self.recovers or trims) and not (self.is_sharded or self.is_compiled)
        self.witness = Witness(trainer)
        self.weighs_by_rows = self._has_odd_loss = False
        self._survey: Survey | None = None
        self._failure = Failure("", self.device, 0, 0)  # the latest

    def close(self) -> None:
        self.witness.close()

    def survey(self, anew: bool = False) -> Survey:
        if anew or self._survey is None or self._survey.is_stale:
            vouches = self.config.split_custom_loss
            self._survey = Survey(self.trainer, self.seam.bodies, vouches, self.training)
            if self._survey.user_code and not self.is_compiled:
                self.witness.listen()
        return self._survey

    def begin(self, job: Job, survey: Survey, can_take_pieces_back: bool = True) -> None:
        self.found, self.seam.retries.tried = survey, []
        args = self.trainer.args
        examples = args.train_batch_size if self.training else args.eval_batch_size
        # The two answers of a preference pair, for one, are not separate examples.
        self._has_odd_loss |= (
            survey.is_vouched_for and survey.has_known_body and job.rows > examples
        )
        is_additive = survey.why_whole is None and not self._has_odd_loss
        # Without position_ids, each piece has the whole batch's positions.
        positions = job.batch.get("position_ids") if job.rows > 1 else None
        if isinstance(positions, torch.Tensor) and positions.shape[-1] > survey.rotary_length:
            is_additive = False
        job.may_split = self.retries and is_additive and can_take_pieces_back
        self._choose_plan(job)

    def _plans(self, job: Job) -> list[Plan]:
        survey = self.found
        # Each piece would send every paged gradient to the host and back.
        splits_last = survey.splits_last or bool(self.paging and self.paging.moves_gradients)
        return self._planner.plans(job.rows, job.may_split, splits_last, not survey.user_code)

    def _choose_plan(self, job: Job) -> None:
        if self._planner.has_failed and self.retries:
            job.plan = self._planner.first_hopeful(self._plans(job), job.row_size, job.tried)

    def enter_seam(self, stack: contextlib.ExitStack, job: Job, **surroundings: Any) -> None:
        has_user_code = bool(self.found.user_code)
        if self._uses_seam:
            recovers = self.recovers and (has_user_code or not job.may_split)
            witness = self.witness if has_user_code else None
            stack.enter_context(
                self.seam.around(
                    Surroundings(recovers, witness, **surroundings),
                    job.batch,
                    self.trainer.accelerator,
                )
            )
        if has_user_code and not (job.is_whole or self.found.is_vouched_for):
            stack.enter_context(only_observing(self.trainer.model))

    def pieces_of(self, job: Job) -> Iterator[dict[str, Any]]:
        pieces = batches.pieces(job.batch, job.plan.rows)
        return from_same_buffers(self.found.buffers, pieces, NotAdditiveError)

    def check_pieces(self, job: Job) -> None:
        """As a last resort the user's code has seen pieces, which must have left no trace."""
        if (
            self.found.splits_last
            and not job.is_whole
            and isinstance(job.start, Start)
            and job.start.has_effects()
        ):
            raise NotAdditiveError

    def after_failure(self, job: Job, failure: Failure) -> None:
        """Picks the next plan, or raises."""
        self._failure, survey = failure, self.found
        why_once = self._why_no_retry
        if not survey.user_code and self.survey(anew=True).user_code:
            why_once = "your code joined the step after its state was saved"
        if why_once is None and survey.has_known_body and (survey.user_code or not job.may_split):
            was_outside, self._uses_seam = not self._uses_seam, True
            if was_outside:
                self.seam.retries.tried.append(job.plan.describe(job.rows))
            if was_outside or self.seam.retries.take_leaner_plans():
                return
        self._planner.remember(job.plan, job.row_size)
        job.tried.append(job.plan)
        if why_once or job.plan == self._plans(job)[-1]:
            if why_once or not (self.paging and self.paging.make_room()):
                raise self.out_of_memory(job, why_once)
            self._planner.forget()
            job.plan, job.tried = Plan(job.rows), []
        self._choose_plan(job)

    def after_odd_loss(self, job: Job) -> None:
        """The pieces' losses turned out to be more than the reductions that were watched."""
        if self.found.is_vouched_for and not self.weighs_by_rows:
            self.weighs_by_rows, job.denominators = True, None
            return
        self._has_odd_loss, job.may_split, job.plan = True, False, Plan(job.rows)
        if self.found.has_known_body and not self.found.user_code:  # the seam is still to be tried
            self._planner.forget()
            self.seam.retries.tried += [plan.describe(job.rows) for plan in job.tried[:1]]
            job.tried = []
        elif self._plans(job)[-1] in job.tried:
            raise self.out_of_memory(job)
        self._choose_plan(job)

    def after_success(self, job: Job) -> None:
        retries = self.seam.retries
        if job.tried or retries.tried:
            in_body = retries.leanest_choice() if job.plan == Plan(job.rows) else None
            self.add_recovery(job, in_body or job.plan.describe(job.rows))
            job.tried, retries.tried = [], []

    def add_recovery(self, job: Job, plan: str) -> None:
        step = self.trainer.state.global_step + (1 if self.training else 0)
        self.report.add_recovery(Recovery(step, self.training, batches.describe(job.batch), plan))

    def _count(self, job: Job, room: int) -> Counts | None:
        """`room` is what the optimizer leaves. None if this model cannot be counted."""
        args, accelerator, model = self.trainer.args, self.trainer.accelerator, self.trainer.model
        if accelerator.num_processes > 1 or is_spread(model):
            return None  # its forward may talk to the other devices, or only a part of it is here
        if any(isinstance(part, torch.nn.Module) for part in self.found.user_code):
            return None  # counting would run the user's modules again
        autocast = torch.float16 if accelerator.scaler else torch.bfloat16 if args.bf16 else None
        setup = Setup(self.config, gpu_arch(args.device), None if args.n_gpu > 1 else autocast)
        setup = setup._replace(has_single_gradients=not (self.found.user_code or self.is_compiled))
        # DataParallel goes without autocast, and gives each GPU its share of the rows.
        rows = -(-job.plan.rows // max(args.n_gpu, 1))
        plan = job.plan._replace(
            rows=rows, checkpoints=job.plan.checkpoints or bool(self.seam.retries.tried)
        )
        paged = placement_of(self.trainer.optimizer) if self.training else None
        try:
            return self._planner.count_failure(
                DryRun(model, setup),
                job.batch,
                plan,
                room,
                paged.gradients.device if paged else None,
            )
        except Exception:  # any model can fail in any way without data, and the message says so
            return None

    def out_of_memory(self, job: Job, why_once: str | None = None) -> RuntimeError:
        trainer, retries, survey = self.trainer, self.seam.retries, self.found
        tried = [*retries.tried, *(plan.describe(job.rows) for plan in job.tried)]
        why_whole = independence.CUSTOM_LOSS if self._has_odd_loss else survey.why_whole
        why_whole = self._why_no_retry or why_whole
        if survey.has_known_body and self._uses_seam and not job.may_split:
            why_whole = retries.why_whole or "what follows the model's body needs all the rows"
        verb = "training on" if self.training else "evaluating"
        context = FailureContext(
            doing=f"{verb} {batches.describe(job.batch)}",
            training=self.training,
            tried=tuple(dict.fromkeys(tried)),
            why_whole=why_whole if job.rows > 1 else None,
            count_in=functools.partial(self._count, job),
            why_once=why_once,
            is_within_training=not self.training and trainer.is_in_train,
            batch=job.batch,
            config=self.config,
        )
        return explain(trainer.args, trainer.model, trainer.optimizer, self._failure, context)
