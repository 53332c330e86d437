"""The sum of two heads' logits, such as a head's and its LoRA adapter's, as one wider head's."""

import torch
import torch.nn.functional as F
from torch import Tensor

from leantrainer.head.lazy_projection import LazyProjection
from leantrainer.ops.operands import Projection

_ALIGNMENT = 8  # columns, which cuBLAS needs for its tensor-core kernels
# Stock's loss holds about this many tensors of the logits' size at once.
LOGITS_COPIES = 4


def _side_by_side(parts: list[Tensor], gap: int, dtype: torch.dtype | None = None) -> Tensor:
    first, second = parts
    dtype = dtype or torch.promote_types(first.dtype, second.dtype)
    with torch.autocast(first.device.type, enabled=False):
        if any(part.requires_grad or type(part) is not Tensor for part in parts):
            return torch.cat([first.to(dtype), F.pad(second.to(dtype), (gap, 0))], -1)
    # Copying into place spares a cast copy of a large weight.
    width = first.shape[-1]
    joined = first.new_empty((*first.shape[:-1], width + gap + second.shape[-1]), dtype=dtype)
    joined[..., :width], joined[..., width:] = first, F.pad(second, (gap, 0))
    return joined


def summed(wide: LazyProjection, narrow: LazyProjection) -> LazyProjection | None:
    """None if no projection gives the sum, or if the copy of its weight would save nothing."""
    if (wide.shape, wide.device) != (narrow.shape, narrow.device) or not (
        wide.has_rows and narrow.has_rows
    ):
        return None
    first, second = wide.with_rows(wide.shape[:-1]), narrow.with_rows(wide.shape[:-1]).merged()
    width = first.weight.shape[1] + second.weight.shape[1]
    if (
        first.softcap is not None
        or second.softcap is not None
        or first.input.device != second.input.device
        or second.dtype not in (first.dtype, torch.float32)
        or width > LOGITS_COPIES * first.input.shape[:-1].numel()
    ):
        return None
    gap, ratio = -width % _ALIGNMENT, second.scale / first.scale
    input = _side_by_side([first.input, second.input * ratio], gap)
    bias = first.bias
    if second.bias is not None:
        bias = second.bias * ratio if bias is None else bias + second.bias * ratio
    adapter = None
    if first.weight.requires_grad and torch.is_grad_enabled():
        weight = _side_by_side([first.weight, second.weight], gap)
    else:
        weight = _side_by_side([first.weight.detach(), second.weight.detach()], gap, first.dtype)
        adapter = second.weight
        if first.adapter is not None:
            adapter = _side_by_side([first.adapter, adapter], gap)
    projection = Projection(input, weight, bias, first.dtype, first.scale, None, adapter)
    return LazyProjection(
        projection, wide.shape, torch.promote_types(wide.dtype, narrow.dtype), wide.device
    )
