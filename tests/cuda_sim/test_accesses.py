"""Counts every load and store that the CUDA kernels inside a layer make to their tensors."""

import ctypes
import functools
import math
from unittest import mock

import numpy as np
import pytest
import torch

from cuda_sim import build, kernel_compiler
from cuda_sim.device import CARDS, SimulatedDevice
from cuda_sim.toolchain import STAND_IN_SOURCE
from leantrainer import _C

# Unoptimized, so that each access of the source stays one access.
HOOKED = "-O0 -fsanitize=kernel-address --param=asan-instrumentation-with-call-threshold=0"
ROWS = 9  # more than one share of a weight's gradient

pytestmark = pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str
)


@pytest.fixture(scope="module")
def hooked():
    """A GPU whose kernels call the counter, and the counter's five fields."""
    counter = build.shared_object("gcc", [STAND_IN_SOURCE / "access_counts.c"], ["-O2", "-fPIC"])
    flags = [*HOOKED.split(), "-march=native", "-fPIC", "-shared", f"-Wl,--no-as-needed,{counter}"]
    for size in (1, 2, 4, 8, 16, "N"):  # or the preloaded ASan would take the calls
        flags += [f"-Wl,--wrap=__asan_{access}{size}_noabort" for access in ("load", "store")]
    uncached = functools.cache(kernel_compiler.compile_kernels.__wrapped__)
    with mock.patch.multiple(kernel_compiler, CODE_GENERATION=flags, compile_kernels=uncached):
        yield SimulatedDevice(CARDS[0]), (ctypes.c_size_t * 5).in_dll(ctypes.CDLL(counter), "arena")


class Arena:
    def __init__(self, hooked, dtype):
        self.gpu, self.fields = hooked
        self.memory, self.used = torch.ones(2**19, dtype=dtype), 0

    def take(self, *shape):
        self.used += math.prod(shape)
        return self.memory[self.used - math.prod(shape) : self.used].view(shape)

    def check(self, function, *arguments, read=(), written=(), shared=()):
        """Each of `shared` comes with how often an element of it is read."""
        counts = np.zeros((3, self.memory.nbytes), np.int32)
        self.fields[:] = (
            self.memory.data_ptr(),
            self.memory.nbytes,
            *(c.ctypes.data for c in counts),
        )
        try:
            self.gpu.run(function, *arguments)
        finally:
            self.fields[1] = 0
        assert not counts[2].any(), "an access is narrower than 16 bytes"
        found = torch.from_numpy(counts[:2, :: self.memory.element_size()])
        expected = torch.zeros_like(found, memory_format=torch.contiguous_format)
        plan = [*((0, t, 1) for t in read), *((1, t, 1) for t in written)]
        for side, tensor, times in [*plan, *((0, *pair) for pair in shared)]:
            start = side * len(self.memory) + tensor.storage_offset()
            expected.as_strided(tensor.shape, tensor.stride(), start).fill_(times)
        assert torch.equal(found, expected)


@pytest.mark.parametrize("width", [128, 896, 4096])
def test_rms_norm(hooked, dtype, width):
    arena = Arena(hooked, dtype)
    input, result, gradient = arena.take(3, ROWS, width)
    weight, grad_weight = arena.take(2, width)
    norm = input, weight, 0.1, 0.0, True
    arena.check(_C.rms_norm, norm, result, read=[input], written=[result], shared=[(weight, ROWS)])
    arena.check(
        _C.rms_norm_backward,
        *(norm, result, gradient, grad_weight),
        read=[input, result],
        written=[gradient, grad_weight],
        shared=[(weight, 2 * ROWS)],
    )


def test_gate(hooked, dtype):
    arena = Arena(hooked, dtype)
    result, width = arena.take(2, 4864), 4864
    for pairs in (arena.take(2, 2, 2, width), arena.take(2, 2, 2, width).transpose(1, 2)):
        operands, gradients = pairs  # apart, and then joined
        gating = *operands, "silu"
        arena.check(_C.gate, gating, result, read=operands, written=[result])
        arena.check(
            _C.gate_backward,
            gating,
            result,
            *gradients,
            read=[*operands, result],
            written=gradients,
        )


@pytest.mark.parametrize(("dim", "turned"), [(64, 64), (128, 96)])
def test_rotation(hooked, dtype, dim, turned):
    arena, heads = Arena(hooked, dtype), 14
    input, result = arena.take(2, 1, 3, heads, dim).transpose(2, 3)
    cos, sin = arena.take(2, 1, 3, turned)
    for is_backward in (False, True):
        arena.check(
            _C.rotate,
            *(input, cos, sin, is_backward, result),
            read=[input],
            written=[result],
            shared=[(cos, heads), (sin, heads)],
        )
