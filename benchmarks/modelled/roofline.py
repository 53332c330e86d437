"""Turns counted work into a time on a GPU. docs/figures.md gives the assumptions."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from benchmarks.harness.counting import Observer, flops_of, waits_for

_MOVE_NOTHING = ("_unsafe_view", "set_", "resize_", "record_stream", "_local_scalar_dense")
# They take only the shape of their first argument, or only as much of it as they return.
_SKIP_THE_FIRST = ("copy_", "fill_", "zero_", "zeros_like", "ones_like", "new_zeros", "new_ones")
_PICK_FROM_THE_FIRST = ("embedding", "gather", "index", "index_select", "nll_loss_forward")
_PUT_INTO_THE_FIRST = ("index_add_", "index_copy_", "index_put_", "scatter_", "scatter_add_")
_PCIE_SLOWDOWN = 20  # 12 GB/s beside the memory's 240


class Launch(NamedTuple):
    name: str
    bytes: int  # each operand read once, each result written once
    reread: int = 0  # a second pass over the same data
    shape: tuple[int, int, int] = (0, 0, 0)  # of a product: rows, columns, depth
    flops: int = 0


def product(
    rows: int, cols: int, depth: int, result: torch.dtype = torch.float16, adds: bool = False
) -> Launch:
    """A product of fp16 operands. One that `adds` to its result reads it too."""
    operand_bytes = 2 * (rows + cols) * depth
    result_bytes = rows * cols * result.itemsize * (2 if adds else 1)
    shape = rows, cols, depth
    return Launch("gemm", operand_bytes + result_bytes, shape=shape, flops=2 * math.prod(shape))


def _bytes_in(values: Any) -> int:
    """A broadcast reads each element once."""
    total = 0
    for leaf in tree_leaves(values):
        if isinstance(leaf, Tensor):
            sizes = (size for size, stride in zip(leaf.shape, leaf.stride(), strict=True) if stride)
            total += leaf.itemsize * math.prod(sizes)
    return total


def launch_of(func: Any, args: Any, result: Any) -> Launch | None:
    """Takes an operation of PyTorch's for one launch that moves its tensors once."""
    name = func.overloadpacket.__name__
    if func.is_view or "empty" in name or name in _MOVE_NOTHING:
        return None
    read, written = args, result
    if name in _SKIP_THE_FIRST:
        read = args[1:]
    elif name in _PICK_FROM_THE_FIRST:
        read = args[1:], result
    elif name in _PUT_INTO_THE_FIRST:
        read = written = args[1:]
    elif name == "nll_loss_backward":
        read = args[2:]
    elif result is None:  # an optimizer's operation on lists, in place
        formals = zip(func._schema.arguments, args, strict=False)
        written = [given for formal, given in formals if formal.is_write]
    flops = flops_of(func, args)
    if flops and "attention" not in name:
        shape = (*result.shape[-2:], args[-1].shape[-2])
        return Launch("gemm", _bytes_in((read, written)), shape=shape, flops=flops)
    return Launch(name, _bytes_in((read, written)), flops=flops)


class Recorder(Observer):
    """Notes the launches of PyTorch's operations on a GPU, and the host's waits for them."""

    def __init__(self, place: torch.device) -> None:
        super().__init__()
        self.launches: list[Launch] = []
        self.waits, self._place = 0, place

    def observe(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        self.waits += waits_for(func, args, kwargs, result, self._place)
        places = {x.device for x in tree_leaves((args, result)) if isinstance(x, Tensor)}
        if self._place in places and (launch := launch_of(func, args, result)):
            if len(places) > 1 and launch.name in ("copy_", "_to_copy"):
                launch = launch._replace(bytes=launch.bytes // 2 * _PCIE_SLOWDOWN)
            self.launches.append(launch)


@dataclass(frozen=True)
class Roofline:
    peak_flops: float
    peak_bandwidth: float
    flops_share: float
    bandwidth_share: float
    launch_seconds: float
    sync_seconds: float

    def seconds(self, launches: Iterable[Launch], syncs: int = 0) -> float:
        """Nothing overlaps, and no cache saves a second read."""
        flop_rate = self.peak_flops * self.flops_share
        byte_rate = self.peak_bandwidth * self.bandwidth_share
        return syncs * self.sync_seconds + sum(
            self.launch_seconds
            + max(item.flops / flop_rate, (item.bytes + item.reread) / byte_rate)
            for item in launches
        )


# The peaks are published. The rest are assumptions.
T4 = Roofline(
    peak_flops=65e12,
    peak_bandwidth=320e9,
    flops_share=0.6,  # 70 W cannot hold the boost clock that the peak is quoted at
    bandwidth_share=0.75,  # public logs of NVIDIA's bandwidthTest show up to 240 GB/s
    launch_seconds=5e-6,
    sync_seconds=20e-6,
)
