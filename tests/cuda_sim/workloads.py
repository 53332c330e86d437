"""Small jobs for the device that serves CPU tensors. Each checks its own results."""

import contextlib
import mmap
from dataclasses import replace

import numpy as np
import torch

from leantrainer.ops.accumulator import Accumulator, Column
from leantrainer.ops.fused import predict, top_k
from leantrainer.ops.operands import Projection
from leantrainer.ops.pages import HostBuffer, TransferQueue, empty_squares, norm_of
from ops import layer_problems
from ops.loss_problems import (
    TIGHT_SCRATCH,
    assert_accurate,
    assert_identical,
    exact,
    fused,
    make_problem,
    problem_for,
)
from ops.token_problems import check_sweep, make_heads

MAP_NORESERVE = 0x4000


def whole_numbers(*shape, dtype=torch.float32):
    """Their products are exact in any order, and in every type."""
    generator = torch.Generator().manual_seed(shape[0])
    return torch.randint(-3, 4, shape, generator=generator).to(dtype)


def check_loss(plan, **options):
    problem = problem_for(plan, "cpu", **options)
    assert_accurate(fused(problem, plan), exact(problem))


def wide_head():
    """Several warps to a block, and rows that start at every alignment."""
    check_loss("head", rows=5, hidden=1027, classes=11)


def wide_rows():
    check_loss("row_chunks", rows=5, classes=4099, ignored=0.3, label_smoothing=0.1)


def wide_tiles():
    """A row's state passes from tile to tile, with several warps on each."""
    shape = {"rows": 4, "hidden": 8, "classes": 4099, "scratch": 32 << 10}
    check_loss("frozen", **shape)
    check_loss("stored", **shape)
    shape["hidden"] = 3  # too narrow to store the rows
    check_loss("recompute", **shape, kind="binary")
    check_loss("recompute", **shape, reduction="none")


def wide_tokens():
    """Two heads' states pass from tile to tile, with several warps on each."""
    heads = make_heads("cpu", (8, 5), rows=9, classes=4099)
    check_sweep(heads, ["divergence", "log_probability"], second_weight=0.4, scratch=48 << 10)


def many_rows():
    """Several warps list the kept rows, add their losses and sum their gradients."""
    check_loss("head", rows=131, hidden=3, classes=2, ignored=0.5)
    check_loss("row_chunks", rows=131, hidden=3, ignored=0.8, class_weight=True)


def wide_layers():
    """Several warps to a row. The norm outgrows the registers, and its weight has two shares."""
    layer_problems.check(layer_problems.norm("cpu", shape=(9, 4099)))
    layer_problems.check(layer_problems.joined("cpu", shape=(2, 2054)))
    layer_problems.check(layer_problems.rotary("cpu", shape=(1, 37, 2, 43), angles=(1, 22)))


def square_products():
    """Every matrix is square, so a wrong transpose passes each check of sizes."""
    check_loss("row_chunks", rows=136, hidden=136, classes=136, bias=False)


def rows_far_apart():
    near = make_problem("cpu", rows=2, hidden=16, classes=3, dtype=torch.float16)
    stride = 2**32 + 16
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_NORESERVE
    memory = torch.frombuffer(mmap.mmap(-1, 2 * (stride + 16), flags), dtype=torch.float16)
    far = memory.as_strided((2, 16), (stride, 1)).copy_(near.input)
    # The wrapped offset of the second row is 16, where the memory holds zeros.
    assert_identical(fused(replace(near, input=far), "head"), fused(near, "head"))


def ranking(dtype=torch.float32):
    """Later tiles change a list that earlier ones began."""
    input, weight = whole_numbers(3, 8, dtype=dtype), whole_numbers(4099, 8, dtype=dtype)
    _, indices = top_k(Projection(input, weight), 3, 20 << 10)
    expected = (input.float() @ weight.float().T).sort(descending=True, stable=True)
    assert torch.equal(indices, expected.indices[:, :3])


def streamed_results(batches=3):
    """Logits and plain tensors, in more chunks than the ring has slots."""
    weight, inputs = whole_numbers(61, 8), whole_numbers(batches, 7, 8)
    labels = torch.arange(batches * 200).view(batches, 200)
    with contextlib.closing(Accumulator(1 << 20, None, slot_bytes=1024)) as accumulator:
        columns = Column(accumulator, torch.float32, 2), Column(accumulator, torch.int64, 1)
        for input, label in zip(inputs, labels, strict=True):
            predict(Projection(input, weight), TIGHT_SCRATCH, sink=columns[0].sink((7, 61)))
            columns[1].append(label.clone())
        results = [column.finish() for column in columns]
    np.testing.assert_array_equal(results[0], (inputs @ weight.T).flatten(0, 1))
    np.testing.assert_array_equal(results[1], labels.flatten())


def paged_round_trips(count=3 * 4096 + 5):
    """Each tensor is longer than a ring, and is read while it is still on its way down."""
    first, second = whole_numbers(count), whole_numbers(count + 1)[1:]
    pages, other, squares = (
        HostBuffer(first.nbytes),
        HostBuffer(first.nbytes),
        empty_squares(count, "cpu"),
    )
    queue, factors = TransferQueue(torch.device("cpu"), 2**15), torch.tensor([2.0])
    queue.send(pages, first)
    queue.send(other, second)
    queue.prefetch(pages)  # which the sum then puts out of date
    queue.add(pages, second, factors, squares)
    np.testing.assert_array_equal(queue.fetch(pages, torch.empty(count)), 2 * first + second)
    queue.prefetch(pages)  # a wrong guess
    np.testing.assert_array_equal(queue.fetch(other, torch.empty(count)), second)
    queue.prefetch(other)
    queue.send(other, first)
    np.testing.assert_array_equal(queue.fetch(other, torch.empty(count)), first)
    exact = (4 * first + 2 * second).double().norm().float()
    np.testing.assert_array_equal(norm_of(squares, factors)[0], exact)


ALL = [
    wide_head,
    wide_rows,
    wide_tiles,
    wide_tokens,
    many_rows,
    wide_layers,
    square_products,
    rows_far_apart,
    ranking,
    streamed_results,
    paged_round_trips,
]
