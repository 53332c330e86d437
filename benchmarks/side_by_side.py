"""leantrainer beside its peers: a table, results.json and a plot. On a GPU where there is one."""

import argparse
import contextlib
import json
import sys
import time
from pathlib import Path

from contest.cases import all_cases, brief_cases
from contest.scores import Score, lost_rows, overview, plot, score, table
from contest.turns import OURS
from contest.workers import Workers
from leantrainer.estimation.targets import gpu_arch
from machine import describe_machine, first_device
from tables import publish, publish_losses

MINUTES_ON_A_CARD = 7.5


def main() -> int:
    place = first_device()
    cases = {case.name: case for case in all_cases(gpu_arch(place))}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"by default all: {', '.join(cases)}")
    parser.add_argument("--rounds", type=int, help="instead of each case's own number")
    parser.add_argument("--only", action="append", metavar="CONTENDER", help="may be repeated")
    parser.add_argument("--minutes", type=float, help="start no case later than this")
    parser.add_argument("--out", type=Path, default=Path("build/bench"))
    parser.add_argument("--brief", action="store_true", help="the smaller cases of the docs")
    options = parser.parse_args()
    if options.brief:
        cases = {case.name: case for case in brief_cases()}
    if unknown := [name for name in options.cases if name not in cases]:
        parser.error(f"no case is called {' or '.join(unknown)}")
    known = {name for case in cases.values() for name in case.contenders()}
    if unknown := [name for name in options.only or () if name not in known]:
        parser.error(f"no contender is called {' or '.join(unknown)}")
    minutes = options.minutes or (MINUTES_ON_A_CARD if place.type == "cuda" else float("inf"))
    deadline = time.monotonic() + 60 * minutes
    options.out.mkdir(parents=True, exist_ok=True)

    machine = describe_machine(place)
    print(machine, flush=True)
    scores: list[Score] = []
    with contextlib.closing(Workers(place)) as workers:
        for name in options.cases or cases:
            if time.monotonic() > deadline:
                print(f"\n{name}: not run, since {minutes} minutes have passed. Name it to run it.")
                continue
            case = cases[name]
            scores.append(
                score(case, workers.play(case, options.rounds or case.rounds, options.only))
            )
            print(f"\n{table(scores[-1])}", flush=True)
            results = {"machine": machine, "cases": scores}
            (options.out / "results.json").write_text(json.dumps(results, indent=1))
    if options.brief and not (options.cases or options.only):
        publish("heads", overview(scores[:-1]))
        publish("small-batches", overview(scores[-1:]))
        publish_losses("heads-lost", [row for case in scores for row in lost_rows(case)])
    try:
        plot(scores, machine, options.out / "results.png")
    except ModuleNotFoundError:
        print("\nThere is no plot, since matplotlib is not installed.")
    print(f"\nThe results are in {options.out}.")
    ours = (row for case in scores for name, row in case["contenders"].items() if OURS in name)
    return 0 if all(row.get("agrees") for row in ours) else 1


if __name__ == "__main__":
    sys.exit(main())
