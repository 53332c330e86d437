"""Puts our own in place of a library's names: in a copy of one function, or for a while."""

import contextlib
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any


def _replaced(names: Mapping[str, Any], path: str, value: Any) -> dict[str, Any]:
    name, _, rest = path.partition(".")
    if rest and name in names:
        value = types.SimpleNamespace(**_replaced(vars(names[name]), rest, value))
    return {**names, name: value} if name in names else dict(names)


def _copy(function: Any, namespace: dict[str, Any], closure: Any) -> Callable[..., Any]:
    copy = types.FunctionType(
        function.__code__, namespace, function.__name__, function.__defaults__, closure
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def rebound(function: Any, replacements: Mapping[str, Any]) -> Callable[..., Any]:
    """The same code, in which each dotted name that it has, such as "torch.load", is replaced."""
    namespace = function.__globals__
    for path, value in replacements.items():
        namespace = _replaced(namespace, path, value)
    return _copy(function, namespace, function.__closure__)


def rebound_below_decorators(function: Any, replacements: Mapping[str, Any]) -> Any:
    """The same for a decorated function, whose wrappers hold what they wrap in their closures."""
    if (wrapped := getattr(function, "__wrapped__", None)) is None:
        return rebound(function, replacements)
    inner = types.CellType(rebound_below_decorators(wrapped, replacements))
    cells = tuple(
        inner if cell.cell_contents is wrapped else cell for cell in function.__closure__ or ()
    )
    return _copy(function, function.__globals__, cells)


@contextlib.contextmanager
def swapped(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Sets an attribute of an instance, a class or a module. One that was inherited is so again."""
    was_own, previous = name in vars(owner), vars(owner).get(name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if was_own:
            setattr(owner, name, previous)
        else:
            delattr(owner, name)
