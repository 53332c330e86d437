"""Counts a loss's work on tensors without data: ours in the simulator, PyTorch's op by op."""

from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

from benchmarks.loss.heads import Head
from benchmarks.modelled.roofline import Launch, launch_of, product
from cuda_sim import stand_in
from cuda_sim.device import device_on
from leantrainer.estimation.dataless import DatalessTensors
from leantrainer.estimation.memory_tracker import MemoryTracker
from leantrainer.ops import devices, gradient_shares
from leantrainer.ops.fused import fused_loss
from leantrainer.ops.operands import Objective, Projection
from leantrainer.ops.unfused import unfused_logits, unfused_loss


def _operands(head: Head) -> tuple[Projection, Objective]:
    """Of a mean cross-entropy. The input is stored as the weight is."""

    def leaf(*shape: int, trained: bool = not head.is_frozen) -> Tensor:
        return torch.empty(shape, dtype=head.weight_dtype).requires_grad_(trained)

    input, weight = leaf(head.rows, head.hidden, trained=True), leaf(head.classes, head.hidden)
    bias = leaf(head.classes) if head.has_bias else None
    labels = torch.zeros(head.rows, dtype=torch.int64)
    labels[head.kept_rows :] = -100
    projection = Projection(input, weight, bias, head.dtype, softcap=head.softcap)
    return projection, Objective("cross_entropy", labels)


class Counts(NamedTuple):
    """One forward and backward pass."""

    plan: str
    launches: list[Launch]
    syncs: int
    peak_bytes: int  # beyond the operands, gradients included


class _CountedOps(DatalessTensors):
    def __init__(self) -> None:
        super().__init__()
        self.launches: list[Launch] = []

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if launch := launch_of(func, args, result):
            self.launches.append(launch)
        return result


def _count_torch(
    head: Head, forward: Callable[..., tuple[Tensor, str]], accumulates: bool
) -> Counts:
    """`accumulates` gives the weight an earlier batch's gradient, which the peak leaves out."""
    tally = MemoryTracker()
    with _CountedOps() as mode:
        projection, objective = _operands(head)
        upstream, weight = torch.ones(()), projection.weight
        weight.grad = torch.empty_like(weight) if accumulates else None
        mode.launches.clear()
        mode.on_result = tally.on_result
        with gradient_shares.allowed_for(weight):
            loss, plan = forward(projection, objective)
            tensors = (item for item in projection.tensors if item is not None)
            leaves = [item for item in tensors if item.requires_grad]
            if accumulates:
                loss.backward(upstream)
            else:
                torch.autograd.grad(loss, leaves, upstream)
    return Counts(plan, mode.launches, 0, tally.usage().peak)


def count_eager(head: Head, accumulates: bool = False) -> Counts:
    """Whole logits, widened to fp32 for the loss as autocast and transformers do."""

    def forward(projection: Projection, objective: Objective) -> tuple[Tensor, str]:
        return unfused_loss(unfused_logits(projection).float(), objective), "eager"

    return _count_torch(head, forward, accumulates)


def count_ideal(head: Head) -> Counts:
    """The least that a compiler can make of eager's graph, which keeps the 16-bit logits.

    One pass finds each row's log-sum-exp, and one turns the logits into their gradient in place.
    It has eager's products and casts of the weight, and nothing else: no small kernel, no slow odd
    vocabulary, and no work on ignored rows.
    """
    rows, hidden, classes = head.kept_rows, head.hidden, head.classes
    logits, weights = 2 * rows * classes, classes * hidden
    launches = [
        product(rows, classes, hidden),
        Launch("log_sum_exp", logits),
        Launch("gradient", 2 * logits),
        product(rows, hidden, classes),
    ]
    peak = logits + head.weight_dtype.itemsize * rows * hidden
    if not head.is_frozen:
        launches.append(product(classes, hidden, rows))
        peak += 2 * weights
    if head.has_fp32_weights:
        launches += [Launch("cast", 6 * weights)] * (1 if head.is_frozen else 2)
        peak = max(peak, 0 if head.is_frozen else 6 * weights)
    return Counts("compiled", launches, 0, peak)


def traced_launches(trace: Any) -> list[Launch]:
    launches = [Launch("memset", 0)] * trace.calls.count("cudaMemsetAsync")
    for name, moved, reread in map(str.split, trace.kernel_bytes):
        launches.append(Launch(name.removesuffix("_kernel"), int(moved), int(reread)))
    for cols, rows, depth, _, result, update in map(str.split, trace.gemms):  # column-major
        launches.append(
            product(int(rows), int(cols), int(depth), getattr(torch, result), update == "add")
        )
    return launches


def count_fused(head: Head, scratch: int, accumulates: bool = False) -> Counts:
    """What the CUDA backend asks of a simulated T4."""
    gpu = {torch.device("cpu"): device_on("sm_75")}
    with mock.patch.dict(devices.opened, gpu), stand_in.counted() as trace:
        counts = _count_torch(head, lambda *operands: fused_loss(*operands, scratch), accumulates)
    launches = counts.launches + traced_launches(trace)
    return counts._replace(launches=launches, syncs=len(trace.syncs))
