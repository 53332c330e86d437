"""LoRA on pretrained SmolLM2-135M under a cap of half its weights, beside runs without a cap."""

import argparse
import contextlib
import ctypes
import gc
import statistics
import sys
import tempfile
import time
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import peft
import torch
import transformers

import leantrainer
from benchmarks.harness.machine import first_device
from benchmarks.harness.tables import duration, mib, publish
from leantrainer.base.oom import memory_held

MODEL = "HuggingFaceTB/SmolLM2-135M"
TOLERANCE = 1e-3
_M_MMAP_THRESHOLD = -3  # below it malloc keeps freed tensors, which a cap would count


class Outcome(NamedTuple):
    update: torch.Tensor
    seconds: list[float]  # of the processor, for each step after the first
    weights: int


def _trained(model: torch.nn.Module) -> torch.Tensor:
    return torch.cat([w.detach().cpu().flatten() for w in model.parameters() if w.requires_grad])


def run(rows: torch.Tensor, steps: int, cls: Any, cap: int = 0) -> Outcome:
    gc.collect()
    lean = leantrainer.LeanConfig(memory_limit=memory_held(first_device()) + cap) if cap else None
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    weights = sum(weight.nbytes for weight in model.parameters())
    transformers.set_seed(0)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
    before, ends = _trained(model), []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(time.process_time())

    settings = {"optim": "sgd", "learning_rate": 0.1, "save_strategy": "no", "report_to": []}
    settings |= {"per_device_train_batch_size": len(rows), "max_steps": steps}
    with tempfile.TemporaryDirectory() as folder:
        args = transformers.TrainingArguments(folder, disable_tqdm=True, **settings)
        data = [{"input_ids": row, "labels": row} for row in rows]
        cls(
            model, args, train_dataset=data, callbacks=[Clock], **{"lean": lean} if cap else {}
        ).train()
    return Outcome(_trained(model) - before, list(map(float.__sub__, ends[1:], ends)), weights)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--length", type=int, default=128, help="of each of the two rows")
    options = parser.parse_args()
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**16)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokens = tokenizer(topics["assignment"], return_tensors="pt").input_ids[0]
    rows = tokens[: 2 * options.length].view(2, -1)
    with contextlib.redirect_stdout(sys.stderr):
        stock = run(rows, options.steps, transformers.Trainer)
        cap = stock.weights // 2
        runs = {
            "Stock, no cap": stock,
            "leantrainer, no cap": run(rows, options.steps, leantrainer.Trainer),
            f"leantrainer, {mib(cap)}": run(rows, options.steps, leantrainer.Trainer, cap),
            "Stock again, as a control": run(rows, options.steps, transformers.Trainer),
        }
    errors = {
        name: (x.update - stock.update).norm() / stock.update.norm() for name, x in runs.items()
    }
    table = [{"Run": name, "Error of the update": f"{error:.0e}"} for name, error in errors.items()]
    for row, outcome in zip(table, runs.values(), strict=True):
        if first_device().type == "cpu":
            row["Median step"] = duration(statistics.median(outcome.seconds))
    publish("half-the-weights", table)
    return int(max(errors.values()) > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
