"""Recognizes an allocation failure, and gets the memory back afterwards."""

import gc
import itertools
import logging
import re
import traceback
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import psutil
import torch

from leantrainer.base.gauges import free_bytes
from leantrainer.base.sizes import parse_size

logger = logging.getLogger(__name__)

_NO_ONEDNN_CODE = "could not create a primitive"  # it has no room for the code that it generates
_NEW_SIZES = itertools.count(3)  # for which oneDNN has no code yet
_SIGNS = (
    "out of memory",  # also Triton's and the CUDA runtime's
    "can't allocate memory",
    "not enough memory",
    "bad_alloc",
    "_ALLOC_FAILED",  # cuBLAS, cuBLASLt, cuDNN 8, cuFFT, cuSOLVER and cuSPARSE
    "_ALLOCATION_FAILED",  # cuDNN 9 and cuRAND
    "_ERROR_OUT_OF_MEMORY",  # the driver and NVRTC
    "cudaErrorMemoryAllocation",
    r"Failed to CUDA (host )?[cm]?alloc",  # NCCL
)
# A shortage gives these words, but so does a bug or a broken installation.
_HINTS = (
    r"CU(BLAS|DNN|SOLVER|SPARSE)_STATUS_(NOT_INITIALIZED|INTERNAL_ERROR|EXECUTION_FAILED)",
    "CUDNN_STATUS_NOT_SUPPORTED",
    "CUFFT_INTERNAL_ERROR",
    r"(initialization error|internal error|insufficient resources) when calling `\s*cusparse",
    r"[Uu]nable to find (an engine to execute|a valid cuDNN algorithm)",  # convolutions
    r"NVML_SUCCESS == .*CUDACachingAllocator",  # on MIG, while torch describes a shortage
    "cublasLt ran into an error",  # bitsandbytes
    "unhandled cuda error",  # NCCL
    f"^{_NO_ONEDNN_CODE}$",
)
_SIGN = re.compile("|".join(_SIGNS))
_SIGN_OR_HINT = re.compile("|".join(_SIGNS + _HINTS))
_PLENTY = 2**30  # more than a library takes for its code and its handles
_REQUEST = re.compile(r"(?:tried|unable) to allocate ([\d.]+) (bytes|[KMGT]iB)", re.IGNORECASE)
_FRAGMENTS = re.compile(r"([\d.]+) ([KMG]iB) is reserved by PyTorch but unallocated")
_HELD = re.compile(r"([\d.]+) (bytes|[KMG]iB) is allocated by PyTorch")
_CUDA = re.compile(r"CU|\bcu(da|DNN|blas|\w+ failed)|an engine to execute")
_GPU = re.compile(r"\bGPU (\d+) has")


class OutOfMemoryError(torch.OutOfMemoryError):
    """Nothing that keeps the result the same fits. The message says what takes the memory."""


class LibraryError(RuntimeError):
    """A library's error that looked like a shortage, but came while memory was free."""


@dataclass(frozen=True)
class Failure:
    """What is worth keeping of an error whose traceback holds a step's activations."""

    message: str  # the allocator's own line
    device: torch.device
    held: int  # by this process on the device, when it failed
    requested: int
    cause: BaseException | None = None  # like the error, but its traceback holds no variables
    is_certain: bool = True  # that memory ran out
    had_plenty: bool = False  # of free memory, when it failed in words that are not certain

    @property
    def fragments(self) -> int:
        """The bytes that torch had free, but not in one block."""
        return _size_in(self.message, _FRAGMENTS)


def says_out_of_memory(error: BaseException) -> bool:
    is_by_type = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return is_by_type or bool(_SIGN.search(str(error)))


def is_out_of_memory(error: BaseException) -> bool:
    """Whether it may be a shortage that has not been explained yet."""
    if isinstance(error, OutOfMemoryError | LibraryError):
        return False
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError) and bool(_SIGN_OR_HINT.search(str(error)))
    )


def is_shortage_on(device: torch.device, error: BaseException) -> bool:
    """Whether freeing memory there may cure it. A GPU's memory is of no use to the host."""
    is_of_gpu = isinstance(error, torch.OutOfMemoryError) or bool(_CUDA.search(str(error)))
    return is_out_of_memory(error) and (is_of_gpu or device.type == "cpu")


def requested_bytes(error: BaseException) -> int:
    return _size_in(str(error), _REQUEST)


def has_plenty(device: torch.device) -> bool:
    """Both within this process's limit and outside torch's cache, which libraries cannot use."""
    try:
        is_cached = device.type == "cuda" and torch.cuda.mem_get_info(device)[0] < _PLENTY
        return not is_cached and free_bytes(device) >= _PLENTY
    except (RuntimeError, MemoryError):  # too full even for a context, or to ask
        return False


def has_faulted(device: torch.device) -> bool:
    """Waits for the device. After a kernel's fault, CUDA fails every call of the process."""
    try:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
    except RuntimeError as error:
        return not says_out_of_memory(error)
    return False


def _size_in(text: str, pattern: re.Pattern[str]) -> int:
    found = pattern.search(text)
    return parse_size(found[1] + found[2].replace("bytes", ""), "size") if found else 0


def _empty_generator() -> Iterator[None]:
    """Its frame, unlike a function's, holds no caller."""
    yield


def _without_variables(error: BaseException) -> BaseException:
    """A copy whose traceback names the same lines, in empty frames."""
    chain = None
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        code = frame.f_code
        names = {"co_filename": code.co_filename, "co_name": code.co_name, "co_firstlineno": line}
        generator = types.FunctionType(_empty_generator.__code__.replace(**names), {})()  # type: ignore[arg-type]
        chain = types.TracebackType(chain, generator.gi_frame, 0, line)
    kinds = (torch.OutOfMemoryError, MemoryError, RuntimeError)
    return next(kind for kind in kinds if isinstance(error, kind))(str(error)).with_traceback(chain)


def _failure_of(error: BaseException, device: torch.device) -> Failure:
    """DataParallel's error quotes a replica's, whose tensors are gone by now."""
    lines = str(error).splitlines() or [type(error).__name__]
    is_certain = says_out_of_memory(error)
    message = next(filter((_SIGN if is_certain else _SIGN_OR_HINT).search, lines[::-1]), lines[0])
    if gpu := _GPU.search(message):
        device = torch.device("cuda", int(gpu[1]))
    try:
        held = _size_in(message, _HELD) or memory_held(device)
    except MemoryError:  # a full host may have no room for the buffer that asking takes
        held = 0
    requested, cause = _size_in(message, _REQUEST), _without_variables(error)
    had_plenty = not is_certain and has_plenty(device)
    return Failure(message, device, held, requested, cause, is_certain, had_plenty)


def memory_held(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.memory_allocated(device)
    usage = psutil.Process().memory_info()
    return int(getattr(usage, "data", usage.rss))


def release_memory(device: torch.device) -> None:
    torch.clear_autocast_cache()
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()  # cuBLAS and other processes cannot use torch's cache


def release_failed_backward() -> None:
    """A CPU's autograd queue keeps the rest of a failed pass's graph until its next pass."""
    with torch.enable_grad():
        leaf = torch.zeros((), device="cpu", requires_grad=True)
        torch.autograd.grad(leaf, leaf)


def give_up_broken_onednn(message: str) -> None:
    """Once it has lacked room for its code, oneDNN can refuse to generate any in that thread."""
    if message != _NO_ONEDNN_CODE:
        return
    try:
        torch.nn.functional.gelu(torch.ones(2, next(_NEW_SIZES), device="cpu"))
    except RuntimeError:
        torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
        logger.warning(
            "oneDNN has stopped working since memory ran out, so torch's own CPU kernels take over."
        )


class Attempt:
    """Ends its block quietly if memory runs out. It is not a function, so as to add no frame."""

    def __init__(
        self,
        device: Callable[[], torch.device],
        catches: bool | Callable[[], bool] = True,
        on_host: Callable[[], bool] = lambda: True,
    ) -> None:
        """A failure of host memory is passed on as it is unless `on_host()`."""
        self._device, self._catches, self._on_host = device, catches, on_host
        self._failure: Failure | None = None

    def __enter__(self) -> "Attempt":
        return self

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> bool:
        if error is None or not is_out_of_memory(error):
            return False
        if not (self._catches() if callable(self._catches) else self._catches):
            return False
        is_allocators = isinstance(error, torch.OutOfMemoryError)
        if not (is_allocators or _CUDA.search(str(error)) or self._on_host()):
            return False
        if not is_allocators and has_faulted(self._device()):
            return False  # after a bad index, say, cuBLAS reports that it could not allocate
        self._failure = _failure_of(error, self._device())
        return True

    @property
    def has_failed(self) -> bool:
        return self._failure is not None

    def finish(self) -> Any:
        """The Failure, if any, once the block is left and the error and all it held are gone."""
        if self._failure:
            release_memory(self._failure.device)
            give_up_broken_onednn(self._failure.message)
        return self._failure
