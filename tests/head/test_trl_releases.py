"""TRL's chunked functions are taken over for what they compute, whichever release they are from."""

import contextlib
import functools
import importlib.util
import itertools
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from leantrainer.head import trl_check
from leantrainer.head.trl_losses import taking_over
from leantrainer.report import LeanReport

LOGPROB = pytest.importorskip("trl.kernels.chunked_logprob")
DIVERGENCE = pytest.importorskip("trl.kernels.chunked_divergence")
pytestmark = pytest.mark.cpu_only("TRL's functions are compared on the CPU")

ROWS, WIDTH, CLASSES = 20, 16, 101
ALL_OUTPUTS = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1")
NAMES = {
    LOGPROB.__name__: "ChunkedLogProbFunction",
    DIVERGENCE.__name__: "ChunkedDivergenceFunction",
}


@pytest.fixture(autouse=True)
def _first_use():
    trl_check._verdict.cache_clear()


@pytest.fixture
def release(tmp_path, monkeypatch):
    """Installs a module with some text added to it, and gives its function."""

    def install(module, addition):
        path = tmp_path / "later.py"
        path.write_text(Path(module.__file__).read_text() + addition)
        spec = importlib.util.spec_from_file_location(module.__name__, path)
        later = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, module.__name__, later)
        spec.loader.exec_module(later)
        return getattr(later, NAMES[module.__name__])

    return install


def head(seed, has_bias=True):
    generator = torch.Generator().manual_seed(seed)
    shapes = (ROWS, WIDTH), (CLASSES, WIDTH), (CLASSES,)
    hidden, weight, bias = (torch.randn(shape, generator=generator) * 0.7 for shape in shapes)
    return (
        hidden.requires_grad_(),
        weight.requires_grad_(),
        bias.requires_grad_() if has_bias else None,
    )


def of_logprob(temperature=1.0, cap=None, scale=1.0, outputs=ALL_OUTPUTS, *more, has_bias=True):
    return *head(0, has_bias), torch.arange(ROWS) * 3, temperature, 32, cap, scale, outputs, *more


def of_divergence(*options):
    return *head(0), *head(1), *options


def results(function, arguments):
    outputs = function.apply(*arguments)
    leaves = [item for item in arguments if getattr(item, "requires_grad", False)]
    loss = sum(item.sin().sum() for item in outputs if item is not None and item.requires_grad)
    return outputs, torch.autograd.grad(loss, leaves, allow_unused=True)


def report_of(function, arguments):
    """Whoever answers the call, it gives TRL's values and gradients."""
    report, wanted = LeanReport(), results(function, arguments)
    with taking_over(2**20, report):
        found = results(function, arguments)
    torch.testing.assert_close(found, wanted, rtol=1e-3, atol=2e-4)
    return report


def assert_fused(function, arguments):
    report = report_of(function, arguments)
    assert report.fused and not report.fallbacks, report


def assert_declined(function, arguments, reason):
    report = report_of(function, arguments)
    (fallback,) = report.fallbacks
    assert reason in fallback.reason and not report.fused


SCORED = (torch.arange(ROWS * 3).view(ROWS, 3) % 7) - 1


@pytest.mark.parametrize(
    "arguments",
    [
        of_logprob(has_bias=False),
        of_logprob(0.7, 3.0, 1.5),
        of_logprob(1.0, None, 1.0, ["log_probs", "is_top1"]),
        of_logprob(2, None, 1.0, (), None, SCORED),
        of_logprob(1.0, 30.0, 1.0, ALL_OUTPUTS, None, SCORED, 90),
    ],
)
def test_each_option_of_the_log_probabilities(arguments):
    assert_fused(LOGPROB.ChunkedLogProbFunction, arguments)


@pytest.mark.parametrize("beta", [0.0, 0.3, 1.0])
@pytest.mark.parametrize(
    "options", [(), (2.0, 0.5, 3.0, 1.5, None), (1.0, 1.0, None, 1.0, 5.0, 90)]
)
def test_each_option_of_the_divergence(beta, options):
    assert_fused(DIVERGENCE.ChunkedDivergenceFunction, of_divergence(beta, *options))


def test_rounding_is_not_taken_for_a_change():
    report = LeanReport()
    grid = list(itertools.product((0.01, 0.6, 1.0, 8.0), (None, 5.0, 50.0), (1 / 16, 1.0, 12.0)))
    with taking_over(2**20, report), torch.no_grad():
        for (temperature, cap, scale), beta in zip(grid, itertools.cycle((0, 0.01, 0.5, 0.99, 1))):
            LOGPROB.ChunkedLogProbFunction.apply(*of_logprob(temperature, cap, scale))
            arguments = of_divergence(beta, temperature, scale, cap, 1.0, cap)
            DIVERGENCE.ChunkedDivergenceFunction.apply(*arguments)
    assert not report.fallbacks and report.fused.total() == 2 * len(grid)


def later_logprob(parameters="", before="", after="", backward="", results="results"):
    """A release whose function is today's, with other parameters and with code around it."""
    return f"""
_Earlier = ChunkedLogProbFunction

class ChunkedLogProbFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden, weight, bias, targets, temperature, chunk_size,
                final_logit_softcapping, logit_scale, outputs, {parameters}):
        {before}
        results = _Earlier.forward(ctx, hidden, weight, bias, targets, temperature, chunk_size,
                                   final_logit_softcapping, logit_scale, outputs)
        {after}
        return {results}

    @staticmethod
    def backward(ctx, first, entropy, *_):
        {backward}
        gradients = _Earlier.backward(ctx, first, entropy, None, None, None, None)
        return *gradients[:3], *[None] * (len(ctx.needs_input_grad) - 3)
"""


def test_a_new_argument_is_accepted_only_at_its_default(release):
    later = later_logprob("factor=1.0, mask=None", "logit_scale *= factor")
    function = release(LOGPROB, later)
    assert_fused(function, of_logprob())
    assert_fused(function, (*of_logprob(), 1, None))
    assert_declined(function, (*of_logprob(), 2.0), "does not know its argument 'factor'")
    assert_declined(function, (*of_logprob(), 1.0, torch.ones(3)), "its argument 'mask'")


def test_arguments_are_bound_by_name(release):
    later = later_logprob().replace(
        "targets, temperature, chunk_size", "targets, chunk_size, temperature", 1
    )
    *operands, temperature, chunk_size = (arguments := of_logprob(0.5))[:6]
    assert_fused(release(LOGPROB, later), (*operands, chunk_size, temperature, *arguments[6:]))


def test_a_renamed_argument_is_declined(release):
    function = release(LOGPROB, later_logprob().replace("targets", "labels"))
    assert_declined(function, of_logprob(), "missing a required argument: 'targets'")


@pytest.mark.parametrize("results", ["results[:5]", "(*results, None)"])
def test_a_release_may_have_more_or_fewer_absent_outputs(release, results):
    assert_fused(release(LOGPROB, later_logprob(results=results)), of_logprob())


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"after": "results[0].mul_(1.001)"}, "its output 0 differs"),
        ({"after": "results[0].clamp_(min=-15)"}, "its output 0 differs"),
        ({"results": "(*results[:4], results[4].float(), None)"}, "its output 4 differs"),
        ({"results": "(*results, results[0].clone())"}, "its output 6 differs"),
        ({"backward": "entropy = None"}, "gradient of output 1 for hidden differs"),
        ({"after": "ctx.mark_non_differentiable(*results[1:5])"}, "gradient of output 1"),
        ({"parameters": "factor=1.1", "before": "logit_scale *= factor"}, "its output 0 differs"),
        ({"before": "assert len(weight) > 50"}, "raised AssertionError"),
    ],
)
def test_a_release_that_computes_something_else_is_declined(release, change, reason):
    assert_declined(release(LOGPROB, later_logprob(**change)), of_logprob(), reason)


@pytest.mark.parametrize(
    ("change", "affected"),
    [
        ("temperature = max(temperature, 0.1)", of_logprob(0.05)),
        ("final_logit_softcapping = None", of_logprob(1.0, 50.0)),
        ("logit_scale = 1 / logit_scale", of_logprob(1.0, None, 1.01)),
        ("logit_scale /= temperature; temperature = 1", of_logprob(0.9, 30.0)),
    ],
)
def test_a_change_to_one_option_declines_only_calls_with_it(release, change, affected):
    function = release(LOGPROB, later_logprob(before=change))
    assert_fused(function, of_logprob())
    assert_declined(function, affected, "differs from ours")


def test_a_divergence_that_turns_its_mixture_round_is_declined(release):
    later = """
import functools
_earlier = ChunkedDivergenceFunction.forward

@functools.wraps(_earlier)
def _turned(ctx, *arguments):
    beta = 1 - arguments[6] if 0 < arguments[6] < 1 else arguments[6]
    return _earlier(ctx, *arguments[:6], beta, *arguments[7:])

ChunkedDivergenceFunction.forward = staticmethod(_turned)
"""
    function, rest = release(DIVERGENCE, later), (1.0, 1.0, None, 1.0, None, None)
    assert_fused(function, of_divergence(0.0, *rest))
    assert_declined(function, of_divergence(0.3, *rest), "its output 0 differs")


def wrapped(function, calls):
    @functools.wraps(function)
    def counting(*args, **kwargs):
        calls.append(None)
        return function(*args, **kwargs)

    return counting


def mocked(function, calls):
    return mock.Mock(side_effect=wrapped(function, calls))


def made_in_trls_globals(function, calls):
    source = "lambda function, calls: lambda *a, **k: calls.append(None) or function(*a, **k)"
    return eval(source, vars(LOGPROB))(function, calls)


@pytest.mark.parametrize("patch", [wrapped, mocked, made_in_trls_globals])
@pytest.mark.parametrize("part", ["apply", "forward", "backward", "_torch_transform"])
def test_a_patch_runs_exactly_as_often_as_without_us(monkeypatch, patch, part):
    function, calls, report = LOGPROB.ChunkedLogProbFunction, [], LeanReport()
    owner = LOGPROB if part.startswith("_") else function
    monkeypatch.setattr(owner, part, patched := patch(getattr(owner, part), calls))
    results(function, of_logprob())
    count = len(calls)
    with taking_over(2**20, report):
        results(function, of_logprob())
    assert len(calls) == 2 * count > 0 and vars(owner)[part] is patched
    assert [fallback.reason for fallback in report.fallbacks] == [f"its {part} has been patched"]


def test_a_patch_that_is_made_during_a_step_runs_and_stays(release):
    function, calls = release(LOGPROB, ""), []
    with taking_over(2**20, LeanReport()):
        results(function, of_logprob())
        function.forward = staticmethod(wrapped(function.forward, calls))
        results(function, of_logprob())
        function.apply = patched = wrapped(function.apply, [])
    assert len(calls) == 1 and function.apply is patched


def test_a_subclass_is_left_alone():
    class Counting(LOGPROB.ChunkedLogProbFunction):
        forward = staticmethod(wrapped(LOGPROB.ChunkedLogProbFunction.forward, calls := []))

    assert not report_of(Counting, of_logprob()).fused
    assert len(Counting.calls) == 2 and "apply" not in vars(LOGPROB.ChunkedLogProbFunction)


def test_the_comparison_draws_none_of_the_users_random_numbers(release):
    function, report = release(LOGPROB, later_logprob(before="torch.rand(1)")), LeanReport()
    state = torch.get_rng_state()
    with taking_over(2**20, report):
        function.apply(*of_logprob())
    assert report.fused and torch.equal(torch.get_rng_state(), state)


def refusing_the_tiny_problem(_, func, types, args=(), kwargs=None):
    assert all(item.shape[:1] != (37,) for item in args if isinstance(item, torch.Tensor))
    return func(*args, **kwargs or {})


class WatchFunctions(TorchFunctionMode):
    __torch_function__ = refusing_the_tiny_problem


class WatchOperations(TorchDispatchMode):
    __torch_dispatch__ = refusing_the_tiny_problem


@contextlib.contextmanager
def changed(get, put, value):
    before = get()
    put(value)
    try:
        yield
    finally:
        put(before)


SURROUNDINGS = {
    "no_grad": torch.no_grad,
    "inference": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu", torch.bfloat16),
    "function mode": WatchFunctions,
    "dispatch mode": WatchOperations,
    "lossy hooks": lambda: torch.autograd.graph.saved_tensors_hooks(torch.zeros_like, lambda x: x),
    "float64": lambda: changed(torch.get_default_dtype, torch.set_default_dtype, torch.float64),
    "bfloat16": lambda: changed(torch.get_default_dtype, torch.set_default_dtype, torch.bfloat16),
    "coarse products": lambda: changed(
        torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "medium"
    ),
}


@pytest.mark.parametrize("name", SURROUNDINGS)
def test_the_comparison_holds_wherever_first_use_comes(release, name):
    arguments, report = of_logprob(), LeanReport()
    with SURROUNDINGS[name](), taking_over(2**20, report):
        LOGPROB.ChunkedLogProbFunction.apply(*arguments)
    assert report.fused and not report.fallbacks, report
    function = release(LOGPROB, later_logprob(backward="entropy = None"))
    with SURROUNDINGS[name](), taking_over(2**20, report):
        function.apply(*arguments)
    assert ["gradient of output 1" in fallback.reason for fallback in report.fallbacks] == [True]


@pytest.mark.parametrize("reentrant", [False, True])
def test_first_use_inside_a_checkpoint(reentrant):
    def log_probabilities(*arguments):
        return LOGPROB.ChunkedLogProbFunction.apply(*arguments)[0]

    wanted, found, report = of_logprob(), of_logprob(), LeanReport()
    log_probabilities(*wanted).sum().backward()
    with taking_over(2**20, report):
        loss = checkpoint(log_probabilities, *found, use_reentrant=reentrant).sum()
        trl_check._verdict.cache_clear()
        loss.backward()
    assert report.fused and not report.fallbacks
    torch.testing.assert_close(found[0].grad, wanted[0].grad)


def test_a_shortage_during_the_comparison_is_raised_and_not_remembered(release):
    later = later_logprob(before="if SHORT: raise MemoryError") + "SHORT = True"
    function = release(LOGPROB, later)
    with taking_over(2**20, LeanReport()), pytest.raises(MemoryError):
        function.apply(*of_logprob())
    sys.modules[LOGPROB.__name__].SHORT = False
    assert_fused(function, of_logprob())
