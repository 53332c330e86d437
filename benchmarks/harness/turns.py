"""A live process for each contender. One runs at a time, and they alternate at every step."""

import contextlib
import functools
import logging
import multiprocessing
import multiprocessing.forkserver
import os
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing.connection import Connection
from typing import Any, Literal, NamedTuple
from unittest import mock

import torch

from benchmarks.harness.counting import Counter, Counts
from benchmarks.harness.machine import BUILD
from benchmarks.harness.memory import caching_malloc, limited

OUT_OF_MEMORY = "out of memory"
_LONGEST_STEP = 900  # seconds. A library may hang once its allocations fail.

Probe = Literal["time", "memory", "counts"]


class NotRunError(Exception):
    """The contender does not do this. The message says why."""


class Result(NamedTuple):
    figures: Sequence[Any] = ()  # numbers or arrays, to compare with the other contenders'
    plan: str = ""  # what leantrainer did


class Step(NamedTuple):
    measured: Any  # seconds, peak bytes or `Counts`, as the probe asked
    result: Result


class Clock:
    """A job's side of the turns. The job calls `start` once, and `tick` after each step."""

    def __init__(self, pipe: Connection, place: torch.device, steps: int, folder: str) -> None:
        self.place, self.steps, self.folder, self._pipe = place, steps, folder, pipe
        self.limits = contextlib.ExitStack()

    def start(self, cap: int = 0, held: int = 0) -> None:
        self._take_peak = self.limits.enter_context(limited(self.place, cap, held))
        self._wait_for_turn()

    def tick(self, result: Callable[[], Result] = Result) -> None:
        """`result` is called off the clock."""
        self._pipe.send(Step(self._finish(), result()))
        self._wait_for_turn()

    def _wait_for_turn(self) -> None:
        probes = {"time": self._timer, "memory": self._gauge, "counts": self._counter}
        self._finish = probes[self._pipe.recv()]()

    def _timer(self) -> Callable[[], Any]:
        if self.place.type == "cpu":
            began = time.process_time()
            return lambda: time.process_time() - began
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda.synchronize()
        start.record()

        def finish() -> float:
            end.record()
            end.synchronize()
            return start.elapsed_time(end) / 1000

        return finish

    def _gauge(self) -> Callable[[], Any]:
        self._take_peak()
        return self._take_peak

    def _counter(self) -> Callable[[], Any]:
        stack = contextlib.ExitStack()
        counter = stack.enter_context(Counter(self.place))

        def finish() -> Counts:
            stack.close()
            return counter.counts

        return finish


Job = Callable[[Clock], None]  # it must pickle, and take at least `clock.steps` steps
Outcome = list[Step] | str  # or why there are none


def _serve(job: Job, clock: Clock, pipe: Connection, cores: set[int]) -> None:
    os.sched_setaffinity(0, cores)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    os.dup2(2, 1)  # only tables go to the standard output
    try:
        with clock.limits:
            job(clock)
    except NotRunError as error:
        pipe.send(str(error))
    except ModuleNotFoundError as error:
        pipe.send(f"{error.name} is not installed")
    except Exception as error:  # a contender's failure is a result
        from leantrainer.base.oom import is_out_of_memory

        if is_out_of_memory(error):
            pipe.send(OUT_OF_MEMORY)
        else:
            traceback.print_exc()
            pipe.send(f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:80]}")


@functools.cache
def process_context(place: torch.device) -> Any:
    """On a CPU, contenders have one thread, and fork from a process that has done the imports."""
    if place.type == "cuda":
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.harness.preloaded"])
    threads = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS")
    with mock.patch.dict(os.environ, caching_malloc(BUILD) | dict.fromkeys(threads, "1")):
        multiprocessing.forkserver.ensure_running()
    return context


@contextlib.contextmanager
def _started(job: Job, place: torch.device, steps: int) -> Iterator[Connection]:
    ours, theirs = multiprocessing.Pipe()
    with ours, tempfile.TemporaryDirectory() as folder:
        arguments = job, Clock(theirs, place, steps, folder), theirs, os.sched_getaffinity(0)
        process = process_context(place).Process(target=_serve, args=arguments)
        with theirs:
            process.start()
        try:
            yield ours
        finally:
            process.kill()
            process.join()


def _ask(pipe: Connection, probe: Probe) -> Step | str:
    try:
        with contextlib.suppress(BrokenPipeError):  # it may have left its reason
            pipe.send(probe)
        return pipe.recv() if pipe.poll(_LONGEST_STEP) else "it hung"
    except (EOFError, ConnectionResetError):
        return "its process died"


def alternate(
    jobs: Mapping[str, Job], probes: Sequence[Probe], place: torch.device
) -> dict[str, Outcome]:
    """Each job takes a step for each probe. The order reverses at every step."""
    outcomes: dict[str, Any] = {name: [] for name in jobs}
    with contextlib.ExitStack() as stack:
        pipes: dict[str, Connection] = {}
        for index, probe in enumerate(probes):
            for name in list(jobs)[:: -1 if index % 2 else 1]:
                if name not in pipes:  # only now, so that its set-up overlaps nobody's step
                    pipes[name] = stack.enter_context(_started(jobs[name], place, len(probes)))
                if isinstance(outcomes[name], list):
                    step = _ask(pipes[name], probe)
                    outcomes[name] = step if isinstance(step, str) else [*outcomes[name], step]
    return outcomes
