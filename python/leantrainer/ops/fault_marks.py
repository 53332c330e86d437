"""Files in the kernel cache by which a check that ended its process warns the next run.

A process locks its mark for as long as its check runs, and the system drops the lock when the
process dies. So a mark that nobody has locked is that of a fault.
"""

import contextlib
import fcntl
import hashlib
import logging
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from leantrainer.ops.devices import Device

logger = logging.getLogger(__name__)


class DeviceFaultError(RuntimeError):
    """A check has left CUDA unusable for the rest of the process."""


class FaultMarks:
    """Those of one operation on one kind of device. Without a usable cache there are none."""

    def __init__(self, backend: Device, operation: str) -> None:
        self._folder = backend.cache
        digest = hashlib.sha256(backend.identity().encode()).hexdigest()[:32]
        self._prefix = f"check-{operation.replace(' ', '-')}-{digest}-"

    def abandoned(self) -> list[Path]:
        with contextlib.suppress(OSError):
            if self._folder is not None:
                return list(filter(_is_abandoned, self._folder.glob(f"{self._prefix}*")))
        return []

    def clear(self) -> None:
        for path in self.abandoned():
            _remove(path)

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """The mark outlives this block only if the process dies, or the device faults."""
        with contextlib.ExitStack() as locks:
            path = self._place(locks)
            try:
                yield
            except DeviceFaultError as error:
                if path is not None:
                    error.args = (f"{error} The next run will skip that operation.",)
                path = None
                raise
            finally:
                if path is not None:
                    _remove(path)

    def _place(self, locks: contextlib.ExitStack) -> Path | None:
        if self._folder is None:
            return None
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self._folder) as private:
                # It gets its name once it is locked, or another process could take it for a fault.
                draft = Path(private, "mark")
                fcntl.flock(locks.enter_context(draft.open("wb")), fcntl.LOCK_EX)
                return draft.replace(self._folder / (self._prefix + Path(private).name))
        except OSError as error:
            logger.info("A fault in this check could not be remembered: %s", str(error))
            return None


def _is_abandoned(path: Path) -> bool:
    try:
        with path.open("rb") as mark:
            fcntl.flock(mark, fcntl.LOCK_SH | fcntl.LOCK_NB)
            return os.path.exists(path)  # its owner may just have finished
    except OSError:
        return False


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
