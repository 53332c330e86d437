"""Runs one call of `generate`: whole, then with its layers cut, then a few rows at a time."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import GenerationMixin

from leantrainer.base.interception import intercepted
from leantrainer.base.oom import Attempt, Failure
from leantrainer.compat.generation import GOES_ON
from leantrainer.generation.calls import GenerateCall
from leantrainer.generation.outputs import Part, joined
from leantrainer.generation.sampling import WholeBatchNoise
from leantrainer.schedule.decoding import Decoding
from leantrainer.schedule.layers import Layer, find_layers
from leantrainer.schedule.offloading import Offloader
from leantrainer.schedule.plan import Schedule, SizeLimit, evenly
from leantrainer.schedule.scheduler import Policy, Scheduler, is_scheduled

_USABLE = 0.9  # of the tokens that the cache held when it failed


@dataclass
class Shortages:
    """What one model's generations have shown so far."""

    failed_size: float = math.inf  # the fewest tokens that did not fit
    limit: SizeLimit = field(default_factory=SizeLimit)
    layers: list[Layer] | None = None  # once they are worth scheduling outside a step


class _StepCounter:
    """Keeps a decoding loop going for `least` steps, as the rows of another part would."""

    def __init__(self, least: int) -> None:
        self._least, self.steps = least, 0

    def __call__(self, goes_on: Callable[..., bool], *args: Any, **kwargs: Any) -> bool:
        answer = goes_on(*args, **kwargs) or self.steps < self._least
        self.steps += answer
        return answer


class Generation:
    """`run` gives the output, unless it leaves a `failure`. It runs code of the user's once."""

    def __init__(
        self, call: GenerateCall, shortages: Shortages, device: torch.device, offloader: Offloader
    ) -> None:
        self._call, self._shortages = call, shortages
        self._device, self._offloader = device, offloader
        self.noise = WholeBatchNoise(device)
        self.failure: Failure | None = None
        self.was_short = False
        self.rows = self.layer_rows = 0  # at a time, or 0 for all

    def run(self) -> Any:
        call, shortages = self._call, self._shortages
        if call.why_once:
            self._schedule_layers()  # there will be no second chance
            with Attempt(lambda: self._device) as attempt, self._scheduled(Decoding(lambda: False)):
                return call.run_as_given()
            self.failure = attempt.finish()
            return None
        is_too_large = shortages.limit.is_set and call.rows * call.row_size >= shortages.failed_size
        if is_too_large and self._can_split():
            self.rows = min(shortages.limit.rows_for(call.rows, call.row_size), call.rows - 1)
        else:
            output, steps = self._try(call.run_as_given, None, 0)
            if output is not None or not self._can_split():
                return output
            self._lower(call.rows, steps)
        try:
            output = self._in_parts()
        finally:
            self.noise.finish()
        if output is None:  # the caller may go on, with shorter rows
            shortages.limit, shortages.failed_size = SizeLimit(), math.inf
        return output

    def _can_split(self) -> bool:
        return self._call.rows > 1 and not self._call.why_whole

    def _schedule_layers(self) -> bool:
        """Returns whether that is new."""
        call, shortages = self._call, self._shortages
        if shortages.layers is not None or call.has_collectives or call.may_be_compiled:
            return False
        shortages.layers = find_layers([call.model])
        return True

    @contextlib.contextmanager
    def _scheduled(self, decoding: Decoding) -> Iterator[None]:
        """The layers are cut in the pass over the prompts, by a step's scheduler or by our own."""
        call = self._call
        known = self._shortages.layers or []
        if known and (call.has_collectives or call.may_be_compiled):
            known = []
        layers = [layer for layer in known if not is_scheduled(layer.module)]
        scheduler = Scheduler(layers, self._device, self._offloader, Policy(Schedule(0)))
        with scheduler.around(), decoding.running():
            yield
        self.was_short |= bool(scheduler.tried)
        self.layer_rows = scheduler.taken.layer_rows

    def _try(self, run: Callable[[], Any], rows: range | None, least: int) -> tuple[Any, int]:
        """The output, or None if memory ran out, and the steps that were begun."""
        call, counter, self.failure = self._call, _StepCounter(least), None
        decoding = Decoding(lambda: len(rows) > 1 if rows else self._can_split())
        with (
            Attempt(lambda: self._device) as attempt,
            self._scheduled(decoding),
            intercepted(GenerationMixin, GOES_ON, counter),
            self.noise.for_rows(rows, call.rows) if rows else contextlib.nullcontext(),
        ):
            return run(), counter.steps
        self.failure, self.was_short = attempt.finish(), True
        decoding.forget_shortages()
        if not rows:
            self.noise.rewind()
        # All the rows decode together far sooner than they do in parts.
        may_be_the_prompts = counter.steps <= 1 and not decoding.was_scheduled
        if may_be_the_prompts and not call.why_coupled and self._schedule_layers():
            return self._try(run if rows else call.run_again, rows, least)
        return None, counter.steps

    def _lower(self, rows: int, steps: int) -> None:
        """By how far the cache got, but at most by half, since the rows may end early."""
        call, shortages = self._call, self._shortages
        reached = (call.prompts.length + steps) / (call.prompts.length + call.new_tokens)
        share = _USABLE * reached if steps > 1 else 0
        self.rows = min(max(int(rows * share), (rows + 1) // 2), rows - 1)
        shortages.failed_size = min(shortages.failed_size, rows * call.row_size)
        shortages.limit.lower(self.rows, call.row_size)

    def _in_parts(self) -> Any:
        call = self._call
        waiting, parts, least = [range(call.rows)], list[Part](), 0
        while waiting:
            rows = waiting[0][: evenly(len(waiting[0]), self.rows)]
            output, steps = self._try(functools.partial(call.run_rows, rows), rows, least)
            if output is not None:
                parts.append(Part.of(rows, steps, output))
                del output
                waiting[:1] = filter(None, [waiting[0][len(rows) :]])
                if call.needs_equal_steps:
                    least = steps
                    waiting += [part.rows for part in parts if part.steps < least]
                    parts = [part for part in parts if part.steps == least]
            elif len(rows) > 1:
                self._lower(len(rows), steps)
            elif not self.noise.give_up():
                return None
        self.rows = max(len(part.rows) for part in parts)
        with Attempt(lambda: self._device) as attempt:
            return joined(parts, call)
        parts.clear()
        self.failure = attempt.finish()
        return None
