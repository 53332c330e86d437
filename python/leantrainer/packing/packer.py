"""Stands between the backbones of a step and the code around them, and chooses what each skips.

The code around sees one call on the whole batch, with outputs of stock's shape.
"""

import contextlib
import functools
import operator
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor, nn

from leantrainer.base.overrides import ForwardOverride
from leantrainer.base.snapshot import TorchRandomState
from leantrainer.base.trees import flattened
from leantrainer.base.weight_edits import WeightEdits
from leantrainer.compat import pytorch
from leantrainer.head.padded import Padded, completed
from leantrainer.packing.backbone_calls import STATES, STATES_MASK, BackboneCall
from leantrainer.packing.backbones import Backbone, find_backbones
from leantrainer.packing.gaps import LEAVES_GAPS, Gaps, in_full_later
from leantrainer.packing.packed_layers import Mode, positional_names
from leantrainer.packing.packed_passes import PackedPass, RefusalError, refusal_for
from leantrainer.packing.probes import BackboneProbe
from leantrainer.packing.savings import Costs, Saving, Tokens, choose_layout, may_save
from leantrainer.report import Fallback, LeanReport

_PARTS = {
    Saving.PADDING: "padding",
    Saving.PREFIX: "shared prefix",
    Saving.UNREAD: "unread positions",
}


def _probed(
    backbone: Backbone, module: Any, forward: Any, call: BackboneCall, saving: Saving
) -> Any:
    """What a probe finds for `saving`. For none, that is whether the backbone is causal."""
    key = module.training, call.kind, saving
    with backbone.lock:
        if key not in backbone.findings:
            is_causal = bool(saving) and _probed(backbone, module, forward, call, Saving.NONE)
            try:
                probe = BackboneProbe(backbone, module, forward, call)
                found = probe.findings(saving, is_causal) if saving else probe.is_causal()
            except Exception as error:
                raise refusal_for(error, saving.boldest or Saving.ALL) from None
            backbone.findings[key] = found
    return backbone.findings[key]


class Packer:
    """Knows the backbones for one run or one evaluation, and is on them only in a step."""

    def __init__(self, report: LeanReport) -> None:
        self.gaps = Gaps(report)
        self.computed_share = 1.0  # of the positions, in this step's most packed call
        self._report = report
        self._backbones: dict[nn.Module, list[Backbone]] = {}  # by model
        self._labels: Tensor | None = None
        self._edits: WeightEdits | None = None
        self._allowed = Saving.ALL
        self._taken = Saving.NONE  # in this step
        # Each call of this step keeps to its own refusals, so that its repeat draws the same masks.
        self._refused_to: dict[Any, Saving] = {}
        self._has_decoder = False
        self._positions = self._skipped = 0  # in this step

    def expect(self, batch: Any) -> None:
        """The batch or micro-batch that comes next. Its labels suggest what will be read."""
        labels = batch.get("labels") if isinstance(batch, Mapping) else None
        self._labels = labels if type(labels) is Tensor else None

    @contextlib.contextmanager
    def around(
        self,
        models: list[nn.Module],
        batch: Any,
        accelerator: Accelerator,
        edits: WeightEdits | None,
        watches_first: bool,
        keeps_outputs: bool,
    ) -> Iterator[None]:
        """`edits` comes with the user's code. `watches_first` has a step watched, and not cut."""
        self.expect(batch)
        self._edits, self.computed_share, self._taken = edits, 1.0, Saving.NONE
        self._positions = self._skipped = 0
        self._allowed = Saving.ALL & ~Saving.UNREAD if watches_first else Saving.ALL
        self._has_decoder = getattr(getattr(models[0], "config", None), "is_encoder_decoder", False)
        with contextlib.ExitStack() as stack:
            stack.callback(self.expect, None)
            stack.callback(self._refused_to.clear)
            for model in models:
                if model not in self._backbones:
                    self._backbones[model] = list(map(Backbone, find_backbones(model)))
            # The overrides would make a cycle if they were kept from step to step.
            for backbone in {b.module: b for m in models for b in self._backbones[m]}.values():
                wrapper = functools.partial(self._call, backbone)
                stack.enter_context(ForwardOverride(backbone.module, wrapper))
            stack.enter_context(self.gaps.around(accelerator, watches_first))
            yield
            if not self.gaps.end_step(keeps_outputs):
                self._report.skipped.update(name for k, name in _PARTS.items() if k & self._taken)
            else:
                self._skipped = 0
            self._report.work.add_positions(self._positions, self._skipped)

    def _call(
        self, backbone: Backbone, module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        arguments = dict(zip(positional_names(type(module).forward), args, strict=False)) | kwargs
        if len(arguments) != len(args) + len(kwargs) or pytorch.in_func_transform():
            return forward(*args, **kwargs)
        with self.gaps.unwatched():
            if any(type(value) is Padded for value in arguments.values()):
                arguments = self._without_gaps(backbone, module, forward, arguments)
            call = BackboneCall(arguments)
            self._positions += int(np.prod(call.shape)) if call.shape else 0
            costs = Costs(len(backbone.layer_names), backbone.width, _device_of(call))
            if not (costs.is_worth(call.size, call.size, costs.layers) and call.is_text):
                return forward(**arguments)
            may_draw = self._edits and module.training and not backbone.has_dropout
            start = TorchRandomState([costs.device]) if may_draw else None
            output = self._run_best(backbone, module, forward, call, costs)
            backbone.has_dropout |= start is not None and start.has_moved()
            return output

    def _run_best(
        self, backbone: Backbone, module: nn.Module, forward: Any, call: BackboneCall, costs: Costs
    ) -> Any:
        """Tries the boldest savings first."""
        backbone.check_settings()
        allowed = self._allowed_for(backbone, module, call)
        if not (allowed & ~backbone.refused[module.training] or self._refused_to):
            return forward(**call.arguments)
        is_encoder = self._has_decoder and STATES not in dict(call.kind)
        tokens = call.tokens(None if is_encoder else self._labels, Saving.PREFIX in allowed)
        if not may_save(tokens):
            return forward(**call.arguments)
        key = backbone, module.training, tokens.shape, np.asarray(tokens.is_real).tobytes()
        allowed &= ~self._refused_to.setdefault(key, backbone.refused[module.training])
        while allowed:
            try:
                packed = self._plan(backbone, module, forward, call, tokens, allowed, costs)
                if packed is None:
                    break
                return self._run(backbone, module, forward, call, packed)
            except RefusalError as refusal:
                self._refuse(backbone, module, refusal)
                self._refused_to[key] |= refusal.saving or Saving.ALL
                allowed &= ~self._refused_to[key]
        return forward(**call.arguments)

    def _allowed_for(self, backbone: Backbone, module: Any, call: BackboneCall) -> Saving:
        barred = functools.reduce(operator.or_, (backbone.read[kind] for kind in backbone.alike))
        wants_states = call.arguments.get("output_hidden_states") or getattr(
            module.config, "output_hidden_states", False
        )
        if wants_states:  # a gradient at those would not be each row's own
            barred |= Saving.PREFIX | Saving.UNREAD
        return self._allowed & ~barred

    def _refuse(self, backbone: Backbone, module: nn.Module, refusal: RefusalError) -> None:
        backbone.refused[module.training] |= refusal.saving
        part = _PARTS.get(refusal.saving, "padding")
        self._report.add_fallback(Fallback(part, refusal.reason, has_cure=False))

    def _plan(
        self,
        backbone: Backbone,
        module: nn.Module,
        forward: Any,
        call: BackboneCall,
        tokens: Tokens,
        allowed: Saving,
        costs: Costs,
    ) -> PackedPass | None:
        # Nothing is probed unless even a causal model would gain.
        is_causal = backbone.findings.get((module.training, call.kind, Saving.NONE), True)
        layout, saving = choose_layout(tokens, allowed, is_causal, costs)
        if not saving:
            return None
        if reason := backbone.why_not_packed():
            if saving & Saving.PADDING:
                self._report.add_fallback(Fallback("padding", reason, has_cure=False))
            return None
        if _probed(backbone, module, forward, call, Saving.NONE) != is_causal:
            return self._plan(backbone, module, forward, call, tokens, allowed, costs)
        findings = _probed(backbone, module, forward, call, saving)
        return PackedPass(backbone, layout, saving, findings)

    def _run(
        self, backbone: Backbone, module: Any, forward: Any, call: BackboneCall, packed: PackedPass
    ) -> Any:
        has_gaps = bool(packed.saving & LEAVES_GAPS)
        if has_gaps and not self.gaps.may_leave(backbone):
            output = forward(**call.arguments)
            self.gaps.mark(backbone, call, output, packed, None)
            return output
        later = has_gaps and in_full_later(backbone, module, forward, call, packed, self._edits)
        output = packed.run(module, forward, call)
        if len(flattened(output)) != len(packed.findings.output_axes):
            raise RefusalError(packed.saving.boldest, "its outputs change with the batch")
        if later:
            self.gaps.mark(backbone, call, output, packed, later)
        own = packed.layout.own
        self.computed_share = min(self.computed_share, len(own) / own.rows.size)
        self._taken |= packed.saving
        self._skipped += own.rows.size - len(own)
        if packed.saving & Saving.PADDING and any(
            form.mode is not Mode.PACKED for form in packed.findings.forms.values()
        ):
            reason = "some layers cannot take packed rows, so only their linear modules skip it"
            self._report.add_fallback(Fallback("padding in attention", reason, has_cure=False))
        return output

    def _without_gaps(
        self, backbone: Backbone, module: nn.Module, forward: Any, arguments: dict[str, Any]
    ) -> dict[str, Any]:
        """A decoder may take an encoder's states as they are, if it is seen to mask their gaps."""
        states, mask = arguments.get(STATES), arguments.get(STATES_MASK)
        if (
            type(states) is Padded
            and isinstance(mask, Tensor)
            and mask.shape == states.shape[:2]
            and not backbone.why_not_packed()
        ):
            is_hidden = (mask == 0) & mask.any(1, keepdim=True)
            # A view would keep the states alive, which counts as a wish to read them later.
            masked = arguments | {STATES: completed(states, is_hidden).clone()}
            with contextlib.suppress(RefusalError):
                _probed(backbone, module, forward, BackboneCall(masked), Saving.ENCODER)
                arguments = masked
        return {name: completed(value) for name, value in arguments.items()}


def _device_of(call: BackboneCall) -> torch.device:
    return getattr(call.main, "device", torch.device("cpu"))
