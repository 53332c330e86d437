"""Runs a library's function with other globals, so that nothing shared is patched."""

import types
from collections.abc import Callable, Mapping
from typing import Any


def _replaced(names: Mapping[str, Any], path: str, value: Any) -> dict[str, Any]:
    name, _, rest = path.partition(".")
    if rest and name in names:
        value = types.SimpleNamespace(**_replaced(vars(names[name]), rest, value))
    return {**names, name: value} if name in names else dict(names)


def rebound(function: Any, replacements: Mapping[str, Any]) -> Callable[..., Any]:
    """The same code, in which each dotted name that it has, such as "torch.load", is replaced."""
    namespace = function.__globals__
    for path, value in replacements.items():
        namespace = _replaced(namespace, path, value)
    copy = types.FunctionType(
        function.__code__, namespace, function.__name__, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
