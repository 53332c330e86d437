"""One training step of a tiny model, stock and fused, compared."""

import copy
import functools
import tempfile
from typing import NamedTuple

import torch
import transformers
from accelerate.utils import send_to_device

from gpus import PLACE
from leantrainer import LeanConfig
from leantrainer.head.scope import HeadFusion
from leantrainer.report import LeanReport
from tiny_models import tiny_batch, tiny_model

FUSED, UNFUSED, DIFFERS, UNBUILT = "fused", "equal but not fused", "different", "not built"
# Some configs fix their depth, or need several layers to have one of each kind.
_DEPTHS = (2, None)


class Outcome(NamedTuple):
    verdict: str
    detail: str = ""


class Step(NamedTuple):
    loss: torch.Tensor
    gradients: dict


def take_step(model, batch):
    transformers.set_seed(1)
    loss = model(**copy.deepcopy(batch)).loss
    loss.sum().backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return Step(loss.detach(), gradients)


def stock_step(entry, depth):
    """An untouched model, its batch, and the step that stock takes with them."""
    model = tiny_model(entry, depth).to(PLACE)
    batch = send_to_device(tiny_batch(entry, model), PLACE)
    step = take_step(copy.deepcopy(model), batch)
    if not all(tensor.isfinite().all() for tensor in (step.loss, *step.gradients.values())):
        raise FloatingPointError("stock's own step is not finite")
    return model, batch, step


def difference(stock, lean):
    """The first thing that differs by more than fp32 rounding, or None."""
    if stock.loss.shape != lean.loss.shape or not torch.allclose(lean.loss, stock.loss, 1e-5, 0):
        return f"the loss is {lean.loss}, not {stock.loss}"
    if names := stock.gradients.keys() ^ lean.gradients.keys():
        return f"only one side has a gradient for {sorted(names)}"
    sizes = {name: g.abs().max() for name, g in stock.gradients.items() if g.numel()}
    # A gradient that is zero in exact arithmetic, like a key bias's, is all rounding.
    floor = 1e-6 * max(sizes.values())
    for name, size in sizes.items():
        error = (lean.gradients[name] - stock.gradients[name]).abs().max()
        if not error <= 1e-4 * size + floor:
            return f"the gradient of {name}, of size {size:.1e}, is off by {error:.1e}"
    return None


@functools.cache
def step_arguments():
    with tempfile.TemporaryDirectory() as folder:
        return transformers.TrainingArguments(folder, report_to=[])


def _describe(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:160]}"


def judge_fusion(model, batch, stock):
    report = LeanReport()
    with HeadFusion(LeanConfig(), report).around(model, step_arguments()):
        lean = take_step(model, batch)
    if found := difference(stock, lean):
        return Outcome(DIFFERS, found)
    if report.fallbacks or not report.fused:
        return Outcome(UNFUSED, "; ".join(f"{item.part}: {item}" for item in report.fallbacks))
    return Outcome(FUSED)


def compare(entry, on_built=lambda: None, judge=judge_fusion):
    failures = []
    for depth in _DEPTHS:
        try:
            model, batch, stock = stock_step(entry, depth)
            break
        except Exception as error:
            failures.append(_describe(error))
    else:
        return Outcome(UNBUILT, failures[0])
    on_built()
    try:
        return judge(model, batch, stock)
    except Exception as error:
        return Outcome(DIFFERS, _describe(error))
