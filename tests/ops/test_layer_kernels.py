"""The kernels inside a layer against float64, and against stock's own error in 16 bits."""

import math

import pytest
import torch

from layer_problems import ACTIVATIONS, KINDS, check, gate, joined, norm, outcome, rotary
from leantrainer import _C
from leantrainer.ops import layer_kernels
from leantrainer.ops.devices import device_for

F32, F16, BF16 = DTYPES = [torch.float32, torch.float16, torch.bfloat16]
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
every_kind = pytest.mark.parametrize("kind", KINDS)


@every_dtype
def test_norms(backend, dtype):
    for style in ("llama", "gemma", "unweighted"):
        for shape in [(129,), (70, 3), (3, 7, 43), (9, 896), (10, 4099)]:
            check(norm(backend, dtype, shape, style))


@every_dtype
def test_gates(backend, dtype):
    for activation in ACTIVATIONS:
        for shape in [(130,), (70, 2), (3, 7, 86), (2, 8198)]:
            check(gate(backend, dtype, shape, activation))
            check(joined(backend, dtype, shape, activation, gate_first=len(shape) == 2))


@every_dtype
def test_rotations(backend, dtype):
    for shape, angles in [
        ((2, 3, 5, 64), (2, 64)),
        ((2, 37, 3, 43), (1, 22)),
        ((3, 1, 9, 80), (1, 32)),
        ((3, 9, 1, 2), (3, 2)),
        ((1, 2, 2, 4104), (1, 4102)),
    ]:
        check(rotary(backend, dtype, shape, angles))


def test_mixed_dtypes(backend):
    for first, second in [(F16, F32), (BF16, F32), (F32, BF16), (F16, BF16)]:
        check(norm(backend, first, (50, 43), "llama", weight_dtype=second))
        check(norm(backend, first, (50, 43), "gemma", weight_dtype=second))
        check(gate(backend, first, up_dtype=second))
        check(rotary(backend, first, angles=(1, 20), angle_dtype=second))


def test_llama_rounds_before_the_weight(backend):
    input, weight = norm(backend, BF16, weight_dtype=F32).operands
    unweighted = layer_kernels.rms_norm(input, None, 1e-5)
    assert torch.equal(layer_kernels.rms_norm(input, weight, 1e-5), weight * unweighted)


@pytest.mark.large
def test_a_weights_gradient_over_very_many_rows(backend):
    check(norm(backend, shape=(140_001, 5)))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation_keeps_its_tails(backend, activation):
    """Element by element, where PyTorch's own GELU cancels to nothing below -6."""
    x = torch.linspace(-8, 30, 3001, device=backend).requires_grad_()
    exact_x = x.detach().cpu().double().requires_grad_()
    exact = (
        exact_x
        * {
            "silu": exact_x.sigmoid(),
            "gelu": torch.erfc(-exact_x / math.sqrt(2)) / 2,
            "gelu_tanh": (math.sqrt(8 / math.pi) * (exact_x + 0.044715 * exact_x**3)).sigmoid(),
        }[activation]
    )
    found = layer_kernels.gated_activation(x, torch.ones_like(x), activation)
    assert ((found.cpu() - exact).abs() <= exact.abs() * 4e-7 * (1 + exact_x**2 / 2)).all()
    (slope,), (exact_slope,) = (
        torch.autograd.grad(y.sum(), of) for y, of in [(found, x), (exact, exact_x)]
    )
    torch.testing.assert_close(slope.cpu().double(), exact_slope, rtol=0, atol=1e-6)


@every_dtype
def test_what_is_not_finite_spreads_as_in_float64(backend, dtype):
    problems = [kind(backend, dtype) for kind in (norm, joined, rotary)]
    problems += [gate(backend, dtype, activation=name) for name in ACTIVATIONS]
    for problem in problems:
        for place in range(len(problem.operands)):
            for value in (math.inf, -math.inf, math.nan):
                spoiled = problem.with_operands(torch.clone)
                operand = spoiled.operands[place].detach()
                operand[(1,) * operand.dim()] = value
                wide = spoiled.with_operands(lambda tensor: tensor.cpu().double())
                ours, exact = (
                    outcome(spoiled.ours, spoiled.operands),
                    outcome(wide.stock, wide.operands),
                )
                assert not ours[0].isfinite().all()
                for found, expected in zip(ours, exact, strict=True):
                    assert torch.equal(found.isfinite().cpu(), expected.isfinite())


def test_extreme_rows(backend):
    """Squares overflow fp16, and eps alone holds up a row of zeros."""
    for dtype, factor in [(F16, 4e3), (F16, 0.0), (F32, 1e-12), (BF16, 1e10)]:
        problem = norm(backend, dtype)
        problem.operands[0].detach().mul_(factor)
        check(problem)


@every_dtype
def test_empty_tensors(backend, dtype):
    for shape in [(0, 6), (2, 0, 6), (3, 0)]:
        for kind in (norm, gate, joined):
            check(kind(backend, dtype, shape))
    for shape in [(0, 2, 3, 4), (2, 0, 3, 4), (2, 2, 0, 4), (2, 2, 3, 0)]:
        check(rotary(backend, dtype, shape))
    check(rotary(backend, dtype, angles=(1, 0)))
    no_rows, weight = torch.ones(0, 6, dtype=dtype, device=backend), torch.ones(6, device=backend)
    gradient = weight.clone()
    arguments = (no_rows, weight, 0.1, 0.0, True), no_rows, no_rows, gradient
    device_for(backend).run(_C.rms_norm_backward, *arguments)
    assert not gradient.any()


def inside_a_larger_tensor(tensor):
    larger = tensor.new_full([size + 3 for size in tensor.shape], math.nan)
    return larger[tuple(slice(1, size + 1) for size in tensor.shape)].copy_(tensor)


def with_longer_rows(tensor):
    return torch.cat([tensor, tensor * math.nan], -1)[..., : tensor.shape[-1]]


def with_axes_reversed(tensor):
    order = list(range(tensor.dim()))[::-1]
    return tensor.permute(order).contiguous().permute(order)


def repeating_a_row(tensor):
    return tensor[(slice(1),) * (tensor.dim() - 1)].expand(tensor.shape)


def overlapping(tensor):
    return tensor.contiguous().as_strided(tensor.shape, [1] * tensor.dim())


@every_kind
def test_layouts(backend, kind):
    layouts = inside_a_larger_tensor, with_longer_rows, with_axes_reversed, repeating_a_row
    for layout in (*layouts, overlapping, torch.Tensor.contiguous):
        for dtype in (F32, F16):
            problem = kind(backend, dtype).with_operands(layout)
            result = problem.ours(*problem.operands)
            upstream, leaf = layout(result.detach()), problem.operands[0]
            dense = problem.with_operands(torch.Tensor.contiguous).operands
            dense_result = problem.ours(*dense)
            assert torch.equal(result, dense_result)
            assert torch.equal(
                torch.autograd.grad(result, leaf, upstream)[0],
                torch.autograd.grad(dense_result, dense[0], upstream.contiguous())[0],
            )


@pytest.mark.cpu_only
def test_a_weight_at_an_odd_address(backend):
    problem = norm(backend)
    input, weight = problem.operands
    moved = torch.frombuffer(bytearray(weight.nbytes + 1), dtype=F32, offset=1).copy_(
        weight.detach()
    )
    assert torch.equal(problem.ours(input, moved), problem.ours(input, weight))


def test_transposed_heads_keep_their_layout(backend):
    turning = rotary(backend)
    heads = turning.operands[0]
    norming = norm(backend, shape=heads.shape)
    norming.operands[0] = heads
    for problem in (turning, norming):
        check(problem)
        result, gradient, *_ = outcome(problem.ours, problem.operands)
        assert result.stride() == gradient.stride() == heads.stride()


@pytest.mark.parametrize("kind", [norm, gate])
def test_one_operand_frozen(backend, kind):
    for frozen in range(2):
        problem = kind(backend)
        problem.operands[frozen].requires_grad_(False)
        check(problem)


@pytest.mark.large
@every_kind
def test_the_same_bits_with_any_number_of_threads(backend, kind):
    problem, before = kind(backend, shape=(2, 3, 171, 130)), torch.get_num_threads()
    try:
        outcomes = []
        for threads in (1, 1, 3):
            torch.set_num_threads(threads)
            outcomes.append(outcome(problem.ours, problem.operands))
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(outcomes[1:], outcomes[:1] * 2, rtol=0, atol=0)


def test_bad_input_is_named(backend):
    def ones(*shape, dtype=F32):
        return torch.ones(shape, dtype=dtype, device=backend)

    rows, heads, angles = ones(3, 8), ones(2, 3, 5, 8), ones(2, 5, 8)
    for function, arguments, named in [
        (layer_kernels.rms_norm, (rows, ones(7), 0.1), "weight has shape"),
        (layer_kernels.rms_norm, (rows, ones(8, dtype=torch.float64), 0.1), "weight must be float"),
        (layer_kernels.gated_activation, (rows, ones(1, 8), "silu"), "up has shape"),
        (layer_kernels.gated_activation, (rows, rows, "relu"), "'relu' is not a valid activation"),
        (layer_kernels.gated_activation, (rows.long(), rows, "silu"), "gate must be float"),
        (layer_kernels.joined_gated_activation, (ones(3, 7), "silu"), "7 has no two halves"),
        (layer_kernels.rotary, (angles, angles, angles), "input must have 4 dimensions"),
        (layer_kernels.rotary, (heads, angles[0], angles), "cos must have 3 dimensions"),
        (layer_kernels.rotary, (heads, ones(3, 5, 8), angles), r"cos has shape \(3, 5, 8\)"),
        (layer_kernels.rotary, (heads, angles, ones(2, 4, 8)), r"sin has shape \(2, 4, 8\)"),
        (layer_kernels.rotary, (heads, ones(2, 5, 10), angles), "up to 8"),
        (layer_kernels.rotary, (heads, ones(2, 5, 7), angles), "even"),
        (layer_kernels.rotary, (heads, angles, ones(2, 5, 4)), "same width"),
    ]:
        with pytest.raises((TypeError, ValueError), match=named):
            function(*arguments)


def test_the_extension_trusts_no_shape(backend):
    """Each tensor of each call is in turn too short, and laid out in a way that it cannot take."""
    rows, heads, angles, weight = (
        torch.ones(shape, device=backend) for shape in [(2, 3, 8), (2, 3, 5, 8), (2, 5, 8), (8,)]
    )
    norming, gating = (rows, weight, 0.1, 0.0, True), (rows, rows, "silu")

    def spoiled(arguments):
        for place, item in enumerate(arguments):
            changes = spoiled(item) if isinstance(item, tuple) else []
            if isinstance(item, torch.Tensor):
                changes = [item[..., :-1].contiguous(), item[..., :1].expand_as(item), "text"]
                changes += [item.narrow(-2, 0, 2)] if item.dim() > 1 else []
            yield from ((*arguments[:place], change, *arguments[place + 1 :]) for change in changes)

    for function, *arguments in [
        (_C.rms_norm, norming, rows),
        (_C.rms_norm_backward, norming, rows, rows, weight),
        (_C.gate, gating, rows),
        (_C.gate_backward, gating, rows, rows, rows),
        (_C.rotate, heads, angles, angles, False, heads),
    ]:
        device_for(backend).run(function, *arguments)
        for bad in spoiled(arguments):
            with pytest.raises((TypeError, ValueError, RuntimeError)):
                device_for(backend).run(function, *bad)
