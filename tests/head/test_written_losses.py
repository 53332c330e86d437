"""Hand-written losses give stock's update, and build no logits."""

import itertools

import pytest
import torch
import transformers

import leantrainer
from child_process import run_in_child
from experiments import arguments, assert_all_fused, assert_near, task, weight_update
from gpus import PLACE
from head.written_losses import LOSSES, OF_TWO_HEADS, with_loss
from process_memory import peak_growth


def teacher_of(**options):
    return task("causal", hidden_size=24, **options)[0].to(PLACE).eval()


def compare(folder, loss, has_teacher=False, tolerance=1e-4, **options):
    updates = []
    for base in (transformers.Trainer, leantrainer.Trainer):
        cls = with_loss(base, loss, teacher_of() if has_teacher else None)
        model, data = task("tied")
        trainer = cls(model, arguments(folder, max_steps=2, **options), train_dataset=data)
        updates.append(weight_update(trainer))
    assert_near(updates[1], updates[0], tolerance)
    return trainer


@pytest.mark.parametrize("name", LOSSES)
def test_each_spelling_is_fused(tmp_path, name):
    assert_all_fused(compare(tmp_path, LOSSES[name], name in OF_TWO_HEADS))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["focal", "preference", "distillation"])
def test_in_fp16(tmp_path, name):
    assert_all_fused(compare(tmp_path, LOSSES[name], name in OF_TWO_HEADS, 3e-3, fp16=True))


@pytest.mark.parametrize(
    ("name", "a_step"),
    [("with_z_loss_and_entropy", 1), ("preference_row_by_row", 2), ("jensen_shannon", 1)],
)
def test_quantities_of_one_set_of_logits_share_a_sweep(tmp_path, name, a_step):
    fused = compare(tmp_path, LOSSES[name], name in OF_TWO_HEADS).lean_report().fused
    assert sum(count for key, count in fused.items() if key.plan == "sweep") == 2 * a_step


def test_accuracy_comes_from_the_sweep_of_the_loss(tmp_path):
    guesses = []

    def loss(logits, _, labels):
        value = LOSSES["focal"](logits, None, labels)
        guesses.append(logits[1:].argmax(-1))
        return value

    fused = compare(tmp_path, loss).lean_report().fused
    assert {key.plan for key in fused if key.operation == "argmax"} == {"shared sweep"}
    assert torch.equal(torch.stack(guesses[:2]), torch.stack(guesses[2:]))


def guarded_entropy(logits, *_):
    chances = logits.softmax(-1)
    return -(chances * torch.log(chances + 1e-2)).sum(-1).mean()


def edited_in_place(logits, _, labels):
    logs = logits.log_softmax(-1).clone()
    first = logs.detach().gather(-1, labels.clamp(min=0)[..., None])
    logs[..., 5] *= 3
    return -(first + logs.gather(-1, torch.full_like(labels, 5)[..., None])).mean()


def masked_beyond_the_range(logits, _, labels):
    mask = torch.zeros(logits.shape[-1], device=logits.device)
    mask[0] = torch.finfo(mask.dtype).min
    picked = (logits / 2 + mask).log_softmax(-1).gather(-1, labels.clamp(min=0)[..., None])
    return -(picked.squeeze(-1) * (labels > 0)).mean()


def with_an_infinity(logits, _, labels):
    mask = torch.zeros(logits.shape[-1], device=logits.device)
    mask[:3] = -torch.inf
    return (logits + mask).isinf().sum(-1).float().mean() * LOSSES["focal"](logits, _, labels)


def with_a_constant_in_xlogy(logits, _, labels):
    return torch.xlogy(logits.softmax(-1), 2.0).sum() * LOSSES["focal"](logits, _, labels) / 50


@pytest.mark.parametrize(
    "loss",
    [
        *(guarded_entropy, edited_in_place, masked_beyond_the_range),
        *(with_an_infinity, with_a_constant_in_xlogy),
    ],
)
def test_what_no_sweep_gives_is_stocks_and_says_so(tmp_path, loss):
    (fallback,) = compare(tmp_path, loss).lean_report().fallbacks
    assert "needs the real logits" in fallback.reason


def test_a_teacher_that_was_needed_once_is_lazy_again(tmp_path):
    is_first = itertools.cycle([True, False])

    def loss(logits, teacher, labels):
        spread = teacher.std() if next(is_first) else 1
        return LOSSES["reverse_kl"](logits, teacher, labels) * spread

    assert sum(compare(tmp_path, loss, has_teacher=True).lean_report().fused.values()) == 1


@pytest.mark.parametrize(
    "container", [tuple, torch.nn.ModuleList, lambda models: dict(enumerate(models))]
)
def test_an_ensemble_of_teachers(tmp_path, container):
    teachers = container([teacher_of(), teacher_of(num_hidden_layers=1)])

    def compute_loss(self, model, inputs, **_):
        tokens = inputs["input_ids"]
        with torch.no_grad():
            mean = sum(teachers[index](tokens).logits.softmax(-1) for index in (0, 1)) / 2
        return -(mean * model(tokens).logits.log_softmax(-1)).sum(-1).mean()

    updates = []
    for base in (transformers.Trainer, leantrainer.Trainer):
        cls, (model, data) = type("Own", (base,), {"compute_loss": compute_loss}), task("tied")
        trainer = cls(model, arguments(tmp_path, max_steps=2), train_dataset=data)
        updates.append(weight_update(trainer))
    assert_near(updates[1], updates[0], 1e-4)
    assert_all_fused(trainer)


def compare_peaks(folder):
    tokens = torch.randint(32000, (32, 65))
    data = [{"input_ids": row, "labels": row} for row in tokens]
    for name in ("focal", "preference", "distillation"):
        teacher = teacher_of(vocab_size=32000) if name in OF_TWO_HEADS else None
        peaks = []
        for base in (transformers.Trainer, leantrainer.Trainer):
            cls, model = with_loss(base, LOSSES[name], teacher), task("causal", vocab_size=32000)[0]
            cls(model, arguments(folder, max_steps=1), train_dataset=data).train()
            args = arguments(folder, max_steps=1, per_device_train_batch_size=16)
            peaks.append(peak_growth(cls(model, args, train_dataset=data).train, PLACE))
        assert peaks[1] < 0.4 * peaks[0], (name, peaks)


@pytest.mark.large
@pytest.mark.cpu_only("it reads the host's memory")
def test_a_step_takes_under_40_percent_of_stocks_memory(tmp_path):
    run_in_child(compare_peaks, str(tmp_path))
