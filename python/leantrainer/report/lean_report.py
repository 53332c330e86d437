"""Collects a trainer's findings, and logs once each one that a user can act on."""

import logging
from collections import Counter
from collections.abc import Callable
from typing import Any

from leantrainer.base.sizes import format_size
from leantrainer.compat.features import Feature, unsupported_reason
from leantrainer.report import notebook, terminal
from leantrainer.report.entries import (
    Evaluation,
    Fallback,
    Fused,
    Gain,
    Paragraph,
    Recovery,
    Row,
    Saving,
    SavingByPart,
)
from leantrainer.report.history import MemoryHistory
from leantrainer.report.work import Work

logger = logging.getLogger(__package__)
_EMPTY = "Nothing has run yet."


class LeanReport:
    """Prints as a chart and a table, and shows as HTML in a notebook."""

    def __init__(self) -> None:
        self.fused: Counter[Fused] = Counter()
        self.fused_layers: Counter[str] = Counter()  # steps, by the parts that were fused
        self.stock_layers: Counter[str] = Counter()  # steps, by why other parts were not
        self.fallbacks: Counter[Fallback] = Counter()
        self.recoveries: list[Recovery] = []
        self.skipped: Counter[str] = Counter()  # batches, by the kind of position
        self.last_evaluation: Evaluation | None = None
        self.notes: dict[str, str] = {}
        self.memory: MemoryHistory | None = None  # of the latest run
        self.work = Work()
        self.unbuilt_logits = 0  # the bytes that stock would take for this batch's latest logits
        # Works out the latest run's saving. It runs only when asked.
        self.compare: Callable[[], Saving | SavingByPart | None] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"compare": None}  # it refers to the model

    @property
    def saving(self) -> Saving | None:
        """None before the first step, and for a step that cannot be counted as a whole."""
        found = self.compare() if self.compare else None
        return found if isinstance(found, Saving) else None

    @property
    def gains(self) -> tuple[Gain, ...]:
        """In place of `saving`, the parts of such a step that differ from stock's."""
        found = self.compare() if self.compare else None
        return found.gains if isinstance(found, SavingByPart) else ()

    def add_fallback(self, fallback: Fallback) -> None:
        if fallback.operation:  # it has built them after all
            self.unbuilt_logits = 0
        if fallback.has_cure and fallback not in self.fallbacks:
            logger.warning("%s runs the stock way: %s.", fallback.part, fallback)
        self.fallbacks[fallback] += 1

    def allows(self, feature: Feature) -> bool:
        """False, with a fallback that says why, if a private name that it needs is missing."""
        if cause := unsupported_reason(feature):
            self.add_fallback(Fallback(feature.value, cause))
        return cause is None

    def add_recovery(self, recovery: Recovery) -> None:
        message = "Memory ran out in %s, on %s. Going on with %s."
        logger.warning(message, recovery.when, recovery.batch, recovery.plan)
        self.recoveries.append(recovery)
        if self.memory:
            self.memory.recoveries.append(recovery)

    def add_note(self, note: str, topic: str | None = None, *, warns: bool = True) -> None:
        """Keeps `note`, unless there is one on its topic. `warns` if a user could act on it."""
        if (topic or note) not in self.notes:
            if warns:
                logger.warning("%s", note)
            self.notes[topic or note] = note

    def _rows(self) -> list[Row]:
        rows = [
            Row(fused.head, "fused", f"{count:,}", str(fused))
            for fused, count in self.fused.items()
        ]
        rows += [Row("layers", "fused", f"{n:,}", parts) for parts, n in self.fused_layers.items()]
        rows += [Row("layers", "stock", f"{n:,}", why) for why, n in self.stock_layers.items()]
        rows += [
            Row(item.part, "stock", f"{count:,}", str(item))
            for item, count in self.fallbacks.items()
        ]
        rows += [
            Row(item.when, "recovered", f"{count:,}", f"{item.batch}: {item.plan}")
            for item, count in Counter(self.recoveries).items()
        ]
        rows += [
            Row(
                part,
                "skipped",
                f"{count:,}",
                "after a check that the results stay the same",
            )
            for part, count in self.skipped.items()
        ]
        if last := self.last_evaluation:
            memory, disk = format_size(last.memory_bytes), format_size(last.disk_bytes)
            sizes = f"{memory} in memory, {disk} on disk"
            rows.append(Row("last evaluation", "streamed", f"{last.batches:,}", sizes))
        return rows

    def _contents(self) -> tuple[list[Paragraph], MemoryHistory | None, list[Row], list[str]]:
        memory = self.memory if self.memory and self.memory.steps else None
        found = self.compare() if self.compare else None
        summary = [*([found.paragraph()] if found else ()), *self.work.paragraphs()]
        if self.last_evaluation:
            summary += self.last_evaluation.paragraphs()
        return summary, memory, self._rows(), list(self.notes.values())

    def __repr__(self) -> str:
        return terminal.render(*self._contents()) or _EMPTY

    def _repr_html_(self) -> str:
        return notebook.render(*self._contents()) or f"<p>{_EMPTY}</p>"
