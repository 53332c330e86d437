"""Per-token quantities and their gradients agree with float64, row by row."""

from dataclasses import replace

import pytest
import torch

from leantrainer.ops.operands import Projection
from leantrainer.ops.tokens import sweep_tokens
from ops.loss_problems import AMPLE_SCRATCH, TIGHT_SCRATCH
from ops.token_problems import (
    OF_ONE_HEAD,
    check_sweep,
    logits_of,
    make_heads,
    outcome,
    plain,
    swept,
    widened,
)

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)


@DTYPES
@pytest.mark.parametrize("name", OF_ONE_HEAD)
def test_each_quantity_alone(backend, name, dtype):
    check_sweep(make_heads(backend, dtype=dtype), [name])


@pytest.mark.parametrize(
    "options",
    [
        {"scale": 0.4, "softcap": 1.5},
        {"scale": -0.7, "bias": False},
        {"compute_dtype": torch.float16},
        {"dtype": torch.bfloat16, "compute_dtype": torch.float32, "trained": ("bias",)},
        {"trained": ("weight",)},
        {"rows": 1},
        {"classes": 4099},
    ],
    ids=str,
)
@pytest.mark.parametrize("scratch", [TIGHT_SCRATCH, AMPLE_SCRATCH])
def test_all_quantities_share_a_sweep(backend, options, scratch):
    heads = make_heads(backend, **options)
    if options.get("dtype"):  # a 16-bit gradient could not meet float32's tolerance
        heads = [replace(head, bias=head.bias.float()) for head in heads]
    check_sweep(heads, OF_ONE_HEAD[:-1], scratch=scratch)


@DTYPES
@pytest.mark.parametrize(
    "names", [OF_ONE_HEAD[:3], OF_ONE_HEAD[:4]], ids=["as told", "with entropy"]
)
def test_a_frozen_head_that_expects_only_likelihoods(backend, dtype, names):
    check_sweep(make_heads(backend, dtype=dtype, trained=("input",)), names, likelihoods_only=True)


@DTYPES
@pytest.mark.parametrize("second_weight", [0.0, 0.5, 0.05])
def test_divergences_between_heads_of_different_widths(backend, dtype, second_weight):
    heads = make_heads(backend, (19, 32), dtype=dtype, scale=0.5)
    check_sweep(heads, ["divergence"], second_weight=second_weight)


def test_a_pair_gives_each_heads_own_quantities_too(backend):
    student, teacher = make_heads(backend, (19, 7))
    heads = [replace(student, softcap=3.0), replace(teacher, trained=())]
    check_sweep(heads, ["divergence", "log_probability", "entropy"], scratch=AMPLE_SCRATCH)


@pytest.mark.parametrize("second_weight", [0.0, 0.3])
def test_a_head_does_not_diverge_from_itself(backend, second_weight):
    for found in swept(make_heads(backend) * 2, second_weight):
        assert found["divergence"].abs().max() <= 1e-6


@pytest.mark.parametrize("upstream", [1e-7, 65536.0])
def test_fp16_gradients_neither_vanish_nor_overflow(backend, upstream):
    heads = make_heads(backend, compute_dtype=torch.float16)
    scaled = [replace(head, upstream=head.upstream * upstream) for head in heads]
    found, expected = (
        outcome(swept, one, ["log_probability", "entropy"]) for one in (scaled, heads)
    )
    for key in [(0, "input"), (0, "weight")]:
        assert (found[key] / upstream - expected[key]).norm() <= 2e-3 * expected[key].norm()


def test_masked_classes_count_for_nothing(backend):
    (head,) = make_heads(backend)
    head = replace(head, target=head.target % 100 + 200)
    names = ["log_probability", "log_sum_exp", "entropy"]
    is_masked = torch.arange(331, device=backend) < 200
    found = outcome(
        swept, [replace(head, bias=head.bias.masked_fill(is_masked, -torch.inf))], names
    )
    unlikely = replace(head, bias=head.bias.masked_fill(is_masked, -300))
    for key, expected in outcome(plain, [widened(unlikely)], names).items():
        torch.testing.assert_close(found[key].cpu().double(), expected, rtol=1e-4, atol=1e-5)


def test_a_row_that_is_not_finite_spoils_only_itself(backend):
    (head,) = make_heads(backend)
    head.input[3, 0] = torch.nan
    for name, values in swept([head])[0].items():
        assert name == "divergence" or values.isnan().nonzero().flatten().tolist() == [3]


def test_the_best_class_and_the_chance_of_a_collision(backend):
    (head,) = make_heads(backend, bias=False)
    head.weight[300] = head.weight[5] = head.input[0] * 9  # a tie, across tiles
    (tokens,) = sweep_tokens([Projection(head.input, head.weight)], TIGHT_SCRATCH)
    logits = logits_of(widened(head))
    assert tokens.best[0] == 5 and torch.equal(tokens.best.cpu(), logits.argmax(-1))
    expected = logits.softmax(-1).square().sum(-1).log().float()
    torch.testing.assert_close(tokens.log_collision.cpu(), expected)


def test_repeated_picks_add_up_and_those_out_of_range_are_nan(backend):
    (head,) = make_heads(backend)
    rows, classes = torch.tensor([[4, 0, 4, 4, 36], [9, 330, 9, 10, 0]], device=backend)
    weight, exact = head.weight.requires_grad_(), widened(head).with_fresh_leaves()
    (tokens,) = sweep_tokens([Projection(head.input, weight, head.bias)], TIGHT_SCRATCH)
    (tokens.pick(rows, classes, True).sum() + tokens.pick(rows, classes, False).sum()).backward()
    logits = logits_of(exact)
    (logits + logits.log_softmax(-1))[rows.cpu(), classes.cpu()].sum().backward()
    torch.testing.assert_close(weight.grad.cpu(), exact.weight.grad.float())
    outside = torch.tensor([[0, 0, 37, -1], [-1, 331, 0, 0]], device=backend)
    assert tokens.pick(*outside, True).isnan().all()


def test_a_double_backward_is_right_and_says_that_it_is_unfused(backend):
    (head,), calls = make_heads(backend), []
    head, exact = head.with_fresh_leaves(), widened(head).with_fresh_leaves()
    projection = Projection(head.input, head.weight, head.bias)
    (tokens,) = sweep_tokens([projection], TIGHT_SCRATCH, on_unfused=lambda _: calls.append(1))
    for side, entropy in ((head, tokens.entropy), (exact, plain([exact])[0]["entropy"])):
        (gradient,) = torch.autograd.grad(entropy.sum(), side.input, create_graph=True)
        gradient.square().sum().backward()
    torch.testing.assert_close(
        head.weight.grad.cpu(), exact.weight.grad.float(), rtol=1e-3, atol=1e-5
    )
    assert calls == [1]


@pytest.mark.parametrize("change", [{"rows": 36}, {"classes": 330}], ids=str)
def test_heads_that_do_not_match_are_refused(backend, change):
    with pytest.raises(ValueError, match="one shape"):
        swept(make_heads(backend) + make_heads(backend, **change))
