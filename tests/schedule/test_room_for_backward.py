"""A layer whose forward pass fits, while its backward pass only just does, or does not."""

import contextlib

import pytest
import transformers

import leantrainer
from child_process import run_in_child
from experiments import DROPOUT, arguments, assert_near, long_task, weight_update
from gpus import MIB, plugs_for_gaps, room
from process_memory import memory_cap

# Each model's widest tensor takes about 18 MiB, and the rooms lie between its two passes' peaks.
CASES = {
    "gated": ("causal", {"length": 128, "width": 2304}, 88),
    "gated, joined": ("causal", {"length": 128, "width": 2304, "family": "Phi3"}, 100),
    "after a frozen one": ("causal", {"length": 128, "width": 2304, "layers": 2}, 82),
    "plain": ("single", {"length": 128, "width": 2304}, 46),
    "attention": ("causal", {"length": 384, "width": 32, "attn_implementation": "eager"}, 58),
}


class OwnLoss(transformers.Trainer):
    def compute_loss(self, model, inputs, **_):
        return model(**inputs).loss


def check(folder, case, cap):
    name, shape, mib = CASES[case]

    def update(cls, capped):
        model, data = long_task(name, 16, **{"layers": 1} | shape)
        if case == "after a frozen one":
            model.model.embed_tokens.requires_grad_(False)
            model.model.layers[0].requires_grad_(False)
        if name == "causal":
            data = [example | {"labels": example["input_ids"]} for example in data]
        args = arguments(folder, per_device_train_batch_size=16, max_steps=1)
        trainer = cls(model, args, train_dataset=data)
        with capped:
            return weight_update(trainer)

    expected = update(OwnLoss, contextlib.nullcontext())
    assert_near(update(leantrainer.make_lean(OwnLoss), cap(mib)), expected, 1e-3)


def check_dropout(folder, cap):
    """Stock fits in less than the schedule would allow for such a layer at worst."""

    def train(cls, capped):
        model, data = long_task("single", 16, 128, width=2304, **DROPOUT["single"])
        options = {"per_device_train_batch_size": 16, "gradient_checkpointing": True}
        trainer = cls(model, arguments(folder, max_steps=1, **options), train_dataset=data)
        with capped:
            return weight_update(trainer), trainer

    expected, _ = train(transformers.Trainer, cap(100))
    update, trainer = train(leantrainer.Trainer, cap(100))
    assert_near(update, expected, 1e-3)
    assert "dropout" not in str(trainer.lean_report())
    _, trainer = train(leantrainer.make_lean(OwnLoss), cap(46))
    assert "dropout" in str(trainer.lean_report())
    update, _ = train(leantrainer.Trainer, cap(62))  # on a GPU, the whole batch fails in backward
    assert update.isfinite().all() and update.any()


def check_on_the_host(folder):
    check(folder, "gated", lambda _: contextlib.nullcontext())  # warms the libraries up
    for case in CASES:
        check(folder, case, lambda mib: memory_cap(mib * MIB))
    check_dropout(folder, lambda mib: memory_cap(mib * MIB))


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


@pytest.mark.gpu
def test_dropout_keeps_stocks_masks_where_it_can_and_otherwise_says_so(tmp_path):
    plugs = plugs_for_gaps()
    check_dropout(tmp_path, room)
    del plugs
