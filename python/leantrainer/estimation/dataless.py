"""Fake tensors that pass for ordinary ones: PyTorch's meta kernels give their shapes.

PyTorch's own fake tensors are a subclass without values, for which models take other branches, or
fail at the first `if mask.all()`. Here small tensors stay real, and large ones are plain tensors
over one untouched mapping, which reads as zeros.
"""

import itertools
import mmap
import os
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from leantrainer.base.host import available_memory
from leantrainer.base.sizes import format_size
from leantrainer.compat import pytorch
from leantrainer.compat.pytorch import (
    tree_flatten,
    tree_leaves,
    tree_map,
    tree_map_only,
    tree_unflatten,
)

aten = torch.ops.aten

# Ids, masks and labels decide branches, and so do a few floats such as an optimizer's step count.
MOST_REAL_INTEGERS = 2**20
_MOST_REAL_FLOATS = 2**8
_META = torch.device("meta")
_MASK_OPERATIONS = (aten.ones.default, aten.eq.Scalar)  # how a missing mask is made and found full
_MASK_DTYPES = (torch.bool, torch.uint8)
# Meta kernels are slow, and layers repeat, as do the dry runs of one estimate.
_RESULT_LAYOUTS: dict[Any, Any] = {}
_MOST_RESULT_LAYOUTS = 2**13
_SURELY_READABLE = 2**26  # bytes


class Layout(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype)

    @property
    def span(self) -> int:
        return 1 + sum(
            (size - 1) * step for size, step in zip(self.shape, self.stride, strict=True)
        )

    def on(self, device: str) -> Tensor:
        return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device=device)


def _is_small(tensor: Tensor | Layout, may_be_a_mask: bool = False) -> bool:
    is_integer = not (tensor.dtype.is_floating_point or tensor.dtype.is_complex)
    most = MOST_REAL_INTEGERS if is_integer or may_be_a_mask else _MOST_REAL_FLOATS
    return torch.Size(tensor.shape).numel() <= most


def _is_layout(value: Any) -> bool:
    return isinstance(value, Layout)


def _tensors_in(values: Iterable[Any]) -> list[Tensor]:
    """An operation's arguments nest only once. pytree would take much of a dry run's time."""
    items = (
        x for value in values for x in (value if isinstance(value, list | tuple) else (value,))
    )
    return [item for item in items if isinstance(item, Tensor)]


def _signature(value: Any) -> tuple[object, ...]:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple(map(_signature, value))
    return type(value), value  # 1 == 1.0, but promotes less


def _positions_for_masks(indices: list[Tensor | None]) -> list[Tensor | None]:
    """How much a mask selects depends on its values, which a meta kernel cannot see."""
    return [
        part
        for index in indices
        for part in (
            index.nonzero().unbind(1)
            if index is not None and index.dtype in _MASK_DTYPES and index.dim() > 0
            else (index,)
        )
    ]


def _layouts_on_meta(func: Any, described: list[Any], structure: Any) -> Any:
    shapes = [item.on("meta") if _is_layout(item) else item for item in described]
    args, kwargs = tree_unflatten(shapes, structure)
    if any(item.name == "device" and item.kwarg_only for item in pytorch.schema_of(func).arguments):
        kwargs["device"] = _META
    return tree_map_only(Tensor, Layout.of, func(*args, **kwargs))


def _recast(items: Any, old: torch.dtype, new: torch.dtype) -> Any:
    return tree_map(
        lambda item: item._replace(dtype=new) if _is_layout(item) and item.dtype == old else item,
        items,
        is_leaf=_is_layout,
    )


def _layouts_in_any_dtype(func: Any, described: list[Any], structure: Any) -> Any:
    """The meta kernel of a mixture of experts' grouped product takes bf16 alone."""
    try:
        return _layouts_on_meta(func, described, structure)
    except RuntimeError:
        dtypes = {item.dtype for item in described if _is_layout(item)}
        floats = [dtype for dtype in dtypes if dtype.is_floating_point]
        if len(floats) != 1:
            raise
    narrow = _recast(described, floats[0], torch.bfloat16)
    return _recast(_layouts_on_meta(func, narrow, structure), torch.bfloat16, floats[0])


class DatalessTensors(pytorch.DispatchMode):
    """Tells `on_result` of each operation and its result."""

    def __init__(self) -> None:
        super().__init__()
        self.on_result: Callable[[Any, Any], None] = lambda operation, result: None
        self._region = memoryview(b"")
        # The extension tells the buffers of one call apart by their addresses.
        self._starts = itertools.cycle(range(0, 4096, 64))
        self._addresses: set[int] = set()

    def _dataless(self, layout: Layout) -> Tensor:
        if _is_small(layout):
            return layout.on("cpu").zero_()
        size = layout.span * layout.dtype.itemsize
        start = next(self._starts)
        if start + size > len(self._region):
            self._grow(start + size)
        flat = torch.frombuffer(self._region[start : start + size], dtype=layout.dtype)
        self._addresses.add(flat.data_ptr())
        # set_, because a view could not be changed in place by a custom autograd function.
        tensor = torch.empty(0, dtype=layout.dtype)
        return tensor.set_(flat.untyped_storage(), 0, layout.shape, layout.stride)

    def _grow(self, size: int) -> None:
        # A sparse file counts against no limit on memory, however large it is.
        with open(os.memfd_create("leantrainer"), "rb+") as file:
            file.truncate(2 * size)
            self._region = memoryview(mmap.mmap(file.fileno(), 0))

    def is_dataless(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage().data_ptr() in self._addresses

    def stand_in(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """A host tensor like one on any device, with its values if they could decide a branch."""
        with pytorch.dispatch_modes_off():
            if not (tensor.is_meta or tensor.is_floating_point()) and _is_small(tensor):
                return tensor.detach().to("cpu", copy=True)
            return self._dataless(Layout.of(torch.empty_like(tensor, dtype=dtype, device="meta")))

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if any(kind not in (Tensor, torch.nn.Parameter) for kind in types):
            return NotImplemented
        kwargs = kwargs or {}
        if kwargs.get("device") == _META or (args and getattr(args[0], "is_meta", False)):
            return func(*args, **kwargs)
        with pytorch.torch_functions_off():  # or a mode would see each look at a shape
            result = self._run(func, args, kwargs)
            if func is aten.topk.default and args[0].is_floating_point() and _is_small(result[1]):
                self._spread(result[1], args[0].shape[args[2] if len(args) > 2 else -1])
            self.on_result(func, result)
        return result

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func.is_view or torch.Tag.inplace_view in func.tags or func is pytorch.UNSAFE_VIEW:
            return func(*args, **kwargs)
        if func is aten.embedding.default and self._largest(args[1]) >= len(args[0]):
            raise IndexError(f"an embedding of {len(args[0])} entries is too short")
        if func is aten.index.Tensor:
            args = (args[0], _positions_for_masks(args[1]))
        leaves = _tensors_in((*args, *kwargs.values()))
        # Zeros that stand for no data must not be found equal to 0: that marks an image as padding.
        is_masking = func in _MASK_OPERATIONS and not (
            isinstance(args[0], Tensor) and self.is_dataless(args[0])
        )
        are_small = all(_is_small(leaf, is_masking) for leaf in leaves)
        if pytorch.schema_of(func).is_mutable and all(
            item.alias_info for item in pytorch.schema_of(func).returns
        ):
            return self._change(func, args, kwargs, are_small)
        try:
            layouts = self._result_layouts(func, args, kwargs)
        except (NotImplementedError, RuntimeError):  # the result may depend on the values
            self._check_readable(func, leaves)
            return func(*args, **kwargs)
        results = [layouts] if _is_layout(layouts) else tree_leaves(layouts, is_leaf=_is_layout)
        if are_small and all(_is_small(item, is_masking) for item in results if _is_layout(item)):
            return func(*args, **kwargs)
        if func is aten.ones_like.default and _is_small(layouts):
            return self._dataless(layouts).fill_(1)
        if func is aten.sum.dim_IntList and _is_small(layouts) and self._is_long_mask(args[0]):
            total = self._dataless(layouts)
            return total.fill_(args[0].numel() // total.numel())
        if _is_layout(layouts):
            return self._dataless(layouts)
        return tree_map(
            lambda item: self._dataless(item) if _is_layout(item) else item,
            layouts,
            is_leaf=_is_layout,
        )

    def _check_readable(self, func: Any, leaves: list[Tensor]) -> None:
        """No limit covers the mapping's pages, so reading too many would get the process killed."""
        size = sum(x.nbytes for x in leaves if self.is_dataless(x))
        if size > _SURELY_READABLE and size > available_memory() // 4:
            raise ValueError(f"{func} cannot be counted without {format_size(size)} of real data")

    def _largest(self, ids: Tensor) -> int:
        """Reading a tensor without data would give real memory to each of its pages."""
        return 0 if self.is_dataless(ids) or not ids.numel() else int(ids.max())

    def _is_long_mask(self, tensor: Tensor) -> bool:
        """Audio's masks are too long to be real, and their sums are the lengths of the rows."""
        return tensor.dtype in (torch.int32, torch.int64) and self.is_dataless(tensor)

    @staticmethod
    def _spread(choices: Tensor, options: int) -> None:
        """Or a router would send every token to its first expert."""
        choices.copy_(torch.arange(choices.numel()).view(choices.shape) % options)

    def _change(self, func: Any, args: Any, kwargs: dict[str, Any], are_small: bool) -> Any:
        changed = pytorch.written_by(func, args, kwargs)
        if are_small and not any(map(self.is_dataless, _tensors_in(changed))):
            return func(*args, **kwargs)
        count = len(pytorch.schema_of(func).returns)
        return tuple(changed[-count:]) if count > 1 else changed[0] if count else None

    def _result_layouts(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        key = func, _signature((*args, *kwargs.items())), torch.get_default_dtype()
        if key not in _RESULT_LAYOUTS:
            leaves, structure = tree_flatten((args, kwargs))
            described = [Layout.of(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
            if len(_RESULT_LAYOUTS) >= _MOST_RESULT_LAYOUTS:
                _RESULT_LAYOUTS.clear()
            _RESULT_LAYOUTS[key] = _layouts_in_any_dtype(func, described, structure)
        return _RESULT_LAYOUTS[key]
