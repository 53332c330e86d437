"""Cuts the arguments of a transformers backbone by rows and by length, and joins its outputs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from leantrainer.base.trees import NotJoinableError, combined, flattened, is_array
from leantrainer.compat.hugging_face import is_cache

_MAIN_INPUTS = ("input_ids", "inputs_embeds", "pixel_values", "input_values", "input_features")
_TEXT_INPUTS = _MAIN_INPUTS[:2]
_PER_TOKEN = {
    *(*_TEXT_INPUTS, "attention_mask", "token_type_ids", "position_ids", "cache_position"),
    *("global_attention_mask", "bbox"),
}
_SHARED_BY_ROWS = {"cache_position"}


class Part(NamedTuple):
    rows: list[int]
    length: int | None = None  # None keeps the padding


def _is_python_column(value: Any, rows: int) -> bool:
    """It may hold a number or a name for each row, and nothing says so."""
    is_column = type(value) in (list, tuple) and len(value) == rows > 1
    return is_column and not any(map(is_array, flattened(value)))


class BackboneCall:
    """The arguments of one call by name. `rows` is 0 if they cannot be cut into rows."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        self.arguments = arguments
        self.caches = {name: value for name, value in arguments.items() if is_cache(value)}
        name = next((name for name in _MAIN_INPUTS if is_array(arguments.get(name))), "")
        self.is_text = name in _TEXT_INPUTS
        self.main: Any = arguments[name] if name else None
        self.rows: int = arguments[name].shape[0] if name else 0
        self.tensors = [
            (name, leaf)
            for name, value in arguments.items()
            if value is not None
            for leaf in ((value,) if isinstance(value, Tensor) else flattened(value))
            if is_array(leaf)
        ]
        if not all(self._has_rows(name, tensor) for name, tensor in self.tensors):
            self.rows = 0
        if any(_is_python_column(value, self.rows) for value in arguments.values()):
            self.rows = 0

    @staticmethod
    def _row_axis(name: str, tensor: Tensor) -> int:
        return int(name == "position_ids" and tensor.ndim == 3)  # an image's are (3, rows, length)

    def _has_rows(self, name: str, tensor: Tensor) -> bool:
        if tensor.layout != torch.strided or tensor.is_nested:
            return False
        rows = tensor.shape[self._row_axis(name, tensor)]
        return name in _SHARED_BY_ROWS or (rows in (1, self.rows) and "head_mask" not in name)

    @property
    def mask(self) -> Tensor | None:
        """Of a text's padding, where each position has its own entry."""
        mask = self.arguments.get("attention_mask")
        is_plain = self.rows and self.is_text and not self.caches and isinstance(mask, Tensor)
        return mask if is_plain and mask.shape == self.main.shape[:2] else None  # type: ignore[union-attr]

    @property
    def kind(self) -> tuple[Any, ...]:
        """What decides which outputs there are."""
        given = ((name, value) for name, value in self.arguments.items() if value is not None)
        return tuple((name, value if isinstance(value, bool) else None) for name, value in given)

    def cut(self, part: Part) -> dict[str, Any]:
        """Copies, so that the backbone may change them."""
        rows = torch.tensor(part.rows, device=self.main.device)

        def cut_tensor(name: str, tensor: Any) -> Any:
            if not is_array(tensor):
                return tensor
            axis = self._row_axis(name, tensor)
            if part.length is not None and name in _PER_TOKEN:
                tensor = tensor.narrow(min(axis + 1, tensor.ndim - 1), 0, part.length)
            if name in _SHARED_BY_ROWS or tensor.shape[axis] != self.rows:
                return tensor.clone()
            return tensor.index_select(axis, rows.to(tensor.device))

        return {
            name: combined(lambda leaf, name=name: cut_tensor(name, leaf), value)
            for name, value in self.arguments.items()
        }


def _widened(tensor: Tensor, axis: int, length: int) -> Tensor:
    """Filled with copies of a real state, which no later operation turns into NaN."""
    shape = list(tensor.shape)
    shape[axis] = length - shape[axis]
    return torch.cat([tensor, tensor.detach().narrow(axis, 0, 1).expand(shape)], axis)


def join(
    outputs: Sequence[Any], parts: Sequence[Part], token_axes: Sequence[int | None], length: int
) -> Any:
    """`token_axes` has an entry for each leaf. The parts were trimmed from `length`."""
    order = [row for part in parts for row in part.rows]
    places = None if order == sorted(order) else torch.tensor(order, device="cpu").argsort()
    axes = iter(token_axes)
    joined: dict[int, Any] = {}  # one tensor may be two outputs

    def join_leaf(first: Any, *others: Any) -> Any:
        axis, leaves = next(axes, None), [first, *others]
        if not is_array(first):
            is_same = torch.equal if isinstance(first, Tensor) else lambda a, b: a is b or a == b
            if getattr(first, "requires_grad", False) or not all(is_same(first, x) for x in others):
                raise NotJoinableError  # a figure of the whole batch
            return first
        if id(first) not in joined:
            if axis is not None:
                leaves = [_widened(leaf, axis, length) for leaf in leaves]
            shapes = {
                (len(leaf) / len(part.rows), leaf.shape[1:]) if is_array(leaf) else None
                for leaf, part in zip(leaves, parts, strict=True)
            }
            if len(shapes) > 1 or len(first) % len(parts[0].rows):
                raise NotJoinableError
            whole = torch.cat(leaves)
            joined[id(first)] = whole if places is None else whole[places.to(whole.device)]
        return joined[id(first)]

    return combined(join_leaf, *outputs)
