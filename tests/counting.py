"""Counts a step's matrix work, and its waits for the GPU, without hooks on any module."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

aten = torch.ops.aten
_PRODUCTS = {aten.mm: aten.mm, aten.addmm: aten.addmm, aten.addmm_: aten.addmm}
_READS = (aten._local_scalar_dense, aten.nonzero, aten.equal, aten.masked_select)


def _waits(operation, args, kwargs, result):
    if not any(isinstance(leaf, torch.Tensor) and leaf.is_cuda for leaf in tree_leaves(args)):
        return False
    if operation is aten.index:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    is_fetch = operation is aten._to_copy and result.is_cpu and not kwargs.get("non_blocking")
    return is_fetch or operation in _READS


class Counter(TorchDispatchMode):
    """The extension's products are seen only on a CPU, and its own waits not at all."""

    def __init__(self):
        super().__init__()
        self.flops = self.waits = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs)
            if product := _PRODUCTS.get(func.overloadpacket):
                self.flops += flop_registry[product](*args, out_val=result)
            self.waits += _waits(func.overloadpacket, args, kwargs, result)
        return result
