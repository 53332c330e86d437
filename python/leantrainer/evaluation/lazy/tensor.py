"""Lazy predictions as torch sees them."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from leantrainer.base.sizes import format_size
from leantrainer.base.stand_in import FACTS
from leantrainer.compat import pytorch
from leantrainer.evaluation.lazy import indexing, rowwise
from leantrainer.evaluation.lazy.array import LazyArray
from leantrainer.evaluation.lazy.losses import loss_of
from leantrainer.evaluation.lazy.rowwise import Operand
from leantrainer.evaluation.lazy.views import View

Kwargs = dict[str, Any]
_HANDLERS: dict[str, Callable[[Any, str, tuple[Any, ...], Kwargs], Any]] = {}

_FACTS = FACTS | {"nelement", "nbytes", "itemsize", "__hash__"}
_CHANGES_FACTS = {
    *("squeeze_", "unsqueeze_", "t_", "transpose_", "swapaxes_", "swapdims_", "as_strided_"),
    *("resize_", "resize_as_", "set_", "requires_grad_", "share_memory_", "rename_"),
}
_OPERATORS = ("add", "sub", "mul", "truediv", "pow", "and", "or", "xor")
_ELEMENTWISE = {
    *("add", "sub", "mul", "div", "true_divide", "pow", "neg", "abs", "exp", "log", "log2", "sqrt"),
    *("log1p", "square", "tanh", "sigmoid", "clamp", "clip", "clamp_min", "clamp_max", "where"),
    *("maximum", "minimum", "masked_fill", "nan_to_num", "isnan", "isinf", "isfinite", "xlogy"),
    *("eq", "ne", "lt", "le", "gt", "ge", "logical_and", "logical_or", "logical_not", "round"),
    *(f"__{side}{name}__" for name in _OPERATORS for side in ("", "r")),
    *(f"__{name}__" for name in ("eq", "ne", "lt", "le", "gt", "ge", "invert", "neg", "rdiv")),
}
# A reduction of everything -> what reduces each row, and what then reduces those.
_IN_TWO_STEPS = {
    **{name: (name, name) for name in ("sum", "mean", "any", "all", "amax", "amin")},
    "max": ("amax", "max"),
    "min": ("amin", "min"),
    "count_nonzero": ("count_nonzero", "sum"),
}
# function -> the place of `dim` among its arguments, and its default
_DIM_AT: dict[str, tuple[int, int | None]] = {
    **dict.fromkeys(_IN_TWO_STEPS, (1, None)),
    **dict.fromkeys(("argmax", "argmin", "prod", "std", "var", "median", "cumsum"), (1, None)),
    **dict.fromkeys(("softmax", "log_softmax", "logsumexp", "gather"), (1, None)),
    "sort": (1, -1),
    "argsort": (1, -1),
    "topk": (2, -1),
    "kthvalue": (2, -1),
    "take_along_dim": (2, None),
}


def _handles(*names: str) -> Callable[[Any], Any]:
    return lambda handler: _HANDLERS.update(dict.fromkeys(names, handler)) or handler


def _operand(tensor: Tensor) -> Operand:
    return tensor._view if isinstance(tensor, LazyTensor) else tensor


def _result(operand: Operand) -> Tensor:
    return LazyTensor(operand) if isinstance(operand, View) else operand


def _by_rows(
    func: Any, name: str, args: tuple[Any, ...], kwargs: Kwargs, is_cast: bool = False
) -> Any:
    """Every tensor among the arguments is cut into rows, unless it is a scalar."""
    given: dict[int | str, Any] = dict([*enumerate(args), *kwargs.items()])
    varying = [key for key, item in given.items() if isinstance(item, Tensor) and item.dim()]
    if any(isinstance(item, np.ndarray) for item in given.values()):
        return NotImplemented
    fixed = {
        key: item.clone() if isinstance(item, Tensor) else item
        for key, item in given.items()
        if key not in varying
    }
    kinds, count, keywords = set(), len(args), list(kwargs)

    def on_blocks(*blocks: Tensor) -> tuple[Tensor, ...]:
        values = fixed | dict(zip(varying, blocks, strict=True))
        result = func(*(values[at] for at in range(count)), **{k: values[k] for k in keywords})
        kinds.add(type(result))
        return result if isinstance(result, tuple) else (result,)

    results = rowwise.apply(on_blocks, [_operand(given[key]) for key in varying], name, is_cast)
    if results is None:
        return NotImplemented
    return _result(results[0]) if len(results) == 1 else kinds.pop()(map(_result, results))


@_handles(*_ELEMENTWISE)
def _elementwise(func: Any, name: str, args: tuple[Any, ...], kwargs: Kwargs) -> Any:
    if name == "where" and len(args) + len(kwargs) == 1:
        return _nonzero(func, name, args, {"as_tuple": True})
    return _by_rows(func, name, args, kwargs)


@_handles("nonzero")
def _nonzero(func: Any, name: str, args: tuple[Any, ...], kwargs: Kwargs) -> Any:
    if len(args) != 1 or args[0]._view.axis != -1:
        return NotImplemented
    found = rowwise.nonzero(args[0]._view)
    return found.unbind(1) if kwargs.get("as_tuple") else found


@_handles(*(f"{name}_" for name in _ELEMENTWISE if hasattr(Tensor, f"{name}_")))
@_handles(*(f"__i{name}__" for name in _OPERATORS))
def _in_place(func: Any, name: str, args: tuple[Any, ...], kwargs: Kwargs) -> Any:
    lazy = args[0]
    if not isinstance(lazy, LazyTensor):
        return NotImplemented
    value = _by_rows(lambda own, *a, **k: func(own.clone(), *a, **k), name, args, kwargs)
    if value is not NotImplemented:
        indexing.assign(lazy._view, (), _operand(value), _take)
    return value if value is NotImplemented else lazy


@_handles(*_DIM_AT)
def _along_dim(func: Any, name: str, args: tuple[Any, ...], kwargs: Kwargs) -> Any:
    lazy, (at, default) = args[0], _DIM_AT[name]
    keyword = "axis" if "axis" in kwargs else "dim"
    dim = args[at] if len(args) > at else kwargs.get(keyword, default)
    if name in ("max", "min") and isinstance(dim, Tensor):
        return _by_rows(func, name, args, kwargs)
    if not isinstance(lazy, LazyTensor):
        return NotImplemented
    view, ndim = lazy._view, lazy.dim()
    if dim is None and ndim == 1 and name in ("argmax", "argmin"):
        dim = -1
    if dim is None and name in _IN_TWO_STEPS and len(args) == 1 and not kwargs:
        each_row, all_rows = (getattr(torch, step) for step in _IN_TWO_STEPS[name])
        return all_rows(each_row(lazy, view.axis))
    dim = dim[0] if isinstance(dim, list | tuple) and len(dim) == 1 else dim
    indices = [item for item in (*args[1:], *kwargs.values()) if isinstance(item, Tensor)]
    if name == "gather" and view.axis == -1 and [item.dim() for item in indices] == [ndim]:
        # A shorter index reads the first rows, as when only the labels were shifted.
        first_rows = (*map(slice, indices[0].shape[:-1]), slice(None))
        view = replace(view, index=_take(view.index[..., None], first_rows)[..., 0])
        args = (LazyTensor(view), *args[1:])
    if (
        type(dim) is not int
        or dim not in (view.axis, view.axis + ndim)
        or any(rowwise.positions_of(_operand(i), view.axis) != view.index.shape for i in indices)
    ):
        return NotImplemented
    if name == "argmax" and view.is_plain:
        keeps_axis = args[2] if len(args) > 2 else kwargs.get("keepdim", kwargs.get("keepdims"))
        return rowwise.best_classes(view, bool(keeps_axis))
    if len(args) > at:
        return _by_rows(func, name, (*args[:at], -1, *args[at + 1 :]), kwargs)
    return _by_rows(func, name, args, kwargs | {keyword: -1})


@_handles("cross_entropy", "nll_loss")
def _loss(func: Any, name: str, args: tuple[Any, ...], kwargs: Kwargs) -> Any:
    if len(args) != 2 or not isinstance(args[0], LazyTensor) or type(args[1]) is not Tensor:
        return NotImplemented
    return loss_of(func, args[0]._view, args[1], **kwargs)


def _on_first(*names: str) -> Callable[[Any], Any]:
    """Registers `handler(call, lazy)`, where `call(tensor)` repeats the call on another tensor."""

    def register(handler: Any) -> Any:
        def handle(func: Any, name: str, args: tuple[Any, ...], kwargs: Kwargs) -> Any:
            lazy, *others = args
            if not isinstance(lazy, LazyTensor):
                return NotImplemented
            if name in ("to", "type_as"):  # they need only another tensor's dtype and device
                others = [_empty_like(o) if isinstance(o, Tensor) else o for o in others]
            return handler(lambda tensor: func(tensor, *others, **kwargs), lazy)

        _handles(*names)(handle)
        return handler

    return register


def _empty_like(tensor: Tensor) -> Tensor:
    return torch.empty(0, dtype=tensor.dtype, device=tensor.device)


def _on_meta(call: Any, shape: Any, lazy: Tensor) -> Any:
    return call(torch.empty(tuple(shape), dtype=lazy.dtype, device="meta"))


@_on_first("to", "type", "type_as", "cpu", "cuda", "float", "double", "half", "bfloat16", "long")
@_on_first("int", "bool")
def _cast(call: Any, lazy: "LazyTensor") -> Any:
    template = lazy._view.template
    probe = call(template)
    if probe is template or not isinstance(probe, Tensor):
        return lazy if probe is template else probe
    dtype, device = probe.dtype, probe.device
    return _by_rows(lambda block: block.to(device, dtype), "casting", (lazy,), {}, is_cast=True)


@_on_first("detach", "data")
def _detach(call: Any, lazy: "LazyTensor") -> Any:
    return LazyTensor(lazy._view)


@_on_first("clone", "__deepcopy__")
def _clone(call: Any, lazy: "LazyTensor") -> Any:
    return LazyTensor(lazy._view.copy())


@_on_first("contiguous")
def _contiguous(call: Any, lazy: "LazyTensor") -> Any:
    return lazy if lazy._view.is_contiguous else LazyTensor(lazy._view.copy())


@_on_first("numpy")
def _numpy(call: Any, lazy: "LazyTensor") -> Any:
    call(lazy._view.template)  # raises for a GPU's tensor, or for bfloat16
    return LazyArray(lazy._view) if lazy.is_cpu else NotImplemented


@_on_first("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze")
def _reshape(call: Any, lazy: "LazyTensor") -> Any:
    probe = _on_meta(call, lazy.shape, lazy)
    view = lazy._view.reshaped(tuple(probe.shape)) if probe.dtype == lazy.dtype else None
    return NotImplemented if view is None else LazyTensor(view)


@_on_first("transpose", "permute", "movedim", "moveaxis", "swapaxes", "t", "T", "mT")
def _reorder(call: Any, lazy: "LazyTensor") -> Any:
    moved = _on_meta(call, range(2, lazy.dim() + 2), lazy)  # the lengths show where each axis went
    return LazyTensor(lazy._view.permuted([length - 2 for length in moved.shape]))


@_on_first("split", "chunk")
def _split(call: Any, lazy: "LazyTensor") -> Any:
    parts = _on_meta(call, lazy.shape, lazy)
    if any(part.shape[1:] != lazy.shape[1:] for part in parts):
        return NotImplemented
    ends = np.cumsum([len(part) for part in parts]).tolist()
    return tuple(lazy[end - len(part) : end] for part, end in zip(parts, ends, strict=True))


@_handles("narrow", "select", "unbind", "index_select")
def _pick(func: Any, name: str, args: tuple[Any, ...], kwargs: Kwargs) -> Any:
    """Says it as an index."""
    lazy, dim = args[0], args[1] if len(args) > 1 else kwargs.get("dim", 0)
    if not isinstance(lazy, LazyTensor) or lazy._view.axis != -1:
        return NotImplemented
    # The call itself picks from the numbers of that axis, and raises if it is out of range.
    lengths = [length if axis == dim % lazy.dim() else 1 for axis, length in enumerate(lazy.shape)]
    numbers = torch.arange(lazy.shape[dim], device=lazy.device).view(lengths)
    picked = func(numbers, *args[1:], **kwargs)
    before = (slice(None),) * (dim % lazy.dim())
    if name == "unbind":
        return tuple(lazy[(*before, number)] for number in range(len(picked)))
    picked = picked.flatten()
    if name == "narrow":
        start = int(picked[0]) if len(picked) else 0
        return lazy[(*before, slice(start, start + len(picked)))]
    return lazy[(*before, int(picked) if name == "select" else picked)]


def _take(array: np.ndarray, key: tuple[Any, ...]) -> np.ndarray:
    return torch.from_numpy(array)[key].numpy()


def _items(key: Any) -> tuple[Any, ...] | None:
    """None for a lazy key, or for a list that torch may read as a tuple."""
    items = key if isinstance(key, tuple) else (key,)
    if any(isinstance(item, LazyTensor | LazyArray) for item in items) or (
        isinstance(key, list) and not all(isinstance(item, int | np.integer) for item in key)
    ):
        return None
    return tuple(item.cpu() if isinstance(item, Tensor) else item for item in items)


@_handles("__getitem__")
def _select(func: Any, name: str, args: tuple[Any, ...], kwargs: Kwargs) -> Any:
    lazy, items = args[0], _items(args[1])
    found = None if items is None else indexing.select(lazy._view, items, _take)
    if found is None:
        return NotImplemented
    part, drops_classes = found
    if isinstance(part, View) and rowwise.is_narrow(len(part.columns), part):
        lent = part.lend_tensor("indexing")
        return lent[..., 0] if drops_classes else lent
    return _result(part)


@_on_first("data_ptr", "untyped_storage", "storage", "storage_offset")
def _address(call: Any, lazy: "LazyTensor") -> Any:
    """The memory is kept, since an address outlives the call that gave it."""
    if "memory" not in vars(lazy):
        vars(lazy)["memory"] = lazy._view.lend_tensor("taking an address")
    return call(vars(lazy)["memory"])


@_on_first("is_contiguous")
def _is_contiguous(call: Any, lazy: "LazyTensor") -> Any:
    return lazy._view.is_contiguous


@_handles("__setitem__")
def _assign(func: Any, name: str, args: tuple[Any, ...], kwargs: Kwargs) -> Any:
    lazy, key, value = args
    if not isinstance(lazy, LazyTensor):
        return NotImplemented
    if not isinstance(value, Tensor):
        value = torch.tensor(value, dtype=lazy.dtype)
    is_mask = isinstance(key, Tensor) and key.dtype == torch.bool and key.shape == lazy.shape
    if is_mask and value.dim() == 0:
        value = lazy.masked_fill(key, value)
        key = ()
    if (items := _items(key)) is None:
        return NotImplemented
    return indexing.assign(lazy._view, items, _operand(value), _take)


def _on_built(func: Any, name: str, args: Any, kwargs: Kwargs, needs_gradient: bool) -> Any:
    built: dict[int, Tensor] = {}  # an input may also be the output

    def build(lazy: LazyTensor) -> Tensor:
        if id(lazy) not in built:
            view = lazy._view
            built[id(lazy)] = view.build(name) if needs_gradient else view.lend_tensor(name)
        return built[id(lazy)]

    if name == "__array__":
        return args[0].numpy().__array__(*args[1:], **kwargs)
    args, kwargs = pytorch.tree_map_only(LazyTensor, build, (args, kwargs))
    has_gradients = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(has_gradients):
        return func(*args, **kwargs)


class LazyTensor(Tensor):
    """What `torch.tensor` and its kin make of a lazy array."""

    _view: View

    def __new__(cls, view: View) -> "LazyTensor":
        like = view.template
        lazy = pytorch.make_wrapper_subclass(cls, view.shape, dtype=like.dtype, device=like.device)
        pytorch.refuse_memory(lazy)
        lazy._view = view
        return lazy

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = pytorch.name_of(func), dict(kwargs or {})
        if not args and name in _HANDLERS and "input" in kwargs:
            args = (kwargs.pop("input"),)
        if name in _FACTS and func.__name__ != "__set__":
            with pytorch.subclasses_off():
                return func(*args, **kwargs)
        if func.__name__ == "__set__":
            raise TypeError(f"the {name} of lazy predictions cannot be set")
        needs_gradient = torch.is_grad_enabled() and any(
            isinstance(item, Tensor) and item.requires_grad for item in (*args, *kwargs.values())
        )
        result = NotImplemented
        if name in _HANDLERS and args and kwargs.get("out") is None and not needs_gradient:
            result = _HANDLERS[name](func, name, args, kwargs)
        if result is not NotImplemented:
            return result
        is_change = name == "__setitem__" or _HANDLERS.get(name) is _in_place
        is_change |= name.endswith("_") != name.endswith("__")
        # A real view passes on a change of its values, but not one of its shape or its history.
        if is_change and type(args[0]) is cls and (needs_gradient or name in _CHANGES_FACTS):
            raise TypeError(f"{name} cannot change lazy predictions in place; make a new tensor")
        result = _on_built(func, name, args, kwargs, needs_gradient)
        return args[0] if is_change and result is not None and type(args[0]) is cls else result

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        def build(lazy: LazyTensor) -> Tensor:
            return lazy._view.build(pytorch.name_of(func))

        if func.is_view or (pytorch.schema_of(func).is_mutable and type(args[0]) is cls):
            raise TypeError(f"{func} cannot share or change lazy predictions")
        args, kwargs = pytorch.tree_map_only(cls, build, (args, kwargs or {}))
        return func(*args, **kwargs)

    def argmax(self, *args: Any, out: None = None, **kwargs: Any) -> Tensor:
        """`np.argmax` passes `out`, and builds the whole array if the method refuses it."""
        return torch.argmax(self, *args, **kwargs)

    def __iter__(self) -> Iterator[Tensor]:
        if self.dim() == 1:
            return iter(self._view.lend_tensor("iterating"))
        return (self[row] for row in range(len(self)))

    def __format__(self, spec: str) -> str:
        return object.__format__(self, spec)

    def __repr__(self) -> str:  # type: ignore[override]
        shape, size = tuple(self.shape), format_size(self._view.nbytes)
        return f"<lazy predictions of shape {shape} and dtype {self.dtype}, {size} if built>"
