"""Sees to it that a save which fails or is killed leaves a whole checkpoint to resume from."""

import contextlib
import errno
import functools
import logging
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from transformers import Trainer

from leantrainer.base.sizes import format_size
from leantrainer.compat import paging as compat
from leantrainer.paging import save_journal
from leantrainer.paging.save_journal import SaveJournal, checkpoints_in, looks_whole

logger = logging.getLogger(__name__)

_RESUME = "resume_from_checkpoint"
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_TORCH_WRITE_FAILURES = ("file write failed", "unexpected pos")  # torch.save gives no errno


def _write_failure(error: BaseException) -> int | None:
    if isinstance(error, OSError):
        return error.errno if error.errno in _FULL else None
    if any(sign in str(error) for sign in _TORCH_WRITE_FAILURES):
        return errno.ENOSPC
    return next((code for code in _FULL if os.strerror(code) in str(error)), None)


def _remove(
    journal: SaveJournal, stock: Callable[..., None], path: Any, *args: Any, **kwargs: Any
) -> None:
    """Stock removes older checkpoints inside the save, when the new one may not be complete."""
    old = Path(os.fsdecode(path))
    is_rotated = (
        save_journal.NAME.fullmatch(old.name)
        and old.name != journal.folder.name
        and old.parent.resolve() == journal.folder.parent.resolve()
        and looks_whole(journal.folder)  # a subclass that removes one sooner needs the room
    )
    if not (is_rotated and journal.keep(old)):
        stock(path, *args, **kwargs)


@contextlib.contextmanager
def _writing(journal: SaveJournal) -> Iterator[None]:
    folder = journal.folder
    try:
        with compat.wrapped(compat.REMOVE_FOLDER, functools.partial(_remove, journal)):
            yield
    except BaseException as error:
        if looks_whole(folder):  # such as when only the push to the Hub failed
            journal.commit()
            raise
        outcome = "What was written of it is removed, and earlier checkpoints are whole."
        if (code := _write_failure(error)) is None:
            logger.warning("%s was not saved. %s", folder, outcome)
            raise
        written = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
        raise OSError(
            code,
            f"{folder} was not saved: the disk took only {format_size(written)} of it "
            f"({os.strerror(code)}). {outcome} Free some space, or set save_only_model=True",
        ) from error


@contextlib.contextmanager
def saving_whole(trainer: Trainer, trial: Any) -> Iterator[None]:
    """Around the save of one checkpoint, which stock makes in every process at once."""
    wait_for_everyone = trainer.accelerator.wait_for_everyone
    if not trainer.args.should_save:
        wait_for_everyone()
        yield
        wait_for_everyone()
        return
    run_folder = getattr(trainer, compat.OUTPUT_DIR, lambda _: trainer.args.output_dir)(trial)
    journal = SaveJournal(Path(run_folder, f"checkpoint-{trainer.state.global_step}"))
    try:
        journal.begin()
        wait_for_everyone()  # or the others could write into the folder that is being replaced
        with _writing(journal):
            yield
        wait_for_everyone()
        journal.commit()  # a subclass may write files of its own choice, so any will do
    finally:
        journal.settle()


def _settle_all(parent: Path) -> None:
    for path in list(parent.glob(f"{save_journal.PREFIX}checkpoint-*")):
        SaveJournal(parent / path.name.removeprefix(save_journal.PREFIX)).settle()
    for path in list(parent.glob("replaced-*-checkpoint-*")):  # an earlier release's journal
        folder = parent / path.name.split("-", 2)[2]
        if looks_whole(path) and not looks_whole(folder):
            shutil.rmtree(folder, ignore_errors=True)
            path.rename(folder)
    found = checkpoints_in(parent)
    while any(map(looks_whole, found)) and not looks_whole(found[-1]):
        save_journal.set_aside(found.pop())  # a run of stock's keeps no journal


def _whole_checkpoint(trainer: Trainer, resume: Any) -> Any:
    """Settles what a killed run left. Returns what to give stock as `resume_from_checkpoint`."""
    if resume is True:
        parent, given = Path(trainer.args.output_dir), None
    elif isinstance(resume, str | os.PathLike) and save_journal.NAME.fullmatch(Path(resume).name):
        given = Path(os.path.abspath(resume))
        parent = given.parent
    else:
        return resume
    was_being_saved = given is not None and SaveJournal(given).path.exists()
    was_rotated = given is not None and any(parent.glob(f"{save_journal.PREFIX}*/{given.name}"))
    trainer.accelerator.wait_for_everyone()
    # Any other path is left alone, since it may be in the folder of a run that is still going.
    if trainer.args.should_save and (given is None or was_being_saved or was_rotated):
        _settle_all(parent)
    trainer.accelerator.wait_for_everyone()
    if given and was_being_saved and not given.exists() and (found := checkpoints_in(parent)):
        # Scripts find it with get_last_checkpoint, which goes by names alone.
        logger.warning("The save of %s never finished, so %s is resumed.", given, found[-1].name)
        return str(found[-1])
    return resume


def resuming_whole(trainer: Trainer, train: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls `train`, with a whole checkpoint if it is to resume."""
    if _RESUME in kwargs:
        kwargs[_RESUME] = _whole_checkpoint(trainer, kwargs[_RESUME])
    elif args:
        args = (_whole_checkpoint(trainer, args[0]), *args[1:])
    return train(*args, **kwargs)
