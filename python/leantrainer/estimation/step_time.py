"""A rough model of how long a step takes on a known GPU, so that a slow plan shows beforehand."""

from typing import Any, NamedTuple

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from leantrainer.estimation.experiment import Experiment
from leantrainer.schedule.layers import find_layers
from leantrainer.schedule.plan import Schedule

# These are assumptions. The shares are those of benchmarks/modelled/roofline.py and of its runs.
_SHARE_OF_PEAK = 0.6
_BESIDE_THE_PRODUCTS = 1.2
_RAM_RATE, _DISK_RATE = 10e9, 0.2e9  # bytes a second
_ATTENTION_BACKWARD = 2.5  # times its forward pass


class Traffic(NamedTuple):
    """The bytes that a step moves to and from each tier."""

    ram: float = 0
    disk: float = 0

    @property
    def seconds(self) -> float:
        return self.ram / _RAM_RATE + self.disk / _DISK_RATE


class StepTime(NamedTuple):
    """In seconds, for one step of the optimizer."""

    arithmetic: float
    waiting: float  # for copies

    @property
    def total(self) -> float:
        return self.arithmetic + self.waiting


def _products(module: nn.Module, config: Any, forwards: float) -> float:
    """The weights that each token is multiplied by, over all passes."""
    total = 0.0
    for name, part in module.named_modules():
        for weight in part.parameters(recurse=False):
            if weight.dim() == 3 and "experts" in name:
                size = weight[0].numel() * getattr(config, "num_experts_per_tok", 1)
            elif weight is getattr(part, "weight", None) and hasattr(part, "out_features"):
                size = part.in_features * part.out_features
            else:
                size = weight.numel() if isinstance(part, Conv1D) else 0
            total += size * (forwards + 1 + weight.requires_grad)
    return total


def _flops_of_a_token(model: nn.Module, length: int, recomputed: int, is_causal: bool) -> float:
    config = model.config.get_text_config()  # type: ignore[operator,union-attr]
    layers = [layer.module for layer in find_layers([model])]
    again = sum(_products(x, config, 1) - _products(x, config, 0) for x in layers[:recomputed])
    passes = len(layers) * (1 + _ATTENTION_BACKWARD) + len(layers[:recomputed])
    attention = passes * length * getattr(config, "hidden_size", 0) * (1 if is_causal else 2)
    return 2 * (_products(model, config, 1) + again + attention)


def step_time(
    experiment: Experiment, model: nn.Module, schedule: Schedule, hidden: Traffic, others: Traffic
) -> StepTime | None:
    """`hidden` is what moves while the GPU computes. None if the GPU's speed is not known."""
    target, autocast = experiment.target, experiment.dtypes[0]
    if target.teraflops is None or not hasattr(getattr(model, "config", None), "get_text_config"):
        return None
    dtypes = {autocast} if autocast else {weight.dtype for weight in model.parameters()}
    is_fast = torch.float16 in dtypes or (torch.bfloat16 in dtypes and not target.lacks_bf16)
    rate = _SHARE_OF_PEAK * 1e12 * target.teraflops[0 if is_fast else 1]
    tokens = experiment.accumulation * experiment.batch_size * experiment.seq_len
    is_causal = any(vars(part).get("is_causal") for part in model.modules())
    flops = tokens * _flops_of_a_token(model, experiment.seq_len, schedule.recomputed, is_causal)
    arithmetic = _BESIDE_THE_PRODUCTS * flops / rate
    return StepTime(arithmetic, max(hidden.seconds - arithmetic, 0) + others.seconds)
