"""How many rows a layer takes at a time in one call, and how that call starts again."""

import functools

import torch
from torch import nn

from leantrainer.base.oom import Attempt
from leantrainer.base.snapshot import Buffers, TorchRandomState
from leantrainer.compat import pytorch
from leantrainer.schedule.activations import has_storage
from leantrainer.schedule.coupling import why_rows_are_coupled
from leantrainer.schedule.layer_calls import LayerCall
from leantrainer.schedule.layers import Layer
from leantrainer.schedule.plan import evenly
from leantrainer.schedule.probes import why_rows_differ

Draws = tuple[Layer, torch.Size, bytes]  # a call's random state, as it began


class LayerRun:
    """`module` is the layer's own, or one of DataParallel's replicas."""

    def __init__(
        self,
        layer: Layer,
        module: nn.Module,
        call: LayerCall,
        rows_by_draws: dict[Draws, tuple[int, bool]],
        may_probe: bool,
    ) -> None:
        self.layer, self.module, self.call = layer, module, call
        self.device, self.has_grad = call.main.device, torch.is_grad_enabled()
        self.is_in_checkpoint = pytorch.is_in_checkpoint()  # its passes must save the same tensors
        self.why_whole: str | None = None
        self._may_probe, self._rows_by_draws = may_probe, rows_by_draws
        self._random = TorchRandomState([self.device])
        self._buffers = Buffers(layer.index_of(module).buffers)
        self._limit = layer.stack.limits[self.has_grad]
        # A pass that is repeated with the same random state must draw the same masks.
        self._may_draw = module.training or self.is_in_checkpoint
        fixed = rows_by_draws.get(self._draws) if rows_by_draws and self._may_draw else None
        self.rows, self.cuts_length = fixed or (call.rows, False)
        self._is_fixed = self._has_fixed_length = fixed is not None
        self.has_cut = False
        if self._limit.is_set:
            self.take_at_most(self._limit.rows_for(call.rows, self._row_size))
        if self.rows * self._row_size >= layer.stack.cut_from[self.has_grad]:
            self.cut_length()

    @functools.cached_property
    def _draws(self) -> Draws:
        return self.layer, self.call.main.shape, self._random.as_bytes()

    @property
    def _row_size(self) -> float:
        return self.call.main.numel() / max(self.call.rows, 1)

    @property
    def layer_rows(self) -> int:
        """As a `Schedule` has it."""
        return self.rows if self.rows < self.call.rows else 0

    @property
    def has_drawn(self) -> bool:
        return self._may_draw and self._random.has_moved()

    @property
    def is_repeatable(self) -> bool:
        is_plain = has_storage(self.call.main) or not self.has_grad
        is_known = is_plain and self.call.can_rewind and self.layer.is_known()
        return is_known and not self.is_in_checkpoint

    def take_at_most(self, rows: int) -> None:
        if 0 < rows < self.rows and self.can_split():
            self.rows = rows

    def lower(self, rows: int) -> None:
        """For later calls of this size too."""
        self.rows = evenly(self.call.rows, rows)
        self._limit.lower(self.rows, self._row_size)

    def cut_length(self, remembers: bool = True) -> bool:
        """False if it does already, or may not. It `remembers` for later calls of this size."""
        if self.cuts_length or self._has_fixed_length or not self.is_repeatable:
            return False
        if remembers:
            sizes = self.layer.stack.cut_from
            sizes[self.has_grad] = min(sizes[self.has_grad], self.rows * self._row_size)
        self.cuts_length = True
        return True

    def keep_whole(self, reason: str) -> None:
        self.layer.stack.why_whole[self.call.kind] = reason
        self.rows, self._is_fixed = self.call.rows, True

    def start_again(self) -> None:
        self.call.rewind()
        self._random.restore()
        self._buffers.restore()

    def finish(self) -> None:
        if self.is_in_checkpoint or self.has_drawn:
            self._rows_by_draws[self._draws] = self.rows, self.cuts_length

    def can_split(self) -> bool:
        if self._is_fixed or self.call.rows < 2:
            return False
        with self.call.rewound():  # the layer may have run, and added to its cache
            return self.call.can_rewind and self.layer.is_known() and self._has_separate_rows()

    def _has_separate_rows(self) -> bool:
        layer, call = self.layer, self.call
        verdicts = layer.stack.why_whole
        kind = type(layer.module), self.module.training, call.kind
        reason = why_rows_are_coupled(layer.module) or verdicts.get(call.kind)
        if reason is None and kind not in verdicts and self._may_probe:
            with Attempt(lambda: self.device) as attempt:
                verdicts[kind] = why_rows_differ(self.module, call)
            if attempt.finish():  # two rows do not fit, so the list of known layers has to do
                return call.is_unambiguous
        self.why_whole = reason or verdicts.get(kind)
        return self.why_whole is None
