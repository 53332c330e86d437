"""What `make bench` runs. On a CPU, each job's tables and pictures replace those in the docs."""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import tables
from contest.cases import all_cases
from leantrainer.estimation.targets import gpu_arch
from machine import describe_machine, first_device, is_busy

ROOT = Path(__file__).resolve().parents[1]
OUT = Path("build/bench")
FINISHED = "finished"

# A job's name -> scripts of this folder with their arguments. A script calls `tables.publish`, or
# just prints a Markdown table, which then goes to the place that has the job's name.
DEFAULT = {
    "whole-runs": "whole_runs.py",
    "largest-runs": "largest_runs.py",
    "heads": f"side_by_side.py --brief --out {OUT}/heads",
    "token-losses": "token_losses.py",
    "fixed-cost": "fixed_cost.py",
    "modelled-t4": f"modelled_t4.py --json {OUT}/modelled_t4.json",
    "first-step-wait": "../tests/toolkit/fetch.py && first_step_wait.py",
}
BY_NAME = {
    "padding": "padding_gain.py",
    "estimate": "estimate_error.py --small",
    "accuracy": "accuracy.py",
    "predict-scaling": "predict_scaling.py",
    "lazy-predictions": "lazy_predictions.py",
    "parity": "parity.py --control $DATA",
    "contest": "side_by_side.py",
    "card-limits": f"card_limits.py --json {OUT}/card_limits.json",
}
JOBS = DEFAULT | BY_NAME
DEFAULT_ON_A_GPU = ("card-limits", "contest")


def update_docs(results: Path, root: Path, machine: str) -> bool:
    """Returns whether every table had a place.

    Each table names its machine, since one job can be run again without the others.
    """
    new = {path.stem: path.read_text() for path in results.glob("*.md")}
    signed = {name: f"{text}\n\n<sub>{machine}</sub>" for name, text in new.items()}
    unplaced = set(new)
    for page in (root / "README.md", *root.glob("docs/*.md")):
        text = page.read_text()
        if names := new.keys() & tables.places(text):
            page.write_text(tables.filled(text, signed))
            print(f"Rewrote {', '.join(sorted(names))} in {page.relative_to(root)}.")
            unplaced -= names
    for name in sorted(unplaced):
        print(f"No page marks a place for the table {name}.")
    for picture in results.glob("*.svg"):
        shutil.copy(picture, root / "docs")
    return not unplaced


def run_job(name: str, command: str, results: Path) -> bool:
    shutil.rmtree(results, ignore_errors=True)
    results.mkdir(parents=True)
    environment = os.environ | {tables.FOLDER_VARIABLE: str(results), "PYTHONUNBUFFERED": "1"}
    printed = ""
    for script, *arguments in map(shlex.split, command.split("&&")):
        words = [sys.executable, str(ROOT / "benchmarks" / script)]
        words += map(os.path.expandvars, arguments)
        with subprocess.Popen(
            words, cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True
        ) as process:
            for line in process.stdout or ():
                print(line, end="", flush=True)
                printed += line
        if process.returncode:
            return False
    if not any(results.glob("*.md")) and (found := tables.tables_in(printed)):
        (results / f"{name}.md").write_text("\n\n".join(found))
    return True


def main() -> int:
    place = first_device()
    cases = [case.name for case in all_cases(gpu_arch(place))]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of {', '.join([*JOBS, *cases])}")
    names = parser.parse_args().names or (DEFAULT_ON_A_GPU if place.type == "cuda" else DEFAULT)
    if unknown := [name for name in names if name not in JOBS and name not in cases]:
        parser.error(f"no case is called {' or '.join(unknown)}; --help lists them")
    jobs = {name: JOBS[name] for name in names if name in JOBS}
    if named_cases := [name for name in names if name not in JOBS]:
        jobs["cases"] = f"side_by_side.py {' '.join(named_cases)}"

    machine, summary = describe_machine(place), []
    for name, command in jobs.items():
        print(f"\n== {name} ==", flush=True)
        caveat = ". Other programs were running, so times are unsteady." if is_busy() else ""
        start, results = time.monotonic(), ROOT / OUT / name
        outcome = FINISHED
        if not run_job(name, command, results):
            outcome = "failed, and its tables are unchanged"
        # The docs' prose describes the sizes that a CPU takes.
        elif place.type == "cpu" and not update_docs(results, ROOT, machine + caveat):
            outcome = "has a table for which no page marks a place"
        summary.append({"Job": name, "Seconds": round(time.monotonic() - start), "": outcome})
    print(f"\n{tables.markdown(summary)}\n\nThe results are in {OUT}.")
    return 0 if all(job[""] == FINISHED for job in summary) else 1


if __name__ == "__main__":
    sys.exit(main())
