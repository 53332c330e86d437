"""Whether a layer would run the libraries' code alone, of which fused code may skip some calls."""

import itertools
import types
from typing import Any

import torch
from torch import Tensor, nn

from leantrainer.base.known_code import is_known, user_parts
from leantrainer.base.snapshot import ModuleIndex
from leantrainer.compat import pytorch
from leantrainer.compat.sharding import unit_mixins
from leantrainer.layers.recognition import SMOOTH

# Each function of torch's that fused code may leave uncalled, as a home and a name.
_SKIPPED: list[tuple[Any, str]] = [
    (home, name)
    for home in (torch, nn.functional, Tensor)
    for name in (*SMOOTH, "linear", "dropout", "layer_norm", "cat")
    if callable(getattr(home, name, None))
]
_SKIPPED.append((nn.Module, "__call__"))
_UNPATCHED = [function for function in itertools.starmap(getattr, _SKIPPED) if is_known(function)]


def is_watched() -> bool:
    """Whether a patch of torch, a mode or a hook on every module may change the calls we skip."""
    is_patched = list(itertools.starmap(getattr, _SKIPPED)) != _UNPATCHED
    return is_patched or not all(
        map(is_known, (*pytorch.global_hooks(), *pytorch.function_modes()))
    )


def _is_patch(name: str, value: Any) -> bool:
    is_method = isinstance(value, types.FunctionType) and name != "__init__"
    return is_method and not is_known(value)


class LayerCode:
    """One layer's modules, hooks and methods. They are searched only when they have changed."""

    def __init__(self, layer: nn.Module) -> None:
        self._layer = layer
        self._search()

    def _search(self) -> None:
        self._index = ModuleIndex(self._layer)
        self._types = list(map(type, self._index.modules))
        classes = {base for cls in set(self._types) for base in cls.__mro__}
        classes -= set(unit_mixins())  # its setters look like patches, and no call runs them
        self._tables = list(map(vars, classes - set(nn.Module.__mro__)))
        self._copies = list(map(dict, self._tables))
        is_patched = any(_is_patch(*item) for table in self._copies for item in table.items())
        self._is_stock = not is_patched and next(user_parts(self._layer), None) is None

    def is_stock(self) -> bool:
        index = self._index
        if not (
            vars(self._layer) is index.attributes[0]  # a probe lends it copies
            and self._types == list(map(type, index.modules))
            and self._tables == self._copies
            and index.is_current()
        ):
            self._search()
        return self._is_stock
