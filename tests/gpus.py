"""What tests need of a GPU, real or virtual."""

import contextlib
import gc
from unittest import mock

import torch

from cuda_sim import virtual_gpu
from leantrainer.ops import devices

MIB = 2**20
T4_MIB = int(14.5 * 1024)  # what the driver leaves
PLACE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def bytes_in_tensors():
    """Without cuBLAS's workspaces, of which each new thread takes one."""
    torch._C._cuda_clearCublasWorkspaces()
    return torch.cuda.memory_allocated()


def _settle():
    """Frees what earlier work left, and has cuBLAS take its workspaces before any cap is set."""
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()  # one carved from a large block holds all of the block
    torch.cuda.empty_cache()
    for gpu in range(torch.cuda.device_count()):
        square = torch.ones(16, 16, device=gpu, requires_grad=True)
        torch.nn.functional.linear(square, square, square[0]).mm(square).sum().backward()


def plugs_for_gaps():
    """Tensors that fill the gaps in earlier tests' segments, which a cap cannot take away."""
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    blocks = (block for segment in torch.cuda.memory_snapshot() for block in segment["blocks"])
    gaps = [block["size"] for block in blocks if block["state"] == "inactive"]
    return [torch.empty(size, dtype=torch.uint8, device=PLACE) for size in gaps if size > MIB]


@contextlib.contextmanager
def room(mib):
    """Lets torch's allocator take `mib` more on each GPU, whatever earlier tests have left."""
    gpus = range(torch.cuda.device_count())
    _settle()
    for gpu in gpus:
        allowed = torch.cuda.memory_reserved(gpu) + mib * MIB
        fraction = min(allowed / torch.cuda.mem_get_info(gpu)[1], 1.0)
        torch.cuda.set_per_process_memory_fraction(fraction, gpu)
    try:
        yield
    finally:
        for gpu in gpus:
            torch.cuda.set_per_process_memory_fraction(1.0, gpu)


@contextlib.contextmanager
def full_size(mib):
    """A GPU with `mib` free. A virtual one is of that size, and computes no large floats."""
    if not virtual_gpu.IS_RUNNING:
        with room(mib):
            yield
        return
    from cuda_sim.virtual_gpu import controls

    _settle()
    with (
        controls.changed(controls.capacity, torch.cuda.memory_reserved() + mib * MIB),
        controls.changed(controls.has_values, False),
    ):
        yield
    _settle()


def never_used():
    """Inside this, leantrainer meets each GPU as in a new process, and checks it again."""
    return mock.patch.dict(devices.opened, clear=True)


@contextlib.contextmanager
def through_the_pinned_ring():
    """Only the simulator can tell. A first-use check inside would use the ring too."""
    if not virtual_gpu.IS_RUNNING:
        yield
        return
    from cuda_sim import stand_in

    with stand_in.traced() as trace:
        yield
    assert "pinned" in trace.downloads
