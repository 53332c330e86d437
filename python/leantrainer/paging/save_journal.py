"""Lets the save of a checkpoint be finished or undone, whenever the process that began it ended."""

import json
import logging
import re
import shutil
import tempfile
from pathlib import Path

logger = logging.getLogger(__name__)

NAME = re.compile(r"checkpoint-(\d+)")
PREFIX = "_saving-"  # stock neither rotates such a folder nor pushes it to the Hub
_WRITTEN_LAST = "trainer_state.json"


def looks_whole(folder: Path) -> bool:
    try:
        json.loads((folder / _WRITTEN_LAST).read_text())
    except (OSError, ValueError):
        return False
    return True


def checkpoints_in(parent: Path) -> list[Path]:
    """By step, as stock orders them for a resume."""
    found = [path for path in parent.glob("checkpoint-*") if NAME.fullmatch(path.name)]
    return sorted(filter(Path.is_dir, found), key=lambda path: int(path.name.rpartition("-")[2]))


def set_aside(folder: Path) -> None:
    """Keeps its files, under a name that no resume picks."""
    home = Path(tempfile.mkdtemp(prefix="_unfinished-", dir=folder.parent))
    folder.rename(home / folder.name)
    logger.warning("The save of %s never finished. What it wrote is now in %s.", folder, home)


def _move_missing(source: Path, target: Path) -> None:
    for path in source.iterdir():
        if not (target / path.name).exists():
            path.rename(target / path.name)
        elif path.is_dir() and (target / path.name).is_dir():
            _move_missing(path, target / path.name)


class SaveJournal:
    """A folder beside a checkpoint that is being written. It holds those that the save displaces.

    Two empty files say how far the save has got, so that each change of state is atomic.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.path = folder.with_name(PREFIX + folder.name)
        self._begun, self._committed = self.path / "begun", self.path / "committed"

    def begin(self) -> None:
        self.settle()
        self.path.mkdir(parents=True)
        if not self.folder.exists():
            self._begun.touch()
        elif self.keep(self.folder):
            self._begun.touch()
            self.folder.mkdir()  # or a script that looks for a checkpoint might start afresh
        else:
            logger.warning("%s cannot be moved aside, so it is overwritten in place.", self.folder)

    def keep(self, checkpoint: Path) -> bool:
        """False for a link, and where folders cannot be renamed, as on some mounts of a bucket."""
        if checkpoint.is_symlink():
            return False
        try:
            checkpoint.rename(self.path / checkpoint.name)
        except OSError:
            return False
        return True

    def commit(self) -> None:
        self._committed.touch()

    def settle(self) -> None:
        """Leaves the new checkpoint if it is committed, and otherwise what was there before."""
        if not self.path.is_dir():
            return
        if self._committed.exists():
            self._discard_displaced()
        else:
            self._undo()
        shutil.rmtree(self.path, ignore_errors=True)

    def _discard_displaced(self) -> None:
        earlier = self.path / self.folder.name
        if earlier.exists():  # stock would have left the files that it does not write
            self.folder.mkdir(exist_ok=True)
            _move_missing(earlier, self.folder)
        for checkpoint in checkpoints_in(self.path):
            shutil.rmtree(checkpoint, ignore_errors=True)
        self._begun.unlink(missing_ok=True)  # before the other, or the save would seem unfinished

    def _undo(self) -> None:
        displaced = checkpoints_in(self.path)
        if self._begun.exists():
            others = {*displaced, *checkpoints_in(self.folder.parent)} - {self.folder}
            # One that looks whole may still lack the files of a subclass or of another process.
            if not looks_whole(self.folder):
                shutil.rmtree(self.folder, ignore_errors=True)
            elif any(map(looks_whole, others)):
                set_aside(self.folder)
            elif (self.path / self.folder.name) in displaced:
                self.commit()
                return self._discard_displaced()
            self._begun.unlink()
        for checkpoint in displaced:
            place = self.folder.with_name(checkpoint.name)
            if place.exists():  # a run of stock's has written it since
                set_aside(place)
            checkpoint.rename(place)
