"""Joins the batches of several processes, whatever their shapes."""

from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from torch import Tensor
from transformers import Trainer

from leantrainer.base.nested import (
    PADDING,
    Records,
    is_array,
    map_leaves,
    number_as_array,
    to_numpy,
)
from leantrainer.head.lazy import LazyLogits


def has_plain_gather(trainer: Trainer) -> bool:
    """Whether the trainer gathers tensors in one of stock's ways, which ours can stand in for."""
    accelerator, gather = trainer.accelerator, trainer.gather_function
    gathers_objects = accelerator.num_processes > 1 and any(
        getattr(gather, "keywords", {}).values()
    )
    is_stock = getattr(gather, "func", gather) in (
        accelerator.gather_for_metrics,
        accelerator.gather,
    )
    return is_stock and not gathers_objects


def pad_batch(accelerator: Accelerator, batch: Any, **options: Any) -> Any:
    def pad(_: str, leaf: Any) -> Any:
        is_tensor = isinstance(leaf, Tensor)
        return accelerator.pad_across_processes(leaf, **options) if is_tensor else leaf

    return batch if accelerator.num_processes == 1 else map_leaves(pad, batch)


def _gather_ragged(accelerator: Accelerator, tensor: Tensor) -> tuple[Tensor, list[int]]:
    """Every process's tensor, padded to one shape and stacked, and how many rows each has."""
    shapes = accelerator.gather(torch.tensor([tensor.shape], device=tensor.device))
    largest = torch.Size(shapes.amax(0).tolist())
    if tensor.shape != largest:
        padded = torch.tensor(PADDING, device=tensor.device).to(tensor.dtype).repeat(largest)
        padded[tuple(map(slice, tensor.shape))] = tensor
        tensor = padded
    return accelerator.gather(tensor.contiguous()[None]), shapes[:, 0].tolist()


def gather_batch(accelerator: Accelerator, counts: list[int], uncut: int, batch: Any) -> Any:
    """`counts` are the processes' real examples. The batch of one that has none is left out.

    An output of `uncut` rows still has its repeats.
    """
    if accelerator.num_processes == 1:
        return batch

    def gather_leaf(_: str, leaf: Any) -> Any:
        leaf = number_as_array(leaf)
        if isinstance(leaf, Records):
            return Records(gather_object(to_numpy(leaf))[: sum(counts)])
        if not is_array(leaf):
            return leaf
        if isinstance(leaf, LazyLogits):
            leaf = leaf.real_for("gathering across processes")
        tensor = (torch.tensor(leaf) if isinstance(leaf, np.ndarray) else leaf).to(
            accelerator.device
        )
        if tensor.dim() == 0:
            return accelerator.gather(tensor[None])
        stacked, lengths = _gather_ragged(accelerator, tensor)
        pairs = zip(lengths, counts, strict=True)
        kept = [count if not count or 0 < rows == uncut else rows for rows, count in pairs]
        if all(rows == stacked.shape[1] for rows in kept):
            return stacked.flatten(0, 1)
        return torch.cat([part[:rows] for part, rows in zip(stacked, kept, strict=True)])

    return map_leaves(gather_leaf, batch)
