"""The batches since the last optimizer step, which run again if one of them fails."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from leantrainer.base import batches
from leantrainer.base.snapshot import Buffers, RandomState
from leantrainer.schedule.plan import Schedule


class Job:
    """A batch, and how it is to be run."""

    def __init__(self, step: Callable[..., Any], batch: Any, count: tuple[Any, ...] = ()) -> None:
        self.step, self.batch, self.count = step, batch, count
        self.rows = batches.row_count(batch)
        self.row_size = batches.item_count(batch) / self.rows
        self.can_run_again = self.may_split = False
        self.least = Schedule(self.rows)  # the layers may need a leaner one
        self.tried: list[Schedule] = []
        self.denominators: list[float] | None = None  # counted, after a wrong guess

    @property
    def is_whole(self) -> bool:
        return self.least.rows == self.rows

    @property
    def size(self) -> float:
        """Of one micro-batch."""
        return self.least.rows * self.row_size


class AccumulationWindow:
    """A failed backward pass leaves half its gradients, so all start again from none."""

    def __init__(self) -> None:
        self._jobs: list[Job] = []
        self._start: tuple[RandomState, Buffers] | None = None

    def begin(self, random: RandomState, buffers: Buffers) -> None:
        self._jobs, self._start = [], (random, buffers)

    def close(self) -> None:
        """Code of the user's has run, which a replay would not repeat."""
        self._jobs, self._start = [], None

    def add(self, job: Job, most: int) -> bool:
        """Returns whether the job can run again."""
        if len(self._jobs) >= most:  # the user's own loop keeps the gradients
            self.close()
        if self._start:
            self._jobs.append(job)
        return self._start is not None

    def after(self, job: Job) -> Job | None:
        """In a replay, the job that follows."""
        return self._jobs[self._jobs.index(job) + 1] if job in self._jobs[:-1] else None

    def rewind(self, weights: list[Tensor]) -> Job:
        """The job from which to go on."""
        for state in self._start or ():
            state.restore()
        for weight in weights:
            weight.grad = None
        return self._jobs[0]
