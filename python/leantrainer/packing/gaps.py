"""Marks the outputs that have gaps, and learns whether the code after a backbone reads those."""

import contextlib
import gc
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from leantrainer.base.overrides import wrapped_backward
from leantrainer.base.snapshot import Autocast, ModuleStates, Weights
from leantrainer.base.trees import flattened
from leantrainer.base.weight_edits import WeightEdits
from leantrainer.head.joining import gathering_lazily
from leantrainer.head.padded import PaddingNeededError, SkippedPadding, UnseenReads
from leantrainer.packing.backbone_calls import BackboneCall
from leantrainer.packing.backbones import Backbone
from leantrainer.packing.packed_layers import OWN
from leantrainer.packing.packed_passes import PackedPass
from leantrainer.packing.savings import Saving
from leantrainer.report import Fallback, LeanReport

LEAVES_GAPS = Saving.ALL & ~Saving.PREFIX


class _Guess(NamedTuple):
    """That nothing will read what one call has skipped."""

    backbone: Backbone
    has_grad: bool
    saving: Saving
    skipped: SkippedPadding


def in_full_later(
    backbone: Backbone,
    module: nn.Module,
    forward: Any,
    call: BackboneCall,
    packed: PackedPass,
    edits: WeightEdits | None,
) -> Callable[[], Any]:
    """The same call unpacked, for when something turns out to read its gaps."""
    has_grad, autocast = torch.is_grad_enabled(), Autocast()
    starts_again = has_grad and Saving.UNREAD in packed.saving  # real tokens share their dropout
    index = backbone.index_of(module)
    states = ModuleStates(index) if edits or index.buffers else None
    weights = edits and Weights(backbone.index.weights, edits.may_have_aliases)
    arguments = call.copied() if edits else call.arguments

    def compute() -> list[Any]:
        if starts_again:
            raise PaddingNeededError("the loss reads positions that have no label")
        if edits and weights and (edits.has_reached_data or weights.have_changed()):
            raise PaddingNeededError(
                "the loss reads the padding after changing a weight or `.data`"
            )
        with (
            torch.set_grad_enabled(has_grad),
            autocast.replayed(),
            states.applied() if states else contextlib.nullcontext(),
        ):
            return flattened(forward(**arguments))

    return compute


class Gaps:
    """Lives for one run or one evaluation.

    What it learns in a step counts from the next, so that two passes of one step are packed alike.
    """

    def __init__(self, report: LeanReport) -> None:
        self._report = report
        self._guesses: list[_Guess] = []
        self._unseen_reads: UnseenReads | None = None  # while a step is watched
        self._watches_first = self._has_skipped = False
        self._had_a_chance = True  # to skip, in the step before

    @contextlib.contextmanager
    def around(self, accelerator: Accelerator, watches_first: bool) -> Iterator[None]:
        """Watching slows a step, so it is kept for one that is likely to have gaps."""
        watches = watches_first and (self._had_a_chance or self._has_skipped)
        self._watches_first, self._had_a_chance, self._guesses = watches_first, False, []
        with contextlib.ExitStack() as stack:
            if torch.cuda.device_count() > 1:  # DataParallel's gather would not see the gaps
                stack.enter_context(gathering_lazily())
            if watches and sys.getprofile() is None:
                stack.callback(setattr, self, "_unseen_reads", None)
                self._unseen_reads = UnseenReads(self._fill_living)
                stack.enter_context(self._unseen_reads)
                stack.enter_context(wrapped_backward(accelerator, self._backward))
            yield

    def unwatched(self) -> contextlib.AbstractContextManager[None]:
        return self._unseen_reads.paused() if self._unseen_reads else contextlib.nullcontext()

    def _backward(self, backward: Any, *args: Any, **kwargs: Any) -> Any:
        with self.unwatched():
            return backward(*args, **kwargs)

    def may_leave(self, backbone: Backbone) -> bool:
        """The user's loss may reach the padding in ways that only its gradient shows."""
        self._had_a_chance = True
        if self._watches_first and not self._unseen_reads and sys.getprofile() is not None:
            reason = "a profiler has the hook with which we watch for reads of it"
            self._report.add_fallback(Fallback("padding", reason, has_cure=False))
        was_watched = any(backbone.is_watched[kind] for kind in backbone.alike)
        return (was_watched and self._unseen_reads is not None) or not self._watches_first

    def mark(
        self,
        backbone: Backbone,
        call: BackboneCall,
        output: Any,
        packed: PackedPass,
        compute: Callable[[], list[Any]] | None,
    ) -> None:
        """Without `compute`, the output has all its values, and is only watched."""
        leaves, all_axes, layout = flattened(output), packed.findings.output_axes, packed.layout
        if not (compute or self._unseen_reads) or len(leaves) != len(all_axes):
            return
        skipped = SkippedPadding(compute)
        self._guesses.append(_Guess(backbone, torch.is_grad_enabled(), packed.saving, skipped))
        given = set(map(id, call.arguments.values()))
        for index, (leaf, axes) in enumerate(zip(leaves, all_axes, strict=True)):
            for axis, side in (
                axes.items() if type(leaf) is Tensor and id(leaf) not in given else ()
            ):
                is_given = layout.is_given if side == OWN else getattr(layout, side).is_computed
                gaps = torch.from_numpy(~is_given[:, -leaf.shape[axis] :])  # a cache may slide
                shape = [len(gaps), *[1] * (leaf.dim() - 1)]
                shape[axis] = gaps.shape[1]
                if gaps.any():
                    skipped.mark(leaf, gaps.view(shape), index, self._watches_first)

    def _fill_living(self) -> None:
        """Some tensor's memory is about to be read. It may be any of those with gaps."""
        for guess in self._guesses:
            if guess.skipped.living():
                guess.skipped.fill()

    def fill_what_is_kept(self) -> None:
        if any(guess.skipped.living() for guess in self._guesses):
            gc.collect()
        self._fill_living()
        for guess in self._guesses:
            guess.skipped.let_go()

    def give_up(self) -> None:
        """After a step that failed for want of what was skipped."""
        self._withdraw(self._guesses, is_expected=False)

    def _withdraw(self, guesses: list[_Guess], is_expected: bool) -> None:
        for backbone, has_grad, saving, _ in guesses:
            is_unread = Saving.UNREAD in saving
            backbone.read[has_grad] |= Saving.UNREAD if is_unread else LEAVES_GAPS
            if not (is_expected or is_unread):
                reason = "the model's result depends on it"
                self._report.add_fallback(Fallback("padding", reason, has_cure=False))
        self._guesses = []

    def end_step(self, keeps_outputs: bool) -> bool:
        """Fills the gaps of what outlives the step. Returns whether any had to be computed."""
        self.fill_what_is_kept()
        wrong = [guess for guess in self._guesses if guess.skipped.is_read]
        for guess in self._guesses:
            guess.backbone.is_watched[guess.has_grad] = True
        if self._guesses:
            self._has_skipped = len(wrong) < len(self._guesses)
        self._withdraw(wrong, is_expected=keeps_outputs)
        return any(guess.skipped.compute for guess in wrong)
