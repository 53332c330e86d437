"""A tiny model's training step with its layers fused, against stock's."""

import copy

import torch

from comparison import DIFFERS, FUSED, UNFUSED, Outcome, difference, take_step
from layers.fused_steps import fused, perturbed


def judge_layers(model, batch, _):
    """The detail names the parts that were fused."""
    torch.manual_seed(0)
    stock = take_step(copy.deepcopy(perturbed(model)), batch)
    if not all(tensor.isfinite().all() for tensor in (stock.loss, *stock.gradients.values())):
        return Outcome(UNFUSED, "stock's step is not finite with other norms and biases")
    with fused(model) as parts:
        lean = take_step(model, batch)
    if found := difference(stock, lean):
        return Outcome(DIFFERS, found)
    return Outcome(FUSED if parts else UNFUSED, ", ".join(sorted(parts)))
