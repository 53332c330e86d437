"""The Hugging Face Trainer, in less memory."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from transformers import Seq2SeqTrainingArguments, TrainingArguments

    from leantrainer.callbacks import EvalAccumulatorCallback, FusedHeadCallback
    from leantrainer.config import LeanConfig
    from leantrainer.estimation.estimator import estimate
    from leantrainer.functional import linear_cross_entropy
    from leantrainer.launch.patching import patch
    from leantrainer.trainer import Seq2SeqTrainer, Trainer, make_lean

__all__ = [
    "EvalAccumulatorCallback",
    "FusedHeadCallback",
    "LeanConfig",
    "Seq2SeqTrainer",
    "Seq2SeqTrainingArguments",
    "Trainer",
    "TrainingArguments",
    "estimate",
    "linear_cross_entropy",
    "make_lean",
    "patch",
]

# Imported on first use: transformers' Trainer takes seconds, and the loss alone does not need it.
_HOMES = {
    "transformers": ("Seq2SeqTrainingArguments", "TrainingArguments"),
    "leantrainer.callbacks": ("EvalAccumulatorCallback", "FusedHeadCallback"),
    "leantrainer.config": ("LeanConfig",),
    "leantrainer.functional": ("linear_cross_entropy",),
    "leantrainer.estimation.estimator": ("estimate",),
    "leantrainer.launch.patching": ("patch",),
    "leantrainer.trainer": ("Seq2SeqTrainer", "Trainer", "make_lean"),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            globals()[name] = getattr(importlib.import_module(module), name)
            return globals()[name]
    raise AttributeError(f"module 'leantrainer' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
