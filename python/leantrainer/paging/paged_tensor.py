"""A tensor that stands in for a paged gradient or moment, so that any code sees its values."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from leantrainer.compat import paging as compat
from leantrainer.compat import pytorch
from leantrainer.compat.pytorch import tree_map_only
from leantrainer.paging.stand_ins import each_item, is_over_lists, view_of
from leantrainer.paging.stored import Stored

aten = torch.ops.aten


class PagedTensor(Tensor):
    """Has the shape, dtype and device of the real tensor, or of a view of it.

    An operation fetches the values, runs, and sends back what it changed. Those that a Trainer
    applies to every gradient have shortcuts: accumulating, unscaling, the norm and clipping.

    Some of torch asks no subclass, and takes the storage. On a CPU that is the pages themselves.
    On a GPU it has no memory, and raises when it is used.
    """

    stored: Stored
    __torch_function__ = compat.no_torch_function

    def __new__(cls, stored: Stored, layout: Tensor) -> "PagedTensor":
        shape, strides, offset = layout.shape, layout.stride(), layout.storage_offset()
        device = stored.queue.device
        if device.type == "cpu":
            view = stored.raw().view(layout.dtype).as_strided(shape, strides, offset)
            tensor = compat.make_subclass(cls, view)
            if stored.squares is not None:  # a write that we missed would leave the norm wrong
                pytorch.refuse_memory(tensor)
        else:
            tensor = pytorch.make_wrapper_subclass(
                cls, shape, strides, offset, dtype=layout.dtype, device=device
            )
            compat.refuse_access(tensor, _refusal("has no memory on the device"))
        tensor.stored = stored
        return tensor

    @classmethod
    def of(cls, stored: Stored, shape: Sequence[int]) -> "PagedTensor":
        return cls(stored, torch.empty(shape, dtype=stored.dtype, device="meta"))

    @property
    def data(self) -> Tensor:
        return super().data

    @data.setter
    def data(self, values: Tensor) -> None:
        _rebind(self, values)

    def check_can_back(self, tensor: Tensor) -> None:
        """Comes before `tensor.data = self` during a run, while `tensor` still has its values."""
        is_plain_memory = self.is_cpu and self.stored.squares is None
        if not (is_plain_memory or isinstance(tensor, PagedTensor | Unpaged)):
            _refuse("cannot become another tensor's .data")

    @property
    def stored_bytes(self) -> int:
        return self.stored.pages.size

    @property
    def is_whole(self) -> bool:
        same_items = self.dtype == self.stored.dtype and self.numel() == self.stored.elements
        return same_items and self.is_contiguous()

    def over(self, flat: Tensor) -> Tensor:
        """This tensor's view of the stored values, given a copy of them."""
        return flat.view(self.dtype).as_strided(self.shape, self.stride(), self.storage_offset())

    def fetch(self) -> Tensor:
        """An ordinary copy on the device."""
        return self.over(self.stored.read())

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = _SHORTCUTS[func](*args, **kwargs) if func in _SHORTCUTS else NotImplemented
        if result is NotImplemented and func.is_view and isinstance(args[0], PagedTensor):
            result = view_of(func, args, kwargs, functools.partial(PagedTensor, args[0].stored))
        if result is NotImplemented and is_over_lists(func, args):
            return each_item(func, args, kwargs)  # or all of them would be on the device at once
        return _on_copies(func, args, kwargs) if result is NotImplemented else result

    def __reduce_ex__(self, protocol: Any) -> Any:
        """`torch.save` writes an ordinary CPU tensor, straight from the pages."""
        return self.over(self.stored.on_host()).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        """Some optimizers copy all of the state that they are given to load."""
        return self if self.stored.is_being_loaded else self.fetch()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.fetch())

    def __format__(self, spec: str) -> str:
        return format(self.fetch(), spec)

    def tolist(self) -> Any:
        return self.fetch().tolist()

    def numpy(self, *, force: bool = False) -> np.ndarray:
        array = self.fetch().numpy(force=force)
        array.flags.writeable = False  # it is a copy, so a write would be lost
        return array

    def share_memory_(self) -> NoReturn:
        _refuse("cannot move to shared memory")

    def data_ptr(self) -> NoReturn:
        _refuse("has no address on the device")

    def __dlpack__(self, *args: Any, **kwargs: Any) -> NoReturn:
        _refuse("has no memory to share")


class Unpaged(Tensor):
    """What a `PagedTensor` becomes when its `.data` is set: another name for the given tensor.

    A tensor cannot stop being a subclass, and autograd may hold this one as a weight's gradient.
    """

    values_given: Tensor
    __torch_function__ = compat.no_torch_function

    @property
    def data(self) -> Tensor:
        return self.values_given.data

    @data.setter
    def data(self, values: Tensor) -> None:
        _rebind(self, values)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if torch.Tag.inplace_view in func.tags:
            _refuse(f"cannot change its shape in place, as {func} does")
        args, kwargs = tree_map_only(cls, lambda item: item.values_given, (args, kwargs or {}))
        return func(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.values_given.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.values_given.clone()

    def tolist(self) -> Any:
        return self.values_given.tolist()

    def numpy(self, *, force: bool = False) -> np.ndarray:
        return self.values_given.numpy(force=force)


def _rebind(tensor: Any, values: Tensor) -> None:
    """`tensor.data = values`. PyTorch does that without an operation that a subclass would see."""
    Tensor.data.__set__(tensor, values)  # type: ignore[attr-defined]
    if isinstance(values, PagedTensor):
        tensor.__class__, tensor.stored = PagedTensor, values.stored
        vars(tensor).pop("values_given", None)
    else:
        tensor.__class__, tensor.values_given = Unpaged, values.data
        vars(tensor).pop("stored", None)


def _refusal(what: str) -> str:
    return (
        f"This gradient or optimizer state is paged, so it {what}. Use its .clone(), which is an "
        "ordinary tensor, or set LeanConfig(offload_state=False)."
    )


def _refuse(what: str) -> NoReturn:
    raise RuntimeError(_refusal(what))


def _on_copies(func: Any, args: Any, kwargs: Any) -> Any:
    if torch.Tag.inplace_view in func.tags:
        _refuse(f"cannot change its shape in place, as {func} does")
    if func.namespace == "c10d":  # these do not say what they write, and write it later
        _refuse("cannot be given to torch.distributed")
    copies: dict[Stored, Tensor] = {}  # one for all views of the same values
    fetched: list[tuple[Tensor, PagedTensor]] = []

    def fetch(tensor: PagedTensor) -> Tensor:
        if tensor.stored not in copies:
            copies[tensor.stored] = tensor.stored.read()
        fetched.append((tensor.over(copies[tensor.stored]), tensor))
        return fetched[-1][0]

    real_args, real_kwargs = tree_map_only(PagedTensor, fetch, (args, kwargs))
    result = func(*real_args, **real_kwargs)
    if any(real.shape != stand_in.shape for real, stand_in in fetched):
        _refuse(f"cannot be resized, as {func} would")
    written = pytorch.tree_leaves(pytorch.written_by(func, args, kwargs))
    for stored in {tensor.stored for tensor in written if isinstance(tensor, PagedTensor)}:
        stored.write(copies[stored])
    stand_ins = {id(real): stand_in for real, stand_in in fetched}
    return tree_map_only(Tensor, lambda tensor: stand_ins.get(id(tensor), tensor), result)


def _is_gradient(tensor: Any) -> bool:
    return isinstance(tensor, PagedTensor) and tensor.is_whole and tensor.stored.squares is not None


def _add(gradient: Any, other: Any, alpha: Any = 1) -> Any:
    if not (_is_gradient(gradient) and type(other) is Tensor and alpha == 1):
        return NotImplemented
    traits = ("shape", "dtype", "device", "layout")
    if any(getattr(other, trait) != getattr(gradient, trait) for trait in traits):
        return NotImplemented
    gradient.stored.add(other.resolve_neg().contiguous())
    return gradient


def _multiply(gradient: Any, factor: Any) -> Any:
    if not (_is_gradient(gradient) and type(factor) is Tensor and factor.dim() == 0):
        return NotImplemented
    if factor.dtype != gradient.dtype:  # devices differ in how they round such a factor
        return NotImplemented
    gradient.stored.multiply(factor)
    return gradient


def _norm(gradient: Any, order: Any = 2, *others: Any, **options: Any) -> Any:
    if not _is_gradient(gradient) or order != 2 or others or options:
        return NotImplemented
    if gradient.stored.factors is not None and gradient.dtype != torch.float32:
        return NotImplemented  # its products are rounded too coarsely to be left out
    return gradient.stored.norm()[0].to(gradient.dtype, copy=True)


def _unscale(gradients: list[Any], found_inf: Tensor, inverse_scale: Tensor) -> None:
    for gradient in gradients:
        if _is_gradient(gradient):
            found_inf.copy_(torch.maximum(found_inf, gradient.stored.norm()[1]))
            gradient.stored.multiply(inverse_scale)
        elif isinstance(gradient, PagedTensor):
            _on_copies(compat.UNSCALE, ([gradient], found_inf, inverse_scale), {})
    if ordinary := [gradient for gradient in gradients if not isinstance(gradient, PagedTensor)]:
        compat.UNSCALE(ordinary, found_inf, inverse_scale)


# Each returns NotImplemented for arguments that it cannot be exact for.
_SHORTCUTS: dict[Any, Callable[..., Any]] = {
    aten.add_.Tensor: _add,
    aten.mul_.Tensor: _multiply,
    aten.linalg_vector_norm.default: _norm,
    compat.UNSCALE: _unscale,
}
