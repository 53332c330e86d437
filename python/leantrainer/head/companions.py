"""The other models that a trainer's loss may call, such as a teacher or a reference."""

import inspect
from collections.abc import Iterator
from typing import Any

from torch import nn

from leantrainer.base.known_code import user_code_in_step
from leantrainer.compat.hugging_face import is_compiled
from leantrainer.head.heads import Candidate, find_heads


def _in_reach(trainer: Any) -> Iterator[tuple[str, Any]]:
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


def _models(name: str, value: Any) -> Iterator[tuple[str, nn.Module]]:
    """The value if it is a model, or the models that it holds, as an ensemble of teachers."""
    if type(value) in (list, tuple, dict, nn.ModuleList, nn.ModuleDict):
        items = value.items() if hasattr(value, "items") else enumerate(value)
        for key, item in items:
            if not isinstance(item, nn.Module):
                return  # it may be a whole data set
            yield from _models(f"{name}.{key}", item)
    elif isinstance(value, nn.Module):
        yield name, value


def companion_models(trainer: Any) -> list[tuple[str, nn.Module]]:
    seen = set(trainer.model.modules())
    found = []
    for name, model in (pair for item in _in_reach(trainer) for pair in _models(*item)):
        if model not in seen and not is_compiled(model, trainer.args):
            found.append((name, model))
            seen.update(model.modules())
    return found


def companion_heads(trainer: Any) -> list[Candidate]:
    """Their vocabulary heads. One that is missed gives real logits, and the loss says so."""
    seen = set(trainer.model.modules())
    found = []
    for name, model in companion_models(trainer):
        for head in find_heads(model):
            if head.is_declared and head.is_wide and head.module not in seen:
                found.append(head._replace(name=f"{name}.{head.name}"))
        seen.update(model.modules())
    return found
