"""A tiny model's training step with its layers fused, against stock's."""

import copy

import torch

from comparison import DIFFERS, FUSED, UNBUILT, UNFUSED, Outcome, difference, take_step
from layers.fused_steps import fused, perturbed


def judge_layers(model, batch, _):
    """The detail names the parts that were fused.

    Rounding alone can decide a router's tie. A fault shows with other weights too.
    """
    outcome = _compare(copy.deepcopy(model), batch, 0.2)
    return _compare(model, batch, 0.005) if outcome.verdict == DIFFERS else outcome


def _compare(model, batch, perturbation):
    torch.manual_seed(0)
    stock = take_step(copy.deepcopy(perturbed(model, perturbation)), batch)
    if not all(tensor.isfinite().all() for tensor in (stock.loss, *stock.gradients.values())):
        return Outcome(UNFUSED, "stock's step is not finite with other norms and biases")
    control = copy.deepcopy(model)
    with fused(model) as parts:
        lean = take_step(model, batch)
    if found := difference(stock, lean):
        for weight in control.parameters():
            weight.data = weight.data.nextafter(2 * weight.data)
        if difference(stock, take_step(control, batch)):
            return Outcome(UNBUILT, "stock differs from itself when its weights are an ulp larger")
        return Outcome(DIFFERS, found)
    return Outcome(FUSED if parts else UNFUSED, ", ".join(sorted(parts)))
