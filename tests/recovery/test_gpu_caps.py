"""torch's own allocator runs out: stock dies, and ours gives uncapped stock's result."""

import contextlib
import gc
import re

import pytest
import torch
import transformers

import leantrainer
from experiments import (
    DROPOUT,
    arguments,
    assert_all_fused,
    assert_near,
    assert_same_prediction,
    averaging,
    long_task,
    weight_update,
)
from gpus import MIB, bytes_in_tensors, never_used, room
from leantrainer.base.sizes import parse_size
from scarcity import plans_of

pytestmark = pytest.mark.gpu
STOCK, LEAN = transformers.Trainer, leantrainer.Trainer
ALLOCATORS_ERROR = "CUDA out of memory. Tried to allocate"


def oversized(name, rows=32):
    """Each of its feed-forward activations takes 32 MiB at 32 rows."""
    return long_task(name, rows, 64, width=4096)


def trainer_of(cls, folder, model, data, rows, **options):
    sizes = {"per_device_train_batch_size": rows, "per_device_eval_batch_size": rows}
    args = arguments(folder, **sizes | {"max_steps": 1, "learning_rate": 0.01} | options)
    return cls(model, args, train_dataset=data)


def train_under_a_cap(folder, build, rows, mib, cls=LEAN, **options):
    expected = weight_update(averaging(trainer_of(STOCK, folder, *build(), rows, **options)))
    with room(mib), pytest.raises(torch.OutOfMemoryError, match=ALLOCATORS_ERROR):
        trainer_of(STOCK, folder, *build(), rows, **options).train()
    with room(mib):
        lean = trainer_of(cls, folder, *build(), rows, **options)
        update = weight_update(lean)
    print(plans_of(lean), f"{(update - expected).norm() / expected.norm():.1e}")
    assert_near(update, expected)
    return lean


def assert_only_split(trainer):
    plans = plans_of(trainer)
    assert plans and all(re.fullmatch(r"micro-batches of \d+", plan) for plan in plans), plans


@pytest.fixture(params=["first use", "checked before"])
def _each_start(request, tmp_path):
    is_first = request.param == "first use"
    with never_used() if is_first else contextlib.nullcontext():
        if not is_first:
            model, data = long_task("causal", 2, 8)
            trainer = trainer_of(LEAN, tmp_path, model, data, 2)
            trainer.train()
            trainer.predict(data)
        yield


@pytest.mark.usefixtures("_each_start")
@pytest.mark.parametrize("name", ["causal", "single"])
def test_a_first_batch_that_is_too_large_is_split(tmp_path, name):
    lean = train_under_a_cap(tmp_path, lambda: oversized(name), 32, 84, max_steps=2)
    assert_only_split(lean)
    assert_all_fused(lean)


@pytest.mark.usefixtures("_each_start")
@pytest.mark.parametrize("name", ["causal", "single"])
def test_a_first_prediction_batch_that_is_too_large_is_split(tmp_path, name):
    model, data = oversized(name, 64)
    stock, lean = (trainer_of(cls, tmp_path, model, data, 64) for cls in (STOCK, LEAN))
    expected = stock.predict(data)
    with room(84), pytest.raises(torch.OutOfMemoryError, match=ALLOCATORS_ERROR):
        stock.predict(data)
    with room(84):
        assert_same_prediction(lean.predict(data), expected, 1e-4)
    assert_only_split(lean)
    assert_all_fused(lean)


@pytest.mark.parametrize("gpus", [1, pytest.param(2, marks=pytest.mark.two_gpus)])
def test_a_deep_model_is_checkpointed_and_drops_the_same_units(tmp_path, gpus):
    def build():  # one row for each GPU, which cannot be split
        return long_task("single", gpus, 512, layers=8, width=4096, **DROPOUT["single"])

    assert "checkpointing" in plans_of(train_under_a_cap(tmp_path, build, 1, 84))[-1]


def test_a_very_deep_model_is_offloaded(tmp_path):
    """Even the inputs of its layers, which checkpointing keeps, do not fit."""

    def build():
        shape = {"hidden_size": 64, "num_attention_heads": 1, "initializer_range": 0.02}
        model, data = long_task("single", 128, 64, layers=40, width=32, **shape)
        # The user's hook keeps the backbone from being split or run again.
        model.bert.pooler.register_forward_hook(lambda module, inputs, output: output * 2)
        return model, data

    assert "offloading" in plans_of(train_under_a_cap(tmp_path, build, 128, 100))[-1]


@pytest.mark.parametrize("gpus", [1, pytest.param(2, marks=pytest.mark.two_gpus)])
@pytest.mark.parametrize("precision", [{}, {"fp16": True}], ids=["fp32", "fp16"])
def test_any_loss_is_split_inside_the_model(tmp_path, gpus, precision):
    """Under DataParallel each replica splits its own share."""

    def in_batch_negatives(outputs, labels, num_items_in_batch=None):
        scores = outputs.logits @ outputs.logits.T
        return torch.nn.functional.cross_entropy(scores, torch.arange(len(labels)).to(labels)) / 99

    def trainer(cls):
        model, data = oversized("single", 32 * gpus)
        args = arguments(tmp_path, per_device_train_batch_size=32, max_steps=1, **precision)
        return cls(model, args, train_dataset=data, compute_loss_func=in_batch_negatives)

    expected = weight_update(trainer(STOCK))
    with room(48), pytest.raises(torch.OutOfMemoryError):
        trainer(STOCK).train()
    with room(48):
        assert_near(weight_update(lean := trainer(LEAN)), expected, 5e-3 if precision else 1e-3)
    assert "inside the layers" in plans_of(lean)[-1]


@pytest.mark.parametrize("gpus", [1, pytest.param(2, marks=pytest.mark.two_gpus)])
def test_the_error_says_that_more_is_needed_than_is_free_and_keeps_nothing(tmp_path, gpus):
    trainer = trainer_of(LEAN, tmp_path, *long_task("single", gpus, 512, width=16384), 1)
    gc.collect()
    held = bytes_in_tensors()
    with room(32), pytest.raises(torch.OutOfMemoryError) as kept_like_a_notebook_does:
        trainer.train()
    assert bytes_in_tensors() - held < MIB
    message = str(kept_like_a_notebook_does.value)
    sizes = re.search(r"needs about (.*?) or more, and (.*?) of", message).groups()
    needed, free = (parse_size(size, "size") for size in sizes)
    assert needed > free, message


@pytest.mark.two_gpus
def test_auto_find_batch_size_finishes_on_two_gpus(tmp_path):
    for cls in (STOCK, LEAN):
        with room(84):
            model, data = oversized("single", 64)
            trainer = trainer_of(cls, tmp_path, model, data, 32, auto_find_batch_size=True)
            assert weight_update(trainer).any()
            assert trainer.state.global_step == 1
            assert cls is LEAN or trainer._train_batch_size < 64
            del model, trainer
