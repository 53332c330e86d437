"""DataParallel cannot copy a model that does not fit, so its shares of a batch take turns."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

from torch import nn

from leantrainer.compat.rebinding import swapped


def _scatter(scatter: Any, args: Any, kwargs: Any, devices: Sequence[int]) -> Any:
    return scatter(args, kwargs, [devices[0]] * len(devices))


def _apply(replicas: Sequence[nn.Module], args: Sequence[Any], kwargs: Sequence[Any]) -> list[Any]:
    return [model(*a, **k) for model, a, k in zip(replicas, args, kwargs, strict=True)]


def shares_in_turn(parallel: nn.DataParallel[Any]) -> contextlib.ExitStack:
    """The batch is cut and the outputs are joined as in stock, so the loss is the same."""
    stack = contextlib.ExitStack()
    stack.enter_context(swapped(parallel, "scatter", functools.partial(_scatter, parallel.scatter)))
    stack.enter_context(swapped(parallel, "replicate", lambda model, ids: [model] * len(ids)))
    stack.enter_context(swapped(parallel, "parallel_apply", _apply))
    return stack
