"""Drops the examples that the sampler repeated to fill the last batch of several processes."""

from collections.abc import Mapping
from typing import Any

from accelerate import Accelerator
from accelerate.data_loader import DataLoaderDispatcher
from accelerate.utils import gather_object

from leantrainer.base import batches
from leantrainer.base.nested import (
    Records,
    has_per_example_list,
    is_array,
    leaves,
    map_leaves,
    mark_records,
)
from leantrainer.report import Fallback, LeanReport

Outputs = tuple[Any, Any]  # predictions and labels


def _has_rows(leaf: Any) -> bool:
    return isinstance(leaf, Records) or (is_array(leaf) and leaf.ndim > 0)


def _is_ragged(outputs: Any, examples: int) -> bool:
    return any(_has_rows(leaf) and len(leaf) != examples for _, leaf in leaves(outputs))


def _first_rows(outputs: Outputs, count: int) -> Outputs:
    def cut(_: str, leaf: Any) -> Any:
        if isinstance(leaf, Records):
            return Records(leaf[:count])
        return leaf[:count] if _has_rows(leaf) else leaf

    return map_leaves(cut, outputs)


class Repeats:
    """Follows one evaluation's batches. At most one process has both real and repeated examples.

    While outputs have a row for each example, every process runs its whole batch. So the loss is
    stock's, and code that gathers inside the step finds the equal shapes that it relies on.
    """

    def __init__(self, accelerator: Accelerator, report: LeanReport) -> None:
        self._accelerator, self._report = accelerator, report
        self.counts: list[int] = []  # of each process's real examples in the batch at hand
        self._examples = 0  # that each process was given
        self._is_ragged = False  # some output has not had one row for each example
        self._is_hook_ragged = False  # likewise for preprocess_logits_for_metrics
        self.uncut = 0  # the rows of an output from which the gather has still to drop the repeats
        self._lists_predictions = self._lists_labels = self._has_cut_inputs = False

    def begin_batch(self, rows: int) -> None:
        accelerator, state = self._accelerator, self._accelerator.gradient_state
        processes, loader = accelerator.num_processes, state.active_dataloader
        is_dispatched = isinstance(loader, DataLoaderDispatcher)  # its last batch is a short one
        is_filled = processes > 1 and (accelerator.even_batches or is_dispatched)
        if not (is_filled and state.end_of_dataloader and state.remainder > 0):
            self._examples, self.counts = rows, [rows] * processes
            return
        # A collator may make more rows than it has examples, or fewer.
        examples = rows if is_dispatched else max(loader.total_batch_size // processes, 1)
        self._examples = examples
        starts = (rank * examples for rank in range(processes))
        self.counts = [min(max(state.remainder - start, 0), examples) for start in starts]

    @property
    def _part(self) -> int:
        """The real examples of the process that has repeats too, or 0 if there is none."""
        return next((count for count in self.counts if 0 < count < self._examples), 0)

    @property
    def _has_part(self) -> bool:
        return 0 < self.counts[self._accelerator.process_index] < self._examples

    def _marked(self, outputs: Outputs, examples: int) -> Outputs:
        """With each list that has an entry for each example as one leaf."""
        predictions, labels = outputs
        self._lists_predictions |= has_per_example_list(predictions, examples)
        self._lists_labels |= has_per_example_list(labels, examples)
        if self._lists_predictions:
            predictions = mark_records(predictions, examples, object)
        return predictions, mark_records(
            labels, examples, object if self._lists_labels else Mapping
        )

    def before_step(self, batch: Any) -> Any:
        """Only the model knows whose the rows of a ragged output are, so it gets no repeats."""
        self._has_cut_inputs, self.uncut = False, 0
        if self._part:
            can_be_cut = batches.row_count(batch) == self._examples
            opinions = gather_object([(self._is_ragged, can_be_cut)])
            are_ragged, can_be_cut_everywhere = zip(*opinions, strict=True)
            self._has_cut_inputs = any(are_ragged) and all(can_be_cut_everywhere)
        is_cut = self._has_cut_inputs and self._has_part
        return next(batches.micro_batches(batch, self._part)) if is_cut else batch

    def without(self, outputs: Outputs, has_hook: bool) -> Outputs:
        """The outputs of this process's real examples.

        One that has none keeps its outputs, for their shapes, and the gather leaves them out.
        """
        examples, part = self._examples, self._part
        if len(self.counts) == 1:
            return outputs
        if self._has_cut_inputs:
            return self._marked(outputs, part if self._has_part else examples)
        whole = self._marked(outputs, examples)
        self._is_ragged |= _is_ragged(whole, examples)
        if not part:
            return outputs
        opinions = gather_object([(self._is_ragged, self._is_hook_ragged)])
        is_ragged, is_hook_ragged = map(any, zip(*opinions, strict=True))
        if is_ragged:
            self._say_that_they_stay()
            return outputs
        if has_hook and not is_hook_ragged:  # it may rely on a whole batch, as it gets from stock
            self.uncut = examples
            return outputs
        return _first_rows(whole, part) if self._has_part else whole

    def after_hook(self, predictions: Any) -> None:
        examples = self.examples_in(self._examples)
        if len(self.counts) > 1 and not has_per_example_list(predictions, examples):
            self._is_hook_ragged |= _is_ragged(predictions, examples)
            if self.uncut and self._is_hook_ragged:
                self._say_that_they_stay()

    def _say_that_they_stay(self) -> None:
        reason = (
            "an output does not have a row for each example, and either the collator does not "
            "or no earlier batch showed it"
        )
        self._report.add_fallback(Fallback("dropping the last batch's repeats", reason))

    def examples_in(self, rows: int) -> int:
        """How many are left of the `rows` of this process's batch."""
        return self._part if self._has_part and rows == self._examples and not self.uncut else rows
