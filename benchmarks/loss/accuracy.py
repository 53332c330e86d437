"""Measures the fused loss's error against float64, on each plan, beside unfused PyTorch's."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F

from benchmarks.harness.tables import publish
from leantrainer.ops.fused import fused_loss
from leantrainer.ops.operands import Objective, Projection

ROWS, HIDDEN, VOCABULARY = 1021, 131, 50257
LOSS_SCALE = 65536.0
MIB = 2**20
TITLES = {"loss": "Loss"} | {
    name: f"{name.title()} gradient" for name in ("input", "weight", "bias")
}

Tensors = dict[str, torch.Tensor]


class Case(NamedTuple):
    plan: str
    classes: int
    scratch: int
    trained: tuple[str, ...]
    hidden: int = HIDDEN


CASES = [
    Case("head", 13, 128 * MIB, ("input", "weight", "bias")),
    Case("sweep", VOCABULARY, 128 * MIB, ()),
    Case("frozen", VOCABULARY, 128 * MIB, ("input",)),
    Case("row_chunks", VOCABULARY, 128 * MIB, ("input", "weight", "bias")),
    Case("stored", VOCABULARY, 16 * MIB, ("input", "weight", "bias")),
    # Its weight gradient is too narrow to store logits in.
    Case("recompute", VOCABULARY, 16 * MIB, ("input", "weight", "bias"), hidden=101),
]


def language_like_problem(classes: int, hidden: int = HIDDEN) -> tuple[Tensors, torch.Tensor]:
    """Class frequencies follow Zipf's law, so most rows of dW are tiny, as in a language model."""
    torch.manual_seed(0)
    frequencies = 1 / torch.arange(1, classes + 1)
    operands = {
        "input": torch.randn(ROWS, hidden),
        "weight": torch.randn(classes, hidden) / hidden**0.5,
        "bias": frequencies.log(),
    }
    target = torch.multinomial(frequencies, ROWS, replacement=True)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return {name: value.to(device) for name, value in operands.items()}, target.to(device)


def fused(case: Case, operands: Tensors, target: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    projection = Projection(operands["input"], operands["weight"], operands["bias"], dtype)
    loss, plan = fused_loss(projection, Objective("cross_entropy", target), case.scratch)
    if plan != case.plan:
        raise SystemExit(f"the case for {case.plan} took the plan {plan}")
    return loss


def unfused(_: Case, operands: Tensors, target: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    logits = F.linear(*(operand.to(dtype) for operand in operands.values()))
    return F.cross_entropy(logits.to(torch.promote_types(dtype, torch.float32)), target)


def differentiate(forward: Callable[..., torch.Tensor], case: Case, dtype: torch.dtype) -> Tensors:
    """The loss and the scaled gradients of fp32 operands that are cast as autocast casts them."""
    operands, target = language_like_problem(case.classes, case.hidden)
    for name in case.trained:
        operands[name].requires_grad_()
    loss = forward(case, operands, target, dtype)
    if not case.trained:
        return {"loss": loss}
    gradients = torch.autograd.grad(loss * LOSS_SCALE, [operands[name] for name in case.trained])
    return {"loss": loss.detach(), **dict(zip(case.trained, gradients, strict=True))}


def error(actual: torch.Tensor, exact: torch.Tensor, dim: int | None = None) -> float:
    """The relative norm of the error, or its median over the rows."""
    return ((actual.double() - exact).norm(dim=dim) / exact.double().norm(dim=dim)).median().item()


def main() -> None:
    exact = {case: differentiate(unfused, case, torch.float64) for case in CASES}

    rows = []
    for case in CASES:
        ours = differentiate(fused, case, torch.float32)
        cells = {TITLES[name]: f"{error(x, exact[case][name]):.1e}" for name, x in ours.items()}
        rows.append({"Plan in fp32": f"`{case.plan}`"} | cells)
    publish("accuracy-fp32", rows)

    rows = []
    for case in (case for case in CASES if "weight" in case.trained):
        lean, stock = (
            error(differentiate(forward, case, torch.float16)["weight"], exact[case]["weight"], 1)
            for forward in (fused, unfused)
        )
        cells = {"Fused": f"{lean:.1e}", "Unfused": f"{stock:.1e}", "Ratio": f"{lean / stock:.2f}"}
        rows.append({"Plan in fp16": f"`{case.plan}`"} | cells)
    publish("accuracy-fp16", rows)


if __name__ == "__main__":
    main()
