"""Optimizers by Trainer's names for them."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.optim import Optimizer

from leantrainer.paging.optimizers import bitsandbytes_moment, unwrapped

MakeOptimizer = Callable[[list[Tensor]], torch.optim.Optimizer]


class BitsAndBytesAdam(torch.optim.Optimizer):
    """Holds the state that bitsandbytes would, which need not be installed."""

    def __init__(self, weights: list[Tensor], bits: int = 8) -> None:
        super().__init__(weights, {"bits": bits})
        self._embeddings: set[Tensor] = set()

    def widen_embeddings(self, model: nn.Module) -> None:
        """Trainer keeps their state in fp32, and in a small model they are much of the weights."""
        layers = (part for part in model.modules() if isinstance(part, nn.Embedding))
        self._embeddings = {layer.weight for layer in layers}

    def _moment(self, weight: Tensor) -> list[Tensor]:
        bits = 32 if weight in self._embeddings else self.defaults["bits"]
        sizes = bitsandbytes_moment(weight.numel(), bits)
        return [weight.new_empty(size, dtype=torch.uint8) for size in sizes]

    def step(self, closure: Any = None) -> Any:
        for weight in self.param_groups[0]["params"]:
            if weight.grad is not None and not self.state[weight]:
                self.state[weight] = dict(enumerate(self._moment(weight) + self._moment(weight)))


def optimizer_named(name: str, on_gpu: bool) -> MakeOptimizer:
    # On a GPU PyTorch updates all the weights at once, with temporaries to match.
    makers: dict[str, MakeOptimizer] = {
        "adamw_torch_fused": lambda weights: torch.optim.AdamW(weights, fused=True),
        "adamw_torch": lambda weights: torch.optim.AdamW(weights, foreach=on_gpu),
        "adamw_8bit": BitsAndBytesAdam,
        "adamw_bnb_8bit": BitsAndBytesAdam,
        "paged_adamw_8bit": BitsAndBytesAdam,
        "paged_adamw_32bit": lambda weights: BitsAndBytesAdam(weights, bits=32),
        "adafactor": lambda weights: transformers.Adafactor(
            weights, lr=1e-3, scale_parameter=False, relative_step=False
        ),
        "sgd": lambda weights: torch.optim.SGD(weights, foreach=on_gpu),
        "adagrad": lambda weights: torch.optim.Adagrad(weights, foreach=on_gpu),
        "rmsprop": lambda weights: torch.optim.RMSprop(weights, foreach=on_gpu),
    }
    name = getattr(name, "value", name)
    if name == "adamw":
        name = transformers.TrainingArguments.__dataclass_fields__["optim"].default
    if name not in makers:
        raise ValueError(f"optimizer must be one of adamw, {', '.join(makers)}, not {name!r}")
    return makers[name]


def optimizer_like(optimizer: Optimizer, on_gpu: bool) -> MakeOptimizer:
    """One of the same class and settings. It keeps no reference to `optimizer`."""
    optimizer = unwrapped(optimizer)
    kind = type(optimizer)
    if kind.__module__.startswith("bitsandbytes.") and "Adam" in kind.__name__:
        return functools.partial(BitsAndBytesAdam, bits=optimizer.args.optim_bits)
    if not kind.__module__.startswith(("torch.optim.", "transformers.")):
        raise ValueError(f"the memory of a {kind.__name__} optimizer is not known")
    takes = inspect.signature(kind).parameters
    settings = {name: value for name, value in optimizer.defaults.items() if name in takes}
    if "foreach" in settings and settings["foreach"] is None and not settings.get("fused"):
        settings["foreach"] = on_gpu
    return lambda weights: kind(weights, **settings)
