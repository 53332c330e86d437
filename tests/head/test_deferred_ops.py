"""Each recorded operation fuses to stock's gradients, and later gives stock's very values."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

from gpus import PLACE
from leantrainer import LeanConfig
from leantrainer.head.scope import HeadFusion
from leantrainer.report import LeanReport

SHAPE = (3, 4, 7)
CLASSES = SHAPE[-1]
ROWS = torch.tensor([2, 0, 2], device=PLACE)
OFFSETS = torch.linspace(-1, 1, CLASSES, device=PLACE)


def whole_rows(index):
    return index[..., None].expand(*index.shape, CLASSES)


RECORDED = {
    "clone": lambda x: x.clone().contiguous(),
    "reshape": lambda x: x.flatten().view(2, 1, -1, CLASSES).squeeze(1),
    "transpose": lambda x: x.transpose(0, 1),
    "slice": lambda x: x[:, 1:-1],
    "class slice": lambda x: x[..., 2:6],
    "index": lambda x: x[torch.arange(3), ROWS],
    "mask": lambda x: x[ROWS > 0],
    "cast": lambda x: x.float().to(PLACE.type),
    "scale": lambda x: -3 * x / 7,
    "cap": lambda x: torch.tanh(x / 0.7) * 0.7,
    "bias": lambda x: x * 3 + OFFSETS,
    "index_select": lambda x: x.index_select(1, ROWS),
    "index_select by name": lambda x: torch.index_select(x, dim=-3, index=ROWS),
    "gather": lambda x: torch.gather(x.view(-1, CLASSES), 0, whole_rows(ROWS)),
    "gather from part of the batch": lambda x: x.gather(-2, whole_rows(ROWS.expand(2, 3))),
    "gather of capped rows": lambda x: x.tanh().gather(1, whole_rows(ROWS[:, None])),
}
PICKED = {
    "index_select of classes": lambda x: x.index_select(-1, ROWS),
    "gather of classes": lambda x: x.gather(2, whole_rows(ROWS[:, None])),
    "gather across rows": lambda x: x.gather(
        1, torch.arange(3 * CLASSES).to(PLACE).view(3, 1, -1) % 4
    ),
    "gather of fewer classes": lambda x: x.gather(1, ROWS.view(3, 1, 1).expand(3, 1, 2)),
}


@pytest.fixture(scope="module")
def args(tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("out"))
    return transformers.TrainingArguments(folder, report_to=[])


@pytest.fixture
def both_ways(args):
    """Runs `use(logits)` stock and fused. Gives each way's result and gradients, and the report."""

    def run(use, config, report):
        torch.manual_seed(0)
        head = nn.Linear(5, CLASSES, device=PLACE)
        hidden = torch.randn(*SHAPE[:-1], 5, device=PLACE, requires_grad=True)
        with HeadFusion(config, report).around(head, args):
            result = use(head(hidden))
            result.square().sum().backward()
        return result.detach(), hidden.grad, head.weight.grad, head.bias.grad

    def compare(use):
        report = LeanReport()
        stock = run(use, LeanConfig(fuse_head=False), LeanReport())
        return stock, run(use, LeanConfig(), report), report

    return compare


def labels_for(rows, classes):
    labels = torch.arange(rows.numel(), device=PLACE) * 5 % classes
    labels[0] = -100
    return labels.view(rows)


def loss_of(logits):
    rows = logits.reshape(-1, logits.shape[-1])
    return F.cross_entropy(rows, labels_for(rows.shape[:1], rows.shape[1]))


@pytest.mark.parametrize("name", RECORDED)
def test_the_loss_stays_fused(both_ways, name):
    stock, lean, report = both_ways(lambda x: loss_of(RECORDED[name](x)))
    torch.testing.assert_close(lean, stock)
    assert report.fused and not report.fallbacks


@pytest.mark.parametrize("name", PICKED)
def test_single_logits_are_not_taken_for_whole_rows(both_ways, name):
    stock, lean, report = both_ways(lambda x: loss_of(PICKED[name](x)))
    torch.testing.assert_close(lean, stock)
    assert {fused.operation for fused in report.fused} <= {"gather", "index_select"}


@pytest.mark.parametrize("name", RECORDED)
def test_values_made_real_later_are_exact(both_ways, name):
    stock, lean, _ = both_ways(lambda x: RECORDED[name](x).sin())
    torch.testing.assert_close(lean, stock, rtol=0, atol=0)


@pytest.mark.parametrize("changed", [0, 1], ids=["the logits", "the result"])
@pytest.mark.parametrize("name", RECORDED)
def test_a_change_in_place_reaches_views_and_spares_copies(both_ways, name, changed):
    def use(logits):
        values = logits.detach()  # autograd forbids changing what gather has read
        pair = values, RECORDED[name](values)
        pair[changed].add_(1)
        return torch.cat([tensor.flatten() for tensor in (logits, *pair)])

    stock, lean, _ = both_ways(use)
    torch.testing.assert_close(lean, stock, rtol=0, atol=0)


@pytest.mark.parametrize(
    "take",
    [
        lambda x, index: x[index],
        lambda x, index: x.index_select(0, index),
        lambda x, index: x.gather(0, whole_rows(index[:, None])),
    ],
    ids=["index", "index_select", "gather"],
)
def test_an_index_may_change_before_the_rows_are_read(both_ways, take):
    def use(logits):
        index = ROWS.clone()
        taken = take(logits.detach(), index)
        index.zero_()
        return taken.sin() + logits.sum()

    stock, lean, _ = both_ways(use)
    torch.testing.assert_close(lean, stock, rtol=0, atol=0)


def likelihood_of(rows, **options):
    labels = labels_for(rows.shape[:1] + rows.shape[2:], rows.shape[1])
    return F.nll_loss(rows, labels, **options)


LOG_PROBABILITIES = {
    "rows": lambda x: F.log_softmax(x.view(-1, CLASSES), dim=1),
    "module": lambda x: nn.LogSoftmax(-1)(x).flatten(0, 1),
    "with a dtype": lambda x: torch.log_softmax(x, 2, torch.float32).view(-1, CLASSES),
    "capped": lambda x: (x.tanh() * 3).log_softmax(-1)[0],
    "shifted": lambda x: x.log_softmax(-1)[:, :-1].contiguous().float().view(-1, CLASSES),
    "doubled": lambda x: x[0].log_softmax(-1) * 2,
    "classes first before": lambda x: x.transpose(1, 2).log_softmax(1),
    "classes first after": lambda x: x.log_softmax(-1).transpose(1, 2),
}
# Each would be wrong if log-probabilities were taken for logits, or the other way round.
NOT_LIKELIHOODS = {
    "no log_softmax": lambda x: likelihood_of(x[0]),
    "over the rows": lambda x: likelihood_of(x[0].log_softmax(0)),
    "over several rows at once": lambda x: likelihood_of(x.flatten(1).log_softmax(-1)),
    "in float64": lambda x: likelihood_of(x[0].log_softmax(-1, dtype=torch.float64)),
    "some classes": lambda x: likelihood_of(x[0].log_softmax(-1)[:, :4]),
    "offset": lambda x: likelihood_of(x[0].log_softmax(-1) + OFFSETS),
    "capped": lambda x: likelihood_of(x[0].log_softmax(-1).tanh()),
    "squared error": lambda x: F.mse_loss(x.log_softmax(-1), torch.zeros(SHAPE, device=PLACE)),
    "best values": lambda x: x.detach().log_softmax(-1).max(-1).values + x.sum(),
}


@pytest.mark.parametrize("options", [{}, {"weight": OFFSETS + 2}, {"reduction": "none"}])
@pytest.mark.parametrize("name", LOG_PROBABILITIES)
def test_log_softmax_and_nll_loss_fuse(both_ways, name, options):
    stock, lean, report = both_ways(lambda x: likelihood_of(LOG_PROBABILITIES[name](x), **options))
    torch.testing.assert_close(lean, stock)
    assert report.fused and not report.fallbacks


@pytest.mark.parametrize("name", LOG_PROBABILITIES)
def test_log_probabilities_made_real_later_are_exact(both_ways, name):
    def use(logits):
        taken = LOG_PROBABILITIES[name](logits)
        logits.detach().zero_()
        return taken.exp()

    stock, lean, _ = both_ways(use)
    torch.testing.assert_close(lean, stock, rtol=0, atol=0)


@pytest.mark.parametrize("name", NOT_LIKELIHOODS)
def test_other_uses_of_log_softmax_are_left_to_torch(both_ways, name):
    stock, lean, report = both_ways(NOT_LIKELIHOODS[name])
    torch.testing.assert_close(lean, stock, rtol=0, atol=0)
    assert report.fallbacks and not report.fused


@pytest.mark.parametrize("dtype", [None, torch.float32])
def test_log_probabilities_keep_their_precision_after_autocast_ends(dtype, args):
    head, hidden = nn.Linear(5, CLASSES, device=PLACE), torch.randn(4, 5, device=PLACE)

    def values():
        with torch.autocast(PLACE.type):
            log_probabilities = head(hidden).log_softmax(-1, dtype=dtype)
        return log_probabilities.dtype, log_probabilities.tolist()

    stock = values()
    with HeadFusion(LeanConfig(), LeanReport()).around(head, args):
        assert values() == stock


def test_a_custom_function_gets_the_gradient_of_log_softmax(both_ways):
    class Doubled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, values):
            return values * 2

        @staticmethod
        def backward(ctx, gradient):
            return gradient * 2

    stock, lean, _ = both_ways(lambda x: Doubled.apply(x.log_softmax(-1).transpose(1, 2)))
    torch.testing.assert_close(lean, stock)


def test_log_probabilities_are_not_streamed_as_logits(both_ways):
    pending = []

    def use(logits):
        pending.extend(getattr(x, "is_pending", None) for x in (logits, logits.log_softmax(-1)))
        return logits

    both_ways(use)
    assert pending == [None, None, True, False]
