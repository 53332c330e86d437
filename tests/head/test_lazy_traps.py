"""Ways in which lazy logits could give wrong numbers without anyone noticing."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from experiments import arguments
from gpus import PLACE
from leantrainer import LeanConfig
from leantrainer.head.lazy import LazyLogits
from leantrainer.head.scope import HeadFusion
from leantrainer.report import LeanReport

CLASSES = 23
LABELS = torch.tensor([[3, -100, 22], [0, 7, 7]], device=PLACE)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = nn.Embedding(CLASSES, 6), nn.Linear(6, CLASSES)
        self.head.weight = self.embed.weight
        self.to(PLACE)

    def hidden(self):
        return self.embed(LABELS.abs() % CLASSES).sin()

    def forward(self):
        return self.head(self.hidden())


@pytest.fixture(scope="module")
def args(tmp_path_factory):
    return arguments(tmp_path_factory.mktemp("out"))


def fusing(model, args, report=None):
    return HeadFusion(LeanConfig(), report or LeanReport()).around(model, args)


def loss_of(logits):
    return F.cross_entropy(logits.reshape(-1, CLASSES), LABELS.flatten())


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, how):
        if how == "in place":
            ctx.mark_dirty(logits)
            return logits.mul_(2)
        return logits if how == "itself" else logits * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2, None


def read_under_no_grad(model):
    logits = model()
    with torch.no_grad():
        offset = logits.sum()
    return loss_of(logits) + offset


def derived_under_no_grad(model):
    logits = model()
    with torch.no_grad():
        constant = logits * 3
    return loss_of(logits) + loss_of(constant) + loss_of(logits.detach())


def changed_in_place(model):
    logits = model()
    view, copied = logits.view(-1, CLASSES), logits * 1.0
    logits[..., 1] = -9.0
    return loss_of(view) + 2 * loss_of(copied)


def changed_through_a_view(model):
    logits = model()
    logits[0].mul_(3)
    return loss_of(logits)


def changed_through_data(model):
    logits = model()
    logits.data.clamp_(max=0.5)
    return loss_of(logits)


def used_again_after_the_loss(model):
    logits = model()
    return loss_of(logits) + logits.logsumexp(-1).square().mean()


def with_a_gradient_hook(model):
    logits = model()
    logits.register_hook(lambda gradient: gradient * 5)
    return loss_of(logits)


def with_module_hooks(model):
    model.head.register_forward_pre_hook(lambda _, inputs: inputs[0] * 2)
    model.head.register_forward_hook(lambda _, __, output: output.exp())
    return loss_of(model())


def with_a_backward_hook(model):
    model.head.register_full_backward_hook(lambda _, gradients, __: (gradients[0] * 3,))
    return loss_of(model())


def frozen_with_its_input_overwritten(model):
    model.head.weight = nn.Parameter(model.embed.weight.detach().clone(), requires_grad=False)
    hidden = model.hidden() + 0
    logits = model.head(hidden)
    hidden += 1
    return loss_of(logits)


def twice_differentiated(model):
    loss = Doubled.apply(model(), "copy").square().sum()
    return torch.autograd.grad(loss, model.embed.weight, create_graph=True)[0].square().sum()


def with_a_gradient_penalty(model):
    loss = loss_of(model())
    return loss + torch.autograd.grad(loss, model.embed.weight, create_graph=True)[0].square().sum()


CASES = {
    **{
        how: lambda model, how=how: loss_of(Doubled.apply(model(), how))
        for how in ("copy", "itself", "in place")
    },
    "reentrant around the head": lambda m: loss_of(
        checkpoint(m.head, m.hidden(), use_reentrant=True)
    ),
    "reentrant around the loss": lambda m: checkpoint(loss_of, m(), use_reentrant=True),
    "checkpoint around the head": lambda m: loss_of(
        checkpoint(m.head, m.hidden(), use_reentrant=False)
    ),
    "checkpoint around both": lambda m: checkpoint(
        lambda h: loss_of(m.head(h)), m.hidden(), use_reentrant=False
    ),
    "classes first": lambda model: F.cross_entropy(model().transpose(1, 2), LABELS),
    "softmax over positions": lambda model: F.cross_entropy(
        model(), LABELS[:, :1].expand(2, CLASSES) % 3
    ),
    "rows cut across classes": lambda model: F.cross_entropy(
        model().view(-1, 6), torch.arange(23, device=PLACE) % 6
    ),
    "soft labels": lambda model: F.cross_entropy(
        model()[0], torch.full((3, CLASSES), 1 / CLASSES, device=PLACE)
    ),
    "as the target": lambda model: F.mse_loss(model.embed.weight[:, 0], model()[0, 0]),
    "in a list": lambda model: loss_of(torch.cat([model()[:1], model()[1:]])),
    "squeezed regression": lambda model: F.mse_loss(model()[..., :1].squeeze(), LABELS / 100),
    "capped twice": lambda model: loss_of(torch.tanh(torch.tanh(model() / 2) * -3) * 4),
    **{
        case.__name__: case
        for case in (
            read_under_no_grad,
            derived_under_no_grad,
            changed_in_place,
            changed_through_a_view,
            changed_through_data,
            used_again_after_the_loss,
            with_a_gradient_hook,
            with_module_hooks,
            with_a_backward_hook,
            frozen_with_its_input_overwritten,
            twice_differentiated,
            with_a_gradient_penalty,
        )
    },
}


@pytest.mark.parametrize("name", CASES)
def test_loss_and_gradients_equal_stocks(args, name):
    stock, lean = Tied(), Tied()
    expected = CASES[name](stock)
    expected.backward()
    with fusing(lean, args):
        assert isinstance(lean(), LazyLogits)
        found = CASES[name](lean)
        found.backward()
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        [p.grad for p in lean.parameters()], [p.grad for p in stock.parameters()]
    )


def test_a_hook_that_could_never_fire_raises(args):
    model = Tied()
    with fusing(model, args), pytest.raises(RuntimeError, match="before the loss"):
        logits = model()
        loss_of(logits)
        logits.retain_grad()


def test_a_fused_optimizer_cannot_make_logits_stale(args):
    model = Tied()
    expected = model().detach()
    with fusing(model, args):
        logits = model()
        loss_of(logits).backward()
        torch.optim.AdamW(model.parameters(), lr=1, fused=True).step()
        torch.testing.assert_close(logits + 0, expected)


def test_weights_changed_by_hand_make_logits_unreadable(args):
    model = Tied()
    with pytest.raises(RuntimeError, match="have changed"), fusing(model, args):
        logits = model()
        with torch.no_grad():
            model.head.bias.add_(1)
        logits.sum()


def test_stale_logits_raise_only_when_they_are_read(args):
    model = Tied()
    with fusing(model, args):
        logits = model()
        with torch.no_grad():
            model.head.bias.add_(1)
    with pytest.raises(RuntimeError, match="have changed"):
        logits.sum()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_leaving_torch(args, mode):
    model = Tied()
    ways = [
        lambda t: t.cpu().numpy() if t.is_cuda else t.numpy(),
        lambda t: t.tolist(),
        copy.deepcopy,
        lambda t: pickle.loads(pickle.dumps(t)),
        torch.from_dlpack,
    ]
    with mode():
        expected = model()
        with fusing(model, args):
            for way in ways:
                torch.testing.assert_close(torch.as_tensor(way(model()), device=PLACE), expected)
            assert repr(model()) == repr(expected)


def test_a_head_with_a_forward_of_its_own_is_never_read_past(args):
    class Quantized(nn.Linear):
        def forward(self, input):
            return F.linear(input, self.weight.round(), self.bias)

    model, report = Tied(), LeanReport()
    model.head = Quantized(6, CLASSES, device=PLACE)
    with fusing(model, args, report):
        assert type(model()) is torch.Tensor
    assert "Quantized has a forward of its own" in str(report)


def test_a_parametrized_weight_is_fused_with_its_gradient(args):
    gradients, report = [], LeanReport()
    for fuse_head in (False, True):
        model = Tied()
        model.head = nn.utils.parametrizations.weight_norm(nn.Linear(6, CLASSES, device=PLACE))
        with HeadFusion(LeanConfig(fuse_head=fuse_head), report).around(model, args):
            loss_of(model()).backward()
        gradients.append([weight.grad for weight in model.parameters()])
    torch.testing.assert_close(gradients[1], gradients[0])
    assert report.fused
