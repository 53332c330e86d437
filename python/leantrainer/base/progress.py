"""Shows a long wait with transformers' own progress bars. A short wait shows nothing."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from transformers.utils import logging

from leantrainer.base.sizes import format_size

DELAY = 2.0  # seconds
LARGE_FILE = 2**28  # bytes
_TICK = 0.5
_TIME_ONLY = "{desc} [{elapsed}]"
_SHARE = "{l_bar}{bar}| [{elapsed}<{remaining}]"


class _Bar:
    """It is made only once the wait is long, since even an unseen one costs a notebook widgets."""

    def __init__(self, description: str, total: int | None) -> None:
        self._description, self._total = description, total
        self._due, self._done = time.monotonic() + DELAY, 0
        self._bar: Any = None  # tqdm's, or transformers' stand-in for it

    def advance(self, amount: int) -> None:
        self._done += amount
        if self._bar is not None:
            self._bar.update(amount)
        elif time.monotonic() >= self._due:
            self._bar = logging.tqdm(
                desc=self._description,
                total=self._total,
                initial=self._done,
                leave=False,
                bar_format=_SHARE if self._total else _TIME_ONLY,
            )

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


@contextlib.contextmanager
def progress(description: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """Gives the function to tell of each amount that is done."""
    with contextlib.closing(_Bar(description, total)) as bar:
        yield bar.advance


@contextlib.contextmanager
def waiting(description: str) -> Iterator[None]:
    """Shows the time that passes, for work that cannot tell how far it is. It takes a thread."""
    is_over = threading.Event()

    def tick() -> None:
        with progress(description) as advance:
            advance(0)
            while not is_over.wait(_TICK):
                advance(1)

    clock = threading.Thread(target=tick, name="leantrainer-progress", daemon=True)
    with contextlib.suppress(RuntimeError):  # there is no memory for a thread
        clock.start()
    try:
        yield
    finally:
        is_over.set()
        if clock.is_alive():
            clock.join()


def setting_aside(size: int) -> contextlib.AbstractContextManager[None]:
    """Around work that may reserve a file of `size` bytes, which some disks fill with zeros."""
    if size < LARGE_FILE:
        return contextlib.nullcontext()
    return waiting(f"Setting aside {format_size(size)}")
