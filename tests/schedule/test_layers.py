"""What a second run of a layer must keep: caches, adapters, weights and random draws."""

import collections
import copy
import dataclasses
import sys
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers

import leantrainer
from experiments import (
    DROPOUT,
    VOCAB,
    arguments,
    assert_near,
    assert_same_prediction,
    task,
    weight_update,
)
from gpus import PLACE
from layers.fused_steps import at_any_size
from quantized import in_four_bits, trained_update
from scarcity import (
    PATCHES,
    after,
    fail,
    fail_at,
    first_layer,
    limit_rows,
    no_room,
    plans_of,
    schedules_of,
    train_both,
)
from two_processes import run_in_two_processes

IN_PAIRS = ["micro-batches of 2 inside the layers"]


def in_pairs(model):
    limit_rows(model, 2)


def with_loss(loss):
    class Custom(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            result = loss(self, model, inputs)
            return (result, {}) if return_outputs else result

    return Custom


@pytest.mark.parametrize("rows", [1, 4])
@pytest.mark.parametrize(("name", "kind"), [("causal", "CAUSAL_LM"), ("single", "SEQ_CLS")])
def test_a_tuned_prefix_trains(tmp_path, name, kind, rows):
    peft = pytest.importorskip("peft")

    def build():
        model, data = task(name)
        data = [row | {"attention_mask": torch.ones_like(row["input_ids"])} for row in data]
        config = peft.PrefixTuningConfig(task_type=kind, num_virtual_tokens=4)
        return peft.get_peft_model(model, config), data

    def squeeze(model):
        layers = (
            m for n, m in model.named_modules() if n.endswith(("down_proj", "intermediate.dense"))
        )
        fail_at(next(layers), 1)

    options = {"per_device_train_batch_size": rows, "learning_rate": 10.0}
    assert plans_of(train_both(tmp_path, build, squeeze, **options))


def test_a_cache_is_filled_once_and_carries_gradients(tmp_path):
    def prompt_then_answer(trainer, model, inputs):
        prompt, answer = inputs["input_ids"].chunk(2, dim=1)
        cache = transformers.DynamicCache()
        model(prompt, past_key_values=cache, use_cache=True)
        assert cache.get_seq_length() == 5
        return model(answer, past_key_values=cache, use_cache=True, labels=answer).loss

    cls = with_loss(prompt_then_answer)
    assert plans_of(train_both(tmp_path, lambda: task("causal"), in_pairs, cls)) == IN_PAIRS


def test_backward_sees_the_adapters_of_its_forward(tmp_path):
    peft = pytest.importorskip("peft")

    def build():
        model, data = task("causal")
        return peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False)), data

    class LeavesThemOff(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            layers = [part for part in model.modules() if hasattr(part, "lora_A")]
            for layer in layers:
                layer.scaling["default"] = 1.0
            loss = model(**inputs).loss
            for layer in layers:
                layer.scaling["default"] = 0.0
            return loss

    def squeeze(model):
        after(
            model.base_model.model.model.layers[0].mlp.up_proj, lambda out: len(out) > 2 and fail()
        )

    assert plans_of(train_both(tmp_path, build, squeeze, LeavesThemOff)) == IN_PAIRS


def noisy_forward(trainer, model, inputs):
    weight = first_layer(model).weight
    weight.data += 0.1
    loss = model(**inputs).loss
    weight.data -= 0.1
    return loss


def swapped_forward(trainer, model, inputs):
    homes = {weight: weight.data for weight in model.parameters()}
    for weight, home in homes.items():
        weight.data = home * 1.2
    loss = model(**inputs).loss
    for weight, home in homes.items():
        weight.data = home
    return loss


@pytest.mark.parametrize("name", ["single", "causal"])
@pytest.mark.parametrize("loss", [noisy_forward, swapped_forward])
def test_a_recomputation_sees_the_weights_of_its_forward_pass(tmp_path, name, loss):
    trainer = train_both(tmp_path, lambda: task(name), no_room, with_loss(loss))
    assert all(schedule.recomputed for schedule in schedules_of(trainer))


@pytest.mark.parametrize("squeeze", [id, no_room])
def test_checkpointing_lets_weights_be_edited_in_place_and_restored(tmp_path, squeeze):
    def with_averaged_teacher(_, model, inputs):
        loss = model(**inputs).loss
        with torch.no_grad():
            olds = {weight: weight.clone() for weight in model.model.layers.parameters()}
            for weight in olds:
                weight.mul_(0.9)
            scale = model(**inputs).loss
            for weight, old in olds.items():
                weight.copy_(old)
        return scale * loss

    cls = with_loss(with_averaged_teacher)
    train_both(tmp_path, lambda: task("causal"), squeeze, cls, gradient_checkpointing=True)


def edited_before_backward(edit):
    def loss_of(_, model, inputs):
        loss = model(**inputs).loss
        with torch.no_grad():
            edit(list(model.model.layers.parameters()))
        return loss

    return with_loss(loss_of)


def test_an_edit_of_many_weights_at_once_is_an_edit_too(tmp_path):
    def update(edit, **options):
        model, data = task("causal")
        cls = leantrainer.make_lean(edited_before_backward(edit))
        return weight_update(cls(model, arguments(tmp_path, max_steps=1, **options), None, data))

    def at_once(weights):
        torch._foreach_mul_(weights, 2.0)

    expected = update(lambda weights: [w.mul_(2) for w in weights], gradient_checkpointing=True)
    assert_near(update(at_once, gradient_checkpointing=True), expected)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        update(at_once)


def test_a_copy_that_is_made_in_a_step_keeps_its_checkpointing(tmp_path):
    copies, calls = [], []

    def loss(_, model, inputs):
        copies.append(copy.deepcopy(model))
        return model(**inputs).loss

    options = {"gradient_checkpointing": True, "max_steps": 1}
    train_both(tmp_path, lambda: task("causal"), id, with_loss(loss), **options)
    tokens = torch.ones(1, 4, dtype=torch.long, device=PLACE)
    copies[-1].model.layers[0].mlp.register_forward_pre_hook(lambda *_: calls.append(None))
    copies[-1](tokens, labels=tokens).loss.backward()
    assert len(calls) == 2


class Touchy:
    def _refuse(self):
        raise AssertionError("the search for models has run this")

    __repr__, __dict__ = _refuse, property(_refuse)


@dataclasses.dataclass
class Unhashable(torch.nn.Module):
    width: int = 1


def test_the_search_for_other_models_is_safe_from_odd_objects(tmp_path):
    shadowing = torch.nn.Sequential(torch.nn.Identity())
    shadowing[0].modules = []

    class Holding(with_loss(lambda _, model, inputs: model(**inputs).loss)):
        def __init__(self, **given):
            super().__init__(**given)
            self.scripted = torch.jit.script(torch.nn.Linear(2, 2))
            self.odd = [Touchy(), {Touchy(): 1}, Unhashable(), shadowing]

    assert train_both(tmp_path, lambda: task("causal"), no_room, Holding).state.global_step


@pytest.mark.parametrize("name", ["model.layers.0.mlp.up_proj", "model.norm"])
def test_a_scripted_module_in_the_model(tmp_path, name):
    def build():
        model, data = task("causal")
        module = model.get_submodule(name) if "proj" in name else torch.nn.Tanh()
        model.set_submodule(name, torch.jit.script(module))
        return model, data

    class OwnOptimizer(transformers.Trainer):
        def get_decay_parameter_names(self, model):  # stock's cannot list a scripted module's
            return []

    PATCHES.enter_context(at_any_size())
    assert train_both(tmp_path, build, no_room, OwnOptimizer).state.global_step


def test_a_checkpointed_layer_with_a_hook_of_its_own(tmp_path):
    calls = collections.Counter()

    def build():
        model, data = task("causal")
        for layer in model.model.layers:
            layer.register_forward_pre_hook(lambda *_: calls.update([model]))
        return model, data

    trainer = train_both(tmp_path, build, no_room, gradient_checkpointing=True, max_steps=1)
    stock, ours = calls.values()
    assert ours == stock
    if stock == len(trainer.model.model.layers):  # later releases run the hook only once
        assert schedules_of(trainer)[0].layer_rows == 1


def test_weights_edited_through_an_early_alias_are_put_back(tmp_path):
    def build():
        model, data = task("single")
        aliases.append(first_layer(model.to(PLACE)).weight.data)
        return model, data

    def loss(trainer, model, inputs):
        aliases[-1].add_(0.1)
        value = model(**inputs).loss
        aliases[-1].sub_(0.1)
        return value

    aliases = []
    assert schedules_of(train_both(tmp_path, build, no_room, with_loss(loss)))[0].recomputed


@pytest.mark.cpu_only("NumPy cannot reach a GPU's memory")
def test_weights_edited_through_numpy_are_refused(tmp_path):
    def loss(trainer, model, inputs):
        value = model(**inputs).loss
        alias[:] = -alias
        return value

    model, data = task("single")
    trainer = leantrainer.make_lean(with_loss(loss))(model, arguments(tmp_path), train_dataset=data)
    alias = first_layer(model).weight.detach().numpy()
    no_room(model)
    with pytest.raises(RuntimeError, match="weights were changed between its forward pass and"):
        trainer.train()


@pytest.mark.parametrize("name", DROPOUT)
@pytest.mark.parametrize("precision", [{}, {"bf16": True, "use_cpu": True}], ids=["fp32", "bf16"])
def test_a_recomputation_draws_stocks_masks(tmp_path, name, precision):
    def build():
        return task(name, num_hidden_layers=2, **DROPOUT[name])

    cls = with_loss(lambda trainer, model, inputs: model(**inputs).loss)
    lean, options = leantrainer.LeanConfig(fuse_head=False), {"per_device_train_batch_size": 1}
    trainer = train_both(tmp_path, build, no_room, cls, lean, **options | precision)
    assert schedules_of(trainer)[0].recomputed == 2


@pytest.mark.parametrize(("squeeze", "has_gradient"), [(no_room, True), (in_pairs, False)])
def test_recorded_outputs_come_once_and_whole(tmp_path, squeeze, has_gradient):
    def build():
        options = {"family": "Mixtral", "num_local_experts": 4, "attn_implementation": "eager"}
        return task("causal", num_hidden_layers=2, **options)

    def loss(trainer, model, inputs):
        wanted = {
            f"output_{name}": True for name in ("hidden_states", "attentions", "router_logits")
        }
        with torch.set_grad_enabled(has_gradient):
            outputs = model(**inputs, **wanted)
        recorded = [*outputs.hidden_states, *outputs.attentions, *outputs.router_logits]
        assert len(recorded) == 3 + 2 + 2
        return model(**inputs).loss * sum((item[1:] * item[:-1]).mean() for item in recorded)

    assert schedules_of(train_both(tmp_path, build, squeeze, with_loss(loss)))


def test_a_gradient_penalty_through_recomputed_layers(tmp_path):
    def loss(trainer, model, inputs):
        value, table = model(**inputs).loss, model.get_input_embeddings().weight
        return value + torch.autograd.grad(value, table, create_graph=True)[0].square().sum()

    def build():
        return task("causal", attn_implementation="eager")

    assert schedules_of(train_both(tmp_path, build, no_room, with_loss(loss)))


HOLDERS = {  # how to hold a model, and how to get it back
    "attribute": (lambda model: model, lambda held: held),
    "module": (lambda model: torch.nn.ModuleDict({"inner": model}), lambda held: held.inner),
    "mixed list": (lambda model: [len, model], lambda held: held[1]),
    "object": (lambda model: types.SimpleNamespace(inner=model), lambda held: held.inner),
    "closure": (lambda model: [lambda: model], lambda held: held[0]()),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_second_model_is_scheduled_in_training_and_evaluation(tmp_path, holder):
    teacher = task("single", num_hidden_layers=2)[0].to(PLACE).eval()
    hold, get = HOLDERS[holder]

    class Distilling(transformers.Trainer):
        def __init__(self, **given):
            super().__init__(**given)
            self.judge = hold(teacher)

        def compute_loss(self, model, inputs, return_outputs=False, **_):
            outputs = model(**inputs)
            with torch.no_grad():
                targets = get(self.judge)(inputs["input_ids"].flip(1)).logits
            loss = F.mse_loss(outputs.logits, targets)
            return (loss, outputs) if return_outputs else loss

    trainer = train_both(tmp_path, lambda: task("single"), lambda _: in_pairs(teacher), Distilling)
    assert np.isfinite(trainer.evaluate(task("single")[1])["eval_loss"])
    assert [schedule.layer_rows for schedule in schedules_of(trainer)] == [2, 2]


@pytest.mark.cpu_only("bitsandbytes' GPU kernels do not run on the virtual GPU")
def test_four_bit_layers(tmp_path):
    peft, updates = pytest.importorskip("peft"), []
    cls = with_loss(lambda trainer, model, inputs: model(**inputs).loss)
    for is_lean in (False, True):
        model, data = task("causal", hidden_size=64, intermediate_size=64)
        config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
        model = peft.get_peft_model(in_four_bits(model, tmp_path / "model"), config)
        base = leantrainer.make_lean(cls) if is_lean else cls
        trainer = base(model, arguments(tmp_path), train_dataset=data)
        no_room(model)
        updates.append(trained_update(trainer))
    assert_near(updates[1], updates[0], 1e-3)
    assert schedules_of(trainer)[0][1:3] == (1, 1)


def test_dropout_in_micro_batches_gives_the_gradient_of_the_loss_that_was_seen(tmp_path):
    """A small step against the gradient lowers that same loss by just what the gradient says."""
    losses = []

    def same_draws(trainer, model, inputs):
        torch.manual_seed(0)
        losses.append(model(**inputs).loss)
        return losses[-1]

    model, data = task("single", examples=1, **DROPOUT["single"])
    args = arguments(tmp_path, max_steps=3, learning_rate=1e-4, lr_scheduler_type="constant")
    trainer = leantrainer.make_lean(with_loss(same_draws))(
        model.double(), args, train_dataset=data * 4
    )
    in_pairs(model)
    slope = weight_update(trainer).square().sum() / 1e-4 / 9
    assert plans_of(trainer) == IN_PAIRS
    assert (losses[1] - losses[2]).item() == pytest.approx(slope.item(), rel=0.01)


def test_a_replayed_random_stream_gets_the_same_dropout(tmp_path):
    """As gradient caching does: once without gradients, which fits, and once with them."""

    def cached(trainer, model, inputs):
        with torch.no_grad(), torch.random.fork_rng():
            first = model.bert(inputs["input_ids"]).pooler_output
        second = model.bert(inputs["input_ids"]).pooler_output
        assert torch.equal(first, second)
        return second.square().sum()

    def build():
        return task("single", **DROPOUT["single"])

    trainer = train_both(tmp_path, build, lambda m: fail_at(first_layer(m), 1), with_loss(cached))
    assert plans_of(trainer) == ["the whole batch with checkpointing"]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_model_that_checkpoints_itself_is_split_too(tmp_path, reentrant):
    options = {
        "gradient_checkpointing": True,
        "gradient_checkpointing_kwargs": {"use_reentrant": reentrant},
    }
    cls = with_loss(lambda trainer, model, inputs: model(**inputs).loss)
    assert (
        plans_of(train_both(tmp_path, lambda: task("causal"), in_pairs, cls, **options)) == IN_PAIRS
    )


@pytest.mark.parametrize("reduction", ["sum", "mean"])
def test_ctc(tmp_path, reduction):
    def build():
        torch.manual_seed(0)
        drops = {f"{name}_dropout": 0.0 for name in ("hidden", "activation", "attention", "final")}
        sizes = {
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
        }
        convolutions = {
            "conv_dim": (8,),
            "conv_stride": (8,),
            "conv_kernel": (8,),
            "num_conv_pos_embeddings": 4,
        }
        config = transformers.Wav2Vec2Config(
            **drops | sizes | convolutions,
            layerdrop=0.0,
            apply_spec_augment=False,
            ctc_loss_reduction=reduction,
        )
        clips = [
            {"input_values": torch.randn(160), "labels": torch.randint(1, 9, (4,))}
            for _ in range(12)
        ]
        return transformers.Wav2Vec2ForCTC(config), clips

    lean = leantrainer.LeanConfig(split_custom_loss=True)  # which would be wrong for a sum

    def squeeze(model):
        in_pairs(model.wav2vec2.encoder)

    trainer = train_both(tmp_path, build, squeeze, lean=lean, learning_rate=1e-3)
    assert {schedule.layer_rows for schedule in schedules_of(trainer)} == {2}


def test_images_that_are_not_one_to_a_row(tmp_path):
    """There are as many images as texts, but the first text has two and the second none."""
    image = VOCAB - 1

    def build():
        torch.manual_seed(0)
        sizes = {
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
        }
        config = transformers.LlavaConfig(
            vision_config=transformers.CLIPVisionConfig(**sizes, image_size=4, patch_size=4),
            text_config=transformers.LlamaConfig(**sizes, vocab_size=VOCAB, initializer_range=0.2),
            image_token_index=image,
            vision_feature_layer=-1,
        )
        ids = torch.randint(3, 99, (4, 6))
        ids[0, :2] = ids[2:, 0] = image
        batch = {"input_ids": ids, "labels": ids, "pixel_values": torch.randn(4, 3, 4, 4)}
        return transformers.LlavaForConditionalGeneration(config), [batch] * 3

    def squeeze(model):
        limit_rows(model.model.vision_tower, 2)
        limit_rows(model.model.language_model, 2)

    extra = {
        "data_collator": lambda batches: batches[0],
        "compute_loss_func": lambda out, labels, **_: out.logits.square().mean(),
    }
    trainer = train_both(tmp_path, build, squeeze, extra=extra, per_device_train_batch_size=1)
    assert {schedule.layer_rows for schedule in schedules_of(trainer)} == {2}


def test_a_custom_prediction_step_sees_each_batch_once(tmp_path):
    class Counting(transformers.Trainer):
        sizes = ()

        def prediction_step(self, model, inputs, *args, **kwargs):
            self.sizes += (len(inputs["labels"]),)
            return super().prediction_step(model, inputs, *args, **kwargs)

    model, data = task("causal")
    stock, ours = (
        cls(model, arguments(tmp_path)) for cls in (Counting, leantrainer.make_lean(Counting))
    )
    expected = stock.predict(data)
    in_pairs(model)
    assert_same_prediction(ours.predict(data), expected)
    assert (ours.sizes, plans_of(ours)) == (stock.sizes, IN_PAIRS)


@pytest.mark.parametrize("way", ["hook", "slope"])
@pytest.mark.parametrize("output", ["hidden_states", "last_hidden_state"])
def test_the_gradient_at_an_output_that_feeds_another(tmp_path, output, way):
    def loss(trainer, model, inputs):
        outputs = model.bert(inputs["input_ids"], output_hidden_states=output == "hidden_states")
        states = outputs.hidden_states[0] if outputs.hidden_states else outputs.last_hidden_state
        value = outputs.pooler_output.square().mean()
        if way == "hook":
            states.register_hook(lambda gradient: gradient / gradient.norm())
            return value
        return value / torch.autograd.grad(value, states, retain_graph=True)[0].norm()

    assert schedules_of(train_both(tmp_path, lambda: task("single"), no_room, with_loss(loss)))


def in_batch_negatives(outputs, labels, num_items_in_batch=None):
    return F.cross_entropy(outputs.logits @ outputs.logits.T, torch.arange(len(labels)))


@pytest.mark.large
@pytest.mark.cpu_only("it starts two CPU processes")
def test_one_rank_is_split_and_the_run_goes_on(tmp_path):
    run = run_in_two_processes(__file__, tmp_path)
    assert run.returncode == 0, run.stderr
    assert run.stdout.count("as stock") == 2 * 3


if __name__ == "__main__":
    from experiments import padded_task
    from scarcity import PATCHES, pack_any_size

    reentrant = {
        "gradient_checkpointing": True,
        "gradient_checkpointing_kwargs": {"use_reentrant": True},
    }
    for name, loss, options in (
        ("causal", None, {}),
        ("single", in_batch_negatives, {}),
        ("causal", None, reentrant),
    ):
        updates = []
        for cls in (transformers.Trainer, leantrainer.Trainer):
            model, data = padded_task(name, examples=32)
            args = arguments(sys.argv[1], use_cpu=True, gradient_accumulation_steps=2, **options)
            trainer = cls(model, args, train_dataset=data, compute_loss_func=loss)
            is_short = cls is leantrainer.Trainer and args.process_index == 1
            with PATCHES:
                pack_any_size()
                if is_short:
                    in_pairs(model)
                updates.append(weight_update(trainer))
        assert_near(updates[1], updates[0])
        assert set(plans_of(trainer)) == set(IN_PAIRS * is_short)
        assert trainer.lean_report().skipped["padding"] > 0
        print("as stock", flush=True)
    torch.distributed.destroy_process_group()


def test_lora_on_experts_is_split(tmp_path):
    """PEFT reaches for the experts' `.data` in each call, which is no edit of the input."""
    peft = pytest.importorskip("peft")

    def build():
        experts = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
        model, data = task("causal", family="Qwen3Moe", num_hidden_layers=2, **experts)
        config = peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")
        return peft.get_peft_model(model, config), data

    def squeeze(model):
        for layer in model.base_model.model.model.layers:
            after(layer.self_attn.q_proj.base_layer, lambda out: len(out) > 2 and fail())

    cls = with_loss(lambda trainer, model, inputs: model(**inputs).loss)
    assert schedules_of(train_both(tmp_path, build, squeeze, cls))[0].layer_rows == 2
