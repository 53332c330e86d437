"""Checks, on a small copy, that an optimizer treats its weights separately."""

import copy
import inspect
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from leantrainer.base.snapshot import RandomState
from leantrainer.compat.paging import holds_hooks
from leantrainer.paging.optimizers import bare_step, weights_of
from leantrainer.paging.stepping import step_a_part

_SIDE = 4
_GRADIENT_SIZES = (1.0, 1e3, 1e-3, 1.0, 1.0, 1.0, 1.0)  # so that a clip of its own would act


def _small_copy(optimizer: Any) -> Any:
    """The same optimizer without its state, on a corner of each weight."""
    memo: dict[int, Any] = {id(optimizer.state): defaultdict(dict)}
    twin = memo[id(optimizer)] = object.__new__(type(optimizer))
    for _, weight in weights_of(optimizer):
        corner = weight.detach()[(slice(_SIDE),) * weight.dim()]
        memo[id(weight)] = nn.Parameter(corner.clone(), weight.requires_grad)
    own = vars(optimizer)
    # Hooks and a scheduler's wrapper of `step` lead back to the real run.
    hooks = {name: type(own[name])() for name in own if holds_hooks(name)}
    others = {name: own[name] for name in own if name not in (*hooks, "step")}
    vars(twin).update(copy.deepcopy(others, memo) | hooks)
    for group in twin.param_groups:
        if "initial_lr" in group:  # a warm-up begins at a rate that would move nothing
            group["lr"] = copy.deepcopy(group["initial_lr"])
    if callable(getattr(twin, "train", None)):  # as Trainer does, for schedule-free optimizers
        twin.train()
    return twin


def _trained(optimizer: Optimizer, in_parts: bool, device: torch.device) -> Any:
    twin, step = _small_copy(optimizer), bare_step(optimizer)
    assert step is not None
    weights = [weight for _, weight in weights_of(twin) if weight.requires_grad]
    half = len(weights) // 2
    generator, random_state = torch.Generator().manual_seed(0), RandomState.around(device)

    def give_gradients(part: list[Tensor], size: float) -> None:
        for weight in weights:
            weight.grad = None
        for weight in part:
            noise = torch.randn(weight.shape, generator=generator, device="cpu")
            weight.grad = (noise * size).to(weight)

    try:
        for size in _GRADIENT_SIZES:
            for part in (weights[:half], weights[half:]) if in_parts else ():
                give_gradients(part, size)
                step_a_part(step, twin)
            give_gradients([] if in_parts else weights, size)  # paging's last call has none
            step(twin)
    finally:
        random_state.restore()
    return twin


def _values_in(item: Any, seen: dict[int, Any]) -> Iterator[Any]:
    """The numbers that an object holds, however deep, with each tensor as its bytes."""
    if isinstance(item, bool | int | float | str | None):
        yield repr(item)
    elif isinstance(item, np.ndarray | np.generic):
        yield item.tobytes()
    elif isinstance(item, Tensor):
        yield item.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes()
    elif id(item) not in seen and not inspect.ismodule(item) and not inspect.isclass(item):
        seen[id(item)] = item
        is_container = isinstance(item, dict | list | tuple | deque)
        contents = item if is_container else getattr(item, "__dict__", ())
        for part in contents.values() if isinstance(contents, dict) else contents:
            yield from _values_in(part, seen)


def why_not_separate(optimizer: Optimizer, device: torch.device) -> str | None:
    """None if stepping the weights in two parts gives the very bits of stepping them together.

    All that the optimizer holds is compared, since a statistic may reach the weights only later.
    """
    if bare_step(optimizer) is None:
        return "its step does not call PyTorch's step hooks"
    try:
        twins = (_trained(optimizer, in_parts, device) for in_parts in (False, True))
        together, apart = (list(_values_in(twin, {})) for twin in twins)
    except Exception as error:  # the user's code can fail in any way, and the reason says how
        return f"a small copy of it could not be stepped in parts ({error!r})"
    if together != apart:
        return "on a small copy, stepping its weights in parts gave another result"
    return None
