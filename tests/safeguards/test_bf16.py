"""A run in bf16 on a GPU without it is told of fp16=True, and is never advised bf16."""

import math

import pytest
import torch

import leantrainer
from experiments import arguments, task
from scarcity import fail_times

pytestmark = pytest.mark.virtual_gpu("it must be a T4")


def trainer_for(folder, dtype, **options):
    model, data = task("single")
    args = arguments(folder, max_steps=2, **options)
    return leantrainer.Trainer(model.to(dtype), args, train_dataset=data)


@pytest.mark.parametrize(
    ("dtype", "options", "advice"),
    [
        (torch.float32, {"bf16": True}, "Set fp16=True, in place of bf16=True"),
        (torch.bfloat16, {}, "Set fp16=True, which also works on bf16 weights"),
        (torch.bfloat16, {"fp16": True}, None),
        (torch.float32, {}, None),
    ],
)
def test_it_is_said_once_and_in_the_error(tmp_path, caplog, dtype, options, advice):
    trainer = trainer_for(tmp_path, dtype, **options)
    trainer.train()
    trainer.evaluate(trainer.train_dataset)
    fail_times(trainer.model, 99)
    with pytest.raises(torch.OutOfMemoryError) as caught:
        trainer.train()
    said = [line for line in caplog.messages if "fp16=True" in line]
    if advice is None:
        assert not said and "fp16=True" not in str(caught.value)
    else:
        assert len(said) == 1 and advice in said[0] and said[0] in str(caught.value)


def test_a_gpu_that_has_bf16_hears_nothing(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _=None: (8, 0))
    trainer_for(tmp_path, torch.bfloat16).train()
    assert not any("fp16=True" in line for line in caplog.messages)


def test_an_overflow_of_fp16_is_not_advised_bf16(tmp_path):
    trainer = trainer_for(tmp_path, torch.float32, fp16=True)
    trainer.args.max_steps = 4
    trainer.compute_loss_func = lambda outputs, *_, **__: outputs.logits.sum() * math.inf
    with pytest.raises(FloatingPointError, match="Use fp32,"):
        trainer.train()
