"""Runs one layer on the rows of a layout. Its arguments and its output keep stock's shapes."""

import contextlib
import copy
import enum
import functools
import inspect
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import transformers
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from leantrainer.base.overrides import ForwardOverride
from leantrainer.base.trees import combined, flattened
from leantrainer.compat.hugging_face import is_cache, wrapped_attention
from leantrainer.packing.attention import Pairs, ragged
from leantrainer.packing.row_maps import Layout, RowMap
from leantrainer.schedule.layer_calls import Arguments, call_with

OWN, ENCODER = "own", "encoder"
Axes = dict[int, str]  # those of a tensor that run along positions, and whose positions they are
_MASKS = ("attention_mask", "attn_mask", "encoder_attention_mask")
_pack_again: ContextVar[Callable[[], Any] | None] = ContextVar("pack_again", default=None)


class MisfitError(Exception):
    """A layer's call is not like the one that was probed."""


class Mode(enum.Enum):
    """From the best to the most general."""

    PACKED = enum.auto()  # the layer sees one row, which holds all the computed tokens
    CROPPED = enum.auto()  # as below, without the columns that no row needs
    LINEARS = enum.auto()  # only its linear modules see packed rows


class LayerForm(NamedTuple):
    """How one layer is run, as a probe has found."""

    mode: Mode
    axes: dict[int | str, list[Axes]]  # of each leaf of each argument
    linears: dict[str, str]  # by name, whose positions they take
    late_linears: frozenset[str] = frozenset()  # no other position depends on their results


def linear_modules(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The outermost ones, so that an adapter is packed together with its base."""
    for name, child in module.named_children():
        if isinstance(getattr(child, "base_layer", child), nn.Linear | Conv1D):
            yield prefix + name, child
        else:
            yield from linear_modules(child, f"{prefix}{name}.")


@functools.lru_cache(256)
def positional_names(method: Any) -> list[str]:
    parameters = list(inspect.signature(method).parameters.values())[1:]
    return [item.name for item in parameters if item.kind is item.POSITIONAL_OR_KEYWORD]


def main_key(arguments: Arguments) -> int | str | None:
    return next((key for key, value in arguments.items() if isinstance(value, Tensor)), None)


def main_output(output: Any) -> Tensor:
    return output if isinstance(output, Tensor) else output[0]


def with_main_output(output: Any, states: Tensor) -> Any:
    return states if isinstance(output, Tensor) else type(output)([states, *output[1:]])


class _PackedCache:
    """The real cache gets stock's shapes. It was empty, so attention needs nothing more from it."""

    def __init__(self, cache: Any, row_map: RowMap) -> None:
        self._cache, self._row_map = cache, row_map

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        whole = (self._row_map.unpack(x.transpose(1, 2)).transpose(1, 2) for x in (keys, values))
        self._cache.update(*whole, *args, **kwargs)
        return keys, values

    def get_seq_length(self, layer: int) -> int:
        return self._cache.get_seq_length(layer)


def _packed_cache(cache: Any, layout: Layout, row_map: RowMap | None) -> Any:
    if type(cache) is transformers.EncoderDecoderCache:
        pair = copy.copy(cache)
        pair.self_attention_cache = _packed_cache(cache.self_attention_cache, layout, layout.own)
        pair.cross_attention_cache = _packed_cache(
            cache.cross_attention_cache, layout, layout.encoder
        )
        return pair
    if type(cache) is not transformers.DynamicCache or row_map is None:
        raise MisfitError
    return _PackedCache(cache, row_map)


def _on_each_tensor(
    change: Callable[[Tensor, Axes], Tensor], value: Any, axes: list[Axes], layout: Layout
) -> Any:
    if not any(axes) and not isinstance(value, Tensor):
        return value
    if is_cache(value) or len(flattened(value)) != len(axes):
        raise MisfitError
    each = iter(axes)

    def checked(leaf: Any) -> Any:
        if not (found := next(each)) or leaf is None:
            return leaf
        lengths = {axis: getattr(layout, side).shape[1] for axis, side in found.items()}
        if any(leaf.shape[axis : axis + 1] != (length,) for axis, length in lengths.items()):
            raise MisfitError
        return change(leaf, found)

    return combined(checked, value)


def _packed_tensor(layout: Layout, tensor: Tensor, axes: Axes) -> Tensor:
    """The axis before that of the positions is the batch's, where there is one."""
    if len(axes) > 1:
        raise MisfitError
    ((axis, side),) = axes.items()
    row_map = getattr(layout, side)
    if axis == 0:
        return _packed_tensor(layout, tensor.unsqueeze(0), {1: side}).squeeze(0)
    if tensor.shape[axis - 1] not in (1, row_map.shape[0]):
        raise MisfitError

    def pack() -> Tensor:
        states = tensor.movedim((axis - 1, axis), (0, 1))
        packed = row_map.pack(states.expand(*row_map.shape, *states.shape[2:]))
        return packed.movedim((0, 1), (axis - 1, axis))

    return layout.made_from(tensor, side, pack) if side == OWN else pack()


def _packed_argument(name: str, value: Any, axes: list[Axes], layout: Layout) -> Any:
    is_cross = "encoder" in name or "cross" in name
    if value is None:
        is_mask = name in _MASKS and not (is_cross and layout.encoder is None)
        return Pairs(None, layout, is_cross) if is_mask else None
    if isinstance(value, Tensor) and value.dim() == 4 and ("mask" in name or "bias" in name):
        keys = layout.encoder if is_cross else layout.own
        if keys is None or value.shape[-1] != keys.shape[1]:
            raise MisfitError
        return Pairs(value, layout, is_cross)
    if is_cache(value):
        return _packed_cache(value, layout, layout.own)
    return _on_each_tensor(functools.partial(_packed_tensor, layout), value, axes, layout)


def _cropped_argument(value: Any, axes: list[Axes], layout: Layout) -> Any:
    def crop(tensor: Tensor, found: Axes) -> Tensor:
        for axis, side in found.items():
            tensor = tensor.narrow(axis, 0, getattr(layout.cropped, side).shape[1])
        return tensor

    if is_cache(value):
        raise MisfitError
    return _on_each_tensor(crop, value, axes, layout)


def _on_rows(row_map: RowMap, _: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs or len(args) != 1 or args[0].shape[:-1] != row_map.shape:
        return forward(*args, **kwargs)
    return row_map.unpack(forward(row_map.pack(args[0])))


@contextlib.contextmanager
def _packed_parts(
    module: nn.Module, row_maps: dict[str, RowMap], is_ragged: bool
) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        token = _pack_again.set(functools.partial(_packed_parts, module, row_maps, is_ragged))
        stack.callback(_pack_again.reset, token)
        if is_ragged:
            stack.enter_context(wrapped_attention(ragged))
        for name, row_map in row_maps.items():
            if not row_map.saves_nothing:
                wrapper = functools.partial(_on_rows, row_map)
                stack.enter_context(ForwardOverride(module.get_submodule(name), wrapper))
        yield


def packed_as_now(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a checkpoint inside a packed layer, whose second pass comes after that layer's call."""
    pack_again = _pack_again.get()

    def run(*args: Any, **kwargs: Any) -> Any:
        with pack_again() if pack_again and not _pack_again.get() else contextlib.nullcontext():
            return function(*args, **kwargs)

    return run


def _run_linears(
    module: nn.Module, forward: Any, arguments: Arguments, form: LayerForm, layout: Layout
) -> Any:
    row_maps = {name: getattr(layout, side) for name, side in form.linears.items()}
    row_maps |= dict.fromkeys(form.late_linears, layout.read_positions)
    with _packed_parts(module, row_maps, is_ragged=False):
        return call_with(forward, arguments)


def _with_stock_shapes(output: Any, states: Tensor, given: Arguments, arguments: Arguments) -> Any:
    """Beside its states a layer may hand on an argument, as T5's does its bias."""
    originals = {id(value): arguments[key] for key, value in given.items()} | {id(None): None}
    if isinstance(output, Tensor):
        return states
    if not all(id(item) in originals for item in output[1:]):
        raise MisfitError
    return type(output)([states, *(originals[id(item)] for item in output[1:])])


def run_layer(
    module: nn.Module, forward: Any, arguments: Arguments, form: LayerForm, layout: Layout
) -> Any:
    key = main_key(arguments)
    if key is None or arguments.keys() != form.axes.keys():
        raise MisfitError
    main = arguments[key]
    if main.shape[:-1] != layout.own.shape:
        raise MisfitError
    is_whole = all(side.saves_nothing for side in (layout.own, layout.encoder) if side)
    if is_whole or form.mode is Mode.LINEARS:
        return _run_linears(module, forward, arguments, form, layout)
    if form.mode is Mode.CROPPED:
        given = {k: _cropped_argument(v, form.axes[k], layout) for k, v in arguments.items()}
        output = _run_linears(module, forward, given, form, layout.cropped)
        packed = layout.cropped.own.pack(main_output(output))
    else:
        names = dict(enumerate(positional_names(type(module).forward)))
        given = {
            k: layout.own.pack(v)
            if k == key
            else _packed_argument(names.get(k, str(k)), v, form.axes[k], layout)  # type: ignore[arg-type]
            for k, v in arguments.items()
        }
        late = dict.fromkeys(form.late_linears, layout.read_rows)
        with _packed_parts(module, late, is_ragged=True):
            output = call_with(forward, given)
        packed = main_output(output)
    return _with_stock_shapes(output, layout.own.unpack(packed), given, arguments)
