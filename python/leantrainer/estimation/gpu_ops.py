"""Where a GPU keeps other tensors than a CPU does: attention, dropout and autocast."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from leantrainer.compat import pytorch

# CUDA's autocast runs these in fp32, and the CPU's does not. `__pow__` and `pow` are two functions.
_WIDENED = {
    *("layer_norm", "group_norm", "softmax", "log_softmax", "logsumexp", "softplus", "norm"),
    *("pow", "__pow__", "exp", "expm1", "log", "log1p", "rsqrt", "reciprocal", "sum", "cumsum"),
}


class _FusedAttention(torch.autograd.Function):
    """What the flash and the memory-efficient kernels save and allocate."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> Tensor:
        # The heads lie inside the positions, so that joining them afterwards copies nothing.
        shape = (*query.shape[:-3], query.shape[-2], query.shape[-3], value.shape[-1])
        output = query.new_empty(shape).transpose(-2, -3)
        log_sum_exp = query.new_empty(query.shape[:-1], dtype=torch.float32)
        ctx.save_for_backward(query, key, value, bias, output, log_sum_exp)
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, bias, *_ = ctx.saved_tensors
        gradients = [torch.empty_like(tensor) for tensor in (query, key, value)]
        torch.empty_like(query, dtype=torch.float32)  # the query's gradient is summed in fp32
        if ctx.needs_input_grad[3]:
            scores = query.new_empty((*query.shape[:-1], key.shape[-2]))
            return *gradients, scores.sum_to_size(bias.shape)
        return *gradients, None


def _dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """A GPU keeps a mask of one byte an element, where a CPU keeps floats."""
    if training and 0 < p < 1 and not inplace:
        return torch.native_dropout(input, p, True)[0]
    return F.dropout(input, p, training, inplace)


def _math_attention(query: Tensor, key: Tensor, value: Tensor, bias: Any, dropout: float) -> Tensor:
    with torch.autocast("cpu", enabled=False):
        scale = query.shape[-1] ** -0.25  # each side takes the root, which copies both
        scores = (query.float() * scale) @ (key.float() * scale).mT
        if bias is not None:
            scores.add_(bias)
        weights = scores.softmax(-1)
        del scores
        return (_dropout(weights, dropout) @ value.float()).to(query.dtype)


class GpuOps(TorchFunctionMode):
    """`repeats_groups` is what our trainers do for grouped-query attention without flash."""

    def __init__(self, arch: int, repeats_groups: bool) -> None:
        super().__init__()
        self._is_ampere = arch >= 80
        self._repeats_groups = repeats_groups

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if func is F.scaled_dot_product_attention:
            return self._attention(*args, **kwargs)
        if func is F.dropout:
            return _dropout(*args, **kwargs)
        if name in _WIDENED and torch.is_autocast_enabled("cpu") and not kwargs.get("dtype"):
            args = [_widened(value) for value in args]
            kwargs = {key: _widened(value) for key, value in kwargs.items()}
        return func(*args, **kwargs)

    def _attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else query.dtype
        has_flash = self._is_ampere and dtype != torch.float32 and attn_mask is None
        is_fused = query.dim() == 4 and (self._is_ampere or dtype != torch.bfloat16)
        groups = query.shape[-3] // key.shape[-3] if enable_gqa else 1
        if groups > 1 and not (has_flash or (is_fused and pytorch.EFFICIENT_ATTENTION_GROUPS)):
            key, value = (tensor.repeat_interleave(groups, -3) for tensor in (key, value))
            is_fused &= self._repeats_groups
        query, key, value = (tensor.to(dtype) for tensor in (query, key, value))
        bias = None if attn_mask is None else attn_mask.to(dtype)
        if is_fused:
            return _FusedAttention.apply(query, key, value, bias)
        return _math_attention(query, key, value, bias, dropout_p)


def _widened(value: Any) -> Any:
    is_narrow = type(value) in (Tensor, torch.nn.Parameter) and value.dtype.itemsize == 2
    return value.float() if is_narrow and value.is_floating_point() else value
