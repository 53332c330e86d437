"""Puts off Ctrl-C for work that must not stop half way."""

import contextlib
import logging
import signal
import threading
from collections.abc import Iterator
from typing import Any

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def finishing(work: str) -> Iterator[None]:
    """The first Ctrl-C takes effect when the block ends, and a second one at once."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    waiting: list[Any] = []

    def put_off(*arguments: Any) -> None:
        if waiting:
            logger.warning("Stopped in the middle of %s. Resume from a checkpoint.", work)
            waiting.clear()
            handler(*arguments)
        else:
            waiting.extend(arguments)
            logger.warning("Finishing %s. Interrupt again to leave it half done.", work)

    signal.signal(signal.SIGINT, put_off)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
    if waiting:
        handler(*waiting)
