"""Finds the head's input behind logits that are real, as when a custom loss has read them."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from leantrainer.base.overrides import ForwardOverride
from leantrainer.head.adapters import summed
from leantrainer.head.heads import Candidate, adapter_heads
from leantrainer.head.lazy import LazyLogits, LazyProjection
from leantrainer.head.padded import completed
from leantrainer.ops.operands import FLOAT_DTYPES, Projection, autocast_dtype
from leantrainer.ops.unfused import unfused_logits

_SUMMING_ERROR = 1e-5  # of a row's largest logit, when a product adds in another order


def _gives(terms: list[Projection], logits: Tensor, scratch: int) -> bool:
    """Whether the logits are the sum of the terms', up to the rounding of their products."""
    projection = terms[0]
    step = max(scratch // (8 * 4 * projection.classes * len(terms)), 1)
    pieces = (item.flatten(0, -2).split(step) for item in (logits, *(t.input for t in terms)))
    for given, *inputs in zip(*pieces, strict=True):
        parts = [unfused_logits(replace(t, input=x)) for t, x in zip(terms, inputs, strict=True)]
        ours = functools.reduce(torch.add, parts).to(projection.dtype)
        ours = ours.to(given.device, torch.float32)
        sizes = functools.reduce(torch.add, (part.abs().to(ours) for part in parts))
        slack = sizes * torch.finfo(projection.dtype).eps + sizes.amax(-1, True) * _SUMMING_ERROR
        if not ((ours - given).abs() <= slack).all():
            return False
        # Rounding to 16 bits seldom falls the other way, and a slight scaling hides in its slack.
        if projection.dtype != torch.float32 and 2 * (ours != given).sum() > given.numel():
            return False
    return True


def _joined(terms: list[Projection], logits: Tensor) -> Projection | None:
    """The wider head that the fusion makes of a head and its adapters in any other batch."""
    rows, width = logits.shape[:-1].numel(), sum(term.weight.shape[1] for term in terms)
    copies = -(-width // max(rows, 1))  # it declines a batch of few rows, so these are repeated

    def repeated(term: Projection) -> LazyProjection:
        input = term.input.expand(copies, *term.input.shape)
        return LazyProjection(
            replace(term, input=input), (copies, *logits.shape), term.dtype, logits.device
        )

    form: LazyProjection | None = repeated(terms[0])
    for term in terms[1:]:
        form = form and summed(form, repeated(term))
    return None if form is None else replace(form.projection, input=form.projection.input[0])


class _Listener:
    def __init__(self) -> None:
        self.calls: list[tuple[Tensor, torch.dtype]] = []

    def __call__(self, module: nn.Module, forward: Any, *args: Any, **kwargs: Any) -> Any:
        if args and isinstance(args[0], Tensor) and not isinstance(args[0], LazyLogits):
            self.calls.append((args[0], autocast_dtype(args[0].device) or args[0].dtype))
        return forward(*args, **kwargs)


class _LayerCalls:
    """Holds the inputs of one layer from a prediction step until its outputs are collected."""

    def __init__(self, module: nn.Linear) -> None:
        self._module = module
        self._listener = _Listener()
        self._override = ForwardOverride(module, self._listener)

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        self.forget()
        with self._override:
            yield

    def forget(self) -> None:
        self._listener.calls.clear()

    def _last_inputs(self, positions: torch.Size) -> list[Tensor]:
        """Of the calls that made so many rows: a batch may have been split, or have run twice.

        There are more if the batch's repeated examples have been dropped from its end.
        """
        inputs: list[Tensor] = []
        missing = positions.numel()
        for input, _ in reversed(self._listener.calls):
            if missing > 0:
                inputs.insert(0, input)
                missing -= input.shape[:-1].numel()
        return inputs if missing <= 0 else []

    def projection_for(self, logits: Tensor) -> Projection | None:
        """Its last calls, if they made a result of the logits' shape."""
        weight, bias = self._module.weight, self._module.bias
        if (
            type(weight) is not nn.Parameter
            or weight.is_meta
            or not {weight.dtype, logits.dtype} <= FLOAT_DTYPES.keys()
            or logits.shape[-1] != len(weight)
            or not (parts := self._last_inputs(logits.shape[:-1]))
            or (dtype := self._listener.calls[-1][1]) not in FLOAT_DTYPES
        ):
            return None
        rows = [completed(part).reshape(-1, weight.shape[1]).to(weight.device) for part in parts]
        input = torch.cat(rows)[: logits.shape[:-1].numel()].view(*logits.shape[:-1], -1)
        return Projection(input, weight.detach(), None if bias is None else bias.detach(), dtype)


class HeadListener:
    """Listens to one head and to the LoRA adapters on it."""

    def __init__(self, model: nn.Module, head: Candidate, scratch: int) -> None:
        self._scratch = scratch
        self._layers, self._scales = [_LayerCalls(head.module)], [1.0]
        for adapter in adapter_heads(model, [head]):
            wrapper, _, key = adapter.name.rpartition(".lora_B.")
            self._layers.append(_LayerCalls(adapter.module))
            self._scales.append(getattr(model.get_submodule(wrapper), "scaling", {}).get(key, 1.0))

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for layer in self._layers:
                stack.enter_context(layer.listening())
            yield

    def forget(self) -> None:
        for layer in self._layers:
            layer.forget()

    def form_of(self, logits: Tensor) -> LazyProjection | None:
        """How to compute `logits` again, if doing so is seen to give them."""
        with torch.no_grad():
            found = [layer.projection_for(logits) for layer in self._layers]
            terms = [replace(p, scale=s) for p, s in zip(found, self._scales, strict=True) if p]
            if not found[0] or not _gives(terms, completed(logits), self._scratch):
                return None
            projection = _joined(terms, logits) if len(terms) > 1 else terms[0]
        if projection is None:
            return None
        return LazyProjection(projection, tuple(logits.shape), logits.dtype, logits.device)
