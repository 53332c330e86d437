"""Makes the losses of a batch's micro-batches add up to the batch's loss.

A model's signature does not tell whether it takes a mean or divides by `num_items_in_batch`, so the
reduction itself is watched: each mean becomes its sum over the whole batch's denominator.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from leantrainer.base.batches import Batch, row_count

_WATCHED = (F.cross_entropy, F.nll_loss, F.binary_cross_entropy_with_logits, F.mse_loss, F.l1_loss)
_TAKES_LABELS = (F.cross_entropy, F.nll_loss)
_USES_OF_A_COUNT = ("div", "div_", "true_divide", "__truediv__", "__itruediv__", "item", "clamp")
# Graph nodes that are linear, with how many of their inputs must carry a gradient.
_LINEAR_NODES = {
    "Mul": 1,
    "Div": 1,
    "Add": 2,
    "ToCopy": 1,
    "Clone": 1,
    "Mean": 1,
    "Sum": 1,
    "View": 1,
}


class NotAdditiveError(Exception):
    """The loss is more than a weighted sum of the reductions that were watched."""


def _label_weight(labels: Tensor, ignore_index: int, weight: Tensor | None) -> float:
    scored = labels[labels != ignore_index]
    if weight is None:
        return scored.numel()
    return weight[scored.long().clamp(0, len(weight) - 1).to(weight.device)].double().sum().item()


def _is_linear_in(node: Any, terms: list[Any]) -> bool:
    if node is not None and any(node is term for term in terms):
        return True
    inputs = [source for source, _ in node.next_functions] if node else []
    present = [source for source in inputs if source is not None]
    kind = type(node).__name__.partition("Backward")[0]
    if _LINEAR_NODES.get(kind) != len(present) or (kind == "Div" and inputs[0] is None):
        return False
    return all(_is_linear_in(source, terms) for source in present)


class MicroBatchLosses(TorchFunctionMode):
    """Active around each micro-batch of one batch.

    A denominator is needed before the later ones are seen, so it is predicted from the labels.
    If `matches` then finds it wrong, the batch must run again with `counted`.
    """

    def __init__(self, batch: Batch, by_rows: bool, known: list[float] | None = None) -> None:
        super().__init__()
        self._batch = batch
        self._by_rows = by_rows  # the user vouches for a loss that cannot be watched
        self._denominators = list(known or [])
        self.counted: list[float] = []
        self.begin(batch, None)

    def begin(self, part: Batch, item_count: Any) -> None:
        self._micro_batch = part
        self._item_count = item_count
        self._terms: list[tuple[Any, Tensor]] = []  # graph node and value
        self._has_sums = False
        self._used_item_count = False

    def matches(self) -> bool:
        return len(self.counted) == len(self._denominators) and all(
            math.isclose(counted, foretold, rel_tol=1e-9)
            for counted, foretold in zip(self.counted, self._denominators, strict=True)
        )

    @property
    def share(self) -> float:
        """What the micro-batch's loss must still be multiplied by."""
        is_mean = self._by_rows and not self._used_item_count
        return row_count(self._micro_batch) / row_count(self._batch) if is_mean else 1.0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._item_count is not None and args and func.__name__ in _USES_OF_A_COUNT:
            self._used_item_count |= self._is_item_count(args[-1])
        if func.__name__ == "backward":
            self._check_graph(args[0])
            with torch.enable_grad():
                args = (args[0] * self.share, *args[1:])
        elif func in _WATCHED and not self._by_rows and kwargs.get("reduction") != "none":
            term = self._share(func, args, kwargs)
            self._terms.append((term.grad_fn, term.detach().clone()))  # it may be added to in place
            return term
        return func(*args, **kwargs)

    def _is_item_count(self, value: Any) -> bool:
        # By value, since it may have been moved or wrapped on its way to the loss.
        is_scalar = isinstance(value, Tensor) and value.numel() == 1 and not value.requires_grad
        return is_scalar and float(value) == float(self._item_count)

    def _share(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
        logits, target = args[:2]
        index = len(self._terms)
        takes_labels = func in _TAKES_LABELS and not target.is_floating_point()
        options = (kwargs.get("ignore_index", -100), kwargs.get("weight"))
        if kwargs.get("reduction") == "sum":
            self._has_sums, count = True, 0.0
        elif takes_labels:
            count = _label_weight(target, *options)
        elif func in _TAKES_LABELS:
            count = logits.numel() / logits.shape[min(1, logits.dim() - 1)]
        elif target.shape != logits.shape:
            raise NotAdditiveError  # broadcasting pairs each row with every target
        else:
            count = target.numel()
        if index == len(self._denominators):
            is_sum = kwargs.get("reduction") == "sum"
            self._denominators.append(
                0.0 if is_sum else self._foretell(count, options if takes_labels else None)
            )
        if index == len(self.counted):
            self.counted.append(0.0)
        self.counted[index] += count
        whole = self._denominators[index]
        if count == 0:  # a mean of nothing is NaN, which is right only if the whole batch is empty
            return func(*args, **(kwargs | {"reduction": "sum"} if whole else kwargs))
        return func(*args, **kwargs) * (count / whole if whole else 1.0)

    def _foretell(self, count: float, options: tuple[int, Tensor | None] | None) -> float:
        labels, all_labels = self._micro_batch.get("labels"), self._batch.get("labels")
        if options and isinstance(labels, Tensor) and isinstance(all_labels, Tensor):
            for part in (..., (..., slice(1, None))):  # a causal model skips position 0
                if math.isclose(_label_weight(labels[part], *options), count, rel_tol=1e-9):
                    return _label_weight(all_labels[part], *options)
        return count * row_count(self._batch) / row_count(self._micro_batch)

    def _check_terms(self) -> None:
        if not self._terms or (self._has_sums and not self._used_item_count):
            raise NotAdditiveError

    def _check_graph(self, loss: Tensor) -> None:
        if not self._by_rows:
            self._check_terms()
            if not _is_linear_in(loss.grad_fn, [node for node, _ in self._terms]):
                raise NotAdditiveError

    def check_value(self, loss: Tensor) -> None:
        """Without a graph: the loss must be the terms' mean, or their sum over the item count."""
        if self._by_rows:
            return
        self._check_terms()
        total = sum(float(value) for _, value in self._terms)
        divisors = (float(self._item_count),) if self._has_sums else (1, len(self._terms))
        tolerance = 4 * torch.finfo(loss.dtype).eps
        if math.isfinite(total) and not any(
            math.isclose(float(loss) * divisor, total, rel_tol=tolerance) for divisor in divisors
        ):
            raise NotAdditiveError
