"""Walks the arguments and outputs of a model's parts, caches included."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from leantrainer.compat.hugging_face import is_cache, is_cache_part, is_growing_cache


class NotJoinableError(Exception):
    """The parts' outputs do not make up the output of the whole."""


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
        return combined(lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else leaf, tree)
    if type(tree) in (dict, tuple):
        items = tree.items() if isinstance(tree, dict) else enumerate(tree)
        copies = {key: as_it_is_now(value) for key, value in items}
        return copies if isinstance(tree, dict) else tuple(copies.values())
    return combined(lambda leaf: leaf, tree)
