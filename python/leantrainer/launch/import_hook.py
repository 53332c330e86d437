"""Acts on a module once somebody else has imported it."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType


class _Finder:
    """Lets the other finders find the module, and adds the action to its loading."""

    def __init__(self, name: str, action: Callable[[ModuleType], None]) -> None:
        self._name, self._action = name, action
        self._is_waiting = True

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != self._name or not self._is_waiting:
            return None
        self._is_waiting = False
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_waiting = True  # a search does not always lead to an import
        if spec is None or spec.loader is None:
            return spec
        load = spec.loader.exec_module

        def load_and_act(module: ModuleType) -> None:
            load(module)
            if module.__name__ == name:  # an archive has one loader for all its modules
                self._is_waiting = False
                self._action(module)

        spec.loader.exec_module = load_and_act  # type: ignore[method-assign]
        return spec


def when_imported(name: str, action: Callable[[ModuleType], None]) -> None:
    if name in sys.modules:
        action(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Finder(name, action))
