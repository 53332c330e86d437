"""Batches for a task, with no padding and every label kept."""

import inspect
import math
from typing import Any

import torch
from torch import Tensor, nn

from leantrainer.estimation import media
from leantrainer.estimation.dataless import MOST_REAL_INTEGERS
from leantrainer.estimation.tasks import without_adapters

_WITH_AUDIO = ("speech-seq2seq", "ctc", "audio-classification")
_MEDIA = dict.fromkeys(_WITH_AUDIO, "audio") | {"image-text-to-text": "images"}
_WITHOUT_TEXT = ("image-classification", "audio-classification", "ctc")
_FRAMES_A_LETTER = 4  # of ordinary speech, for CTC's labels


def _zeros(*shape: int) -> Tensor:
    device = "cpu" if math.prod(shape) <= MOST_REAL_INTEGERS else "meta"
    return torch.zeros(shape, dtype=torch.int64, device=device)


class MadeUpBatches:
    """Makes a batch of any size, for one model and task. `row` describes one of `length`."""

    def __init__(self, model: nn.Module, task: str, length: int) -> None:
        self._model = model = without_adapters(model)
        self._config: Any = getattr(model, "config", None)
        self._takes = inspect.signature(model.forward).parameters
        self._task = task
        self._media: media.Media | None = None
        if task == "image-classification":
            self._media = media.image(self._config)
        elif task == "image-text-to-text":
            self._media = media.image_for_text(model)
        elif task in _WITH_AUDIO:
            self._media = media.audio(model, length)
        self._has_text = task not in _WITHOUT_TEXT
        self.missing_medium = None if self._media else _MEDIA.get(task)
        if self.missing_medium and not (self._has_text and "input_ids" in self._takes):
            raise ValueError(f"the shape of its {self.missing_medium} is not known")
        # A model checks its placeholders and its labels' lengths, so those must keep their values.
        self.most_rows = (
            MOST_REAL_INTEGERS // (length + self._media.tokens) if self._media else None
        )
        parts = [f"{length} tokens"] if self._has_text else []
        self.row = " and ".join(parts + ([self._media.description] if self._media else []))

    def __call__(self, rows: int, length: int) -> dict[str, Tensor]:
        given = media.audio(self._model, length) if self._task in _WITH_AUDIO else self._media
        batch = given.inputs(rows) if given else {}
        if self._task == "ctc":
            letters = max(length // _FRAMES_A_LETTER, 1)
            return batch | {"labels": _zeros(rows, letters) + self._ordinary_token()}
        if not self._has_text:
            return batch | {"labels": self._classes(rows)}
        ids = self._ids(rows, length)
        if self._media is None or "input_ids" in self._takes:
            batch |= self._text_inputs(ids)
        if self._task == "question-answering":
            return batch | {"start_positions": _zeros(rows), "end_positions": _zeros(rows)}
        if self._task == "sequence-classification":
            return batch | {"labels": self._classes(rows)}
        if self._task == "token-classification":
            return batch | {"labels": _zeros(rows, length)}
        if self._media and self._media.tokens:
            return batch | {"labels": ids.masked_fill(ids == self._config.image_token_id, -100)}
        return batch | {"labels": ids}

    def _ids(self, rows: int, length: int) -> Tensor:
        placeholders = self._media.tokens if self._media else 0
        ids = _zeros(rows, placeholders + length) + self._ordinary_token()
        if placeholders:
            ids[:, :placeholders] = self._config.image_token_id
        end = getattr(self._config, "eos_token_id", None)
        if isinstance(end, int) and end < getattr(self._config, "vocab_size", 0):
            ids[:, -1] = end  # BART and T5 classify from it
        return ids

    def _text_inputs(self, ids: Tensor) -> dict[str, Tensor]:
        inputs = {"input_ids": ids}
        if "attention_mask" in self._takes:
            inputs["attention_mask"] = torch.ones_like(ids)
        if self._media and self._media.tokens:
            for name in {"token_type_ids", "mm_token_type_ids"} & self._takes.keys():
                inputs[name] = (ids == self._config.image_token_id).long()
        return inputs

    def _classes(self, rows: int) -> Tensor:
        classes = getattr(self._config, "num_labels", 2)
        problem = getattr(self._config, "problem_type", None)
        if classes == 1 or problem not in (None, "single_label_classification"):
            return torch.empty(rows, classes, device="meta")
        return _zeros(rows)

    def _ordinary_token(self) -> int:
        kinds = ("pad", "eos", "bos", "image")
        special = [getattr(self._config, f"{kind}_token_id", None) for kind in kinds]
        return next(token for token in range(len(kinds) + 1) if token not in special)
