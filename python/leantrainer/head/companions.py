"""The other models that a trainer's loss may call, such as a teacher or a reference."""

import inspect
import itertools
import types
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn
from torch.jit import ScriptModule
from transformers import Trainer

from leantrainer.base.known_code import is_known, is_library, user_code_in_step
from leantrainer.compat.hugging_face import is_compiled
from leantrainer.head.heads import Candidate, find_heads

_MOST_ITEMS = 64  # of a container, which may be a whole data set
_MOST_DEPTH = 2


def _in_reach(trainer: Trainer) -> Iterator[tuple[str, Any]]:
    yield from vars(trainer).items()
    for code in (
        *user_code_in_step(trainer, "training_step"),
        *user_code_in_step(trainer, "prediction_step"),
    ):
        if inspect.isfunction(function := inspect.unwrap(getattr(code, "__func__", code))):
            yield from _variables(function)
        yield from getattr(code, "keywords", {}).items()  # of a partial
        yield from getattr(getattr(code, "__self__", code), "__dict__", {}).items()


def _variables(function: Any) -> Iterator[tuple[str, Any]]:
    """inspect.getclosurevars raises on a variable that is not yet bound."""
    code, scope = function.__code__, function.__globals__
    yield from ((name, scope[name]) for name in code.co_names if name in scope)
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        if cell != type(cell)():
            yield name, cell.cell_contents


def _contents(value: Any) -> Iterable[tuple[Any, Any]]:
    """Nothing here runs the user's code."""
    if type(value) in (dict, nn.ModuleDict):
        return value.items()
    if type(value) in (list, tuple, nn.ModuleList):
        return enumerate(value)
    if type(value) is types.FunctionType:
        return () if is_known(value) else _variables(value)
    return () if is_library(type(value).__module__) else _attributes(value).items()


def _attributes(value: Any) -> dict[str, Any]:
    getter = inspect.getattr_static(value, "__dict__", None)
    is_plain = type(getter) in (types.GetSetDescriptorType, types.MemberDescriptorType)
    return object.__getattribute__(value, "__dict__") if is_plain else {}


def _can_be_walked(model: nn.Module) -> bool:
    """The trainer never asked this of them, so a module may be unhashable or half built."""
    try:
        return all(
            callable(part.modules) and not isinstance(part, ScriptModule)
            for part in model.modules()
        )
    except (AttributeError, TypeError):
        return False


def _models(name: str, value: Any, depth: int = 0) -> Iterator[tuple[str, nn.Module]]:
    """The value if it is a model, or those that it holds, as a list of reward functions may."""
    is_list = type(value) in (nn.ModuleList, nn.ModuleDict)
    if issubclass(type(value), nn.Module) and not is_list:
        yield from [(name, value)] if _can_be_walked(value) else ()
    elif is_list or depth < _MOST_DEPTH:
        for place, (key, item) in enumerate(list(itertools.islice(_contents(value), _MOST_ITEMS))):
            yield from _models(f"{name}.{key if type(key) is str else place}", item, depth + 1)


def companion_models(trainer: Trainer) -> list[tuple[str, nn.Module]]:
    seen = set(trainer.model.modules())
    found = []
    for name, model in (pair for item in _in_reach(trainer) for pair in _models(*item)):
        if model not in seen and not is_compiled(model, trainer.args):
            found.append((name, model))
            seen.update(model.modules())
    return found


def companion_heads(trainer: Trainer) -> list[Candidate]:
    """Their vocabulary heads. One that is missed gives real logits, and the loss says so."""
    seen = set(trainer.model.modules())
    found = []
    for name, model in companion_models(trainer):
        for head in find_heads(model):
            if head.is_declared and head.is_wide and head.module not in seen:
                found.append(head._replace(name=f"{name}.{head.name}"))
        seen.update(model.modules())
    return found
