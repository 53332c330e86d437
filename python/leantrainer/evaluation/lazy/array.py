"""Lazy predictions as NumPy sees them."""

import functools
import inspect
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.lib.mixins import NDArrayOperatorsMixin
from torch import Tensor

from leantrainer.base.nested import map_leaves
from leantrainer.base.sizes import format_size
from leantrainer.evaluation.lazy import indexing, rowwise
from leantrainer.evaluation.lazy.rowwise import Operand
from leantrainer.evaluation.lazy.views import View

_ELEMENTWISE = {np.where, np.clip, np.nan_to_num, np.round, np.around, np.isclose}
# A reduction over the classes and more -> what finishes it, once each row has been reduced.
_FINISHED_BY: dict[Any, Any] = {
    **{f: f for f in (np.sum, np.mean, np.max, np.min, np.amax, np.amin, np.any, np.all)},
    **{f: f for f in (np.nansum, np.nanmax, np.nanmin)},
    np.count_nonzero: np.sum,
}
_ALONG_AN_AXIS = {
    *_FINISHED_BY,
    *(np.argmax, np.argmin, np.nanargmax, np.nanargmin, np.std, np.var, np.median, np.nanmean),
    *(np.sort, np.argsort, np.partition, np.argpartition, np.cumsum, np.flip, np.linalg.norm),
    *(np.prod, np.take_along_axis),
}
_REORDERING = {np.transpose, np.swapaxes, np.moveaxis}
_RESHAPING = {np.reshape, np.squeeze, np.expand_dims}
_LEAST_AXES = {np.atleast_1d: 1, np.atleast_2d: 2, np.atleast_3d: 3}
_FACTS = {np.shape, np.ndim, np.size, np.result_type, np.iscomplexobj, np.isrealobj}
# Methods that take the arguments of the function of their name.
_METHODS = {
    *("argmax", "argmin", "max", "min", "sum", "mean", "std", "var", "any", "all", "prod"),
    *("argsort", "argpartition", "cumsum", "round", "squeeze", "swapaxes", "nonzero"),
}
_SEQUENCES = (np.ndarray, Tensor, list, tuple)
_signature = functools.cache(inspect.signature)


def _as_tensor(array: Any) -> Tensor:
    return torch.from_numpy(np.require(array, requirements=("C", "W", "E")))


def _operand(value: Any) -> Operand:
    return value._view if type(value) is LazyArray else _as_tensor(value)


def _result(operand: Operand) -> Any:
    if isinstance(operand, View):
        return LazyArray(operand)
    return operand.numpy() if operand.dim() else operand.numpy()[()]


def _on_built(function: Callable[..., Any], use: str, *args: Any, **kwargs: Any) -> Any:
    built: dict[int, np.ndarray] = {}  # an input may also be the output

    def build(_: str, leaf: Any) -> Any:
        if type(leaf) is LazyArray and id(leaf) not in built:
            built[id(leaf)] = leaf._view.lend_array(use)
        return built.get(id(leaf), leaf)

    args, kwargs = map_leaves(build, (args, kwargs))
    return function(*args, **kwargs)


def _by_rows(call: Callable[..., Any], arrays: list[Any], use: str, is_cast: bool = False) -> Any:
    """`call(*arrays)`, which must treat each row alone. Scalars among them stay as they are."""
    is_operand = [type(item) is LazyArray or np.ndim(item) > 0 for item in arrays]
    scalars = [
        item.copy() if type(item) is np.ndarray else item
        for item, varies in zip(arrays, is_operand, strict=True)
        if not varies
    ]
    if any(isinstance(item, np.ndarray) and type(item) not in _PLAIN for item in arrays):
        return NotImplemented  # a masked array has rules of its own

    def on_blocks(*blocks: Tensor) -> list[Tensor]:
        given, fixed = iter(blocks), iter(scalars)
        result = call(*(next(given).numpy() if varies else next(fixed) for varies in is_operand))
        return [_as_tensor(result)]

    operands = [_operand(item) for item, varies in zip(arrays, is_operand, strict=True) if varies]
    results = rowwise.apply(on_blocks, operands, use, is_cast)
    return NotImplemented if results is None else _result(results[0])


def _elementwise(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    arrays = {name: item for name, item in kwargs.items() if isinstance(item, _SEQUENCES)}
    options = {name: item for name, item in kwargs.items() if name not in arrays}
    count = len(args)

    def call(*values: Any) -> Any:
        return func(*values[:count], **dict(zip(arrays, values[count:], strict=True)), **options)

    return _by_rows(call, [*args, *arrays.values()], func.__name__)


def _along_axis(func: Any, arrays: list[Any], axis: Any, options: dict[str, Any]) -> Any:
    lazy = arrays[0]
    if type(lazy) is not LazyArray or any(isinstance(o, np.ndarray) for o in options.values()):
        return NotImplemented
    view, ndim = lazy._view, lazy.ndim
    axes = list(range(ndim)) if axis is None else np.atleast_1d(axis).tolist()
    if not all(-ndim <= axis < ndim for axis in axes):
        lazy._shell().sum(axis)  # raises NumPy's own error
    axes = [axis % ndim for axis in axes]
    if axes == [ndim + view.axis] and all(np.ndim(item) == ndim for item in arrays):
        if func is np.argmax and view.is_plain:
            return _result(rowwise.best_classes(view, bool(options.get("keepdims"))))
        return _by_rows(lambda *blocks: func(*blocks, axis=-1, **options), arrays, func.__name__)
    if func in _FINISHED_BY and ndim + view.axis in axes and "initial" not in options:
        rows = _along_axis(func, arrays, view.axis, options | {"keepdims": True})
        return _FINISHED_BY[func](rows, axis=axis, **options)
    return NotImplemented


def _call(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """NotImplemented if the function needs real arrays."""
    lazy: Any = args[0] if args else None
    if func in _ALONG_AN_AXIS:
        options = dict(_signature(func).bind(*args, **kwargs).arguments)
        axis = options.pop("axis", _signature(func).parameters["axis"].default)
        count = 2 if func is np.take_along_axis else 1
        arrays = [options.pop(name) for name in list(options)[:count]]
        return _along_axis(func, arrays, axis, options)
    if func in (np.nonzero, np.where) and len(args) == 1 and lazy._view.axis == -1:
        return tuple(rowwise.nonzero(lazy._view).numpy().T)
    if func is np.argwhere and type(lazy) is LazyArray and lazy._view.axis == -1:
        return rowwise.nonzero(lazy._view).numpy()
    if func in _ELEMENTWISE:
        changes_input = func is np.nan_to_num and (len(args) > 1 or "copy" in kwargs)
        is_other = (func is np.where and len(args) == 1) or (func is np.clip and len(args) > 3)
        if changes_input or is_other or kwargs.get("out") is not None or "where" in kwargs:
            return NotImplemented
        return _elementwise(func, args, kwargs)
    if type(lazy) is not LazyArray:
        return NotImplemented
    if func in _FACTS:
        return func(*(a._shell() if type(a) is LazyArray else a for a in args), **kwargs)
    if len(args) == 1 and lazy.ndim >= _LEAST_AXES.get(func, math.inf):
        return lazy
    if func in (np.split, np.array_split):  # their own code only takes slices
        return inspect.unwrap(func)(*args, **kwargs)
    if func is np.put_along_axis and _signature(func).bind(*args, **kwargs).args[3] is not None:
        return inspect.unwrap(func)(*args, **kwargs)  # its own code is one assignment
    if func is np.copy:
        return lazy.copy()
    if func in _REORDERING:  # axes of distinct lengths show where each one went
        moved = func(np.broadcast_to(0, range(2, lazy.ndim + 2)), *args[1:], **kwargs)
        return LazyArray(lazy._view.permuted([length - 2 for length in moved.shape]))
    if func in _RESHAPING and len(args) < 3 and kwargs.keys() <= {"axis", "shape", "newshape"}:
        view = lazy._view.reshaped(func(lazy._shell(), *args[1:], **kwargs).shape)
        return NotImplemented if view is None else LazyArray(view)
    return NotImplemented


def _take(array: np.ndarray, key: tuple[Any, ...]) -> np.ndarray:
    return np.asarray(array[key])


class LazyArray(NDArrayOperatorsMixin):
    """Stands in for an ndarray of logits, and computes only the rows that an operation is at.

    It has no buffer, so C code that wants one has to ask `__array__` for the real values.
    """

    def __init__(self, view: View) -> None:
        shape, dtype = view.shape, view.template.numpy().dtype
        sizes = {"size": math.prod(shape), "nbytes": view.nbytes, "itemsize": dtype.itemsize}
        vars(self).update(sizes, _view=view, shape=shape, ndim=len(shape), dtype=dtype)

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"the {name} of lazy predictions cannot be set; make a new array")

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Many metrics convert their logits only `if isinstance(logits, np.ndarray)`."""
        return np.ndarray

    def _shell(self) -> np.ndarray:
        """An array of this shape and dtype that takes no memory."""
        return np.broadcast_to(np.zeros((), self.dtype), self.shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        use = "converting to a real array"
        array = self._view.build(use).numpy() if copy else self._view.lend_array(use)
        return array if dtype is None else array.astype(dtype, copy=False)

    def __array_namespace__(self, **options: Any) -> Any:
        """SciPy takes an object without this for a read-only one."""
        return np

    def __dlpack__(self, **options: Any) -> Any:
        return self.__array__(copy=True).__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return np.empty(0).__dlpack_device__()

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        (out, *_), result = kwargs.get("out", (None,)), NotImplemented
        options = {name: value for name, value in kwargs.items() if name != "out"}
        is_simple = ufunc.nout == 1 and ufunc.signature is None and "where" not in options
        if is_simple and method == "__call__" and (out is None or type(out) is LazyArray):
            has_lazy_input = any(type(item) is LazyArray for item in inputs)
            result = _elementwise(ufunc, inputs, options) if has_lazy_input else NotImplemented
        elif is_simple and method == "reduce" and out is None:
            result = _along_axis(ufunc.reduce, list(inputs), options.pop("axis", 0), options)
        if result is NotImplemented:
            return _on_built(getattr(ufunc, method), ufunc.__name__, *inputs, **kwargs)
        if out is None:
            return result
        if not np.can_cast(result.dtype, out.dtype, options.get("casting", "same_kind")):
            raise TypeError(f"cannot cast {ufunc.__name__}'s {result.dtype} to {out.dtype}")
        indexing.assign(out._view, (), _operand(result), _take)
        return out

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        result = _call(func, args, kwargs)
        if result is NotImplemented:
            return _on_built(func, func.__name__, *args, **kwargs)
        return result

    def __getitem__(self, key: Any) -> Any:
        items = key if isinstance(key, tuple) else (key,)
        is_lazy_key = any(type(item) is LazyArray for item in items)
        found = None if is_lazy_key else indexing.select(self._view, items, _take)
        if found is None:
            return _on_built(operator.getitem, "indexing", self, key)
        part, drops_classes = found
        if isinstance(part, View) and rowwise.is_narrow(len(part.columns), part):
            return part.lend_array("indexing", drops_classes)
        return _result(part)

    def __setitem__(self, key: Any, value: Any) -> None:
        is_mask = isinstance(key, np.ndarray) and key.dtype == bool and key.shape == self.shape
        if is_mask and np.ndim(value) == 0:
            key, value = (), np.where(key, np.asarray(value, self.dtype), self)
        items = key if isinstance(key, tuple) else (key,)
        value = value if type(value) is LazyArray else np.asarray(value, self.dtype)
        indexing.assign(self._view, items, _operand(value), _take)

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        if self.ndim == 1:
            return iter(self.__array__(copy=True))
        return (self[row] for row in range(len(self)))

    def __contains__(self, value: Any) -> bool:
        return bool((self == value).any())

    def __bool__(self) -> bool:
        return bool(self._shell() if self.size != 1 else self.__array__())

    def __reduce__(self) -> Any:
        return self._view.build("pickling").numpy().__reduce__()

    def __repr__(self) -> str:
        size = format_size(self.nbytes)
        return f"<lazy predictions of shape {self.shape} and dtype {self.dtype}, {size} if built>"

    def copy(self, order: str = "C") -> "LazyArray":
        return LazyArray(self._view.copy())

    __copy__ = copy

    def __deepcopy__(self, memo: Any) -> "LazyArray":
        return self.copy()

    def astype(self, dtype: Any, *, copy: bool = True, **options: Any) -> Any:
        if not copy and np.dtype(dtype) == self.dtype:
            return self
        if np.dtype(dtype).kind not in "biuf":
            return self._view.build("astype").numpy().astype(dtype, **options)
        return _by_rows(lambda block: block.astype(dtype, **options), [self], "astype", True)

    def clip(self, min: Any = None, max: Any = None, **options: Any) -> Any:
        return np.clip(self, min, max, **options)

    def sort(self, *args: Any, **options: Any) -> None:
        self[...] = np.sort(self, *args, **options)

    @functools.cached_property
    def ctypes(self) -> Any:
        """It is kept, since an address is often used after the object that gave it is gone."""
        return self._view.lend_array("ctypes").ctypes

    def reshape(self, *shape: Any, **options: Any) -> Any:
        return np.reshape(self, shape[0] if len(shape) == 1 else shape, **options)

    def transpose(self, *axes: Any) -> Any:
        return np.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    T = property(transpose)

    @property
    def flags(self) -> Any:
        """Those of a small array of the same kind."""
        return np.empty((2, 4))[:, :: 1 if self._view.is_contiguous else 2].flags

    def __getattr__(self, name: str) -> Any:
        if name in _METHODS:
            return functools.partial(getattr(np, name), self)
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"'numpy.ndarray' object has no attribute {name!r}")
        if callable(getattr(np.ndarray, name)):
            return functools.partial(_on_built, getattr(np.ndarray, name), name, self)
        return "cpu" if name == "device" else _on_built(operator.attrgetter(name), name, self)


_PLAIN = (np.ndarray, LazyArray)


def view_in(array: LazyArray) -> View:
    return array._view
