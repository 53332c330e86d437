"""A weight that any code takes for one on the GPU, while its values may be on the host."""

import copy
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from leantrainer.base import host
from leantrainer.base.gauges import free_bytes
from leantrainer.base.oom import requested_bytes
from leantrainer.base.streamed import Streamed
from leantrainer.compat import offloading, paging, pytorch
from leantrainer.ops.pages import HostBuffer
from leantrainer.paging.stand_ins import each_item, is_over_lists, view_of
from leantrainer.streaming.residence import Home, Residence, flat_view

_LEAST_FREE_RAM = 2**30
_NO_ADDRESS = 2**62  # no machine has memory from here on
_HOME = "_home"


class _StorageName(NamedTuple):
    """All that saving asks of a storage, to find the weights that are tied."""

    address: int
    length: int

    def data_ptr(self) -> int:
        return self.address

    def nbytes(self) -> int:
        return self.length


def _refusal(what: str) -> str:
    return f"This weight is streamed, so it {what}. Its .clone() is an ordinary tensor."


def _refuse(what: str) -> NoReturn:
    raise RuntimeError(_refusal(what))


class StreamedTensor(Streamed):
    """An operation brings the values and runs on them. A view is of this class too."""

    _home: Home
    ordinary_class: type[Tensor] = Tensor
    __torch_function__ = paging.no_torch_function

    def __new__(cls, home: Home, layout: Tensor) -> "StreamedTensor":
        shape, strides, offset = layout.shape, layout.stride(), layout.storage_offset()
        tensor = pytorch.make_wrapper_subclass(
            cls, shape, strides, offset, dtype=layout.dtype, device=home.gpu.device
        )
        paging.refuse_access(tensor, _refusal("has no memory of its own on the device"))
        tensor._home = home
        return tensor

    def __init__(self, home: Home, layout: Tensor) -> None:
        """A weight's own class may take other arguments."""

    @property
    def home(self) -> Home:
        return self._home

    @property
    def stored_bytes(self) -> int:
        return self._home.nbytes

    @property
    def edit_count(self) -> int:
        return self._home.edit_count

    @property
    def is_away(self) -> bool:
        return self._home.on_device is None

    def over(self, flat: Tensor) -> Tensor:
        """This tensor's view of the values."""
        offset = flat.storage_offset() * flat.itemsize // self.itemsize + self.storage_offset()
        return flat.view(self.dtype).as_strided(self.shape, self.stride(), offset)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.inplace_view in func.tags:
            _refuse(f"cannot change its shape in place, as {func} does")
        if func.is_view and isinstance(args[0], StreamedTensor):
            return view_of(func, args, kwargs, functools.partial(StreamedTensor, args[0].home))
        if is_over_lists(func, args):  # or all of them would be on the device at once
            return each_item(func, args, kwargs)
        if func is pytorch.TO_COPY and (on_disk := _room_on_disk(args[0], kwargs)) is not None:
            return on_disk.copy_(args[0])
        return _on_values(func, args, kwargs)

    @property
    def data(self) -> Tensor:
        return super().data

    @data.setter
    def data(self, values: Tensor) -> None:
        old, layout = self._home, values
        if isinstance(values, StreamedTensor):
            home = values.home
        elif values.device == self.device and values.is_contiguous():
            home = Home(old.gpu, old.space, values, old.visit)
            home.hold(values)
            home.is_resident, layout = old.is_resident, torch.empty_like(values, device="meta")
        else:  # as `model.cpu()` sets it
            offloading.become(self, self._ordinary(values.detach()))
            del vars(self)[_HOME]
            return
        Tensor.data.__set__(self, StreamedTensor(home, layout))  # type: ignore[attr-defined]
        self._home = home
        if home is not old:
            home.edit_count = max(home.edit_count, old.edit_count) + 1
            if home.nbytes > old.nbytes:  # a wider dtype, which all the weights may be getting
                old.gpu.release(old.gpu.kept_free - free_bytes(self.device))

    def check_can_back(self, tensor: Tensor) -> None:
        """Comes before `tensor.data = self` during a run."""
        if not isinstance(tensor, StreamedTensor):
            _refuse("cannot become another tensor's .data")

    def _ordinary(self, values: Tensor) -> Tensor:
        """Of the class and with the attributes that it had before it was streamed."""
        tensor = paging.make_subclass(self.ordinary_class, values, self.requires_grad)
        vars(tensor).update((name, item) for name, item in vars(self).items() if name != _HOME)
        return tensor

    def to(self, *args: Any, **kwargs: Any) -> Tensor:
        """A quantized weight's own would wrap the result in its class."""
        moved = Tensor.to(self, *args, **kwargs)
        if moved is self or self.ordinary_class in (Tensor, nn.Parameter):
            return moved
        return self._ordinary(moved).to(moved.device)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """`torch.save` writes an ordinary CPU tensor."""
        return self._ordinary(self.detach().cpu()).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        """A copy of the model, as a reference model is, takes no room on the GPU."""
        old = self._home
        if id(old) not in memo:
            home = memo[id(old)] = Home(old.gpu, old.space, self, copy.deepcopy(old.visit, memo))
            home.dtype, home.nbytes, home.file = old.dtype, old.nbytes, old.file
            if home.file is None:
                old.gpu.queue.send(home.take_pages(), _with_room(lambda: old.gpu.bring([old]))[old])
        twin = memo[id(self)] = type(self)(memo[id(old)], self).requires_grad_(self.requires_grad)
        attributes = {name: item for name, item in vars(self).items() if name != _HOME}
        vars(twin).update(copy.deepcopy(attributes, memo))
        return twin

    def untyped_storage(self) -> Any:
        return _StorageName(_NO_ADDRESS + (self._home.number << 40), self._home.nbytes)

    def data_ptr(self) -> int:
        return self.untyped_storage().data_ptr() + self.storage_offset() * self.itemsize

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self._ordinary(self.detach().clone()))

    def __format__(self, spec: str) -> str:
        return format(self.detach().clone(), spec)

    def tolist(self) -> Any:
        return self.detach().cpu().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return (self.detach().cpu() if force else self.clone()).numpy()

    def __dlpack__(self, *args: Any, **kwargs: Any) -> NoReturn:
        _refuse("has no memory to share")


@functools.cache
def _streamed_class(cls: type[Tensor]) -> type[StreamedTensor]:
    """It keeps the name, by which PEFT and transformers know a quantized weight."""
    return type(cls.__name__, (StreamedTensor, cls), {"ordinary_class": cls})


def make_streamed(weight: Tensor, home: Home) -> None:
    layout = torch.empty(weight.shape, dtype=weight.dtype, device="meta")
    offloading.become(weight, _streamed_class(type(weight))(home, layout))
    vars(weight)[_HOME] = home


def _with_room(work: Callable[[], Any]) -> Any:
    """Outside a step nothing else can make way, so residents do."""
    while True:
        try:
            return work()
        except torch.OutOfMemoryError as error:
            gpus = [gpu for gpu in Residence.everywhere() if not gpu.is_in_step]
            if not sum(gpu.release(max(requested_bytes(error), gpu.kept_free)) for gpu in gpus):
                raise


def _on_values(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    given = [x for x in pytorch.tree_leaves((args, kwargs)) if isinstance(x, StreamedTensor)]
    values: dict[Home, Tensor] = {}
    for gpu in {tensor.home.gpu for tensor in given}:
        homes = [tensor.home for tensor in given if tensor.home.gpu is gpu]
        values |= _with_room(functools.partial(gpu.bring, homes))
    if pytorch.is_mutating(func):
        for tensor in pytorch.tree_leaves(pytorch.written_by(func, args, kwargs)):
            if isinstance(tensor, StreamedTensor):
                tensor.home.before_edit()
    stand_ins: dict[int, Tensor] = {}

    def real(tensor: StreamedTensor) -> Tensor:
        view = tensor.over(values[tensor.home])
        stand_ins[id(view)] = tensor
        return view

    real_args, real_kwargs = pytorch.tree_map_only(StreamedTensor, real, (args, kwargs))
    run = functools.partial(func, *real_args, **real_kwargs)
    result = _with_room(run) if pytorch.is_repeatable(func) else run()
    return pytorch.tree_map_only(Tensor, lambda tensor: stand_ins.get(id(tensor), tensor), result)


def _room_on_disk(tensor: StreamedTensor, options: dict[str, Any]) -> Tensor | None:
    """For a copy to a host that is short of RAM. Saving holds such a copy of every weight."""
    folder, dtype = tensor.home.space.folder, options.get("dtype") or tensor.dtype
    is_to_host = options.get("device") == torch.device("cpu") and tensor.is_contiguous()
    size = tensor.numel() * dtype.itemsize
    if not (is_to_host and folder and size) or host.available_memory() > size + _LEAST_FREE_RAM:
        return None
    return flat_view(HostBuffer(size, folder), dtype).view(tensor.shape)
