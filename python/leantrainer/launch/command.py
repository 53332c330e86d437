"""`leantrainer run`, whose process becomes the script's."""

import os
import shutil
import signal
import sys
import sysconfig
from collections.abc import Sequence
from typing import NoReturn

from leantrainer.config import LeanConfig
from leantrainer.launch import environment, unused


def command_line(words: Sequence[str], is_module: bool) -> list[str]:
    """What to execute for a module, a Python script or a program, and its arguments."""
    if not words:
        raise ValueError("name a script, a program, or a module after -m")
    name, *arguments = words
    if is_module:
        return [sys.executable, "-m", *words]
    if name.lower() in ("true", "false"):  # which are programs too
        raise ValueError(
            f"a switch takes no {name!r}: write --NAME or --no-NAME, as in --no-recover"
        )
    # Our own environment need not be activated.
    folders = os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])
    if not name.endswith(".py") and (program := shutil.which(name, path=folders)):
        return [program, *arguments]
    if name == "-" or os.path.exists(name):
        return [sys.executable, *words]
    raise ValueError(f"there is no script or program called {name!r}")


def become(command: Sequence[str], config: LeanConfig) -> NoReturn:
    """With no process in between, the streams, the signals and the exit status need no relay."""
    environment.hand_down(config)
    unused.watch_this_process()
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execv(command[0], list(command))
    except OSError as error:
        raise ValueError(f"cannot run {command[0]!r}: {error.strerror}") from None
