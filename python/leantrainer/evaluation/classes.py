"""Reduces a batch's logits to their best classes, for predictions="argmax" and "topk"."""

import re
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from leantrainer.base.nested import leaves, map_leaves
from leantrainer.config import LeanConfig
from leantrainer.head.heads import find_heads
from leantrainer.head.lazy import LazyLogits

_CONVOLUTIONS = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)
# Outputs that can have the logits' shape by chance, as the 4 numbers of a box can.
_NOT_SCORES = re.compile("box|hidden|embed|attention|pool")


def _scores_among(items: Iterable[Any]) -> list[Tensor]:
    return [
        item
        for item in items
        if isinstance(item, Tensor) and item.is_floating_point() and item.dim() > 1
    ]


class BestClasses:
    """Knows how wide one model's heads are, and so which axis of an output holds the classes."""

    def __init__(self, model: nn.Module, config: LeanConfig) -> None:
        self._config = config
        self._linear_widths = {head.module.out_features for head in find_heads(model)}
        convolutions = [layer for layer in model.modules() if isinstance(layer, _CONVOLUTIONS)]
        self._channels = {layer.out_channels for layer in convolutions[-1:]}
        if convolutions and (labels := getattr(getattr(model, "config", None), "num_labels", 0)):
            self._channels.add(labels)
        self._is_detector = any("ObjectDetection" in type(m).__name__ for m in model.modules())

    def _class_axis(self, logits: Tensor, labels: Any) -> int:
        """A linear head puts the classes last, and a convolution puts them on axis 1."""
        shape = logits.shape
        if isinstance(logits, LazyLogits) and logits.is_pending:
            return 1 if logits.form.classes_first else -1
        if isinstance(labels, Tensor) and labels.dim() == len(shape) - 1:
            fits_first, fits_last = labels.shape[1:] == shape[2:], labels.shape == shape[:-1]
            if fits_first != fits_last:
                return 1 if fits_first and shape[-1] not in self._linear_widths else -1
        is_last = len(shape) < 4 and shape[-1] in self._linear_widths
        return 1 if shape[1] in self._channels and not is_last else -1

    def _best_of(self, logits: Tensor, labels: Any) -> Any:
        axis, mode = self._class_axis(logits, labels), self._config.predictions
        if logits.shape[axis] == 1:
            raise ValueError(
                f"predictions={mode!r} needs several classes, but the logits have shape "
                f"{tuple(logits.shape)}; use predictions='logits' for regression"
            )
        if mode == "argmax":
            return logits.argmax(axis)
        return tuple(logits.topk(min(self._config.top_k, logits.shape[axis]), axis))

    def reduce(self, predictions: Any, labels: Any, names: list[str]) -> Any:
        """Reduces the output most likely to be the logits, and any scores of the same shape."""
        outermost = predictions if type(predictions) in (tuple, list) else ()
        scores = _scores_among(outermost) or _scores_among(leaf for _, leaf in leaves(predictions))
        if not scores:
            return predictions
        is_named = len(names) == len(outermost)
        name_of = dict(zip(map(id, outermost), names, strict=True)) if is_named else {}

        def likeness(item: Tensor) -> tuple[bool, bool, bool]:
            lazy = item if isinstance(item, LazyLogits) else None
            is_scored = lazy is not None and lazy.source.scored is not None
            return name_of.get(id(item)) == "logits", is_scored, lazy is not None

        first = max(scores, key=likeness)
        logits = {id(first)} | {
            id(item)
            for item in scores
            if item.shape == first.shape
            and not (self._is_detector or _NOT_SCORES.search(name_of.get(id(item), "")))
        }
        return map_leaves(
            lambda _, leaf: self._best_of(leaf, labels) if id(leaf) in logits else leaf, predictions
        )
