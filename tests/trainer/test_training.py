import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import leantrainer
from experiments import (
    TASKS,
    VOCAB,
    arguments,
    assert_all_fused,
    assert_near,
    averaging,
    carries_no_hooks,
    task,
    weight_update,
)
from leantrainer import FusedHeadCallback, LeanConfig

BOTH = (transformers.Trainer, leantrainer.Trainer)


def compare_updates(tmp_path, build, classes=BOTH, tolerance=1e-4, **options):
    """Trains on each class, checks that they agree, and returns the lean trainer."""
    updates, losses = [], []
    for cls in classes:
        model, data = build()
        trainer = averaging(cls(model, arguments(tmp_path, **options), train_dataset=data))
        updates.append(weight_update(trainer))
        losses.append(trainer.state.log_history[-1]["train_loss"])
    assert_near(updates[1], updates[0], tolerance)
    assert losses[1] == pytest.approx(losses[0], rel=tolerance)
    assert carries_no_hooks(trainer.model)
    return trainer


@pytest.mark.parametrize("name", sorted(TASKS.keys() - {"spans"}))
def test_each_task_trains_fused_as_stock_does(tmp_path, name):
    assert_all_fused(compare_updates(tmp_path, lambda: task(name)))


@pytest.mark.parametrize("name", ["causal", "single", "masked"])
@pytest.mark.parametrize(
    "options",
    [
        {"gradient_accumulation_steps": 3},
        {"label_smoothing_factor": 0.2},
        {"label_smoothing_factor": 0.2, "gradient_accumulation_steps": 2},
        {"gradient_checkpointing": True},
        {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}},
    ],
    ids=lambda options: "+".join(options),
)
def test_training_options(tmp_path, name, options):
    assert_all_fused(compare_updates(tmp_path, lambda: task(name), **options))


@pytest.mark.parametrize("name", ["causal", "multi"])
def test_bf16_autocast(tmp_path, name):
    options = {"bf16": True, "use_cpu": not torch.cuda.is_available()}
    assert_all_fused(compare_updates(tmp_path, lambda: task(name), tolerance=0.05, **options))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["causal", "single"])
def test_fp16_with_a_grad_scaler(tmp_path, name):
    def in_fp16(cls):
        def build(model, args, **rest):
            trainer = cls(model, args, **rest)
            # The default scale overflows at first, and the two need not skip the same steps.
            trainer.accelerator.scaler = torch.amp.GradScaler(args.device.type, init_scale=1024)
            return trainer

        return build

    options = {"fp16": True, "max_steps": 8, "learning_rate": 0.01}
    scaled = compare_updates(tmp_path, lambda: task(name), map(in_fp16, BOTH), 0.02, **options)
    assert_all_fused(scaled)
    assert scaled.accelerator.scaler.get_scale() >= 1024


def test_the_callback_fuses_a_stock_trainer(tmp_path):
    callback = FusedHeadCallback(LeanConfig(scratch="4KiB"))

    def with_callback(*args, **kwargs):
        return transformers.Trainer(*args, callbacks=[callback], **kwargs)

    compare_updates(tmp_path, lambda: task("tied"), (transformers.Trainer, with_callback))
    assert_all_fused(callback)
    assert {fused.plan for fused in callback.lean_report().fused} == {"recompute"}


def test_an_overridden_compute_loss_with_class_weights(tmp_path):
    class Weighted(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            labels = inputs.pop("labels")
            outputs = model(**inputs)
            weight = torch.tensor([0.2, 1.0, 5.0], device=labels.device)
            loss = nn.CrossEntropyLoss(weight)(outputs.get("logits").view(-1, 3), labels.view(-1))
            return (loss, outputs) if return_outputs else loss

    class Derived(leantrainer.Trainer):
        compute_loss = Weighted.compute_loss

    for lean in (leantrainer.make_lean(Weighted), Derived):
        assert_all_fused(compare_updates(tmp_path, lambda: task("single"), (Weighted, lean)))


class OwnModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.out = nn.Linear(12, 5)  # registered first, so its place gives nothing away
        self.embed = nn.Embedding(VOCAB, 8)
        self.mix = nn.Linear(8, 12)
        self.register_buffer("pos_weight", torch.arange(1.0, 6.0))

    def forward(self, input_ids, labels):
        logits = self.out(F.relu(self.mix(self.embed(input_ids).mean(1)), inplace=True))
        return nn.BCEWithLogitsLoss(pos_weight=self.pos_weight)(logits, labels), logits


def test_a_users_own_module(tmp_path):
    trainer = compare_updates(tmp_path, lambda: (task("multi")[1], OwnModel())[::-1])
    assert_all_fused(trainer)
    assert {fused.head for fused in trainer.lean_report().fused} == {"out"}


@pytest.mark.parametrize(
    ("name", "options", "plan"),
    [
        ("causal", {"task_type": "CAUSAL_LM"}, "frozen"),
        ("causal", {"task_type": "CAUSAL_LM", "modules_to_save": ["lm_head"]}, "row_chunks"),
        ("single", {"task_type": "SEQ_CLS"}, "head"),
        ("causal", {"task_type": "CAUSAL_LM", "target_modules": ["q_proj", "lm_head"]}, "sweep"),
    ],
)
def test_lora(tmp_path, name, options, plan):
    peft = pytest.importorskip("peft")

    def build():
        model, data = task(name)
        return peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False, **options)), data

    report = compare_updates(tmp_path, build).lean_report()
    assert [fused.plan for fused in report.fused] == [plan]
    assert not report.fallbacks


def test_a_fallback_names_its_operation_and_call_site(tmp_path, caplog):
    def focal(outputs, labels, num_items_in_batch=None):
        chosen = outputs.logits.log_softmax(-1).gather(1, labels[:, None])
        return -(chosen * (1 - chosen.exp()) ** 2).mean()

    classes = [lambda *a, cls=cls, **k: cls(*a, compute_loss_func=focal, **k) for cls in BOTH]
    report = compare_updates(tmp_path, lambda: task("single"), classes).lean_report()
    [(fallback, count)] = report.fallbacks.items()
    line = focal.__code__.co_firstlineno + 1
    assert (fallback.operation, fallback.call_site, count) == (
        "gather",
        f"{__file__}:{line}",
        3,
    )
    assert fallback.call_site in str(report)
    assert not any("gather" in message for message in caplog.messages)  # three labels cost nothing


def test_logits_kept_past_the_step_have_that_steps_values(tmp_path):
    class Keeper(transformers.Trainer):
        def compute_loss(self, model, inputs, **options):
            loss, outputs = super().compute_loss(model, inputs, return_outputs=True, **options)
            self.kept = [*getattr(self, "kept", []), outputs.logits.detach()]
            return loss

    kept = []
    for cls in (Keeper, leantrainer.make_lean(Keeper)):
        model, data = task("causal")
        trainer = cls(model, arguments(tmp_path), train_dataset=data)
        trainer.train()
        kept.append(torch.cat(trainer.kept))
    assert_near(kept[1], kept[0])


def test_fuse_head_off_is_stock_to_the_bit(tmp_path):
    def unfused(*args, **kwargs):
        return leantrainer.Trainer(*args, lean=LeanConfig(fuse_head=False), **kwargs)

    classes = (transformers.Trainer, unfused)
    trainer = compare_updates(tmp_path, lambda: task("causal"), classes, tolerance=0, use_cpu=True)
    assert not trainer.lean_report().fused


@pytest.mark.parametrize(("label", "smoothing"), [(3, 0.0), (-1, 0.1)])
def test_a_label_outside_the_classes_is_named(tmp_path, label, smoothing):
    model, data = task("single", examples=4)
    good, data[2]["labels"] = data[2]["labels"], torch.tensor(label)
    args = arguments(tmp_path, label_smoothing_factor=smoothing)
    trainer = leantrainer.Trainer(model, args, train_dataset=data)
    with pytest.raises(ValueError, match=f"label {label} .* 0 to 2"):
        trainer.train()
    assert carries_no_hooks(model)
    data[2]["labels"] = good
    assert weight_update(trainer).isfinite().all()


@pytest.mark.large
def test_torch_compile(tmp_path):
    # Left to itself, torch_compile switches TF32 on for the rest of the process.
    options = {"torch_compile": True, "torch_compile_backend": "aot_eager", "tf32": False}
    assert_all_fused(compare_updates(tmp_path, lambda: task("causal", examples=12), **options))
