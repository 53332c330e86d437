"""Finds out what a module computes, by running its own `forward` on a few numbers.

Only smooth operations are allowed in that run, so random values leave no branch or clamp unseen.
A finding holds for the modules of that class on which `forward` would read the same attributes.
"""

import contextlib
import functools
import itertools
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from leantrainer.base.known_code import is_known
from leantrainer.base.oom import is_out_of_memory
from leantrainer.base.snapshot import Autocast, RandomState
from leantrainer.compat import pytorch
from leantrainer.ops.layer_formulas import ACTIVATIONS, rms_norm

SMOOTH = {
    *("add", "sub", "mul", "div", "neg", "pow", "square", "mean", "sqrt", "rsqrt"),
    *("silu", "gelu", "tanh", "erf", "to", "float", "type_as", "dtype", "chunk"),
}
_SETTINGS = (type(None), int, float, str, types.BuiltinFunctionType, types.FunctionType)
_WIDTH = 24
_findings: dict[tuple[Any, ...], list[tuple[dict[str, Any], Any]]] = {}


class UnknownError(Exception):
    """The code does something that numbers alone cannot vouch for."""


class _Only(TorchFunctionMode):
    def __init__(self, names: set[str]) -> None:
        super().__init__()
        self._names = names

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if pytorch.name_of(func).strip("_") not in self._names:
            raise UnknownError
        return func(*args, **(kwargs or {}))


def smoothly(function: Callable[..., Any], *args: Any, also: tuple[str, ...] = ()) -> Any:
    with _Only({*SMOOTH, *also}):
        return function(*args)


@contextlib.contextmanager
def trial() -> Iterator[Callable[..., Tensor]]:
    """Gives a source of random tensors. Whatever fails in here is simply not recognised."""
    with (
        pytorch.dispatch_modes_off(),
        torch.no_grad(),
        Autocast(is_off=True).replayed(),
        RandomState([]).replayed(),
    ):
        generator = torch.Generator().manual_seed(0)
        try:
            yield functools.partial(
                torch.randn, generator=generator, dtype=torch.float32, device="cpu"
            )
        except Exception as error:
            if is_out_of_memory(error):
                raise


def is_close(found: Tensor, expected: Tensor) -> bool:
    """In 16 bits, this is close enough to tell where the code rounds."""
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return False
    tolerance = max(torch.finfo(found.dtype).eps / 16, 2e-6)
    return bool((found.double() - expected.double()).norm() <= tolerance * expected.double().norm())


def is_untouched(module: nn.Module) -> bool:
    """Whether calling it runs its class's `forward` and nothing else."""
    own = vars(module)
    return not ("forward" in own or any(map(own.get, pytorch.HOOKS)))


def _summary(value: Any) -> Any:
    """As much of an attribute as a finding can depend on."""
    if isinstance(value, nn.Module):
        return nn.Module, activation_of(value) if is_untouched(value) else None
    if isinstance(value, Tensor):
        return Tensor, value.dim(), value.dtype
    if isinstance(value, functools.partial) and not value.args:
        return value.func, {name: _summary(item) for name, item in value.keywords.items()}
    if isinstance(value, types.MethodType):
        return value.__func__
    return value if isinstance(value, _SETTINGS) else UnknownError


def _attribute(module: nn.Module, name: str) -> Any:
    """A property, such as a parametrized weight, may have an effect each time that it is read."""
    is_computed = isinstance(getattr(type(module), name, None), property)
    return UnknownError if is_computed else getattr(module, name, UnknownError)


class _Spy:
    """Passes for a module, and notes what is read of it. `replace` gives weights and children."""

    def __init__(
        self, module: nn.Module, read: dict[str, Any], replace: Callable[..., Any]
    ) -> None:
        self.__parts = module, read, replace

    def __getattr__(self, name: str) -> Any:
        module, read, replace = self.__parts
        with pytorch.torch_functions_off():
            value = _attribute(module, name)
            read[name] = _summary(value)
            if isinstance(value, nn.Module | Tensor):
                return replace(name, value)
        if read[name] is UnknownError or (callable(value) and not is_known(value)):
            raise UnknownError
        is_own_method = getattr(value, "__self__", None) is module
        return types.MethodType(value.__func__, self) if is_own_method else value


def _remembered(probe: Callable[..., Any]) -> Callable[..., Any]:
    """`probe` is given a way to run the module, what that has read, and random tensors."""

    @functools.wraps(probe)
    def recognise(module: nn.Module, *details: Any) -> Any:
        forward = type(module).forward
        earlier = _findings.setdefault((probe, forward, *details), [])
        for read, finding in earlier:
            if all(_summary(_attribute(module, name)) == seen for name, seen in read.items()):
                return finding
        read, finding = {}, None

        def run(input: Tensor, replace: Callable[..., Any]) -> Any:
            return smoothly(forward, _Spy(module, read, replace), input)

        if is_stock_code(forward) and not is_decorated(forward):
            with trial() as random:
                finding = probe(run, read, random, *details)
        earlier.append((read, finding))
        return finding

    return recognise


def is_stock_code(function: Any) -> bool:
    """Liger's kernels are a library's too, but are neither ours to try nor ours to replace."""
    home = getattr(function, "__globals__", {}).get("__name__", "")
    return is_known(function) and home.startswith(("torch.", "transformers.", "kernels."))


def is_decorated(function: Any) -> bool:
    """A decorator may act where no probe shows it, as one that turns autocast off does."""
    return hasattr(function, "__wrapped__")


def _refuse(*_: Any) -> None:
    raise UnknownError


@_remembered
def activation_of(run: Any, _: Any, random: Any) -> str | None:
    input = 2 * random(2, 8, _WIDTH)
    output = run(copy := input.clone(), _refuse)
    found = (name for name, function in ACTIVATIONS.items() if is_close(output, function(input)))
    return next(found, None) if torch.equal(copy, input) else None


class Norm(NamedTuple):
    weight_name: str
    eps_name: str
    weight_offset: float
    rounds_before_weight: bool


@_remembered
def rms_norm_of(run: Any, read: dict[str, Any], random: Any, dtype: torch.dtype) -> Norm | None:
    weights: dict[str, Tensor] = {}

    def replace(name: str, weight: Any) -> Tensor:
        if name not in weights:
            weights[name] = random(*[_WIDTH] * weight.dim()).to(weight.dtype)
        return weights[name]

    # The rows go from where `eps` is all that counts to where squares overflow in fp16.
    input = (random(2, 16, _WIDTH) * torch.logspace(-5, 3, 16, device="cpu")[:, None]).to(dtype)
    output = run(input, replace)
    ((weight_name, weight),) = weights.items()
    ((eps_name, eps),) = (item for item in read.items() if type(item[1]) is float)
    for form in ((0.0, True), (0.0, False), (1.0, False)):
        if is_close(output, rms_norm(input, weight, (eps, *form))):
            return Norm(weight_name, eps_name, *form)
    return None


class GatedMlp(NamedTuple):
    inputs: tuple[str, ...]  # one joined projection or two, in the order of their calls
    gate_first: bool
    activation: str
    outputs: tuple[str, ...]  # the children that the product then passes through


@_remembered
def gated_mlp_of(run: Any, _: Any, random: Any) -> GatedMlp | None:
    calls: list[tuple[str, Tensor, Tensor]] = []

    def replace(name: str, child: nn.Module) -> Callable[[Tensor], Tensor]:
        def call(input: Tensor) -> Tensor:
            with pytorch.torch_functions_off():
                calls.append((name, input, 2 * random(2, 8, _WIDTH)))
            return calls[-1][2]

        activation = is_untouched(child) and activation_of(child)
        return ACTIVATIONS[activation] if activation else call

    output = run(input := random(2, 8, _WIDTH), replace)
    count = sum(given is input for _, given, _ in calls)
    names, givens, results = zip(*calls, strict=True)
    is_chain = all(
        a is b for a, b in zip(results[count:], (*givens[count + 1 :], output), strict=True)
    )
    if not (is_chain and all(given is input for given in givens[:count])):
        return None
    first, second = results[0].chunk(2, -1) if count == 1 else results[:count]
    for gate_first, (activation, function) in itertools.product((True, False), ACTIVATIONS.items()):
        product = function(first) * second if gate_first else function(second) * first
        if is_close(givens[count], product):
            return GatedMlp(names[:count], gate_first, activation, names[count:])
    return None
