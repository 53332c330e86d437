"""Steers the stand-in library and reads what it saw."""

import contextlib
import ctypes
import enum
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from cuda_sim import build, kernel_compiler, toolchain

ORDINALS = {"sm_75": 0, "sm_80": 1, "sm_60": 2, "sm_130": 3}

library = ctypes.CDLL(str(build.STAND_IN))
library.sim_take_trace.restype = library.sim_resources.restype = ctypes.c_char_p
library.sim_compute_stream.restype = library.sim_blas_handle.restype = ctypes.c_size_t
library.sim_fail.argtypes = (ctypes.c_long, ctypes.c_char_p, ctypes.c_bool)


@ctypes.CFUNCTYPE(
    ctypes.c_bool, ctypes.POINTER(ctypes.c_char_p), ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t
)
def _compile(files, count, answer, capacity):
    name, source, *headers = (text.decode() for text in files[:count])
    named_headers = tuple(zip(headers[::2], headers[1::2], strict=True))
    try:
        compiled, text = True, str(kernel_compiler.compile_kernels(name, source, named_headers))
    except toolchain.CompileError as error:
        compiled, text = False, str(error)
    reply = text.encode()[: capacity - 1] + b"\0"
    ctypes.memmove(answer, reply, len(reply))
    return compiled


library.sim_set_compiler(_compile)


class Policy(enum.IntEnum):
    """Which streams run as soon as they can. The others run only when something waits for them."""

    ALL_DEFERRED = 0
    COMPUTE_FIRST = 1
    COPIES_FIRST = 2


class Schedule(NamedTuple):
    policy: Policy = Policy.ALL_DEFERRED
    reverse_threads: bool = False
    reverse_blocks: bool = False
    compute_on_default_stream: bool = False

    def apply(self) -> None:
        library.sim_schedule(*self)


@dataclass
class Trace:
    calls: list[str] = field(default_factory=list)
    launches: list[str] = field(default_factory=list)
    gemms: list[str] = field(default_factory=list)  # "m n k operand_type result_type set|add"
    kernel_bytes: list[str] = field(default_factory=list)  # "kernel bytes reread", when counting
    syncs: list[str] = field(default_factory=list)  # each time the host waits
    downloads: list[str] = field(default_factory=list)  # "pinned" or "pageable"
    uploads: list[str] = field(default_factory=list)  # likewise
    images: list[str] = field(default_factory=list)  # "cubin 75", "ptx 120"
    injected: list[str] = field(default_factory=list)


class Refused(AssertionError):
    """The caller did something that a card would refuse or leave undefined."""


_open_traces: list[Trace] = []


def raise_refusals() -> None:
    """Raises even if the caller ignored the status that it was given."""
    refusals = []
    for line in library.sim_take_trace().decode().splitlines():
        kind, detail = line.split("\t")
        if kind == "refusals":
            refusals.append(detail)
        else:
            for trace in _open_traces:
                getattr(trace, kind).append(detail)
    if refusals:
        raise Refused("; ".join(refusals))


@contextlib.contextmanager
def traced() -> Iterator[Trace]:
    raise_refusals()
    _open_traces.append(Trace())
    try:
        yield _open_traces[-1]
        raise_refusals()
    finally:
        _open_traces.pop()


@contextlib.contextmanager
def counted() -> Iterator[Trace]:
    """Traces kernels and products without running them, so their results mean nothing."""
    library.sim_count_only(True)
    try:
        with traced() as trace:
            yield trace
    finally:
        library.sim_count_only(False)


@contextlib.contextmanager
def failing(*, after: int = -1, function: str = "", out_of_memory: bool = False) -> Iterator[None]:
    """Fails the call that follows `after` others, or every call of `function`."""
    library.sim_fail(after, function.encode(), out_of_memory)
    try:
        yield
    finally:
        library.sim_fail(-1, b"", False)


@contextlib.contextmanager
def without_workspace() -> Iterator[None]:
    """cuBLAS handles come as torch gives them out after 2.14."""
    library.sim_blas_without_workspace(True)
    try:
        yield
    finally:
        library.sim_blas_without_workspace(False)


def resources() -> dict[str, int]:
    return json.loads(library.sim_resources())
