"""Models and losses for which a saving would be wrong in a way that is hard to see."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.utils.checkpoint import checkpoint

import leantrainer
from experiments import (
    BERT,
    DROPOUT,
    PADDED,
    VOCAB,
    arguments,
    assert_near,
    padded_task,
    task,
    weight_update,
)
from layers.fused_steps import build, with_lora
from scarcity import train_both

pytestmark = pytest.mark.usefixtures("packed_at_any_size")


def with_loss(loss):
    class OwnLoss(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            return loss(self, model, inputs)

    return OwnLoss


def with_one_prompt(name):
    model, data = task(name)
    for example in data:
        example["input_ids"][:5] = 7
    return model, data


def test_an_encoder_whose_attention_starts_at_zero_is_not_taken_for_causal(tmp_path):
    def build():
        model, data = with_one_prompt("single")
        for layer in model.bert.encoder.layer:
            torch.nn.init.zeros_(layer.attention.output.dense.weight)
        return model, data

    assert "shared prefix" not in train_both(tmp_path, build, id).lean_report().skipped


def test_another_attention_in_mid_run_is_probed_again(tmp_path):
    def loss(trainer, model, inputs):
        if trainer.state.global_step == 2:
            model.set_attn_implementation("eager")
        return model(**inputs).loss

    train_both(tmp_path, lambda: padded_task("causal", "left"), id, with_loss(loss), max_steps=4)


def test_a_model_that_is_causal_in_one_pass_and_not_in_the_next(tmp_path):
    def loss(_, model, inputs):
        total = 0
        for is_causal in (True, False):
            for holder in (model.config, *(layer.self_attn for layer in model.model.layers)):
                holder.is_causal = is_causal
            total += model(**inputs).loss
        return total

    trainer = train_both(tmp_path, lambda: with_one_prompt("causal"), id, with_loss(loss))
    assert trainer.lean_report().skipped["shared prefix"]


def test_a_backbone_that_pools_a_masked_position_keeps_its_padding(tmp_path):
    def build():
        _, data = padded_task("single")
        config = transformers.CLIPTextConfig(
            **BERT | {"max_position_embeddings": PADDED, "eos_token_id": 0, "bos_token_id": 1}
        )
        return transformers.CLIPTextModel(config), data

    def loss(_, model, inputs):
        return model(inputs["input_ids"], inputs["attention_mask"]).pooler_output[:, 0].mean()

    assert not train_both(tmp_path, build, id, with_loss(loss)).lean_report().skipped


def test_a_checkpoint_around_the_backbone(tmp_path):
    def loss(_, model, inputs):
        ids, mask = inputs["input_ids"], inputs["attention_mask"]
        states = checkpoint(lambda: model.bert(ids, mask)[0], use_reentrant=False)
        return states[:, 0, 0].square().mean()

    trainer = train_both(tmp_path, lambda: padded_task("single"), id, with_loss(loss))
    assert trainer.lean_report().skipped["padding"]


@pytest.mark.parametrize("keeps_states", [False, True])
def test_a_second_pass_with_the_same_seed_has_the_same_dropout(tmp_path, keeps_states):
    differences = []

    def loss(trainer, model, inputs):
        ids, mask = inputs["input_ids"], inputs["attention_mask"]
        with torch.no_grad(), torch.random.fork_rng([0] if ids.is_cuda else []):
            first = model.bert(ids, mask)[0]
        trainer.kept = first if keeps_states else None
        second = model.bert(ids, mask)[0]
        differences.append((first[:, 0] - second[:, 0]).abs().max().item())
        return second[:, 0, 0].square().mean()

    model, data = padded_task("single", **DROPOUT["single"])
    trainer = leantrainer.make_lean(with_loss(loss))(model, arguments(tmp_path), train_dataset=data)
    trainer.train()
    assert max(differences) < 1e-5
    assert bool(trainer.lean_report().skipped) != keeps_states


def ban_a_word(outputs, _):
    outputs.logits[:, :, 3] = -1e4


def sharpen_a_view(outputs, _):
    outputs.logits[:, :-1].mul_(2)


def look_at_a_gradient(outputs, score):
    outputs.hidden_states[0].retain_grad()
    (gradient,) = torch.autograd.grad(score(), outputs.hidden_states[1], retain_graph=True)
    return gradient.square().sum()


@pytest.mark.parametrize("act", [ban_a_word, sharpen_a_view, look_at_a_gradient])
def test_a_loss_that_begins_something_new_in_mid_run(tmp_path, act):
    def loss(trainer, model, inputs):
        labels = inputs.pop("labels")
        outputs = model(**inputs, output_hidden_states=True)

        def score():
            return F.cross_entropy(outputs.logits[:, :-1].mT, labels[:, 1:])

        weight = act(outputs, score) if trainer.state.global_step == 2 else None
        return score() * (1 if weight is None else 1 + weight)

    trainer = train_both(tmp_path, lambda: padded_task("causal"), id, with_loss(loss))
    assert trainer.lean_report().skipped["padding"]


def test_a_bias_for_each_row_and_head_is_checked_whole(tmp_path):
    def build():
        _, data = padded_task("causal")
        torch.manual_seed(0)
        sizes = {"vocab_size": VOCAB, "hidden_size": 16, "n_layer": 1, "n_head": 2}
        return transformers.BloomForCausalLM(transformers.BloomConfig(**sizes)), data

    assert train_both(tmp_path, build, id).lean_report().skipped["padding"] == 3


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("family", ["Llama", "Bloom"])  # packed whole, and in its linear modules
def test_stocks_checkpoint_repeats_a_layer_as_it_was_packed(tmp_path, family, reentrant):
    def update(**options):
        model = with_lora(build(family, attn_implementation="eager"), lora_dropout=0.3)
        model.enable_input_require_grads()
        trainer = leantrainer.Trainer(
            model,
            arguments(tmp_path, max_steps=2, **options),
            train_dataset=padded_task("causal")[1],
            lean=leantrainer.LeanConfig(recover=False),
        )
        found = weight_update(trainer)
        assert trainer.lean_report().skipped["padding"]
        return found

    style = {"use_reentrant": reentrant}
    assert_near(update(gradient_checkpointing=True, gradient_checkpointing_kwargs=style), update())


def over_labels(_, model, inputs):
    labels = inputs.pop("labels")[:, 1:]
    return F.cross_entropy(model(**inputs).logits[:, :-1].flatten(0, 1), labels.flatten())


def over_all_positions_later(trainer, model, inputs):
    if trainer.state.global_step == 0:
        return over_labels(trainer, model, inputs)
    return model(**inputs).logits.logsumexp(-1).mean()


@pytest.mark.two_gpus
@pytest.mark.parametrize("loss", [None, over_labels, over_all_positions_later])
def test_data_parallel_gathers_outputs_with_their_gaps(tmp_path, loss):
    cls = with_loss(loss) if loss else transformers.Trainer
    trainer = train_both(tmp_path, lambda: padded_task("causal"), id, cls, max_steps=2)
    assert bool(trainer.lean_report().skipped["padding"]) == (loss is not over_all_positions_later)
