"""What paged gradients and streamed weights do alike, for operations that need not fetch them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from leantrainer.compat import paging as compat
from leantrainer.compat.pytorch import tree_map_only


def is_over_lists(func: Any, args: Any) -> bool:
    """Whether it changes several tensors in place, each with its own item of every list."""
    if not compat.updates_lists(func):
        return False
    has_packed_scalars = any(isinstance(item, Tensor) and item.dim() > 0 for item in args)
    lengths = {len(item) for item in args if isinstance(item, list)} - {0}
    return len(lengths) == 1 and lengths != {1} and not has_packed_scalars


def each_item(func: Any, args: Any, kwargs: dict[str, Any]) -> None:
    for at in range(len(args[0])):
        func(*(item[at : at + 1] if isinstance(item, list) else item for item in args), **kwargs)


def view_of(
    func: Any, args: Any, kwargs: dict[str, Any], stand_in: Callable[[Tensor], Tensor]
) -> Any:
    """A view stands in for the same values, so that a write through it is not lost."""
    if torch.is_inference_mode_enabled():  # then `to` and `reshape` arrive whole, and may copy
        result = func.decompose(*args, **kwargs)
        if result is not NotImplemented:
            return result
    base = args[0]
    whole = torch.empty(base.stored_bytes // base.itemsize, dtype=base.dtype, device="meta")
    layout = whole.as_strided(base.shape, base.stride(), base.storage_offset())
    views = func(layout, *args[1:], **kwargs)
    with torch.inference_mode(base.is_inference()):  # a view is of its base's kind
        return tree_map_only(Tensor, stand_in, views)
