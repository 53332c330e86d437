"""Cuts the inputs that `generate` passes to a model into prompts."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from leantrainer.base.trees import combined, flattened

_NOT_BY_ROWS = ("cache_position", "logits_to_keep", "head_mask")
# Images that come as one list of patches, and the table that gives each image's extent.
_PATCHES, _GRID = "pixel_values", "image_grid_thw"


class UncuttableError(Exception):
    """Its text is the name of an input that is not known to have an entry for each prompt."""


def _is_array(value: object) -> bool:
    return isinstance(value, Tensor) and value.dim() > 0


class Prompts:
    """`inputs` may also hold flags and objects, which all prompts share."""

    def __init__(self, model: PreTrainedModel, inputs: dict[str, Any]) -> None:
        self._model, self._inputs = model, inputs
        names = ("inputs", model.main_input_name, "input_ids", "inputs_embeds", "encoder_outputs")
        arrays = filter(_is_array, flattened([inputs.get(name) for name in names]))
        self._main: Tensor = next(arrays, torch.empty(1, 0))  # it starts from nothing
        self.count = len(self._main)

    def __str__(self) -> str:
        return " x ".join(map(str, self._main.shape))

    @property
    def length(self) -> int:
        """Sound and pictures have their channels before their length."""
        is_features = self._main.dim() > 2 and self._model.main_input_name != "input_ids"
        return self._main.shape[-1 if is_features or self._main.dim() < 2 else 1]

    def start_alike(self, start_token: object) -> bool:
        """A decoder's prompts get the start token only if none of them has it."""
        if not isinstance(start_token, int):
            return False
        given = (self._inputs.get(name) for name in ("decoder_input_ids", "input_ids"))
        ids = next((ids for ids in given if ids is not None and ids is not self._main), None)
        return ids is None or len((ids[:, 0] == start_token).unique()) == 1

    def take(self, prompts: Sequence[int]) -> dict[str, Any]:
        """The inputs of those prompts, of which some may be the same."""
        return {
            name: combined(functools.partial(self._take, name, prompts), value)
            for name, value in self._inputs.items()
            if self._has_rows(name, value)
        }

    @staticmethod
    def _has_rows(name: str, value: object) -> bool:
        if isinstance(value, list | tuple | dict) and not isinstance(value, ModelOutput):
            if value and name not in ("logits_processor", "stopping_criteria"):
                raise UncuttableError(name)
            return False
        return _is_array(value) or isinstance(value, ModelOutput)

    def _take(self, name: str, prompts: Sequence[int], value: object) -> object:
        if not (isinstance(value, Tensor) and value.dim()):
            return value
        axis = int(name == "position_ids" and value.dim() == 3)  # an image's positions have 3 rows
        counts = self._entries(name)
        if name.endswith(_NOT_BY_ROWS) or value.shape[axis] != sum(counts):
            raise UncuttableError(name)
        pieces = value.split(counts, axis)
        return torch.cat([pieces[prompt] for prompt in prompts], axis)

    def _entries(self, name: str) -> list[int]:
        """How many of that input's entries belong to each prompt."""
        if not name.startswith(("pixel_", "image_", "video_")):
            return [1] * self.count
        kind = "video" if "video" in name else "image"
        token = getattr(self._model.config, f"{kind}_token_id", None)
        ids = self._inputs.get("input_ids", self._main)
        if token is None or ids.is_floating_point():
            return [1] * self.count
        tokens = (ids == token).sum(1).cpu()
        if not tokens.all():  # then as many images as prompts would not be one for each
            raise UncuttableError(name)
        if (grid := self._inputs.get(_GRID)) is None or name not in (_PATCHES, _GRID):
            return [1] * self.count
        image_ends = grid.prod(1).cumsum(0).cpu()
        patches = tokens * image_ends[-1] // tokens.sum()
        prompt_ends = patches.cumsum(0)
        if not torch.isin(prompt_ends, image_ends).all():
            raise UncuttableError(name)
        images = torch.searchsorted(image_ends, prompt_ends).diff(prepend=torch.tensor([-1]))
        return (patches if name == _PATCHES else images).tolist()
