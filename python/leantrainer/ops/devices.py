"""The devices that the extension runs on, and what it borrows from torch on each."""

import contextlib
import ctypes
import hashlib
import mmap
import os
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils.dlpack import to_dlpack

from leantrainer import _C
from leantrainer.base.oom import is_out_of_memory
from leantrainer.compat import pytorch
from leantrainer.ops.cuda_libraries import CudaLibraries, find_libraries, fingerprint
from leantrainer.ops.kernel_code import KernelCode, cache_folder

Result = TypeVar("Result")

_DLPACK_TYPES = {"cpu": 1, "cuda": 2}
_TERMS_PER_SUM = 4096
_SMALL_PRODUCT = 16384  # elements
_NARROW_PRODUCT = 8  # columns
_COLUMNS_PER_THREAD = 512
_DEEP_PRODUCT = 256  # terms
_HUGE_PAGE = 2 * 2**20
_libc = ctypes.CDLL(None)


def _is_intel() -> bool:
    with contextlib.suppress(OSError), open("/proc/cpuinfo", "rb") as description:
        return b"GenuineIntel" in description.read(256)
    return False


# BLAS repacks a transposed weight, and is faster while each piece stays in the cache. On Intel's
# processors MKL sees to that itself, and pieces cost it a tenth of its speed.
_SPLITS_WIDE_PRODUCTS = not _is_intel()


class UnsupportedDeviceError(ValueError):
    """The extension cannot run on a device. The message says why."""


class DeviceLoadError(UnsupportedDeviceError):
    """The device is of a supported kind, but its libraries could not be opened."""


class Device:
    """A backend, and the services that C calls back for."""

    export = staticmethod(to_dlpack)
    needs_checking = True  # against PyTorch, at first use

    def __init__(self, device: torch.device, backend: "_C.Backend") -> None:
        self.device = device
        self.backend = backend
        self.dlpack_id = (_DLPACK_TYPES[device.type], device.index or 0)
        self.name = _C.backend_name(backend)
        self.cache = cache_folder()
        # (operation, dtype) -> why it failed its first-use check, or None if it passed
        self.verdicts: dict[tuple[str, torch.dtype], str | None] = {}

    def run(self, function: Callable[..., Result], *args: Any) -> Result:
        """Calls a function of the extension, whose first argument is the device."""
        return function(self, *args)

    def queue(self) -> tuple[int, int, int]:
        """The stream, the cuBLAS handle and the number of threads for the next operation."""
        return 0, 0, torch.get_num_threads()

    def queue_without_products(self) -> tuple[int, int, int]:
        """The same with no handle, which takes longer to fetch than a small kernel to launch."""
        return 0, 0, torch.get_num_threads()

    def workspace_bytes(self) -> int:
        """What products must lend to the cuBLAS handle. It is 0 if the handle has a workspace."""
        return 0

    def identity(self) -> str:
        """Changes with anything that could cure a fault on this device."""
        build = hashlib.sha256(Path(_C.__file__).read_bytes()).hexdigest()
        return f"{self.name} {torch.__version__} {build}"

    def empty(self, rows: int, cols: int, dtype: str) -> torch.Tensor:
        return self.allocate((rows, cols), getattr(torch, dtype))

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return self.prepared(torch.empty(shape, dtype=dtype, device=self.device))

    def prepared(self, tensor: torch.Tensor) -> torch.Tensor:
        """Readies a new, dense tensor for its first write."""
        return tensor


class DryDevice(Device):
    needs_checking = False

    def __init__(self, gpu_arch: int | None, on_kernel_file: Callable[[str], None] | None) -> None:
        super().__init__(torch.device("cpu"), _C.dry_backend(gpu_arch or 0))
        self._on_kernel_file = on_kernel_file

    def kernel_code(self, file: str) -> bytes:
        if self._on_kernel_file:
            self._on_kernel_file(file)
        return b""


class CpuDevice(Device):
    needs_checking = False

    def __init__(self, most_lanes: int = 16) -> None:
        libraries = sorted((Path(torch.__file__).parent / "lib").glob("libtorch_cpu.*"))
        library = os.fsencode(libraries[0] if libraries else "libtorch_cpu.so")
        super().__init__(torch.device("cpu"), _C.cpu_backend(library, most_lanes))

    def prepared(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.nbytes >= 2 * _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
            # Faulting in small pages can take a quarter as long as the products do.
            skipped = -tensor.data_ptr() % _HUGE_PAGE
            length = (tensor.nbytes - skipped) // _HUGE_PAGE * _HUGE_PAGE
            start = ctypes.c_void_p(tensor.data_ptr() + skipped)
            _libc.madvise(start, ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)
        return tensor

    @staticmethod
    def gemm(left: np.ndarray, right: np.ndarray, product: np.ndarray, accumulate: int) -> None:
        out = torch.from_numpy(product)
        a, b = torch.from_numpy(left), torch.from_numpy(right)
        is_long_sum = accumulate or left.shape[1] > _TERMS_PER_SUM
        rows, cols = product.shape
        is_small = rows == 1 or cols < _NARROW_PRODUCT or product.size <= _SMALL_PRODUCT
        if not (is_long_sum and is_small):
            width = _COLUMNS_PER_THREAD * torch.get_num_threads()
            is_wide = right.flags.f_contiguous and cols > 2 * width and len(right) >= _DEEP_PRODUCT
            parts = (
                zip(out.split(width, 1), b.split(width, 1), strict=True)
                if is_wide and _SPLITS_WIDE_PRODUCTS
                else [(out, b)]
            )
            for out_part, b_part in parts:
                torch.addmm(out_part, a, b_part, beta=accumulate, out=out_part)
            return
        # BLAS sums a small product in one running total, which drops a vocabulary's tiny terms.
        if not accumulate:
            out.zero_()
        for a_part, b_part in zip(a.split(_TERMS_PER_SUM, 1), b.split(_TERMS_PER_SUM), strict=True):
            out += torch.mm(a_part, b_part, out=torch.empty_like(out))


class CudaDevice(Device):
    def __init__(self, device: torch.device, libraries: CudaLibraries) -> None:
        super().__init__(device, _C.cuda_backend(device.index or 0, *libraries[:3]))
        self.libraries = libraries
        self.code = KernelCode(libraries, _C.backend_arch(self.backend), self.cache)

    def kernel_code(self, file: str) -> bytes:
        return self.code.get(file)

    def queue(self) -> tuple[int, int, int]:
        # The handle belongs to this thread, and fetching it ties it to the current stream.
        with torch.cuda.device(self.device):
            stream = torch.cuda.current_stream().cuda_stream
            return stream, torch.cuda.current_blas_handle(), torch.get_num_threads()

    def queue_without_products(self) -> tuple[int, int, int]:
        return torch.cuda.current_stream(self.device.index).cuda_stream, 0, 1

    def workspace_bytes(self) -> int:
        if pytorch.BLAS_HANDLE_HAS_WORKSPACE:
            return 0
        return torch.backends.cuda.cublas_workspace_size()

    def identity(self) -> str:
        return f"{super().identity()} {fingerprint(self.libraries)}"


opened: dict[torch.device, Device] = {}
_opening = threading.RLock()
_host = CpuDevice()
_dry: ContextVar[Device | None] = ContextVar("dry_device", default=None)


@contextlib.contextmanager
def dry_run(
    gpu_arch: int | None, on_kernel_file: Callable[[str], None] | None = None
) -> Iterator[None]:
    """In this thread, operations on the host allocate as that GPU would, and compute nothing."""
    token = _dry.set(DryDevice(gpu_arch, on_kernel_file))
    try:
        yield
    finally:
        _dry.reset(token)


def is_dry_run() -> bool:
    return _dry.get() is not None


def host_device() -> Device:
    """The device for results that are already in host memory."""
    return _host


def device_for(device: torch.device) -> Device:
    """Opens a device on first use. Raises UnsupportedDeviceError if that cannot be done."""
    if (dry := _dry.get()) and device == dry.device:
        return dry
    if device not in opened:
        if device.type == "cuda" and device.index is None:
            return device_for(torch.device("cuda", torch.cuda.current_device()))
        with _opening:
            if device not in opened:
                opened[device] = _open(device)
    return opened[device]


def check_supported(device: torch.device) -> None:
    if device.type != "cpu" and (device.type != "cuda" or torch.version.cuda is None):
        kind = "ROCm" if device.type == "cuda" and torch.version.hip else device.type
        raise UnsupportedDeviceError(
            f"device '{device}' is not supported: leantrainer runs on CPU and CUDA, not {kind}"
        )


def torch_cuda_libraries() -> CudaLibraries:
    return find_libraries(int(str(torch.version.cuda).split(".")[0]))


def _open(device: torch.device) -> Device:
    check_supported(device)
    if device.type == "cpu":
        return _host
    try:
        return CudaDevice(device, torch_cuda_libraries())
    except (OSError, RuntimeError, ValueError) as error:
        if is_out_of_memory(error):
            raise
        raise DeviceLoadError(f"device '{device}' could not be opened: {error}") from error
