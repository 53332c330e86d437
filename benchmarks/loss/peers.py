"""Each package's way to the loss of a head, with the settings that are worth trying."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.harness.passes import OURS
from benchmarks.harness.turns import NotRunError
from benchmarks.loss.heads import Head, Inputs

COMPILED = "torch.compile"


def _eager(head: Head, inputs: Inputs, drops_ignored: bool = False) -> Tensor:
    hidden, weight, bias, labels = inputs
    if drops_ignored:
        kept = labels != -100
        hidden, labels = hidden[kept], labels[kept]
    logits = F.linear(hidden, weight, bias)
    if head.softcap:
        logits = torch.tanh(logits / head.softcap) * head.softcap
    if head.is_multi_label:
        return F.binary_cross_entropy_with_logits(logits.float(), labels.float())
    return F.cross_entropy(logits.float(), labels)  # transformers widens them too


@functools.cache
def _compiled_with(option: str | None) -> Any:
    options: Any = {option: True} if option else None
    return torch.compile(_eager, dynamic=False, fullgraph=True, options=options)


def _compiled(head: Head, inputs: Inputs, option: str | None = None) -> Tensor:
    return _compiled_with(option)(head, inputs)


def _only_softmax(head: Head) -> None:
    if head.is_multi_label:
        raise NotRunError("it has only cross-entropy")


def _torch_chunked(head: Head, inputs: Inputs, batch_chunk_size: int) -> Tensor:
    _only_softmax(head)
    if head.softcap:
        raise NotRunError("it has no softcap")
    if not hasattr(torch.nn, "LinearCrossEntropyOptions"):
        raise NotRunError(f"torch {torch.__version__} has none")
    options = torch.nn.LinearCrossEntropyOptions(
        batch_chunk_size=batch_chunk_size, chunking_method=None
    )
    hidden, weight, bias, labels = inputs
    # It wants operands of one dtype, even under autocast.
    weight, bias = weight.to(hidden.dtype), None if bias is None else bias.to(hidden.dtype)
    return F.linear_cross_entropy(hidden, weight, labels, linear_bias=bias, options=options)


def _trl(head: Head, inputs: Inputs, chunk_size: int) -> Tensor:
    """As its fused head calls the kernel, which drops ignored rows only on a GPU."""
    _only_softmax(head)
    from trl.kernels import ChunkedLogProbFunction

    hidden, weight, bias, labels = inputs
    kept = labels != -100
    if hidden.is_cuda:
        hidden, labels, kept = hidden[kept], labels[kept], kept[kept]
    settings = (1.0, chunk_size, head.softcap, 1.0, ())
    scores = ChunkedLogProbFunction.apply(hidden, weight, bias, labels.clamp(min=0), *settings)[0]
    return -(scores * kept).sum() / kept.sum()


def _liger(head: Head, inputs: Inputs, **options: Any) -> Tensor:
    _only_softmax(head)
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

    hidden, weight, bias, labels = inputs
    return liger_fused_linear_cross_entropy(
        hidden, weight, labels, bias, softcap=head.softcap, **options
    )


def _cut(head: Head, inputs: Inputs, **options: Any) -> Tensor:
    _only_softmax(head)
    from cut_cross_entropy import linear_cross_entropy

    hidden, weight, bias, labels = inputs
    if bias is not None:
        options["bias"] = bias.to(hidden.dtype)  # releases without it raise, and show as not run
    return linear_cross_entropy(
        hidden, weight.to(hidden.dtype), labels, softcap=head.softcap, **options
    )


def _ours(head: Head, inputs: Inputs) -> Tensor:
    from leantrainer import LeanConfig, linear_cross_entropy
    from leantrainer.ops.fused import fused_loss
    from leantrainer.ops.operands import Objective, Projection

    hidden, weight, bias, labels = inputs
    if head.is_multi_label:  # Trainer reaches this through the lazy logits
        scratch = LeanConfig().scratch_bytes
        return fused_loss(Projection(hidden, weight, bias), Objective("binary", labels), scratch)[0]
    return linear_cross_entropy(hidden, weight, labels, linear_bias=bias, softcap=head.softcap)


class Contender(NamedTuple):
    loss: Callable[..., Tensor]
    settings: tuple[dict[str, Any], ...] = ({},)  # the fastest is kept


def _each(name: str, *values: Any) -> tuple[dict[str, Any], ...]:
    return tuple({name: value} for value in values)


CONTENDERS = {
    "Eager": Contender(_eager),
    "Eager, kept rows only": Contender(functools.partial(_eager, drops_ignored=True)),
    COMPILED: Contender(_compiled),
    "torch chunked": Contender(_torch_chunked, _each("batch_chunk_size", 128, 512, 2048)),
    "TRL": Contender(_trl, _each("chunk_size", 512, 2048, 8192)),
    OURS: Contender(_ours),
}
ON_A_GPU = {
    COMPILED: Contender(
        _compiled, ({}, *_each("option", "auto_chunker.enable", "coordinate_descent_tuning"))
    ),
    "Liger": Contender(_liger, ({}, *_each("chunk_mem_const", 8, 64))),
    "Cut Cross-Entropy, skipping small gradients": Contender(_cut),
    "Cut Cross-Entropy, exact": Contender(_cut, _each("filter_eps", None)),
}
