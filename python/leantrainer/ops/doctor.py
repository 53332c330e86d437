"""Describes this installation and checks each operation on each device."""

import contextlib
import functools
import platform
import time
from collections.abc import Callable
from importlib import metadata

import torch

from leantrainer.ops.devices import (
    CudaDevice,
    Device,
    UnsupportedDeviceError,
    device_for,
    torch_cuda_libraries,
)
from leantrainer.ops.fault_marks import DeviceFaultError, FaultMarks
from leantrainer.ops.operands import FLOAT_DTYPES
from leantrainer.ops.self_check import CHECKS, run_check

_print_now = functools.partial(print, flush=True)  # a check may end the process


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _devices() -> list[torch.device]:
    gpus = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    return [torch.device("cpu"), *(torch.device("cuda", index) for index in gpus)]


def _check(
    backend: Device, device: torch.device, operation: str, say: Callable[[str], None]
) -> bool:
    """Runs a check that training skips too, and lets training use it again if it does no harm."""
    marks, healthy = FaultMarks(backend, operation), True
    if marks.abandoned():
        say(f"  {operation:<16} is skipped since a run ended during its check. Trying it again.")
    with marks.held() if backend.needs_checking else contextlib.nullcontext():
        for dtype, dtype_name in FLOAT_DTYPES.items():
            start = time.perf_counter()
            cause = run_check(device, operation, dtype)
            result = f"FAILED: {cause}" if cause else f"ok ({time.perf_counter() - start:.2f} s)"
            say(f"  {operation:<16} {dtype_name:<9} {result}")
            healthy &= cause is None
    marks.clear()
    return healthy


def _examine(device: torch.device, say: Callable[[str], None]) -> bool:
    try:
        backend = device_for(device)
    except UnsupportedDeviceError as error:
        say(f"{device}: {torch.cuda.get_device_name(device)}\n  FAILED: {error}")
        if torch.version.cuda:
            say(f"  tried {torch_cuda_libraries()}")
        return False
    say(f"{device}: {backend.name}")
    if isinstance(backend, CudaDevice):
        for name, path in backend.libraries._asdict().items():
            say(f"  {name:<16} {path}")
        say(f"  {'kernel cache':<16} {backend.cache or 'off'}")
    try:
        results = [_check(backend, device, operation, say) for operation in CHECKS]
    except DeviceFaultError as error:
        say(f"  FAILED: {error}\n  {error.__cause__}")
        return False
    return all(results)


def run_doctor(say: Callable[[str], None] = _print_now) -> bool:
    """Returns whether every check passed."""
    say(f"Python {platform.python_version()} on {platform.platform()}")
    say(
        ", ".join(
            f"{name} {_version(name)}"
            for name in ("leantrainer", "torch", "transformers", "accelerate", "numpy")
        )
    )
    if not torch.cuda.is_available():
        say(
            "No CUDA GPU: "
            + ("torch finds none." if torch.version.cuda else "this torch was built without CUDA.")
        )
    results = [_examine(device, say) for device in _devices()]
    return all(results)
