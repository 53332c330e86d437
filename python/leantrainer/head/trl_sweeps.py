"""What TRL's chunked functions compute, from one sweep. The arguments have TRL's names."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from leantrainer.head.lazy_forward import why_operands_unsupported
from leantrainer.head.token_ops import MOST_PICKS_A_ROW
from leantrainer.ops.operands import Projection, autocast_dtype
from leantrainer.ops.self_check import failed_self_check
from leantrainer.ops.tokens import Tokens, sweep_tokens

Outputs = tuple[Tensor | None, ...]


class DeclinedError(Exception):
    """TRL's own code must run. There is no reason if there was nothing to save."""

    def __init__(self, reason: str = "", has_cure: bool = True) -> None:
        super().__init__(reason)
        self.has_cure = has_cure


def _projection(
    operands: tuple[Any, Any, Any],
    scale: float,
    softcap: float | None,
    temperature: float,
    classes: int | None,
) -> Projection:
    """TRL's logits are `softcap * tanh(scale * linear / softcap) / temperature`."""
    hidden, weight, bias = operands
    if reason := why_operands_unsupported(hidden, weight, bias, are_cast=True):
        raise DeclinedError(reason)
    if hidden.numel() == 0:
        raise DeclinedError
    if hidden.dim() != 2 or not (classes is None or 0 < classes <= len(weight)):
        raise DeclinedError(f"its input has {hidden.dim()} dimensions and vocab_size is {classes}")
    factors = (scale, temperature, 1.0 if softcap is None else softcap)
    if not all(isinstance(factor, int | float) and 1e-6 < factor < 1e6 for factor in factors):
        raise DeclinedError(f"its scale, temperature and soft cap are {factors}")
    dtype = autocast_dtype(hidden.device) or hidden.dtype
    if reason := failed_self_check(hidden.device, "tokens", dtype):
        raise DeclinedError(reason)
    if classes not in (None, len(weight)):
        weight, bias = weight[:classes], None if bias is None else bias[:classes]
    softcap = None if softcap is None else softcap / temperature
    return Projection(hidden, weight, bias, dtype, scale / temperature, softcap)


def _check_classes(classes: Tensor, dimensions: int, head: Projection) -> None:
    is_aligned = classes.dim() == dimensions and len(classes) == len(head.input)
    if classes.device != head.input.device or not is_aligned:
        raise DeclinedError("its targets and hidden states differ in device or shape")
    if ((classes < 0) | (classes >= head.classes)).any():
        raise DeclinedError(f"a target is outside the classes 0 to {head.classes - 1}")


def _log_probabilities(tokens: Tokens, classes: Tensor) -> Tensor:
    rows = torch.arange(len(classes), device=classes.device)
    return tokens.pick(rows.view(-1, *[1] * (classes.dim() - 1)), classes, normalized=True)


class LogProbabilities:
    """Making one checks the arguments. Calling it sweeps any rows of those named in `ROWS`."""

    OPERATION = "log-probabilities"
    ROWS = ("hidden", "targets", "score_ids")

    def __init__(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        temperature: float = 1.0,
        chunk_size: int | None = None,
        final_logit_softcapping: float | None = None,
        logit_scale: float = 1.0,
        outputs: Collection[str] = ("entropy",),
        support_ids: Tensor | None = None,
        score_ids: Tensor | None = None,
        vocab_size: int | None = None,
    ) -> None:
        head = _projection(
            (hidden, weight, bias), logit_scale, final_logit_softcapping, temperature, vocab_size
        )
        _check_classes(targets, 1, head)
        if support_ids is not None:
            raise DeclinedError("it normalises over the sampler's support", has_cure=False)
        if score_ids is not None:
            _check_classes(score_ids.clamp(min=0), 2, head)
            if not 0 < (count := score_ids.shape[1]) <= MOST_PICKS_A_ROW:
                raise DeclinedError(f"it scores {count} tokens at each position", has_cure=False)
        self._head, self._wanted = head.without_input(), outputs

    def __call__(
        self, rows: Mapping[str, Any], scratch: int, on_unfused: Callable[[str], None]
    ) -> Outputs:
        head, targets = self._head.with_input(rows["hidden"]), rows["targets"]
        (tokens,) = sweep_tokens([head], scratch, 0.0, True, on_unfused)
        extras = {
            "entropy": tokens.entropy,
            "log_sum_sq_probs": tokens.log_collision,
            "mean_logits": tokens.total.detach() / self._head.classes,
            "is_top1": tokens.best == targets,
        }
        scores = None
        if (scored := rows.get("score_ids")) is not None:
            scores = _log_probabilities(tokens, scored.clamp(min=0)).masked_fill(scored < 0, 0.0)
        wanted = (value if name in self._wanted else None for name, value in extras.items())
        return _log_probabilities(tokens, targets), *wanted, scores


class Divergence:
    """`beta` is the teacher's part in the mixture. 0 is forward KL, and 1 is reverse."""

    OPERATION = "divergence"
    ROWS = ("student_hidden", "teacher_hidden")

    def __init__(
        self,
        student_hidden: Tensor,
        student_weight: Tensor,
        student_bias: Tensor | None,
        teacher_hidden: Tensor,
        teacher_weight: Tensor,
        teacher_bias: Tensor | None,
        beta: float,
        temperature: float = 1.0,
        student_logit_scale: float = 1.0,
        student_final_logit_softcapping: float | None = None,
        teacher_logit_scale: float = 1.0,
        teacher_final_logit_softcapping: float | None = None,
        vocab_size: int | None = None,
    ) -> None:
        student = _projection(
            (student_hidden, student_weight, student_bias),
            student_logit_scale,
            student_final_logit_softcapping,
            temperature,
            vocab_size,
        )
        constant_bias = None if teacher_bias is None else teacher_bias.detach()
        teacher = _projection(
            (teacher_hidden.detach(), teacher_weight.detach(), constant_bias),
            teacher_logit_scale,
            teacher_final_logit_softcapping,
            temperature,
            vocab_size,
        )
        if {student.dtype, teacher.dtype} != {torch.float32}:
            reason = "TRL keeps the logits of a 16-bit product in float32, and we do not"
            raise DeclinedError(reason, has_cure=False)
        sizes = {(len(head.input), head.classes, head.input.device) for head in (student, teacher)}
        if len(sizes) > 1 or not (isinstance(beta, int | float) and 0 <= beta <= 1):
            raise DeclinedError("its two heads do not match, or beta is not a number from 0 to 1")
        self._student, self._teacher = student.without_input(), teacher.without_input()
        self._beta = beta

    def __call__(
        self, rows: Mapping[str, Any], scratch: int, on_unfused: Callable[[str], None]
    ) -> Outputs:
        beta = self._beta
        heads = (
            self._student.with_input(rows["student_hidden"]),
            self._teacher.with_input(rows["teacher_hidden"].detach()),
        )
        ours, theirs = sweep_tokens(heads, scratch, beta % 1, True, on_unfused)
        if beta in (0, 1):
            return (ours if beta else theirs).divergence.clone(), ours.entropy.detach()
        return beta * theirs.divergence + (1 - beta) * ours.divergence, ours.entropy.detach()


Sweep = LogProbabilities | Divergence
