"""Lets Seq2SeqTrainer's prediction step run again for its loss, without generating again."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from transformers import GenerationMixin, Trainer

from leantrainer.base.batches import row_count
from leantrainer.base.interception import intercepted
from leantrainer.compat.hugging_face import PREPARE_INPUTS
from leantrainer.compat.pytorch import COMPILED_MODEL
from leantrainer.generation.calls import why_options_run_once


class BatchGeneration:
    """Generates for one whole batch, and gives each micro-batch its `rows` of that."""

    def __init__(self, trainer: Trainer, batch: Mapping[str, Any]) -> None:
        self._trainer, self._batch = trainer, batch
        self._model = getattr(trainer.model, COMPILED_MODEL, trainer.model)
        self._tokens: Tensor | None = None
        self._begun_with: dict[str, Any] | None = None  # the options of a call that has not ended
        self._is_in_micro_batches = False
        self.rows = range(row_count(batch))

    def around(self) -> contextlib.AbstractContextManager[None]:
        generates = getattr(self._trainer.args, "predict_with_generate", False)
        if not (generates and hasattr(type(self._model), "generate")):
            return contextlib.nullcontext()
        return intercepted(type(self._model), "generate", self._generate)

    def leave_to_micro_batches(self) -> bool:
        """After a failure. Returns False if it was the generation's, and they could do no better.

        They can where a model has a `generate` of its own, as Whisper has, around transformers'.
        """
        if self._begun_with is None:
            return True
        model = getattr(self._model, "get_base_model", lambda: self._model)()
        has_own = type(model).generate is not GenerationMixin.generate
        self._is_in_micro_batches = has_own and not why_options_run_once(self._begun_with)
        return self._is_in_micro_batches

    def _generate(self, generate: Callable[..., Tensor], model: object, **options: Any) -> Tensor:
        if self._is_in_micro_batches:
            return generate(model, **options)
        if self._tokens is None:
            batch = getattr(self._trainer, PREPARE_INPUTS)(self._batch)
            self._begun_with = options | {name: batch[name] for name in options if name in batch}
            self._tokens = generate(model, **self._begun_with)
            self._begun_with = None
        all_rows = row_count(self._batch)
        if len(self.rows) == all_rows:
            return self._tokens
        return self._tokens.unflatten(0, (all_rows, -1))[self.rows].flatten(0, 1)
