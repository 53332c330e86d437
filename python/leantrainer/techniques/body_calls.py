"""Cuts the arguments of a transformers body by rows and by length, and joins its outputs."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from leantrainer.compat.hugging_face import is_cache, is_cache_part, is_growing_cache

_MAIN_INPUTS = ("input_ids", "inputs_embeds", "pixel_values", "input_values", "input_features")
_TEXT_INPUTS = _MAIN_INPUTS[:2]
_PER_TOKEN = {
    *(*_TEXT_INPUTS, "attention_mask", "token_type_ids", "position_ids", "cache_position"),
    *("global_attention_mask", "bbox"),
}
_SHARED_BY_ROWS = {"cache_position"}


class NotJoinableError(Exception):
    """The parts' outputs do not make up the output of the whole."""


class Part(NamedTuple):
    rows: list[int]
    length: int | None = None  # None keeps the padding


def combined(function: Callable[..., Any], *trees: Any) -> Any:
    """New containers and caches like the first tree's, around `function` of each set of leaves."""
    first = trees[0]
    is_object = is_cache_part(first)
    if not (is_object or isinstance(first, Mapping | list | tuple)):
        return function(*trees)
    contents = [vars(tree) if is_object else tree for tree in trees]
    if any(type(tree) is not type(first) for tree in trees) or len(set(map(len, contents))) > 1:
        raise NotJoinableError
    if isinstance(first, list | tuple):
        items = [combined(function, *group) for group in zip(*trees, strict=True)]
        return type(first)(*items) if hasattr(first, "_fields") else type(first)(items)
    result = copy.copy(first)
    for key in contents[0]:
        value = combined(function, *(content[key] for content in contents))
        (vars(result) if is_object else result)[key] = value
    return result


def flattened(tree: Any) -> list[Any]:
    found: list[Any] = []
    combined(lambda leaf: found.append(leaf) or leaf, tree)  # type: ignore[func-returns-value]
    return found


def is_array(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0 and value.shape != (0,)


def as_it_is_now(tree: Any) -> Any:
    """A copy that a later call cannot change through a list, a dict or a cache."""
    if is_cache(tree) and not is_growing_cache(tree):  # it is written to in place
        return combined(lambda leaf: leaf.clone() if is_array(leaf) else leaf, tree)
    if type(tree) in (dict, tuple):
        items = tree.items() if isinstance(tree, dict) else enumerate(tree)
        copies = {key: as_it_is_now(value) for key, value in items}
        return copies if isinstance(tree, dict) else tuple(copies.values())
    return combined(lambda leaf: leaf, tree)


def _is_python_column(value: Any, rows: int) -> bool:
    """It may hold a number or a name for each row, and nothing says so."""
    is_column = type(value) in (list, tuple) and len(value) == rows > 1
    return is_column and not any(map(is_array, flattened(value)))


class BodyCall:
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
    def size(self) -> int:
        """What its activations grow with."""
        return (
            self.main.numel() if self.main is not None else sum(t.numel() for _, t in self.tensors)
        )

    @property
    def can_run_again(self) -> bool:
        return all(map(is_growing_cache, self.caches.values()))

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
        """Copies, so that the body may change them."""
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
    """`token_axes` has an entry for each leaf, if the parts were trimmed from `length`."""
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
