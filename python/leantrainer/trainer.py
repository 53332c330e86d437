"""Stock's trainers, with a few of their methods sent through an engine."""

import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import transformers

from leantrainer.base.known_code import INNER_METHOD
from leantrainer.callbacks import MADE_FROM, EvalAccumulatorCallback, LeanLoop, with_lean_loop
from leantrainer.config import LeanConfig, config_or_default
from leantrainer.engine import AROUND, Engine
from leantrainer.launch.patching import settings_in_force
from leantrainer.launch.unused import note_trainer
from leantrainer.report import Fallback, LeanReport

TrainerClass = TypeVar("TrainerClass", bound=type[transformers.Trainer])
# A subclass's `train` may set a run up, start several, or be a loop of its own. Its loss context
# may hide stock's, which is the one that the engine adds to.
_BELOW_SUBCLASSES = {"train", "compute_loss_context_manager"}


def _inner_signature(cls: type) -> inspect.Signature:
    """That of the constructor that ours passes its arguments on to."""
    below = cls.__mro__[cls.__mro__.index(_Adapter) + 1 :]
    return inspect.signature(next(vars(b)["__init__"] for b in below if "__init__" in vars(b)))


class _SignatureWithLean:
    """For help() and completion. A signature kept in each class could not be pickled with it."""

    def __get__(self, _: Any, cls: Any) -> inspect.Signature | None:
        if cls.__init__ is not _Adapter.__init__:
            return None
        parameters = list(_inner_signature(cls).parameters.values())[1:]
        if all(parameter.name != "lean" for parameter in parameters):
            lean = inspect.Parameter("lean", inspect.Parameter.KEYWORD_ONLY, default=None)
            parameters.append(lean)
        return inspect.Signature(sorted(parameters, key=lambda parameter: parameter.kind))


def _is_enclosed(method: Any) -> bool:
    return getattr(method, "__globals__", None) is globals()


def _enclosed(name: str, shown: Any, own: Any, inner_of: Callable[[Any], Any]) -> Any:
    """A method that looks like `shown`, and calls `inner_of(self)` inside the engine's method.

    Only the outermost one of a name does so. `own` is what its class or trainer had under it.
    """

    @functools.wraps(shown, updated=())
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        inner, engine = inner_of(self), self._lean_engine
        if engine is None or name in engine.entered or not _takes(name, len(args), *kwargs):
            return inner(*args, **kwargs)
        engine.entered.add(name)
        try:
            with _patches_enclosed(self) if name == "train" else contextlib.nullcontext():
                return AROUND[name](engine, self, inner, *args, **kwargs)
        finally:
            engine.entered.discard(name)

    setattr(method, INNER_METHOD, own)
    return method


@functools.cache
def _takes(name: str, positional: int, /, *keywords: str) -> bool:
    """False for a call in a subclass's own signature. The engine then waits for its `super()`."""
    try:
        inspect.signature(AROUND[name]).bind(*range(3 + positional), **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True


def _enclose(cls: Any, name: str) -> None:
    own = vars(cls).get(name)

    def inner_of(self: Any) -> Any:
        if own is None:
            return getattr(super(cls, self), name)
        return own.__get__(self, type(self)) if hasattr(type(own), "__get__") else own

    setattr(cls, name, _enclosed(name, getattr(cls, name), own, inner_of))


@contextlib.contextmanager
def _patches_enclosed(trainer: Any) -> Iterator[None]:
    """For one run, goes around methods that were assigned to the trainer or to its class."""
    attributes, changes = vars(trainer), {}
    for name in AROUND.keys() - _BELOW_SUBCLASSES:
        patch, own = getattr(trainer, name, None), attributes.get(name)
        if patch is not None and not _is_enclosed(patch):
            method = _enclosed(name, patch, own, functools.partial(lambda found, _: found, patch))
            attributes[name] = types.MethodType(method, trainer)
            changes[name] = attributes[name], own
    try:
        yield
    finally:
        for name, (method, own) in changes.items():
            if attributes.get(name) is method:
                del attributes[name]
                if own is not None:
                    attributes[name] = own


class _Adapter(transformers.Trainer):
    """Gives a trainer an engine, and puts it outside the methods of each new subclass.

    So the engine sees a whole step, whether the user's class derives from ours or ours from it.
    """

    __signature__ = _SignatureWithLean()
    lean: LeanConfig
    _lean_engine: Engine | None = None

    def __init__(self, *args: Any, lean: LeanConfig | None = None, **kwargs: Any) -> None:
        is_foreign = not isinstance(lean, LeanConfig | None)
        if is_foreign and "lean" in _inner_signature(type(self)).parameters:
            kwargs["lean"], lean = lean, None
        engine = self._lean_prepare(lean)
        engine.construct(self, super().__init__, args, kwargs)
        if getattr(getattr(self, "state", None), "log_history", None):
            cause = "the trainer is not lean until it has been built"
            engine.report.add_fallback(Fallback("a run inside the constructor", cause))
        self._lean_attach(engine)

    def _lean_prepare(self, lean: LeanConfig | None) -> Engine:
        note_trainer()
        engine = Engine(config_or_default(settings_in_force() if lean is None else lean))
        self._lean_report = engine.report
        if not hasattr(type(self), "lean"):  # a class that was not written for us may use the name
            self.lean = vars(self).get("lean", engine.config)
        return engine

    def _lean_attach(self, engine: Engine) -> None:
        if not hasattr(self, "callback_handler"):
            cause = f"{type(self).__name__} does not call Trainer's constructor"
            engine.report.add_fallback(Fallback("the trainer", cause))
            return
        self._lean_engine = engine
        evaluation = EvalAccumulatorCallback(self, engine.config, _report=engine.report)
        # First in line, so that one the user adds takes precedence.
        self.callback_handler.callbacks[:0] = [evaluation, engine.events]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        if MADE_FROM not in vars(cls):  # the user's hook has seen the class, and may register it
            super().__init_subclass__(**kwargs)
        for name in AROUND:
            method = getattr(cls, name, None)
            stays_below = name in _BELOW_SUBCLASSES and _Adapter not in cls.__bases__
            if not (method is None or stays_below or _is_enclosed(method)):
                _enclose(cls, name)

    def lean_report(self) -> LeanReport:
        """Memory over the steps, what ran lean, and what ran the stock way and why."""
        return self._lean_report


class Trainer(_Adapter, LeanLoop):
    """`transformers.Trainer` in less memory. It takes the same arguments, and `lean`."""


class Seq2SeqTrainer(_Adapter, transformers.Seq2SeqTrainer, LeanLoop):
    """`transformers.Seq2SeqTrainer` in less memory. It takes the same arguments, and `lean`."""


def make_lean(trainer_class: TrainerClass) -> TrainerClass:
    """A lean subclass of any Trainer subclass. It takes the same arguments, and `lean`."""
    if not (isinstance(trainer_class, type) and issubclass(trainer_class, transformers.Trainer)):
        raise TypeError(
            f"make_lean takes a subclass of transformers.Trainer, not {trainer_class!r}"
        )
    return cast(TrainerClass, lean_subclass(trainer_class))


def lean_subclass(trainer_class: type, *mixins: type) -> type:
    if issubclass(trainer_class, _Adapter):
        return trainer_class
    return with_lean_loop(trainer_class, *mixins, _Adapter)
