"""Measures and cuts a batch of model inputs."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

Batch = Mapping[str, Any]
_SEVERAL = (list, tuple, Mapping)


def _per_example(batch: Batch) -> dict[str, Any]:
    return {
        key: value
        for key, value in batch.items()
        if (value.dim() > 0 if isinstance(value, Tensor) else isinstance(value, _SEVERAL))
    }


def _length(value: Any) -> int:
    if isinstance(value, Tensor):
        return value.shape[0]
    return len(value) if type(value) is list else 0


def row_count(batch: Any) -> int:
    """The number of examples, or 1 if the batch cannot be cut into rows."""
    values = _per_example(batch).values() if isinstance(batch, Mapping) else ()
    lengths = {_length(value) for value in values}
    return max(lengths.pop(), 1) if len(lengths) == 1 else 1


def item_count(batch: Any) -> int:
    """How many numbers the batch holds, which its activations grow with."""
    values = batch.values() if isinstance(batch, Mapping) else ()
    return sum(value.numel() for value in values if isinstance(value, Tensor))


def _take_rows(batch: Batch, rows: slice) -> dict[str, Any]:
    return {**batch, **{key: value[rows] for key, value in _per_example(batch).items()}}


def micro_batches(batch: Batch, rows: int) -> Iterator[dict[str, Any]]:
    for start in range(0, row_count(batch), rows):
        yield _take_rows(batch, slice(start, start + rows))


def shortened(batch: Batch, length: int) -> dict[str, Any]:
    shape = batch["input_ids"].shape
    return {
        key: value[:, :length] if isinstance(value, Tensor) and value.shape[:2] == shape else value
        for key, value in batch.items()
    }


def describe(batch: Any) -> str:
    """By its tokens if it has any, since images may come as patches, or by its largest part."""
    items = batch.items() if isinstance(batch, Mapping) else ()
    tensors = [
        (str(key).endswith("input_ids"), value) for key, value in items if isinstance(value, Tensor)
    ]
    _, main = max(tensors, key=lambda item: (item[0], item[1].numel()), default=(False, None))
    return "a batch" if main is None else f"a batch of {' x '.join(map(str, main.shape))}"
