"""The peak memory of each step of one run, in bounded space."""

from typing import NamedTuple

from leantrainer.base.sizes import format_size
from leantrainer.report.entries import Recovery

MOST_SPANS = 1024
# A limit further above the peak would squash the chart.
_FARTHEST_LIMIT = 3


class Peak(NamedTuple):
    size: int
    is_exact: bool  # otherwise sampled, and so a lower bound


class MemoryHistory:
    """Keeps the highest peak of each span of steps. Spans double as the run grows."""

    def __init__(self, device: str, first_step: int, limit: int | None) -> None:
        self.device = device
        self.limit = limit
        self.first_step = first_step
        self.steps = 0
        self.span = 1
        self.peaks: list[Peak] = []
        self.highest = Peak(0, False)
        self.highest_step = first_step
        self.recoveries: list[Recovery] = []

    @property
    def last_step(self) -> int:
        return self.first_step + self.steps - 1

    def add(self, peak: Peak) -> None:
        if self.steps % self.span:
            self.peaks[-1] = max(self.peaks[-1], peak)
        else:
            if len(self.peaks) == MOST_SPANS:
                self.peaks = list(map(max, self.peaks[::2], self.peaks[1::2]))
                self.span *= 2
            self.peaks.append(peak)
        self.steps += 1
        if peak > self.highest:
            self.highest, self.highest_step = peak, self.last_step

    def bars(self, most: int) -> list[Peak]:
        """At most `most` bars, each the highest peak among its steps."""
        bars = [Peak(0, False)] * min(most, len(self.peaks))
        for index, peak in enumerate(self.peaks):
            bar = self.bar_of(self.first_step + index * self.span, len(bars))
            bars[bar] = max(bars[bar], peak)
        return bars

    def bar_of(self, step: int, bar_count: int) -> int:
        step = min(max(step, self.first_step), self.last_step)
        return (step - self.first_step) // self.span * bar_count // len(self.peaks)

    @property
    def limit_in_view(self) -> int | None:
        is_near = self.limit and self.limit <= _FARTHEST_LIMIT * self.highest.size
        return self.limit if is_near else None

    @property
    def ceiling(self) -> int:
        return max(self.highest.size, self.limit_in_view or 0, 1)

    def headline(self) -> str:
        size = ("" if self.highest.is_exact else "at least ") + format_size(self.highest.size)
        limit = f" (limit about {format_size(self.limit)})" if self.limit else ""
        return f"Peak memory on {self.device}, measured: {size} in step {self.highest_step}{limit}"
