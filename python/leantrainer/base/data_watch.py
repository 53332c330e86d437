"""Sees the user's code reach for a tensor's `.data`, through which no version counts a change."""

import sys
import weakref
from typing import Any, Protocol

import torch
from torch import Tensor

from leantrainer.base.known_code import is_library


class Listener(Protocol):
    def on_data(self, tensor: Tensor) -> None:
        """Comes before the user's code gets or replaces the tensor's data."""


_STOCK: Any = Tensor.data
_listeners: "weakref.WeakSet[Listener]" = weakref.WeakSet()


def _tell(tensor: Tensor) -> None:
    caller = str(sys._getframe(2).f_globals.get("__name__"))
    # Libraries read `.data` in every pass, but torch's utilities edit it for the user.
    if not is_library(caller) or caller.startswith("torch.nn."):
        for listener in list(_listeners):
            listener.on_data(tensor)


def _get(tensor: Tensor) -> Tensor:
    _tell(tensor)
    return _STOCK.__get__(tensor)


def _set(tensor: Tensor, value: Any) -> None:
    _tell(tensor)
    # torch would copy the metadata of a lazy tensor of ours, without asking it for its values.
    if str(type(value).__module__).startswith("leantrainer."):
        value = value.data
        if check := getattr(value, "check_can_back", None):
            check(tensor)
    _STOCK.__set__(tensor, value)


def listen(listener: Listener) -> None:
    _listeners.add(listener)
    if "data" not in vars(Tensor):
        torch.Tensor.data = property(_get, _set)  # type: ignore[assignment]


def stop(listener: Listener) -> None:
    _listeners.discard(listener)
    if not _listeners and getattr(vars(Tensor).get("data"), "fget", None) is _get:
        del torch.Tensor.data
