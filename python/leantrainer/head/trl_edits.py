"""TRL's gradient for a head that was edited between its log-probabilities and backward.

TRL makes its logits again from the edited weights, where a linear layer's loss keeps the old
probabilities. Only TRL's own backward gives that result, so it runs in place of the sweep's.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from leantrainer.base.snapshot import Autocast
from leantrainer.compat.trl_chunking import Chunked
from leantrainer.head.trl_sweeps import Outputs
from leantrainer.ops.held_weights import HeldWeights

_OPERANDS = ("hidden", "weight", "bias")


class _UnlessEdited(torch.autograd.Function):
    """Takes the operands and then the sweep's results, and returns the latter."""

    @staticmethod
    def forward(ctx: Any, replay: Callable[..., list[Tensor]], *tensors: Any) -> tuple[Tensor, ...]:
        operands, results = tensors[: len(_OPERANDS)], tensors[len(_OPERANDS) :]
        # Gradients are off here, so this takes no checksum. The sweep has taken them.
        ctx.weights = HeldWeights(operands, [operands[1].dtype])
        ctx.replay = replay
        ctx.save_for_backward(*operands)
        ctx.set_materialize_grads(False)
        return tuple(result.clone() for result in results)

    @staticmethod
    def backward(ctx: Any, *upstreams: Any) -> tuple[Tensor | None, ...]:
        ctx.weights.check_versions()
        operands, needs = ctx.saved_tensors, ctx.needs_input_grad[1:][: len(_OPERANDS)]
        old = ctx.weights.as_they_were(operands)
        if all(up is None for up in upstreams) or not ctx.weights.differ_from(operands):
            return None, *[None] * len(operands), *upstreams
        leaves: list[Any] = [
            t if t is None else t.detach().requires_grad_(is_needed)
            for t, is_needed in zip(old, needs, strict=True)
        ]
        with torch.enable_grad():
            results = ctx.replay(leaves)
            total: Any = sum(
                (y * up).sum() for y, up in zip(results, upstreams, strict=True) if up is not None
            )
        for leaf, edited in zip(leaves, operands, strict=True):
            if leaf is not None:
                leaf.data = edited.detach()
        wanted = [leaf for leaf, is_needed in zip(leaves, needs, strict=True) if is_needed]
        found = iter(torch.autograd.grad(total, wanted))
        gradients = [next(found) if is_needed else None for is_needed in needs]
        return None, *gradients, *[None] * len(upstreams)


def following_edits(chunked: Chunked, arguments: dict[str, Any], outputs: Outputs) -> Outputs:
    """The sweep's `outputs` for a call of TRL's log-probabilities with those `arguments`."""
    trained = {at: y for at, y in enumerate(outputs) if y is not None and y.requires_grad}
    if not trained:
        return outputs
    places, autocast = list(trained), Autocast()
    others = {name: value for name, value in arguments.items() if name not in _OPERANDS}

    def replay(operands: list[Any]) -> list[Tensor]:
        call = chunked.bind(**dict(zip(_OPERANDS, operands, strict=True)), **others)
        with autocast.replayed():
            results = chunked.apply(*call.args)
        return [results[at] for at in places]

    hidden, weight, bias = (arguments[name] for name in _OPERANDS)
    results = _UnlessEdited.apply(replay, hidden, weight, bias, *trained.values())
    followed = dict(zip(places, results, strict=True))
    return tuple(followed.get(at, output) for at, output in enumerate(outputs))
