"""Sends one thread's calls of a library's function or method through a wrapper, for a while."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from leantrainer.compat.rebinding import swapped

Wrapper = Callable[..., Any]  # (the function that it stands in for, *args, **kwargs)


class _Interception:
    """Its stand-in is in place for as long as any thread has a wrapper."""

    def __init__(self, owner: object, name: str) -> None:
        self._owner, self._name = owner, name
        self._wrapper: ContextVar[Wrapper | None] = ContextVar(name, default=None)
        self._lock, self._users, self._in_place = threading.Lock(), 0, contextlib.ExitStack()

    def _stand_in(self) -> Callable[..., Any]:
        function = getattr(self._owner, self._name)

        @functools.wraps(function)
        def stand_in(*args: Any, **kwargs: Any) -> Any:
            if (wrapper := self._wrapper.get()) is None:
                return function(*args, **kwargs)
            token = self._wrapper.set(None)
            try:
                return wrapper(function, *args, **kwargs)
            finally:
                self._wrapper.reset(token)

        return stand_in

    @contextlib.contextmanager
    def through(self, wrapper: Wrapper) -> Iterator[None]:
        with self._lock:
            if not self._users:
                self._in_place.enter_context(swapped(self._owner, self._name, self._stand_in()))
            self._users += 1
        token = self._wrapper.set(wrapper)
        try:
            yield
        finally:
            self._wrapper.reset(token)
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._in_place.close()


_interception_of = functools.cache(_Interception)


def intercepted(owner: Any, name: str, wrapper: Wrapper) -> contextlib.AbstractContextManager[None]:
    """`owner` is a class or a module, so nothing is put on an object that may be copied.

    Calls from other threads, and from inside the wrapper, go to the function itself.
    """
    return _interception_of(owner, name).through(wrapper)
