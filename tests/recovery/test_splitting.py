import itertools
import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from transformers.modeling_outputs import SequenceClassifierOutput

import leantrainer
from experiments import (
    TASKS,
    VOCAB,
    arguments,
    assert_all_fused,
    assert_same_outputs,
    carries_no_hooks,
    flat_weights,
    task,
)
from leantrainer import LeanConfig
from scarcity import (
    PATCHES,
    STYLES,
    after,
    fail,
    fail_at,
    fail_at_operation,
    first_layer,
    limit_rows,
    plans_of,
    train_both,
)

SEVEN = {"per_device_train_batch_size": 7}


@pytest.mark.parametrize(("accumulation", "style"), zip([1, 2, 2], STYLES, strict=True))
@pytest.mark.parametrize("name", sorted(TASKS))
def test_micro_batches_give_the_whole_batchs_update(tmp_path, name, accumulation, style, caplog):
    def squeeze(model):
        limit_rows(model, 2, in_backward=accumulation == 2)

    trainer = train_both(
        tmp_path,
        lambda: task(name),
        squeeze,
        style=style,
        gradient_accumulation_steps=accumulation,
        **SEVEN,
    )
    assert plans_of(trainer) == ["micro-batches of 2"]
    assert sum("Memory ran out" in line for line in caplog.messages) == 1


@pytest.mark.parametrize("name", ["causal", "tokens"])
@pytest.mark.parametrize(
    "options", [{}, {"label_smoothing_factor": 0.1}], ids=["plain", "smoothed"]
)
def test_rows_with_no_labels_and_a_first_row_that_misleads(tmp_path, name, options):
    def build():
        model, data = task(name)
        for example in data[::2]:
            example["labels"].fill_(-100)
        return model, data

    trainer = train_both(tmp_path, build, lambda model: limit_rows(model, 1), **SEVEN, **options)
    assert plans_of(trainer) == ["micro-batches of 1"]


def contrastive(outputs, labels, num_items_in_batch=None):
    return F.cross_entropy(
        outputs.logits @ outputs.logits.T, torch.arange(len(labels), device=labels.device)
    )


def weighted(outputs, labels, num_items_in_batch=None):
    return F.cross_entropy(
        outputs.logits, labels, torch.tensor([0.1, 1.0, 7.0], device=labels.device)
    )


def focal(outputs, labels, num_items_in_batch=None):
    losses = F.cross_entropy(outputs.logits, labels, reduction="none")
    return (losses * (1 - torch.exp(-losses))).mean()


def focal_over_items(outputs, labels, num_items_in_batch=None):
    return focal(outputs, labels) * len(labels) / num_items_in_batch


def penalized(outputs, labels, num_items_in_batch=None):
    loss = F.cross_entropy(outputs.logits, labels)
    loss += outputs.logits.square().mean()
    return loss


@pytest.mark.parametrize("vouches", [False, True])
@pytest.mark.parametrize("loss", [contrastive, weighted, focal, penalized])
def test_any_loss_is_split_inside_the_model(tmp_path, loss, vouches):
    trainer = train_both(
        tmp_path,
        lambda: task("single"),
        lambda model: limit_rows(model, 2),
        lean=LeanConfig(split_custom_loss=vouches),
        extra={"compute_loss_func": loss},
        **SEVEN,
    )
    assert plans_of(trainer) == ["micro-batches of 2 inside the layers"]


class Bodiless(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.mix, self.out = nn.Embedding(VOCAB, 8), nn.Linear(8, 8), nn.Linear(8, 3)

    def forward(self, input_ids):
        states = F.linear(self.embed(input_ids), self.mix.weight).tanh()
        return SequenceClassifierOutput(logits=self.out(states.mean(1)))


def train_bodiless(folder, loss, **options):
    def build():
        data = task("single")[1]
        return Bodiless(), data

    extra = {"compute_loss_func": loss}
    options |= SEVEN | {"remove_unused_columns": False}
    return train_both(folder, build, lambda model: limit_rows(model, 2), extra=extra, **options)


@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize("loss", [weighted, focal, penalized])
def test_a_model_without_a_backbone_is_split_when_vouched_for(tmp_path, loss, accumulation):
    lean = LeanConfig(split_custom_loss=True)
    trainer = train_bodiless(tmp_path, loss, lean=lean, gradient_accumulation_steps=accumulation)
    assert plans_of(trainer) == ["micro-batches of 2"]


def test_a_model_without_a_backbone_is_never_split_unasked(tmp_path):
    with pytest.raises(torch.OutOfMemoryError, match=r"(?s)not split.*split_custom_loss=True"):
        train_bodiless(tmp_path, contrastive)


def test_a_vouched_loss_that_is_itself_too_large_is_split_last(tmp_path):
    def hungry(outputs, labels, num_items_in_batch=None):
        if len(labels) > 2 and type(outputs.logits) is not torch.Tensor:
            fail()
        return focal_over_items(outputs, labels, num_items_in_batch)

    lean, extra = LeanConfig(split_custom_loss=True), {"compute_loss_func": hungry}
    trainer = train_both(tmp_path, lambda: task("single"), id, lean=lean, extra=extra, **SEVEN)
    assert plans_of(trainer) == ["micro-batches of 2"]


def test_a_term_that_a_hook_adds_is_not_split_with_the_loss(tmp_path):
    def build():
        model, data = task("single")

        def add_term(module, inputs, output):
            output.loss += output.logits.std()

        model.register_forward_hook(add_term)
        return model, data

    trainer = train_both(tmp_path, build, lambda model: limit_rows(model, 2))
    assert plans_of(trainer) == ["micro-batches of 2 inside the layers"]


def hooked(hook):
    model, data = task("single")
    first_layer(model).register_forward_hook(hook)
    return model, data


@pytest.mark.parametrize("kind", ["looks", "returns", "edits", "gradient", "collects"])
def test_a_hook_inside_a_layer_never_sees_micro_batches(tmp_path, kind):
    collected = []
    hooks = {
        "looks": lambda *_: None,
        "returns": lambda _, inputs, output: output - output.mean(0),
        "edits": lambda _, inputs, output: output.sub_(output.mean(0)).data_ptr() and None,
        "gradient": lambda _, inputs, out: out.register_hook(lambda g: g / g.norm()) and None,
        "collects": lambda _, inputs, output: collected.append(len(output)),
    }
    model, data = hooked(hooks[kind])
    before = flat_weights(model)
    limit_rows(model, 2)
    with pytest.raises(torch.OutOfMemoryError, match="split_custom_loss=True"):
        leantrainer.Trainer(model, arguments(tmp_path), train_dataset=data).train()
    assert torch.equal(flat_weights(model), before)


def test_balanced_experts_are_split_inside_the_model(tmp_path):
    experts = {"family": "Mixtral", "num_local_experts": 4, "output_router_logits": True}
    trainer = train_both(tmp_path, lambda: task("causal", **experts), lambda m: limit_rows(m, 2))
    assert plans_of(trainer) == ["micro-batches of 2 inside the layers"]


def test_batch_norm_in_a_backbone_is_checkpointed_and_moves_once(tmp_path):
    def build():
        torch.manual_seed(0)
        config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8, 8], depths=[1, 1])
        data = [{"pixel_values": torch.randn(3, 16, 16), "labels": i % 2} for i in range(8)]
        return transformers.ResNetForImageClassification(config), data

    def squeeze(model):
        calls, convolve = itertools.count(1), F.conv2d
        fragile = lambda *args: fail() if next(calls) == 4 else convolve(*args)  # noqa: E731
        PATCHES.enter_context(mock.patch.object(F, "conv2d", fragile))

    trainer = train_both(tmp_path, build, squeeze, learning_rate=0.01)
    assert plans_of(trainer) == ["the whole batch with checkpointing"]


class Normed(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.out = nn.Embedding(VOCAB, 2048), nn.Linear(2048, 3)
        self.layers = nn.ModuleList(
            nn.Sequential(nn.BatchNorm1d(9), nn.Dropout(0.3), nn.Tanh()) for _ in range(2)
        )

    def forward(self, input_ids, labels):
        hidden = self.embed(input_ids)
        for layer in self.layers:
            hidden = layer(hidden)
        return (F.cross_entropy(self.out(hidden.transpose(1, 2).square().mean(2)), labels),)


@pytest.mark.parametrize("failing_pass", [1, 2])
def test_batch_norm_and_dropout_in_a_vouched_step_are_rewound_exactly(tmp_path, failing_pass):
    trainer = train_both(
        tmp_path,
        lambda: (task("single")[1], Normed())[::-1],
        lambda model: fail_at(model.out, failing_pass),
        lean=LeanConfig(fuse_head=False, split_custom_loss=True),
        gradient_accumulation_steps=2,
        learning_rate=0.01,
    )
    assert plans_of(trainer) == ["the whole batch with checkpointing"]
    assert not any("forward" in vars(layer) for layer in trainer.model.layers)


@pytest.mark.parametrize("seed", range(16))
def test_a_failure_at_any_operation_of_a_step(tmp_path, seed):
    rng = random.Random(seed)
    name = rng.choice(["tied", "masked", "seq2seq", "multi", "tokens"])
    lean = LeanConfig(split_custom_loss=seed % 2 == 0)

    def squeeze(model):
        fail_at_operation(rng.randint(1, 500))

    trainer = train_both(
        tmp_path, lambda: task(name), squeeze, lean=lean, gradient_accumulation_steps=3
    )
    assert len(plans_of(trainer)) == 1
    assert trainer.state.global_step == 3
    assert carries_no_hooks(trainer.model) and not trainer.model.is_gradient_checkpointing


def test_one_long_batch_does_not_slow_the_short_ones(tmp_path):
    model, data = task("causal", examples=6)
    batches = [
        {key: value.repeat(4, 3 if index in (1, 4) else 1) for key, value in item.items()}
        for index, item in enumerate(data)
    ]
    seen = []

    def limit(output):
        seen.append(tuple(output.shape[:2]))
        if output.shape[:2].numel() > 60:
            fail()

    after(first_layer(model), limit)
    args = arguments(tmp_path, per_device_train_batch_size=1, max_steps=12)
    trainer = leantrainer.Trainer(model, args, lambda items: items[0], batches)
    trainer.train()
    assert (seen.count((4, 9)), seen.count((4, 27)), seen.count((2, 27)), len(seen)) == (
        8,
        1,
        8,
        17,
    )
    assert_all_fused(trainer)


@pytest.mark.parametrize("name", sorted(TASKS))
def test_prediction_in_micro_batches_gives_stocks_outputs(tmp_path, name):
    model, data = task(name)
    args = arguments(
        tmp_path, per_device_eval_batch_size=9, eval_do_concat_batches=name != "single"
    )
    expected = transformers.Trainer(model, args).predict(data)
    trainer = leantrainer.Trainer(model, args)
    seen = limit_rows(model, 3)
    for _ in range(2):
        found = trainer.predict(data)
        assert_same_outputs(found[:2], expected[:2])
        assert found.metrics["test_loss"] == pytest.approx(expected.metrics["test_loss"], rel=1e-5)
    assert [rows for rows in seen if rows > 3] == [9, 5]
    assert bool(trainer.lean_report().fallbacks) == (name == "spans")


def test_auto_find_batch_size_is_not_set_off_by_evaluation(tmp_path):
    model, data = task("single")
    seen = limit_rows(model, 4)
    args = arguments(
        tmp_path,
        auto_find_batch_size=True,
        per_device_eval_batch_size=14,
        eval_strategy="steps",
        eval_steps=2,
    )
    trainer = leantrainer.Trainer(model, args, train_dataset=data, eval_dataset=data)
    trainer.train()
    assert seen[:9] == [4, 4, 14, 7, 4, 4, 4, 2, 4]
    assert trainer._train_batch_size == 4
