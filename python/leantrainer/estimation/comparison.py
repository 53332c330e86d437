"""What a run saved against stock. A step only notes its batch, and the report does the counting."""

import weakref
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from leantrainer.base import batches
from leantrainer.compat.features import Feature, unsupported_reason
from leantrainer.compat.pytorch import tree_map_only
from leantrainer.config import LeanConfig
from leantrainer.estimation.counted_steps import CountedSteps
from leantrainer.estimation.dataless import MOST_REAL_INTEGERS
from leantrainer.estimation.dry_run import Setup
from leantrainer.estimation.optimizers import MakeOptimizer, optimizer_like
from leantrainer.estimation.targets import gpu_arch
from leantrainer.paging.paging import placement_of
from leantrainer.paging.placement import Placement
from leantrainer.report import LeanReport, Saving
from leantrainer.schedule.plan import Schedule


def _outline(tensor: Tensor) -> Tensor:
    """Holds no memory on the device, and does not wait for it. Masks keep their values."""
    if tensor.is_floating_point() or tensor.numel() > MOST_REAL_INTEGERS:
        return torch.empty_like(tensor, device="meta")
    return tensor.to("cpu", non_blocking=True, copy=True)


def _make_up(model: nn.Module) -> list[tuple[Any, ...]]:
    return [(weight.shape, weight.dtype, weight.requires_grad) for weight in model.parameters()]


def _unsupported_reason(trainer: Any) -> str | None:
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
    """How the run took one batch."""

    schedule: Schedule
    placement: Placement | None
    is_fused: bool
    skips_padding: bool


class StockComparison:
    """Keeps the outline of one run's largest batch, for as long as the report is of that run."""

    def __init__(self, config: LeanConfig) -> None:
        self._config = config
        self._size = -1
        self._batch: Any = None
        self._step: Step | None = None
        self._found: Saving | str | None = None
        self._is_countable = True

    def note(
        self, trainer: Any, batch: Any, user_code: list[Any], schedule: Schedule, report: LeanReport
    ) -> None:
        """After each training batch."""
        if self._step is None and self._is_countable:
            self._note_run(trainer, batch)
        if user_code:  # counting would run it again, or leave its memory out
            self._found, self._is_countable = "the step runs code of your own", False
        if not self._is_countable:
            return
        size, noted = batches.item_count(batch), self._step
        # The first step ran without the state that a paged run keeps on the device.
        has_changed = noted is not None and noted.placement and noted.schedule != schedule
        if size > self._size or (size == self._size and has_changed):
            is_fused = bool(report.fused) and not any(item.operation for item in report.fallbacks)
            self._step = Step(
                schedule, placement_of(trainer.optimizer), is_fused, bool(report.skipped)
            )
            self._batch = tree_map_only(Tensor, _outline, dict(batch))
            self._size, self._found = size, None

    def _note_run(self, trainer: Any, batch: Any) -> None:
        args, self._model = trainer.args, weakref.ref(trainer.model)
        self._make_up, self._device = _make_up(trainer.model), args.device
        self._accumulates = args.gradient_accumulation_steps > 1
        self._autocast = torch.float16 if args.fp16 else torch.bfloat16 if args.bf16 else None
        self._found = (
            _unsupported_reason(trainer) if isinstance(batch, Mapping) else "a batch is no mapping"
        )
        try:
            self._make_optimizer: MakeOptimizer = optimizer_like(
                trainer.optimizer, args.device.type == "cuda"
            )
        except Exception as error:  # a report is never worth a run
            self._found = self._found or str(error)
        self._is_countable = self._found is None

    def __call__(self) -> Saving | str | None:
        if self._found is None and self._step is not None:
            model = self._model()
            if model is None or _make_up(model) != self._make_up:
                return "the model has changed since it was trained"
            try:
                self._found = self._count(model, self._step)
            except Exception as error:  # any model can fail in any way without data
                self._found = f"the model cannot run without data ({error})"
        return self._found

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
        accumulates = self._accumulates or is_split
        return Saving(
            batches.describe(batch),
            stock.step(batch, None, self._accumulates, None).peak,
            ours.step(part, schedule, accumulates, step.placement).peak,
            ("skipping padding",) * step.skips_padding,
        )
