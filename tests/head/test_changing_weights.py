"""Weights that are changed, frozen or thawed between a head's call and the backward pass."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers

import leantrainer
from experiments import arguments, assert_all_fused, assert_near, task, weight_update
from gpus import PLACE


def divergence(logits, targets):
    return F.kl_div(logits.log_softmax(-1), targets.softmax(-1), reduction="batchmean")


def compare(folder, loss, prepare=lambda model: model):
    updates = []
    for base in (transformers.Trainer, leantrainer.Trainer):

        class Custom(base):
            def compute_loss(self, model, inputs, **_):
                return loss(model, self.teacher, inputs["input_ids"])

        model, data = task("causal")
        teacher = copy.deepcopy(model).to(PLACE)
        teacher.lm_head.weight.data *= -5
        model = prepare(model)
        trainer = Custom(model, arguments(folder, max_steps=2), train_dataset=data)
        trainer.teacher = teacher
        updates.append(weight_update(trainer))
    assert_near(updates[1], updates[0], 1e-4)
    return trainer


def through_data(weight):
    weight.data.mul_(0.5)


def by_new_data(weight):
    weight.data = weight.data * 0.5


def in_place(weight):
    weight.detach().mul_(0.5)


def by_a_fused_optimizer(weight):
    weight.grad = weight.detach().clone()
    torch.optim.SGD([weight], lr=0.5, fused=True).step()
    weight.grad = None


@pytest.mark.parametrize("is_early", [False, True])
@pytest.mark.parametrize("change", [through_data, by_new_data, in_place])
def test_a_teacher_that_changes_outside_no_grad(tmp_path, change, is_early):
    def loss(model, teacher, ids):
        targets = teacher(ids).logits.detach()
        if is_early:
            change(teacher.lm_head.weight)
        value = divergence(model(ids).logits, targets)
        change(teacher.lm_head.weight)
        return value

    assert_all_fused(compare(tmp_path, loss))


@pytest.mark.cpu_only("the virtual GPU has no fused optimizer")
@pytest.mark.parametrize("change", [through_data, by_new_data, by_a_fused_optimizer])
def test_a_teacher_within_the_model_that_changes_after_the_loss(tmp_path, change):
    def with_second_head(model):
        model.second = torch.nn.Linear(*model.lm_head.weight.shape[::-1])
        return model

    def loss(model, _, ids):
        hidden = model.model(ids).last_hidden_state
        value = divergence(model.lm_head(hidden), model.second(hidden).detach())
        change(model.second.weight)
        return value

    assert_all_fused(compare(tmp_path, loss, with_second_head))


def squared(logits, targets):
    return (logits - targets).square().mean() * 100


@pytest.mark.parametrize("distance", [divergence, squared])
def test_a_head_keeps_the_gradient_that_it_had_when_it_ran(tmp_path, distance):
    def loss(model, _, ids):
        logits = model(ids).logits
        model.lm_head.requires_grad_(False)
        targets = model(ids.flip(1)).logits
        first = distance(logits, targets)
        model.lm_head.requires_grad_(True)
        return first + distance(targets * 2, logits)

    compare(tmp_path, loss)


def test_a_loss_taken_while_the_adapter_is_disabled(tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, target_modules=["lm_head"], init_lora_weights=False)

    def loss(model, _, ids):
        logits = model(ids).logits
        with model.disable_adapter():
            return divergence(logits, model(ids).logits)

    assert_all_fused(compare(tmp_path, loss, lambda model: peft.get_peft_model(model, config)))


def test_a_teacher_in_inference_mode(tmp_path):
    def loss(model, teacher, ids):
        with torch.inference_mode():
            targets = teacher(ids).logits[ids > 5]
        return divergence(model(ids).logits[ids > 5], targets)

    assert_all_fused(compare(tmp_path, loss))
