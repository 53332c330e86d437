"""One pass of a backbone with packed layers."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from leantrainer.base.oom import is_out_of_memory
from leantrainer.base.overrides import beneath_all, with_innermost
from leantrainer.base.snapshot import Buffers, TorchRandomState
from leantrainer.packing.backbone_calls import BackboneCall
from leantrainer.packing.backbones import Backbone
from leantrainer.packing.packed_layers import LayerForm, MisfitError, run_layer
from leantrainer.packing.probes import Findings, check_real_rows
from leantrainer.packing.row_maps import Layout
from leantrainer.packing.savings import Saving
from leantrainer.schedule.layer_calls import Arguments, call_with


class RefusalError(Exception):
    """The pass must start again without `saving`. With none, nothing was learnt."""

    def __init__(self, saving: Saving, reason: str) -> None:
        self.saving, self.reason = saving, reason


def refusal_for(error: Exception, saving: Saving) -> RefusalError:
    """The unpacked call will raise whatever is really wrong."""
    if is_out_of_memory(error):
        return RefusalError(Saving.NONE, "there was no room to check the model without it")
    if not error.args:
        return RefusalError(saving, "the model's result depends on it")
    return RefusalError(saving, f"trying the model without it raised {error!r}")


def _run_rows(
    module: nn.Module,
    form: LayerForm,
    layout: Layout,
    forward: Any,
    /,
    *args: Any,
    packed_batch_rows: Tensor,
    **kwargs: Any,
) -> Any:
    """Beneath the schedule, which may cut the call into rows, and those numbers with it."""
    arguments = dict(enumerate(args)) | kwargs
    try:
        part = layout.of_rows(packed_batch_rows[:, 0].tolist())
        return run_layer(module, forward, arguments, form, part)
    except MisfitError:
        return call_with(forward, arguments)


class PackedPass:
    """It outlives its forward pass where backward runs layers again."""

    def __init__(
        self, backbone: Backbone, layout: Layout, saving: Saving, findings: Findings
    ) -> None:
        self.layout, self.saving, self.findings = layout, saving, findings
        self._backbone = backbone
        self._rows = torch.arange(layout.own.shape[0], device="cpu")[:, None]
        self._start: TorchRandomState | None = None  # only while the forward pass runs

    def run(self, module: nn.Module, forward: Any, call: BackboneCall) -> Any:
        start = self._start = TorchRandomState([call.main.device])
        buffers = Buffers(self._backbone.index_of(module).buffers)
        try:
            with self._backbone.with_layers(module, self._call_layer):
                return forward(**call.arguments)
        except RefusalError:
            start.restore()
            buffers.restore()
            raise
        finally:
            self._start = None

    def _call_layer(
        self, name: str, module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        form = self.findings.forms.get(name)
        if form is None or (self.saving == Saving.UNREAD and not form.late_linears):
            return forward(*args, **kwargs)
        if self._start:
            self._check_once(module, forward, dict(enumerate(args)) | kwargs, form)
        packed = with_innermost(forward, functools.partial(_run_rows, module, form, self.layout))
        output = packed(*args, **kwargs, packed_batch_rows=self._rows)
        if self._start and Saving.PREFIX in self.saving and self._start.has_moved():
            raise RefusalError(Saving.PREFIX, "each row has its own dropout")
        return output

    def _check_once(
        self, module: nn.Module, forward: Any, arguments: Arguments, form: LayerForm
    ) -> None:
        parts = tuple(map(type, module.children()))
        kind = type(module), parts, form.mode, bool(form.late_linears), module.training
        key = kind, self.saving, self.layout.own.shape[1].bit_length()
        if key not in self._backbone.findings:
            try:
                with self._backbone.lock, torch.no_grad():
                    check_real_rows(module, beneath_all(forward), arguments, form, self.layout)
            except Exception as error:
                raise refusal_for(error, self.saving.boldest) from None
            self._backbone.findings[key] = None
