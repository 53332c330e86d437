"""The C extension. Everything here is private; `ops` is its only caller."""

from typing import Any, NewType, TypeAlias

import numpy as np
from torch import Tensor

from leantrainer.ops.devices import Device

Backend = NewType("Backend", object)
Accumulator = NewType("Accumulator", object)
Allocator = NewType("Allocator", object)
Conveyor = NewType("Conveyor", object)
Pages = NewType("Pages", object)

# input, weight, bias, compute dtype, scale, softcap or 0
_Projection: TypeAlias = tuple[Tensor, Tensor, Tensor | None, str, float, float]
# kind, target, reduction, class_weight, pos_weight, ignore_index, label_smoothing, z_loss
_Loss: TypeAlias = tuple[str, Tensor, str, Tensor | None, Tensor | None, int, float, float]
# accumulator, column, the batch's shape, the rows expected in all (0 if unknown)
_Sink: TypeAlias = tuple[Accumulator, int, tuple[int, ...], int]
# (plan, kept rows, divisor, gain, z weight), ledger, partial gradients of input, weight and bias.
# The plan "stored" has its logits in the weight's place.
_Tape: TypeAlias = tuple[
    tuple[str, int, float, float, float], Tensor, Tensor | None, Tensor | None, Tensor | None
]
# a projection, and the state of each of its rows
_TokenHead: TypeAlias = tuple[_Projection, Tensor]
# a head, a second one, its weight in their mixture or 0, softmax x weight, scratch
_TokenProblem: TypeAlias = tuple[_TokenHead, _TokenHead | None, float, Tensor | None, int]
# the quantities' gradients, the picks' sorted keys and gradients, and the gradients to fill
_TokenSide: TypeAlias = tuple[tuple[Tensor | None, ...], Tensor, Tensor, tuple[Tensor | None, ...]]
# input, weight, epsilon, the weight's offset, whether to round before the weight
_RmsNorm: TypeAlias = tuple[Tensor, Tensor | None, float, float, bool]
# gate, up, activation
_Gating: TypeAlias = tuple[Tensor, Tensor, str]

RING_SLOTS: int
MAX_RING_SLOTS: int
PAGE_SPAN: int

def cpu_backend(torch_library: bytes, most_lanes: int, /) -> Backend: ...
def cuda_backend(ordinal: int, driver: str, cudart: str, cublas: str, /) -> Backend: ...
def dry_backend(gpu_arch_or_zero: int, /) -> Backend: ...
def backend_name(backend: Backend, /) -> str: ...
def backend_arch(backend: Backend, /) -> int: ...
def kernel_recipe(nvrtc: str, nvrtc_builtins: str | None, arch: int, /) -> bytes: ...
def compile_kernel(
    nvrtc: str, nvrtc_builtins: str | None, file: str, arch: int, /
) -> tuple[bytes, str]: ...
def is_small_head(rows: int, classes: int, scratch: int, /) -> bool: ...
def forward(
    device: Device,
    projection: _Projection,
    loss: _Loss | None,
    result: Tensor | None,
    scratch: int,
    needs_gradient: tuple[bool, bool, bool],
    ranking: tuple[Tensor, Tensor] | None,
    sink: _Sink | None,
    has_weight_gradient: bool = False,
    /,
) -> _Tape: ...
def backward(
    device: Device,
    projection: _Projection,
    loss: _Loss,
    upstream: Tensor,
    scratch: int,
    tape: _Tape,
    gradients: tuple[Tensor | None, Tensor | None, Tensor | None],
    adds_to_weight: bool = False,
    /,
) -> None: ...
def tokens_forward(device: Device, problem: _TokenProblem, /) -> None: ...
def tokens_pick(
    device: Device, head: _TokenHead, keys: Tensor, normalizes: bool, result: Tensor, /
) -> None: ...
def tokens_backward(
    device: Device, problem: _TokenProblem, first: _TokenSide, second: _TokenSide = ..., /
) -> None: ...
def rms_norm(device: Device, norm: _RmsNorm, result: Tensor, /) -> None: ...
def rms_norm_backward(
    device: Device,
    norm: _RmsNorm,
    upstream: Tensor,
    grad_input: Tensor | None,
    grad_weight: Tensor | None,
    /,
) -> None: ...
def gate(device: Device, gating: _Gating, result: Tensor, /) -> None: ...
def gate_backward(
    device: Device,
    gating: _Gating,
    upstream: Tensor,
    grad_gate: Tensor | None,
    grad_up: Tensor | None,
    /,
) -> None: ...
def rotate(
    device: Device, input: Tensor, cos: Tensor, sin: Tensor, transposed: bool, result: Tensor, /
) -> None: ...
def accumulator_create(
    host_memory: int, disk: int, spill_dir: bytes, slot_bytes: int, /
) -> Accumulator: ...
def accumulator_add_column(
    accumulator: Accumulator, padding: np.ndarray, ndim: int, joins: bool, /
) -> int: ...
def accumulator_append(device: Device, sink: _Sink, batch: Tensor, /) -> None: ...
def accumulator_retract(accumulator: Accumulator, column: int, /) -> None: ...
def accumulator_finish(accumulator: Accumulator, column: int, /) -> tuple[Any, bool]: ...
def accumulator_discard(accumulator: Accumulator, column: int, /) -> None: ...
def accumulator_close(accumulator: Accumulator, /) -> None: ...
def allocator_create(memory: int, disk: int, folder_or_empty: bytes, /) -> Allocator: ...
def allocator_swap(allocator: Allocator | None, /) -> Allocator: ...
def allocator_log_hide() -> None: ...
def allocator_log_show() -> None: ...
def pages_create(size: int, folder_or_empty: bytes, is_shared: bool, /) -> Pages: ...
def pages_array(pages: Pages, /) -> np.ndarray: ...
def pages_evict(pages: Pages, /) -> None: ...
def conveyor_create(device: Device, slot_bytes: int, slot_count: int, /) -> Conveyor: ...
def conveyor_send(
    device: Device,
    conveyor: Conveyor,
    pages: Pages,
    offset: int,
    tensor: Tensor,
    factors: Tensor | None,
    squares: Tensor | None,
    adds: bool,
    /,
) -> None: ...
def conveyor_fetch(
    device: Device,
    conveyor: Conveyor,
    pages: Pages,
    offset: int,
    tensor: Tensor,
    factors: Tensor | None,
    /,
) -> None: ...
def conveyor_prefetch(device: Device, conveyor: Conveyor, pages: Pages, /) -> None: ...
def conveyor_flush(device: Device, conveyor: Conveyor, /) -> None: ...
def pages_norm(
    device: Device, squares: Tensor, factors: Tensor | None, result: Tensor, /
) -> None: ...
