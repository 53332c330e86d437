"""Times each kernel inside a layer, beside `torch.compile` and a copy of as many bytes."""

import functools
import itertools
import statistics
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.harness.machine import first_device
from benchmarks.harness.tables import duration, publish
from benchmarks.harness.turns import Clock, Probe, alternate
from leantrainer.ops import layer_formulas as formulas
from leantrainer.ops import layer_kernels as kernels

TOKENS, HEADS, HEAD_WIDTH = 2048, 32, 128
WIDTH = HEADS * HEAD_WIDTH
ROUNDS = 16  # of forward and backward. The first also compiles, and is left out.
OURS, COMPILED, COPY, CONTROL = "leantrainer", "torch.compile", "Copy", "Control"


class Kernel(NamedTuple):
    ours: Callable[..., Tensor]
    formula: Callable[..., Tensor]
    trained: list[tuple[int, ...]]  # the shapes of the operands that get a gradient
    constant: list[tuple[int, ...]]


def _gate(activation: str) -> Kernel:
    functions = kernels.gated_activation, formulas.gate
    ours, formula = (functools.partial(each, activation=activation) for each in functions)
    return Kernel(ours, formula, [(TOKENS, WIDTH)] * 2, [])


def _on_transposed_heads(rotary: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda heads, cos, sin: rotary(heads.transpose(1, 2), cos, sin)


KERNELS = {
    "RMSNorm": Kernel(
        functools.partial(kernels.rms_norm, eps=1e-6),
        functools.partial(formulas.rms_norm, settings=(1e-6, 0.0, True)),
        [(TOKENS, WIDTH), (WIDTH,)],
        [],
    ),
    "Gated SiLU": _gate("silu"),
    "Gated GELU": _gate("gelu"),
    "Gated GELU, tanh": _gate("gelu_tanh"),
    "Rotary": Kernel(
        _on_transposed_heads(kernels.rotary),
        _on_transposed_heads(formulas.rotary),
        [(1, TOKENS, HEADS, HEAD_WIDTH)],
        [(1, TOKENS, HEAD_WIDTH)] * 2,
    ),
}


def cases(place: torch.device) -> list[tuple[str, torch.dtype]]:
    half = torch.float16 if place.type == "cuda" else torch.bfloat16
    return list(itertools.product(KERNELS, [torch.float32, half]))


def steps_of(contender: str, name: str, dtype: torch.dtype, place: torch.device) -> Iterator[None]:
    """Yields after each forward and each backward."""
    kernel, random = KERNELS[name], functools.partial(torch.randn, dtype=dtype, device=place)
    leaves = [random(shape, requires_grad=True) for shape in kernel.trained]
    operands = [*leaves, *map(random, kernel.constant)]
    if contender == COPY:
        forward = sum(operand.nbytes for operand in operands) + leaves[0].nbytes
        gradients = 0 if name == "Rotary" else sum(leaf.nbytes for leaf in leaves)
        source = torch.ones((forward + gradients) // 2, dtype=torch.uint8, device=place)
        for size in [forward // 2, len(source)] * ROUNDS:
            source[:size].view(torch.float32).clone()
            yield
        return
    torch.compiler.reset()
    function = kernel.ours if contender == OURS else torch.compile(kernel.formula, fullgraph=True)
    upstream = torch.randn_like(function(*operands))
    for _ in range(ROUNDS):
        result = function(*operands)
        yield
        torch.autograd.grad(result, leaves, upstream)
        yield


def job(contender: str, clock: Clock) -> None:
    clock.start()
    for name, dtype in cases(clock.place):
        for _ in steps_of(contender, name, dtype, clock.place):
            clock.tick()


def main() -> None:
    place = first_device()
    contenders = {OURS: OURS, COMPILED: COMPILED, COPY: COPY, CONTROL: OURS}
    jobs = {name: functools.partial(job, contender) for name, contender in contenders.items()}
    probes: list[Probe] = ["time"] * (len(cases(place)) * ROUNDS * 2)
    seconds = {}
    for name, steps in alternate(jobs, probes, place).items():
        if isinstance(steps, str):
            raise SystemExit(f"{name} failed: {steps}")
        seconds[name] = torch.tensor([step.measured for step in steps]).view(-1, ROUNDS, 2)
    rows = []
    for index, (name, dtype) in enumerate(cases(place)):
        for direction, title in enumerate(["Forward", "Backward"]):
            median = {
                who: statistics.median(times[index, 1:, direction].tolist())
                for who, times in seconds.items()
            }
            ours = median[OURS]
            rows.append(
                {
                    "Kernel": name,
                    "Type": str(dtype).removeprefix("torch."),
                    "Pass": title,
                    "Time": duration(ours),
                    "Our speed over torch.compile": f"{median[COMPILED] / ours:.2f}",
                    "Our time over a copy": f"{ours / median[COPY]:.2f}",
                    "Control": f"within {abs(median[CONTROL] / ours - 1):.0%}",
                }
            )
    publish("layer-kernels", rows)


if __name__ == "__main__":
    main()
