"""Whole training steps without data: the batches, then the optimizer, with or without paging."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from transformers.training_args import ParallelMode

from leantrainer.base.batches import Batch
from leantrainer.estimation.dry_run import DryRun, Setup
from leantrainer.estimation.memory_tracker import Usage
from leantrainer.estimation.optimizers import MakeOptimizer
from leantrainer.paging.paging import needs_of
from leantrainer.paging.placement import Needs, Placement, ring_bytes
from leantrainer.schedule.plan import Schedule, Sizes


class CountedSteps:
    """Owns a dry run that has taken its first step, and so has its optimizer's state."""

    def __init__(
        self,
        model: nn.Module,
        setup: Setup,
        make_optimizer: MakeOptimizer,
        first_batch: Batch,
        repeats_layers: bool | None = False,
        evaluates: bool = False,
    ) -> None:
        """`repeats_layers` is the dry run's. With None, the first batch decides it."""
        self.dry_run = DryRun(model, setup)
        self._setup = setup
        if repeats_layers is None:
            self.dry_run.check_repeats(first_batch, evaluates)
        else:
            self.dry_run.repeats_layers = repeats_layers
            self.dry_run.train(first_batch)
        self._optimizing = self.dry_run.optimize(make_optimizer)
        self.weights = self._optimizing.weights
        self._passes: dict[Any, Usage] = {}

    def _train(self, batch: Batch, **how: Any) -> Usage:
        """The batches of one dry run differ only in their shapes."""
        key = (*(getattr(value, "shape", None) for value in batch.values()), *how.items())
        if key not in self._passes:
            self._passes[key] = self.dry_run.train(batch, **how)
        return self._passes[key]

    def sizes(self, batch: Batch, rows: int) -> Sizes | None:
        """What the trainer would measure at the first layer, with all of the stacks as one."""
        self.dry_run.train(batch, Schedule(rows))
        if not (stacks := self.dry_run.sizes):
            return None
        layers = sum(stack.layers for stack in stacks)
        saved = sum(stack.layers * stack.saved for stack in stacks) // layers
        return Sizes(
            rows, layers, saved, sum(stack.layers * stack.input for stack in stacks) // layers
        )

    def needs(self, accumulation: int) -> Needs:
        """What the trainer's choice to page would rest on."""
        args = SimpleNamespace(
            device=torch.device("cpu"),
            fp16=self._setup.autocast == torch.float16,
            bf16=self._setup.autocast == torch.bfloat16,
            gradient_accumulation_steps=accumulation,
            world_size=1,
            parallel_mode=ParallelMode.NOT_PARALLEL,
        )
        return needs_of(args, self.dry_run.model, self.dry_run.optimizer)

    def step(
        self,
        batch: Batch,
        schedule: Schedule | None,
        accumulates: bool,
        placement: Placement | None,
    ) -> Usage:
        """What is on the device."""
        usage = self._train(
            batch,
            schedule=schedule,
            accumulates=accumulates,
            gradient_room=placement.gradients.device if placement else None,
        )
        return (
            self.with_paged_state(usage, placement) if placement else usage.merged(self._optimizing)
        )

    def with_paged_state(self, usage: Usage, placement: Placement | None) -> Usage:
        """The rings stay throughout. The rest of paging's own room is taken only by the update."""
        if placement is None:
            return usage
        rings = ring_bytes(placement.bucket)
        kept = placement.state.device + (rings if self._setup.gpu_arch else 0)
        updating = kept + placement.working - rings
        peaks = (
            usage.peak - usage.optimizer + kept,
            usage.weights + placement.gradients.device + updating,
        )
        return usage._replace(optimizer=updating, peak=max(peaks))
