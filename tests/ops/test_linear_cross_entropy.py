"""The public function: its keywords, shapes and place in autograd."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from leantrainer.functional import linear_cross_entropy
from loss_problems import (
    FP32_TOLERANCE,
    GRADIENT_PLANS,
    assert_accurate,
    assert_identical,
    differentiate,
    exact,
    fused,
    fused_forward,
    make_problem,
    problem_for,
    relative_error,
    unfused_forward,
)


def public_forward(problem):
    loss = linear_cross_entropy(
        problem.input,
        problem.weight,
        problem.target,
        linear_bias=problem.bias,
        weight=problem.class_weight,
        reduction=problem.reduction,
        ignore_index=problem.ignore_index,
        label_smoothing=problem.label_smoothing,
        logit_scale=problem.scale,
        softcap=problem.softcap,
        z_loss=problem.z_loss,
        scratch=f"{problem.scratch >> 10}KiB",
    )
    return loss, None


def test_defaults_are_those_of_torch(backend):
    problem = make_problem(backend, classes=331, ignored=0.3)
    loss = linear_cross_entropy(problem.input, problem.weight, problem.target)
    logits = F.linear(problem.input.double(), problem.weight.double())
    assert relative_error(loss, F.cross_entropy(logits, problem.target).cpu()) <= FP32_TOLERANCE


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_every_keyword(backend, reduction):
    problem = problem_for(
        "recompute",
        backend,
        reduction=reduction,
        class_weight=True,
        ignored=0.3,
        ignore_index=-1,
        label_smoothing=0.1,
        scale=0.7,
        softcap=4.0,
        z_loss=0.02,
    )
    assert_accurate(differentiate(public_forward, problem), exact(problem))


@pytest.mark.parametrize("leading", [(), (2, 3), (2, 1, 3)], ids=str)
def test_leading_dimensions(backend, leading):
    flat = make_problem(backend, rows=torch.Size(leading).numel(), classes=331, reduction="none")
    input = flat.input.reshape(*leading, -1).requires_grad_()
    target = flat.target.reshape(leading)
    loss = linear_cross_entropy(input, flat.weight, target, linear_bias=flat.bias, reduction="none")
    loss.backward(flat.upstream.reshape(leading))
    expected = exact(flat)
    assert relative_error(loss, expected.loss.reshape(leading)) <= FP32_TOLERANCE
    assert relative_error(input.grad, expected.gradients["input"].view_as(input)) <= FP32_TOLERANCE


def test_shifted_batch_with_tied_embeddings(backend):
    problem = make_problem(backend, rows=36, classes=331)
    tokens = problem.target.view(4, 9)
    ours = problem.weight.clone().requires_grad_()
    linear_cross_entropy(ours[tokens][:, :-1], ours, tokens[:, 1:]).backward()
    wide = problem.weight.double().requires_grad_()
    F.cross_entropy((wide[tokens][:, :-1] @ wide.T).mT, tokens[:, 1:]).backward()
    assert relative_error(ours.grad, wide.grad.cpu()) <= FP32_TOLERANCE


@pytest.mark.parametrize("half_input", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("plan", GRADIENT_PLANS)
def test_autocast_sets_the_compute_type(backend, plan, dtype, half_input):
    if backend.type == "cuda" and dtype == torch.bfloat16 and not torch.cuda.is_bf16_supported():
        pytest.skip("torch refuses bf16 autocast on this card")
    problem = problem_for(plan, backend, compute_dtype=dtype)
    if half_input:
        problem.input = problem.input.to(dtype)
    with torch.autocast(backend.type, dtype):
        outcome = differentiate(public_forward, problem)
    assert_identical(outcome, fused(problem, plan))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_no_gradient_is_prepared_while_autograd_is_off(backend, mode):
    problem = problem_for("row_chunks", backend).with_fresh_leaves()
    with mode():
        loss, plan = fused_forward(problem)
    assert (plan, loss.requires_grad) == ("sweep", False)
    assert relative_error(loss, exact(problem).loss) <= FP32_TOLERANCE


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("plan", GRADIENT_PLANS)
def test_second_backward(backend, plan, dtype):
    problem = problem_for(plan, backend, dtype=dtype, ignored=0.2).with_fresh_leaves()
    leaves = list(problem.leaves().values())
    loss, _ = public_forward(problem)
    first = torch.autograd.grad(loss * 4096, leaves, retain_graph=True)
    kept = [gradient.clone() for gradient in first]
    second = torch.autograd.grad(loss * 4096, leaves)
    torch.testing.assert_close(first, kept, rtol=0, atol=0)
    for again, before in zip(second, kept, strict=True):
        # The second pass may take another plan.
        assert relative_error(again, before.cpu().double()) <= 4 * torch.finfo(dtype).eps


@pytest.mark.parametrize("plan", GRADIENT_PLANS)
def test_a_penalty_on_the_gradient_is_float64s(backend, plan):
    def penalized(forward):
        def run(problem):
            loss, name = forward(problem)
            (slope,) = torch.autograd.grad(loss.sum(), problem.input, create_graph=True)
            return loss + slope.square().sum(), name

        return run

    problem = problem_for(plan, backend)
    wide = problem.with_tensors(lambda t: t.cpu().double() if t.is_floating_point() else t.cpu())
    expected = differentiate(penalized(unfused_forward), wide)
    assert_accurate(differentiate(penalized(public_forward), problem), expected)


@pytest.mark.parametrize("operand", ["input", "weight", "target"])
def test_an_operand_changed_before_backward_raises(backend, operand):
    problem = problem_for("recompute", backend).with_fresh_leaves()
    loss, _ = public_forward(problem)
    with torch.no_grad():
        getattr(problem, operand).zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("plan", GRADIENT_PLANS)
def test_the_loss_can_be_scaled_in_place(backend, plan):
    problem = problem_for(plan, backend, upstream=0.25)
    expected = exact(problem).gradients
    problem = problem.with_fresh_leaves()
    loss, _ = public_forward(problem)
    loss *= 0.25
    loss.backward()
    for name, leaf in problem.leaves().items():
        assert relative_error(leaf.grad, expected[name]) <= FP32_TOLERANCE


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("plan", GRADIENT_PLANS)
def test_under_activation_checkpointing(backend, plan, reentrant):
    problem = problem_for(plan, backend, ignored=0.2)
    expected = exact(problem).gradients
    problem = problem.with_fresh_leaves()

    def forward(input):
        return linear_cross_entropy(
            input, problem.weight, problem.target, linear_bias=problem.bias, scratch=problem.scratch
        )

    checkpoint(forward, problem.input, use_reentrant=reentrant).backward(problem.upstream)
    for name, leaf in problem.leaves().items():
        assert relative_error(leaf.grad, expected[name]) <= FP32_TOLERANCE
