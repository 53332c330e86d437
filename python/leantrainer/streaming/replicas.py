"""DataParallel cannot copy a model that does not fit, so its shares of a batch take turns."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from leantrainer.base.snapshot import Buffers, stateful_buffers
from leantrainer.compat.rebinding import swapped


def _scatter(scatter: Any, args: Any, kwargs: Any, devices: Sequence[int]) -> Any:
    return scatter(args, kwargs, [devices[0]] * len(devices))


@contextlib.contextmanager
def _as_replica_on(gpu: int, first: int, start: Buffers, kept: Buffers) -> Iterator[None]:
    """A replica draws from its own GPU's random stream, and its buffers are thrown away."""
    stream = torch.cuda.get_rng_state(first)
    torch.cuda.set_rng_state(torch.cuda.get_rng_state(gpu), first)
    start.restore()
    try:
        yield
    finally:
        torch.cuda.set_rng_state(torch.cuda.get_rng_state(first), gpu)
        torch.cuda.set_rng_state(stream, first)
        kept.restore()


def _apply(
    gpus: Sequence[int], models: Sequence[nn.Module], args: Sequence[Any], kwargs: Sequence[Any]
) -> list[Any]:
    model, buffers = models[0], stateful_buffers(models[0])
    start = Buffers(buffers)
    outputs, kept = [model(*args[0], **kwargs[0])], Buffers(buffers)
    for gpu, share, named in zip(gpus[1:], args[1:], kwargs[1:], strict=False):
        with _as_replica_on(gpu, gpus[0], start, kept):
            outputs.append(model(*share, **named))
    return outputs


def shares_in_turn(parallel: nn.DataParallel[Any]) -> contextlib.ExitStack:
    """The batch is cut and the outputs are joined as in stock, so the loss is the same."""
    stack = contextlib.ExitStack()
    stack.enter_context(swapped(parallel, "scatter", functools.partial(_scatter, parallel.scatter)))
    stack.enter_context(swapped(parallel, "replicate", lambda model, ids: [model] * len(ids)))
    apply = functools.partial(_apply, parallel.device_ids)
    stack.enter_context(swapped(parallel, "parallel_apply", apply))
    return stack
