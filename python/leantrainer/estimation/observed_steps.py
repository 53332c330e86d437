"""What a step gained, part by part, from the sizes that the run itself has seen.

Nothing here runs a step again, so it serves those that hold the user's code.
"""

from dataclasses import replace
from typing import NamedTuple

from torch import nn

from leantrainer.base.known_code import user_parts
from leantrainer.estimation.dry_run import DryRun, Setup
from leantrainer.estimation.made_up_batches import MadeUpBatches
from leantrainer.estimation.tasks import model_and_task
from leantrainer.paging.placement import Placement
from leantrainer.report.entries import Gain
from leantrainer.schedule.plan import Schedule, Sizes

_NOTABLE_SHARE = 0.01


class MeasuredLayers(NamedTuple):
    """The schedule's sizes for one whole batch, with the first layer of a stack for all of it."""

    step: int
    batch_size: int  # in numbers
    layers: float  # that each row goes through
    saved: int  # by all of them
    inputs: int  # which is all that they keep when they are recomputed
    are_packed: bool
    are_fused: bool
    largest: Sizes

    @classmethod
    def of(
        cls,
        passes: list[Sizes],
        step: int,
        batch_size: int,
        micro_batches: int,
        are_packed: bool,
        are_fused: bool,
    ) -> "MeasuredLayers":
        saved = sum(item.layers * item.saved for item in passes)
        inputs = sum(item.layers * item.input for item in passes)
        layers = sum(item.layers for item in passes) / micro_batches
        largest = max(passes, key=lambda item: item.layers * item.saved)
        return cls(step, batch_size, layers, saved, inputs, are_packed, are_fused, largest)

    def held(self, saved: float, recomputed_share: float) -> float:
        """At the end of forward, or while backward runs a layer again."""
        kept = (1 - recomputed_share) * saved + recomputed_share * self.inputs
        return max(kept, self.inputs + saved / self.layers) if recomputed_share else kept


class ObservedStep(NamedTuple):
    """How the run took one batch."""

    batch_size: int  # in numbers
    rows_share: float  # that a micro-batch has
    computed_share: float  # of the positions
    recomputed_share: float  # of the layers
    stock_recomputes: bool
    has_fused_layers: bool
    unbuilt_logits: int  # of one micro-batch
    placement: Placement | None
    measured: MeasuredLayers | None  # most lately, and on all the positions if it ever was
    saved: int | None  # by the layers, if this very batch was measured

    @property
    def hides_packing(self) -> bool:
        """Whether positions were skipped, and what they would have taken is not known."""
        return self.computed_share < 1 and (self.measured is None or self.measured.are_packed)

    @property
    def involves_fused_layers(self) -> bool:
        return self.has_fused_layers or bool(self.measured and self.measured.are_fused)

    def gains(self, scratch: int, fused_share: float | None) -> tuple[Gain, ...]:
        """`fused_share` is what a fused layer keeps of stock's activations, if that is known."""
        found = (self._logits(scratch), self._activations(fused_share), self._paging())
        return tuple(
            gain
            for gain in found
            if gain and abs(gain.stock_bytes - gain.lean_bytes) > _NOTABLE_SHARE * gain.stock_bytes
        )

    def _logits(self, scratch: int) -> Gain:
        stock, lean = int(self.unbuilt_logits / self.rows_share), min(self.unbuilt_logits, scratch)
        source = "They were never built whole. Ours is the most they took, and stock's the least."
        return Gain("Logits", stock, lean, source)

    def _activations(self, fused_share: float | None) -> Gain | None:
        if (measured := self.measured) is None:
            return None
        share = fused_share or 1.0
        unfused = measured.saved / share if measured.are_fused else measured.saved
        scale = self.batch_size / measured.batch_size if measured.batch_size else 1
        computed_share = 1 if self.hides_packing else self.computed_share
        ours = unfused * computed_share * (share if self.has_fused_layers else 1)
        ours = ours if self.saved is None else self.saved / scale
        stock = scale * measured.held(unfused, self.stock_recomputes)
        lean = scale * measured.held(ours, self.recomputed_share) * self.rows_share
        source = f"One layer was measured in step {measured.step}, and the rest is scaled from it."
        if self.saved is None and computed_share < 1:
            source += " Ours may be too low, since attention keeps something of skipped tokens."
        if fused_share:
            source += " The fused layers' saving is included."
        if lean > stock and self.stock_recomputes:
            source += (
                " Memory was free, so it was used to skip stock's recomputation and save time."
            )
        return Gain("Activations", int(stock), int(lean), source)

    def _paging(self) -> Gain | None:
        if (placement := self.placement) is None:
            return None
        stock = sum(placement.gradients) + sum(placement.state)
        source = "Counted from the weights' shapes. The rest is paged."
        lean = placement.device + placement.working
        return Gain("Gradients and optimizer state", stock, lean, source)


def count_fused_share(model: nn.Module, setup: Setup, sizes: Sizes) -> float | None:
    """From copies of the model alone, without data. None if it has modules of the user's."""
    assert setup.lean is not None
    length = sizes.tokens // sizes.rows
    batch = MadeUpBatches(model, model_and_task(model, None)[1], length)(sizes.rows, length)
    saved = []
    for fuses in (True, False):
        dry_run = DryRun(model, setup._replace(lean=replace(setup.lean, fuse_layers=fuses)))
        if next(user_parts(dry_run.model), None) is not None:
            return None
        dry_run.train(batch, Schedule(sizes.rows))
        saved.append(sum(item.layers * item.saved for item in dry_run.sizes))
    return saved[0] / saved[1] if saved[0] < saved[1] else None
