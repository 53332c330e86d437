"""Paged runs write and read stock's checkpoints, and a save that fails spoils none."""

import errno
import os
import resource
import signal

import pytest
import safetensors.torch
import torch
import transformers

from experiments import assert_near, flat_weights, weight_update
from leantrainer.paging import optimizer_files, weight_files
from leantrainer.paging.paged_tensor import PagedTensor
from paging.paged_runs import assert_as_stock, paged, trainer_for

pytestmark = pytest.mark.usefixtures("small_buckets")
SAVING = {"save_strategy": "steps", "save_steps": 2, "max_steps": 4}


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.*")}


@pytest.mark.parametrize("name", ["adamw_torch_fused", "adafactor"])
def test_each_resumes_the_others_checkpoint(tmp_path, name):
    options = {"optim": name, "max_grad_norm": 0.0} | SAVING
    expected = weight_update(trainer_for(tmp_path / "stock", **options))
    trainer_for(tmp_path / "ours", paged(), **options).train()
    saved = [tmp_path / side / "checkpoint-2" for side in ("stock", "ours")]
    theirs, ours = (torch.load(path / "optimizer.pt", "cpu", weights_only=True) for path in saved)
    torch.testing.assert_close(ours["state"], theirs["state"], rtol=0, atol=0)
    assert len({(path / "model.safetensors").read_bytes() for path in saved}) == 1
    for lean, checkpoint in zip((paged(), None), saved, strict=True):
        trainer = trainer_for(tmp_path / "resumed", lean, **options)
        assert torch.equal(weight_update(trainer, resume_from_checkpoint=str(checkpoint)), expected)


def test_resuming_with_a_torch_that_gives_no_offsets(tmp_path, monkeypatch):
    expected = weight_update(trainer_for(tmp_path, **SAVING))
    monkeypatch.setattr(optimizer_files, "checkpoint_offset", lambda _: None)
    trainer = trainer_for(tmp_path, paged(), max_steps=4)
    update = weight_update(trainer, resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert_near(update, expected)
    assert type(trainer.optimizer.state[trainer.model.lm_head.weight]["exp_avg"]) is PagedTensor


def test_a_resume_reads_our_way_and_patches_nothing(tmp_path, monkeypatch):
    trainer_for(tmp_path, **SAVING).train()
    stock, seen = (torch.load, safetensors.torch.load_file), []

    def watched(reader):
        def read(*args, **kwargs):
            seen.append((reader.__name__, (torch.load, safetensors.torch.load_file)))
            return reader(*args, **kwargs)

        return read

    monkeypatch.setattr(weight_files, "read_weights", watched(weight_files.read_weights))
    monkeypatch.setattr(optimizer_files, "_placed", watched(optimizer_files._placed))
    trainer_for(tmp_path, paged(), max_steps=3).train(str(tmp_path / "checkpoint-2"))
    assert set(seen) == {("read_weights", stock), ("_placed", stock)}


def test_the_best_model_is_loaded_at_the_end(tmp_path):
    best = {"eval_strategy": "steps", "eval_steps": 2, "metric_for_best_model": "eval_step"}

    class Earliest(transformers.TrainerCallback):
        def on_evaluate(self, args, state, control, metrics, **_):
            metrics["eval_step"] = -state.global_step

    options = {"load_best_model_at_end": True, "callbacks": [Earliest()]} | best | SAVING
    _, ours = assert_as_stock(tmp_path, **options)
    assert ours.state.best_model_checkpoint.endswith("checkpoint-2")
    assert sorted(os.listdir(tmp_path)) == ["checkpoint-2", "checkpoint-4"]


def test_weights_of_every_kind_make_stocks_file(tmp_path):
    tensors = {
        "half": torch.randn(3).bfloat16(),
        "count": torch.tensor(7),
        "none": torch.empty(0, 4),
        "mask": torch.tensor([True, False, True]),
    }
    weight_files.write_weights(None, tensors, tmp_path / "file", {"format": "pt"})
    found = safetensors.torch.load_file(tmp_path / "file")
    torch.testing.assert_close(found, tensors, rtol=0, atol=0)


@pytest.fixture
def limit_files():
    """Has the system refuse to make any file larger than a size, as a full disk would."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    yield lambda size: resource.setrlimit(resource.RLIMIT_FSIZE, (size or before[0], before[1]))
    resource.setrlimit(resource.RLIMIT_FSIZE, before)


def at_step(step, action):
    class Acts(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == step:
                action()

    return Acts()


@pytest.mark.parametrize("size", [15_000, 35_000], ids=["in the weights", "in the state"])
def test_a_full_disk_leaves_the_last_checkpoint_whole(tmp_path, limit_files, capsys, size):
    expected = weight_update(trainer_for(tmp_path / "stock", max_steps=4))
    folder, callbacks = tmp_path / "ours", [at_step(4, lambda: limit_files(size))]
    trainer = trainer_for(folder, paged(), callbacks=callbacks, save_total_limit=1, **SAVING)
    with pytest.raises(OSError, match=r"checkpoint-4 was not saved.*earlier checkpoints are whole"):
        trainer.train()
    limit_files(None)
    assert os.listdir(folder) == ["checkpoint-2"]
    resumed = trainer_for(folder, paged(), max_steps=4)
    assert_near(weight_update(resumed, resume_from_checkpoint=True), expected)


def test_ctrl_c_in_a_save_leaves_the_checkpoint_that_it_was_replacing(
    tmp_path, monkeypatch, caplog, ctrl_c
):
    trainer_for(tmp_path, **SAVING).train()
    before = contents(tmp_path)
    monkeypatch.setattr(PagedTensor, "__reduce_ex__", lambda *_: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        trainer_for(tmp_path, paged(), learning_rate=0.5, **SAVING).train()
    assert contents(tmp_path) == before
    assert "checkpoint-2 was not saved" in caplog.text


def test_a_disk_too_small_to_page_on_is_refused_before_the_first_step(
    tmp_path, limit_files, capsys
):
    trainer = trainer_for(tmp_path, paged(host_memory=0, spill_dir=tmp_path))
    before = flat_weights(trainer.model)
    limit_files(8192)
    with pytest.raises(OSError, match=r"cannot take .* more .*spill_dir") as raised:
        trainer.train()
    limit_files(None)
    assert raised.value.errno == errno.EFBIG
    assert torch.equal(flat_weights(trainer.model), before)
    assert not any(weight._post_accumulate_grad_hooks for weight in trainer.model.parameters())


def test_a_subclass_that_saves_files_of_its_own_choice_keeps_them(tmp_path):
    def save_only_the_head(model, trial):
        folder = tmp_path / f"checkpoint-{trainer.state.global_step}"
        folder.mkdir()
        torch.save(model.lm_head.state_dict(), folder / "head.bin")

    trainer = trainer_for(tmp_path, paged(), **SAVING)
    trainer._save_checkpoint = save_only_the_head
    trainer.train()
    assert sorted(map(str, contents(tmp_path))) == [f"checkpoint-{n}/head.bin" for n in (2, 4)]
