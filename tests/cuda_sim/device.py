"""The real CUDA backend on a simulated card. CPU tensors play device memory."""

import functools
import os
import random
import threading
from pathlib import Path

import torch

from cuda_sim import build, stand_in
from cuda_sim.stand_in import Policy, Schedule
from leantrainer import _C
from leantrainer.ops.cuda_libraries import CudaLibraries
from leantrainer.ops.devices import CudaDevice
from leantrainer.ops.kernel_code import KernelCode, cache_folder

LIBRARIES = CudaLibraries(*[str(build.STAND_IN)] * 4, nvrtc_builtins=None)
CARDS = ("sm_75", "sm_80")  # only the second multiplies bf16 natively


def stand_in_code(backend) -> KernelCode:
    """The stand-in's code names files of this build, so it stays out of the user's cache."""
    return KernelCode(LIBRARIES, _C.backend_arch(backend), None)


def stand_in_cache() -> Path | None:
    """A test that is killed must not leave a fault's mark for the next, unless it asks to."""
    return cache_folder() if "XDG_CACHE_HOME" in os.environ else None


class SimulatedDevice(CudaDevice):
    def __init__(self, card: str) -> None:
        self.ordinal = stand_in.ORDINALS[card]
        super().__init__(torch.device("cpu", self.ordinal), LIBRARIES)
        self.code, self.cache = stand_in_code(self.backend), stand_in_cache()
        self.device = torch.device("cpu")
        self.dlpack_id = torch.empty(0).__dlpack_device__()
        self.operation = threading.local()

    def queue(self):
        stream = stand_in.library.sim_compute_stream(self.ordinal)
        return stream, stand_in.library.sim_blas_handle(self.ordinal), torch.get_num_threads()

    def queue_without_products(self):
        return stand_in.library.sim_compute_stream(self.ordinal), 0, 1

    def empty(self, rows, cols, dtype):
        # torch's CUDA allocator reuses memory in stream order; its CPU allocator would not wait.
        self.operation.memory.append(super().empty(rows, cols, dtype))
        return self.operation.memory[-1]

    def run(self, function, *args):
        self.operation.memory = []
        try:
            return super().run(function, *args)
        finally:
            # torch's next op would queue behind ours on a card. Copy streams stay as they are.
            stand_in.library.sim_finish_compute(self.ordinal)
            del self.operation.memory
            stand_in.raise_refusals()


device_on = functools.cache(SimulatedDevice)


def simulated_device() -> SimulatedDevice:
    """A card and a schedule that follow from the running test's name and LEANTRAINER_SIM_VARIANT.

    Variants 0 and 1 differ in every respect, and 0 to 5 give every card every stream policy.
    """
    variant = int(os.environ.get("LEANTRAINER_SIM_VARIANT", "0"))
    draws = random.Random(os.environ.get("PYTEST_CURRENT_TEST", "").rpartition(" ")[0])

    def pick(choices):
        return choices[(draws.randrange(len(choices)) + variant) % len(choices)]

    card = pick(CARDS)
    schedule = Schedule(pick(list(Policy)), *(pick((False, True)) for _ in range(3)))
    print(f"simulated {card}, {schedule}")  # pytest shows this if the test fails
    schedule.apply()
    return device_on(card)
