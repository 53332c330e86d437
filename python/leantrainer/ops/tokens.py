"""Autograd over the extension's per-token quantities, of one head or of a pair."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from leantrainer import _C
from leantrainer.compat.pytorch import graph_task
from leantrainer.ops.devices import device_for
from leantrainer.ops.held_weights import HeldWeights
from leantrainer.ops.operands import Projection
from leantrainer.ops.unfused import unfused_logits, unfused_quantities

# The fields of the extension's TokenState. The first four have gradients.
_FIELDS, _QUANTITIES, _LOG_COLLISION, _BEST = 13, 4, 4, 5
_OPERANDS = 4  # of a projection

_Picked = tuple[Tensor, Tensor]  # keys, and the gradients of those logits
_Mailbox = defaultdict[int, list[_Picked]]  # by backward pass


@dataclass(frozen=True, eq=False)
class Tokens:
    """What a sweep found about one head's rows. Each quantity is float32, with one value a row."""

    projection: Projection
    log_sum_exp: Tensor
    entropy: Tensor
    total: Tensor  # of the logits
    divergence: Tensor  # KL from the other head or from their mixture, and zero for a lone head
    _states: Tensor
    _settings: "_Settings"
    _side: int  # its place among the sweep's heads

    @property
    def log_collision(self) -> Tensor:
        """The log of the sum of the squared probabilities, with no gradient."""
        return self._states[:, _LOG_COLLISION].clone()

    @property
    def best(self) -> Tensor:
        """The first class with the greatest logit."""
        return self._states.view(torch.int32)[:, _BEST].long()

    @torch.compiler.disable
    def pick(self, rows: Tensor, classes: Tensor, normalized: bool) -> Tensor:
        """Single logits or log-probabilities. One that is out of range is NaN."""
        count, read = self.projection.classes, classes.reshape(-1).long()
        for at, weight in enumerate(self.projection.tensors[1:], self._side * _OPERANDS + 1):
            if weight is not None:
                self._settings.weights.check_rows(weight, at, read.clamp(0, count - 1))
        keys = torch.where((classes >= 0) & (classes < count), rows * count + classes.long(), -1)
        picked = _Pick.apply(self.log_sum_exp, self, keys.reshape(-1).contiguous(), normalized)
        return picked.reshape(keys.shape).clone()


@dataclass(frozen=True)
class _Settings:
    options: list[Any]  # each projection's, after its operands
    second_weight: float
    scratch: int
    gathers: bool
    on_unfused: Callable[[str], None]
    weights: HeldWeights
    picked: list[_Mailbox] = field(default_factory=lambda: [defaultdict(list), defaultdict(list)])

    def projections(self, operands: Sequence[Any]) -> list[Projection]:
        found = []
        for index, options in enumerate(self.options):
            input, weight, bias, adapter = operands[index * _OPERANDS : (index + 1) * _OPERANDS]
            dtype, scale, softcap = options
            found.append(Projection(input, weight, bias, dtype, scale, softcap, adapter))
        return found

    def problem(self, heads: list[Projection], states: Sequence[Tensor], gathered: Any) -> Any:
        given = [(head.for_extension(), state) for head, state in zip(heads, states, strict=True)]
        first, second = (*given, None)[:2]
        return first, second, self.second_weight, gathered, self.scratch


@torch.compiler.disable
def sweep_tokens(
    projections: Sequence[Projection],
    scratch: int,
    second_weight: float = 0.0,
    likelihoods_only: bool = False,
    on_unfused: Callable[[str], None] = lambda reason: None,
) -> list[Tokens]:
    """One pass over the logits of one head, or of two with the same rows and classes.

    With a `second_weight`, divergences are from the mixture in which the second head has that part.
    `likelihoods_only` says that only log-sum-exps and picks are likely to need gradients, which
    saves a frozen head a product. `on_unfused` is told why backward needs the real logits.
    """
    first = projections[0]
    operands: list[Any] = []
    for projection in projections:
        if projection.input.device != first.input.device:
            raise ValueError(
                f"one head is on {first.input.device} and the other on {projection.input.device}"
            )
        operands += [*projection.for_extension()[:3], projection.adapter]
    if is_trained := torch.is_grad_enabled() and any(item.requires_grad for item in projections):
        # A teacher may have run in inference mode, whose tensors autograd refuses to save.
        operands = [t.clone() if t is not None and t.is_inference() else t for t in operands]
    is_frozen = not any(t is not None and t.requires_grad for t in operands[1:])
    is_plain = len(projections) == 1 and first.softcap is None
    options = [(item.dtype, item.scale, item.softcap) for item in projections]
    gathers = likelihoods_only and is_trained and is_frozen and is_plain
    weights = HeldWeights(operands, [item.dtype for item in projections])
    settings = _Settings(options, second_weight, scratch, gathers, on_unfused, weights)
    outputs = iter(_Sweep.apply(settings, *operands))
    found = []
    for side, projection in enumerate(settings.projections(operands)):
        log_sum_exp, entropy, total, divergence, states = itertools.islice(outputs, _QUANTITIES + 1)
        found.append(
            Tokens(projection, log_sum_exp, entropy, total, divergence, states, settings, side)
        )
    return found


class _Sweep(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: _Settings, *operands: Any) -> tuple[Tensor, ...]:
        heads = settings.projections(operands)
        input = heads[0].input
        backend = device_for(input.device)
        states = [backend.allocate((len(head.input), _FIELDS), torch.float32) for head in heads]
        gathered = backend.allocate(input.shape, torch.float32) if settings.gathers else None
        backend.run(_C.tokens_forward, settings.problem(heads, states, gathered))
        outputs, constants = [], [*states]
        for head, state in zip(heads, states, strict=True):
            quantities = [column.clone() for column in state[:, :_QUANTITIES].unbind(1)]
            constants += [] if head.requires_grad else quantities[:-1]
            outputs += [*quantities, state]
        ctx.mark_non_differentiable(*constants)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(gathered, *states, *operands)
        ctx.settings = settings
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *upstreams: Tensor | None) -> tuple[Tensor | None, ...]:
        settings: _Settings = ctx.settings
        count = len(settings.options)
        settings.weights.check_versions()
        gathered, *saved = ctx.saved_tensors
        states, operands = saved[:count], saved[count:]
        backend = device_for(operands[0].device)
        of_rows = [upstreams[side * (_QUANTITIES + 1) :][:_QUANTITIES] for side in range(count)]
        picked = [_collect(mailbox, backend.device) for mailbox in settings.picked[:count]]
        needs = ctx.needs_input_grad[1:]
        if reason := settings.weights.why_unfused(operands):
            settings.on_unfused(reason)
            results_of = functools.partial(_unfused_results, settings, of_rows, picked)
            return None, *settings.weights.unfused_gradients(operands, needs, results_of)
        operands = settings.weights.as_they_were(operands)
        gradients = [
            backend.allocate(operand.shape, operand.dtype) if is_needed else None
            for operand, is_needed in zip(operands, needs, strict=True)
        ]
        sides = []
        for side in range(count):
            input, weight, bias, adapter = gradients[side * _OPERANDS :][:_OPERANDS]
            dense = tuple(item if item is None else item.contiguous() for item in of_rows[side])
            sides.append(
                (dense, *picked[side], (input, adapter if weight is None else weight, bias))
            )
        problem = settings.problem(settings.projections(operands), states, gathered)
        backend.run(_C.tokens_backward, problem, *sides)
        return None, *gradients


def _collect(mailbox: _Mailbox, device: torch.device) -> _Picked:
    nothing = torch.empty(0, dtype=torch.float32, device=device)
    picked = mailbox.pop(graph_task(), None) or [(nothing.long(), nothing)]
    keys, gradients = (torch.cat(parts) for parts in zip(*picked, strict=True))
    keys, order = keys.sort(stable=True)
    return keys, gradients[order]


def _unfused_results(
    settings: _Settings, of_rows: Any, picked: list[_Picked], operands: list[Any]
) -> list[tuple[Tensor, Tensor | None]]:
    logits = [unfused_logits(head).float() for head in settings.projections(operands)]
    pairs = []
    for side, quantities in enumerate(unfused_quantities(logits, settings.second_weight)):
        keys, of_picks = picked[side]
        pairs += [*zip(quantities, of_rows[side], strict=True), (logits[side].take(keys), of_picks)]
    return pairs


class _Pick(torch.autograd.Function):
    """Posts its gradient to the sweep, where it meets the softmax that it nearly cancels.

    Taking the log-sum-exp as an input makes autograd run that sweep's backward after this one.
    """

    @staticmethod
    def forward(ctx: Any, _: Tensor, tokens: Tokens, keys: Tensor, normalized: bool) -> Tensor:
        backend = device_for(keys.device)
        result = backend.allocate(keys.shape, torch.float32)
        head = (tokens.projection.for_extension(), tokens._states)
        backend.run(_C.tokens_pick, head, keys, normalized, result)
        ctx.save_for_backward(keys)
        ctx.mailbox, ctx.normalized = tokens._settings.picked[tokens._side], normalized
        ctx.shape = (len(tokens.log_sum_exp), tokens.projection.classes)
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (keys,), (rows, classes) = ctx.saved_tensors, ctx.shape
        ctx.mailbox[graph_task()].append((keys, upstream))
        of_log_sum_exp = upstream.new_zeros(rows)
        if ctx.normalized:
            places = (keys // classes).clamp(0, rows - 1)
            of_log_sum_exp = of_log_sum_exp.index_put((places,), -upstream, accumulate=True)
        return of_log_sum_exp, None, None, None
