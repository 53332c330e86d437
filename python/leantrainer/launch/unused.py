"""Says so if a command ends and none of its processes has built a trainer.

The command makes a file, which the first trainer removes. So a run leaves nothing behind, however
it ends.
"""

import contextlib
import os
import time
from pathlib import Path

_MARKS = "LEANTRAINER_UNUSED"  # a file for each `leantrainer run` above this process
_NOTICE = (
    "leantrainer run: no transformers Trainer was built, so nothing ran lean. This does not count "
    "processes on other machines, or those that replace or ignore PYTHONPATH.\n"
)
_SECONDS_BETWEEN_LOOKS = 0.1


def _marks() -> list[Path]:
    return [Path(name) for name in os.environ.get(_MARKS, "").split(os.pathsep) if name]


def note_trainer() -> None:
    for mark in _marks():
        with contextlib.suppress(OSError):
            mark.unlink()


def _tell(mark: Path) -> None:
    with contextlib.suppress(OSError):
        mark.unlink()
        os.write(2, _NOTICE.encode())


def tell_if_last() -> None:
    """For the exit of the command's own process, so that the notice comes before the prompt."""
    for mark in _marks():
        if mark.name.startswith(f"leantrainer-{os.getpid()}-"):
            _tell(mark)


def watch_this_process() -> None:
    """For an end that runs no exit handler of ours: a shell script's, a signal or `os._exit`.

    The watcher leaves with the first trainer. It is nobody's child, and outside the terminal's
    session, so the script never waits for it and Ctrl-C does not reach it.
    """
    import tempfile

    import psutil

    command = psutil.Process()
    descriptor, name = tempfile.mkstemp(prefix=f"leantrainer-{command.pid}-")
    os.close(descriptor)
    os.environ[_MARKS] = os.pathsep.join([*map(str, _marks()), name])
    if middle := os.fork():
        with contextlib.suppress(ChildProcessError):  # if our caller has SIGCHLD ignored
            os.waitpid(middle, 0)
        return
    try:
        os.setsid()
        if not os.fork():
            os.closerange(0, 2)  # or a pipe would stay open after the script has closed it
            with contextlib.suppress(psutil.NoSuchProcess):
                while os.path.exists(name) and command.status() != psutil.STATUS_ZOMBIE:
                    time.sleep(_SECONDS_BETWEEN_LOOKS)
            _tell(Path(name))
    finally:
        os._exit(0)
