"""Paging, offloading and predictions share one budget of RAM, and one of the default disk."""

import numpy as np
import pytest
import torch
import transformers

from experiments import assert_same_outputs
from leantrainer import LeanConfig
from leantrainer.base import host
from leantrainer.ops import host_store
from leantrainer.ops.accumulator import Accumulator, Column
from leantrainer.ops.temporaries import spilling_arrays
from leantrainer.report import LeanReport
from paging.paged_runs import paged, trainer_for

MIB = 2**20


@pytest.mark.gpu
def test_what_is_paged_leaves_less_for_activations_and_predictions(tmp_path):
    class Looks(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            report = trainer.lean_report()
            spaces.append(trainer._lean_engine.paging.pager.space)
            store = host_store.open_activation_store(trainer.lean, None, report, args.device)
            parked = [store.put(torch.zeros(4096, device=args.device).byte()) for _ in range(99)]
            assert budget - 4096 < spaces[0].ram + store._space.ram <= budget
            store.close()
            del parked
            trainer.predict(trainer.train_dataset)
            evaluations.append(report.last_evaluation)

    spaces, evaluations = [], []
    plain = trainer_for(tmp_path, LeanConfig())
    budget = plain.predict(plain.train_dataset).predictions.nbytes + 20_000
    trainer = trainer_for(tmp_path, paged(host_memory=budget), callbacks=[Looks()], max_steps=1)
    trainer.predict(trainer.train_dataset)
    assert trainer.lean_report().last_evaluation.disk_bytes == 0
    trainer.train()
    assert evaluations[0].disk_bytes > 0


def test_pages_go_back_to_their_own_trainers_budget(tmp_path):
    config, report = LeanConfig(host_memory=MIB, spill_dir=tmp_path), LeanReport()
    first, second = (host_store.open_space(config, None, report, MIB) for _ in range(2))
    pages = first.allocate(MIB - 100)
    assert second.allocate(101).on_disk and not pages.on_disk
    assert host_store.open_accumulator(config, None, report, torch.device("cpu")).host_memory == 100
    assert host_store.ram_left(config, LeanReport()) == MIB
    del pages
    assert host_store.ram_left(config, report) == MIB


@pytest.fixture
def small_default_disk(monkeypatch, tmp_path):
    monkeypatch.setattr(host_store, "DEFAULT_DISK_BYTES", 40_000)
    monkeypatch.setattr(host, "default_spill_dir", lambda _: tmp_path)


def test_paging_takes_more_than_the_default_disk_only_if_asked(tmp_path, small_default_disk):
    with pytest.raises(OSError, match=r"no more is used unasked.*spill_dir=.*even this one"):
        trainer_for(tmp_path, paged(host_memory=0)).train()
    assert trainer_for(tmp_path, paged(host_memory=0, spill_dir=tmp_path)).train().global_step == 3


def test_predictions_past_the_default_disk_turn_lazy(tmp_path, small_default_disk):
    stock, ours = (trainer_for(tmp_path, lean) for lean in (None, LeanConfig(host_memory=0)))
    expected, found = (item.predict(item.train_dataset).predictions for item in (stock, ours))
    assert expected.nbytes > 40_000 and type(found) is not np.ndarray
    assert_same_outputs(found.argmax(-1), expected.argmax(-1))


def test_columns_share_the_disk_and_give_it_back(tmp_path):
    accumulator, batch = Accumulator(0, tmp_path, disk=MIB), torch.zeros(MIB * 3 // 16)
    first, second = (Column(accumulator, torch.float32, 1) for _ in range(2))
    first.append(batch)
    with pytest.raises(OSError, match=r"only 256\.0 KiB more of .* is used unasked"):
        second.append(batch)
    first.discard()
    second.append(batch)


def test_a_metrics_arrays_keep_within_the_disks_budget(tmp_path):
    def files():
        with open("/proc/self/maps") as maps:
            return sum(str(tmp_path) in line for line in maps)

    with spilling_arrays(0, tmp_path, disk=5 * MIB):
        arrays = [np.zeros(2 * MIB, np.uint8) for _ in range(4)]
        assert files() == 2
        arrays[0] = None
        arrays.append(np.zeros(2 * MIB, np.uint8))
        assert files() == 2
