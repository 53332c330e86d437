"""An optimizer step that does not fit."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import leantrainer
from experiments import arguments, task
from leantrainer.estimation.memory_tracker import MemoryTracker
from leantrainer.recovery.optimizer_step import try_room_for_adam
from scarcity import fail


class Counting(TorchDispatchMode):
    def __init__(self, tally):
        super().__init__()
        self.tally = tally

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        self.tally.on_result(operation, result)
        return result


def peak_of(work, weights):
    tally = MemoryTracker()
    tally.count_as("weights", [*weights, *(weight.grad for weight in weights)])
    with Counting(tally):
        work()
    return tally.usage().activations


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
@pytest.mark.parametrize("path", [{}, {"foreach": True}, {"foreach": False}, {"fused": True}])
@pytest.mark.parametrize(
    "settings", [{}, {"weight_decay": 0.1}, {"amsgrad": True}, {"maximize": True}]
)
def test_the_room_tried_is_what_adam_takes(tmp_path, kind, path, settings):
    place = arguments(tmp_path).device
    sizes = (3000, 5000, 9000, 1000, 8000, 7000, 20000)
    weights = [torch.nn.Parameter(torch.ones(size, device=place)) for size in sizes]
    for weight in weights[:-1]:  # the last one takes no part in the loss
        weight.grad = torch.ones_like(weight)
    groups = [{"params": weights[:2]}, {"params": weights[2:]}]
    optimizer = kind([group | settings for group in groups], **path)
    tried = peak_of(lambda: try_room_for_adam(optimizer), weights)
    step_counters = 64
    assert tried == pytest.approx(peak_of(optimizer.step, weights), abs=step_counters)


def trainer_whose_optimizer_fails(folder, monkeypatch, in_step):
    """In that step, Adam gets one weight's first moment and not its second."""
    model, data = task("single")
    args = arguments(folder, optim="adamw_torch", max_steps=3)
    trainer = leantrainer.Trainer(model, args, train_dataset=data)
    real_begin = torch.optim.AdamW._init_group

    def begin_group(optimizer, group, *lists):
        if trainer.state.global_step + 1 != in_step:
            return real_begin(optimizer, group, *lists)
        weight = group["params"][0]
        optimizer.state[weight].setdefault("exp_avg", torch.zeros_like(weight))
        return fail()

    monkeypatch.setattr(torch.optim.AdamW, "_init_group", begin_group)
    with pytest.raises(torch.OutOfMemoryError, match=r"(?s)optimizer's step.*Some weights may"):
        trainer.train()
    monkeypatch.undo()
    return trainer


def test_a_failed_first_step_leaves_no_state_and_can_be_started_again(tmp_path, monkeypatch):
    trainer = trainer_whose_optimizer_fails(tmp_path, monkeypatch, in_step=1)
    assert not trainer.optimizer.state
    assert trainer.train().global_step == 3


def test_a_failed_later_step_keeps_the_state_of_earlier_ones(tmp_path, monkeypatch):
    trainer = trainer_whose_optimizer_fails(tmp_path, monkeypatch, in_step=3)
    steps = [int(trainer.optimizer.state[weight]["step"]) for weight in trainer.model.parameters()]
    assert set(steps) == {2}
