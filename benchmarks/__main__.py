"""Measures tables of the docs, or single cases of them, and prints them as Markdown."""

import argparse
import os
import queue
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks.evaluation import predictions
from benchmarks.harness import tables
from benchmarks.harness.machine import ROOT, first_device
from benchmarks.harness.passes import Case, Measurement, measure, remembered
from benchmarks.harness.report import brief_rows, detail_rows
from benchmarks.harness.turns import process_context
from benchmarks.loss import head_cases, token_losses
from benchmarks.training import whole_runs

# Tables with a layout of their own. Each module also runs alone.
SCRIPTS = {
    "largest-runs": "training.largest_runs",
    "half-the-weights": "training.half_the_weights",
    "layer-kernels": "training.layer_kernels",
    "parity": "training.parity",
    "unedited": "training.unedited",
    "accuracy": "loss.accuracy",
    "first-step-wait": "loss.first_step_wait",
    "gpu-limits": "loss.gpu_limits",
    "modelled-t4": "modelled.loss",
    "modelled-runs": "modelled.runs",
    "modelled-capacity": "modelled.capacity",
    "modelled-paging": "modelled.paging",
}
DEFAULT = {"cpu": ["whole-runs", "fixed-cost"], "cuda": ["gpu-limits", "whole-runs", "heads"]}


def timed_tables(place: torch.device, divisor: int, data: Path) -> dict[str, dict[str, Case]]:
    return {
        "whole-runs": whole_runs.cases(place, divisor, data),
        "fixed-cost": whole_runs.fixed_cost_cases(place),
        "heads": head_cases.cases(place),
        "more-heads": head_cases.more_cases(place),
        "token-losses": token_losses.cases(),
        "predictions": predictions.cases(),
        "lazy-predictions": predictions.lazy_cases(),
    }


def on_two_cores(work: Callable[[str], Measurement], names: list[str], place: torch.device) -> None:
    """A case has a core to itself, or the whole GPU."""
    free: queue.SimpleQueue[set[int]] = queue.SimpleQueue()
    cores = os.sched_getaffinity(0)
    for share in [{core} for core in sorted(cores)[:2]] if place.type == "cpu" else [cores]:
        free.put(share)

    def pinned(name: str) -> None:
        share, start = free.get(), time.monotonic()
        os.sched_setaffinity(0, share)  # of this thread, whose contenders take it over
        try:
            work(name)
        finally:
            free.put(share)
        print(f"Measured {name} in {time.monotonic() - start:.0f} s.", file=sys.stderr)

    process_context(place)
    with ThreadPoolExecutor(free.qsize()) as pool:
        list(pool.map(pinned, names))


def parser_of_options() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", help="tables or cases, which --list shows")
    add("--list", action="store_true")
    add("--data", type=Path, default=ROOT / "data", help="holds banking77/ and goemotions/")
    add("--steps", type=int, help="that are timed, instead of each case's own number")
    add("--divisor", type=int, choices=(1, 2, 4, 8), help="scales the whole runs down")
    add("--renew", action="store_true", help="choose and count the peers' set-ups again")
    add("--keep", action="store_true", help="fill each table up with its cases' last results")
    add("--write", action="store_true", help="put each complete table into the docs")
    return parser


def main() -> int:
    parser, place = parser_of_options(), first_device()
    options = parser.parse_args()
    divisor = options.divisor or whole_runs.DIVISORS[place.type]
    timed = timed_tables(place, divisor, options.data)
    cases = {name: case for table in timed.values() for name, case in table.items()}
    if options.list:
        print(*(f"{name}: {' '.join(table)}" for name, table in timed.items()), *SCRIPTS, sep="\n")
        return 0
    names = [x for name in options.names or DEFAULT[place.type] for x in timed.get(name, [name])]
    if unknown := [name for name in names if name not in cases and name not in SCRIPTS]:
        parser.error(f"nothing is called {' or '.join(unknown)}; --list shows the names")
    chosen = [name for name in names if name in cases]
    if options.write and chosen and (place.type != "cpu" or options.steps or options.divisor):
        parser.error("the docs describe a CPU's own sizes and steps, so --write takes no others")

    def result_of(name: str, renew: bool = True) -> Measurement:
        case = replace(cases[name], steps=options.steps or cases[name].steps)
        return remembered(case, place, lambda: measure(case, place, options.renew), renew)

    failed = []
    os.environ[tables.WRITES_DOCS] = "1" * options.write
    for name in filter(SCRIPTS.__contains__, names):
        command = [sys.executable, "-m", f"benchmarks.{SCRIPTS[name]}"]
        command += [str(options.data)] if name == "parity" else []
        command += ["--renew"] if name == "modelled-runs" and options.renew else []
        if subprocess.call(command):
            failed.append(name)
    on_two_cores(result_of, chosen, place)
    for title, table in timed.items():
        if not table.keys() & names:
            continue
        results = {x: result_of(x, renew=False) for x in table if x in names or options.keep}
        wrong = [name for name, result in results.items() if not result.is_sound]
        is_publishable = len(results) == len(table) and not wrong
        os.environ[tables.WRITES_DOCS] = "1" * (options.write and is_publishable)
        tables.show_details([row for case in results.values() for row in detail_rows(case)])
        tables.publish(title, brief_rows(results.values()))
        if title == "whole-runs":
            whole_runs.publish_summary(results, place, divisor)
        failed += wrong
    if failed:
        print(f"These failed, or leantrainer's figures differ from stock's: {', '.join(failed)}.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
