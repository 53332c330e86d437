"""One rank's generation is short of memory, and the ranks' collectives stay in step."""

import contextlib
import sys

import pytest
import torch
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import leantrainer
from experiments import arguments, assert_near, task, weight_update
from scarcity import cache_of, plans_of
from two_processes import run_in_two_processes


class Sampling(transformers.Trainer):
    def compute_loss(self, model, inputs, **_):
        ids = self.model.generate(
            inputs["input_ids"], do_sample=True, max_new_tokens=3, use_cache=True
        )
        return model(input_ids=ids, labels=ids).loss


def build(cls, folder, **more):
    model, data = task("causal", examples=16)
    args = arguments(folder, max_steps=2, use_cpu=True, ddp_backend="gloo")
    return cls(model, args, train_dataset=data, **more)


def one_rank_splits(folder):
    expected = weight_update(build(Sampling, folder))
    lean = build(leantrainer.make_lean(Sampling), folder)
    is_short = lean.args.process_index == 1
    with cache_of(2) if is_short else contextlib.nullcontext():
        assert_near(weight_update(lean), expected)
    assert plans_of(lean) == ["micro-batches of 2"] * is_short


def a_sharded_model_is_not_split(folder):
    sharded = task("causal")[0]
    fully_shard(sharded.model.layers[0], mesh=init_device_mesh("cpu", (2,)))

    class Generating(transformers.TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            sharded.generate(torch.full((4, 3), 5), max_new_tokens=2)

    with cache_of(2) as failed, pytest.raises(torch.OutOfMemoryError, match="other processes"):
        build(leantrainer.Trainer, folder, callbacks=[Generating()]).train()
    assert failed == [4]


@pytest.mark.cpu_only
def test_no_collective_is_added_or_skipped(tmp_path):
    done = run_in_two_processes(__file__, tmp_path)
    assert done.returncode == 0, done.stderr[-3000:]


if __name__ == "__main__":
    one_rank_splits(sys.argv[1])
    a_sharded_model_is_not_split(sys.argv[1])
    torch.distributed.destroy_process_group()
