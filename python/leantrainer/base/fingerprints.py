"""Shows an edit of a tensor that its version does not count, as one through `.data` or NumPy."""

import torch
from torch import Tensor

_INTEGERS = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.int8}


def fingerprint(tensor: Tensor) -> Tensor:
    """Each row's sum of its bits, which is exact in any order, and takes one read of the tensor.

    The words are as wide as the rows allow. In narrow ones, two flipped signs would cancel.
    """
    rows = tensor.detach().reshape(*tensor.shape[:1] or (1,), tensor.shape[1:].numel()).contiguous()
    width = rows.shape[1] * rows.element_size()
    word = next(kind for size, kind in _INTEGERS.items() if width % size == 0)
    is_aligned = rows.storage_offset() * rows.element_size() % word.itemsize == 0
    words = (rows if is_aligned else rows.clone()).view(word)
    if word.itemsize > rows.element_size():
        return words.sum(1, dtype=word)
    return torch.stack([words.sum(1, dtype=word), *words.aminmax(dim=1)], 1)
