"""FSDP2 with one process: no collective runs, but its streams and its freed weights are real."""

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import fully_shard

import leantrainer
from experiments import arguments, assert_near, long_task
from gpus import room
from sharded.sharded_runs import whole_weights

pytestmark = pytest.mark.gpu


@pytest.fixture
def _alone():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def update_of(cls, folder):
    model, data = long_task("causal", 16, 64, layers=3)
    before = whole_weights(model)
    for module in (*model.model.layers, model.lm_head, model):
        fully_shard(module, reshard_after_forward=True)
    args = arguments(folder, per_device_train_batch_size=16, max_steps=1)
    trainer = cls(model, args, train_dataset=data)
    trainer.train()
    return trainer, whole_weights(model).cpu() - before


@pytest.mark.usefixtures("_alone")
def test_a_model_that_came_sharded_trains_under_a_cap(tmp_path):
    _, expected = update_of(transformers.Trainer, tmp_path)
    with room(64), pytest.raises(torch.OutOfMemoryError):
        update_of(transformers.Trainer, tmp_path)
    with room(64):
        trainer, found = update_of(leantrainer.Trainer, tmp_path)
    assert_near(found, expected)
    assert trainer.lean_report().fused and trainer.lean_report().recoveries
