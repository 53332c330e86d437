"""Which feature rests on which private name, so that a missing name turns off just that one."""

import enum
import functools
import importlib
import inspect
import sys
from collections import defaultdict
from typing import Any


class Feature(enum.Enum):
    """The value is what a report calls the feature when it runs the stock way."""

    FUSION = "the head"
    REPLICAS = "the head under DataParallel"
    LAYERS = "the inside of the layers"
    RECOVERY = "recovery"
    PADDING = "padding"
    PAGING = "paging"
    STREAMING = "streaming weights"
    COUNTING = "counting memory"
    PRECISION = "the 16-bit model"
    DIVERGENCE = "the check for a loss that is not finite"
    ACCUMULATION = "the check of gradient accumulation"
    DATASET_ORDER = "the order of predictions"
    HUB_KERNELS = "counting a model with Hub kernels"
    GENERATION = "generation"


NEEDS: defaultdict[Feature, list[str]] = defaultdict(list)


def _step(owner: Any, name: str) -> Any:
    if name.endswith("()"):
        return getattr(owner, name[:-2])()
    if hasattr(owner, "__path__") and not hasattr(owner, name):
        return importlib.import_module(f"{owner.__name__}.{name}")
    return getattr(owner, name)


def find(path: str) -> Any:
    """The object at a dotted path, or None. "Module().x" is an attribute of a new instance, and
    "function:x" is an attribute that the function's code uses."""
    path, _, used = path.partition(":")
    package, *names = path.split(".")
    try:
        found: Any = functools.reduce(_step, names, importlib.import_module(package))
        code = inspect.unwrap(found).__code__ if used else None
    except (AttributeError, ImportError):
        return None
    return (used if used in (*code.co_names, *code.co_consts) else None) if code else found


def private_name(path: str, *features: Feature) -> str:
    """The last name of `path`. Those features must not run if there is an `unsupported_reason`."""
    for feature in features:
        NEEDS[feature].append(path)
    return path.replace(":", ".").rpartition(".")[2]


def private(path: str, *features: Feature) -> Any:
    """Like `private_name`, but gives the object itself, or None."""
    private_name(path, *features)
    return find(path)


def unsupported_reason(feature: Feature) -> str | None:
    """Why the feature cannot be used with the installed libraries, or None."""
    for path in NEEDS[feature]:
        if find(path) is None:
            library = path.partition(".")[0]
            version = getattr(sys.modules.get(library), "__version__", "as installed")
            return f"{library} {version} has no {path}"
    return None
