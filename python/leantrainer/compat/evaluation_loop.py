"""How stock's evaluation loop is given our containers, and how another loop is recognised."""

import inspect
import types
from typing import Any

import transformers

CONTAINER = "EvalLoopContainer"
# The loop's containers, in the order in which it makes them.
CONTAINER_ROLES = ("losses", "preds", "labels", "inputs")

_LOOP_NAMES = {
    CONTAINER,
    "prediction_step",
    "gather_function",
    "pad_across_processes",
    "get_arrays",
}
_CONTAINER_METHODS = {"add", "to_cpu_and_numpy", "get_arrays"}


def unrecognised_loop(loop: Any) -> str | None:
    """Why `loop` is not an evaluation loop whose container we can replace, or None."""
    version = f"transformers {transformers.__version__}"
    if not isinstance(loop, types.FunctionType) or loop.__module__ != "transformers.trainer":
        return f"{getattr(loop, '__qualname__', loop)} has replaced the loop of {version}"
    code = loop.__code__
    names = tuple(f"all_{role}" for role in CONTAINER_ROLES)
    container = loop.__globals__.get(CONTAINER)
    if (
        not _LOOP_NAMES.issubset(code.co_names)
        or tuple(name for name in code.co_varnames if name.startswith("all_")) != names
        or not inspect.isclass(container)
        or {name for name in vars(container) if not name.startswith("_")} != _CONTAINER_METHODS
    ):
        return f"the evaluation loop of {version} is not one that leantrainer recognises"
    return None
