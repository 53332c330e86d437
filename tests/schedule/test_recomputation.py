"""Whatever the user's code changes after a layer has run, backward sees that run again."""

import random
import threading
import types
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import leantrainer
from experiments import VOCAB, arguments, flat_weights, task
from leantrainer.schedule.offloading import Offloader
from scarcity import after, first_layer, no_room, schedules_of, train_both


def own(loss):
    class Custom(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            return loss(model, inputs["input_ids"], inputs["labels"])

    return Custom


def edits_the_mask(model, ids, labels):
    mask = torch.ones(len(ids), 1, 9, 9, dtype=torch.bool, device=ids.device).tril()
    first = model(ids, attention_mask=mask, labels=labels).loss
    mask[:, :, 4:, 1:4] = False
    return first + model(ids, attention_mask=mask, labels=labels).loss


def chooses_a_kernel(model, ids, labels):
    with sdpa_kernel(SDPBackend.MATH):
        return model(ids, labels=labels).loss


def switches_attention(model, ids, labels):
    model.set_attn_implementation("eager")
    loss = model(ids, labels=labels).loss
    model.set_attn_implementation("sdpa")
    return loss


def carries_a_cache(model, ids, labels):
    first = model(ids[:, :4], use_cache=True)
    second = model(ids[:, 4:], past_key_values=first.past_key_values, labels=ids[:, 4:])
    return second.loss + first.logits.square().mean()


def scales_attentions_gradients(model, ids, labels):
    model.set_attn_implementation("eager")
    outputs = model(ids, labels=labels, output_attentions=True)
    assert len(outputs.attentions) == 3
    for attention in outputs.attentions:
        attention.register_hook(lambda gradient: 5 * gradient)
    return outputs.loss


@pytest.mark.parametrize(
    ("loss", "is_split"),
    [
        (edits_the_mask, True),
        (chooses_a_kernel, True),
        (switches_attention, True),
        (carries_a_cache, True),
        (scales_attentions_gradients, False),
    ],
)
def test_stocks_update_under_the_leanest_schedule(tmp_path, loss, is_split):
    def build():
        return task("causal", family="Mistral", sliding_window=3, num_hidden_layers=3)

    trainer = train_both(tmp_path, build, no_room, own(loss), max_steps=2)
    schedule = schedules_of(trainer)[-1]
    assert schedule.recomputed and bool(schedule.layer_rows) == is_split


def test_a_patch_that_is_gone_by_backward_is_refused(tmp_path):
    def loss(model, ids, labels):
        with mock.patch.object(F, "silu", lambda states, inplace=False: F.gelu(states)):
            return model(ids, labels=labels).loss

    assert_refused(tmp_path, loss, "computed something else")


@pytest.mark.parametrize("has_gradient", [(True, False), (False, True)])
def test_two_passes_from_one_seed_draw_the_same_masks(tmp_path, has_gradient):
    def loss(model, ids, labels):
        losses = []
        for is_on in has_gradient:
            torch.manual_seed(1)
            with torch.set_grad_enabled(is_on):
                losses.append(model(ids, labels=labels).loss)
        assert losses[0].item() == pytest.approx(losses[1].item(), rel=1e-5)
        return sum(losses)

    model, data = task("causal", attention_dropout=0.5)
    trainer = leantrainer.make_lean(own(loss))(model, arguments(tmp_path), train_dataset=data)
    no_room(model)
    trainer.train()
    assert schedules_of(trainer)[0].recomputed


def test_layers_that_edit_their_input_are_not_recomputed(tmp_path):
    class Stacked(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(VOCAB, 8)
            blocks = (nn.Sequential(nn.ReLU(inplace=True), nn.Linear(8, 8)) for _ in range(3))
            self.blocks = nn.Sequential(*blocks)

        def forward(self, input_ids):
            return (self.blocks(self.embed(input_ids)).square().mean(),)

    def build():
        data = task("causal")[1]
        return Stacked(), data

    assert not any(item.recomputed for item in schedules_of(train_both(tmp_path, build, no_room)))


def frozen_embeddings():
    model, data = task("single")
    model.bert.embeddings.requires_grad_(False)
    model.enable_input_require_grads = lambda: None
    return model, data


def balanced_experts():
    options = {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 1.0}
    return task("causal", family="Mixtral", **options)


@pytest.mark.parametrize("build", [frozen_embeddings, balanced_experts])
def test_what_a_reentrant_checkpoint_gives_no_gradient_gets_none(tmp_path, build):
    options = {"gradient_checkpointing_kwargs": {"use_reentrant": True}}
    train_both(tmp_path, build, lambda _: None, gradient_checkpointing=True, **options)


def test_a_cache_that_the_layers_write_in_place(tmp_path):
    def loss(model, ids, labels):
        cache = transformers.StaticCache(model.config, max_cache_len=9)
        with torch.no_grad():
            model(ids[:, :4], past_key_values=cache, use_cache=True)
        return model(ids[:, 4:], past_key_values=cache, use_cache=True, labels=ids[:, 4:]).loss

    trainer = train_both(tmp_path, lambda: task("causal"), no_room, own(loss), max_steps=2)
    assert schedules_of(trainer)[0].recomputed


def assert_refused(folder, loss, words):
    model, data = task("causal")
    trainer = leantrainer.make_lean(own(loss))(model, arguments(folder), train_dataset=data)
    before = flat_weights(model.lm_head)
    no_room(model)
    with pytest.raises(RuntimeError, match=words):
        trainer.train()
    assert torch.equal(flat_weights(model.lm_head), before)


def nudges_an_input(model, embeds, mask):
    embeds.detach().numpy()[-1, -1, -1] += 1e-4


def swaps_two_tokens(model, embeds, mask):
    values = embeds.detach().numpy()
    values[-1, [-1, -2]] = values[-1, [-2, -1]]


def moves_a_mask(model, embeds, mask):
    mask.numpy()[-1, 0, 3, 3:5] = False, True


def nudges_a_weight(model, embeds, mask):
    first_layer(model).weight.detach().numpy()[0, 0] += 1e-4


@pytest.mark.cpu_only("NumPy shares only the host's memory")
@pytest.mark.parametrize("edit", [nudges_an_input, swaps_two_tokens, moves_a_mask, nudges_a_weight])
def test_an_edit_through_numpy_before_a_recomputation_is_refused(tmp_path, edit):
    def loss(model, ids, labels):
        embeds = model.get_input_embeddings()(ids)
        mask = torch.ones(len(ids), 1, 9, 9, dtype=torch.bool).tril()
        result = model(inputs_embeds=embeds, attention_mask=mask, labels=labels).loss
        edit(model, embeds, mask)
        return result

    assert_refused(tmp_path, loss, "changed (in place before|between its forward pass and) backw")


@pytest.mark.parametrize(
    "ask",
    [
        lambda loss, keys: keys.register_hook(lambda gradient: 2 * gradient),
        lambda loss, keys: keys.retain_grad(),
        lambda loss, keys: torch.autograd.grad(loss + keys.sum(), keys),
        lambda loss, keys: torch.autograd.grad(loss, inputs=[keys], allow_unused=True),
        lambda loss, keys: ((loss + keys.sum()).backward(inputs=[keys]), keys.grad),
    ],
)
def test_the_gradient_of_a_split_layers_cache_is_refused(tmp_path, ask):
    def loss(model, ids, labels):
        outputs = model(ids, labels=labels, use_cache=True)
        ask(outputs.loss, outputs.past_key_values.layers[0].keys)
        return outputs.loss

    assert_refused(tmp_path, loss, "gradient of its key-value cache")


@pytest.mark.cpu_only("backward runs in the caller's thread only there")
def test_backward_in_two_threads_leaves_the_random_streams_alone(tmp_path):
    """As under DataParallel. Unless it is kept out, the second ends last, on rewound streams."""
    inside = {"first": threading.Event(), "second": threading.Event()}
    first_is_done, states = threading.Event(), []

    def pause(_):
        name = threading.current_thread().name
        if name in inside and not inside[name].is_set():
            inside[name].set()
            (inside["second"] if name == "first" else first_is_done).wait(0.3)

    class TwoThreads(leantrainer.Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            losses = [model(**inputs).loss for _ in inside]
            random.random(), torch.rand(())
            states.append((random.getstate(), torch.get_rng_state().tolist()))
            first, second = (
                threading.Thread(target=loss.backward, name=name)
                for loss, name in zip(losses, inside, strict=True)
            )
            first.start()
            assert inside["first"].wait(60)
            second.start()
            first.join()
            first_is_done.set()
            second.join()
            states.append((random.getstate(), torch.get_rng_state().tolist()))
            return losses[0].detach()

    model, data = task("causal", num_hidden_layers=1)
    after(first_layer(model), pause)
    no_room(model)
    args = arguments(tmp_path, max_steps=1, per_device_train_batch_size=1)
    TwoThreads(model, args, train_dataset=data).train()
    assert inside["second"].is_set() and states[0] == states[1]


def test_opening_the_store_may_itself_ask_for_an_offload():
    """Its rings can run out of memory, and the answer to that is to offload."""
    tensor, nested = torch.ones(2**16), []

    def open_store():
        nested.append(offloader.takes(tensor))
        return types.SimpleNamespace(put=lambda raw: raw.clone)

    offloader = Offloader(tensor.device, open_store)
    assert torch.equal(offloader.send_away(tensor)(), tensor)
    assert nested == [False] and offloader.takes(tensor)
