"""Tells the libraries' own code, which may run again, from the user's, which may have effects."""

import functools
import inspect
import types
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.jit import ScriptModule
from transformers import Trainer

from leantrainer.compat import hugging_face, pytorch

INNER_METHOD = "_lean_inner"  # on a trainer's wrapped method: what its class had there, or None

# What ordinary loading and training put into a model.
_LIBRARIES = {
    *("torch", "transformers", "peft", "accelerate", "bitsandbytes", "liger_kernel", "kernels"),
    *("leantrainer", "builtins", "abc", "typing", "contextlib"),
}
_FUNCTIONS = frozenset((types.FunctionType, types.MethodType, functools.partial))
_CONSTRUCTORS = {"__init__", hugging_face.INIT_WEIGHTS, "from_pretrained"}


def is_library(module_name: Any) -> bool:
    return str(module_name).partition(".")[0] in _LIBRARIES


def is_known(function: Any) -> bool:
    """Whether a callable, and each one that it wraps, is a library's."""
    if isinstance(function, types.MethodType):
        return is_known(function.__func__)
    if isinstance(function, functools.partial):
        is_own = is_known(function.func)
    elif isinstance(function, types.FunctionType):
        is_own = is_library(
            function.__globals__.get("__name__")
        )  # functools.wraps hides no globals
    elif isinstance(function, types.BuiltinFunctionType):
        is_own = is_library(function.__module__)
    else:
        is_own = is_library(type(function).__module__)
    wrapped = getattr(function, "__wrapped__", None)
    return is_own and (wrapped is None or is_known(wrapped))


@functools.lru_cache(1024)
def _is_known_class(cls: Any, forward: Any) -> bool:
    return all(is_library(base.__module__) for base in cls.__mro__) and is_known(forward)


def user_parts(model: nn.Module, with_own_hooks: bool = True) -> Iterator[Any]:
    """The user's modules, hooks and functions that a call of `model` may run."""
    yield from (hook for hook in pytorch.global_hooks() if not is_known(hook))
    for module in model.modules():
        own: dict[str, Any] = vars(module)
        cls: Any = type(module)
        if isinstance(module, ScriptModule) or not _is_known_class(cls, cls.forward):
            yield module
        for name in pytorch.HOOKS if with_own_hooks or module is not model else ():
            if own.get(name):
                yield from (hook for hook in own[name].values() if not is_known(hook))
        if "forward" in own or not _FUNCTIONS.isdisjoint(map(type, own.values())):
            for name, value in own.items() if not hugging_face.has_hub_kernel(module) else ():
                if (name == "forward" or type(value) in _FUNCTIONS) and not is_known(value):
                    yield value
        if "config" in own and (attention := hugging_face.attention_function(module)):
            yield from () if is_known(attention) else (attention,)


def user_methods(trainer: Trainer, *names: str) -> Iterator[Any]:
    """Each definition of those methods that is neither transformers' nor ours."""
    for owner in (trainer, *type(trainer).__mro__):
        for name in names:
            method = vars(owner).get(name)
            if getattr(method, "__globals__", {}).get("__name__") == "leantrainer.trainer":
                method = getattr(method, INNER_METHOD, method)
            if method is not None and not is_known(method):
                yield method


def is_stock_method(trainer: Trainer, *names: str) -> bool:
    return next(user_methods(trainer, *names), None) is None


def has_stock_loss(trainer: Trainer, *more_methods: str) -> bool:
    return trainer.compute_loss_func is None and is_stock_method(
        trainer, "compute_loss", *more_methods
    )


def _runs_library_methods(cls: Any) -> bool:
    """A subclass may build other layers and add methods, which no library's `forward` calls."""
    library = [base for base in cls.__mro__ if is_library(base.__module__)]
    inherited = {name for base in library for name in vars(base)} - _CONSTRUCTORS
    return is_known(cls.forward) and not any(
        name in inherited and hasattr(value, "__get__") and not inspect.isgetsetdescriptor(value)
        for base in cls.__mro__
        if base not in library
        for name, value in vars(base).items()
    )


def has_library_loss(trainer: Trainer) -> bool:
    """Whether a library computes the loss, whatever the user has put into the model's layers."""
    model = getattr(trainer.model, pytorch.COMPILED_MODEL, trainer.model)
    outermost = {model, getattr(model, "get_base_model", lambda: model)()}
    given = (
        trainer.label_smoother,
        *(
            vars(part).get(name)
            for part in outermost
            for name in ("forward", hugging_face.LOSS_FUNCTION)
        ),
    )
    return (
        has_stock_loss(trainer)
        and all(_runs_library_methods(type(part)) for part in outermost)
        and all(map(is_known, given))
    )


def user_code_in_step(trainer: Trainer, step: str) -> list[Any]:
    """All of the user's that the trainer's method `step` may run, outside the model."""
    names = (step, "compute_loss", "compute_loss_context_manager", *hugging_face.INPUT_STEPS)
    given = (trainer.compute_loss_func, trainer.label_smoother)
    weights = list(trainer.model.parameters()) if step == "training_step" else []
    hooks = pytorch.gradient_hooks(weights)
    others = [item for item in (*given, *hooks) if item is not None and not is_known(item)]
    return [*user_methods(trainer, *names), *others]
