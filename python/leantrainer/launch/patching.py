"""Has each Trainer class build its lean subclass in its own place."""

import atexit
import inspect
from types import ModuleType

from leantrainer.config import LeanConfig, config_or_default
from leantrainer.launch import environment, unused
from leantrainer.launch.import_hook import when_imported

_inherited: LeanConfig | None = None  # from the command's flags, or a parent's patch()
_in_force: LeanConfig | None = None


def patch(lean: LeanConfig | None = None) -> None:
    """Makes each transformers Trainer that is built from now on lean, of whatever subclass.

    That holds in this process and in those that it starts. A later call replaces the settings, and
    a trainer's own `lean` overrides them. None is the flags of `leantrainer run`, or the defaults.
    """
    config = config_or_default(_inherited if lean is None else lean)
    environment.hand_down(config)
    _put_in_force(config)


def patch_as_parent_did() -> None:
    global _inherited
    _inherited = environment.inherited_settings()
    if _inherited is not None:
        _put_in_force(_inherited)
        atexit.register(unused.tell_if_last)


def settings_in_force() -> LeanConfig | None:
    return _in_force


def _put_in_force(config: LeanConfig) -> None:
    global _in_force
    if _in_force is None:
        when_imported("transformers.trainer", _redirect_construction)
    _in_force = config


def _redirect_construction(module: ModuleType) -> None:
    """Every subclass inherits `__new__`, whenever it was defined and by whatever name it goes."""
    stock = module.Trainer

    def allocate(cls: type, /, *args: object, **kwargs: object) -> object:
        # Not before now, since a launcher imports Trainer and builds none.
        from leantrainer.launch.stand_ins import stand_in_for

        cls = stand_in_for(cls)
        inherited = super(stock, cls).__new__
        return inherited(cls) if inherited is object.__new__ else inherited(cls, *args, **kwargs)

    allocate.__signature__ = inspect.signature(stock.__init__)  # type: ignore[attr-defined]
    stock.__new__ = staticmethod(allocate)
