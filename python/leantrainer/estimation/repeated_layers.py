"""Counts a long run of layers that are alike from four of them.

The first and the last may differ from the rest, so they run. If the second and the third allocate
and free the same sizes in the same order, the third stands for all that follow it.
"""

import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from leantrainer.base.overrides import ForwardOverride
from leantrainer.estimation.memory_tracker import MemoryTracker, NotAlikeError, Repeat

_TRACED = 4
_LONGEST_PATTERN = 6  # Gemma 3 has five local layers to each global one
_NUMBERING = re.compile(r"(layer|block)_(idx?|index|number)")

Unit = list[nn.Module]  # one layer, or one round of a pattern of layers


def kind_of(layer: nn.Module) -> Hashable:
    """Equal for layers with the same parts and settings. The value of a rate changes no size."""
    settings = (
        (type(part), name, bool(value) if type(value) is float else value)
        for part in layer.modules()
        for name, value in vars(part).items()
        if type(value) in (bool, int, float, str) and name != "training"
        if not _NUMBERING.fullmatch(name)
    )
    return *settings, *((w.shape, w.dtype, w.requires_grad) for w in layer.parameters())


def _runs_of(kinds: Mapping[nn.Module, Hashable], length: int) -> list[list[Unit]]:
    layers = list(kinds)
    units = (layers[start : start + length] for start in range(0, len(layers), length))
    groups = itertools.groupby(units, lambda unit: [kinds[layer] for layer in unit])
    return [run for _, group in groups if len(run := list(group)) > _TRACED]


def _passed_over(run: list[Unit]) -> list[nn.Module]:
    return [layer for unit in run[_TRACED - 1 : -1] for layer in unit]


def _states(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor | None:
    return next((x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)), None)


class RepeatedLayers:
    """For one pass. Each of `stacks` has the kinds of its layers, in the order of their calls."""

    def __init__(self, stacks: list[dict[nn.Module, Hashable]]) -> None:
        self._runs: list[list[Unit]] = []
        for kinds in stacks:
            choices = (_runs_of(kinds, length + 1) for length in range(_LONGEST_PATTERN))
            self._runs += max(choices, key=lambda runs: sum(len(_passed_over(r)) for r in runs))
        # Each layer that does not run, and the one that stands for it.
        self.stand_ins: dict[nn.Module, nn.Module] = {}
        for run in self._runs:
            self.stand_ins.update(zip(_passed_over(run), itertools.cycle(run[2])))
        self._output: Any = None

    @contextlib.contextmanager
    def around(self, tracker: MemoryTracker) -> Iterator[None]:
        """It must be outside every other stand-in for the layers' `forward`."""
        with contextlib.ExitStack() as stack:

            def wrap(layer: nn.Module, wrapper: Callable[..., Any], *first: Any) -> None:
                stack.enter_context(ForwardOverride(layer, functools.partial(wrapper, *first)))

            for run in self._runs:
                repeat, passed_over = Repeat(len(run) - _TRACED), _passed_over(run)
                tracker.repeats.append(repeat)
                wrap(run[2][-1], self._keep_output)
                for layer in passed_over:
                    wrap(layer, self._pass_over, layer is passed_over[-1])
                for unit in run[1:_TRACED]:
                    wrap(unit[0], self._mark, functools.partial(tracker.mark, repeat))
            yield

    @staticmethod
    def _mark(
        mark: Callable[[], None], _: nn.Module, forward: Any, /, *args: Any, **kw: Any
    ) -> Any:
        """Where forward reaches a unit, and where backward leaves it."""
        mark()
        if (states := _states(args, kw)) is not None and states.requires_grad:
            states.register_hook(lambda _: mark())
        return forward(*args, **kw)

    def _keep_output(self, _: nn.Module, forward: Any, /, *args: Any, **kw: Any) -> Any:
        self._output = forward(*args, **kw)
        return self._output

    def _pass_over(self, is_last: bool, _: nn.Module, __: Any, /, *args: Any, **kw: Any) -> Any:
        output, self._output = self._output, None if is_last else self._output
        first = output[0] if isinstance(output, tuple | list) else output
        if first is None or _states(args, kw) is not first:
            raise NotAlikeError  # the model works on the states between its layers
        return output
