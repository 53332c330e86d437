"""Counts the work of a step, operation by operation. Unlike a time, a count repeats exactly."""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
_PRODUCTS = (aten.mm, aten.addmm, aten.addmm_, aten.bmm, aten.baddbmm, aten.baddbmm_)
_READS = (aten._local_scalar_dense, aten.equal, aten.nonzero, aten.masked_select, aten._unique2)
_INDEXERS = (aten.index, aten.index_put_)


class Counts(NamedTuple):
    flops: int  # of matrix products and fused attention
    saved_bytes: int  # the most that a forward pass had made, and still held as backward began
    waits: int  # operations that bring values from the device to the host


def flops_of(func: Any, args: Any) -> int:
    if func.overloadpacket in _PRODUCTS:
        left, right = [item for item in args if isinstance(item, Tensor)][-2:]
        return 2 * left.numel() * right.shape[-1]
    if "scaled_dot_product" in func.name():
        products, (query, key) = (5, args[1:3]) if "backward" in func.name() else (2, args[:2])
        names = (formal.name for formal in func._schema.arguments)
        is_causal = dict(zip(names, args, strict=False)).get("is_causal")  # half is then skipped
        return (1 if is_causal else 2) * products * query.numel() * key.shape[-2]
    return 0


def waits_for(
    func: Any, args: Any, kwargs: dict[str, Any], result: Any, place: torch.device
) -> bool:
    packet = func.overloadpacket
    if packet in _INDEXERS:  # the size of the result depends on a mask's values
        return any(x is not None and (x.dtype, x.device) == (torch.bool, place) for x in args[1])
    if packet in (aten._to_copy, aten.copy_):
        source = args[packet is aten.copy_]
        is_blocking = not (kwargs.get("non_blocking") or any(args[2:]))
        return is_blocking and result.is_cpu and getattr(source, "is_cuda", False)
    return packet in _READS and args[0].device == place


class Observer(TorchDispatchMode):
    """Sees each operation on plain tensors, which is what a subclass really computes."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs or {})
            self.observe(func, args, kwargs or {}, result)
        return result

    def observe(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        raise NotImplementedError


class Counter(Observer):
    def __init__(self, place: torch.device) -> None:
        super().__init__()
        self.counts, self._place = Counts(0, 0, 0), place
        self._made: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def observe(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        flops, saved, waits = self.counts
        if torch._C._current_graph_task_id() >= 0:
            saved = max(saved, sum(storage.nbytes() for storage in self._made))
            self._made.clear()
        elif not func.is_view:
            self._made |= self._storages(result) - self._storages((args, kwargs))
        waits += waits_for(func, args, kwargs, result, self._place)
        self.counts = Counts(flops + flops_of(func, args), saved, waits)

    def _storages(self, values: Any) -> set[torch.UntypedStorage]:
        tensors = (item for item in tree_leaves(values) if isinstance(item, Tensor))
        return {x.untyped_storage() for x in tensors if x.device == self._place}
