"""A step that is known to fit does no work that grows with the model, beyond its layers' calls."""

import pytest
import torch
import transformers

import leantrainer
from experiments import arguments, task
from scarcity import schedules_of


class OwnLoss(leantrainer.Trainer):
    def compute_loss(self, model, inputs, **_):
        return model(**inputs).loss


@pytest.mark.parametrize("cls", [leantrainer.Trainer, OwnLoss])
def test_a_later_step_walks_the_model_no_more_than_stocks(tmp_path, monkeypatch, cls):
    walks, named_modules = [0], torch.nn.Module.named_modules

    def counted(*args, **kwargs):
        walks[-1] += 1
        return named_modules(*args, **kwargs)

    class NextStep(transformers.TrainerCallback):
        def on_step_end(self, *_, **kwargs):
            walks.append(0)

    def modules_visited(cls):
        model, data = task("causal", num_hidden_layers=4)
        args = arguments(tmp_path, max_steps=4)
        trainer = cls(model, args, train_dataset=data, callbacks=[NextStep()])
        trainer.train()
        return trainer, walks[-2]

    monkeypatch.setattr(torch.nn.Module, "named_modules", counted)
    (_, expected), (trainer, found) = map(modules_visited, (transformers.Trainer, cls))
    assert 0 < found <= expected and not schedules_of(trainer)
