"""Keeps predictions lazy, or on the disk, when a metric converts them for NumPy or torch."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from leantrainer.compat.rebinding import swapped
from leantrainer.evaluation.lazy.array import LazyArray, view_in
from leantrainer.evaluation.lazy.tensor import LazyTensor
from leantrainer.evaluation.storage import LIKELY_COPIES
from leantrainer.ops.temporaries import LARGE_BYTES

Converter = Callable[..., Any]


def _is_large_array(value: Any) -> bool:
    is_native = type(value) is np.ndarray and value.dtype.kind in "biuf" and value.dtype.isnative
    return is_native and value.nbytes >= LARGE_BYTES and value.flags.writeable


def _to_tensor(stock: Converter, copies: bool, /, *args: Any, **kwargs: Any) -> Any:
    """Takes torch's own steps in the open, where a lazy tensor or the spilling can see them."""
    data: Any = args[0] if args else None
    if type(data) in (list, tuple) and data and type(data[0]) is LazyArray:
        # torch would ask the rows for one value at a time.
        return stock(np.stack(data), *args[1:], **kwargs)
    is_ours = type(data) in (LazyArray, LazyTensor) or (copies and _is_large_array(data))
    if not is_ours or kwargs.get("requires_grad") or kwargs.get("pin_memory"):
        return stock(*args, **kwargs)
    sample: Any
    if type(data) is LazyTensor:
        sample = torch.empty(0, dtype=data.dtype, device=data.device)
    else:
        sample = np.empty(0, data.dtype)
        data = LazyTensor(view_in(data)) if type(data) is LazyArray else torch.from_numpy(data)
    like = stock(sample, *args[1:], **kwargs)
    return data.to(like.device, like.dtype, copy=copies)


def _to_array(stock: Converter, copies: bool, /, *args: Any, **kwargs: Any) -> Any:
    """Lazy predictions stay lazy unless the real array and its likely copies fit in RAM."""
    data = args[0] if args else None
    if type(data) is not LazyArray or kwargs.get("ndmin"):
        return stock(*args, **kwargs)
    head = view_in(data).stored.head
    if data.nbytes <= head.tile_bytes or LIKELY_COPIES * data.nbytes <= head.memory_room():
        return stock(*args, **kwargs)
    like = stock(np.empty(0, data.dtype), *args[1:], **kwargs)
    copy = kwargs.get("copy", copies)  # SciPy passes one of NumPy's copy modes
    return data.astype(like.dtype, copy=getattr(copy, "value", copy) == 1)


class _Conversions(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (torch.tensor, torch.as_tensor, torch.asarray):
            copies = func is torch.tensor or bool(kwargs.get("copy"))
            return _to_tensor(func, copies, *args, **kwargs)
        return func(*args, **kwargs)


# These ask neither their argument nor a mode what to do: (module, name, ours, whether it copies).
_UNHOOKED = [
    (torch, "from_numpy", _to_tensor, False),
    *((np, name, _to_array, name == "array") for name in ("array", "asarray", "asanyarray")),
]


def converting(has_lazy: bool) -> contextlib.ExitStack:
    with contextlib.ExitStack() as stack:
        stack.enter_context(_Conversions())
        for module, name, ours, copies in _UNHOOKED if has_lazy else ():
            stock = getattr(module, name)
            converter = functools.wraps(stock)(functools.partial(ours, stock, copies))
            stack.enter_context(swapped(module, name, converter))
        return stack.pop_all()
