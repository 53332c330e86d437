"""The largest batch, length and model with which a full fine-tune finishes under one memory cap."""

from collections.abc import Callable
from dataclasses import replace

from benchmarks.harness.machine import first_device
from benchmarks.harness.passes import OURS, STOCK
from benchmarks.harness.tables import publish
from benchmarks.harness.turns import OUT_OF_MEMORY, Outcome, alternate
from benchmarks.training import architectures as models
from benchmarks.training.runs import Run
from benchmarks.training.trainers import Training
from benchmarks.training.whole_runs import DIVISORS, RUNS, peers

ONE_ROW = replace(RUNS["full"], batch=1)
MODELS = (models.QWEN_7B, models.QWEN_3B, models.QWEN_15B, models.LLAMA_1B, models.QWEN_05B)
LENGTHS = (32768, 16384, 8192, 4096, 2048, 1024)  # from the longest that Qwen2.5-0.5B takes
# A column's title -> its rungs, from the top.
LADDERS = {
    "Rows in a batch": {f"{rows}": replace(ONE_ROW, batch=rows) for rows in (16, 8, 4, 2, 1)},
    "Tokens in a row": {f"{length:,}": replace(ONE_ROW, lengths=(length,)) for length in LENGTHS},
    "Model": {model.name: replace(ONE_ROW, architecture=model) for model in MODELS},
}


def highest_rung(ladder: dict[str, Run], attempt: Callable[[Run], Outcome]) -> str:
    """From the top, since a run that fails is over sooner than one that finishes."""
    for index, (name, run) in enumerate(ladder.items()):
        outcome = attempt(run)
        if not isinstance(outcome, str):
            return name if index else f"{name}, the most tried"
        if outcome != OUT_OF_MEMORY:
            return f"{outcome}, at {name}"
    return "none"


def main() -> None:
    place = first_device()
    divisor = DIVISORS[place.type]
    contenders = {STOCK: Training(ONE_ROW)}
    for name in (STOCK, *peers(ONE_ROW.scaled(divisor), place)):
        contenders[f"{name} with checkpointing"] = Training(ONE_ROW, name, checkpoints=True)
    contenders[OURS] = Training(ONE_ROW, is_lean=True)

    def cells(job: Training) -> dict[str, str]:
        def attempt(run: Run) -> Outcome:
            """The second step has the optimizer's state beside it."""
            return alternate({"": replace(job, run=run.scaled(divisor))}, ["time"] * 2, place)[""]

        return {title: highest_rung(ladder, attempt) for title, ladder in LADDERS.items()}

    publish("largest-runs", [{"": name} | cells(job) for name, job in contenders.items()])


if __name__ == "__main__":
    main()
