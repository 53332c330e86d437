"""Whole runs at their real sizes on the virtual GPU, with each operation put on a T4's roofline.

.venv-gpu/bin/python tests/cuda_sim/run.py --gpus 1 --no-values -m benchmarks modelled-runs
"""

import argparse
import contextlib
import functools
import gc
import os
import statistics
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from benchmarks.harness.machine import first_device
from benchmarks.harness.memory import limited
from benchmarks.harness.passes import OURS, STOCK, remembered
from benchmarks.harness.tables import Row, duration, mib, publish, show_details
from benchmarks.harness.turns import OUT_OF_MEMORY, Clock, Result
from benchmarks.modelled.roofline import T4, Recorder
from benchmarks.training.runs import WARM_UP_STEPS, Run
from benchmarks.training.trainers import FUSED_LOSS, Training
from benchmarks.training.whole_runs import RUNS, setups

# Packing compares values first. Only while no memory has been reused are the missing ones alike.
NAMES = ("lora-chat", "long-post", "full")


class Modelled(NamedTuple):
    seconds: float
    flops: float
    launches: float
    peak_bytes: float


class ModelledClock(Clock):
    """Takes no turns, since nothing is timed. It records each step after the warm-up."""

    def __init__(self, steps: int, folder: str) -> None:
        self.place, self.steps, self.folder = first_device(), steps, folder
        self.limits, self._step = contextlib.ExitStack(), contextlib.ExitStack()
        self.recorded: list[Modelled] = []
        self.plan, self._taken = "", 0

    def start(self, cap: int = 0, held: int = 0) -> None:
        self._take_peak = self.limits.enter_context(limited(self.place, cap, held))
        self.limits.push(self._step)

    def tick(self, result: Callable[[], Result] = Result) -> None:
        self._step.close()
        self.plan, self._taken = result().plan, self._taken + 1
        if WARM_UP_STEPS <= self._taken < self.steps:
            self._step.enter_context(self._recording())

    @contextlib.contextmanager
    def _recording(self) -> Iterator[None]:
        from benchmarks.modelled.work_counts import traced_launches
        from cuda_sim import stand_in

        self._take_peak()
        with stand_in.traced() as trace, Recorder(self.place) as recorder:
            yield
        launches = recorder.launches + traced_launches(trace)
        seconds = T4.seconds(launches, recorder.waits + len(trace.syncs))
        flops = sum(launch.flops for launch in launches)
        self.recorded.append(Modelled(seconds, flops, len(launches), self._take_peak()))


def mean_step(job: Training) -> tuple[Modelled, str] | None:
    """With what leantrainer did, or None if the job does not fit."""
    print(f"Modelling {job.run.title}: {OURS if job.is_lean else job.library}, {job.describe()}")
    gc.collect()
    with tempfile.TemporaryDirectory() as folder:
        clock = ModelledClock(WARM_UP_STEPS + job.run.cycle, folder)
        try:
            with clock.limits:
                job(clock)
        except torch.OutOfMemoryError:
            return None
    *columns, peaks = zip(*clock.recorded, strict=True)
    return Modelled._make([*map(statistics.mean, columns), max(peaks)]), clock.plan


def best_of(run: Run, library: str) -> tuple[Modelled, str] | None:
    """Halves the batch until it fits, and on while that is faster."""
    found: list[tuple[Modelled, str]] = []
    for checkpoints in (False, True):
        before = float("inf")
        for name, job in setups(run, library).items():
            if job.checkpoints == checkpoints and (outcome := mean_step(job)):
                if outcome[0].seconds >= before:
                    break
                before = outcome[0].seconds
                found.append((outcome[0], name))
    return min(found, default=None)


def rows_of(run: Run, renew: bool) -> Iterator[Row]:
    place, outcomes, title = first_device(), {}, run.title
    ours = mean_step(Training(run, is_lean=True))
    if ours and "as stock" in ours[1]:
        raise RuntimeError(f"a check failed for lack of values, so model {title} alone")
    for library in (STOCK, FUSED_LOSS) if run.task == "language" else (STOCK,):
        choose = functools.partial(best_of, run, library)
        outcomes[library] = remembered((T4, run, library), place, choose, renew)
    outcomes[OURS] = ours
    for name, outcome in outcomes.items():
        row, title = {"Case": title, "Contender": name}, ""
        if not outcome:
            yield row | {"Set-up": OUT_OF_MEMORY}
            continue
        step, setup = outcome
        ratio = f"{step.seconds / ours[0].seconds:.2f}" if ours and name != OURS else ""
        row |= {"Set-up": setup or "as written", "Modelled step": duration(step.seconds)}
        row |= {"Our speed over theirs": ratio, "Peak": mib(step.peak_bytes)}
        yield row | {"TFLOPs": f"{step.flops / 1e12:.1f}", "Launches": f"{step.launches:,.0f}"}


def brief_row(details: list[Row]) -> Row:
    """Of one run's rows, of which ours is the last."""
    *peers, ours = details
    row = {"Run": details[0]["Case"], "Modelled step": ours.get("Modelled step", OUT_OF_MEMORY)}
    for peer in peers:
        title = "Over tuned stock" if peer["Contender"] == STOCK else "Over that with a fused loss"
        row[title] = peer.get("Our speed over theirs", OUT_OF_MEMORY)
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"whole runs, by default {' '.join(NAMES)}")
    parser.add_argument("--renew", action="store_true", help="model the peers again")
    options = parser.parse_args()
    if unknown := set(options.names) - RUNS.keys():
        parser.error(f"no run is called {' or '.join(unknown)}")
    if os.environ.get("VIRTUAL_GPU_VALUES") != "0":
        parser.error("it needs the virtual GPU, with --no-values")
    warnings.simplefilter("ignore", FutureWarning)
    runs = [RUNS[name].scaled(1) for name in options.names or NAMES]
    with contextlib.redirect_stdout(sys.stderr):
        details = [list(rows_of(run, options.renew)) for run in runs]
    show_details([row for rows in details for row in rows])
    publish("modelled-runs", list(map(brief_row, details)))


if __name__ == "__main__":
    main()
