"""A case's three passes: choosing set-ups, measuring memory and counts, and timing."""

import functools
import hashlib
import pickle
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import psutil
import torch

from benchmarks.harness.counting import Counts
from benchmarks.harness.machine import BUILD, describe_machine
from benchmarks.harness.turns import OUT_OF_MEMORY, Job, Outcome, Probe, Result, alternate

STOCK, TUNED, CONTROL, OURS = "Stock", "Stock, tuned", "Control", "leantrainer"
EDITED, FLOOR = "Stock, script edited", "Bare products"  # which do less than the script asks
_FEWEST_TO_CHOOSE = 4  # steps
_PROCESS_BYTES = 2**31  # of the host's memory, and at most half as much of a GPU's

T = TypeVar("T")


@dataclass(frozen=True)
class Case:
    title: str
    contenders: Mapping[str, Mapping[str, Job]]  # a name -> its set-ups, by their descriptions
    steps: int = 16  # that are timed
    cycle: int = 1  # the steps after which the batches repeat
    warm_up: int = 2
    tolerance: float = 1e-3
    cap: int = 0  # that the jobs set, if they do
    uncounted: tuple[str, ...] = ()  # contenders whose work PyTorch's dispatcher cannot see


@dataclass
class Entry:
    setup: str
    failure: str = ""
    seconds: float = 0.0  # of the mean step
    warm_up_seconds: float = 0.0
    peak_bytes: int = 0
    counts: Counts | None = None  # of the mean step
    result: Result = field(default_factory=Result)
    difference: float | None = None  # from the first contender that finished


@dataclass
class Measurement:
    title: str
    entries: dict[str, Entry]
    twin: str  # the contender that the control repeats
    did_alternate: bool
    is_sound: bool  # leantrainer finished, with the reference's figures


def _file_of(key: object, place: torch.device) -> Path:
    name = hashlib.sha256(repr((key, describe_machine(place))).encode()).hexdigest()
    return BUILD / "remembered" / name


def remembered(key: object, place: torch.device, compute: Callable[[], T], renew: bool) -> T:
    """From an earlier command with the same libraries on the same kind of machine, if any."""
    path = _file_of(key, place)
    if renew or not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(pickle.dumps(compute()))
    return pickle.loads(path.read_bytes())


def _fit_together(count: int, size: int, place: torch.device) -> bool:
    return place.type == "cpu" or (
        count * (size + _PROCESS_BYTES // 2) < torch.cuda.get_device_properties(place).total_memory
        and count * _PROCESS_BYTES < psutil.virtual_memory().available
    )


def _timed(
    jobs: Mapping[str, Job], steps: int, place: torch.device, together: bool
) -> dict[str, Outcome]:
    probes: list[Probe] = ["time"] * steps
    groups = [jobs] if together else [{name: job} for name, job in jobs.items()]
    return {name: x for group in groups for name, x in alternate(group, probes, place).items()}


def _fastest(case: Case, setups: Mapping[str, Job], place: torch.device) -> str:
    """Of those that fit. If none does, the first."""
    together = _fit_together(len(setups), case.cap or 2**34, place)
    outcomes = _timed(setups, case.warm_up + max(case.cycle, _FEWEST_TO_CHOOSE), place, together)
    seconds = {
        name: np.inf if isinstance(steps, str) else sum(x.measured for x in steps[case.warm_up :])
        for name, steps in outcomes.items()
    }
    return min(seconds, key=seconds.__getitem__)


def _inspected(case: Case, name: str, setup: str, place: torch.device) -> Entry:
    """Counting changes what PyTorch allocates, so memory has steps of its own."""
    job = {name: case.contenders[name][setup]}
    memory: list[Probe] = ["memory"] * (case.warm_up + case.cycle)
    counts: list[Probe] = ["counts"] * (0 if name in case.uncounted else case.cycle)
    steps = alternate(job, memory + counts, place)[name]
    if counts and isinstance(steps, str):  # the counting itself may be what it could not bear
        steps = alternate(job, memory, place)[name]
    if isinstance(steps, str):
        return Entry(setup, failure=steps)
    measured = [step.measured for step in steps[case.warm_up :]]
    entry = Entry(setup, peak_bytes=max(measured[: case.cycle]))
    if counted := measured[case.cycle :]:
        flops, saved, waits = zip(*counted, strict=True)
        entry.counts = Counts(sum(flops) // case.cycle, max(saved), round(statistics.mean(waits)))
    return entry


def difference(found: Sequence[Any], expected: Sequence[Any]) -> float | None:
    """The largest relative error among the figures that both have."""
    errors = [
        np.linalg.norm(np.subtract(one, other)) / np.linalg.norm(other)
        for one, other in zip(found, expected, strict=False)
    ]
    return float(np.nan_to_num(np.max(errors), nan=1.0, posinf=1.0)) if errors else None


def measure(case: Case, place: torch.device, renew: bool = False) -> Measurement:
    """The peers' set-ups, memory and counts do not depend on our code, so they are remembered."""
    entries: dict[str, Entry] = {}
    jobs: dict[str, Job] = {}
    for name, setups in case.contenders.items():
        setup = next(iter(setups))
        if len(setups) > 1:
            choose = functools.partial(_fastest, case, setups, place)
            setup = remembered(setups, place, choose, renew)
        if setups[setup] in jobs.values():
            continue  # tuning changed nothing
        inspect = functools.partial(_inspected, case, name, setup, place)
        entries[name] = remembered(setups[setup], place, inspect, renew or name.startswith(OURS))
        if entries[name].failure not in ("", OUT_OF_MEMORY):
            _file_of(setups[setup], place).unlink()  # its cause may have gone by the next command
        if not entries[name].failure:
            jobs[name] = setups[setup]
    twin = TUNED if TUNED in jobs else next(iter(jobs), "")
    if twin:
        jobs[CONTROL], entries[CONTROL] = jobs[twin], Entry(entries[twin].setup)

    largest = case.cap or max(entry.peak_bytes for entry in entries.values()) * 3 // 2
    together = _fit_together(len(jobs), largest, place)
    reference = None
    for name, steps in _timed(jobs, case.warm_up + case.steps, place, together).items():
        entry = entries[name]
        if isinstance(steps, str):
            entry.failure = steps
            continue
        entry.warm_up_seconds = sum(step.measured for step in steps[: case.warm_up])
        entry.seconds = statistics.mean(step.measured for step in steps[case.warm_up :])
        entry.result = steps[-1].result
        entry.difference = reference and difference(entry.result.figures, reference.figures)
        reference = reference or entry.result
    ours = [entry for name, entry in entries.items() if name.startswith(OURS)]
    is_sound = all(x.seconds and (x.difference or 0) <= case.tolerance for x in ours)
    return Measurement(case.title, entries, twin, together, is_sound)
