"""Compares each operation with PyTorch the first time a GPU runs it in a dtype."""

import contextlib
import functools
import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from leantrainer import _C
from leantrainer.base.oom import (
    has_faulted,
    has_plenty,
    is_out_of_memory,
    requested_bytes,
    says_out_of_memory,
)
from leantrainer.ops import layer_formulas
from leantrainer.ops.accumulator import Accumulator, Column
from leantrainer.ops.devices import (
    CudaDevice,
    Device,
    DeviceLoadError,
    UnsupportedDeviceError,
    check_supported,
    device_for,
    dry_run,
    is_dry_run,
)
from leantrainer.ops.fault_marks import DeviceFaultError, FaultMarks
from leantrainer.ops.fused import empty_ranking, fused_loss, predict
from leantrainer.ops.kernel_code import in_background
from leantrainer.ops.layer_functions import Gate, JoinedGate, RmsNorm, Rotary
from leantrainer.ops.operands import Objective, Projection
from leantrainer.ops.pages import HostBuffer, TransferQueue, empty_squares, norm_of
from leantrainer.ops.tokens import sweep_tokens
from leantrainer.ops.unfused import unfused_logits, unfused_loss, unfused_quantities

logger = logging.getLogger(__name__)

# Relative error against float64. fp32 has room for TF32, which the user may have switched on.
_TOLERANCE = {torch.float32: 3e-3, torch.float16: 5e-3, torch.bfloat16: 4e-2}
# (rows, hidden size). cuBLAS takes its tensor-core kernels only for multiples of eight.
_ODD, _ALIGNED = (37, 43), (40, 64)
_NARROW = (37, 24)  # a second head over the odd rows
_TALL = (130, 19)  # too many rows to store, or for one tile
_FEW, _SOME, _MANY = 5, 203, 1031  # the last needs several warps to a row
_ANY_ARCH = 75  # all GPUs use the same kernel files
_ROOMY, _TIGHT = 2**20, 2**16

_checking = threading.RLock()
_unopened: dict[torch.device, str] = {}


class MismatchError(ArithmeticError):
    pass


def _random(generator: torch.Generator, *shape: int) -> Tensor:
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")


def _problem(
    shape: tuple[int, int], classes: int, device: torch.device, dtype: torch.dtype
) -> tuple[Projection, Projection]:
    """The same projection on the device and, in float64, on the host."""
    generator = torch.Generator().manual_seed(classes)
    shapes = (shape, (classes, shape[1]), (classes,))
    tensors = [(_random(generator, *shape) * 0.4).to(dtype) for shape in shapes]
    input, weight, bias = (tensor.to(device, copy=True) for tensor in tensors)
    exact_input, exact_weight, exact_bias = (tensor.double() for tensor in tensors)
    return (
        Projection(input, weight, bias, dtype, 0.9, 11.0),
        Projection(exact_input, exact_weight, exact_bias, torch.float64, 0.9, 11.0),
    )


def _require(holds: bool, complaint: str) -> None:
    if not (holds or is_dry_run()):  # which computes nothing, and must reach every kernel
        raise MismatchError(complaint)


def _compare(what: str, found: Tensor, expected: Tensor, dtype: torch.dtype) -> None:
    error = float(
        (found.detach().cpu().double() - expected.detach()).norm() / expected.detach().norm()
    )
    _require(error <= _TOLERANCE[dtype], f"{what} differs from PyTorch's by {error:.2g} (relative)")


def _check_one_loss(
    device: torch.device,
    dtype: torch.dtype,
    kind: str,
    classes: int,
    trained: int,
    scratch: int,
    shape: tuple[int, int] = _ODD,
) -> None:
    ours, exact = _problem(shape, classes, device, dtype)
    target = _random(torch.Generator().manual_seed(0), shape[0], classes).sigmoid()
    if kind == "cross_entropy":
        target = target.argmax(-1)
        target[::5] = -100  # which leaves 32 of the aligned rows
    objective = Objective(kind, target, "sum")
    ours_leaves, exact_leaves = (
        [tensor.requires_grad_() for tensor in side.tensors[:trained] if tensor is not None]
        for side in (ours, exact)
    )
    loss, plan = fused_loss(ours, replace(objective, target=target.to(device)), scratch)
    exact_loss = unfused_loss(unfused_logits(exact), objective)
    results = zip(
        ("loss", "input gradient", "weight gradient", "bias gradient"),
        (loss, *torch.autograd.grad(loss, ours_leaves)),
        (exact_loss, *torch.autograd.grad(exact_loss, exact_leaves)),
        strict=False,
    )
    for name, found, expected in results:
        _compare(f"the {name} of {kind} (plan {plan})", found, expected, dtype)


def _check_cross_entropy(device: torch.device, dtype: torch.dtype) -> None:
    for shape in (_ODD, _ALIGNED):
        for trained, scratch in ((3, _TIGHT), (3, _ROOMY), (1, _TIGHT)):
            _check_one_loss(device, dtype, "cross_entropy", _MANY, trained, scratch, shape)
    _check_one_loss(device, dtype, "cross_entropy", _SOME, 3, _TIGHT // 4, _TALL)


def _check_elementwise(
    classes: int, scratch: int, device: torch.device, dtype: torch.dtype
) -> None:
    for kind in ("binary", "squared"):
        _check_one_loss(device, dtype, kind, classes, 3, scratch)


def _check_small_head(device: torch.device, dtype: torch.dtype) -> None:
    _check_one_loss(device, dtype, "cross_entropy", _FEW, 3, _ROOMY)


def _check_predictions(device: torch.device, dtype: torch.dtype) -> None:
    for shape in (_ODD, _ALIGNED):
        _check_one_prediction(*_problem(shape, _MANY, device, dtype), dtype)


def _check_one_prediction(ours: Projection, exact: Projection, dtype: torch.dtype) -> None:
    values, indices = empty_ranking(ours, 3)
    accumulator = Accumulator(_ROOMY, None, slot_bytes=2**14)
    try:
        streamed, copied = Column(accumulator, dtype, 2), Column(accumulator, dtype, 2)
        predict(ours, _TIGHT, (values, indices), streamed.sink((len(ours.input), _MANY)))
        copied.append(ours.weight)
        logits, weight = torch.from_numpy(streamed.finish()), copied.finish()
    finally:
        accumulator.close()
    _require(
        np.array_equal(weight, exact.weight.numpy()), "a tensor changed on its way to the host"
    )
    _compare("the streamed logits", logits, unfused_logits(exact), dtype)
    best = logits.float().sort(dim=-1, descending=True, stable=True)
    _require(
        torch.equal(indices.cpu(), best.indices[:, :3]), "the top classes differ from PyTorch's"
    )
    _compare("the top logits", values, best.values[:, :3].double(), dtype)


def _check_tokens(device: torch.device, dtype: torch.dtype) -> None:
    for shapes, second_weight in (
        ((_ALIGNED,), 0.0),
        ((_ODD, _NARROW), 0.0),
        ((_ODD, _NARROW), 0.3),
    ):
        ours, exact = zip(*(_problem(shape, _MANY, device, dtype) for shape in shapes), strict=True)
        _check_one_sweep(ours, exact, second_weight, trained=3)
    # A frozen head's likelihoods have a shorter way to their gradient.
    plain = [replace(head, softcap=None) for head in _problem(_ODD, _MANY, device, dtype)]
    _check_one_sweep(plain[:1], plain[1:], 0.0, trained=1)


def _check_one_sweep(
    ours: Sequence[Projection], exact: Sequence[Projection], second_weight: float, trained: int
) -> None:
    ours_leaves, exact_leaves = (
        [t.requires_grad_() for head in heads for t in head.tensors[:trained] if t is not None]
        for heads in (ours, exact)
    )
    rows, device = torch.arange(len(ours[0].input), device="cpu"), ours[0].input.device
    first, *_ = sweep_tokens(ours, _TIGHT, second_weight, likelihoods_only=trained == 1)
    logits = [unfused_logits(head) for head in exact]
    log_sum_exp, entropy, total, divergence = unfused_quantities(logits, second_weight)[0]
    picked = first.pick(rows.to(device), rows.to(device) * 7, normalized=True)
    pairs = {
        "log-probability": (picked, logits[0][rows, rows * 7] - log_sum_exp),
        "log-sum-exp": (first.log_sum_exp, log_sum_exp),
    }
    if trained > 1:
        pairs |= {"entropy": (first.entropy, entropy), "mean": (first.total / _MANY, total / _MANY)}
    if len(ours) > 1:
        pairs["divergence"] = first.divergence, divergence
    # Summed, since a mean's gradients would lie below fp16's normal numbers.
    loss, exact_loss = (
        torch.stack(side).square().sum() for side in zip(*pairs.values(), strict=True)
    )
    gradients = (
        torch.autograd.grad(loss, ours_leaves),
        torch.autograd.grad(exact_loss, exact_leaves),
    )
    named = [*pairs.items(), *(("gradient", pair) for pair in zip(*gradients, strict=True))]
    for name, (found, expected) in named:
        _compare(f"a token's {name}", found, expected, ours[0].dtype)


def _check_paging(device: torch.device, dtype: torch.dtype) -> None:
    generator = torch.Generator().manual_seed(0)
    first, second = (_random(generator, 37 * _MANY).to(dtype) for _ in range(2))
    factors = torch.tensor([0.5, 3.0], dtype=torch.float32, device=device)
    pages, squares = HostBuffer(first.nbytes), empty_squares(len(first), device)
    with contextlib.closing(TransferQueue(device, 2**15)) as queue:  # it wraps around
        queue.send(pages, first.to(device))
        queue.prefetch(pages)
        returned = queue.fetch(pages, torch.empty_like(first, device=device))
        _require(
            torch.equal(returned.cpu(), first), "a tensor changed on its way to the host and back"
        )
        queue.add(pages, second.to(device), None, squares)
        scaled = queue.fetch(pages, returned, factors=factors)
    expected = (first.double() + second.double()) * 1.5
    _compare("a paged sum", scaled, expected, dtype)
    _compare("its norm", norm_of(squares, factors)[0], expected.norm(), dtype)


def _check_layer(
    name: str, ours: Callable[..., Tensor], formula: Callable[..., Tensor], *operands: Any
) -> None:
    """Operands that need a gradient get one. The first has the dtype that is being checked."""
    exact = [item.cpu().double() if isinstance(item, Tensor) else item for item in operands]
    result, expected = ours(*operands), formula(*exact)
    upstream = _random(torch.Generator().manual_seed(1), *result.shape).to(result.dtype)
    leaves, exact_leaves = (
        [item for item in side if isinstance(item, Tensor) and item.requires_grad]
        for side in (operands, exact)
    )
    gradients = torch.autograd.grad(result, leaves, upstream.to(result.device))
    exact_gradients = torch.autograd.grad(expected, exact_leaves, upstream.double())
    _compare(name, result, expected, operands[0].dtype)
    for found, exact_gradient in zip(gradients, exact_gradients, strict=True):
        _compare(f"the gradient of {name}", found, exact_gradient, operands[0].dtype)


def _leaf(device: torch.device, dtype: torch.dtype, *shape: int) -> Tensor:
    values = _random(torch.Generator().manual_seed(sum(shape)), *shape)
    return values.to(device, dtype).requires_grad_()


def _check_rms_norm(device: torch.device, dtype: torch.dtype) -> None:
    for (rows, cols), weight_dtype, offset in (
        (_ODD, dtype, 1.0),
        (_ALIGNED, torch.float32, 0.0),
        ((3, 4 * _MANY), dtype, 0.0),  # too long for registers
    ):
        operands = _leaf(device, dtype, rows, cols), _leaf(device, weight_dtype, cols)
        settings = (0.1, offset, not offset)
        _check_layer("RMSNorm", RmsNorm.apply, layer_formulas.rms_norm, *operands, settings)


def _check_gate(device: torch.device, dtype: torch.dtype) -> None:
    both = _leaf(device, dtype, 3, 2 * _MANY)
    gate, up = (half.contiguous() for half in both.chunk(2, -1))
    for name in layer_formulas.ACTIVATIONS:
        _check_layer(f"gated {name}", Gate.apply, layer_formulas.gate, gate, up, name)
    _check_layer("a joined gate", JoinedGate.apply, layer_formulas.joined_gate, both, "silu", True)


def _check_rotary(device: torch.device, dtype: torch.dtype) -> None:
    for dim, turned, angle_dtype in ((64, 64, torch.float32), (43, 22, dtype)):
        heads = _leaf(device, dtype, 2, 3, 19, dim).transpose(1, 2)
        cos, sin = _leaf(device, angle_dtype, 2, 1, 3, turned).detach()
        _check_layer("the rotation", Rotary.apply, layer_formulas.rotary, heads, cos, sin)


CHECKS: dict[str, Callable[[torch.device, torch.dtype], None]] = {
    "loss": _check_cross_entropy,
    "elementwise loss": functools.partial(_check_elementwise, _MANY, _TIGHT),
    "small head": _check_small_head,
    "elementwise head": functools.partial(_check_elementwise, _FEW, _ROOMY),
    "predictions": _check_predictions,
    "paging": _check_paging,
    "tokens": _check_tokens,
    "RMSNorm": _check_rms_norm,
    "gated activation": _check_gate,
    "rotary embedding": _check_rotary,
}


def loss_check(kind: str, rows: int, classes: int, scratch: int, is_plain: bool = True) -> str:
    """The check that covers the kernels of a loss. A small head has kernels of its own, but only
    for a plain loss: one with no predictions in its pass, and no weighted mean with a z-loss."""
    if is_plain and _C.is_small_head(rows, classes, scratch):
        return "small head" if kind == "cross_entropy" else "elementwise head"
    return "loss" if kind == "cross_entropy" else "elementwise loss"


def start_kernels_of(operation: str, start: Callable[[str], None]) -> None:
    """Calls `start` on each kernel file that a dry run of an operation's check asks for."""
    with dry_run(_ANY_ARCH, start):
        CHECKS[operation](torch.device("cpu"), torch.float16)


def compile_ahead(device: torch.device, operation: str) -> None:
    """Returns at once, while a GPU's kernels for the operation are compiled side by side."""
    try:
        backend = device_for(device)
    except (UnsupportedDeviceError, MemoryError):
        return  # the first use will say so
    if isinstance(backend, CudaDevice) and all(
        done != operation for done, _ in list(backend.verdicts)
    ):
        in_background(start_kernels_of, operation, backend.code.start)


def _check_apart(device: torch.device, operation: str, dtype: torch.dtype) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)  # or this thread would open a context on the first GPU
    # The caller may be autograd's own thread, which could not serve this one while it waits.
    with torch.autograd.set_multithreading_enabled(False):
        CHECKS[operation](device, dtype)


def _raise_if_faulted(device: torch.device, operation: str, error: Exception) -> None:
    if has_faulted(device):
        # The library's words stay in the cause, or recovery might take them for a shortage.
        raise DeviceFaultError(
            f"leantrainer's {operation} check faulted on {device}, and CUDA cannot go on in this "
            "process. Restart it."
        ) from error


def run_check(device: torch.device, operation: str, dtype: torch.dtype) -> str | None:
    """Why the operation is wrong or cannot run on the device, or None if it is right.

    First use can come anywhere in a user's step. torch keeps its modes, saved-tensor hooks,
    autocast and grad mode for each thread, so the check takes a new one. It draws from generators
    of its own. Lack of memory says nothing about the kernels, and is raised. So is a fault that
    leaves the device unusable.
    """
    with ThreadPoolExecutor(1) as thread:
        try:
            checking = thread.submit(_check_apart, device, operation, dtype)
        except RuntimeError as error:
            raise MemoryError(f"no memory for the {operation} check's thread: {error}") from error
    try:
        checking.result()
    except (MismatchError, OSError, RuntimeError, ValueError) as error:
        _raise_if_faulted(device, operation, error)
        if is_out_of_memory(error) and (says_out_of_memory(error) or not has_plenty(device)):
            raise
        return str(error)
    finally:
        del checking  # its error would keep this frame, and so the caller's tensors, in a cycle
    return None


def _run_check_with_room(device: torch.device, operation: str, dtype: torch.dtype) -> str | None:
    """A step's activations give way only to an allocation of the step's own thread."""
    try:
        return run_check(device, operation, dtype)
    except torch.OutOfMemoryError as error:
        wanted = requested_bytes(error)
    torch.empty(wanted, dtype=torch.uint8, device=device)
    return run_check(device, operation, dtype)


def _first_use(
    backend: Device, device: torch.device, operation: str, dtype: torch.dtype
) -> str | None:
    marks = FaultMarks(backend, operation)
    if marks.abandoned():
        return (
            f"an earlier run crashed or was killed during the {operation} check on {backend.name}, "
            f"so it is skipped until you run `leantrainer doctor` or delete {backend.cache}"
        )
    if device.type == "cuda":
        torch.cuda.synchronize(device)  # a fault of the model's own kernels is not the check's
    with marks.held():
        compile_ahead(device, operation)
        cause = _run_check_with_room(device, operation, dtype)
    if cause is None:
        return None
    return f"the {operation} check failed in {dtype} on {backend.name}: {cause}"


def failed_self_check(device: torch.device, operation: str, dtype: torch.dtype) -> str | None:
    """Why the operation must run the stock way, or None. Checks and warns once."""
    if device in _unopened:
        return _unopened[device]
    try:
        backend = device_for(device)
    except DeviceLoadError as error:
        _unopened[device] = str(error)
        logger.warning("Running the stock way: %s. `leantrainer doctor` has details.", error)
        return str(error)
    except UnsupportedDeviceError as error:
        return str(error)
    if not backend.needs_checking:
        return None
    key = (operation, dtype)
    with _checking:
        if key not in backend.verdicts:
            cause = _first_use(backend, device, operation, dtype)
            if cause is not None and cause not in backend.verdicts.values():
                logger.warning(
                    "Running the stock way: %s. `leantrainer doctor` has details.", cause
                )
            backend.verdicts[key] = cause
    return backend.verdicts[key]


def is_trusted(device: torch.device, operation: str, dtype: torch.dtype) -> bool:
    """Like `failed_self_check`, but raises for a kind of device that has no backend."""
    check_supported(device)
    return failed_self_check(device, operation, dtype) is None
