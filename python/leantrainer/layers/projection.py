"""A linear layer and its LoRA adapter as one autograd node, which keeps no copy of its input."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from leantrainer.compat.pytorch import is_wanted
from leantrainer.layers.remaking import Offer, offer_for


class Adapter(NamedTuple):
    """Adds `scale * (dropout(input) @ down @ up + bias)`, computed in the dtype of `down`."""

    down: Tensor
    up: Tensor
    bias: Tensor | None
    scale: float
    dropout: float
    dropout_dtype: torch.dtype  # on a GPU the draws depend on it


class _Call(NamedTuple):
    """What the node needs, other than the tensors that it has gradients for."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    adapter: Adapter | None
    hidden: Tensor | None  # between the adapter's two products
    mask: Tensor | None
    offer: Offer | None


def _rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


def _product(first: Tensor, second: Tensor, scale: float) -> Tensor:
    """Scales before it rounds, so fp16 overflows no sooner than it does in stock."""
    return torch.addmm(first.new_empty(()), first, second, beta=0, alpha=scale)


def _add_product(total: Tensor, first: Tensor, second: Tensor, scale: float = 1.0) -> Tensor:
    if total.dtype == first.dtype == second.dtype:
        return total.addmm_(first, second, alpha=scale)
    return total.add_(first @ second, alpha=scale)


class _Projection(torch.autograd.Function):
    """Its output is a blank, to be filled in afterwards.

    A recomputation stops at the last tensor that is saved, which must come before the product.
    """

    @staticmethod
    def forward(ctx: Any, call: _Call, input: Tensor, *operands: Any) -> Tensor:
        weight, _, down, up, *_ = operands
        _, needs_input, needs_weight, _, needs_down, needs_up, *_ = ctx.needs_input_grad
        sources: tuple[Tensor | None, ...] = ()
        ctx.recipe, ctx.dtype, ctx.input_shape = None, call.dtype, input.shape
        if needs_weight or needs_down or needs_up:
            sources = call.offer.sources if call.offer else (input,)
            if call.offer:
                ctx.recipe = call.offer.recipe
                ctx.recipe.readers += 1
        if call.adapter:
            ctx.scale, ctx.boost = call.adapter.scale, 1 / (1 - call.adapter.dropout)
        ctx.are_given = [operand is not None for operand in (input, *operands)]
        ctx.is_row_major = weight is not None and weight.is_contiguous()
        weight = weight if needs_input else None
        ctx.save_for_backward(weight, down, up, call.hidden, call.mask, *sources)
        return input.new_empty_strided(call.shape, (0,) * len(call.shape), dtype=call.dtype)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        # `autograd.grad` may ask for only some of those that `needs_input_grad` names.
        nodes = (node for node, _ in ctx.next_functions)
        needs = (is_given and is_wanted(next(nodes)) for is_given in ctx.are_given)
        needs_input, needs_weight, needs_bias, needs_down, needs_up, needs_shift, needs_base = needs
        weight, down, up, hidden, mask, *sources = ctx.saved_tensors
        grad = _rows(upstream).contiguous()
        input: Any = None
        grad_input: Any = None
        grad_weight = grad_down = grad_up = grad_shift = None
        if sources:
            dtype = ctx.dtype if down is None else down.dtype
            input = _rows(ctx.recipe.make(sources, dtype) if ctx.recipe else sources[0])
        if needs_weight:
            rows = input.to(grad.dtype)
            grad_weight = rows.t() @ grad if ctx.is_row_major else (grad.t() @ rows).t()
            del rows
        if down is not None:
            cast_grad = grad.to(down.dtype)
            grad_hidden = _product(cast_grad, up.t(), ctx.scale * ctx.boost)
            if needs_down or needs_up:
                input = input.to(down.dtype) if mask is None else input.to(down.dtype) * mask
            if needs_down:
                grad_down = (grad_hidden.t() @ input).t()
            if needs_up:
                if torch.is_grad_enabled():  # the saved one is not in the graph
                    hidden = _product(input, down, ctx.boost)
                grad_up = _product(cast_grad.t(), hidden, ctx.scale).t()
            grad_shift = cast_grad.sum(0) * ctx.scale if needs_shift else None
            del cast_grad
        del input, sources
        if needs_input:
            if weight is not None:
                grad_input = grad @ weight.to(grad.dtype).t()
            if down is not None and mask is None and grad_input is not None:
                _add_product(grad_input, grad_hidden, down.t())
            elif down is not None:
                share = grad_hidden @ down.t()
                share = share if mask is None else share.mul_(mask)
                grad_input = share if grad_input is None else grad_input.add_(share)
            grad_input = grad_input.view(ctx.input_shape)
        grad_bias = grad.sum(0) if needs_bias else None
        grad_base = upstream if needs_base else None
        return None, grad_input, grad_weight, grad_bias, grad_down, grad_up, grad_shift, grad_base


def project(
    input: Tensor,
    dtype: torch.dtype,
    weight: Any = None,
    bias: Tensor | None = None,
    adapter: Adapter | None = None,
    base: Tensor | None = None,
) -> Tensor:
    """`input @ weight + bias` in `dtype`, or else a `base` of that dtype, plus the adapter."""
    offer, given = offer_for(input), input
    narrow = adapter.down.dtype if adapter and weight is None else dtype
    if offer is None and narrow.itemsize < input.dtype.itemsize:
        input = input.to(narrow)  # which is then the smaller one to save
    hidden: Any = None
    mask = None
    with torch.no_grad():
        rows = _rows(offer.cast(input, narrow) if offer else input.to(narrow))
        if adapter:
            kept = rows if adapter.down.dtype == narrow else _rows(given)
            if adapter.dropout:
                drawn = _rows(given).to(adapter.dropout_dtype)
                kept, mask = torch.native_dropout(drawn, adapter.dropout, True)
                del drawn
            hidden = kept.to(adapter.down.dtype) @ adapter.down
            del kept
    down, up, shift = adapter[:3] if adapter else (None, None, None)
    shape = (*input.shape[:-1], (weight if base is None else base).shape[-1])
    output = None
    if torch.is_grad_enabled():
        call = _Call(shape, dtype, adapter, hidden, mask, offer)
        output = _Projection.apply(call, input, weight, bias, down, up, shift, base)
    with torch.no_grad():
        if base is not None:
            result = _rows(base).clone()
        elif bias is None:
            result = rows @ weight.to(dtype)
        else:
            result = torch.addmm(bias.to(dtype), rows, weight.to(dtype))
        if adapter:
            _add_product(result, hidden, adapter.up, adapter.scale)
            if shift is not None:
                result.add_(shift, alpha=adapter.scale)
        if output is None:
            return result.view(shape)
        output.data = result.view(shape)
    return output
