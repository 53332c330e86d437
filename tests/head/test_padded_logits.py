"""Per-token quantities of lazy logits have the gaps of their rows, which are never multiplied."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from counting import Counter
from experiments import arguments, assert_near
from gpus import PLACE
from head.written_losses import LOSSES
from leantrainer import LeanConfig
from leantrainer.head.padded import PaddingNeededError, SkippedPadding, completed
from leantrainer.head.scope import HeadFusion
from leantrainer.report import LeanReport

ROWS, LENGTH, WIDTH, CLASSES = 4, 12, 8, 50
MASK = torch.zeros(ROWS, LENGTH, dtype=torch.bool)
MASK[0, :9], MASK[1, 8:], MASK[2, ::4], MASK[3, :2] = True, True, True, True


def scored(labels):
    return labels != -100


def unreduced(logits, _, labels):
    each = F.cross_entropy(logits.transpose(1, 2), labels.clamp(min=0), reduction="none")
    return (each * scored(labels)).sum()


def clipped_ratio(logits, teacher, labels):
    ours, theirs = (
        z.log_softmax(-1).gather(-1, labels.clamp(min=0)[..., None])[..., 0]
        for z in (logits, teacher)
    )
    ratio, gain = (ours - theirs).exp(), torch.linspace(-1, 1, ROWS, device=PLACE)[:, None]
    each = (theirs - ours).abs().sqrt() - torch.min(ratio * gain, ratio.clamp(0.8, 1.2) * gain)
    return (each * scored(labels)).sum() + ((ratio > 1) & scored(labels)).sum()


def with_accuracy(logits, teacher, labels):
    is_right = (logits.argmax(-1) == teacher.argmax(-1)) | (logits.argmax(-1) < CLASSES // 2)
    guesses = teacher.argmax(-1).masked_fill(~scored(labels), -100)
    loss = F.cross_entropy(logits.flatten(0, 1), guesses.flatten())
    return loss * is_right[scored(labels)].sum()


def centred(logits, _, labels):
    logs = logits - logits.logsumexp(-1, keepdim=True)
    return logs.gather(-1, labels.clamp(min=0)[..., None])[scored(labels)].sum()


def on_real_logits(logits, _, labels):
    return (logits.abs().amax(-1) * scored(labels)).sum()


def unmasked(logits, _, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.clamp(min=0).flatten())


def unreduced_and_unmasked(logits, _, labels):
    return F.cross_entropy(logits.transpose(1, 2), labels.clamp(min=0), reduction="none").mean()


def with_a_figure_of_everything(logits, teacher, labels):
    sums = logits.logsumexp(-1)
    loss = clipped_ratio(logits, teacher, labels)
    spread = (sums - teacher.logsumexp(-1)).std().item() + logits.argmax(-1).sum().item() / 100
    return loss * spread + sums.mean() + logits.sum(-1).square().mean()


def by_the_teachers_guesses(logits, teacher, _):
    return logits.log_softmax(-1).gather(-1, teacher.argmax(-1, keepdim=True)).mean()


MASKED = [unreduced, clipped_ratio, with_accuracy, centred, on_real_logits]
UNMASKED = [unmasked, unreduced_and_unmasked, with_a_figure_of_everything, by_the_teachers_guesses]
ALL = LOSSES | {loss.__name__: loss for loss in (*MASKED, *UNMASKED)}
READERS = {
    *(loss.__name__ for loss in UNMASKED),
    *("distillation", "jensen_shannon_by_chances", "soft_targets", "with_guards"),
    *("guarded_against_infinities", "with_tensors_as_temperatures"),
}
TAKE_REAL_ROWS = {"focal_by_nll", "focal_by_index", "reverse_kl", "by_masked_select"}


def run(folder, loss, mode, teacher_mode=torch.no_grad, before=None):
    """In the mode "whole" nothing is marked. Returns the numbers, the reads and the counts."""
    torch.manual_seed(0)
    heads = nn.ModuleDict({name: nn.Linear(WIDTH, CLASSES, bias=False) for name in "ab"}).to(PLACE)
    leaves = [torch.randn(ROWS, LENGTH, WIDTH).to(PLACE).requires_grad_() for _ in heads]
    labels = torch.randint(CLASSES, MASK.shape).masked_fill(~MASK, -100).to(PLACE)
    paddings, report = [], LeanReport()

    def logits_of(head, leaf):
        states, has_grad = leaf.sin(), torch.is_grad_enabled()
        if mode == "skipped":
            states = states.masked_fill(~MASK[..., None].to(PLACE), 0.7)
        if mode in ("skipped", "watched"):
            compute = torch.set_grad_enabled(has_grad)(lambda: [leaf.sin()])
            paddings.append(SkippedPadding(compute if mode == "skipped" else None))
            paddings[-1].mark(states, ~MASK[..., None], 0, watches_gradient=False)
        return head(states)

    fusing = HeadFusion(LeanConfig(), report).around(heads, arguments(folder))
    with contextlib.nullcontext() if mode == "stock" else fusing, Counter() as counter:
        with teacher_mode():
            teacher = logits_of(heads["b"], leaves[1])
        value = loss(logits_of(heads["a"], leaves[0]), teacher, labels, *before or ())
        value.backward()
        del teacher
        numbers = [completed(value).detach(), leaves[0].grad, heads["a"].weight.grad]
    return numbers, any(padding.is_read for padding in paddings), counter, report


def assert_same(found, wanted):
    for one, other in zip(found, wanted, strict=True):
        assert_near(one, other, 1e-4)


@pytest.mark.parametrize("name", ALL)
def test_a_loss_reads_the_padding_only_if_it_depends_on_it(tmp_path, name):
    wanted, *_ = run(tmp_path, ALL[name], "stock")
    for mode in ("whole", "watched", "skipped"):
        found, is_read, counter, report = run(tmp_path, ALL[name], mode)
        assert_same(found, wanted)
        if mode == "whole":
            flops, fallbacks = counter.flops, len(report.fallbacks)
        else:
            assert (is_read, len(report.fallbacks)) == (name in READERS, fallbacks)
    if not (is_read or PLACE.type == "cuda"):
        share = 1 if name in TAKE_REAL_ROWS else MASK.float().mean()
        assert counter.flops <= 1.01 * share * flops


@pytest.mark.parametrize("loss", [clipped_ratio, with_a_figure_of_everything])
def test_a_teacher_in_inference_mode(tmp_path, loss):
    found, *_ = run(tmp_path, loss, "skipped", torch.inference_mode)
    assert_same(found, run(tmp_path, loss, "stock")[0])


def test_a_bad_label_in_the_padding_is_still_refused(tmp_path):
    def loss(logits, _, labels, reduction):
        bad = labels.masked_fill(~scored(labels), CLASSES + 7)
        each = F.cross_entropy(logits.transpose(1, 2), bad, reduction=reduction)
        return (each * scored(labels)).sum()

    for reduction in ("none", "mean"):
        with pytest.raises(ValueError, match=f"label {CLASSES + 7} "):
            run(tmp_path, loss, "skipped", before=[reduction])


def test_a_read_after_an_edit_of_the_head_is_refused(tmp_path):
    def loss(logits, _, labels):
        sums, alias = logits.logsumexp(-1), logits.form.projection.weight.detach()
        alias.data.mul_(2)
        return sums.mean()

    with pytest.raises((PaddingNeededError, RuntimeError), match="changing the head"):
        run(tmp_path, loss, "skipped")


@pytest.mark.gpu
@pytest.mark.parametrize("loss", [unreduced, clipped_ratio, LOSSES["with_z_loss_and_entropy"]])
def test_gaps_cost_a_gpu_one_wait(tmp_path, loss):
    whole, skipped = (run(tmp_path, loss, mode)[2].waits for mode in ("whole", "skipped"))
    assert skipped <= whole + 1
