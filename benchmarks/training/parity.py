"""Fine-tunes DistilBERT with stock Trainer and with ours from one seed, and compares the runs."""

import argparse
import random
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

import leantrainer
from benchmarks.harness.tables import Row, publish
from benchmarks.training.labelled_text import EMOTION_COUNT, read_emotions, read_intents

MODEL = "distilbert/distilbert-base-uncased"
SEED = 0
BATCH_SIZE = 16
MAX_TOKENS = 16
EVALUATION_ROWS = 1000
FIGURES = {
    "loss": "Test loss",
    "accuracy": "Accuracy",
    "macro_roc_auc": "Macro ROC AUC",
    "top_1_precision": "Top label is among the true ones",
}

Examples = list[tuple[str, Any]]


@dataclass
class Task:
    train: Examples
    test: Examples
    problem_type: str
    initial_bias: torch.Tensor
    score: Callable[[Any], dict[str, float]]


@dataclass
class Run:
    losses: list[float]
    metrics: dict[str, float]


def accuracy(evaluation: Any) -> dict[str, float]:
    return {"accuracy": float((evaluation.predictions.argmax(-1) == evaluation.label_ids).mean())}


def ranking_scores(evaluation: Any) -> dict[str, float]:
    logits, present = evaluation.predictions, evaluation.label_ids > 0
    areas = [
        (scores[chosen][:, None] > scores[~chosen]).mean()
        for scores, chosen in zip(logits.T, present.T, strict=True)
        if chosen.any() and not chosen.all()
    ]
    best_is_present = present[np.arange(len(logits)), logits.argmax(-1)]
    return {
        "macro_roc_auc": float(np.mean(areas)),
        "top_1_precision": float(best_is_present.mean()),
    }


def banking77(folder: Path) -> Task:
    train, test = read_intents(folder / "train.csv"), read_intents(folder / "test.csv")
    intents = sorted({intent for _, intent in train + test})
    return Task(
        [(text, intents.index(intent)) for text, intent in train],
        [(text, intents.index(intent)) for text, intent in test],
        "single_label_classification",
        torch.zeros(len(intents)),
        accuracy,
    )


def goemotions(folder: Path) -> Task:
    train, test = (
        [
            (text, [float(emotion in ids) for emotion in range(EMOTION_COUNT)])
            for text, ids in read_emotions(folder / name)
        ]
        for name in ("train.tsv", "dev.tsv")
    )
    # From a zero bias, a short run would learn only that every emotion is rare.
    base_rates = torch.tensor([labels for _, labels in train]).mean(0)
    return Task(train, test, "multi_label_classification", base_rates.logit(1e-4), ranking_scores)


TASKS = {"banking77": banking77, "goemotions": goemotions}


def encoded_sample(tokenizer: Any, examples: Examples, count: int) -> list[dict[str, Any]]:
    return [
        {**tokenizer(text, truncation=True, max_length=MAX_TOKENS), "labels": labels}
        for text, labels in random.Random(SEED).sample(examples, min(count, len(examples)))
    ]


def fine_tune(trainer_class: type[Any], task: Task, steps: int, nudge: bool = False) -> Run:
    transformers.set_seed(SEED)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        MODEL, num_labels=len(task.initial_bias), problem_type=task.problem_type
    )
    model.classifier.bias.data.copy_(task.initial_bias)
    if nudge:  # shows what rounding alone does
        weight = model.classifier.weight.data
        weight.copy_(weight.nextafter(2 * weight))
    with tempfile.TemporaryDirectory() as output_dir:
        trainer = trainer_class(
            model=model,
            args=transformers.TrainingArguments(
                output_dir,
                seed=SEED,
                max_steps=steps,
                warmup_steps=steps // 10,
                learning_rate=1.5e-4,
                per_device_train_batch_size=BATCH_SIZE,
                per_device_eval_batch_size=64,
                use_cpu=not torch.cuda.is_available(),
                logging_steps=1,
                disable_tqdm=True,
                save_strategy="no",
                report_to="none",
            ),
            data_collator=transformers.DataCollatorWithPadding(tokenizer),
            train_dataset=encoded_sample(tokenizer, task.train, steps * BATCH_SIZE),
            eval_dataset=encoded_sample(tokenizer, task.test, EVALUATION_ROWS),
            compute_metrics=task.score,
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
        metrics = trainer.evaluate()
    if trainer_class is leantrainer.Trainer:
        print(trainer.lean_report())
    return Run(
        [entry["loss"] for entry in trainer.state.log_history if "loss" in entry],
        {
            name.removeprefix("eval_"): value
            for name, value in metrics.items()
            if name.startswith("eval_") and not name.endswith(("runtime", "per_second"))
        },
    )


def comparison(title: str, runs: dict[str, Run]) -> list[Row]:
    """A column for each run. The first is stock's."""
    stock, *others = runs
    gaps = {name: np.abs(np.subtract(runs[stock].losses, runs[name].losses)) for name in others}
    first = {"Data": title, "Figure": "Largest gap from stock's loss curve", stock: ""}
    return [
        first | {name: f"{gap.max():.4f}" for name, gap in gaps.items()},
        *(
            {"Figure": FIGURES[key]} | {name: f"{x.metrics[key]:.4f}" for name, x in runs.items()}
            for key in FIGURES
            if key in runs[stock].metrics
        ),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "data",
        type=Path,
        help="a folder with banking77/{train,test}.csv and goemotions/{train,dev}.tsv",
    )
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--steps", type=int, default=100)
    options = parser.parse_args()
    try:
        tasks = {name: TASKS[name](options.data / name) for name in options.tasks}
    except (OSError, ValueError) as error:
        parser.error(str(error))

    transformers.logging.set_verbosity_error()
    rows = []
    for name, task in tasks.items():
        runs = {
            "Stock": fine_tune(transformers.Trainer, task, options.steps),
            "leantrainer": fine_tune(leantrainer.Trainer, task, options.steps),
            "Control": fine_tune(transformers.Trainer, task, options.steps, nudge=True),
        }
        rows += comparison(name, runs)
    publish("parity", rows)


if __name__ == "__main__":
    main()
