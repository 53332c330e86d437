"""The kernels inside a layer under autograd's other ways of running."""

import logging

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from layer_problems import KINDS, check, gate, norm, outcome, rotary
from leantrainer.estimation.dataless import DatalessTensors
from leantrainer.ops import devices, layer_kernels, self_check
from leantrainer.ops.layer_kernels import takes

CPU = torch.device("cpu")
every_kind = pytest.mark.parametrize("kind", KINDS)


def address(tensor):
    return tensor.untyped_storage().data_ptr()


@every_kind
def test_only_operands_are_saved_and_a_hook_may_move_them(backend, kind):
    problem, saved = kind(backend), []

    def pack(tensor):
        saved.append(address(tensor))
        return tensor.detach().clone()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        hooked = outcome(problem.ours, problem.operands)
    assert saved == [address(tensor) for tensor in problem.operands[kind is rotary :]]
    torch.testing.assert_close(hooked, outcome(problem.ours, problem.operands), rtol=0, atol=0)


@every_kind
def test_checkpoints_autocast_and_edits_in_place(backend, kind):
    problem = kind(backend)

    def wrapped(*operands):
        with torch.autocast(backend.type, torch.float16):
            return checkpoint(problem.ours, *operands, use_reentrant=False).mul_(1.0)

    plain = outcome(problem.ours, problem.operands)
    torch.testing.assert_close(outcome(wrapped, problem.operands), plain, rtol=0, atol=0)
    with torch.inference_mode():
        assert torch.equal(problem.ours(*problem.operands), plain[0])


@every_kind
def test_double_backward_and_batched_gradients(backend, kind):
    problem = kind(backend)
    leaves = [operand for operand in problem.operands if operand.requires_grad]

    def derivatives(function):
        result = function(*problem.operands)
        upstreams = torch.stack([result.detach(), torch.ones_like(result)])
        batched = torch.autograd.grad(result, leaves, upstreams, True, is_grads_batched=True)
        first = torch.autograd.grad(result.square().sum(), leaves, create_graph=True)
        return *batched, *torch.autograd.grad(sum(part.square().sum() for part in first), leaves)

    for found, expected in zip(*map(derivatives, problem[:2]), strict=True):
        assert (found - expected).norm() <= 1e-5 * expected.norm()


def test_double_backward_where_one_operand_made_the_other(backend):
    problem = gate(backend)
    x = problem.operands[0]
    found, expected = (
        torch.autograd.grad(f(x, x * 2).sum(), x, create_graph=True) for f in problem[:2]
    )
    torch.testing.assert_close(found, expected)


def test_learned_angles_get_their_gradients(backend):
    problem = rotary(backend, angles=(1, 20))
    check(problem._replace(operands=[operand.requires_grad_() for operand in problem.operands]))


@every_kind
def test_tensors_without_data(kind):
    problem, tensors = kind(CPU, torch.float16, (2, 3, 50, 44)), DatalessTensors()
    expected = outcome(problem.ours, problem.operands)
    stand_ins = problem.with_operands(tensors.stand_in).operands
    with devices.dry_run(75), tensors:
        assert takes(*stand_ins)
        result = problem.ours(*stand_ins)
        found = result, torch.autograd.grad(result, stand_ins[0], torch.ones_like(result))[0]
    for tensor, real in zip(found, expected, strict=False):
        assert tensors.is_dataless(tensor)
        assert (tensor.shape, tensor.dtype) == (real.shape, real.dtype)


def test_what_the_kernels_take(backend):
    class Subclass(torch.Tensor):
        pass

    rows = torch.ones(2, 3, device=backend)
    assert takes(rows.T, None, torch.nn.Parameter(rows.half()), rows.bfloat16())
    others = rows.double(), rows.long(), rows.to("meta"), rows.as_subclass(Subclass), rows[0, 0]
    for other in (*others, rows.cpu().to_sparse()):
        assert not takes(other)
        assert not takes(rows, other)
    with forward_ad.dual_level():
        assert not takes(forward_ad.make_dual(rows, rows))
    assert not torch.func.vmap(lambda row: row * takes(row))(rows).any()


def test_a_failed_check_is_refused_aloud(monkeypatch, caplog):
    unchecked = devices.CpuDevice()
    unchecked.needs_checking, unchecked.cache = True, None
    monkeypatch.setitem(devices.opened, CPU, unchecked)
    assert takes(torch.ones(3))
    assert unchecked.verdicts.keys() == {(name, torch.float32) for name in layer_kernels._CHECKS}
    monkeypatch.setattr(self_check.layer_formulas, "rotary", lambda input, *_: input * 1)
    with caplog.at_level(logging.WARNING, "leantrainer"):
        assert not takes(*norm(CPU, torch.float16, weight_dtype=torch.float32).operands)
    assert "the rotary embedding check failed in torch.float16" in caplog.text
