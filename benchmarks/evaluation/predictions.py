"""Predictions that are many, that outgrow memory, and that fit neither RAM nor the disk."""

import math
import resource
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import psutil
import torch
import torch.nn.functional as F

from benchmarks.harness.passes import EDITED, OURS, STOCK, TUNED, Case
from benchmarks.harness.turns import Clock, NotRunError, Result
from benchmarks.loss.heads import digest
from benchmarks.training.architectures import BERT, Architecture, scaled_cap
from benchmarks.training.ticking import quiet_arguments

MIB = 2**20


def accuracy_of(guesses: Any, result: Any) -> dict[str, float]:
    return {"accuracy": float((guesses == result.label_ids[:, 1:]).mean())}


def accuracy_and_perplexity(result: Any) -> dict[str, float]:
    logits = torch.tensor(result.predictions)[:, :-1].flatten(0, 1)
    loss = F.cross_entropy(logits, torch.tensor(result.label_ids)[:, 1:].flatten())
    return METRICS["lazy"](result) | {"perplexity": loss.exp().item()}


def reduce_by_hand(logits: torch.Tensor, labels: torch.Tensor) -> Any:
    scored = zip(logits[:, :-1], labels[:, 1:], strict=True)
    losses = [F.cross_entropy(row, wanted, reduction="none") for row, wanted in scored]
    return logits[:, :-1].argmax(-1), torch.stack(losses)


def score_reduced(result: Any) -> dict[str, float]:
    guesses, losses = result.predictions
    return accuracy_of(guesses, result) | {"perplexity": math.exp(losses.mean(dtype=float))}


# By the setting of `predictions`, where "" is stock.
METRICS: dict[str, Any] = {
    "": score_reduced,
    "argmax": lambda result: accuracy_of(result.predictions[:, :-1], result),
    "lazy": lambda result: accuracy_of(result.predictions[:, :-1].argmax(-1), result),
    "logits": accuracy_and_perplexity,
}


@dataclass(frozen=True)
class Prediction:
    """A job whose step is one `predict()` of all its rows."""

    architecture: Architecture
    rows: int
    batch: int
    length: int
    lean: str = ""  # the setting of `predictions`, or "" for stock
    is_scored: bool = False
    lists: bool = False  # moves each batch's predictions to the host, and joins none
    drops_attentions: bool = False
    cap: int = 0
    largest_file: int = resource.RLIM_INFINITY

    def _trainer(self, clock: Clock) -> Any:
        import transformers

        import leantrainer

        config, options = self.architecture.config(self.length), {}
        config.output_attentions = self.architecture.is_eager
        kind = "SequenceClassification" if self.architecture.is_eager else "CausalLM"
        torch.manual_seed(0)
        model = getattr(transformers, f"AutoModelFor{kind}").from_config(config)
        args = transformers.TrainingArguments(
            **quiet_arguments(clock),
            per_device_eval_batch_size=self.batch,
            eval_accumulation_steps=1 if self.lists else None,
            eval_do_concat_batches=not self.lists,
        )
        if self.is_scored:
            options["compute_metrics"] = METRICS[self.lean]
            options["preprocess_logits_for_metrics"] = None if self.lean else reduce_by_hand
        if not self.lean:
            return transformers.Trainer(model, args, **options)
        lean = leantrainer.LeanConfig(predictions=self.lean)  # type: ignore[arg-type]
        return leantrainer.Trainer(model, args, lean=lean, **options)

    def _result(self, output: Any) -> Result:
        if self.is_scored:
            names = ("test_accuracy", "test_perplexity")
            return Result([output.metrics[name] for name in names if name in output.metrics])
        batches = output.predictions if self.lists else [output.predictions]
        logits = (batch[0] if isinstance(batch, tuple) else batch for batch in batches)
        return Result([np.concatenate([digest(torch.from_numpy(part)) for part in logits])])

    def __call__(self, clock: Clock) -> None:
        model = self.architecture
        attentions = 4 * self.rows * model.layers * model.heads * self.length**2
        # Beside a GPU the host has no cap, and the kernel might kill some other process.
        if self.lists and attentions > psutil.virtual_memory().available:
            raise NotRunError("too large for the host")
        trainer, ignored = self._trainer(clock), ["attentions"] * self.drops_attentions or None
        # An untrained model often repeats its input, so doubled tokens give it some accuracy.
        tokens = torch.randint(1, model.vocabulary, (self.rows, self.length // 2))
        rows = [
            {"input_ids": row, "labels": 1 if model.is_eager else row}
            for row in tokens.repeat_interleave(2, 1)
        ]
        trainer.predict(rows[:1], ignored)  # late imports take memory, but not of the cap
        resource.setrlimit(resource.RLIMIT_FSIZE, (self.largest_file, resource.RLIM_INFINITY))
        clock.start(self.cap, held=sum(weight.nbytes for weight in trainer.model.parameters()))
        outputs = []
        while True:
            outputs.append(trainer.predict(rows, ignored))
            clock.tick(lambda: self._result(outputs.pop()))


def _contenders(job: Prediction, our_cap: int) -> dict[str, dict[str, Prediction]]:
    return {
        STOCK: {"as written": job},
        TUNED: {"predictions in a list": replace(job, lists=True)},
        OURS: {"as written": replace(job, lean="logits", cap=our_cap)},
    }


def attentions_case(divisor: int) -> Case:
    model, cap = replace(BERT, is_eager=True).scaled(divisor), scaled_cap(divisor)
    job = Prediction(model, 192, 4, 512 // divisor, cap=cap)
    stock, tuned, ours = _contenders(job, cap).items()
    edited = EDITED, {"drops the attentions": replace(job, drops_attentions=True)}
    contenders = dict([stock, tuned, edited, ours])
    return Case("Predicting with attention maps", contenders, 6, warm_up=1, cap=cap)


def cases() -> dict[str, Case]:
    model = Architecture("One layer", "llama", 1, 16, 64, 8192, 1, 1)
    small, large = Prediction(model, 384, 8, 16), Prediction(model, 256, 8, 64)
    return {
        "small-batches": Case("48 batches of 4 MiB", _contenders(small, 0), warm_up=1),
        "beyond-memory": Case("512 MiB of logits", _contenders(large, 128 * MIB), 6, warm_up=1),
    }


def lazy_cases() -> dict[str, Case]:
    model = Architecture("One layer", "llama", 1, 64, 256, 50257, 4, 4)
    job = Prediction(model, 32, 4, 128, is_scored=True)
    limited = replace(job, cap=256 * MIB, largest_file=256 * MIB)
    contenders = {
        STOCK: {"each batch reduced by hand, no limit": job},
        f'{OURS}, `"argmax"`': {"accuracy only": replace(limited, lean="argmax")},
        f'{OURS}, `"lazy"`': {"accuracy only": replace(limited, lean="lazy")},
        OURS: {"default settings": replace(limited, lean="logits")},
    }
    return {"lazy": Case("785 MiB of logits", contenders, 4, warm_up=1, tolerance=1e-5)}
