"""The things that a report lists."""

from typing import NamedTuple

from leantrainer.base.sizes import format_size

_NOTABLE_SHARE = 0.01


class Fused(NamedTuple):
    head: str
    operation: str
    plan: str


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


class Saving(NamedTuple):
    """The counted peaks of a training step on a run's largest batch."""

    batch: str
    stock_bytes: int
    lean_bytes: int
    uncounted: tuple[str, ...] = ()  # what else the run did to save memory

    def __str__(self) -> str:
        saved = self.stock_bytes - self.lean_bytes
        if abs(saved) <= _NOTABLE_SHARE * self.stock_bytes:
            verdict = "About the same memory as stock"
        elif saved < 0:
            verdict = f"Took {format_size(-saved)} more than stock"
        else:
            verdict = f"Saved {format_size(saved)} ({saved / self.stock_bytes:.0%}) against stock"
        stock, lean = format_size(self.stock_bytes), format_size(self.lean_bytes)
        return (
            f"{verdict}: a step on {self.batch} takes {lean}, and stock's would take {stock}. "
            "Both are counted, not measured."
        ) + "".join(f" What {means} saved is not included." for means in self.uncounted)


class Row(NamedTuple):
    part: str
    how: str
    calls: str
    detail: str


HEADINGS = Row("Part", "How", "Calls", "Detail")
