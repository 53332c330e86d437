"""What a run saved against stock. A step only notes its batch, and the report does the counting."""

import contextlib
import math
import weakref
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import Trainer

from leantrainer.base import batches
from leantrainer.base.progress import waiting
from leantrainer.base.streamed import bytes_away
from leantrainer.compat.features import Feature, unsupported_reason
from leantrainer.compat.hugging_face import is_compiled
from leantrainer.compat.pytorch import tree_map_only
from leantrainer.config import LeanConfig
from leantrainer.estimation.counted_steps import CountedSteps
from leantrainer.estimation.dataless import MOST_REAL_INTEGERS
from leantrainer.estimation.dry_run import Setup
from leantrainer.estimation.observed_steps import MeasuredLayers, ObservedStep, count_fused_share
from leantrainer.estimation.optimizers import MakeOptimizer, optimizer_like
from leantrainer.estimation.targets import gpu_arch
from leantrainer.paging.paging import placement_of
from leantrainer.paging.placement import Placement
from leantrainer.report import LeanReport, Saving
from leantrainer.report.entries import SavingByPart
from leantrainer.schedule.layers import AskedCheckpointing
from leantrainer.schedule.plan import Schedule
from leantrainer.schedule.scheduler import Scheduler

_HAS_USER_CODE = "it runs code besides the model's, such as a loss of your own or of TRL's"


def _outline(tensor: Tensor) -> Tensor:
    """Holds no memory on the device, and does not wait for it. Masks keep their values."""
    if tensor.is_floating_point() or tensor.numel() > MOST_REAL_INTEGERS:
        return torch.empty_like(tensor, device="meta")
    return tensor.to("cpu", non_blocking=True, copy=True)


def _make_up(model: nn.Module) -> list[tuple[Any, ...]]:
    return [(weight.shape, weight.dtype, weight.requires_grad) for weight in model.parameters()]


def _unsupported_reason(trainer: Trainer) -> str | None:
    if cause := unsupported_reason(Feature.COUNTING):
        return cause
    devices = {weight.device for weight in trainer.model.parameters()}
    if trainer.accelerator.num_processes > 1 or trainer.args.n_gpu > 1 or len(devices) > 1:
        return "the run is on several devices"
    if trainer.args.device.type not in ("cpu", "cuda"):
        return f"there is no model of {trainer.args.device.type}"
    if trainer.label_smoother is not None:
        return "label smoothing replaces the model's own loss"
    if trainer.args.torch_compile:
        return "a compiled model keeps other tensors"
    return None


class Step(NamedTuple):
    """How the run took the batch that is to be counted."""

    schedule: Schedule
    placement: Placement | None
    is_fused: bool
    skips_padding: bool


class StockComparison:
    """Keeps the outline of one run's largest batch, for as long as the report is of that run."""

    def __init__(self, config: LeanConfig, report: LeanReport) -> None:
        self._config, self._report = config, weakref.proxy(report)  # the report holds this
        self._batch: Any = None
        self._step: Step | None = None
        self._observed: ObservedStep | None = None
        self._measured: MeasuredLayers | None = None
        self._fused_batches = report.fused_layers.total()
        self._why_not_whole: str | None = None
        self._found: Saving | SavingByPart | None = None

    def note(
        self,
        trainer: Trainer,
        batch: Any,
        user_code: list[Any],
        schedule: Schedule,
        scheduler: Scheduler,
        checkpointing: AskedCheckpointing,
    ) -> None:
        """After each training batch."""
        report, largest = self._report, self._observed
        if largest is None:
            self._note_run(trainer, batch)
        if user_code:  # counting would run it again, or leave its memory out
            self._why_not_whole = _HAS_USER_CODE
        observed = self._observe(trainer, batch, schedule, scheduler, checkpointing.is_on)
        if largest and observed.batch_size < largest.batch_size:
            return
        # The first step ran without the state that a paged run keeps on the device.
        has_changed = self._step and self._step.placement and self._step.schedule != schedule
        is_larger = largest is None or observed.batch_size > largest.batch_size or has_changed
        self._observed, self._offloads = observed, schedule.offloads
        if is_larger or self._why_not_whole:
            self._words, self._found = batches.describe(batch), None
        if is_larger and not self._why_not_whole:
            is_fused = bool(report.fused) and not any(item.operation for item in report.fallbacks)
            self._step = Step(schedule, observed.placement, is_fused, bool(report.skipped))
            self._batch = tree_map_only(Tensor, _outline, dict(batch))

    def _observe(
        self, trainer: Trainer, batch: Any, schedule: Schedule, scheduler: Scheduler, is_asked: bool
    ) -> ObservedStep:
        report, size, rows = self._report, batches.item_count(batch), batches.row_count(batch)
        micro_batches, share = math.ceil(rows / schedule.rows), report.work.latest_share
        logits, report.unbuilt_logits = report.unbuilt_logits, 0
        earlier, self._fused_batches = self._fused_batches, report.fused_layers.total()
        is_fused, is_tight = self._fused_batches > earlier, scheduler.policy.is_tight
        saved = None
        if is_tight and scheduler.sizes:
            step = trainer.state.global_step + 1
            new = MeasuredLayers.of(scheduler.sizes, step, size, micro_batches, share < 1, is_fused)
            saved = new.saved
            # A packed layer does not shrink in proportion, so it cannot show stock's size.
            if self._measured is None or self._measured.are_packed or not new.are_packed:
                self._measured = new
        # A compiled model that fits runs its layers, and their checkpointing, as stock does.
        measured = None if self._is_compiled and not is_tight else self._measured
        recomputed = 0.0
        if measured:
            recomputed = min(scheduler.taken.recomputed / (measured.layers * micro_batches), 1)
            report.work.add_batch(recomputed, is_asked)
        return ObservedStep(
            batch_size=size,
            rows_share=schedule.rows / rows,
            computed_share=share,
            recomputed_share=recomputed,
            stock_recomputes=is_asked,
            has_fused_layers=is_fused,
            unbuilt_logits=logits,
            placement=placement_of(trainer.optimizer),
            measured=measured,
            saved=saved,
        )

    def _note_run(self, trainer: Trainer, batch: Any) -> None:
        args, self._model = trainer.args, weakref.ref(trainer.model)
        self._make_up, self._device = _make_up(trainer.model), args.device
        self._accumulates = args.gradient_accumulation_steps > 1
        self._autocast = torch.float16 if args.fp16 else torch.bfloat16 if args.bf16 else None
        self._is_compiled = is_compiled(trainer.model, args)
        self._why_not_whole = (
            _unsupported_reason(trainer) if isinstance(batch, Mapping) else "a batch is no mapping"
        )
        try:
            self._make_optimizer: MakeOptimizer = optimizer_like(
                trainer.optimizer, args.device.type == "cuda"
            )
        except Exception as error:  # a report is never worth a run
            self._why_not_whole = self._why_not_whole or str(error)

    def __call__(self) -> Saving | SavingByPart | None:
        if self._found is None and self._observed is not None:
            model = self._model()
            if model is None or _make_up(model) != self._make_up:
                why = self._why_not_whole or "the model has changed since it was trained"
                return self._by_part(None, self._observed, why)
            with waiting("Counting what was saved"):
                self._found = self._compare(model, self._observed)
        return self._found

    def _compare(self, model: nn.Module, observed: ObservedStep) -> Saving | SavingByPart:
        if self._why_not_whole or self._step is None:
            return self._by_part(model, observed, str(self._why_not_whole))
        try:
            return self._count(model, self._step)
        except Exception as error:  # any model can fail in any way without data
            return self._by_part(None, observed, f"the model cannot run without data ({error})")

    def _by_part(self, model: nn.Module | None, observed: ObservedStep, why: str) -> SavingByPart:
        fused_share = None
        if model is not None and observed.measured and observed.involves_fused_layers:
            arch, has_user_code = gpu_arch(self._device), why == _HAS_USER_CODE
            setup = Setup(self._config, arch, self._autocast, False, has_user_code, is_short=True)
            with contextlib.suppress(Exception):  # then the report says that they are left out
                fused_share = count_fused_share(model, setup, observed.measured.largest)
        left_out = {
            "the fused layers": observed.has_fused_layers and fused_share is None,
            "skipping padding": observed.hides_packing,
            "offloading": self._offloads,
            "streaming weights": model is not None and bytes_away(model.parameters()) > 0,
        }
        gains = observed.gains(self._config.scratch_bytes, fused_share)
        return SavingByPart(self._words, gains, why, tuple(filter(left_out.get, left_out)))

    def _count(self, model: nn.Module, step: Step) -> Saving:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)  # the outline may still be on its way
        arch, batch = gpu_arch(self._device), self._batch
        rows = batches.row_count(batch)
        schedule = step.schedule
        is_split = schedule.rows < rows
        part = next(batches.micro_batches(batch, schedule.rows)) if is_split else batch
        lean = replace(self._config, fuse_head=step.is_fused)
        stock, ours = (
            CountedSteps(model, Setup(config, arch, self._autocast), self._make_optimizer, part)
            for config in (None, lean)
        )
        accumulates, streamed = self._accumulates or is_split, bytes_away(model.parameters())
        left_out = {"skipping padding": step.skips_padding, "offloading": schedule.offloads}
        return Saving(
            batches.describe(batch),
            stock.step(batch, None, self._accumulates, None).peak,
            ours.step(part, schedule, accumulates, step.placement).peak - streamed,
            tuple(filter(left_out.get, left_out)),
        )
