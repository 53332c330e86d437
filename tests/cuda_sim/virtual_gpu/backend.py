"""Sends leantrainer's kernels and products to the simulator.

This is the only file of the virtual GPU that knows leantrainer's private modules.
"""

import functools

from cuda_sim.virtual_gpu import controls


def _patch_devices(devices) -> None:
    """Finding NVIDIA's libraries, and asking torch for its stream and handle, still happen."""
    gpu = devices.CudaDevice
    real_queue, real_run = gpu.queue, gpu.run
    real_queue_without_products = gpu.queue_without_products

    def open_gpu(self, place, libraries):
        from cuda_sim import device, stand_in

        # torch's operations are finished when they return, so ours must be too. Copies still lag.
        stand_in.Schedule(stand_in.Policy.COMPUTE_FIRST, compute_on_default_stream=True).apply()
        self.stand_in, self.ordinal = stand_in, stand_in.ORDINALS["sm_75"]
        backend = devices._C.cuda_backend(self.ordinal, *device.LIBRARIES[:3])
        devices.Device.__init__(self, place, backend)
        self.libraries, self.code = libraries, device.stand_in_code(backend)
        self.cache = device.stand_in_cache()

    def queue(self):
        _, _, threads = real_queue(self)
        return 0, self.stand_in.library.sim_blas_handle(self.ordinal), threads

    def queue_without_products(self):
        return 0, *real_queue_without_products(self)[1:]

    def run(self, function, *args):
        self.stand_in.library.sim_count_only(not controls.has_values)
        try:
            return real_run(self, function, *args)
        finally:
            self.stand_in.raise_refusals()

    gpu.__init__, gpu.queue, gpu.run = open_gpu, queue, run
    gpu.queue_without_products = queue_without_products


def _patch_self_check(self_check) -> None:
    """The first-use checks need values even when nothing else gets them."""
    real_check = self_check.run_check

    @functools.wraps(real_check)
    def run_check(*args, **kwargs):
        # For every thread, since a check's backward pass runs on one of autograd's.
        with controls.changed(controls.has_values, True):
            return real_check(*args, **kwargs)

    self_check.run_check = run_check


# module -> what is done to it as soon as it has been imported
PATCHES = {
    "leantrainer.ops.devices": _patch_devices,
    "leantrainer.ops.self_check": _patch_self_check,
}
