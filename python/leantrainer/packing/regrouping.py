"""Decides whether a backbone's call may skip its padding, and marks the outputs that lack it."""

import gc
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from leantrainer.base.gauges import free_bytes
from leantrainer.base.oom import is_out_of_memory
from leantrainer.base.trees import flattened
from leantrainer.head.padded import Padded, SkippedPadding, completed
from leantrainer.packing.backbone_calls import BackboneCall, Part
from leantrainer.packing.backbones import Backbone
from leantrainer.packing.length_groups import length_groups, row_lengths
from leantrainer.packing.probes import check_masked_states, check_padding
from leantrainer.report import Fallback, LeanReport
from leantrainer.schedule.probes import DiffersError

_DEPENDS = "the model's result depends on it"
_STATES, _STATES_MASK = "encoder_hidden_states", "encoder_attention_mask"


class Groups(NamedTuple):
    parts: list[Part]
    token_axes: list[int | None]  # for each leaf of the output


class Regrouping:
    """Learns, over one run or one evaluation, where padding may be skipped.

    What it learns in a step counts from the next, so that two passes of one step are grouped alike.
    """

    def __init__(self, report: LeanReport) -> None:
        self._report = report
        self._verdicts: dict[Any, Any] = {}  # a kind of call -> a probe's finding, or why not
        self._skipped: list[SkippedPadding] = []
        self.computed_share = 1.0  # of the positions, in this step's most padded call
        self.is_read = False  # by the code after the backbone
        self.wants_to_watch: bool | None = None  # None until the first step has been seen
        self.missed_a_chance = False  # this step had padding to skip, and was not watched
        self.has_watched = False  # a step that computed its padding, and did not read it

    def _probed(self, key: Any, check: Callable[[], Any]) -> Any:
        if key not in self._verdicts:
            try:
                self._verdicts[key] = check()
            except DiffersError:
                self._verdicts[key] = _DEPENDS
            except Exception as error:  # the call itself will raise whatever is really wrong
                if is_out_of_memory(error):
                    return "there was no room to check the model without it"
                self._verdicts[key] = f"trying the model without it raised {error!r}"
        return self._verdicts[key]

    @property
    def is_skipping(self) -> bool:
        return self.has_watched and not self.is_read

    def should_watch(self, batch: Any) -> bool:
        """Watching slows a step, so it is kept for one that is likely to have padding."""
        if self.wants_to_watch is not None:
            return self.wants_to_watch
        masks = (
            (value for key, value in batch.items() if "mask" in str(key))
            if isinstance(batch, Mapping)
            else ()
        )
        return any(self.mask_with_padding({"attention_mask": mask}) is not None for mask in masks)

    def can_watch(self) -> bool:
        if sys.getprofile() is not None:
            reason = "a profiler has the hook with which we watch for reads of it"
            self._report.add_fallback(Fallback("padding", reason, has_cure=False))
        return sys.getprofile() is None

    def note_export(self) -> None:
        """Some tensor's memory is about to be read. It may be any of those with gaps."""
        for skipped in self._skipped:
            if skipped.living():
                skipped.fill()

    def give_up(self) -> None:
        self.is_read = True
        self._report.add_fallback(Fallback("padding", _DEPENDS, has_cure=False))

    def mask_with_padding(self, arguments: dict[str, Any]) -> Tensor | None:
        """A first look, cheap enough for every call."""
        mask = arguments.get("attention_mask")
        if self.is_read or not (isinstance(mask, Tensor) and mask.dim() == 2 and mask.numel()):
            return None
        return None if all(mask.select(1, -1).tolist()) else mask

    def groups_for(
        self, backbone: Backbone, module: nn.Module, forward: Any, call: BackboneCall
    ) -> Groups | None:
        mask = call.mask
        if mask is None:
            return None
        lengths, padded = row_lengths(mask), mask.shape[1]
        parts = length_groups(lengths, padded, backbone.width, mask.device)
        # Each group's gradients wait for the last group's, beside those of earlier batches.
        if (
            len(parts) > 1
            and torch.is_grad_enabled()
            and free_bytes(mask.device) < 2 * backbone.index.trained_bytes()
        ):
            parts = length_groups(
                [max(lengths)] * len(lengths), padded, backbone.width, mask.device
            )
        if not parts:
            return None
        shortest = min(lengths)
        key = (
            backbone,
            module.training,
            call.kind,
            (padded - 1).bit_length(),
            shortest.bit_length(),
        )
        finding = self._verdicts.get(key)
        if not isinstance(finding, str) and not (finding := backbone.why_padding_counts(padded)):
            row = lengths.index(shortest)
            finding = self._probed(key, lambda: check_padding(module, forward, call, row, shortest))
        if isinstance(finding, str):
            self._report.add_fallback(Fallback("padding", finding, has_cure=False))
            return None
        return Groups(parts, finding)

    def mark(
        self,
        output: Any,
        mask: Tensor,
        groups: Groups,
        compute: Callable[[], Any] | None,
        watches_gradient: bool,
    ) -> None:
        """`compute` gives the output with its padding. Without it, `output` already has that."""
        skipped = SkippedPadding(compute and (lambda: flattened(compute())))
        self._skipped.append(skipped)
        if compute:
            computed = sum(len(part.rows) * (part.length or 0) for part in groups.parts)
            self.computed_share = min(self.computed_share, computed / mask.numel())
        for index, (leaf, axis) in enumerate(
            zip(flattened(output), groups.token_axes, strict=True)
        ):
            if axis is not None and type(leaf) is Tensor:
                shape = [len(mask), *[1] * (leaf.dim() - 1)]
                shape[axis] = mask.shape[1]
                gaps = (mask == 0).to(leaf.device).view(shape)
                skipped.mark(leaf, gaps, index, watches_gradient)

    def without_gaps(
        self, backbone: Backbone, module: nn.Module, forward: Any, arguments: dict[str, Any]
    ) -> dict[str, Any]:
        """A decoder may take an encoder's states as they are, if it is seen to mask their gaps."""
        if not any(type(value) is Padded for value in arguments.values()):
            return arguments
        states, mask = arguments.get(_STATES), arguments.get(_STATES_MASK)
        if type(states) is Padded and isinstance(mask, Tensor) and mask.shape == states.shape[:2]:
            unused = (mask == 0) & mask.any(1, keepdim=True)
            call = BackboneCall(arguments | {_STATES: completed(states, unused)})

            def check() -> None:
                check_masked_states(module, forward, call, _STATES, _STATES_MASK)

            if (
                call.rows
                and backbone.is_known()
                and self._probed((backbone, _STATES), check) is None
            ):
                arguments = call.arguments
        return {name: completed(value) for name, value in arguments.items()}

    def fill_what_is_kept(self) -> None:
        if any(skipped.living() for skipped in self._skipped):
            gc.collect()
        for skipped in self._skipped:
            if skipped.living():
                skipped.fill()
                skipped.let_go()

    def end_step(self, is_expected: bool) -> None:
        """Computes the padding of what outlives the step. Predictions are `is_expected` to."""
        self.fill_what_is_kept()
        if any(skipped.is_read for skipped in self._skipped):
            self.is_read = True
            if not is_expected:
                self.give_up()
        elif self._skipped:
            self.has_watched = True
            self._report.trimmed_batches += any(skipped.compute for skipped in self._skipped)
        self.wants_to_watch = self.missed_a_chance and not (self.is_read or self.has_watched)
        self.missed_a_chance = False
        self.abandon_step()

    def abandon_step(self) -> None:
        self._skipped = []
