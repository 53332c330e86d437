"""Gives each row of a split generation the random numbers that it would get in the whole batch."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from leantrainer.base.gauges import free_bytes
from leantrainer.base.interception import intercepted
from leantrainer.base.snapshot import RandomState

_MOST_OF_THE_ROOM = 0.5


class WholeBatchNoise:
    """torch samples by dividing the probabilities by exponential noise, and taking the largest.

    So each part replays the call's random stream, draws the noise of all the rows at each step, and
    uses its own. Dropout and other draws, whose sizes depend on the part, get a second stream.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._start = self._stream = self._end = RandomState.around(device)
        self._second_stream: RandomState | None = None  # as it began
        self._draws = self._most_draws = self._room = 0
        self.fits = True

    def rewind(self) -> None:
        self._start.restore()

    def give_up(self) -> bool:
        """Returns whether that leaves the part that has just failed more room."""
        helps = self.fits and self._draws > 0
        self.fits &= not helps
        return helps

    def _next_seed(self) -> int:
        return int(torch.randint(2**62, (), device=self._device))

    def _begin_second_stream(self) -> None:
        self._start.restore()
        seed = self._next_seed()
        torch.default_generator.manual_seed(seed)
        if self._device.type == "cuda":
            torch.cuda.manual_seed_all(seed)
        self._second_stream, self._room = RandomState.around(self._device), free_bytes(self._device)

    @contextlib.contextmanager
    def for_rows(self, rows: range, all_rows: int) -> Iterator[None]:
        def sample(multinomial: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
            is_of_tokens = kwargs.keys() == {"num_samples"} and args[0].shape[:-1] == (len(rows),)
            if not is_of_tokens:
                return multinomial(*args, **kwargs)
            return self._sample(multinomial, args[0], kwargs["num_samples"], rows, all_rows)

        if self._second_stream is None:
            self._begin_second_stream()
        self._stream, self._draws = self._start, 0
        with intercepted(torch, "multinomial", sample):
            yield
        if self._draws > self._most_draws:
            self._most_draws, self._end = self._draws, self._stream

    def _sample(
        self,
        multinomial: Callable[..., Tensor],
        probabilities: Tensor,
        count: int,
        rows: range,
        all_rows: int,
    ) -> Tensor:
        self._draws += 1
        self.fits &= all_rows * probabilities[0].nbytes <= _MOST_OF_THE_ROOM * self._room
        if not self.fits:
            return multinomial(probabilities, count)
        with self._stream.replayed():
            multinomial(probabilities, count)  # it refuses NaN, as stock would
            self._stream.restore()
            noise = probabilities.new_empty(all_rows, probabilities.shape[1]).exponential_()
            self._stream = RandomState.around(self._device)
        ratios = probabilities / noise[rows.start : rows.stop]
        return ratios.argmax(-1, keepdim=True) if count == 1 else ratios.topk(count).indices

    def finish(self) -> None:
        """Leaves the stream where the whole batch would have."""
        has_other_draws = self._second_stream is not None and self._second_stream.has_moved()
        self._end.restore()
        if has_other_draws:
            self._next_seed()  # or the next call might repeat them
