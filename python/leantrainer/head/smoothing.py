"""Trainer's label smoother, which takes a log_softmax of the whole logits, in fused form."""

from collections.abc import Mapping
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from transformers.trainer_pt_utils import LabelSmoother

from leantrainer.head.lazy import LazyLogits


class FusedLabelSmoother(LabelSmoother):
    def __call__(
        self, model_output: Any, labels: Tensor, shift_labels: bool = False, **options: Any
    ) -> Any:
        logits = model_output["logits"] if isinstance(model_output, Mapping) else model_output[0]
        if (
            not isinstance(logits, LazyLogits)
            or labels.shape != logits.shape[:-1]
            or not set(options).issubset({"num_items_in_batch"})
        ):
            return super().__call__(model_output, labels, shift_labels, **options)
        if shift_labels:
            labels = F.pad(labels[..., 1:], (0, 1), value=self.ignore_index)
        count = options.get("num_items_in_batch")
        loss = F.cross_entropy(
            logits.float().reshape(-1, logits.shape[-1]),
            labels.reshape(-1).long(),
            ignore_index=self.ignore_index,
            reduction="mean" if count is None else "sum",
            label_smoothing=self.epsilon,
        )
        if count is None:
            return loss
        return loss / (count.to(loss.device) if isinstance(count, Tensor) else count)


def fuse_label_smoother(smoother: Any) -> Any:
    is_stock = type(smoother) is LabelSmoother
    return FusedLabelSmoother(smoother.epsilon, smoother.ignore_index) if is_stock else smoother
