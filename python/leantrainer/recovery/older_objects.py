"""Finds the tensors that this process holds besides a run's own, so that none is blamed unseen."""

import gc
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from leantrainer.ops.devices import is_extension_buffer

_MOST_WORKSPACES = 128 * 2**20  # cuBLAS takes one from torch's allocator for each thread


def _storage_sizes(device: torch.device, objects: Iterable[Any]) -> dict[int, int]:
    # isinstance would ask each object for its class, which wakes lazy modules and proxies.
    tensors = (x for x in objects if type(x) is Tensor or issubclass(type(x), nn.Parameter))
    sizes = {}
    for tensor in tensors:
        try:
            if tensor.device == device and not is_extension_buffer(tensor):
                storage = tensor.untyped_storage()
                sizes[storage.data_ptr()] = storage.nbytes()
        except (NotImplementedError, RuntimeError):  # it is sparse, or only wraps another
            continue
    return sizes


def older_bytes(device: torch.device, own: Iterable[Any], unexplained: int) -> int:
    """The part of `unexplained` that is in tensors other than `own`."""
    if device.type == "cuda" and unexplained > _MOST_WORKSPACES:
        return unexplained  # all of it is tensors, though an old graph hides its own from Python
    try:
        sizes = _storage_sizes(device, gc.get_objects())
    except MemoryError:  # not even the list of objects fits
        return 0
    others = sizes.keys() - _storage_sizes(device, own).keys()
    return min(sum(sizes[address] for address in others), unexplained)
