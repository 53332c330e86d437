"""A trained head that is edited within a step gives stock's numbers, or an error that says why."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import leantrainer
from experiments import arguments, flat_weights, task
from scarcity import train_both


def cross_entropy(logits, ids):
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())


def by_hand(logits, ids):
    return -logits[:, :-1].log_softmax(-1).gather(-1, ids[:, 1:, None]).mean()


each_loss = pytest.mark.parametrize("score", [cross_entropy, by_hand])


def trainer_class(loss):
    class Custom(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            return loss(model, inputs["input_ids"])

    return Custom


def in_place(weight):
    weight.data.mul_(0.7)


def by_new_data(weight):
    weight.data = weight.data * 0.7


def by_torchs_utility(weight):
    nn.utils.vector_to_parameters(weight.detach().flatten() * 0.7, [weight])


def edited_then_swapped(weight):
    home = weight.data.clone()
    weight.data.add_(0.1 * home.sign())
    weight.data = home


@each_loss
@pytest.mark.parametrize("is_early", [True, False], ids=["before the loss", "before backward"])
@pytest.mark.parametrize("edit", [in_place, by_new_data, by_torchs_utility, edited_then_swapped])
def test_an_edit_through_data_gives_stocks_numbers(tmp_path, score, is_early, edit):
    def loss(model, ids):
        logits = model(ids).logits
        value = None if is_early else score(logits, ids)
        edit(model.lm_head.weight)
        return score(logits, ids) if is_early else value

    train_both(tmp_path, lambda: task("causal"), id, trainer_class(loss))


@each_loss
@pytest.mark.parametrize("restores_in_place", [True, False])
@pytest.mark.parametrize("frozen", [False, True])
def test_fgm_inside_compute_loss(tmp_path, score, restores_in_place, frozen):
    def build():
        model, data = task("tied")
        model.lm_head.requires_grad_(not frozen)
        return model, data

    def loss(model, ids):
        weight, clean = model.lm_head.weight, score(model(ids).logits, ids)
        slope = (
            weight.detach() if frozen else torch.autograd.grad(clean, weight, retain_graph=True)[0]
        )
        home = weight.data.clone()
        weight.data.add_(slope / slope.norm())
        attacked = score(model(ids).logits, ids)
        if restores_in_place:
            weight.data.copy_(home)
        else:
            weight.data = home
        return clean + attacked

    train_both(tmp_path, build, id, trainer_class(loss))


def test_an_edit_of_the_heads_input(tmp_path):
    def loss(model, ids):
        hidden = model.model(ids).last_hidden_state
        logits = model.lm_head(hidden)
        hidden.data.mul_(0.5)
        return cross_entropy(logits, ids)

    train_both(tmp_path, lambda: task("causal"), id, trainer_class(loss))


def negated(alias):
    alias.neg_()


def in_one_row(alias):
    alias[5, 3] += 1e-3


@each_loss
@pytest.mark.parametrize("edit", [negated, in_one_row])
@pytest.mark.parametrize("is_early", [True, False], ids=["before the loss", "before backward"])
def test_an_edit_through_an_early_alias_is_refused(tmp_path, score, edit, is_early):
    def loss(model, ids):
        logits = model(ids).logits
        value = None if is_early else score(logits, ids)
        edit(alias)
        edited.append(flat_weights(model))
        return score(logits, ids) if is_early else value

    (model, data), edited = task("causal"), []
    trainer = leantrainer.make_lean(trainer_class(loss))(
        model, arguments(tmp_path), train_dataset=data
    )
    alias = model.lm_head.weight.data
    with pytest.raises(RuntimeError, match=r"weights were edited.*alias.*fuse_head=False"):
        trainer.train()
    assert torch.equal(flat_weights(model), edited[0])


def test_an_edit_between_two_uses_that_is_undone_before_backward_is_refused(tmp_path):
    def loss(model, ids):
        logits = model(ids).logits
        total = logits.logsumexp(-1)
        alias.neg_()
        picked = logits.gather(-1, ids[..., None])
        alias.neg_()
        return total.mean() - picked.mean()

    model, data = task("causal")
    trainer = leantrainer.make_lean(trainer_class(loss))(
        model, arguments(tmp_path), train_dataset=data
    )
    alias = model.lm_head.weight.data
    with pytest.raises(RuntimeError, match="weights were edited"):
        trainer.train()


@each_loss
def test_a_penalty_on_the_gradient(tmp_path, score):
    def loss(model, ids):
        value = score(model(ids).logits, ids)
        (slope,) = torch.autograd.grad(value, model.model.norm.weight, create_graph=True)
        return value + 10 * slope.square().sum()

    def build():
        return task("tied", attn_implementation="eager")

    assert "double backward" in str(
        train_both(tmp_path, build, id, trainer_class(loss)).lean_report()
    )
