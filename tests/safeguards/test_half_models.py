"""Models given in fp16, and losses that stop being finite."""

import copy
import math
import os
import pickle

import pytest
import torch
import transformers
from torch import nn

import leantrainer
from experiments import (
    arguments,
    assert_all_fused,
    assert_near,
    assert_same_outputs,
    carries_no_hooks,
    flat_weights,
    task,
    weight_update,
)
from leantrainer.safeguards.divergence import PATIENCE

# fp16 keeps 11 bits, and each step's gradient passes through some dozens of roundings.
FP16_TOLERANCE = 0.005


def forget_precision():
    """transformers 4 leaves it in the environment, as the default of every later trainer."""
    os.environ.pop("ACCELERATE_MIXED_PRECISION", None)


@pytest.fixture(autouse=True)
def no_lasting_precision():
    yield
    forget_precision()


class SkippedSteps(transformers.TrainerCallback):
    def __init__(self):
        self.count = 0

    def on_optimizer_step(self, args, state, control, optimizer, **_):
        self.count += optimizer.step_was_skipped


def full_batch_trainer(cls, folder, model, data, **options):
    """Each step sees all the data at one rate, so a skipped step only delays the run."""
    whole = {"per_device_train_batch_size": len(data), "lr_scheduler_type": "constant"}
    return cls(model, arguments(folder, **whole | options), train_dataset=data)


def assert_follows_fp32(folder, model, data, **options):
    reference = copy.deepcopy(model).float()
    ours = full_batch_trainer(leantrainer.Trainer, folder, model, data, max_steps=6, **options)
    skipped = SkippedSteps()
    ours.add_callback(skipped)
    update = weight_update(ours)
    forget_precision()
    options |= {"max_steps": 6 - skipped.count, "fp16": False}
    stock = full_batch_trainer(transformers.Trainer, folder, reference, data, **options)
    assert_near(update, weight_update(stock), FP16_TOLERANCE)
    assert stock.accelerator.scaler is None
    return ours


@pytest.mark.parametrize("fp16", [False, True])
@pytest.mark.parametrize("name", ["single", "tied"])
def test_a_half_model_follows_the_fp32_run(tmp_path, name, fp16):
    model, data = task(name)
    trainer = assert_follows_fp32(tmp_path, model.half(), data, fp16=fp16, max_grad_norm=0.5)
    assert {weight.dtype for weight in model.parameters()} == {torch.float32}
    assert trainer.accelerator.scaler.get_scale() > 1
    assert "fp16 weights" in trainer.lean_report().notes
    assert_all_fused(trainer)


def test_adamw_learns_where_stock_ends_in_nan(tmp_path):
    def run(cls):
        model, data = task("single")
        options = {"optim": "adamw_torch", "learning_rate": 0.01, "max_steps": 15}
        trainer = full_batch_trainer(cls, tmp_path, model.half(), data, **options)
        before = trainer.evaluate(data)["eval_loss"]
        trainer.train()
        return trainer.evaluate(data)["eval_loss"] / before, model

    assert math.isnan(run(transformers.Trainer)[0])
    ratio, model = run(leantrainer.Trainer)
    assert ratio < 0.5
    assert "forward" not in vars(model)
    assert b"leantrainer" not in pickle.dumps(model)


@pytest.mark.parametrize("trained", ["classifier", "word_embeddings"])
def test_frozen_weights_stay_in_fp16_and_the_model_stays_usable(tmp_path, trained):
    model, data = task("single")
    for name, weight in model.half().named_parameters():
        weight.requires_grad = trained in name
    assert_follows_fp32(tmp_path, model, data, learning_rate=0.01)
    for name, weight in model.named_parameters():
        if trained == "classifier" or "LayerNorm" not in name:
            assert weight.dtype == (torch.float32 if trained in name else torch.float16)
    assert model(data[0]["input_ids"][None].to(model.device)).logits.isfinite().all()
    assert carries_no_hooks(model)
    assert not any(module._forward_pre_hooks for module in model.modules())


def test_lora_with_modules_to_save(tmp_path):
    peft = pytest.importorskip("peft")
    model, data = task("causal")
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, modules_to_save=["lm_head"])
    model = peft.get_peft_model(model.half(), config)
    assert_follows_fp32(tmp_path, model, data, fp16=True, gradient_checkpointing=True)
    for weight in model.parameters():
        assert weight.dtype == (torch.float32 if weight.requires_grad else torch.float16)


def test_batch_norm_with_a_given_optimizer(tmp_path):
    torch.manual_seed(0)
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1])
    model = transformers.ResNetForImageClassification(config).half()
    data = [{"pixel_values": torch.randn(3, 16, 16).half(), "labels": i % 2} for i in range(8)]
    trainer = full_batch_trainer(leantrainer.Trainer, tmp_path, model, data, max_steps=12)
    trainer.optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    before = trainer.evaluate(data)["eval_loss"]
    assert trainer.train().training_loss < before
    assert math.isfinite(trainer.evaluate(data)["eval_loss"])


def test_a_weight_unfrozen_by_a_callback_trains(tmp_path):
    class Unfreeze(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            model.requires_grad_(True)

    model, data = task("causal")
    model.half().model.requires_grad_(False)
    trainer = full_batch_trainer(leantrainer.Trainer, tmp_path, model, data)
    trainer.optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    trainer.add_callback(Unfreeze())
    before = flat_weights(model.model)
    trainer.train()
    assert model.model.dtype == torch.float32
    assert (flat_weights(model.model) != before).any()


def test_halving_between_two_runs_of_one_trainer(tmp_path):
    model, data = task("causal")
    trainer = full_batch_trainer(leantrainer.Trainer, tmp_path, model, data)
    trainer.train()
    reference = copy.deepcopy(model.half()).float()
    stock = full_batch_trainer(transformers.Trainer, tmp_path, reference, data)
    assert_near(weight_update(trainer), weight_update(stock), FP16_TOLERANCE)


def test_generation_with_a_frozen_half_encoder(tmp_path):
    model, data = task("seq2seq", examples=4)
    model.half().requires_grad_(False).encoder.block[0].layer[0].requires_grad_(True)
    options = {"predict_with_generate": True, "generation_max_length": 3}
    args = arguments(tmp_path, leantrainer.Seq2SeqTrainingArguments, **options)
    trainer = leantrainer.Seq2SeqTrainer(model, args, train_dataset=data)
    trainer.train()
    tokens = trainer.predict(data).predictions
    stock = transformers.Seq2SeqTrainer(model.float(), args)
    assert_same_outputs(tokens, stock.predict(data).predictions)


def test_a_checkpoint_resumes_exactly(tmp_path):
    def run(folder, **resume):
        options = {"max_steps": 8, "save_strategy": "steps", "save_steps": 5}
        trainer = leantrainer.Trainer(
            model_init=lambda: task("single")[0].half(),
            args=arguments(folder, optim="adamw_torch", learning_rate=0.01, **options),
            train_dataset=task("single", examples=20)[1],
        )
        trainer.train(**resume)
        return flat_weights(trainer.model), trainer.accelerator.scaler.state_dict()

    whole = run(tmp_path)
    resumed = run(tmp_path / "again", resume_from_checkpoint=str(tmp_path / "checkpoint-5"))
    assert torch.equal(resumed[0], whole[0])
    assert resumed[1] == whole[1]


def test_bf16_autocast_needs_no_scaler(tmp_path):
    model, data = task("single")
    args = arguments(tmp_path, bf16=True, use_cpu=True, optim="adamw_torch", learning_rate=0.01)
    trainer = leantrainer.Trainer(model.half(), args, train_dataset=data)
    assert weight_update(trainer).any()
    assert (model.dtype, trainer.accelerator.scaler) == (torch.float32, None)


def test_bf16_weights_are_left_alone(tmp_path):
    model, data = task("single")
    trainer = leantrainer.Trainer(model.bfloat16(), arguments(tmp_path), train_dataset=data)
    assert weight_update(trainer).any()
    assert (model.dtype, trainer.accelerator.scaler) == (torch.bfloat16, None)


class Spoiled(nn.Module):
    """From call `start` on, `spoil` changes the loss."""

    def __init__(self, spoil, start):
        super().__init__()
        self.layer = nn.Linear(2, 1)
        self.spoil, self.calls_left = spoil, start

    def forward(self, features):
        self.calls_left -= 1
        loss = self.layer(features).square().mean()
        return {"loss": self.spoil(loss) if self.calls_left <= 0 else loss}


def spoiled_trainer(folder, model, **options):
    data = [{"features": torch.ones(2)}] * 400
    args = arguments(folder, **{"max_steps": 100} | options)
    return leantrainer.Trainer(model, args, train_dataset=data)


@pytest.mark.parametrize(
    ("spoil", "fact"),
    [
        (lambda loss: loss * math.nan, "has not been finite since step 4"),
        (lambda loss: (loss * 0).sqrt(), "weights hold NaN"),  # finite, but its gradient is not
    ],
)
def test_nan_weights_are_never_saved(tmp_path, spoil, fact):
    trainer = spoiled_trainer(tmp_path, Spoiled(spoil, 4), save_strategy="steps", save_steps=2)
    with pytest.raises(FloatingPointError, match=f"at step 4: .*{fact}"):
        trainer.train()
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-2"]


def test_a_rate_that_is_too_high_is_named(tmp_path):
    trainer = spoiled_trainer(tmp_path, Spoiled(None, math.inf), learning_rate=1e9)
    with pytest.raises(FloatingPointError, match=r"at step 10: .*learning rate, 1e\+09"):
        trainer.train()


def test_the_rate_that_is_named_is_that_of_the_users_optimizer(tmp_path):
    trainer = spoiled_trainer(tmp_path, Spoiled(None, math.inf))
    trainer.optimizer = torch.optim.SGD(trainer.model.parameters(), lr=1e9)
    with pytest.raises(FloatingPointError, match=r"learning rate, 1e\+09"):
        trainer.train()


def test_a_loss_may_be_overwritten_after_its_step(tmp_path):
    """CUDA graphs do that to a compiled model's outputs."""
    losses = []

    class Overwrite(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            losses.pop().detach().fill_(math.nan)

    model = Spoiled(lambda loss: losses.append(loss) or loss, 1)
    trainer = spoiled_trainer(tmp_path, model, max_steps=PATIENCE)
    trainer.model_accepts_loss_kwargs = True  # so that stock does not divide the loss into a copy
    trainer.compute_loss_func = lambda outputs, *_, **__: outputs["loss"]
    trainer.add_callback(Overwrite())
    assert trainer.train().global_step == PATIENCE


@pytest.mark.parametrize("steps", [5, 100])
def test_endless_skipped_steps_name_fp16(tmp_path, steps):
    model = Spoiled(lambda loss: loss * math.inf, 1).half()
    trainer = spoiled_trainer(tmp_path, model, max_steps=steps)
    with pytest.raises(FloatingPointError, match=r"since step 1\..*overflow fp16"):
        trainer.train()
    assert trainer.state.global_step == min(steps, PATIENCE)


def test_a_diverging_trial_ends_without_ending_the_search(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.integrations, "hp_params", dict)  # no search library here
    trainer = spoiled_trainer(tmp_path, Spoiled(lambda loss: loss * math.nan, 1))
    trainer.train(trial={})
    assert trainer.state.global_step == 10
    assert "Training stopped at step 10" in repr(trainer.lean_report())


def test_isolated_batches_without_labels_are_normal(tmp_path):
    updates = []
    for cls in (transformers.Trainer, leantrainer.Trainer):
        model, data = task("tokens", examples=24)
        for example in data[::2]:
            example["labels"].fill_(-100)
        args = arguments(tmp_path, per_device_train_batch_size=1, max_steps=24, learning_rate=0.01)
        updates.append(weight_update(cls(model, args, train_dataset=data)))
    assert_near(updates[1], updates[0])


@pytest.mark.parametrize(
    ("name", "label", "cause"),
    [("tokens", -100, "every label is -100"), ("regression", math.nan, "labels hold NaN")],
)
def test_bad_labels_are_named(tmp_path, name, label, cause):
    model, data = task(name)
    for example in data:
        example["labels"].fill_(label)
    with pytest.raises(FloatingPointError, match=cause):
        leantrainer.Trainer(model, arguments(tmp_path), train_dataset=data).train()


def test_an_unscaled_backward_is_refused_and_library_steps_patch_nothing(tmp_path):
    class Unscaled(leantrainer.Trainer):
        def training_step(self, model, inputs, *args, **kwargs):
            loss = super().training_step(model, inputs, *args, **kwargs)
            self.compute_loss(model, self._prepare_inputs(inputs)).backward()
            return loss

    class Looks(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            seen.append(torch.Tensor.backward)

    (model, data), seen, stock = task("causal"), [], torch.Tensor.backward
    options = {"args": arguments(tmp_path, max_steps=1), "train_dataset": data}
    leantrainer.Trainer(model.half(), callbacks=[Looks()], **options).train()
    with pytest.raises(RuntimeError, match=r"accelerator\.backward"):
        Unscaled(task("causal")[0].half(), **options).train()
    assert [*seen, torch.Tensor.backward] == [stock, stock]
