"""Wherever a save is killed, a resume finds a whole checkpoint."""

import itertools
import os
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest
import torch
import transformers
from transformers.trainer_utils import get_last_checkpoint

import leantrainer
from experiments import assert_near, flat_weights, weight_update
from leantrainer.paging import whole_checkpoints
from paging.paged_runs import paged, trainer_for

SAVING = {"save_strategy": "steps", "save_steps": 2, "max_steps": 4}
DEFAULT = leantrainer.LeanConfig()
CHANGES = {open, os.open, os.mkdir, os.rename, os.unlink, os.rmdir}


def files_in(folder):
    paths = sorted(path for path in Path(folder).rglob("*") if path.is_file())
    return tuple((path.relative_to(folder), path.read_bytes()) for path in paths)


def moments_of(action, folder, copies):
    """Copies of the folder as a kill would leave it, after each call that may change it."""
    found = {}

    def copy(_, event, function):
        if not (event == "c_return" and function in CHANGES):
            return
        state = (files_in(folder), *sorted(folder.rglob("*")))
        if state not in found:
            found[state] = shutil.copytree(folder, copies / str(len(found)))

    sys.setprofile(copy)
    try:
        action()
    finally:
        sys.setprofile(None)
    return list(found.values())


@pytest.mark.parametrize(
    ("step", "limit"),
    [(4, None), (4, 1), (6, 1), (1, 1)],
    ids=["replaces", "replaces and rotates", "rotates", "rotates higher steps"],
)
def test_a_kill_at_any_moment_of_a_save_or_of_its_repair(tmp_path, step, limit):
    folder = tmp_path / "run"
    trainer = trainer_for(folder, DEFAULT, **SAVING)

    def save_with_a_note(model, trial):
        transformers.Trainer._save_checkpoint(trainer, model, trial)
        (folder / f"checkpoint-{trainer.state.global_step}" / "note").write_text(str(time.time()))

    def save():
        trainer._lean_engine.save_checkpoint(trainer, save_with_a_note, trainer.model, None)

    trainer.train()
    for age, path in enumerate(sorted(folder.iterdir())):
        os.utime(path, (age, age))
    before = files_in(get_last_checkpoint(folder))
    trainer.state.global_step, trainer.args.save_total_limit = step, limit
    trainer.model.lm_head.weight.data += 1
    moments = moments_of(save, folder, tmp_path / "saves")
    whole = {before, files_in(folder / f"checkpoint-{step}")}
    assert len(moments) > 12 and len(whole) == 2
    assert not list(folder.glob("_*"))

    def pick(left):
        trainer.args.output_dir = str(left)
        whole_checkpoints.resuming_whole(trainer, bool, True)
        return files_in(get_last_checkpoint(left))

    for index, left in list(enumerate(moments))[::4]:
        moments += moments_of(lambda left=left: pick(left), left, tmp_path / f"repairs-{index}")
    for left in moments:
        assert pick(left) in whole, sorted(left.rglob("*"))


def killed_in(method, trainer, step):
    """Trains in a child, which is killed after that method of the step's save."""
    stock = getattr(trainer, method)

    def and_die(*args, **kwargs):
        stock(*args, **kwargs)
        if trainer.state.global_step == step:
            os.kill(os.getpid(), signal.SIGKILL)

    if not (child := os.fork()):
        try:
            torch.set_num_threads(1)  # the parent's threads are gone
            setattr(trainer, method, and_die)
            trainer.train()
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL


@pytest.mark.cpu_only("torch refuses a GPU to a forked child")
@pytest.mark.parametrize("lean", [DEFAULT, paged()], ids=["unpaged", "paged"])
@pytest.mark.parametrize("by_path", [False, True], ids=["True", "get_last_checkpoint"])
def test_a_real_kill_in_a_first_save(tmp_path, lean, by_path):
    expected = weight_update(trainer_for(tmp_path / "stock", max_steps=4))
    killed_in("save_model", trainer_for(tmp_path / "ours", lean, **SAVING), step=4)
    resume = get_last_checkpoint(tmp_path / "ours") if by_path else True
    resumed = trainer_for(tmp_path / "ours", lean, **SAVING)
    assert_near(weight_update(resumed, resume_from_checkpoint=resume), expected, 1e-3)
    assert sorted(os.listdir(tmp_path / "ours")) == ["checkpoint-2", "checkpoint-4"]


@pytest.mark.cpu_only("torch refuses a GPU to a forked child")
def test_the_only_checkpoint_is_kept_if_stock_had_written_all_of_it(tmp_path):
    killed_in("_save_checkpoint", trainer_for(tmp_path, DEFAULT, **SAVING), step=2)
    assert trainer_for(tmp_path, DEFAULT, max_steps=4).train(True).global_step == 4
    assert os.listdir(tmp_path) == ["checkpoint-2"]


@pytest.mark.cpu_only("torch refuses a GPU to a forked child")
def test_a_checkpoint_that_a_killed_save_had_rotated_can_be_resumed(tmp_path):
    trainer = trainer_for(tmp_path, DEFAULT, save_total_limit=1, **SAVING)
    killed_in("_save_checkpoint", trainer, step=4)
    resumed = trainer_for(tmp_path, DEFAULT, max_steps=3)
    assert resumed.train(str(tmp_path / "checkpoint-2")).global_step == 3


def test_a_checkpoint_that_is_a_link_is_overwritten_through_it(tmp_path, caplog):
    trainer_for(tmp_path, **SAVING).train()
    (tmp_path / "checkpoint-4").rename(tmp_path / "elsewhere")
    (tmp_path / "checkpoint-4").symlink_to(tmp_path / "elsewhere")
    before = files_in(tmp_path / "elsewhere")
    trainer_for(tmp_path, DEFAULT, learning_rate=0.5, **SAVING).train()
    assert (tmp_path / "checkpoint-4").is_symlink() and files_in(tmp_path / "elsewhere") != before
    assert "overwritten in place" in caplog.text


def test_what_stock_or_an_earlier_release_left_half_written(tmp_path, caplog):
    trainer_for(tmp_path, **SAVING).train()
    expected = files_in(tmp_path / "checkpoint-4")
    (tmp_path / "checkpoint-4").rename(tmp_path / "replaced-123-checkpoint-4")
    for step in (4, 6):
        (tmp_path / f"checkpoint-{step}").mkdir()
        (tmp_path / f"checkpoint-{step}" / "config.json").write_text("{")
    assert trainer_for(tmp_path, DEFAULT, max_steps=5).train(True).global_step == 5
    assert files_in(get_last_checkpoint(tmp_path)) == expected
    assert list(tmp_path.glob("_unfinished-*/checkpoint-6/config.json"))
    assert "checkpoint-6 never finished" in caplog.text


def check_saves_in_two_processes(folder):
    """The second process is late with its file, and looks at what a kill would leave until then."""
    folder, rank = Path(folder) / "killed", torch.distributed.get_rank()
    options = {"use_cpu": True, "save_total_limit": 1} | SAVING
    trainer_for(folder, DEFAULT, **options | {"max_steps": 2}).train()
    torch.distributed.barrier()
    trainer, judge = (trainer_for(folder, DEFAULT, **options, learning_rate=0.1) for _ in range(2))
    save_rng_state, kills = trainer._save_rng_state, itertools.count()

    def late(checkpoint):
        while not Path(checkpoint, "trainer_state.json").exists():
            time.sleep(0.01)
        time.sleep(0.3)  # for the first process to finish, if it were not to wait
        shutil.copytree(folder, folder.with_name(f"left-{next(kills)}"))
        save_rng_state(checkpoint)

    if rank == 1:
        trainer._save_rng_state = late
    trainer.train()
    for index in range(2):  # checkpoint-2 was being replaced, and then rotated away
        judge.args.output_dir = left = str(folder.with_name(f"left-{index}"))
        whole_checkpoints.resuming_whole(judge, bool, True)
        assert get_last_checkpoint(left).endswith("checkpoint-2")
        assert Path(left, "checkpoint-2", "rng_state_1.pth").exists()
    assert os.listdir(folder) == ["checkpoint-4"]
    assert judge.train(True).global_step == 4
    assert torch.equal(flat_weights(judge.model), flat_weights(trainer.model))
