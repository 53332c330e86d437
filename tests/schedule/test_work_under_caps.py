"""What a shortage costs under real caps, in counted matrix work, with failed attempts included."""

import gc
import re

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

import leantrainer
from child_process import run_in_child
from experiments import arguments, assert_near, flat_weights, long_task
from process_memory import memory_cap, private_bytes

pytestmark = [pytest.mark.large, pytest.mark.cpu_only("they cap the host's memory")]
PLENTY = 2**33


class OwnLoss(transformers.Trainer):
    def compute_loss(self, model, inputs, **_):
        return model(**inputs).loss


class Meter(TorchDispatchMode):
    work = peak = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs or {})
        if formula := flop_registry.get(func.overloadpacket):
            self.work += formula(*args, **kwargs or {}, out_val=result)
        self.peak = max(self.peak, private_bytes())
        return result


def trainer_of(folder, cls, rows=8, length=128, layers=12, examples=None, **options):
    shape = {"width": 512, "hidden_size": 64, "num_attention_heads": 2, "head_dim": 32}
    model, data = long_task("causal", examples or rows, length, layers, **shape)
    for example in data:
        example["labels"] = example["input_ids"]
    args = arguments(
        folder, per_device_train_batch_size=rows, max_steps=2, learning_rate=0.01, **options
    )
    return cls(model, args, train_dataset=data)


def run(trainer, room=PLENTY):
    """The update, the matrix work and the peak."""
    before = flat_weights(trainer.model)
    gc.collect()
    with memory_cap(int(room)) as start, Meter() as meter:
        trainer.train()
    return flat_weights(trainer.model) - before, meter.work, meter.peak - start


def warm_up(folder):
    """So that imports and caches are no part of a measured peak."""
    run(trainer_of(folder, leantrainer.make_lean(OwnLoss), rows=2, layers=1))


def check_work(folder):
    warm_up(folder)
    expected, stock_work, peak = run(trainer_of(folder, OwnLoss))
    checkpointed_work = run(trainer_of(folder, OwnLoss, gradient_checkpointing=True))[1]
    for cls, checkpointing, share, most in (
        (OwnLoss, False, 0.8, 1.15),
        (OwnLoss, False, 0.2, 1.36),
        (transformers.Trainer, False, 0.8, 1.15),
        (transformers.Trainer, False, 0.2, 1.36),
        (OwnLoss, True, 3, 1.1),
        (OwnLoss, True, 0.25, checkpointed_work / stock_work),
    ):
        lean = leantrainer.make_lean(cls)
        trainer = trainer_of(folder, lean, gradient_checkpointing=checkpointing)
        update, work, _ = run(trainer, share * peak)
        print(cls.__name__, checkpointing, share, f"{work / stock_work:.3f}")
        assert_near(update, expected, 1e-3)
        assert work <= most * stock_work


def check_caps_around_stocks_peak(folder):
    warm_up(folder)
    uneven = {"rows": 5, "examples": 7, "layers": 4}
    for cls in (OwnLoss, transformers.Trainer):
        for checkpointing in (False, True):
            options = uneven | {"gradient_checkpointing": checkpointing}
            expected, _, peak = run(trainer_of(folder, cls, **options))
            for percent in range(94, 115, 4):
                trainer = trainer_of(folder, leantrainer.make_lean(cls), **options)
                assert_near(run(trainer, peak * percent / 100)[0], expected, 1e-3)


class MorePassesLater(transformers.Trainer):
    def compute_loss(self, model, inputs, **_):
        return sum(model(**inputs).loss for _ in range(1 + 3 * self.state.global_step))


def check_checkpointing_is_kept_in_reserve(folder):
    """The first step fits with nothing recomputed, and says nothing of the second."""
    warm_up(folder)
    one_pass = run(trainer_of(folder, OwnLoss, layers=6))[2]
    stock, lean = (
        trainer_of(folder, cls, layers=6, gradient_checkpointing=True)
        for cls in (MorePassesLater, leantrainer.make_lean(MorePassesLater))
    )
    assert_near(run(lean, 2 * one_pass)[0], run(stock, 2 * one_pass)[0], 1e-3)


def check_the_advised_length_runs(folder):
    warm_up(folder)

    def train(cls, length):
        model, data = long_task("single", 2, length, width=8192, max_position_embeddings=2048)
        args = arguments(folder, max_steps=2, per_device_train_batch_size=2)
        return run(leantrainer.make_lean(cls)(model, args, train_dataset=data), 64 * 2**20)[0]

    for cls in (transformers.Trainer, OwnLoss):
        with pytest.raises(torch.OutOfMemoryError) as caught:
            train(cls, 2048)
        advised = int(re.search(r"inputs to (\d+) tokens", str(caught.value))[1])
        del caught
        assert train(cls, advised).norm() > 0


@pytest.mark.parametrize(
    "check",
    [
        check_work,
        check_caps_around_stocks_peak,
        check_checkpointing_is_kept_in_reserve,
        check_the_advised_length_runs,
    ],
)
def test_under_real_caps(tmp_path, check):
    print(run_in_child(check, str(tmp_path)))
