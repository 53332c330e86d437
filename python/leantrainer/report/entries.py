"""The things that a report lists."""

from typing import NamedTuple

from leantrainer.base.sizes import format_size

Paragraph = list[str]  # a headline, and then the points beneath it

_NOTABLE_SHARE = 0.01
_PLANS = {
    "head": "all at once, since the head is small",
    "sweep": "in one pass over the classes",
    "shared sweep": "with no further pass over the classes",
    "frozen": "in one pass with its gradient, since the head is not trained",
    "row_chunks": "a few rows at a time",
    "stored": "keeping logits for backward in the gradient's unused memory",
    "recompute": "computing the logits again in backward",
    "with the loss": "in the same pass as the loss",
    "no rows": "with no rows to compute",
}


class Fused(NamedTuple):
    head: str
    operation: str
    plan: str

    def __str__(self) -> str:
        return f"{self.operation}, {_PLANS.get(self.plan, self.plan)}"


class Fallback(NamedTuple):
    part: str
    reason: str
    operation: str = ""
    call_site: str = ""
    has_cure: bool = True  # False if the user could not prevent it, or would gain nothing

    def __str__(self) -> str:
        return f"{self.reason} at {self.call_site}" if self.call_site else self.reason


class Recovery(NamedTuple):
    step: int  # for an evaluation, the step before it
    in_training: bool
    batch: str
    plan: str
    schedule: tuple[int, ...] = ()  # the value that `plan` describes

    @property
    def when(self) -> str:
        if self.in_training:
            return f"step {self.step}"
        return f"evaluation at step {self.step}" if self.step else "evaluation"


class Evaluation(NamedTuple):
    batches: int
    memory_bytes: int
    disk_bytes: int
    whole_bytes: int = 0  # which is more than those two if the predictions are lazy
    stock_place: str = "RAM"  # where stock collects them

    def paragraphs(self) -> list[Paragraph]:
        in_place = self.memory_bytes if self.stock_place == "RAM" else 0
        if self.whole_bytes <= in_place:
            return []
        spared, whole = format_size(self.whole_bytes - in_place), format_size(self.whole_bytes)
        lead = f"The last evaluation kept about {spared} of predictions out of {self.stock_place}."
        if self.whole_bytes > self.memory_bytes + self.disk_bytes:
            return [[lead, f"They are lazy: their {whole} is computed only as it is read."]]
        return [[lead]]


class Saving(NamedTuple):
    """The counted peaks of a training step on a run's largest batch."""

    batch: str
    stock_bytes: int
    lean_bytes: int
    uncounted: tuple[str, ...] = ()  # what else the run did to save memory

    def paragraph(self) -> Paragraph:
        saved = self.stock_bytes - self.lean_bytes
        if abs(saved) <= _NOTABLE_SHARE * self.stock_bytes:
            verdict = "About the same memory as stock"
        elif saved < 0:
            verdict = f"Took {format_size(-saved)} more than stock"
        else:
            verdict = f"Saved {format_size(saved)} ({saved / self.stock_bytes:.0%}) against stock"
        stock, lean = format_size(self.stock_bytes), format_size(self.lean_bytes)
        return [
            f"{verdict}: a step on {self.batch} takes {lean}, and stock's would take {stock}.",
            f"Both are counted, not measured.{_left_out(self.uncounted)}",
        ]

    def __str__(self) -> str:
        return " ".join(self.paragraph())


class Gain(NamedTuple):
    """What one part of a step takes on the device."""

    part: str
    stock_bytes: int
    lean_bytes: int
    source: str  # a sentence on where the figures come from

    def __str__(self) -> str:
        stock, lean = format_size(self.stock_bytes), format_size(self.lean_bytes)
        return f"{self.part}: {lean}, where stock would take {stock}. {self.source}"


class SavingByPart(NamedTuple):
    """For a step that cannot be counted as a whole."""

    batch: str
    gains: tuple[Gain, ...]
    why_not_whole: str
    uncounted: tuple[str, ...] = ()

    def paragraph(self) -> Paragraph:
        saved = sum(gain.stock_bytes - gain.lean_bytes for gain in self.gains)
        whole = f"The step's peak is not compared, because {self.why_not_whole}."
        whole += _left_out(self.uncounted)
        if not self.gains:
            return [f"No saving of memory was found in a step on {self.batch}.", whole]
        if saved < 0:
            verdict = f"Took about {format_size(-saved)} more than stock"
        else:
            verdict = f"Saved about {format_size(saved)} against stock"
        overlap = " The parts peak at different moments." if len(self.gains) > 1 else ""
        lead = f"{verdict} in these parts of a step on {self.batch}."
        return [lead, *map(str, self.gains), whole + overlap]


def _left_out(uncounted: tuple[str, ...]) -> str:
    return "".join(f" The saving from {means} comes on top." for means in uncounted)


class Row(NamedTuple):
    part: str
    how: str
    calls: str
    detail: str


HEADINGS = Row("Part", "How", "Calls", "Detail")
