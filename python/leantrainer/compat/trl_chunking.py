"""Finds the autograd functions with which TRL chunks a loss past the head, and stands in."""

import contextlib
import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

LOG_PROBABILITIES, DIVERGENCE = "ChunkedLogProbFunction", "ChunkedDivergenceFunction"
_MODULES = {
    LOG_PROBABILITIES: "trl.kernels.chunked_logprob",
    DIVERGENCE: "trl.kernels.chunked_divergence",
}
# Whose code those modules hold when nobody has patched them. A mock is somebody's patch.
_PACKAGES = {"trl", "triton", "torch", "transformers", "accelerate", "packaging"}
_PACKAGES |= sys.stdlib_module_names - {"unittest"}


class Chunked(NamedTuple):
    """One of TRL's functions, as it is at the time of a call."""

    name: str
    apply: Callable[..., Any]
    forward: Callable[..., Any]
    backward: Callable[..., Any]

    def patched_part(self) -> str | None:
        """The name of a method or a helper that is not as TRL shipped it."""
        parts = vars(sys.modules[_MODULES[self.name]]) | self._asdict()
        patched = (name for name, part in parts.items() if name[:2] != "__" and _is_patch(part))
        return next(patched, None)

    def bind(self, *args: Any, **kwargs: Any) -> inspect.BoundArguments:
        """The arguments of `apply`, by their names and with their defaults."""
        _, *parameters = inspect.signature(self.forward).parameters.values()
        arguments = inspect.Signature(parameters).bind(*args, **kwargs)
        arguments.apply_defaults()
        return arguments


def _is_patch(value: Any) -> bool:
    if not callable(value):
        return False
    if type(value) is types.MethodType:
        return _is_patch(value.__func__)
    if type(value) is functools.partial:
        return _is_patch(value.func)
    if type(value) is not types.FunctionType:
        home = value.__module__ if isinstance(value, type) else type(value).__module__
    else:  # functools.wraps hides no globals, and exec in TRL's globals hides no file
        home = value.__globals__.get("__name__", "")
        if home.startswith("trl.") and value.__code__.co_filename != value.__globals__["__file__"]:
            return True
    return home.partition(".")[0] not in _PACKAGES or _is_patch(getattr(value, "__wrapped__", None))


class _StandIn:
    """Takes the place of `apply` in one class. A subclass is the user's, and keeps its own."""

    def __init__(self, owner: Any, replacement: Callable[..., Any]) -> None:
        self._owner, self._replacement = owner, replacement
        self._hidden = inspect.getattr_static(owner, "apply")
        self._is_inherited = "apply" not in vars(owner)

    def __get__(self, _: Any, cls: Any) -> Callable[..., Any]:
        hidden = self._hidden
        apply = hidden.__get__(None, cls) if hasattr(type(hidden), "__get__") else hidden
        if cls is not self._owner:
            return apply
        chunked = Chunked(cls.__name__, apply, cls.forward, cls.backward)
        return functools.partial(self._replacement, chunked)

    def remove(self) -> None:
        if vars(self._owner).get("apply") is not self:
            return  # the script has patched it since, and that stays
        if self._is_inherited:
            del self._owner.apply
        else:
            self._owner.apply = self._hidden


@contextlib.contextmanager
def standing_in(replacement: Callable[..., Any]) -> Iterator[None]:
    """TRL's calls become `replacement(Chunked, *args, **kwargs)`, unless they already have."""
    with contextlib.ExitStack() as stand_ins:
        for name, path in _MODULES.items():
            found: Any = getattr(sys.modules.get(path), name, None)
            is_trls = isinstance(found, type) and (found.__module__, found.__name__) == (path, name)
            if is_trls and not isinstance(vars(found).get("apply"), _StandIn):
                found.apply = stand_in = _StandIn(found, replacement)
                stand_ins.callback(stand_in.remove)
        yield
