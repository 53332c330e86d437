"""Sends the large arrays that NumPy and torch make to disk, once a share of RAM is used."""

import contextlib
import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from leantrainer import _C
from leantrainer.compat import pytorch
from leantrainer.ops.pages import UNBOUNDED

LARGE_BYTES = 8 * 2**20  # for torch: a smaller tensor is left to its own allocator
_aten = torch.ops.aten
_COPIES = (_aten.clone.default, pytorch.TO_COPY)


@contextlib.contextmanager
def spilling_arrays(memory: int, folder: Path | None, disk: int = UNBOUNDED) -> Iterator[None]:
    """In this thread, NumPy takes `memory` bytes of RAM, and then `disk` bytes in `folder`."""
    previous = _C.allocator_swap(_C.allocator_create(memory, disk, os.fsencode(folder or "")))
    try:
        yield
    finally:
        _C.allocator_swap(previous)


@contextlib.contextmanager
def in_plain_memory() -> Iterator[None]:
    """Pauses all spilling, for work whose own temporaries are bounded."""
    previous = _C.allocator_swap(None)
    try:
        with (pytorch.dispatch_modes_off or contextlib.nullcontext)():
            yield
    finally:
        _C.allocator_swap(previous)


def _is_large(tensor: Tensor) -> bool:
    return tensor.numel() * tensor.element_size() >= LARGE_BYTES


def _is_plain(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
    return type(tensor) is Tensor and tensor.is_cpu and is_dense


def _from_numpys_allocator(like: Tensor) -> Tensor:
    memory = torch.from_numpy(np.empty(like.untyped_storage().nbytes(), np.uint8))
    empty = torch.empty(0, dtype=like.dtype, device="cpu")
    return empty.set_(memory.untyped_storage(), 0, like.shape, like.stride())


@functools.cache
def _variant_with_outputs(func: Any) -> tuple[Any, list[str]] | None:
    """The overload that writes into given tensors, and the names of those arguments."""

    def inputs(overload: Any) -> list[tuple[str, str]]:
        arguments = pytorch.schema_of(overload).arguments
        return [(item.name, str(item.type)) for item in arguments if not item.is_out]

    for name in func.overloadpacket.overloads():
        other = getattr(func.overloadpacket, name)
        outputs = [item.name for item in pytorch.schema_of(other).arguments if item.is_out]
        # A generated one only copies what the plain one returns.
        if outputs and inputs(other) == inputs(func) and torch.Tag.generated not in other.tags:
            return other, outputs
    return None


def _foreseen(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """The results without their data, or none if their shapes depend on values."""

    def without_data(tensor: Tensor) -> Tensor:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")

    args, kwargs = pytorch.tree_map_only(Tensor, without_data, (args, kwargs))
    try:
        result = func(*args, **kwargs | ({"device": "meta"} if "device" in kwargs else {}))
    except Exception:  # the real call follows, and raises if the fault is the caller's
        return []
    return list(result) if isinstance(result, tuple) else [result]


def _with_masks_as_positions(tensor: Tensor, indices: list[Any]) -> tuple[Tensor, list[Any]]:
    positions: list[Any] = []
    for index in indices:
        if index is None or index.dtype != torch.bool:
            positions.append(index)
        elif index.dim() and index.shape == tensor.shape[len(positions) :][: index.dim()]:
            positions += index.nonzero().unbind(1)
        else:
            return tensor, indices
    return tensor, positions


def _log_sum_exp_in_parts(logits: Tensor, dims: list[int], keepdim: bool = False) -> Tensor:
    """torch's kernel makes a copy of its whole input."""
    if not dims or 0 in (dim % logits.dim() for dim in dims):
        return torch.logsumexp(logits, dims, keepdim)
    rows = max(LARGE_BYTES // logits[0].nbytes, 1)
    return torch.cat([torch.logsumexp(part, dims, keepdim) for part in logits.split(rows)])


class SpillingTensors(pytorch.DispatchMode):
    """torch has no allocator to replace, so its large results are written into NumPy's memory."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = [item for item in pytorch.tree_leaves((args, kwargs)) if isinstance(item, Tensor)]
        if (
            not (all(map(_is_plain, tensors)) and any(map(_is_large, tensors)))
            or torch.device(kwargs.get("device") or "cpu").type != "cpu"
            or kwargs.get("pin_memory")
            or pytorch.schema_of(func).is_mutable
            or torch.Tag.nondeterministic_seeded in func.tags
        ):
            return func(*args, **kwargs)
        if func is _aten.logsumexp.default:
            return _log_sum_exp_in_parts(*args, **kwargs)
        if func is _aten.index.Tensor:
            args = _with_masks_as_positions(*args)
        variant = _variant_with_outputs(func)
        results = _foreseen(func, args, kwargs) if variant or func in _COPIES else []
        if not all(type(item) is Tensor for item in results) or not any(map(_is_large, results)):
            return func(*args, **kwargs)
        outputs = [_from_numpys_allocator(result) for result in results]
        if func in _COPIES or variant is None:
            return outputs[0].copy_(args[0])
        overload, names = variant
        return overload(*args, **kwargs, **dict(zip(names, outputs, strict=True)))
