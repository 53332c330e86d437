"""Tensors go to the host and come back as PyTorch's own arithmetic would leave them."""

import ctypes
import errno
import gc
import math
import mmap
import time
import weakref

import pytest
import torch

from leantrainer import _C
from leantrainer.ops.devices import device_for
from leantrainer.ops.pages import (
    FLOATS,
    HostBuffer,
    HostSpace,
    TransferQueue,
    empty_squares,
    norm_of,
)

RING = 3 * 2**14  # three slots
MS_SYNC, MADV_PAGEOUT = 4, 21


def noise(count, device, dtype=torch.float32, seed=0):
    return torch.randn(count, generator=torch.Generator().manual_seed(seed)).to(device, dtype)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("count", [1, 4097, 30011])
def test_sums_and_factors_give_pytorchs_bits(backend, tmp_path, dtype, count):
    first, second = (noise(count, backend, dtype, seed) for seed in (0, 1))
    factors = torch.tensor([2**-3, 0.3], device=backend).to(dtype).float()
    queue, squares = TransferQueue(backend, RING), empty_squares(count, backend)
    pages = HostBuffer(first.nbytes, tmp_path if count % 3 else None)
    queue.send(pages, first, squares=squares)
    queue.add(pages, second, factors[:1], squares)
    total = first * factors[0].to(dtype) + second
    found = queue.fetch(pages, torch.empty_like(first), factors=factors)
    assert torch.equal(found, total * factors[0].to(dtype) * factors[1].to(dtype))
    norm, overflowed = norm_of(squares, factors)
    exact = total.double().norm() * factors.double().prod()
    assert (norm.item(), overflowed.item()) == (pytest.approx(exact.item(), rel=1e-7), 0)


@pytest.mark.parametrize("value", [math.inf, -math.inf, math.nan, 3e38])
def test_only_a_value_that_is_not_finite_counts_as_an_overflow(backend, value):
    values = noise(5003, backend)
    values[-1] = value
    squares = empty_squares(len(values), backend)
    TransferQueue(backend, RING).send(HostBuffer(values.nbytes), values, squares=squares)
    norm, overflowed = norm_of(squares, torch.tensor([2.0**-100], device=backend))
    assert overflowed.item() == (not math.isfinite(value))
    assert norm.item() == pytest.approx(abs(value) * 2.0**-100, nan_ok=True)


def test_parts_of_any_dtype(backend):
    values, queue = torch.arange(9000, device=backend), TransferQueue(backend, RING)
    pages = HostBuffer(values.nbytes)
    queue.send(pages, values)
    queue.send(pages, -values[100:5000], offset=800)
    values[100:5000] *= -1
    assert torch.equal(queue.fetch(pages, torch.empty_like(values[7:]), 56), values[7:])
    queue.flush()
    assert pages.array().view("int64").tolist() == values.tolist()


def test_pages_live_while_a_ring_names_them_and_no_longer(backend):
    queue, values, space = (
        TransferQueue(backend, RING),
        noise(4000, backend),
        HostSpace(2**20, None),
    )
    for _ in range(8):  # the sanitiser would see a write to pages that had gone
        queue.send(space.allocate(values.nbytes), values)
    pages = space.allocate(values.nbytes)
    array = weakref.ref(pages.array())
    queue.close()
    del pages
    gc.collect()
    assert (space.ram, array()) == (0, None)


def test_ram_comes_first_and_then_the_disk(tmp_path):
    space = HostSpace(100, tmp_path)
    held = [space.allocate(size) for size in (60, 60, 40)]
    assert [pages.on_disk for pages in held] == [False, True, False]
    assert (space.ram, space.disk, list(tmp_path.iterdir())) == (100, 60, [])
    with pytest.raises(OSError, match=f"{tmp_path} cannot take 1024.0 TiB.*spill_dir") as raised:
        space.allocate(2**50)
    assert raised.value.errno == errno.ENOSPC
    with pytest.raises(OSError, match="no folder on a disk"):
        HostSpace(0, None).allocate(1)


def test_bad_input_is_refused_and_harms_nothing(backend):
    queue, values = TransferQueue(backend, RING), noise(5000, backend)
    pages, squares = HostBuffer(values.nbytes), empty_squares(5000, backend)
    queue.send(pages, values)
    for offset in (-4, 4, 2**62):
        with pytest.raises(ValueError, match="outside pages of 20000 bytes"):
            queue.send(pages, -values, offset)
    with pytest.raises(ValueError, match="misaligned"):
        queue.fetch(pages, values[:4].clone(), 2, values[:1])
    with pytest.raises(ValueError, match="contiguous"):
        queue.send(pages, values[::2])
    with pytest.raises(ValueError, match="the squares"):
        queue.add(pages, values, None, squares[:1])
    with pytest.raises(TypeError, match="float32, float16 or bfloat16"):
        queue.add(pages, values.int(), None, squares)
    with pytest.raises(TypeError, match="the factors must be float32"):
        queue.add(pages, values, values[:1].double(), squares)
    with pytest.raises(ValueError, match="not a size"):
        HostBuffer(-1)
    for slots in ((2**14, 33), (2**14, 0), (1000, 4)):
        with pytest.raises(ValueError, match="a ring has 1 to 32 slots"):
            device_for(backend).run(_C.conveyor_create, *slots)
    assert torch.equal(queue.fetch(pages, torch.empty_like(values)), values)


def test_a_prefetch_reads_ahead_all_of_a_file(tmp_path):
    libc, pages = ctypes.CDLL(None), HostBuffer(48 * 2**20, tmp_path)
    extent = ctypes.c_void_p(pages.array().ctypes.data), ctypes.c_size_t(pages.size)

    def cached():
        flags = (ctypes.c_ubyte * (pages.size // mmap.PAGESIZE))()
        assert libc.mincore(*extent, flags) == 0
        return sum(flag & 1 for flag in flags) / len(flags)

    pages.array().fill(1)
    libc.msync(*extent, MS_SYNC)
    libc.madvise(*extent, MADV_PAGEOUT)
    if cached() > 0.1:
        pytest.skip("this file system keeps its files in memory")
    TransferQueue(torch.device("cpu"), RING).prefetch(pages)
    deadline = time.monotonic() + 30
    while cached() < 0.9 and time.monotonic() < deadline:
        time.sleep(0.01)
    assert cached() >= 0.9
