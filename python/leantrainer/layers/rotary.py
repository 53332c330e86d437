"""Runs an attention module's own `forward`, with our kernel for its rotary function."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from leantrainer.base.known_code import is_known
from leantrainer.compat.hugging_face import function_behind
from leantrainer.compat.rebinding import rebound_below_decorators
from leantrainer.layers.recognition import is_close, is_stock_code, smoothly, trial
from leantrainer.ops import layer_formulas, layer_kernels
from leantrainer.ops.operands import autocast_dtype

_RESHAPING = ("unsqueeze", "shape", "getitem", "cat")


def rotary_functions(forward: Any) -> dict[str, Any]:
    """The global functions of `forward` that take two tensors, and then `cos` and `sin`."""
    inner, found = inspect.unwrap(forward), {}
    for name in inner.__code__.co_names if is_stock_code(inner) and is_known(forward) else ():
        function = function_behind(inner.__globals__.get(name))
        if is_stock_code(function) and function.__code__.co_varnames[2:4] == ("cos", "sin"):
            helpers = map(function.__globals__.get, function.__code__.co_names)
            if all(map(is_known, filter(callable, helpers))):
                found[name] = function
    return found


class _Rotary:
    """Stands in for one of those functions, in each kind of call where it is seen to be ours."""

    def __init__(
        self, stock: Callable[..., Any], has_cache: bool, note: Callable[[], None]
    ) -> None:
        self._stock, self._has_cache, self._note = stock, has_cache, note
        self._dtypes: dict[Any, list[torch.dtype] | None] = {}  # of the results, by kind of call

    def _probe(self, kinds: tuple[Any, ...], options: Any, keywords: Any) -> Any:
        def call(*tensors: Tensor) -> Any:
            return self._stock(*tensors, *options, **dict(keywords))

        with trial() as random:
            starts = (2, 4, 5), (2, 3, 5), (2, 5), (2, 5)
            tensors = [random(*s, width) for s, (width, _) in zip(starts, kinds, strict=True)]
            results = smoothly(call, *tensors, also=_RESHAPING)
            expected = [layer_formulas.rotary(input, *tensors[2:]) for input in tensors[:2]]
            if (
                type(results) is tuple
                and len(results) == 2
                and all(map(is_close, results, expected))
            ):
                narrow = (x.to(dtype) for x, (_, dtype) in zip(tensors, kinds, strict=True))
                return [result.dtype for result in call(*narrow)]
        return None

    def _result_dtypes(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tensors, options = args[:4], args[4:]
        if [type(x) is Tensor and x.dim() for x in tensors] != [4, 4, 3, 3]:
            return None
        query, key, cos, sin = tensors
        is_usual = (
            layer_kernels.takes(*tensors)
            and not (cos.requires_grad or sin.requires_grad)
            and (cos.shape, cos.dtype) == (sin.shape, sin.dtype)
            and all(len(cos) in (1, len(x)) and cos.shape[1] == x.shape[2] for x in (query, key))
            and all(x is None or type(x) is int for x in (*options, *kwargs.values()))
        )
        if not is_usual:
            return None
        kind = tuple((x.shape[-1], x.dtype) for x in tensors), options, tuple(kwargs.items())
        if kind not in self._dtypes:
            self._dtypes[kind] = self._probe(*kind)
        return self._dtypes[kind]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not (dtypes := self._result_dtypes(args, kwargs)):
            return self._stock(*args, **kwargs)
        self._note()
        # Under autocast stock's result is fp32, which attention rounds again and a cache keeps.
        narrow = None if self._has_cache else autocast_dtype(args[0].device)
        cos, sin = args[2:4]
        return tuple(
            layer_kernels.rotary(input, cos, sin, narrow if input.dtype == narrow else dtype)
            for input, dtype in zip(args[:2], dtypes, strict=True)
        )


class RotaryForwards:
    """Copies of the classes' `forward`, each of which lasts until one of its globals changes."""

    def __init__(self, note: Callable[[], None]) -> None:
        self._stand_in = functools.partial(_Rotary, note=note)
        self._copies: dict[Any, tuple[dict[str, Any], dict[str, Any], Any]] = {}

    def of(self, forward: Any, has_cache: bool) -> Any:
        known = self._copies.get((forward, has_cache))
        if known is None or known[0] != known[1]:
            namespace = inspect.unwrap(forward).__globals__
            functions = rotary_functions(forward).items()
            names = {name: self._stand_in(function, has_cache) for name, function in functions}
            copy = rebound_below_decorators(forward, names) if names else forward
            known = self._copies[forward, has_cache] = namespace, namespace.copy(), copy
        return known[2]
