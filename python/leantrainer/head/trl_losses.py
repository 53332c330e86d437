"""Answers TRL's chunked losses, which read a head's weight and never call it, with one sweep."""

import contextlib
import functools
import inspect
import operator
import sys
from typing import Any

import torch

from leantrainer.compat import trl_chunking
from leantrainer.compat.pytorch import tree_map_only
from leantrainer.compat.trl_chunking import Chunked
from leantrainer.head.padded import Padded, completed, unhooked
from leantrainer.head.real_rows import RealRows
from leantrainer.head.trl_check import checked_output_count
from leantrainer.head.trl_edits import following_edits
from leantrainer.head.trl_sweeps import DeclinedError, Divergence, LogProbabilities, Outputs, Sweep
from leantrainer.report import Fallback, Fused, LeanReport

_PART = "TRL's chunked loss"
_SWEEPS: dict[str, type[Sweep]] = {
    trl_chunking.LOG_PROBABILITIES: LogProbabilities,
    trl_chunking.DIVERGENCE: Divergence,
}


def _known_arguments(chunked: Chunked, args: Any, kwargs: Any) -> dict[str, Any]:
    ours = inspect.signature(_SWEEPS[chunked.name])
    try:
        given = chunked.bind(*args, **kwargs)
        known = {name: value for name, value in given.arguments.items() if name in ours.parameters}
        ours.bind(**known)
    except TypeError as error:
        raise DeclinedError(f"its arguments are not those that we know: {error}") from None
    defaults = given.signature.bind_partial()
    defaults.apply_defaults()
    for name in given.arguments.keys() - known.keys():
        value, default = (
            given.arguments[name],
            defaults.arguments.get(name, inspect.Parameter.empty),
        )
        if not (isinstance(value, (type(default), int, float)) and value == default):
            raise DeclinedError(f"leantrainer does not know its argument {name!r}")
    return known


@unhooked()
def _swept(
    chunked: Chunked, sweep: Sweep, arguments: dict[str, Any], scratch: int, report: LeanReport
) -> Outputs:
    names = [name for name in sweep.ROWS if name in arguments]
    others = {name: value for name, value in arguments.items() if name not in names}

    def on_unfused(reason: str) -> None:
        report.add_fallback(Fallback(_PART, reason, "backward"))

    def run(*rows: Any) -> Outputs:
        given = others | dict(zip(names, rows, strict=True))
        outputs = sweep(given, scratch, on_unfused)
        return (
            outputs if isinstance(sweep, Divergence) else following_edits(chunked, given, outputs)
        )

    weights = [value for value in others.values() if isinstance(value, torch.Tensor)]
    found = RealRows(run, [arguments[name] for name in names], weights)
    return tuple(
        None if output is None else found.spread(operator.itemgetter(index))
        for index, output in enumerate(found.result)
    )


@torch.compiler.disable
def _take_over(
    scratch: int,
    report: LeanReport,
    reason: str | None,
    chunked: Chunked,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    try:
        if reason:
            raise DeclinedError(reason)
        if part := chunked.patched_part():  # which may have state, so it is not even tested
            raise DeclinedError(f"its {part} has been patched")
        arguments = _known_arguments(chunked, args, kwargs)
        sweep = _SWEEPS[chunked.name](**arguments)
        count = checked_output_count(chunked, type(sweep), arguments)
    except DeclinedError as error:
        if reason := str(error):
            report.add_fallback(Fallback(_PART, reason, chunked.name, has_cure=error.has_cure))
    else:
        outputs = _swept(chunked, sweep, arguments, scratch, report)
        report.fused[Fused(_PART, sweep.OPERATION, "sweep")] += 1
        return (*outputs, *[None] * count)[:count]  # only a None can be missing or left over
    args, kwargs = tree_map_only(Padded, completed, (args, kwargs))
    return chunked.apply(*args, **kwargs)


def taking_over(
    scratch: int, report: LeanReport, reason: str | None = None
) -> contextlib.AbstractContextManager[None]:
    """With a `reason`, TRL's own code runs, and the report says why."""
    if "trl" not in sys.modules:
        return contextlib.nullcontext()
    return trl_chunking.standing_in(functools.partial(_take_over, scratch, report, reason))
