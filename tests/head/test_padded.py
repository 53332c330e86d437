"""Random code on a tensor with gaps must give the value and the gradients of the true tensor."""

import random

import pytest
import torch
import torch.nn.functional as F

from leantrainer.head.padded import Padded, PaddingNeededError, SkippedPadding, completed

ROWS, LENGTH, WIDTH = 3, 5, 4
MASK = torch.arange(LENGTH) < torch.tensor([5, 2, 3])[:, None]
WEIGHT = torch.linspace(-1, 1, WIDTH**2).view(WIDTH, WIDTH)
LABELS = torch.ones(ROWS, LENGTH, dtype=torch.long).masked_fill(~MASK, -100)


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
]
MIX = [
    lambda x: x.cumsum(1).flip(1),
    lambda x: x + x.softmax(1),
    lambda x: x - x.detach().mean(),
    lambda x: x * x.sum().item(),
    lambda x: torch.einsum("blw,bmw->blw", x, x),
    lambda x: torch.zeros(x.shape).add_(x),
    lambda x: x * (MASK[..., None] * x[:, :1].abs()),
    doubled_through_a_view,
]
IGNORE_PADDING = [
    lambda x: x[:, 0].square().sum(),
    lambda x: x[MASK].square().sum(),
    lambda x: (x * MASK.unsqueeze(-1).expand_as(x).float()).sum(1).square().sum(),
    lambda x: x.masked_fill(~MASK[..., None], -9.0).max(1).values.sum(),
    lambda x: torch.where(MASK[..., None], x, 0.0).square().sum(),
    lambda x: x[torch.arange(ROWS), MASK.sum(1) - 1].square().sum(),
    lambda x: F.cross_entropy(x.flatten(0, 1), LABELS.flatten()),
    lambda x: (x.log_softmax(-1).gather(-1, LABELS.clamp(min=0)[..., None])[..., 0] * MASK).sum(),
]
READ_PADDING = [
    lambda x: x.square().mean(),
    lambda x: x[:, -1].sum(),
    lambda x: F.cross_entropy(x.transpose(1, 2), LABELS.clamp(min=0)),
    lambda x: x[:, 0].sum() * float(x.detach().numpy().max()),
]


def run(steps, skips):
    leaf = torch.randn(
        ROWS, LENGTH, WIDTH, generator=torch.Generator().manual_seed(0)
    ).requires_grad_()
    x, skipped = leaf.sin(), SkippedPadding(lambda: [leaf.sin()])
    if skips:
        x = x.masked_fill(~MASK[..., None], 0.7)
        skipped.mark(x, ~MASK[..., None], 0, watches_gradient=True)
    for step in steps:
        x = step(x)
    x.backward()
    return completed(x).detach(), leaf.grad, skipped.is_read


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


def test_a_gradient_that_slips_through_a_custom_function_is_refused():
    class Spread(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x[:, 0].clone()

        @staticmethod
        def backward(ctx, gradient):
            return gradient[:, None].expand(-1, LENGTH, -1)

    with pytest.raises(RuntimeError, match="trim_padding=False"):
        run([Spread.apply, torch.sum], skips=True)


def test_a_tensor_that_is_kept_becomes_an_ordinary_one_with_true_values():
    true = torch.randn(ROWS, LENGTH, WIDTH)
    x, skipped = true * MASK[..., None], SkippedPadding(lambda: [true])
    skipped.mark(x, ~MASK[..., None], 0, watches_gradient=False)
    kept = x[:, 1:].exp()
    assert type(kept) is Padded
    skipped.fill()
    assert type(kept) is torch.Tensor and torch.equal(kept, true[:, 1:].exp())
