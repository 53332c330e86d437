"""Jobs that exercise each row kernel, and the bytes that the kernel cannot avoid moving in them."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from leantrainer.ops.fused import fused_loss, top_k
from leantrainer.ops.operands import Objective, Projection

SCRATCH = 128 << 20


class Size(NamedTuple):
    rows: int
    hidden: int
    classes: int


class Workload(NamedTuple):
    name: str
    run: Callable[[], object]
    kernel_bytes: dict[str, int]  # each element read once and written once, in one run


def random_projection(
    size: Size,
    place: torch.device,
    dtype: torch.dtype,
    stored_as: torch.dtype | None = None,
    softcap: float | None = None,
) -> Projection:
    input = torch.randn(size.rows, size.hidden, device=place, dtype=stored_as or dtype)
    weight = torch.randn(size.classes, size.hidden, device=place, dtype=stored_as or dtype)
    return Projection(input, weight * size.hidden**-0.5, None, dtype, softcap=softcap)


def loss_step(
    projection: Projection, plan: str, reduction: str = "mean", scratch: int = SCRATCH
) -> Callable[[], None]:
    """A forward and a backward pass, which must take `plan`."""
    input, weight = projection.input, projection.weight
    leaves = [input] if plan == "frozen" else [input, weight]
    for leaf in leaves:
        leaf.requires_grad_()
    labels = torch.randint(projection.classes, input.shape[:1], device=input.device)

    def step() -> None:
        loss, chosen = fused_loss(
            projection, Objective("cross_entropy", labels, reduction), scratch
        )
        if chosen != plan:
            raise RuntimeError(f"the bytes are counted for the plan {plan}, but {chosen} ran")
        torch.autograd.grad(loss.sum(), leaves)

    return step


def row_workloads(size: Size, place: torch.device, dtype: torch.dtype) -> list[Workload]:
    """`dtype` is a 16-bit type that the GPU multiplies natively."""
    projection = partial(random_projection, size, place, dtype)
    logits = 2 * size.rows * size.classes
    # An fp32 operand is cast (4 + 2 bytes), and its gradient is scaled in place (4 + 4).
    conversions = 14 * (size.rows + size.classes) * size.hidden
    two_passes = {"fold_rows": logits, "gradient_rows": 2 * logits}
    return [
        Workload(
            "row chunks",
            loss_step(projection(stored_as=torch.float32), "row_chunks", scratch=2 * SCRATCH),
            {"fold_rows": 2 * logits, "convert": conversions},
        ),
        Workload("frozen", loss_step(projection(), "frozen"), {"fold_rows": 2 * logits}),
        Workload("stored", loss_step(projection(), "stored", "none"), two_passes),
        Workload("softcap", loss_step(projection(softcap=30.0), "stored", "none"), two_passes),
        Workload("argmax", partial(top_k, projection(), 1, SCRATCH), {"top_k": logits}),
    ]
