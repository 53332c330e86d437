"""What is known of an optimizer: whether it treats weights separately, and how much it keeps."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from torch import Tensor, optim
from torch.optim import Optimizer

from leantrainer.compat.pytorch import tree_leaves

Group = dict[str, Any]


def _adam_moments(group: Group) -> int:
    return 3 if group["amsgrad"] else 2


# class -> how many tensors of a weight's size it keeps. These update each element on its own.
_ELEMENTWISE: dict[type, Callable[[Group], int]] = {
    optim.Adam: _adam_moments,
    optim.AdamW: _adam_moments,
    optim.SGD: lambda group: int(group["momentum"] != 0),
    optim.RMSprop: lambda group: 1 + int(group["momentum"] > 0) + int(group["centered"]),
    **dict.fromkeys((optim.Adagrad, optim.ASGD), lambda _: 1),
    **dict.fromkeys((optim.Adadelta, optim.Adamax, optim.NAdam, optim.RAdam), lambda _: 2),
    optim.Rprop: lambda _: 2,
}
# These need a whole weight at a time.
_SEPARATE: dict[type, Callable[[Group], int]] = {
    transformers.Adafactor: lambda group: int(group["beta1"] is not None),
    optim.Adafactor: lambda _: 0,
} | _ELEMENTWISE
_GUESSED_MOMENTS = 2
_LEAST_FOR_8_BITS = 4096  # elements
_BLOCK = 256  # the 8-bit values that share a scale
_LEAST_MANAGED = 10**5  # elements. bitsandbytes' paged optimizers leave larger state to the driver


def unwrapped(optimizer: Any) -> Any:
    """The user's own optimizer, inside accelerate's wrappers."""
    while type(optimizer).__module__.startswith("accelerate."):
        inner = getattr(optimizer, "optimizer", None)
        if inner is None:
            break
        optimizer = inner
    return optimizer


def weights_of(optimizer: Optimizer) -> Iterator[tuple[Group, Tensor]]:
    for group in optimizer.param_groups:
        for weight in group["params"]:
            yield group, weight


def states_of(optimizer: Optimizer) -> list[dict[Any, Any]]:
    """Each weight's state. A wrapper of an optimizer may have none of its own."""
    return [item for item in getattr(optimizer, "state", {}).values() if isinstance(item, dict)]


def bare_step(optimizer: Optimizer) -> Callable[..., Any] | None:
    """The class's `step` inside PyTorch's wrapper, which calls the hooks. None without that."""
    step = getattr(type(optimizer), "step", None)
    return getattr(step, "__wrapped__", None) if getattr(step, "hooked", False) else None


def _known_class(optimizer: Optimizer) -> type | None:
    """A subclass counts as its base if it adds no method but a constructor."""
    for cls in type(optimizer).__mro__:
        if cls in _SEPARATE:
            step = inspect.unwrap(type(optimizer).step)
            library = step.__module__.startswith(("torch.optim.", "transformers.optimization"))
            return cls if library else None
        methods = {name for name, value in vars(cls).items() if callable(value)}
        if methods - {"__init__", "step"}:  # PyTorch puts a `step` in every class
            return None
    return None


def _is_bitsandbytes(optimizer: Optimizer) -> bool:
    """Its optimizers all share one `step`, which takes a weight at a time."""
    return type(optimizer).__module__.startswith("bitsandbytes.optim.")


def is_known(optimizer: Optimizer) -> bool:
    """Whether it is known to treat each weight separately, and how much state it will keep."""
    return _known_class(optimizer) is not None or _is_bitsandbytes(optimizer)


def has_a_step(optimizer: Optimizer) -> bool:
    """One without, such as LOMO, uses each gradient up in backward."""
    step = getattr(type(optimizer), "step", None)
    return step is not None and inspect.unwrap(step) is not inspect.unwrap(optim.Optimizer.step)


def is_elementwise(optimizer: Optimizer) -> bool:
    return _known_class(optimizer) in _ELEMENTWISE


def bitsandbytes_moment(elements: int, bits: int) -> list[int]:
    """The bytes of each tensor in which bitsandbytes keeps one moment of a weight."""
    if bits == 32 or elements < _LEAST_FOR_8_BITS:
        return [4 * elements]
    return [elements, 4 * -(-elements // _BLOCK)]


def _bitsandbytes_state(optimizer: Any, weight: Tensor) -> list[int]:
    if optimizer.is_paged and weight.is_cuda and weight.numel() >= _LEAST_MANAGED:
        return []
    bits = optimizer.args.optim_bits
    for module, name, settings in optimizer.mng.module_weight_config_triple:
        if getattr(module, name) is weight:  # Trainer asks for 32 bits for embeddings
            bits = settings.get("optim_bits", bits)
    has_one_moment = any(cls.__name__ == "Optimizer1State" for cls in type(optimizer).__mro__)
    return bitsandbytes_moment(weight.numel(), bits) * (1 if has_one_moment else 2)


def state_sizes(optimizer: Optimizer) -> dict[Tensor, list[int]]:
    """For each weight that is trained, the bytes of each tensor that the optimizer keeps for it."""
    cls, state = _known_class(optimizer), getattr(optimizer, "state", {})
    has_stepped = any(states_of(optimizer))

    def sizes(group: Group, weight: Tensor) -> list[int]:
        if cls:
            return [weight.nbytes] * _SEPARATE[cls](group)
        if entries := state.get(weight):
            found = [item for item in tree_leaves(entries) if isinstance(item, Tensor)]
            return [item.nbytes for item in found if item.device == weight.device and item.dim()]
        if _is_bitsandbytes(optimizer):
            return _bitsandbytes_state(optimizer, weight)
        return [] if has_stepped else [weight.nbytes] * _GUESSED_MOMENTS

    trained = (item for item in weights_of(optimizer) if item[1].requires_grad)
    return {weight: sizes(group, weight) for group, weight in trained}


def _adam_groups(optimizer: Any) -> list[Group]:
    is_adam = _known_class(optimizer) in (optim.Adam, optim.AdamW)
    return optimizer.param_groups if is_adam else []


def adam_state_to_come(optimizer: Any) -> list[Tensor]:
    """For each moment that Adam has yet to allocate, the weight that it will be as big as."""
    optimizer = unwrapped(optimizer)
    return [
        weight
        for group in _adam_groups(optimizer)
        for weight in group["params"] * _adam_moments(group)
        if weight.requires_grad and not optimizer.state.get(weight)
    ]


def adam_temporaries(optimizer: Any, is_stepped: Callable[[Tensor], bool]) -> list[Tensor]:
    """Likewise for each temporary at the high point of its step."""
    optimizer = unwrapped(optimizer)
    high_points: list[list[Tensor]] = [[]]
    for group in _adam_groups(optimizer):
        weights = [] if group["fused"] else list(filter(is_stepped, group["params"]))
        if group["foreach"] or (group["foreach"] is None and weights and weights[0].is_cuda):
            high_points.append(weights)
            continue
        is_decoupled = isinstance(optimizer, optim.AdamW) or group.get("decoupled_weight_decay")
        copies_gradient = group["maximize"] or (group["weight_decay"] != 0 and not is_decoupled)
        for index, weight in enumerate(weights):
            # A root and its quotient are made while the previous weight's quotient is still held.
            previous = weights[max(index - 1, 0) : index]
            high_points.append([weight] * (3 if copies_gradient else 2) + previous)
    return max(high_points, key=lambda weights: sum(weight.nbytes for weight in weights))


def step_temporaries(optimizer: Optimizer, device: torch.device) -> int:
    """What Adam's step takes beyond its state, in bytes. For an unknown optimizer, a guess."""

    def is_stepped(weight: Tensor) -> bool:
        return weight.requires_grad and weight.device == device

    if is_known(optimizer):
        weights = adam_temporaries(optimizer, is_stepped)
    else:
        weights = [weight for group, weight in weights_of(optimizer) if group.get("foreach")]
    return sum(weight.nbytes for weight in filter(is_stepped, weights))
