"""Random code on a tensor with gaps must give the value and the gradients of the true tensor."""

import contextlib
import random
import sys

import pytest
import torch
import torch.nn.functional as F

from counting import Counter
from gpus import PLACE
from leantrainer.head.padded import (
    Padded,
    PaddingNeededError,
    SkippedPadding,
    UnseenReads,
    completed,
)

ROWS, LENGTH, WIDTH = 3, 5, 4
GAPS = torch.tensor([[0, 0, 0, 0, 0], [0, 0, 1, 1, 1], [0, 1, 0, 1, 1]]).bool()[..., None]
MASK = ~GAPS[..., 0].to(PLACE)
LAST = torch.tensor([4, 1, 2], device=PLACE)
WEIGHT = torch.linspace(-1, 1, WIDTH**2).view(WIDTH, WIDTH).to(PLACE)
LABELS = torch.ones(ROWS, LENGTH, dtype=torch.long, device=PLACE).masked_fill(~MASK, -100)


def doubled_through_a_view(x):
    x = x.clone()
    x[:, 1:].mul_(2)
    return x


def halved_in_place(x):
    return x.clone().div_(2)


def masked_in_place(x):
    x = x.clone()
    x[~MASK] = 0
    return x


# These keep the shape, and the first ones never need the padding.
KEEP_GAPS = [
    lambda x: F.linear(x, WEIGHT).tanh(),
    lambda x: F.layer_norm(x, [WIDTH]),
    lambda x: x + x.softmax(-1),
    lambda x: x.reshape(-1, WIDTH).view(ROWS, LENGTH, WIDTH).double().float(),
    lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
    halved_in_place,
    lambda x: x * x.sum(-1, keepdim=True),
    lambda x: x.chunk(2, -1)[1].repeat_interleave(2, -1),
    lambda x: x * MASK[..., None],
    masked_in_place,
    lambda x: torch.cat([x[:1], torch.stack(x[1:].unbind())]),
    lambda x: torch.cat([x[..., 2:], x[..., :2]], -1),
    lambda x: F.pad(x.roll(2, 1).flip(0).flip(0).roll(-2, 1), (0, 0, 1, 0))[:, 1:],
    lambda x: x[torch.arange(ROWS, device=PLACE)].index_select(2, LAST.new_tensor([3, 2, 1, 0])),
    lambda x: torch.min(x, x.clamp(-0.2, 0.3) @ WEIGHT),
    lambda x: torch.where(x > 0.1, x, -x),
    lambda x: x.where(MASK[..., None], x.tanh()),
    lambda x: F.normalize(x + 2, dim=-1) * F.cosine_similarity(x + 2, x.exp(), dim=-1)[..., None],
    lambda x: F.mse_loss(x, x.tanh(), reduction="none"),
]
MIX = [
    lambda x: x.cumsum(1).flip(1),
    lambda x: x + x.softmax(1),
    lambda x: x - x.detach().mean(),
    lambda x: x * x.sum().item(),
    lambda x: torch.einsum("blw,bmw->blw", x, x),
    lambda x: torch.zeros(x.shape, device=PLACE).add_(x),
    lambda x: x.roll(1, 1),
    lambda x: torch.cat([x[..., :1], F.pad(x[..., 2:], (0, 1))], -1),
    lambda x: torch.cat([x[:, 3:], x[:, :3]], 1),
    lambda x: x * (x[:, -1:] > 0),
    lambda x: x.masked_fill(x.flip(1) > 0.3, 1.0),
    lambda x: x * (MASK[..., None] * x[:, :1].abs()),
    doubled_through_a_view,
]
IGNORE_PADDING = [
    lambda x: x[:, 0].square().sum(),
    lambda x: x[MASK].square().sum(),
    lambda x: (x * MASK.unsqueeze(-1).expand_as(x).float()).sum(1).square().sum(),
    lambda x: x.masked_fill(~MASK[..., None], -9.0).max(1).values.sum(),
    lambda x: torch.where(MASK[..., None], x, 0.0).square().sum(),
    lambda x: x[torch.arange(ROWS, device=PLACE), LAST].square().sum(),
    lambda x: F.cross_entropy(x.flatten(0, 1), LABELS.flatten()),
    lambda x: (x.log_softmax(-1).gather(-1, LABELS.clamp(min=0)[..., None])[..., 0] * MASK).sum(),
]
READ_PADDING = [
    lambda x: x.square().mean(),
    lambda x: x[:, -1].sum(),
    lambda x: F.cross_entropy(x.transpose(1, 2), LABELS.clamp(min=0)),
    lambda x: x[:, 0].sum() * float(x.detach().cpu().numpy().max()),
]


def marked(leaf, function=torch.sin):
    x, skipped = function(leaf), SkippedPadding(lambda: [function(leaf)])
    x = x.masked_fill(~MASK[..., None], 0.7)
    skipped.mark(x, GAPS, 0, watches_gradient=True)
    return x, skipped


def run(steps, skips):
    leaf = torch.randn(ROWS, LENGTH, WIDTH, generator=torch.Generator().manual_seed(0))
    leaf = leaf.to(PLACE).requires_grad_()
    x, skipped = marked(leaf) if skips else (leaf.sin(), None)
    for step in steps:
        x = step(x)
    x.backward()
    return completed(x).detach(), leaf.grad, skips and skipped.is_read


@pytest.mark.parametrize("mixes", [False, True])
def test_random_code_sees_the_true_values(mixes):
    for seed in range(150):
        rng = random.Random(seed)
        steps = rng.choices(KEEP_GAPS + MIX * mixes, k=rng.randint(0, 4))
        steps.append(rng.choice(IGNORE_PADDING + READ_PADDING * mixes))
        *expected, _ = run(steps, skips=False)
        try:
            *found, was_read = run(steps, skips=True)
        except PaddingNeededError:  # a trainer starts the step again
            assert {doubled_through_a_view, masked_in_place, halved_in_place} & set(steps) and mixes
            continue
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4, msg=f"seed {seed}")
        assert mixes or not was_read, seed


class Spread(torch.autograd.Function):
    """It never looks at its input."""

    @staticmethod
    def forward(ctx, x):
        return torch.zeros((), device=PLACE)

    @staticmethod
    def backward(ctx, gradient):
        return gradient.expand(ROWS, LENGTH, WIDTH)


def through_a_nodes_hook(x):
    masked = x * MASK[..., None]
    masked.grad_fn.register_hook(lambda gradients, _: (gradients[0] + 1, None))
    return masked.sum()


@pytest.mark.parametrize("is_watched", [False, True])
@pytest.mark.parametrize("loss", [Spread.apply, through_a_nodes_hook])
def test_a_gradient_that_slips_into_the_padding_is_refused(loss, is_watched):
    watching = UnseenReads(lambda: None) if is_watched else contextlib.nullcontext()
    with pytest.raises(RuntimeError, match="trim_padding=False"), watching:
        run([lambda x: loss(x)], skips=True)


@pytest.mark.parametrize("later_mode", [contextlib.nullcontext, Counter])
def test_a_pause_takes_the_profiling_hook_off(later_mode):
    with UnseenReads(lambda: None) as watcher, later_mode():
        with watcher.paused(), watcher.paused():
            assert sys.getprofile() is None
        assert sys.getprofile() is not None
    assert sys.getprofile() is None and not watcher.saw_custom_backward


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x.abs() - 0.7).abs().sqrt(),
        lambda x: 1 / (x - 0.7),
        lambda x: (x - 0.7).abs().log(),
        lambda x: (x - 0.7).square().add_(0.0).pow_(0.25),
        lambda x: (200 * (x - 0.7).abs().neg().add(1e-3).sign()).exp(),
    ],
)
def test_a_filling_never_becomes_what_a_mask_cannot_remove(function):
    steps = [function, lambda x: (x * MASK[..., None]).sum()]
    *found, was_read = run(steps, skips=True)
    torch.testing.assert_close(found, list(run(steps, skips=False)[:2]))
    assert not was_read


@pytest.mark.parametrize("reads", [False, True])
def test_two_backbones_outputs_share_their_gaps(reads):
    leaf = torch.randn(ROWS, LENGTH, WIDTH, device=PLACE)
    (one, first), (other, second) = marked(leaf), marked(leaf, torch.cos)
    weights = MASK[..., None] | reads
    found = completed(((one - other) * weights).sum(1))
    torch.testing.assert_close(found, ((leaf.sin() - leaf.cos()) * weights).sum(1))
    assert first.is_read == second.is_read == reads


@pytest.mark.parametrize("combine", [torch.sub, lambda one, other: one.clone().sub_(other)])
def test_a_kept_output_of_one_backbone_does_not_read_a_later_ones_padding(combine):
    leaf = torch.randn(ROWS, LENGTH, WIDTH, device=PLACE)
    (kept, first), (other, second) = marked(leaf), marked(leaf, torch.cos)
    both = combine(kept, other)
    torch.testing.assert_close(completed(kept), leaf.sin())
    assert first.is_read and second.is_read == (combine is not torch.sub)
    torch.testing.assert_close(completed(both), leaf.sin() - leaf.cos())


@pytest.mark.gpu
def test_one_wait_answers_for_every_mask():
    leaf = torch.randn(ROWS, LENGTH, WIDTH, device=PLACE, requires_grad=True)
    with Counter() as counter, UnseenReads(lambda: None):
        x, skipped = marked(leaf)
        x = F.linear(x, WEIGHT).tanh()
        figures = [loss(x) for loss in IGNORE_PADDING if loss is not IGNORE_PADDING[1]]
        sum(figures).backward()
    assert (counter.waits, skipped.is_read) == (1, False)
    assert {type(figure) for figure in figures} == {torch.Tensor}


def test_a_tensor_that_is_kept_becomes_an_ordinary_one_with_true_values():
    true = torch.randn(ROWS, LENGTH, WIDTH, device=PLACE)
    x, skipped = true * MASK[..., None], SkippedPadding(lambda: [true])
    skipped.mark(x, ~MASK[..., None], 0, watches_gradient=False)
    kept = x[:, 1:].exp()
    assert type(kept) is Padded
    skipped.fill()
    assert type(kept) is torch.Tensor and torch.equal(kept, true[:, 1:].exp())
