"""Stands between a model's backbones and the code around them, and has them skip their padding.

The code around sees one call on the whole batch, with outputs of stock's shape.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from accelerate import Accelerator
from torch import nn

from leantrainer.base.overrides import ForwardOverride, wrapped_backward
from leantrainer.base.snapshot import Autocast, ModuleStates, Weights
from leantrainer.base.trees import NotJoinableError, flattened
from leantrainer.base.weight_edits import WeightEdits
from leantrainer.head.joining import gathering_lazily
from leantrainer.head.padded import PaddingNeededError, UnseenReads
from leantrainer.packing.backbone_calls import BackboneCall, Part, join
from leantrainer.packing.backbones import Backbone, find_backbones, without_reentrant_checkpoints
from leantrainer.packing.regrouping import Groups, Regrouping
from leantrainer.report import LeanReport
from leantrainer.schedule.coupling import from_same_buffers


def _run_in_groups(
    backbone: Backbone, module: nn.Module, forward: Any, call: BackboneCall, groups: Groups
) -> Any:
    parts = from_same_buffers(backbone.stateful_buffers(module), groups.parts, NotJoinableError)
    with without_reentrant_checkpoints(backbone.index_of(module)):
        outputs = [forward(**call.cut(part)) for part in parts]
    return join(outputs, groups.parts, groups.token_axes, call.main.shape[1])


class BackboneWrapper:
    """Knows one model's backbones for one run or one evaluation, and is on them only in a step."""

    def __init__(self, model: nn.Module, report: LeanReport) -> None:
        self._backbones = [Backbone(module) for module in find_backbones(model)]
        self.regrouping = Regrouping(report)
        self._unseen_reads = UnseenReads(self.regrouping.note_export)
        self._edits: WeightEdits | None = None
        self._watches_first = self._is_watching = False

    @contextlib.contextmanager
    def around(
        self,
        batch: Mapping[str, Any],
        accelerator: Accelerator,
        edits: WeightEdits | None,
        watches_first: bool,
        keeps_outputs: bool,
    ) -> Iterator[None]:
        """`edits` comes with the user's code. `watches_first` has a step watched, and not cut."""
        regrouping, self._edits, self._watches_first = self.regrouping, edits, watches_first
        regrouping.computed_share = 1.0
        with contextlib.ExitStack() as stack:
            for backbone in self._backbones:  # kept from step to step, they would make a cycle
                stack.enter_context(
                    ForwardOverride(backbone.module, functools.partial(self._call, backbone))
                )
            if torch.cuda.device_count() > 1:  # DataParallel's gather would not see the gaps
                stack.enter_context(gathering_lazily())
            stack.callback(regrouping.abandon_step)
            self._is_watching = (
                watches_first
                and (regrouping.is_skipping or regrouping.should_watch(batch))
                and regrouping.can_watch()
            )
            if self._is_watching:
                stack.enter_context(self._unseen_reads)
                stack.enter_context(wrapped_backward(accelerator, self._backward))
            yield
            regrouping.end_step(keeps_outputs)

    def _backward(self, backward: Any, *args: Any, **kwargs: Any) -> Any:
        with self._unseen_reads.paused():
            return backward(*args, **kwargs)

    def _call(
        self, backbone: Backbone, module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        arguments = dict(zip(backbone.argument_names, args, strict=False)) | kwargs
        if len(arguments) != len(args) + len(kwargs):
            return forward(*args, **kwargs)
        with self._unseen_reads.paused() if self._is_watching else contextlib.nullcontext():
            arguments = self.regrouping.without_gaps(backbone, module, forward, arguments)
            if self.regrouping.mask_with_padding(arguments) is None:
                return forward(**arguments)
            with backbone.alone(module):
                return self._call_padded(backbone, module, forward, BackboneCall(arguments))

    def _call_padded(
        self, backbone: Backbone, module: nn.Module, forward: Any, call: BackboneCall
    ) -> Any:
        regrouping = self.regrouping
        groups = regrouping.groups_for(backbone, module, forward, call)
        if groups is None or call.mask is None:
            return forward(**call.arguments)
        if self._watches_first and not self._is_watching:
            regrouping.missed_a_chance = True
            return forward(**call.arguments)
        # The user's loss may reach the padding in ways that only its gradient shows.
        is_watched = self._watches_first and not regrouping.has_watched
        compute = None if is_watched else self._in_full_later(backbone, module, forward, call)
        try:
            output = (
                _run_in_groups(backbone, module, forward, call, groups)
                if compute
                else forward(**call.arguments)
            )
        except NotJoinableError:
            return forward(**call.arguments)
        if len(flattened(output)) != len(groups.token_axes):  # it is not what was probed
            regrouping.give_up()
            return output if is_watched else forward(**call.arguments)
        regrouping.mark(output, call.mask, groups, compute, self._watches_first)
        return output

    def _in_full_later(
        self, backbone: Backbone, module: nn.Module, forward: Any, call: BackboneCall
    ) -> Callable[[], Any]:
        """The same call with its padding, for when something turns out to read that."""
        has_grad, autocast = torch.is_grad_enabled(), Autocast()
        edits, arguments, weights = self._edits, call.arguments, None
        states = (
            ModuleStates(backbone.index_of(module))
            if edits or backbone.stateful_buffers(module)
            else None
        )
        if edits:
            weights = Weights(backbone.index.weights, edits.may_have_aliases)
            arguments = call.cut(Part(list(range(call.rows))))

        def compute() -> Any:
            if edits and weights and (edits.has_reached_data or weights.have_changed()):
                raise PaddingNeededError(
                    "the loss reads the padding after changing a weight or `.data`"
                )
            with (
                backbone.alone(module),
                torch.set_grad_enabled(has_grad),
                autocast.replayed(),
                states.applied() if states else contextlib.nullcontext(),
            ):
                return forward(**arguments)

        return compute
