"""Where an evaluation's outputs go, and what is known of their number."""

from typing import TYPE_CHECKING, Any

import torch
from transformers.trainer_utils import has_length

from leantrainer.config import LeanConfig
from leantrainer.ops.host_store import budget_of, open_accumulator, room_for_array
from leantrainer.report import LeanReport

if TYPE_CHECKING:
    from leantrainer.evaluation.lazy.stored import HeadCopy

LIKELY_COPIES = 4  # of the logits, held at once by a metric that takes a softmax or a perplexity
_PREDICTIONS_SHARE = 15 / 16  # of the room; the rest is for labels and inputs


def _example_count(dataloader: Any) -> int:
    dataset: Any = getattr(dataloader, "dataset", None)
    batch_size = getattr(dataloader, "total_batch_size", None)
    if not (has_length(dataset) and has_length(dataloader) and batch_size):
        return 0
    return min(len(dataset), len(dataloader) * batch_size)


class Storage:
    """Owns one evaluation's accumulator, and counts what goes into it."""

    def __init__(
        self,
        config: LeanConfig,
        output_dir: str | None,
        dataloader: Any,
        report: LeanReport,
        device: torch.device,
        is_scored: bool,
    ) -> None:
        """`is_scored` says that compute_metrics will need room too."""
        self.accumulator = open_accumulator(config, output_dir, report, device)
        self.report = report
        self.total_examples = _example_count(dataloader)  # 0 if unknown
        self.batch_examples = 0  # in the batch at hand, over all processes
        self.batches = 0
        self.memory_bytes = self.disk_bytes = 0
        self.heads: list[HeadCopy] = []  # of the outputs that are lazy
        self.expected_bytes = 0  # of all the predictions, padded to the longest batch so far
        self.budget = budget_of(config, report)  # the predictions are not taken off it
        ram, folder = self.accumulator.host_memory, self.accumulator.spill_dir
        room = room_for_array(ram, folder, self.budget, LIKELY_COPIES if is_scored else 1)
        self.room = int(room * _PREDICTIONS_SHARE)
        self._device = device
        self._planned_batches = self.total_examples and (
            self.total_examples / dataloader.total_batch_size
        )
        self._most_examples = self._largest_batch = 0
        self._filling = 1.0  # takes this process's batch to a full one of all processes

    def begin_batch(self, examples: int, real_examples: list[int]) -> None:
        """`examples` are in this process's batch. `real_examples` has a count for each process."""
        self.batches += 1
        self.batch_examples = sum(real_examples)
        self._most_examples = max(self._most_examples, examples, 1)
        self._filling = len(real_examples) * self._most_examples / max(examples, 1)

    def total_with(self, batch_bytes: int) -> int:
        """The bytes of all the predictions, if this process's batch has so many."""
        largest = max(self._largest_batch, batch_bytes * self._filling)
        return int(largest * max(self._planned_batches or self.batches, 1))

    def expect(self, batch_bytes: int) -> None:
        self._largest_batch = max(self._largest_batch, int(batch_bytes * self._filling))
        self.expected_bytes = self.total_with(0)

    def ring_serves(self, device: torch.device) -> bool:
        return device.type == "cpu" or device == self._device
