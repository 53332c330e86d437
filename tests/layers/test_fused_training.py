"""Whole runs with fused layers, beside all else that a step does to them."""

from unittest import mock

import pytest
import torch
import transformers
from torch.overrides import TorchFunctionMode
from transformers.models.llama import modeling_llama

import leantrainer
from experiments import arguments, carries_no_hooks, padded_task, task, weight_update
from layers.fused_steps import SHAPE, at_any_size, build, with_lora
from leantrainer import LeanConfig
from leantrainer.layers.fusion import least_numbers
from scarcity import (
    PATCHES,
    always_tight,
    fail_at_operation,
    no_room,
    pack_any_size,
    schedules_of,
    train_both,
)

ALL = "gated activation, linear, RMSNorm, rotary embedding"
WITH_LORA = "gated activation, LoRA, RMSNorm, rotary embedding"


class OwnLoss(transformers.Trainer):
    def compute_loss(self, *args, **kwargs):
        return super().compute_loss(*args, **kwargs)


def llama():
    return build("Qwen3"), task("causal")[1]


def lora(**options):
    return lambda: (with_lora(build(), **options), task("causal")[1])


def small_too(_=None):
    PATCHES.enter_context(at_any_size())


def small_and_short(model):
    small_too()
    no_room(model)


def fused_parts(trainer):
    return set(trainer.lean_report().fused_layers)


@pytest.mark.parametrize("cls", [transformers.Trainer, OwnLoss])
def test_a_run_equals_stock_and_leaves_nothing(tmp_path, cls):
    trainer = train_both(tmp_path, llama, small_too, cls, max_steps=2)
    assert trainer.lean_report().fused_layers == {ALL: 2}
    assert ALL in repr(trainer.lean_report())
    assert carries_no_hooks(trainer.model)


def test_it_can_be_turned_off(tmp_path):
    lean = LeanConfig(fuse_layers=False)
    assert not fused_parts(train_both(tmp_path, llama, small_too, lean=lean, max_steps=1))


def test_only_a_step_that_gains_is_fused(tmp_path):
    def steps_fused(tokens):
        model = build(num_hidden_layers=1, hidden_size=512, intermediate_size=8)
        rows = [{"input_ids": row, "labels": row} for row in torch.ones(4, tokens // 4).long()]
        args = arguments(tmp_path, max_steps=1, use_cpu=True)
        trainer = leantrainer.Trainer(model, args, train_dataset=rows)
        trainer.train()
        return trainer.lean_report().fused_layers.total()

    tokens = least_numbers(512, None, False) // 512
    assert (steps_fused(tokens - 4), steps_fused(tokens)) == (0, 1)


@pytest.mark.parametrize("is_short", [False, True])
def test_what_only_saves_memory_waits_for_a_shortage(tmp_path, is_short):
    def squeeze(_):
        small_too()
        if is_short:
            always_tight()

    trainer = train_both(tmp_path, lambda: task("masked"), squeeze, OwnLoss)
    assert trainer.lean_report().fused_layers.total() == 2 * is_short  # the first step measures


@pytest.mark.parametrize(("model", "parts"), [(llama, ALL), (lora(), WITH_LORA)])
def test_layers_that_are_split_and_recomputed(tmp_path, model, parts):
    trainer = train_both(tmp_path, model, small_and_short, OwnLoss, max_steps=1)
    assert schedules_of(trainer)[0].layer_rows == 1
    assert fused_parts(trainer) == {parts}


def test_loras_dropout_under_checkpointing(tmp_path):
    options = {"per_device_train_batch_size": 1, "gradient_checkpointing": True, "max_steps": 2}
    options["gradient_checkpointing_kwargs"] = {"use_reentrant": False}
    trainer = train_both(tmp_path, lora(lora_dropout=0.3), small_and_short, OwnLoss, **options)
    assert fused_parts(trainer) == {WITH_LORA}


def test_loras_dropout_does_not_keep_a_layer_whole(tmp_path):
    model, data = lora(lora_dropout=0.3)()
    small_and_short(model)
    trainer = leantrainer.make_lean(OwnLoss)(model, arguments(tmp_path, max_steps=1), None, data)
    trainer.train()
    assert schedules_of(trainer)[0].layer_rows == 1


@pytest.mark.parametrize("number", range(60, 280, 70))
def test_a_shortage_at_any_operation(tmp_path, number):
    left = []

    def squeeze(_):
        small_too()
        left.append(fail_at_operation(number))

    assert fused_parts(train_both(tmp_path, lora(lora_dropout=0.3), squeeze, OwnLoss, max_steps=1))
    assert left[0][0] <= 0


def test_a_mode_that_ends_before_a_recomputation(tmp_path):
    class Passing(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return func(*args, **kwargs or {})

    class Watching(transformers.Trainer):
        def compute_loss(self, *args, **kwargs):
            with Passing():
                return super().compute_loss(*args, **kwargs)

    trainer = train_both(tmp_path, llama, small_and_short, Watching, max_steps=1)
    assert not fused_parts(trainer)
    assert "code of yours" in repr(trainer.lean_report())


class HooksASecondPass(transformers.Trainer):
    def compute_loss(self, model, inputs, **kwargs):
        loss = super().compute_loss(model, inputs, **kwargs)
        with torch.nn.modules.module.register_module_forward_hook(lambda *_: None), torch.no_grad():
            model(**inputs)
        return loss


class PatchesItsRotation(transformers.Trainer):
    def compute_loss(self, *args, **kwargs):
        turn = modeling_llama.apply_rotary_pos_emb
        with mock.patch.object(modeling_llama, "apply_rotary_pos_emb", lambda *x: turn(*x)):
            return super().compute_loss(*args, **kwargs)


@pytest.mark.parametrize("cls", [HooksASecondPass, PatchesItsRotation])
def test_a_recomputation_is_fused_as_its_forward_pass_was(tmp_path, cls):
    options = {"per_device_train_batch_size": 1, "max_steps": 1}
    trainer = train_both(tmp_path, lora(), small_and_short, cls, **options)
    assert fused_parts(trainer)
    assert schedules_of(trainer)[0].recomputed


def test_checkpointing_that_is_turned_off_and_on_in_a_step(tmp_path):
    class Generating(transformers.Trainer):
        def compute_loss(self, *args, **kwargs):
            self.model.gradient_checkpointing_disable()
            self.model.gradient_checkpointing_enable({"use_reentrant": False})
            return super().compute_loss(*args, **kwargs)

    trainer = train_both(tmp_path, llama, small_too, Generating, gradient_checkpointing=True)
    assert fused_parts(trainer) == {ALL}
    assert not trainer.lean_report().stock_layers
    assert carries_no_hooks(trainer.model)


@pytest.mark.parametrize(
    ("side", "has_lora", "squeeze"), [("left", True, small_too), ("right", False, small_and_short)]
)
def test_packed_rows(tmp_path, side, has_lora, squeeze):
    def padded():
        return with_lora(build()) if has_lora else build(), padded_task("causal", side)[1]

    pack_any_size()
    trainer = train_both(tmp_path, padded, squeeze, OwnLoss, max_steps=2)
    assert fused_parts(trainer) == {WITH_LORA if has_lora else ALL}
    assert trainer.lean_report().skipped["padding"]
    assert not trainer.lean_report().fallbacks


def test_the_report_names_what_is_not_fused(tmp_path):
    trainer = train_both(
        tmp_path, lambda: (build("Cohere"), task("causal")[1]), small_too, max_steps=1
    )
    assert trainer.lean_report().stock_layers == {"CohereLayerNorm is not fused": 1}


@pytest.mark.parametrize("is_on_class", [False, True])
def test_compiled_layers_stay_compiled(tmp_path, monkeypatch, is_on_class):
    model, data = llama()
    graphs = []
    options = {"backend": lambda graph, _: graphs.append(graph) or graph, "fullgraph": True}
    if is_on_class:
        cls = type(model.model.layers[0].mlp)
        monkeypatch.setattr(cls, "forward", torch.compile(cls.forward, **options))
    for layer in () if is_on_class else model.model.layers:
        layer.mlp.compile(**options)
    small_too()
    trainer = leantrainer.Trainer(model, arguments(tmp_path, max_steps=2), train_dataset=data)
    assert weight_update(trainer).norm()
    assert graphs
    assert trainer.lean_report().stock_layers == {"they are compiled": 2}


@pytest.mark.two_gpus
@pytest.mark.parametrize("squeeze", [small_too, small_and_short])
def test_data_parallel(tmp_path, squeeze):
    trainer = train_both(tmp_path, lora(), squeeze, OwnLoss, max_steps=2)
    assert fused_parts(trainer) == {WITH_LORA}


def test_estimate_counts_the_saving():
    shape = {"hidden_size": 896, "intermediate_size": 4864, "num_hidden_layers": 4, "head_dim": 64}
    config = transformers.Qwen2Config(**SHAPE | shape)
    options = {"batch_size": 8, "seq_len": 512, "precision": "fp16", "lora_rank": 8}
    fused, unfused = (
        leantrainer.estimate(config, lean=LeanConfig(fuse_layers=fuses), **options).lean.usage
        for fuses in (True, False)
    )
    assert fused.activations < 0.6 * unfused.activations
