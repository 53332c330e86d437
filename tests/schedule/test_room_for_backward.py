"""A layer whose forward pass fits, and whose backward pass does not, in a step that runs once."""

import contextlib

import pytest
import transformers

import leantrainer
from child_process import run_in_child
from experiments import arguments, assert_near, long_task, weight_update
from gpus import MIB, plugs_for_gaps, room
from process_memory import memory_cap

# Each model's widest tensor takes about 18 MiB, and the rooms lie between its two passes' peaks.
CASES = {
    "gated": ("causal", {"length": 128, "width": 2304}, 88),
    "gated, joined": ("causal", {"length": 128, "width": 2304, "family": "Phi3"}, 100),
    "plain": ("single", {"length": 128, "width": 2304}, 46),
    "attention": ("causal", {"length": 384, "width": 32, "attn_implementation": "eager"}, 58),
}


class OwnLoss(transformers.Trainer):
    def compute_loss(self, model, inputs, **_):
        return model(**inputs).loss


def check(folder, case, cap):
    name, shape, mib = CASES[case]

    def update(cls, capped):
        model, data = long_task(name, 16, layers=1, **shape)
        if name == "causal":
            data = [example | {"labels": example["input_ids"]} for example in data]
        args = arguments(folder, per_device_train_batch_size=16, max_steps=1)
        trainer = cls(model, args, train_dataset=data)
        with capped:
            return weight_update(trainer)

    expected = update(OwnLoss, contextlib.nullcontext())
    assert_near(update(leantrainer.make_lean(OwnLoss), cap(mib)), expected, 1e-3)


def check_on_the_host(folder):
    check(folder, "gated", lambda _: contextlib.nullcontext())  # warms the libraries up
    for case in CASES:
        check(folder, case, lambda mib: memory_cap(mib * MIB))


@pytest.mark.large
@pytest.mark.cpu_only("it caps the host's memory")
def test_on_the_host(tmp_path):
    run_in_child(check_on_the_host, str(tmp_path))


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
def test_on_a_gpu(tmp_path, case):
    plugs = plugs_for_gaps()
    check(tmp_path, case, room)
    del plugs
