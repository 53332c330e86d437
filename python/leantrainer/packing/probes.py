"""Checks a backbone against its own unpacked pass, and finds how each of its layers can be packed.

A small made-up batch goes through all the layers. Some layers change their ways with the length, so
two real rows of each new length go through each kind of layer as well.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from leantrainer.base.oom import is_out_of_memory
from leantrainer.base.overrides import ForwardOverride, beneath_all
from leantrainer.base.trees import as_it_is_now, flattened, is_array
from leantrainer.compat.hugging_face import forward_slot, has_plain_attention, is_cache
from leantrainer.packing.attention import SDPA_ARGUMENTS
from leantrainer.packing.backbone_calls import (
    SMALL_ENCODER_LENGTH,
    SMALL_LENGTH,
    SMALL_ROWS,
    STATES,
    BackboneCall,
)
from leantrainer.packing.backbones import Backbone
from leantrainer.packing.packed_layers import (
    ENCODER,
    OWN,
    Axes,
    LayerForm,
    Mode,
    linear_modules,
    main_key,
    main_output,
    run_layer,
    with_main_output,
)
from leantrainer.packing.row_maps import Flags, Layout, on_device
from leantrainer.packing.savings import Saving, choose_layout
from leantrainer.schedule.layer_calls import Arguments, LayerCall, call_with
from leantrainer.schedule.probes import DiffersError, Probe

_SIDES = {SMALL_LENGTH: OWN, SMALL_ENCODER_LENGTH: ENCODER}


class Findings(NamedTuple):
    forms: dict[str, LayerForm]  # by the layer's name. Any other runs as it is
    output_axes: list[Axes]  # of each leaf


def _axes_of(leaf: Any) -> Axes:
    sizes = leaf.shape if isinstance(leaf, Tensor) else ()
    return {axis: _SIDES[size] for axis, size in enumerate(sizes) if size in _SIDES}


def _at(states: Tensor, positions: Flags, axis: int = 1) -> Tensor:
    return states.movedim(axis, 1)[on_device(positions, states.device)]


def _replaced(states: Tensor, kept: Flags, other: Tensor | float) -> Tensor:
    return states.where(on_device(kept, states.device)[..., None], other)


def _scrambled(states: Tensor, kept: Flags) -> Tensor:
    return _replaced(states, kept, 1 - states.flip(-1))


class _CountsPositions(TorchFunctionMode):
    """Refuses a layer that numbers its tokens before attention. It may use only large numbers."""

    def __init__(self, rows: int) -> None:
        super().__init__()
        self._rows, self._has_attended = rows, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        name = getattr(func, "__name__", "")
        self._has_attended |= "softmax" in name or "attention" in name
        if name == "arange" and len(result) == self._rows and not self._has_attended:
            raise DiffersError
        return result


class _LooksAhead(TorchFunctionMode):
    """Sees it in the attention itself, where no weight that is still zero can hide it."""

    is_seen = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), getattr(func, "__name__", "")
        weights = result if name == "softmax" and result.dim() >= 3 else None
        if name == "scaled_dot_product_attention":
            options = dict(zip(SDPA_ARGUMENTS, args, strict=False)) | (kwargs or {})
            key = options["key"]
            identity = torch.eye(key.shape[-2]).to(key).expand(*key.shape[:-1], -1)
            weights = func(**options | {"value": identity.contiguous(), "dropout_p": 0.0})
        if weights is not None and weights.shape[-2:] == (SMALL_LENGTH, SMALL_LENGTH):
            self.is_seen |= bool(weights.triu(1).any())
        return result


class _LayerTrial:
    """One call of one layer, which is tried in each mode."""

    def __init__(
        self, probe: Probe, module: nn.Module, forward: Any, arguments: Arguments, layout: Layout
    ) -> None:
        self._probe, self._module, self._forward, self._layout = probe, module, forward, layout
        self._arguments, self._key = as_it_is_now(arguments), main_key(arguments) or 0
        self._sides: dict[str, set[str | None]] = {}
        with self._on_linears(self._note_input, [name for name, _ in linear_modules(module)]):
            self.output = call_with(forward, arguments)
        self._caches = flattened([value for value in arguments.values() if is_cache(value)])

    def _on_linears(self, wrapper: Any, names: list[str]) -> contextlib.ExitStack:
        stack = contextlib.ExitStack()
        for name in names:
            linear = self._module.get_submodule(name)
            stack.enter_context(ForwardOverride(linear, functools.partial(wrapper, name)))
        return stack

    def _note_input(self, name: str, _: Any, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_plain = len(args) == 1 and args[0].dim() == 3 and len(args[0]) == SMALL_ROWS
        self._sides.setdefault(name, set()).add(_SIDES.get(args[0].shape[1]) if is_plain else None)
        return forward(*args, **kwargs)

    def _run(self, form: LayerForm, changes: Arguments) -> tuple[Tensor, Arguments]:
        arguments = as_it_is_now(self._arguments) | changes
        output = run_layer(self._module, self._forward, arguments, form, self._layout)
        return main_output(output), arguments

    def _check(self, form: LayerForm) -> None:
        layout, computed = self._layout, self._layout.own.is_computed
        with _CountsPositions(len(layout.own) if form.mode is Mode.PACKED else -1):
            found, arguments = self._run(form, {})
        given = layout.is_given if form.late_linears else computed
        self._probe.compare(_at(main_output(self.output), given), _at(found, given))
        caches = flattened([value for value in arguments.values() if is_cache(value)])
        for expected, leaf in zip(self._caches, caches, strict=True):
            for axis, side in _axes_of(expected).items():
                positions = getattr(layout, side).is_computed
                self._probe.compare(_at(expected, positions, axis), _at(leaf, positions, axis))
        if form.mode is Mode.PACKED:  # NaN crosses even a weight that is still zero
            rows = layout.own.rows
            poisoned = _replaced(self._arguments[self._key], np.isin(rows, rows[1]), torch.nan)
            found, _ = self._run(form, {self._key: poisoned})
            if _at(found, ~np.isin(rows, rows[0])).isnan().any():
                raise DiffersError

    def holds(self, form: LayerForm) -> bool:
        try:
            self._check(form)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return False
        return True

    def forms(self, may_pack: bool) -> Iterator[LayerForm]:
        axes = {
            key: [] if is_cache(value) else list(map(_axes_of, flattened(value)))
            for key, value in self._arguments.items()
        }
        linears = {
            name: side for name, (side, *others) in self._sides.items() if side and not others
        }
        return (LayerForm(mode, axes, linears) for mode in Mode if may_pack or mode != Mode.PACKED)

    def is_late(self, name: str) -> bool:
        """Whether the positions that are read do without this linear module's other results."""
        parts = self._module.get_submodule(name).modules()
        if any(isinstance(part, nn.Dropout) and part.training and part.p for part in parts):
            return False  # a batch without padding keeps stock's draws
        is_read = self._layout.is_given

        def poison(_: str, linear: Any, forward: Any, states: Tensor) -> Tensor:
            return _replaced(forward(states), is_read, torch.nan)

        with self._on_linears(poison, [name]):
            output = call_with(self._forward, as_it_is_now(self._arguments))
        return not _at(main_output(output), is_read).isnan().any()


class BackboneProbe:
    """Runs small calls like one real call."""

    def __init__(self, backbone: Backbone, module: Any, forward: Any, call: BackboneCall) -> None:
        self._backbone, self._module, self._forward, self._call = backbone, module, forward, call
        self._probe = Probe(module, [call.main])

    def _run(self, arguments: dict[str, Any], around_layer: Callable[..., Any]) -> Any:
        def wrapper(name: str, layer: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
            return around_layer(name, layer, forward, dict(enumerate(args)) | kwargs)

        def run() -> Any:
            for part in self._module.modules():  # whose attributes are copies for now
                if (own := vars(part).get(slot := forward_slot(part))) is not None:
                    vars(part)[slot] = beneath_all(own)
            with self._backbone.with_layers(self._module, wrapper):
                return self._forward(**BackboneCall(arguments).copied())

        return self._probe.run(run)

    def _run_plainly(self, arguments: dict[str, Any]) -> Any:
        return self._run(arguments, lambda _, __, forward, given: call_with(forward, given))

    def is_causal(self) -> bool:
        """Whether other tokens at the end change only the states at the end."""
        words = self._backbone.words
        one, other = (self._call.small(Saving.NONE, words, seed=seed)[0] for seed in (0, 1))
        other.main[:, :4] = one.main[:, :4]
        name = next(name for name, value in one.arguments.items() if value is one.main)
        with _LooksAhead() as ahead:
            first = flattened(self._run_plainly(one.arguments))[0]
        second = flattened(self._run_plainly(one.arguments | {name: other.main}))[0]
        if ahead.is_seen or first.shape[:2] != one.shape or torch.equal(first, second):
            return False
        try:
            self._probe.compare_unread(first[:, :4], second[:, :4])
        except DiffersError:
            return False
        return True

    def findings(self, saving: Saving, is_causal: bool) -> Findings:
        """Raises DiffersError if any result depends on what `saving` would skip."""
        call, labels = self._call.small(saving, self._backbone.words, is_causal)
        layout, _ = choose_layout(call.tokens(labels, True), saving, is_causal, None)
        order: list[str] = []
        forms: dict[str, LayerForm] = {}

        def note_order(name: str, _: nn.Module, forward: Any, arguments: Arguments) -> Any:
            order.append(name)
            return call_with(forward, arguments)

        expected = flattened(self._run(call.arguments, note_order))
        self._check_pooling(call, expected, len(order), is_causal)
        arguments = dict(call.arguments)
        if layout.encoder:
            arguments[STATES] = _scrambled(arguments[STATES], layout.encoder.is_computed)
        last = order[-1] if Saving.UNREAD in saving and order.count(order[-1]) == 1 else None
        trying = functools.partial(self._try_layer, layout, last, forms)
        found = flattened(self._run(arguments, trying))
        if not forms or (Saving.UNREAD in saving and not (last and forms[last].late_linears)):
            raise DiffersError
        for one, other in zip(expected, found, strict=True):
            axes = _axes_of(one)
            if len(axes) > 1 or (is_array(one) and len(one) != SMALL_ROWS):
                raise DiffersError  # attention maps, or a router's logits
            for axis, side in axes.items():
                given = layout.is_given if side == OWN else getattr(layout, side).is_computed
                one, other = _at(one, given, axis), _at(other, given, axis)
            self._probe.compare_unread(one, other)
        return Findings(forms, list(map(_axes_of, expected)))

    def _check_pooling(
        self, call: BackboneCall, expected: list[Any], count: int, is_causal: bool
    ) -> None:
        """Only the first position may be pooled. CLIP takes one that follows from the tokens."""
        pooled = [at for at, leaf in enumerate(expected) if is_array(leaf) and leaf.dim() == 2]
        if not pooled:
            return
        if is_causal:
            raise DiffersError
        is_first = np.broadcast_to(np.arange(SMALL_LENGTH) == 0, call.shape).copy()

        calls: list[str] = []

        def spoil(name: str, _: nn.Module, forward: Any, arguments: Arguments) -> Any:
            output = call_with(forward, arguments)
            calls.append(name)
            if len(calls) < count:
                return output
            return with_main_output(output, _replaced(main_output(output), is_first, torch.nan))

        found = flattened(self._run(call.arguments, spoil))
        if any(found[at].isnan().any() for at in pooled):
            raise DiffersError

    def _try_layer(
        self,
        layout: Layout,
        last: str | None,
        forms: dict[str, LayerForm],
        name: str,
        module: nn.Module,
        forward: Any,
        arguments: Arguments,
    ) -> Any:
        """Also spoils what the layer would skip, to show whether anything goes on to read it."""
        key, computed = main_key(arguments), layout.own.is_computed
        if key is None or arguments[key].shape[:-1] != layout.own.shape:
            return call_with(forward, arguments)
        arguments[key] = _scrambled(arguments[key], computed)
        trial = _LayerTrial(self._probe, module, forward, arguments, layout)
        tried = [forms[name]] if name in forms else trial.forms(has_plain_attention(self._module))
        if (form := next(filter(trial.holds, tried), None)) is None:
            raise DiffersError
        if name == last:
            own = (linear for linear, side in form.linears.items() if side == OWN)
            form = form._replace(late_linears=frozenset(filter(trial.is_late, own)))
            if not trial.holds(form):
                raise DiffersError
        forms[name] = form
        given = layout.is_given if name == last else computed
        return with_main_output(trial.output, _scrambled(main_output(trial.output), given))


def check_real_rows(
    module: nn.Module, forward: Any, arguments: Arguments, form: LayerForm, layout: Layout
) -> None:
    """Compares the row that packing changes most, behind another row, with its unpacked self."""
    key: Any = main_key(arguments)
    own = layout.own
    is_source = np.isin(np.arange(own.rows.size), own.sources).reshape(own.shape)
    kept = is_source.sum(1)
    row = int(np.minimum(kept, own.shape[1] - kept).argmax())
    owners = own.sources[own.rows[row][own.is_computed[row]]] // own.shape[1]
    rows = [int(owners[0]) if owners[0] != row else int(kept.argmax()), row]
    alone, probe = [row], Probe(module, [arguments[key]])
    if arguments.get("alibi") is not None:  # its rows share an axis with the heads
        rows = alone = list(range(own.shape[0]))

    def run(chosen: list[int], how: Callable[[Arguments], Any]) -> Tensor:
        call = LayerCall(lambda *a, **k: how(dict(enumerate(a)) | k), arguments, key, {})
        return main_output(probe.run(call.copy_of_rows(chosen).run))[-len(alone) :]

    def scrambled(given: Arguments) -> Any:
        states = _scrambled(given[key], own.is_computed[alone])
        return call_with(forward, given | {key: states})

    given = (layout.is_given if form.late_linears else own.is_computed)[alone]
    expected = _at(run(alone, functools.partial(call_with, forward)), given)
    if not own.is_computed[row].all():
        probe.compare_unread(expected, _at(run(alone, scrambled), given))
    packed = run(rows, lambda given: run_layer(module, forward, given, form, layout.of_rows(rows)))
    probe.compare(expected, _at(packed, given))
