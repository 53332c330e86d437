"""Compares a sweep with TRL's own function on a tiny problem, the first time that options occur."""

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from leantrainer.base.oom import is_out_of_memory
from leantrainer.compat import pytorch
from leantrainer.compat.trl_chunking import Chunked
from leantrainer.head.trl_sweeps import DeclinedError, Outputs, Sweep

# Few enough that no setting of torch's takes their product in less than fp32.
_ROWS, _WIDTH, _CLASSES = 12, 8, 37
_SIZES = {"chunk_size": 16, "vocab_size": 33}
_SCRATCH, _TOLERANCE = 2**20, 1e-4

_Options = tuple[tuple[str, Any], ...]  # the class Tensor stands for any tensor


def _tiny_arguments(options: dict[str, Any]) -> dict[str, Any]:
    generator = torch.Generator().manual_seed(0)
    normal = functools.partial(torch.randn, generator=generator, dtype=torch.float32)
    scored = torch.randint(_SIZES["vocab_size"], (_ROWS, 4), generator=generator)
    targets = scored[:, 0].clone()
    scored[::3, -1] = -1  # padding
    tensors = {"targets": targets, "score_ids": scored}
    for head in ("", "student_", "teacher_"):
        # The rows go from flat to peaked, and reach well into a soft cap without saturating it.
        cap = options.get(f"{head}final_logit_softcapping") or math.inf
        spread = min(cap, 10 * options.get("temperature", 1)) / options.get(f"{head}logit_scale", 1)
        weight, hidden = normal(_CLASSES, _WIDTH) / math.sqrt(_WIDTH), normal(_ROWS, _WIDTH)
        hidden[::2] = 3 * weight[targets[::2]]  # so that some targets are the likeliest
        hidden *= spread * torch.logspace(-1.5, 0, _ROWS, dtype=torch.float32)[:, None]
        operands = {"hidden": hidden, "weight": weight, "bias": normal(_CLASSES) * spread / 10}
        tensors |= {head + name: tensor.requires_grad_() for name, tensor in operands.items()}
    given = {name: value for name, value in options.items() if value is not None}
    return options | {
        name: tensors[name] if value is Tensor else _SIZES.get(name, value)
        for name, value in given.items()
    }


def _results(outputs: Outputs, arguments: dict[str, Any]) -> dict[str, Tensor]:
    """Each output, and each gradient of each output, that is not None."""
    leaves = {
        name: value for name, value in arguments.items() if getattr(value, "requires_grad", False)
    }
    results = {}
    for index, output in enumerate(outputs):
        if output is None:
            continue
        results[f"output {index}"] = output.detach()
        if output.requires_grad:
            upstream = torch.linspace(-1, 2, output.numel()).view_as(output).to(output.dtype)
            gradients = torch.autograd.grad(
                output, list(leaves.values()), upstream, retain_graph=True, allow_unused=True
            )
            for name, gradient in zip(leaves, gradients, strict=True):
                if gradient is not None:
                    results[f"gradient of output {index} for {name}"] = gradient
    return results


def _is_close(found: Tensor | None, wanted: Tensor | None) -> bool:
    if (
        found is None
        or wanted is None
        or (found.shape, found.dtype) != (wanted.shape, wanted.dtype)
    ):
        return False
    return bool((found.double() - wanted.double()).norm() <= _TOLERANCE * wanted.double().norm())


@contextlib.contextmanager
def _plain_torch() -> Iterator[None]:
    """First use can come anywhere in a user's step, which must neither see it nor affect it.

    A new thread would be as clean, but OpenMP ends a capped process that has no room for its team.
    """
    with (
        pytorch.torch_functions_off(),
        pytorch.dispatch_modes_off(),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved),
        torch.random.fork_rng(devices=[]),
    ):
        yield


@functools.lru_cache(256)
@_plain_torch()
def _verdict(chunked: Chunked, sweep: type[Sweep], options: _Options) -> int | str:
    """The number of TRL's outputs, or how they differ from ours."""
    try:
        arguments = _tiny_arguments(dict(options))
        outputs = chunked.apply(*chunked.bind(**arguments).args)
        if type(outputs) is not tuple:
            return f"it returns a {type(outputs).__name__}"
        wanted = _results(outputs, arguments)
        found = _results(sweep(**arguments)(arguments, _SCRATCH, lambda _: None), arguments)
    except Exception as error:
        if is_out_of_memory(error):  # which says nothing about TRL
            raise
        return f"a small test on the CPU raised {error!r}"
    for name in wanted | found:
        if not _is_close(found.get(name), wanted.get(name)):
            return f"its {name} differs from ours on a small test"
    return len(outputs)


def checked_output_count(chunked: Chunked, sweep: Any, arguments: Mapping[str, Any]) -> int:
    """How many outputs TRL's function has. Declines unless the sweep gives the same with them."""
    options = {
        name: Tensor if isinstance(value, Tensor) else value for name, value in arguments.items()
    }
    if "outputs" in options:
        options["outputs"] = tuple(arguments["outputs"])
    verdict = _verdict(chunked, sweep, tuple(options.items()))
    if isinstance(verdict, str):
        raise DeclinedError(verdict)
    return verdict
