"""Rewrites a formula's sum over the classes in the quantities that a sweep gives.

A formula becomes a sum of terms. Each has a coefficient for its row, at most one probability, and
at most one logit, log-probability or log of a mixture. Anything else is beyond a sweep.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from leantrainer.head.formula import Formula, formula
from leantrainer.head.lazy_projection import LazyProjection
from leantrainer.head.sweeps import Sweeper, identity

Coefficient = float | Tensor


class NotSummableError(Exception):
    pass


@dataclass(frozen=True)
class _Softmax:
    identity: tuple[Any, ...]
    form: LazyProjection = field(compare=False)


@dataclass(frozen=True)
class _Log:
    """The log of a softmax or of a mixture of two, or with `is_raw` the logits themselves."""

    of: _Softmax
    is_raw: bool = False
    second: _Softmax | None = None
    second_weight: float = 0.0


_Terms = dict[tuple[_Softmax | None, _Log | None], Coefficient]
_CONSTANT = (None, None)


def _added(*parts: _Terms) -> _Terms:
    terms: _Terms = {}
    for part in parts:
        for key, coefficient in part.items():
            terms[key] = terms[key] + coefficient if key in terms else coefficient
    return terms


def _multiplied(left: _Terms, right: _Terms) -> _Terms:
    products = []
    for (softmax, log), coefficient in left.items():
        for (other_softmax, other_log), other in right.items():
            if (softmax and other_softmax) or (log and other_log):
                raise NotSummableError
            products.append({(softmax or other_softmax, log or other_log): coefficient * other})
    return _added(*products)


def _masked(terms: _Terms, mask: Tensor) -> _Terms:
    return {key: torch.where(mask, coefficient, 0.0) for key, coefficient in terms.items()}


def _number(coefficient: Coefficient) -> float:
    if isinstance(coefficient, Tensor) and (coefficient.dim() or coefficient.requires_grad):
        raise NotSummableError
    return float(coefficient)


def _logarithm(terms: _Terms) -> _Terms:
    softmaxes = [softmax for softmax, log in terms if softmax and not log]
    weights = [_number(coefficient) for coefficient in terms.values()]
    if len(softmaxes) != len(terms) or len(terms) > 2 or not all(0 < w < math.inf for w in weights):
        raise NotSummableError
    log = _Log(softmaxes[0])
    if len(terms) == 2:
        log = _Log(softmaxes[0], False, softmaxes[1], weights[1] / sum(weights))
        if not 0 < log.second_weight < 1:
            raise NotSummableError
    offset: _Terms = {} if sum(weights) == 1 else {_CONSTANT: math.log(sum(weights))}
    return _added({(None, log): 1.0}, offset)


def _exponential(terms: _Terms, sweeper: Sweeper) -> _Terms:
    terms = dict(terms)
    offset = terms.pop(_CONSTANT, 0.0)
    (softmax, log), coefficient = terms.popitem()
    if terms or softmax or log is None or _number(coefficient) != 1:
        raise NotSummableError
    if log.is_raw:
        offset = offset + sweeper.one(log.of.form).quantity("log_sum_exp")
    factor = offset.exp() if isinstance(offset, Tensor) else math.exp(min(offset, 700))
    if log.second is None:
        return {(log.of, None): factor}
    weight = log.second_weight
    return {(log.of, None): factor * (1 - weight), (log.second, None): factor * weight}


def _terms(item: Any, sweeper: Sweeper) -> _Terms:
    if isinstance(item, LazyProjection):
        return {(None, _Log(_Softmax(identity(item), item), not item.is_normalized)): 1.0}
    if not isinstance(item, Formula):
        return {_CONSTANT: item.float() if isinstance(item, Tensor) else item}
    name, operands = item.name, item.operands
    if name == "xlogy" and isinstance(operands[1], LazyProjection | Formula):
        return _terms(formula("mul", operands[0], formula("log", operands[1])), sweeper)
    if name not in ("add", "sub", "neg", "mul", "div", "exp", "log", "logaddexp", "where"):
        raise NotSummableError
    first, *others = (_terms(operand, sweeper) for operand in operands)
    match name:
        case "add":
            return _added(first, *others)
        case "neg":
            return _multiplied(first, {_CONSTANT: -1.0})
        case "sub":
            return _added(first, _multiplied(others[0], {_CONSTANT: -1.0}))
        case "mul":
            return _multiplied(first, others[0])
        case "div" if list(others[0]) == [_CONSTANT]:
            divisor = others[0][_CONSTANT]
            if isinstance(divisor, Tensor) or divisor != 0:
                return _multiplied(first, {_CONSTANT: 1 / divisor})
        case "exp":
            return _exponential(first, sweeper)
        case "log":
            return _logarithm(first)
        case "logaddexp" if all(set(part) - {_CONSTANT} for part in (first, *others)):
            return _logarithm(_added(*(_exponential(part, sweeper) for part in (first, *others))))
        case "where":
            return _added(_masked(others[0], operands[0]), _masked(others[1], ~operands[0]))
    raise NotSummableError


def _check(softmax: _Softmax | None, log: _Log | None) -> None:
    if log and log.second and softmax not in (log.of, log.second):
        raise NotSummableError


def _divergence(softmax: _Softmax, log: _Log, sweeper: Sweeper) -> Tensor:
    """KL from what `log` is the logarithm of."""
    if log.second is None:
        return sweeper.pair(softmax.form, log.of.form, 0.0)[0].quantity("divergence")
    sides = sweeper.pair(log.of.form, log.second.form, log.second_weight)
    return sides[softmax == log.second].quantity("divergence")


def sum_over_classes(description: LazyProjection | Formula, sweeper: Sweeper) -> Tensor:
    """In float32, with the last axis kept. Raises NotSummableError if a sweep cannot give it."""
    terms, classes = _terms(description, sweeper), description.shape[-1]
    for key in terms:
        _check(*key)
    total: Any = 0.0
    # (softmax, quantity) -> its coefficient. A divergence's two entropies cancel here, exactly.
    wanted: dict[tuple[_Softmax, str], Coefficient] = {}

    def want(softmax: _Softmax, name: str, coefficient: Coefficient) -> None:
        wanted[softmax, name] = wanted.get((softmax, name), 0.0) + coefficient

    for (softmax, log), coefficient in terms.items():
        if log is None:
            total = total + coefficient * (1 if softmax else classes)
        elif softmax is None:
            want(log.of, "total", coefficient)
            if not log.is_raw:
                want(log.of, "log_sum_exp", coefficient * -classes)
        else:
            want(softmax, "entropy", -coefficient)
            if log.is_raw:
                want(log.of, "log_sum_exp", coefficient)
            if log.of != softmax or log.second:
                total = total - coefficient * _divergence(softmax, log, sweeper)
    for (softmax, name), coefficient in wanted.items():
        if isinstance(coefficient, Tensor) or coefficient != 0:
            total = total + coefficient * sweeper.one(softmax.form).quantity(name)
    if not isinstance(total, Tensor) or total.dim() == 0:
        raise NotSummableError  # it would lack the gradient, if only of zero, that stock's has
    return total
