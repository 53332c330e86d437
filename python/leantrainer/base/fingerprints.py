"""Shows an edit of a tensor that its version does not count, as one through `.data` or NumPy."""

import math

import torch
from torch import Tensor

_WIDEST_WORDS = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.int8}


def _words(tensor: Tensor) -> Tensor:
    """Its rows, in integers as wide as they allow. In narrow ones, two flipped signs cancel."""
    rows = tensor.detach()
    if rows.dim() != 2:
        rows = rows.reshape(*rows.shape[:1] or (1,), rows.shape[1:].numel())
    rows, size = rows.contiguous(), rows.element_size()
    word = _WIDEST_WORDS[math.gcd(rows.shape[1] * size, 8)]
    is_aligned = rows.storage_offset() * size % word.itemsize == 0
    return (rows if is_aligned else rows.clone()).view(word)


def fingerprint(tensor: Tensor) -> Tensor:
    """Each row's sum of its bits, which is exact in any order, and takes one read of the tensor."""
    words = _words(tensor)
    if words.shape[1] == 1:  # as in a bias
        return words.clone()
    if words.element_size() > tensor.element_size():
        return words.sum(1, dtype=words.dtype)
    return torch.stack([words.sum(1, dtype=words.dtype), *words.aminmax(dim=1)], 1)


def ordered_fingerprint(tensor: Tensor) -> Tensor:
    """It also shows values that have changed places, as shuffled tokens or a moved mask do."""
    once = tuple(slice(None if step else 1) for step in tensor.stride())  # of what is expanded
    values = tensor.detach()[once].resolve_conj()
    words = _words(values.reshape(-1, *values.shape[-1:]))
    return torch.cat([words.sum(axis, dtype=words.dtype) for axis in (0, 1)])
