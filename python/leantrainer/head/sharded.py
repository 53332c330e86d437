"""Lazy logits under FSDP2 and DeepSpeed, which learn of backward from hooks on a module's outputs.

A fused loss sends no gradient through its logits. So those hooks move to a node through which the
gradients of the head's operands all pass, whether the logits stay lazy or not. Each process then
starts its collectives in stock's order, whatever the others have fused.
"""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from leantrainer.compat.sharding import VIEW_BASE, is_backward_signal
from leantrainer.head.head_call import OutputHooks
from leantrainer.head.lazy import LAZY, LazyLogits, handles


class _RunsHooks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hooks: OutputHooks, *operands: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.hooks = hooks
        return tuple(operand.view_as(operand) for operand in operands)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        # Backward would have come to the latest tensor first.
        for _, hook in sorted(ctx.hooks.values(), key=lambda entry: -entry[0]):
            gradients = tuple(None if item is None else hook(item) for item in gradients)
        return None, *gradients


def with_output_hooks(*operands: Any) -> tuple[OutputHooks, list[Any]]:
    """An empty table, and the same operands behind a node that will run the hooks in it."""
    hooks: OutputHooks = OrderedDict()
    trained = [item for item in operands if item is not None and item.requires_grad]
    if not (trained and torch.is_grad_enabled()):
        return hooks, list(operands)
    behind = dict(zip(map(id, trained), _RunsHooks.apply(hooks, *trained), strict=True))
    return hooks, [behind.get(id(item), item) for item in operands]


def _tables_of(lazy: LazyLogits) -> list[OutputHooks]:
    """One for each head that it draws on, or none if any of those is not sharded."""
    tables = [source.output_hooks for source in lazy.sources if source.output_hooks is not None]
    return tables if len(tables) == len(lazy.sources) else []


@handles(Tensor.register_hook, on=LAZY)
def _move_hook(_: Any, lazy: LazyLogits, hook: Callable[[Tensor], Tensor]) -> Any:
    if not (is_backward_signal(hook) and (tables := _tables_of(lazy))):
        return NotImplemented
    handle = RemovableHandle(tables[0], extra_dict=tables[1:])
    for source, table in zip(lazy.sources, tables, strict=True):
        age = next(at for at, member in enumerate(source.members) if member() is lazy)
        table[handle.id] = age, hook
    return handle


@handles(VIEW_BASE, on=LAZY)
def _is_no_view(_: Any, lazy: LazyLogits) -> Any:
    """FSDP2 asks, since editing a view would lose its hook. A moved hook cannot be lost."""
    return None if _tables_of(lazy) else NotImplemented
