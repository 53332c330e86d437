"""The lean subclasses that are built in place of a script's classes, and pass for them."""

import copy
import dis
import functools
import inspect
import itertools
import weakref
from typing import Any, SupportsIndex

from leantrainer.callbacks import MADE_FROM, EvalAccumulatorCallback
from leantrainer.config import LeanConfig
from leantrainer.engine import Engine
from leantrainer.launch.patching import settings_in_force
from leantrainer.launch.unused import note_trainer
from leantrainer.report import Fallback, LeanReport
from leantrainer.trainer import lean_subclass

_made: "weakref.WeakValueDictionary[type, type]" = weakref.WeakValueDictionary()


def stand_in_for(trainer_class: type) -> type:
    """What `make_lean` gives, but the same class each time."""
    lean = _made.get(trainer_class) or lean_subclass(trainer_class, _mixin_for(type(trainer_class)))
    if lean is trainer_class:
        return lean
    if any(map(_calls_super_of_type, vars(trainer_class).values())):
        note_trainer()
        cause = "it calls super(type(self), self), which no subclass survives. Write super()"
        LeanReport().add_fallback(Fallback(trainer_class.__name__, cause))
        return trainer_class
    return _made.setdefault(trainer_class, lean)


class _PassesOnWrites(type):
    """`cls.x = 1` in a class method, and `type(self).x = 1`, are meant for the script's class."""

    def __setattr__(cls, name: str, value: object) -> None:
        original = vars(cls).get(MADE_FROM)
        if original is not None and _made.get(original) is cls:
            setattr(original, name, value)
        else:  # it is still being built, or is a subclass of a stand-in
            super().__setattr__(name, value)


@functools.cache
def _mixin_for(metaclass: type) -> type:
    """A class's metaclass must derive from those of all its bases."""
    is_ours = issubclass(metaclass, _PassesOnWrites)
    joined = metaclass if is_ours else type(metaclass.__name__, (_PassesOnWrites, metaclass), {})
    return type.__new__(joined, _StandIn.__name__, (_StandIn,), {})


def _calls_super_of_type(method: object) -> bool:
    if not inspect.isfunction(method) or not inspect.isfunction(inner := inspect.unwrap(method)):
        return False
    loaded = (step.argval for step in dis.get_instructions(inner) if "LOAD" in step.opname)
    return ("super", "type") in itertools.pairwise(loaded)


def _stock_state(state: dict[str, Any], engine: Engine | None) -> dict[str, Any]:
    state = {name: value for name, value in state.items() if not name.startswith("_lean_")}
    if state.get("lean") is settings_in_force():
        state.pop("lean", None)
    if engine is not None and "callback_handler" in state:
        handler = state["callback_handler"] = copy.copy(state["callback_handler"])
        handler.callbacks = [item for item in handler.callbacks if not _belongs_to(engine, item)]
    return state


def _belongs_to(engine: Engine, callback: object) -> bool:
    if isinstance(callback, EvalAccumulatorCallback):
        return callback.lean_report() is engine.report
    return callback is engine.events


class _StandIn:
    """It is pickled as the script's own class, and gets a new engine where that is patched."""

    @property
    def __class__(self) -> type:
        """As in `super(self.__class__, self)`, which would otherwise never reach the base."""
        return vars(type(self)).get(MADE_FROM, type(self))

    @__class__.setter
    def __class__(self, cls: type) -> None:
        vars(object)["__class__"].__set__(self, stand_in_for(cls))

    def __reduce_ex__(self: Any, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        reduced = super().__reduce_ex__(max(2, int(protocol)))
        if isinstance(reduced, str) or reduced[1] != (type(self),):  # the class has its own way
            return reduced
        create, _, state, *rest = reduced
        if isinstance(state, dict):
            state = _stock_state(state, self._lean_engine)
        return create, (self.__class__,), state, *rest

    def __setstate__(self: Any, state: Any) -> None:
        getattr(super(), "__setstate__", vars(self).update)(state)
        if self._lean_engine is None and "callback_handler" in vars(self):  # or it is half built
            own = vars(self).get("lean")
            self._lean_attach(self._lean_prepare(own if isinstance(own, LeanConfig) else None))
